"""The order of the prompts in a run that samples its replies, cut into steps as TRL cuts it.

Note [Generation batches]
A generation batch is the prompts whose replies are sampled at once. Its replies are divided into `steps_per_generation`
rounds, of one micro-batch for each rank, and training goes through those `num_iterations` times. A step is the next
`gradient_accumulation_steps` rounds. So one batch can last many steps, and one step can draw on several batches.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from horizon.config import TrainingArguments
from horizon.data.loader import Loader, Step
from horizon.data.row import Row
from horizon.data.rowsets import Rows, RowStream
from horizon.errors import UsageError


class Share(NamedTuple):
    """The rounds that one step takes from one generation batch. See Note [Generation batches]."""

    batch_number: int
    """Counted from the start of the run."""
    prompts: list[Row]
    rounds: range
    """Counted on through the iterations."""
    rounds_per_iteration: int


@dataclass
class PromptStep(Step):
    """A step that has no micro-batches until its replies are sampled."""

    shares: list[Share] = field(default_factory=list)


def rounds_per_iteration(args: TrainingArguments, world_size: int) -> int:
    """TRL's `steps_per_generation`. Sizes that would part a prompt's group of replies are refused."""
    round_size, size = args.per_device_train_batch_size * world_size, args.generation_batch_size
    ranks = f" on {world_size} ranks" * (world_size > 1)
    if size and size % round_size:
        raise UsageError(
            f"generation_batch_size is {size}, and does not fill whole micro-batches{ranks}: "
            f"make it a multiple of {round_size}"
        )
    rounds = size // round_size if size else args.steps_per_generation or args.gradient_accumulation_steps
    if args.steps_per_generation not in (None, rounds):
        raise UsageError("generation_batch_size and steps_per_generation give different sizes: keep one")
    if rounds * round_size % args.num_generations:
        factor = "steps_per_generation" if args.steps_per_generation else "gradient_accumulation_steps"
        keys = "generation_batch_size" if size else f"per_device_train_batch_size times {factor}{ranks}"
        raise UsageError(
            f"{rounds * round_size} replies are sampled at once, which is no whole number of groups: "
            f"make {keys} a multiple of num_generations ({args.num_generations})"
        )
    return rounds


class PromptLoader(Loader):
    """Cuts a set of prompts into steps. An epoch leaves out the prompts that do not fill a generation batch."""

    def __init__(self, rows: Rows | RowStream, args: TrainingArguments, world_size: int = 1) -> None:
        self._args, self._rounds_per_iteration = args, rounds_per_iteration(args, world_size)
        self._rounds = self._rounds_per_iteration * args.num_iterations
        self._replies = self._rounds_per_iteration * args.per_device_train_batch_size * world_size
        sizes = {"per_device_train_batch_size": self._replies // args.num_generations, "gradient_accumulation_steps": 1}
        super().__init__(rows, args.model_copy(update=sizes | {"dataloader_drop_last": True}))
        if self.steps_per_epoch is not None:
            self.steps_per_epoch = math.ceil(self.steps_per_epoch * self._rounds / args.gradient_accumulation_steps)
        self._batch_number = self._rounds_done = 0
        self._batch: Step | None = None
        """The generation batch that is under way."""
        self._before_batch: tuple[dict[str, Any], float] = super().state_dict(), 0.0
        """The position and the epoch at which it began."""

    @property
    def epoch(self) -> float:
        before, after = self._before_batch[1], super().epoch
        return after if self._batch is None else before + (after - before) * self._rounds_done / self._rounds

    def peek(self) -> None:
        """No step's rows are known ahead, since its replies come from the weights that the step before it leaves."""

    def next_step(self) -> PromptStep:
        step, wanted = PromptStep([], ends_epoch=False), self._args.gradient_accumulation_steps
        while wanted and not step.ends_epoch:
            batch = self._batch or self._begin_batch()
            rounds = range(self._rounds_done, min(self._rounds_done + wanted, self._rounds))
            step.shares.append(Share(self._batch_number, batch.micro_batches[0], rounds, self._rounds_per_iteration))
            wanted, self._rounds_done = wanted - len(rounds), rounds.stop % self._rounds
            if not self._rounds_done:
                step.ends_epoch, self._batch, self._batch_number = batch.ends_epoch, None, self._batch_number + 1
        return step

    def state_dict(self) -> dict[str, Any]:
        position = super().state_dict() if self._batch is None else self._before_batch[0]
        batch = {"number": self._batch_number, "rounds_done": self._rounds_done, "settings": self._batch_settings()}
        return position | {"generation_batch": batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batch = state["generation_batch"]
        for name, value in self._batch_settings().items() if batch["rounds_done"] else ():
            if batch["settings"][name] != value:
                raise UsageError(
                    f"The checkpoint is in the middle of replies that were sampled with {name} "
                    f"{batch['settings'][name]}, but this run has {value}. Restore the setting, or start a new run."
                )
        super().load_state_dict(state)
        self._batch, self._batch_number, self._rounds_done = None, batch["number"], batch["rounds_done"]
        if self._rounds_done:
            self._begin_batch()

    def _begin_batch(self) -> Step:
        self._before_batch = super().state_dict(), super().epoch
        self._batch = super().next_step()
        return self._batch

    def _batch_settings(self) -> dict[str, Any]:
        """What must not change while a generation batch is under way."""
        keys = "num_generations", "num_iterations", "temperature"
        sizes = {"generation_batch_size": self._replies, "steps_per_generation": self._rounds_per_iteration}
        return {key: getattr(self._args, key) for key in keys} | sizes | {"beta": "above 0" if self._args.beta else 0}

    def _too_few(self) -> UsageError:
        return UsageError(
            f"The data does not fill one generation batch of {self._multiple} prompts. "
            "Add rows, or lower per_device_train_batch_size or gradient_accumulation_steps."
        )


def training_loader(rows: Rows | RowStream, args: TrainingArguments, world_size: int) -> Loader:
    return (PromptLoader if args.stage == "grpo" else Loader)(rows, args, world_size)
