"""Drawn tokens fit the distribution that transformers' warpers give."""

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from horizon import UsageError
from horizon.generate import Sampling
from horizon.generate.sampling import draw
from tests.generate.models import lively_model, plain_log_probabilities, trainer_of


def warped(logits, temperature=1.0, top_k=0, top_p=1.0):
    warpers = [TemperatureLogitsWarper(temperature), *[TopKLogitsWarper(top_k or 1)] * bool(top_k)]
    return LogitsProcessorList([*warpers, TopPLogitsWarper(top_p)])(None, logits[None])[0].double().softmax(0)


def assert_fits(tokens, probabilities):
    """Pearson's test, with the rare tokens as one class. A true sample fails it about once in 100,000."""
    counts, expected = torch.bincount(tokens, minlength=len(probabilities)).double(), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected.clamp_min(1)).sum()
    assert torch.special.gammaincc(common.sum().double() / 2, statistic / 2) > 1e-5


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6}, {"top_k": 7}, {"top_p": 0.8}, {"temperature": 1.5, "top_k": 150, "top_p": 0.9}],
    ids=str,
)
def test_draws_fit_the_warped_distribution(settings, device):
    """The vocabulary is no multiple of the groups that it is cut into."""
    logits, count = 2 * torch.randn(300, generator=torch.Generator().manual_seed(0)), 10_000
    numbers = torch.from_numpy(np.random.default_rng(0).random((count, 2))).to(device)
    tokens, scores = (
        each.cpu() for each in draw(logits.to(device).expand(count, -1), numbers, Sampling(1, **settings))
    )
    assert_fits(tokens, warped(logits, **settings))
    torch.testing.assert_close(scores, (logits / settings.get("temperature", 1)).log_softmax(0)[tokens])
    with pytest.raises(AssertionError):
        assert_fits(tokens, warped(logits * 1.15, **settings))


def test_the_extreme_random_numbers_give_no_impossible_token():
    logits = torch.full((2, 300), -torch.inf)
    logits[:, [5, 140, 290]] = 0
    numbers = torch.tensor([[0.0, 0.0], [1 - 2**-53] * 2], dtype=torch.float64)
    assert draw(logits, numbers, Sampling(1))[0].tolist() == [5, 290]


def test_first_and_second_tokens_fit_the_models_distribution():
    model, prompt = lively_model("qwen3"), [5, 6, 7]
    with trainer_of(model) as trainer:
        replies = trainer.generate([prompt] * 4000, max_new_tokens=2, temperature=0.4, seed=0, stop_tokens=[])
    ids = torch.tensor([reply.ids for reply in replies])
    assert_fits(ids[:, 0], plain_log_probabilities(model, prompt, [0], 0.4)[0].double().exp())
    first = int(ids[:, 0].mode().values)
    assert_fits(ids[ids[:, 0] == first, 1], plain_log_probabilities(model, prompt, [first, 0], 0.4)[1].double().exp())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_new_tokens", value) for value in (0, 2.0, None)),
        *(("temperature", value) for value in (-1, float("nan"), "1")),
        *(("top_p", value) for value in (0, 1.5)),
        *(("top_k", value) for value in (-1, True)),
    ],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(UsageError, match=f"{name} cannot be .*: give"):
        Sampling(**{"max_new_tokens": 1, name: value})
