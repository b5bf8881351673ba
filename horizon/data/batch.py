"""The micro-batch: what the data side hands to the engine."""

from dataclasses import dataclass, field
from typing import Any

import torch

IGNORED = -100
"""The label of a token that is not a target, as in transformers."""
LONG_ROW_TOKENS = 32768
"""From here on, attention takes longer than preparing cuDNN's faster kernel for the row's own shape does."""


@dataclass
class Batch:
    """One micro-batch on the host: either right-padded rows, or flat: documents end to end in a single row."""

    inputs: dict[str, Any]
    """Keyword arguments for the model's forward: `input_ids` [rows, length] and whatever else it needs."""
    labels: torch.Tensor
    """[rows, length], aligned with `input_ids`. Padding and the first token of every document are `IGNORED`."""
    lengths: list[int]
    """Each document's length in tokens, in order, without padding."""
    flat: bool = False
    """If set, `inputs` has one row and `position_ids` that restart at each document."""
    columns: list[dict[str, Any]] = field(default_factory=list)
    """Each row's other columns, for a custom loss. A preference pair is one row of two documents."""
    rows: list[Any] = field(default_factory=list)
    """The rows that it was made from."""
    router_groups: list[int] | None = None
    """If a flat batch joins several of the user's micro-batches and each has its own router loss: their tokens."""
    shape_varies: bool = False
    """Whether other steps' batches have other shapes, so that compiled graphs must take any size."""
    number: int | None = None
    """Its place among the step's batches on all ranks, which seeds its dropout. Unset, its place on this rank."""

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def padded_tokens(self) -> int:
        return self.labels.numel()

    @property
    def text_only(self) -> bool:
        """Whether every input has one value for each token, so that none is for a vision or audio tower."""
        return all(torch.is_tensor(each) and each.shape[-2:] == self.labels.shape for each in self.inputs.values())

    @property
    def targets(self) -> int:
        return int((self.labels != IGNORED).sum())
