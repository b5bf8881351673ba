"""Several ranks: their devices, their process groups, and what they exchange between steps."""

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
from horizon.dp import affinity
from horizon.dp.followers import Followers, pickled
from horizon.dp.group import Group
from horizon.dp.launch import UNEQUAL_HOSTS, RankInfo
from horizon.dp.ranks import Ranks
from horizon.dp.watchdog import Watchdog
from horizon.errors import HorizonError, UsageError
from horizon.plan import Hardware, detect_hardware
from horizon.plan.ranks import Topology, rank_hardware
from horizon.store import Layout
from horizon.stream.schedule import Schedule

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHARED_GPU_USABLE = 0.9
"""The part of a GPU's free memory that the ranks which share it divide."""
_START_SECONDS = 300
"""The least time that ranks are given to start, whatever `ddp_timeout` is."""


@dataclasses.dataclass
class _Command:
    """A trainer call that rank 0 puts in a gather in place of its value. The others make it, then gather again."""

    message: bytes


class World(Ranks):
    """Several ranks that are connected: their process groups, their watchdog, and each one's GPU and cores.

    Constructing it waits for all ranks, and makes this rank's GPU the current one. With `num_processes`, rank 0 is
    given its `followers`, and each of those a way to `execute` a call that rank 0 sends.
    """

    def __init__(
        self,
        info: RankInfo,
        args: TrainingArguments,
        followers: Followers | None = None,
        execute: Callable[[bytes], None] | None = None,
    ) -> None:
        self._info, self._followers, self._execute = info, followers, execute
        self._offload, self._timeout = args.offload, timedelta(seconds=args.ddp_timeout)
        self.rank, self.size, self.local_size = info.rank, info.size, info.local_size
        self.local_rank, self.hosts = self.rank % self.local_size, self.size // self.local_size
        self.on_host = range(self.rank - self.local_rank, self.rank - self.local_rank + self.local_size)
        self.across_hosts = range(self.local_rank, self.size, self.local_size)
        self._groups: dict[str, Group] = {}
        if self.hosts == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if not self.is_main:
            logging.getLogger("horizon").setLevel(logging.ERROR)
        self._watchdog = Watchdog(info, followers, max(args.ddp_timeout, _START_SECONDS))
        try:
            self._watchdog.wait_for_all_ranks()
            with self._watchdog.connecting():
                self.everyone = self.group("all", range(self.size))
                self.everyone.barrier()
            self._watchdog.neighbours = self._find_neighbours()
            self._watchdog.timeout_seconds = args.ddp_timeout
            gpu = None if args.use_cpu else self._take_gpu()
            near = self.gather(affinity.gpu_cpus(gpu) if gpu else frozenset())
            self.cpus = affinity.choose_cpus([near[rank] for rank in self.on_host], self.local_rank)
            """Where this rank's share of the update runs."""
            cpus = self.gather(self.cpus)
            self.cores = affinity.share_of_cores(self.cpus, [cpus[rank] for rank in self.on_host])
            self.topology, self._ranks_on_gpu = self._find_topology(gpu)
        except BaseException:
            self.close()
            raise

    def _find_neighbours(self) -> dict[int, psutil.Process]:
        pids, local_sizes = zip(*self.gather((os.getpid(), self.local_size)), strict=True)
        if len(set(local_sizes)) > 1:
            raise UsageError(UNEQUAL_HOSTS)
        return {rank: psutil.Process(pids[rank]) for rank in self.on_host if rank != self.rank}

    def _take_gpu(self) -> Any:
        """Make this rank's GPU the current one, and give its properties."""
        if not torch.cuda.is_available():
            return None
        torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        return torch.cuda.get_device_properties(torch.cuda.current_device())

    def _find_topology(self, gpu: Any) -> tuple[Topology, int]:
        """How the ranks' GPUs are linked, and how many ranks use this one's."""
        facts = self.gather((gpu and str(gpu.uuid), gpu is not None and affinity.has_nvlink(gpu)))
        gpus, nvlinks = zip(*facts, strict=True)
        if any(gpus) and not all(gpus):
            raise UsageError(f"Rank {gpus.index(None)} sees no GPU, and others do: check CUDA_VISIBLE_DEVICES")
        nccl = gpu is not None and len(set(gpus)) == self.size
        if gpu and not nccl:
            logger.warning("%d ranks share %d GPUs, which is slower than one rank on each.", self.size, len(set(gpus)))
        fabric: Any = "gloo" if not nccl else "nvlink" if all(nvlinks) else "pcie"
        return Topology(self.local_size, self.hosts, fabric), gpus.count(gpus[self.rank]) if gpu else 1

    def group(self, name: str, members: Sequence[int], *, on_device: bool = False) -> Group:
        """A group for one thread's use. `on_device` is for tensors on the device."""
        if name not in self._groups:
            nccl_timeout = self._timeout if on_device and self.topology.fabric != "gloo" else None
            self._groups[name] = Group(name, self._info, members, self._watchdog, nccl_timeout)
        return self._groups[name]

    def hardware(self, measure: Callable[[], Hardware], layout: Layout, device: torch.device) -> Hardware:
        """The least of what each rank has, so that all make one plan. Memory and cores are a host's."""
        rates = self.on_main(measure)  # One rank measures, while the others leave the machine to it.
        own = detect_hardware(device, self._offload)
        device_bytes = own.device_bytes
        if device_bytes is not None and self._ranks_on_gpu > 1:
            device_bytes = min(
                device_bytes, int(_SHARED_GPU_USABLE * torch.cuda.mem_get_info()[0]) // self._ranks_on_gpu
            )
        devices, hosts, cores = zip(*self.gather((device_bytes, own.host_bytes, self.cores)), strict=True)
        common = dataclasses.replace(
            rates, device_bytes=device_bytes and min(devices), host_bytes=min(hosts), cores=min(cores) * self.local_size
        )
        return rank_hardware(common, layout, self.topology)

    def gather(self, value: T) -> list[T]:
        while isinstance((values := self.everyone.gather(value))[0], _Command):
            assert self._execute is not None
            self._execute(values[0].message)
        return values

    def _delegate(self, work: Callable[[], T], worker: int) -> T:
        result, failure = None, None
        with self.without_timeout():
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
    def supervised(self) -> Iterator[None]:
        outer, self._watchdog.running = self._watchdog.running, True
        try:
            yield
        except BaseException as error:
            self._watchdog.report(error)
            raise
        finally:
            self._watchdog.running = outer
        # No rank may exit while another still counts on it.
        self.everyone.barrier()

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        outer, self._watchdog.excused = self._watchdog.excused, True
        try:
            yield
        finally:
            self._watchdog.excused = outer

    def call_on_followers(self, method: str, *arguments: Any) -> None:
        if self._followers and self._watchdog.running:
            # A callback made this call. The followers are not reading their pipes now: they wait in the gather that
            # follows each callback event, so the call has to reach them there.
            self.everyone.gather(_Command(pickled((method, arguments))))
        elif self._followers:
            self._followers.send(pickled((method, arguments)))

    def close(self) -> None:
        with self._watchdog.leaving():
            # First, because NCCL's abort can wait for a live rank that does not abort too.
            if self._followers:
                self._followers.close()
            while self._groups:
                self._groups.popitem()[1].close()
