"""The three streams of a step. On the CPU back end they are threads, and as asynchronous as CUDA's."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from horizon.stream.timeline import Timeline

Mark = Future[Any]
"""A point in a stream's work. On a GPU it resolves to a CUDA event once that work is queued, else to None once done."""


class NonBlocking(functools.partial[object]):
    """A job that only queues work on the GPU, such as a copy of pinned memory, and so needs no thread of its own."""


class Stream:
    """A queue of jobs that one thread does in order, on its own CUDA stream if there is a GPU.

    The thread lets a job wait on the host, for an update or a copy through pageable memory, without holding up the
    kernels. After a failure every later job fails with the same exception, so no error is lost and no wait hangs.
    """

    def __init__(self, name: str, device: torch.device, timeline: Timeline, synchronous: bool) -> None:
        self.name, self._timeline, self._synchronous = name, timeline, synchronous
        self._cuda = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._compute: Any = torch.cuda.default_stream(device) if self._cuda else None
        self._thread = ThreadPoolExecutor(1, f"horizon-{name}")
        self._failure: BaseException | None = None
        self._last = finished()

    def submit(self, label: str, work: Callable[[], object], *after: Mark) -> Mark:
        """Queue `work` behind the marks in `after`. The mark that is returned follows it."""
        if self._cuda and isinstance(work, NonBlocking) and all(mark.done() for mark in (self._last, *after)):
            # Done on the caller's thread. Waking ours would cost more than the job, as both would contend for the GIL.
            try:
                mark = finished(self._execute(label, work, after))
            finally:
                torch.cuda.set_stream(self._compute)
        else:
            mark = self._last = self._thread.submit(self._execute, label, work, after)
        if self._synchronous and (event := mark.result()):
            event.synchronize()
        return mark

    def _execute(self, label: str, work: Callable[[], object], after: tuple[Mark, ...]) -> Any:
        if self._failure is not None:
            raise self._failure
        try:
            if self._cuda:
                torch.cuda.set_stream(self._cuda)
            for mark in after:
                if event := mark.result():
                    event.wait(self._cuda)
            with self._timeline.work(self.name, label):
                work()
            return self._cuda.record_event() if self._cuda else None
        except BaseException as error:
            self._failure = error
            raise

    def settle(self) -> None:
        """Wait for all work so far, whether or not it failed."""
        self._thread.submit(lambda: None).result()
        if self._cuda:
            self._cuda.synchronize()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class ComputeStream:
    """The stream that the model runs on: the device's default one. Its other work goes through `submit`."""

    def __init__(self, device: torch.device, timeline: Timeline, synchronous: bool) -> None:
        self._thread = Stream("compute", device, timeline, synchronous) if device.type == "cpu" else None
        self._cuda: Any = torch.cuda.default_stream(device) if device.type == "cuda" else None
        self._timeline, self._synchronous = timeline, synchronous

    def submit(self, label: str, work: Callable[[], object]) -> Mark:
        """Queue `work`. The mark that is returned follows it, and all that the model has run so far."""
        if self._thread:
            return self._thread.submit(label, work)
        work()
        mark = finished(self._cuda.record_event())
        if self._synchronous:
            mark.result().synchronize()
        return mark

    def mark(self) -> Mark:
        return self.submit("mark", lambda: None)

    def wait(self, cause: str, *marks: Mark) -> None:
        """Make all later work on this stream wait for `marks`. The timeline records any delay under `cause`."""
        for mark in marks:
            if not mark.done() or (mark.result() and not mark.result().query()):
                with self._timeline.waiting(cause):
                    if event := mark.result():
                        event.wait(self._cuda)

    def finish(self) -> None:
        """Return once all work so far is done, or raise what stopped it."""
        if event := self.mark().result():
            event.synchronize()

    def settle(self) -> None:
        if self._thread:
            self._thread.settle()
        else:
            self._cuda.synchronize()

    def close(self) -> None:
        if self._thread:
            self._thread.close()


def finished(event: Any = None) -> Mark:
    """A mark for work that has been issued already."""
    mark: Mark = Future()
    mark.set_result(event)
    return mark


class Streams:
    """All the streams of one engine, and their timeline.

    With `synchronous`, each job ends before the next begins: slow, and free of races by construction.
    """

    def __init__(self, device: torch.device, *, synchronous: bool = False) -> None:
        self.device, self._synchronous = device, synchronous
        self.timeline = Timeline(device)
        self.compute = ComputeStream(device, self.timeline, synchronous)
        self.upload = Stream("upload", device, self.timeline, synchronous)
        """Brings the next unit's weights while this one runs."""
        self.drain = Stream("drain", device, self.timeline, synchronous)
        """Copies the previous unit's gradient to the host. PCIe carries both directions at once, hence two streams."""
        self._all: list[ComputeStream | Stream] = [self.compute, self.upload, self.drain]

    def add(self, name: str) -> Stream:
        """Another stream, for the transport of several ranks."""
        stream = Stream(name, self.device, self.timeline, self._synchronous)
        self._all.append(stream)
        return stream

    def settle(self) -> None:
        for stream in self._all:
            stream.settle()

    def close(self) -> None:
        for stream in self._all:
            stream.close()
