import errno
import json
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from horizon.checkpoint import Checkpoint, OutputDir, writing
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.model.skeleton import build_skeleton
from horizon.model.units import plan_units
from horizon.store import Store
from tests.helpers import tiny_model

IDENTITY = {"model": "m", "data set": "d"}
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}


class Run:
    """A store and its folder, with steps that scramble the store in place of training."""

    def __init__(self, folder, model, dtype=torch.bfloat16, frozen=(), **settings):
        args = TrainingArguments(output_dir=str(folder), **settings)
        self.source, self.output = Source(model, args), OutputDir(args)
        skeleton = build_skeleton(self.source.config, dtype)
        for name in frozen:
            skeleton.get_parameter(name).requires_grad_(False)
        self.store = Store(plan_units(skeleton))

    def save(self, step, keep=None):
        torch.manual_seed(step)
        for entry in self.store.layout.trainable:
            with self.store.state(entry.spec.name, write=True) as state:
                for tensor in state.values():
                    tensor.view(torch.uint8).random_()
            self.store.write(entry.spec.name, torch.randn(entry.spec.shape))
            self.store.steps[entry.spec.name] = step + entry.unit_index
        export_model = partial(self.source.export, self.store)
        return self.output.save(step, self.store, export_model, IDENTITY, {"at": step}, "{}", keep=keep)

    def resume(self, resume=True):
        return self.output.find(resume, IDENTITY).restore(self.store)

    def snapshot(self):
        arenas = (self.store.weight_arena, *self.store.state_arenas.values())
        return [arena.bytes.numpy().tobytes() for arena in arenas], dict(self.store.steps)

    def names(self):
        return sorted(path.name for path in self.output.path.iterdir() if path.name != ".lock")


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=1).bfloat16()


@pytest.fixture
def new_run(tmp_path, model):
    return partial(Run, tmp_path / "out", model)


