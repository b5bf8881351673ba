"""A unit's tensors within its bytes."""

import math
from collections.abc import Sequence

from torch import Tensor

from horizon.store.layout import Entry


def views(entries: Sequence[Entry], unit_bytes: Tensor) -> list[Tensor]:
    """`Entry.view` of each, in a third of the torch calls. Every call has to win the GIL back from the update."""
    typed = {dtype: unit_bytes.view(dtype) for dtype in {entry.spec.dtype for entry in entries}}
    found = []
    for entry in entries:
        flat, shape = typed[entry.spec.dtype], entry.spec.shape
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        found.append(flat.as_strided(shape, strides, flat.storage_offset() + entry.offset_bytes // flat.itemsize))
    return found
