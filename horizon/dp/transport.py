"""The engine's transport when there are several ranks: agreeing on each move, and delivering weights.

Note [Agreeing first]
Every rank makes the same visits, even one with no rows or no images, and so hands the same collectives in the same
order to the one thread that issues them. Before it hands any over, a rank allocates all that they need and then
agrees with the others over gloo. So a rank that runs out of memory is never missed in a collective: it says so in its
next agreement, and all give the step up together.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from horizon.dp import reduction
from horizon.dp.world import World
from horizon.plan.ranks import Routes
from horizon.store.layout import ALIGNMENT
from horizon.stream.streams import Mark, Streams
from horizon.stream.transfers import Transfer, Transfers
from horizon.stream.transport import Transport

_FLAGS = 511
"""The flags in one agreement. All have one size, so that a rank which gives up need not know which comes next."""


class _GivenUp(torch.OutOfMemoryError):
    """Another rank ran out of memory."""


class CollectiveTransport(Transport):
    """A transport that keeps all ranks on one schedule, and sums their gradients. See Note [Agreeing first]."""

    def __init__(self, world: World, routes: Routes, streams: Streams) -> None:
        self._world, self._routes, self._streams = world, routes, streams
        self._collectives = streams.add("collective")
        sharded = routes.delivery == "sharded" and world.local_size > 1
        self._devices = reduction.connected(world, "devices", world.on_host, streams.device) if sharded else None
        """The ranks that each upload a shard of the weights, unless every rank uploads them whole."""
        self._reducer = (
            reduction.DeviceReducer(world, routes.chunk_elements, streams, self._collectives)
            if routes.reduction == "gpu"
            else reduction.HostReducer(world, routes.chunk_elements, streams)
        )
        super().__init__(functools.partial(reduction.ReducedGradients, world, self.on_any_rank, self._reducer))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except _GivenUp:
            raise
        except torch.OutOfMemoryError:
            self._agree([], give_up=True)
            raise

    def earliest(self, positions: Sequence[int], sites: int) -> int | None:
        wanted = self.on_any_rank([index in positions for index in range(sites)])
        return wanted.index(True) if True in wanted else None

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        starts = range(0, max(len(flags), 1), _FLAGS)
        return [flag for start in starts for flag in self._agree(flags[start : start + _FLAGS])]

    def _agree(self, flags: list[bool], give_up: bool = False) -> list[bool]:
        votes = torch.zeros(1 + _FLAGS, dtype=torch.uint8)
        votes.numpy()[: 1 + len(flags)] = [give_up, *flags]
        self._world.everyone.all_reduce(votes, dist.ReduceOp.MAX)
        given_up, *agreed = votes.numpy()[: 1 + len(flags)].astype(bool).tolist()
        if given_up and not give_up:
            raise _GivenUp("another rank ran out of device memory")
        return agreed

    def deliver(self, transfers: Transfers, label: str, weights: Tensor, update: Mark | None) -> Transfer:
        """Each rank uploads its shard of a bucket, and they gather that bucket while the next one uploads."""
        if self._devices is None or not len(weights):
            return transfers.upload(label, weights, update)
        devices, streams = self._devices, self._streams
        multiple = devices.size * ALIGNMENT
        buffer = transfers.allocate(-(-len(weights) // multiple) * multiple)
        self.on_any_rank([])  # See Note [Agreeing first].
        after = [streams.compute.mark(), *([] if update is None else [update])]
        bucket_bytes = -(-4 * self._routes.chunk_elements // multiple) * multiple
        for bucket, source in zip(buffer.split(bucket_bytes), weights.split(bucket_bytes), strict=True):
            shard_bytes = len(bucket) // devices.size
            shard = source[devices.index * shard_bytes :][:shard_bytes]
            pair = bucket[devices.index * shard_bytes :][: len(shard)], shard
            uploaded = streams.upload.submit(label, functools.partial(reduction.copy, [pair]), *after)
            done = self._collectives.submit(f"gather {label}", functools.partial(devices.all_gather, bucket), uploaded)
        return transfers.expect(Transfer(buffer, done, update))
