"""What the device keeps of a store from one step to the next.

Note [Device cache]
Forward waits for AdamW, and AdamW for the global norm. But backward leaves the link idle and frees the device's memory
as it goes, so it also uploads the optimizer state of the units that forward needs first. Once the norm is known, the
device updates its copies of those units, to the same bits as the CPU would. A copy is then held in one of two ways:

- For one visit, which is called updating ahead. The state is dropped at once, and the new weights serve the next
  forward. The CPU optimizer repeats the update, after all the others, so nothing has to be written back.
- Until it is evicted, under `offload.gpu_state`. The CPU optimizer leaves the unit alone, and its place in the store is
  stale until the copy is written back. `Optimizer.wait` does that, and the store refuses to be read before.

A unit's frozen weights cannot go stale, so they stay whenever memory is spare, and only its trained ones are uploaded.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from horizon.store.layout import Unit


@dataclass
class UnitCopy:
    """A copy on the device of a unit's weights and optimizer state."""

    weights: Tensor
    state: list[tuple[slice, dict[str, Tensor]]]
    """Spans of `Store.unit_state`."""
    homes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For a copy that stays: each of its parts' place in the store, and that part."""

    @property
    def stays(self) -> bool:
        return bool(self.homes)


class DeviceCache:
    """One store's tensors on the device between steps. See Note [Device cache]."""

    def __init__(self) -> None:
        self.kept: dict[Unit, UnitCopy] = {}
        """Newer than the store."""
        self.ahead: dict[Unit, Tensor] = {}
        """Weights that the store will have once the queued update is over."""
        self.frozen: dict[Unit, Tensor] = {}
        """Weights of which only the frozen part is current."""

    def evict(self, kept_units: Collection[str] = (), cached_units: Collection[str] = ()) -> None:
        """Write back and drop the copies of all but `kept_units`, and the frozen weights of all but `cached_units`."""
        self.frozen = {unit: weights for unit, weights in self.frozen.items() if unit.name in cached_units}
        for unit in [unit for unit in self.kept if unit.name not in kept_units]:
            # Each copy blocks, on the stream that updated the unit. After a failure the unit is still in `kept`.
            for home, part in self.kept[unit].homes:
                home.copy_(part)
            del self.kept[unit]

    def clear(self) -> None:
        """Make the store the only copy."""
        self.ahead = {}
        self.evict()

    def abandon(self) -> None:
        """Free the device's memory without writing back, for a store that nothing will read again."""
        self.kept, self.ahead, self.frozen = {}, {}, {}
