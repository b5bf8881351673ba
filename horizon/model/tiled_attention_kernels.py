"""Triton kernels for causal attention over documents that lie end to end, with a window, a soft cap and sinks.

A program takes one tile of one head's tokens, and goes through those tiles of the other side that it can see. A tile
may hold several documents, which a mask keeps apart. Each gradient is written by one program, so results repeat.
Scores are kept in base 2.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
_SIZES = ["tokens", "heads", "key_heads", "window"]
"""Triton would compile again whenever one of these became, or stopped being, a multiple of 16."""


class Tiles(NamedTuple):
    """The tokens that a program owns, and those that it reads at a time."""

    own: int
    other: int
    warps: int
    stages: int


_SMALLEST = Tiles(16, 16, 4, 1)
TILES: dict[int, tuple[Tiles, Tiles, Tiles]] = {
    64: (Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    256: (Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 2), Tiles(64, 32, 8, 2)),
    512: (Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2)),
}
"""By the widest head: for the forward pass, the queries' gradient, and the keys' and values'."""


@triton.jit
def _addresses(
    tensor: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of a tile of one head of [tokens, heads, SIZE], and which of them are inside the tensor."""
    PADDED: tl.constexpr = max(triton.next_power_of_2(SIZE), 16)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    corner = tensor + (first.to(tl.int64) * heads + head) * SIZE
    return corner + (rows * (heads * SIZE) + columns), (first + rows < tokens) & (columns < SIZE)


@triton.jit
def load_tile(
    tensor: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    addresses, inside = _addresses(tensor, first, tokens, head, heads, ROWS, SIZE)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def store_tile(
    tile: tl.tensor,
    tensor: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    addresses, inside = _addresses(tensor, first, tokens, head, heads, tile.shape[0], SIZE)
    tl.store(addresses, tile.to(tensor.dtype.element_ty), inside)


@triton.jit
def score_tile(
    left: tl.tensor, right: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Also the slope of the soft cap at each."""
    products = tl.dot(left, tl.trans(right))
    if CAPPED:
        squashed = 2 * tl.sigmoid(products * (2 * scale / cap)) - 1  # tanh
        return squashed * (cap * LOG2_E), 1 - squashed * squashed
    else:
        return products * (scale * LOG2_E), 1.0


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    starts: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    key_heads: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    # Heads vary fastest, and the tiles with the most to do come first.
    first, head = (tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // heads) * OWN, tl.program_id(0) % heads
    key_head, rows = head // (heads // key_heads), first + tl.arange(0, OWN)
    earliest = tl.maximum(tl.load(starts + rows, rows < tokens, other=tokens), rows - window + 1)
    query = load_tile(queries, first, tokens, head, heads, OWN, KEY_SIZE)
    # A sink is one more score, whose value is zero.
    largest = tl.zeros([OWN], tl.float32) + tl.load(sinks + head) * LOG2_E
    total = tl.full([OWN], 1.0, tl.float32)
    output = tl.zeros([OWN, max(triton.next_power_of_2(VALUE_SIZE), 16)], tl.float32)
    for start in range(tl.min(earliest), tl.minimum(first + OWN, tokens), OTHER):
        at = tl.cast(start, tl.int32)
        columns = at + tl.arange(0, OTHER)[None, :]
        scores, _ = score_tile(
            query, load_tile(keys, at, tokens, key_head, key_heads, OTHER, KEY_SIZE), scale, cap, CAPPED
        )
        scores = tl.where((columns >= earliest[:, None]) & (columns <= rows[:, None]), scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        total, largest = total * shrink + tl.sum(weights, 1), new_largest
        value = load_tile(values, at, tokens, key_head, key_heads, OTHER, VALUE_SIZE)
        output = tl.dot(weights.to(value.dtype), value, output * shrink[:, None])
    store_tile(output / total[:, None], outputs, first, tokens, head, heads, VALUE_SIZE)
    tl.store(log_sums + head.to(tl.int64) * tokens + rows, largest + tl.log2(total), rows < tokens)


@triton.jit(do_not_specialize=_SIZES)
def _query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    output_gradients: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    query_gradients: tl.tensor,
    means: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    key_heads: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """It also writes `means`: for each query, the weighted mean of the gradients of its weights."""
    first, head = (tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // heads) * OWN, tl.program_id(0) % heads
    key_head, rows = head // (heads // key_heads), first + tl.arange(0, OWN)
    earliest = tl.maximum(tl.load(starts + rows, rows < tokens, other=tokens), rows - window + 1)
    incoming = load_tile(output_gradients, first, tokens, head, heads, OWN, VALUE_SIZE)
    output = load_tile(outputs, first, tokens, head, heads, OWN, VALUE_SIZE)
    mean, places = tl.sum(incoming.to(tl.float32) * output.to(tl.float32), 1), head.to(tl.int64) * tokens + rows
    tl.store(means + places, mean, rows < tokens)
    log_sum = tl.load(log_sums + places, rows < tokens, other=0.0)
    query = load_tile(queries, first, tokens, head, heads, OWN, KEY_SIZE)
    gradient = tl.zeros(query.shape, tl.float32)
    for start in range(tl.min(earliest), tl.minimum(first + OWN, tokens), OTHER):
        at = tl.cast(start, tl.int32)
        columns = at + tl.arange(0, OTHER)[None, :]
        key = load_tile(keys, at, tokens, key_head, key_heads, OTHER, KEY_SIZE)
        value = load_tile(values, at, tokens, key_head, key_heads, OTHER, VALUE_SIZE)
        scores, slopes = score_tile(query, key, scale, cap, CAPPED)
        seen = (columns >= earliest[:, None]) & (columns <= rows[:, None])
        weights = tl.where(seen, tl.exp2(scores - log_sum[:, None]), 0.0)
        score_gradients = weights * (tl.dot(incoming, tl.trans(value)) - mean[:, None]) * slopes
        gradient = tl.dot(score_gradients.to(key.dtype), key, gradient)
    store_tile(gradient * scale, query_gradients, first, tokens, head, heads, KEY_SIZE)


@triton.jit(do_not_specialize=_SIZES)
def _key_value_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output_gradients: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    ends: tl.tensor,
    key_gradients: tl.tensor,
    value_gradients: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    key_heads: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Keys are the rows here, since Triton 3.4 to 3.7.0 can miscompile the transpose of a product on Hopper."""
    first, key_head = tl.program_id(0) // key_heads * OWN, tl.program_id(0) % key_heads
    group, rows = heads // key_heads, first + tl.arange(0, OWN)
    limits = tl.minimum(tl.load(ends + rows, rows < tokens, other=0), rows + window)
    key = load_tile(keys, first, tokens, key_head, key_heads, OWN, KEY_SIZE)
    value = load_tile(values, first, tokens, key_head, key_heads, OWN, VALUE_SIZE)
    key_gradient, value_gradient = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    tiles = tl.cdiv(tl.max(limits) - first, OTHER)
    for step in range(tiles * group):
        at, head = first + step % tiles * OTHER, key_head * group + step // tiles
        columns = at + tl.arange(0, OTHER)
        query = load_tile(queries, at, tokens, head, heads, OTHER, KEY_SIZE)
        incoming = load_tile(output_gradients, at, tokens, head, heads, OTHER, VALUE_SIZE)
        places = head.to(tl.int64) * tokens + columns
        log_sum = tl.load(log_sums + places, columns < tokens, other=0.0)
        mean = tl.load(means + places, columns < tokens, other=0.0)
        scores, slopes = score_tile(key, query, scale, cap, CAPPED)
        seen = (columns[None, :] >= rows[:, None]) & (columns[None, :] < limits[:, None])
        weights = tl.where(seen, tl.exp2(scores - log_sum[None, :]), 0.0)
        value_gradient = tl.dot(weights.to(incoming.dtype), incoming, value_gradient)
        score_gradients = weights * (tl.dot(value, tl.trans(incoming)) - mean[None, :]) * slopes
        key_gradient = tl.dot(score_gradients.to(query.dtype), query, key_gradient)
    store_tile(key_gradient * scale, key_gradients, first, tokens, key_head, key_heads, KEY_SIZE)
    store_tile(value_gradient, value_gradients, first, tokens, key_head, key_heads, VALUE_SIZE)


class Launcher:
    """Runs the kernels for one call of attention. All tensors are contiguous."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float, cap: float) -> None:
        self._operands = query, key, value
        self._sizes = len(query), query.shape[1], key.shape[1], min(window or len(query), len(query)), scale, cap
        self._constants = {"CAPPED": bool(cap), "KEY_SIZE": key.shape[2], "VALUE_SIZE": value.shape[2]}
        self._tiles = next(tiles for size, tiles in TILES.items() if size >= max(key.shape[2], value.shape[2]))

    def forward(self, sinks: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm in base 2 of each softmax's denominator, [heads, tokens]."""
        query, _, value = self._operands
        output = query.new_empty(*query.shape[:2], value.shape[2])
        log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        self._launch(_forward, self._tiles[0], query.shape[1], sinks, starts, output, log_sums)
        return output, log_sums

    def backward(
        self, output: Tensor, gradient: Tensor, log_sums: Tensor, starts: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the queries, keys and values, and the `means` of `_query_gradient`."""
        query, key, value, means = map(torch.empty_like, (*self._operands, log_sums))
        self._launch(_query_gradient, self._tiles[1], query.shape[1], output, gradient, log_sums, starts, query, means)
        self._launch(_key_value_gradients, self._tiles[2], key.shape[1], gradient, log_sums, means, ends, key, value)
        return query, key, value, means

    def _launch(self, kernel: Any, best: Tiles, heads: int, *tensors: Tensor) -> None:
        candidates = _candidates(kernel.__name__, best, *self._constants.values())
        while True:
            own, other, warps, stages = candidates[0]
            options = {"OWN": own, "OTHER": other, "num_warps": warps, "num_stages": stages, **self._constants}
            try:
                kernel[(triton.cdiv(self._sizes[0], own) * heads,)](*self._operands, *tensors, *self._sizes, **options)
                return
            except triton.OutOfResources:
                if len(candidates) == 1:
                    raise
                del candidates[0]


@functools.cache
def _candidates(kernel: str, best: Tiles, *constants: Any) -> list[Tiles]:
    """Those not yet found to need more shared memory than this GPU has. The first are sized for an H100."""
    return list(dict.fromkeys([best, Tiles(min(best.own, 64), 32, 4, 2), Tiles(32, 16, 4, 1), _SMALLEST]))
