"""A trace of the lanes, in the JSON form that Perfetto opens."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from horizon.errors import UsageError

if TYPE_CHECKING:
    from horizon.stream.timeline import Span

_LANES = ("compute", "upload", "drain", "update")
"""These come first. Several ranks have more."""
_END = b"\n]"


class Trace:
    """The file is whole JSON after every step, so a run that is killed leaves one that opens."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._lanes: dict[str, int] = {}
        names = [self._new_lane(lane) for lane in _LANES]
        try:
            self._path.write_bytes(json.dumps(names).encode()[:-1] + _END)
        except OSError as error:
            raise UsageError(f"trace_path {path} cannot be written ({error.strerror}): choose another") from None

    def add(self, spans: Iterable["Span"]) -> None:
        events = []
        for lane, label, start, end in spans:
            if lane not in self._lanes:
                events.append(self._new_lane(lane))
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "name": label, "pid": 0, "tid": self._lanes[lane], **times})
        with self._path.open("r+b") as file:
            file.seek(-len(_END), 2)
            file.write("".join(f",\n{json.dumps(event)}" for event in events).encode() + _END)

    def _new_lane(self, lane: str) -> dict[str, Any]:
        """Gives the event that names it."""
        self._lanes[lane] = len(self._lanes)
        return {"ph": "M", "name": "thread_name", "pid": 0, "tid": self._lanes[lane], "args": {"name": lane}}
