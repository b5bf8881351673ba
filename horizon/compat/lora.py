"""peft's objects, as a script hands them over, in Horizon's keys."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel

from horizon.errors import UsageError
from horizon.store import Store

_KEYS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
}
_NO_EFFECT = ("auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "peft_version", "revision", "runtime_config")


def lora_settings(config: Any) -> dict[str, Any]:
    """Any option of the `LoraConfig` that Horizon would not follow is refused."""
    if type(config) is not peft.LoraConfig:
        raise UsageError(f"Horizon does not offer {type(config).__name__}: pass a LoraConfig as peft_config")
    plain = peft.LoraConfig(task_type=config.task_type and "CAUSAL_LM")
    for name in (field.name for field in dataclasses.fields(plain) if field.name not in (*_KEYS, *_NO_EFFECT)):
        if (value := getattr(config, name)) != getattr(plain, name):
            raise UsageError(f"Horizon does not offer LoRA with {name}={value!r}: remove it from peft_config")
    values = {key: getattr(config, name) for name, key in _KEYS.items() if getattr(config, name) is not None}
    return {"use_peft": True} | {key: sorted(item) if isinstance(item, set) else item for key, item in values.items()}


def take_apart(model: peft.PeftModel, folder: Path) -> PreTrainedModel:
    """Write the adapter into `folder`, and give its base, which shares `model`'s tensors. `model` stays whole."""
    if list(model.peft_config) != ["default"]:
        raise UsageError("Horizon trains one adapter, named 'default': merge the others, or delete them")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The adapter is frozen, so there is nothing to train: load it with is_trainable=True")
    if others := [name for name, p in model.named_parameters() if p.requires_grad and ".default" not in name]:
        raise UsageError(f"{others[0]} is set to train beside the adapter: name its module in modules_to_save")
    model.save_pretrained(str(folder), save_embedding_layers=False)
    shared = {id(parameter): torch.nn.Parameter(parameter.data) for parameter in model.parameters()}
    base = copy.deepcopy(model, shared).unload()
    vars(base).pop("peft_config", None)
    return base


@torch.no_grad()
def copy_weights(store: Store, model: torch.nn.Module) -> None:
    """Into each parameter of the `model` that has trained in the `store`."""
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    for name, parameter in inner.named_parameters():
        if parameter.requires_grad and store.layout.entries[name].spec.trainable:
            parameter.copy_(store.master(name))
