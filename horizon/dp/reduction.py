"""Summing a unit's gradient over the ranks in fp32, a bucket at a time, and rounding it once into the store.

Each rank of a host finishes one shard of each bucket, always the same. So what an earlier wave left in the store is
read back only by the rank that wrote it, and the squares for the norm are counted once: see Note [Final gradients].
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from horizon.dp.affinity import threads_on
from horizon.dp.group import Group
from horizon.dp.sharing import SharedArena
from horizon.dp.world import World
from horizon.errors import HorizonError
from horizon.plan.ranks import HOST_SLOTS
from horizon.store import Entry, Unit
from horizon.stream.gradients import Gradients
from horizon.stream.streams import Mark, Stream, Streams
from horizon.stream.transfers import Transfer

_SLICE_ELEMENTS = 1 << 18
"""What one core sums at a time. Fixed, so that the norm does not depend on the number of cores."""


@dataclass
class Bucket:
    """Consecutive elements of one dtype in a unit's gradient, which are reduced in one collective."""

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
    """A way to sum buckets over the ranks and put the result in the store."""

    bucket_elements: int

    def scratch_bytes(self, buckets: Sequence[Bucket]) -> int:
        """The device memory that `reduce` needs."""
        return 0

    def reduce(
        self, label: str, buckets: Sequence[Bucket], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        """Start reducing the buckets into the store. If `earlier` marks an earlier wave's, they are added to that.

        Returns the mark after which they are there, and a function that then gives this rank's sum of squares.
        """


class ReducedGradients(Gradients):
    """One rank's gradients, which a `Reducer` sums with the other ranks' in place of a drain."""

    def __init__(
        self, world: World, on_any_rank: Callable[[list[bool]], list[bool]], reducer: Reducer, *step: Any
    ) -> None:
        """`step` has the arguments of `Gradients`."""
        super().__init__(*step)
        self._world, self._on_any_rank, self._reducer = world, on_any_rank, reducer
        self._marks: dict[Unit, Mark] = {}
        self._squares: dict[Unit, Callable[[], float]] = {}

    def let_wait(self, unit: Unit, calls: int) -> None:
        """No gradient waits to be added at once, since the reducers need fp32 sums."""

    def drain(self, unit: Unit, *, final: bool, keep: bool = False) -> None:
        """The reducer fetches earlier waves' shards itself, off the compute stream, so `prefetch` finds nothing to do.

        Ranks update in one pass and never ahead, so the unit's upload has waited until its old gradient was read.
        """
        if not unit.trainable:
            return
        sums = {e: self._sums.pop(e.spec.name).reshape(-1) for e in unit.trainable if e.spec.name in self._sums}
        buckets = list(self._buckets(unit, sums))
        scratch = self._transfers.allocate(self._reducer.scratch_bytes(buckets))
        touched = self._on_any_rank([entry in sums for entry in unit.trainable])  # See Note [Agreeing first].
        if any(touched):
            self.touched.update(entry.spec.name for entry in itertools.compress(unit.trainable, touched))
            done, self._squares[unit] = self._reducer.reduce(unit.name, buckets, scratch, self._marks.get(unit))
            self._marks[unit] = done
            for buffer in (scratch, *sums.values()):
                self._transfers.hold(Transfer(buffer.view(torch.uint8), done))

    def norm(self) -> float:
        """Every host holds the same gradient. The first one's norm is taken, so that all clip alike to the bit."""
        own = math.fsum(squares() for squares in self._squares.values())
        self._on_any_rank([])
        return math.sqrt(sum(self._world.gather(own)[: self._world.local_size]))

    def _buckets(self, unit: Unit, sums: dict[Entry, Tensor]) -> Iterator[Bucket]:
        size, index, step = self._world.local_size, self._world.local_rank, self._reducer.bucket_elements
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
                yield Bucket(shard_elements * size, parts, whole[index * shard_elements :][:shard_elements])


class DeviceReducer(Reducer):
    """A reducer that reduce-scatters between the GPUs. Each drains only its shards, so a gradient crosses once."""

    def __init__(self, world: World, bucket_elements: int, streams: Streams, collectives: Stream) -> None:
        self.bucket_elements, self._streams, self._collectives = bucket_elements, streams, collectives
        self._devices = connected(world, "devices", world.on_host, streams.device)
        self._hosts = connected(world, "hosts", world.across_hosts, streams.device) if world.hosts > 1 else None
        self._staging = torch.empty(bucket_elements + world.local_size, device=streams.device)

    def scratch_bytes(self, buckets: Sequence[Bucket]) -> int:
        return sum(self._sizes_bytes(buckets))

    def _sizes_bytes(self, buckets: Sequence[Bucket]) -> list[int]:
        """Each bucket's norm, and then each bucket's rounded shard."""
        return [-(-size // 16) * 16 for size in (4 * len(buckets), *(bucket.shard.nbytes for bucket in buckets))]

    def reduce(
        self, label: str, buckets: Sequence[Bucket], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        streams, filled = self._streams, self._streams.compute.mark()
        head, *buffers = scratch.split(self._sizes_bytes(buckets))
        norms = head.view(torch.float32)[: len(buckets)]
        for bucket, buffer, norm in zip(buckets, buffers, norms, strict=True):
            rounded, ready = buffer.view(bucket.shard.dtype)[: len(bucket.shard)], filled
            if earlier is not None:
                fetch = functools.partial(copy, [(rounded, bucket.shard)])
                ready = streams.upload.submit(f"{label} gradient", fetch, filled, earlier)
            work = functools.partial(self._sum, bucket, rounded, norm, earlier is not None)
            summed = self._collectives.submit(f"reduce {label}", work, ready)
            streams.drain.submit(label, functools.partial(copy, [(bucket.shard, rounded)]), summed)
        on_host = torch.empty(len(buckets), pin_memory=scratch.is_cuda)
        done = streams.drain.submit(label, functools.partial(on_host.copy_, norms, non_blocking=True))
        return done, lambda: float(on_host.double().square().sum())

    def _sum(self, bucket: Bucket, rounded: Tensor, norm: Tensor, adds: bool) -> None:
        staging = self._staging[: bucket.elements]
        bucket.fill(staging)
        total = self._devices.reduce_scatter(staging)
        if self._hosts:
            self._hosts.all_reduce(total)
        try:
            _round(total[: len(rounded)], rounded, norm, adds)
        except torch.OutOfMemoryError as error:
            # The other ranks have gone on, so this step cannot be repeated.
            raise HorizonError("The GPU ran out of memory in a reduction: set a lower offload.gpu_memory") from error


class HostReducer(Reducer):
    """A reducer on the CPU: each rank drains its sum to a shared ring, then adds its shard of all, in rank order."""

    def __init__(self, world: World, bucket_elements: int, streams: Streams) -> None:
        self.bucket_elements, self._world, self._streams = bucket_elements, world, streams
        self._ranks = world.group("sums", world.on_host)
        self._hosts = world.group("host sums", world.across_hosts) if world.hosts > 1 else None
        shape = HOST_SLOTS, world.local_size, bucket_elements + world.local_size
        self._arena = SharedArena(world, 4 * math.prod(shape), pinned=streams.device.type == "cuda")
        self._arena.pin()
        self._slots = itertools.cycle(self._arena.bytes.view(torch.float32).view(shape))
        self._summing, self._pool = streams.add("sum"), ThreadPoolExecutor(world.cores, "horizon-sum")
        self._sums: deque[Mark] = deque(maxlen=HOST_SLOTS - 1)

    def reduce(
        self, label: str, buckets: Sequence[Bucket], scratch: Tensor, earlier: Mark | None
    ) -> tuple[Mark, Callable[[], float]]:
        filled, squares = self._streams.compute.mark(), list[float]()
        for bucket in buckets:
            slot = next(self._slots)[:, : bucket.elements]
            # The slot is free once every rank has summed it. Each sum begins with a barrier, so that is certain
            # once this rank has finished the sum after it.
            freed = [self._sums[0]] if len(self._sums) == self._sums.maxlen else []
            work = functools.partial(bucket.fill, slot[self._ranks.index])
            drained = self._streams.drain.submit(label, work, filled, *freed)
            work = functools.partial(self._sum, bucket, slot, drained, squares, earlier is not None)
            self._sums.append(self._summing.submit(f"reduce {label}", work))
        return self._sums[-1], lambda: math.fsum(squares)

    def _sum(self, bucket: Bucket, slot: Tensor, drained: Mark, squares: list[float], adds: bool) -> None:
        if event := drained.result():
            event.synchronize()
        self._ranks.barrier()
        total, *others = slot.unflatten(1, (self._ranks.size, -1))[:, self._ranks.index, : len(bucket.shard)]
        spans = [slice(start, start + _SLICE_ELEMENTS) for start in range(0, len(total), _SLICE_ELEMENTS)]
        norms = torch.empty(len(spans))

        def add(span: slice) -> None:
            for other in others:
                total[span].add_(other[span])

        def finish(span: slice, norm: Tensor) -> None:
            if not self._hosts:
                add(span)  # Here, while the slice is in the cache.
            _round(total[span], bucket.shard[span], norm, adds)

        with threads_on(self._world.cpus):
            if self._hosts and spans:
                list(self._pool.map(add, spans))
                self._hosts.all_reduce(total)
            list(self._pool.map(finish, spans, norms))
        squares.append(float(norms.double().square().sum()))


def connected(world: World, name: str, members: Sequence[int], device: torch.device) -> Group:
    """NCCL connects in its first collective, which is better done before the device's memory fills."""
    group = world.group(name, members, on_device=True)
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
