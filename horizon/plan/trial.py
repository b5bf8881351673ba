"""A run with some settings changed, planned in full to see whether it would fit."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from horizon.config import TrainingArguments
from horizon.model.blueprint import Blueprint
from horizon.plan.cards import find_card
from horizon.plan.hardware import Hardware, with_card
from horizon.plan.memory import Plan
from horizon.plan.planner import Planner
from horizon.plan.ranks import Topology, rank_hardware
from horizon.plan.sizing import workload_for
from horizon.plan.workload import Workload
from horizon.store import StateFormat

GPU, DISK_SIZE = "--gpu", "--disk-size"
"""Options of `horizon plan`, which a trial takes beside the recipe's keys."""
GPU_MEMORY, HOST_MEMORY = "offload.gpu_memory", "offload.host_memory"

_SHAPE_THE_MODEL = {"bf16", "use_peft", "load_in_4bit"}
_SHAPE_THE_STEP = {"max_length", "per_device_train_batch_size", "gradient_accumulation_steps"}


@dataclass(frozen=True)
class Trial:
    """A model, a machine and a workload, and the `settings` in which they differ from the user's."""

    blueprint: Blueprint
    machine: Hardware
    """All of it, and not one rank's share."""
    workload: Workload
    settings: Mapping[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def planner(self) -> Planner:
        machine, layout = self.machine, self.blueprint.layout
        hardware = rank_hardware(machine, layout, Topology(machine.local_ranks)) if machine.shares_store else machine
        return Planner(self.blueprint, hardware)

    @functools.cached_property
    def plan(self) -> Plan:
        return self.planner.search(self.workload)

    @property
    def store_fits(self) -> bool:
        """This needs no search."""
        return self.planner.storage.least_bytes <= self.planner.hardware.host_bytes

    @property
    def fits(self) -> bool:
        return self.store_fits and self.planner.fits(self.plan, self.workload)

    def changed(self, settings: Mapping[str, Any]) -> "Trial":
        """Sizes are in bytes. It raises UsageError if the model cannot take these settings."""
        if not settings:
            return self
        args = _changed_arguments(self.blueprint.args, settings)
        blueprint = _changed_blueprint(self.blueprint, args, rebuild=not _SHAPE_THE_MODEL.isdisjoint(settings))
        machine = replace(
            self.machine,
            device_bytes=settings.get(GPU_MEMORY, self.machine.device_bytes),
            host_bytes=settings.get(HOST_MEMORY, self.machine.host_bytes),
            disk_bytes=settings.get(DISK_SIZE, self.machine.disk_bytes),
        )
        if card := find_card(settings[GPU]) if GPU in settings else machine.card:
            machine = with_card(machine, card, args.offload.gpu_memory, bf16=blueprint.bf16)
        workload = self.workload
        if not _SHAPE_THE_STEP.isdisjoint(settings):
            # As if every row were the longest, so that the real rows fit too.
            row_tokens, kept = settings.get("max_length", workload.row_tokens), bool(workload.fixed_batch_tokens)
            bound = workload_for(args, row_tokens, args.per_device_train_batch_size, kept=kept)
            workload = replace(bound, joins_batches=workload.joins_batches, flat=workload.flat)
        return Trial(blueprint, machine, workload, {**self.settings, **settings})


def _changed_arguments(args: TrainingArguments, settings: Mapping[str, Any]) -> TrainingArguments:
    offload = {key.removeprefix("offload."): value for key, value in settings.items() if key.startswith("offload.")}
    others = {key: value for key, value in settings.items() if key in TrainingArguments.model_fields}
    return args.model_copy(update={**others, "offload": args.offload.model_copy(update=offload)})


def _changed_blueprint(blueprint: Blueprint, args: TrainingArguments, *, rebuild: bool) -> Blueprint:
    if rebuild:
        parameters = blueprint.skeleton.named_parameters(remove_duplicate=False)
        frozen = [name for name, parameter in parameters if not parameter.requires_grad]
        # The device and the compiler have been checked already, and their warnings given.
        args = args.model_copy(update={"bf16": args.bf16 or blueprint.bf16, "torch_compile": False})
        teacher = blueprint.teacher
        teaching = {"teacher": teacher.config, "teacher_packings": teacher.packings} if teacher else {}
        changed = Blueprint(blueprint.config, args, frozen, other_gpu=True, packings=blueprint.packings, **teaching)
        changed.fused = blueprint.fused
        return changed
    changed = copy.copy(blueprint)
    changed.args = args
    state_format = StateFormat(args.optim == "adamw_8bit", args.offload.master_weights)
    if state_format != blueprint.layout.state_format:
        changed.layout = blueprint.layout.with_state(state_format)
    return changed
