"""The running parts, handed to each other: store, template, streams, engine and update queue."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from horizon.blueprint import Blueprint
from horizon.dp import Sharing
from horizon.machine import usable_cores
from horizon.model.fp8 import use_fp8
from horizon.model.template import Template
from horizon.optim import Hyperparameters, Updates
from horizon.optim.early import EarlyUpdates
from horizon.optim.ring import GradientRing
from horizon.plan.memory import GradientPlace
from horizon.plan.storage import gradient_chunk_bytes
from horizon.schedule import Schedule
from horizon.store import Store
from horizon.store.disk import DISK_THREADS, DiskStore
from horizon.stream import Engine, Objective, StepResult, Streams
from horizon.stream.disk_stash import DiskStash
from horizon.stream.held import HeldRoute
from horizon.stream.route import Route


class Runtime:
    """Its store starts as zeros, for the caller to fill. With `sharing`, all ranks must construct theirs together."""

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        template: Template | None = None,
        updates_ahead: bool = False,
        gradients: GradientPlace = "host",
        disk_state_bytes: int = 0,
        sharing: Sharing | None = None,
    ) -> None:
        self.blueprint = blueprint
        device, layout = blueprint.device, blueprint.layout
        on_gpu = device.type == "cuda"
        self.template = template or build_template(blueprint)
        offload = blueprint.args.offload
        new_store: Callable[..., Store] = sharing.store if sharing else Store
        if disk_state_bytes and offload.disk_path:
            new_store = functools.partial(DiskStore, folder=offload.disk_path, disk_bytes=disk_state_bytes)
        self.store = new_store(
            layout, pinned=on_gpu, pinned_state=on_gpu and updates_ahead, gradients=gradients == "host"
        )
        self.streams = Streams(device, synchronous=blueprint.args.offload.synchronous)
        # One core is left to launch kernels: if it waits for the scheduler, the GPU waits too.
        cores = max(1, (sharing.team.cores if sharing else usable_cores()) - on_gpu)
        workers = cores + DISK_THREADS * bool(disk_state_bytes)
        ring = None if gradients == "host" else GradientRing(device, gradient_chunk_bytes(layout), workers)
        self.updates = (sharing.updates if sharing else Updates)(self.store, cores, blueprint.args.seed, ring)
        self._early = EarlyUpdates(self.updates) if gradients == "ring" else None
        route = sharing.route(self.streams) if sharing else HeldRoute(self._early) if ring else Route()
        self.engine = Engine(self.template, self.store, self.streams, self.updates, route)
        if offload.activations == "disk" and offload.disk_path:
            self.engine.stash = DiskStash(device, offload.disk_path)

    def run(
        self,
        schedule: Schedule,
        objective: Objective,
        *,
        train: bool,
        seed: Sequence[int] = (0,),
        hyperparameters: Hyperparameters | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> StepResult:
        """With gradients in a ring, this also updates the weights, and needs the `hyperparameters`."""
        self.streams.timeline.traces_work = bool(self.blueprint.args.trace_path)
        early = self._early.step(hyperparameters) if self._early else nullcontext()
        with device_settings(self.blueprint, schedule), early:
            return self.engine.run(schedule, objective, train=train, seed=seed, meanwhile=meanwhile)

    def update(self, result: StepResult, hyperparameters: Hyperparameters) -> None:
        """Queue a step's update, unless `run` has."""
        if not self._early:
            self.updates.submit(result.touched, result.gradient_norm, hyperparameters, result.held, result.copies)

    def close(self) -> None:
        self.updates.close()
        self.engine.close()
        self.store.close()


def build_template(blueprint: Blueprint) -> Template:
    if blueprint.device.type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # With fixed segments, slots and activations of many sizes left a sixth of the memory in fragments.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    model = blueprint.build_skeleton()
    if blueprint.args.fp8:
        use_fp8(model)
    return Template(model, blueprint.layout, blueprint.device, fused=blueprint.fused)


@contextmanager
def device_settings(blueprint: Blueprint, schedule: Schedule) -> Iterator[None]:
    """These belong to the whole process, so they hold only while a step runs."""
    args, device = blueprint.args, blueprint.device
    with ExitStack() as undo:
        if args.full_determinism:
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if not schedule.cudnn_attention:
            undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cuda" and args.offload.gpu_memory:
            # The allocator then frees its cache, or raises, rather than pass the budget.
            limit = torch.cuda.set_per_process_memory_fraction
            undo.callback(limit, torch.cuda.get_per_process_memory_fraction(device), device)
            limit(min(1.0, args.offload.gpu_memory / torch.cuda.mem_get_info(device)[1]), device)
        yield
