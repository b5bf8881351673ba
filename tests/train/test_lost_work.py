"""A failure leaves a checkpoint, a side job ends no run, and nothing is passed over in silence."""

import json
import signal

import pytest
import torch
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from horizon import HorizonError, UsageError
from horizon.optim import Optimizer
from tests.data.samples import assistant, user
from tests.data.test_images import picture, tiny_processor
from tests.helpers import logged, tiny_model
from tests.train.runs import ROWS, at, checkpoints, finished, new_trainer, same_weights, small_model


def fail():
    raise ValueError("planted")


class Collator:
    def __init__(self, failing_call=None):
        self.calls, self.failing_call = 0, failing_call

    def __call__(self, rows):
        self.calls += 1
        if self.calls == self.failing_call:
            fail()
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": ids}


RUN = {"max_steps": 5, "eval_dataset": ROWS[:2], "eval_strategy": "steps", "eval_steps": 4, "save_only_model": True}


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    return finished(source, tmp_path_factory.mktemp("unbroken"), data_collator=Collator(), **RUN)


@pytest.mark.parametrize(
    ("fault", "saved"),
    [
        ({"data_collator": Collator(4)}, 3),
        ({"data_collator": Collator(6)}, 4),  # in the evaluation
        ({"callbacks": [at("on_step_begin", 3, fail)]}, 3),
        ({"callbacks": [at("on_optimizer_step", 2, fail)]}, 3),
        ({"callbacks": [at("on_step_end", 3, fail)]}, 3),
        ({"callbacks": [at("on_evaluate", 4, fail)]}, 4),
        ({"callbacks": [at("on_train_end", 5, fail)]}, 5),
    ],
)
def test_an_exception_leaves_a_checkpoint_that_resumes_exactly(source, tmp_path, unbroken, fault, saved):
    with pytest.raises(ValueError, match="planted"):
        finished(source, tmp_path, **{"data_collator": Collator()} | RUN | fault)
    assert checkpoints(tmp_path) == [saved]
    resumed = finished(source, tmp_path, data_collator=Collator(), resume_from_checkpoint=True, **RUN)
    assert same_weights(resumed, unbroken)


def test_a_failing_stream_leaves_a_checkpoint(source, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from [{"input_ids": [3, 4]}] * 1500
            fail()

    with pytest.raises(ValueError, match="planted"):
        finished(source, tmp_path, train_dataset=Stream(), per_device_train_batch_size=250, max_steps=20)
    assert checkpoints(tmp_path) == [3]


def test_an_image_that_becomes_unreadable_leaves_a_checkpoint(tmp_path, monkeypatch):
    processor, changes = tiny_processor("llava", monkeypatch)
    paths = [tmp_path / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths):
        picture(number).save(path)
    rows = [{"messages": [user("<image>What?"), assistant("Noise.")], "images": [str(path)]} for path in paths]
    settings = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "max_steps": 6}
    settings |= {"processing_class": processor, "callbacks": [at("on_step_end", 1, lambda: paths[4].write_bytes(b""))]}
    with pytest.raises(HorizonError, match="Since the run began"):
        finished(tiny_model("llava", **changes), tmp_path / "out", train_dataset=rows, **settings)
    assert checkpoints(tmp_path / "out") == [4]


def test_a_step_whose_update_has_begun_is_not_saved_as_the_one_before(source, tmp_path, monkeypatch):
    submit, calls = Optimizer.submit, []

    def failing(*arguments):
        calls.append(submit(*arguments))
        if len(calls) == 2:
            fail()

    monkeypatch.setattr(Optimizer, "submit", failing)
    with pytest.raises(ValueError, match="planted"):
        finished(source, tmp_path, max_grad_norm=1)
    assert not checkpoints(tmp_path)


def test_sighup_saves_and_exits_unless_it_is_ignored(source, tmp_path):
    def hang_up():
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # which would end pytest
        signal.raise_signal(signal.SIGHUP)

    settings = {"max_steps": 4, "callbacks": [at("on_step_begin", 2, hang_up)]}
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            finished(source, tmp_path / "terminal", **settings)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        finished(source, tmp_path / "nohup", **settings)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (checkpoints(tmp_path / "terminal"), checkpoints(tmp_path / "nohup")) == ([3], [4])


def test_a_lost_trace_or_integration_draws_one_warning(source, tmp_path, monkeypatch, caplog):
    class Tracker(TrainerCallback):
        def on_log(self, *_, **__):
            fail()

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tracker", Tracker)
    monkeypatch.setattr(integration_utils, "get_available_reporting_integrations", lambda: ["tracker"])
    trace = tmp_path / "trace.json"
    settings = {"trace_path": str(trace), "report_to": "tracker", "callbacks": [at("on_step_end", 1, trace.unlink)]}
    assert finished(source, tmp_path, max_steps=4, **settings).state.global_step == 4
    assert caplog.text.count("goes on without a trace") == caplog.text.count("Tracker failed in on_log") == 1


def test_resuming_a_finished_run_says_so_and_which_key_won(source, tmp_path, caplog):
    finished(source, tmp_path, resume_from_checkpoint=True, overwrite_output_dir=True)
    assert "already complete" not in caplog.text and "wins over" not in caplog.text
    finished(source, tmp_path, resume_from_checkpoint=True, overwrite_output_dir=True)
    assert "already complete" in caplog.text and "resume_from_checkpoint wins over overwrite_output_dir" in caplog.text


def test_a_model_that_was_passed_in_is_said_to_be_untrained(source, tmp_path, caplog):
    new_trainer(source, tmp_path / "folder").train()
    assert "old weights" not in caplog.text
    model = small_model()
    new_trainer(model, tmp_path / "object").train()
    assert "old weights" in caplog.text and "trainer.save_model()" in caplog.text
    caplog.clear()
    with pytest.raises(ZeroDivisionError):
        new_trainer(model, tmp_path / "failed", callbacks=[at("on_step_end", 1, lambda: 1 / 0)]).train()
    assert "old weights" in caplog.text


def test_changed_arguments_apply_in_full(source, tmp_path):
    changes = {"max_steps": 4, "learning_rate": 0.01, "save_steps": 1, "logging_steps": 2, "eval_strategy": "steps"}
    changes |= {"seed": 1, "max_grad_norm": 0.5, "per_device_train_batch_size": 4}
    expected = finished(source, tmp_path / "built", eval_dataset=ROWS, **changes)
    trainer = new_trainer(source, tmp_path / "changed", eval_dataset=ROWS)
    for key, value in changes.items():
        setattr(trainer.args, key, value)
    trainer.train()
    assert checkpoints(tmp_path / "changed") == [1, 2, 3, 4]
    for key in ("loss", "eval_loss"):
        assert logged(trainer, key) == pytest.approx(logged(expected, key), rel=1e-5) and len(logged(trainer, key)) == 2


@pytest.mark.parametrize(
    ("key", "value"), [("max_length", 4), ("use_peft", True), ("optim", "adamw_8bit"), ("eval_strategy", "epoch")]
)
def test_other_changed_arguments_are_refused_by_name(source, tmp_path, key, value):
    trainer = new_trainer(source, tmp_path)
    setattr(trainer.args, key, value)
    for call in (trainer.train, trainer.save_model):
        with pytest.raises(UsageError, match=f"^{key}"):
            call()


def test_held_out_rows_are_evaluated_at_the_end(source, tmp_path):
    for resume in (False, True):
        finished(source, tmp_path, eval_split=4, resume_from_checkpoint=resume)
        history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
        assert [entry["step"] for entry in history if "eval_loss" in entry] == [2]
