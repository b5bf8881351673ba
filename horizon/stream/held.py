"""Gradients that stay on the device until their update, for a store that has no room for them.

They are rounded just as on their way to the store, so the results are the same to the bit.
"""

from typing import cast

import torch
from torch import Tensor

from horizon.model.template import Template
from horizon.store import Store, Unit
from horizon.stream.gradients import Gradients
from horizon.stream.pending import PendingUpdate, UpdateInBackward
from horizon.stream.streams import Mark, Streams
from horizon.stream.transfers import Transfer, Transfers
from horizon.stream.transport import Transport


class HeldTransport(Transport):
    """A transport that leaves the whole gradient on the device, in the step's result."""

    def gradients(
        self, template: Template, store: Store, streams: Streams, transfers: Transfers, update: PendingUpdate
    ) -> Gradients:
        return _HeldGradients(template, store, streams, transfers)


class InBackwardTransport(Transport):
    """A transport that hands each unit's final gradient to the optimizer, which must be an `UpdateInBackward`."""

    def gradients(
        self, template: Template, store: Store, streams: Streams, transfers: Transfers, update: PendingUpdate
    ) -> Gradients:
        return _AppliedGradients(template, store, streams, transfers, cast(UpdateInBackward, update))


class _HeldGradients(Gradients):
    """Gradients that are rounded into `held` instead of being drained."""

    def _buffer_for(self, unit: Unit) -> Tensor:
        return self.held.pop(unit) if unit in self.held else self._transfers.allocate(unit.gradient_bytes)

    def _send(self, unit: Unit, buffer: Tensor, norms: list[Tensor], reader: Mark | None) -> None:
        self.held[unit] = buffer


class _AppliedGradients(_HeldGradients):
    """Gradients that are held between waves, and go to the optimizer once they are final."""

    def __init__(
        self, template: Template, store: Store, streams: Streams, transfers: Transfers, optimizer: UpdateInBackward
    ) -> None:
        super().__init__(template, store, streams, transfers)
        self._optimizer = optimizer

    def _send(self, unit: Unit, buffer: Tensor, norms: list[Tensor], reader: Mark | None) -> None:
        if unit not in self.final:
            return super()._send(unit, buffer, norms, reader)
        names, buffers = {entry.spec.name for entry in unit.trainable} & self.touched, [buffer]

        def hand_over() -> None:
            # Reading the norm also waits for the device to finish the gradient.
            norm = float(torch.linalg.vector_norm(torch.stack(norms).cpu().double()))
            self._optimizer.step_unit(unit, buffers.pop(), names, norm)

        # Counted as a drain, so backward waits if the updates fall behind. That bounds the gradients on the device.
        done = self._streams.drain.submit(unit.name, hand_over, self._streams.compute.mark())
        self._transfers.hold(Transfer(buffer, done))
