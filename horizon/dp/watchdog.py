"""Noticing that a rank has died, failed or hung, and ending the run with its name.

Note [Who is waited for]
Each rank counts the collectives that it has entered in each group, and posts the counts in its heartbeat. A rank
that has waited a while compares them with its own: those that are behind are the ones it waits for. The first rank to
find a reason to abort posts that too, so that all name the same rank, and not a neighbour that left because of it.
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
from typing import NamedTuple

import psutil
import torch.distributed as dist

from horizon.dp.followers import Followers
from horizon.dp.launch import RankInfo
from horizon.errors import HorizonError

_BEAT_SECONDS = 0.25
_SETTLE_SECONDS = 1.0
"""A shorter wait is not looked into, since what the others have posted may be a beat old."""
_SILENCE_SECONDS = 4.0
"""After a connection has broken, a rank that posts nothing for this long is the one that is gone."""
_GRACE_SECONDS = 2.0
"""How long a rank has to raise the error before it must exit. One that waits for a GPU or a hung rank never will."""
_CALLER_GRACE_SECONDS = 15.0
"""The same for the user's own process, which may be a notebook, once it has ended the ranks that it started."""
_ABORT_KEY = "abort"
_RESUME = "resume_from_checkpoint: true continues from the last checkpoint"
_NAME_INTERFACE = (
    "The ranks could not connect: on each host, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network "
    "interface that reaches the others"
)


class _Wait(NamedTuple):
    """A collective that this rank is in."""

    members: Sequence[int]
    since_seconds: float


class _Heartbeat(NamedTuple):
    """What a rank posts for the others, several times a second."""

    beat: int
    entered: dict[str, int]
    """How many collectives it has entered, in each group."""
    excused: bool = False
    failed_at: int = -1
    """If it has raised an exception, how many collectives it had entered in the group of all ranks."""
    failure: str | None = None

    def cause(self, rank: int, otherwise: str = "") -> str:
        """A rank's own account of its end is better than what can be seen from outside."""
        return f"Rank {rank} {otherwise}" if self.failure is None else f"Rank {rank} failed ({self.failure})"


