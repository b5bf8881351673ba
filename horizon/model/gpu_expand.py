"""`PackedTensor.values` as one Triton kernel, which reads each code and writes each value once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from horizon.store.packing import PackedTensor, table_of

_BYTES = 2048
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _expand(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    code_bytes: tl.tensor,
    PER_BYTE: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    EXPONENTS: tl.constexpr,
    ROUNDED_TO: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BYTES
    places = first + tl.arange(0, BYTES)
    byte = tl.load(codes + places, places < code_bytes, other=0).to(tl.int32)
    scale = tl.load(scales + places // (BLOCK // PER_BYTE), places < code_bytes, other=0)
    if EXPONENTS:
        # The smallest, 2 to the power of -127, is a subnormal number.
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    if PER_BYTE == 1:
        values = tl.load(table + byte) * scale
    else:
        high, low = tl.load(table + (byte >> 4)) * scale, tl.load(table + (byte & 15)) * scale
        values = tl.interleave(high, low) if HIGH_FIRST else tl.interleave(low, high)
    elements = first * PER_BYTE + tl.arange(0, BYTES * PER_BYTE)
    tl.store(out + elements, values.to(ROUNDED_TO).to(tl.float32).to(out.dtype.element_ty), elements < count)


def expand_into(packed: PackedTensor, out: Tensor) -> None:
    packing, exponents = packed.packing, packed.scales.dtype == torch.float8_e8m0fnu
    scales = packed.scales.view(torch.uint8) if exponents else packed.scales
    tensors = out, packed.codes, scales, table_of(packing.codes, out.device)
    form = packing.per_byte, packing.high_first, packing.block, exponents, _DTYPES[packing.rounded_to]
    kernel: Any = _expand[(triton.cdiv(len(packed.codes), _BYTES),)]
    kernel(*tensors, len(out), len(packed.codes), *form, _BYTES, num_warps=8)
