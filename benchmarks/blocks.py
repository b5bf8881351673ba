"""The time that Horizon spends in a model's blocks, from its trace. With few layers, the head flatters a whole step."""

import json
import re
from pathlib import Path

_BLOCK_VISIT = re.compile(r"(forward|backward) .*\.layers\.\d+")


def block_seconds(trace: Path, start_seconds: float, end_seconds: float) -> float:
    """Of the visits that begin between two readings of `time.perf_counter`. Recomputation is part of backward."""
    visits = (event for event in json.loads(trace.read_bytes()) if _BLOCK_VISIT.fullmatch(event["name"]))
    return sum(event["dur"] for event in visits if start_seconds <= event["ts"] / 1e6 < end_seconds) / 1e6
