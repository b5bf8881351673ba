"""Update rules: the arithmetic for one tensor, in each form of the optimizer state.

A new optimizer, such as Lion, is a `Rule` with its kernel, and a case in `rule_for`. The arrays of state that it needs
are declared in horizon/store/layout.py. Nothing else in this package depends on the arithmetic, except for two passes
and the device's share (`device.py`). Both apply only where `Layout.is_exact` holds: elsewhere `part` is always "all".
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from horizon.optim import adamw, compact
from horizon.optim.adamw import Part
from horizon.store import Entry, Store

Operands = tuple[Any, Any, dict[str, Any]]
"""A chunk's weights, gradients and state by kind, as flat arrays."""


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of one optimizer step."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_gradient_norm: float
    """Zero turns clipping off."""

    def clip_factor(self, gradient_norm: float) -> float:
        """What `torch.nn.utils.clip_grad_norm_` would multiply the gradient by."""
        return min(1.0, self.max_gradient_norm / (gradient_norm + 1e-6)) if self.max_gradient_norm else 1.0


class Rule(Protocol):
    """How one tensor is updated from its gradient."""

    @staticmethod
    def coefficients(settings: Hyperparameters, clip: float, step: int, decays: bool) -> np.ndarray:
        """The scalars that the kernel needs for a tensor's `step`th update."""

    def update(self, operands: Operands, coefficients: np.ndarray, part: Part, start: int) -> None:
        """Update the chunk that begins at element `start`, in place. The kernel must release the GIL."""


class AdamW:
    """AdamW on fp32 masters and fp32 moments."""

    @staticmethod
    def coefficients(settings: Hyperparameters, clip: float, step: int, decays: bool) -> np.ndarray:
        beta1, beta2 = settings.beta1, settings.beta2
        shrink = 1 - settings.learning_rate * settings.weight_decay if decays else 1.0
        step_size = settings.learning_rate / (1 - beta1**step)
        correction = 1 / math.sqrt(1 - beta2**step)
        values = clip, shrink, 1 - beta1, beta2, 1 - beta2, step_size, correction, settings.epsilon
        return np.array(values, dtype=np.float32)

    def update(self, operands: Operands, coefficients: np.ndarray, part: Part, start: int) -> None:
        adamw.update(*operands, coefficients, part)


class CompactAdamW(AdamW):
    """AdamW on 8-bit moments, on bf16 weights with no master, or on both. See Note [Stochastic rounding]."""

    def __init__(self, store: Store, name: str, seed: int) -> None:
        self._store, self._name, self._seed = store, name, seed

    def update(self, operands: Operands, coefficients: np.ndarray, part: Part, start: int) -> None:
        noise = compact.noise_at(self._seed, self._name, self._store.steps[self._name], start)
        compact.update(*operands, coefficients, noise)


def rule_for(store: Store, entry: Entry, seed: int) -> Rule:
    state_format = store.layout.state_format
    if state_format.eight_bit_moments or (entry.spec.dtype == torch.bfloat16 and not state_format.master_weights):
        return CompactAdamW(store, entry.spec.name, seed)
    return AdamW()
