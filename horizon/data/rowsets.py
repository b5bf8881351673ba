"""Sets of rows, mixed from several sources: all tokenised beforehand, or streamed."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from horizon.config import TrainingArguments
from horizon.data.cache import Cached, Held
from horizon.data.encode import Encoded, Encoder
from horizon.data.labelled import MISMATCHED, mismatched
from horizon.data.prompts import with_reply
from horizon.data.row import Record, Row, digest
from horizon.data.shapes import LABEL, RowSchema
from horizon.data.sources import DataSource
from horizon.data.tally import Tally, report, report_losses

WINDOW_ROWS = 1000
"""A stream is shuffled and packed this many rows at a time."""


class Rows:
    """Rows that can be read in any order."""

    def __init__(self, parts: list[Held | Cached], picks: list[np.ndarray]) -> None:
        """`picks` says which rows of each part are used. A row may be picked more than once."""
        self._parts, self._picks = parts, picks
        self._starts = np.cumsum([0, *map(len, picks)])
        self.lengths = np.concatenate([part.lengths[pick] for part, pick in zip(parts, picks, strict=True)])
        self.counts: Counter[str] = sum((part.tally.counts for part in parts), Counter())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._parts[part][int(self._picks[part][index - self._starts[part]])]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    @property
    def fingerprint(self) -> str:
        digests = np.concatenate([part.digests[pick] for part, pick in zip(self._parts, self._picks, strict=True)])
        return f"{digest(digests):016x}"


class ListedRows(Rows):
    """Rows that a run has made itself, such as prompts with sampled replies."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows, self.lengths, self.counts = rows, np.array([len(row) for row in rows], np.int32), Counter()

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]


class LabelledRows(Rows):
    """KTO's rows in a fixed order. Each also has its prompt with the reply of the row before it in its micro-batch."""

    def __init__(self, rows: Rows, args: TrainingArguments, seed: int | None) -> None:
        """With a `seed` they are shuffled, into the order that TRL's KTOTrainer gives them."""
        self._rows, self._args, self.counts = rows, args, rows.counts
        self._order = np.arange(len(rows)) if seed is None else np.random.default_rng(seed).permutation(len(rows))
        self.lengths = rows.lengths[self._order]

    def __getitem__(self, index: int) -> Row:
        index, size = range(len(self))[index], self._args.per_device_train_batch_size
        before = index - 1 if index % size else min(index + size, len(self)) - 1
        row, other = (self._rows[int(self._order[place])] for place in (index, before))
        columns = row.columns | {MISMATCHED: mismatched(row, other, self._args.max_length)}
        return dataclasses.replace(row, columns=columns)

    def count_good(self) -> int:
        return sum(row.columns[LABEL] for row in self._rows)

    @property
    def fingerprint(self) -> str:
        return f"{digest(self._rows.fingerprint, self._order):016x}"


class StandInReplies(Rows):
    """What a run plans and compiles for before any reply exists: each prompt's group, with replies of full length."""

    def __init__(self, prompts: "Rows | RowStream", group_size: int, reply_tokens: int) -> None:
        self._prompts = known_rows(prompts)
        self._group_size, self.counts = group_size, prompts.counts
        self.lengths = np.repeat(prompts.lengths, group_size) + reply_tokens
        # Rows of one length would get graphs of one shape, which real replies do not fit.
        self.lengths[1::2] -= reply_tokens > 1

    def __getitem__(self, index: int) -> Row:
        prompt = self._prompts[index // self._group_size].input_ids
        return with_reply(prompt, np.resize(prompt, self.lengths[index] - len(prompt)))


class RowStream:
    """Rows that are tokenised as they are needed, a window at a time."""

    def __init__(self, sources: list[DataSource], encoder: Encoder, *, shuffled: bool) -> None:
        self._sources, self._encoder = sources, encoder
        self.shuffled = shuffled
        # The first window stands for the rest: it is checked now, and is all that the counts and fingerprint see.
        first = [encoder(*item) for item in itertools.islice(self._records(0), WINDOW_ROWS)]
        tally = tallied(first)
        self.counts = tally.counts
        self._reported = report(f"The stream's first rows (up to {WINDOW_ROWS:,})", tally, encoder.args)
        self.first_rows = [row for encoded in first for row in encoded.rows]
        self.lengths = np.array([len(row) for row in self.first_rows], np.int32)
        sizes = [file.stat().st_size for source in sources for file in source.files]
        digests = [each for encoded in first for each in encoded.digests or [0]]
        self.fingerprint = f"{digest(digests, sizes):016x}"

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(self.windows(0, 0))

    def windows(self, epoch: int, first: int) -> Iterator[list[Row]]:
        """The rows before window `first` are read again, but not tokenised."""
        records = itertools.islice(self._records(epoch), first * WINDOW_ROWS, None)
        for start in itertools.count(first * WINDOW_ROWS, WINDOW_ROWS):
            if not (window := [self._encoder(*item) for item in itertools.islice(records, WINDOW_ROWS)]):
                return
            subject = f"The stream's rows {start + 1:,} to {start + len(window):,}"
            report_losses(subject, tallied(window), self._encoder.args, self._reported)
            yield [row for encoded in window for row in encoded.rows]

    def _records(self, epoch: int) -> Iterator[tuple[Record, RowSchema]]:
        """One row from each source in turn, as many times as its weight says, until all have run out."""
        readers = [source.records(epoch) for source in self._sources]
        for index, records in enumerate(itertools.zip_longest(*readers)):
            for source, record in zip(self._sources, records, strict=True):
                if record is not None:
                    times = math.ceil((index + 1) * source.weight) - math.ceil(index * source.weight)
                    yield from itertools.repeat((record, source.layout), times)


def known_rows(rows: Rows | RowStream) -> Rows | list[Row]:
    """Those that `lengths` describes: all of a set, or the first of a stream."""
    return rows if isinstance(rows, Rows) else rows.first_rows


def tallied(rows: list[Encoded]) -> Tally:
    tally = Tally()
    for encoded in rows:
        tally.add(encoded.counts, encoded.findings, encoded.where)
    return tally


def weighted(picks: np.ndarray, weight: float, generator: np.random.Generator) -> np.ndarray:
    """Every row for each whole unit of weight, and a sample of them for the rest."""
    if weight == 1 or not len(picks):
        return picks
    whole, rest = divmod(max(round(len(picks) * weight), 1), len(picks))
    return np.concatenate([np.tile(picks, whole), np.sort(generator.permutation(picks)[:rest])])
