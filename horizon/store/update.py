"""What the engine and the optimizer, which do not import each other, know of each other."""

from concurrent.futures import Future
from dataclasses import dataclass

from torch import Tensor

from horizon.store.device_cache import UnitCopy
from horizon.store.layout import Unit


@dataclass
class StepGradient:
    """A step's gradient, as the engine hands it to the optimizer."""

    gradient_norm: float
    touched: set[str]
    """The tensors that got a gradient, which is now in the store."""
    held: dict[Unit, Tensor]
    """The gradients that are on the device instead."""
    copies: dict[Unit, tuple[UnitCopy, Tensor]]
    """The units that the device updates, each with its gradient there. See Note [Device cache]."""


class PendingUpdate:
    """The optimizer as the engine sees it: the previous step's update, which runs beside this step.

    This class stands for no optimizer at all. A future of None means that there is nothing to wait for.
    """

    def update_of(self, unit: Unit) -> Future[None] | None:
        """Resolves once the unit's weights in the store are current, or raises what stopped the update."""

    def last_pass_of(self, unit: Unit) -> Future[None] | None:
        """Resolves once its state is current too, and its gradient has been read for the last time."""

    def step_unit(self, unit: Unit, gradient: Tensor, touched: set[str], norm: float) -> None:
        """Update one unit during backward, from its final `gradient` on the device. `norm` is that of `touched`."""
        raise NotImplementedError
