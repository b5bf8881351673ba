import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from horizon import HorizonError, UsageError
from horizon.cli import main
from horizon.config import load_recipe
from tests.helpers import tiny_model


def horizon(*words):
    with pytest.raises(SystemExit) as caught:
        main(list(words))
    return caught.value.code


@pytest.fixture
def starter(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert horizon("init") == 0
    capsys.readouterr()


@pytest.fixture
def trainer_class(starter, monkeypatch):
    module = MagicMock()
    monkeypatch.setitem(sys.modules, "horizon.train.trainer", module)
    return module.Trainer


def test_init_writes_a_recipe_and_data_that_holds_questions_out(starter):
    args = load_recipe("recipe.yaml")
    train, held_out = (
        {json.loads(line)["messages"][1]["content"] for line in Path(spec.path).read_text().splitlines()}
        for spec in args.datasets + args.eval_datasets
    )
    assert train and held_out and not train & held_out


@pytest.mark.parametrize("name", ["recipe.yaml", "data/eval.jsonl", "data"])
def test_init_overwrites_nothing(name, tmp_path, capsys):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert horizon("init", str(tmp_path)) == 2
    assert str(mine) in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_train_passes_overrides_on_and_saves(trainer_class):
    assert horizon("train", "recipe.yaml", "--max_steps", "-1", "seed=7", "--packing", "--num_epochs=5") == 0
    args = trainer_class.call_args.kwargs["args"]
    assert (args.seed, args.packing, args.num_train_epochs) == (7, True, 5)
    assert [call[0] for call in trainer_class.return_value.method_calls] == ["train", "save_model", "close"]


def test_a_stopped_run_is_not_saved_as_finished(trainer_class):
    trainer_class.return_value.train.side_effect = SystemExit(128 + signal.SIGTERM)
    assert horizon("train", "recipe.yaml") == 143
    trainer_class.return_value.save_model.assert_not_called()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UsageError("[red]wrong\nrow \x1b[2J"), 2, "Error: [red]wrong row \\x1b[2J\n"),
        (HorizonError("The disk is full."), 1, "Error: The disk is full.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_gives_its_status_and_one_line(trainer_class, capsys, error, status, message):
    trainer_class.return_value.train.side_effect = error
    assert horizon("train", "recipe.yaml") == status
    assert capsys.readouterr().err == message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.yaml"], "missing.yaml: No such file"),
        (["data/eval.jsonl"], "line 2"),
        (["--seed", "1", "recipe.yaml"], "Put the recipe first"),
        (["recipe.yaml", "model_name_or_path=null"], "does not set model_name_or_path"),
        (["recipe.yaml", "datasets=[]"], "does not set datasets"),
        (["recipe.yaml", "eval_datasets=null"], "Set eval_datasets or eval_split"),
    ],
)
def test_a_mistake_is_reported_before_training_starts(trainer_class, capsys, words, cause):
    assert horizon("train", *words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    trainer_class.assert_not_called()


def test_a_wrong_key_is_answered_without_importing_torch(starter):
    command = [sys.executable, "-X", "importtime", "-m", "horizon", "train", "recipe.yaml", "lerning_rate=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    *imports, message = result.stderr.splitlines()
    assert (result.returncode, message) == (2, "Error: Unknown key 'lerning_rate'. Did you mean 'learning_rate'?")
    modules = {line.split("|")[-1].strip() for line in imports}
    assert "pydantic" in modules and not modules & {"torch", "transformers", "datasets"}


AXOLOTL = "base_model: org/model\nadapter: lora\nload_in_8bit: true\ndatasets: [{path: a}]\nfsdp: [full_shard]\n"


def test_convert_prints_the_recipe_and_its_notes_apart_without_importing_torch(tmp_path):
    (path := tmp_path / "axolotl.yaml").write_text(AXOLOTL)
    command = [sys.executable, "-X", "importtime", "-m", "horizon", "convert", str(path), "micro_batch_size=6"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    for note in ("adapter -> use_peft", "no effect in Horizon: fsdp", "A step holds 6 rows", "Warning: load_in_8bit"):
        assert note in result.stderr
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in modules and not modules & {"torch", "transformers", "datasets"}
    (converted := tmp_path / "converted.yaml").write_text(result.stdout)
    assert load_recipe(converted) == load_recipe(path, ["micro_batch_size=6"])


@pytest.mark.parametrize("command", ["convert", "train", "plan", "preview", "verify"])
def test_every_command_lists_all_problems(command, tmp_path, capsys):
    (path := tmp_path / "axolotl.yaml").write_text(AXOLOTL + "optimizer: lion_8bit\nsed: 1\nweight_decay: -1")
    assert horizon(command, str(path)) == 2
    printed = capsys.readouterr()
    starts = [line.split()[:2] for line in printed.err.splitlines()]
    assert not printed.out and starts == [["Error:", word] for word in ("Unknown", "optim:", "weight_decay")]


def test_train_stops_early_and_names_the_trackers_project(trainer_class, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "another")
    assert horizon("train", "recipe.yaml", "early_stopping_patience=3", "wandb_project=mine") == 0
    given = trainer_class.call_args.kwargs
    assert [callback.early_stopping_patience for callback in given["callbacks"]] == [3]
    assert (given["args"].metric_for_best_model, given["args"].report_to) == ("loss", ["wandb"])
    assert os.environ["WANDB_PROJECT"] == "mine"


def test_preview_prints_as_many_rows_as_asked(starter, capsys):
    words = Tokenizer(models.WordLevel({"?": 0, "<eos>": 1, "one": 2, "two": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained("model")
    tiny_model("llama").save_pretrained("model")
    Path("rows.jsonl").write_text('{"text": "one two one"}\n' * 4)
    overrides = ["model_name_or_path=model", "datasets=rows.jsonl", "eval_datasets=rows.jsonl"]
    assert horizon("preview", "recipe.yaml", "--rows", "2", *overrides) == 0
    assert capsys.readouterr().out.count("--- Row") == 2
