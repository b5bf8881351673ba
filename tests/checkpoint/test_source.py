import gc
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.model.skeleton import build_skeleton
from horizon.model.units import plan_units
from horizon.store import Store
from horizon.store.files import TensorFile
from tests.checkpoint.releases import edit_config, edit_weights
from tests.helpers import tiny_config, tiny_model


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty cache, and no network."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def folder(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def source_of(model, **settings):
    return Source(model, TrainingArguments(output_dir="unused", **settings))


def load(model, dtype=torch.float32, device="cpu", **settings):
    source = source_of(model, **settings)
    with torch.random.fork_rng(devices=[]):
        store = Store(plan_units(build_skeleton(source.config, dtype)))
    source.load(store, device)
    return {name: store.master(name) for name in store.layout.entries}


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny_model("mixtral").save_pretrained(folder, max_shard_size="200KB")
    next(folder.glob("model-00002-*")).unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "neither a folder nor a valid Hub id"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json .* cannot be read"),
        (lambda folder: (folder / "generation_config.json").write_text("[]"), "generation_config.json"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "is not valid"),
        (lambda folder: edit_config(folder, model_type="novel"), "does not know the model type 'novel'"),
        (lambda folder: edit_config(folder, model_type="novel", auto_map={"AutoConfig": "a.B"}), "trust_remote_code"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), r"quantised \(awq\)"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"), "no model.safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 100_000), "has 100,000 bytes of"),
        (lambda folder: (folder / "model.safetensors").write_text("version git-lfs"), "no valid safetensors header"),
        (lose_a_shard, "lacks the weight file 'model-00002"),
    ],
)
def test_a_wrong_folder_is_refused_in_one_line_on_construction(folder, spoil, message):
    spoil(folder)
    with pytest.raises(UsageError, match=message) as caught:
        source_of(folder)
    assert "\n" not in str(caught.value)


def test_what_is_no_model_is_refused(folder):
    for model, message in [
        ("nobody/nothing", "check the name"),
        ("", "neither a folder"),
        (folder / "model.safetensors", "is a file"),
        (torch.nn.Linear(1, 1), "model is a Linear"),
        (tiny_model("llama").to("meta"), "meta device"),
    ]:
        with pytest.raises(UsageError, match=message):
            source_of(model)


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.{}.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lack model.norm.weight of MixtralForCausalLM"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight has the shape \[3\]"),
        ({"model.norm.weight": torch.ones(3, dtype=torch.float8_e4m3fn)}, "quantised"),
        ({EXPERT.format(1, "w2"): None}, "layers.1.mlp.experts.down_proj has the shape"),
        ({EXPERT.format(1, "w3"): None}, "layers.1.mlp.experts.gate_up_proj"),
        ({EXPERT.format(1, "w1"): torch.ones(2, 2)}, "layers.1.mlp.experts.gate_up_proj"),
    ],
)
def test_weights_that_do_not_fit_are_refused_from_their_headers(folder, changes, message, monkeypatch):
    edit_weights(folder, changes)
    monkeypatch.delattr(TensorFile, "read_into")
    with pytest.raises(UsageError, match=message):
        load(folder)


def test_different_values_are_never_tied_silently(folder):
    edit_config(folder, tie_word_embeddings=True)
    model = tiny_model("llama")
    model.config.tie_word_embeddings = True
    for origin in (folder, model):
        with pytest.raises(UsageError, match="set tie_word_embeddings to false"):
            load(origin)


def test_a_cached_hub_model_loads_at_its_revision(folder, hub_cache):
    repository = hub_cache / "models--tiny--mixtral"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "second")):
        commit = str(seed + 1) * 40
        tiny_model("mixtral", seed).save_pretrained(repository / "snapshots" / commit, max_shard_size="200KB")
        (repository / "refs" / revision).write_text(commit)
    assert source_of("tiny/mixtral").processor is None
    assert source_of("tiny/mixtral").fingerprint == source_of(folder).fingerprint
    weights = load("tiny/mixtral", model_revision="second")
    assert all(torch.equal(weights[name], tensor) for name, tensor in tiny_model("mixtral", 1).state_dict().items())


