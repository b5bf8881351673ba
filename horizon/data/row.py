"""A row, as it is read and as it is trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image

from horizon.data.batch import IGNORED

MAX_ROW_CHARACTERS = 1 << 24
MAX_MESSAGES = 4096
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""Model inputs with one value per token, which are cut and padded along with `input_ids`."""


class RowError(Exception):
    """What is wrong with one row. The code that knows the row's file and line turns it into a `UsageError`."""


class Finding(NamedTuple):
    """Something in one row that is lost or changed on its way to the model."""

    problem: str
    """Rows with the same problem are counted and reported together."""
    detail: str
    fix: str
    refuses: bool = False
    """Whether it stops the run, unless `allow_dropped_content` is set."""


class Record(NamedTuple):
    """A row as the user wrote it."""

    values: Any
    where: str
    """How a message names the row, such as `train.jsonl, line 7`."""
    folder: str = "."
    """Where relative image paths are looked up first."""
    from_arrow: bool = False
    """Arrow gives every object the keys of all rows, so a null in such a row may never have been written."""
    from_csv: bool = False
    """Every value of such a row is text, so a list of messages can only be written as text too."""
    findings: tuple[Finding, ...] = ()
    """What the file's reader noticed."""


@dataclass(eq=False)
class Row:
    """One document, or a preference pair: the chosen document, which holds the rejected one."""

    input_ids: np.ndarray
    """int32 [length]."""
    labels: np.ndarray
    """int32 [length], aligned with `input_ids`. The first is always `IGNORED`: nothing comes before it."""
    images: list[Any] = field(default_factory=list)
    """Paths, bytes or PIL images. They become pixel values when the row is collated."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Other model inputs that the row came with, as tensors: `pixel_values`, `token_type_ids` and the like."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    raw: Any = None
    """The row as given. Set only for a user's collator, and then nothing above is used."""
    rejected: "Row | None" = None
    prompt_end: tuple[int, list[int]] | None = None
    """Where a reply is to be generated anew: how many of `input_ids` begin its prompt, and the rest of that prompt.

    What precedes a written reply need not be what asks for one. A template may open its reasoning only when it asks.
    """

    def __len__(self) -> int:
        """Of the longer document, in a pair."""
        return len(self.input_ids) if self.rejected is None else max(len(self.input_ids), len(self.rejected))

    @property
    def documents(self) -> list["Row"]:
        return [self] if self.rejected is None else [Row(self.input_ids, self.labels), self.rejected]

    @property
    def targets(self) -> int:
        """How many tokens are trained on. Of a pair, in the chosen document."""
        return int((self.labels != IGNORED).sum())

    @property
    def has_images(self) -> bool:
        return bool(self.images) or "pixel_values" in self.inputs


def digest(*values: Any) -> int:
    """64 bits of a value's content, the same in every process."""
    hasher = xxhash.xxh3_64()
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            pending.extend(value.items())
            value = len(value)
        elif isinstance(value, list | tuple) and not all(type(item) is int for item in value):
            pending.extend(value)
            value = len(value)
        elif isinstance(value, torch.Tensor):
            value = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray | Image.Image):
            value = value.tobytes()
        elif type(value).__repr__ is object.__repr__:
            value = getattr(value, "__dict__", None)  # The default repr holds an address.
        content = value if isinstance(value, bytes) else repr(value).encode()
        hasher.update(len(content).to_bytes(8, "little") + content)
    return hasher.intdigest()


def brief(value: Any) -> str:
    """A user's value, short and safe enough to quote in a one-line message."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
