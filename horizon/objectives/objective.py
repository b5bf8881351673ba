"""The interface between the training loop and what it optimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from horizon.data import Row, Rows, RowStream, Step
from horizon.generate import Reply, Sampling
from horizon.model.losses import HeadLoss
from horizon.model.teacher import TeacherStates

T = TypeVar("T")
Scorer = Callable[[Iterable[Row]], Iterator[Any]]
"""Gives each row's target log-probabilities under a model."""


@dataclass(frozen=True)
class Totals:
    """What a loss divides by: the counts of a whole step, on all ranks, or of the whole evaluation set."""

    rows: int
    """A preference pair counts as one."""
    targets: int
    """Target tokens."""


class Models(Protocol):
    """What an objective may ask of the trainer's models. Every rank makes the same calls, and gets the same results."""

    @property
    def trainer(self) -> Any:
        """For the user's functions, which are handed it or its state."""

    @property
    def rank_count(self) -> int: ...

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's."""

    @property
    def shared_vocabulary(self) -> int:
        """How many token ids both the model and any teacher have."""

    def stop_ids(self, *, chats: bool) -> frozenset[int]:
        """The tokens that end a reply."""

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: Sequence[int]) -> list[Reply]:
        """From the current weights."""

    def check_prompt(self, ids: Sequence[int], max_new_tokens: int) -> None:
        """Refuse one that leaves the model no room for so long a reply. It needs no weights."""

    def decode(self, replies: Sequence[Sequence[int]]) -> Sequence[str | None]:
        """Without special tokens. None where there is no tokenizer."""

    def check_document(self, ids: Sequence[int], source: str) -> None:
        """Refuse tokens that the model cannot take."""

    def score(self, rows: Iterable[Row], loss: HeadLoss) -> list[Any]:
        """Each row's target log-probabilities under the current weights, as `loss` computes them."""

    def score_with_reference(self, rows: Iterable[Row], loss: HeadLoss) -> list[Any]:
        """The same under the model that the run began with."""

    def run_teacher(self, step: Step, *, train: bool) -> TeacherStates:
        """The one call whose result differs: it has the rows that this rank will train on, or else evaluate."""

    def share_out(self, work: Callable[[slice], T], groups: int, group_size: int) -> list[T]:
        """Each rank does the `work` for a stretch of whole groups. The results are in order, and a failure is all's."""

    def gather(self, value: T) -> list[T]:
        """Every rank's."""

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Over the ranks, of which some may lack a name."""


class Objective(ABC):
    """How a step's rows become a loss. Every rank has one, and makes the same calls on all of the step's rows."""

    watched_name = "loss"
    """What messages call the `watched_loss`."""

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:  # noqa: B027
        """Called before a data set is trained or evaluated on. The scorer works only until training has begun."""

    def check_rows(self, rows: Rows | RowStream, *, train: bool) -> None:  # noqa: B027
        """Called for each data set as a run starts, to refuse what would otherwise end it at some later step."""

    def prepare(self, step: Step) -> Step:
        """Called just before each step. To change the rows' tokens, return a new step.

        This one may have been collated already, while the step before it ran. Its rows' `columns` may still be
        changed in place, since a batch holds those very dicts.
        """
        return step

    @abstractmethod
    def training_loss(self, totals: Totals) -> HeadLoss:
        """The loss of one step."""

    def step_statistics(self) -> dict[str, float]:
        """Figures of the step that has just run, which are no sums over its rows. A step may leave some out."""
        return {}

    def watched_loss(self, step: Step, figures: dict[str, float]) -> float | None:
        """What rises when the model is ruined, from the step's loss, metrics and statistics. None if they lack it."""
        return figures["loss"]

    def watched_prompts(self, step: Step) -> Step | None:
        """If the `watched_loss` is that of prompts: those of a step that has run, as rows to compute it on again."""
        return None

    def step_samples(self) -> list[dict[str, Any]]:
        """Replies of that step, to show with its line of the log."""
        return []

    def rows_to_evaluate(self, rows: Rows) -> Rows:
        """Called before each evaluation, which runs on the rows that it returns."""
        return rows

    def prepare_evaluation(self, step: Step) -> Step:
        """`prepare`, for each step of an evaluation."""
        return self.prepare(step)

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
