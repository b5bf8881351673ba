import copy
import errno
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from horizon.checkpoint import export
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.errors import HorizonError
from horizon.model.skeleton import auto_class, build_skeleton
from horizon.model.units import plan_units
from horizon.store import Store
from tests.helpers import TINY_CONFIGS, tiny_config, tiny_model

MODEL_TYPES = [name for name in TINY_CONFIGS if name not in ("bart", "prophetnet")]


def loaded(model, dtype=torch.float32, frozen=()):
    source = Source(model, TrainingArguments(output_dir="unused"))
    skeleton = build_skeleton(source.config, dtype)
    for name in frozen:
        skeleton.get_parameter(name).requires_grad_(False)
    store = Store(plan_units(skeleton))
    source.load(store, "cpu")
    return source, store


def distinct_model(model_type, seed=0, **changes):
    """No two tensors are alike, so a swap of norms or biases shows."""
    model = tiny_model(model_type, seed, **changes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_loads_as_transformers_does_and_exports_its_source(model_type, tmp_path):
    model = distinct_model(model_type)
    model.save_pretrained(tmp_path / "source", max_shard_size="200KB")
    source, store = loaded(tmp_path / "source", torch.bfloat16)
    reference = auto_class(model.config).from_pretrained(tmp_path / "source").state_dict()
    for name, entry in store.layout.entries.items():
        expected = reference[name] if entry.spec.trainable else reference[name].to(entry.spec.dtype)
        assert torch.equal(store.master(name), expected.float()), name

    source.export(store, tmp_path / "from_files")
    assert_same(tensors_in(tmp_path / "from_files"), tensors_in(tmp_path / "source"))
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "from_files" / name).read_bytes() == (tmp_path / "source" / name).read_bytes()

    in_memory = Source(model, TrainingArguments(output_dir="unused"))
    in_memory.export(store, tmp_path / "from_model")
    assert_same(tensors_in(tmp_path / "from_model"), tensors_in(tmp_path / "source"))
    assert in_memory.fingerprint == source.fingerprint


