"""All that the engine knows of the optimizer."""

from typing import Protocol

from torch import Tensor

from horizon.store import Unit
from horizon.stream.streams import Mark


class PendingUpdate(Protocol):
    """The update of the step before, which runs beside this one. None means that there is nothing to wait for."""

    def update_of(self, unit: Unit) -> Mark | None:
        """After this, the unit's weights in the store are current."""
        return None

    def last_pass_of(self, unit: Unit) -> Mark | None:
        """After this, its state is current too, and its last gradient is no longer needed."""
        return None

    def take_weights(self, unit: Unit) -> Tensor | None:
        """Its current weights, if they are on the device already."""
        return None


class NoUpdate(PendingUpdate):
    """The pending update of a model that has no optimizer."""


class UpdateInBackward(PendingUpdate, Protocol):
    """An optimizer that takes each unit's gradient as soon as it is final."""

    def step_unit(self, unit: Unit, gradient: Tensor, touched: set[str], norm: float) -> None:
        """`gradient` is on the device. `touched` names the tensors that have one in it, and `norm` is theirs."""
