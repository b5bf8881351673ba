"""A timeline of compute, copies and updates, in the JSON form that Perfetto opens."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from horizon.errors import UsageError

logger = logging.getLogger(__name__)

_LANES = ("compute", "upload", "drain", "update")
"""The first tracks, in order. Others, as a run with several ranks has, follow as they appear."""
_START, _END = b'[{"ph": "M", "name": "thread_name", "pid": 0, "tid": 0,', b"\n]"


class Trace:
    """The file at `trace_path`. It is valid JSON after every step, so a killed run leaves one that opens."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._lanes: dict[str, int] = {}
        names = [self._new_lane(lane) for lane in _LANES]
        self._failed = False
        try:
            foreign = self._path.is_file() and not self._is_trace_or_empty()
            if not foreign:
                self._path.write_bytes(json.dumps(names).encode()[:-1] + _END)
        except OSError as error:
            raise UsageError(f"trace_path {path} cannot be written ({error.strerror}): choose another") from None
        if foreign:
            raise UsageError(f"trace_path {path} is a file that Horizon did not write: move it, or choose another")

    def add(self, spans: Iterable[tuple[str, str, float, float]]) -> None:
        """Append spans of (lane, label, start, end), in seconds. Each lane is one track of the trace.

        A trace is not worth a run: after a failure there is one warning, and nothing more is written.
        """
        if self._failed:
            return
        events = []
        for lane, label, start, end in spans:
            if lane not in self._lanes:
                events.append(self._new_lane(lane))
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "name": label, "pid": 0, "tid": self._lanes[lane], **times})
        try:
            if not self._is_trace_or_empty():
                raise OSError("another file has taken its place")
            with self._path.open("r+b") as file:
                file.seek(-len(_END), 2)
                file.write("".join(f",\n{json.dumps(event)}" for event in events).encode() + _END)
        except OSError as error:
            self._failed = True
            logger.warning(
                "trace_path %s cannot be written (%s). Training goes on without a trace.",
                self._path,
                error.strerror or error,
            )

    def _is_trace_or_empty(self) -> bool:
        with self._path.open("rb") as file:
            return file.read(len(_START)) in (_START, b"")

    def _new_lane(self, lane: str) -> dict[str, Any]:
        """Number the lane, and return the event that names it."""
        self._lanes[lane] = len(self._lanes)
        return {"ph": "M", "name": "thread_name", "pid": 0, "tid": self._lanes[lane], "args": {"name": lane}}
