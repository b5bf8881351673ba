"""The engine's route when there are several ranks: agreement on each move, and delivery.

Note [Agreeing first]
Every rank makes the same visits, even one with no rows or no images, and so hands the same collectives in the same
order to the one thread that issues them. Before it hands any over, a rank allocates all that they need and then
agrees with the others over gloo. So a rank that runs out of memory is never missed in a collective: it says so in its
next agreement, and all give the step up together.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from horizon.dp import reduction
from horizon.dp.team import Team
from horizon.plan.ranks import Routes
from horizon.store import Store
from horizon.store.layout import ALIGNMENT
from horizon.stream import Streams
from horizon.stream.gradients import Gradients
from horizon.stream.route import Route
from horizon.stream.streams import Mark
from horizon.stream.transfers import Transfer, Transfers

if TYPE_CHECKING:
    from horizon.model.template import Template

_FLAGS = 511
"""In one agreement. All have the same size, so that a rank which gives up need not know which one comes next."""


class _GivenUp(torch.OutOfMemoryError):
    """Another rank ran out of memory."""


class TeamRoute(Route):
    """See Note [Agreeing first]."""

    def __init__(self, team: Team, routes: Routes, streams: Streams) -> None:
        self._team, self._routes, self._streams = team, routes, streams
        self._collectives = streams.add("collective")
        self._sharded = routes.delivery == "sharded" and team.local_size > 1
        if self._sharded:
            self._devices = reduction.connected(team, "devices", team.on_host, streams.device)
        self._reducer: reduction.Reducer = (
            reduction.DeviceReducer(team, routes.chunk_elements, streams, self._collectives)
            if routes.reduction == "gpu"
            else reduction.HostReducer(team, routes.chunk_elements, streams)
        )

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
        self._team.everyone.all_reduce(votes, dist.ReduceOp.MAX)
        given_up, *agreed = votes.numpy()[: 1 + len(flags)].astype(bool).tolist()
        if given_up and not give_up:
            raise _GivenUp("another rank ran out of device memory")
        return agreed

    def deliver(self, transfers: Transfers, label: str, weights: Tensor, update: Mark | None) -> Transfer:
        """Each rank uploads its shard of a chunk, and they gather that chunk while the next one uploads."""
        if not self._sharded or not len(weights):
            return transfers.upload(label, weights, update)
        devices, streams = self._devices, self._streams
        multiple = devices.size * ALIGNMENT
        buffer = transfers.allocate(-(-len(weights) // multiple) * multiple)
        self.on_any_rank([])  # See Note [Agreeing first].
        after = [streams.compute.mark(), *([] if update is None else [update])]
        chunk_bytes = -(-4 * self._routes.chunk_elements // multiple) * multiple
        for chunk, source in zip(buffer.split(chunk_bytes), weights.split(chunk_bytes), strict=True):
            shard_bytes = len(chunk) // devices.size
            shard = source[devices.index * shard_bytes :][:shard_bytes]
            pair = chunk[devices.index * shard_bytes :][: len(shard)], shard
            uploaded = streams.upload.submit(label, functools.partial(reduction.copy, [pair]), *after)
            done = self._collectives.submit(f"gather {label}", functools.partial(devices.all_gather, chunk), uploaded)
        return transfers.expect(Transfer(buffer, done, update))

    def gradients(self, template: "Template", store: Store, streams: Streams, transfers: Transfers) -> Gradients:
        return reduction.TeamGradients(template, store, streams, transfers, self._team, self.on_any_rank, self._reducer)
