"""When each lane was busy, on the host's clock, measured without making any stream wait."""

import time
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
    """The spans of the current step. On a GPU each is a pair of CUDA events until it is collected."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.traces_work = False
        """Whether work is timed as well as waits. Only a trace needs it, and each span costs two CUDA events."""
        self._spans: list[tuple[str, str, Any, Any]] = []

    def work(self, lane: str, label: str) -> AbstractContextManager[None]:
        return self._span(lane, label) if self.traces_work else nullcontext()

    def waiting(self, cause: str) -> AbstractContextManager[None]:
        return self._span("compute", f"wait for {cause}")

    @contextmanager
    def _span(self, lane: str, label: str) -> Iterator[None]:
        """Time what the block puts on the current stream."""
        start = self._now()
        yield
        self._spans.append((lane, label, start, self._now()))

    def collect(self) -> list[Span]:
        """The spans since the last call. Every stream must be idle."""
        spans, self._spans = self._spans, []
        if not (self._on_gpu and spans):
            return [Span(*span) for span in spans]
        anchor = self._now()
        anchor.synchronize()
        now = time.perf_counter()
        return [Span(*span[:2], *(now - event.elapsed_time(anchor) / 1000 for event in span[2:])) for span in spans]

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
