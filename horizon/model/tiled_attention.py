"""Attention that flash attention's kernel lacks: with sinks, a soft cap, or heads that are wide or of two sizes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MAX_HEAD_SIZE = 512
_NO_SINK = -1e30
"""Finite, so that a tile in which a query sees nothing makes no NaN."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int = 0
    """Each token sees so many, itself included. Zero is no limit."""
    cap: float = 0.0
    sinks: Tensor | None = None
    """For each head, a score that takes its share of the softmax and has no value."""

    def weights(self, products: Tensor, hidden: Tensor) -> Tensor:
        """In fp32, from [rows, heads, queries, keys]. The window is for the caller to put into `hidden`."""
        scores = products.float() * self.scale
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        scores = scores.masked_fill(hidden, -math.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., : products.shape[-1]]


def plain_attention(scoring: Scoring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What the kernel computes, written out, on [rows, length, heads, size]."""
    key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
    products = torch.einsum("bqhd,bkhd->bhqk", query, key)
    weights = scoring.weights(products, unseen(query.shape[1], scoring.window, query.device))
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(value.dtype), value)


def unseen(length: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys] of one document."""
    positions = torch.arange(length, device=device)
    distance = positions[:, None] - positions
    return (distance < 0) | (distance >= (window or length))


def tiled_attention(scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
    """On [tokens, heads, size], within the documents between `bounds`."""
    no_sinks = torch.full(query.shape[1:2], _NO_SINK, device=query.device)
    sinks = no_sinks if scoring.sinks is None else scoring.sinks.float()
    operands = query.contiguous(), key.contiguous(), value.contiguous(), sinks, bounds
    return attend(*operands, scoring.window, scoring.scale, scoring.cap)[0]


def _launcher(query: Tensor, key: Tensor, value: Tensor, window: int, scale: float, cap: float) -> Any:
    from horizon.model.tiled_attention_kernels import Launcher  # A build of torch for the CPU has no Triton.

    return Launcher(query.contiguous(), key.contiguous(), value.contiguous(), window, scale, cap)


def _starts_and_ends(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Of each token's document."""
    places = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
    documents = torch.searchsorted(bounds[1:], places, right=True)
    return bounds[documents], bounds[1:][documents]


@torch.library.custom_op("horizon::tiled_attention", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, bounds: Tensor, window: int, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    starts, _ = _starts_and_ends(bounds, len(query))
    return _launcher(query, key, value, window, scale, cap).forward(sinks.contiguous(), starts)


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(tokens, heads, value.shape[2]), query.new_empty(heads, tokens, dtype=torch.float32)


@torch.library.custom_op("horizon::tiled_attention_backward", mutates_args=())
def _attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    output: Tensor,
    log_sums: Tensor,
    gradient: Tensor,
    window: int,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = output.contiguous(), gradient.contiguous(), log_sums.contiguous(), *_starts_and_ends(bounds, len(query))
    return _launcher(query, key, value, window, scale, cap).backward(*given)


@_attend_backward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, output: Tensor, log_sums: Tensor, *_: Any) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value, log_sums))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.numbers = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, bounds, output, log_sums = ctx.saved_tensors
    *gradients, means = _attend_backward(query, key, value, bounds, output, log_sums, gradient, *ctx.numbers)
    sink_weights = torch.exp(sinks[:, None] - log_sums * math.log(2))
    return *gradients, -(sink_weights * means).sum(1), None, None, None, None


attend.register_autograd(_backward, setup_context=_save)
