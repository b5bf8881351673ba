"""Attention over a flat batch, which never crosses from one document to the next and builds no mask of the row."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from horizon.model.traits import drops_attention

Attend = Callable[..., tuple[Tensor, Any]]

is_flat: ContextVar[bool] = ContextVar("is_flat", default=False)
"""Whether the forward pass on this thread has a flat batch, for which transformers must build no mask."""
# Torch 2.11 takes fewer key heads than query heads as they come; later releases want to be told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
_VARLEN_MAX_HEAD_DIM = 256
_BUCKET_RATIO = 1.3
"""Without the variable-length kernel, documents whose lengths are within this factor attend as one padded batch."""
_SHORT_TOKENS = 64
"""Documents up to this length share one bucket, since launching a kernel for them costs more than their padding."""


class Documents:
    """The boundaries of a flat batch's documents. It reaches attention through the model's keyword arguments."""

    def __init__(self, lengths: list[int], device: torch.device, *, each_alone: bool) -> None:
        """With `each_alone` no two share a bucket, so that each draws the dropout masks of its own shape."""
        self._lengths, self._device, self._each_alone = lengths, device, each_alone
        self.bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
        self.longest = torch.empty(max(*lengths, 2), 0, device=device)
        """The longest document's length, as a tensor's size: torch.compile would recompile for each value of an int."""
        for tensor in (self.bounds, self.longest):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    @functools.cached_property
    def buckets(self) -> tuple[list[Tensor], Tensor]:
        """Each bucket's token indices, [documents, width], and each token's place among all of those."""
        lengths = np.array(self._lengths)
        starts = np.cumsum(lengths) - lengths
        levels = np.ceil(np.log(np.maximum(lengths / _SHORT_TOKENS, 1)) / np.log(_BUCKET_RATIO))
        levels = np.arange(len(lengths)) if self._each_alone else levels
        tables, places, filled = [], np.empty(lengths.sum(), np.int64), 0
        for members in (np.flatnonzero(levels == level) for level in np.unique(levels)):
            columns = np.arange(lengths[members].max())
            # Padding repeats a document's last token. It comes after the real ones, which therefore never see it.
            table = starts[members, None] + np.minimum(columns, lengths[members, None] - 1)
            real = columns < lengths[members, None]
            places[table[real]] = filled + np.flatnonzero(real)
            tables.append(table)
            filled += table.size
        *moved, order = (torch.from_numpy(each).to(self._device, non_blocking=True) for each in (*tables, places))
        return moved, order


def enable_flat_batches(model: PreTrainedModel) -> None:
    """Let this one model take flat batches. Its padded batches are computed as before."""
    config = model.config.get_text_config()
    if not config._attn_implementation.startswith("horizon_"):
        config._attn_implementation = f"horizon_{config._attn_implementation}"


def has_flat_kernel(model: PreTrainedModel, device: torch.device) -> bool:
    """Whether every layer's attention over a flat batch is one operator, which a compiled graph can hold."""
    layers = [vars(module) for module in model.get_decoder().modules()]
    sizes = [(each.get("qk_head_dim") or each.get("head_dim"), each.get("v_head_dim")) for each in layers]
    heads_fit = all(_heads_fit(keys, values or keys) for keys, values in sizes if isinstance(keys, int))
    uses_sdpa = model.config.get_text_config()._attn_implementation.endswith("sdpa")
    return _kernel_runs(device, model.dtype) and uses_sdpa and heads_fit and not drops_attention(model.config)


def _eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


def _register(name: str, attend: Attend, build_mask: Callable[..., Any]) -> None:
    def attention(
        module: nn.Module,
        query: Tensor,  # [1, heads, tokens, head_dim]
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        documents: Documents | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Any]:
        if documents is None:
            return attend(module, query, key, value, attention_mask, **kwargs)
        fits = flash_takes(query, value)
        # Soft caps and sinks need eager attention, so only dropout is left to rule the kernel out.
        if name != "sdpa" or kwargs.get("dropout") or not fits:
            return _attend_in_buckets(attend, module, (query, key, value), documents, kwargs), None
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        window = kwargs.get("sliding_window")
        return _varlen(q, k, v, documents, kwargs.get("scaling"), window - 1 if window else -1)[None], None

    AttentionInterface.register(f"horizon_{name}", attention)
    AttentionMaskInterface.register(f"horizon_{name}", lambda **given: None if is_flat.get() else build_mask(**given))


def _varlen(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, reach: int) -> Any:
    """Each token attends to itself and to `reach` tokens before it, or to all of them if that is -1."""
    longest = documents.longest.shape[0]
    operands = query, key, value, documents.bounds, documents.bounds, longest, longest
    if torch.compiler.is_compiling():
        return varlen_attn(*operands, scale=scale, window_size=(reach, 0), **_GROUPED_HEADS)
    # The kernel that varlen_attn calls. Its Python wrappers would be a seventh of a small model's step.
    window = {"window_size_left": reach, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward.default(*operands, 0.0, reach < 0, False, scale=scale, **window)[0]


def flash_takes(query: Tensor, value: Tensor) -> bool:
    """Whether the variable-length kernel runs on their device, in their dtype and for heads of their sizes."""
    return _kernel_runs(query.device, query.dtype) and _heads_fit(query.shape[-1], value.shape[-1])


def _kernel_runs(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _heads_fit(key_size: int, value_size: int) -> bool:
    return key_size == value_size and key_size % 8 == 0 and key_size <= _VARLEN_MAX_HEAD_DIM


@torch.compiler.disable  # Its shapes and its number of calls depend on the data.
def _attend_in_buckets(
    attend: Attend, module: nn.Module, operands: tuple[Tensor, ...], documents: Documents, kwargs: dict[str, Any]
) -> Tensor:
    tables, order = documents.buckets
    window, outputs = kwargs.get("sliding_window"), []
    # One gather for all buckets, or backward would make a gradient of the whole row for each.
    indices, sizes = torch.cat([table.flatten() for table in tables]), [table.numel() for table in tables]
    gathered = [tensor.squeeze(0).transpose(0, 1)[indices].split(sizes) for tensor in operands]
    for table, *parts in zip(tables, *gathered, strict=True):
        q, k, v = (part.unflatten(0, table.shape).transpose(1, 2) for part in parts)
        causal_suffices = attend is sdpa_attention_forward and (not window or q.shape[2] <= window)
        outputs.append(attend(module, q, k, v, None if causal_suffices else _mask(q, window), **kwargs)[0])
    return torch.cat([output.flatten(0, 1) for output in outputs])[order][None]


def _mask(query: Tensor, window: int | None) -> Tensor:
    """The additive causal mask of documents that start at position zero."""
    positions = torch.arange(query.shape[2], device=query.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    return query.new_zeros(1, 1, *hidden.shape).masked_fill_(hidden, torch.finfo(query.dtype).min)


_register("sdpa", sdpa_attention_forward, sdpa_mask)
_register("eager", _eager_attention, eager_mask)
