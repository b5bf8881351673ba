"""The device's share of the update.

Note [Updating ahead]
Forward waits for AdamW, and AdamW for the global norm. But backward leaves the link idle and frees the device's memory
as it goes, so it also uploads the optimizer state of the units that forward needs first. Once the norm is known, the
device computes their new bf16 weights, drops the state, and starts the next forward with them. The CPU optimizer
updates the other units first, and these afterwards, to the same bits. The device writes nothing back to the store.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from horizon.optim import adamw
from horizon.store import Entry, Unit, UnitCopy
from horizon.store.master import as_array


def new_weights(unit: Unit, copy: UnitCopy, coefficients: Mapping[Entry, np.ndarray]) -> Tensor:
    """Update the copy's weights in place, on the current stream, and use up its state."""
    weights = copy.weights[: unit.gradient_bytes].view(torch.bfloat16)
    gradients = copy.gradients[: unit.gradient_bytes].view(torch.bfloat16)
    ranges = _merged_ranges(unit, coefficients, weights.itemsize)
    while copy.state:
        span, state = copy.state.pop()
        for merged, shared in ranges:
            start, stop = max(merged.start, span.start), min(merged.stop, span.stop)
            if start < stop:
                own = {kind: values[start - span.start : stop - span.start] for kind, values in state.items()}
                _update_weights(weights[start:stop], gradients[start:stop], own, shared)
    return copy.weights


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


def _update_weights(weights: Tensor, gradients: Tensor, state: dict[str, Tensor], coefficients: np.ndarray) -> None:
    if weights.is_cuda:
        from horizon.optim import gpu_adamw  # Triton comes only with CUDA builds of torch.

        gpu_adamw.update_weights(weights, gradients, state, coefficients)
    else:
        arrays = {kind: as_array(values) for kind, values in state.items()}
        adamw.update(as_array(weights), as_array(gradients), arrays, coefficients, "weights")