def test_a_cached_hub_model_may_have_only_a_bin_file(folder, hub_cache):
    repository = hub_cache / "models--tiny--mixtral"
    snapshot = shutil.copytree(folder, repository / "snapshots" / ("1" * 40), ignore=shutil.ignore_patterns("model.*"))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    torch.save(load_file(folder / "model.safetensors"), snapshot / "pytorch_model.bin")
    torch.testing.assert_close(load("tiny/mixtral"), load(folder), rtol=0, atol=0)


def test_a_model_in_memory_is_copied_and_left_untouched(device):
    model = tiny_model("gpt2").to(device).eval()
    model.transformer.wte.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    settings = model.config.to_dict()
    assert source_of(model).frozen == {"transformer.wte.weight", "lm_head.weight"}
    assert all(torch.equal(master, before[name].cpu()) for name, master in load(model, torch.bfloat16).items())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert (model.config.to_dict(), model.training) == (settings, False)
    model.extra = torch.nn.Linear(1, 1)
    with pytest.raises(UsageError, match=r"differs in extra\.bias"):
        load(model)


def test_a_released_model_loads_again_only_while_it_is_alive_and_unchanged(device):
    model = tiny_model("llama").to(device)
    source = source_of(model)
    store = Store(plan_units(build_skeleton(source.config, torch.bfloat16)))
    source.release_model(store.layout)
    source.load(store, "cpu")
    assert all(torch.equal(store.master(name), tensor.cpu()) for name, tensor in model.state_dict().items())
    # Neither the fingerprint's sample nor autograd's version counter sees this change.
    model.lm_head.weight.data[0, 0] += 1
    source.release_model(store.layout)
    with pytest.raises(UsageError, match="has been changed since: make a new Trainer"):
        source.load(store, "cpu")
    del model
    gc.collect()
    with pytest.raises(UsageError, match="has been freed since"):
        source.check_loadable()


@pytest.mark.parametrize("model_type", ["gpt2", "gemma3n_text", "deepseek_v3", "mamba2", "zamba2", "gemma3"])
def test_a_config_gets_the_models_own_initialisation(model_type, device):
    reference = tiny_model(model_type).state_dict()
    for name, master in load(tiny_config(model_type), torch.bfloat16, device).items():
        expected = reference[name].float()
        assert torch.equal(master == 0, expected == 0), name
        if expected.unique().numel() == 1:
            assert torch.allclose(master, expected, rtol=0.01), name
        elif expected.numel() >= 1000:
            assert master.std().item() == pytest.approx(expected.std().item(), rel=0.12), name


def test_values_that_only_a_constructor_sets_are_kept():
    name = "model.layers.0.mlp.act_fn.alpha_p"
    expected = tiny_model("llama", hidden_act="xielu").state_dict()[name]
    assert torch.equal(load(tiny_config("llama", hidden_act="xielu"))[name], expected.float())


def test_random_weights_follow_the_seed_alone_and_leave_the_global_generator(device):
    states = [torch.get_rng_state, *([torch.cuda.get_rng_state] if device == "cuda" else [])]
    before = [state() for state in states]
    first = load(tiny_config("llama"), device=device, seed=1)
    assert all(torch.equal(state(), earlier) for state, earlier in zip(states, before, strict=True))
    torch.rand(1, device=device)
    again = load(tiny_config("llama"), torch.bfloat16, device, seed=1)
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["lm_head.weight"], load(tiny_config("llama"), device=device, seed=2)["lm_head.weight"])


def test_the_fingerprint_follows_the_model_and_not_its_place(folder, tmp_path):
    fingerprint = source_of(folder).fingerprint
    moved = shutil.copytree(folder, tmp_path / "moved")
    edit_config(moved, transformers_version="9.0.0")
    assert source_of(moved).fingerprint == fingerprint
    edit_config(moved, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    edit_weights(folder, {"model.norm.weight": 2 * load_file(folder / "model.safetensors")["model.norm.weight"]})
    others = [moved, folder, tiny_model("mixtral", 1), tiny_config("mixtral"), tiny_config("mixtral", vocab_size=300)]
    assert len({fingerprint, *(source_of(other).fingerprint for other in others)}) == 6
