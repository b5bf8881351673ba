"""The device's share of the update. See Note [Device cache]."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from horizon.optim import adamw
from horizon.optim.adamw import Part
from horizon.store import Entry, Unit, UnitCopy
from horizon.store.master import as_array


def update(unit: Unit, copy: UnitCopy, gradient: Tensor, coefficients: Mapping[Entry, np.ndarray]) -> None:
    """Update the copy in place, on the current stream. One that does not stay gets new weights, and loses its state."""
    dtype = unit.trainable[0].spec.dtype
    weights, gradients = (tensor[: unit.gradient_bytes].view(dtype) for tensor in (copy.weights, gradient))
    ranges = _merged_ranges(unit, coefficients, dtype.itemsize)
    pieces = list(copy.state) if copy.stays else copy.state
    while pieces:
        span, state = pieces.pop()
        for merged, shared in ranges:
            start, stop = max(merged.start, span.start), min(merged.stop, span.stop)
            if start < stop:
                own = {kind: values[start - span.start : stop - span.start] for kind, values in state.items()}
                _update(weights[start:stop], gradients[start:stop], own, shared, "all" if copy.stays else "weights")


def _merged_ranges(
    unit: Unit, coefficients: Mapping[Entry, np.ndarray], element_bytes: int
) -> list[tuple[slice, np.ndarray]]:
    """Join adjacent tensors that have the same coefficients. The device idles during launches, so fewer are better."""
    ranges: list[tuple[slice, np.ndarray]] = []
    for entry in (entry for entry in unit.trainable if entry in coefficients):
        start = entry.offset_bytes // element_bytes
        stop = start + entry.spec.numel
        if ranges and ranges[-1][0].stop == start and ranges[-1][1] is coefficients[entry]:
            start = ranges.pop()[0].start
        ranges.append((slice(start, stop), coefficients[entry]))
    return ranges


def _update(weights: Tensor, gradients: Tensor, state: dict[str, Tensor], coefficients: np.ndarray, part: Part) -> None:
    if weights.is_cuda:
        from horizon.optim import gpu_adamw  # Triton comes only with CUDA builds of torch.

        gpu_adamw.update(weights, gradients, state, coefficients, writes_state=part == "all")
    else:
        arrays = {kind: as_array(values) for kind, values in state.items()}
        adamw.update(as_array(weights), as_array(gradients), arrays, coefficients, part)
