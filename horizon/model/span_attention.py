"""Attention of one new token a row to a span of that row's cached keys, which reads no others and copies none.

The span comes from the mask that the model itself asks for. For one query, padding, a window and a chunk each leave
one unbroken run of keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from horizon.model.attention import flash_takes

_NAME = "horizon_spans"


class Spans(NamedTuple):
    """It stands for the attention mask. It is no tensor, so a model that computes with its mask fails loudly."""

    starts: Tensor
    """Counted through all rows laid end to end, and followed by where those end."""
    lengths: Tensor


def own_attention(model: PreTrainedModel) -> str:
    """The name of the model's attention, whether or not it has been made to take flat batches."""
    return model.config.get_text_config()._attn_implementation.removeprefix("horizon_")


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether its layers, if they attend at all, look their attention function up by name."""
    return model.get_decoder()._can_set_attn_implementation()


def step_attention(model: PreTrainedModel) -> str:
    """The attention for steps of one token. Soft caps, sinks, ALiBi and indexers need the model's own, with a mask."""
    config = model.config.get_text_config()
    changes_mask = getattr(config, "alibi", False) or hasattr(config, "index_topk")
    plain = own_attention(model) == "sdpa" and uses_attention_interface(model) and not changes_mask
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
    starts = torch.arange(rows + 1, device=seen.device) * columns + nn.functional.pad(seen.argmax(1), (0, 1))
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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # The heads that share a key head are treated as that many queries of one head, so each key is read once.
    queries = query[:, :, 0].unflatten(1, (key.shape[1], -1)).transpose(1, 2).contiguous()
    output = _attend(queries, key.transpose(1, 2), value.transpose(1, 2), *attention_mask, scaling)
    return output.transpose(1, 2).flatten(1, 2)[:, None], None


# An operator, so that the compiler passes the cache as it lies, and never copies it into a layout that it prefers.
@torch.library.custom_op("horizon::attend_to_spans", mutates_args=())
def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float | None
) -> Tensor:
    """All are [rows, queries or columns, key_heads, head_dim], as is the result."""
    if flash_takes(queries, values) and not torch.version.hip:
        return _flash(queries, keys, values, Spans(starts, lengths), scale)
    offsets = torch.arange(keys.shape[:2].numel(), device=keys.device).view(keys.shape[:2]) - starts[:-1, None]
    seen = ((offsets >= 0) & (offsets < lengths[:, None]))[:, None, None]
    q, k, v = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    return nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale).transpose(1, 2).contiguous()


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float | None) -> Tensor:
    return queries.new_empty(*queries.shape[:-1], values.shape[-1])


def _flash(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """Given `seqused_k`, the variable-length kernel takes its bounds of the keys only as where each row's start."""
    rows, count = queries.shape[:2]
    bounds = torch.arange(0, (rows + 1) * count, count, dtype=torch.int32, device=queries.device)
    q, k, v = (tensor.contiguous().flatten(0, 1) for tensor in (queries, keys, values))
    output = torch.ops.aten._flash_attention_forward.default(
        q, k, v, bounds, spans.starts, count, keys.shape[1], 0.0, False, False, scale=scale, seqused_k=spans.lengths
    )[0]
    return output.unflatten(0, (rows, count))


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _spans)
