"""Tiny models whose replies depend on all of their input, and plain transformers' replies to compare with."""

from contextlib import closing, contextmanager
from unittest import mock

import torch

from horizon import Trainer, TrainingArguments
from horizon.plan.generation import GenerationPlanner
from tests.helpers import tiny_model


def lively_model(model_type, **changes):
    """At first biases and gates are zero and attention is uniform, which would hide wrong masks and positions."""
    model = tiny_model(model_type, **changes).eval()
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA leaves the soft cap out.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.7).add_(torch.randn_like(parameter), alpha=0.25 if parameter.ndim > 1 else 0.1)
    return model


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 250, (length,), generator=generator).tolist() for length in lengths]


@contextmanager
def trainer_of(model, device="cpu", given=None, **settings):
    """It computes in fp32, unfused, unless told otherwise."""
    args = TrainingArguments(**{"use_cpu": device == "cpu", "bf16": False, "torch_compile": False} | settings)
    with closing(Trainer(model, args, **given or {})) as trainer:
        yield trainer


@contextmanager
def planned(rows, streamed=(), **choices):
    """Generation inside has so many rows, and streams the units whose names hold any of `streamed`."""

    def choose(planner, request, budget_bytes):
        plan = planner._plan(request, min(rows, request.replies), budget_bytes)
        resident = frozenset(name for name in plan.resident_units if not any(part in name for part in streamed))
        return type(plan)(**vars(plan) | {"resident_units": resident} | choices)

    with mock.patch.object(GenerationPlanner, "choose", choose):
        yield


@torch.no_grad()
def plain_log_probabilities(model, prompt, ids, temperature=1.0):
    """Of every token at each new position, from one pass with no cache and no padding: [len(ids), vocabulary]."""
    logits = model(input_ids=torch.tensor([[*prompt, *ids[:-1]]], device=model.device), use_cache=False).logits
    return (logits[0, len(prompt) - 1 :].float() / temperature).log_softmax(1).cpu()


def assert_greedy(model, prompts, replies, tolerance=1e-4):
    for prompt, reply in zip(prompts, replies, strict=True):
        best = plain_log_probabilities(model, prompt, reply.ids).max(1)
        assert reply.ids == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(reply.log_probabilities), best.values, atol=tolerance, rtol=0)
