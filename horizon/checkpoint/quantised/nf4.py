"""NF4, as bitsandbytes saves it: 4-bit codes into a table, in flat blocks that are scaled by their largest value.

With double quantisation, those scales are themselves 8-bit codes into a second table, in blocks, plus an offset.
"""

import json
import math
import re
from collections.abc import Iterator

import torch

from horizon.checkpoint.quantised.form import Files, QuantisedForm, QuantisedWeight, check_finite
from horizon.errors import UsageError
from horizon.model.quantised_base import Packings
from horizon.store.files import DamagedFileError
from horizon.store.packing import Packing, table_of, unpack

_SETTINGS = "quant_state.bitsandbytes__nf4"
"""JSON, saved as a tensor of bytes."""
_PART = re.compile(r"(.*)\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Nf4(QuantisedForm):
    name = "NF4"
    usual = Packings(of_linear=Packing("nf4", 64, torch.float32))

    def find_weights(self, files: Files) -> Iterator[QuantisedWeight]:
        names = {match[1] for name in files if (match := _PART.fullmatch(name))}
        if any(".experts.gate_up_projs." in name for name in names):
            raise UsageError(
                "the model is quantised (NF4 with a layer for each of gpt-oss's experts) in a form that Horizon does "
                "not read: use its MXFP4 or unquantised release"
            )
        return (_Nf4Weight(name, files) for name in sorted(names))


class _Nf4Weight(QuantisedWeight):
    def __init__(self, name: str, files: Files) -> None:
        super().__init__(name, files)
        self._read_settings()
        count = math.prod(self.shape)
        # For FSDP, the bytes may be saved as a tensor of floats.
        self._packed = self._claim(name, [torch.uint8, torch.int8, *_FLOATS.values()])
        if self._packed.size_bytes != math.ceil(count / 2):
            raise DamagedFileError(f"{name} has {self._packed.size_bytes:,} bytes for {count:,} values of 4 bits")
        blocks = math.ceil(count / self._block)
        self._table = self._floats("quant_map", 16, signed=True)
        if self._nested_block:
            self._claim(f"{name}.absmax", [torch.uint8], [blocks])
            self._nested_table = self._floats("nested_quant_map", 256, signed=True)
            self._nested_scales = self._floats("nested_absmax", math.ceil(blocks / self._nested_block))
        else:
            self._floats("absmax", blocks)
        usual = self._table.equal(table_of("nf4")) and not self._block % 2
        self.packing = Packing("nf4", self._block, torch.float32, self._dtype) if usual else None

    def codes(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        packed = self._bytes(start // 2, math.ceil(stop / 2))
        return packed, self._scales(start // self._block, math.ceil(stop / self._block))

    def dequantise(self, start: int, stop: int) -> torch.Tensor:
        packed, scales = self.codes(start, stop)
        values = unpack(packed, self._table, high_first=True)[start % 2 :][: stop - start]
        scales = scales.repeat_interleave(self._block)
        # bitsandbytes computes with the weight in the dtype that it had before it was quantised.
        return values.mul_(scales[start % self._block :][: stop - start]).to(self._dtype)

    def _bytes(self, start: int, stop: int) -> torch.Tensor:
        width = self._packed.dtype.itemsize
        saved = self._read(self.name, start // width, math.ceil(stop / width))
        return saved.view(torch.uint8)[start % width :][: stop - start]

    def _scales(self, start: int, stop: int) -> torch.Tensor:
        scales = self._read(f"{self.name}.absmax", start, stop)
        if not self._nested_block:
            return scales.float()
        nested_scales = self._nested_scales[torch.arange(start, stop) // self._nested_block]
        return self._nested_table[scales.int()] * nested_scales + self._nested_offset

    def _read_settings(self) -> None:
        part = self._claim(f"{self.name}.{_SETTINGS}", [torch.uint8]).name
        try:
            settings = json.loads(self._read(part).numpy().tobytes())
            self.shape, self._dtype = tuple(map(int, settings["shape"])), _FLOATS[settings["dtype"]]
            self._block, self._nested_block = int(settings["blocksize"]), int(settings.get("nested_blocksize", 0))
            self._nested_offset = float(settings["nested_offset"]) if self._nested_block else 0.0
            if min(self._block, *self.shape) < 1 or self._nested_block < 0 or not 0 <= self._nested_offset < math.inf:
                raise ValueError(settings)
        except (ValueError, LookupError, TypeError) as error:
            raise DamagedFileError(f"{part} does not describe an NF4 weight") from error

    def _floats(self, suffix: str, count: int, *, signed: bool = False) -> torch.Tensor:
        part = self._claim(f"{self.name}.{suffix}", _FLOATS.values(), [count]).name
        values = self._read(part).float()
        check_finite(part, values, signed=signed)
        return values
