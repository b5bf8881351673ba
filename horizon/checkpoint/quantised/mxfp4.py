"""MXFP4, as gpt-oss holds its experts: 4-bit floats in blocks of 32, each block scaled by a power of two."""

import math
import re
from collections.abc import Iterator

import torch

from horizon.checkpoint.quantised.form import Files, QuantisedForm, QuantisedWeight
from horizon.model.quantised_base import Packings
from horizon.store.files import DamagedFileError
from horizon.store.packing import Packing, table_of, unpack

_BLOCK = 32
_PACKING = Packing("e2m1", _BLOCK, torch.float8_e8m0fnu, transposed=True)
_NAN_SCALE = 255
_PART = re.compile(r"(.*\.experts\.\w+_proj)_(?:blocks|scales)")


class Mxfp4(QuantisedForm):
    name = "MXFP4"
    usual = Packings(of_experts=_PACKING)

    def find_weights(self, files: Files) -> Iterator[QuantisedWeight]:
        names = {match[1] for name in files if (match := _PART.fullmatch(name))}
        return (_Mxfp4Experts(name, files) for name in sorted(names))


class _Mxfp4Experts(QuantisedWeight):
    """The files hold each expert as outputs by inputs, with blocks along the inputs. The model holds its transpose."""

    packing = _PACKING

    def __init__(self, name: str, files: Files) -> None:
        super().__init__(name, files)
        self._blocks, self._scales = f"{name}_blocks", f"{name}_scales"
        shape = self._claim(self._blocks, [torch.uint8]).shape
        if shape[3:] != (_BLOCK // 2,):
            raise DamagedFileError(f"{self._blocks} has the shape {list(shape)}, which is not that of MXFP4 experts")
        experts, outputs, blocks, _ = shape
        self.shape = experts, blocks * _BLOCK, outputs
        self._claim(self._scales, [torch.uint8, torch.float8_e8m0fnu], shape[:3])
        if any((part.view(torch.uint8) == _NAN_SCALE).any() for part in files[self._scales].slices(self._scales)):
            raise DamagedFileError(f"{self._scales} has NaN values")

    def dequantise(self, start: int, stop: int) -> torch.Tensor:
        size = math.prod(self.shape[1:])
        experts = range(start // size, math.ceil(stop / size))
        return torch.cat([self._of_expert(i, max(start - i * size, 0), min(stop - i * size, size)) for i in experts])

    def codes(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self._read(self._scales, start // _BLOCK, stop // _BLOCK).view(torch.float8_e8m0fnu)
        return self._read(self._blocks, start // 2, stop // 2), scales

    def _of_expert(self, expert: int, start: int, stop: int) -> torch.Tensor:
        _, inputs, outputs = self.shape
        band = _BLOCK * outputs  # The model's elements that come from one block of each output.
        wanted = slice(start // band, math.ceil(stop / band))

        def read(part: str, width: int) -> torch.Tensor:
            size = outputs * inputs // _BLOCK * width
            return self._read(part, expert * size, (expert + 1) * size).view(outputs, -1, width)[:, wanted]

        values = unpack(read(self._blocks, _BLOCK // 2), table_of("e2m1"), high_first=False)
        values *= read(self._scales, 1).view(torch.float8_e8m0fnu).float()
        return values.flatten(1).T.reshape(-1)[start % band :][: stop - start]
