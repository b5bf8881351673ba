"""Writes the table of docs/models.md from what the tests cover: `python -m tests.verify.models_page`."""

import re
from pathlib import Path

import torch

from horizon.model.skeleton import auto_class
from tests.helpers import tiny_config
from tests.model.parity import PADDED_ONLY, SUPPORTED, VISION_LANGUAGE

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def traits_of(model_type):
    config = tiny_config(model_type)
    text = config.get_text_config().to_dict()
    with torch.device("meta"):
        names = " ".join(auto_class(config).from_config(config).state_dict())
    traits = {
        "vision-language": model_type in VISION_LANGUAGE,
        "experts": ".experts." in names,
        "router loss": text.get("output_router_logits"),
        "state-space, convolution or linear attention": re.search(r"\.conv(1d)?\.", names),
        "sliding window": "sliding_attention" in (text.get("layer_types") or ["sliding_attention"])
        and text.get("sliding_window", 0) in range(1, 16),
        "chunked attention": text.get("attention_chunk_size"),
        "soft caps": text.get("final_logit_softcapping"),
        "shared keys and values": text.get("num_kv_shared_layers"),
    }
    return ", ".join(trait for trait, present in traits.items() if present) or "dense"


def page():
    rows = [
        f"| `{name}` | {traits_of(name)} | {'no' if name in PADDED_ONLY else 'yes'} |" for name in sorted(SUPPORTED)
    ]
    table = "\n".join(["| Model type | Tested with | Runs flat |", "|---|---|---|", *rows])
    return re.sub(r"^\| Model type .*?\n\n", table + "\n\n", PAGE.read_text(), count=1, flags=re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page())
