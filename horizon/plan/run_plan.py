"""A run's plan, and the few events that change it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from horizon.data.batch import LONG_ROW_TOKENS, Batch
from horizon.errors import HorizonError
from horizon.model.blueprint import Blueprint
from horizon.plan.gpu_state import check_gpu_state
from horizon.plan.hardware import Hardware
from horizon.plan.memory import Plan
from horizon.plan.planner import Planner
from horizon.plan.refusal import choose_plan
from horizon.plan.timing import UNFUSED_SLOWDOWN
from horizon.plan.workload import Workload
from horizon.stream.schedule import Schedule, Wave

logger = logging.getLogger(__name__)

_COMPILE_SECONDS = 20
"""What compiling adds to a run whose cache is empty. The choice must not depend on the cache, or runs would differ."""
_SHARES_AFTER_OOM = (0.8, 0.9, 0.95)
"""Of the budget. The later ones are for a run whose least need is most of it, as with the gradient on the GPU."""


class RunPlan:
    """The plan that a run follows now, with the planner that made it. Constructing it refuses a run that cannot fit."""

    def __init__(self, blueprint: Blueprint, hardware: Hardware, workload: Workload) -> None:
        self._blueprint, self.workload, self.planner = blueprint, workload, Planner(blueprint, hardware)
        check_gpu_state(self.planner)
        self.current = choose_plan(self.planner, workload)
        self._compiled_step_seconds = self.planner.estimate(self.current, workload).time.compute
        self._forward_share = 1.0

    def choose_kernels(self, steps: int, recorded: dict[str, Any] | None = None) -> None:
        """Leave compilation out of a run that is too short to repay it. A resumed run keeps its checkpoint's choice."""
        args = self._blueprint.args
        repays = steps * self._compiled_step_seconds * (UNFUSED_SLOWDOWN - 1) > _COMPILE_SECONDS
        compiled = self._blueprint.fused and (repays if recorded is None else recorded.get("compiled", True))
        if args.torch_compile is None and not args.fp8 and compiled != self.planner.fused:
            planner = Planner(self._blueprint, self.planner.hardware, compiled=compiled)
            plan = planner.search(self.workload, self.current.budget_bytes, self.current)
            if planner.fits(plan, self.workload):
                self.planner, self.current = planner, plan

    def record(self) -> dict[str, Any]:
        choices = {"compiled": self.planner.fused, "gpu_state": self.planner.gpu_state}
        return {"plan": asdict(self.current), "workload": asdict(self.workload), **choices}

    def place_gradients_as(self, recorded: dict[str, Any]) -> None:
        """For a store that is yet to be made. A ring could not take the waves of every plan with a host gradient."""
        if self.current.gradients == "ring" and recorded["plan"].get("gradients") == "host":
            on_host = replace(self.current, gradients="host")
            self.current = on_host if self.planner.fits(on_host, self.workload) else self.current

    def resume(self, recorded: dict[str, Any]) -> None:
        """Go on under a checkpoint's plan if it still fits, which keeps a resumed run's rounding the same."""
        # Fields come and go between releases.
        workload = {field.name: recorded["workload"].get(field.name, field.default) for field in fields(Workload)}
        plan = Plan(**{f.name: recorded["plan"][f.name] for f in fields(Plan) if f.name in recorded["plan"]})
        # Each wave fills the budget with activations, so it must be this GPU's.
        budget_bytes = min(plan.budget_bytes, self.planner.budget_bytes)
        plan = replace(plan, budget_bytes=budget_bytes, policies=tuple(plan.policies)).placed_as(self.current)
        if recorded.get("gpu_state") != self.planner.gpu_state:
            # Its micro-batches and waves stay, and so does its rounding.
            plan = replace(plan, ahead_units=0, kept_units=0, two_passes=False, policies=(), frozen_first=False)
            plan = self.planner.with_best_update(plan, self.workload, [plan], pinned=self.current.updates_on_device)
        workload |= {"flat": self.workload.flat, "text_only": self.workload.text_only}
        same = workload == json.loads(json.dumps(asdict(self.workload)))
        same &= recorded.get("compiled", self.planner.fused) == self.planner.fused
        if same and self.planner.allows(plan, self.workload):
            self.current = plan
        else:
            logger.info("The checkpoint's plan does not fit this machine or these settings, so the run has a new one.")

    def schedule(self, batches: Sequence[Batch], *, least_waves: int = 0) -> Schedule:
        return self._completed(self.planner.schedule(self.current, batches, least_waves=least_waves), self.workload)

    def sample_schedule(self, batches: list[Batch]) -> Schedule:
        """One wave of these batches for each policy that a step may use, for compiling."""
        plan, blocks = self.current, self.planner.costs.blocks
        waves = [Wave(batches, {block.name: policy for block in blocks}) for policy in plan.policies]
        return self._completed(Schedule(waves, head_tokens=plan.head_tokens, mlp_tokens=plan.mlp_tokens), self.workload)

    def replan_after_oom(self) -> None:
        for share in _SHARES_AFTER_OOM:
            plan = self.planner.search(self.workload, int(share * self.current.budget_bytes), self.current)
            if self.planner.fits(plan, self.workload):
                self.current, budget_gib = plan, plan.budget_bytes / 2**30
                logger.warning("The GPU ran out of memory. Repeating the step, planned for %.1f GiB.", budget_gib)
                return
        raise HorizonError("The GPU ran out of memory under the smallest plan: lower max_length, or free more of it")

    def forward_plan(self, workload: Workload) -> Plan:
        """For passes without gradients. Units that the device keeps stay there if the pass fits beside them.

        So do the weights that the last step updated ahead.
        """
        forward, memory = self.planner.forward, self.planner.memory
        waiting_bytes = sum(unit.weight_bytes for unit in memory.ahead_of(self.current))
        for kept_units in (self.current.kept_units, 0):
            free_bytes = self.current.budget_bytes - waiting_bytes - memory.copies_bytes[kept_units]
            plan = forward.choose(workload, int(self._forward_share * free_bytes))
            if not kept_units or forward.fits(plan, workload):
                break
        return replace(plan, kept_units=kept_units)

    def forward_schedule(self, workload: Workload, batches: Sequence[Batch], *, least_waves: int = 0) -> Schedule:
        plan, planner = self.forward_plan(workload), self.planner
        schedule = planner.forward.schedule(plan, batches, least_waves, keeps_frozen=planner.keeps_frozen)
        return self._completed(schedule, workload)

    def replan_forward_after_oom(self, workload: Workload) -> None:
        if not self.planner.forward.fits(self.forward_plan(workload), workload):
            raise HorizonError(
                "The GPU ran out of memory in evaluation, under the smallest plan: "
                "lower per_device_eval_batch_size or max_length, or free more of it"
            )
        self._forward_share /= 2
        logger.warning("The GPU ran out of memory in evaluation. Repeating those rows in half the memory.")

    def predictions(self) -> dict[str, float]:
        estimate, on_gpu = self.planner.estimate(self.current, self.workload), self.planner.hardware.on_gpu
        return {
            "planned_host_bytes": estimate.host_bytes + (0 if on_gpu else estimate.device_bytes),
            "planned_gpu_bytes": self.planner.peak_bytes(self.current, self.workload) if on_gpu else 0,
            "planned_step_seconds": estimate.time.total,
        }

    def _completed(self, schedule: Schedule, workload: Workload) -> Schedule:
        return replace(schedule, compiled=self.planner.fused, long_rows=workload.row_tokens >= LONG_ROW_TOKENS)
