"""However a step is scheduled, its gradients are those of plain transformers."""

import gc
import weakref

import pytest
import torch

from horizon import UsageError
from horizon.model.template import Template
from horizon.stream import gradients as summing
from horizon.stream.engine import batch_seed
from horizon.stream.graphs import Graph
from horizon.stream.transfers import Transfers
from tests.engine_helpers import POLICIES, batch_of, plain_backward, rig_of, schedule_of, weight_of
from tests.helpers import random_rows, relative_error, tiny_model

ROWS = random_rows(8)
BATCHES = [batch_of(ROWS[start:stop]) for start, stop in ((0, 3), (3, 4), (4, 8))]


def assert_matches(rig, result, model, loss, tolerance=2e-5):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert result.touched == set(gradients)
    assert result.loss == pytest.approx(loss, rel=tolerance)
    assert result.gradient_norm == pytest.approx(
        float(torch.nn.utils.get_total_norm(gradients.values())), rel=tolerance
    )
    for name, gradient in gradients.items():
        assert relative_error(rig.store.gradient(name), gradient) < tolerance, name


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mlp_tokens", [None, 8])
def test_each_policy(device, policy, mlp_tokens):
    model, waves = tiny_model("qwen3"), [BATCHES]
    with rig_of(model, device) as rig:
        schedule = schedule_of(rig, waves, [policy], head_tokens=7, mlp_tokens=mlp_tokens)
        result = rig.step(schedule, weight_of(waves), train=True)
        assert_matches(rig, result, model, plain_backward(model, waves))


