"""One step from rows to queued update, under a plan that is revised if the device runs out of memory."""

import dataclasses
import functools
import gc
import itertools
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from horizon.batch import Batch
from horizon.blueprint import Blueprint
from horizon.data import Data, Loader, Row, Rows, Step
from horizon.data.batching import Batching, count_tokens
from horizon.data.rowsets import RowStream
from horizon.dp import Ranks
from horizon.errors import HorizonError, UsageError
from horizon.loss import ComputeLoss, RowLoss, Totals, by_row
from horizon.model.template import Template
from horizon.optim import Hyperparameters
from horizon.plan import Plan, Workload
from horizon.plan.timing import UNFUSED_SLOWDOWN
from horizon.planning import batching_of, common_length, expected_steps, workload_for, workload_of
from horizon.preference import Reference, dpo_loss
from horizon.runtime import Runtime, build_template, device_settings
from horizon.schedule import LONG_ROW_TOKENS, Schedule, Wave
from horizon.store.scratch import same_disk
from horizon.stream import StepResult
from horizon.stream.timeline import Span
from horizon.stream.warm_up import warm_up
from horizon.verify import check_packing_collator, may_run_flat

logger = logging.getLogger(__name__)

_CALIBRATION_STEP = 4
"""By then the kernels are compiled, and the update has had the cores to itself."""
_WORTH_SEARCHING = 2.0
"""A search holds up the step, so the update must have been mispredicted by at least this factor."""
_WORTH_REPLANNING = 0.9
"""A new plan may need new kernels, so its step must be predicted to take less than this share of the old one's."""
_COMPILE_SECONDS = 20
"""What compiling adds to a run whose cache is empty. The choice must not depend on the cache, or runs would differ."""
_WARM_UP_TOKENS = 16384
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


class _Batches(NamedTuple):
    """One rank's part of a step."""

    batches: list[Batch]
    numbers: Sequence[int]
    """What seeds each one's dropout. No two ranks have the same."""
    uniform: bool
    """Whether they have the shapes that every step has."""


