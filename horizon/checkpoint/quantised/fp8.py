"""Block-scaled FP8, as Qwen and DeepSeek publish it: each block of a matrix is multiplied by a scale of its own."""

import math
from collections.abc import Iterator

import torch

from horizon.checkpoint.quantised.form import Files, QuantisedForm, QuantisedWeight, check_finite
from horizon.model.quantised_base import Packings
from horizon.store.files import DamagedFileError
from horizon.store.packing import Packing

_SCALES = "_scale_inv"
"""Despite the name, these multiply."""
_VALUE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SHORTEST_BLOCK = 8
"""With fewer elements for each scale, the store would gain nothing over bf16."""
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)


class BlockFp8(QuantisedForm):
    """The block's size comes from the config. Edge blocks may be smaller, so the scales' shape does not tell it."""

    name = "FP8"

    def __init__(self, block_rows: int, block_columns: int) -> None:
        self._block, packing = (block_rows, block_columns), Packing("e4m3", block_columns, torch.float32)
        self.usual = Packings(of_linear=packing, of_experts=packing)

    def find_weights(self, files: Files) -> Iterator[QuantisedWeight]:
        names = {name for name, file in files.items() if file.tensors[name].dtype in _VALUE_DTYPES}
        names |= {name.removesuffix(_SCALES) for name in files if name.endswith(_SCALES)}
        return (_Fp8Weight(name, files, *self._block) for name in sorted(names))


class _Fp8Weight(QuantisedWeight):
    """A matrix, or a stack of experts' matrices."""

    def __init__(self, name: str, files: Files, block_rows: int, block_columns: int) -> None:
        super().__init__(name, files)
        values = self._claim(name, _VALUE_DTYPES)
        self.shape = values.shape
        if len(self.shape) < 2:
            raise DamagedFileError(f"{name} is quantised in blocks, but is not a matrix")
        *stack, self._rows, self._columns = self.shape
        self._block_rows, self._block_columns = block_rows, min(block_columns, self._columns)
        self._grid = math.ceil(self._rows / block_rows), math.ceil(self._columns / block_columns)
        # DeepSeek-V4 names them after the module.
        names = [name + _SCALES, name.removesuffix(".weight") + ".scale"]
        self._scales_name = next((each for each in names if each in files), names[0])
        scales = self._claim(self._scales_name, _SCALE_DTYPES, (*stack, *self._grid))
        check_finite(scales.name, self._scales(0, scales.numel))
        # The store repeats a scale for each row, so that matrices can be joined whatever their heights.
        run = math.gcd(self._block_columns, self._columns)
        packing = Packing("e4m3" if values.dtype == torch.float8_e4m3fn else "e5m2", run, torch.float32)
        self.packing = packing if run >= _SHORTEST_BLOCK else None

    def codes(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.packing
        columns, run = self._columns, self.packing.block
        scales = self._scales_of_rows(start // columns, math.ceil(stop / columns), run).flatten()
        wanted = scales[start % columns // run :][: (stop - start) // run]
        return self._read(self.name, start, stop).view(torch.uint8), wanted

    def dequantise(self, start: int, stop: int) -> torch.Tensor:
        columns = self._columns
        first_row, stop_row = start // columns, math.ceil(stop / columns)
        values = self._read(self.name, first_row * columns, stop_row * columns).float().view(-1, columns)
        return values.mul_(self._scales_of_rows(first_row, stop_row, 1)).view(-1)[start % columns :][: stop - start]

    def _scales_of_rows(self, first_row: int, stop_row: int, run: int) -> torch.Tensor:
        """One for each `run` of elements in those rows."""
        rows, (grid_rows, grid_columns) = torch.arange(first_row, stop_row), self._grid
        scale_rows = rows // self._rows * grid_rows + rows % self._rows // self._block_rows
        first, last = int(scale_rows[0]), int(scale_rows[-1])
        scales = self._scales(first * grid_columns, (last + 1) * grid_columns).view(-1, grid_columns)
        by_run = scales.repeat_interleave(self._block_columns // run, dim=1)[:, : self._columns // run]
        return by_run[scale_rows - first]

    def _scales(self, start: int, stop: int) -> torch.Tensor:
        scales = self._read(self._scales_name, start, stop)
        # Some releases save powers of two as the bytes of their exponents.
        return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
