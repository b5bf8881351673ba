"""Reads the dataclasses that scripts keep their settings in: transformers' `TrainingArguments` and its subclasses."""

import dataclasses
import enum
import json
import logging
from collections.abc import Iterator
from typing import Any

import transformers

from horizon.config.arguments import TrainingArguments
from horizon.config.tools.shared import EXACT_SCALES, ONLY_NF4, UNQUANTISED
from horizon.errors import UsageError

logger = logging.getLogger(__name__)

_LIBRARIES = ("transformers", "trl", "horizon")
"""A field that a subclass from elsewhere adds is the script's own business."""
_LEFT_OUT = ("accelerator_config", "dataset_kwargs", "fsdp_config", "local_rank", "push_to_hub")
"""The trainers act on these, or transformers fills them in for every script."""
_LOADING_ARGUMENTS = ("device_map", "low_cpu_mem_usage", "use_kernels")


def read_dataclass(given: Any, *, bf16_model: bool) -> dict[str, Any]:
    """Keywords for Horizon's `TrainingArguments`. A `bf16_model` is one that was passed in with such weights."""
    if not isinstance(given, transformers.TrainingArguments):
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise UsageError(f"args is a {kind}: use horizon.TrainingArguments, or transformers' own")
    values = dict(_settings(given)) | getattr(given, "horizon_settings", {})
    # Where off is the default, it is no choice. Horizon then compiles if that pays, which leaves the result as it is.
    if values.get("torch_compile") is False and type(given).torch_compile is False:
        del values["torch_compile"]
    # transformers then computes in the weights' own precision.
    if bf16_model and values.get("bf16") is False and type(given).bf16 is False:
        del values["bf16"]
    if values.get("model_init_kwargs"):
        values["model_init_kwargs"] = _model_arguments(values["model_init_kwargs"])
        values |= quantisation_settings(values["model_init_kwargs"].pop("quantization_config", None))
    if hasattr(given, "f_divergence_type"):  # Only a DPOConfig has it.
        values["stage"] = "dpo"
        if values["label_smoothing"] and "robust" not in values["loss_type"]:
            del values["label_smoothing"]
            logger.warning("label_smoothing has no effect here, as in TRL. Set loss_type='robust' to use it.")
    if hasattr(given, "desirable_weight"):  # Only a KTOConfig has it.
        values["stage"] = "kto"
    if hasattr(given, "scale_rewards"):  # Only a GRPOConfig has it.
        values["stage"] = "grpo"
    if hasattr(given, "teacher_model_revision") and not hasattr(given, "lmbda"):  # DistillationConfig always samples.
        values |= {"stage": "distill", "lmbda": 1.0}
    if values.get("stage") in ("grpo", "distill") and given.max_completion_length is None:
        values["max_completion_length"] = None  # Refused, where leaving it out would give the default.
    return values


def _settings(given: Any) -> Iterator[tuple[str, Any]]:
    """Those that Horizon has too, since its defaults may differ, and the others if they were set."""
    classes = [kind for kind in type(given).__mro__ if kind.__module__.partition(".")[0] in _LIBRARIES]
    for field in dataclasses.fields(classes[0]):
        value = getattr(given, field.name)
        value = value.value if isinstance(value, enum.Enum) else value
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name in _LEFT_OUT or not field.init or (value is None and field.name != "max_length"):
            continue
        if field.name in TrainingArguments.model_fields or (value != default and (value or default)):
            yield field.name, value


def _model_arguments(given: Any) -> dict[str, Any]:
    arguments = json.loads(given) if isinstance(given, str) else given
    return {key: value for key, value in arguments.items() if value is not None and key not in _LOADING_ARGUMENTS}


def quantisation_settings(config: Any) -> dict[str, Any]:
    """Horizon's keys for transformers' `quantization_config`, or for that as a dict."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config or {}
    if not settings.get("load_in_4bit"):
        if settings:
            logger.warning("quantization_config: %s.", UNQUANTISED)
        return {}
    differences = [ONLY_NF4] * (settings.get("bnb_4bit_quant_type") != "nf4")
    differences += [EXACT_SCALES] * bool(settings.get("bnb_4bit_use_double_quant"))
    differences += ["Horizon quantises every linear layer of the blocks"] * bool(settings.get("llm_int8_skip_modules"))
    for difference in differences:
        logger.warning("quantization_config: %s.", difference)
    return {"load_in_4bit": True}
