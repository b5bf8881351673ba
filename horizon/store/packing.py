"""Frozen weights that stay quantised in the store, and cross the link so.

Every form is held alike: a code of four or eight bits for each element, and a scale for each block of consecutive
elements. A value is its code's entry in a table, times its block's scale. The scales come first in a tensor's bytes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Codes = Literal["nf4", "e2m1", "e4m3", "e5m2"]

_ALIGNMENT_BYTES = 256
_SLICE_ELEMENTS = 4 << 20
_NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634),
    *(0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""From the QLoRA paper, appendix E."""
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""A code's highest bit is its sign."""


@functools.cache
def table_of(codes: Codes, device: torch.device | str = "cpu") -> Tensor:
    """The value of each code, in fp32."""
    if codes in ("e4m3", "e5m2"):
        dtype = torch.float8_e4m3fn if codes == "e4m3" else torch.float8_e5m2
        return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)
    values = _NF4_VALUES if codes == "nf4" else (*_E2M1_MAGNITUDES, *(-each for each in _E2M1_MAGNITUDES))
    return torch.tensor(values, dtype=torch.float32, device=device)


def unpack(packed: Tensor, values: Tensor, *, high_first: bool) -> Tensor:
    """Look up the two 4-bit codes of each byte among 16 `values`. The last dimension doubles."""
    byte = torch.arange(256, device=packed.device)
    halves = [byte >> 4, byte & 15] if high_first else [byte & 15, byte >> 4]
    pairs = values[torch.stack(halves, dim=1)]
    return torch.nn.functional.embedding(packed.int(), pairs).flatten(-2)


@dataclass(frozen=True)
class Packing:
    """How one tensor is quantised."""

    codes: Codes
    block: int
    scale_dtype: torch.dtype
    rounded_to: torch.dtype = torch.float32
    """Values pass through this on their way to the tensor's own dtype."""
    transposed: bool = False
    """Whether the elements are in the order of the tensor with its last two dimensions swapped."""
    from_source: bool = True
    """Whether the source's files hold these codes. If not, Horizon quantises the tensor as it is written."""

    @property
    def per_byte(self) -> int:
        return 1 if self.codes in ("e4m3", "e5m2") else 2

    @property
    def high_first(self) -> bool:
        """Whether a byte's first element is in its upper four bits."""
        return self.codes == "nf4"

    def size_bytes(self, numel: int) -> int:
        return self._scales_bytes(numel) + _aligned(-(-numel // self.block) * self.block // self.per_byte)

    def _scales_bytes(self, numel: int) -> int:
        return _aligned(-(-numel // self.block) * self.scale_dtype.itemsize)


NF4 = Packing("nf4", 64, torch.bfloat16, torch.bfloat16, from_source=False)
"""What bitsandbytes makes of a weight in bf16, whatever the run's precision. A scale is one of that weight's own
magnitudes, so bf16 holds it exactly."""


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class PackedTensor:
    """One tensor's bytes, on any device. Its elements are flat, in the packing's order. A span starts a block."""

    def __init__(self, packing: Packing, numel: int, data: Tensor) -> None:
        self.packing, self.numel, blocks = packing, numel, -(-numel // packing.block)
        self.scales = data[: blocks * packing.scale_dtype.itemsize].view(packing.scale_dtype)
        self.codes = data[packing._scales_bytes(numel) :][: blocks * packing.block // packing.per_byte]

    def values(self, start: int, stop: int) -> Tensor:
        packing, stop = self.packing, min(stop, self.numel)
        blocks, width = slice(start // packing.block, -(-stop // packing.block)), packing.block // packing.per_byte
        codes, table = self.codes.view(-1, width)[blocks], table_of(packing.codes, self.codes.device)
        values = table[codes.int()] if packing.per_byte == 1 else unpack(codes, table, high_first=packing.high_first)
        return values.mul_(self.scales[blocks, None].float()).view(-1)[: stop - start].to(packing.rounded_to)

    def spans(self) -> Iterator[Tensor]:
        """The values as consecutive flat slices, in the packing's order."""
        return self._in_steps(_SLICE_ELEMENTS // self.packing.block * self.packing.block)

    def slices(self, shape: Sequence[int]) -> Iterator[Tensor]:
        """The same in the order of a tensor of this shape."""
        if not self.packing.transposed:
            return self.spans()
        return (matrix.view(shape[-1], shape[-2]).T.flatten() for matrix in self._in_steps(shape[-1] * shape[-2]))

    def _in_steps(self, step: int) -> Iterator[Tensor]:
        return (self.values(start, start + step) for start in range(0, self.numel, step))

    def write_codes(self, start: int, codes: Tensor, scales: Tensor) -> None:
        if start % self.packing.block:
            raise ValueError(f"element {start} does not start a block of {self.packing.block}")
        self.codes[start // self.packing.per_byte :][: len(codes)].copy_(codes)
        self.scales[start // self.packing.block :][: len(scales)].copy_(scales)

    def quantise(self, start: int, values: Tensor) -> None:
        """To NF4, on the device that `values` is on. Only the tensor's last span may end within a block."""
        packing = self.packing
        assert not packing.from_source
        blocks = torch.nn.functional.pad(values.to(packing.scale_dtype).float(), (0, -len(values) % packing.block))
        blocks = blocks.view(-1, packing.block)
        scales, table = blocks.abs().amax(1), table_of("nf4", values.device)
        relative = blocks * scales.clamp_min(torch.finfo(torch.float32).tiny).reciprocal()[:, None]
        pairs = torch.bucketize(relative, (table[1:] + table[:-1]) / 2, out_int32=True).to(torch.uint8).view(-1, 2)
        self.write_codes(start, pairs[:, 0] << 4 | pairs[:, 1], scales)

    def is_finite(self) -> bool:
        """Only 8-bit codes stand for NaN or infinity, and those are the largest of either sign."""
        largest = [int(self.codes.view(dtype).max()) for dtype in (torch.uint8, torch.int8)] if self.numel else []
        codes_finite = self.packing.per_byte == 2 or bool(table_of(self.packing.codes)[largest].isfinite().all())
        return codes_finite and all(part.float().isfinite().all() for part in self.scales.split(_SLICE_ELEMENTS))