@pytest.mark.parametrize("hold_gradients", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3", "llama"], ids=["tied", "untied"])
def test_several_waves(device, model_type, hold_gradients):
    model, waves = tiny_model(model_type), [[batch] for batch in BATCHES]
    with rig_of(model, device) as rig:
        cached = frozenset(["model.layers.3", "model.embed_tokens"])
        schedule = schedule_of(rig, waves, hold_gradients=hold_gradients, cached_units=cached)
        result = rig.step(schedule, weight_of(waves), train=True)
        assert_matches(rig, result, model, plain_backward(model, waves))


def add_up(out, total, terms, accumulate):
    """What the GPU's kernel does."""
    first, *others = [*([] if total is None else [total]), *terms, *[out] * accumulate]
    out.copy_(sum(others, first.float()))


@pytest.mark.parametrize("hold_gradients", [False, True])
def test_adding_at_once_gives_the_same_bits(monkeypatch, device, hold_gradients):
    waves, found, calls = [BATCHES[:1], BATCHES], [], []
    monkeypatch.setattr(summing, "LEAST_WAITING_ELEMENTS", 100)
    with rig_of(tiny_model("qwen3"), device, bf16=True, full_determinism=True) as rig:
        kernel = summing.fused_sum(rig.template.device) if device == "cuda" else add_up
        for fused in (None, lambda *terms: calls.append(kernel(*terms))):
            monkeypatch.setattr(summing, "fused_sum", lambda device, fused=fused: fused)
            rig.step(schedule_of(rig, waves, hold_gradients=hold_gradients), weight_of(waves), train=True)
            found.append([rig.store.gradient(name).clone() for name in rig.store.steps])
    assert calls and all(map(torch.equal, *found))


@pytest.mark.parametrize("policy", POLICIES)
def test_dropout_is_replayed(device, policy):
    model = tiny_model("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3).to(device)
    waves, seed = [BATCHES[:2], BATCHES[2:]], (7, 3)
    with rig_of(model, device) as rig:
        schedule, before = schedule_of(rig, waves, [policy]), torch.get_rng_state()
        other_step = rig.step(schedule, weight_of(waves), train=True, seed=(7, 4))
        result = rig.step(schedule, weight_of(waves), train=True, seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
        assert other_step.loss != result.loss
        loss = plain_backward(model, waves, lambda index: torch.manual_seed(batch_seed(seed, index)))
        assert_matches(rig, result, model, loss)


def test_bf16_is_as_close_to_fp32_as_plain_bf16(device):
    model, waves = tiny_model("qwen3").to(device), [BATCHES]
    rounded = tiny_model("qwen3").to(device, torch.bfloat16)
    plain_backward(model, waves), plain_backward(rounded, waves)
    with rig_of(model, device, bf16=True) as rig:
        rig.step(schedule_of(rig, waves), weight_of(waves), train=True)
        for (name, exact), plain in zip(model.named_parameters(), rounded.parameters(), strict=True):
            allowed = 2 * relative_error(plain.grad, exact.grad) + 0.01
            assert relative_error(rig.store.gradient(name), exact.grad) < allowed, name


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fused_policies_agree(dropout):
    """With dropout, a recomputation that drew other masks than forward did would not agree with keeping."""
    model = tiny_model("gpt2", resid_pdrop=dropout) if dropout else tiny_model("qwen3", head_dim=64)
    waves, gradients = [[batch_of(random_rows(2, seed, 32, 32)) for seed in range(2)]], []
    with rig_of(model, "cuda", bf16=True, torch_compile=True) as rig:
        for policies in (["keep"], ["host", "recompute", "attention", "products"]):
            result = rig.step(schedule_of(rig, waves, policies), weight_of(waves), train=True)
            gradients.append({name: rig.store.gradient(name).clone() for name in result.touched})
    for name, kept in gradients[0].items():
        assert relative_error(gradients[1][name], kept) < 0.03, name


def test_frozen_parameters_get_nothing(device):
    model, waves = tiny_model("llama"), [BATCHES]
    for module in (model.model.embed_tokens, model.model.layers[0], model.model.layers[2].mlp, model.lm_head):
        module.requires_grad_(False)
    with rig_of(model, device) as rig:
        result = rig.step(schedule_of(rig, waves), weight_of(waves), train=True)
        assert_matches(rig, result, model, plain_backward(model, waves))


def test_a_function_of_the_log_probabilities():
    model, batch = tiny_model("gemma2"), BATCHES[0]
    model.set_attn_implementation("eager")

    def objective(scores, batch):
        return torch.sigmoid(scores.sum(1) / 100).square().sum()

    scores = model(**batch.inputs).logits[:, :-1].log_softmax(-1)
    targets = batch.labels[:, 1:]
    scores = scores.gather(2, targets.clamp_min(0)[..., None])[..., 0] * (targets != -100)
    (loss := objective(scores, batch)).backward()
    with rig_of(model) as rig:
        schedule = schedule_of(rig, [[batch]], head_tokens=5)
        assert_matches(rig, rig.step(schedule, objective, train=True), model, loss.item())
        torch.testing.assert_close(rig.step(schedule, objective, train=False).log_probabilities[0][:, 1:], scores)


@pytest.mark.parametrize("batches", [BATCHES[:1], BATCHES])
def test_weights_cross_twice_and_gradients_once_however_much_is_accumulated(monkeypatch, batches):
    copies = []
    for method, original in (("upload", Transfers.upload), ("drain", Transfers.drain)):

        def counted(self, label, *args, method=method, original=original):
            copies.append((method, label))
            return original(self, label, *args)

        monkeypatch.setattr(Transfers, method, counted)
    with rig_of(tiny_model("llama")) as rig:
        rig.step(schedule_of(rig, [batches], ["recompute"]), 1.0, train=True)
        for unit in rig.store.layout.units:
            assert copies.count(("upload", unit.name)) in (1, 2)
            assert copies.count(("drain", unit.name)) == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_device_buffers_do_not_grow_with_depth(monkeypatch, policy):
    """Counted by storage, so a slot that a saved view keeps alive is seen."""
    alive, allocate = [], Transfers.allocate

    def counted(self, size_bytes):
        buffer = allocate(self, size_bytes)
        alive.append(weakref.ref(buffer.untyped_storage()))
        peaks[-1] = max(peaks[-1], sum(reference() is not None for reference in alive))
        return buffer

    monkeypatch.setattr(Transfers, "allocate", counted)
    peaks = []
    gc.disable()
    try:
        for layers in (4, 12):
            peaks.append(0)
            with rig_of(tiny_model("llama", num_hidden_layers=layers), offload={"synchronous": True}) as rig:
                rig.step(schedule_of(rig, [BATCHES[:2]], [policy]), 1.0, train=True)
    finally:
        gc.enable()
    assert peaks[1] <= peaks[0] + 1 <= 12


def test_a_forward_that_changes_a_weight_is_refused(monkeypatch):
    run = Template.call_site

    def changing(self, site, *args):
        with torch.no_grad():
            next(site.module.parameters()).add_(1)
        return run(self, site, *args)

    monkeypatch.setattr(Template, "call_site", changing)
    with rig_of(tiny_model("llama")) as rig, pytest.raises(UsageError, match=r"changes model\.embed_tokens"):
        rig.step(schedule_of(rig, [BATCHES]), 1.0, train=True)


@pytest.mark.parametrize("failing_call", [8, None], ids=["forward", "backward"])
def test_a_failed_step_leaves_no_activation_behind(monkeypatch, failing_call):
    """Otherwise a step that ran out of memory could not be tried again."""
    graphs, forward = [], Graph.forward

    def fail(*args):
        raise torch.OutOfMemoryError

    def recorded(self, *args):
        graphs.append(weakref.ref(self))
        return fail() if len(graphs) == failing_call else forward(self, *args)

    monkeypatch.setattr(Graph, "forward", recorded)
    monkeypatch.setattr(Graph, "backward", fail)
    with rig_of(tiny_model("llama")) as rig:
        with pytest.raises(torch.OutOfMemoryError):
            rig.step(schedule_of(rig, [BATCHES]), 1.0, train=True)
        gc.collect()
        assert graphs and not any(reference() for reference in graphs)


@pytest.mark.gpu
def test_fp8_gradients_are_near_those_of_bf16():
    pytest.importorskip("torchao")
    model = tiny_model("llama", hidden_size=512, intermediate_size=1024, head_dim=128, num_hidden_layers=2)
    gradients = []
    for fp8 in (False, True):
        with rig_of(model, "cuda", bf16=True, fp8=fp8) as rig:
            rig.step(schedule_of(rig, [BATCHES], ["host", "keep"]), weight_of([BATCHES]), train=True)
            gradients.append(rig.store.gradient("model.layers.0.mlp.up_proj.weight").clone())
    assert 0.02 < relative_error(*gradients) < 0.25
