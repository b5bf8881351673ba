"""Which units have their weights on the device."""

from collections.abc import Collection, Sequence

from torch import Tensor

from horizon.model.template import Template
from horizon.store import PendingUpdate, Store, Unit
from horizon.stream.streams import finished
from horizon.stream.transfers import Transfer, Transfers
from horizon.stream.transport import Transport


class Slots:
    """The units that have weights on the device in one step: from an upload's start until they are not needed next."""

    def __init__(
        self,
        template: Template,
        store: Store,
        transfers: Transfers,
        update: PendingUpdate,
        cached_units: frozenset[str],
        transport: Transport,
    ) -> None:
        self._template, self._store, self._transfers, self._update = template, store, transfers, update
        self._transport, self._cache = transport, store.device_cache
        self._cached = cached_units | {unit.name for unit in (template.resident, *self._cache.kept)}
        self._slots: dict[Unit, Transfer] = {}
        self._bound: dict[Unit, Tensor] = {}
        self._expanded: Unit | None = None
        """A packed unit is bound only until the next is, since its weights then take their full size."""
        self._updated_ahead: set[Unit] = set()
        """Units whose weights the device computed ahead. They are never cached, so they cannot drift from the store."""

    def stage(self, units: Sequence[Unit]) -> None:
        """Free the other uncached slots, then start uploading those of `units` that are not on the device, in order."""
        for unit in [unit for unit in self._slots if unit not in units]:
            if unit.name not in self._cached or unit in self._updated_ahead:
                self._release(unit)
        for unit in units:
            if unit not in self._slots and (weights := self._cache.ahead.pop(unit, None)) is not None:
                self._slots[unit] = Transfer(weights, finished())  # Filled by the compute stream: no wait.
                self._updated_ahead.add(unit)
            self._upload(unit)

    def stays(self, unit: Unit) -> bool:
        """Whether its weights will be where they are now until the step ends."""
        return unit.name in self._cached and unit not in self._updated_ahead and not unit.packed

    def keep(self, unit: Unit) -> None:
        """Keep the unit on the device until `take`, with the store's weights and not any that were computed ahead."""
        if unit in self._updated_ahead:
            self._release(unit)
        self._cached |= {unit.name}
        self._upload(unit)

    def take(self, unit: Unit) -> Tensor:
        self._unbind(unit)
        return self._transfers.receive(self._slots.pop(unit))

    def bind(self, unit: Unit) -> None:
        if self._expanded and self._expanded is not unit:
            self._unbind(self._expanded)
        if unit not in self._bound:
            self._bound[unit] = self._template.bind(unit, self._transfers.receive(self._slots[unit]))
        self._expanded = unit if unit.packed else None

    def buffer(self, unit: Unit) -> Tensor:
        """Where a bound unit is now, which need not be where it was during forward."""
        if unit not in self._bound:
            raise RuntimeError(f"backward needs the weights of {unit.name}, which are not bound")
        return self._bound[unit]

    def release_all(self, frozen_staying: Collection[str]) -> None:
        for unit in list(self._slots):
            if unit.name in frozen_staying and unit.weight_bytes > unit.gradient_bytes and unit not in self._cache.kept:
                self._cache.frozen[unit] = self.take(unit)
            else:
                self._release(unit)

    def _upload(self, unit: Unit) -> None:
        if unit in self._slots:
            return
        if unit in self._cache.kept:
            self._slots[unit] = Transfer(self._cache.kept[unit].weights, finished())
            return
        weights, update = self._store.unit_weights(unit), self._update.update_of(unit)
        if (buffer := self._cache.frozen.pop(unit, None)) is None:
            self._slots[unit] = self._transport.deliver(self._transfers, unit.name, weights, update)
        elif unit.trainable:
            self._slots[unit] = self._transfers.upload(unit.name, weights[: unit.gradient_bytes], update, buffer)
        else:
            self._slots[unit] = Transfer(buffer, finished())

    def _release(self, unit: Unit) -> None:
        self._unbind(unit)
        self._updated_ahead.discard(unit)
        slot = self._slots.pop(unit)
        if unit not in self._cache.kept:
            self._transfers.release(slot)

    def _unbind(self, unit: Unit) -> None:
        if unit in self._bound:
            self._template.check_unchanged(unit)
            self._template.unbind(unit)
            del self._bound[unit]
