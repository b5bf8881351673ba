"""AdamW on compact state: 8-bit moments, bf16 weights with no master, or both.

Note [Eight-bit moments]
A moment is a float with three mantissa bits, which is the top of its fp32 pattern. That number is stored less a base
that each block of 256 elements sets from its largest. The second moment spans 32 octaves, and is raised to the lowest
of them, so it never collapses under the first. The first spans 16 with a sign, and is zero below them. The values that
can be held do not move with the base, so a moment that has not changed is not rounded again.

Note [Stochastic rounding]
A second moment changes by 0.1% a step and a weight by less, which nearest rounding would throw away. Random bits are
added below the last kept bit instead, so that every rounding is right on average. They are a hash of the seed, the
tensor and its step, plus the element's index times a constant. An element's bits are thus independent from step to
step, there is no state to save, and neither chunks nor threads matter.

Numba's cache watches only this file. Touch it after editing a helper that it inlines from another.
"""

import functools
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numpy import int8, int16, int32, uint32, uint64

from horizon.optim.adamw import adam_step, unpack
from horizon.store import jit
from horizon.store.layout import ALIGNMENT
from horizon.store.master import bits_from_float, float_from_bits, inline, join_halves, split_halves, widen

kernel = functools.partial(jit.kernel, fastmath={"contract"})

_GOLDEN = -0x61C88647
"""2**32 over the golden ratio, modulo 2**32. Its multiples spread evenly."""
_LINE_BYTES = 64
_DROPPED_BITS = 20
"""Of fp32's 23 mantissa bits. See Note [Eight-bit moments]."""
_DROPPED = (1 << _DROPPED_BITS) - 1
_UNSIGNED = 0x7FFFFFFF >> _DROPPED_BITS
"""Of the bits that are kept, all but the sign."""


def noise_at(seed: int, name: str, step: int, element: int) -> np.int32:
    """See Note [Stochastic rounding]."""
    bits = xxhash.xxh32_intdigest(f"{step} {name}".encode(), seed) + element * _GOLDEN
    return uint32(bits & 0xFFFFFFFF).view(int32)


@intrinsic
def _prefer_wide_vectors(typing_context: Any) -> Any:
    """Arithmetic limits these kernels, not memory, and LLVM uses half of AVX-512's width unless it is asked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return numba.none(), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """A hint, so the address may lie past the end of its array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, number = context.get_value_type(numba.types.voidptr), context.get_value_type(numba.int32)
        form = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        # For reading, into every level of the cache, as data.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])
        return context.get_dummy_value()

    return numba.none(numba.int64), generate


@inline
def _prefetch_block(values: Any, block: Any) -> None:
    size_bytes = ALIGNMENT * values.itemsize
    for offset in range(0, size_bytes, _LINE_BYTES):
        _prefetch(np.int64(values.ctypes.data) + block * size_bytes + offset)


# Numba widens every integer operation to 64 bits. Narrowing each result again keeps twice the lanes in a vector.
@inline
def _next(noise: Any) -> Any:
    return int32(noise + _GOLDEN)


@inline
def _round_weight(value: Any, noise: Any) -> Any:
    # A NaN here is quiet with its low half empty, as it came from bf16 or from arithmetic, so no carry reaches it.
    return int16(int32(bits_from_float(value) + int32(noise & 0xFFFF)) >> 16)


def _load(values: Any, remainder: Any, i: Any) -> Any:
    """An element in fp32. Only compiled code calls it, in the form that suits its arrays."""


def _save(weights: Any, remainder: Any, i: Any, value: Any, noise: Any) -> None:
    """The reverse of `_load`."""


@overload(_load)
def _load_for(values, remainder, i):  # type: ignore[no-untyped-def]
    if values.dtype == numba.float32:
        return lambda values, remainder, i: values[i]
    if remainder == numba.none:
        return lambda values, remainder, i: widen(values[i])
    return lambda values, remainder, i: join_halves(values[i], remainder[i])


