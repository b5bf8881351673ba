"""Groups of real ranks, forked from a process that has paid for the imports, with torchrun's environment."""

import gc
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from horizon import HorizonError

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    statuses: list
    results: list
    outputs: list
    folder: Path
    """The ranks' working directory."""


class Forks:
    """The test's side."""

    def __init__(self, folder):
        self._folder, self._server = folder, None

    def _start(self, *arguments, **options):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "tests.dp.forks", *arguments]
        return subprocess.Popen(command, cwd=ROOT, env=environment, **options)

    def _forked(self, request):
        self._server = self._server or self._start(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def _fresh(self, request, size, limit_seconds):
        processes = [self._start(json.dumps(request), str(rank)) for rank in range(size)]
        try:
            return [process.wait(limit_seconds) for process in processes]
        finally:
            for process in processes:
                process.kill()

    def run(self, function, size, *arguments, hosts=1, limit_seconds=200, fresh=False):
        """`fresh` is for CUDA, which cannot be relied on after a fork."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "call").write_bytes(pickle.dumps(arguments))
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        rendezvous = dist.TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        request = [function.__module__, function.__name__, str(folder), size, hosts, port, limit_seconds]
        statuses = self._fresh(request, size, limit_seconds) if fresh else self._forked(request)
        del rendezvous
        paths = [folder / f"result{rank}" for rank in range(size)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        return Outcome(statuses, results, [(folder / f"output{rank}").read_text() for rank in range(size)], folder)

    def results(self, function, size, *arguments, **options):
        outcome = self.run(function, size, *arguments, **options)
        assert outcome.statuses == [0] * size, "\n".join(output[-3000:] for output in outcome.outputs)
        return outcome.results

    def close(self):
        if self._server:
            self._server.stdin.close()
            self._server.wait()


def be_rank(function, folder, rank, size, hosts, port):
    local_size = size // hosts
    values = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size}
    values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({name: str(value) for name, value in values.items()})
    output = os.open(folder / f"output{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder)
    torch.set_num_threads(1)  # After a fork torch rebuilds its pool on first use, which two threads can race for.
    status = 1
    try:
        result = function(*pickle.loads((folder / "call").read_bytes()))
        (folder / f"result{rank}").write_bytes(pickle.dumps(result))
        status = 0
    except SystemExit as stop:
        status = stop.code
    except HorizonError as error:
        print(f"Error: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def serve(module, name, folder, size, hosts, port, limit_seconds):
    function = getattr(importlib.import_module(module), name)
    pids = [os.fork() or be_rank(function, Path(folder), rank, size, hosts, port) for rank in range(size)]
    statuses, deadline = {}, time.monotonic() + limit_seconds
    while len(statuses) < size:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            statuses[pid] = os.waitstatus_to_exitcode(status)
        elif time.monotonic() > deadline:
            for pid in set(pids) - set(statuses):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                statuses[pid] = "never ended"
        else:
            time.sleep(0.02)
    return [statuses[pid] for pid in pids]


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        module, name, folder, size, hosts, port, _ = json.loads(sys.argv[1])
        be_rank(getattr(importlib.import_module(module), name), Path(folder), int(sys.argv[2]), size, hosts, port)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    importlib.import_module("tests.dp.cases").warm_up()
    gc.collect()
    gc.freeze()  # A child's collector would otherwise copy every page of the imports.
    for line in sys.stdin:
        print(json.dumps(serve(*json.loads(line))), file=replies, flush=True)
