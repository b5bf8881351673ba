"""`added_tokens`, in a full fine-tune and under LoRA."""

import json

import dill
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from horizon import Trainer, TrainingArguments, UsageError
from horizon.checkpoint.source import Source
from horizon.cli import main
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import tokenizer, write_jsonl
from tests.helpers import logged, tiny_config
from tests.large.peft_models import assert_same_logits, loaded, small_model, with_adapter
from tests.large.runs import SETTINGS, assert_same
from tests.test_cli import horizon

NEW = ["<tool>", "<end>"]
KNOWN = len(tokenizer())
TEXTS = [{"text": f"{n}:<tool>"} for n in range(4)]
ROWS = [{"input_ids": [5, KNOWN, 7, KNOWN + 1, 9], "labels": [5, KNOWN, 7, KNOWN + 1, 9]}]
LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0}


def write_base(folder, model_type="qwen3", size=KNOWN, **changes):
    if model_type == "gemma3":
        changes["text_config"] = tiny_config("gemma3").text_config.to_dict() | {"vocab_size": size}
    else:
        changes |= {"vocab_size": size} | ({"vocab_size_per_layer_input": size} if model_type == "gemma4_text" else {})
    small_model(model_type, **changes).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    return folder / "base"


def new_trainer(model, folder, words=None, **settings):
    args = TrainingArguments(output_dir=folder, **SETTINGS | {"bf16": False, "added_tokens": NEW} | settings)
    return Trainer(model, args, train_dataset=TEXTS, processing_class=words)


