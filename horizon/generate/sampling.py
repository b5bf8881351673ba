"""What is asked of generation, what it gives back, and how a token is drawn.

Note [Random numbers]
Each reply has its own numpy generator, seeded by the call's seed and the prompt's index, which gives two numbers for
each token. The device only looks those up in the cumulative distribution. So no reply depends on the row or the rank
that it gets, and torch's generators are never touched.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from torch import Tensor, nn

from horizon.errors import UsageError

_GROUP_TOKENS = 128
"""A group of tokens is drawn first, then one in it. Two short running sums are much faster than one of a vocabulary."""
_FIXED_POINT = 2.0**50
"""Running sums are of integers. In floats they would lose small terms, and CUDA's would not repeat bit for bit."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a reply ends. A temperature of 0 is greedy, and a `top_k` of 0 is no limit."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        for name, kind, allowed, wanted in (
            ("max_new_tokens", Integral, lambda value: value >= 1, "a whole number of at least 1"),
            ("temperature", Real, lambda value: 0 <= value < math.inf, "a positive number, or 0 for greedy replies"),
            ("top_p", Real, lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
            ("top_k", Integral, lambda value: value >= 0, "a whole number, or 0 for no limit"),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not allowed(value):
                raise UsageError(f"{name} cannot be {value!r}: give {wanted}")

    @property
    def sorts(self) -> bool:
        """Whether drawing a token needs the likeliest ones in order."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


@dataclass(frozen=True)
class Reply:
    """The new tokens for one prompt, with the stop token if one came."""

    ids: list[int]
    log_probabilities: list[float]
    """Of each token, at the sampling temperature (1 if greedy), before `top_k` and `top_p` leave any out."""
    text: str | None = None


def seed_of(given: int) -> tuple[int]:
    """A user's seed, checked."""
    if isinstance(given, bool) or not isinstance(given, Integral) or given < 0:
        raise UsageError(f"seed cannot be {given!r}: give a whole number of at least 0")
    return (int(given),)


def random_numbers(seed: Sequence[int], prompt_index: int, tokens: int) -> np.ndarray:
    """One reply's, in [0, 1): [tokens, 2]. See Note [Random numbers]."""
    return np.random.default_rng(np.random.SeedSequence(list(seed), spawn_key=[prompt_index])).random((tokens, 2))


def draw(logits: Tensor, numbers: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row of logits, from that row's two random numbers, and the token's log-probability."""
    scaled = logits.float() if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    probabilities = scaled.softmax(1)
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    elif sampling.sorts:
        ordered, ids = _likeliest(probabilities, sampling)
        tokens = ids.gather(1, _pick_in_two_steps(ordered, numbers))
    else:
        tokens = _pick_in_two_steps(probabilities, numbers)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _likeliest(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """In falling order, and zero past the cut. As in transformers, `top_p` is a share of what `top_k` leaves."""
    if 0 < sampling.top_k < probabilities.shape[1]:
        ordered, ids = probabilities.topk(sampling.top_k)
    else:
        ordered, ids = probabilities.sort(descending=True, stable=True)
    if sampling.top_p < 1:
        sums = (ordered * _FIXED_POINT).long().cumsum(1)
        # A token is left out if those before it reach top_p already.
        ordered[:, 1:].masked_fill_(sums[:, :-1] >= (sums[:, -1:].double() * sampling.top_p).long(), 0)
    return ordered, ids


def _pick_in_two_steps(weights: Tensor, numbers: Tensor) -> Tensor:
    count = weights.shape[1]
    padded = nn.functional.pad(weights, (0, -count % _GROUP_TOKENS)) if count % _GROUP_TOKENS else weights
    groups = padded.unflatten(1, (-1, _GROUP_TOKENS))
    group = _pick(groups.sum(2), numbers[:, :1])
    within = _pick(groups.gather(1, group[..., None].expand(-1, 1, _GROUP_TOKENS))[:, 0], numbers[:, 1:])
    return (group * _GROUP_TOKENS + within).clamp_max(count - 1)


def _pick(weights: Tensor, numbers: Tensor) -> Tensor:
    """An index in each row, as likely as its share of the weights: [rows, 1]. It is in range even if they are NaN."""
    sums = (weights / weights.sum(1, keepdim=True) * _FIXED_POINT).long().cumsum(1)
    return (sums[:, :-1] <= (numbers * sums[:, -1:]).long()).sum(1, keepdim=True)
