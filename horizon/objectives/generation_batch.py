"""The scored replies of one generation batch, in a form that a checkpoint can hold."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from horizon.data import Row

_FILE = "replies.json"


@dataclass
class GenerationBatch:
    """All that training needs of some replies. See Note [Generation batches]."""

    rows: list[Row]
    """In the order in which they are trained on, with the columns that `PolicyLoss` reads, except for the weight."""
    metrics: dict[str, float]
    samples: list[dict[str, Any]]
    """A few replies as text, to be shown."""

    @property
    def targets(self) -> int:
        return sum(row.targets for row in self.rows)


def save_batches(batches: dict[int, GenerationBatch], checkpoint: Path) -> None:
    """By their numbers. JSON gives every float back as it was."""

    def plain(value: Any) -> Any:
        if isinstance(value, Row):
            return [value.input_ids, value.labels, value.columns]
        return vars(value) if isinstance(value, GenerationBatch) else value.tolist()

    (checkpoint / _FILE).write_text(json.dumps(batches, default=plain))


def load_batches(checkpoint: Path) -> dict[int, GenerationBatch]:
    def rows(saved: Iterable[Any]) -> list[Row]:
        return [Row(np.array(ids, np.int32), np.array(labels, np.int32), columns=more) for ids, labels, more in saved]

    saved = json.loads((checkpoint / _FILE).read_bytes())
    return {int(number): GenerationBatch(**batch | {"rows": rows(batch["rows"])}) for number, batch in saved.items()}
