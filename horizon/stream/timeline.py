"""When each lane was busy, on the host's clock, measured without making any stream wait."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch


class Span(NamedTuple):
    """A stretch of work on one lane: a stream, or the CPU optimizer."""

    lane: str
    label: str
    start_seconds: float
    end_seconds: float


class Timeline:
    """The spans of the current step. On a GPU each is a pair of CUDA events until it is read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.traces_work = False
        """Only a trace needs more than the waits, and each span costs the launching thread two CUDA events."""
        self._unread: deque[tuple[str, str, Any, Any]] = deque()
        self._read: list[Span] = []
        self._origin: Any = None
        """On a GPU, the event from which the spans that have been read are timed."""

    def work(self, lane: str, label: str) -> AbstractContextManager[None]:
        return self._span(lane, label) if self.traces_work else nullcontext()

    def waiting(self, cause: str) -> AbstractContextManager[None]:
        return self._span("compute", f"wait for {cause}")

    @contextmanager
    def _span(self, lane: str, label: str) -> Iterator[None]:
        """Time what the block puts on the current stream."""
        start = self._now()
        yield
        self._unread.append((lane, label, start, self._now()))

    def read(self) -> None:
        """Turn events into times while the GPU still works, so that it does not idle for as long in `collect`.

        This waits for each span of the compute stream, and skips other streams' that have not ended.
        """
        for _ in range(len(self._unread)):
            lane, label, start, end = self._unread.popleft()
            if self._on_gpu:
                if lane == "compute":
                    end.synchronize()
                elif not end.query():
                    self._unread.append((lane, label, start, end))
                    continue
                self._origin = self._origin or start
                start, end = (self._origin.elapsed_time(event) / 1000 for event in (start, end))
            self._read.append(Span(lane, label, start, end))

    def collect(self) -> list[Span]:
        """The spans since the last call. Every stream must be idle."""
        self.read()
        spans, origin, self._read, self._origin = self._read, self._origin, [], None
        if origin is None:
            return spans
        anchor = self._now()
        anchor.synchronize()
        origin_seconds = time.perf_counter() - origin.elapsed_time(anchor) / 1000
        return [Span(lane, label, origin_seconds + start, origin_seconds + end) for lane, label, start, end in spans]

    def clear(self) -> None:
        self._unread, self._read, self._origin = deque(), [], None

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
