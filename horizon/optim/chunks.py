"""Updating one chunk of the store, wherever its gradient and state are, and in whichever format.

Note [Workers and the GIL]
Every torch call gives up the GIL and takes it again. Slicing tensors for each chunk on every core makes tens of
thousands of such hand-overs a second, which hold up the thread that launches kernels. So the arrays of a chunk that
lies in RAM are made once and kept.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from horizon.optim import adamw, compact
from horizon.optim.ring import GradientRing
from horizon.store import Entry, Store
from horizon.store.master import as_array

_Operands = tuple[Any, Any, dict[str, Any]]
"""A chunk's weights, gradients and state, as tensors or as arrays."""


class Chunk(NamedTuple):
    entry: Entry
    span: slice
    coefficients: np.ndarray
    held: Tensor | None
    """Its unit's gradient, if that is on the device. It is freed with the unit's last chunk."""
    part: adamw.Part = "all"

    def only(self, part: adamw.Part) -> "Chunk":
        return Chunk(self.entry, self.span, self.coefficients, self.held, part)


class ChunkUpdater:
    def __init__(self, store: Store, seed: int, ring: GradientRing | None) -> None:
        self._store, self._seed, self._ring = store, seed, ring
        self._arrays: dict[tuple[Entry, int], _Operands] = {}

    def on_disk(self, chunk: Chunk) -> bool:
        return self._store.on_disk(chunk.entry.spec.name, chunk.span.start)

    def can_take_two_passes(self, chunk: Chunk) -> bool:
        return self._store.layout.is_exact_bf16(chunk.entry) and self._stays_in_memory(chunk)

    @contextmanager
    def updated(self, chunk: Chunk) -> Iterator[None]:
        """The weights are current on entering. They need not wait for the state, which reaches the disk on leaving."""
        spec, state_format = chunk.entry.spec, self._store.layout.state_format
        with self._operands(chunk) as operands:
            if state_format.eight_bit_moments or (spec.dtype == torch.bfloat16 and not state_format.master_weights):
                noise = compact.noise_at(self._seed, spec.name, self._store.steps[spec.name], chunk.span.start)
                compact.update(*operands, chunk.coefficients, noise)
            else:
                adamw.update(*operands, chunk.coefficients, chunk.part)
            yield

    def _stays_in_memory(self, chunk: Chunk) -> bool:
        """Whether its state and its gradient are always at the same place in RAM."""
        return chunk.held is None and not self.on_disk(chunk)

    @contextmanager
    def _operands(self, chunk: Chunk) -> Iterator[_Operands]:
        """See Note [Workers and the GIL]."""
        name, span, key = chunk.entry.spec.name, chunk.span, (chunk.entry, chunk.span.start)
        if chunk.held is None and key in self._arrays:
            yield self._arrays[key]
            return
        with self._store.state(name, span, write=True) as state, self._gradients(chunk) as gradients:
            arrays = {kind: as_array(values) for kind, values in state.items()}
            operands = as_array(self._store.weight(name))[span], as_array(gradients), arrays
            if self._stays_in_memory(chunk):
                self._arrays[key] = operands
            yield operands

    def _gradients(self, chunk: Chunk) -> AbstractContextManager[Tensor]:
        if chunk.held is None:
            return nullcontext(self._store.gradient(chunk.entry.spec.name).view(-1)[chunk.span])
        assert self._ring is not None
        return self._ring.fetch(chunk.entry.view(chunk.held).view(-1)[chunk.span])
