"""The kernels on their own, and the check that keeps a wrong one out of a run."""

import os
import subprocess
import sys

import pytest
import torch

from horizon.config import TrainingArguments
from horizon.model import attention, delta_rule, kernel_checks, span_attention
from horizon.model.attention import Heads
from horizon.model.blueprint import Blueprint
from horizon.model.experts import grouped_linear, sort_by_expert
from horizon.model.tiled_attention import plain_attention
from horizon.plan import Hardware, Planner
from horizon.plan.memory import WaveShape
from horizon.train import start_line
from horizon.verify import gate
from tests.helpers import tiny_config

INTERPRETED = """
import torch
from horizon.model.attention import Heads
from horizon.model.kernel_checks import attention_error
from horizon.model.span_attention import kernel_error
for heads in Heads(16, 16, sinks=True), Heads(24, 16, capped=True):
    print(attention_error(heads, torch.device("cpu"), torch.float32))
for sizes in (Heads(128, 128), 1, 2), (Heads(24, 16, capped=True), 18, 1), (Heads(16, 16, sinks=True), 3, 2):
    print(kernel_error(*sizes, torch.device("cpu"), torch.float32))
"""


def test_the_attention_kernels_in_tritons_interpreter():
    pytest.importorskip("triton", minversion="3.7")
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", INTERPRETED], env=variables, capture_output=True, text=True)
    errors = [float(line) for line in done.stdout.split()]
    assert len(errors) == 5 and max(errors) < 1e-5, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads", [Heads(64, 64, sinks=True), Heads(256, 256, capped=True), Heads(512, 512), Heads(192, 128)], ids=str
)
def test_the_attention_kernels_on_the_gpu(heads):
    assert kernel_checks.attention_error(heads, torch.device("cuda")) < 0.01
    assert span_attention.kernel_error(heads, 8, 2, torch.device("cuda")) < 0.01


def test_other_callers_of_fla_keep_all_of_its_candidates(monkeypatch):
    tuner = pytest.importorskip("fla.ops.common.chunk_o").chunk_bwd_kernel_dv_local.fn
    monkeypatch.setattr(delta_rule, "is_hopper", lambda device: True)
    before = list(tuner.configs)
    with delta_rule.without_tuning(torch.device("cpu")):
        assert len(tuner.configs) == 1 < len(before)
    assert tuner.configs == before


@pytest.mark.parametrize(("transposed", "hopper"), [(False, True), (True, True), (False, False)])
def test_experts_without_rows_get_a_gradient_of_zero(device, monkeypatch, transposed, hopper):
    if not hopper:
        monkeypatch.setattr("horizon.model.experts.is_hopper", lambda device: False)
    generator = torch.Generator().manual_seed(0)
    choices = torch.tensor([1, 4, 2])[torch.randint(3, (37, 1), generator=generator)].to(device)
    *_, expert_of_row, ends = sort_by_expert(choices, 6)
    shapes = (37, 32), (6, 32, 48) if transposed else (6, 48, 32), (37, 48)
    rows, weights, incoming = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)
    exact = [rows.float().requires_grad_(), weights.float().requires_grad_()]
    expected = torch.einsum("ri,rio->ro", exact[0], (exact[1] if transposed else exact[1].mT)[expert_of_row])
    expected.backward(incoming.float())

    torch.full_like(weights, torch.nan)  # The allocator gives this memory out next.
    output = grouped_linear(rows.requires_grad_(), weights.requires_grad_(), ends, transposed)
    output.backward(incoming)
    for found, wanted in ((output, expected), (rows.grad, exact[0].grad), (weights.grad, exact[1].grad)):
        torch.testing.assert_close(found.float(), wanted, rtol=0.01, atol=0.01)
    assert not weights.grad[[0, 3, 5]].any()


