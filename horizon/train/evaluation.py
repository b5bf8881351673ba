"""Passes without gradients: evaluating, and scoring rows."""

import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from horizon.config.arguments import best_metric_name
from horizon.data import Data, Loader, Row, Rows, Step
from horizon.errors import UsageError
from horizon.model.losses import CrossEntropy, HeadLoss
from horizon.objectives.custom import by_row
from horizon.plan import Workload
from horizon.plan.sizing import workload_for, workload_of
from horizon.stream.engine import StepResult
from horizon.stream.model import StreamedModel
from horizon.train.batcher import Batcher
from horizon.train.loop import retry_after_oom
from horizon.train.setup import Setup

logger = logging.getLogger(__name__)


def choose_sets(data: Data, eval_dataset: Any) -> dict[str, Rows]:
    """What `Trainer.evaluate` was asked for, by the name that its metrics carry, which is empty for a set alone."""
    if eval_dataset is None:
        sets = data.eval_sets
    elif isinstance(eval_dataset, str) and eval_dataset in data.eval_sets:
        sets = {"": data.eval_sets[eval_dataset]}
    elif isinstance(eval_dataset, str):
        raise UsageError(f"No evaluation set is named {eval_dataset!r}: pass its rows, or a key of eval_dataset")
    else:
        sets = data.prepare_eval_sets(eval_dataset)
    if not sets:
        raise UsageError("There is nothing to evaluate on: pass eval_dataset, or set eval_datasets or eval_split")
    return sets


def check_best_metric(setup: Setup) -> None:
    """Now, rather than at the first evaluation."""
    kind = "reward" if setup.args.greater_is_better else "loss"
    known = [f"eval_{name}_{kind}" if name else f"eval_{kind}" for name in setup.data.eval_sets or [""]]
    if (name := best_metric_name(setup.args)) and name not in known:
        raise UsageError(f"No evaluation set gives {name}: set metric_for_best_model to {' or '.join(known)}")


def evaluate(setup: Setup, model: StreamedModel, rows: Rows) -> dict[str, float]:
    """The loss is the objective's own, or else the mean over all target tokens. It has no router loss."""
    started, rows = time.perf_counter(), setup.objective.rows_to_evaluate(rows)
    batcher, ranks = setup.batcher_for(rows, train=False), setup.ranks
    workload = workload_of(setup.args, batcher.batching, rows, setup.args.per_device_eval_batch_size)
    loader = Loader(rows, setup.args, ranks.size * _steps_in_a_wave(setup, workload), train=False)
    max_tokens = setup.plan.forward_plan(workload).batch_tokens
    batches = (batch for step in loader for batch in batcher.lay_out(step, max_tokens))
    loss = setup.objective.evaluation_loss(lambda: batcher.totals(batches))
    total, targets, tokens, metrics = 0.0, 0, 0, Counter[str]()
    for step in loader:
        result = _forward(setup, model, batcher, workload, setup.objective.prepare_evaluation(step), loss)
        metrics.update(ranks.sum_by_name(result.metrics))
        total -= sum(float(scores.sum(dtype=torch.float64)) for scores in result.log_probabilities)
        targets += sum(batch.targets for batch in result.batches)
        tokens += sum(batch.tokens for batch in result.batches)
    total, targets, tokens = ranks.sum(total, targets, tokens)
    seconds = time.perf_counter() - started
    own = setup.objective.evaluation_metrics({**metrics}, targets)
    return {"loss": total / max(targets, 1), **own, "runtime": seconds, "tokens_per_second": tokens / seconds}


def log_probabilities(
    setup: Setup, model: StreamedModel, rows: Iterable[Row], loss: HeadLoss | None = None
) -> Iterator[Any]:
    """Each row's, on the host, in order. By default they are at temperature 1."""
    args, rows, batcher, usual = setup.args, iter(rows), setup.batcher_for(None, train=False), setup.plan.workload
    size = args.per_device_train_batch_size
    count = size * args.gradient_accumulation_steps * setup.ranks.size * _steps_in_a_wave(setup, usual)
    while taken := list(itertools.islice(rows, count)):
        step = Step([taken[start : start + size] for start in range(0, len(taken), size)], ends_epoch=False)
        kept = batcher.batching.micro_batches != "dissolve"
        workload = workload_for(args, max(map(len, taken)) or usual.row_tokens, size, kept=kept)
        result = _forward(setup, model, batcher, workload, step, loss or CrossEntropy(1.0))
        found: dict[Row, Any] = {}
        for batch, scores in zip(result.batches, result.log_probabilities, strict=True):
            if len(batch.columns) != len(batch.rows):
                raise UsageError("log_probabilities needs a data_collator that neither joins rows nor drops any")
            found.update(zip(batch.rows, by_row(scores.cpu(), batch), strict=True))
        parts = setup.ranks.gather({index: found[row] for index, row in enumerate(taken) if row in found})
        yield from (scores for _, scores in sorted(item for part in parts for item in part.items()))


def cross_entropy(setup: Setup, model: StreamedModel, step: Step) -> float:
    """The mean over the target tokens of one training step, whatever the objective."""
    result = _forward(setup, model, setup.batcher, setup.plan.workload, step, CrossEntropy(1.0))
    total = -sum(float(scores.sum(dtype=torch.float64)) for scores in result.log_probabilities)
    total, targets = setup.ranks.sum(total, sum(batch.targets for batch in result.batches))
    return total / max(targets, 1)


def warn_if_too_large(setup: Setup, rows: Rows) -> None:
    """Only a warning, since it goes by the largest batch that the rows could make."""
    size = setup.args.per_device_eval_batch_size
    workload = workload_of(setup.args, setup.batcher_for(rows, train=False).batching, rows, size)
    if not setup.plan.planner.forward.fits(setup.plan.forward_plan(workload), workload):
        key = "per_device_eval_batch_size" if workload.fixed_batch_tokens and size > 1 else "max_length"
        logger.warning("The largest batch of the evaluation may not fit in the device's memory: lower %s.", key)


def _steps_in_a_wave(setup: Setup, workload: Workload) -> int:
    """Each pass streams the whole model, so it takes as many steps' rows as a wave holds."""
    if setup.data.collator is not None or setup.data.has_images:
        return 1  # The rows' lengths then say little of the memory that they take once collated.
    return max(setup.plan.forward_plan(workload).wave_tokens // workload.usual_step, 1)


def _forward(
    setup: Setup, model: StreamedModel, batcher: Batcher, workload: Workload, step: Step, loss: HeadLoss
) -> StepResult:
    def attempt() -> StepResult:
        batches = batcher.lay_out(step, setup.plan.forward_plan(workload).batch_tokens)
        return model.forward(setup.ranks.align(functools.partial(setup.plan.forward_schedule, workload, batches)), loss)

    return retry_after_oom(attempt, functools.partial(setup.plan.replan_forward_after_oom, workload))
