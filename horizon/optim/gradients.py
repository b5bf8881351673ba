"""Where the optimizer reads gradients from: the store, or the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from horizon.store import Entry, Store
from horizon.store.scratch import BufferPool


class GradientReader:
    """Reads gradients that backward has drained to the store."""

    fixed_address = True
    """Whether a chunk's gradient is at the same place in every step, so that a view of it may be kept."""

    @contextmanager
    def read(self, store: Store, entry: Entry, span: slice, held: Tensor | None) -> Iterator[Tensor]:
        """A chunk's gradient on the host, valid inside the block. `held` is its unit's, if that is on the device."""
        yield store.gradient(entry.spec.name).view(-1)[span]


class DeviceGradientReader(GradientReader):
    """Reads gradients that stay on the device: a worker copies each chunk to a pinned buffer when it needs it."""

    fixed_address = False

    def __init__(self, device: torch.device, chunk_bytes: int, workers: int) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = BufferPool(chunk_bytes, pinned=self._stream is not None)
        self._buffers.reserve(workers)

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
