"""Where each tensor lies in the arenas. A layout costs no memory, so the planner can use it before anything loads."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from horizon.store.packing import PackedTensor, Packing

ALIGNMENT = 256
"""Every tensor starts on a multiple of this many elements, which suits vector units and GPU kernels alike."""
SPAN_ELEMENTS = 4 << 20
"""Optimizer state is asked for in spans of at most this many elements, so that it need not all be in memory."""


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's name, shape and dtype, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class TensorSpec(TensorHeader):
    """A parameter or persistent buffer, in the dtype that the device computes with."""

    trainable: bool
    decays: bool = False
    packing: Packing | None = None
    """Set for a frozen tensor that is stored quantised."""

    @property
    def padded_numel(self) -> int:
        """The elements that it takes in an arena."""
        return -(-self.numel // ALIGNMENT) * ALIGNMENT

    @property
    def stored_bytes(self) -> int:
        """What it takes in the weight arena."""
        return self.packing.size_bytes(self.numel) if self.packing else self.padded_numel * self.dtype.itemsize


@dataclass(frozen=True)
class StateFormat:
    """The precision of the optimizer state. By default it has fp32 moments and fp32 master weights."""

    eight_bit_moments: bool = False
    master_weights: bool = True


EXACT = StateFormat()


@dataclass(frozen=True)
class StateKind:
    """The element type of one kind of optimizer state, such as `exp_avg`, and how many parameters share a value."""

    dtype: torch.dtype
    parameters_per_value: int = 1

    def values(self, parameters: int) -> int:
        """How many values the state of that many parameters has."""
        return -(-parameters // self.parameters_per_value)

    def size_bytes(self, parameters: int) -> int:
        return self.values(parameters) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor's place in the arenas."""

    spec: TensorSpec
    unit_index: int
    offset_bytes: int
    """From the start of its unit, in the weights and the gradients alike."""
    state_offset: int
    """In elements, from the start of the optimizer state. Frozen tensors take no room there."""

    def view(self, unit_bytes: torch.Tensor) -> torch.Tensor:
        """This tensor within its unit's weights or gradients, on whichever device they are. If packed, its bytes."""
        if self.spec.packing:
            return unit_bytes[self.offset_bytes :][: self.spec.stored_bytes]
        end = self.offset_bytes + self.spec.size_bytes
        return unit_bytes[self.offset_bytes : end].view(self.spec.dtype).view(self.spec.shape)

    def packed(self, unit_bytes: torch.Tensor) -> PackedTensor:
        assert self.spec.packing
        return PackedTensor(self.spec.packing, self.spec.numel, self.view(unit_bytes))


def views(entries: Sequence[Entry], unit_bytes: torch.Tensor) -> list[torch.Tensor]:
    """`Entry.view` of each, in a third of the torch calls. Every call has to win the GIL back from the update."""
    typed = {dtype: unit_bytes.view(dtype) for dtype in {entry.spec.dtype for entry in entries}}
    found = []
    for entry in entries:
        flat, shape = typed[entry.spec.dtype], entry.spec.shape
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        found.append(flat.as_strided(shape, strides, flat.storage_offset() + entry.offset_bytes // flat.itemsize))
    return found


@dataclass(frozen=True, eq=False)
class Unit:
    """Tensors that cross PCIe in one copy, such as a block.

    The trainable ones come first, so the unit's gradient is laid out like the start of its weights. Packed ones come
    last.
    """

    index: int
    name: str
    entries: tuple[Entry, ...]
    weights: slice
    """Its bytes in the weight arena."""
    gradients: slice
    """Its bytes in the gradient arena."""

    @property
    def weight_bytes(self) -> int:
        return self.weights.stop - self.weights.start

    @property
    def gradient_bytes(self) -> int:
        return self.gradients.stop - self.gradients.start

    @property
    def trainable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.spec.trainable]

    @property
    def state_elements(self) -> int:
        return sum(entry.spec.padded_numel for entry in self.trainable)

    @functools.cached_property
    def packed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.spec.packing]

    @functools.cached_property
    def expanded(self) -> list[Entry]:
        """Where the entries lie once the packed ones are expanded, each with its elements in the packing's order."""
        entries, offset_bytes = [], 0
        for entry in self.entries:
            shape, packing = entry.spec.shape, entry.spec.packing
            shape = (*shape[:-2], shape[-1], shape[-2]) if packing and packing.transposed else shape
            entries.append(
                replace(entry, spec=replace(entry.spec, shape=shape, packing=None), offset_bytes=offset_bytes)
            )
            offset_bytes += entries[-1].spec.stored_bytes
        return entries

    @functools.cached_property
    def expanded_bytes(self) -> int:
        """What a visit needs beside the slot."""
        return sum(entry.spec.stored_bytes for entry in self.expanded) if self.packed else 0


