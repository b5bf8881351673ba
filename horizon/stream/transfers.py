"""Every copy between the host and the device, and so every wait between streams.

Note [Buffer reuse]
Device buffers come from torch's allocator on the compute stream, which hands memory out again as soon as it is freed,
trusting that stream's order. So a copy starts only after the compute stream has reached the point where its buffer
was allocated or filled, and a buffer is freed only after the compute stream has waited for the copy.

Note [Update before upload]
The CPU optimizer updates a unit's weights while the next forward is running. An upload waits for that unit's update.
So does the unit's next drain, which would overwrite the gradient that the update reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from horizon.stream.disk_stash import DiskRange
from horizon.stream.streams import Mark, NonBlocking, Streams


class Wait(Enum):
    """The name of each wait between lanes: which lane waits, and for which."""

    UPLOAD_AFTER_COMPUTE = auto()
    UPLOAD_AFTER_UPDATE = auto()
    COMPUTE_AFTER_UPLOAD = auto()
    DRAIN_AFTER_COMPUTE = auto()
    DRAIN_AFTER_UPDATE = auto()
    COMPUTE_AFTER_DRAIN = auto()
    UPDATE_AFTER_DRAIN = auto()


def awaited(marks: dict[Wait, Mark | None]) -> list[Mark]:
    """The marks to wait for. Every wait passes through here under its name, so that a test can switch one off."""
    return [mark for mark in marks.values() if mark is not None]


@dataclass(eq=False)
class Transfer:
    """A device buffer, kept together with the mark after which its copy is over."""

    buffer: Tensor
    done: Mark
    update: Mark | None = None


class Transfers:
    """One step's uploads and drains. It keeps each device buffer until its copy is over."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._uploads: set[Transfer] = set()
        self._drains: list[Transfer] = []
        self._older_drains: list[Transfer] = []

    def allocate(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.streams.device)

    def upload(
        self, label: str, host: Tensor | DiskRange, update: Mark | None = None, into: Tensor | None = None
    ) -> Transfer:
        """Start a copy to a new buffer, or to the start of `into`.

        See Note [Buffer reuse] and Note [Update before upload].
        """
        buffer = self.allocate(host.nbytes) if into is None else into
        copy = _copy(buffer if into is None else into[: host.nbytes], host)
        after = awaited({Wait.UPLOAD_AFTER_COMPUTE: self.streams.compute.mark(), Wait.UPLOAD_AFTER_UPDATE: update})
        return self.expect(Transfer(buffer, self.streams.upload.submit(label, copy, *after), update))

    def expect(self, transfer: Transfer) -> Transfer:
        """Track a buffer that another stream is filling, so that `receive` waits for it."""
        self._uploads.add(transfer)
        return transfer

    def receive(self, transfer: Transfer) -> Tensor:
        """An upload's buffer, safe to compute with."""
        if transfer in self._uploads:
            cause = "update" if transfer.update is not None and not transfer.update.done() else "upload"
            self.streams.compute.wait(cause, *awaited({Wait.COMPUTE_AFTER_UPLOAD: transfer.done}))
            self._uploads.remove(transfer)
        return transfer.buffer

    def release(self, transfer: Transfer) -> None:
        """Free an upload's buffer. It may have been prefetched and never used, so its copy is waited for first."""
        self.receive(transfer)
        self._free(transfer)

    def drain(self, label: str, buffer: Tensor, host: Tensor | DiskRange, reader: Mark | None = None) -> None:
        """Start a copy of a buffer that the compute stream is filling to `host`, once `reader` is done with that."""
        after = awaited({Wait.DRAIN_AFTER_COMPUTE: self.streams.compute.mark(), Wait.DRAIN_AFTER_UPDATE: reader})
        self.hold(Transfer(buffer, self.streams.drain.submit(label, _copy(host, buffer), *after)))

    def hold(self, transfer: Transfer) -> None:
        """Keep a buffer that another stream is reading, until `retire_drains` has waited for it."""
        self._drains.append(transfer)

    def retire_drains(self, wait: Wait = Wait.COMPUTE_AFTER_DRAIN) -> None:
        """Free the drains begun before the previous call, so that each overlaps one unit's compute.

        This is also what makes it safe to upload drained bytes again, which is never done sooner than two calls later.
        """
        for transfer in self._older_drains:
            self.streams.compute.wait("drain", *awaited({wait: transfer.done}))
            self._free(transfer)
        self._older_drains, self._drains = self._drains, []

    def finish_drains(self) -> None:
        """Once the compute stream has finished too, every gradient is in the store for the update to read."""
        self.retire_drains(Wait.UPDATE_AFTER_DRAIN)
        self.retire_drains(Wait.UPDATE_AFTER_DRAIN)

    def _free(self, transfer: Transfer) -> None:
        del transfer.buffer


def _copy(destination: Tensor | DiskRange, source: Tensor | DiskRange) -> Callable[[], object]:
    operands: list[Any] = [destination, source]
    # The job pops its operands, because its thread still holds it when it is done and would keep the buffer alive.
    if isinstance(source, DiskRange):
        return lambda: source.stash.read(source.offset_bytes, operands.pop(0))
    if isinstance(destination, DiskRange):
        return lambda: destination.stash.write(destination.offset_bytes, operands.pop())

    def copy() -> None:
        operands.pop(0).copy_(operands.pop(), non_blocking=True)

    # A copy through pageable memory holds its thread until the device has caught up.
    return NonBlocking(copy) if (source if destination.is_cuda else destination).is_pinned() else copy
