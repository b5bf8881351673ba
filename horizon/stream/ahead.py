"""Bringing optimizer state to the device during a step's last backward pass. See Note [Updating ahead]."""

from collections import deque
from collections.abc import Sequence

import torch

from horizon.store import PendingUpdate, Store, Unit, UnitCopy
from horizon.stream.gradients import Gradients
from horizon.stream.slots import Slots
from horizon.stream.transfers import Transfer, Transfers

PIECE_ELEMENTS = 32 << 20
"""The size of one upload: it delays the next unit's weights by only milliseconds, and fits a freed activation."""


class StatePrefetch:
    """The uploads of optimizer state in one step, for the units whose new weights the device will compute."""

    def __init__(self, units: Sequence[Unit], store: Store, transfers: Transfers, update: PendingUpdate) -> None:
        self._store, self._transfers, self._update = store, transfers, update
        self.units = [*units[:1], *reversed(units[1:])]
        """In the order that the next step reuses them: first the embedding, for a tied head, then as in backward."""
        self._waiting = deque(
            (unit, slice(start, start + PIECE_ELEMENTS))
            for unit in self.units
            for start in range(0, unit.state_elements, PIECE_ELEMENTS)
        )
        self._total = len(self._waiting)
        self._uploads: dict[Unit, list[tuple[slice, dict[str, Transfer]]]] = {unit: [] for unit in self.units}

    def advance(self, share: float) -> None:
        """Start uploads until this share of the state is on its way."""
        while self._waiting and len(self._waiting) > self._total * (1 - share):
            unit, span = self._waiting.popleft()
            current = self._update.last_pass_of(unit)
            uploads = {
                kind: self._transfers.upload(f"{unit.name} {kind}", values[span].view(torch.uint8), current)
                for kind, values in self._store.unit_state(unit).items()
            }
            self._uploads[unit].append((span, uploads))

    def collect(self, slots: Slots, gradients: Gradients) -> dict[Unit, UnitCopy]:
        """Each unit's copy, safe to use once the compute stream has finished. Units with no gradient are left out."""
        self.advance(1)
        copies, kinds, receive = {}, self._store.layout.state_kinds, self._transfers.receive
        for unit, pieces in self._uploads.items():
            state = [
                (span, {k: receive(each).view(kinds[k].dtype) for k, each in piece.items()}) for span, piece in pieces
            ]
            if unit in gradients.kept:
                copies[unit] = UnitCopy(slots.take(unit), gradients.kept[unit], state)
        self._uploads.clear()
        return copies
