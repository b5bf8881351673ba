"""Step times of a trainer that takes transformers' callbacks."""

import time
from typing import Any

import torch
from transformers import TrainerCallback

DECLARED_STEPS = 100_000
"""Horizon does not compile for a short run, so it is told of a long one, which the timer then stops."""


class StepTimer(TrainerCallback):
    """Times each step from the end of the one before, leaves evaluations out, and stops the run after `steps`.

    Horizon's update of one step runs beside the next step's forward pass. So the time between two ends holds one whole
    update, except in the first step, and waiting for the device would only disturb that overlap. A trainer whose update
    is queued on the GPU needs `synchronize`.
    """

    def __init__(self, steps: int, *, synchronize: bool = False) -> None:
        self.step_seconds: list[float] = []
        self.first_step_ended = 0.0
        """A reading of `time.perf_counter`."""
        self._steps, self._synchronize = steps, synchronize and torch.cuda.is_available()
        self._started = 0.0

    def restart(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    on_train_begin = on_evaluate = restart

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._synchronize:
            torch.cuda.synchronize()
        ended = time.perf_counter()
        self.step_seconds.append(ended - self._started)
        self._started = ended
        self.first_step_ended = self.first_step_ended or ended
        if len(self.step_seconds) == self._steps:
            control.should_training_stop = True
