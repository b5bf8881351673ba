"""Summing one step's gradients in fp32 on the device, and draining them a unit at a time.

Note [Final gradients]
The global norm must come from each unit's final gradient: after the last wave, and after every use of a tied weight.
The squares of partial gradients do not add up to the square of their sum.

Note [Adding at once]
Adding each bf16 gradient to the sum as it comes moves 10 bytes an element. If a block is about to drain and has only a
few micro-batches, its large gradients wait instead, and one fused kernel adds and rounds them, in the same order.
"""

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from horizon.model.template import Template
from horizon.store import PendingUpdate, Store, Unit
from horizon.store.layout import views
from horizon.store.machine import can_compile
from horizon.stream.schedule import MAX_WAITING_BATCHES
from horizon.stream.transfers import Transfer, Transfers

LEAST_WAITING_ELEMENTS = 1 << 20
"""For a smaller tensor, launching that kernel costs more than it saves."""


@functools.cache
def fused_sum(device: torch.device) -> Callable[[Tensor, Tensor | None, list[Tensor], bool], None] | None:
    """The kernel of Note [Adding at once], where Triton can run."""
    if device.type != "cuda" or not can_compile():
        return None
    from horizon.stream.gpu_sum import add_up  # Triton comes only with CUDA builds of torch.

    return add_up


