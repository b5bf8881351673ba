"""Which form of quantisation a model's config names, and that config without it."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from horizon.checkpoint.quantised.form import QuantisedForm
from horizon.checkpoint.quantised.fp8 import BlockFp8
from horizon.checkpoint.quantised.mxfp4 import Mxfp4
from horizon.checkpoint.quantised.nf4 import Nf4
from horizon.errors import UsageError

_KEY = "quantization_config"
_CONV1D_TYPES = ("gpt2", "openai-gpt")
"""Their weights are transposed before they are quantised, which a square one's shape would not show."""


def readable_form(content: dict[str, Any]) -> QuantisedForm | None:
    """The form that a config.json names, if Horizon reads it."""
    settings = content.get(_KEY) or (content.get("text_config") or {}).get(_KEY)
    form = _form_or_name(settings, content) if isinstance(settings, dict) else None
    return form if isinstance(form, QuantisedForm) else None


def refuse_quantised(config: PreTrainedConfig) -> None:
    """Refuse a config that is still quantised: its form is not one that Horizon reads, or it is not from files."""
    model = f"the model {config.name_or_path!r}" if config.name_or_path else "the model"
    for part in (config, config.get_text_config()):
        if settings := getattr(part, _KEY, None):
            form = _form_or_name(settings if isinstance(settings, dict) else settings.to_dict(), config.to_dict())
            if isinstance(form, QuantisedForm):
                fix = "pass its folder or its Hub id"
                if isinstance(form, Nf4):
                    fix += ", and give the trainer any quantization_config that it was loaded with"
                raise UsageError(f"{model} is quantised ({form.name}), and Horizon dequantises only from files: {fix}")
            raise UsageError(
                f"{model} is quantised ({form}) in a form that Horizon does not read: "
                f"use its unquantised release, or one in block-scaled FP8, MXFP4 or bitsandbytes' NF4"
            )


def remove_quantisation(config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop(_KEY, None)
        part.dtype = torch.bfloat16


def dequantised_json(content: dict[str, Any]) -> dict[str, Any]:
    """A config.json as the bf16 release would have it."""
    dtypes = {key: "bfloat16" for key in ("dtype", "torch_dtype") if content.get(key)}
    parts = {key: dequantised_json(value) for key, value in content.items() if isinstance(value, dict)}
    return {key: value for key, value in (content | dtypes | parts).items() if key != _KEY}


def _form_or_name(settings: dict[str, Any], config: dict[str, Any]) -> QuantisedForm | str:
    """The form if Horizon reads it, or else what to call it. Absent keys mean what they do in transformers."""
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    if settings.get("load_in_8bit"):
        return "bitsandbytes' 8-bit"
    if settings.get("load_in_4bit"):
        kind = str(settings.get("bnb_4bit_quant_type", "fp4"))
        if config.get("model_type") in _CONV1D_TYPES:
            return f"{kind.upper()} of Conv1D layers"
        return Nf4() if kind == "nf4" else f"bitsandbytes' {kind.upper()}"
    if method == "mxfp4":
        return Mxfp4()
    if method != "fp8":
        return str(method or "with no quant_method")
    # DeepSeek-V4 has this key among the model's own.
    if (experts := settings.get("expert_dtype") or config.get("expert_dtype") or "fp8") != "fp8":
        return f"FP8 with {experts} experts"
    if settings.get("modules_to_convert"):
        return "FP8 with quantised embedding tables"
    if settings.get("activation_scheme") == "static":
        return "FP8 with static activation scales"
    match settings.get("weight_block_size", (128, 128)):
        case (int(rows), int(columns)) if rows > 0 and columns > 0:
            return BlockFp8(rows, columns)
        case other:
            return "FP8 without blocks" if other is None else f"FP8 with weight_block_size {other}"
