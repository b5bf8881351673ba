"""A run's teacher: what is checked of it before any weight loads, and its pass over a step's rows.

The pass comes while the student's update is still queued, and never waits for that. So it must fit beside what the
student holds on the device between steps. See Note [Device cache].
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from horizon.checkpoint.source import Source
from horizon.checkpoint.teacher import check_tokenizers
from horizon.data import Data, Row
from horizon.data.batching import Group, count_tokens
from horizon.data.limits import ModelLimits
from horizon.data.row import RowError
from horizon.dp import Ranks
from horizon.errors import HorizonError, UsageError
from horizon.model.blueprint import FrozenBlueprint
from horizon.model.teacher import TeacherStates
from horizon.plan import Plan, Workload
from horizon.plan.forward import ForwardPlanner
from horizon.plan.run_plan import RunPlan
from horizon.plan.sizing import batching_of
from horizon.store.device_cache import DeviceCache
from horizon.stream.model import StreamedModel
from horizon.verify.gate import check_before_training, may_run_flat

logger = logging.getLogger(__name__)

_LOGIT_SETTINGS = (
    *("final_logit_softcapping", "attn_logit_softcapping", "logits_soft_cap"),
    *("logit_scale", "logits_scaling", "lm_head_multiplier"),
)
"""They change a teacher's distribution. A fingerprint leaves them out, and must stay as checkpoints have stored it."""


class Teacher:
    """A teacher without its weights. Constructing it refuses one that cannot read the student's rows."""

    def __init__(self, source: Source, blueprint: FrozenBlueprint, student: Source, data: Data, ranks: Ranks) -> None:
        self.source, self.blueprint = source, blueprint
        config, args, rows = blueprint.config, blueprint.args, data.planned
        ranks.on_main(lambda: check_tokenizers(student, source))
        check_before_training(config, args, images=False)
        self._limits = ModelLimits(config)
        self._check(np.zeros(0, np.int32), max(data.longest, 0 if rows is None else int(rows.lengths.max())))
        flat = functools.partial(ranks.on_main, lambda: may_run_flat(config, args, images=False))
        # Its batches are its own, since it may be unable to take the student's flat ones. They are never widened,
        # which could pass the end of its positions.
        self._batching = dataclasses.replace(batching_of(blueprint, data, rows, flat, train=False), few_widths=False)
        self._memory_share = 1.0

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must find unchanged."""
        config = self.blueprint.config.get_text_config()
        return {"fingerprint": self.source.fingerprint} | {key: getattr(config, key, None) for key in _LOGIT_SETTINGS}

    def check_rows(self, rows: Sequence[Row]) -> None:
        self._check(np.concatenate([row.input_ids for row in rows]), max(map(len, rows)))

    def forward(self, model: StreamedModel, groups: list[Group], plan: RunPlan, held: DeviceCache) -> TeacherStates:
        """One attempt at this rank's `groups`. `plan` and `held` are the student's."""
        assert plan.planner.teacher is not None
        planner, groups = plan.planner.teacher.forward, self._batching.groups(groups)
        sizes, longest = [count_tokens(rows) for rows in groups], max((len(r) for g in groups for r in g), default=1)
        fixed = max(sizes, default=1) if self._batching.micro_batches == "keep" else None
        workload = Workload(sum(sizes), longest, fixed, flat=self._batching.always_flat)
        own_plan = self._plan_beside(held, planner, workload, plan.current.budget_bytes)
        schedule = planner.schedule(own_plan, self._batching.batches(groups, own_plan.batch_tokens), 0)
        head, names, store = model.template.head.linear, model.template.names, model.store
        bias = None if head.bias is None else store.weight(names[head.bias]).view(head.bias.shape)
        states = TeacherStates(store.weight(names[head.weight]).view(head.weight.shape), bias)
        model.forward(dataclasses.replace(schedule, compiled=plan.planner.fused), states)
        return states

    def replan_after_oom(self) -> None:
        if self._memory_share < 0.1:
            raise HorizonError(
                "The GPU ran out of memory in the teacher's pass, under the smallest plan: "
                "lower max_length, or free more of it"
            )
        self._memory_share /= 2
        logger.warning("The GPU ran out of memory in the teacher's pass. Repeating it in half the memory.")

    def _plan_beside(self, held: DeviceCache, planner: ForwardPlanner, workload: Workload, budget_bytes: int) -> Plan:
        """The student's frozen weights give way to larger waves, and its kept units only if nothing else fits."""

        def choose() -> Plan:
            return planner.choose(workload, int(self._memory_share * (budget_bytes - _held_bytes(held))))

        plan = choose()
        whole_wave = min(planner.choose(workload, budget_bytes).wave_tokens, workload.step_tokens)
        if plan.wave_tokens < whole_wave or not planner.fits(plan, workload):
            held.evict([unit.name for unit in held.kept])
        if not planner.fits(choose(), workload):
            held.evict()
        return choose()

    def _check(self, ids: np.ndarray, length: int) -> None:
        try:
            self._limits.check_ids(ids, "a row")
            self._limits.check_length(length, "Lower max_length or max_completion_length")
        except RowError as error:
            raise UsageError(f"For the teacher, {error}.") from None


def _held_bytes(cache: DeviceCache) -> int:
    kept = [part for copy in cache.kept.values() for _, parts in copy.state for part in parts.values()]
    kept += [copy.weights for copy in cache.kept.values()]
    return sum(tensor.nbytes for tensor in (*kept, *cache.ahead.values(), *cache.frozen.values()))
