"""`offload.gpu_state` changes no bit of a run, whatever happens in it."""

import dataclasses
import gc
import os
import signal

import pytest
import torch

from benchmarks.shapes import model_config
from horizon import TrainingArguments, UsageError
from horizon.errors import HorizonError
from horizon.optim import device as device_update
from horizon.optim.queue import UpdateQueue
from horizon.plan import Planner
from horizon.store.device_cache import DeviceCache
from horizon.stream.gradients import Gradients
from tests.helpers import logged, random_rows, tiny_model
from tests.train.runs import LORA, at, checkpoints, new_trainer

ROWS = random_rows(32)
PART = "250KiB"
"""Room for some of the model's units."""


@pytest.fixture
def trainer_with(device, tmp_path, trainers):
    def make(gpu_state, folder=None, model=None, **changes):
        settings = {"use_cpu": device == "cpu", "bf16": True, "torch_compile": False, "full_determinism": True}
        settings |= {"max_steps": 6, "save_steps": 3, "weight_decay": 0.1, "offload": {"gpu_state": gpu_state}}
        folder = tmp_path / (folder or str(gpu_state))
        trainers.append(new_trainer(model or tiny_model("qwen3"), folder, train_dataset=ROWS, **settings | changes))
        return trainers[-1]

    return make


@pytest.fixture
def kept_by_step(monkeypatch):
    """How many units the device holds as each pass begins."""
    counts, evict = [], DeviceCache.evict

    def counted(self, *args):
        evict(self, *args)
        if args:
            counts.append(len(self.kept))

    monkeypatch.setattr(DeviceCache, "evict", counted)
    return counts


def outcome(trainer, resume=None):
    trainer.train(resume)
    store = trainer._load().store
    return torch.cat([arena.bytes for arena in (store.weight_arena, *store.state_arenas.values())])


@pytest.mark.parametrize("settings", [{}, {"bf16": False}, LORA, {"max_grad_norm": 0}], ids=str)
def test_saving_and_evaluating(trainer_with, kept_by_step, settings):
    settings = settings | {"eval_dataset": ROWS[:4], "eval_strategy": "steps", "eval_steps": 2}
    expected = outcome(plain := trainer_with(None, **settings))
    assert not any(kept_by_step)
    kept_by_step.clear()
    assert torch.equal(outcome(keeping := trainer_with("auto", **settings)), expected)
    assert logged(keeping, "eval_loss") == logged(plain, "eval_loss")
    # Steps 1 and 2, an evaluation, step 3 and its checkpoint, step 4, and so on.
    assert [bool(count) for count in kept_by_step] == [False, True, True, True, False, True, True, True, True]


