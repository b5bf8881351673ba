"""The ranks that `num_processes` starts. The calling process is rank 0, and they repeat its calls to the trainer.

They are fresh interpreters that do not import the user's script, so it needs no `__main__` guard and may be a notebook.
Torch's elastic multiprocessing would take over that script's signal handlers, and has no pipe to send the calls on.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from horizon.dp.launch import LOOPBACK, RENDEZVOUS_TIMEOUT, RankInfo
from horizon.errors import HorizonError, UsageError
from horizon.store.machine import usable_cores

_ORPHAN_SECONDS = 15

follower_identity: list[tuple[RankInfo, Callable[[bytes], None]]] = []
"""How `follow` gives `join` this rank, and a way to make rank 0's calls. The trainer's arguments are public."""


class Followers:
    """The child processes of rank 0. Each runs `python -c program`, which must call `follow`."""

    def __init__(self, size: int, program: str, arguments: dict[str, Any]) -> None:
        message = pickled(arguments)
        # Left to itself, the rendezvous store would listen on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        rendezvous = dist.TCPStore(
            LOOPBACK, port, None, True, RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // size))}
        environment = threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # In sessions of their own, so that Ctrl-C reaches rank 0 alone, and so that each ends with its own children.
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(port), str(rank), str(size), str(os.getpid())],
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            for rank in range(1, size)
        ]
        self.leader = RankInfo(rendezvous, 0, size, size)
        """This process's own."""
        try:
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

    port, rank, size, leader_pid = map(int, sys.argv[1:])
    threading.Thread(target=_exit_when_orphaned, args=(leader_pid,), daemon=True).start()
    # A scheduler signals every process of a job, and rank 0 must be able to finish its save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = 1

    def execute(message: bytes) -> None:
        method, arguments = dill.loads(message)
        getattr(trainer, method)(*arguments)

    try:
        arguments = dill.loads(pickle.load(sys.stdin.buffer))
        rendezvous = dist.TCPStore(LOOPBACK, port, timeout=RENDEZVOUS_TIMEOUT)
        follower_identity.append((RankInfo(rendezvous, rank, size, size), execute))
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
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"num_processes sends the data and the collator to the other ranks, and cannot ({error}): "
            "pass ones that can be pickled, or start the script with torchrun"
        ) from error
