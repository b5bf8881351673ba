"""A trainer's models, as its objective sees them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from horizon.data import Row, Step
from horizon.errors import LogitsError, UsageError
from horizon.generate import Reply, Sampling
from horizon.generate.limits import check_request
from horizon.model.adapters import adapters_off
from horizon.model.blueprint import FrozenBlueprint
from horizon.model.losses import HeadLoss
from horizon.model.teacher import TeacherStates
from horizon.store import Layout
from horizon.stream.model import StreamedModel
from horizon.train import evaluation
from horizon.train.failures import raise_together
from horizon.train.frozen import load_frozen
from horizon.train.loop import retry_after_oom
from horizon.train.setup import Setup

if TYPE_CHECKING:
    from horizon.train.trainer import Trainer

T = TypeVar("T")


class TrainerModels:
    """The `Models` of horizon/objectives: the trainer's model, and a frozen reference or teacher, which this owns."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = weakref.ref(trainer)  # In a cycle, a trainer that is dropped would keep its memory.
        self._frozen: StreamedModel | None = None
        self._on_own_share = False

    @property
    def trainer(self) -> "Trainer":
        trainer = self._trainer()
        assert trainer is not None
        return trainer

    @property
    def rank_count(self) -> int:
        return self._setup.ranks.size

    @property
    def shared_vocabulary(self) -> int:
        blueprint = self._setup.blueprint
        return min(each.costs.vocabulary for each in (blueprint, blueprint.teacher) if each)

    @property
    def pad_id(self) -> int | None:
        return getattr(self._tokenizer, "pad_token_id", None)

    def stop_ids(self, *, chats: bool) -> frozenset[int]:
        return self._setup.text.stop_ids(None, chats=chats)

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: Sequence[int]) -> list[Reply]:
        try:
            return self.trainer._load().generate(prompts, sampling, seed)
        except LogitsError as error:
            raise_together(self._setup.ranks, error)  # Every rank has it, which the run must know to end in order.
            raise

    def check_prompt(self, ids: Sequence[int], max_new_tokens: int) -> None:
        check_request(self._setup.blueprint, [ids], Sampling(max_new_tokens))

    def decode(self, replies: Sequence[Sequence[int]]) -> Sequence[str | None]:
        if (tokenizer := self._tokenizer) is None:
            return [None] * len(replies)
        return [tokenizer.decode(ids, skip_special_tokens=True) for ids in replies]

    def check_document(self, ids: Sequence[int], source: str) -> None:
        self._setup.data.check_document(np.array(ids), source)

    def score(self, rows: Iterable[Row], loss: HeadLoss) -> list[Any]:
        return list(evaluation.log_probabilities(self._setup, self.trainer._load().model, rows, loss))

    def score_with_reference(self, rows: Iterable[Row], loss: HeadLoss) -> list[Any]:
        if reference := self.load_reference():
            self.trainer._load().optimizer.wait()  # The reference needs the memory that the device's cache holds.
            return list(evaluation.log_probabilities(self._setup, reference, rows, loss))
        assert self._setup.blueprint.adapters, "a run that was built without a reference cannot ask for one"
        with adapters_off(self.trainer._load().model.template.model):
            return self.score(rows, loss)

    def run_teacher(self, step: Step, *, train: bool) -> TeacherStates:
        setup, model = self._setup, self.load_teacher()
        assert setup.teacher and model, "a run that was built without a teacher cannot ask for one"
        setup.teacher.check_rows(step.rows)
        groups = (setup.batcher if train else setup.batcher_for(None, train=False)).own_groups(step)
        held = self.trainer._load().model.store.device_cache
        attempt = functools.partial(setup.teacher.forward, model, list(groups.values()), setup.plan, held)
        return retry_after_oom(attempt, setup.teacher.replan_after_oom)

    def share_out(self, work: Callable[[slice], T], groups: int, group_size: int) -> list[T]:
        ranks, results, failure = self._setup.ranks, [], None
        start, stop = (-(-groups * rank // ranks.size) * group_size for rank in (ranks.rank, ranks.rank + 1))
        self._on_own_share = ranks.size > 1
        try:
            results = [work(slice(start, stop))] if start < stop else []
        except Exception as error:
            failure = error
        finally:
            self._on_own_share = False
        raise_together(ranks, failure)
        return [result for part in ranks.gather(results) for result in part]

    def gather(self, value: T) -> list[T]:
        return self._setup.ranks.gather(value)

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        return self._setup.ranks.sum_by_name(values)

    def check_ranks_together(self, method: str) -> None:
        """Refuse a call that needs all ranks from a user's function that each runs on other rows."""
        if self._on_own_share:
            raise UsageError(
                f"trainer.{method.lstrip('_')} needs all ranks together, but each is working on its own prompts: "
                "remove that call, or run one process"
            )

    def load_reference(self) -> StreamedModel | None:
        """None if the run needs no copy of its model. It comes from the source, and so never from a checkpoint."""
        setup = self._setup
        if setup.teacher:
            return None
        if self._frozen is None and setup.blueprint.layout.reference_bytes:
            self._frozen = load_frozen(FrozenBlueprint(setup.blueprint), setup.source, setup.ranks)
        return self._frozen

    def load_teacher(self) -> StreamedModel | None:
        if (teacher := self._setup.teacher) is None:
            return None
        if self._frozen is None:
            self._frozen = load_frozen(teacher.blueprint, teacher.source, self._setup.ranks)
            teacher.source.release_model(Layout({}))  # It is never exported, so none of its tensors need stay.
        return self._frozen

    def close(self) -> None:
        frozen, self._frozen = self._frozen, None
        if frozen:
            frozen.close()

    @property
    def _setup(self) -> Setup:
        return self.trainer._setup

    @property
    def _tokenizer(self) -> Any:
        processor = self._setup.source.processor
        return getattr(processor, "tokenizer", processor)
