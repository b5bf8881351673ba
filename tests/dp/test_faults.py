"""Ranks that die, raise, hang, run out of memory or are told to stop, and the checkpoints that they leave."""

import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from transformers import TrainerCallback

from horizon import Trainer, UsageError
from horizon.checkpoint import OutputDir
from horizon.dp import followers
from horizon.stream.engine import _Execution
from tests.dp.cases import Case, arguments, assert_close, assert_identical, model_and_rows, reference, train
from tests.helpers import random_rows, tiny_config

CASE = Case(routes=("sharded", "gpu"), steps=4)
SAVING = {"save_strategy": "steps", "save_steps": 2}


def rank():
    return int(os.environ["RANK"])


def plant(patch, guilty, step, fault):
    """Once, in the middle of a backward pass."""
    retrace, fired = _Execution._retrace, []

    def faulty(self, task, graph):
        if rank() == guilty and self.seed[1] == step and not fired:
            fired.append(True)
            print("the fault fired", flush=True)
            Path("fault").touch()
            fault()
        retrace(self, task, graph)

    patch.setattr(_Execution, "_retrace", faulty)
    return fired


def raise_error(error):
    raise error


FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raises": lambda: raise_error(ZeroDivisionError("planted")),
    "hangs": lambda: time.sleep(1000),
    "terminated": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


def train_with_fault(fault, guilty, folder):
    plant(pytest.MonkeyPatch(), guilty, 2, FAULTS[fault])
    train(CASE, folder, ddp_timeout=4 if fault == "hangs" else 1800, **SAVING)


@pytest.mark.parametrize(
    ("fault", "size", "hosts", "guilty", "named"),
    [
        ("killed", 4, 2, 2, "Rank 2 has died"),
        ("raises", 3, 1, 0, "Rank 0 failed (ZeroDivisionError: planted)"),
        ("hangs", 2, 1, 1, "Rank 1 has not responded for 4 s (ddp_timeout)"),
    ],
)
def test_one_bad_rank_ends_all_and_the_checkpoint_resumes(forks, tmp_path, fault, size, hosts, guilty, named):
    shared_memory = set(Path("/dev/shm").iterdir())
    outcome = forks.run(train_with_fault, size, fault, guilty, tmp_path, hosts=hosts, limit_seconds=100)
    assert "the fault fired" in outcome.outputs[guilty]
    assert set(outcome.statuses) <= {1, -signal.SIGKILL}
    assert time.time() - (outcome.folder / "fault").stat().st_mtime < 30
    for other in set(range(size)) - {guilty}:
        assert f"Error: {named}" in outcome.outputs[other]
    assert not [path for path in set(Path("/dev/shm").iterdir()) - shared_memory if "horizon" in path.name]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert_close(train(CASE, tmp_path, resume=True), reference(CASE))


def test_a_signal_to_one_rank_stops_and_saves_all(forks, tmp_path):
    outcome = forks.run(train_with_fault, 2, "terminated", 1, tmp_path)
    assert outcome.statuses == [128 + signal.SIGTERM] * 2
    assert (tmp_path / "checkpoint-3").exists()


class StopOnRankOne(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= args.process_index == 1 and state.global_step == 2


def with_slow_save(folder):
    save, saves = OutputDir.save, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputDir, "save", lambda *given: (time.sleep(6), saves.append(1), save(*given))[2])
        stopped = train(CASE, folder, [StopOnRankOne()], ddp_timeout=4, **SAVING)
    return stopped, len(saves)


def out_of_memory(routes):
    with pytest.MonkeyPatch.context() as patch:
        fired = plant(patch, 1, 1, lambda: raise_error(torch.OutOfMemoryError("planted")))
        return train(replace(CASE, routes=routes, waves="stored")), bool(fired)


def not_finite():
    def poisoned(scores, columns, totals):
        return -scores.sum() / totals.targets * (torch.inf if rank() == 1 else 1)

    model, rows = model_and_rows(CASE)
    with closing(
        Trainer(model, arguments(CASE, "skips", max_steps=1), train_dataset=rows, compute_loss=poisoned)
    ) as trainer:
        trainer.train()
        return trainer.state.log_history[0]["skipped_steps"], set(trainer._load().store.steps.values())


def refusals(folder):
    model, rows = model_and_rows(CASE)
    messages = []
    for output_dir, data, seed in ((folder, rows, 0), ("fresh", rows[rank() :], 0), ("fresh", rows, rank())):
        with closing(Trainer(model, arguments(CASE, output_dir, seed=seed), train_dataset=data)) as trainer:
            with pytest.raises(UsageError) as refusal:
                trainer.train()
            messages.append(str(refusal.value))
    return messages


def survivable(folder, from_one):
    found = {"slow": with_slow_save(folder), "refusals": refusals(folder), "skipped": not_finite()}
    found["memory"] = [out_of_memory(routes) for routes in (("sharded", "gpu"), ("replicated", "host"))]
    found["resumed"], found["unbroken"] = train(CASE, folder, resume=True), train(CASE)
    found["from one"] = train(CASE, from_one, resume=from_one / "checkpoint-2")
    return found


