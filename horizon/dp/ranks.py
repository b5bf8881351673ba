"""What the trainer asks of its ranks, and the answers when there is only one.

Note [Cores for launching]
The engine's thread and a micro-batch's wake each other at every block. On a host that is nearly full, Linux often puts
a woken thread behind one of the update's workers and not on the idle core, and the GPU waits with it. So the workers
are kept off two processors, one for each of those threads. Memory bounds the update, which hardly misses them.
"""

import heapq
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch

from horizon.optim.chunks import DeviceGradientReader
from horizon.optim.optimizer import Optimizer, OptimizerInBackward
from horizon.plan import Hardware, Plan, Planner, Workload
from horizon.plan.memory import GradientPlace
from horizon.plan.ranks import Routes
from horizon.plan.storage import gradient_chunk_bytes
from horizon.store import Layout, Store
from horizon.store.disk import DISK_THREADS, DiskStore
from horizon.store.machine import usable_cores
from horizon.stream.gradients import Gradients, HeldGradients, InBackwardGradients
from horizon.stream.schedule import Schedule
from horizon.stream.streams import Streams
from horizon.stream.transport import Transport

T = TypeVar("T")

_LAUNCHING_CORES, _LEAST_CORES_TO_SPARE = 2, 8


class Placement(NamedTuple):
    """Where gradients and optimizer state live: the part of a plan that cannot change once the store exists."""

    gradients: GradientPlace = "host"
    updates_on_device: bool = False
    """Whether the device reads optimizer state, which must then be pinned."""
    disk_state_bytes: int = 0
    disk_path: str | None = None


def optimizer_cores(cores: int, device: torch.device) -> int:
    """One core is left to launch kernels: if that thread waits for the scheduler, the GPU waits too."""
    return max(1, cores - (device.type == "cuda"))


def _update_cpus(device: torch.device) -> list[int]:
    """The processors that a lone rank's update stays on, or none for any. See Note [Cores for launching]."""
    allowed = sorted(os.sched_getaffinity(0)) if device.type == "cuda" else []
    # Under a container's quota, the processors beyond it are not this run's to keep busy.
    return allowed[_LAUNCHING_CORES:] if _LEAST_CORES_TO_SPARE <= len(allowed) == usable_cores() else []


class Ranks:
    """The processes of a run, and the factory of the parts that depend on how many there are.

    This class is one rank alone. With several, every rank must make the same calls in the same order, except to
    `without_timeout` and `call_on_followers`.
    """

    rank = local_rank = 0
    size = local_size = hosts = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that logs and writes."""
        return self.rank == 0

    def hardware(self, measure: Callable[[], Hardware], layout: Layout, device: torch.device) -> Hardware:
        """What this rank may plan with, given a way to measure the machine. It is the same on all ranks."""
        return measure()

    def choose_routes(self, planner: Planner, plan: Plan, workload: Workload) -> Routes | None:
        """How weights and gradients pass between the ranks, for `new_transport`."""
        return None

    def new_store(self, layout: Layout, device: torch.device, placement: Placement) -> Store:
        """A store of zeros, for the caller to fill."""
        pinned, on_host = device.type == "cuda", placement.gradients == "host"
        options: dict[str, Any] = {"pinned": pinned, "pinned_state": pinned and placement.updates_on_device}
        if placement.disk_state_bytes and placement.disk_path:
            return DiskStore(layout, placement.disk_path, placement.disk_state_bytes, gradients=on_host, **options)
        return Store(layout, gradients=on_host, **options)

    def new_transport(self, streams: Streams, placement: Placement, routes: Routes | None) -> Transport:
        return Transport({"host": Gradients, "device": HeldGradients, "ring": InBackwardGradients}[placement.gradients])

    def new_optimizer(self, store: Store, device: torch.device, placement: Placement, seed: int) -> Optimizer:
        cpus = _update_cpus(device)
        cores = len(cpus) or optimizer_cores(usable_cores(), device)
        if placement.gradients == "host":
            return Optimizer(store, cores, seed, cpus=cpus)
        workers = cores + DISK_THREADS * bool(placement.disk_state_bytes)
        reader = DeviceGradientReader(device, gradient_chunk_bytes(store.layout), workers)
        kind = {"device": Optimizer, "ring": OptimizerInBackward}[placement.gradients]
        return kind(store, cores, seed, reader, cpus=cpus)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in their order."""
        return [value]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, however long it takes. All get its result, or its `HorizonError`."""
        return self._delegate(work, 0)

    def on_each_host(self, work: Callable[[], T]) -> T:
        """The same on the first rank of each host, for work on that host's store."""
        return self._delegate(work, self.rank - self.local_rank)

    def _delegate(self, work: Callable[[], T], worker: int) -> T:
        return work()

    def align(self, plan: Callable[..., Schedule]) -> Schedule:
        """A schedule from `plan(least_waves=0)` with as many waves, and the same cached units, as each rank's."""
        return plan()

    def supervised(self) -> AbstractContextManager[None]:
        """Wraps work that all ranks do together. If one fails or exits inside, all end with a message naming it."""
        return nullcontext()

    def without_timeout(self) -> AbstractContextManager[None]:
        """Wraps slow work of this rank alone, such as a save, which does not count towards `ddp_timeout`."""
        return nullcontext()

    def call_on_followers(self, method: str, *arguments: Any) -> None:
        """Have the ranks that this one started, if any, call a method of their trainers too."""

    def close(self) -> None:
        """Leave the other ranks, and end those that this one started."""

    def partition(self, tokens: Sequence[int]) -> Sequence[int]:
        """Which items are this rank's: each in turn, the longest first, goes to the rank with the fewest tokens."""
        if self.size == 1:
            return range(len(tokens))
        loads, own = [(0, rank) for rank in range(self.size)], []
        for index in sorted(range(len(tokens)), key=lambda index: -tokens[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + max(tokens[index], 1), rank))
            if rank == self.rank:
                own.append(index)
        return sorted(own)

    def sum(self, *values: Any) -> list[Any]:
        """Each value's sum over the ranks, in their order."""
        return [sum(column) for column in zip(*self.gather(values), strict=True)]

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """The same where a rank may lack some names."""
        parts = self.gather(values)
        return {name: sum(each.get(name, 0) for each in parts) for part in parts for name in part}

    def all_equal(self, value: Any) -> bool:
        return all(other == value for other in self.gather(value))
