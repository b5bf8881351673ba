"""The kernel of Note [Adding at once]. It takes any number of terms, so no step's micro-batches compile it again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from horizon.stream.schedule import MAX_WAITING_BATCHES

_BLOCK_ELEMENTS = 4096


@triton.jit(do_not_specialize=["terms", "has_total", "accumulate"])
def _add_up(
    out: tl.tensor,
    total: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    count: tl.tensor,
    terms: tl.tensor,
    has_total: tl.tensor,
    accumulate: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    value = tl.load(first + i, inside).to(tl.float32)
    value += tl.load(total + i, inside & (has_total != 0), 0.0)
    value += tl.load(second + i, inside & (terms > 1), 0.0).to(tl.float32)
    value += tl.load(third + i, inside & (terms > 2), 0.0).to(tl.float32)
    value += tl.load(fourth + i, inside & (terms > 3), 0.0).to(tl.float32)
    value += tl.load(out + i, inside & (accumulate != 0), 0.0).to(tl.float32)
    tl.store(out + i, value.to(out.dtype.element_ty), inside)


def add_up(out: Tensor, total: Tensor | None, terms: list[Tensor], accumulate: bool) -> None:
    """Set `out` to the fp32 sum of `total`, the terms and perhaps itself, in that order. All are contiguous."""
    unused = [terms[0]] * (MAX_WAITING_BATCHES - len(terms))
    fp32 = out.new_empty(1, dtype=torch.float32) if total is None else total  # Unread, it still types the argument.
    kernel: Any = _add_up[(triton.cdiv(len(out), _BLOCK_ELEMENTS),)]
    switches = len(terms), int(total is not None), int(accumulate)
    kernel(out, fp32, *terms, *unused, len(out), *switches, BLOCK=_BLOCK_ELEMENTS, num_warps=8)
