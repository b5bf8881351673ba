"""What connects the ranks: who can reach it, and what is said when it fails."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from horizon import HorizonError, Trainer
from horizon.dp import watchdog
from horizon.dp.followers import Followers
from horizon.dp.group import Group
from horizon.dp.key_values import LocalKeyValues
from horizon.dp.launch import RankInfo
from tests.dp.cases import Case, arguments, model_and_rows, train

NCCL_TEXT = """NCCL error in: ProcessGroupNCCL.cpp:3690, unhandled system error, NCCL version 2.28.9
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888), error: No space left on device (28)
Exception raised from create at NCCLUtils.cpp:91 (most recent call first):
frame #0: c10::Error::Error"""


def ports():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_started_ranks_meet_without_a_port_and_with_a_secret_of_their_own():
    before, program = ports(), "import sys; sys.stdin.buffer.read()"
    with closing(Followers(2, program, {})) as first, closing(Followers(2, program, {})) as second:
        assert ports() == before
        assert len(first.leader.secret) == 32 and first.leader.secret != second.leader.secret
        assert first.leader.rendezvous.compare_set("key", "", "mine") == b"mine"
        assert not second.leader.rendezvous.check(["key"])


class Touches:
    """Unpickling it leaves a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("other_secret", [b"ours", b"theirs"])
def test_a_pickle_is_read_only_if_a_rank_signed_it(tmp_path, monkeypatch, other_secret):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rendezvous, heartbeats = dist.HashStore(), LocalKeyValues()
    rendezvous.set_timeout(timedelta(seconds=30))

    def gather(rank, secret, value):
        info = RankInfo(rendezvous, heartbeats, rank, 2, 2, secret)
        with closing(watchdog.Watchdog(info, None, 60)) as guard:
            return Group("all", info, range(2), guard).gather(value)

    with ThreadPoolExecutor(2) as pool:
        ours = pool.submit(gather, 0, b"ours", "x" * 2000)
        pool.submit(gather, 1, other_secret, Touches(tmp_path / "read"))
    if other_secret == b"ours":
        assert ours.result() == ["x" * 2000, None] and (tmp_path / "read").exists()
    else:
        with pytest.raises(HorizonError, match="not one of this run's ranks"):
            ours.result()
        assert not (tmp_path / "read").exists()


def fail_inside_nccl(abort_hangs):
    def reduce_scatter(self, whole):
        with self._reachable(whole):
            print("the fault fired", flush=True)
            raise dist.DistBackendError(NCCL_TEXT)

    watchdog._SILENCE_SECONDS, watchdog._CALLER_GRACE_SECONDS = 2.0, 3.0
    if os.environ["RANK"] == "1":
        Group.reduce_scatter = reduce_scatter
        if abort_hangs:
            Group.close = lambda self: time.sleep(1000)
    train(Case(routes=("sharded", "gpu"), steps=1))


@pytest.mark.parametrize("abort_hangs", [False, True])
def test_a_failure_inside_nccl_ends_all_ranks_with_its_text(forks, abort_hangs):
    outcome = forks.run(fail_inside_nccl, 2, abort_hangs, limit_seconds=60)
    assert "the fault fired" in outcome.outputs[1]
    assert outcome.statuses == [1, 1], outcome.outputs
    for output in outcome.outputs:
        assert "No space left on device" in output and "frame #0" not in output


def test_rank_zero_ends_the_ranks_it_started_before_it_aborts_a_communicator(tmp_path, monkeypatch):
    model, rows = model_and_rows(Case())
    trainer = Trainer(model, arguments(Case(), tmp_path, 2, num_processes=2), train_dataset=rows)
    [follower], alive = trainer._ranks._followers._processes, []
    monkeypatch.setattr(Group, "close", lambda self: alive.append(follower.poll() is None))
    trainer.close()
    assert alive and not any(alive)


def join_on_a_missing_interface():
    watchdog._SILENCE_SECONDS = 2.0
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
    train(Case(steps=1))


def test_hosts_that_cannot_connect_are_told_to_name_the_interface(forks):
    outcome = forks.run(join_on_a_missing_interface, 2, hosts=2, limit_seconds=60)
    assert outcome.statuses == [1, 1], outcome.outputs
    assert all("nosuch0" in output and "set GLOO_SOCKET_IFNAME" in output for output in outcome.outputs)
