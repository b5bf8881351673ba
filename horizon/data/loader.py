"""The order of the rows, cut into steps. It depends only on the seed and a position, so a run can resume anywhere."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from horizon.config import TrainingArguments
from horizon.config.arguments import packed_length
from horizon.data.packing import best_fit
from horizon.data.row import Row
from horizon.data.rowsets import Rows, RowStream, known_rows
from horizon.errors import UsageError

PACKING_WINDOW_ROWS = 10_000

Position = tuple[int, int]
"""A window of a stream (always 0 otherwise), and how many of its rows have been used in this epoch."""


@dataclass
class Step:
    """The rows of one optimizer step."""

    micro_batches: list[list[Row]]
    """The user's micro-batches, for all ranks together."""
    ends_epoch: bool

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.micro_batches for row in rows]


class Loader:
    """Cuts a data set into steps, and knows its position in them."""

    def __init__(
        self, rows: Rows | RowStream, args: TrainingArguments, world_size: int = 1, train: bool = True
    ) -> None:
        self._rows = rows
        self._batch_size = args.per_device_train_batch_size if train else args.per_device_eval_batch_size
        # Evaluation takes as many micro-batches at once as training does, since each step streams the whole model.
        self._step_size = self._batch_size * args.gradient_accumulation_steps * world_size
        self._multiple = self._batch_size * world_size if train and args.dataloader_drop_last else 1
        shuffled = train and args.train_sampling_strategy == "random" and (isinstance(rows, Rows) or rows.shuffled)
        self._seed = (args.seed if args.data_seed is None else args.data_seed) if shuffled else None
        self._capacity = packed_length(args)
        self._epochs, self._position = 0, (0, 0)
        self._steps: Iterator[tuple[Step, Position]] | None = None
        self._upcoming: tuple[Step, Position] | Exception | None = None
        self._round_size = self._batch_size * world_size
        self._fraction = 0.0
        self.steps_per_epoch: int | None = None
        """None for a stream."""
        if isinstance(rows, Rows):
            self._members, self._bounds = self._pack(rows)
            count = len(self._bounds) - 1
            self._used = count - count % self._multiple
            if not self._used:
                raise self._too_few()
            self.steps_per_epoch = math.ceil(self._used / self._step_size)
            self._ends = self._plan(0)[1]

    @staticmethod
    def sample(rows: Rows | RowStream, args: TrainingArguments, count: int) -> list[list[list[Row]]]:
        """The micro-batches of a few steps that are like one rank's. A stream is not read for them."""
        pool = known_rows(rows)
        size = args.per_device_train_batch_size
        if capacity := packed_length(args):
            size *= max(int(capacity / rows.lengths.mean()), 1)
        places = np.random.default_rng(0).integers(len(pool), size=(count, args.gradient_accumulation_steps, size))
        return [[[pool[place] for place in batch] for batch in step] for step in places.tolist()]

    @property
    def epoch(self) -> float:
        """Epochs done. A stream's length is unknown, so it counts whole ones only."""
        return self._epochs + self._fraction

    def peek(self) -> Step | None:
        """What `next_step` will give, without moving on. None if it will raise instead."""
        if self._upcoming is None:
            try:
                self._upcoming = self._read_step()
            except Exception as error:  # It belongs to the next step, and must not cost the one that is running.
                self._upcoming = error
        return None if isinstance(self._upcoming, Exception) else self._upcoming[0]

    def next_step(self) -> Step:
        upcoming, self._upcoming = self._upcoming or self._read_step(), None
        if isinstance(upcoming, Exception):
            raise upcoming
        step, position = upcoming
        if step.ends_epoch:
            self._move(self._epochs + 1, (0, 0))
        else:
            self._position = position
            self._measure()
        return step

    def _read_step(self) -> tuple[Step, Position]:
        while True:
            self._steps = self._steps or self._epoch_steps(self._epochs, self._position)
            try:
                return next(self._steps)
            except StopIteration:
                if self._position == (0, 0):
                    raise self._too_few() from None
                # Resumed with larger batches, for which the rest of the epoch is too short.
                self._move(self._epochs + 1, (0, 0))
            except BaseException:
                self._steps = None
                raise

    def __iter__(self) -> Iterator[Step]:
        """One whole epoch, whatever the position."""
        return (step for step, _ in self._epoch_steps(0, (0, 0)))

    def state_dict(self) -> dict[str, Any]:
        window, rows = self._position
        return {"epoch": self._epochs, "window": window, "rows": rows, "order": self._order_settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._order_settings().items():
            if state["order"][name] != value:
                raise UsageError(
                    f"The checkpoint's rows were ordered with {name} {state['order'][name]}, but this run has {value}, "
                    "which would repeat some rows and skip others. Restore the setting, or start a new run."
                )
        self._move(state["epoch"], (state["window"], state["rows"]))

    def _order_settings(self) -> dict[str, Any]:
        return {
            "streaming": isinstance(self._rows, RowStream),
            "train_sampling_strategy": "sequential" if self._seed is None else "random",
            "seed": self._seed,
            "packing": self._capacity or False,
        }

    def _move(self, epochs: int, position: Position) -> None:
        self._epochs, self._position, self._steps, self._upcoming = epochs, position, None, None
        if isinstance(self._rows, Rows):
            self._ends = self._plan(epochs)[1]
        self._measure()

    def _measure(self) -> None:
        if isinstance(self._rows, Rows):
            done = int(np.searchsorted(self._ends, self._position[1], side="right"))
            self._fraction = min(done / self._round_size / math.ceil(self._used / self._round_size), 1.0)

    def _too_few(self) -> UsageError:
        return UsageError(
            f"The data does not fill one batch of {self._multiple}. "
            "Add rows, lower per_device_train_batch_size or turn dataloader_drop_last off."
        )

    def _epoch_steps(self, epoch: int, position: Position) -> Iterator[tuple[Step, Position]]:
        rows = self._rows
        sequences = (
            self._stored(rows, epoch, position) if isinstance(rows, Rows) else self._streamed(rows, epoch, position)
        )
        # With dataloader_drop_last, an incomplete last group falls out of the zip.
        sequences = itertools.chain.from_iterable(zip(*[sequences] * self._multiple, strict=False))
        ahead = list(itertools.islice(sequences, 1))
        while ahead:
            taken = ahead + list(itertools.islice(sequences, self._step_size - 1))
            ahead = list(itertools.islice(sequences, 1))
            micro_batches = [
                [row for documents, _ in taken[start : start + self._batch_size] for row in documents]
                for start in range(0, len(taken), self._batch_size)
            ]
            yield Step(micro_batches, ends_epoch=not ahead), taken[-1][1]

    def _permutation(self, count: int, offset: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        # Seed plus epoch, on a generator of its own, is also the order of transformers.Trainer.
        return torch.randperm(count, generator=torch.Generator().manual_seed(self._seed + offset)).numpy()

    def _pack(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The rows of all sequences end to end, and where each starts. Packed once, every epoch is equally long."""
        if self._capacity is None:
            return np.arange(len(rows)), np.arange(len(rows) + 1)
        members, sizes = self._permutation(len(rows), 1 << 31), [np.zeros(1, np.int64)]
        for start in range(0, len(rows), PACKING_WINDOW_ROWS):
            window = members[start : start + PACKING_WINDOW_ROWS]
            sequences = best_fit(rows.lengths[window].tolist(), self._capacity)
            window[:] = window[list(itertools.chain.from_iterable(sequences))]
            sizes.append(np.array([len(sequence) for sequence in sequences]))
        return members, np.cumsum(np.concatenate(sizes))

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's order of sequences, and the number of rows used at the end of each."""
        order = self._permutation(len(self._bounds) - 1, epoch)
        return order, np.cumsum(np.diff(self._bounds)[order])

    def _stored(self, rows: Rows, epoch: int, position: Position) -> Iterator[tuple[list[Row], Position]]:
        order, ends = self._plan(epoch)
        for place in range(int(np.searchsorted(ends, position[1], side="right")), len(order)):
            members = self._members[self._bounds[order[place]] : self._bounds[order[place] + 1]]
            yield [rows[member] for member in members.tolist()], (0, int(ends[place]))

    def _streamed(self, stream: RowStream, epoch: int, position: Position) -> Iterator[tuple[list[Row], Position]]:
        for window, rows in enumerate(stream.windows(epoch, position[0]), position[0]):
            if self._capacity is None:
                sequences = [[index] for index in range(len(rows))]
            else:
                sequences = best_fit([len(row) for row in rows], self._capacity)
            used = 0
            for place in self._permutation(len(sequences), epoch * 1_000_003 + window):
                used += len(sequences[place])
                if (window, used) > position:
                    yield [rows[index] for index in sequences[place]], (window, used)
