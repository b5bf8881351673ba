import copy
import io
import json
import logging
import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.integrations import integration_utils

from horizon import TrainingArguments, UsageError
from horizon.dp import Ranks
from horizon.train import console
from horizon.train.callbacks import Callbacks, check_report_to
from horizon.train.console import setup_logging
from tests.helpers import tiny_model
from tests.train.runs import checkpoints, finished, small_model


@pytest.fixture(autouse=True)
def _notes():
    setup_logging()


def watch(*callbacks, model=None, **settings):
    return Callbacks(TrainingArguments(**settings), model, None, callbacks, Ranks())


def run(monitor, max_steps, eval_losses=(), state=None, until=None):
    eval_losses = iter(eval_losses)
    monitor.begin(max_steps, 1, state)
    while not monitor.control.should_training_stop and monitor.state.global_step != until:
        monitor.event("on_step_begin")
        monitor.state.global_step += 1
        monitor.progress(2.5, 1234.0, 3 * 2**30, 2**29)
        monitor.event("on_step_end")
        if monitor.control.should_log:
            monitor.log({"loss": 2.5})
        if monitor.control.should_evaluate:
            loss = next(eval_losses, 1.0)
            monitor.event("on_evaluate", metrics={"eval_loss": loss})
            monitor.state.best_metric = min(loss, monitor.state.best_metric or loss)
    monitor.end()


class Recorder(TrainerCallback):
    def __init__(self):
        self.flow, self.ended = [], 0

    def on_step_end(self, args, state, control, **kwargs):
        self.args = args
        self.flow.append((state.global_step, control.should_log, control.should_evaluate, control.should_save))
        control.should_evaluate = control.should_save = False

    def on_train_end(self, args, state, control, **kwargs):
        self.ended += 1


@pytest.mark.parametrize(
    "settings",
    [
        {"logging_steps": 0.25, "eval_strategy": "steps", "save_steps": 0.5},
        {"logging_steps": 3, "logging_first_step": True, "eval_strategy": "steps", "eval_steps": 2, "eval_delay": 3},
    ],
)
def test_logs_evaluates_and_saves_on_the_steps_that_transformers_does(settings, tmp_path):
    ours, theirs = Recorder(), Recorder()
    monitor = watch(ours, **settings)
    run(monitor, 7)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 7
    args = transformers.TrainingArguments(
        tmp_path, max_steps=7, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True, **settings
    )
    reference = transformers.Trainer(tiny_model("llama"), args, None, rows, rows, callbacks=[theirs])
    reference.train()
    assert ours.flow == theirs.flow
    logged = [entry["step"] for entry in reference.state.log_history if "loss" in entry]
    assert [entry["step"] for entry in monitor.state.log_history] == logged


def test_early_stopping_ends_a_resumed_run_where_it_ends_the_unbroken_one(tmp_path):
    def monitor():
        return watch(EarlyStoppingCallback(3), eval_strategy="steps", eval_steps=1, load_best_model_at_end=True)

    losses = [3, 2, 4, 4, 4, 4, 4]
    unbroken, first, second = monitor(), monitor(), monitor()
    run(unbroken, 7, losses)
    run(first, 7, losses, until=4)
    first.state.save_to_json(tmp_path / "state.json")
    run(second, 7, losses[4:], TrainerState.load_from_json(tmp_path / "state.json"))
    assert second.state.global_step == unbroken.state.global_step == 5


def test_callbacks_find_every_attribute_of_transformers_arguments():
    recorder = Recorder()
    run(watch(recorder, use_cpu=True, offload={"gpu_memory": "1GiB"}), 1)
    args = copy.deepcopy(recorder.args)
    assert all(hasattr(args, name) for name in transformers.TrainingArguments.__dataclass_fields__)
    assert (args.process_index, args.world_size, args.should_save, args.device.type) == (0, 1, True, "cpu")
    assert json.loads(args.to_json_string())["offload"]["gpu_memory"] == 2**30
    assert args.to_sanitized_dict()["train_batch_size"] == 8
    assert "deepspeed" not in args.to_dict()


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_stock_integrations_receive_the_loss(name, monkeypatch, tmp_path):
    service = MagicMock(__version__="3.0.0", __spec__=MagicMock())
    service.utils.validation.MAX_PARAM_VAL_LENGTH = service.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 100
    for module in (name, "wandb.sdk", "wandb.sdk.lib", "wandb.sdk.lib.config_util", "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, module, service)
    monkeypatch.setattr(integration_utils, f"is_{name}_available", lambda: True)
    monitor = watch(model=tiny_model("llama"), report_to=name, logging_steps=1, output_dir=tmp_path)
    run(monitor, 1)
    assert any("loss" in str(call) and "2.5" in str(call) for call in service.mock_calls)
    assert any("learning_rate" in str(call) for call in service.mock_calls)


def test_an_integration_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(integration_utils, "get_available_reporting_integrations", lambda: ["wandb"])
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    for name, cause in [("mlflow", "not installed"), ("wand", "any of .*wandb"), ("wandb", "WANDB_LOG_MODEL")]:
        with pytest.raises(UsageError, match=cause):
            check_report_to(TrainingArguments(report_to=name))


def test_the_end_is_announced_once_and_not_after_a_failure():
    recorder = Recorder()
    monitor = watch(recorder)
    monitor.end()
    with pytest.raises(ZeroDivisionError):
        try:
            monitor.begin(2, 1)
            raise ZeroDivisionError
        finally:
            monitor.end()
    assert recorder.ended == 0
    run(monitor, 2)
    monitor.end()
    assert recorder.ended == 1


def test_plain_lines_are_sparse_but_never_absent(monkeypatch, capsys):
    monitor = watch(logging_steps=500)
    monkeypatch.setattr(console, "time", MagicMock(monotonic=lambda: 10.0 * monitor.state.global_step))
    run(monitor, 8)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["1/8", "4/8", "7/8"]
    assert lines[1] == "step 4/8  loss 2.5  1,234 tokens/s  host 3.0 GiB  GPU 0.5 GiB  0:00:40 left"


@pytest.mark.parametrize("disable_tqdm", [None, True])
def test_a_terminal_gets_a_bar_unless_it_is_disabled(disable_tqdm, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    run(watch(logging_steps=2, disable_tqdm=disable_tqdm), 3)
    assert ("━" in terminal.getvalue()) == (not disable_tqdm)
    assert "1,234 tokens/s" in terminal.getvalue() and "step 2/3" in terminal.getvalue()
    assert sys.stderr is terminal


def test_notes_print_once_as_plain_text(capsys, caplog):
    setup_logging()
    logging.getLogger("horizon.data").warning("[red]row \x1b[2J")
    assert capsys.readouterr().err == "Warning: [red]row \\x1b[2J\n"
    assert len(caplog.records) == 1


def test_notes_are_left_to_a_program_that_prints_them_itself(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler()])
    logging.getLogger("horizon.data").info("once")
    assert capsys.readouterr().err == "once\n"


def test_counts_for_each_epoch_hold_in_a_run_that_is_counted_in_steps(tmp_path):
    settings = {"eval_split": 4, "evals_per_epoch": 2, "saves_per_epoch": 3, "max_steps": 9}
    trainer = finished(small_model(), tmp_path, **settings)  # An epoch has six steps.
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [3, 6, 9]
    assert checkpoints(tmp_path) == [2, 4, 6, 8, 9]
