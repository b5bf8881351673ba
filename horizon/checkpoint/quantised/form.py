"""What the forms of quantisation share: a weight that is computed from several tensors in files, a slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from horizon.model.quantised_base import Packings
from horizon.store.files import SLICE_ELEMENTS, DamagedFileError, FileTensor, TensorReader, trim_heap
from horizon.store.packing import Packing

Files = Mapping[str, TensorReader]
"""The file of each tensor, by the tensor's name."""


class QuantisedWeight(ABC):
    """One weight of a release. Constructing it raises `DamagedFileError` if a part is missing or damaged."""

    shape: tuple[int, ...]
    packing: Packing | None
    """How the store can hold it as it is, if it can."""

    def __init__(self, name: str, files: Files) -> None:
        self.name = name
        """As the unquantised release has it."""
        self.parts: set[str] = set()
        """The tensors in the files that it is computed from."""
        self._files = files

    @abstractmethod
    def dequantise(self, start: int, stop: int) -> torch.Tensor:
        """The flat elements from `start` up to `stop`."""

    @abstractmethod
    def codes(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The bytes and the scales that hold those elements, in the order of `packing`."""

    def _claim(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int] | None = None) -> FileTensor:
        """Check one of its parts, and count it among them."""
        if part not in self._files:
            raise DamagedFileError(f"the weights lack {part}, which is needed to dequantise {self.name}")
        tensor = self._files[part].tensors[part]
        if tensor.dtype not in dtypes:
            raise DamagedFileError(f"{part} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape is not None and tensor.shape != tuple(shape):
            raise DamagedFileError(f"{part} has the shape {list(tensor.shape)}, where {list(shape)} is needed")
        self.parts.add(part)
        return tensor

    def _read(self, part: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        return self._files[part].read(part, start, None if stop is None else stop - start)


class QuantisedForm(ABC):
    """One way of storing quantised weights."""

    name: str
    usual: Packings
    """How most such releases are packed, for a plan that is made without their weights."""

    @abstractmethod
    def find_weights(self, files: Files) -> Iterable[QuantisedWeight]:
        """Every weight of which the files hold any part."""


class QuantisedRelease:
    """A model's files, some of whose weights are quantised.

    Every scale is checked here, also those of tensors that only an export reads, when training is over.
    """

    def __init__(self, form: QuantisedForm, files: Files) -> None:
        self._weights = list(form.find_weights(files))
        parts = {part for weight in self._weights for part in weight.parts}
        self._others = {name: file for name, file in files.items() if name not in parts}
        trim_heap()

    def packable(self) -> dict[str, QuantisedWeight]:
        """The weights that the store can hold as they are, by name."""
        return {weight.name: weight for weight in self._weights if weight.packing}

    def dequantised(self, dtype: torch.dtype) -> dict[str, TensorReader]:
        """The files of an unquantised release, with the quantised weights rounded to `dtype`."""
        return self._others | {weight.name: _DequantisingReader(weight, dtype) for weight in self._weights}


class _DequantisingReader(TensorReader):
    """A quantised weight, as if it were the one tensor of a file."""

    def __init__(self, weight: QuantisedWeight, dtype: torch.dtype) -> None:
        self._weight = weight
        self.tensors = {weight.name: FileTensor(weight.name, weight.shape, dtype)}

    def read_into(self, name: str, out: torch.Tensor, start: int = 0) -> None:
        for offset in range(0, out.numel(), SLICE_ELEMENTS):
            part = out[offset : offset + SLICE_ELEMENTS]
            part.copy_(self._weight.dequantise(start + offset, start + offset + len(part)))
            trim_heap()  # See Note [Freed slices].


def check_finite(name: str, values: torch.Tensor, *, signed: bool = False) -> None:
    if not values.isfinite().all():
        raise DamagedFileError(f"{name} has NaN or infinite values")
    if not signed and (values < 0).any():
        raise DamagedFileError(f"{name} has a negative scale")
