import json
import statistics

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import small_model, tables
from benchmarks.docstring_chats import chats
from benchmarks.shapes import model_config, random_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_the_chats_are_seeded_varied_and_mostly_short():
    rows = chats(800)
    answers = [row["messages"][1]["content"] for row in rows]
    words = [len(answer.split()) for answer in answers]
    assert chats(20) == rows[:20]
    assert len(set(answers)) == 800
    assert statistics.median(words) == pytest.approx(32, rel=0.2)
    assert max(words) > 200


def test_both_commands_train_the_same_tokens_to_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=CHATML, **special).save_pretrained(
        tmp_path / "model"
    )
    random_model(model_config("tiny"), torch.device("cpu")).save_pretrained(tmp_path / "model")

    small_model.main([str(tmp_path / "model"), "--steps", "3", "--rows", "2", "--out", str(tmp_path / "result.json")])

    result = json.loads((tmp_path / "result.json").read_text())
    assert result["same_tokens"]
    assert result["largest_relative_gap"] < 1e-5
    assert [len(run["step_seconds"]) for run in result["systems"].values()] == [3, 3]
    monkeypatch.setattr(tables, "results", lambda name: result)
    assert [line[-1] for line in tables.small_model()][1:] == ["0.00%", ""]
