"""Weights that `torch.save` wrote, as in pytorch_model.bin."""

import math
import pickle
import zipfile
from pathlib import Path

import torch

from horizon.errors import first_paragraph
from horizon.store.files import DTYPE_CODES, DamagedFileError, FileTensor, TensorReader


class TorchFile(TensorReader):
    """A state dict's file, which stays readable after it is replaced or deleted.

    Only tensors and plain containers are unpickled. The file is mapped, unless it has the format of torch before 1.6,
    which can only be read whole.
    """

    def __init__(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:  # Its own message advises turning weights_only off.
            raise DamagedFileError(
                f"{path.name} is damaged, or holds Python objects, which could run code and are never loaded"
            ) from error
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise DamagedFileError(f"{path.name} is not a whole PyTorch file ({first_paragraph(error)})") from error
        items = state.items() if isinstance(state, dict) else ()
        self._state = {str(name): value.detach() for name, value in items if isinstance(value, torch.Tensor)}
        if not self._state:
            raise DamagedFileError(f"{path.name} is not a state dict, with a tensor under each name")
        for name, tensor in self._state.items():
            if tensor.layout != torch.strided or tensor.is_meta or tensor.dtype not in DTYPE_CODES:
                raise DamagedFileError(f"{path.name} holds {name} as a sparse, quantised or empty tensor")
        self.tensors = {name: FileTensor(name, tuple(each.shape), each.dtype) for name, each in self._state.items()}

    def read_into(self, name: str, out: torch.Tensor, start: int = 0) -> None:
        if not out.numel():
            return
        # The tensor may be saved transposed, and flattening it then copies. So take only the rows that are asked for.
        tensor = torch.atleast_1d(self._state[name])
        row_size = tensor[0].numel()
        rows = tensor[start // row_size : math.ceil((start + out.numel()) / row_size)]
        out.copy_(rows.reshape(-1)[start % row_size :][: out.numel()])