def saved(model, folder, words=None, resume=None, **settings):
    trainer = new_trainer(model, folder, words, **settings)
    if settings.get("max_steps") != 0:
        trainer.train(resume)
    trainer.save_model()
    return trainer


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_add_tokens_train_an_adapter_go_on_from_it_and_merge(tmp_path, tied):
    base = write_base(tmp_path, tie_word_embeddings=tied)
    settings = {"eos_token": "<end>", "max_steps": 10, "save_strategy": "no", "learning_rate": 3e-2}
    first = saved(base, tmp_path / "first", **LORA | settings)
    expected = first.evaluate(TEXTS)["eval_loss"]
    second = new_trainer(
        base, tmp_path / "second", added_tokens=[], adapter_name_or_path=tmp_path / "first", **settings
    )
    assert second.evaluate(TEXTS)["eval_loss"] == pytest.approx(expected, rel=1e-6)
    second.train()
    second.save_model()
    assert horizon("merge", str(tmp_path / "second"), str(tmp_path / "merged")) == 0

    model, words = loaded(tmp_path / "merged"), AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (model.config.vocab_size, model.config.tie_word_embeddings) == (KNOWN + 2, tied)
    assert words.encode("<tool><end>") == [KNOWN, KNOWN + 1] and words.chat_template == tokenizer().chat_template
    output = model.generate(**words("2:", return_tensors="pt"), max_new_tokens=8, do_sample=False)[0]
    assert words.decode(output) == "2:<tool><end>"
    assert words.decode(output, skip_special_tokens=True) == "2:<tool>"
    assert_same_logits(model, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second"), ROWS)


@pytest.mark.parametrize(
    ("model_type", "size"), [("qwen3", KNOWN + 1), ("qwen3", KNOWN + 9), ("gemma3", KNOWN), ("gemma4_text", KNOWN)]
)
def test_only_the_new_rows_and_the_size_change(tmp_path, model_type, size):
    base = write_base(tmp_path, model_type, size)
    saved(base, tmp_path / "out", max_steps=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    assert before.keys() == after.keys()
    for name, old in before.items():
        if len(old) != size:
            assert after[name].equal(old)
            continue
        assert len(after[name]) == max(size, KNOWN + 2)
        assert after[name][:KNOWN].equal(old[:KNOWN]) and after[name][KNOWN + 2 :].equal(old[KNOWN + 2 :])
        noise = (after[name][KNOWN : KNOWN + 2] - old[:KNOWN].mean(0)) / old[:KNOWN].std(0)
        assert 0.05 < noise.std() < 0.2 and not noise[0].equal(noise[1])
    config = json.dumps(json.loads((base / "config.json").read_text())).replace(
        f": {size}", f": {max(size, KNOWN + 2)}"
    )
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(config)
    assert loaded(tmp_path / "out").config.get_text_config().vocab_size == max(size, KNOWN + 2)


def test_training_is_that_of_a_model_that_transformers_loads_with_the_new_rows(tmp_path):
    base = write_base(tmp_path)
    saved(base, tmp_path / "start", max_steps=0)
    ours, plain = saved(base, tmp_path / "a"), saved(loaded(tmp_path / "start"), tmp_path / "b", added_tokens=[])
    assert_same(ours, plain)
    start, end = loaded(tmp_path / "start"), loaded(tmp_path / "a")
    ids = torch.tensor([ours.processing_class.encode(row["text"] + "</s>") for row in TEXTS])
    assert logged(ours, "loss")[0] == pytest.approx(start(ids, labels=ids).loss.item(), rel=1e-4)
    assert not start.model.embed_tokens.weight[KNOWN].equal(end.model.embed_tokens.weight[KNOWN])


@pytest.mark.parametrize("lora", [{}, LORA | {"lora_merge": True}], ids=["full", "lora"])
@pytest.mark.parametrize("form", ["folder", "model", "config"])
def test_every_source_resumes_exactly(tmp_path, form, lora):
    base = write_base(tmp_path, size=KNOWN + 1, tie_word_embeddings=True)
    model = {"folder": base, "model": loaded(base), "config": loaded(base).config}[form]
    settings, words = lora | {"bf16": True}, tokenizer()
    unbroken = saved(model, tmp_path / "a", words, **settings)
    assert_same(saved(model, tmp_path / "b", words, tmp_path / "a/checkpoint-2", **settings), unbroken)
    assert (
        loaded(tmp_path / "b").lm_head.out_features == len(AutoTokenizer.from_pretrained(tmp_path / "b")) == KNOWN + 2
    )
    assert "new_tokens" not in (tmp_path / "b/config.json").read_text()
    with pytest.raises(UsageError, match="added_tokens changed"):
        saved(model, tmp_path / "a", None, True, **settings | {"added_tokens": ["<tool>", "<other>"]})


def test_a_rank_that_is_sent_the_extended_tokenizer_finds_the_same_new_rows(tmp_path):
    base, args = write_base(tmp_path, size=KNOWN + 9), TrainingArguments(added_tokens=NEW)
    first = Source(base, args)
    for model in (base, first.config):
        other = Source(model, args, dill.loads(dill.dumps(first.processor)))
        assert other.config.to_dict() == first.config.to_dict()


def test_known_tokens_change_nothing(tmp_path):
    base = write_base(tmp_path)
    assert_same(
        saved(base, tmp_path / "a", **LORA, added_tokens=["<|im_end|>", "a"]),
        saved(base, tmp_path / "b", **LORA, added_tokens=[]),
    )
    assert (tmp_path / "a/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_more_tokens_join_an_adapter_whose_rows_stay(tmp_path):
    base = write_base(tmp_path, size=KNOWN + 3)
    saved(base, tmp_path / "first", **LORA, eos_token="<end>")
    settings = {"adapter_name_or_path": tmp_path / "first", "max_steps": 0}
    saved(base, tmp_path / "second", **settings, added_tokens=[*NEW, "<third>", "<fourth>"])
    first, second = with_adapter(base, tmp_path / "first"), with_adapter(base, tmp_path / "second", KNOWN + 4)
    old, new = first.get_output_embeddings().weight, second.get_output_embeddings().weight
    assert new[: KNOWN + 2].equal(old[: KNOWN + 2]) and not new[KNOWN + 2].equal(old[KNOWN + 2])
    assert KNOWN + 1 in GenerationConfig.from_pretrained(tmp_path / "second").eos_token_id
    with pytest.raises(UsageError, match="gives it another id"):
        new_trainer(base, tmp_path / "third", tokenizer(), **settings, added_tokens=NEW[::-1])


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"lm_head\.weight is frozen"):
        new_trainer(write_base(tmp_path), tmp_path / "out", frozen_parameters="lm_head")
    with pytest.raises(UsageError, match="has no tokenizer"):
        new_trainer(tiny_config("qwen3"), tmp_path / "out")


@pytest.mark.parametrize("command", ["preview", "verify"])
def test_the_commands_know_the_new_tokens(tmp_path, command, capsys):
    write_jsonl("rows.jsonl", TEXTS)
    recipe = {"model_name_or_path": str(write_base(tmp_path)), "datasets": ["rows.jsonl"], "added_tokens": NEW}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | LORA | {"eos_token": "<end>", "use_cpu": True}))
    with pytest.raises(SystemExit, match="0"):
        main([command, str(tmp_path / "recipe.yaml")])
    assert {"preview": "<tool><end>]]", "verify": "matches plain"}[command] in capsys.readouterr().out