def flip(path, position=-1):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("model_type", ["gpt2", "deepseek_v3"])
@pytest.mark.parametrize("file_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_checkpoint_restores_every_bit_into_an_empty_store(model_type, file_dtype, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 500_000)
    monkeypatch.setattr("horizon.checkpoint.export.SHARD_BYTES", 100_000)
    model = tiny_model(model_type).to(file_dtype)
    first, second = (Run(tmp_path, model, dtype, frozen=[next(model.named_parameters())[0]]) for _ in range(2))
    first.source.load(first.store, "cpu")
    first.save(3)
    assert second.resume().run_state == {"at": 3}
    assert second.snapshot() == first.snapshot()


def test_a_checkpoint_is_a_model_plus_state_with_no_weight_written_twice(tmp_path):
    run = Run(tmp_path, tiny_model("qwen3_moe").bfloat16())
    path = run.save(1)
    for name, tensor in AutoModelForCausalLM.from_pretrained(path).state_dict().items():
        assert torch.equal(tensor, run.store.weight(name))
    state = load_file(path / "state" / "00001.safetensors")
    assert {name.split("/")[0] for name in state} == {"remainder", "exp_avg", "exp_avg_sq"}
    assert sum(tensor.nbytes for tensor in state.values()) == 10 * run.store.layout.parameters
    assert {path.suffix for path in path.rglob("*") if path.is_file()} == {".json", ".safetensors"}


DAMAGES = {
    "a bit of the state": lambda path: flip(path / "state/00001.safetensors"),
    "a bit of the model": lambda path: flip(path / "model.safetensors"),
    "a name in a header": lambda path: flip(path / "state/00001.safetensors", 44),
    "a bit of the config": lambda path: flip(path / "config.json"),
    "a short file": lambda path: os.truncate(path / "model.safetensors", 1000),
    "a missing file": lambda path: (path / "state/00001.safetensors").unlink(),
    "an empty manifest": lambda path: (path / "checkpoint.json").write_text(""),
    "no manifest": lambda path: (path / "checkpoint.json").unlink(),
    "an edited manifest": lambda path: (path / "checkpoint.json").write_text(
        (path / "checkpoint.json").read_text().replace('"at": 10', '"at": 11')
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_passed_over(damage, new_run, caplog):
    first, second = new_run(), new_run()
    older = first.save(9)
    expected = first.snapshot()
    newest = first.save(10)
    DAMAGES[damage](newest)
    with caplog.at_level(logging.WARNING, "horizon"):
        restored = second.resume()
    assert (restored.path, restored.run_state) == (older, {"at": 9})
    assert second.snapshot() == expected
    assert "checkpoint-10: it is damaged" in caplog.text
    with pytest.raises(UsageError, match="checkpoint-10"):
        second.resume(newest)
    shutil.rmtree(older)
    with pytest.raises(UsageError, match=r"no checkpoint .* can be resumed \(checkpoint-10"):
        second.resume()


def test_resuming_reads_each_byte_once(new_run, monkeypatch):
    run = new_run()
    path = run.save(1)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    opened, original = [], Path.open
    monkeypatch.setattr(Path, "open", lambda self, *a, **k: opened.append(self.suffix) or original(self, *a, **k))
    run.resume()
    assert 0.9 * size_bytes(path) < sum(counts) <= size_bytes(path)
    assert ".safetensors" not in opened


def test_what_cannot_be_resumed_is_refused_by_name(new_run, tmp_path):
    run = new_run()
    assert run.output.find(True, IDENTITY) is None
    with pytest.raises(UsageError, match="not a Horizon checkpoint"):
        run.output.find(tmp_path / "nowhere", IDENTITY)
    run.save(1)
    newest = run.save(2)
    assert run.output.find(False, IDENTITY) is None
    with pytest.raises(UsageError, match=r"^the data set changed"):
        run.output.find(True, IDENTITY | {"data set": "other"})
    with pytest.raises(UsageError, match="set bf16: true"):
        new_run(torch.float32).resume()
    with pytest.raises(UsageError, match=r"model\.norm\.weight was trained"):
        new_run(frozen=["model.norm.weight"]).resume()
    (newest / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match=r"format 2 .* upgrade"):
        run.resume()


def test_save_only_model_writes_no_state_and_is_never_mistaken_for_no_checkpoint(new_run):
    run = new_run(save_only_model=True)
    path = run.save(1)
    assert not (path / "state").exists()
    for resume in (True, path):
        with pytest.raises(UsageError, match="save_only_model"):
            run.resume(resume)


@pytest.mark.parametrize("save_only_model", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_restoring_weights_sets_the_exact_masters_or_nothing(new_run, dtype, save_only_model):
    run = new_run(dtype, save_only_model=save_only_model, **BEST)
    best = run.save(1)
    masters = {name: run.store.master(name) for name in run.store.layout.entries}
    last = run.save(2)
    moments = run.store.state_arenas["exp_avg"].bytes.clone()
    Checkpoint(best).restore_weights(run.store)
    flip(last / "state/00001.safetensors")
    with pytest.raises(UsageError, match="damaged"):
        Checkpoint(last).restore_weights(run.store)
    assert all(torch.equal(run.store.master(name), master) for name, master in masters.items())
    assert torch.equal(run.store.state_arenas["exp_avg"].bytes, moments)


@pytest.mark.parametrize(
    ("limit", "best", "kept"), [(None, None, [1, 2, 3, 4]), (2, None, [3, 4]), (3, 1, [1, 3, 4]), (1, 2, [2, 4])]
)
def test_rotation_keeps_the_newest_and_the_best(new_run, limit, best, kept):
    run = new_run(save_total_limit=limit)
    for step in range(1, 5):
        run.save(step, keep=best and run.output.path / f"checkpoint-{best}")
    assert run.names() == [f"checkpoint-{step}" for step in kept]


@pytest.mark.parametrize("damage", ["a short file", "a bit of the state"])
def test_rotation_counts_no_damaged_checkpoint_as_a_survivor(new_run, damage):
    run = new_run(save_total_limit=2)
    run.save(1)
    DAMAGES[damage](run.save(2))
    assert run.resume().step == 1
    run.save(3)
    assert run.names() == ["checkpoint-1", "checkpoint-3"]


def test_rotation_after_going_back_keeps_the_new_checkpoint(new_run):
    run = new_run(save_total_limit=1)
    for step in (8, 2, 3):
        run.save(step)
    assert run.names() == ["checkpoint-3", "checkpoint-8"]


@pytest.mark.parametrize("room_bytes", [1000, 100_000])
def test_a_full_disk_gives_a_clear_error_and_leaves_older_checkpoints(new_run, monkeypatch, room_bytes):
    run = new_run(save_total_limit=1)
    run.save(1)
    expected, written, write = run.snapshot(), [], os.write

    def write_until_full(descriptor, data):
        written.append(len(data))
        if sum(written) > room_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    with monkeypatch.context() as patch, pytest.raises(HorizonError, match="checkpoint-2: the disk is full"):
        patch.setattr(os, "write", write_until_full)
        run.save(2)
    assert run.names() == ["checkpoint-1"]
    run.resume()
    assert run.snapshot() == expected


def test_everything_is_synced_before_the_rename_and_the_rename_before_rotation(new_run, monkeypatch):
    run = new_run(save_total_limit=1)
    run.save(1)
    events, fsync, rename = [], os.fsync, Path.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino) or fsync(descriptor))
    monkeypatch.setattr(Path, "rename", lambda self, target: events.append(target.name) or rename(self, target))
    path = run.save(2)
    renamed = events.index("checkpoint-2")
    assert {each.stat().st_ino for each in (path, *path.rglob("*"))} <= set(events[:renamed])
    assert events[renamed + 1 :] == [path.parent.stat().st_ino, ".partial-checkpoint-1"]


def test_a_crash_while_replacing_the_only_checkpoint_loses_nothing(new_run, monkeypatch):
    run = new_run()
    path = run.save(1)
    rename = Path.rename

    def crash(self, target):
        if target == path:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", crash)
        run.save(1)
    assert not path.exists()
    (path.parent / ".partial-checkpoint-2").mkdir()
    run.output.claim(True)
    assert run.names() == ["checkpoint-1"]
    run.resume()
    run.save(1)
    assert run.names() == ["checkpoint-1"]


def output_dir(path, **settings):
    return OutputDir(TrainingArguments(output_dir=str(path), **settings))


def test_two_runs_cannot_share_a_folder(tmp_path):
    first, second = output_dir(tmp_path), output_dir(tmp_path)
    first.claim(False)
    with pytest.raises(UsageError, match="another run is using"):
        second.claim(True)
    first.release()
    second.claim(False)
    with pytest.raises(UsageError, match="cannot be written"):
        output_dir(tmp_path / ".lock").claim(False)


def test_a_new_run_overwrites_an_earlier_one_only_when_asked(new_run, tmp_path):
    run = new_run()
    path = run.save(1)
    elsewhere = shutil.copytree(path, tmp_path / "checkpoint-1")
    for resume in (False, elsewhere):
        with pytest.raises(UsageError, match="checkpoints of an earlier run"):
            run.output.claim(resume)
    overwriting = output_dir(path.parent, overwrite_output_dir=True)
    with pytest.raises(UsageError, match="would delete the model"):
        overwriting.claim(False, source_folder=path)
    with pytest.raises(UsageError, match="not a Horizon checkpoint"):
        overwriting.claim(tmp_path / "misspelt")
    for resume in (True, path):
        overwriting.claim(resume)
        overwriting.release()
        assert path.exists()
    run.source.export(run.store, path.parent)
    overwriting.claim(False)
    overwriting.release()
    assert path.exists()
    overwriting.discard_overwritten()
    assert not path.exists()
    for resume in (False, True):
        with pytest.raises(UsageError, match="already holds a model"):
            run.output.claim(resume)


@pytest.mark.parametrize(("limit", "saves", "at_once"), [(None, 3, 3), (1, 5, 2), (2, 5, 3), (5, 0, 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_space_check_matches_what_is_written(tmp_path, monkeypatch, dtype, limit, saves, at_once):
    run = Run(tmp_path, tiny_model("llama").bfloat16(), dtype, save_total_limit=limit)
    path = run.save(1)
    model_bytes = (path / "model.safetensors").stat().st_size
    peak_bytes = at_once * size_bytes(path) + (model_bytes if at_once == saves else 0)
    shutil.rmtree(path)
    layout, usage = run.store.layout, shutil.disk_usage(tmp_path)
    sizes = (run.source.export_bytes(layout), layout, saves, run.source.verbatim_bytes(layout))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1.05 * peak_bytes))
    run.output.check_space(*sizes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0.95 * peak_bytes))
    with pytest.raises(UsageError, match="GiB free and the run needs"):
        run.output.check_space(*sizes)
