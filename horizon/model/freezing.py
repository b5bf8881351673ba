"""Which of a skeleton's parameters a run leaves as they are."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.model.skeleton import vision_tower
from horizon.model.units import find_sites


def freeze(model: PreTrainedModel, names: Collection[str], args: TrainingArguments) -> None:
    """Freeze the parameters of these names, and those that `args` freezes. A tied one goes by any of its names."""
    tensors = model.state_dict(keep_vars=True)
    frozen = {tensors[name] for name in tensors.keys() & names}
    for pattern in args.frozen_parameters:
        matches = {t for name, t in tensors.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            raise UsageError(f"frozen_parameters {_no_match(pattern, tensors)}, and * stands for any text")
        frozen |= matches
    if args.trainable_parameters or args.trainable_layers:
        trainable = {tensor for layer in _layers(model, args.trainable_layers) for tensor in layer.parameters()}
        for pattern in args.trainable_parameters:
            matches = {tensor for name, tensor in tensors.items() if re.match(pattern, name)}
            if not matches:
                raise UsageError(f"trainable_parameters {_no_match(pattern, tensors)}, and are matched from the start")
            trainable |= matches
        frozen |= set(tensors.values()) - trainable
    if args.freeze_vision_tower:
        frozen.update(vision_tower(model).parameters())
    for tensor in frozen:
        tensor.requires_grad_(False)


def _layers(model: PreTrainedModel, count: int) -> list[nn.Module]:
    """The language model's last `count` blocks, or its first ones if that is negative."""
    decoder = set(model.get_decoder().modules())
    blocks = [site.module for site in find_sites(model) if site.kind == "block" and site.module in decoder]
    return blocks[-count:] if count > 0 else blocks[:-count]


def _no_match(pattern: str, tensors: Mapping[str, Tensor]) -> str:
    return f"has {pattern!r}, which matches no parameter: their names are like {list(tensors)[len(tensors) // 2]}"
