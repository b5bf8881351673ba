"""Bringing optimizer state to the device during a step's last backward pass. See Note [Device cache]."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from horizon.store import PendingUpdate, Store, Unit, UnitCopy
from horizon.stream.gradients import Gradients
from horizon.stream.slots import Slots
from horizon.stream.transfers import Transfer, Transfers

PIECE_ELEMENTS = 32 << 20
"""The size of one upload: it delays the next unit's weights by only milliseconds, and fits a freed activation."""


class UnitCopies:
    """The copies of the units that the device updates after one step, and the uploads of those that it lacks."""

    def __init__(
        self, kept: Sequence[Unit], ahead: Sequence[Unit], store: Store, transfers: Transfers, update: PendingUpdate
    ) -> None:
        self._store, self._transfers, self._update = store, transfers, update
        self.ahead = [*ahead[:1], *reversed(ahead[1:])]
        """In the order that the next step reuses them: first the embedding, for a tied head, then as in backward."""
        self.units = [*kept, *self.ahead]
        self._kept = dict(store.device_cache.kept)
        """As the step found them. A user's code may wait for the store in the middle of it, which empties the cache."""
        self._uploads: dict[Unit, list[tuple[slice, dict[str, Transfer]]]] = {
            unit: [] for unit in self.units if unit not in self._kept
        }
        self._waiting = deque(
            (unit, slice(start, start + PIECE_ELEMENTS))
            for unit in self._uploads
            for start in range(0, unit.state_elements, PIECE_ELEMENTS)
        )
        self._total = len(self._waiting)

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

    def collect(self, slots: Slots, gradients: Gradients) -> dict[Unit, tuple[UnitCopy, Tensor]]:
        """Each unit's copy and gradient, safe to use once the compute stream has finished, if it has a gradient."""
        self.advance(1)
        found = {}
        for unit in self.units:
            state = [(span, self._receive(piece)) for span, piece in self._uploads.pop(unit, ())]
            gradient = (gradients.copies if unit in self.ahead else gradients.held).pop(unit, None)
            if gradient is not None:
                found[unit] = self._kept.get(unit) or self._new_copy(unit, slots, state), gradient
        return found

    def _receive(self, piece: dict[str, Transfer]) -> dict[str, Tensor]:
        kinds = self._store.layout.state_kinds
        return {kind: self._transfers.receive(each).view(kinds[kind].dtype) for kind, each in piece.items()}

    def _new_copy(self, unit: Unit, slots: Slots, state: list[tuple[slice, dict[str, Tensor]]]) -> UnitCopy:
        slots.keep(unit)  # The last wave may not have reached it.
        weights, trained = slots.take(unit), slice(unit.gradient_bytes)
        if unit in self.ahead:
            return UnitCopy(weights, state)
        in_store = self._store.unit_state(unit)
        homes = [(in_store[kind][span], part) for span, piece in state for kind, part in piece.items()]
        return UnitCopy(weights, state, [(self._store.unit_weights(unit)[trained], weights[trained]), *homes])
