"""Noticing that a rank has died, failed or hung, and ending the run with its name.

Note [Who is waited for]
Each rank counts the collectives that it has entered in each group, and posts the counts on the board. A rank that
has waited a while compares them with its own: those that are behind are the ones it waits for. The first rank to reach
a verdict posts that too, so that all name the same rank, and not the neighbour that left because of it.
"""

import atexit
import json
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import psutil
import torch.distributed as dist

from horizon.dp.launch import Seat
from horizon.errors import HorizonError

_BEAT_SECONDS = 0.25
_SETTLE_SECONDS = 1.0
"""A shorter wait is not looked into, since what the others have posted may be a beat old."""
_SILENCE_SECONDS = 4.0
"""After a connection has broken, a rank that posts nothing for this long is the one that is gone."""
_GRACE_SECONDS = 2.0
"""How long a rank has to raise the verdict. One that waits for a GPU or a hung rank never will."""
_CALLER_GRACE_SECONDS = 15.0
"""The same for the user's own process, which may be a notebook, once it has ended the ranks that it started."""
_VERDICT = "verdict"


class _Wait(NamedTuple):
    members: Sequence[int]
    since_seconds: float


class _Failure(NamedTuple):
    collectives: int
    """How many the rank had entered in the group of all ranks."""
    text: str


@dataclass(frozen=True)
class _Pulse:
    """What a rank posts on the board."""

    beat: int = 0
    entered: dict[str, int] = field(default_factory=dict)
    excused: bool = False
    failure: _Failure | None = None

    @staticmethod
    def parse(posted: bytes) -> "_Pulse":
        fields = json.loads(posted)
        return _Pulse(**fields | {"failure": fields["failure"] and _Failure(*fields["failure"])})

    def cause(self, rank: int, otherwise: str = "") -> str:
        """A rank's own account of its end is better than what can be seen from outside."""
        return f"Rank {rank} failed ({self.failure.text})" if self.failure else f"Rank {rank} {otherwise}"


