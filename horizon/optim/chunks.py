"""The pieces that an update is cut into, where they read their gradients, and the order in which they are done.

Note [Workers and the GIL]
Every torch call gives up the GIL and takes it again. Slicing tensors for each chunk on every core makes tens of
thousands of such hand-overs a second, which hold up the thread that launches kernels. So the arrays of a chunk that
lies in RAM are made once and kept.

Note [Two passes]
Memory bandwidth limits the update, and forward needs only the weights. The first pass writes just those, moving 18
bytes a parameter instead of 26. The second computes the same moments again and writes them, behind backward. It reads
the gradient after the unit's upload has gone ahead, so the unit's next drain has to wait for it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from horizon.optim.adamw import Part
from horizon.optim.rules import Operands, Rule
from horizon.store import Entry, Layout, Store
from horizon.store.layout import SPAN_ELEMENTS
from horizon.store.master import as_array
from horizon.store.scratch import BufferPool

CHUNK_ELEMENTS = SPAN_ELEMENTS
"""Small enough for every worker to share in one block, and large enough that the time in Python is negligible."""


class GradientReader:
    """A reader of gradients that backward has drained to the store."""

    fixed_address = True
    """Whether a chunk's gradient is at the same place in every step, so that a view of it may be kept."""

    @contextmanager
    def read(self, store: Store, entry: Entry, span: slice, held: Tensor | None) -> Iterator[Tensor]:
        """A chunk's gradient on the host, valid inside the block. `held` is its unit's, if that is on the device."""
        yield store.gradient(entry.spec.name).view(-1)[span]


class DeviceGradientReader(GradientReader):
    """A reader of gradients that stay on the device: a worker copies each chunk to a pinned buffer when needed."""

    fixed_address = False

    def __init__(self, device: torch.device, chunk_bytes: int, workers: int) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = BufferPool(chunk_bytes, pinned=self._stream is not None, reserved=workers)

    @contextmanager
    def read(self, store: Store, entry: Entry, span: slice, held: Tensor | None) -> Iterator[Tensor]:
        """The device must have finished computing `held`."""
        assert held is not None
        on_device = entry.view(held).view(-1)[span]
        with self._buffers.borrow(on_device.nbytes) as buffer:
            if self._stream:
                torch.cuda.set_stream(self._stream)
            host = buffer.view(on_device.dtype).copy_(on_device, non_blocking=True)
            if self._stream:
                # A blocking event sleeps instead of spinning, which leaves the core to another worker.
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
            yield host


class Chunk:
    """Consecutive elements of one tensor in the store, which one worker updates with one call of a kernel."""

    def __init__(self, store: Store, gradients: GradientReader, entry: Entry, start: int, rule: Rule) -> None:
        self._store, self._gradients = store, gradients
        self.entry, self.span, self.rule = entry, slice(start, start + CHUNK_ELEMENTS), rule
        self.on_disk = store.on_disk(entry.spec.name, start)
        self._stays_in_ram = gradients.fixed_address and not self.on_disk
        self.allows_two_passes = self._stays_in_ram and store.layout.is_exact_bf16(entry)
        self._kept: AbstractContextManager[Operands] | None = None

    def operands(self, held: Tensor | None) -> AbstractContextManager[Operands]:
        """State on the disk is read on entering and written on leaving. See Note [Workers and the GIL]."""
        return self._kept or self._fetch(held)

    @contextmanager
    def _fetch(self, held: Tensor | None) -> Iterator[Operands]:
        store, name = self._store, self.entry.spec.name
        with (
            store.state(name, self.span, write=True) as state,
            self._gradients.read(store, self.entry, self.span, held) as gradients,
        ):
            arrays = {kind: as_array(values) for kind, values in state.items()}
            operands = as_array(store.weight(name))[self.span], as_array(gradients), arrays
            if self._stays_in_ram:
                self._kept = nullcontext(operands)
            yield operands


def all_chunks(layout: Layout) -> list[tuple[Entry, int]]:
    """The tensor and first element of each chunk."""
    return [(entry, start) for entry in layout.trainable for start in range(0, entry.spec.numel, CHUNK_ELEMENTS)]


class Job(NamedTuple):
    """One pass over one chunk, in one step."""

    chunk: Chunk
    coefficients: np.ndarray
    held: Tensor | None
    """The unit's gradient, if that is on the device. It is freed with the unit's last job."""
    part: Part = "all"


def in_order(jobs: list[Job], ahead: list[int], *, two_passes: bool) -> list[Job]:
    """First what forward needs, then what backward does.

    `ahead` has the indices of the units that the device updates for forward, in the order that they are needed again.
    """
    forward, moments = [], []
    later: dict[int, list[Job]] = {index: [] for index in ahead}
    for job in jobs:
        chunk, coefficients, held, _ = job
        if chunk.entry.unit_index in later:
            later[chunk.entry.unit_index].append(job)
        elif two_passes and chunk.allows_two_passes:  # See Note [Two passes].
            forward.append(Job(chunk, coefficients, held, "weights"))
            moments.append(Job(chunk, coefficients, held, "moments"))
        else:
            forward.append(job)
    # The first is the embedding, which a tied head reads before backward begins.
    embedding, *blocks = later.values() or [[]]
    # All through backward, drains wait for second passes and uploads for the units that were updated ahead.
    # So the two lists are interleaved evenly, each in backward's order.
    lists = moments[::-1], [job for block in blocks for job in block]
    placed = [(index / len(each), job) for each in lists for index, job in enumerate(each)]
    return [*forward, *embedding, *(job for _, job in sorted(placed, key=lambda pair: pair[0]))]
