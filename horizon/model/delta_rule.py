"""The gated delta rule on fla-core's kernels, as an operator that a compiled graph can hold."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from horizon.model.device import is_hopper

CHUNK_TOKENS = 64
_HOPPER_TUNING: dict[str, dict[str, int]] = {
    "utils.cumsum.chunk_local_cumsum_scalar_kernel": {"num_warps": 1},
    "gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
    "gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve": {
        "BK": 64,
        "BV": 64,
        "num_warps": 4,
        "num_stages": 2,
    },
    "gated_delta_rule.chunk_fwd_wy.chunk_gated_delta_rule_fwd_kernel_wy": {"num_warps": 4, "num_stages": 3},
    "gated_delta_rule.chunk_bwd_wy.chunk_gated_delta_rule_bwd_kernel_wy_dqkg": {
        "BK": 128,
        "BV": 64,
        "num_warps": 4,
        "num_stages": 2,
    },
    "common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "common.chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {
        "BV": 64,
        "num_warps": 4,
        "num_stages": 2,
    },
    "common.chunk_o.chunk_fwd_kernel_o": {"BK": 64},
    "common.chunk_o.chunk_bwd_kernel_dv_local": {"num_warps": 4, "num_stages": 3},
}
"""For bf16 heads of `_TUNED_SIZE`, one of fla's own candidates for each kernel. Trying them all takes minutes."""
_TUNED_SIZE = 128


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor, chunks: Tensor
) -> Tensor:
    """On [1, tokens, heads, ...]. `chunks` has each chunk's document and its number there."""
    # Some releases of transformers repeat grouped heads and some do not. fla compiles other kernels for each form.
    if (repeats := value.shape[2] // key.shape[2]) > 1:
        query, key = (each.repeat_interleave(repeats, 2) for each in (query, key))
    operands = (tensor.contiguous() for tensor in (query, key, value, decay.float(), beta))
    return scan(*operands, bounds, chunks)[0]


def _passes(query: Tensor, value: Tensor) -> tuple[Any, Any]:
    """Imported only here, since they need Triton."""
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    if not query.shape[-1] == value.shape[-1] == _TUNED_SIZE:
        return chunk_gated_delta_rule_fwd, chunk_gated_delta_rule_bwd
    untuned = without_tuning(query.device)
    return untuned(chunk_gated_delta_rule_fwd), untuned(chunk_gated_delta_rule_bwd)


@contextmanager
def without_tuning(device: torch.device) -> Iterator[None]:
    """Only meanwhile: another model in this process may call fla in fp32, where the choices need too much memory."""
    tuners = _tuners() if is_hopper(device) else []
    for tuner, _, chosen in tuners:
        tuner.configs = chosen
    try:
        yield
    finally:
        for tuner, candidates, _ in tuners:
            tuner.configs = candidates


@functools.cache
def _tuners() -> list[tuple[Any, list[Any], list[Any]]]:
    """Each kernel's tuner, all of its candidates, and those that `_HOPPER_TUNING` leaves."""
    found = []
    for path, wanted in _HOPPER_TUNING.items():
        module, _, name = path.rpartition(".")
        tuner = getattr(importlib.import_module(f"fla.ops.{module}"), name)
        while not hasattr(tuner, "configs"):
            tuner = tuner.fn
        chosen = [each for each in tuner.configs if wanted.items() <= each.all_kwargs().items()]
        found.append((tuner, tuner.configs, chosen or tuner.configs))
    return found


@torch.library.custom_op("horizon::delta_rule", mutates_args=())
def scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor, chunks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for backward the decay summed within each chunk and each chunk's inverted system."""
    operands = (tensor.contiguous() for tensor in (query, key, value, decay, beta))
    places = {"cu_seqlens": bounds, "chunk_indices": chunks, "chunk_size": CHUNK_TOKENS}
    summed, output, inverses, *_ = _passes(query, value)[0](*operands, key.shape[-1] ** -0.5, None, False, **places)
    return output, summed, inverses


@scan.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return value.new_empty(value.shape), decay.new_empty(decay.shape), key.new_empty(*decay.shape, CHUNK_TOKENS)


@torch.library.custom_op("horizon::delta_rule_backward", mutates_args=())
def _scan_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    summed: Tensor,
    beta: Tensor,
    inverses: Tensor,
    bounds: Tensor,
    chunks: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    operands = (tensor.contiguous() for tensor in (query, key, value, summed, beta, inverses))
    places = {"cu_seqlens": bounds, "chunk_indices": chunks, "chunk_size": CHUNK_TOKENS}
    found = _passes(query, value)[1](*operands, key.shape[-1] ** -0.5, None, gradient.contiguous(), None, **places)
    of_query, of_key, of_value, of_beta, of_decay, *_ = found
    return of_query, of_key, of_value, of_decay.float(), of_beta


@_scan_backward.register_fake
def _(*operands: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in operands[:5])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    query, key, value, _, beta, bounds, chunks = inputs
    ctx.save_for_backward(query, key, value, output[1], beta, output[2], bounds, chunks)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_scan_backward(*ctx.saved_tensors, gradient), None, None


scan.register_autograd(_backward, setup_context=_save)
