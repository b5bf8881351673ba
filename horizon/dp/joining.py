"""Becoming one of a run's ranks, and the parts that a runtime then takes in place of its own."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from horizon.config import TrainingArguments
from horizon.dp import followers
from horizon.dp.launch import Seat, launched, seat_from_launcher
from horizon.dp.ranks import Ranks
from horizon.dp.route import TeamRoute
from horizon.dp.sharing import SharedUpdates, shared_store
from horizon.dp.team import Team
from horizon.errors import UsageError
from horizon.optim import Updates
from horizon.plan.ranks import Routes
from horizon.store import Layout, Store
from horizon.stream import Streams

_given_seats: list[Seat] = []
"""How `follow` hands a seat to `join`, past the trainer's constructor, whose arguments are public."""


def join(args: TrainingArguments, program: str, arguments: Callable[[], dict[str, Any]]) -> Ranks:
    """Meet the ranks that a launcher started, or start them: each runs `program`, which calls `follow`."""
    if not (_given_seats or launched() or (args.num_processes or 1) > 1):
        return Ranks()
    if not hasattr(os, "memfd_create"):
        raise UsageError("Several ranks share memory in a way that needs Linux: set num_processes: 1")
    if args.offload.disk_path:
        raise UsageError("The disk tier serves one rank: remove offload.disk_path, or run one process")
    if _given_seats:
        return Team(_given_seats.pop(), args)
    if launched():
        return Team(seat_from_launcher(args.num_processes), args)
    assert args.num_processes is not None
    return Team(followers.Followers(args.num_processes, program, arguments()).seat, args)


def follow(trainer_class: Callable[..., Any]) -> None:
    def build(seat: Seat, **arguments: Any) -> Any:
        _given_seats.append(seat)
        return trainer_class(**arguments)

    followers.follow(build)


@dataclass(frozen=True)
class Sharing:
    team: Team
    routes: Routes

    def store(self, layout: Layout, **options: Any) -> Store:
        return shared_store(self.team, layout, **options)

    def updates(self, store: Store, *options: Any) -> Updates:
        return SharedUpdates(self.team, store, *options)

    def route(self, streams: Streams) -> TeamRoute:
        return TeamRoute(self.team, self.routes, streams)
