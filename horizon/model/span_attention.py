"""Attention of one new token a row to a span of that row's cached keys, which reads no others and copies none.

The span comes from the mask that the model itself asks for. For one query, padding, a window and a chunk each leave
one unbroken run of keys.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from horizon.model.attention import Heads, has_known_attention, kernels_run, own_attention
from horizon.model.kernel_checks import CHECKED_CAP, Check, drawer
from horizon.model.tiled_attention import MAX_HEAD_SIZE, Scoring

_NAME = "horizon_spans"
_CHECKED_COLUMNS, _CHECKED_SPANS = 300, [(0, 300), (299, 1), (17, 130)]
"""Starts and lengths: of several tiles, and ending within one."""


class Spans(NamedTuple):
    """It stands for the attention mask. It is no tensor, so a model that computes with its mask fails loudly."""

    starts: Tensor
    """Counted through all rows laid end to end."""
    lengths: Tensor


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether its layers, if they attend at all, look their attention function up by name."""
    return model.get_decoder()._can_set_attn_implementation()


def step_attention(model: PreTrainedModel) -> str:
    """The attention for steps of one token. ALiBi and indexers need the model's own, with a mask."""
    config = model.config.get_text_config()
    changes_mask = getattr(config, "alibi", False) or hasattr(config, "index_topk")
    plain = has_known_attention(model) and uses_attention_interface(model) and not changes_mask
    return _NAME if plain else own_attention(model)


@contextmanager
def using_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def _spans(**given: Any) -> Spans:
    seen = sdpa_mask(**given | {"allow_is_causal_skip": False})[:, 0, 0].int()  # [rows, columns]
    rows, columns = seen.shape
    starts = torch.arange(rows, device=seen.device) * columns + seen.argmax(1)
    spans = Spans(starts.int(), seen.sum(1, dtype=torch.int32))
    for tensor in spans:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return spans


def _attention(
    module: nn.Module,
    query: Tensor,  # [rows, heads, 1, head_dim]
    key: Tensor,  # [rows, key_heads, columns, head_dim]
    value: Tensor,
    attention_mask: Spans,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if position_bias is not None:
        raise ValueError("its attention adds a position bias to the scores")
    # The heads that share a key head are treated as that many queries of one head, so each key is read once.
    queries = query[:, :, 0].unflatten(1, (key.shape[1], -1)).transpose(1, 2).contiguous()
    scoring = scaling or query.shape[-1] ** -0.5, float(softcap or 0), s_aux
    output = _attend(queries, key.transpose(1, 2), value.transpose(1, 2), *attention_mask, *scoring)
    return output.transpose(1, 2).flatten(1, 2)[:, None], None


# An operator, so that the compiler passes the cache as it lies, and never copies it into a layout that it prefers.
@torch.library.custom_op("horizon::attend_to_spans", mutates_args=())
def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """The first three are [rows, queries or columns, key_heads, head_dim], as is the result."""
    heads = Heads(keys.shape[-1], values.shape[-1], capped=bool(cap), sinks=sinks is not None)
    suits = kernels_run(queries.device, queries.dtype) and max(heads.key_size, heads.value_size) <= MAX_HEAD_SIZE
    attend = _with_kernel if suits and _kernel_passes(heads, *queries.shape[1:3], queries.device) else _with_mask
    return attend(Scoring(scale, cap=cap, sinks=sinks), queries, keys, values, Spans(starts, lengths))


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return queries.new_empty(*queries.shape[:-1], values.shape[-1])


def _with_kernel(scoring: Scoring, queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    from horizon.model.span_attention_kernel import launch  # A build of torch for the CPU has no Triton.

    return launch(scoring, queries, keys, values, *spans)


def _with_mask(scoring: Scoring, queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    offsets = torch.arange(keys.shape[:2].numel(), device=keys.device).view(keys.shape[:2]) - spans.starts[:, None]
    seen = ((offsets >= 0) & (offsets < spans.lengths[:, None]))[:, None, None]
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    if scoring.cap or scoring.sinks is not None:
        output = scoring.weights((q @ k.mT).flatten(1, 2)[:, :, None], ~seen).reshape(*q.shape[:3], -1).to(v.dtype) @ v
    else:
        output = nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scoring.scale)
    return output.transpose(1, 2).contiguous()


@functools.cache
def _kernel_passes(heads: Heads, count: int, key_heads: int, device: torch.device) -> bool:
    """The first call waits for the device. That is in the step which runs before a CUDA graph is recorded."""
    check = Check("attention to the cache", heads, functools.partial(kernel_error, heads, count, key_heads, device))
    if fault := check.fault():
        check.warn(fault)
    return not fault


def kernel_error(
    heads: Heads, count: int, key_heads: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> float:
    """The largest of any row, against plain torch in fp32. Each key head has `count` queries."""
    draw, rows = drawer(device, dtype), len(_CHECKED_SPANS)
    starts, lengths = torch.tensor(_CHECKED_SPANS, dtype=torch.int32, device=device).T
    spans = Spans(starts + _CHECKED_COLUMNS * torch.arange(rows, dtype=torch.int32, device=device), lengths)
    shapes = (count, heads.key_size), (_CHECKED_COLUMNS, heads.key_size), (_CHECKED_COLUMNS, heads.value_size)
    queries, keys, values = (draw(rows, tokens, key_heads, size) for tokens, size in shapes)
    sinks = draw(key_heads * count) if heads.sinks else None
    scoring = Scoring(heads.key_size**-0.5, cap=CHECKED_CAP * heads.capped, sinks=sinks)
    exact = _with_mask(scoring, queries.float(), keys.float(), values.float(), spans).flatten(1)
    found = _with_kernel(scoring, queries, keys, values, spans).flatten(1)
    return float(((found - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(1.0).max())


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _spans)
