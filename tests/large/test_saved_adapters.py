"""Going on from an adapter, and merging one, against peft."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from horizon import Trainer, TrainingArguments, UsageError
from horizon.checkpoint.merge import merge_adapter
from horizon.model import adapters, saved_adapter
from horizon.store import files
from tests.data.samples import tokenizer
from tests.helpers import logged, padded, relative_error
from tests.large.peft_models import (
    FUSED,
    ROWS,
    TABLES,
    assert_same_logits,
    loaded,
    logits,
    peft_adapter,
    small_model,
    with_adapter,
)
from tests.large.runs import assert_resumes_exactly, new_trainer, trained

TIED = {"tie_word_embeddings": True}
QV = {"target_modules": ["q_proj", "v_proj"]}
CASES = {
    "patterns": ("qwen3", {}, QV | {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 5}}),
    "saved": ("qwen3", {}, {"target_modules": "all-linear", "modules_to_save": [*TABLES, "1.mlp", "model.norm"]}),
    "untied": ("qwen3", TIED, QV | {"modules_to_save": TABLES}),
    "head alone": ("gpt2", {}, {"modules_to_save": ["lm_head"], "layers_to_transform": [1]}),
    "embedding alone": ("gemma3", {}, QV | {"modules_to_save": ["embed_tokens"], "exclude_modules": ".*vision.*"}),
    "kept tied": ("qwen3", TIED, QV | {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "resized": ("qwen3", TIED, QV | {"size": 260}),
    "experts by their old names": ("qwen3_moe", {}, {"target_modules": ["gate", "gate_proj", "up_proj", "down_proj"]}),
    "transposed experts": ("gpt_oss", {"intermediate_size": 32}, QV | {"target_parameters": FUSED}),
}
STEPS = {"bf16": False, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 2}
STEPS |= {"weight_decay": 0, "max_grad_norm": 0, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3}


def going_on(folder, **settings):
    settings = STEPS | {"adapter_name_or_path": folder / "adapter", "use_cpu": True, "logging_steps": 1} | settings
    args = TrainingArguments(output_dir=folder / "out", learning_rate=1e-2, disable_tqdm=True, **settings)
    return Trainer(folder / "base", args, train_dataset=ROWS)


def change_config(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_of_peft_merges_and_trains_on_as_in_peft(case, tmp_path, monkeypatch, trainers):
    if "old names" in case and peft.__version__.startswith("0.19."):
        pytest.skip("this peft cannot load an adapter of Qwen3-MoE")
    monkeypatch.setattr(adapters, "SLICE_ELEMENTS", 100)
    monkeypatch.setattr(files, "SLICE_ELEMENTS", 777)
    model_type, changes, settings = CASES[case]
    model = peft_adapter(tmp_path, model_type, changes, **settings)
    merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    assert_same_logits(loaded(tmp_path / "merged"), model)
    monkeypatch.undo()

    start = logits(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-3)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(**padded(ROWS), use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    trainers.append(trainer := going_on(tmp_path, lora_merge=True))
    trainer.train()
    trainer.save_model()
    assert logged(trainer, "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    ours = with_adapter(tmp_path / "base", tmp_path / "out/adapter", settings.get("size"))
    assert relative_error(logits(ours) - start, logits(model) - start) < 1e-3
    assert_same_logits(merged := loaded(tmp_path / "out"), ours)
    tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    assert tied == bool(merged.config.tie_word_embeddings) == (case in ("kept tied", "resized"))


def test_tables_that_peft_saved_without_their_padding_keep_the_bases(tmp_path):
    model = peft_adapter(tmp_path, "qwen3", size=252, modules_to_save=TABLES)
    merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    merged, base = loaded(tmp_path / "merged"), loaded(tmp_path / "base")
    torch.testing.assert_close(logits(merged)[..., :252], logits(model))
    assert merged.lm_head.weight[252:].equal(base.lm_head.weight[252:])


@pytest.fixture
def saved(tmp_path):
    peft_adapter(tmp_path, "qwen3", target_modules="all-linear", modules_to_save=["lm_head"])
    return tmp_path


def test_a_run_that_goes_on_resumes_exactly_and_only_with_its_adapter(saved):
    settings = {"adapter_name_or_path": saved / "adapter"}
    assert_resumes_exactly(saved / "base", saved, **settings)
    with pytest.raises(UsageError, match="is a checkpoint in"):
        trained(saved / "base", saved / "unbroken", True, adapter_name_or_path=saved / "unbroken/checkpoint-2")
    with pytest.raises(UsageError, match="starting adapter changed"):
        trained(saved / "base", saved / "unbroken", True, adapter_name_or_path=saved / "resumed/checkpoint-4")


def test_the_adapters_config_wins_with_a_warning(saved, caplog):
    going_on(saved, lora_r=4, lora_target_modules="all-linear", lora_modules_to_save="lm_head").close()
    assert "the adapter has" not in caplog.text
    going_on(saved, lora_r=8, lora_target_modules="q_proj", lora_modules_to_save="embed_tokens").close()
    assert "lora_r is 8, but the adapter has 4, which is used" in caplog.text
    assert "lora_target_modules is" in caplog.text and "lora_modules_to_save is" in caplog.text


def test_the_reference_of_dpo_is_the_starting_adapter(saved, trainers):
    pairs = [{"prompt": f"{n} is", "chosen": " so.", "rejected": " not."} for n in range(4)]
    words = tokenizer()
    peft_adapter(saved, "qwen3", {"vocab_size": len(words)}, **QV)
    settings = STEPS | {"adapter_name_or_path": saved / "adapter", "use_cpu": True, "logging_steps": 1}
    args = TrainingArguments(output_dir=saved / "out", stage="dpo", **settings)
    trainers.append(trainer := Trainer(saved / "base", args, train_dataset=pairs, processing_class=words))
    trainer.train()
    assert logged(trainer, "rewards/chosen")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"bias": "all"}, 'uses bias: "all"'),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"use_next_years_method": True}, "use_next_years_method"),
        ({"r": 8}, "in the shape"),
        ({"r": "many"}, "peft cannot adapt"),
        ({"target_modules": ["q_proj"]}, "for which this model has no place"),
        ({"modules_to_save": TABLES}, "lacks model.embed_tokens.weight"),
        ({"target_modules": ["embed_tokens"]}, "not the head, embeddings.*with peft"),
        ({"base_model_name_or_path": "/moved/away"}, "name it with --base"),
    ],
)
def test_an_adapter_that_would_compute_otherwise_is_refused(saved, changes, message):
    change_config(saved, **changes)
    with pytest.raises(UsageError, match=message):
        merge_adapter(saved / "adapter", saved / "merged")
    assert not (saved / "merged").exists()


def test_experts_in_the_arrangement_of_another_peft_are_refused(tmp_path):
    peft_adapter(tmp_path, "qwen3_moe", target_modules=[], target_parameters=FUSED[:1])
    version = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["peft_version"]
    change_config(tmp_path, peft_version="0.19.1" if version == "0.19.0" else "0.19.0")
    with pytest.raises(UsageError, match="arranges the factors of experts otherwise"):
        going_on(tmp_path)


def test_an_adapter_of_the_language_model_alone_is_merged_as_the_refusal_says(tmp_path):
    small_model("qwen3_5").save_pretrained(tmp_path / "base")
    (text := AutoModelForCausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "text")
    model = peft.get_peft_model(text, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UsageError, match="language model alone"):
        merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    merge_adapter(tmp_path / "adapter", tmp_path / "merged", tmp_path / "text")
    assert_same_logits(loaded(tmp_path / "merged"), model)


def test_an_adapter_that_is_saved_beside_another_model_draws_a_warning(saved, caplog, trainers):
    trainers.append(trainer := going_on(saved))
    for name in ("out", "base"):
        trainer.save_model(saved / name)
    assert "also holds a whole model" not in caplog.text
    merge_adapter(saved / "adapter", saved / "merged")
    trainer.save_model(saved / "merged")
    assert "also holds a whole model" in caplog.text and (saved / "merged/model.safetensors").exists()


def test_damaged_and_missing_adapters_are_refused(saved):
    with pytest.raises(UsageError, match="needs LoRA"):
        going_on(saved, use_peft=False)
    with pytest.raises(UsageError, match="neither a folder nor a valid Hub id"):
        going_on(saved, adapter_name_or_path=saved / "absent")
    with pytest.raises(UsageError, match=r"has no adapter_config\.json"):
        going_on(saved, adapter_name_or_path=saved / "base")
    tensors = load_file(path := saved / "adapter/adapter_model.safetensors")
    save_file({name: tensor * torch.inf for name, tensor in tensors.items()}, path)
    with pytest.raises(UsageError, match="NaN or infinite"):
        merge_adapter(saved / "adapter", saved / "merged")
    assert not list((saved / "merged").rglob("*.safetensors"))


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.weight", "model.norm.weight"])
def test_a_base_that_is_not_finite_is_not_merged(saved, name):
    tensors = load_file(path := saved / "base/model.safetensors")
    tensors[name].view(-1)[-1] = torch.nan
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(UsageError, match=f"the base has NaN or infinite values in {name}"):
        merge_adapter(saved / "adapter", saved / "merged")
    assert not list((saved / "merged").rglob("*.safetensors"))


def test_a_tokenizer_without_its_vocabulary_never_replaces_the_bases(saved):
    for name in ("base", "adapter"):
        tokenizer().save_pretrained(saved / name)
    (saved / "adapter/tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"adapter .* has no vocabulary: restore its tokenizer\.json"):
        merge_adapter(saved / "adapter", saved / "merged")
    (saved / "adapter/tokenizer_config.json").unlink()
    merge_adapter(saved / "adapter", saved / "merged")
    assert (saved / "merged/tokenizer.json").read_bytes() == (saved / "base/tokenizer.json").read_bytes()


def test_merging_into_a_base_of_another_name_draws_a_warning(saved, caplog):
    merge_adapter(saved / "adapter", saved / "merged")
    assert "was trained on" not in caplog.text
    merge_adapter(saved / "adapter", saved / "second", shutil.copytree(saved / "base", saved / "other"))
    assert "The adapter was trained on" in caplog.text


def test_an_adapter_comes_from_the_hub_and_its_base_may_have_moved(saved, monkeypatch):
    expected = with_adapter(saved / "base", saved / "adapter")
    monkeypatch.setattr(saved_adapter, "snapshot_download", lambda name, **_: {"owner/lora": saved / "adapter"}[name])
    merge_adapter("owner/lora", saved / "merged", shutil.move(saved / "base", saved / "moved"))
    assert_same_logits(loaded(saved / "merged"), expected)


def test_merging_keeps_the_form_of_the_base(tmp_path):
    peft_adapter(tmp_path, "qwen3_moe", target_modules=["q_proj"], target_parameters=FUSED[:1])
    loaded(tmp_path / "base").bfloat16().save_pretrained(tmp_path / "half", max_shard_size="40KB")
    merge_adapter(tmp_path / "adapter", tmp_path / "merged", tmp_path / "half")
    base = {name: t for path in (tmp_path / "half").glob("*.safetensors") for name, t in load_file(path).items()}
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert {name: (t.shape, t.dtype) for name, t in merged.items()} == {n: (t.shape, t.dtype) for n, t in base.items()}
    changed = {name.split(".")[-2] for name in base if not base[name].equal(merged[name])}
    assert changed == {"q_proj", "gate_proj", "up_proj"}
    assert (tmp_path / "merged/config.json").read_bytes() == (tmp_path / "half/config.json").read_bytes()


def test_merging_replaces_only_a_model_that_horizon_exported_and_only_if_told(saved):
    adapter, out = saved / "adapter", saved / "merged"
    merge_adapter(adapter, out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="already holds a model"):
        merge_adapter(adapter, out)
    merge_adapter(adapter, out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"
    small_model("qwen3", seed=1).save_pretrained(saved / "theirs")
    for name, message in {
        "theirs": "not part of a model that",
        "base": "of the base",
        "adapter": "of the adap",
    }.items():
        before = {path: path.read_bytes() for path in (saved / name).iterdir()}
        with pytest.raises(UsageError, match=message):
            merge_adapter(adapter, saved / name, overwrite=True)
        assert {path: path.read_bytes() for path in (saved / name).iterdir()} == before


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"use_rslora": True, "lora_modules_to_save": TABLES}),
        ("qwen3_moe", {"lora_target_parameters": FUSED, "lora_dropout": 0}),
    ],
)
def test_the_keys_resume_exactly_and_belong_to_the_runs_identity(model_type, settings, tmp_path):
    small_model(model_type, **TIED).save_pretrained(base := tmp_path / "base")
    settings = {"use_peft": True, "lora_r": 4, "lora_target_modules": "q_proj"} | settings
    assert_resumes_exactly(base, tmp_path, **settings)
    with pytest.raises(UsageError, match="use_rslora changed"):
        new_trainer(base, tmp_path / "unbroken", **settings | {"use_rslora": model_type != "qwen3"}).train(True)