class Stepper:
    """Constructing it refuses a run that cannot fit. The store is allocated only when `runtime` is first used."""

    def __init__(self, blueprint: Blueprint, data: Data, ranks: Ranks, compute_loss: ComputeLoss | None = None) -> None:
        args = blueprint.args
        self.reference = Reference() if args.stage == "dpo" else None
        self._compute_loss = compute_loss or (functools.partial(dpo_loss, args) if self.reference else None)
        self._blueprint, self._data, self._ranks = blueprint, data, ranks
        self._batching = self._batching_of(data.train, train=True)
        size = args.per_device_train_batch_size
        if data.train is not None:
            self._workload = workload_of(blueprint, self._batching, data.train, size)
        else:
            self._workload = workload_for(blueprint, data.longest, 1, kept=False)
        hardware = ranks.hardware(blueprint.hardware, blueprint.layout, blueprint.device)
        self._planner = blueprint.planner(hardware)
        self.plan = self._planner.choose(self._workload)
        self._compiled_step_seconds = self._planner.estimate(self.plan, self._workload).time.compute
        if data.train is not None:
            self.choose_kernels(expected_steps(blueprint, data.train, self._workload, ranks.size))
        self._routes = ranks.choose_routes(self._planner, self.plan, self._workload)
        if self.plan.disk_state_bytes:
            logger.info("%.3g GiB of optimizer state goes to the disk.", self.plan.disk_state_bytes / 2**30)
        self._steps_run = 0
        self._forward_share = 1.0
        """Of the budget, for passes without gradients. Running out of memory in one lowers it."""
        self._collated: tuple[Step, int, Future[_Batches]] | None = None
        self._compiling: Future[None] | None = None
        if data.eval is not None:
            self._warn_if_too_large(data.eval)

    def _batching_of(self, rows: Rows | RowStream | None, *, train: bool) -> Batching:
        args = self._blueprint.args
        unequal = not isinstance(rows, Rows) or not common_length(rows) or args.stage == "dpo" or args.packing
        flat = unequal and (rows is not None or not train) and self._data.collator is None and self._may_run_flat
        return batching_of(self._blueprint, self._data, rows, flat=flat, train=train)

    @functools.cached_property
    def _may_run_flat(self) -> bool:
        config, args = self._blueprint.config, self._blueprint.args
        return self._ranks.on_main(lambda: may_run_flat(config, args, images=self._data.has_images))

    @functools.cached_property
    def _collator_checked(self) -> None:
        check_packing_collator(self._blueprint.config, self._blueprint.args)

    @functools.cached_property
    def _template(self) -> Template:
        return build_template(self._blueprint)

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(
            self._blueprint,
            template=self._template,
            updates_ahead=bool(self.plan.ahead_units),
            gradients=self.plan.gradients,
            disk_state_bytes=self.plan.disk_state_bytes,
            sharing=(self._ranks, self._routes),
        )

    def choose_kernels(self, steps: int, recorded: dict[str, Any] | None = None) -> None:
        """Leave compilation out of a run that is too short to repay it. A resumed run keeps its checkpoint's choice."""
        args = self._blueprint.args
        if args.torch_compile is not None or args.fp8 or not self._blueprint.fused:
            return
        repays = steps * self._compiled_step_seconds * (UNFUSED_SLOWDOWN - 1) > _COMPILE_SECONDS
        compiled = repays if recorded is None else recorded.get("compiled", True)
        if compiled != self._planner.memory.fused:
            planner = self._blueprint.planner(self._planner.hardware, compiled=compiled)
            plan = planner.search(self._workload, self.plan.budget_bytes, self.plan)
            if planner.fits(plan, planner.estimate(plan, self._workload)):
                self._planner, self.plan = planner, plan

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile the graphs that training needs on another thread, while the caller loads the weights."""
        rows, compiles = self._data.train, self._planner.memory.fused
        if self._blueprint.fused and not compiles:
            logger.info(
                "The run is too short to repay compiling its kernels. torch_compile: true compiles them anyway."
            )
        # Otherwise the first steps compile. A collator may have side effects, and a very long row is slow to run.
        plain = (
            self._data.collator is None and not self._data.has_images and self._workload.row_tokens < LONG_ROW_TOKENS
        )
        with ThreadPoolExecutor(1, "horizon-compile") as thread:
            if compiles and plain and rows is not None:
                logger.info("Compiling the kernels. Later runs find them in torch's cache.")
                self._compiling = thread.submit(self._warm_up, self._template, self._sample_batches(rows))
            yield
            self.finish_compiling()

    def finish_compiling(self) -> None:
        """The compiler saves and restores torch's random state and default dtype, so nothing else may use them."""
        compiling, self._compiling = self._compiling, None
        if compiling:
            compiling.result()

    def _sample_batches(self, rows: Rows | RowStream) -> list[Batch]:
        """Of two steps, one batch of each form that needs a graph of its own."""
        args, batching, found = self._blueprint.args, self._batching, {}
        uniform = batching.common_length is not None
        limit = self.plan.batch_tokens if uniform else min(self.plan.batch_tokens, _WARM_UP_TOKENS)
        for number, step in enumerate(Loader.sample(rows, args, 2)):
            for batch in batching.batches(batching.groups(step), limit):
                shape = batch.labels.shape
                found.setdefault(shape if uniform else (number, batch.flat, shape[0] == 1), batch)
        return list(found.values())

    def _warm_up(self, template: Template, batches: list[Batch]) -> None:
        device, plan = self._blueprint.device, self.plan
        schedule = Schedule([Wave(batches)], mlp_tokens=plan.mlp_tokens)
        self._set_shapes(schedule, self._workload, uniform=self._batching.common_length is not None)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            from torch._inductor.async_compile import maybe_warm_pool

            maybe_warm_pool()  # Triton's worker processes then start while the first block is traced.
        template.kernels.compiles = True
        template.prepare(schedule)
        generators = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
        # The step will run out of memory too, and knows what to do about it.
        with generators, device_settings(self._blueprint, schedule), suppress(torch.OutOfMemoryError):
            for batch, policy in itertools.product(batches, plan.policies):
                warm_up(template, batch, policy, plan.head_tokens)

    def freeze(self) -> None:
        """A full collection walks all that torch and transformers have made, which stalls the compiler and leaves the
        GPU idle for most of a second. Frozen objects are left out of later collections."""
        if self._blueprint.device.type == "cuda":
            gc.freeze()

    def thaw(self) -> None:
        """Give the garbage collector back what training froze."""
        if self._blueprint.device.type == "cuda":
            gc.unfreeze()
        self._steps_run = 0

    def close(self) -> None:
        if runtime := self.__dict__.pop("runtime", None):
            runtime.close()
        self.__dict__.pop("_template", None)

    def adopt(self, recorded: dict[str, Any]) -> None:
        """Go on under a checkpoint's plan, which keeps a resumed run's rounding the same, if that plan still fits."""
        unset = {each.name: each.default for each in dataclasses.fields(Workload)}
        same = unset | recorded["workload"] == json.loads(json.dumps(self.record()["workload"]))
        if same and recorded.get("compiled", self._planner.memory.fused) == self._planner.memory.fused:
            known = {each.name for each in dataclasses.fields(Plan)}  # Choices come and go between releases.
            plan = Plan(**{key: value for key, value in recorded["plan"].items() if key in known}).placed_as(self.plan)
            plan = dataclasses.replace(plan, policies=tuple(plan.policies))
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

    @property
    def store_bytes(self) -> int:
        return self._planner.storage.host_bytes(self.plan.gradients, self.plan.disk_state_bytes)

    def scratch_bytes(self, folder: Path) -> int:
        """What the disk tier has yet to take of the disk that `folder` is on."""
        disk_path = self._blueprint.args.offload.disk_path
        if "runtime" in self.__dict__ or not disk_path or not same_disk(disk_path, folder):
            return 0
        return self._planner.estimate(self.plan, self._workload).disk_bytes

    def record(self) -> dict[str, Any]:
        plan, workload = dataclasses.asdict(self.plan), dataclasses.asdict(self._workload)
        return {"plan": plan, "workload": workload, "compiled": self._planner.memory.fused}

    def train(
        self, step: Step, number: int, hyperparameters: Hyperparameters, upcoming: Callable[[], Step | None]
    ) -> StepReport:
        """Return as soon as the gradient is in the store. The update runs on, beside the next step's forward."""
        updates = self.runtime.updates
        while True:
            laid_out = self._collate_once(step).result()
            schedule = functools.partial(self._planner.schedule, self.plan)
            options = {"hyperparameters": hyperparameters, "meanwhile": lambda: self._collate_ahead(upcoming())}
            seed = self._blueprint.args.seed, number
            if done := self._attempt(laid_out, schedule, self._workload, self._compute_loss, None, seed, **options):
                break
            self._retreat()
        batches, (result, metrics) = laid_out.batches, done
        metrics.pop("loss", None)
        spans = result.spans + [Span("update", *span) for span in updates.finished_seconds]
        if applied := math.isfinite(result.gradient_norm):
            updates.two_passes = self.plan.two_passes
            self.runtime.update(result, hyperparameters)
            if self._blueprint.args.offload.synchronous:
                updates.wait()
        self._steps_run += 1
        if self._steps_run == 1 and self._blueprint.device.type == "cuda":
            gc.collect()
            gc.freeze()
        if self._steps_run == _CALIBRATION_STEP and self._ranks.size == 1:  # Ranks would each plan otherwise.
            self._calibrate(spans)
        lengths = [length for batch in batches for length in batch.lengths]
        loss, tokens, squares = self._ranks.sum(result.loss, sum(lengths), sum(n * n for n in lengths))
        flops = tokens * self._blueprint.costs.flops_per_token(squares / tokens)
        return StepReport(loss, result.gradient_norm, applied, tokens, flops, spans, metrics)

    def evaluate(self, rows: Rows) -> dict[str, float]:
        """The loss is the mean over all target tokens, or a custom loss's sum over all rows, with no router loss."""
        started, total, targets, tokens = time.perf_counter(), 0.0, 0, 0
        args, batching = self._blueprint.args, self._batching_of(rows, train=False)
        workload = workload_of(self._blueprint, batching, rows, args.per_device_eval_batch_size)
        # Each step streams the whole model, so it takes as many micro-batches as a wave holds.
        times = max(self._forward_plan(workload).wave_tokens // workload.usual_step, 1)
        loader = Loader(rows, args, self._ranks.size * times, train=False)
        totals = None
        if self._compute_loss:
            totals = self._totals(b for step in loader for b in self._collate(step, batching, 1 << 30).batches)
        custom: Counter[str] = Counter()
        for step in loader:
            if self.reference:
                self.reference.attach(step)
            batches, result, sums = self._forward(step, batching, workload, self._compute_loss, totals)
            custom.update(sums)
            total -= sum(float(scores.sum(dtype=torch.float64)) for scores in result.log_probabilities)
            targets += sum(batch.targets for batch in batches)
            tokens += sum(batch.tokens for batch in batches)
        total, targets, tokens = self._ranks.sum(total, targets, tokens)
        seconds = time.perf_counter() - started
        return {"loss": total / max(targets, 1), **custom, "runtime": seconds, "tokens_per_second": tokens / seconds}

    def log_probabilities(self, rows: Iterable[Row]) -> Iterator[Any]:
        """Each row's, on the host, in order."""
        args, rows, batching = self._blueprint.args, iter(rows), self._batching_of(None, train=False)
        size = args.per_device_train_batch_size
        times = max(self._forward_plan(self._workload).wave_tokens // self._workload.usual_step, 1)
        while taken := list(itertools.islice(rows, size * args.gradient_accumulation_steps * self._ranks.size * times)):
            step = Step([taken[start : start + size] for start in range(0, len(taken), size)], ends_epoch=False)
            longest = max(map(len, taken)) or self._workload.row_tokens
            workload = workload_for(self._blueprint, longest, size, kept=batching.micro_batches != "dissolve")
            batches, result, _ = self._forward(step, batching, workload)
            found: dict[Row, Any] = {}
            for batch, scores in zip(batches, result.log_probabilities, strict=True):
                if len(batch.columns) != len(batch.rows):
                    raise UsageError("log_probabilities needs a data_collator that neither joins rows nor drops any")
                found.update(zip(batch.rows, by_row(scores.cpu(), batch), strict=True))
            parts = self._ranks.gather({index: found[row] for index, row in enumerate(taken) if row in found})
            yield from (scores for _, scores in sorted(item for part in parts for item in part.items()))

    def _forward_plan(self, workload: Workload) -> Plan:
        # The weights that the last step worked out ahead are still on the device.
        waiting_bytes = sum(unit.weight_bytes for unit in self._planner.memory.ahead_of(self.plan))
        budget_bytes = int(self._forward_share * (self.plan.budget_bytes - waiting_bytes))
        return self._planner.forward.choose(workload, budget_bytes)

    def _warn_if_too_large(self, rows: Rows) -> None:
        size = self._blueprint.args.per_device_eval_batch_size
        workload = workload_of(self._blueprint, self._batching_of(rows, train=False), rows, size)
        if not self._planner.forward.fits(self._forward_plan(workload), workload):
            key = "per_device_eval_batch_size" if workload.fixed_batch_tokens and size > 1 else "max_length"
            logger.warning("The largest batch of the evaluation may not fit in the device's memory: lower %s.", key)

    def _forward(
        self,
        step: Step,
        batching: Batching,
        workload: Workload,
        compute_loss: ComputeLoss | None = None,
        totals: Totals | None = None,
    ) -> tuple[list[Batch], StepResult, dict[str, float]]:
        while True:
            plan = self._forward_plan(workload)
            laid_out = self._collate(step, batching, plan.batch_tokens)
            schedule = functools.partial(self._planner.forward.schedule, plan)
            if done := self._attempt(laid_out, schedule, workload, compute_loss, totals, None):
                return laid_out.batches, *done
            if not self._planner.forward.fits(plan, workload):
                raise HorizonError(
                    "The GPU ran out of memory in evaluation, under the smallest plan: "
                    "lower per_device_eval_batch_size or max_length, or free more of it"
                )
            self._forward_share /= 2
            logger.warning("The GPU ran out of memory in evaluation. Repeating those rows in half the memory.")

    def _collate(self, step: Step, batching: Batching, max_tokens: int) -> _Batches:
        """This rank's part of the step."""
        groups, ranks = batching.groups(step.micro_batches), self._ranks
        numbers = ranks.partition([count_tokens(rows) for rows in groups])
        own = [groups[number] for number in numbers]
        batches = batching.batches(own, max_tokens)
        if batching.micro_batches != "keep":
            numbers = range(ranks.rank, ranks.size * len(batches), ranks.size)
        return _Batches(batches, numbers, batching.is_uniform(own))

    def _collate_once(self, step: Step) -> Future[_Batches]:
        """A failure is kept for the step that it belongs to."""
        if not self._collated or self._collated[0] is not step or self._collated[1] != self.plan.batch_tokens:
            outcome: Future[_Batches] = Future()
            try:
                if self.reference:
                    self.reference.attach(step)
                outcome.set_result(self._collate(step, self._batching, self.plan.batch_tokens))
            except Exception as error:
                outcome.set_exception(error)
            self._collated = step, self.plan.batch_tokens, outcome
        return self._collated[2]

    def _collate_ahead(self, step: Step | None) -> None:
        if step is not None and not (collated := self._collate_once(step)).exception():
            self._planner.schedule(self.plan, collated.result().batches)  # The planner remembers its waves' policies.

    def _totals(self, batches: Iterable[Batch]) -> Totals:
        counts = [(len(batch.columns), batch.targets) for batch in batches]
        return Totals(*self._ranks.sum(sum(rows for rows, _ in counts), sum(targets for _, targets in counts)))

    def _set_shapes(self, schedule: Schedule, workload: Workload, *, uniform: bool) -> None:
        schedule.dynamic_shapes = not uniform
        schedule.cudnn_attention = uniform or workload.row_tokens >= LONG_ROW_TOKENS

    def _attempt(
        self,
        laid_out: _Batches,
        plan_schedule: Callable[..., Schedule],
        workload: Workload,
        compute_loss: ComputeLoss | None,
        totals: Totals | None,
        seed: tuple[int, int] | None,
        **options: Any,
    ) -> tuple[StepResult, dict[str, float]] | None:
        """With a `seed` it trains. Also gives the sums of a custom loss and its metrics. None if memory ran out."""
        self.finish_compiling()
        batches = laid_out.batches
        if self._data.collator is not None and any(batch.flat for batch in batches):
            _ = self._collator_checked
        schedule = self._ranks.align(functools.partial(plan_schedule, batches))
        schedule.batch_numbers = laid_out.numbers
        self._set_shapes(schedule, workload, uniform=laid_out.uniform)
        totals = totals or self._totals(batches)
        custom = RowLoss(compute_loss, totals) if compute_loss else None
        self.runtime.template.kernels.compiles = self._planner.memory.fused
        try:
            objective = custom or 1 / max(totals.targets, 1)
            result = self.runtime.run(schedule, objective, train=seed is not None, seed=seed or (0,), **options)
        except torch.OutOfMemoryError:
            result = None  # Leaving the handler frees the traceback, and the tensors that its frames hold.
        if result is None:
            gc.collect()
            torch.cuda.empty_cache()
            return None
        sums: Counter[str] = Counter()
        for part in self._ranks.gather(custom.sums()) if custom else ():
            sums.update(part)
        return result, dict(sums)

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
        hardware = dataclasses.replace(hardware, updates_per_second=rate / slowdown)
        planner = self._blueprint.planner(hardware, compiled=self._planner.memory.fused)
        plan = planner.search(self._workload, self.plan.budget_bytes, self.plan)
        before, after = (planner.estimate(each, self._workload).time.total for each in (self.plan, plan))
        if after < _WORTH_REPLANNING * before and planner.still_fits(plan, self._workload):
            self._planner, self.plan = planner, plan
            logger.info(
                "Planned again from the first steps' timings, for a predicted %.0f%% gain.", 100 * (before / after - 1)
            )

    def _retreat(self) -> None:
        budget_bytes = int(_RETREAT * self.plan.budget_bytes)
        try:
            plan = self._planner.choose(self._workload, budget_bytes, self.plan)
        except HorizonError as error:
            raise HorizonError(
                "The GPU ran out of memory under the smallest plan: lower max_length, or free more of it"
            ) from error
        self.plan = plan
        logger.warning("The GPU ran out of memory. Repeating the step, planned for %.1f GiB.", budget_bytes / 2**30)