@overload(_save)
def _save_for(weights, remainder, i, value, noise):  # type: ignore[no-untyped-def]
    def whole(weights, remainder, i, value, noise):  # type: ignore[no-untyped-def]
        weights[i] = value

    def rounded(weights, remainder, i, value, noise):  # type: ignore[no-untyped-def]
        weights[i] = _round_weight(value, noise)

    def split(weights, remainder, i, value, noise):  # type: ignore[no-untyped-def]
        weights[i], remainder[i] = split_halves(value)

    return whole if weights.dtype == numba.float32 else rounded if remainder == numba.none else split


@kernel
def _update_rounded(weights: Any, gradients: Any, first: Any, second: Any, coefficients: Any, noise: Any) -> None:
    _prefer_wide_vectors()
    c = unpack(coefficients)
    for i in range(weights.size):
        weight, first[i], second[i] = adam_step(widen(weights[i]), widen(gradients[i]), first[i], second[i], c)
        weights[i] = _round_weight(weight, noise)
        noise = _next(noise)


@kernel
def _update_8bit(
    weights: Any,
    gradients: Any,
    remainder: Any,
    first: Any,
    second: Any,
    first_bases: Any,
    second_bases: Any,
    coefficients: Any,
    noise: Any,
) -> None:
    """A block's new moments wait in the core's cache until its bases are known. See Note [Eight-bit moments]."""
    _prefer_wide_vectors()
    c = unpack(coefficients)
    firsts, seconds = np.empty(ALIGNMENT, int16), np.empty(ALIGNMENT, int16)
    for block in range(first_bases.size):
        # The processor's own prefetching pauses while a block is encoded.
        _prefetch_block(weights, block + 2)
        _prefetch_block(gradients, block + 2)
        _prefetch_block(first, block + 2)
        _prefetch_block(second, block + 2)
        if remainder is not None:
            _prefetch_block(remainder, block + 2)
        # Unsigned indices spare the check for negative ones, which would stop vectorisation.
        start, count = uint64(block * ALIGNMENT), min(ALIGNMENT, weights.size - block * ALIGNMENT)
        first_base, second_base = int32(first_bases[block]), int32(second_bases[block])
        for j in range(count):
            i = start + uint64(j)
            code = int32(first[i])
            bits = int32(int32(int32(abs(code)) + first_base) << _DROPPED_BITS) | int32(code & -0x80000000)
            weight, new_first, new_second = adam_step(
                _load(weights, remainder, i),
                _load(gradients, None, i),
                float_from_bits(int32(bits) if code else int32(0)),
                float_from_bits(int32(int32(int32(second[i]) + second_base) << _DROPPED_BITS)),
                c,
            )
            _save(weights, remainder, i, weight, noise)
            firsts[j] = int32(bits_from_float(new_first) + int32(noise & _DROPPED)) >> _DROPPED_BITS
            seconds[j] = int32(bits_from_float(new_second) + int32(int32(noise >> 12) & _DROPPED)) >> _DROPPED_BITS
            noise = _next(noise)
        first_top = second_top = int16(0)
        for j in range(count):
            first_top, second_top = max(first_top, int16(firsts[j] & _UNSIGNED)), max(second_top, seconds[j])
        first_low, second_low = int16(max(int(first_top) - 127, 0)), int16(max(int(second_top) - 255, 0))
        first_bases[block], second_bases[block] = first_low, second_low
        for j in range(count):
            i = start + uint64(j)
            size = max(int16(int16(firsts[j] & _UNSIGNED) - first_low), int16(0))
            first[i] = int8(int16(-size) if firsts[j] < 0 else size)
            size = max(int16(seconds[j] - second_low), int16(0))
            second[i] = size


def update(weights: Any, gradients: Any, state: dict[str, Any], coefficients: np.ndarray, noise: Any) -> None:
    """As `adamw.update`. The operands start on a block, whose first element has `noise`."""
    moments = state["exp_avg"], state["exp_avg_sq"]
    if "exp_avg_base" in state:
        bases = state["exp_avg_base"], state["exp_avg_sq_base"]
        _update_8bit(weights, gradients, state.get("remainder"), *moments, *bases, coefficients, noise)
    else:
        _update_rounded(weights, gradients, *moments, coefficients, noise)
