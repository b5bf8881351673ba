"""Block inputs that wait on the disk between forward and backward.

They move in the same jobs of the drain and upload streams as inputs that wait in host memory, so they are written
behind the next block's forward and read ahead of their own backward.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from horizon.store.scratch import BufferPool, ScratchFile, whole_pages

_PIECE_BYTES = 8 << 20
_THREADS = 8
"""Each moves one piece at a time through one buffer, which bounds the host memory."""


class DiskStash:
    """A `Stash` in a file, which grows to what one wave needs."""

    def __init__(self, device: torch.device, folder: str) -> None:
        self._file = ScratchFile(folder)
        on_gpu = device.type == "cuda"
        self._buffers = BufferPool(_PIECE_BYTES, pinned=on_gpu, reserved=_THREADS * on_gpu)
        self._threads = ThreadPoolExecutor(_THREADS, "horizon-stash")
        self._used_bytes = 0

    def take(self, size_bytes: int) -> "DiskRange":
        start, self._used_bytes = self._used_bytes, self._used_bytes + whole_pages(size_bytes)
        return DiskRange(self, start, size_bytes)

    def reset(self) -> None:
        self._used_bytes = 0

    def close(self) -> None:
        self._threads.shutdown()
        self._file.close()

    def write(self, offset_bytes: int, source: Tensor) -> None:
        self._in_pieces(offset_bytes, source, write=True)

    def read(self, offset_bytes: int, destination: Tensor) -> None:
        self._in_pieces(offset_bytes, destination, write=False)

    def _in_pieces(self, offset_bytes: int, tensor: Tensor, *, write: bool) -> None:
        """The copies block. They use the caller's CUDA stream, which has waited for whatever they must follow."""
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def move_piece(start: int) -> None:
            if stream:
                torch.cuda.set_stream(stream)
            piece = tensor[start : start + _PIECE_BYTES]
            with self._buffers.borrow(whole_pages(len(piece))) as pages:
                if write:
                    pages[: len(piece)].copy_(piece)
                    self._file.write(offset_bytes + start, pages)
                else:
                    self._file.read(offset_bytes + start, pages)
                    piece.copy_(pages[: len(piece)])

        jobs = [self._threads.submit(move_piece, start) for start in range(0, len(tensor), _PIECE_BYTES)]
        wait(jobs)  # even after a failure, since the caller may then free the tensor
        for job in jobs:
            job.result()


@dataclass(frozen=True)
class DiskRange:
    """A range of a `DiskStash`, which a transfer takes in place of a host tensor."""

    stash: DiskStash
    offset_bytes: int
    nbytes: int
