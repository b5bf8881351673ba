"""Distillation: the student learns a teacher's whole distribution, on the data's replies or on its own."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from horizon.config import TrainingArguments
from horizon.data import Row, Rows, RowStream, Step
from horizon.data.batch import IGNORED
from horizon.data.prompts import prompt_of, with_reply
from horizon.data.rowsets import ListedRows, known_rows
from horizon.data.tally import CHAT
from horizon.errors import UsageError
from horizon.generate import Sampling
from horizon.model.losses import HeadLoss
from horizon.model.teacher import TeacherStates
from horizon.objectives.divergence import DivergenceLoss
from horizon.objectives.objective import Models, Objective, Scorer, Totals
from horizon.objectives.prompt_loss import PROMPT_LOSS, PROMPT_LOSS_NAME, WithPromptLoss, prompts_as_targets
from horizon.objectives.samples import places_to_show, sample_of

_SAMPLING, _EVALUATING = 1, 2
"""Each use of random numbers has a stream of its own."""


class Distillation(Objective):
    """The objective of `stage: distill`. It keeps nothing between steps, so a checkpoint holds nothing of it."""

    def __init__(self, args: TrainingArguments, models: Models) -> None:
        self._args, self._models = args, models
        self._states: TeacherStates | None = None
        self._rows: list[Row] = []
        """Those of the latest step."""
        self._sampled: list[Row] = []
        """The same, if their replies are the student's."""
        self._shown: list[dict[str, Any]] = []
        """Replies that no line of the log has shown yet. Its step need not be one that samples."""
        self._has_chats = False
        self.watched_name = PROMPT_LOSS_NAME if args.lmbda else "cross-entropy of the replies"

    def before_rows(self, rows: Rows | RowStream, original_model: Scorer) -> None:
        self._has_chats |= bool(rows.counts[CHAT])

    def check_rows(self, rows: Rows | RowStream, *, train: bool) -> None:
        """Any training row may be sampled for. In evaluation only a prompt alone is, which takes `lmbda: 1`."""
        if self._args.lmbda == 1 or (train and self._args.lmbda):
            assert self._args.max_completion_length is not None
            prompts = (_prompt_of(row) for row in known_rows(rows) if train or not row.targets)
            if longest := max(prompts, key=len, default=None):
                self._models.check_prompt(longest, self._args.max_completion_length)

    def prepare(self, step: Step) -> Step:
        """The teacher needs none of the student's weights, so it runs while the last update is still queued."""
        number, self._sampled = self._models.trainer.state.global_step, []
        share = Fraction(str(self._args.lmbda))
        if int((number + 1) * share) > int(number * share):  # evenly spaced
            rows = step.rows
            self._sampled = self._with_own_replies(rows, (_SAMPLING, number))
            self._shown = [self._sample_of(self._sampled[i]) for i in places_to_show(self._args, len(rows))]
            sampled = iter(self._sampled)
            step = Step([[next(sampled) for _ in rows] for rows in step.micro_batches], step.ends_epoch)
        self._rows = step.rows
        return self._taught(step, train=True)

    def training_loss(self, totals: Totals) -> HeadLoss:
        """A sampled token is no answer to learn, so such a step has no cross-entropy."""
        loss = self._loss(1 / max(totals.targets, 1), 0.0 if self._sampled else self._args.cross_entropy_weight)
        return WithPromptLoss(loss, self._rows) if self._args.lmbda else loss

    def step_statistics(self) -> dict[str, float]:
        lengths = [row.targets for row in self._sampled]
        return {"completions/mean_length": sum(lengths) / len(lengths)} if lengths else {}

    def watched_loss(self, step: Step, figures: dict[str, float]) -> float | None:
        """With `beta` above 0 the divergence is bounded, and so stays low however bad the student is."""
        return figures.get(PROMPT_LOSS if self._args.lmbda else "cross_entropy")

    def watched_prompts(self, step: Step) -> Step | None:
        if not self._args.lmbda:
            return None
        return prompts_as_targets([[with_reply(_prompt_of(row), []) for row in rows] for rows in step.micro_batches])

    def step_samples(self) -> list[dict[str, Any]]:
        shown, self._shown = self._shown, []
        return shown

    def rows_to_evaluate(self, rows: Rows) -> Rows:
        """A prompt alone gets a reply of the student's. The seed is always the same, so evaluations can be compared."""
        if self._args.lmbda < 1:
            return rows
        listed = list(rows)
        prompts = [row for row in listed if not row.targets]
        replies = dict(zip(prompts, self._with_own_replies(prompts, (_EVALUATING,)) if prompts else (), strict=True))
        return ListedRows([replies.get(row, row) for row in listed])

    def prepare_evaluation(self, step: Step) -> Step:
        return self._taught(step, train=False)

    def evaluation_loss(self, count_totals: Callable[[], Totals]) -> HeadLoss:
        return self._loss(1.0, 0.0)

    def evaluation_metrics(self, sums: dict[str, float], targets: int) -> dict[str, float]:
        means = {name: value / max(targets, 1) for name, value in sums.items()}
        weight = self._args.cross_entropy_weight
        return {"loss": means["divergence"] + (weight and weight * means["cross_entropy"])} | means

    def _sample_of(self, row: Row) -> dict[str, Any]:
        parts = [row.input_ids[mask].tolist() for mask in (row.labels == IGNORED, row.labels != IGNORED)]
        prompt, reply = (text or ids for text, ids in zip(self._models.decode(parts), parts, strict=True))
        return sample_of(prompt, reply, {}, {})

    def _taught(self, step: Step, *, train: bool) -> Step:
        self._states = None  # or the host would hold two steps' states at once
        self._states = self._models.run_teacher(step, train=train)
        return step

    def _latest_states(self) -> TeacherStates:
        assert self._states is not None
        return self._states

    def _loss(self, weight: float, cross_entropy_weight: float) -> HeadLoss:
        settings = {"beta": self._args.beta, "temperature": self._args.temperature}
        return DivergenceLoss(self._latest_states, weight, cross_entropy_weight=cross_entropy_weight, **settings)

    def _with_own_replies(self, rows: Sequence[Row], seed: tuple[int, ...]) -> list[Row]:
        args, models, prompts = self._args, self._models, [_prompt_of(row) for row in rows]
        assert args.max_completion_length is not None
        stop_ids, size = models.stop_ids(chats=self._has_chats), models.shared_vocabulary
        sampling = Sampling(args.max_completion_length, args.temperature, args.top_p, args.top_k, stop_ids)
        replies = models.generate(prompts, sampling, (args.seed, *seed))
        # The teacher cannot read an id from the student's padding, so a reply ends before one.
        known = (list(itertools.takewhile(lambda token: token < size, reply.ids)) for reply in replies)
        return [with_reply(prompt, reply) for prompt, reply in zip(prompts, known, strict=True)]


def _prompt_of(row: Row) -> list[int]:
    if (prompt := prompt_of(row)) is None:
        raise UsageError(
            "lmbda needs a prompt to reply to, but all of a row is trained on: "
            "give chats, or prompts and completions, or set lmbda: 0"
        )
    return prompt
