"""What must hold when a run fails, is stopped, or is started again."""

import gc
import os
import shutil
import signal
import weakref

import pytest
import torch
from transformers import DataCollatorWithFlattening, EarlyStoppingCallback, TrainerCallback

from horizon import Trainer, TrainingArguments, UsageError
from horizon.stream.gradients import Gradients
from horizon.stream.model import StreamedModel
from tests.helpers import random_rows, relative_error, tiny_model

ROWS = random_rows(8)
WEIGHT = "model.norm.weight"


def trainer_in(folder, model_type="llama", *, callbacks=(), data_collator=None, model=None, **settings):
    settings = {"use_cpu": True, "max_steps": 3, "per_device_train_batch_size": 2, "save_strategy": "no"} | settings
    args = TrainingArguments(output_dir=str(folder), logging_steps=1, **settings)
    model = model or tiny_model(model_type)
    return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS, callbacks=callbacks, data_collator=data_collator)


def once(event, step, action):
    pending = [action]

    def method(self, args, state, control, **kwargs):
        if state.global_step == step and pending:
            pending.pop()()

    return type("Once", (TrainerCallback,), {event: method})()


def lose_connection():
    raise ConnectionError


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = trainer_in(tmp_path_factory.mktemp("unbroken"))
    trainer.train()
    return trainer._load().store.master(WEIGHT)


def test_a_retried_step_counts_no_gradient_twice(tmp_path, monkeypatch, unbroken):
    add, failures = Gradients.add, [torch.OutOfMemoryError()]

    def failing(self, parameter, gradient):
        if failures and self._names[parameter] == WEIGHT:
            raise failures.pop()
        add(self, parameter, gradient)

    monkeypatch.setattr(Gradients, "add", failing)
    (trainer := trainer_in(tmp_path)).train()
    assert not failures and torch.equal(trainer._load().store.master(WEIGHT), unbroken)


def test_resuming_with_no_checkpoint_starts_from_the_source(tmp_path, unbroken):
    model = tiny_model("llama")
    trainer = trainer_in(tmp_path, callbacks=[once("on_step_begin", 2, lose_connection)], model=model)
    with pytest.raises(ConnectionError):
        trainer.train()
    shutil.rmtree(tmp_path / "checkpoint-2")
    trainer.train(resume_from_checkpoint=True)
    assert torch.equal(trainer._load().store.master(WEIGHT), unbroken)


@pytest.mark.parametrize(
    ("event", "action", "settings"),
    [
        ("on_log", lose_connection, {}),
        ("on_step_end", terminate, {"save_only_model": True, "save_strategy": "steps", "save_steps": 2}),
    ],
)
def test_the_checkpoint_of_a_stopped_run_resumes(tmp_path, unbroken, event, action, settings):
    with pytest.raises((ConnectionError, SystemExit)):
        trainer_in(tmp_path, callbacks=[once(event, 2, action)], **settings).train()
    trainer = trainer_in(tmp_path, callbacks=[once("on_step_begin", 0, lambda: pytest.fail("began again"))])
    trainer.train(resume_from_checkpoint=True)
    assert torch.equal(trainer._load().store.master(WEIGHT), unbroken)


def test_a_signal_is_answered_before_evaluation(tmp_path):
    saved = []
    callbacks = [
        once("on_step_end", 2, terminate),
        once("on_evaluate", 2, lambda: saved.extend(tmp_path.glob("check*"))),
    ]
    with pytest.raises(SystemExit):
        trainer_in(tmp_path, callbacks=callbacks, eval_strategy="steps", eval_steps=2).train()
    assert saved == [tmp_path / "checkpoint-2"]


