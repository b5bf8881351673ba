"""Attention over a flat batch, which never crosses from one document to the next and builds no mask of the row."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from horizon.model.documents import Documents
from horizon.model.tiled_attention import MAX_HEAD_SIZE, Scoring, plain_attention, tiled_attention, unseen
from horizon.model.traits import drops_attention

Attend = Callable[..., tuple[Tensor, Any]]

is_flat: ContextVar[bool] = ContextVar("is_flat", default=False)
"""Whether the forward pass on this thread has a flat batch, for which transformers must build no mask."""
# Torch 2.11 takes fewer key heads than query heads as they come; later releases want to be told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
_VARLEN_MAX_HEAD_DIM = 256


class Heads(NamedTuple):
    """What chooses the kernel for a layer's attention."""

    key_size: int
    value_size: int
    capped: bool = False
    sinks: bool = False

    @property
    def needs_tiles(self) -> bool:
        """Whether flash attention's kernel lacks something that it needs."""
        return self.capped or self.sinks or not _heads_fit(self.key_size, self.value_size)


def heads_of(layer: nn.Module) -> Heads | None:
    """None unless it is an attention layer. Scans have a `head_dim` too, and a convolution before them."""
    settings = vars(layer)
    keys = settings.get("qk_head_dim") or settings.get("head_dim")
    if not isinstance(keys, int) or any(isinstance(child, nn.Conv1d) for child in layer.children()):
        return None
    capped = bool(settings.get("attn_logit_softcapping"))
    return Heads(keys, settings.get("v_head_dim") or keys, capped, getattr(layer, "sinks", None) is not None)


def all_heads(model: PreTrainedModel) -> set[Heads]:
    return {heads for layer in model.get_decoder().modules() if (heads := heads_of(layer))}


def enable_flat_batches(model: PreTrainedModel) -> None:
    """Let this one model take flat batches. Its padded batches are computed as before."""
    config = model.config.get_text_config()
    if not config._attn_implementation.startswith("horizon_"):
        config._attn_implementation = f"horizon_{config._attn_implementation}"


def own_attention(model: PreTrainedModel) -> str:
    """The name of the model's attention, whether or not it has been made to take flat batches."""
    return model.config.get_text_config()._attn_implementation.removeprefix("horizon_")


def has_known_attention(model: PreTrainedModel) -> bool:
    """Whether it is SDPA, or is eager only for the sake of a soft cap or sinks."""
    name = own_attention(model)
    return name == "sdpa" or (name == "eager" and any(heads.capped or heads.sinks for heads in all_heads(model)))


def suits_kernels(model: PreTrainedModel) -> bool:
    """Whether on a GPU, in bf16, every layer's attention over a flat batch is one operator that a graph can hold."""
    fit = all(max(heads.key_size, heads.value_size) <= MAX_HEAD_SIZE for heads in all_heads(model))
    return has_known_attention(model) and fit and not drops_attention(model.config)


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
        operands = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
        return _within_documents(attend, module, operands, documents, kwargs)[None], None

    AttentionInterface.register(f"horizon_{name}", attention)
    AttentionMaskInterface.register(f"horizon_{name}", lambda **given: None if is_flat.get() else build_mask(**given))


def _within_documents(
    attend: Attend, module: nn.Module, operands: list[Tensor], documents: Documents, kwargs: dict[str, Any]
) -> Tensor:
    """The operands and the result are [tokens, heads, size].

    Where a GPU would run the tiled kernel in place of the model's eager function, other devices run that kernel's
    formula. The check of flat batches, on the CPU, so shows that the formula is the model's.
    """
    query, key, value = operands
    replaces_eager = attend is not sdpa_attention_forward and ("s_aux" in kwargs or "softcap" in kwargs)
    if not kwargs.get("dropout") and (replaces_eager or attend is sdpa_attention_forward):
        scale, window = kwargs.get("scaling") or query.shape[-1] ** -0.5, kwargs.get("sliding_window") or 0
        cap, sinks = (kwargs.get("softcap"), kwargs.get("s_aux")) if replaces_eager else (None, None)
        if not cap and sinks is None and flash_takes(query, value):
            return _varlen(query, key, value, documents, kwargs.get("scaling"), window - 1)
        scoring = Scoring(scale, window, float(cap or 0), sinks)
        if documents.has_kernel and max(query.shape[-1], value.shape[-1]) <= MAX_HEAD_SIZE:
            return tiled_attention(scoring, query, key, value, documents.bounds)
        if replaces_eager:
            return documents.in_buckets(functools.partial(plain_attention, scoring), *operands)
    return documents.in_buckets(functools.partial(_attend_padded, attend, module, kwargs), *operands)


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
    return kernels_run(query.device, query.dtype) and _heads_fit(query.shape[-1], value.shape[-1])


def kernels_run(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _heads_fit(key_size: int, value_size: int) -> bool:
    return key_size == value_size and key_size % 8 == 0 and key_size <= _VARLEN_MAX_HEAD_DIM


def _attend_padded(attend: Attend, module: nn.Module, kwargs: dict[str, Any], *operands: Tensor) -> Tensor:
    """The model's own attention, on [documents, length, heads, size]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in operands)
    length, window, mask = query.shape[2], kwargs.get("sliding_window"), None
    if attend is not sdpa_attention_forward or (window and length > window):
        hidden = unseen(length, window, query.device)
        mask = query.new_zeros(1, 1, length, length).masked_fill_(hidden, torch.finfo(query.dtype).min)
    return attend(module, query, key, value, mask, **kwargs)[0]


_register("sdpa", sdpa_attention_forward, sdpa_mask)
_register("eager", _eager_attention, eager_mask)