@pytest.mark.parametrize("file_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_dtype_comes_back_exactly_with_frozen_and_ignored_tensors(file_dtype, dtype, tmp_path):
    model = distinct_model("qwen3_moe").to(file_dtype)
    frozen = ["model.embed_tokens.weight", "model.layers.0.mlp.experts.gate_up_proj"]
    model.save_pretrained(tmp_path / "source")
    saved = tensors_in(tmp_path / "source")
    ignored = {"mtp.fc.weight": torch.randn(3, 5).half(), "mtp.count": torch.tensor(7), "mtp.none": torch.empty(0, 2)}
    save_file(saved | ignored, tmp_path / "source" / "model.safetensors")
    for origin, expected in ((tmp_path / "source", saved | ignored), (model, saved)):
        source, store = loaded(origin, dtype, frozen)
        source.export(store, tmp_path / "out")
        assert_same(tensors_in(tmp_path / "out"), expected)
        assert source.export_bytes(store.layout) == sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
@pytest.mark.parametrize("file_dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_released_model_is_freed_and_still_exported_as_it_was_given(model_type, file_dtype, tmp_path):
    distinct_model(model_type).to(file_dtype).save_pretrained(tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    model.generation_config.update(do_sample=True, temperature=0.5)
    model.save_pretrained(tmp_path / "expected")
    frozen = [name for name, _ in model.named_parameters()][::2]
    source, store = loaded(model, torch.bfloat16, frozen)
    source.release_model(store.layout)

    model.generation_config.temperature = 2.0
    model.requires_grad_(False)
    references = [weakref.ref(model), *(weakref.ref(each.zero_().untyped_storage()) for each in model.parameters())]
    assert all(reference() is not None for reference in references)
    del model
    gc.collect()
    assert all(reference() is None for reference in references)

    source.export(store, tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))
    assert AutoConfig.from_pretrained(tmp_path / "out").dtype == file_dtype
    assert GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.5
    assert source.fingerprint == loaded(tmp_path / "expected")[0].fingerprint


def test_releasing_a_model_copies_only_the_frozen_tensors_that_the_store_rounds():
    model = distinct_model("llama").bfloat16().float()
    model.lm_head.weight.data.normal_()
    model.model.norm.weight.data.normal_()
    source, store = loaded(model, torch.bfloat16, frozen=["model.embed_tokens.weight", "lm_head.weight"])
    source.release_model(store.layout)
    assert list(source._model.tensors) == ["lm_head.weight"]


def test_ties_subnormals_and_infinities_survive_and_nan_stays_nan(tmp_path):
    model = tiny_model("llama", vocab_size=1024, hidden_size=64).half()
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    model.model.embed_tokens.weight.data.view(-1).copy_(every_half)
    model.save_pretrained(tmp_path / "source")
    source, store = loaded(tmp_path / "source", torch.bfloat16)
    source.export(store, tmp_path / "out")
    exported = tensors_in(tmp_path / "out")["model.embed_tokens.weight"].view(-1)
    torch.testing.assert_close(exported, every_half, rtol=0, atol=0, equal_nan=True)


def transposed(tensors):
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}


def moe_vision_model():
    settings = copy.deepcopy(TINY_CONFIGS["qwen3_vl"])
    settings["text_config"] |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config = AutoConfig.for_model("qwen3_vl_moe", **settings)
    return auto_class(config).from_config(config)


@pytest.mark.parametrize(
    ("build", "rewrite"),
    [
        pytest.param(
            lambda: tiny_model("gpt2"),
            lambda tensors: {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()},
            id="no base-model prefix",
        ),
        pytest.param(
            lambda: tiny_model("gpt2"),
            lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"].clone()},
            id="both tied tensors",
        ),
        pytest.param(
            lambda: tiny_model("gpt2"),
            lambda tensors: {name.replace("transformer.wte", "lm_head"): tensor for name, tensor in tensors.items()},
            id="only the head of tied tensors",
        ),
        pytest.param(lambda: tiny_model("mixtral"), None, id="experts already fused"),
        pytest.param(lambda: tiny_model("mixtral", num_local_experts=12), dict, id="experts with two digits"),
        pytest.param(lambda: tiny_model("llava"), None, id="names as in memory"),
        pytest.param(moe_vision_model, dict, id="experts that need no transposing"),
        pytest.param(moe_vision_model, transposed, id="transposed experts"),
    ],
)
def test_trained_weights_are_written_in_the_form_that_the_source_had(build, rewrite, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "source", save_original_format=rewrite is not None)
    original = (rewrite or dict)(tensors_in(tmp_path / "source"))
    save_file({name: tensor.clone() for name, tensor in original.items()}, tmp_path / "source" / "model.safetensors")
    original = tensors_in(tmp_path / "source")
    source, store = loaded(tmp_path / "source", torch.bfloat16)
    for name in store.layout.entries:
        assert torch.equal(store.master(name), model.state_dict()[name]), name
        store.write(name, 2 * store.master(name))
    source.export(store, tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), {name: 2 * tensor for name, tensor in original.items()})


@pytest.mark.parametrize(
    ("stated", "dtype", "expected"),
    [
        (None, torch.bfloat16, torch.bfloat16),
        (None, torch.float32, torch.float32),
        ("float16", torch.float32, torch.half),
    ],
)
def test_a_config_is_exported_in_its_own_dtype_or_else_the_stores(stated, dtype, expected, tmp_path):
    source, store = loaded(tiny_config("mixtral", dtype=stated, tie_word_embeddings=True), dtype)
    source.export(store, tmp_path)
    assert {tensor.dtype for tensor in tensors_in(tmp_path).values()} == {expected}
    assert "lm_head.weight" not in tensors_in(tmp_path)
    for name, tensor in AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters():
        assert torch.equal(tensor.view(-1), next(store.read(name, expected)))