class Watchdog:
    """A thread on each rank that ends the run if another has died, failed or hung. See Note [Who is waited for]."""

    def __init__(self, info: RankInfo, followers: Followers | None, timeout_seconds: float) -> None:
        self._info, self._followers, self.timeout_seconds = info, followers, timeout_seconds
        self.neighbours: dict[int, psutil.Process] = {}
        """The other ranks of this host."""
        self.abort_reason: str | None = None
        self.running = False
        """While set, no other rank has a reason to exit."""
        self.excused = False
        """While set, this rank does something that the others must wait for however long it takes."""
        self._entered: Counter[str] = Counter()
        self._waits: dict[str, _Wait] = {}
        self._failure: tuple[int, str | None] = -1, None
        """The last two fields of the heartbeat, in one attribute so that they change together."""
        self._broken: tuple[str, float] | None = None
        """The first error that a collective raised, and when."""
        self._last_beats: dict[int, int] = {}
        self._heard_at_seconds: dict[int, float] = {}
        """When each rank's beat was last seen to change."""
        self._excused_at_seconds = 0.0
        """When another rank was last heard to be excused. Time-outs count from then."""
        self._beats, self._store_gone, self._leaving, self._advice = 0, False, False, _RESUME
        self._closed, self._aborted = threading.Event(), threading.Event()
        self._post()
        self._thread = threading.Thread(target=self._supervise, name="horizon-watchdog", daemon=True)
        self._thread.start()
        # A daemon thread that returns from torch into a finished interpreter aborts the process.
        atexit.register(self.close)

    @contextmanager
    def waiting(self, group: str, members: Sequence[int]) -> Iterator[None]:
        """Wraps each collective. If it fails, the error names the rank that is the cause."""
        if self.abort_reason or self._closed.is_set():
            raise HorizonError(self.abort_reason or "This trainer's ranks were closed: make a new Trainer")
        self._entered[group] += 1
        self._waits[group] = _Wait(members, time.monotonic())
        try:
            yield
        except RuntimeError as error:
            text = _text_of(error)
            self._broken = self._broken or (text, time.monotonic())
            self._aborted.wait(2 * _SILENCE_SECONDS)
            reason = self.abort_reason or self._with_advice(f"The ranks lost contact ({self._broken[0]})")
            if isinstance(error, dist.DistBackendError) and text not in reason:
                reason += f". On rank {self._info.rank}: {text}"
            raise HorizonError(reason) from error
        finally:
            del self._waits[group]

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Wraps the ranks' first connections. All have started by then, so a failure is most likely the network's."""
        self._advice = _NAME_INTERFACE
        yield
        self._advice = _RESUME

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Wraps closing the groups, and closes this. A rank that hangs there after a failure prints it and exits."""
        self._leaving = True
        if not self.abort_reason:
            self.close()
        try:
            yield
        finally:
            self._leaving = False
            self.close()

    def wait_for_all_ranks(self) -> None:
        """Return once every rank has started. Gloo's own wait for one that never comes could not be interrupted."""
        store, ranks = self._info.heartbeats, range(self._info.size)
        store.set(f"here/{self._info.rank}", "")
        with self.waiting("start", ranks):
            while not store.check([f"here/{rank}" for rank in ranks]):
                if self._aborted.wait(0.02):
                    raise HorizonError(self.abort_reason)

    def report(self, error: BaseException) -> None:
        """Tell the ranks that will wait for this one why it does not come."""
        kind = "" if isinstance(error, HorizonError) else type(error).__name__
        text = ": ".join(filter(None, [kind, _text_of(error)]))
        self._failure = self._entered["all"], "".join(c if c.isprintable() else " " for c in text)
        with suppress(dist.DistError):
            self._post()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_GRACE_SECONDS)

    def _post(self) -> None:
        self._beats += 1
        heartbeat = _Heartbeat(self._beats, dict(self._entered), self.excused, *self._failure)
        self._info.heartbeats.set(f"heartbeat/{self._info.rank}", json.dumps(heartbeat))

    def _supervise(self) -> None:
        while not self.abort_reason:
            if self._closed.wait(_BEAT_SECONDS):
                return
            self.abort_reason = self._find_abort_reason()
        self._aborted.set()
        if self._followers:
            self._followers.close()
        free_at_seconds = time.monotonic()
        while (busy := self.running or self._waits or self._leaving) or not self._closed.is_set():
            grace = _CALLER_GRACE_SECONDS if self._followers or self._leaving else _GRACE_SECONDS
            if not busy:
                free_at_seconds = time.monotonic()
            elif time.monotonic() - free_at_seconds > grace:
                with suppress(OSError):
                    os.write(2, f"Error: {self.abort_reason}\n".encode())
                os._exit(1)
            time.sleep(_BEAT_SECONDS)

    def _find_abort_reason(self) -> str | None:
        store, now = self._info.heartbeats, time.monotonic()
        waits = {
            group: wait for group, wait in self._waits.copy().items() if now - wait.since_seconds > _SETTLE_SECONDS
        }
        needs_all = bool(self.running or waits or self._broken)
        try:
            if not self._store_gone:
                self._post()
                if store.check([_ABORT_KEY]):
                    return store.get(_ABORT_KEY).decode()
                cause = (needs_all and self._dead_rank()) or self._stuck_rank(waits, now) or self._silent_rank(now)
                return cause and store.compare_set(_ABORT_KEY, "", self._with_advice(cause)).decode()
        except dist.DistError:
            self._store_gone = True  # It is not tried again, since torch prints a stack for each failure.
        if not needs_all:
            return None
        gone = next((rank for rank in self.neighbours if self._exit_of(rank)), None)
        return self._with_advice("Rank 0 or its launcher is gone" if gone is None else f"Rank {gone} has died")

    def _heartbeat_of(self, rank: int) -> _Heartbeat:
        key, store = f"heartbeat/{rank}", self._info.heartbeats
        heartbeat = _Heartbeat(*json.loads(store.get(key))) if store.check([key]) else _Heartbeat(0, {})
        if self._last_beats.get(rank) != heartbeat.beat:
            self._last_beats[rank], self._heard_at_seconds[rank] = heartbeat.beat, time.monotonic()
        return heartbeat

    def _exit_of(self, rank: int) -> str | None:
        if self._followers:
            return self._followers.exit_of(rank)
        with suppress(psutil.NoSuchProcess):
            process = self.neighbours[rank]
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return None
        return "has died"

    def _dead_rank(self) -> str | None:
        for rank in range(1, self._info.size) if self._followers else list(self.neighbours):
            if how := self._exit_of(rank):
                return self._heartbeat_of(rank).cause(rank, how)
        return None

    def _stuck_rank(self, waits: dict[str, _Wait], now: float) -> str | None:
        """Describe a rank that this one waits for in vain, because it has raised an exception or timed out."""
        heartbeats = {rank: self._heartbeat_of(rank) for members, _ in waits.values() for rank in members}
        for rank, heartbeat in heartbeats.items():
            # If this rank raised at the same point, as all do for a refusal, both can go on: that is no reason to end.
            if heartbeat.failed_at > self._failure[0]:
                return heartbeat.cause(rank)
            if heartbeat.excused and rank != self._info.rank:
                self._excused_at_seconds = max(self._excused_at_seconds, self._heard_at_seconds[rank])
        for group, (members, since) in waits.items():
            if now - max(since, self._excused_at_seconds) > self.timeout_seconds:
                behind = [rank for rank in members if heartbeats[rank].entered.get(group, 0) < self._entered[group]]
                others = [rank for rank in members if rank != self._info.rank]
                # A rank that is behind may only be waiting, in another group, for one that is frozen.
                frozen = [rank for rank in others if now - self._heard_at_seconds[rank] > _SETTLE_SECONDS]
                rank = (frozen or behind or others)[0]
                if rank in self.neighbours and frozen:
                    with suppress(psutil.Error):
                        self.neighbours[rank].send_signal(signal.SIGKILL)  # It cannot end itself.
                return f"Rank {rank} has not responded for {self.timeout_seconds:g} s (ddp_timeout)"
        return None

    def _silent_rank(self, now: float) -> str | None:
        """After a collective has failed, describe the rank whose heartbeat has stopped."""
        if not self._broken:
            return None
        for rank in range(self._info.size):
            heartbeat = self._heartbeat_of(rank)
            if now - self._heard_at_seconds[rank] > _SILENCE_SECONDS:
                return heartbeat.cause(rank, "has died or cannot be reached")
        if now - self._broken[1] > 1.5 * _SILENCE_SECONDS:
            return f"Rank {self._info.rank} lost contact with the others ({self._broken[0]})"
        return None

    def _with_advice(self, cause: str) -> str:
        return f"{cause}, so the run has ended. {self._advice}"


def _text_of(error: BaseException) -> str:
    """An error's first line, or all of NCCL's, which gives the cause last. Torch may have added a C++ stack."""
    end = "\nException raised from" if isinstance(error, dist.DistBackendError) else "\n"
    return " ".join(str(error).partition(end)[0].split())[:1000]
