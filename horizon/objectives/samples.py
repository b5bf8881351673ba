"""A reply as the log keeps it, for the console and the report to show."""

import math
from collections.abc import Mapping
from typing import Any

from horizon.config import TrainingArguments
from horizon.data.shapes import parts_of

_SAMPLES = 4
_MOST_CHARACTERS = 2000
"""Of one text. Every checkpoint holds the whole log."""


def places_to_show(args: TrainingArguments, replies: int) -> list[int]:
    """Evenly spaced among so many replies."""
    count = min(args.num_completions_to_print or _SAMPLES, replies) * args.log_completions
    return [number * replies // count for number in range(count)]


def sample_of(prompt: Any, reply: Any, figures: Mapping[str, float], extras: Mapping[str, str]) -> dict[str, Any]:
    """Of a chat, the prompt is the last message. A figure that is NaN becomes None."""
    if isinstance(prompt[-1], Mapping):
        prompt = "".join(part.get("text", "") for part in parts_of(dict(prompt[-1])))
    own = {"prompt": _shortened(prompt), "completion": _shortened(reply)}
    own |= {name: None if math.isnan(value) else float(value) for name, value in figures.items()}  # type: ignore[misc]
    return own | {name: _shortened(text) for name, text in extras.items() if name not in own}


def _shortened(value: Any) -> str:
    """The middle goes, since a reply's answer is usually at its end."""
    text, half = str(value), _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
