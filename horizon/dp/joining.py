"""Becoming one of a run's ranks."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch

from horizon.config import TrainingArguments
from horizon.dp.followers import Followers, follower_identity
from horizon.dp.launch import launched, rank_info_from_launcher
from horizon.dp.ranks import Placement, Ranks, optimizer_cores
from horizon.dp.sharing import SharedOptimizer, shared_store
from horizon.dp.transport import CollectiveTransport
from horizon.dp.world import World
from horizon.errors import UsageError
from horizon.optim import Optimizer
from horizon.plan import Plan, Planner, Workload
from horizon.plan.ranks import RanksModel, Routes
from horizon.store import Layout, Store
from horizon.stream.streams import Streams
from horizon.stream.transport import Transport

logger = logging.getLogger(__name__)


def join(args: TrainingArguments, program: str, arguments: Callable[[], dict[str, Any]]) -> Ranks:
    """Meet the ranks that a launcher started, or start them: each runs `program`, which calls `follow`."""
    if not (follower_identity or launched() or (args.num_processes or 1) > 1):
        return Ranks()
    if not hasattr(os, "memfd_create"):
        raise UsageError("Several ranks share memory in a way that needs Linux: set num_processes: 1")
    if args.offload.disk_path:
        raise UsageError("The disk tier serves one rank: remove offload.disk_path, or run one process")
    if follower_identity:
        info, execute = follower_identity.pop()
        return SharedHostRanks(info, args, execute=execute)
    if launched():
        return SharedHostRanks(rank_info_from_launcher(args.num_processes), args)
    assert args.num_processes is not None
    followers = Followers(args.num_processes, program, arguments())
    return SharedHostRanks(followers.leader, args, followers)


class SharedHostRanks(World):
    """Several ranks, with one store on each host. It holds all gradients and state in RAM, as the planner knows."""

    def choose_routes(self, planner: Planner, plan: Plan, workload: Workload) -> Routes:
        model = RanksModel(planner, plan, workload, self.topology)
        routes = model.choose(self._offload.delivery, self._offload.reduction)
        logger.info("%d ranks, with %s delivery and %s reduction.", self.size, routes.delivery, routes.reduction)
        return routes

    def new_store(self, layout: Layout, device: torch.device, placement: Placement) -> Store:
        return shared_store(self, layout, pinned=device.type == "cuda")

    def new_transport(self, streams: Streams, placement: Placement, routes: Routes | None) -> Transport:
        assert routes is not None
        return CollectiveTransport(self, routes, streams)

    def new_optimizer(self, store: Store, device: torch.device, placement: Placement, seed: int) -> Optimizer:
        return SharedOptimizer(self, store, optimizer_cores(self.cores, device), seed)
