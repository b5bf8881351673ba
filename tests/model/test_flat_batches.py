import pytest
import torch

from horizon.stream.schedule import Schedule, Wave
from tests.helpers import tiny_config
from tests.model.parity import (
    PADDED_ONLY,
    SUPPORTED,
    assert_as_good_as_plain_bf16,
    assert_same_step,
    documents,
    engine_step,
    flat,
    padded,
    pictured,
    plain_model,
    plain_step,
    rig_of,
    wide_config,
)

FIRST, SECOND = documents(21, 9), documents(7, 16)


def both_steps(model_type):
    config = tiny_config(model_type)
    model = plain_model(config)
    # A router loss belongs to the whole micro-batch, which packing must leave as it is.
    together = getattr(config, "output_router_logits", False)
    plain = [padded(FIRST), padded(SECOND)] if together else [padded([row]) for row in FIRST + SECOND]
    return engine_step(config, model, [flat(FIRST), flat(SECOND)]), plain_step(model, plain)


@pytest.mark.parametrize("model_type", [name for name in SUPPORTED if name not in PADDED_ONLY])
def test_packed_rows_equal_the_same_rows_alone(model_type):
    assert_same_step(*both_steps(model_type))


def test_packed_text_beside_padded_images():
    config = tiny_config("qwen3_vl")
    model, images = plain_model(config), pictured(config, FIRST)
    assert_same_step(engine_step(config, model, [images, flat(SECOND)]), plain_step(model, [images, padded(SECOND)]))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2"])
def test_a_change_to_one_packed_row_leaves_the_next_as_it_was(model_type):
    config, leaks = tiny_config(model_type), model_type == "lfm2"
    (a, b), other = FIRST, FIRST[0].flip(0)
    with rig_of(config, plain_model(config)) as rig:
        result = rig.step(Schedule([Wave([flat([a, b]), flat([other, b])])]), 1.0, train=False)
    before, after = (scores[0] for scores in result.log_probabilities)
    assert not torch.equal(before[: len(a)], after[: len(a)])
    assert torch.equal(before[len(a) :], after[len(a) :]) != leaks


@pytest.mark.parametrize(
    ("model_type", "changes"), [("qwen3", {}), ("mistral", {"sliding_window": 16})], ids=["dense", "sliding-window"]
)
def test_packed_rows_in_bf16_agree_with_the_same_rows_alone(device, model_type, changes):
    # Of one length and count, so that each block compiles once.
    first, second = documents(50, 30, 48), [row.flip(0) for row in documents(40, 60, 28)]
    alone = [padded([row]) for row in first + second]
    assert_as_good_as_plain_bf16(wide_config(model_type, **changes), device, [flat(first), flat(second)], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 16])
def test_flat_rows_in_bf16_agree_when_nothing_is_compiled(window):
    rows, config = documents(50, 30, 48), wide_config("mistral", sliding_window=window)
    assert_as_good_as_plain_bf16(config, "cuda", [flat(rows)], [padded([row]) for row in rows], torch_compile=False)
