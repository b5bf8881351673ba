"""What the user sees of a run: notes, metrics, and progress as a bar or as plain lines. All go to standard error."""

import logging
import math
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

logger = logging.getLogger(__name__)

# Without a terminal, a run that logs rarely still shows that it is alive this often.
QUIET_SECONDS = 30

_DETAILS = (
    *("_seconds", "_bytes", "_seen"),
    *(
        "/std",
        "/max",
        "/min_length",
        "/max_length",
        "_terminated_length",
        "/low_min",
        "/high_max",
        "/low_mean",
        "/high_mean",
    ),
)
"""Metrics with these endings go to the history and the integrations. A line has no room for them."""


def printable(text: str) -> str:
    """Messages quote the user's data, which must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The record goes on to the root logger, where a program of the user's may print it already.
        for handler in logging.getLogger().handlers:
            if getattr(handler, "stream", None) in (sys.stdout, sys.stderr) and handler.level <= record.levelno:
                return
        try:
            text = printable(self.format(record))
            # Looked up each time: the progress bar replaces sys.stderr, to keep lines above itself.
            sys.stderr.write(f"Warning: {text}\n" if record.levelno == logging.WARNING else f"{text}\n")
            sys.stderr.flush()
        except Exception:
            # A closed terminal or pipe must not end the run.
            self.handleError(record)


def setup_logging() -> None:
    """Print the notes of the `horizon` logger. A level that the user has set on it is kept."""
    package = logging.getLogger("horizon")
    if not any(isinstance(handler, _Notes) for handler in package.handlers):
        package.addHandler(_Notes())
        if package.level == logging.NOTSET:
            package.setLevel(logging.INFO)


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def show_metrics(step: int, max_steps: int, metrics: Mapping[str, Any], suffix: str = "") -> None:
    parts = [f"step {step}/{max_steps}"] if max_steps else []
    parts += [f"{name} {_number(value)}" for name, value in metrics.items() if not name.endswith(_DETAILS)]
    logger.info("%s", "  ".join([*parts, suffix]).rstrip())


def show_samples(samples: Iterable[Mapping[str, Any]]) -> None:
    """Texts are quoted and escaped, so that no reply can drive the terminal or pass for a line of Horizon's."""
    for sample in samples:
        values = {name: repr(value) if isinstance(value, str) else _number(value) for name, value in sample.items()}
        logger.info("  %s", "  ".join(f"{repr(name)[1:-1]} {value}" for name, value in values.items()))


class Display:
    """The progress of one call of `train`."""

    def __init__(self, step: int, max_steps: int, plain: bool) -> None:
        self.step, self._max_steps = step, max_steps
        self._start = (step, time.monotonic())
        self._warm = False
        self._last_line_seconds = -math.inf
        self._outlook = ""
        self._bar = None
        console = Console(file=sys.stderr)
        if console.is_interactive and not plain:
            self._bar = Progress(
                TextColumn("{task.completed}/{task.total}"),
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False),
                console=console,
                refresh_per_second=2,
                # Output that the user sends to a file stays there.
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("", total=max_steps, completed=step)
            self._bar.start()

    def advance(self, loss: float, tokens_per_second: float, host_bytes: int, gpu_bytes: int, will_log: bool) -> None:
        self.step += 1
        now = time.monotonic()
        seconds_per_step = (now - self._start[1]) / (self.step - self._start[0])
        if not self._warm:
            # The first step also compiles kernels, so later estimates leave it out.
            self._start, self._warm = (self.step, now), True
        left = timedelta(seconds=round(seconds_per_step * max(self._max_steps - self.step, 0)))
        gpu = f"  GPU {gpu_bytes / 2**30:.1f} GiB" if gpu_bytes else ""
        self._outlook = f"host {host_bytes / 2**30:.1f} GiB{gpu}  {left} left"
        status = f"loss {loss:.4g}  {tokens_per_second:,.0f} tokens/s  {self._outlook}"
        if self._bar is not None:
            self._bar.update(self._task, completed=self.step, description=status)
        elif not will_log and now - self._last_line_seconds >= QUIET_SECONDS:
            self._last_line_seconds = now
            show_metrics(self.step, self._max_steps, {}, status)

    def show(self, step: int, metrics: Mapping[str, Any]) -> None:
        stands_for_progress = self._bar is None and "loss" in metrics
        if stands_for_progress:
            self._last_line_seconds = time.monotonic()
        show_metrics(step, self._max_steps, metrics, self._outlook if stands_for_progress else "")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):  # The terminal may have been closed.
                self._bar.stop()
