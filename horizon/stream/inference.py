"""Many short passes without gradients, one batch each, with some units staying on the device between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from horizon.model.calls import Call
from horizon.model.units import Site
from horizon.store import PendingUpdate, Unit
from horizon.stream.engine import Engine
from horizon.stream.slots import Slots
from horizon.stream.transfers import Transfers
from horizon.stream.transport import Transport

CallSite = Callable[[Site, tuple[Any, ...], dict[str, Any]], Any]
"""Runs an embedding or a block, whose unit is bound, on these arguments."""


class Inference:
    """Passes through an engine's template and slots. One batch needs no threads, so the model runs on the caller's.

    The next two units that are not resident are always on their way, even from the end of one pass into the next.
    """

    def __init__(self, engine: Engine, units: Sequence[Unit], resident_units: frozenset[str]) -> None:
        self.template, self._streams = engine.template, engine.streams
        self._resident = [self.template.resident, *(unit for unit in units if unit.name in resident_units)]
        self._streamed = [unit for unit in units if unit.name not in resident_units]
        # Not the engine's transport: ranks make different numbers of passes, so each uploads whole units by itself.
        transfers = Transfers(self._streams)
        self._slots = Slots(self.template, engine.store, transfers, PendingUpdate(), resident_units, Transport())
        self._staged_at = {site: self._next_streamed(site) for site in self.template.sites}
        timeline = self._streams.timeline
        self._traced, timeline.traces_work = timeline.traces_work, False

    @property
    def streams_weights(self) -> bool:
        return bool(self._streamed)

    def start_uploads(self) -> None:
        self._slots.stage(self._resident)
        for unit in self._resident:
            self._slots.bind(unit)

    def last_logits(self, inputs: dict[str, Any], call_site: CallSite) -> Tensor:
        """Run the model's own forward, and give the logits that follow each row's last token: [rows, vocabulary]."""

        def serve(site: Site, call: Call) -> Any:
            self._bind(site)
            return call.finish(call.invoke(functools.partial(call_site, site), call.inputs))

        hidden, probe = self.template.forward_to_head(inputs, serve)
        self._bind(self.template.sites[-1])
        head = self.template.head.linear
        return probe.replay(nn.functional.linear(hidden[:, -1], head.weight, head.bias)[None])[0]

    def forget_waits(self) -> None:
        """Drop the timeline's spans, which belong to no training step. The compute stream must be idle."""
        self._streams.timeline.collect()

    def close(self) -> None:
        """Free every slot, whether or not a pass failed."""
        self._streams.settle()
        self.forget_waits()
        self._streams.timeline.traces_work = self._traced
        for unit in self.template.units.values():
            self.template.unbind(unit)
        del self._slots

    def _bind(self, site: Site) -> None:
        self._slots.stage(self._staged_at[site])
        self._slots.bind(self.template.units[site.unit_name])

    def _next_streamed(self, site: Site) -> list[Unit]:
        sites, units = self.template.sites, self.template.units
        index = sites.index(site)
        ahead = dict.fromkeys(units[each.unit_name] for each in (*sites[index:], *sites[:index]))
        return [unit for unit in ahead if unit in self._streamed][:2]
