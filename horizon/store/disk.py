"""A store that keeps a part of its optimizer state on the disk.

The state of each tensor's last elements goes to the disk, in whole spans and in proportion to the tensor's size. The
I/O is then spread evenly over the units, so it overlaps the CPU optimizer in whichever order they are updated.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from horizon.store.layout import SPAN_ELEMENTS, Layout
from horizon.store.scratch import PAGE_BYTES, BufferPool, ScratchFile, page_start, whole_pages
from horizon.store.store import Store

DISK_THREADS = 8
"""The most threads that use the disk's state at one time, whether they update, load or save it."""


def buffer_bytes(layout: Layout) -> int:
    """The size of a buffer that holds any one span of state."""
    elements = min(SPAN_ELEMENTS, max(entry.spec.numel for entry in layout.trainable))
    return sum(whole_pages(kind.size_bytes(elements)) + PAGE_BYTES for kind in layout.state_kinds.values())


@dataclass(frozen=True)
class _Placement:
    """Where one tensor's optimizer state lies: its start in the arenas, and its tail in the file."""

    in_memory: int
    """How many of the tensor's first elements have their state in the arenas."""
    arena_offset: int
    """Where that state starts in the arenas, in elements."""
    file_offsets: dict[str, int]
    """Where the tail's state starts in the file, in bytes, by kind."""


class DiskStore(Store):
    """A store whose optimizer state is partly in a scratch file."""

    def __init__(self, layout: Layout, folder: str, disk_bytes: int, **options: Any) -> None:
        """At least `disk_bytes` of the state go to the disk, and less than a span more."""
        self._placements: dict[str, _Placement] = {}
        arena_elements = file_bytes = 0
        for entry in layout.trainable:
            padded = entry.spec.padded_numel
            # The share in memory is cumulative, so what one tensor loses by rounding down goes to the next.
            room = (entry.state_offset + padded) * (layout.state_bytes - disk_bytes) // layout.state_bytes
            room = max(room - arena_elements, 0)
            in_memory = padded if padded <= room else room // SPAN_ELEMENTS * SPAN_ELEMENTS
            self._placements[entry.spec.name] = placement = _Placement(in_memory, arena_elements, {})
            arena_elements += in_memory
            for key, kind in layout.kinds_of(entry).items():
                placement.file_offsets[key] = file_bytes
                file_bytes += whole_pages(kind.size_bytes(padded - in_memory))
        self._file, self._buffers = ScratchFile(folder, file_bytes), BufferPool(buffer_bytes(layout))
        super().__init__(layout, state_elements=arena_elements, **options)

    def on_disk(self, name: str, element: int) -> bool:
        return element >= self._placements[name].in_memory

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def state(
        self, name: str, span: slice = slice(None), kinds: Collection[str] | None = None, *, write: bool = False
    ) -> Iterator[dict[str, torch.Tensor]]:
        """What is on the disk is read on entering and, with `write`, written on leaving. See Note [Whole pages]."""
        placement = self._placements[name]
        start, stop, wanted = self._select(name, span, kinds)
        held = min(start, placement.in_memory), min(stop, placement.in_memory)
        in_arenas = self._in_arenas(placement.arena_offset + held[0], placement.arena_offset + held[1], wanted)
        if stop <= placement.in_memory:
            yield in_arenas
            return
        # In bytes from the start of the tail, so the part of the span that is in memory is negative.
        ranges = {
            key: [kind.size_bytes(element - placement.in_memory) for element in (start, stop)]
            for key, kind in wanted.items()
        }
        sizes = [whole_pages(end) - page_start(begin) for begin, end in ranges.values()]
        # The rest of a tensor's last page is padding, so that page can be written whole, without the lock.
        ends_tensor = stop == self.layout.entries[name].spec.numel
        with self._buffers.borrow(sum(sizes)) as buffer:
            state, writes = {}, []
            for (key, (begin, end)), pages in zip(ranges.items(), buffer.split(sizes) if sizes else (), strict=True):
                origin = page_start(begin)
                first_read = max(origin, 0)
                file_offset, file_pages = placement.file_offsets[key] + first_read, pages[first_read - origin :]
                self._file.read(file_offset, file_pages)
                state[key] = pages[begin - origin : end - origin].view(wanted[key].dtype)
                state[key][: len(in_arenas[key])] = in_arenas[key]
                changed = slice(max(begin, 0) - first_read, None if ends_tensor else end - first_read)
                writes.append((file_offset, file_pages, changed))
            yield state
            if write:
                for key, values in in_arenas.items():
                    values.copy_(state[key][: len(values)])
                for file_offset, file_pages, changed in writes:
                    self._file.write(file_offset, file_pages, changed)
