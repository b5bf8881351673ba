"""The Triton kernel of `span_attention.py`. A program reads one key head's span of one row, once, for all its queries.

Flash attention's kernel works on tiles of 128 queries, of which a step of generating fills only a few.
"""

import triton
import triton.language as tl
from torch import Tensor

from horizon.model.tiled_attention import Scoring
from horizon.model.tiled_attention_kernels import LOG2_E, load_tile, score_tile, store_tile

_TILE_ELEMENTS = 8192
_MIN_TILE = 16
"""The shortest side that `tl.dot` takes."""


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    key_heads: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs which run together read memory that lies together.
    row, head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    first = tl.load(starts + row)
    end = first + tl.load(lengths + row)
    query = load_tile(queries, row * count, (row + 1) * count, head, key_heads, QUERIES, KEY_SIZE)
    largest, total = tl.full([QUERIES], float("-inf"), tl.float32), tl.full([QUERIES], 1.0, tl.float32)
    if sinks is not None:
        own = tl.arange(0, QUERIES)
        largest = tl.load(sinks + head * count + own, own < count, other=0.0).to(tl.float32) * LOG2_E
    output = tl.zeros([QUERIES, max(triton.next_power_of_2(VALUE_SIZE), 16)], tl.float32)
    for start in range(first, end, KEYS):
        at = tl.cast(start, tl.int32)
        scores, _ = score_tile(query, load_tile(keys, at, end, head, key_heads, KEYS, KEY_SIZE), scale, cap, CAPPED)
        scores = tl.where(at + tl.arange(0, KEYS)[None, :] < end, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        total, largest = total * shrink + tl.sum(weights, 1), new_largest
        value = load_tile(values, at, end, head, key_heads, KEYS, VALUE_SIZE)
        output = tl.dot(weights.to(value.dtype), value, output * shrink[:, None])
    store_tile(output / total[:, None], outputs, row * count, (row + 1) * count, head, key_heads, VALUE_SIZE)


def launch(scoring: Scoring, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """On [rows, queries or columns, key_heads, size]. No span may be empty."""
    rows, count, key_heads, key_size = queries.shape
    value_size = values.shape[-1]
    outputs = queries.new_empty(rows, count, key_heads, value_size)
    _attend[(rows * key_heads,)](
        *(tensor.contiguous() for tensor in (queries, keys, values, starts, lengths)),
        None if scoring.sinks is None else scoring.sinks.contiguous(),
        outputs,
        key_heads,
        count,
        scoring.scale,
        scoring.cap,
        CAPPED=bool(scoring.cap),
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        QUERIES=max(triton.next_power_of_2(count), _MIN_TILE),
        KEYS=_TILE_ELEMENTS // max(triton.next_power_of_2(max(key_size, value_size)), 64),
        num_warps=4,
        num_stages=3,
    )
    return outputs