class Watch:
    """See Note [Who is waited for]."""

    def __init__(self, seat: Seat, timeout_seconds: float) -> None:
        self._seat, self.timeout_seconds = seat, timeout_seconds
        self.neighbours: dict[int, psutil.Process] = {}
        """The other ranks of this host."""
        self.verdict: str | None = None
        self.running = False
        """While set, no other rank has a reason to exit."""
        self.excused = False
        """While set, this rank does something that the others must wait for however long it takes."""
        self._entered: Counter[str] = Counter()
        self._waits: dict[str, _Wait] = {}
        self._failure: _Failure | None = None
        self._broken: tuple[str, float] | None = None
        """The first error that a collective raised, and when."""
        self._last_beats: dict[int, int] = {}
        self._heard_at_seconds: dict[int, float] = {}
        """When each rank's beat was last seen to change."""
        self._excused_at_seconds = 0.0
        """When another rank was last heard to be excused. Time-outs count from then."""
        self._beats, self._board_gone = 0, False
        self._closed, self._decided = threading.Event(), threading.Event()
        self._post()
        self._thread = threading.Thread(target=self._run, name="horizon-watch", daemon=True)
        self._thread.start()
        # A daemon thread that returns from torch into a finished interpreter aborts the process.
        atexit.register(self.close)

    @contextmanager
    def waiting(self, group: str, members: Sequence[int]) -> Iterator[None]:
        """Around each collective. If it fails, the error names the rank that is the cause."""
        if self.verdict or self._closed.is_set():
            raise HorizonError(self.verdict or "This trainer's ranks were closed: make a new Trainer")
        self._entered[group] += 1
        self._waits[group] = _Wait(members, time.monotonic())
        try:
            yield
        except RuntimeError as error:
            self._broken = self._broken or (str(error).partition("\n")[0], time.monotonic())
            self._decided.wait(2 * _SILENCE_SECONDS)
            raise HorizonError(self.verdict or f"The ranks lost contact: {self._broken[0]}") from error
        finally:
            del self._waits[group]

    def pause(self) -> None:
        """Between two looks at the board."""
        if self._decided.wait(0.02):
            raise HorizonError(self.verdict)

    def report(self, error: BaseException) -> None:
        """Tell the ranks that will wait for this one why it does not come."""
        kind = "" if isinstance(error, HorizonError) else type(error).__name__
        text = ": ".join(filter(None, [kind, str(error).partition("\n")[0][:500]]))
        self._failure = _Failure(self._entered["all"], "".join(c if c.isprintable() else " " for c in text))
        with suppress(dist.DistError):
            self._post()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_GRACE_SECONDS)

    def _post(self) -> None:
        self._beats += 1
        pulse = _Pulse(self._beats, dict(self._entered), self.excused, self._failure)
        self._seat.board.set(f"pulse/{self._seat.rank}", json.dumps(asdict(pulse)))

    def _run(self) -> None:
        while not self.verdict:
            if self._closed.wait(_BEAT_SECONDS):
                return
            self.verdict = self._look()
        self._decided.set()
        if self._seat.followers:
            self._seat.followers.close()
        deadline = time.monotonic() + (_CALLER_GRACE_SECONDS if self._seat.followers else _GRACE_SECONDS)
        while self.running or self._waits:
            if time.monotonic() > deadline:
                with suppress(OSError):
                    os.write(2, f"Error: {self.verdict}\n".encode())
                os._exit(1)
            time.sleep(_BEAT_SECONDS)

    def _look(self) -> str | None:
        board, now = self._seat.board, time.monotonic()
        waits = {
            group: wait for group, wait in self._waits.copy().items() if now - wait.since_seconds > _SETTLE_SECONDS
        }
        needs_all = bool(self.running or waits or self._broken)
        try:
            if not self._board_gone:
                self._post()
                if board.check([_VERDICT]):
                    return board.get(_VERDICT).decode()
                cause = (needs_all and self._death()) or self._laggard(waits, now) or self._silence(now)
                return cause and board.compare_set(_VERDICT, "", _with_advice(cause)).decode()
        except dist.DistError:
            self._board_gone = True  # Torch prints a stack for each attempt, so there is no other.
        if not needs_all:
            return None
        gone = next((rank for rank in self.neighbours if self._exit_of(rank)), None)
        return _with_advice("Rank 0 or its launcher is gone" if gone is None else f"Rank {gone} has died")

    def _pulse(self, rank: int) -> _Pulse:
        key, board = f"pulse/{rank}", self._seat.board
        pulse = _Pulse.parse(board.get(key)) if board.check([key]) else _Pulse()
        if self._last_beats.get(rank) != pulse.beat:
            self._last_beats[rank], self._heard_at_seconds[rank] = pulse.beat, time.monotonic()
        return pulse

    def _exit_of(self, rank: int) -> str | None:
        if self._seat.followers:
            return self._seat.followers.exit_of(rank)
        with suppress(psutil.NoSuchProcess):
            process = self.neighbours[rank]
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return None
        return "has died"

    def _death(self) -> str | None:
        for rank in range(1, self._seat.size) if self._seat.followers else list(self.neighbours):
            if how := self._exit_of(rank):
                return self._pulse(rank).cause(rank, how)
        return None

    def _laggard(self, waits: dict[str, _Wait], now: float) -> str | None:
        pulses = {rank: self._pulse(rank) for members, _ in waits.values() for rank in members}
        for rank, pulse in pulses.items():
            # A failure that this rank shared is not one that it waits in vain behind.
            if pulse.failure and pulse.failure.collectives > (self._failure.collectives if self._failure else -1):
                return pulse.cause(rank)
            if pulse.excused and rank != self._seat.rank:
                self._excused_at_seconds = max(self._excused_at_seconds, self._heard_at_seconds[rank])
        for group, (members, since) in waits.items():
            if now - max(since, self._excused_at_seconds) > self.timeout_seconds:
                behind = [rank for rank in members if pulses[rank].entered.get(group, 0) < self._entered[group]]
                others = [rank for rank in members if rank != self._seat.rank]
                # A rank that is behind may only be waiting, in another group, for one that is frozen.
                frozen = [rank for rank in others if now - self._heard_at_seconds[rank] > _SETTLE_SECONDS]
                rank = (frozen or behind or others)[0]
                if rank in self.neighbours and frozen:
                    with suppress(psutil.Error):
                        self.neighbours[rank].send_signal(signal.SIGKILL)  # It cannot end itself.
                return f"Rank {rank} has not responded for {self.timeout_seconds:g} s (ddp_timeout)"
        return None

    def _silence(self, now: float) -> str | None:
        if not self._broken:
            return None
        for rank in range(self._seat.size):
            pulse = self._pulse(rank)
            if now - self._heard_at_seconds[rank] > _SILENCE_SECONDS:
                return pulse.cause(rank, "has died or cannot be reached")
        if now - self._broken[1] > 1.5 * _SILENCE_SECONDS:
            return f"Rank {self._seat.rank} lost contact with the others ({self._broken[0]})"
        return None


def _with_advice(cause: str) -> str:
    return f"{cause}, so the run has ended. resume_from_checkpoint: true continues from the last checkpoint"
