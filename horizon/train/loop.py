"""The training loop."""

import functools
import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from horizon.data import Step
from horizon.optim import Hyperparameters, Optimizer
from horizon.stream.engine import StepResult
from horizon.stream.model import StreamedModel
from horizon.train.run import Run
from horizon.train.setup import Setup

T = TypeVar("T")


def train_steps(run: Run, model: StreamedModel, optimizer: Optimizer, setup: Setup) -> None:
    objective, batcher, plan = setup.objective, setup.batcher, setup.plan

    def forward_backward(step: Step, settings: Hyperparameters) -> StepResult:
        batches = batcher.lay_out(step, plan.current.batch_tokens)  # this rank's rows, in a few flat micro-batches
        schedule = setup.ranks.align(functools.partial(plan.schedule, batches))
        loss = objective.training_loss(batcher.totals(batches))
        with optimizer.around_backward(settings):
            return model.forward_backward(
                schedule, loss, run.dropout_seed, meanwhile=lambda: look_ahead(run.peek(step))
            )

    def look_ahead(step: Step | None) -> None:
        if step and isinstance(batches := batcher.lay_out_ahead(step, plan.current.batch_tokens), list):
            plan.schedule(batches)  # The planner remembers its choices for these sizes.

    for step in run.steps():
        step, settings = objective.prepare(step), run.hyperparameters()
        result = retry_after_oom(functools.partial(forward_backward, step, settings), plan.replan_after_oom)
        optimizer.set_passes(two_passes=plan.current.two_passes)
        applied = optimizer.step(result, settings)  # returns at once, and runs behind the next forward
        run.end_step(result, applied=applied)  # logs, evaluates and saves, as the callbacks ask


def retry_after_oom(attempt: Callable[[], T], replan: Callable[[], None]) -> T:
    while True:
        # Leaving this block frees the traceback, and with it the tensors that its frames hold.
        with suppress(torch.OutOfMemoryError):
            return attempt()
        gc.collect()
        torch.cuda.empty_cache()
        replan()
