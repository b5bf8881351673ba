"""Rows of unequal length for the peers: laid end to end, with attention that stays within each row."""

import inspect
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

ATTENTION = "varlen"
"""An `attn_implementation`. It has no entry among the mask functions, so transformers builds no mask for it."""

# Torch 2.11 takes fewer key heads than query heads as they come; later releases want to be told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def check_layers(config: Any) -> None:
    """This attention has no window, and a scan would run on from one row into the next."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise ValueError(f"The peers cannot run {' or '.join(sorted(others))} on mixed rows; use equal rows.")


def divide(rows: list[np.ndarray], count: int) -> list[list[np.ndarray]]:
    """`count` groups of about as many tokens: each row, from the longest down, joins the smallest group."""
    groups: list[list[np.ndarray]] = [[] for _ in range(count)]
    for row in sorted(rows, key=len, reverse=True):
        min(groups, key=lambda group: sum(map(len, group))).append(row)
    return groups


def fewest_groups(rows: list[np.ndarray], most_tokens: int) -> int:
    """The smallest count at which no group of `divide` exceeds `most_tokens`, unless a single row does."""
    limit = max(most_tokens, *map(len, rows))
    return next(n for n in itertools.count(1) if all(sum(map(len, group)) <= limit for group in divide(rows, n)))


def collate(rows: list[np.ndarray]) -> dict[str, Any]:
    """A causal language model's arguments for one sequence that holds all the rows."""
    lengths = [len(row) for row in rows]
    ids = torch.from_numpy(np.concatenate(rows))[None]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, -100),
        "row_bounds": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        "longest_row": max(lengths),
    }


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    row_bounds: Tensor,
    longest_row: int,
    scaling: float,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    kernel: Any = varlen_attn if query.is_cuda else _row_by_row
    limits = row_bounds, row_bounds, longest_row, longest_row
    return kernel(q, k, v, *limits, scale=scaling, window_size=(-1, 0), **_GROUPED_HEADS)[None], None


def _row_by_row(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, *_: Any, scale: float, **__: Any) -> Tensor:
    """Stands in for `varlen_attn`, which has no CPU kernel. Tensors are [tokens, heads, head_dim]."""
    rows = zip(
        *(tensor.transpose(0, 1).split(bounds.diff().tolist(), 1) for tensor in (query, key, value)), strict=True
    )
    attend = nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*row, is_causal=True, scale=scale, enable_gqa=True) for row in rows], 1).transpose(0, 1)


AttentionInterface.register(ATTENTION, _attend)
