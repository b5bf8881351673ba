"""Laying a step's rows out as the batches that the engine runs. No layout changes the step's mathematics."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from horizon.data.batch import LONG_ROW_TOKENS, Batch
from horizon.data.collate import widened
from horizon.data.packing import flat_groups, padded_groups, padded_width
from horizon.data.prepare import Data
from horizon.data.row import Row

Group = list[Row]
"""Rows that must share a batch: one of the user's micro-batches, or a single row."""


@dataclass(frozen=True)
class Batching:
    """What the model and the recipe allow a step's rows to become."""

    data: Data
    micro_batches: Literal["dissolve", "join", "keep"] = "dissolve"
    """What becomes of the user's: their rows are regrouped freely; several share a flat batch, each whole and with its
    own router loss; or each is one batch."""
    flat: bool = False
    """Whether rows of unequal length may lie end to end."""
    common_length: int | None = None
    """Set if all the data's documents have one length. They then stay rectangular, where attention is faster."""
    flat_from_tokens: float = math.inf
    """A row of this length or more stays flat even if it is very long, since alone it would need a mask."""
    needs_mask: bool = False
    """Whether padding would count towards the loss unless it is masked."""
    few_widths: bool = False
    """Whether padded batches may be widened to one of a few sizes."""

    @property
    def always_flat(self) -> bool:
        """Apart from very long rows that need no mask."""
        return self.flat and not self.common_length and not self.data.has_images

    def groups(self, micro_batches: Sequence[Group]) -> list[Group]:
        if self.micro_batches == "dissolve":
            return [[row] for rows in micro_batches for row in rows]
        return list(micro_batches)

    def batches(self, groups: Sequence[Group], max_tokens: int) -> list[Batch]:
        """As few as hold at most `max_tokens` each, unless a single group is larger."""
        # A stream's later rows need not have the length that its first ones share.
        uniform = all(len(side) == self.common_length for row in _rows(groups) for side in row.documents)
        batches = self._lay_out(groups, max_tokens, uniform=uniform)
        for batch in batches:
            batch.shape_varies = not uniform
        return batches

    def _lay_out(self, groups: Sequence[Group], max_tokens: int, *, uniform: bool) -> list[Batch]:
        flat = [rows for rows in groups if not uniform and self._runs_flat(rows)]
        padded = [rows for rows in groups if uniform or not self._runs_flat(rows)]
        pad = functools.partial(self._padded, widen=self.few_widths and not uniform)
        if self.micro_batches == "keep":
            # In their own order, since a micro-batch's place seeds its dropout.
            return [self._flat([rows]) if not uniform and self._runs_flat(rows) else pad(rows) for rows in groups]
        if self.micro_batches == "dissolve":
            # Padded, a pair takes two lines as long as the longer side.
            widths = [len(row) * len(row.documents) for (row,) in padded]
            padded = [_rows(each) for each in _cut(padded, padded_groups, widths, max_tokens)]
        joined = _cut(flat, flat_groups, [count_tokens(rows) for rows in flat], max_tokens)
        return [*map(self._flat, joined), *map(pad, padded)]

    def _runs_flat(self, rows: Group) -> bool:
        # A very long row attends much faster on its own, through cuDNN, than through the variable-length kernel.
        single = len(rows) == 1 and len(rows[0].documents) == 1
        alone = single and LONG_ROW_TOKENS <= len(rows[0]) < self.flat_from_tokens
        # Images and token types can let tokens attend both ways, through a mask that a flat batch does not build.
        return self.flat and not alone and not any(row.images or row.inputs for row in rows)

    def _flat(self, groups: list[Group]) -> Batch:
        batch = self.data.collate(_rows(groups), flat=True)
        if self.micro_batches == "join":
            batch.router_groups = [count_tokens(rows) for rows in groups]
        return batch

    def _padded(self, rows: Group, *, widen: bool) -> Batch:
        batch = self.data.collate(rows, keep_mask=self.needs_mask)
        width = batch.labels.shape[1]
        if not widen or width >= LONG_ROW_TOKENS:
            return batch
        return widened(batch, int(min(padded_width(width), self.data.position_limit)), self.data.pad_id)


def count_tokens(rows: Group) -> int:
    return sum(len(side) for row in rows for side in row.documents)


def _rows(groups: Sequence[Group]) -> Group:
    return [row for rows in groups for row in rows]


def _cut(
    groups: list[Group], cut: Callable[[list[int], int], list[list[int]]], sizes: list[int], max_tokens: int
) -> list[list[Group]]:
    return [[groups[index] for index in members] for members in cut(sizes, max_tokens)]
