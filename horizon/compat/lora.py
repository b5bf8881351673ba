"""peft's objects, as a script hands them over, in Horizon's keys."""

import copy
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel

from horizon.checkpoint.config_files import as_token_ids
from horizon.errors import UsageError
from horizon.model.lora import PEFT_KEYS
from horizon.store import Store

_NO_EFFECT = ("auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "peft_version", "revision", "runtime_config")


def lora_settings(config: Any) -> dict[str, Any]:
    """Any option of the `LoraConfig` that Horizon would not follow is refused."""
    if type(config) is not peft.LoraConfig:
        raise UsageError(f"Horizon does not offer {type(config).__name__}: pass a LoraConfig as peft_config")
    plain = peft.LoraConfig(task_type=config.task_type and "CAUSAL_LM")
    free = *PEFT_KEYS.values(), *_NO_EFFECT
    for name in (field.name for field in dataclasses.fields(plain) if field.name not in free):
        if (value := getattr(config, name)) != getattr(plain, name):
            raise UsageError(f"Horizon does not offer LoRA with {name}={value!r}: remove it from peft_config")
    values = {key: getattr(config, name) for key, name in PEFT_KEYS.items() if getattr(config, name) is not None}
    return {"use_peft": True} | {key: sorted(item) if isinstance(item, set) else item for key, item in values.items()}


def take_apart(model: peft.PeftModel, folder: Path) -> PreTrainedModel:
    """Write the adapter into `folder`, and give its base, which shares `model`'s tensors. `model` stays whole."""
    if list(model.peft_config) != ["default"]:
        raise UsageError("Horizon trains one adapter, named 'default': merge the others, or delete them")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The adapter is frozen, so there is nothing to train: load it with is_trainable=True")
    if others := [name for name, p in model.named_parameters() if p.requires_grad and ".default" not in name]:
        raise UsageError(f"{others[0]} is set to train beside the adapter: name its module in modules_to_save")
    if frozen := [name for name, p in model.named_parameters() if not p.requires_grad and ".default" in name]:
        raise UsageError(
            f"{frozen[0]} is frozen, but Horizon trains the whole adapter: unfreeze it, or leave it out of the adapter"
        )
    if any(module.merged for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)):
        raise UsageError("The adapter is merged into its base, where it cannot train: call unmerge_adapter() first")
    model.save_pretrained(str(folder), save_embedding_layers=False)
    shared = {id(parameter): torch.nn.Parameter(parameter.data) for parameter in model.parameters()}
    base = copy.deepcopy(model, shared).unload()
    vars(base).pop("peft_config", None)
    return base


@torch.no_grad()
def copy_weights(store: Store, model: torch.nn.Module) -> None:
    """Into each parameter of the `model` that has trained in the `store`."""
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    for path, parameter in inner.named_parameters():
        name = path.replace(".modules_to_save.default", "")  # See Note [Saved modules].
        if parameter.requires_grad and store.layout.entries[name].spec.trainable:
            parameter.copy_(store.master(name))


def add_stop_tokens(model: Any, stop_token_ids: Iterable[int]) -> None:
    """So that `generate` and `save_pretrained` end a reply where the rows did."""
    known = as_token_ids(model.generation_config.eos_token_id)
    if added := [token for token in stop_token_ids if token not in known]:
        model.generation_config.eos_token_id = known + added
