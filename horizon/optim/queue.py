"""The threads of the CPU optimizer."""

import functools
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from horizon.optim.chunks import Job
from horizon.store import Unit
from horizon.store.disk import DISK_THREADS

_UnitPass = tuple[int, bool]
"""A unit's index, and whether this is the pass that writes only its moments."""


def _confine(cpus: Collection[int]) -> None:
    """A sandbox may refuse, which costs only speed. If this raised, the pool would drop its jobs without a word."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)


class UpdateQueue:
    """One update's jobs, taken in order by whichever worker is free, with a future for each pass over each unit."""

    def __init__(self, units: Sequence[Unit], cores: int, cpus: Collection[int] = ()) -> None:
        self._units, self._cores = units, cores
        confine = functools.partial(_confine, cpus) if cpus else None
        self._pool = ThreadPoolExecutor(cores + DISK_THREADS, "horizon-update", confine)
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        self._disk_jobs: deque[Job] = deque()
        """These have workers of their own, so some read ahead and write behind while the others compute."""
        self._jobs_left: Counter[_UnitPass] = Counter()
        self._workers: list[Future[None]] = []
        self._started_seconds = 0.0
        self.invalidated = False
        self.done: dict[_UnitPass, Future[None]] = {}
        self.spans: deque[tuple[str, str, float, float]] = deque()
        """The lane, name, start and end of each finished pass. Each starts where the last ended."""

    def start(self, jobs: list[Job]) -> None:
        """The last update must have been waited for."""
        for job in jobs:
            (self._disk_jobs if job.chunk.on_disk else self._jobs).append(job)
        self._jobs_left = Counter((job.chunk.entry.unit_index, job.part == "moments") for job in jobs)
        self.done = {key: Future() for key in self._jobs_left}
        self._started_seconds = time.perf_counter()
        queues = [self._disk_jobs] * min(DISK_THREADS, len(self._disk_jobs)) + [self._jobs] * self._cores
        self._workers = [self._pool.submit(self._work, queue) for queue in queues]

    def wait(self) -> None:
        for worker in self._workers:
            worker.result()

    def invalidate(self, error: BaseException) -> None:
        """Make every later wait raise `error`, because the store can no longer be trusted."""
        self.invalidated = True
        wait(self._workers)
        failed: Future[None] = Future()
        failed.set_exception(error)
        self._workers, self.done = [failed], {(unit.index, False): failed for unit in self._units}

    def close(self) -> None:
        self._fail(RuntimeError("the update was abandoned"))
        self._pool.shutdown()

    def _work(self, jobs: deque[Job]) -> None:
        try:
            while job := self._take(jobs):
                chunk, coefficients, held, part = job
                if part == "moments":
                    self.done[chunk.entry.unit_index, False].result()
                with chunk.operands(held) as operands:
                    chunk.rule.update(operands, coefficients, part, chunk.span.start)
                    # Inside the block, so that the upload need not wait for state to be written to the disk.
                    self._finish((chunk.entry.unit_index, part == "moments"))
        except BaseException as error:
            self._fail(error)
            raise

    def _take(self, jobs: deque[Job]) -> Job | None:
        with self._lock:
            return jobs.popleft() if jobs else None

    def _finish(self, key: _UnitPass) -> None:
        with self._lock:
            self._jobs_left[key] -= 1
            if not self._jobs_left[key] and not self.done[key].done():
                name = self._units[key[0]].name + " moments" * key[1]
                start_seconds, self._started_seconds = self._started_seconds, time.perf_counter()
                self.spans.append(("update", name, start_seconds, self._started_seconds))
                self.done[key].set_result(None)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._jobs.clear()
            self._disk_jobs.clear()
            for done in self.done.values():
                if not done.done():
                    done.set_exception(error)
