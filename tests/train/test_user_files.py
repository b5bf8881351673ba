"""Horizon neither overwrites nor deletes a file that it did not write."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from horizon import UsageError
from horizon.checkpoint.ownership import FILE_LIST
from tests.train.runs import LORA, at, checkpoints, finished, new_trainer

MINE = '{"mine": 1}'
REPLACED = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
DELETED = "special_tokens_map.json", "added_tokens.json", "chat_template.json", "adapter_config.json"


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MINE)
    return path


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_in_the_way_of_the_export_is_refused_before_training(source, tmp_path, overwrite):
    trainer = new_trainer(source, tmp_path, overwrite_output_dir=overwrite)
    for name in (*REPLACED, *DELETED, "trainer_state.json", "model.safetensors.index.json"):
        path = plant(tmp_path / name)
        with pytest.raises(UsageError, match=f"{name}, which Horizon did not write"):
            trainer.train()
        with pytest.raises(UsageError, match=name):
            trainer.save_model(tmp_path)
        assert path.read_text() == MINE and not trainer.state.global_step
        path.unlink()


def test_other_files_and_identical_ones_are_no_obstacle(source, tmp_path):
    notes = plant(tmp_path / "notes.json")
    shutil.copy(source / "tokenizer.json", tmp_path)
    finished(source, tmp_path)
    assert notes.read_text() == MINE and "notes.json" not in json.loads((tmp_path / FILE_LIST).read_text())


def test_a_file_added_to_an_export_is_not_part_of_it(source, tmp_path):
    finished(source, tmp_path)
    plant(tmp_path / "added_tokens.json")
    for settings in ({"resume_from_checkpoint": True}, {"overwrite_output_dir": True}):
        with pytest.raises(UsageError, match="added_tokens"):
            finished(source, tmp_path, **settings)
    assert checkpoints(tmp_path) == [2]


@pytest.mark.parametrize("settings", [{}, LORA])
def test_an_export_from_before_files_were_listed_is_still_horizons(source, tmp_path, settings):
    finished(source, tmp_path, **settings)
    (tmp_path / FILE_LIST).unlink()
    finished(source, tmp_path, resume_from_checkpoint=True, max_steps=3, **settings and LORA | {"lora_merge": True})
    for name in (FILE_LIST, "model.safetensors"):
        (tmp_path / name).unlink()
    assert finished(source, tmp_path, overwrite_output_dir=True).state.global_step == 2


def test_a_file_that_appears_during_the_run_costs_neither_it_nor_the_model(source, tmp_path):
    with pytest.raises(UsageError, match=f"take the model from {tmp_path / 'model'}"):
        finished(source, tmp_path, callbacks=[at("on_step_end", 1, lambda: plant(tmp_path / "config.json"))])
    assert (tmp_path / "config.json").read_text() == MINE and (tmp_path / "model/model.safetensors").exists()


def test_the_model_is_also_rescued_when_a_script_names_the_runs_folder(source, tmp_path):
    trainer = new_trainer(source, tmp_path)
    trainer.train()
    plant(tmp_path / "config.json")
    with pytest.raises(UsageError, match=f"take the model from {tmp_path / 'model'}"):
        trainer.save_model(str(tmp_path))
    assert (tmp_path / "config.json").read_text() == MINE and (tmp_path / "model/model.safetensors").exists()


def test_files_in_checkpoint_folders_outlive_overwriting_rotation_and_replacing(source, tmp_path):
    mine = [plant(tmp_path / name) for name in ("checkpoint-7/notes.txt", "checkpoint-1/eval/scores.json")]
    settings = {"overwrite_output_dir": True, "save_steps": 1, "save_total_limit": 1}
    finished(source, tmp_path, **settings)
    mine.append(plant(tmp_path / "checkpoint-2/model.gguf"))
    finished(source, tmp_path, max_steps=3, **settings)
    assert checkpoints(tmp_path) == [3]
    assert {path for path in tmp_path.glob("checkpoint-[127]/**/*") if path.is_file()} == set(mine)
    assert all(path.read_text() == MINE for path in mine)


def test_another_trainers_checkpoint_is_never_deleted(source, tmp_path):
    theirs = shutil.copytree(source, tmp_path / "checkpoint-3")
    for key in "overwrite_output_dir", "resume_from_checkpoint":
        with pytest.raises(UsageError, match="checkpoint-3 is not a checkpoint that Horizon wrote"):
            finished(source, tmp_path, **{key: True})
    moved = theirs.rename(tmp_path / "aside")
    finished(source, tmp_path, max_steps=3, callbacks=[at("on_step_end", 1, lambda: moved.rename(theirs))])
    assert (tmp_path / "checkpoint-3-kept/model.safetensors").read_bytes() == (
        source / "model.safetensors"
    ).read_bytes()


def test_a_trace_replaces_only_a_trace(source, tmp_path):
    path = plant(tmp_path / "data.jsonl")
    trainer = new_trainer(source, tmp_path / "out", trace_path=str(path), save_strategy="no", max_steps=1)
    with pytest.raises(UsageError, match="trace_path"):
        trainer.train()
    assert path.read_text() == MINE
    path.unlink()
    for _ in range(2):
        trainer.train()
    assert json.loads(path.read_text())


def test_merging_keeps_the_adapter(source, tmp_path, caplog):
    finished(source, tmp_path / "later", **LORA)
    adapter = (tmp_path / "later/adapter_model.safetensors").read_bytes()
    finished(source, tmp_path / "later", lora_merge=True, resume_from_checkpoint=True, **LORA)
    finished(source, tmp_path / "once", lora_merge=True, save_strategy="no", **LORA)
    for folder in (tmp_path / "later", tmp_path / "once"):
        assert (folder / "adapter/adapter_model.safetensors").read_bytes() == adapter
        assert load_file(folder / "model.safetensors") and not list(folder.glob("adapter_*"))
        assert f"The adapter is in {folder / 'adapter'}" in caplog.text
    plant(tmp_path / "taken/adapter/adapter_model.safetensors")
    with pytest.raises(UsageError, match="adapter/adapter_model"):
        new_trainer(source, tmp_path / "taken", lora_merge=True, **LORA).train()
