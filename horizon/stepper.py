"""One step from rows to queued update, under a plan that is revised if the device runs out of memory."""

import dataclasses
import functools
import gc
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from horizon.batch import Batch
from horizon.blueprint import Blueprint
from horizon.data import Data, Row, Rows, Step
from horizon.dp import Ranks, Sharing, Team
from horizon.errors import HorizonError, UsageError
from horizon.loss import ComputeLoss, RowLoss, Totals, by_row
from horizon.model.attention import enable_packing
from horizon.model.traits import rescales_by_length
from horizon.optim import Hyperparameters
from horizon.plan import Plan, Workload, detect_hardware
from horizon.plan.ranks import RanksModel, rank_hardware
from horizon.preference import Reference, dpo_loss
from horizon.runtime import Runtime
from horizon.store.scratch import same_disk
from horizon.stream import StepResult
from horizon.stream.timeline import Span

logger = logging.getLogger(__name__)

_CALIBRATION_STEP = 4
"""By then the kernels are compiled, and the update has had the cores to itself."""
_WORTH_SEARCHING = 2.0
"""A search holds up the step, so the update must have been mispredicted by at least this factor."""
_WORTH_REPLANNING = 0.9
"""A new plan may need new kernels, so its step must be predicted to take less than this share of the old one's."""
_LONG_ROW_TOKENS = 32768
"""From here on, attention takes longer than preparing the fastest kernel for its shape does."""
_RETREAT = 0.8
"""The share of its budget that a plan is made with again, after the device has run out of memory."""


@dataclass
class StepReport:
    loss: float
    gradient_norm: float
    applied: bool
    """False if the gradient was not finite, in which case nothing changed."""
    tokens: int
    flops: float
    spans: list[Span]
    metrics: dict[str, float] = field(default_factory=dict)
    """A custom loss's own."""


