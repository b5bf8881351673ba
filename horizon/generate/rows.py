"""The loop of generation, on the host: which reply has which row, and when a finished row goes to a waiting one."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from horizon.errors import LogitsError
from horizon.generate.passes import Decoder, Prefill
from horizon.generate.sampling import Reply, Sampling, random_numbers
from horizon.plan.generation import GenerationPlan

Prompt = tuple[int, ...]

_REFILL_SHARE = 1 / 16
"""Free rows wait until they are this share of all, since filling them takes a good part of a step's time."""


class Rows:
    """One call's replies, taking turns in a decoder's rows. See Note [One column]."""

    def __init__(
        self,
        decoder: Decoder,
        prefill: Callable[[Sequence[Prompt]], Prefill],
        plan: GenerationPlan,
        sampling: Sampling,
        seed: Sequence[int],
        indices: Mapping[Prompt, Sequence[int]],
    ) -> None:
        """`indices` has each distinct prompt, with the indices at which it was given."""
        self._decoder, self._prefill, self._plan, self._sampling, self._seed = decoder, prefill, plan, sampling, seed
        self._indices, self._unread = indices, deque(_batches(list(indices), plan))
        self._read: Prefill | None = None
        self._ready: deque[tuple[int, int, int]] = deque()
        """For each reply whose prompt is in `_read`: its index, and the prompt's row there and length."""
        self._waiting = sum(map(len, indices.values()))
        self._longest = self._column = max(map(len, indices))
        self._stop_ids = np.array(list(sampling.stop_ids), np.int64)
        self._replies: dict[int, Reply] = {}
        # One entry for each row. A row is free if it has no tokens.
        self._owners, self._starts, self._counts = np.zeros((3, plan.rows), np.int64)
        self._ids = np.zeros((plan.rows, sampling.max_new_tokens), np.int64)
        self._log_probabilities = np.zeros(self._ids.shape, np.float32)
        self._numbers = np.zeros((*self._ids.shape, 2))

    def generate(self) -> dict[int, Reply]:
        while self._waiting or self._counts.any():
            free = np.flatnonzero(self._counts == 0)
            if self._waiting and len(free) >= min(self._waiting, _REFILL_SHARE * self._plan.rows):
                self._fill(free)
            else:
                self._step()
        return self._replies

    def _fill(self, free: np.ndarray) -> None:
        if self._read is None:
            prompts = self._unread.popleft()
            self._read = self._prefill(prompts)
            for source, prompt in enumerate(prompts):
                self._ready.extend((index, source, len(prompt)) for index in self._indices[prompt])
        rows = free[: len(self._ready)]
        indices, sources, lengths = zip(*(self._ready.popleft() for _ in rows), strict=True)
        self._waiting -= len(rows)
        self._owners[rows], self._starts[rows] = indices, self._column - np.array(lengths)
        self._numbers[rows] = [random_numbers(self._seed, index, self._sampling.max_new_tokens) for index in indices]
        self._record(rows, *self._decoder.place(self._read, sources, rows, self._column, self._numbers[rows, 0]))
        if not self._ready:
            self._read = None

    def _step(self) -> None:
        live, every = self._counts > 0, np.arange(self._plan.rows)
        if self._column == self._plan.width:
            # The longest prompt must still fit to the left of the column.
            columns = int(min(self._starts[live].min(), self._column - self._longest))
            self._decoder.cache.move_left(columns)
            self._starts -= columns
            self._column -= columns
        # A free row is computed too, as one token that attends to itself.
        starts = np.where(live, self._starts, self._column)
        last = self._ids[every, self._counts - 1]
        tokens, log_probabilities = self._decoder.step(last, starts, self._column, self._numbers[every, self._counts])
        self._column += 1
        self._record(every[live], tokens[live], log_probabilities[live])

    def _record(self, rows: np.ndarray, tokens: np.ndarray, log_probabilities: np.ndarray) -> None:
        if not np.isfinite(log_probabilities).all():
            raise LogitsError("The model's logits are not finite, so no token can be drawn: check its weights")
        counts = self._counts[rows]
        self._ids[rows, counts], self._log_probabilities[rows, counts] = tokens, log_probabilities
        self._counts[rows] += 1
        for row in rows[np.isin(tokens, self._stop_ids) | (counts + 1 == self._sampling.max_new_tokens)]:
            count, self._counts[row] = self._counts[row], 0
            reply = Reply(self._ids[row, :count].tolist(), self._log_probabilities[row, :count].tolist())
            self._replies[int(self._owners[row])] = reply


def _batches(prompts: list[Prompt], plan: GenerationPlan) -> Iterator[list[Prompt]]:
    """The longest first, so that those in one batch need little padding."""
    prompts.sort(key=len, reverse=True)
    start = 0
    while start < len(prompts):
        count = min(plan.prefill_rows, plan.prefill_tokens // len(prompts[start]))
        yield prompts[start : start + count]
        start += count
