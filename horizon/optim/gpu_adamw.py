"""The update of `adamw.py` as a Triton kernel, operation for operation, so that both give the same bits.

It is not left to `torch.compile`, which would fuse multiplications with additions and so round differently.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 1024


@triton.jit
def _update(
    weights: tl.tensor,
    gradients: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    remainder: tl.tensor,
    count: tl.tensor,
    clip: tl.tensor,
    shrink: tl.tensor,
    rate1: tl.tensor,
    beta2: tl.tensor,
    rate2: tl.tensor,
    step_size: tl.tensor,
    correction: tl.tensor,
    epsilon: tl.tensor,
    SPLIT: tl.constexpr,
    WRITES_STATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    gradient = tl.load(gradients + i, inside).to(tl.float32) * clip
    first = tl.load(firsts + i, inside)
    first = first + (gradient - first) * rate1
    second = tl.load(seconds + i, inside) * beta2 + gradient * gradient * rate2
    first = tl.where(tl.abs(first) < 1.1754943508222875e-38, 0.0, first)
    second = tl.where(second < 1.1754943508222875e-38, 0.0, second)
    if SPLIT:
        bits = (tl.load(weights + i, inside).to(tl.int32) << 16) + tl.load(remainder + i, inside).to(tl.int32)
        weight = bits.to(tl.float32, bitcast=True)
    else:
        weight = tl.load(weights + i, inside)
    weight = weight * shrink - step_size * tl.div_rn(first, tl.sqrt_rn(second) * correction + epsilon)
    if SPLIT:
        bits = tl.where(weight != weight, 0x7FC00000, weight.to(tl.int32, bitcast=True))  # Note [Rounding the master]
        tl.store(weights + i, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        if WRITES_STATE:
            tl.store(remainder + i, bits.to(tl.int16), inside)
    else:
        tl.store(weights + i, weight, inside)
    if WRITES_STATE:
        tl.store(firsts + i, first, inside)
        tl.store(seconds + i, second, inside)


def update(
    weights: Tensor, gradients: Tensor, state: dict[str, Tensor], coefficients: np.ndarray, *, writes_state: bool
) -> None:
    """In place, on the current stream."""
    split, count = "remainder" in state, len(weights)
    remainder = state["remainder"] if split else weights  # The kernel for fp32 weights does not touch it.
    tensors = weights.view(remainder.dtype), gradients, state["exp_avg"], state["exp_avg_sq"], remainder
    kernel: Any = _update[(triton.cdiv(count, _BLOCK_ELEMENTS),)]
    choices = {"SPLIT": split, "WRITES_STATE": writes_state, "BLOCK": _BLOCK_ELEMENTS}
    kernel(*tensors, count, *coefficients.tolist(), **choices, enable_fp_fusion=False)
