"""Where a batch's documents begin and end, for the layers that mix tokens."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_BUCKET_RATIO = 1.3
"""Without a kernel that takes bounds, documents whose lengths are within this factor run as one padded batch."""
_SHORT_TOKENS = 64
"""Documents up to this length share one bucket, since launching a kernel for them costs more than their padding."""


class Documents:
    """The boundaries of documents that lie end to end. It reaches a layer through the model's keyword arguments."""

    def __init__(self, lengths: list[int], device: torch.device, *, has_kernel: bool, each_alone: bool = False) -> None:
        """With `each_alone` no two share a bucket, so that each draws the dropout masks of its own shape."""
        self.has_kernel = has_kernel
        """Whether the layers that are given these may use their Triton kernel."""
        self._lengths, self._device, self._each_alone = lengths, device, each_alone
        self.bounds = self._of_any_length(np.array([0, *itertools.accumulate(lengths)]))
        self.longest = torch.empty(max(*lengths, 2), 0, device=device)
        """The longest document's length, as a tensor's size: torch.compile would recompile for each value of an int."""
        torch._dynamo.maybe_mark_dynamic(self.longest, 0)

    def _of_any_length(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int32)).to(self._device, non_blocking=True)
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor

    @torch.compiler.disable  # Its shapes and its number of calls depend on the data.
    def in_buckets(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """Apply a causal function of [documents, length, ...] to operands of [tokens, ...], and give such a tensor."""
        tables, order = self._buckets
        # One gather for all buckets, or backward would make a gradient of the whole row for each.
        indices, sizes = torch.cat([table.flatten() for table in tables]), [table.numel() for table in tables]
        gathered = [tensor[indices].split(sizes) for tensor in operands]
        outputs = [
            function(*(part.unflatten(0, table.shape) for part in parts)).flatten(0, 1)
            for table, *parts in zip(tables, *gathered, strict=True)
        ]
        return torch.cat(outputs)[order]

    @functools.cached_property
    def _buckets(self) -> tuple[list[Tensor], Tensor]:
        """Each bucket's token indices, [documents, width], and each token's place among all of those."""
        lengths = np.array(self._lengths)
        starts = np.cumsum(lengths) - lengths
        levels = np.ceil(np.log(np.maximum(lengths / _SHORT_TOKENS, 1)) / np.log(_BUCKET_RATIO))
        levels = np.arange(len(lengths)) if self._each_alone else levels
        tables, places, filled = [], np.empty(lengths.sum(), np.int64), 0
        for members in (np.flatnonzero(levels == level) for level in np.unique(levels)):
            columns = np.arange(lengths[members].max())
            # Padding repeats a document's last token. It comes after the real ones, which therefore never see it.
            table = starts[members, None] + np.minimum(columns, lengths[members, None] - 1)
            real = columns < lengths[members, None]
            places[table[real]] = filled + np.flatnonzero(real)
            tables.append(table)
            filled += table.size
        *moved, order = (torch.from_numpy(each).to(self._device, non_blocking=True) for each in (*tables, places))
        return moved, order
