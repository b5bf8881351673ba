"""Blocks with experts, delta nets, sinks, soft caps and shared keys: each is one graph, and computes what it did."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig

from horizon.model import attention, delta_rule, kernel_checks, tiled_attention
from horizon.model.kernels import Kernels
from horizon.stream import graphs
from horizon.stream.schedule import Schedule, Wave
from tests.helpers import TINY_CONFIGS, tiny_config
from tests.model.parity import (
    assert_same_step,
    documents,
    engine_step,
    flat,
    padded,
    plain_model,
    plain_step,
    rig_of,
)

WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5": {"text_config": TINY_CONFIGS["qwen3_5"]["text_config"] | HYBRID},
    "qwen3_next": HYBRID | {"output_router_logits": False},
    "qwen3_moe": {"num_hidden_layers": 2, "output_router_logits": False},
    "gpt_oss": WINDOWED | {"output_router_logits": False},
    "gemma2": WINDOWED,
    "qwen3": {"num_hidden_layers": 2},
    "gemma4_text": {},
}


def with_autograd(function, operands, incoming):
    """Inside an operator, autograd is off for the thread."""

    def gradients():
        inputs = [tensor.detach().requires_grad_() for tensor in operands]
        return [each.contiguous() for each in torch.autograd.grad(function(*inputs), inputs, incoming)]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(gradients).result()


class PlainLauncher:
    """In place of the Triton kernels of attention."""

    def __init__(self, query, key, value, window, scale, cap):
        self.operands, self.window, self.scale, self.cap = (query, key, value), window or len(query), scale, cap

    def scores(self, query, key, starts):
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(query.shape[1] // key.shape[1], 1))
        scores = self.cap * torch.tanh(scores * self.scale / self.cap) if self.cap else scores * self.scale
        at = torch.arange(len(query))
        seen = (at <= at[:, None]) & (at >= starts[:, None]) & (at > at[:, None] - self.window)
        return scores.masked_fill(~seen, -torch.inf)

    def output(self, query, key, value, starts, sinks):
        scores = self.scores(query, key, starts)
        log_sums = torch.logaddexp(scores.logsumexp(-1), sinks)
        value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return torch.einsum("hqk,khd->qhd", (scores - log_sums[..., None]).exp(), value).contiguous(), log_sums

    def forward(self, sinks, starts):
        output, log_sums = self.output(*self.operands, starts, sinks[:, None])
        return output, log_sums / torch.tensor(2.0).log()

    def backward(self, output, gradient, log_sums, starts, ends):
        log_sums = log_sums * torch.tensor(2.0).log()
        rest = (self.scores(*self.operands[:2], starts).logsumexp(-1) - log_sums).exp()
        sinks = log_sums + (1 - rest).clamp_min(1e-30).log()
        found = with_autograd(lambda *given: self.output(*given, starts, sinks)[0], self.operands, gradient)
        return *found, (output * gradient).sum(-1).T.contiguous()


def token_by_token(query, key, value, decay, beta, scale, bounds):
    """The gated delta rule as its paper states it."""
    query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], 2) for each in (query, key))
    outputs = []
    for start, stop in itertools.pairwise(bounds.tolist()):
        state = torch.zeros(*key.shape[2:], value.shape[3])
        for q, k, v, g, b in zip(*(each[0, start:stop] for each in (query, key, value, decay, beta)), strict=True):
            state = state * g.exp()[:, None, None]
            state = state + k[..., None] * (b[:, None] * (v - (k[..., None] * state).sum(1)))[:, None]
            outputs.append(scale * (q[..., None] * state).sum(1))
    return torch.stack(outputs)[None]


def plain_forward(query, key, value, decay, beta, scale, state, keeps_state, *, cu_seqlens, chunk_indices, chunk_size):
    assert len(chunk_indices) == sum(-(-length // chunk_size) for length in cu_seqlens.diff().tolist())
    output = token_by_token(query, key, value, decay, beta, scale, cu_seqlens)
    return decay.clone(), output, key.new_zeros(*decay.shape, chunk_size)


def plain_backward(query, key, value, decay, beta, inverses, scale, state, gradient, last, *, cu_seqlens, **places):
    operands = query, key, value, decay, beta
    q, k, v, g, b = with_autograd(lambda *given: token_by_token(*given, scale, cu_seqlens), operands, gradient)
    return q, k, v, b, g


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The GPU's operators and graphs, with plain torch inside the operators and no generated code."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="aot_eager"))
    monkeypatch.setattr(attention, "kernels_run", lambda device, dtype: True)
    monkeypatch.setattr(attention, "flash_takes", lambda query, value: False)
    kinds = frozenset([kernel_checks.ATTENTION, kernel_checks.SCAN])
    monkeypatch.setattr(kernel_checks, "trusted_kernels", lambda model, device: kinds)
    monkeypatch.setattr(tiled_attention, "_launcher", PlainLauncher)
    monkeypatch.setattr(delta_rule, "_passes", lambda query, value: (plain_forward, plain_backward))
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def varying(rows):
    batch = flat(rows)
    batch.shape_varies = True
    return batch


def gemma4_with_tower():
    experts = {"enable_moe_block": True, "top_k_experts": 2, "num_kv_shared_layers": 0}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
    text = TINY_CONFIGS["gemma4_text"] | WINDOWED | experts
    return AutoConfig.for_model("gemma4", text_config=text, vision_config=tower)


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma4"])
def test_a_block_is_one_graph_for_any_documents(as_on_a_gpu, model_type):
    config = gemma4_with_tower() if model_type == "gemma4" else tiny_config(model_type, **FAMILIES[model_type])
    model, first, second = plain_model(config), documents(70, 9), documents(7, 16, 3)
    with rig_of(config, model, torch_compile=True) as rig:
        policies = {block.name: "products" for block in rig.blueprint.costs.blocks}
        rig.step(Schedule([Wave([varying(first)], policies)]), 1.0, train=True)
        compiled = counters["stats"]["unique_graphs"]
        result = rig.step(Schedule([Wave([varying(second)], policies)]), 1 / varying(second).targets, train=True)
        gradients = {name: rig.store.gradient(name) for name in result.touched}
        assert_same_step((result.loss, gradients), plain_step(model, [padded([row]) for row in second]))
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == compiled > 0


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_compiled_block_that_recomputes_saves_none_of_its_experts_rows(as_on_a_gpu, monkeypatch, model_type):
    """See Note [Opaque functions]."""
    config, rows, saved, pack = tiny_config(model_type, **FAMILIES[model_type]), documents(70, 9), [], graphs._pack
    monkeypatch.setattr(graphs, "_pack", lambda movable, tensor: saved.append(tensor.shape) or pack(movable, tensor))
    model = plain_model(config)
    step = engine_step(config, model, [flat(rows)], ["recompute"], torch_compile=True)
    assert_same_step(step, plain_step(model, [padded([row]) for row in rows]))
    tokens = flat(rows).padded_tokens
    assert (1, tokens, config.hidden_size) in saved
    assert not any(tokens * config.num_experts_per_tok in shape for shape in saved)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "in-parts"])
def test_the_operators_beside_a_router_loss(as_on_a_gpu, model_type, compiled):
    config = tiny_config(model_type, **(WINDOWED if model_type == "gpt_oss" else HYBRID))
    model, rows = plain_model(config), documents(21, 9)
    step = engine_step(config, model, [flat(rows)], ["attention"], torch_compile=compiled)
    assert_same_step(step, plain_step(model, [padded(rows)]))
    assert not counters["graph_break"]


def test_a_block_that_clamps_its_weights_trains_with_compiled_parts(as_on_a_gpu):
    config = tiny_config("gemma3n_text", **WINDOWED, num_kv_shared_layers=0, activation_sparsity_pattern=[0.0] * 2)
    model, rows = plain_model(config), documents(21, 9)
    step = engine_step(config, model, [flat(rows)], ["keep"], torch_compile=True)
    assert_same_step(step, plain_step(model, [padded([row]) for row in rows]))


def test_a_compiled_block_may_replace_shared_keys(as_on_a_gpu):
    class Block(torch.nn.Module):
        def forward(self, hidden, shared_kv_states):
            shared_kv_states["replaced"] = (hidden + shared_kv_states["kept"][0],)
            return 2 * hidden

    kernels, block, hidden = Kernels(torch.device("cpu"), fused=True, random=False), Block(), torch.ones(2)
    kernels.prepare_block(block, hooked=False)
    shared = {"kept": (kept := torch.full((2,), 3.0),), "replaced": (torch.zeros(2),)}
    kernels.call_block(block, "recompute", False, (hidden.requires_grad_(),), {"shared_kv_states": shared})
    assert shared["kept"][0] is kept and shared["replaced"][0].tolist() == [4, 4] and not counters["graph_break"]


def test_padded_rows_take_the_scans_kernel_too(as_on_a_gpu):
    config = tiny_config("qwen3_5_text", **HYBRID)
    model, batches = plain_model(config), [padded(documents(21, 9, 14))]
    assert_same_step(engine_step(config, model, batches, ["attention"]), plain_step(model, batches))


REAL_HEADS = {
    "qwen3_5_text": HYBRID | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_moe": FAMILIES["qwen3_moe"] | {"head_dim": 128, "moe_intermediate_size": 128, "num_local_experts": 8},
    "gpt_oss": FAMILIES["gpt_oss"] | {"head_dim": 64, "sliding_window": 48},
    "gemma2": WINDOWED | {"head_dim": 256, "sliding_window": 48, "attn_logit_softcapping": 2.0},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "sliding_window": 48, "hidden_size_per_layer_input": 32},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", REAL_HEADS)
def test_each_gradient_is_within_twice_the_error_of_plain_bf16(model_type, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 1024}
    config = tiny_config(model_type, **sizes | REAL_HEADS[model_type])
    exact_model, bf16_model = plain_model(config, noise=0.02), plain_model(config, torch.bfloat16)
    bf16_model.load_state_dict(exact_model.state_dict())
    # Many tokens and several draws, since the error of one small tensor in one step is a matter of luck.
    steps = [documents(700 + draw, 65, 300, 3, 513) for draw in range(6)]
    ours, plain = {}, {}
    with rig_of(config, exact_model, bf16=True, use_cpu=False) as rig:
        policies = {block.name: "products" for block in rig.blueprint.costs.blocks}
        for rows in steps:
            result = rig.step(Schedule([Wave([varying(rows)], policies)]), 1 / flat(rows).targets, train=True)
            alone = [padded([row]) for row in rows]
            exact, rounded = (plain_step(model.cuda(), alone)[1] for model in (exact_model, bf16_model))
            assert result.touched == exact.keys()
            for name, gradient in exact.items():
                ours[name] = ours.get(name, 0) + (rig.store.gradient(name).float() - gradient).square().sum()
                plain[name] = plain.get(name, 0) + (rounded[name] - gradient).square().sum()

        changed = [rows[0], rows[1].flip(0), *rows[2:]]
        result = rig.step(Schedule([Wave([varying(rows), varying(changed)], policies)]), 1.0, train=True)
    ratios = {name: float((ours[name] / plain[name]).sqrt()) for name in ours}
    worst = max(ratios, key=ratios.get)
    print(f"{model_type}: at worst {ratios[worst]:.2f} times the error, in {worst}")
    assert ratios[worst] <= 2, worst
    before, after = (scores[0].split([len(row) for row in rows]) for scores in result.log_probabilities)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True, True, True]
    assert "is not used" not in caplog.text
