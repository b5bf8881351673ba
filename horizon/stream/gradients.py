"""Summing one step's gradients in fp32 on the device, and draining them a unit at a time.

Note [Final gradients]
The global norm must come from each unit's final gradient: after the last wave, and after every use of a tied weight.
The squares of partial gradients do not add up to the square of their sum.

Note [Adding at once]
Adding each bf16 gradient to the sum as it comes moves 10 bytes an element. If a block is about to drain and has only a
few micro-batches, its large gradients wait instead, and one fused kernel adds and rounds them, in the same order.
"""

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from horizon.schedule import MAX_WAITING_BATCHES
from horizon.store import Store, Unit
from horizon.stream.streams import Mark, Streams
from horizon.stream.transfers import Transfer, Transfers

if TYPE_CHECKING:
    from horizon.model.template import Template

LEAST_WAITING_ELEMENTS = 1 << 20
"""For a smaller tensor, calling compiled code costs more than it saves."""


class Gradients:
    def __init__(self, template: "Template", store: Store, streams: Streams, transfers: Transfers) -> None:
        self._names, self._store, self._streams, self._transfers = template.names, store, streams, transfers
        self._sums: dict[str, Tensor] = {}
        self._add_up = template.kernels.add_up
        self._may_wait: set[str] = set()
        self._waiting: dict[str, list[Tensor]] = defaultdict(list)
        self._partials: dict[Unit, Transfer] = {}
        self._drained: set[Unit] = set()
        self._norms: list[Tensor] = []
        self.final: set[Unit] = set()
        self.held: dict[Unit, Tensor] = {}
        """Rounded gradients that stay on the device, in a subclass that drains none."""
        self.kept: dict[Unit, Tensor] = {}
        """Copies of final gradients that were drained."""
        self.touched: set[str] = set()
        """The tensors whose gradient is in the store. The optimizer skips the others."""

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        name = self._names[parameter]
        if name in self._may_wait:
            self._waiting[name].append(gradient.reshape(-1))
        elif name in self._sums:
            self._sums[name].add_(gradient)
        else:
            self._sums[name] = gradient.to(torch.float32, copy=True)

    def accumulator(self, parameter: Tensor) -> Tensor:
        """The running sum, for a kernel that adds to it directly."""
        name = self._names[parameter]
        if name not in self._sums:
            self._sums[name] = torch.zeros(parameter.shape, dtype=torch.float32, device=parameter.device)
        return self._sums[name]

    def let_wait(self, unit: Unit, calls: int) -> None:
        """For a block that drains after these calls. See Note [Adding at once]."""
        if self._add_up and calls <= MAX_WAITING_BATCHES:
            self._may_wait = {e.spec.name for e in unit.trainable if e.spec.numel >= LEAST_WAITING_ELEMENTS}

    def prefetch(self, unit: Unit) -> None:
        """Start bringing back what an earlier wave drained."""
        if unit in self._drained and unit not in self._partials:
            self._partials[unit] = self._transfers.upload(f"{unit.name} gradient", self._store.unit_gradients(unit))

    def drain(self, unit: Unit, reader: Mark | None, *, final: bool, keep: bool = False) -> None:
        """Round the unit's sums once and send them to the store, after `reader`. See Note [Final gradients]."""
        if final:
            self.final.add(unit)
        self._may_wait = set()
        summed = [e for e in unit.trainable if e.spec.name in self._sums or e.spec.name in self._waiting]
        sums = {e: (self._sums.pop(e.spec.name, None), self._waiting.pop(e.spec.name, [])) for e in summed}
        earlier = [entry for entry in unit.trainable if entry.spec.name in self.touched]
        if not sums and not (final and earlier):
            return
        buffer = self._buffer_for(unit)
        self.touched.update(entry.spec.name for entry in sums)
        touched = [entry for entry in unit.trainable if entry.spec.name in self.touched]

        norms: list[Tensor] = []
        if keep:
            self.kept[unit] = torch.empty_like(buffer)

        def round_sums() -> None:
            while sums:
                entry, (total, waiting) = sums.popitem()
                self._round(entry.view(buffer), total, waiting, accumulate=entry in earlier)
            if final:
                norms.extend(torch.linalg.vector_norm(entry.view(buffer), dtype=torch.float32) for entry in touched)
                self._norms += norms
            if keep:
                self.kept[unit].copy_(buffer)

        self._streams.compute.submit(f"round {unit.name}", round_sums)
        self._send(unit, buffer, norms, reader)

    def _round(self, out: Tensor, total: Tensor | None, waiting: list[Tensor], *, accumulate: bool) -> None:
        if self._add_up and waiting:
            flat = out.view(-1)
            self._add_up(flat, *([] if total is None else [total.reshape(-1)]), *waiting, *[flat] * accumulate)
        elif total is not None:
            out.copy_(total.add_(out) if accumulate else total)

    def _buffer_for(self, unit: Unit) -> Tensor:
        """It holds the earlier waves' gradient, if there is one."""
        self.prefetch(unit)
        partial = self._partials.pop(unit, None)
        return self._transfers.receive(partial) if partial else self._transfers.allocate(unit.gradient_bytes)

    def _send(self, unit: Unit, buffer: Tensor, norms: list[Tensor], reader: Mark | None) -> None:
        """The compute stream is still filling `buffer` and, for a final gradient, `norms`."""
        self._transfers.drain(unit.name, buffer, self._store.unit_gradients(unit), reader)
        self._drained.add(unit)

    def norm(self) -> float:
        """The global norm. The compute stream must have settled."""
        return float(torch.linalg.vector_norm(torch.stack(self._norms).double())) if self._norms else 0.0
