"""Summing a unit's gradient over the ranks in fp32, a chunk at a time, and rounding it once into the store.

Each rank of a host finishes one shard of each chunk, always the same. So what an earlier wave left in the store is read
back only by the rank that wrote it, and the squares for the norm are counted once. See Note [Final gradients].
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from horizon.dp.group import Group
from horizon.dp.placement import threads_on
from horizon.dp.sharing import SharedArena
from horizon.dp.team import Team
from horizon.errors import HorizonError
from horizon.plan.ranks import HOST_SLOTS
from horizon.store import Entry, Store, Unit
from horizon.stream import Streams
from horizon.stream.gradients import Gradients
from horizon.stream.streams import Mark, Stream
from horizon.stream.transfers import Transfer, Transfers

if TYPE_CHECKING:
    from horizon.model.template import Template

_SLICE_ELEMENTS = 1 << 18
"""What one core sums at a time. Fixed, so that the norm does not depend on the number of cores."""


@dataclass
class Chunk:
    """Consecutive elements of one dtype in a unit's gradient."""

    elements: int
    """Padded to equal shards."""
    parts: list[tuple[int, Tensor]]
    """This rank's sums that lie in it, each with its first element. All the rest counts as zero."""
    shard: Tensor
    """Where in the store this rank's shard goes. It may be short, or empty."""

    def fill(self, staging: Tensor) -> None:
        end = 0
        for start, part in [*self.parts, (self.elements, staging[:0])]:
            if start > end:
                staging[end:start].zero_()
            end = start + len(part)
        copy([(staging[start : start + len(part)], part) for start, part in self.parts])
        self.parts = []


