"""Gradients that never lie whole on the host: each worker fetches a chunk from the device just before it needs it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from horizon.store.scratch import Buffers


class GradientRing:
    def __init__(self, device: torch.device, chunk_bytes: int, workers: int) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = Buffers(chunk_bytes, pinned=self._stream is not None)
        self._buffers.reserve(workers)

    @contextmanager
    def fetch(self, chunk: Tensor) -> Iterator[Tensor]:
        """The device must have finished computing `chunk`, which may be freed once the block is entered."""
        with self._buffers.borrow(chunk.nbytes) as buffer:
            if self._stream:
                torch.cuda.set_stream(self._stream)
            host = buffer.view(chunk.dtype).copy_(chunk, non_blocking=True)
            if self._stream:
                # A blocking event sleeps, and leaves the core to another worker.
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
            yield host