class Gradients:
    """One step's gradient sums on the device, from the first term until they are rounded and sent to the store."""

    def __init__(self, template: Template, store: Store, transfers: Transfers, update: PendingUpdate) -> None:
        self._names, self._store, self._transfers, self._update = template.names, store, transfers, update
        self._sums: dict[str, Tensor] = {}
        self._add_up = fused_sum(template.device)
        self._may_wait: set[str] = set()
        self._waiting: dict[str, list[Tensor]] = defaultdict(list)
        self._partials: dict[Unit, Transfer] = {}
        self._drained: set[Unit] = set()
        self._norms: list[Tensor] = []
        self.held: dict[Unit, Tensor] = {}
        """Rounded gradients that stay on the device."""
        self.held_units: set[Unit] = set()
        """The units whose gradients do. They are rounded just as on their way to the store, to the same bits."""
        self.copies: dict[Unit, Tensor] = {}
        """Copies of final gradients that were drained."""
        self.touched: set[str] = set()
        """The tensors whose gradient is in the store. The optimizer skips the others."""

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        name = self._names[parameter]
        if name in self._may_wait:
            self._waiting[name].append(gradient)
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
        """Put off adding the gradients of a block that drains after `calls` calls. See Note [Adding at once]."""
        names = {entry.spec.name for entry in unit.trainable}
        if calls == 1 and unit not in self._drained and names.isdisjoint(self._sums):
            self._may_wait = names  # Each has one term, which needs no sum at all.
        elif self._add_up and calls <= MAX_WAITING_BATCHES:
            self._may_wait = {e.spec.name for e in unit.trainable if e.spec.numel >= LEAST_WAITING_ELEMENTS}

    def prefetch(self, unit: Unit) -> None:
        """Start uploading the partial gradient that an earlier wave drained."""
        if unit in self._drained and unit not in self._partials:
            self._partials[unit] = self._transfers.upload(f"{unit.name} gradient", self._store.unit_gradients(unit))

    def drain(self, unit: Unit, *, final: bool, keep: bool = False) -> None:
        """Round the unit's sums once and send them on. `keep` leaves one in `copies`. See Note [Final gradients]."""
        self._may_wait = set()
        summed = [e for e in unit.trainable if e.spec.name in self._sums or e.spec.name in self._waiting]
        sums = {e: (self._sums.pop(e.spec.name, None), self._waiting.pop(e.spec.name, [])) for e in summed}
        earlier = {entry for entry in unit.trainable if entry.spec.name in self.touched}
        if not sums and not (final and earlier):
            return
        buffer = self._buffer_for(unit)
        self.touched.update(entry.spec.name for entry in sums)
        touched = [entry for entry in unit.trainable if entry.spec.name in self.touched]

        norms: list[Tensor] = []
        if keep:
            self.copies[unit] = torch.empty_like(buffer)

        def round_sums() -> None:
            outs = dict(zip(touched, views(touched, buffer), strict=True))
            casts = defaultdict(list)
            while sums:
                entry, (total, waiting) = sums.popitem()
                if (rounded := self._sum(outs[entry], total, waiting, accumulate=entry in earlier)) is not None:
                    casts[entry.spec.dtype, rounded.dtype].append((outs[entry], rounded))
            while casts:  # One launch for each pair of dtypes.
                torch._foreach_copy_(*zip(*casts.popitem()[1], strict=True))  # type: ignore[arg-type]
            if final:
                norms.extend(torch._foreach_norm(list(outs.values()), dtype=torch.float32))
                self._norms += norms
            if keep:
                self.copies[unit].copy_(buffer)

        self._transfers.streams.compute.submit(f"round {unit.name}", round_sums)
        self._send(unit, buffer, norms, final=final)

    def _sum(self, out: Tensor, total: Tensor | None, waiting: list[Tensor], *, accumulate: bool) -> Tensor | None:
        """Add up one tensor's gradient. Gives the sum to copy to `out`, or None if the fused kernel wrote it there."""
        if total is None and len(waiting) == 1 and not accumulate:
            return waiting[0]
        if waiting and self._add_up:
            flat_total = None if total is None else total.reshape(-1)
            self._add_up(out.view(-1), flat_total, [term.reshape(-1) for term in waiting], accumulate)
            return None
        for term in waiting:
            total = term.to(torch.float32, copy=True) if total is None else total.add_(term)
        assert total is not None
        return total.add_(out) if accumulate else total

    def _buffer_for(self, unit: Unit) -> Tensor:
        """A device buffer for the unit's rounded gradient. It holds the earlier waves' gradient, if there is one."""
        if unit in self.held:
            return self.held.pop(unit)
        self.prefetch(unit)
        partial = self._partials.pop(unit, None)
        return self._transfers.receive(partial) if partial else self._transfers.allocate(unit.gradient_bytes)

    def _send(self, unit: Unit, buffer: Tensor, norms: list[Tensor], *, final: bool) -> None:
        """Pass the rounded gradient on. The compute stream is still filling `buffer` and, if `final`, `norms`."""
        if unit in self.held_units:
            self.held[unit] = buffer
            return
        self._transfers.drain(unit.name, buffer, self._store.unit_gradients(unit), self._update.last_pass_of(unit))
        self._drained.add(unit)

    def norm(self) -> float:
        """The global norm. The compute stream must have settled."""
        return float(torch.linalg.vector_norm(torch.stack(self._norms).double())) if self._norms else 0.0


class HeldGradients(Gradients):
    """Gradients that all stay on the device until their update, for a store that has no room for them."""

    def __init__(self, template: Template, store: Store, transfers: Transfers, update: PendingUpdate) -> None:
        super().__init__(template, store, transfers, update)
        self.held_units.update(store.layout.units)


class InBackwardGradients(HeldGradients):
    """Gradients that are held between waves, and go to an `OptimizerInBackward` as soon as they are final."""

    def _send(self, unit: Unit, buffer: Tensor, norms: list[Tensor], *, final: bool) -> None:
        if not final:
            return super()._send(unit, buffer, norms, final=final)
        names, buffers = {entry.spec.name for entry in unit.trainable} & self.touched, [buffer]

        def hand_over() -> None:
            # Reading the norm also waits for the device to finish the gradient.
            norm = float(torch.linalg.vector_norm(torch.stack(norms).cpu().double()))
            self._update.step_unit(unit, buffers.pop(), names, norm)

        # Counted as a drain, so backward waits if the updates fall behind. That bounds the gradients on the device.
        done = self._transfers.streams.drain.submit(unit.name, hand_over, self._transfers.streams.compute.mark())
        self._transfers.hold(Transfer(buffer, done))
