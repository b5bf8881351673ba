"""Tokenising a whole data set in several processes, with a bounded number of rows in flight."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from horizon.config import TrainingArguments
from horizon.data.row import Record
from horizon.data.sources import DataSource
from horizon.errors import HorizonError
from horizon.store.machine import usable_cores

ROWS_PER_TASK = 64
ROWS_BEFORE_FORKING = 1024
"""A small data set is done before processes would have started."""
_MAX_PROCESSES = 16

Result = TypeVar("Result")
Work = Callable[[int, Record], Result]
Numbered = tuple[int, Record | None]

_job: tuple[DataSource, Work[Any]]
"""Set in each worker. It is inherited through the fork, so it need not be picklable."""


def tokenise(source: DataSource, work: Work[Result], args: TrainingArguments, *, parallel: bool) -> Iterator[Result]:
    """`work(number, record)` for each row, in order."""
    processes = args.dataset_num_proc or min(usable_cores(), _MAX_PROCESSES)
    rows: Iterator[Numbered] = enumerate(source.records())
    total = None
    if source.table is not None:
        # Each process reads a table for itself, so that images are not decoded here and sent there.
        total = len(range(len(source.table))[slice(*source.span)])
        rows = enumerate(itertools.repeat(None, total))
    in_this_process = itertools.islice(rows, ROWS_BEFORE_FORKING if parallel and processes > 1 else None)
    results = itertools.chain(_results(source, work, in_this_process), _in_workers(source, work, rows, processes))
    hidden = args.disable_tqdm or None  # None hides the bar unless there is a terminal.
    yield from tqdm(results, f"Tokenising {source.label}", total, unit=" rows", disable=hidden, delay=1, leave=False)


def _results(source: DataSource, work: Work[Result], rows: Iterable[Numbered]) -> Iterator[Result]:
    return (work(number, record or source.record(number)) for number, record in rows)


def _in_workers(source: DataSource, work: Work[Result], rows: Iterator[Numbered], processes: int) -> Iterator[Result]:
    if not (task := list(itertools.islice(rows, ROWS_PER_TASK))):
        return
    # Forked, because a new interpreter would spend ten seconds on imports, and would run the user's script again.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (source, work))
    pending: deque[Future[list[Result]]] = deque()
    try:
        while task or pending:
            while task and len(pending) < 2 * processes:
                pending.append(pool.submit(_run_task, task))
                task = list(itertools.islice(rows, ROWS_PER_TASK))
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise HorizonError("A tokenising process was killed, perhaps for memory. Lower dataset_num_proc.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(source: DataSource, work: Work[Any]) -> None:
    global _job
    _job = source, work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Thread pools do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_task(rows: list[Numbered]) -> list[Any]:
    return list(_results(*_job, rows))
