import pytest

from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.model import traits
from horizon.verify.gate import TESTED_MODEL_TYPES, check_before_training
from tests.helpers import tiny_config
from tests.model.parity import (
    REFUSED,
    SUPPORTED,
    VISION_LANGUAGE,
    assert_as_good_as_plain_bf16,
    assert_same_step,
    documents,
    engine_step,
    padded,
    pictured,
    plain_model,
    plain_step,
    wide_config,
)

FIRST, SECOND = documents(21, 9), documents(7, 16, 12)


def in_tower(name):
    return ".vision_tower." in name or ".visual." in name


def test_the_tested_types_are_those_of_these_tests():
    assert set(SUPPORTED) == TESTED_MODEL_TYPES


@pytest.mark.parametrize("model_type", SUPPORTED)
def test_every_gradient_matches_over_two_unequal_micro_batches(model_type):
    config, batches = tiny_config(model_type), [padded(FIRST), padded(SECOND)]
    model = plain_model(config)
    loss, gradients = engine_step(config, model, batches)
    assert_same_step((loss, gradients), plain_step(model, batches))
    # The optimizer neither updates nor decays a tensor that has no gradient.
    assert not any(map(in_tower, gradients))


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("model_type", VISION_LANGUAGE)
def test_images_beside_a_micro_batch_of_text(model_type, frozen):
    config = tiny_config(model_type)
    model, batches = plain_model(config), [padded(FIRST), pictured(config, SECOND)]
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and in_tower(name)))
    loss, gradients = engine_step(config, model, batches, freeze_vision_tower=frozen)
    assert_same_step((loss, gradients), plain_step(model, batches))
    assert any(map(in_tower, gradients)) != frozen


def test_an_expert_that_receives_no_token():
    config = tiny_config("mixtral", num_experts=32, num_local_experts=32)
    model, batches = plain_model(config), [padded(documents(4)), padded(documents(5, 3))]
    loss, gradients = plain_step(model, batches)
    by_expert = gradients["model.layers.0.mlp.experts.down_proj"].flatten(1).norm(dim=1)
    assert (by_expert == 0).any() and (by_expert > 0).any()
    assert_same_step(engine_step(config, model, batches), (loss, gradients))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gpt2", {"resid_pdrop": 0.2, "embd_pdrop": 0.2}), ("mixtral", {"router_jitter_noise": 0.2})],
)
def test_random_draws_are_replayed_by_recomputation(model_type, changes):
    config, batches = tiny_config(model_type, **changes), [padded(FIRST), padded(SECOND)]
    model = plain_model(config)
    assert traits.is_random(config)
    assert_same_step(engine_step(config, model, batches), plain_step(model, batches))


@pytest.mark.parametrize("as_decoder", [False, True])
@pytest.mark.parametrize("model_type", REFUSED)
def test_a_model_with_no_ordinary_causal_loss_is_refused_by_name(model_type, as_decoder):
    config = tiny_config(model_type, is_encoder_decoder=not as_decoder, is_decoder=as_decoder)
    with pytest.raises(UsageError, match=f"'{model_type}'.*(encoder-decoder|not the ordinary cross-entropy)"):
        check_before_training(config, TrainingArguments(), images=False)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 16}),
        ("qwen3_moe", {"moe_intermediate_size": 64}),
        (
            "qwen3_5_text",
            {
                "layer_types": ["linear_attention", "full_attention"],
                "linear_key_head_dim": 128,
                "linear_value_head_dim": 128,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
            },
        ),
        ("llava", {}),
    ],
    ids=["dense", "sliding-window", "experts", "hybrid", "vision-language"],
)
def test_bf16_is_as_close_to_fp32_as_plain_transformers_is(device, model_type, changes):
    config = wide_config(model_type, **changes)
    # Of one shape, so that each block compiles once.
    rows = documents(64, 41, 57, 64), documents(50, 64, 33, 60)
    batches = [pictured(config, each) if model_type in VISION_LANGUAGE else padded(each) for each in rows]
    assert_as_good_as_plain_bf16(config, device, batches, batches)
