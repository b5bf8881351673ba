"""How weights reach the device and gradients leave it. horizon/dp has the transport of several ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from horizon.model.template import Template
from horizon.store import Store
from horizon.stream.gradients import Gradients
from horizon.stream.pending import PendingUpdate
from horizon.stream.streams import Mark, Streams
from horizon.stream.transfers import Transfer, Transfers


class Transport:
    """The transport of one rank, which uploads whole units and drains their gradients to the store."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wraps a step. If the device runs out of memory on one rank, the step raises that error on all."""
        yield

    def earliest(self, positions: Sequence[int], sites: int) -> int | None:
        """The first site at which a micro-batch of any rank waits."""
        return min(positions, default=None)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Each flag's logical or over the ranks."""
        return flags

    def deliver(self, transfers: Transfers, label: str, weights: Tensor, update: Mark | None) -> Transfer:
        """Start bringing a unit's weights to the device, once `update` has written them."""
        return transfers.upload(label, weights, update)

    def gradients(
        self, template: Template, store: Store, streams: Streams, transfers: Transfers, update: PendingUpdate
    ) -> Gradients:
        """What sums one step's gradients and sends them on."""
        return Gradients(template, store, streams, transfers)
