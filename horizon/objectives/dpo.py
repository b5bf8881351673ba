"""Direct preference optimisation: its loss, and the reference's log-probabilities that stand in for a second model."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from tqdm.auto import tqdm

from horizon.config import TrainingArguments
from horizon.data import Row, Rows, RowStream, Step
from horizon.data.row import digest
from horizon.objectives.custom import ComputeLoss, CustomLoss
from horizon.objectives.objective import Scorer, Totals

logger = logging.getLogger(__name__)

_FILE = "reference.npy"
_SCORES = np.dtype([("key", "<u8"), ("chosen", "<f8"), ("rejected", "<f8")])


def dpo_loss(
    args: TrainingArguments, log_probabilities: tuple[Tensor, Tensor], columns: dict[str, Any], totals: Totals
) -> dict[str, Tensor]:
    """With `args` bound, a `compute_loss` like any user's."""
    chosen, rejected = map(_total, log_probabilities)
    chosen_ratio, rejected_ratio = chosen - columns["ref_chosen_logps"], rejected - columns["ref_rejected_logps"]
    margin = args.beta * (chosen_ratio - rejected_ratio)
    if args.loss_type == "sigmoid":
        loss = -(1 - args.label_smoothing) * logsigmoid(margin) - args.label_smoothing * logsigmoid(-margin)
    elif args.loss_type == "hinge":
        loss = torch.relu(1 - margin)
    else:
        # For each token, as in TRL, which has that from the authors of IPO.
        gap = chosen_ratio / len(log_probabilities[0]) - rejected_ratio / len(log_probabilities[1])
        loss = (gap - 1 / (2 * args.beta)) ** 2
    values = {
        "loss": loss,
        "rewards/chosen": args.beta * chosen_ratio,
        "rewards/rejected": args.beta * rejected_ratio,
        "rewards/margins": margin,
        "rewards/accuracies": (margin > 0).double(),
        "logps/chosen": chosen,
        "logps/rejected": rejected,
    }
    return {name: value / totals.rows for name, value in values.items()}


def _total(log_probabilities: Tensor) -> Tensor:
    """In fp64, since a margin is a small difference of sums that can reach thousands."""
    return log_probabilities.sum(dtype=torch.float64)


class DirectPreference(CustomLoss):
    """The objective of `stage: dpo`. A user's `compute_loss` replaces `dpo_loss`, and gets the same columns.

    In place of a reference model it keeps the original model's log-probability of each reply, by the pair's tokens.
    """

    def __init__(self, args: TrainingArguments, compute_loss: ComputeLoss | None) -> None:
        super().__init__(compute_loss or functools.partial(dpo_loss, args))
        self._args, self._keys, self._scores = args, np.zeros(0, np.uint64), np.zeros(0, _SCORES)

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:
        """Score the pairs that are not known yet."""
        assert isinstance(rows, Rows), "pairs are never streamed"
        keys, places = np.unique(np.fromiter(map(_key, rows), np.uint64, len(rows)), return_index=True)
        missing = np.sort(places[~np.isin(keys, self._keys)])
        if not len(missing):
            return
        scores = original_model(rows[place] for place in missing)
        logger.info("Computing the reference's log-probabilities for %s pairs.", f"{len(missing):,}")
        quiet = self._args.disable_tqdm or not logger.isEnabledFor(logging.INFO)  # as on all ranks but the first
        scores = tqdm(scores, "Reference", len(missing), unit=" pairs", disable=quiet or None, delay=1, leave=False)
        found = (
            (_key(rows[place]), *(float(_total(side)) for side in pair))
            for place, pair in zip(missing, scores, strict=True)
        )
        self._add(np.fromiter(found, _SCORES))

    def prepare(self, step: Step) -> Step:
        """Give the step's pairs the columns that TRL precomputes."""
        for row in (row for rows in step.micro_batches for row in rows):
            _, chosen, rejected = self._scores[np.searchsorted(self._keys, np.uint64(_key(row)))].item()
            row.columns.update(ref_chosen_logps=chosen, ref_rejected_logps=rejected)
        return step

    def save(self, checkpoint: Path) -> None:
        np.save(checkpoint / _FILE, self._scores)

    def load(self, checkpoint: Path) -> None:
        self._add(np.load(checkpoint / _FILE))

    def _add(self, scores: np.ndarray) -> None:
        scores = np.concatenate([scores, self._scores])
        self._keys, places = np.unique(scores["key"], return_index=True)
        self._scores = scores[places]


def _key(row: Row) -> int:
    return digest([(side.input_ids, side.labels) for side in row.documents])
