"""KTO: learning from single replies that are labelled good or bad (Ethayarajh et al., 2024).

A reply is judged against a baseline: how far the model has moved from the reference on replies that do not belong to
their prompts. As in TRL, that is the mean over one of the user's micro-batches on each rank, and at least 0. It is
worked out before the step and given to each row, so it holds wherever the planner then puts the row.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from horizon.config import TrainingArguments
from horizon.data import Row, Rows, RowStream, Step
from horizon.data.labelled import MISMATCHED
from horizon.data.shapes import LABEL
from horizon.model.losses import CrossEntropy, HeadLoss
from horizon.objectives.custom import RowLoss
from horizon.objectives.objective import Models, Objective, Scorer, Totals
from horizon.objectives.reference import WATCHED_NAME, ReferenceScores, chosen_cross_entropy, summed

_REFERENCE, _BASELINE = "ref_logps", "kl"
_SHARE = "share of the step"
"""A column of training rows. TRL averages over each micro-batch and then over those, so a short one's count more."""


def kto_loss(
    args: TrainingArguments, log_probabilities: Tensor, columns: dict[str, Any], totals: Totals
) -> dict[str, Any]:
    """One row's share of the loss, and what `_means` needs of it."""
    total, good = summed(log_probabilities), columns[LABEL]
    ratio, share = total - columns[_REFERENCE], columns.get(_SHARE, 1 / totals.rows)
    gain = args.beta * (ratio - columns[_BASELINE])
    loss = args.desirable_weight * torch.sigmoid(-gain) if good else args.undesirable_weight * torch.sigmoid(gain)
    side = "chosen" if good else "rejected"
    sums = {f"rows/{side}": 1, f"rewards/{side}": args.beta * ratio, f"logps/{side}": total}
    return {"loss": share * loss, "kl": share * columns[_BASELINE], **sums}


def _means(sums: dict[str, float]) -> dict[str, float]:
    """Without those of a label that no row has."""
    means = {"kl": sums["kl"]}
    for side in ("chosen", "rejected"):
        if rows := sums.get(f"rows/{side}"):
            means |= {f"{name}/{side}": sums[f"{name}/{side}"] / rows for name in ("rewards", "logps")}
    if {"rewards/chosen", "rewards/rejected"} <= means.keys():
        means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
    return means


class _StepLoss(RowLoss):
    """Keeps its metrics' sums, which are not to be logged as they are."""

    sums: dict[str, float]

    def take_metrics(self) -> dict[str, float]:
        self.sums = super().take_metrics()
        return {}


class LabelledPreference(Objective):
    """The objective of `stage: kto`. The reference's scores are worked out beforehand, the mismatched rows' too."""

    watched_name = WATCHED_NAME

    def __init__(self, args: TrainingArguments, models: Models) -> None:
        self._args, self._models, self._reference = args, models, ReferenceScores(args, ("reply",), "rows")
        self._compute_loss = functools.partial(kto_loss, args)
        self._loss: _StepLoss | None = None

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:
        assert isinstance(rows, Rows), "labelled rows are never streamed"

        def row_at(index: int) -> Row:
            if index < len(rows):
                return rows[index]
            row: Row = rows[index - len(rows)].columns[MISMATCHED]
            self._models.check_document(row.input_ids.tolist(), "two rows of a micro-batch")
            return row

        self._reference.add(len(rows) * (1 + self._has_baseline), row_at, original_model)

    def prepare(self, step: Step) -> Step:
        for rows in step.micro_batches:
            for row in rows:
                row.columns[_SHARE] = 1 / (len(rows) * len(step.micro_batches))
        return self.prepare_evaluation(step)

    def prepare_evaluation(self, step: Step) -> Step:
        for rows, baseline in zip(step.micro_batches, self._baselines(step.micro_batches), strict=True):
            for row in rows:
                row.columns.update({_REFERENCE: self._reference[row][0], _BASELINE: baseline})
        return step

    def training_loss(self, totals: Totals) -> HeadLoss:
        self._loss = _StepLoss(self._compute_loss, totals)
        return self._loss

    def step_statistics(self) -> dict[str, float]:
        assert self._loss is not None
        return _means(self._models.sum_by_name(self._loss.sums))

    def watched_loss(self, step: Step, figures: dict[str, float]) -> float | None:
        return chosen_cross_entropy([row for row in step.rows if row.columns[LABEL]], figures)

    def evaluation_loss(self, count_totals: Callable[[], Totals]) -> HeadLoss:
        return RowLoss(self._compute_loss, count_totals())

    def evaluation_metrics(self, sums: dict[str, float], targets: int) -> dict[str, float]:
        return {"loss": sums["loss"]} | _means(sums)

    def save(self, checkpoint: Path) -> None:
        self._reference.save(checkpoint)

    def load(self, checkpoint: Path) -> None:
        self._reference.load(checkpoint)

    @property
    def _has_baseline(self) -> bool:
        return self._args.loss_type == "kto"

    def _baselines(self, micro_batches: list[list[Row]]) -> list[float]:
        if not self._has_baseline:
            return [0.0] * len(micro_batches)
        groups, ranks = [[row.columns[MISMATCHED] for row in rows] for rows in micro_batches], self._models.rank_count
        scores = iter(self._models.score([row for rows in groups for row in rows], CrossEntropy(1.0)))
        means = [fmean([float(summed(next(scores))) - self._reference[row][0] for row in rows]) for rows in groups]
        return [max(fmean(means[index - index % ranks :][:ranks]), 0.0) for index in range(len(means))]
