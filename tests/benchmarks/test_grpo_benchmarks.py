"""The GRPO benchmarks and the arithmetic recipe, on tiny models."""

import json

import pytest
import torch
from transformers import GenerationMixin

from benchmarks import grpo_learning, grpo_step
from horizon.config import load_recipe
from horizon.objectives.rewards import Rewards
from recipes import arithmetic
from tests.manual import ROOT
from tests.objectives.grpo_runs import TOKENIZER, small_model


def test_the_recipes_reward_reads_the_last_number_and_no_held_out_pair_is_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    texts = ["3 + 9 = 12.", "12", "12 or 13", "112", "-12", "1.12", "Twelve"]
    arguments = {"completions": [[{"content": text}] for text in texts], "answer": [12] * 7}
    scores = Rewards(load_recipe("recipes/arithmetic.yaml"), None).score(arguments, None)
    assert scores.rewards[:, 0].tolist() == [1, 1, 0, 0, 0, 0, 0]
    arithmetic.write_data(tmp_path)
    train, held_out = ({*(tmp_path / f"{name}.jsonl").read_text().splitlines()} for name in ("train", "eval"))
    assert len(held_out) == 128 and not train & held_out
    swapped = {
        json.dumps(arithmetic.row(b, a))
        for a in range(30)
        for b in range(30)
        if json.dumps(arithmetic.row(a, b)) in train
    }
    assert swapped == train


def test_a_model_that_learns_nothing_fails(tmp_path):
    small_model().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    sizes = ["max_steps=2", "per_device_train_batch_size=8", "eval_datasets.0.max_rows=2", "max_length=80"]
    assert grpo_learning.main([*sizes, "--model", str(tmp_path), "--out", str(tmp_path / "results.json")]) == 1
    curves = json.loads((tmp_path / "results.json").read_text())["curves"]
    assert curves["eval_greedy"] == {"0": 0, "2": 0} and list(curves["reward"]) == ["1", "2"]


def test_both_systems_take_steps_of_the_same_size(tmp_path, capsys, monkeypatch):
    pytest.importorskip("trl")
    with_cudnn, generate = set(), GenerationMixin.generate

    def watched(*args, **kwargs):
        with_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return generate(*args, **kwargs)

    monkeypatch.setattr(GenerationMixin, "generate", watched)
    options = grpo_step.parse(["--model=tiny", "--replies=8", "--prompt-tokens=4", "--new-tokens=3", "--steps=1"])
    for system in ("horizon", "trl"):
        grpo_step.record(grpo_step.measure(system, options), tmp_path / "results.json")
    for row in json.loads((tmp_path / "results.json").read_text()):
        assert row["log"]["completions/mean_length"] == pytest.approx([3, 3], abs=0.5)
        assert min(row["log"]["grad_norm"]) > 0 and row["step_seconds"] == row["all_step_seconds"][1]
    assert "times Horizon's" in capsys.readouterr().out and with_cudnn == {False}
