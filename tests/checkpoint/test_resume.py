"""Saving and resuming through the trainer."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast, TrainerCallback

from horizon import Trainer, TrainingArguments
from horizon.errors import HorizonError, UsageError
from tests.checkpoint import make_format_1
from tests.helpers import random_rows, tiny_model

# With the 14 rows, an epoch has four steps.
SETTINGS = {
    "use_cpu": True,
    "bf16": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "logging_steps": 4,
    "max_steps": 9,
    "save_steps": 3,
}
# No training row has these tokens, so their loss rises with every step.
UNSEEN_ROWS = [{"input_ids": [9, 0, 1, 2, 251, 252, 253, 254]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("gpt2", num_hidden_layers=1, resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1).save_pretrained(folder)
    return str(folder)


def new_trainer(model, folder, callbacks=(), rows=None, eval_rows=None, **settings):
    args = TrainingArguments(output_dir=str(folder), **SETTINGS | settings)
    return Trainer(model, args, train_dataset=rows or random_rows(14), eval_dataset=eval_rows, callbacks=callbacks)


def masters(trainer):
    return {name: trainer._load().store.master(name) for name in trainer._load().store.layout.entries}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*checkpoint-*"))


class OnStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **_):
        self.action(state.global_step)


@pytest.mark.parametrize("bf16", [False, True])
def test_resuming_inside_the_second_epoch_with_dropout_and_shuffling_is_bit_exact(model, tmp_path, bf16):
    unbroken = new_trainer(model, tmp_path / "unbroken", bf16=bf16)
    expected = unbroken.train()
    steps = []
    resumed = new_trainer(model, tmp_path / "resumed", [OnStep(steps.append)], bf16=bf16)
    result = resumed.train(tmp_path / "unbroken" / "checkpoint-6")
    assert steps == [7, 8, 9]
    assert_equal(masters(resumed), masters(unbroken))
    assert result.training_loss == expected.training_loss
    losses = [[row["loss"] for row in each.state.log_history if "loss" in row] for each in (resumed, unbroken)]
    assert losses[0] == losses[1] != []


def test_a_damaged_newest_checkpoint_gives_way_with_its_step_and_data_position(model, tmp_path):
    unbroken = new_trainer(model, tmp_path)
    unbroken.train()
    with (tmp_path / "checkpoint-9/state/00001.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    steps = []
    resumed = new_trainer(model, tmp_path, [OnStep(steps.append)])
    resumed.train(True)
    assert steps == [7, 8, 9]
    assert_equal(masters(resumed), masters(unbroken))


def test_an_earlier_run_is_neither_overwritten_nor_resumed_with_other_inputs(model, tmp_path):
    new_trainer(model, tmp_path, max_steps=1).train()
    with pytest.raises(UsageError, match="earlier run"):
        new_trainer(model, tmp_path).train()
    with pytest.raises(UsageError, match="the data set changed"):
        new_trainer(model, tmp_path, rows=random_rows(14, seed=1)).train(True)
    with pytest.raises(UsageError, match="the model changed"):
        new_trainer(tiny_model("gpt2", seed=1, num_hidden_layers=1), tmp_path).train(True)
    with pytest.raises(UsageError, match="set bf16: true"):
        new_trainer(model, tmp_path, bf16=False).train(True)
    new_trainer(model, tmp_path, max_steps=2, overwrite_output_dir=True).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_a_second_run_is_kept_out_while_the_first_trains(model, tmp_path):
    refusals = []

    def intrude(step):
        with pytest.raises(UsageError, match="another run is using") as caught:
            new_trainer(model, tmp_path).train(True)
        refusals.append(caught)

    new_trainer(model, tmp_path, [OnStep(intrude)], max_steps=1).train()
    assert len(refusals) == 1


def test_a_disk_that_fills_gives_a_clear_error_and_the_run_resumes(model, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = OnStep(lambda step: step == 5 and monkeypatch.setattr(os, "fsync", fail))
    with pytest.raises(HorizonError, match="checkpoint-6: the disk is full"):
        new_trainer(model, tmp_path, [fill], save_total_limit=1).train()
    monkeypatch.undo()
    assert checkpoints(tmp_path) == ["checkpoint-3"]
    assert new_trainer(model, tmp_path).train(True).global_step == 9


def test_too_small_a_disk_is_refused_before_the_first_step(model, tmp_path, monkeypatch):
    usage, steps = shutil.disk_usage(tmp_path), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=500_000))
    with pytest.raises(UsageError, match="lower save_total_limit"):
        new_trainer(model, tmp_path, [OnStep(steps.append)]).train()
    assert not steps


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_run_ends_on_the_best_model(model, tmp_path, save_only_model):
    by_step = {}
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3, "save_total_limit": 1}
    trainer = new_trainer(
        model,
        tmp_path,
        [OnStep(lambda step: by_step.update({step: masters(trainer)}))],
        eval_rows=UNSEEN_ROWS,
        save_only_model=save_only_model,
        **settings,
    )
    trainer.train()
    losses = {row["step"]: row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row}
    assert min(losses, key=losses.get) == 3
    assert checkpoints(tmp_path) == ["checkpoint-3", "checkpoint-9"]
    assert_equal(masters(trainer), by_step[3])


def test_the_best_model_is_found_in_the_folder_that_the_run_came_from(model, tmp_path):
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3}
    first, second = (new_trainer(model, tmp_path / name, eval_rows=UNSEEN_ROWS, **settings) for name in ("a", "b"))
    first.train()
    second.train(tmp_path / "a" / "checkpoint-6")
    assert second.state.best_global_step == 3
    assert_equal(masters(second), masters(first))


def test_a_base_model_is_exported_as_it_came_and_stops_at_the_end_of_a_turn(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model("llama", eos_token_id=1).half().save_pretrained(source)
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["mtp.head.weight"] = torch.randn(4, 4)
    save_file(tensors, source / "model.safetensors")
    vocabulary = ["<unk>", "<eos>", "<start>", "<end>", "user", "assistant", "hi", "hello"]
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(vocabulary[:4])
    template = (
        "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant {% endif %}"
    )
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", chat_template=template).save_pretrained(source)
    talk = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]}
    new_trainer(source, out, rows=[talk] * 2).save_model()
    assert_equal(load_file(out / "model.safetensors"), tensors)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert GenerationConfig.from_pretrained(out).eos_token_id == [1, vocabulary.index("<end>")]


def test_a_checkpoint_of_format_1_resumes_to_known_weights(tmp_path):
    folder = shutil.copytree(make_format_1.FOLDER, tmp_path / "copy")
    expected = load_file(folder / "expected.safetensors")
    by_step = {}

    class Record(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            by_step[state.global_step] = masters(trainer)

    trainer = make_format_1.new_trainer(folder, [Record()])
    trainer.train(True)
    AutoModelForCausalLM.from_pretrained(folder / "run" / "checkpoint-2")
    assert_equal(by_step[2], {name: expected[f"2/{name}"] for name in by_step[2]})
    # Processors differ in how they round bf16 products, so the further steps are equal only nearly.
    moved = torch.cat([(master - by_step[2][name]).view(-1) for name, master in masters(trainer).items()])
    known = torch.cat([(expected[f"4/{name}"] - expected[f"2/{name}"]).view(-1) for name in by_step[2]])
    assert (moved - known).norm() < 0.03 * known.norm()


@pytest.fixture(scope="module")
def run_process(model, tmp_path_factory):
    command = [sys.executable, "-m", "tests.checkpoint.processes"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, text=True, **pipes) as parent:

        def send(folder, kill=None, model=model, **settings):
            request = {"model": model, "settings": SETTINGS | settings | {"output_dir": str(folder)}, "kill": kill}
            print(json.dumps(request), file=parent.stdin, flush=True)

        def run(*arguments, **settings):
            send(*arguments, **settings)
            return json.loads(parent.stdout.readline())

        send(tmp_path_factory.mktemp("warm-up"), max_steps=1)
        yield run


def final_weights(folder):
    """The source is in fp32, so these are the exact masters."""
    return load_file(folder / "model.safetensors")


def test_a_process_killed_at_twenty_random_moments_ends_with_the_same_weights(run_process, tmp_path):
    draw = random.Random(0)
    kills = [
        {"after_steps": draw.randint(0, 1)}
        | ({"operation": draw.randint(0, 110)} if index % 2 else {"seconds": draw.uniform(0, 0.03)})
        for index in range(20)
    ]
    settings = {"max_steps": sum(kill["after_steps"] + 1 for kill in kills) + 1, "save_total_limit": 1}
    assert run_process(tmp_path / "unbroken", save_strategy="no", **settings)["status"] == 0
    folder, during_a_save, newest = tmp_path / "killed", 0, 0
    for kill in kills:
        assert run_process(folder, kill, save_steps=1, **settings)["status"] == -signal.SIGKILL
        during_a_save += any(folder.glob(".partial-checkpoint-*"))
        step = max((int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*")), default=0)
        assert step >= newest + kill["after_steps"]
        newest = step
    assert 5 <= during_a_save < 20
    assert run_process(folder, save_steps=100, **settings)["status"] == 0
    assert_equal(final_weights(folder), final_weights(tmp_path / "unbroken"))
    assert checkpoints(folder) == [f"checkpoint-{settings['max_steps']}"]


def test_a_kill_during_a_save_leaves_the_only_kept_checkpoint_to_resume(run_process, tmp_path):
    settings = {"save_steps": 1, "save_total_limit": 1, "max_steps": 3}
    assert run_process(tmp_path, {"after_steps": 1, "operation": 40}, **settings)["status"] == -signal.SIGKILL
    assert checkpoints(tmp_path) == [".partial-checkpoint-2", "checkpoint-1"]
    assert run_process(tmp_path, {"after_steps": 1}, **settings)["status"] == -signal.SIGKILL
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_sigterm_and_ctrl_c_finish_the_step_save_and_exit(run_process, tmp_path):
    assert run_process(tmp_path / "unbroken", save_steps=100)["status"] == 0
    folder = tmp_path / "stopped"
    for number, step in ((signal.SIGTERM, 2), (signal.SIGINT, 4)):
        assert run_process(folder, {"after_steps": 1, "number": number}, save_steps=100)["status"] == 128 + number
        assert checkpoints(folder)[-1] == f"checkpoint-{step}"
    assert run_process(folder, save_steps=100)["status"] == 0
    assert_equal(final_weights(folder), final_weights(tmp_path / "unbroken"))


def test_loading_twenty_saves_and_resuming_need_no_more_memory_than_training(run_process, tmp_path):
    # The store is large enough for a second copy of the state, or a mapped file, to show.
    large = tiny_model("llama", vocab_size=256, num_hidden_layers=1, intermediate_size=32768)
    large.bfloat16().save_pretrained(tmp_path / "model")
    settings = {"model": str(tmp_path / "model"), "max_steps": 20, "save_total_limit": 1}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    training = run_process(tmp_path / "plain", save_strategy="no", **settings)
    saving = run_process(tmp_path / "saved", save_steps=1, **settings)
    resuming = run_process(tmp_path / "saved", **settings | {"max_steps": 21})
    assert [each["status"] for each in (training, saving, resuming)] == [0, 0, 0]
    assert max(saving["peak_bytes"], resuming["peak_bytes"]) <= 1.05 * training["peak_bytes"]