class Layout:
    """Where each of a model's tensors lies in the arenas. The units are in the order of the forward pass."""

    def __init__(self, units: Mapping[str, Sequence[TensorSpec]], state_format: StateFormat = EXACT) -> None:
        self.state_format = state_format
        self.reference_bytes = 0
        """What a frozen copy of the model takes beside this store, if the run keeps one."""
        self.units: list[Unit] = []
        self.weight_bytes = self.gradient_bytes = self.state_elements = 0
        for name, specs in units.items():
            self._append(name, specs)
        self.entries = {entry.spec.name: entry for unit in self.units for entry in unit.entries}
        self.trainable = [entry for unit in self.units for entry in unit.trainable]
        self.split_master = any(map(self.is_split, self.trainable))
        """Whether masters are kept as bf16 plus a remainder. If not, the weights are the masters."""

    def _append(self, name: str, specs: Sequence[TensorSpec]) -> None:
        entries = []
        weight_bytes = gradient_bytes = 0
        for spec in sorted(specs, key=lambda spec: (not spec.trainable, spec.packing is not None)):
            entries.append(Entry(spec, len(self.units), weight_bytes, self.state_elements))
            weight_bytes += spec.stored_bytes
            if spec.trainable:
                gradient_bytes = weight_bytes
                self.state_elements += spec.padded_numel
        weights = slice(self.weight_bytes, self.weight_bytes + weight_bytes)
        gradients = slice(self.gradient_bytes, self.gradient_bytes + gradient_bytes)
        self.units.append(Unit(len(self.units), name, tuple(entries), weights, gradients))
        self.weight_bytes, self.gradient_bytes = weights.stop, gradients.stop

    @property
    def parameters(self) -> int:
        return sum(entry.spec.numel for entry in self.entries.values())

    @property
    def has_packed(self) -> bool:
        return any(unit.packed for unit in self.units)

    @property
    def expanded_bytes(self) -> int:
        """Of the largest unit. Only one is expanded at a time."""
        return max((unit.expanded_bytes for unit in self.units), default=0)

    def is_split(self, entry: Entry) -> bool:
        """Whether the tensor's fp32 master is kept as its bf16 weight plus a remainder. See master.py."""
        return self.state_format.master_weights and entry.spec.trainable and entry.spec.dtype == torch.bfloat16

    def is_exact(self, entry: Entry) -> bool:
        """Whether the tensor has AdamW's exact state: an fp32 master and fp32 moments."""
        has_master = self.is_split(entry) or entry.spec.dtype == torch.float32
        return has_master and not self.state_format.eight_bit_moments

    def is_exact_bf16(self, entry: Entry) -> bool:
        """Whether it has that state and a split master, which is the default on a GPU."""
        return self.is_exact(entry) and self.is_split(entry)

    def with_state(self, state_format: StateFormat) -> "Layout":
        layout = Layout({unit.name: [entry.spec for entry in unit.entries] for unit in self.units}, state_format)
        layout.reference_bytes = self.reference_bytes
        return layout

    @property
    def state_kinds(self) -> dict[str, StateKind]:
        """The kinds of optimizer state, each of which has one arena."""
        kinds = {"remainder": StateKind(torch.int16)} if self.split_master else {}
        if not self.state_format.eight_bit_moments:
            return kinds | {"exp_avg": StateKind(torch.float32), "exp_avg_sq": StateKind(torch.float32)}
        bases = dict.fromkeys(("exp_avg_base", "exp_avg_sq_base"), StateKind(torch.int16, ALIGNMENT))
        return kinds | {"exp_avg": StateKind(torch.int8), "exp_avg_sq": StateKind(torch.uint8)} | bases

    def kinds_of(self, entry: Entry) -> dict[str, StateKind]:
        kinds = self.state_kinds if entry.spec.trainable else {}
        return {name: kind for name, kind in kinds.items() if name != "remainder" or self.is_split(entry)}

    @property
    def state_bytes(self) -> int:
        return sum(kind.size_bytes(self.state_elements) for kind in self.state_kinds.values())

    @property
    def host_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.state_bytes + self.reference_bytes
