"""Linear attention within each document: a gated delta net's scan, and the convolution before it.

Note [Scan functions]
transformers has no registry for these two. Its layers call them by name, with the model's keyword arguments, so each is
wrapped in the module that defines it. So are its other functions that turn into fla's kernels once that is installed.
Horizon's passes either give `scanned`, or ask for `plain_scans`, so they never run a kernel that was not checked. Any
other call, as from the user's own model, goes on to transformers' choice. On the CPU it goes to the plain function,
since transformers 5.17 would choose fla's kernel there too.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from horizon.model.delta_rule import CHUNK_TOKENS, delta_rule
from horizon.model.documents import Documents

_SCAN, _CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_fn"
_FROM_FLA = _SCAN, "torch_recurrent_gated_delta_rule", "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
_SIZES = "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
_NORM_EPSILON = 1e-6
_wrapped: set[str] = set()


class ScannedDocuments(Documents):
    """The documents of any batch, for its scans. In a padded batch, each row is one."""

    def __init__(self, lengths: list[int], device: torch.device, *, has_kernel: bool) -> None:
        super().__init__(lengths, device, has_kernel=has_kernel)
        self.positions = self._of_any_length(np.concatenate([np.arange(length) for length in lengths]))
        chunks = [(index, chunk) for index, n in enumerate(lengths) for chunk in range(-(-n // CHUNK_TOKENS))]
        self.chunks = self._of_any_length(np.array(chunks).flatten())


def is_delta_net(module: nn.Module) -> bool:
    """Whether it is a layer of a module that has these functions, and has the sizes by which they all go."""
    return {_SCAN, _CONVOLUTION} <= _functions_beside(module).keys() and all(name in vars(module) for name in _SIZES)


def sizes_of(layer: nn.Module) -> tuple[int, ...]:
    """Its key heads and value heads, and the size of each kind."""
    return tuple(vars(layer)[name] for name in _SIZES)


def could_call_fla(module: nn.Module) -> bool:
    return not _functions_beside(module).keys().isdisjoint(_FROM_FLA)


def _functions_beside(module: nn.Module) -> dict[str, Any]:
    """All that is defined where its class is."""
    return getattr(sys.modules.get(type(module).__module__), "__dict__", {})


def take_over_scans(model: PreTrainedModel) -> None:
    """See Note [Scan functions]."""
    for name in {type(module).__module__ for module in model.modules() if could_call_fla(module)} - _wrapped:
        functions = vars(sys.modules[name])
        own = {_SCAN: _scan, _CONVOLUTION: _convolve} if _SCAN in functions else {}
        for key in functions.keys() & {*_FROM_FLA, *own}:
            functions[key] = _wrap(functions[key], own.get(key))  # type: ignore[arg-type]
        _wrapped.add(name)


def plain_scan(layer: nn.Module) -> Callable[..., Any]:
    """transformers' scan in torch's own operators."""
    return _plain(_functions_beside(layer)[_SCAN])


def _plain(function: Any) -> Callable[..., Any]:
    if isinstance(function, nn.Module):  # The `kernels` package makes one around the function.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _wrap(theirs: Any, within_documents: Callable[..., Any] | None) -> Callable[..., Any]:
    plain = _plain(theirs)

    def call(first: Tensor, *args: Any, scanned: Any = None, plain_scans: bool = False, **kwargs: Any) -> Any:
        if scanned is not None and within_documents is not None:
            return within_documents(plain, scanned, first, *args, **kwargs)
        # The plain function would ignore bounds, which transformers takes or refuses.
        has_bounds = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
        return (theirs if (first.is_cuda and not plain_scans) or has_bounds else plain)(first, *args, **kwargs)

    return functools.update_wrapper(call, plain)


def _convolve(
    plain: Callable[..., Any],
    scanned: ScannedDocuments,
    hidden: Tensor,  # [rows, channels, length]
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """As a sum of shifted copies, which the compiler makes one kernel of."""
    (rows, channels, length), taps = hidden.shape, weight.shape[1]
    tokens = hidden.transpose(1, 2).reshape(rows * length, channels)
    padded, total = nn.functional.pad(tokens, (0, 0, taps - 1, 0)), tokens.float() * weight[:, -1]
    for tap in range(taps - 1):
        earlier = torch.where(scanned.positions[:, None] >= taps - 1 - tap, padded[tap : tap + rows * length], 0)
        total = total + earlier.float() * weight[:, tap]
    total = total if bias is None else total + bias
    total = total if activation is None else ACT2FN[activation](total)
    return total.to(hidden.dtype).view(rows, length, channels).transpose(1, 2)


def _scan(
    plain: Callable[..., Any],
    scanned: ScannedDocuments,
    query: Tensor,  # [rows, length, heads, size]
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """No state comes in or goes out, since a pass with documents has no cache."""
    operands = [tensor.flatten(0, 1) for tensor in (query, key, value, g, beta)]
    if scanned.has_kernel:
        return with_kernel(scanned, *operands, normalize=use_qk_l2norm_in_kernel).view(value.shape), None
    each_bucket = functools.partial(_first_output, plain, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    return scanned.in_buckets(each_bucket, *operands).view(value.shape), None


def with_kernel(scanned: ScannedDocuments, *operands: Tensor, normalize: bool) -> Tensor:
    """The queries, keys, values, decays and betas, like the result, are [tokens, heads, ...]."""
    query, key, value, decay, beta = (tensor[None] for tensor in operands)
    query, key = (_unit_length(each) if normalize else each for each in (query, key))
    return delta_rule(query, key, value, decay, beta, scanned.bounds, scanned.chunks.view(-1, 2))[0]


def _first_output(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)[0]


def _unit_length(heads: Tensor) -> Tensor:
    exact = heads.float()
    return (exact * torch.rsqrt(exact.square().sum(-1, keepdim=True) + _NORM_EPSILON)).to(heads.dtype)
