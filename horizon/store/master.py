"""An fp32 master weight as its bf16 rounding plus a signed 16-bit remainder, without loss.

Note [Rounding the master]
The high half is `(bits + 0x8000) >> 16`, which rounds ties away from zero, and the remainder is what is left.
Torch rounds ties to even, which would need a remainder of both -0x8000 and +0x8000: one value too many for 16 bits.
A NaN is only truncated and marked quiet, because the carry could turn it into an infinity or a zero.
"""

from typing import Any

import numba
import numpy as np
import torch

from horizon.store.jit import kernel

inline = numba.njit(inline="always", error_model="numpy")


@inline
def float_from_bits(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@inline
def bits_from_float(value: Any) -> Any:
    return np.float32(value).view(np.int32)


@inline
def widen(high: Any) -> Any:
    """The fp32 value of a bf16 bit pattern."""
    return float_from_bits(np.int32(np.int32(high) << 16))


@inline
def join_halves(high: Any, remainder: Any) -> Any:
    return float_from_bits(np.int32((np.int32(high) << 16) + np.int32(remainder)))


@inline
def split_halves(value: Any) -> Any:
    """See Note [Rounding the master]."""
    bits = bits_from_float(value)
    is_nan = value != value
    high = np.int16(np.int32(bits | 0x400000) >> 16) if is_nan else np.int16(np.int32(bits + 0x8000) >> 16)
    return high, np.int16(0) if is_nan else np.int16(bits)


@kernel
def _split(values: np.ndarray, high: np.ndarray, remainder: np.ndarray) -> None:
    for i in range(values.size):
        high[i], remainder[i] = split_halves(values[i])


@kernel
def _join(high: np.ndarray, remainder: np.ndarray, values: np.ndarray) -> None:
    for i in range(values.size):
        values[i] = join_halves(high[i], remainder[i])


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A flat array over the tensor's memory. NumPy has no bf16, so those are given as their bit patterns."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).view(-1).numpy()


def split(values: torch.Tensor, high: torch.Tensor, remainder: torch.Tensor) -> None:
    """Write fp32 `values`, from any device, as their two halves on the host."""
    if values.is_cpu:
        _split(as_array(values), as_array(high), as_array(remainder))
        return
    # `split_halves` again, in torch, because Numba cannot read a GPU's memory. Splitting there lets the halves go
    # straight into the store, with no fp32 copy on the host. See Note [Rounding the master].
    bits, is_nan = values.view(torch.int32), values.isnan()
    high.view(torch.int16).copy_((torch.where(is_nan, bits | 0x400000, bits + 0x8000) >> 16).to(torch.int16))
    remainder.copy_(bits.masked_fill(is_nan, 0).to(torch.int16))


def join(high: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    values = torch.empty(high.shape, dtype=torch.float32)
    _join(as_array(high), as_array(remainder), as_array(values))
    return values
