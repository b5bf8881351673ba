"""Block inputs that wait on the host between forward and backward."""

from typing import Any

import torch
from torch import Tensor

from horizon.store.arena import Arena
from horizon.stream.disk_stash import DiskRange, DiskStash
from horizon.stream.transfers import Transfer, Transfers

_ARENA_BYTES = 256 << 20
_ALIGNMENT_BYTES = 4096


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    """All that `view_over` needs to make the same view of a copy of the tensor's storage."""
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def view_over(buffer: Tensor, layout: tuple[Any, ...]) -> Tensor:
    dtype, *placement = layout
    return torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage(), *placement)


class Stash:
    """Host memory that is handed out in order and taken back all at once, after each wave."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self._arenas: list[Arena] = []
        self._index = self._used_bytes = 0

    def take(self, size_bytes: int) -> Tensor:
        if self._used_bytes and self._used_bytes + size_bytes > len(self._arenas[self._index].bytes):
            self._index, self._used_bytes = self._index + 1, 0
        # Rounded up by at most a sixteenth, so that a slightly longer input next step seldom needs a new arena.
        grain_bytes = max(_ALIGNMENT_BYTES, 1 << size_bytes.bit_length() >> 5)
        padded_bytes = -(-size_bytes // grain_bytes) * grain_bytes
        if self._index < len(self._arenas) and size_bytes > len(self._arenas[self._index].bytes):
            if self._pinned:
                torch.cuda.synchronize()  # An earlier wave's upload may still be reading it.
            del self._arenas[self._index :]
        if self._index == len(self._arenas):
            # A whole number of inputs of this size. The rest of a step's inputs mostly have the same.
            self._arenas.append(Arena(padded_bytes * max(1, _ARENA_BYTES // padded_bytes), pinned=self._pinned))
        start, self._used_bytes = self._used_bytes, self._used_bytes + padded_bytes
        return self._arenas[self._index].bytes[start : start + size_bytes]

    def reset(self) -> None:
        self._index = self._used_bytes = 0

    def close(self) -> None:
        self._arenas.clear()


class StashedInput:
    """A block's input, whose storage leaves the device after forward and returns before backward."""

    def __init__(self, label: str, tensor: Tensor, transfers: Transfers) -> None:
        self._label, self._tensor, self._transfers = label, tensor, transfers
        self._layout = geometry(tensor)
        self._buffer: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._host: Tensor | DiskRange | None = None
        self._upload: Transfer | None = None

    def buffer(self) -> Tensor:
        assert self._buffer is not None, "the input is on the host"
        return self._buffer

    def leave(self, stash: Stash | DiskStash) -> None:
        self._host = stash.take(self.buffer().numel())
        self._transfers.drain(self._label, self.buffer(), self._host)
        self._tensor.data, self._buffer = self._tensor.new_empty(0), None

    def prefetch(self) -> Transfer:
        assert self._host is not None, "the input has not left the device"
        self._upload = self._upload or self._transfers.upload(self._label, self._host)
        return self._upload

    def bring_back(self) -> None:
        self._buffer = self._transfers.receive(self.prefetch())
        self._tensor.data = view_over(self._buffer, self._layout)

    def release(self) -> None:
        if self._upload:
            self._transfers.release(self._upload)
        self._tensor.data, self._buffer, self._upload = self._tensor.new_empty(0), None, None
