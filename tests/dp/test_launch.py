"""Ranks in fresh interpreters: those that `num_processes` starts, and torchrun's."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from horizon import HorizonError, Trainer, TrainingArguments, UsageError
from horizon.dp import Ranks
from tests.dp.cases import Case, arguments, assert_close, model_and_rows, reference, result_of
from tests.dp.forks import ROOT
from tests.helpers import random_rows

CASE = Case(steps=4)


def followers():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "horizon.dp.follow" in " ".join(child.cmdline())]


class Killer(TrainerCallback):
    armed = False
    trainer = None

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.scores = self.trainer.log_probabilities(random_rows(3))

    def on_step_begin(self, *_, **__):
        if self.armed:
            followers()[0].send_signal(signal.SIGKILL)


def test_num_processes_starts_and_supervises_ranks(tmp_path):
    (model, rows), killer, expected = model_and_rows(CASE), Killer(), reference(CASE)

    def cross_entropy(scores, columns, totals):  # A closure, which plain pickle could not send.
        return -scores.sum() / totals.targets

    args = arguments(CASE, tmp_path, 2, num_processes=2, overwrite_output_dir=True)
    real = {name: getattr(args, name) for name in ("weight_decay", "seed", "max_steps")}
    args = args.model_copy(update={"weight_decay": 5.0, "seed": 999, "max_steps": 1})
    with closing(Trainer(model, args, train_dataset=rows, callbacks=[killer], compute_loss=cross_entropy)) as trainer:
        for name, value in real.items():  # Changes to rank 0's arguments must reach the other.
            setattr(trainer.args, name, value)
        assert len(followers()) == 1
        killer.trainer = trainer
        first = trainer.log_probabilities(rows[:3])
        for row, scores in zip(rows, first, strict=False):
            plain = model(**{key: torch.tensor([value]) for key, value in row.items()}).loss
            assert -scores.mean().item() == pytest.approx(plain.item(), rel=1e-5)
        trainer.train()
        assert len(killer.scores) == 3, "a callback's call reaches every rank"
        trainer.evaluate(rows[:5])
        result = result_of(trainer, model)
        assert_close(result, expected)
        trainer.save_model()
        assert all(
            torch.equal(value, result.masters[name])
            for name, value in load_file(tmp_path / "model.safetensors").items()
        )

        killer.armed = True
        with pytest.raises(HorizonError, match="Rank 1 was killed by SIGKILL"):
            trainer.train()
    assert not followers()


def test_a_recipe_runs_under_torchrun(tmp_path):
    model, rows = model_and_rows(CASE)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = arguments(CASE, tmp_path / "out", 2).model_dump(mode="json", exclude_defaults=True)
    recipe |= {"model_name_or_path": str(tmp_path / "model"), "datasets": [str(tmp_path / "rows.jsonl")]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "-m", "horizon", "train", tmp_path / "recipe.yaml"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("2 ranks, with") == run.stderr.count("Saved the model") == 1
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [entry["loss"] for entry in history[:4]] == pytest.approx(reference(CASE).logged("loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        ({"LOCAL_WORLD_SIZE": "2"}, {"num_processes": 3}, "the launcher started 2"),
        ({"LOCAL_WORLD_SIZE": "3"}, {}, "different numbers of ranks"),
        ({}, {}, "LOCAL_WORLD_SIZE is not a number"),
    ],
)
def test_a_launcher_that_does_not_fit_is_refused(monkeypatch, environment, settings, message):
    for name, value in ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_PORT": "1"} | environment).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(UsageError, match=message):
        Trainer(model_and_rows(CASE)[0], TrainingArguments(**settings))


def test_data_that_cannot_be_sent_is_refused():
    model, rows = model_and_rows(CASE)
    with pytest.raises(UsageError, match="start the script with torchrun"):
        Trainer(model, TrainingArguments(num_processes=2), train_dataset=(row for row in rows))
    assert not followers()


@pytest.mark.parametrize(("count", "size"), [(0, 2), (1, 3), (7, 2), (64, 4)])
def test_rows_are_dealt_once_and_balanced_by_tokens(count, size):
    tokens = torch.randint(1, 1000, (count,), generator=torch.Generator().manual_seed(count)).tolist()
    hands = [type("Rank", (Ranks,), {"rank": rank, "size": size})().partition(tokens) for rank in range(size)]
    assert sorted(index for hand in hands for index in hand) == list(range(count))
    loads = [sum(tokens[index] for index in hand) for hand in hands]
    assert max(loads) - min(loads) <= (50 if count == 64 else max(tokens, default=0))
