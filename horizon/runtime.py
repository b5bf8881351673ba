"""The running parts, handed to each other: store, template, streams, engine and update queue."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch

from horizon.blueprint import Blueprint
from horizon.dp import Placement, Ranks
from horizon.model.fp8 import use_fp8
from horizon.model.template import Template
from horizon.optim import Hyperparameters
from horizon.plan.memory import GradientPlace
from horizon.schedule import Schedule
from horizon.stream import Engine, Objective, StepResult, Streams
from horizon.stream.disk_stash import DiskStash
from horizon.stream.pending import NoUpdate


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
        sharing: Any = None,
    ) -> None:
        self.blueprint = blueprint
        device, layout = blueprint.device, blueprint.layout
        self.template = template or build_template(blueprint)
        offload = blueprint.args.offload
        ranks, routes = sharing or (Ranks(), None)
        placement = Placement(gradients, updates_ahead, disk_state_bytes, offload.disk_path)
        self.store = ranks.new_store(layout, device, placement)
        self.streams = Streams(device, synchronous=blueprint.args.offload.synchronous)
        transport = ranks.new_transport(self.streams, placement, routes)
        self.engine = Engine(self.template, self.store, self.streams, NoUpdate(), transport)
        if offload.activations == "disk" and offload.disk_path:
            self.engine.stash = DiskStash(device, offload.disk_path)
        self.optimizer = self.engine.update = ranks.new_optimizer(self.store, device, placement, blueprint.args.seed)
        # For stepper.py, which sets `updates.two_passes`, and engine.py, which does not pass `update` on.
        self.updates = cast(Any, self.optimizer)
        self.updates.two_passes = False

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
        backward = self.optimizer.around_backward(hyperparameters) if hyperparameters else nullcontext()
        with device_settings(self.blueprint, schedule), backward:
            return self.engine.run(schedule, objective, train=train, seed=seed, meanwhile=meanwhile)

    def update(self, result: StepResult, hyperparameters: Hyperparameters) -> None:
        """Queue a step's update, unless `run` has."""
        self.optimizer.set_passes(two_passes=self.updates.two_passes)
        self.optimizer.step(result, hyperparameters)

    def close(self) -> None:
        self.optimizer.close()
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
