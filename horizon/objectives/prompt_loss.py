"""The cross-entropy of prompts, by which a model that trains on its own replies is watched for ruin.

Its replies cannot show that, since a ruined model is sure of whatever it writes. The prompts are text that it did not
write, and the training pass has their hidden states already, so scoring them takes only the head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from horizon.data import Row, Step
from horizon.data.batch import IGNORED, Batch
from horizon.model.head import HeadPass, Targets
from horizon.model.losses import HeadLoss, HeadOutput

PROMPT_LOSS = "prompt_cross_entropy"
PROMPT_LOSS_NAME = "cross-entropy of the prompts"
"""What messages call it."""
_SCORED_TOKENS = 16
"""From the end of each prompt, so that long prompts cost no more than short ones."""


class WithPromptLoss(HeadLoss):
    """Another loss, unchanged, with `PROMPT_LOSS` among its metrics. `rows` are all of the step's, on every rank."""

    def __init__(self, loss: HeadLoss, rows: Sequence[Row]) -> None:
        self._loss, self._count = loss, sum(len(_scored(row)) for row in rows)
        self._sums: list[Tensor] = []
        """Each batch's. Reading them at once would wait for the device."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        labels = np.full(batch.labels.numel(), IGNORED, np.int64)
        start = 0
        for row in batch.rows:
            places = _scored(row)
            labels[start + places] = row.input_ids[places]
            start += len(row) if batch.flat else batch.labels.shape[1]
        targets = Targets.of(torch.from_numpy(labels).view_as(batch.labels), head.targets.tokens.device)
        scores, _ = head.with_targets(targets).forward_at(1.0)  # GRPO's kernel, so that it compiles no other
        self._sums.append(scores.sum())
        return self._loss(head, batch)

    def take_metrics(self) -> dict[str, float]:
        """This rank's share of the mean. There is none if every prompt is a single token, which nothing predicts."""
        sums, self._sums = self._sums, []
        own = {PROMPT_LOSS: -sum(map(float, sums)) / self._count} if self._count else {}
        return self._loss.take_metrics() | own


def prompts_as_targets(micro_batches: Sequence[Sequence[Row]]) -> Step:
    """The rows without their replies, and with the tokens that `PROMPT_LOSS` covers as their targets."""

    def prompt(row: Row) -> Row:
        ids, places = row.input_ids[: _prompt_length(row)], _scored(row)
        labels = np.full_like(ids, IGNORED)
        labels[places] = ids[places]
        return Row(ids, labels)

    return Step([[prompt(row) for row in rows] for rows in micro_batches], ends_epoch=False)


def _prompt_length(row: Row) -> int:
    is_target = row.labels != IGNORED
    return int(is_target.argmax()) if is_target.any() else len(row)


def _scored(row: Row) -> np.ndarray:
    length = _prompt_length(row)
    return np.arange(max(length - _SCORED_TOKENS, 1), length)
