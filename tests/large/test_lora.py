"""Frozen parameters and LoRA, against plain transformers and peft."""

import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from horizon import TrainingArguments, UsageError
from horizon.model import adapters
from horizon.model.blueprint import Blueprint
from horizon.stream.engine import batch_seed
from tests.engine_helpers import Rig, batch_of, plain_backward, schedule_of, weight_of
from tests.helpers import padded, random_rows, relative_error, tiny_config, tiny_model
from tests.large.runs import assert_resumes_exactly, new_trainer, trained

LORA = {"use_peft": True, "lora_r": 4, "lora_alpha": 12, "lora_target_modules": "all-linear"}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERTS = LORA | {"lora_dropout": 0, "lora_target_modules": ["q_proj"], "lora_target_parameters": FUSED}


def blueprint_of(model_type, **settings):
    return Blueprint(tiny_config(model_type), TrainingArguments(**{"use_cpu": True, "bf16": False} | settings))


def store_name(name):
    return name if ".lora_" in name else name.replace(".base_layer", "").replace(".modules_to_save.default", "")


def compare_gradients(model_type, targets, dropout, device, *, fused=False, **more):
    config = LoraConfig(
        r=4, lora_alpha=12, lora_dropout=dropout, target_modules=targets, init_lora_weights=False, **more
    )
    plain = tiny_model(model_type)
    plain.set_attn_implementation("eager")  # In transformers 5.17, SDPA leaves Gemma 2's soft cap out.
    model = get_peft_model(plain, config).base_model.model.to(device)
    settings = {"lora_target_modules": targets, "lora_dropout": dropout, "torch_compile": fused}
    settings |= {key if key == "use_rslora" else f"lora_{key}": value for key, value in more.items()}
    rig = Rig(blueprint_of(model_type, **LORA | settings, use_cpu=device == "cpu"))
    state = {store_name(name): tensor for name, tensor in model.state_dict().items()}
    for name in rig.store.layout.entries:
        rig.store.write(name, state[name])
    waves = [[batch_of(random_rows(2, seed)) for seed in seeds] for seeds in ((0, 1), (2,))]
    result = rig.step(schedule_of(rig, waves), weight_of(waves), train=True, seed=[5])
    loss = plain_backward(model, waves, lambda index: torch.manual_seed(batch_seed([5], index)))
    expected = {store_name(name): p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert result.loss == pytest.approx(loss, rel=1e-4)
    assert result.touched == expected.keys() == rig.store.steps.keys()
    for name, gradient in expected.items():
        assert relative_error(rig.store.gradient(name), gradient) < 1e-4, name
    rig.close()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("model_type", "targets", "dropout"),
    [("qwen3", "all-linear", 0.0), ("llama", None, 0.3), ("gpt2", "all-linear", 0.0), ("qwen3_moe", ATTENTION, 0.0)],
)
def test_gradients_match_peft(device, model_type, targets, dropout):
    compare_gradients(model_type, targets, dropout, device)


@pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:Unsupported layer type")
@pytest.mark.parametrize(
    ("model_type", "targets", "more"),
    [
        ("gemma2", ATTENTION, {"use_rslora": True, "modules_to_save": ["embed_tokens", "lm_head", "1.mlp"]}),
        ("qwen3_moe", ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"], {}),
        ("gpt_oss", "all-linear", {"target_parameters": FUSED}),
    ],
)
def test_gradients_of_saved_modules_and_experts_match_peft(device, model_type, targets, more):
    compare_gradients(model_type, targets, 0.0, device, **more)


def test_backward_keeps_no_adapted_copy_of_the_experts():
    blueprint = blueprint_of("qwen3_moe", **EXPERTS)
    experts, kept = blueprint.skeleton.model.layers[0].mlp.experts.to_empty(device="cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.ndim), lambda _: None):
        assert experts(torch.randn(3, 32), torch.tensor([[0, 1]] * 3), torch.ones(3, 2)).requires_grad
    assert 3 not in kept
    assert blueprint.costs.blocks[0].adapted_elements == 4 * 32 * (32 + 16)


@pytest.mark.gpu
def test_fused_gradients_match_peft():
    compare_gradients("qwen3", "all-linear", 0.0, "cuda", fused=True)


def test_adapted_blocks_are_still_compiled_whole_and_cost_less():
    full, lora = blueprint_of("qwen3"), blueprint_of("qwen3", **LORA | {"lora_r": 1, "lora_dropout": 0})
    assert all(block.whole for block in lora.costs.blocks)
    assert 0.66 < lora.costs.flops_per_token(0) / full.costs.flops_per_token(0) < 0.75
    assert lora.costs.blocks[0].kept < 1.05 * full.costs.blocks[0].kept
    assert not lora.random
    assert blueprint_of("qwen3", **LORA).random


def test_resuming_is_exact_and_checkpoints_leave_out_the_base(model_folder, tmp_path):
    assert_resumes_exactly(model_folder, tmp_path, **LORA)
    saved = [name for path in (tmp_path / "unbroken/checkpoint-2").rglob("*.safetensors") for name in load_file(path)]
    assert saved and all(".lora_" in name for name in saved)
    with pytest.raises(UsageError, match="lora_alpha changed"):
        trained(model_folder, tmp_path / "unbroken", True, **LORA | {"lora_alpha": 4})


def test_a_base_drawn_from_a_config_is_in_the_checkpoint(tmp_path):
    assert_resumes_exactly(tiny_config("llama", num_hidden_layers=1), tmp_path, **LORA)
    assert "weight/model.norm.weight" in load_file(tmp_path / "unbroken/checkpoint-2/state/00001.safetensors")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_peft_loads_the_adapter_and_merges_it_as_horizon_does(monkeypatch, tmp_path, model_type):
    monkeypatch.setattr(adapters, "SLICE_ELEMENTS", 100)
    base, rows, out = tiny_model(model_type).eval(), random_rows(4, seed=9), tmp_path / "out"
    base.save_pretrained(tmp_path / "base")
    trainer = new_trainer(str(tmp_path / "base"), out, **LORA, bf16=False, save_strategy="no", max_steps=2)
    before = trainer.evaluate(rows)["eval_loss"]
    assert before == pytest.approx(base(**padded(rows)).loss.item(), rel=1e-5)
    trainer.train()
    trainer.save_model()
    model = PeftModel.from_pretrained(copy.deepcopy(base), out)
    assert Path(model.peft_config["default"].base_model_name_or_path) == tmp_path / "base"
    after = trainer.evaluate(rows)["eval_loss"]
    assert after == pytest.approx(model(**padded(rows)).loss.item(), rel=1e-6) != before

    trainer.args.lora_merge = True
    trainer.save_model()
    assert not list(out.glob("adapter_*"))
    kept = PeftModel.from_pretrained(copy.deepcopy(base), out / "adapter")
    assert kept(**padded(rows)).loss.item() == pytest.approx(after, rel=1e-6)
    merged = AutoModelForCausalLM.from_pretrained(out).state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict(), rtol=0, atol=1e-7)


def test_patterns_freeze_modules_and_tied_weights(model_folder, tmp_path):
    trainer = assert_resumes_exactly(model_folder, tmp_path, frozen_parameters=["lm_head", "*.0.mlp", "*q_norm.weight"])
    trainer.save_model(tmp_path / "out")
    start, end = (load_file(Path(folder) / "model.safetensors") for folder in (model_folder, tmp_path / "out"))
    frozen = {name for name in start if any(part in name for part in ("embed_tokens", ".0.mlp.", "q_norm"))}
    assert {name for name in start if torch.equal(start[name], end[name])} == frozen
    assert trainer._load().store.steps.keys() == start.keys() - frozen


def test_only_the_chosen_layers_and_parameters_train(model_folder, tmp_path):
    trainer = assert_resumes_exactly(model_folder, tmp_path, trainable_layers=-1, trainable_parameters=r".*\.k_norm")
    trainer.save_model(tmp_path / "out")
    start, end = (load_file(Path(folder) / "model.safetensors") for folder in (model_folder, tmp_path / "out"))
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == {name for name in start if ".layers.0." in name or "k_norm" in name}


@pytest.mark.parametrize(("model_type", "stack"), [("gpt2", "transformer.h"), ("llava", "model.language_model.layers")])
@pytest.mark.parametrize("count", [1, -1, 100])
def test_trainable_layers_counts_the_language_models(model_type, stack, count):
    skeleton = blueprint_of(model_type, trainable_layers=count).skeleton
    layers = list(skeleton.get_submodule(stack))
    chosen = {1: layers[-1:], -1: layers[:1], 100: layers}[count]
    assert {p for p in skeleton.parameters() if p.requires_grad} == {p for each in chosen for p in each.parameters()}


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"trainable_parameters": "layers.0"}, "matched from the start"),
        ("llama4_text", LORA, "cannot adapt the router"),
        ("llama", {"frozen_parameters": "model.layer.0"}, "matches no parameter"),
        ("llama", LORA | {"lora_target_modules": "query"}, "peft cannot adapt"),
        ("llama", LORA | {"lora_target_modules": "q_proj, vproj"}, "'vproj', which is no projection"),
        ("llama", LORA | {"lora_target_modules": "lm_head"}, "not the head"),
        ("llama", LORA | {"lora_target_modules": "embed_tokens"}, "not the head, embeddings"),
        ("qwen3_moe", EXPERTS | {"lora_dropout": 0.05}, "set lora_dropout: 0"),
        ("qwen3_moe", EXPERTS | {"lora_target_parameters": "experts.gate_up"}, "names such as model.layers.0.mlp.exp"),
        ("qwen3_moe", EXPERTS | {"lora_modules_to_save": "mlp"}, "both adapted and trained whole|peft cannot adapt"),
        ("llama", EXPERTS | {"lora_target_parameters": "k_proj.weight"}, "not a weight of experts or a router"),
        ("gpt2", LORA | {"lora_modules_to_save": "embed_tokens"}, "are transformer.wte and lm_head"),
        ("zamba2", LORA | {"lora_target_modules": "q_proj", "lora_modules_to_save": "lm_head"}, "ties more than"),
    ],
)
def test_mistakes_are_refused(model_type, settings, message):
    with pytest.raises(UsageError, match=message):
        blueprint_of(model_type, **settings)