class Stepper:
    """Constructing it refuses a run that cannot fit. The store is allocated only when `runtime` is first used."""

    def __init__(
        self,
        blueprint: Blueprint,
        data: Data,
        ranks: Ranks,
        *,
        packed: bool,
        own_collator: bool,
        check_packing: Callable[[], None],
        compute_loss: ComputeLoss | None = None,
    ) -> None:
        self.reference = Reference() if blueprint.args.stage == "dpo" else None
        self._compute_loss = compute_loss or (functools.partial(dpo_loss, blueprint.args) if self.reference else None)
        self._blueprint, self._data, self._packed, self._check_packing = blueprint, data, packed, check_packing
        self._regroups = not own_collator and not blueprint.keeps_batches
        # Evaluation has no dropout and no router loss, and its batches may be larger than any that were planned for.
        self._regroups_evaluation = not own_collator and not rescales_by_length(blueprint.config)
        self._workload = workload(blueprint, data.longest, regroups=self._regroups)
        self._ranks, self._sharing = ranks, None
        # One rank measures the rates, while the others leave the machine to it.
        hardware, offload = ranks.on_lead(blueprint.hardware), blueprint.args.offload
        if isinstance(ranks, Team):
            hardware = ranks.common_hardware(hardware, detect_hardware(blueprint.device, offload))
            hardware = rank_hardware(hardware, blueprint.layout, ranks.topology)
        self._planner = blueprint.planner(hardware)
        self.plan = self._planner.choose(self._workload)
        if isinstance(ranks, Team):
            model = RanksModel(self._planner, self.plan, self._workload, ranks.topology)
            self._sharing = Sharing(ranks, routes := model.choose(offload.delivery, offload.reduction))
            logger.info("%d ranks, with %s delivery and %s reduction.", ranks.size, routes.delivery, routes.reduction)
        if self.plan.disk_state_bytes:
            logger.info("%.3g GiB of optimizer state goes to the disk.", self.plan.disk_state_bytes / 2**30)
        self._steps_run = 0
        equal_rows = isinstance(data.train, Rows) and data.train.lengths.min() == data.train.lengths.max()
        self._shapes_vary = not equal_rows and data.longest < _LONG_ROW_TOKENS

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(
            self._blueprint,
            packed=self._packed,
            updates_ahead=bool(self.plan.ahead_units),
            gradients=self.plan.gradients,
            disk_state_bytes=self.plan.disk_state_bytes,
            sharing=self._sharing,
        )

    def thaw(self) -> None:
        """Give the garbage collector back what training froze."""
        if self._steps_run and self._blueprint.device.type == "cuda":
            gc.unfreeze()
        self._steps_run = 0

    def close(self) -> None:
        if runtime := self.__dict__.pop("runtime", None):
            runtime.close()

    def adopt(self, recorded: dict[str, Any]) -> None:
        """Go on under a checkpoint's plan, which keeps a resumed run's rounding the same, if that plan still fits."""
        if Workload(**recorded["workload"]) == self._workload:
            known = {each.name for each in dataclasses.fields(Plan)}  # Choices come and go between releases.
            plan = Plan(**{key: value for key, value in recorded["plan"].items() if key in known}).placed_as(self.plan)
            if self._planner.still_fits(plan, self._workload):
                self.plan = plan
                return
        logger.info("The checkpoint's plan does not fit this machine or these settings, so the run has a new one.")

    def predictions(self) -> dict[str, float]:
        estimate, on_gpu = self._planner.estimate(self.plan, self._workload), self._planner.hardware.on_gpu
        return {
            "planned_host_bytes": estimate.host_bytes + (0 if on_gpu else estimate.device_bytes),
            "planned_gpu_bytes": self._planner.peak_bytes(self.plan, self._workload) if on_gpu else 0,
            "planned_step_seconds": estimate.time.total,
        }

    def scratch_bytes(self, folder: Path) -> int:
        """What the disk tier has yet to take of the disk that `folder` is on."""
        disk_path = self._blueprint.args.offload.disk_path
        if "runtime" in self.__dict__ or not disk_path or not same_disk(disk_path, folder):
            return 0
        return self._planner.estimate(self.plan, self._workload).disk_bytes

    def record(self) -> dict[str, Any]:
        return {"plan": dataclasses.asdict(self.plan), "workload": dataclasses.asdict(self._workload)}

    def train(self, step: Step, number: int, hyperparameters: Hyperparameters) -> StepReport:
        """Return as soon as the gradient is in the store. The update runs on, beside the next step's forward."""
        updates = self.runtime.updates
        batches, result, metrics = self._run(
            step, self._compute_loss, train=True, number=number, hyperparameters=hyperparameters
        )
        metrics.pop("loss", None)
        spans = result.spans + [Span("update", *span) for span in updates.finished_seconds]
        if applied := math.isfinite(result.gradient_norm):
            updates.two_passes = self.plan.two_passes and not self._sharing
            self.runtime.update(result, hyperparameters)
            if self._blueprint.args.offload.synchronous:
                updates.wait()
        self._steps_run += 1
        if self._steps_run == 1 and self._blueprint.device.type == "cuda":
            # A full collection walks all that torch, transformers and the compiler have made, and the GPU idles for
            # most of a second. Frozen objects are left out of later ones.
            gc.collect()
            gc.freeze()
        if self._steps_run == _CALIBRATION_STEP and not self._sharing:  # Ranks would each plan otherwise.
            self._calibrate(spans)
        lengths = [length for batch in batches for length in batch.lengths]
        loss, tokens, squares = self._ranks.sum(result.loss, sum(lengths), sum(n * n for n in lengths))
        flops = tokens * self._blueprint.costs.flops_per_token(squares / tokens)
        return StepReport(loss, result.gradient_norm, applied, tokens, flops, spans, metrics)

    def evaluate(self, steps: Iterable[Step]) -> dict[str, float]:
        """The loss is the mean over all target tokens, or a custom loss's sum over all rows, with no router loss."""
        started, total, targets, tokens = time.perf_counter(), 0.0, 0, 0
        totals = (
            self._totals(b for step in steps for b in self._collate(step, train=False)[0])
            if self._compute_loss
            else None
        )
        custom: Counter[str] = Counter()
        for step in steps:
            batches, result, sums = self._run(step, self._compute_loss, train=False, totals=totals)
            custom.update(sums)
            total -= sum(float(scores.sum(dtype=torch.float64)) for scores in result.log_probabilities)
            targets += sum(batch.targets for batch in batches)
            tokens += sum(batch.tokens for batch in batches)
        total, targets, tokens = self._ranks.sum(total, targets, tokens)
        seconds = time.perf_counter() - started
        return {"loss": total / max(targets, 1), **custom, "runtime": seconds, "tokens_per_second": tokens / seconds}

    def log_probabilities(self, rows: Iterable[Row]) -> Iterator[Any]:
        """Each row's, on the host, in order. Steps are as large as training's, which the plan was made for."""
        args, rows = self._blueprint.args, iter(rows)
        size = args.per_device_train_batch_size
        while taken := list(itertools.islice(rows, size * args.gradient_accumulation_steps * self._ranks.size)):
            step = Step([taken[start : start + size] for start in range(0, len(taken), size)], ends_epoch=False)
            batches, result, _ = self._run(step, None, train=False)
            found: dict[Row, Any] = {}
            for batch, scores in zip(batches, result.log_probabilities, strict=True):
                if len(batch.columns) != len(batch.rows):
                    raise UsageError("log_probabilities needs a data_collator that neither joins rows nor drops any")
                found.update(zip(batch.rows, by_row(scores.cpu(), batch), strict=True))
            parts = self._ranks.gather({index: found[row] for index, row in enumerate(taken) if row in found})
            yield from (scores for _, scores in sorted(item for part in parts for item in part.items()))

    def _collate(self, step: Step, *, train: bool) -> tuple[list[Batch], Sequence[int] | None]:
        """This rank's part of the step and, if the user's micro-batches are kept, their numbers."""
        regroups = self._regroups if train else self._regroups_evaluation
        groups = [[row] for rows in step.micro_batches for row in rows] if regroups else step.micro_batches
        numbers = self._ranks.deal([sum(len(side) for row in rows for side in row.documents) for rows in groups])
        batches = self._data.collate(
            [groups[number] for number in numbers],
            max_tokens=self.plan.batch_tokens,
            regroup=regroups,
            packed=self._packed,
            keep_mask=self._blueprint.needs_mask,
        )
        if not self._packed and any(batch.packed for batch in batches):  # by the user's collator
            self._check_packing()
            enable_packing(self.runtime.template.model)
            self._packed = True
        return batches, None if regroups else numbers

    def _totals(self, batches: Iterable[Batch]) -> Totals:
        counts = [(len(batch.columns), batch.targets) for batch in batches]
        return Totals(*self._ranks.sum(sum(rows for rows, _ in counts), sum(targets for _, targets in counts)))

    def _run(
        self,
        step: Step,
        compute_loss: ComputeLoss | None,
        *,
        train: bool,
        number: int = 0,
        totals: Totals | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> tuple[list[Batch], StepResult, dict[str, float]]:
        """Also gives the sums of a custom loss and its metrics."""
        if self.reference and compute_loss:
            self.reference.attach(step)
        self.runtime.shapes_vary = self._shapes_vary
        while True:
            batches, numbers = self._collate(step, train=train)
            schedule = self._ranks.align(functools.partial(self._planner.schedule, self.plan, batches, train=train))
            schedule.batch_numbers = numbers
            totals = totals or self._totals(batches)
            custom = RowLoss(compute_loss, totals) if compute_loss else None
            objective = custom or 1 / max(totals.targets, 1)
            try:
                result = self.runtime.run(
                    schedule,
                    objective,
                    train=train,
                    seed=(self._blueprint.args.seed, number),
                    hyperparameters=hyperparameters,
                )
                break
            except torch.OutOfMemoryError:
                pass  # Leaving the handler frees the traceback, and the tensors that its frames hold.
            self._retreat()
        sums: Counter[str] = Counter()
        for part in self._ranks.gather(custom.sums()) if custom else ():
            sums.update(part)
        return batches, result, dict(sums)

    def _calibrate(self, spans: list[Span]) -> None:
        """Plan again with the update's real speed, which the short probe can miss by far on a busy host."""
        hardware = self._planner.hardware
        seconds = sum(span.end_seconds - span.start_seconds for span in spans if span.lane == "update")
        if not hardware.on_gpu or self._blueprint.args.full_determinism or not seconds:
            return
        if self.plan.gradients == "ring" or self.plan.disk_state_bytes:
            return  # The spans then time something other than the cores.
        slowdown = seconds / self._planner.time.update_seconds(self.plan, self._planner.memory.ahead_of(self.plan))[1]
        if 1 / _WORTH_SEARCHING < slowdown < _WORTH_SEARCHING:
            return
        rate = self._planner.time.updates_per_second
        planner = self._blueprint.planner(dataclasses.replace(hardware, updates_per_second=rate / slowdown))
        plan = planner.search(self._workload, self.plan.budget_bytes, self.plan)
        before, after = (planner.estimate(each, self._workload).time.total for each in (self.plan, plan))
        if after < _WORTH_REPLANNING * before and planner.still_fits(plan, self._workload):
            self._planner, self.plan = planner, plan
            logger.info(
                "Planned again from the first steps' timings, for a predicted %.0f%% gain.", 100 * (before / after - 1)
            )

    def _retreat(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        budget_bytes = int(_RETREAT * self.plan.budget_bytes)
        try:
            plan = self._planner.choose(self._workload, budget_bytes, self.plan)
        except HorizonError as error:
            raise HorizonError(
                "The GPU ran out of memory under the smallest plan: lower max_length, or free more of it"
            ) from error
        self.plan = plan
        logger.warning("The GPU ran out of memory. Repeating the step, planned for %.1f GiB.", budget_bytes / 2**30)


def workload(blueprint: Blueprint, longest_tokens: int, *, regroups: bool) -> Workload:
    """The largest step that the settings allow."""
    args = blueprint.args
    row_tokens, sides = max(longest_tokens, 1), 2 if args.stage == "dpo" else 1
    batch_tokens = args.per_device_train_batch_size * (
        args.max_length if args.packing and args.max_length and sides == 1 else sides * row_tokens
    )
    step_tokens = batch_tokens * args.gradient_accumulation_steps
    return Workload(step_tokens, row_tokens, None if regroups else batch_tokens, sides)
