"""How one step is carried out: what the planner hands to the engine. No choice here changes the mathematics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from horizon.data.batch import Batch
from horizon.model.kernels import Policy
from horizon.model.units import Site

MAX_WAVE_BATCHES = 256
"""A limit, because each micro-batch of a wave has a thread."""
MAX_WAITING_BATCHES = 4
"""The most gradients of one tensor that the fused kernel adds. See Note [Adding at once]."""


@dataclass
class Wave:
    """Micro-batches that go forward and backward through the model together."""

    batches: list[Batch]
    policies: Mapping[str, Policy] = field(default_factory=dict)
    """By block name. A block that is not named recomputes."""

    def policy_of(self, site: Site) -> Policy:
        return self.policies.get(site.name, "recompute") if site.kind == "block" else "keep"


@dataclass
class Schedule:
    """One step's waves, and what stays on the device between them."""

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
    """Units, in forward order, whose new weights the device computes for one visit. See Note [Device cache]."""
    kept_units: Sequence[str] = ()
    """Units that stay on the device with their state, and are updated there alone. Any others are written back."""
    keeps_frozen: bool = False
    """Whether the frozen weights of `cached_units` also stay for the next step. If not, only those do that were
    on the device already."""
    compiled: bool = True
    """Whether to use compiled kernels, if the model may."""
    long_rows: bool = False
    """Whether rows are so long that cuDNN's attention saves more time than it takes to prepare for each new shape."""

    @property
    def batches(self) -> list[Batch]:
        return [batch for wave in self.waves for batch in wave.batches]


def into_waves(batches: Sequence[Batch], first_tokens: float, later_tokens: float) -> list[list[Batch]]:
    """Fill each wave in turn. A micro-batch that is larger than a wave has one to itself."""
    waves: list[list[Batch]] = []
    room = 0.0
    for batch in batches:
        if not waves or batch.padded_tokens > room or len(waves[-1]) == MAX_WAVE_BATCHES:
            room = later_tokens if waves else first_tokens
            waves.append([])
        waves[-1].append(batch)
        room -= batch.padded_tokens
    return waves