@pytest.fixture
def attention_kernel(monkeypatch, tmp_path):
    """A stand-in on the CPU, whose keys' gradient is `factor` times the right one. It counts its calls."""

    def kernel(scoring, query, key, value, bounds):
        kernel.calls += 1
        key = key * kernel.factor - key.detach() * (kernel.factor - 1)
        parts = zip(*(each[None].split(bounds.diff().tolist(), 1) for each in (query, key, value)), strict=True)
        return torch.cat([plain_attention(scoring, *part)[0] for part in parts])

    kernel.calls, kernel.factor = 0, 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(attention, "kernels_run", lambda device, dtype: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(kernel_checks, "tiled_attention", kernel)
    return kernel


@pytest.mark.parametrize("factor", [1.01, 1.1, torch.nan])
def test_a_wrong_kernel_for_the_cache_is_left_out(monkeypatch, caplog, factor):
    monkeypatch.setattr(span_attention, "kernels_run", lambda device, dtype: True)
    monkeypatch.setattr(span_attention, "_with_kernel", lambda *given: factor * span_attention._with_mask(*given))
    monkeypatch.setattr(span_attention, "_kernel_passes", span_attention._kernel_passes.__wrapped__)
    query, key, value = torch.randn(3, 1, 2, 9, 16)
    spans = span_attention.Spans(torch.tensor([2]), torch.tensor([7]))
    output, _ = span_attention._attention(None, query[:, :, :1], key, value, spans)
    exact = torch.nn.functional.scaled_dot_product_attention(query[:, :, :1], key[:, :, 2:], value[:, :, 2:])
    within_tolerance = factor == 1.01
    torch.testing.assert_close(output.transpose(1, 2), exact * (factor if within_tolerance else 1))
    assert ("The kernel for attention to the cache is not used" in caplog.text) != within_tolerance


def trusted(model_type):
    blueprint = Blueprint(tiny_config(model_type), TrainingArguments(use_cpu=True))
    return kernel_checks.trusted_kernels(blueprint.skeleton, blueprint.device)


def test_a_kernel_that_passes_is_checked_once(attention_kernel, caplog):
    assert trusted("gpt_oss") == trusted("gpt_oss") == {kernel_checks.ATTENTION}
    assert attention_kernel.calls == 1 and "not used" not in caplog.text


def test_a_kernel_with_a_wrong_gradient_is_left_out_and_tried_again_next_time(attention_kernel, caplog):
    attention_kernel.factor = 2
    assert not trusted("gpt_oss")
    assert "The kernel for attention is not used" in caplog.text and "off by 100%" in caplog.text
    attention_kernel.factor = 1
    assert trusted("gpt_oss")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "matches plain PyTorch"), (2, "is left out of training")])
def test_verify_reports_the_kernels(attention_kernel, monkeypatch, tmp_path, factor, verdict):
    tiny_config("gpt_oss").save_pretrained(tmp_path / "model")
    monkeypatch.setattr(gate, "kernels_run", lambda device, dtype: True)
    monkeypatch.setattr(kernel_checks, "trusted_kernels", lambda model, device: frozenset())  # for the step on the CPU
    attention_kernel.factor = factor
    report = gate.verify_recipe(TrainingArguments(model_name_or_path=str(tmp_path / "model"), use_cpu=True))
    assert f"the kernel for attention {verdict}" in report


def test_a_run_without_its_kernel_is_planned_with_the_scores(attention_kernel):
    def kept_bytes():
        blueprint = Blueprint(tiny_config("gpt_oss"), TrainingArguments(use_cpu=True, bf16=True))
        blueprint.on_gpu = True
        memory = Planner(blueprint, Hardware(80 << 30, 80 << 30, 16)).memory
        return memory.kept_bytes(blueprint.costs.blocks[0], WaveShape(4096, 4096, 4096, flat=True))

    attention_kernel.factor = 2
    without = kept_bytes()
    attention_kernel.factor = 1
    assert without > kept_bytes() + 4096 * 4


def test_a_run_without_its_kernel_says_so_and_plans_no_selective_policy(attention_kernel, monkeypatch, caplog):
    monkeypatch.setattr(start_line, "kernels_run", lambda device, dtype: True)
    caplog.set_level("INFO")
    for attention_kernel.factor, name in ((2, "plain"), (1, "tiled")):
        config = tiny_config("gpt_oss", output_router_logits=False)
        blueprint = Blueprint(config, TrainingArguments(use_cpu=True, bf16=True, torch_compile=True))
        blueprint.on_gpu = True
        start_line.log_start_line(blueprint, compiled=True, flat=True)
        assert f"and {name} attention" in caplog.messages[-1]
        assert Planner(blueprint, Hardware(80 << 30, 80 << 30, 16)).costs.selective(True) == (name == "tiled")


def test_a_kernel_that_passed_before_is_left_out_without_a_compiler(attention_kernel, monkeypatch, caplog):
    assert trusted("gpt_oss")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not trusted("gpt_oss") and "cannot be built with no C compiler" in caplog.text


def test_a_kernel_that_cannot_run_is_left_out(attention_kernel, caplog):
    assert not trusted("qwen3_5_text")
    assert "The kernel for linear attention is not used" in caplog.text and "it fails with" in caplog.text