def test_stop_tokens_are_added_to_the_generation_config(tmp_path):
    model = tiny_model("llama", eos_token_id=2)
    model.generation_config.update(do_sample=True, temperature=0.5)
    model.save_pretrained(tmp_path / "source")
    for origin in (model, tmp_path / "source", model.config):
        source, store = loaded(origin)
        source.export(store, tmp_path / "out", stop_token_ids=[9, 2, 9])
        settings = GenerationConfig.from_pretrained(tmp_path / "out")
        assert settings.eos_token_id == [2, 9]
        assert (settings.temperature == 0.5) == (origin is not model.config)
    assert model.generation_config.eos_token_id == 2


def test_tokenizer_files_are_copied_as_they_are_unless_the_run_changed_them(tmp_path):
    folder = tmp_path / "source"
    tiny_model("llama").save_pretrained(folder)
    words = Tokenizer(WordLevel({"a": 0, "b": 1}, unk_token="a"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="b", chat_template="old").save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text((folder / "tokenizer_config.json").read_text() + "\n\n")
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "trainer_state.json").write_text("{}")
    source, store = loaded(folder)
    source.export(store, tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes()
    assert not (tmp_path / "out" / "trainer_state.json").exists()

    source.processor.chat_template = "new"
    source.export(store, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "new"

    given = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a")
    Source(folder, TrainingArguments(output_dir="unused"), given).export(store, tmp_path / "out")
    reloaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (reloaded.eos_token, reloaded.chat_template) == ("a", None)
    assert loaded(AutoModelForCausalLM.from_pretrained(folder))[0].processor.chat_template == "old"


def test_exporting_over_the_source_works_again_and_again_and_leaves_no_stale_shards(tmp_path, monkeypatch):
    distinct_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    expected = {name: tensor.clone() for name, tensor in tensors_in(tmp_path).items()}
    source, store = loaded(tmp_path, torch.bfloat16, frozen=["lm_head.weight"])
    for shard_bytes in (150_000, 150_000, 1 << 30, 300_000):
        monkeypatch.setattr(export, "SHARD_BYTES", shard_bytes)
        expected["model.norm.weight"] += 1
        store.write("model.norm.weight", expected["model.norm.weight"])
        written = set(source.export(store, tmp_path).checksums)
        index = {"model.safetensors.index.json"} if len(written) > 1 else set()
        assert {path.name for path in tmp_path.iterdir()} == written | index | {"config.json", "generation_config.json"}
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected)


@pytest.mark.parametrize("old_shard_bytes", [100_000, 1 << 30])
@pytest.mark.parametrize("new_shard_bytes", [100_000, 1 << 30])
def test_a_crash_at_any_point_leaves_all_of_the_old_model_or_all_of_the_new(
    old_shard_bytes, new_shard_bytes, tmp_path, monkeypatch
):
    models = [distinct_model("llama", seed, num_hidden_layers=1) for seed in (0, 1)]
    (source, old), (_, new) = map(loaded, models)
    monkeypatch.setattr(export, "SHARD_BYTES", old_shard_bytes)
    source.export(old, tmp_path)
    monkeypatch.setattr(export, "SHARD_BYTES", new_shard_bytes)
    seen = []

    def look_after(operation):
        def run(*arguments, **options):
            operation(*arguments, **options)
            state = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
            seen.append(int(torch.equal(state["lm_head.weight"], models[1].lm_head.weight)))
            assert_same(state, models[seen[-1]].state_dict())

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", look_after(Path.replace))
        patch.setattr(Path, "unlink", look_after(Path.unlink))
        source.export(new, tmp_path)
    assert seen == sorted(seen)
    assert seen[-1] == 1


def test_a_failed_export_says_why_and_changes_nothing(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    source, store = loaded(tiny_config("gpt2"))

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(HorizonError, match="No space left"):
        source.export(store, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
