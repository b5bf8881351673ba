"""Direct preference optimisation: its loss, and the reference's log-probabilities that stand in for a second model.

Note [Means over chosen tokens]
TRL averages the `sft` loss and the token accuracy over the chosen tokens of each of the user's micro-batches. Each pair
therefore divides its sum by the mean length in its micro-batch, which holds wherever the planner then puts the pair.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from horizon.config import TrainingArguments
from horizon.config.pair_losses import smoothed_loss, weighted_losses
from horizon.data import Rows, RowStream, Step
from horizon.data.batch import Batch
from horizon.model.head import HeadPass
from horizon.model.losses import TOKEN_ACCURACY, HeadLoss, HeadOutput
from horizon.objectives.custom import ComputeLoss, CustomLoss, RowLoss, by_row
from horizon.objectives.objective import Scorer, Totals
from horizon.objectives.reference import WATCHED_NAME, ReferenceScores, chosen_cross_entropy, summed

_MEAN_LENGTH = "mean_chosen_tokens"


class _Pair(NamedTuple):
    """What the losses need of one pair. Each tuple holds the chosen reply's value, then the rejected one's."""

    log_ratios: tuple[Tensor, Tensor]
    lengths: tuple[int, int]
    cross_entropy: Tensor
    """Of the chosen reply. See Note [Means over chosen tokens]."""


def _pair_loss(name: str, pair: _Pair, beta: float, smoothing: float) -> Tensor:
    chosen, rejected = pair.log_ratios
    margin = beta * (chosen - rejected)
    match name:
        case "sigmoid":
            return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)
        case "robust":
            return (smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)) / (1 - 2 * smoothing)
        case "hinge":
            return torch.relu(1 - margin)
        case "ipo":
            # For each token, as in TRL, which has that from the authors of IPO.
            return (chosen / pair.lengths[0] - rejected / pair.lengths[1] - 1 / (2 * beta)) ** 2
        case "apo_zero":
            return torch.sigmoid(-beta * chosen) + torch.sigmoid(beta * rejected)
        case "apo_down":
            return torch.sigmoid(beta * chosen) + torch.sigmoid(-margin)
    assert name == "sft"
    return pair.cross_entropy


def dpo_loss(
    args: TrainingArguments, log_probabilities: tuple[Tensor, Tensor], columns: dict[str, Any], totals: Totals
) -> dict[str, Tensor]:
    """With `args` bound, a `compute_loss` like any user's."""
    chosen, rejected = map(summed, log_probabilities)
    chosen_ratio, rejected_ratio = chosen - columns["ref_chosen_logps"], rejected - columns["ref_rejected_logps"]
    lengths = len(log_probabilities[0]), len(log_probabilities[1])
    pair = _Pair((chosen_ratio, rejected_ratio), lengths, -chosen / columns[_MEAN_LENGTH])
    terms = [
        weight * _pair_loss(name, pair, args.beta, args.label_smoothing if name == smoothed_loss(args) else 0.0)
        for name, weight in weighted_losses(args)
    ]
    margin = args.beta * (chosen_ratio - rejected_ratio)
    values = {
        "loss": sum(terms[1:], terms[0]),
        "rewards/chosen": args.beta * chosen_ratio,
        "rewards/rejected": args.beta * rejected_ratio,
        "rewards/margins": margin,
        "rewards/accuracies": (margin > 0).double(),
        "logps/chosen": chosen,
        "logps/rejected": rejected,
    }
    return {name: value / totals.rows for name, value in values.items()}


class _PairLoss(RowLoss):
    """`dpo_loss`, and the token accuracy of the chosen replies."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        output = super().__call__(head, batch)
        for (chosen, _), columns in zip(by_row(head.aligned(head.correct.double()), batch), batch.columns, strict=True):
            self._shares[TOKEN_ACCURACY].append(chosen.sum() / (columns[_MEAN_LENGTH] * self._totals.rows))
        return output


class DirectPreference(CustomLoss):
    """The objective of `stage: dpo`. A user's `compute_loss` replaces `dpo_loss`, and gets the same columns.

    In place of a reference model it keeps the original model's log-probability of each reply, by the pair's tokens.
    """

    def __init__(self, args: TrainingArguments, compute_loss: ComputeLoss | None) -> None:
        super().__init__(compute_loss or functools.partial(dpo_loss, args))
        self._reference = ReferenceScores(args, ("chosen", "rejected"), "pairs")
        self._has_own_loss = compute_loss is None
        if self._has_own_loss:
            self.watched_name = WATCHED_NAME

    def training_loss(self, totals: Totals) -> HeadLoss:
        return _PairLoss(self._compute_loss, totals) if self._has_own_loss else super().training_loss(totals)

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:
        """Score the pairs that are not known yet."""
        assert isinstance(rows, Rows), "pairs are never streamed"
        self._reference.add(len(rows), rows.__getitem__, original_model)

    def prepare(self, step: Step) -> Step:
        """Give the step's pairs the columns that TRL precomputes."""
        for row in step.rows:
            chosen, rejected = self._reference[row]
            row.columns.update(ref_chosen_logps=chosen, ref_rejected_logps=rejected)
        for rows in step.micro_batches if self._has_own_loss else ():
            mean_length = sum(row.targets for row in rows) / len(rows)
            for row in rows:
                row.columns[_MEAN_LENGTH] = mean_length  # See Note [Means over chosen tokens].
        return step

    def watched_loss(self, step: Step, figures: dict[str, float]) -> float | None:
        if not self._has_own_loss:
            return super().watched_loss(step, figures)
        return chosen_cross_entropy(step.rows, figures)

    def save(self, checkpoint: Path) -> None:
        self._reference.save(checkpoint)

    def load(self, checkpoint: Path) -> None:
        self._reference.load(checkpoint)
