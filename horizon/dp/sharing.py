"""One store for all the ranks of a host, and its update divided among them.

Note [Update across ranks]
A unit is current once every rank has done its share of the update. A thread on each rank passes a barrier for each
unit in turn, and uploads wait for that: see Note [Update before upload]. The next update cannot begin too early
either, because it needs the global norm, which no rank has until all have finished their uploads and drains.
"""

import logging
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from horizon.dp.affinity import threads_on
from horizon.dp.world import World
from horizon.errors import HorizonError
from horizon.optim import Optimizer, chunks
from horizon.store import Entry, Layout, Store, Unit, huge_pages
from horizon.store.arena import Arena
from horizon.stream.streams import Stream
from horizon.stream.timeline import Timeline

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class SharedArena(Arena):
    """An anonymous file that every rank of the host maps. It has no name, so nothing outlives the ranks."""

    def __init__(self, world: World, size_bytes: int, *, pinned: bool = False) -> None:
        self._pinned, first = pinned, world.on_host[0]
        descriptor = -1
        if world.rank == first:
            descriptor = os.memfd_create("horizon")
            os.ftruncate(descriptor, max(size_bytes, 1))
        path = world.gather(f"/proc/{os.getpid()}/fd/{descriptor}")[first]
        try:
            with open(path, "r+b") as file:  # noqa: PTH123
                self.bytes = huge_pages.map_aligned(file.fileno(), max(size_bytes, 1))[:size_bytes]
        except OSError as error:
            raise HorizonError(
                f"Rank {world.rank} cannot map the memory of rank {first} ({error.strerror}): "
                "run a host's ranks as one user, in one container"
            ) from error
        world.everyone.barrier()
        if world.rank == first:
            os.close(descriptor)

    def holds(self, part: torch.Tensor) -> bool:
        return 0 <= part.data_ptr() - self.bytes.data_ptr() < len(self.bytes)

    def pin(self) -> None:
        """Pin it, if that was asked for. This faults every page in, so each rank must first touch its own."""
        if self._pinned and len(self.bytes):
            self._pin()


def shared_store(world: World, layout: Layout, *, pinned: bool) -> Store:
    """A store that all ranks of the host map, with each rank's chunks on its own NUMA node."""
    arenas: list[SharedArena] = []

    def allocate(size_bytes: int, *, pinned: bool = False) -> Arena:
        arenas.append(SharedArena(world, size_bytes, pinned=pinned))
        return arenas[-1]

    def parts(chunk: tuple[Entry, int]) -> Iterator[torch.Tensor]:
        """The chunk's bytes in each array."""
        entry, start = chunk
        name, numel = entry.spec.name, entry.spec.numel
        stop = min(start + chunks.CHUNK_ELEMENTS, numel)
        with store.state(name) as state:
            for tensor in (store.weight(name), store.gradient(name), *state.values()):
                pages = tensor.view(-1).view(torch.uint8)
                yield pages[len(pages) * start // numel : len(pages) * stop // numel]

    def make_huge(chunk: tuple[Entry, int]) -> list[tuple[int, int]]:
        return [huge_pages.make_huge(each.bytes, part) for part in parts(chunk) for each in arenas if each.holds(part)]

    def touch(chunk: tuple[Entry, int]) -> None:
        """Reading a byte of each page puts it on this rank's NUMA node."""
        for part in parts(chunk):
            part.numpy()[:: mmap.PAGESIZE].max(initial=0)

    def on_own_chunks(work: Callable[[tuple[Entry, int]], Any]) -> list[Any]:
        with world.without_timeout(), threads_on(world.cpus), ThreadPoolExecutor(world.cores) as pool:
            return list(pool.map(work, own_chunks(layout, world.local_rank, world.local_size)))

    store = Store(layout, allocate=allocate, pinned=pinned)
    # Before any rank touches the rest, since a page that another rank is faulting in cannot be merged.
    counts = [pair for pairs in on_own_chunks(make_huge) for pair in pairs]
    asked, made = world.sum(sum(pair[0] for pair in counts), sum(pair[1] for pair in counts))
    if made < asked / 2:
        logger.warning(
            "The kernel gave the ranks' store %d of %d huge pages, so pinning and updates are slower: "
            "see 'Huge pages' in docs/multi-gpu.md",
            made,
            asked,
        )
    on_own_chunks(touch)
    world.everyone.barrier()
    with world.without_timeout():
        for arena in arenas:
            arena.pin()
    return store


def own_chunks(layout: Layout, local_rank: int, local_size: int) -> Iterator[tuple[Entry, int]]:
    """The tensor and first element of each chunk that a rank updates. Every unit is spread over all the ranks."""
    loads = [0] * local_size
    for entry, start in chunks.all_chunks(layout):
        owner = loads.index(min(loads))
        loads[owner] += min(chunks.CHUNK_ELEMENTS, entry.spec.numel - start)
        if owner == local_rank:
            yield entry, start


class SharedOptimizer(Optimizer):
    """One rank's share of the update of a shared store. See Note [Update across ranks]."""

    def __init__(self, world: World, store: Store, cores: int, seed: int) -> None:
        super().__init__(store, cores, seed, share=own_chunks(store.layout, world.local_rank, world.local_size))
        self._cpus, self._group = world.cpus, world.group("updates", world.on_host)
        # After a failure a stream runs no more jobs. Other ranks would take the next barrier for the skipped one.
        self._barriers = Stream("update-barrier", _CPU, Timeline(_CPU), synchronous=False)
        self._current: dict[Unit, Future[None]] = {}

    def set_passes(self, *, two_passes: bool) -> None:
        """Always one pass. A drain would wait for only its own rank's second pass, and overwrite what others read."""

    def submit(self, touched: set[str], *arguments: Any) -> None:
        with threads_on(self._cpus):
            super().submit(touched, *arguments)
        self._current = {}
        for unit in self._store.layout.units:
            if any(entry.spec.name in touched for entry in unit.trainable):
                own = filter(None, [super().update_of(unit)])  # A rank may have no share of a small unit.
                self._current[unit] = self._barriers.submit(unit.name, self._group.barrier, *own)

    def update_of(self, unit: Unit) -> Future[None] | None:
        return self._current.get(unit)

    def wait(self) -> None:
        super().wait()
        for current in self._current.values():
            current.result()

    def close(self) -> None:
        # The other ranks may still want the store, so this rank's share is finished first.
        wait(self._current.values())
        self._barriers.close()
        super().close()
