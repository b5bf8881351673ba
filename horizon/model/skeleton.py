"""The skeleton: a transformers model with no weights. Its parameters are on the meta device, and its buffers real."""

import copy
import re

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from horizon.errors import UsageError
from horizon.model.experts import use_grouped_experts
from horizon.model.scans import take_over_scans


def is_vision_language(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(config: PreTrainedConfig) -> type:
    return AutoModelForImageTextToText if is_vision_language(config) else AutoModelForCausalLM


def vision_tower(model: PreTrainedModel) -> torch.nn.Module:
    tower = model.get_encoder(modality="image") if is_vision_language(model.config) else model
    if tower is model:
        raise UsageError(f"'{model.config.model_type}' has no vision tower: remove freeze_vision_tower")
    return tower


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Build the model from a copy of `config`, with each tensor in the dtype that `from_pretrained` would give it."""
    config = copy.deepcopy(config)
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(
            f"'{config.model_type}' is an encoder-decoder model, and Horizon trains causal language models"
        )
    options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    has_sdpa = getattr(auto_class(config)._model_mapping.get(type(config), None), "_supports_sdpa", False)  # type: ignore[attr-defined]
    attention = config._attn_implementation or "sdpa"
    if has_sdpa and "flash" in attention:
        options["attn_implementation"] = "sdpa"  # The same mathematics, in a form that can take flat batches.
    is_builtin = attention in ("sdpa", "eager", "flex_attention") or "flash" in attention
    if is_builtin and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the soft cap out.
    try:
        with init_empty_weights(include_buffers=False):
            model = auto_class(config).from_config(config, **options)  # type: ignore[attr-defined]
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"'{config.model_type}' cannot be built as a causal language model: {cause}") from error
    # Moving each parameter to `meta` made a new object of it, which undid the ties.
    model.tie_weights()
    for pattern in model._keep_in_fp32_modules_strict or ():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    use_grouped_experts(model)
    take_over_scans(model)
    return model.train()
