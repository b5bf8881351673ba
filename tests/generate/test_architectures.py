"""Greedy replies against plain transformers, for every tested model type."""

import inspect

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from horizon.verify.gate import TESTED_MODEL_TYPES
from tests.generate.models import assert_greedy, lively_model, planned, random_prompts, trainer_of
from tests.generate.replaying import replayed

VARIANTS = {
    "falcon-alibi": ("falcon", {"alibi": True}),
    "glm_moe_dsa-sparse": ("glm_moe_dsa", {"index_topk": 4}),
}


@pytest.mark.parametrize("name", [*sorted(TESTED_MODEL_TYPES), *VARIANTS])
def test_greedy_replies_equal_transformers(name):
    """Windows and chunks are 5 or 6 tokens. Rows are reused out of step, the cache moves left, and blocks stream."""
    model_type, changes = VARIANTS.get(name, (name, {}))
    model, prompts = lively_model(model_type, **changes), random_prompts([13, 1, 7, 2, 10])
    with trainer_of(model) as trainer:
        with planned(rows=3, streamed=(".1", ".2"), width=22):
            (first,) = trainer.generate(prompts[2:3], max_new_tokens=3, temperature=0, stop_tokens=[])
            stop = first.ids[-1]
            replies = trainer.generate(prompts, max_new_tokens=9, temperature=0, stop_tokens=[stop])
        # A layer that replaced its state, or counted its steps in Python, would be wrong only in a CUDA graph.
        with planned(rows=3, width=22), replayed(trainer) as graphs:
            from_graph = trainer.generate(prompts, max_new_tokens=9, temperature=0, stop_tokens=[stop])
    assert graphs or model_type == "gemma3n_text"  # It reads a value from the device.
    assert_greedy(model, prompts * 2, replies + from_graph)
    assert len(replies[2].ids) <= 3 and max(len(reply.ids) for reply in replies) == 9
    options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": stop, "pad_token_id": 0}
    expected = model.generate(torch.tensor(prompts[:1]), attention_mask=torch.ones(1, 13, dtype=torch.long), **options)
    assert replies[0].ids == expected[0, 13:].tolist()


def test_a_window_that_only_the_config_has_is_ignored_as_in_training():
    model, prompts = lively_model("llama", sliding_window=5), random_prompts([13, 7])
    with trainer_of(model) as trainer:
        assert_greedy(model, prompts, trainer.generate(prompts, max_new_tokens=3, temperature=0))


@pytest.mark.parametrize(("model_type", "name"), [("gpt_oss", "sharp"), ("gemma2", "sharp"), ("llama", "sharp_sdpa")])
def test_a_users_own_attention_is_kept_for_every_token(model_type, name):
    model, prompts = lively_model(model_type), random_prompts([13, 7])
    eager = inspect.getmodule(model).eager_attention_forward
    AttentionInterface.register(name, lambda layer, query, *rest, **named: eager(layer, 2 * query, *rest, **named))
    AttentionMaskInterface.register(name, eager_mask)
    model.config._attn_implementation = name
    with trainer_of(model) as trainer:
        assert_greedy(model, prompts, trainer.generate(prompts, max_new_tokens=5, temperature=0))
