"""The arenas of one model, and access to its tensors by name."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from horizon.store import master
from horizon.store.arena import Arena
from horizon.store.device_cache import DeviceCache
from horizon.store.layout import SPAN_ELEMENTS, Layout, StateKind, Unit
from horizon.store.packing import PackedTensor


class Store:
    """A model's weights, gradients and optimizer state, in host memory.

    It takes no locks: callers wait for queued updates before they read or write it.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        pinned: bool = False,
        pinned_state: bool = False,
        allocate: Callable[..., Arena] = Arena,
        gradients: bool = True,
        state_elements: int | None = None,
    ) -> None:
        """With `gradients=False` there is no room for them here, as they stay on the GPU.

        `state_elements` is for a subclass that keeps the optimizer state of only so many elements in memory.
        """
        state_elements = layout.state_elements if state_elements is None else state_elements
        self.layout = layout
        self.weight_arena = allocate(layout.weight_bytes, pinned=pinned)
        self.gradient_arena = allocate(layout.gradient_bytes * gradients, pinned=pinned)
        self.state_arenas = {
            name: allocate(kind.size_bytes(state_elements), pinned=pinned_state)
            for name, kind in layout.state_kinds.items()
        }
        self.steps = {entry.spec.name: 0 for entry in layout.trainable}
        """How many updates each tensor has had. A tensor with no gradient is skipped, so they can differ."""
        self.device_cache = DeviceCache()

    def unit_weights(self, unit: Unit) -> torch.Tensor:
        self._check_current(unit)
        return self.weight_arena.bytes[unit.weights]

    def unit_gradients(self, unit: Unit) -> torch.Tensor:
        return self.gradient_arena.bytes[unit.gradients]

    def unit_state(self, unit: Unit) -> dict[str, torch.Tensor]:
        """The flat state, by kind, of a unit whose trainable tensors share a dtype. It lines up with the gradient."""
        self._check_current(unit)
        first = unit.trainable[0]
        return self._in_arenas(
            first.state_offset, first.state_offset + unit.state_elements, self.layout.kinds_of(first)
        )

    def weight(self, name: str) -> torch.Tensor:
        """A view of the tensor as it is uploaded. Of a packed one, that is its bytes."""
        entry = self.layout.entries[name]
        return entry.view(self.unit_weights(self.layout.units[entry.unit_index]))

    def packed(self, name: str) -> PackedTensor:
        entry = self.layout.entries[name]
        return entry.packed(self.unit_weights(self.layout.units[entry.unit_index]))

    def gradient(self, name: str) -> torch.Tensor:
        """A view of the last gradient that was copied from the device, before clipping."""
        entry = self.layout.entries[name]
        return entry.view(self.unit_gradients(self.layout.units[entry.unit_index]))

    @contextmanager
    def state(
        self, name: str, span: slice = slice(None), kinds: Collection[str] | None = None, *, write: bool = False
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The optimizer state of a span of a tensor's flat elements, by kind. It is valid only inside the block."""
        start, stop, wanted = self._select(name, span, kinds)
        offset = self.layout.entries[name].state_offset
        yield self._in_arenas(offset + start, offset + stop, wanted)

    def on_disk(self, name: str, element: int) -> bool:
        """Whether the state of the span that starts at `element` must be read from the disk."""
        return False

    def close(self) -> None:
        """Close any files. The arenas are freed with their last view."""

    def _check_current(self, unit: Unit) -> None:
        if unit in self.device_cache.kept:
            raise RuntimeError(f"{unit.name} is used in the store before the device has written it back")

    def _select(self, name: str, span: slice, kinds: Collection[str] | None) -> tuple[int, int, dict[str, StateKind]]:
        entry = self.layout.entries[name]
        self._check_current(self.layout.units[entry.unit_index])
        wanted = {key: kind for key, kind in self.layout.kinds_of(entry).items() if kinds is None or key in kinds}
        return *span.indices(entry.spec.numel)[:2], wanted

    def _in_arenas(self, start: int, stop: int, wanted: dict[str, StateKind]) -> dict[str, torch.Tensor]:
        return {
            key: self.state_arenas[key].bytes.view(kind.dtype)[kind.values(start) : kind.values(stop)]
            for key, kind in wanted.items()
        }

    def write(self, name: str, values: torch.Tensor, start: int = 0) -> None:
        """Set the master from flat element `start` on. A master keeps fp32, fp16 and bf16 values exactly.

        A packed tensor is quantised, and must be written in whole blocks.
        """
        entry = self.layout.entries[name]
        # A span at a time, so that converting a large tensor needs no second copy of it.
        for part in values.detach().reshape(-1).split(SPAN_ELEMENTS):
            span = slice(start, start + part.numel())
            weight = self.weight(name).view(-1)[span]
            if entry.spec.packing:
                self.packed(name).quantise(start, part)
            elif self.layout.is_split(entry):
                with self.state(name, span, ["remainder"], write=True) as state:
                    master.split(part.float().contiguous(), weight, state["remainder"])
            else:
                weight.copy_(part)
            start = span.stop

    def read(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """The master in `dtype`, as consecutive flat slices. A slice may be a view of the store."""
        entry = self.layout.entries[name]
        if entry.spec.packing:
            yield from (part.to(entry.spec.dtype).to(dtype) for part in self.packed(name).slices(entry.spec.shape))
            return
        weight = self.weight(name).view(-1)
        for start in range(0, entry.spec.numel, SPAN_ELEMENTS):
            span = slice(start, start + SPAN_ELEMENTS)
            if self.layout.is_split(entry) and dtype != torch.bfloat16:
                with self.state(name, span, ["remainder"]) as state:
                    values = master.join(weight[span], state["remainder"])
                yield values.to(dtype)
            else:
                yield weight[span].to(dtype)

    def master(self, name: str) -> torch.Tensor:
        """A whole copy of the master in fp32."""
        return torch.cat([torch.empty(0), *self.read(name, torch.float32)]).view(self.layout.entries[name].spec.shape)
