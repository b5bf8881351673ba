"""Updating during backward, which needs no room for a whole gradient on either the host or the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from horizon.errors import HorizonError
from horizon.optim.optimizer import Optimizer, StepGradient
from horizon.optim.rules import Hyperparameters
from horizon.store import Unit


class OptimizerInBackward(Optimizer):
    """An optimizer that updates each unit as soon as its gradient is final. It cannot clip, having no global norm."""

    _hyperparameters: Hyperparameters | None = None
    _begun = False

    @contextmanager
    def around_backward(self, hyperparameters: Hyperparameters) -> Iterator[None]:
        """A step that fails after its first update can be neither repeated nor saved."""
        self._hyperparameters, self._begun = hyperparameters, False
        try:
            yield
        except BaseException as error:
            if self._begun:
                self._queue.invalidate(
                    HorizonError("A step failed with half its update applied: resume from a checkpoint")
                )
                if isinstance(error, torch.OutOfMemoryError):
                    raise HorizonError(
                        "The GPU ran out of memory in a step that max_grad_norm: 0 had begun to apply: "
                        "resume from a checkpoint with a lower offload.gpu_memory"
                    ) from error
            raise

    def step_unit(self, unit: Unit, gradient: Tensor, touched: set[str], norm: float) -> None:
        """Queue one unit's update, once that of the unit before it is done."""
        assert self._hyperparameters is not None and not self._hyperparameters.max_gradient_norm
        if not math.isfinite(norm):
            raise HorizonError(
                f"The gradient of {unit.name} is not finite, and with max_grad_norm: 0 a step cannot be skipped: "
                "check the data, or resume from a checkpoint with clipping or a lower learning_rate"
            )
        self._begun = True
        self.submit(touched, norm, self._hyperparameters, {unit: gradient})

    def step(self, result: StepGradient, hyperparameters: Hyperparameters) -> bool:
        """Backward has queued every unit already."""
        return math.isfinite(result.gradient_norm)
