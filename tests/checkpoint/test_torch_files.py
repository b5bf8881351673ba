import json
import os
import pathlib
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from horizon.checkpoint.merge import merge_adapter
from horizon.errors import UsageError
from horizon.model import saved_adapter
from horizon.store.torch_file import TorchFile
from tests.checkpoint.test_export import assert_same, distinct_model, loaded, tensors_in
from tests.train.runs import LORA, finished, new_trainer, same_weights

BIN = "pytorch_model.bin"


def save_as_bin(model, folder, shards=1, **options):
    """As transformers 4 did: with the files' older names, and with a tied head beside its embedding."""
    model.save_pretrained(folder)
    state = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    (folder / "model.safetensors").unlink()
    if model.config.tie_word_embeddings:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    files = {name: BIN if shards == 1 else f"pytorch_model-{i % shards}.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / f"{BIN}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return state


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_bin_files_load_as_in_transformers_and_export_as_safetensors(tmp_path, model_type, options):
    saved = save_as_bin(distinct_model(model_type).half(), tmp_path / "source", **options)
    source, store = loaded(tmp_path / "source")
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    for name in store.layout.entries:
        assert torch.equal(store.master(name), reference.state_dict()[name].float()), name
    source.export(store, tmp_path / "export")
    assert_same(tensors_in(tmp_path / "export"), saved)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_same(exported.state_dict(), reference.state_dict())
    assert exported.num_parameters() == reference.num_parameters()  # A tied head is still tied.


def test_safetensors_are_preferred_as_in_transformers(tmp_path):
    save_as_bin(distinct_model("llama"), tmp_path)
    newer = distinct_model("llama", seed=1)
    newer.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / BIN).exists()
    assert torch.equal(loaded(tmp_path)[1].master("lm_head.weight"), newer.lm_head.weight)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "LoRA"])
def test_a_run_resumes_bit_for_bit(tmp_path, settings):
    save_as_bin(distinct_model("qwen3"), tmp_path / "source")
    unbroken = finished(tmp_path / "source", tmp_path / "run", save_steps=1, **settings)
    resumed = new_trainer(tmp_path / "source", tmp_path / "again", **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    assert same_weights(resumed, unbroken)


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_an_adapter_in_a_bin_file_merges_as_in_peft(tmp_path, monkeypatch, place):
    distinct_model("llama").save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert not list((tmp_path / "adapter").glob("*.safetensors"))

    def download(_, allow_patterns, **__):
        (tmp_path / "cache").mkdir(exist_ok=True)
        for path in [path for pattern in allow_patterns for path in (tmp_path / "adapter").glob(pattern)]:
            shutil.copy(path, tmp_path / "cache")
        return tmp_path / "cache"

    monkeypatch.setattr(saved_adapter, "snapshot_download", download)
    merge_adapter(tmp_path / "adapter" if place == "folder" else "owner/lora", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


def test_views_scalars_and_parameters_are_read_in_the_models_order(tmp_path):
    base = torch.randn(6, 7, 5)
    state = {"transposed": base.permute(2, 0, 1), "part": base[2:, 1], "scalar": base[0, 0, 3], "empty": base[:0]}
    state["parameter"] = torch.nn.Parameter(base.clone())
    torch.save(state | {"_extra_state": None}, tmp_path / BIN)
    file = TorchFile(tmp_path / BIN)
    (tmp_path / BIN).unlink()
    assert file.tensors.keys() == state.keys()
    for name, tensor in state.items():
        for start in range(max(tensor.numel(), 1)):
            assert torch.equal(file.read(name, start, 50), tensor.flatten()[start : start + 50]), (name, start)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_nothing_but_tensors_is_unpickled(tmp_path, monkeypatch, zipped):
    state = save_as_bin(distinct_model("llama"), tmp_path)
    torch.save(state | {"extra": Touch(tmp_path / "ran")}, tmp_path / BIN, _use_new_zipfile_serialization=zipped)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(UsageError, match="holds Python objects") as caught:
        loaded(tmp_path)
    assert "weights_only" not in str(caught.value)
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / BIN, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, _: os.truncate(path, 50_000), "is not a whole PyTorch file"),
        (lambda path, _: os.truncate(path, 0), "is not a whole PyTorch file"),
        (lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is damaged"),
        (lambda path, state: torch.save({"state_dict": state, "epoch": 3}, path), "is not a state dict"),
        (
            lambda path, state: torch.save(state | {"lm_head.weight": torch.ones(2, device="meta")}, path),
            "holds lm_head",
        ),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(tmp_path, spoil, message):
    spoil(tmp_path / BIN, save_as_bin(distinct_model("llama"), tmp_path))
    with pytest.raises(UsageError, match=f"{BIN} {message}") as caught:
        loaded(tmp_path)
    assert "\n" not in str(caught.value)