@pytest.fixture(scope="module")
def survived(forks, tmp_path_factory):
    from_one = tmp_path_factory.mktemp("one")
    train(CASE, from_one, **SAVING)
    outcome = forks.run(survivable, 2, tmp_path_factory.mktemp("two"), from_one)
    assert outcome.statuses == [0, 0], outcome.outputs
    return outcome


def test_a_slow_save_is_no_hang_and_only_rank_zero_saves(survived):
    assert [found["slow"][1] for found in survived.results] == [1, 0]


def test_a_callback_on_one_rank_stops_all(survived):
    assert [len(found["slow"][0].logged("loss")) for found in survived.results] == [2, 2]


def test_only_rank_zero_logs(survived):
    assert "grad_norm" in survived.outputs[0]
    assert set(survived.outputs[1].splitlines()) == {"the fault fired"}


def test_resuming_is_exact_and_takes_another_number_of_ranks(survived):
    for found in survived.results:
        assert_identical(found["resumed"], found["unbroken"])
        assert_close(found["from one"], reference(CASE))


def test_all_ranks_repeat_a_step_that_one_had_no_memory_for(survived):
    assert survived.outputs[0].count("Repeating the step") == 2
    for result, fired in survived.results[1]["memory"]:
        assert fired
        assert_close(result, reference(CASE))


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(survived):
    assert [found["skipped"] for found in survived.results] == [(1, {0})] * 2


def test_all_ranks_raise_a_refusal_and_can_go_on(survived):
    for found in survived.results:
        assert "holds the checkpoints of an earlier run" in found["refusals"][0]
        assert all("The ranks have different data" in message for message in found["refusals"][1:])


def with_a_model_of_its_own(folder):
    model, rows = model_and_rows(CASE)
    model.model.norm.weight.data[3] += rank()
    with pytest.raises(UsageError) as refusal:
        Trainer(model, arguments(CASE, folder), train_dataset=rows)
    return str(refusal.value)


def test_hosts_with_different_weights_are_refused(forks, tmp_path):
    assert all("different weights" in each for each in forks.results(with_a_model_of_its_own, 2, tmp_path, hosts=2))


def test_a_started_rank_ends_when_rank_zero_is_gone(monkeypatch):
    monkeypatch.setattr(followers, "_ORPHAN_SECONDS", 0)
    monkeypatch.setattr(os, "getppid", iter([77, 1]).__next__)
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="1"):
        followers._exit_when_orphaned(77)


def state_bytes(folder):
    """This rank's proportional share of the shared arenas, any arenas that are private, and what is in /dev/shm."""
    config = tiny_config("llama", hidden_size=256, intermediate_size=2048, num_hidden_layers=4)
    args = arguments(replace(CASE, routes=("replicated", "host"), steps=2), folder)
    with closing(Trainer(config, args, train_dataset=random_rows(12, longest=6))) as trainer:
        trainer.train()
        trainer._ranks.gather(None)
        maps = psutil.Process().memory_maps()
        trainer._ranks.gather(None)
        shared_bytes = sum(each.pss for each in maps if "memfd:horizon" in each.path)
        store = trainer._load().store
        arenas = store.weight_arena, store.gradient_arena, *store.state_arenas.values()
        private = [len(arena.bytes) for arena in arenas if type(arena).__name__ == "Arena"]
        return (
            shared_bytes,
            trainer._load().store.layout.host_bytes,
            private,
            [m.path for m in maps if "/dev/shm" in m.path],
        )


def test_four_ranks_hold_one_store_and_nothing_in_dev_shm(forks, tmp_path):
    shares, (one_rank_bytes, *_), private, in_dev_shm = zip(*forks.results(state_bytes, 4, tmp_path), strict=True)
    assert one_rank_bytes > 64 << 20
    assert 0.99 * one_rank_bytes < sum(shares) < 1.1 * one_rank_bytes
    assert not any(private)
    assert not [path for paths in in_dev_shm for path in paths if "sem." not in path]


def killed_while_saving(folder):
    """As by torchrun, whose SIGKILL follows its SIGTERM whether or not the save is done."""
    patch, rename = pytest.MonkeyPatch(), Path.rename

    def last_moment(self, target):
        if Path(target).name == "checkpoint-3":
            print("the save was cut off", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(self, target)

    patch.setattr(Path, "rename", last_moment)
    plant(patch, 0, 2, FAULTS["terminated"])
    train(CASE, folder, save_total_limit=1, **SAVING)


def test_a_save_that_the_launcher_cuts_off_leaves_the_earlier_checkpoint(forks, tmp_path):
    outcome = forks.run(killed_while_saving, 2, tmp_path)
    assert "the save was cut off" in outcome.outputs[0]
    assert (tmp_path / "checkpoint-2").exists() and not (tmp_path / "checkpoint-3").exists()
    assert_close(train(CASE, tmp_path, resume=True), reference(CASE))
