"""A store that keeps a part of its optimizer state on the disk.

Each tensor gives its tail to the disk, in whole spans and in proportion to its size. The disk's work is then spread
evenly over the units, and so runs beside the cores' in whichever order the units are updated.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from horizon.store.layout import SPAN_ELEMENTS, Layout
from horizon.store.scratch import PAGE_BYTES, Buffers, ScratchFile, page_start, whole_pages
from horizon.store.store import Store

DISK_THREADS = 8
"""The most threads that use the disk's state at one time, whether they update, load or save it."""


def buffer_bytes(layout: Layout) -> int:
    """Room for any one span of state."""
    elements = min(SPAN_ELEMENTS, max(entry.spec.numel for entry in layout.trainable))
    return sum(whole_pages(kind.size_bytes(elements)) + PAGE_BYTES for kind in layout.state_kinds.values())


@dataclass(frozen=True)
class _Place:
    in_memory: int
    """How many of the tensor's first elements have their state in the arenas."""
    arena_offset: int
    """In elements."""
    file_offsets: dict[str, int]
    """Of the other elements' state, in bytes, by kind."""


class DiskStore(Store):
    def __init__(self, layout: Layout, folder: str, disk_bytes: int, **options: Any) -> None:
        """At least `disk_bytes` of the state go to the disk, and less than a span more."""
        self._places: dict[str, _Place] = {}
        arena_elements = file_bytes = 0
        for entry in layout.trainable:
            padded = entry.spec.padded_numel
            # Memory's share of all tensors so far, so that what one loses by rounding down goes to the next.
            room = (entry.state_offset + padded) * (layout.state_bytes - disk_bytes) // layout.state_bytes
            room = max(room - arena_elements, 0)
            in_memory = padded if padded <= room else room // SPAN_ELEMENTS * SPAN_ELEMENTS
            self._places[entry.spec.name] = place = _Place(in_memory, arena_elements, {})
            arena_elements += in_memory
            for key, kind in layout.kinds_of(entry).items():
                place.file_offsets[key] = file_bytes
                file_bytes += whole_pages(kind.size_bytes(padded - in_memory))
        self._file, self._buffers = ScratchFile(folder, file_bytes), Buffers(buffer_bytes(layout))
        super().__init__(layout, state_elements=arena_elements, **options)

    def on_disk(self, name: str, element: int) -> bool:
        return element >= self._places[name].in_memory

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def state(
        self, name: str, span: slice = slice(None), kinds: Collection[str] | None = None, *, write: bool = False
    ) -> Iterator[dict[str, torch.Tensor]]:
        """What is on the disk is read on entering and, with `write`, written on leaving. See Note [Whole pages]."""
        place = self._places[name]
        start, stop, wanted = self._select(name, span, kinds)
        held = min(start, place.in_memory), min(stop, place.in_memory)
        in_arenas = self._in_arenas(place.arena_offset + held[0], place.arena_offset + held[1], wanted)
        if stop <= place.in_memory:
            yield in_arenas
            return
        # In bytes from the start of the tail, so the part of the span that is in memory is negative.
        ranges = {
            key: [kind.size_bytes(element - place.in_memory) for element in (start, stop)]
            for key, kind in wanted.items()
        }
        sizes = [whole_pages(end) - page_start(begin) for begin, end in ranges.values()]
        # What follows a tensor's last element in its page is no one's, so that page is written whole.
        ends_tensor = stop == self.layout.entries[name].spec.numel
        with self._buffers.borrow(sum(sizes)) as buffer:
            state, writes = {}, []
            for (key, (begin, end)), pages in zip(ranges.items(), buffer.split(sizes) if sizes else (), strict=True):
                origin = page_start(begin)
                first_read = max(origin, 0)
                file_offset, file_pages = place.file_offsets[key] + first_read, pages[first_read - origin :]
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
