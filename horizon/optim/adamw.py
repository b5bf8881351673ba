"""AdamW in one pass over memory: clip, decay, both moments and the new weight, as `torch.optim.AdamW` defines them."""

from typing import Any, Literal

import numpy as np

from horizon.store.jit import kernel
from horizon.store.master import inline, join_halves, split_halves, widen

Part = Literal["all", "weights", "moments"]
"""What a pass writes. See Note [Two passes]."""

_WRITES = {"all": (True, True), "weights": (True, None), "moments": (None, True)}
_SMALLEST_NORMAL = np.float32(np.finfo(np.float32).tiny)


@inline
def unpack(c: np.ndarray) -> Any:
    """The values of `AdamW.coefficients`."""
    # Read once: inside the loop, the compiler would have to assume that any store could change them.
    return c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]


@inline
def adam_step(weight: Any, gradient: Any, first: Any, second: Any, coefficients: Any) -> Any:
    clip, shrink, rate1, beta2, rate2, step_size, correction, epsilon = coefficients
    gradient = gradient * clip
    first = first + (gradient - first) * rate1
    second = second * beta2 + gradient * gradient * rate2
    # The moments of an embedding row that no batch reads decay into subnormals, which are many times slower.
    first = np.float32(0) if abs(first) < _SMALLEST_NORMAL else first
    second = np.float32(0) if second < _SMALLEST_NORMAL else second
    return weight * shrink - step_size * (first / (np.sqrt(second) * correction + epsilon)), first, second


@kernel
def _update_fp32(weights: Any, gradients: Any, first: Any, second: Any, coefficients: np.ndarray) -> None:
    c = unpack(coefficients)
    for i in range(weights.size):
        weights[i], first[i], second[i] = adam_step(weights[i], gradients[i], first[i], second[i], c)


@kernel
def _update_split(
    high: Any, gradients: Any, first: Any, second: Any, remainder: Any, coefficients: Any, weights: Any, moments: Any
) -> None:
    """`weights` or `moments` is None to leave those unwritten. Numba compiles a loop for each case, with no branch."""
    c = unpack(coefficients)
    for i in range(high.size):
        new = adam_step(join_halves(high[i], remainder[i]), widen(gradients[i]), first[i], second[i], c)
        if moments is not None:
            first[i], second[i] = new[1], new[2]
        if weights is not None:
            high[i], remainder[i] = split_halves(new[0])


def update(weights: Any, gradients: Any, state: dict[str, Any], coefficients: np.ndarray, part: Part = "all") -> None:
    """Update flat arrays in place, without the GIL. Only bf16 can be updated in parts."""
    arrays = weights, gradients, state["exp_avg"], state["exp_avg_sq"]
    if "remainder" in state:
        _update_split(*arrays, state["remainder"], coefficients, *_WRITES[part])
    else:
        _update_fp32(*arrays, coefficients)
