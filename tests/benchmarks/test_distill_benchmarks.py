"""The distillation benchmarks, on tiny models."""

import json

import pytest

from benchmarks import distill_learning, distill_step
from tests.data.samples import talk, tokenizer
from tests.helpers import tiny_model


def test_the_logged_operations_count_the_teachers_forward(tmp_path):
    sizes = ["--student=tiny", "--teacher=tiny", "--tokens=64", "--row-tokens=16", "--warm-up=1", "--steps=1"]
    distill_step.main([*sizes, f"--out={tmp_path / 'results.json'}"])
    row = json.loads((tmp_path / "results.json").read_text())
    assert row["counted_by_horizon"] == pytest.approx(row["step_operations"], rel=0.01)
    assert row["step_seconds"] == row["all_step_seconds"][1] and len(row["log"]["loss"]) == 2


def test_a_student_that_is_the_whole_teacher_starts_at_no_distance(tmp_path, monkeypatch):
    monkeypatch.setattr(distill_learning, "chats", lambda count: [talk(n) for n in range(count)])
    tiny_model("llama", num_hidden_layers=2, vocab_size=272).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    sizes = ["--layers=2", "--steps=2", "--rows=1", "--held-out=1", "--learning-rate=1e-2"]
    distill_learning.main([*sizes, f"--teacher={tmp_path}", f"--out={tmp_path / 'results.json'}"])
    (results,) = json.loads((tmp_path / "results.json").read_text())
    assert results["before"]["kl_from_teacher"] == 0 < results["sft"]["kl_from_teacher"]
