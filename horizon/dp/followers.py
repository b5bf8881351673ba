"""The ranks that `num_processes` starts. The calling process is rank 0, and they repeat its calls to the trainer.

They are fresh interpreters that do not import the user's script, so it needs no `__main__` guard and may be a notebook.
Torch's elastic multiprocessing would take over that script's signal handlers, and has no pipe to send the calls on.
"""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch.distributed as dist

from horizon.dp.key_values import LocalKeyValues, RemoteKeyValues
from horizon.dp.launch import RENDEZVOUS_TIMEOUT, RankInfo
from horizon.errors import HorizonError, UsageError
from horizon.store.machine import usable_cores

_ORPHAN_SECONDS = 15

follower_identity: list[tuple[RankInfo, Callable[[bytes], None]]] = []
"""How `follow` gives `join` this rank, and a way to make rank 0's calls. The trainer's arguments are public."""


class Followers:
    """The child processes of rank 0. Each runs `python -c program`, which must call `follow`."""

    def __init__(self, size: int, program: str, arguments: dict[str, Any]) -> None:
        message = pickled(arguments)
        # See Note [Only each other]. The file stays open for good: torch opens it by number until the store is freed.
        file, secret, heartbeats = os.memfd_create("rendezvous"), secrets.token_bytes(32), LocalKeyValues()
        self.leader = RankInfo(_rendezvous(file), heartbeats, 0, size, size, secret)
        """This process's own."""
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // size))}
        environment = threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._processes: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(1, size):
                ours, theirs = Pipe()
                threading.Thread(target=heartbeats.serve, args=(ours,), name="horizon-heartbeats", daemon=True).start()
                with theirs:
                    numbers = file, theirs.fileno(), rank, size, os.getpid()
                    # In its own session, so that Ctrl-C reaches rank 0 alone, and so that it ends with its children.
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-c", program, *map(str, numbers)],
                        stdin=subprocess.PIPE,
                        env=environment,
                        start_new_session=True,
                        pass_fds=numbers[:2],
                    )
                self._processes.append(process)
            self.send(secret)
            self.send(message)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Kill and reap them. They hold nothing that needs saving."""
        processes, self._processes = self._processes, []
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            # Leaving the block closes its pipe and reaps it.
            with suppress(BrokenPipeError), process:
                pass

    def send(self, message: bytes) -> None:
        for process in self._processes:
            # The watchdog finds out what became of a rank that no longer reads.
            with suppress(BrokenPipeError):
                assert process.stdin is not None
                pickle.dump(message, process.stdin)
                process.stdin.flush()

    def exit_of(self, rank: int) -> str | None:
        """How a rank ended, or None while it runs."""
        status = self._processes[rank - 1].poll()
        if status is None:
            return None
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def follow(trainer_class: Callable[..., Any]) -> None:
    """Build a trainer from rank 0's arguments, and make rank 0's calls on it until rank 0 closes or dies."""
    import dill

    file, socket, rank, size, leader_pid = map(int, sys.argv[1:])
    threading.Thread(target=_exit_when_orphaned, args=(leader_pid,), daemon=True).start()
    # A scheduler signals every process of a job, and rank 0 must be able to finish its save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = 1

    def execute(message: bytes) -> None:
        method, arguments = dill.loads(message)
        getattr(trainer, method)(*arguments)

    try:
        secret = pickle.load(sys.stdin.buffer)
        arguments = dill.loads(pickle.load(sys.stdin.buffer))
        heartbeats = RemoteKeyValues(Connection(socket))
        follower_identity.append((RankInfo(_rendezvous(file), heartbeats, rank, size, size, secret), execute))
        trainer = trainer_class(**arguments)
        while True:
            message = pickle.load(sys.stdin.buffer)
            try:
                execute(message)
            except HorizonError as error:
                if os.getppid() != leader_pid:
                    print(f"Error: {error}", file=sys.stderr)
                    raise
            except (SystemExit, KeyboardInterrupt):
                pass  # Rank 0 raises the same, and its caller may go on.
    except EOFError:
        status = 0
    except HorizonError:
        pass  # Rank 0 reports it.
    except BaseException:
        traceback.print_exc()
    # Nothing here needs saving, and an orderly exit would wait for threads that wait for other ranks.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _rendezvous(descriptor: int) -> dist.Store:
    store = dist.FileStore(f"/proc/self/fd/{descriptor}", -1)
    store.set_timeout(RENDEZVOUS_TIMEOUT)
    return store


def _exit_when_orphaned(leader_pid: int) -> None:
    """Exit if rank 0 dies before the ranks have met. If it dies later, the delay lets the watchdog name it first."""
    while os.getppid() == leader_pid:
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def pickled(value: Any) -> bytes:
    import dill  # Here, so that a run of one rank does not load it.

    try:
        return dill.dumps(value, recurse=True)
    except (TypeError, ValueError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"num_processes sends the data and your functions to the other ranks, and cannot ({error}): "
            "pass ones that can be pickled, or start the script with torchrun"
        ) from error