class Reducer(Protocol):
    chunk_elements: int

    def scratch_bytes(self, chunks: Sequence[Chunk]) -> int:
        """The device memory that `reduce` needs."""

    def reduce(
        self, label: str, chunks: Sequence[Chunk], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        """Start adding the chunks to what the mark `earlier` left in the store, or in place of it.

        Gives the mark after which they are there, and what then tells the sum of the squares of this rank's shards.
        """


class TeamGradients(Gradients):
    def __init__(
        self,
        template: "Template",
        store: Store,
        streams: Streams,
        transfers: Transfers,
        team: Team,
        on_any_rank: Callable[[list[bool]], list[bool]],
        reducer: Reducer,
    ) -> None:
        super().__init__(template, store, streams, transfers)
        self._team, self._on_any_rank, self._reducer = team, on_any_rank, reducer
        self._marks: dict[Unit, Mark] = {}
        self._squares: dict[Unit, Callable[[], float]] = {}

    def let_wait(self, unit: Unit, calls: int) -> None:
        """Nothing waits: the reducers take fp32 sums."""

    def prefetch(self, unit: Unit) -> None:
        """Nothing to do: the reducer fetches earlier waves' shards itself, off the compute stream."""

    def drain(self, unit: Unit, reader: Mark | None, *, final: bool, keep: bool = False) -> None:
        """Ranks update in one pass and never ahead, so the unit's upload has waited for `reader` already."""
        if final:
            self.final.add(unit)
        if not unit.trainable:
            return
        sums = {e: self._sums.pop(e.spec.name).reshape(-1) for e in unit.trainable if e.spec.name in self._sums}
        chunks = list(self._chunks(unit, sums))
        scratch = self._transfers.allocate(self._reducer.scratch_bytes(chunks))
        touched = self._on_any_rank([entry in sums for entry in unit.trainable])  # See Note [Agreeing first].
        if any(touched):
            self.touched.update(entry.spec.name for entry in itertools.compress(unit.trainable, touched))
            done, self._squares[unit] = self._reducer.reduce(unit.name, chunks, scratch, self._marks.get(unit))
            self._marks[unit] = done
            for buffer in (scratch, *sums.values()):
                self._transfers.hold(Transfer(buffer.view(torch.uint8), done))

    def norm(self) -> float:
        """Every host holds the same gradient. The first one's norm is taken, so that all clip alike to the bit."""
        own = math.fsum(squares() for squares in self._squares.values())
        self._on_any_rank([])
        return math.sqrt(sum(self._team.gather(own)[: self._team.local_size]))

    def _chunks(self, unit: Unit, sums: dict[Entry, Tensor]) -> Iterator[Chunk]:
        size, index, step = self._team.local_size, self._team.local_rank, self._reducer.chunk_elements
        for dtype, group in itertools.groupby(unit.trainable, lambda entry: entry.spec.dtype):
            entries = list(group)
            first = entries[0].offset_bytes
            end = entries[-1].offset_bytes + entries[-1].spec.size_bytes
            stored = self._store.unit_gradients(unit)[first:end].view(dtype)
            placed = [((e.offset_bytes - first) // dtype.itemsize, sums[e]) for e in entries if e in sums]
            for start in range(0, len(stored), step):
                whole = stored[start : start + step]
                shard_elements = -(-len(whole) // size)
                parts = [
                    (max(offset - start, 0), total[max(start - offset, 0) : start + step - offset])
                    for offset, total in placed
                    if start - len(total) < offset < start + step
                ]
                yield Chunk(shard_elements * size, parts, whole[index * shard_elements :][:shard_elements])


class DeviceReducer:
    """Reduce-scatter between the GPUs. Each drains only its shards, so the host gets every gradient once."""

    def __init__(self, team: Team, chunk_elements: int, streams: Streams, collectives: Stream) -> None:
        self.chunk_elements, self._streams, self._collectives = chunk_elements, streams, collectives
        self._devices = connected(team, "devices", team.on_host, streams.device)
        self._hosts = connected(team, "hosts", team.across_hosts, streams.device) if team.hosts > 1 else None
        self._staging = torch.empty(chunk_elements + team.local_size, device=streams.device)

    def scratch_bytes(self, chunks: Sequence[Chunk]) -> int:
        return sum(self._sizes_bytes(chunks))

    def _sizes_bytes(self, chunks: Sequence[Chunk]) -> list[int]:
        """Each chunk's norm, and then each chunk's rounded shard."""
        return [-(-size // 16) * 16 for size in (4 * len(chunks), *(chunk.shard.nbytes for chunk in chunks))]

    def reduce(
        self, label: str, chunks: Sequence[Chunk], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        streams, filled = self._streams, self._streams.compute.mark()
        head, *buffers = scratch.split(self._sizes_bytes(chunks))
        norms = head.view(torch.float32)[: len(chunks)]
        for chunk, buffer, norm in zip(chunks, buffers, norms, strict=True):
            rounded, ready = buffer.view(chunk.shard.dtype)[: len(chunk.shard)], filled
            if earlier is not None:
                fetch = functools.partial(copy, [(rounded, chunk.shard)])
                ready = streams.upload.submit(f"{label} gradient", fetch, filled, earlier)
            work = functools.partial(self._sum, chunk, rounded, norm, earlier is not None)
            summed = self._collectives.submit(f"reduce {label}", work, ready)
            streams.drain.submit(label, functools.partial(copy, [(chunk.shard, rounded)]), summed)
        on_host = torch.empty(len(chunks), pin_memory=scratch.is_cuda)
        done = streams.drain.submit(label, functools.partial(on_host.copy_, norms, non_blocking=True))
        return done, lambda: float(on_host.double().square().sum())

    def _sum(self, chunk: Chunk, rounded: Tensor, norm: Tensor, adds: bool) -> None:
        staging = self._staging[: chunk.elements]
        chunk.fill(staging)
        total = self._devices.reduce_scatter(staging)
        if self._hosts:
            self._hosts.all_reduce(total)
        try:
            _round(total[: len(rounded)], rounded, norm, adds)
        except torch.OutOfMemoryError as error:
            # The other ranks have gone on, so this step cannot be repeated.
            raise HorizonError("The GPU ran out of memory in a reduction: set a lower offload.gpu_memory") from error


class HostReducer:
    """Every rank drains its whole sum to a shared ring, and adds up its shard of all of them in the ranks' order."""

    def __init__(self, team: Team, chunk_elements: int, streams: Streams) -> None:
        self.chunk_elements, self._team, self._streams = chunk_elements, team, streams
        self._ranks = team.group("sums", team.on_host)
        self._hosts = team.group("host sums", team.across_hosts) if team.hosts > 1 else None
        shape = HOST_SLOTS, team.local_size, chunk_elements + team.local_size
        self._arena = SharedArena(team, 4 * math.prod(shape), pinned=streams.device.type == "cuda")
        self._arena.settle()
        self._slots = itertools.cycle(self._arena.bytes.view(torch.float32).view(shape))
        self._summing, self._pool = streams.add("sum"), ThreadPoolExecutor(team.cores, "horizon-sum")
        self._sums: deque[Mark] = deque(maxlen=HOST_SLOTS - 1)

    def scratch_bytes(self, chunks: Sequence[Chunk]) -> int:
        return 0

    def reduce(
        self, label: str, chunks: Sequence[Chunk], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        filled, squares = self._streams.compute.mark(), list[float]()
        for chunk in chunks:
            slot = next(self._slots)[:, : chunk.elements]
            # A sum begins with a barrier. So once one is over here, all ranks are past the sum before it.
            freed = [self._sums[0]] if len(self._sums) == self._sums.maxlen else []
            work = functools.partial(chunk.fill, slot[self._ranks.index])
            drained = self._streams.drain.submit(label, work, filled, *freed)
            work = functools.partial(self._sum, chunk, slot, drained, squares, earlier is not None)
            self._sums.append(self._summing.submit(f"reduce {label}", work))
        return self._sums[-1], lambda: math.fsum(squares)

    def _sum(self, chunk: Chunk, slot: Tensor, drained: Mark, squares: list[float], adds: bool) -> None:
        if event := drained.result():
            event.synchronize()
        self._ranks.barrier()
        total, *others = slot.unflatten(1, (self._ranks.size, -1))[:, self._ranks.index, : len(chunk.shard)]
        spans = [slice(start, start + _SLICE_ELEMENTS) for start in range(0, len(total), _SLICE_ELEMENTS)]
        norms = torch.empty(len(spans))

        def add(span: slice) -> None:
            for other in others:
                total[span].add_(other[span])

        def finish(span: slice, norm: Tensor) -> None:
            if not self._hosts:
                add(span)  # Here, while the slice is in the cache.
            _round(total[span], chunk.shard[span], norm, adds)

        with threads_on(self._team.cpus):
            if self._hosts and spans:
                list(self._pool.map(add, spans))
                self._hosts.all_reduce(total)
            list(self._pool.map(finish, spans, norms))
        squares.append(float(norms.double().square().sum()))


def connected(team: Team, name: str, members: Sequence[int], device: torch.device) -> Group:
    """NCCL connects in its first collective, which is better done before the device's memory fills."""
    group = team.group(name, members, on_device=True)
    group.all_reduce(torch.zeros(1, device=device))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return group


def copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """From each pair's second to its first. Popped, so that a finished job keeps no device buffer alive."""
    while pairs:
        destination, source = pairs.pop()
        destination.copy_(source, non_blocking=True)


def _round(total: Tensor, rounded: Tensor, norm: Tensor, adds: bool) -> None:
    rounded.copy_(total.add_(rounded) if adds else total)
    torch.linalg.vector_norm(rounded, dtype=torch.float32, out=norm)
