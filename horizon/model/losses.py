"""Losses at the head: what the engine asks of an objective while the head's weights are on the device."""

from abc import abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from horizon.data.batch import Batch
from horizon.model.head import HeadPass

TOKEN_ACCURACY = "mean_token_accuracy"


class HeadOutput(NamedTuple):
    """The result of a loss on one micro-batch."""

    loss: Tensor
    """Its share of the step's loss, detached."""
    log_probabilities: Tensor
    """[rows, length], aligned with the labels, and zero where there is no target."""
    hidden_gradient: Tensor | None
    """The gradient of the head's input. None when gradients are off."""


class HeadLoss(Protocol):
    """A loss that is summed over micro-batches. It runs the head itself, both ways if gradients are on."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput: ...

    def take_metrics(self) -> dict[str, float]:
        """The sums of its own metrics since the last call."""
        return {}


class CrossEntropy(HeadLoss):
    """The cross-entropy loss, times `weight`. The logits are computed once, for forward and backward together."""

    def __init__(self, weight: float) -> None:
        self._weight = weight
        self._correct_counts: list[Tensor] = []

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        weights = torch.full(head.targets.tokens.shape, -self._weight, device=head.targets.tokens.device)
        scores, gradient = head.backward(weights) if torch.is_grad_enabled() else (head.forward(), None)
        self._correct_counts.append(head.correct.sum())
        return HeadOutput(scores.sum() * -self._weight, head.aligned(scores), gradient)

    def take_metrics(self) -> dict[str, float]:
        """A correct token counts with the same weight as its loss."""
        counts, self._correct_counts = self._correct_counts, []
        return {TOKEN_ACCURACY: sum(map(int, counts)) * self._weight}


class LogProbabilityLoss(HeadLoss):
    """A loss that is any function of the log-probabilities. It needs them first, so logits are computed twice."""

    @abstractmethod
    def of_log_probabilities(self, log_probabilities: Tensor, batch: Batch) -> Tensor:
        """The micro-batch's share of the loss. The log-probabilities are laid out as in `HeadOutput`."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        scores, gradient = head.forward().requires_grad_(torch.is_grad_enabled()), None
        loss = self.of_log_probabilities(head.aligned(scores), batch)
        if torch.is_grad_enabled():
            scores, gradient = head.backward(torch.autograd.grad(loss, scores)[0].contiguous())
        return HeadOutput(loss.detach().float(), head.aligned(scores), gradient)
