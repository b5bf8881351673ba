"""The original model's log-probability of each reply, which stands in for a reference model during training."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from horizon.config import TrainingArguments
from horizon.data import Row
from horizon.data.row import digest
from horizon.objectives.objective import Scorer

logger = logging.getLogger(__name__)

_FILE = "reference.npy"
WATCHED_NAME = "cross-entropy of the chosen replies"


def summed(log_probabilities: Tensor) -> Tensor:
    """In fp64, since a margin is a small difference of sums that can reach thousands."""
    return log_probabilities.sum(dtype=torch.float64)


def chosen_cross_entropy(rows: list[Row], figures: dict[str, float]) -> float | None:
    """For each token of these rows' chosen replies. A preference loss itself can stay low for a ruined model."""
    targets = sum(row.targets for row in rows)
    return -figures["logps/chosen"] * len(rows) / targets if targets else None


class ReferenceScores:
    """One sum for each document of a row, found by the row's tokens."""

    def __init__(self, args: TrainingArguments, documents: tuple[str, ...], unit: str) -> None:
        """`documents` are the names that the file gives a row's sums. `unit` is the word for rows, in messages."""
        self._args, self._unit = args, unit
        self._dtype = np.dtype([("key", "<u8"), *((name, "<f8") for name in documents)])
        self._keys, self._scores = np.zeros(0, np.uint64), np.zeros(0, self._dtype)

    def __getitem__(self, row: Row) -> list[float]:
        key, *scores = self._scores[np.searchsorted(self._keys, np.uint64(_key(row)))].item()
        assert key == _key(row), "every row is scored before it is used"
        return scores

    def add(self, count: int, row_at: Callable[[int], Row], original_model: Scorer) -> None:
        """Score those of the rows that are not known yet."""
        keys, places = np.unique(np.fromiter(map(_key, map(row_at, range(count))), np.uint64), return_index=True)
        missing = np.sort(places[~np.isin(keys, self._keys)]).tolist()
        if not missing:
            return
        scores, unit = original_model(map(row_at, missing)), self._unit
        logger.info("Computing the reference's log-probabilities for %s %s.", f"{len(missing):,}", unit)
        quiet = self._args.disable_tqdm or not logger.isEnabledFor(logging.INFO)  # as on all ranks but the first
        scores = tqdm(scores, "Reference", len(missing), unit=f" {unit}", disable=quiet or None, delay=1, leave=False)
        found = (
            (_key(row_at(place)), *(float(summed(side)) for side in (sides if isinstance(sides, tuple) else [sides])))
            for place, sides in zip(missing, scores, strict=True)
        )
        self._merge(np.fromiter(found, self._dtype))

    def save(self, checkpoint: Path) -> None:
        np.save(checkpoint / _FILE, self._scores)

    def load(self, checkpoint: Path) -> None:
        self._merge(np.load(checkpoint / _FILE))

    def _merge(self, scores: np.ndarray) -> None:
        scores = np.concatenate([scores, self._scores])
        self._keys, places = np.unique(scores["key"], return_index=True)
        self._scores = scores[places]


def _key(row: Row) -> int:
    return digest([(side.input_ids, side.labels) for side in row.documents])
