"""Turns SIGTERM, SIGHUP and a first Ctrl-C into a request that the step loop honours when it can save."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self


class StopRequests:
    """A context manager that catches those signals. `signal` is the number of the first to arrive, or None."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._interrupted = False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python lets only the main thread set handlers.
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM, signal.SIGINT]
            # nohup ignores SIGHUP, and a program that handles it has another use for it.
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            # None stands for a handler that was set outside Python, and cannot be set again.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked worker inherits this handler, and its pool ends it with SIGTERM.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self.signal = self.signal or number
        message = "Stopping: this step will finish and be saved."
        if number == signal.SIGINT:
            message += " Press Ctrl-C again to quit at once, without saving."
        # The signal may have arrived inside a write to sys.stderr, which is not reentrant.
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())