@pytest.mark.parametrize(("first", "second"), [("auto", PART), (PART, None), (None, "auto")])
def test_sigterm_and_resuming_with_another_size(trainer_with, kept_by_step, tmp_path, first, second):
    expected = outcome(trainer_with(None, "unbroken"))
    stop = at("on_step_end", 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        (stopped := trainer_with(first, "run", callbacks=[stop])).train()
    stopped.close()
    before, kept_by_step[:] = max(kept_by_step), []
    assert checkpoints(tmp_path / "run") == [2]
    assert torch.equal(outcome(trainer_with(second, "run"), True), expected)
    assert (bool(before), bool(max(kept_by_step))) == (bool(first), bool(second)) and before != max(kept_by_step)


@pytest.mark.parametrize("device", ["cpu"])
def test_resuming_without_it_keeps_waves_that_a_ring_of_gradients_could_not_take(trainer_with, tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path / "model")
    settings = {"model": tmp_path / "model", "max_grad_norm": 0, "gradient_accumulation_steps": 4}

    def in_waves(folder, **changes):
        plan = (trainer := trainer_with("auto", folder, **settings | changes))._setup.plan
        sizes = dict.fromkeys(("batch_tokens", "first_wave_tokens", "wave_tokens"), 48)
        plan.current = dataclasses.replace(plan.current, hold_gradients=False, **sizes)
        return trainer

    expected = outcome(in_waves("unbroken"))
    with pytest.raises(ZeroDivisionError):
        (stopped := in_waves("run", callbacks=[at("on_step_end", 2, lambda: 1 / 0)])).train()
    stopped.close()
    resumed = trainer_with(None, "run", **settings)
    assert resumed._setup.plan.current.gradients == "ring"
    assert torch.equal(outcome(resumed, True), expected)


@pytest.mark.parametrize("step", [1, 3])
def test_a_skipped_step(trainer_with, kept_by_step, monkeypatch, step):
    outcomes, norm = [], Gradients.norm

    def spoiled(self):
        return torch.nan if trainer.state.global_step + 1 == step else norm(self)

    for gpu_state in (None, "auto"):
        trainer = trainer_with(gpu_state, save_steps=100)
        with monkeypatch.context() as patch:
            patch.setattr(Gradients, "norm", spoiled)
            outcomes.append(outcome(trainer))
    assert torch.equal(*outcomes)
    assert set(trainer._load().store.steps.values()) == {5} and kept_by_step[-1]


def test_running_out_of_memory_gives_the_memory_back(trainer_with, kept_by_step, monkeypatch):
    expected, trainer = outcome(trainer_with(None)), trainer_with("auto", save_steps=100)
    drain, search = Gradients.drain, Planner.search

    def failing(self, unit, **options):
        if trainer.state.global_step == 2 and unit.name.endswith("layers.1") and kept_by_step[-1] > 1:
            raise torch.OutOfMemoryError
        drain(self, unit, **options)

    monkeypatch.setattr(Gradients, "drain", failing)
    monkeypatch.setattr(Planner, "search", lambda *args: dataclasses.replace(search(*args), kept_units=1))
    kept_by_step.clear()
    assert torch.equal(outcome(trainer), expected)
    assert kept_by_step[2] > 1 and kept_by_step[3:] == [1] * 4


def test_a_callback_that_raises_loses_no_step(trainer_with, tmp_path):
    expected = outcome(trainer_with(None))
    with pytest.raises(ZeroDivisionError):
        (failed := trainer_with("auto", callbacks=[at("on_step_end", 2, lambda: 1 / 0)])).train()
    failed.close()
    assert checkpoints(tmp_path / "auto") == [2]
    assert torch.equal(outcome(trainer_with("auto"), True), expected)


def test_reading_the_weights_in_the_middle_of_a_step(trainer_with, monkeypatch):
    """As a signal's handler or a user's loss may."""
    expected, trainer = outcome(trainer_with(None)), trainer_with("auto", save_steps=100)
    drain, written_back = Gradients.drain, []

    def reading(self, unit, **options):
        if trainer.state.global_step == 2 and unit.name.endswith("layers.2"):
            written_back.extend(trainer._load().model.store.device_cache.kept)
            trainer._load().optimizer.wait()
        drain(self, unit, **options)

    monkeypatch.setattr(Gradients, "drain", reading)
    assert torch.equal(outcome(trainer), expected) and written_back


@pytest.mark.parametrize(("owner", "name"), [(device_update, "update"), (UpdateQueue, "start")], ids=["device", "cpu"])
def test_an_update_that_fails_half_way_is_never_saved(trainer_with, monkeypatch, tmp_path, owner, name):
    expected, trainer, update = outcome(trainer_with(None)), trainer_with("auto"), getattr(owner, name)

    def faulty(*args):
        update(*args)
        if trainer.state.global_step == 4:
            raise RuntimeError("planted fault")

    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(RuntimeError, match="planted fault"):
        trainer.train()
    with pytest.raises(HorizonError, match="resume from a checkpoint"):
        trainer.save_model(str(tmp_path / "model"))
    assert checkpoints(tmp_path / "auto") == [3]
    monkeypatch.setattr(owner, name, update)
    assert torch.equal(outcome(trainer, True), expected)


def test_frozen_weights_stay_without_being_asked(trainer_with):
    held = []
    look = at("on_step_end", 1, lambda: held.extend(trainer._load().model.store.device_cache.frozen))
    (trainer := trainer_with(None, callbacks=[look], **LORA)).train()
    assert {unit.name for unit in held} >= {"model.embed_tokens", "model.layers.0"}
    assert not trainer._load().model.store.device_cache.frozen


def test_a_pass_without_gradients_leaves_the_frozen_weights_as_it_finds_them(trainer_with):
    """KTO makes one in every step."""
    held, scores = [], []

    def score():
        cache = trainer._load().model.store.device_cache
        before = {unit: weights.data_ptr() for unit, weights in cache.frozen.items()}
        scores.append(torch.cat(trainer.log_probabilities(ROWS[:2])))
        held.append(len(before))
        assert {unit: weights.data_ptr() for unit, weights in cache.frozen.items()} == before

    (trainer := trainer_with(None, callbacks=[at("on_step_end", 2, score)], max_steps=2, **LORA)).train()
    score()
    assert held[0] > held[1] == 0 and torch.equal(*scores)


@pytest.mark.parametrize(("optim", "master_weights"), [("adamw_8bit", True), ("adamw_torch", False)])
def test_compact_state_is_refused(tmp_path, optim, master_weights):
    offload = {"gpu_state": "auto", "master_weights": master_weights}
    with pytest.raises(UsageError, match="gpu_state needs exact state"):
        new_trainer(tiny_model("qwen3"), tmp_path, bf16=True, optim=optim, offload=offload)


@pytest.mark.gpu
def test_the_gpus_budget_holds(tmp_path, kept_by_step, caplog):
    """The state is larger than the budget, so only a part of it can stay."""
    config, budget_bytes = model_config("qwen3-4b", layers=14, hidden=1280), 4 << 30
    config.vocab_size = 4096
    rows = [{"input_ids": list(range(start, start + 512))} for start in range(16)]
    settings = {"use_cpu": False, "bf16": True, "torch_compile": False, "full_determinism": True, "max_steps": 3}
    offload = {"gpu_state": "auto", "gpu_memory": budget_bytes}
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # Those of earlier tests would count against the budget.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer = new_trainer(config, tmp_path, train_dataset=rows, offload=offload, save_strategy="no", **settings)
    trainer.train()
    assert trainer._load().store.layout.host_bytes > budget_bytes >= torch.cuda.max_memory_reserved()
    assert 0 < kept_by_step[-1] < 15 and "ran out of memory" not in caplog.text
    trainer.close()


@pytest.mark.parametrize(("value", "expected"), [("off", None), (False, None), ("auto", "auto"), ("2GiB", 2 << 30)])
def test_spellings(value, expected):
    assert TrainingArguments(offload={"gpu_state": value}).offload.gpu_state == expected


@pytest.mark.parametrize("value", [True, 24, "all", ["auto"]])
def test_other_values_are_refused(value):
    with pytest.raises(UsageError, match="expected auto, off, or a size such as 24GiB"):
        TrainingArguments(offload={"gpu_state": value})
