"""Does LoRA learn as well on a base in NF4 as on one in bf16? Both runs have the same rows, order and first adapter.

Usage: python -m benchmarks.nf4_learning
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.docstring_chats import chats
from benchmarks.environment import hardware, versions
from benchmarks.quality import held_out_losses, product_in_fp32

RESULTS = Path(__file__).with_name("results") / "nf4_learning.json"
_EVALUATIONS = 6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rows", type=int, default=4, help="in a step")
    parser.add_argument("--held-out", type=int, default=32, help="rows")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    rows = chats(options.held_out + options.steps * options.rows)
    operators = torch.library.Library("aten", "IMPL")
    operators.impl("mm", product_in_fp32, "CPU")
    settings = {
        "use_peft": True,
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_dropout": 0.0,
        "lora_target_modules": "all-linear",
        "learning_rate": 5e-4,
        "bf16": True,
        "max_steps": options.steps,
        "max_length": 256,
        "per_device_train_batch_size": options.rows,
        "eval_strategy": "steps",
        "eval_steps": max(1, options.steps // _EVALUATIONS),
        "eval_on_start": True,
        "logging_strategy": "no",
        "save_strategy": "no",
    }
    split = rows[options.held_out :], rows[: options.held_out]
    bases = {"bf16": settings, "NF4": settings | {"load_in_4bit": True}}
    curves = {base: held_out_losses(options.model, *split, own) for base, own in bases.items()}
    result = {"model": options.model, "held_out_rows": options.held_out, "settings": settings}
    result |= {"held_out_losses": curves, "hardware": hardware(), "versions": versions()}
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(curves))


if __name__ == "__main__":
    main()
