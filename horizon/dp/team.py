"""Several ranks: their devices, their groups, and what they settle between steps."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch

from horizon.config import TrainingArguments
from horizon.dp import placement
from horizon.dp.followers import pickled
from horizon.dp.group import Group
from horizon.dp.launch import UNEQUAL_HOSTS, Seat
from horizon.dp.ranks import Ranks
from horizon.dp.watch import Watch
from horizon.errors import HorizonError, UsageError
from horizon.plan import Hardware
from horizon.plan.ranks import Topology
from horizon.schedule import Schedule

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHARED_GPU_USABLE = 0.9
"""The part of a GPU's free memory that the ranks which share it divide."""
_START_SECONDS = 300
"""The least time that ranks are given to start, whatever `ddp_timeout` is."""


@dataclasses.dataclass
class _Call:
    """Rank 0 gives this to a gather in place of its value: the others make the call, and then gather again."""

    message: bytes


class Team(Ranks):
    """Constructing it waits for all ranks, and makes this rank's GPU the current one."""

    def __init__(self, seat: Seat, args: TrainingArguments) -> None:
        self._seat, self._timeout = seat, timedelta(seconds=args.ddp_timeout)
        self.rank, self.size, self.local_size = seat.rank, seat.size, seat.local_size
        self.local_rank, self.hosts = self.rank % self.local_size, self.size // self.local_size
        self.on_host = range(self.rank - self.local_rank, self.rank - self.local_rank + self.local_size)
        self.across_hosts = range(self.local_rank, self.size, self.local_size)
        self._groups: dict[str, Group] = {}
        if self.hosts == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if not self.leads:
            logging.getLogger("horizon").setLevel(logging.ERROR)
        self._watch = Watch(seat, max(args.ddp_timeout, _START_SECONDS))
        try:
            self._meet()
            self._watch.timeout_seconds = args.ddp_timeout
            self._place(args)
        except BaseException:
            self.close()
            raise

    def _meet(self) -> None:
        # Gloo's own wait for a rank that never comes could not be interrupted.
        self._seat.board.set(f"here/{self.rank}", "")
        with self._watch.waiting("start", range(self.size)):
            while not self._seat.board.check([f"here/{rank}" for rank in range(self.size)]):
                self._watch.pause()
        self.everyone = self.group("all", range(self.size))
        pids, local_sizes = zip(*self.gather((os.getpid(), self.local_size)), strict=True)
        if len(set(local_sizes)) > 1:
            raise UsageError(UNEQUAL_HOSTS)
        self._watch.neighbours = {rank: psutil.Process(pids[rank]) for rank in self.on_host if rank != self.rank}

    def _place(self, args: TrainingArguments) -> None:
        gpu = None
        if not args.use_cpu and torch.cuda.is_available():
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        near = self.gather(placement.gpu_cpus(gpu) if gpu else frozenset())
        self.cpus = placement.choose_cpus([near[rank] for rank in self.on_host], self.local_rank)
        """Where this rank's share of the update runs."""
        facts = self.gather((gpu and str(gpu.uuid), gpu is not None and placement.has_nvlink(gpu), self.cpus))
        gpus, nvlinks, cpus = zip(*facts, strict=True)
        if any(gpus) and not all(gpus):
            raise UsageError(f"Rank {gpus.index(None)} sees no GPU, and others do: check CUDA_VISIBLE_DEVICES")
        self._gpu_sharers = gpus.count(gpus[self.rank]) if gpu else 1
        self._nccl = gpu is not None and len(set(gpus)) == self.size
        if gpu and not self._nccl:
            logger.warning("%d ranks share %d GPUs, which is slower than one rank on each.", self.size, len(set(gpus)))
        fabric: Any = "gloo" if not self._nccl else "nvlink" if all(nvlinks) else "pcie"
        self.topology = Topology(self.local_size, self.hosts, fabric)
        self.cores = placement.share_of_cores(self.cpus, [cpus[rank] for rank in self.on_host])

    def group(self, name: str, members: Sequence[int], *, on_device: bool = False) -> Group:
        """A group for one thread's use. `on_device` is for tensors on the device."""
        if name not in self._groups:
            nccl_timeout = self._timeout if on_device and self._nccl else None
            self._groups[name] = Group(name, self._seat, members, self._watch, nccl_timeout)
        return self._groups[name]

    def common_hardware(self, rates: Hardware, own: Hardware) -> Hardware:
        """`rates` with the least of what each rank has, so that all make one plan. Memory and cores are a host's."""
        device_bytes = own.device_bytes
        if device_bytes is not None and self._gpu_sharers > 1:
            device_bytes = min(
                device_bytes, int(_SHARED_GPU_USABLE * torch.cuda.mem_get_info()[0]) // self._gpu_sharers
            )
        devices, hosts, cores = zip(*self.gather((device_bytes, own.host_bytes, self.cores)), strict=True)
        return dataclasses.replace(
            rates, device_bytes=device_bytes and min(devices), host_bytes=min(hosts), cores=min(cores) * self.local_size
        )

    def gather(self, value: T) -> list[T]:
        while isinstance((values := self.everyone.gather(value))[0], _Call):
            assert self._seat.obey is not None
            self._seat.obey(values[0].message)
        return values

    def on_lead(self, work: Callable[[], T]) -> T:
        return self._delegate(work, 0)

    def on_each_host(self, work: Callable[[], T]) -> T:
        return self._delegate(work, self.on_host[0])

    def _delegate(self, work: Callable[[], T], worker: int) -> T:
        result, failure = None, None
        with self.excused():
            try:
                result = work() if self.rank == worker else None
            except HorizonError as error:
                failure = error
        kind = UsageError if isinstance(failure, UsageError) else HorizonError
        results, failures = zip(*self.gather((result, failure and kind(str(failure)))), strict=True)
        if failure := failure or next(filter(None, failures), None):
            raise failure
        return results[worker]

    def align(self, plan: Callable[..., Schedule]) -> Schedule:
        schedule = plan(least_waves=max(self.gather(len(plan().waves))))
        return dataclasses.replace(schedule, cached_units=frozenset.intersection(*self.gather(schedule.cached_units)))

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, self._watch.running = self._watch.running, True
        try:
            yield
        except BaseException as error:
            self._watch.report(error)
            raise
        finally:
            self._watch.running = outer
        # No rank may exit while another still counts on it.
        self.everyone.barrier()

    @contextmanager
    def excused(self) -> Iterator[None]:
        outer, self._watch.excused = self._watch.excused, True
        try:
            yield
        finally:
            self._watch.excused = outer

    def repeat(self, method: str, *arguments: Any) -> None:
        if self._seat.followers and self._watch.running:
            # From a callback. The followers have none, and wait to hear what this rank's have decided.
            self.everyone.gather(_Call(pickled((method, arguments))))
        elif self._seat.followers:
            self._seat.followers.send(pickled((method, arguments)))

    def close(self) -> None:
        self._watch.close()
        while self._groups:
            self._groups.popitem()[1].close()
        if self._seat.followers:
            self._seat.followers.close()
