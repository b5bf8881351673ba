"""Compiling the CPU's kernels with Numba."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numba

logger = logging.getLogger(__name__)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """A function that runs without the GIL, and is kept for later runs if Numba has a folder that it can write to."""
    jit = functools.partial(numba.njit, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    _warn_uncached()
    return jit()(function)


@functools.cache
def _warn_uncached() -> None:
    logger.warning(
        "Numba has no folder to write to, so each run compiles the CPU's kernels again: set NUMBA_CACHE_DIR to one"
    )
