"""What a run's folder says of it: its log and its record, of which either may be missing."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from horizon.config.record import RECORD_STEM, Record, checksum, flat_settings, read_record
from horizon.report.history import History, NoHistoryError, find_history

logger = logging.getLogger(__name__)

Series = dict[str, np.ndarray]

_OF_ONE_START = ("time", "step", "resumed_from", "changed", "earlier_log")


@dataclass
class ReportedRun:
    """One run on the page."""

    name: str
    folder: Path
    history: History | None
    series: Series
    record: Record | None

    @property
    def settings(self) -> dict[str, Any]:
        return flat_settings(self.record.settings) if self.record else {}

    @property
    def environment(self) -> dict[str, Any]:
        """The versions, the machine and the inputs of its latest start."""
        facts = environment_of(self.record.starts[-1]) if self.record else {}
        return {key.removeprefix("versions."): value for key, value in facts.items()}

    @property
    def devices(self) -> str:
        """What its speeds were measured on."""
        starts = self.record.starts if self.record else []
        counts = ("" if start.get("ranks", 1) == 1 else f"{start['ranks']} x " for start in starts)
        names = (f"{count}{start.get('device')}" for count, start in zip(counts, starts, strict=True))
        return ", then ".join(dict.fromkeys(names)) or "an unrecorded device"


def environment_of(start: dict[str, Any]) -> dict[str, Any]:
    return flat_settings({key: value for key, value in start.items() if key not in _OF_ONE_START})


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    """A folder that is named twice counts once. Each is called by as much of its path as tells it from the others."""
    given = {Path(os.path.abspath(folder)): folder for folder in folders}  # noqa: PTH100 (a link keeps its name)
    depth = 1
    while len({path.parts[-depth:] for path in given}) < len(given):
        depth += 1
    return [_read_run(str(Path(*path.parts[-depth:])), folder) for path, folder in given.items()]


def _read_run(name: str, folder: Path) -> ReportedRun:
    record = read_record(folder)
    try:
        history = find_history(folder)
    except NoHistoryError:
        if record is None:
            raise
        history = None
    if record is None and os.path.lexists(path := folder / f"{RECORD_STEM}.yaml"):
        logger.warning("%s is not as Horizon wrote it, so its settings are not shown.", path)
    earlier_log = record and record.starts[0].get("earlier_log")
    if history and earlier_log and earlier_log == checksum(history.path.read_bytes()):
        history = None
    return ReportedRun(name, folder, history, history.series() if history else {}, record)
