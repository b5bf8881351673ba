"""A run's length, and its learning rate at each step."""

import math
import warnings

import torch
from transformers import get_scheduler

from horizon.config import TrainingArguments
from horizon.errors import UsageError


class LearningRate:
    """One of transformers' schedules. It is a function of the step alone, so it has no state to save."""

    def __init__(self, args: TrainingArguments, steps_per_epoch: int | None, stand_in: torch.optim.Optimizer) -> None:
        """`stand_in` is the optimizer that callbacks are shown. They may read the rate there, or change it."""
        self.max_steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * (steps_per_epoch or 0))
        )
        self.epochs = math.ceil(self.max_steps / steps_per_epoch) if steps_per_epoch else 1
        warmup_steps, self._group = args.get_warmup_steps(self.max_steps), stand_in.param_groups[0]
        self._group["lr"] = self._group["initial_lr"] = stand_in.defaults["lr"] = args.learning_rate
        try:
            self.scheduler = get_scheduler(
                args.lr_scheduler_type, stand_in, warmup_steps, self.max_steps, args.lr_scheduler_kwargs
            )
            for step in (warmup_steps, self.max_steps):
                self.scheduler.lr_lambdas[0](step)
        except ZeroDivisionError:
            raise UsageError(
                f"The {args.lr_scheduler_type} schedule is undefined for {self.max_steps} steps with {warmup_steps} of "
                "warm-up: change warmup_steps or lr_scheduler_kwargs"
            ) from None

    @property
    def value(self) -> float:
        return self._group["lr"]

    def move_to(self, step: int) -> None:
        self.scheduler.last_epoch = step - 1
        with warnings.catch_warnings(action="ignore"):  # about an optimizer that has not stepped
            self.scheduler.step()
