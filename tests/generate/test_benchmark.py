import json

import pytest
import torch

from benchmarks import generate, grpo_step


@pytest.mark.skipif(torch.cuda.is_available(), reason="its budgets are for the CPU back end")
def test_the_benchmark_measures_both_figures(tmp_path):
    common = ["--model", "tiny", "--replies", "3", "--prompt-tokens", "8", "--new-tokens", "4"]
    common += ["--layers", "6", "--out", str(tmp_path / "out.json")]
    generate.main(common)
    generate.main([*common, "--gpu-memory", "2MiB", "--no-transformers"])
    whole, streamed = json.loads((tmp_path / "out.json").read_text())
    assert whole["tokens_per_second"] * whole["seconds"] == pytest.approx(12)
    assert whole["speed_ratio"] > 0 and whole["mean_log_probability_gap"] < 0.01 and whole["share_of_link"] is None
    assert streamed["streamed_bytes"] > 0 and 0 < streamed["share_of_link"] < 1


@pytest.mark.parametrize("equal", [False, True])
def test_prompts_need_padding_unless_they_are_to_be_equal(equal):
    of_generate = generate.random_prompts(16, 230, 100, equal=equal)
    of_grpo = [text.split() for text in grpo_step.random_prompts(16, 230, 100, equal=equal)["prompt"]]
    assert [set(map(len, prompts)) == {230} for prompts in (of_generate, of_grpo)] == [equal, equal]
