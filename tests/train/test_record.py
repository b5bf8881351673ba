"""A run records its recipe and versions, as a side job."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from horizon import UsageError
from horizon.config import load_recipe
from horizon.config.recipe import read_recipe
from horizon.config.record import read_record
from horizon.report import write_report
from horizon.train import recording
from horizon.train import trainer as trainer_module
from tests.test_cli import horizon
from tests.train.runs import ROWS, at, finished, new_trainer, small_model

NAME = "horizon-run.yaml"


def crash(*_):
    raise RuntimeError("crashed")


def test_the_record_is_a_recipe_that_repeats_the_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_API_KEY", "as it was")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "run").mkdir()
    text = (
        f"base_model: {source}\ndatasets: [rows.jsonl]\noutput_dir: run\nuse_cpu: true\nmax_steps: 2\n"
        "save_strategy: no\n"
        "adapter: lora\nlora_target_linear: true\nlora_r: 2\nlora_alpha: 2\neval_split: 2\neval_strategy: steps\n"
        "early_stopping_patience: 4\nchat_template_jinja: '{{ messages }}'\nenv: {WANDB_API_KEY: hush-hush}\n"
    )
    (mine := tmp_path / "run/recipe.yaml").write_text(text)
    assert horizon("train", str(mine), "learning_rate=2e-3", "offload.host_memory=2GiB") == 0
    given, recorded = (
        read_recipe(mine, ["learning_rate=2e-3", "offload.host_memory=2GiB"]),
        read_recipe(f"run/{NAME}"),
    )
    assert (recorded.args.model_dump(), recorded.chat_template) == (given.args.model_dump(), given.chat_template)
    assert (recorded.command.early_stopping_patience, recorded.command.env) == (4, {})
    assert mine.read_text() == text and "hush" not in (tmp_path / "run" / NAME).read_text()
    assert horizon("train", f"run/{NAME}", "output_dir=again") == 0
    first, again = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("run", "again"))
    assert first == again


def test_a_run_from_python_names_its_objects_and_versions(source, tmp_path):
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": np.float64(0.5)}}
    finished(source, tmp_path, run_name="see https://me:hush@example.org/a?sig=hush", datasets="unused", **schedule)
    args, (start,) = load_recipe(tmp_path / NAME), read_record(tmp_path).starts
    assert (args.model_name_or_path, args.datasets, args.lr_scheduler_kwargs) == (str(source), [], {"min_lr_rate": 0.5})
    assert (start["from_python"], start["redacted"], start["device"]) == (
        {"train_dataset": "list"},
        ["run_name"],
        "CPU",
    )
    assert start["versions"].items() >= {"torch": torch.__version__, "transformers": transformers.__version__}.items()
    assert "hush" not in (tmp_path / NAME).read_text()


def test_a_run_that_ends_while_loading_has_a_record_and_a_report(source, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "LoadedModel", crash)
    with pytest.raises(RuntimeError, match="crashed"):
        new_trainer(source, tmp_path, seed=1234567).train()
    page = write_report(tmp_path).read_text()
    assert "1234567" in page and "has saved no log" in page


def test_resuming_adds_a_start_and_only_a_run_that_begins_replaces_them(source, tmp_path):
    finished(source, tmp_path / "run")
    finished(source, tmp_path / "run", resume_from_checkpoint=True, max_steps=3)
    record = read_record(tmp_path / "run")
    assert [start["step"] for start in record.starts] == [0, 2] and record.settings["max_steps"] == 3
    assert record.starts[1]["changed"]["max_steps"] == {"from": 2, "to": 3}
    with pytest.raises(UsageError, match="earlier run"):
        finished(source, tmp_path / "run", max_steps=9)
    finished(source, tmp_path / "branch", resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    assert read_record(tmp_path / "run") == record
    assert [start["step"] for start in read_record(tmp_path / "branch").starts] == [2]
    # This one saves nothing, so the log in the folder is still the earlier run's.
    new_trainer(source, tmp_path / "run", overwrite_output_dir=True, save_strategy="no").train()
    assert [start["step"] for start in read_record(tmp_path / "run").starts] == [0]
    assert "has saved no log" in write_report(tmp_path / "run").read_text()


@pytest.mark.parametrize("kind", ["file", "edited", "folder", "link"])
def test_a_file_of_the_records_name_stays_the_users(source, tmp_path, kind):
    path = tmp_path / NAME
    if kind == "edited":
        new_trainer(source, tmp_path, save_strategy="no").train()
    {
        "file": lambda: path.write_text("seed: 1\n"),
        "edited": lambda: path.write_text(path.read_text().replace("seed: 42", "seed: 1")),
        "folder": path.mkdir,
        "link": lambda: path.symlink_to(tmp_path / "nowhere"),
    }[kind]()
    before = path.lstat()
    finished(source, tmp_path, seed=5)
    shutil.copy(tmp_path / "horizon-run-2.yaml", kept := tmp_path / "horizon-run-kept.yaml")
    finished(source, tmp_path, seed=6, overwrite_output_dir=True)
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert (read_record(tmp_path).settings["seed"], load_recipe(kept).seed) == (6, 5)
    assert len(list(tmp_path.glob("horizon-run*"))) == 3


def test_a_record_that_cannot_be_written_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert new_trainer(small_model(), tmp_path, save_strategy="no").train().global_step == 2
    assert "could not be recorded" in caplog.text and [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_only_rank_0_writes_and_before_the_first_step(source, tmp_path):
    found = []
    look = at("on_train_begin", 0, lambda: found.append((tmp_path / NAME).exists()))
    trainer = new_trainer(source, tmp_path, callbacks=[look])
    follower = SimpleNamespace(**vars(trainer._setup) | {"ranks": SimpleNamespace(is_main=False, size=2)})
    recording.Recorder(follower, source).write(None, [])
    assert not (tmp_path / NAME).exists()
    trainer.train()
    assert found == [True]


def test_counts_for_each_epoch_are_recorded_as_given(source, tmp_path):
    finished(source, tmp_path, eval_split=2, evals_per_epoch=2, saves_per_epoch=3, load_best_model_at_end=False)
    args = load_recipe(tmp_path / NAME)
    assert (args.evals_per_epoch, args.saves_per_epoch) == (2, 3)
