"""From ranges of a text to the tokens that cover them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from horizon.data.chat import TextRange


class Tokens(NamedTuple):
    """A tokenised text, or the start of a long one."""

    ids: np.ndarray
    offsets: np.ndarray
    """[length, 2]: each token's range in the text, once the images' placeholders have been expanded."""
    replaced: list[dict[str, Any]]
    """The processor's record of the placeholders that it expanded."""
    unread: int = 0
    """An estimate of the tokens in the rest of the text."""


def mark_targets(
    text: str, tokens: Tokens, ranges: Iterable[TextRange], max_length: int | None
) -> tuple[np.ndarray, list[TextRange], float]:
    """Which tokens are targets, the `ranges` that start within `max_length`, and where in the text that length ends."""
    ids, offsets, replaced, _ = tokens
    targets, reached = np.zeros(len(ids), bool), []
    last = offsets[min(max_length or len(ids), len(ids)) - 1, 1] if len(ids) else 0
    limit = float(last) if len(ids) > (max_length or math.inf) else math.inf
    # Sorted bounds of the offsets, so that a range costs its own length and not the row's.
    highest_end, lowest_start = (
        np.maximum.accumulate(offsets[:, 1]),
        np.minimum.accumulate(offsets[::-1, 0])[::-1].copy(),
    )
    for span in ranges:
        start, end = (_after_expansion(place, replaced) for place in span)
        if start > last:
            limit = min(limit, span[0])
            break
        reached.append(span)
        near = slice(highest_end.searchsorted(start, "right"), lowest_start.searchsorted(end))
        inside = (offsets[near, 1] > start) & (offsets[near, 0] < end)
        # A header token that swallows the spaces after it reaches into the reply without being part of it.
        if not replaced and inside.any():
            begin, finish = offsets[near][index := inside.argmax()]
            inside[index] = not text[begin:start].strip() or bool(text[start:finish].strip())
        targets[near] |= inside
    return targets, reached, limit


def _after_expansion(place: int, replaced: list[dict[str, Any]]) -> int:
    """An offset in the text, as it is once the images' placeholders have been expanded."""
    return place + next((r["new_span"][1] - r["span"][1] for r in reversed(replaced) if r["span"][1] <= place), 0)
