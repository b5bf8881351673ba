"""How one step is carried out: what the planner hands to the engine. No choice here changes the mathematics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from horizon.batch import Batch

MAX_WAVE_BATCHES = 256
"""Each micro-batch of a wave has a thread."""
MAX_WAITING_BATCHES = 4
"""See Note [Adding at once]."""
LONG_ROW_TOKENS = 32768
"""From here on, attention takes longer than preparing cuDNN's faster kernel for the row's own shape does."""

Policy = Literal["keep", "products", "attention", "recompute", "host"]
"""What a block holds from forward to backward: everything; its input and the outputs of its matrix products and
attention; its input and attention output; its input; or nothing, the input waiting on the host."""


@dataclass
class Wave:
    """Micro-batches that go forward and backward through the model together."""

    batches: list[Batch]
    policies: Mapping[str, Policy] = field(default_factory=dict)
    """By block name. A block that is not named recomputes."""


@dataclass
class Schedule:
    waves: list[Wave]
    cached_units: frozenset[str] = frozenset()
    """Units that stay on the device from their first use to the end of the step."""
    hold_gradients: bool = False
    """Whether partial gradients stay on the device in fp32 between waves. If not, they wait in the store."""
    head_tokens: int = 1024
    """How many target tokens have logits at one time."""
    mlp_tokens: int | None = None
    """If set, an MLP works on at most this many tokens at a time."""
    ahead_units: Sequence[str] = ()
    """Units, in forward order, whose new weights the device works out. See Note [Updating ahead]."""
    dynamic_shapes: bool = False
    """Whether the batches' shapes differ from step to step, so that compiled graphs must take any size."""
    cudnn_attention: bool = True
    """It is the fastest, but takes about a second to prepare for each new shape."""
    batch_numbers: Sequence[int] | None = None
    """What seeds each micro-batch's dropout: its number among those of all ranks. Unset, they count from zero."""


def into_waves(batches: Sequence[Batch], first_tokens: float, later_tokens: float) -> list[list[Batch]]:
    """Fill each wave in turn. A batch that is larger than a wave has one to itself."""
    waves: list[list[Batch]] = []
    room = 0.0
    for batch in batches:
        if not waves or batch.padded_tokens > room or len(waves[-1]) == MAX_WAVE_BATCHES:
            room = later_tokens if waves else first_tokens
            waves.append([])
        waves[-1].append(batch)
        room -= batch.padded_tokens
    return waves
