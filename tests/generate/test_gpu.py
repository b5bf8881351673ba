"""What only a GPU can show."""

import pytest
import torch

from horizon.generate.cuda_graph import RecordedStep, record
from horizon.model import span_attention
from horizon.model.kernel_checks import Check
from tests.generate.models import (
    assert_greedy,
    lively_model,
    plain_log_probabilities,
    planned,
    random_prompts,
    trainer_of,
)

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts([13, 1, 7, 2, 10])


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss", "qwen3_moe", "qwen3_5_text", "lfm2"])
def test_greedy_replies_equal_transformers(model_type):
    model = lively_model(model_type)
    with trainer_of(model, "cuda") as trainer, planned(rows=3, width=22), torch.backends.cudnn.flags(enabled=False):
        replies = trainer.generate(PROMPTS, max_new_tokens=9, temperature=0, stop_tokens=range(0, 256, 9))
    assert_greedy(model, PROMPTS, replies, tolerance=1e-3)


# With more of these layers, plain transformers in bf16 is itself further from fp32 than the test allows.
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("model_type", "changes", "compiled"),
    [
        ("mistral", {}, True),
        ("qwen3_moe", {}, False),
        ("qwen3_5_moe_text", HYBRID, True),
        ("gpt_oss", {}, True),
        ("gemma2", {}, False),
    ],
    ids=["dense", "experts", "hybrid", "sinks", "soft-cap"],
)
def test_bf16_replies_are_the_models_and_memory_goes_back(model_type, changes, compiled, monkeypatch):
    span_attention._kernel_passes.cache_clear()
    monkeypatch.setattr(Check, "warn", lambda check, fault: pytest.fail(f"{check.kind}: {fault}"))
    model = lively_model(model_type, **changes).bfloat16().float()
    with trainer_of(model, "cuda", bf16=True, torch_compile=compiled) as trainer:
        trainer.generate(PROMPTS, max_new_tokens=9)  # cuBLAS keeps a workspace for each stream.
        before = torch.cuda.memory_allocated()
        with planned(rows=3, width=32):
            resident = trainer.generate(PROMPTS, max_new_tokens=20, stop_tokens=[])
        with planned(rows=3, streamed=(".1", ".2")):
            streamed = trainer.generate(PROMPTS, max_new_tokens=20, stop_tokens=[])
        assert torch.cuda.memory_allocated() <= before
    for prompt, reply in zip(PROMPTS * 2, resident + streamed, strict=True):
        expected = plain_log_probabilities(model, prompt, reply.ids)[range(20), reply.ids]
        assert (torch.tensor(reply.log_probabilities) - expected).abs().median() < 0.05


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim"), [(32, 8, 128), (4, 4, 64), (8, 1, 256), (8, 2, 512), (71, 1, 80)]
)
def test_the_kernel_reads_each_rows_span_and_nothing_else(heads, key_heads, head_dim):
    spans, width = [(0, 300), (299, 1), (17, 130), (64, 64), (5, 3)], 300
    query = torch.randn(5, heads, 1, head_dim, device="cuda").bfloat16()
    tables = torch.full((2, 5, width, key_heads, head_dim), torch.nan, device="cuda").bfloat16()
    expected = []
    for row, (start, length) in enumerate(spans):
        k, v = tables[:, row, start : start + length].normal_().transpose(1, 2).float()
        expected.append(torch.nn.functional.scaled_dot_product_attention(query[row].float(), k, v, enable_gqa=True))
    starts = [row * width + start for row, (start, _) in enumerate(spans)]
    given = (torch.tensor(each, dtype=torch.int32, device="cuda") for each in (starts, [n for _, n in spans]))
    output, _ = span_attention._attention(None, query, *tables.transpose(2, 3), span_attention.Spans(*given))
    torch.testing.assert_close(output.float(), torch.stack(expected).transpose(1, 2), atol=0.03, rtol=0.02)


def test_a_dense_models_steps_replay_one_graph(monkeypatch):
    model, replays, replay = lively_model("qwen3"), [], RecordedStep.__call__
    monkeypatch.setattr(RecordedStep, "__call__", lambda step: (replays.append(1), replay(step))[1])
    with trainer_of(model, "cuda") as trainer:
        assert_greedy(model, PROMPTS, trainer.generate(PROMPTS, 9, temperature=0, stop_tokens=[]), tolerance=1e-3)
        settings = {"top_k": 50, "top_p": 0.9, "seed": 0, "stop_tokens": []}
        recorded, launched = (trainer.generate(PROMPTS, count, **settings) for count in (9, 7))
    assert len(replays) == 16 and [reply.ids[:7] for reply in recorded] == [reply.ids for reply in launched]


def test_a_step_that_reads_the_device_is_not_recorded():
    ones = torch.ones(2, device="cuda")
    assert record(lambda: (ones * ones[0].item(), ones), ones.device) is None
    assert torch.cuda.get_sync_debug_mode() == 0
