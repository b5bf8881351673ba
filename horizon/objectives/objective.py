"""The interface between the training loop and what it optimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from horizon.data import Row, Rows, RowStream, Step
from horizon.model.losses import HeadLoss

Scorer = Callable[[Iterable[Row]], Iterator[Any]]
"""Gives each row's target log-probabilities under a model."""


@dataclass(frozen=True)
class Totals:
    """What a loss divides by: the counts of a whole step, on all ranks, or of the whole evaluation set."""

    rows: int
    """A preference pair counts as one."""
    targets: int
    """Target tokens."""


class Objective(ABC):
    """How a step's rows become a loss. Every rank has one, and makes the same calls on all of the step's rows."""

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:  # noqa: B027
        """Called before a data set is trained or evaluated on. The scorer works only until training has begun."""

    def prepare(self, step: Step) -> Step:
        """Called just before each step. To change the rows' tokens, return a new step.

        This one may have been collated already, while the step before it ran. Its rows' `columns` may still be
        changed in place, since a batch holds those very dicts.
        """
        return step

    @abstractmethod
    def training_loss(self, totals: Totals) -> HeadLoss:
        """The loss of one step."""

    def evaluation_loss(self, count_totals: Callable[[], Totals]) -> HeadLoss:
        """The loss of a whole evaluation."""
        return self.training_loss(count_totals())

    def evaluation_metrics(self, sums: dict[str, float], targets: int) -> dict[str, float]:
        """What to log, from the sums of that loss's metrics. A `loss` among them replaces the mean cross-entropy."""
        return sums

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Write what a resumed run needs into the checkpoint's folder."""

    def load(self, checkpoint: Path) -> None:  # noqa: B027
        """Read what `save` wrote. The files' checksums have been checked."""
