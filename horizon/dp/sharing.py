"""One store for all the ranks of a host, and its update divided among them.

Note [Update across ranks]
A unit is current once every rank has done its share of the update. A thread on each rank passes a barrier for each
unit in turn, and uploads wait for that: see Note [Update before upload]. The next update cannot begin too early
either, because it needs the global norm, which no rank has until all have finished their uploads and drains.
"""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from horizon.dp.placement import threads_on
from horizon.dp.team import Team
from horizon.errors import HorizonError
from horizon.optim import Updates, updates
from horizon.store import Entry, Layout, Store, Unit
from horizon.store.arena import Arena, mapped


class SharedArena(Arena):
    """An anonymous file that every rank of the host maps. It has no name, so nothing outlives the ranks."""

    def __init__(self, team: Team, size_bytes: int, *, pinned: bool = False) -> None:
        self._pinned, first = pinned, team.on_host[0]
        descriptor = -1
        if team.rank == first:
            descriptor = os.memfd_create("horizon")
            os.ftruncate(descriptor, max(size_bytes, 1))
        path = team.gather(f"/proc/{os.getpid()}/fd/{descriptor}")[first]
        try:
            with open(path, "r+b") as file:  # noqa: PTH123
                self.bytes = mapped(mmap.mmap(file.fileno(), max(size_bytes, 1)))[:size_bytes]
        except OSError as error:
            raise HorizonError(
                f"Rank {team.rank} cannot map the memory of rank {first} ({error.strerror}): "
                "run a host's ranks as one user, in one container"
            ) from error
        team.everyone.barrier()
        if team.rank == first:
            os.close(descriptor)

    def settle(self) -> None:
        """Pinning faults every page in, so it waits until each rank has touched those that should be near it."""
        if self._pinned and len(self.bytes):
            self._pin()


def shared_store(team: Team, layout: Layout, **options: Any) -> Store:
    arenas: list[SharedArena] = []

    def allocate(size_bytes: int, *, pinned: bool = False) -> Arena:
        arenas.append(SharedArena(team, size_bytes, pinned=pinned))
        return arenas[-1]

    def touch(chunk: tuple[Entry, int]) -> None:
        """Reading a byte of each page puts it on this rank's NUMA node."""
        entry, start = chunk
        name, numel = entry.spec.name, entry.spec.numel
        with store.state(name) as state:
            for tensor in (store.weight(name), store.gradient(name), *state.values()):
                pages = tensor.view(-1).view(torch.uint8).numpy()
                stop = min(start + updates.CHUNK_ELEMENTS, numel)
                pages[len(pages) * start // numel : len(pages) * stop // numel : mmap.PAGESIZE].max(initial=0)

    store = Store(layout, allocate=allocate, **options)
    with team.excused(), threads_on(team.cpus), ThreadPoolExecutor(team.cores) as pool:
        list(pool.map(touch, own_chunks(layout, team.local_rank, team.local_size)))
    team.everyone.barrier()
    with team.excused():
        for arena in arenas:
            arena.settle()
    return store


def own_chunks(layout: Layout, local_rank: int, local_size: int) -> Iterator[tuple[Entry, int]]:
    """The tensor and first element of each chunk that a rank updates. Every unit is spread over all the ranks."""
    loads = [0] * local_size
    for entry in layout.trainable:
        for start in range(0, entry.spec.numel, updates.CHUNK_ELEMENTS):
            owner = loads.index(min(loads))
            loads[owner] += min(updates.CHUNK_ELEMENTS, entry.spec.numel - start)
            if owner == local_rank:
                yield entry, start


class SharedUpdates(Updates):
    """See Note [Update across ranks]."""

    def __init__(self, team: Team, store: Store, *options: Any) -> None:
        super().__init__(store, *options)
        self.share = frozenset(own_chunks(store.layout, team.local_rank, team.local_size))
        self._cpus, self._group = team.cpus, team.group("updates", team.on_host)
        self._barriers = ThreadPoolExecutor(1, "horizon-update-barrier")
        self._current: dict[Unit, Future[None]] = {}
        self._failure: BaseException | None = None

    def submit(self, touched: set[str], *arguments: Any) -> None:
        with threads_on(self._cpus):
            super().submit(touched, *arguments)
        units = [unit for unit in self._store.layout.units if any(e.spec.name in touched for e in unit.trainable)]
        own = super().update_of
        self._current = {unit: self._barriers.submit(self._pass_barrier, own(unit)) for unit in units}

    def _pass_barrier(self, own: Future[None] | None) -> None:
        # After a failure, one more barrier would pass for the one that was missed.
        if self._failure is not None:
            raise self._failure
        try:
            if own is not None:
                own.result()
            self._group.barrier()
        except BaseException as error:
            self._failure = error
            raise

    def update_of(self, unit: Unit) -> Future[None] | None:
        return self._current.get(unit)

    def wait(self) -> None:
        super().wait()
        for current in self._current.values():
            current.result()

    def close(self) -> None:
        # The other ranks may still want the store, so this rank's share is finished first.
        self._barriers.shutdown()
        super().close()
