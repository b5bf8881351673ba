"""Which frozen weights stay quantised, and their expansion on the device for the length of one visit."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from horizon.model.adapters import adapter_modules
from horizon.store import Unit
from horizon.store.layout import views
from horizon.store.machine import can_compile
from horizon.store.packing import PackedTensor, Packing


@dataclass(frozen=True)
class Packings:
    """The form of each of the blocks' matrices, if it is frozen: by its name, or else by its kind."""

    by_name: Mapping[str, Packing] = field(default_factory=dict)
    of_linear: Packing | None = None
    of_experts: Packing | None = None

    def in_block(self, name: str, block: nn.Module) -> Iterator[tuple[Tensor, Packing]]:
        adapters = adapter_modules(block)
        for path, module in block.named_modules(prefix=name):
            for key, weight in () if module in adapters else module.named_parameters(recurse=False):
                is_linear = isinstance(module, nn.Linear) and key == "weight"
                is_stack = weight.ndim == 3 and "expert" in path
                by_kind = self.of_linear if is_linear else self.of_experts if is_stack else None
                packing = self.by_name.get(f"{path.replace('.base_layer', '')}.{key}", by_kind)
                if packing and not weight.requires_grad:
                    yield weight, packing


FindPackings = Callable[[], Packings | None]
"""Gives those of a quantised release, and None for any other. It may download the weights to read their headers."""


def expand(unit: Unit, slot: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A new buffer with all of a unit's weights as the model computes with them, and each entry's view of it."""
    buffer = slot.new_empty(unit.expanded_bytes)
    plain_bytes = unit.packed[0].offset_bytes
    buffer[:plain_bytes].copy_(slot[:plain_bytes])
    tensors = views(unit.expanded, buffer)
    for index, entry in enumerate(unit.packed, len(tensors) - len(unit.packed)):
        packed = entry.packed(slot)
        _expander(slot.device)(packed, tensors[index].view(-1))
        tensors[index] = tensors[index].mT if packed.packing.transposed else tensors[index]
    return buffer, tensors


@functools.cache
def _expander(device: torch.device) -> Callable[[PackedTensor, Tensor], None]:
    if device.type != "cuda" or not can_compile():
        return _expand_in_spans
    from horizon.model.gpu_expand import expand_into  # Triton comes only with CUDA builds of torch.

    return expand_into


def _expand_in_spans(packed: PackedTensor, out: Tensor) -> None:
    start = 0
    for span in packed.spans():
        out[start : start + len(span)] = span
        start += len(span)
