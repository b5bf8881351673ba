"""Distillation's loss: the generalised Jensen-Shannon divergence (Agarwal et al., 2024), on chunks of targets.

With student S, teacher T and their mixture M = (1 - beta) S + beta T, it is beta KL(T, M) + (1 - beta) KL(S, M).
That vanishes at either end, so there it is replaced, as in TRL: by KL(T, S) at 0, and by KL(S, T) at 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from horizon.data.batch import Batch
from horizon.model.head import HeadPass, log_probabilities, log_probabilities_and_gradient
from horizon.model.losses import TOKEN_ACCURACY, HeadLoss, HeadOutput
from horizon.model.teacher import TeacherStates

_LEAST_LOG_PROBABILITY = -1e30
"""A model may rule a token out with -inf, which times a probability of 0 is NaN."""
_FIGURES = ("divergence", "entropy", "cross_entropy", TOKEN_ACCURACY)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From both log-probabilities: each target's divergence, and its gradient by what the student's softmax read."""
    if beta == 0:
        return (teacher.exp() * (teacher - student)).sum(1), student.exp() - teacher.exp()
    mixture = teacher if beta == 1 else torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    from_student = (student.exp() * (student - mixture)).sum(1)
    # The terms that come from the mixture's own dependence on the student cancel.
    gradient = student.exp() * (student - mixture - from_student[:, None])
    if beta == 1:
        return from_student, gradient
    from_teacher = (teacher.exp() * (teacher - mixture)).sum(1)
    return beta * from_teacher + (1 - beta) * from_student, (1 - beta) * gradient


@functools.cache
def _chunk_function(beta: float, temperature: float, cross_entropy_weight: float, *, train: bool) -> Callable[..., Any]:
    """One function for each setting, so that the compiler sees these as constants."""

    def of_chunk(logits: Tensor, teacher_logits: Tensor, tokens: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        shared = min(logits.shape[1], teacher_logits.shape[1])  # The rest is one model's padding.
        student, teacher = (
            (each[:, :shared].float() / temperature).log_softmax(1).clamp(min=_LEAST_LOG_PROBABILITY)
            for each in (logits, teacher_logits)
        )
        divergences, gradient = _divergence(student, teacher, beta)
        figures = divergences, -(student.exp() * student).sum(1)
        if not train:
            return *figures, *log_probabilities(logits, tokens)
        gradient = torch.nn.functional.pad(gradient * (weights / temperature)[:, None], (0, logits.shape[1] - shared))
        if not cross_entropy_weight:
            return *figures, *log_probabilities(logits, tokens), gradient.to(logits.dtype)
        scores, correct, more = log_probabilities_and_gradient(logits.float(), tokens, -cross_entropy_weight * weights)
        return *figures, scores, correct, (gradient + more).to(logits.dtype)

    return of_chunk


class DivergenceLoss(HeadLoss):
    """The divergence and any cross-entropy, times `weight`. `teacher` gives the states of the rows that run now."""

    def __init__(
        self,
        teacher: Callable[[], TeacherStates],
        weight: float,
        *,
        beta: float,
        temperature: float,
        cross_entropy_weight: float,
    ) -> None:
        self._teacher, self._weight, self._cross_entropy_weight = teacher, weight, cross_entropy_weight
        self._function = functools.partial(_chunk_function, beta, temperature, cross_entropy_weight)
        self._sums: list[Tensor] = []
        """Each batch's sums of `_FIGURES`. Reading them at once would wait for the device."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        tokens, train = head.targets.tokens, torch.is_grad_enabled()
        kernel = head.kernel_of(self._function(train=train))
        teacher_logits = self._teacher().logits_of(batch, tokens.device)
        weights = torch.full(tokens.shape, self._weight, device=tokens.device)
        divergences, entropies = torch.empty_like(weights), torch.empty_like(weights)

        def score(chunk: slice, logits: Tensor) -> Any:
            inputs = logits, teacher_logits(chunk), tokens[chunk], weights[chunk]
            divergences[chunk], entropies[chunk], *rest = kernel(*inputs)
            return rest

        scores, gradient = head.backward_with(score) if train else (head.forward_with(score), None)
        sums = torch.stack([each.sum(dtype=torch.float64) for each in (divergences, entropies, -scores, head.correct)])
        self._sums.append(sums)
        loss = sums[0] + self._cross_entropy_weight * sums[2] if self._cross_entropy_weight else sums[0]
        return HeadOutput((self._weight * loss).float(), head.aligned(scores), gradient)

    def take_metrics(self) -> dict[str, float]:
        """Called when a pass ends, however it ends, so the teacher's head leaves the device here."""
        self._teacher().free_head()
        sums, self._sums = self._sums, []
        return dict(zip(_FIGURES, (torch.stack(sums).sum(0) * self._weight).tolist(), strict=True)) if sums else {}
