"""How weights reach the device and gradients leave it. horizon/dp has the transport of several ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from horizon.stream.gradients import Gradients
from horizon.stream.streams import Mark
from horizon.stream.transfers import Transfer, Transfers


class Transport:
    """The transport of one rank, which uploads whole units and has no other rank to agree with."""

    def __init__(self, new_gradients: Callable[..., Gradients] = Gradients) -> None:
        """`new_gradients` takes the arguments of `Gradients`, once a step, and so chooses where gradients go."""
        self.new_gradients = new_gradients

    def attempt(self) -> AbstractContextManager[None]:
        """Wraps a step. If the device runs out of memory on one rank, the step raises that error on all."""
        return nullcontext()

    def earliest(self, positions: Sequence[int], sites: int) -> int | None:
        """The first site at which a micro-batch of any rank waits."""
        return min(positions, default=None)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Each flag's logical or over the ranks."""
        return flags

    def deliver(self, transfers: Transfers, label: str, weights: Tensor, update: Mark | None) -> Transfer:
        """Start bringing a unit's weights to the device, once `update` has written them."""
        return transfers.upload(label, weights, update)