def test_a_signal_after_the_last_step_does_not_lose_the_model(tmp_path):
    class Late(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "train_loss" in logs:
                terminate()

    assert trainer_in(tmp_path, callbacks=[Late()]).train().global_step == 3


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    settings = {"max_steps": 9, "learning_rate": 0, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "resume_from_checkpoint": True}
    steps = [
        trainer_in(tmp_path, callbacks=[EarlyStoppingCallback(1)], **settings).train().global_step for _ in range(2)
    ]
    assert steps == [2, 2]


def test_a_refused_run_deletes_nothing_and_a_closed_one_saves_nothing(tmp_path):
    (first := trainer_in(tmp_path, max_steps=1, save_strategy="steps")).train()
    first.close()
    with pytest.raises(UsageError, match="closed"):
        first.save_model()
    with pytest.raises(UsageError, match="trace_path"):
        trainer_in(tmp_path, overwrite_output_dir=True, trace_path=str(tmp_path / "missing/trace.json")).train()
    assert (tmp_path / "checkpoint-1").exists()


def test_a_second_run_takes_a_changed_learning_rate(tmp_path):
    (trainer := trainer_in(tmp_path, max_steps=1)).train()
    trainer.args.learning_rate = 1e-7
    trainer.train()
    assert trainer.state.log_history[0]["learning_rate"] == 1e-7


def test_no_steps_and_undefined_schedules(tmp_path):
    assert trainer_in(tmp_path, max_steps=-1, num_train_epochs=0).train().global_step == 0
    with pytest.raises(UsageError, match="schedule is undefined"):
        trainer_in(tmp_path, lr_scheduler_type="polynomial", warmup_steps=3).train()


def test_a_collator_that_packs_is_checked_for_leaks(tmp_path, unbroken):
    (trainer := trainer_in(tmp_path, data_collator=DataCollatorWithFlattening())).train()
    assert relative_error(trainer._load().store.master(WEIGHT) - 1, unbroken - 1) < 1e-2
    with pytest.raises(UsageError, match="data_collator packs rows"):
        trainer_in(tmp_path, "lfm2", data_collator=DataCollatorWithFlattening()).train()


def test_a_passed_model_is_copied_at_once_and_let_go(tmp_path, unbroken):
    model = tiny_model("llama")
    trainer, weight = trainer_in(tmp_path, model=model), weakref.ref(model.lm_head.weight)
    model.model.norm.weight.data.fill_(7)
    del model
    gc.collect()
    assert weight() is None
    trainer.train()
    assert torch.equal(trainer._load().store.master(WEIGHT), unbroken)
    # Starting again needs the model. The refusal leaves the trained weights there to be saved.
    with pytest.raises(UsageError, match="has been freed"):
        trainer.train(resume_from_checkpoint=True)
    assert torch.equal(trainer._load().store.master(WEIGHT), unbroken)


def test_a_run_resumed_on_a_smaller_device_plans_for_that_one(tmp_path, unbroken):
    with pytest.raises(SystemExit):
        trainer_in(tmp_path, callbacks=[once("on_step_end", 2, terminate)], offload={"gpu_memory": "73GiB"}).train()
    (trainer := trainer_in(tmp_path, offload={"gpu_memory": "24GiB"})).train(resume_from_checkpoint=True)
    assert trainer._setup.plan.current.budget_bytes == 24 << 30
    assert torch.equal(trainer._load().store.master(WEIGHT), unbroken)


def test_running_out_of_memory_in_evaluation_leaves_the_plan_for_training(tmp_path, monkeypatch, caplog):
    trainer, forward, failures = trainer_in(tmp_path), StreamedModel.forward, [torch.OutOfMemoryError()]
    plan, expected = trainer._setup.plan, trainer.evaluate()["eval_loss"]
    training, evaluating = plan.current, plan.forward_plan(plan.workload)

    def failing(*args):
        if failures:
            raise failures.pop()
        return forward(*args)

    monkeypatch.setattr(StreamedModel, "forward", failing)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected) and "out of memory in evaluation" in caplog.text
    assert plan.current == training and plan.forward_plan(plan.workload).budget_bytes < evaluating.budget_bytes
