"""Finding a run's trainer_state.json, and reading its log as series of numbers."""

import json
import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from horizon.errors import UsageError

logger = logging.getLogger(__name__)

MAX_STATE_BYTES = 1 << 30
_STATE_FILE = "trainer_state.json"
_LARGEST = 1e100
"""A value beyond this counts as infinite, so that no sum or range of values can overflow."""


class NoHistoryError(UsageError):
    """The folder has no log at all, as opposed to one that cannot be read."""


@dataclass
class History:
    """The content of one trainer_state.json."""

    path: Path
    state: dict[str, Any]

    def series(self) -> dict[str, np.ndarray]:
        """Each logged name's [steps, values], by step. Whatever is not finite is NaN."""
        points = defaultdict(list)
        for entry in self.state["log_history"]:
            if isinstance(entry, dict) and type(step := entry.get("step")) is int and 0 <= step < 2**53:
                for name, value in entry.items():
                    if type(value) in (int, float):
                        points[name].append((step, value if abs(value) < _LARGEST else math.nan))
        tables = {name: np.array(pairs, np.float64).T for name, pairs in points.items()}
        return {name: table[:, np.argsort(table[0], kind="stable")] for name, table in tables.items()}

    def continues(self, earlier: "History") -> bool:
        """Whether this log goes on from the `earlier` one, and so belongs to the same run."""
        log = earlier.state["log_history"]
        # As text, because NaN does not equal itself.
        return json.dumps(self.state["log_history"][: len(log)][-1:]) == json.dumps(log[-1:])


def find_history(folder: Path) -> History:
    """The history at the folder's root, unless a later run has written a checkpoint since."""
    try:
        numbered = [(re.fullmatch(r"checkpoint-([0-9]+)", path.name), path) for path in folder.iterdir()]
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}. Give a run's output_dir.") from None
    newest_first = sorted(((int(match[1]), path) for match, path in numbered if match), reverse=True)
    failures: list[str] = []
    root = _read(folder, failures)
    newest = next(filter(None, (_read(path, failures) for _, path in newest_first)), None)
    if root and newest and not root.continues(newest):
        found: History | None = max(root, newest, key=lambda history: history.path.stat().st_mtime_ns)
    else:
        found = root or newest
    if found is None:
        cause = failures[0] if failures else f"{folder} has no {_STATE_FILE}, at its root or in a checkpoint"
        raise (UsageError if failures else NoHistoryError)(f"{cause}. Give the output_dir of a run that has saved.")
    for failure in failures:
        logger.warning("%s, so it is passed over.", failure)
    return found


def _read(folder: Path, failures: list[str]) -> History | None:
    path = folder / _STATE_FILE
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_STATE_BYTES:
            raise ValueError(f"it is over {MAX_STATE_BYTES >> 30} GiB")
        state = json.loads(path.read_bytes())
        if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
            raise ValueError("it has no log_history")
    except (OSError, ValueError, RecursionError) as error:
        failures.append(f"{path} cannot be read ({error})")
        return None
    return History(path, state)
