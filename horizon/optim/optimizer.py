"""The update of one store, from a step's gradient to weights that the next step can upload."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from horizon.errors import HorizonError
from horizon.optim import chunks, device
from horizon.optim.chunks import Chunk, GradientReader, Job
from horizon.optim.queue import UpdateQueue
from horizon.optim.rules import Hyperparameters, rule_for
from horizon.store import Entry, PendingUpdate, StepGradient, Store, Unit, UnitCopy

_HALF_APPLIED = "A step failed with half its update applied: resume from a checkpoint"


class Optimizer(PendingUpdate):
    """The CPU optimizer, which clips a step's gradient and applies it on `cores` threads while the next step runs.

        with optimizer.around_backward(hyperparameters):
            result = ...  # forward and backward
        optimizer.step(result, hyperparameters)

    The engine waits for one unit at a time. Anything else that reads or writes the store must call `wait` first.
    """

    def __init__(
        self,
        store: Store,
        cores: int,
        seed: int = 0,
        gradients: GradientReader | None = None,
        share: Iterable[tuple[Entry, int]] | None = None,
        cpus: Collection[int] = (),
    ) -> None:
        """`seed` is for stochastic rounding. `gradients` says where to read them, by default in the store.

        If other ranks update the rest, `share` has the tensor and first element of each chunk that this one does.
        Given `cpus`, the threads stay on those processors.
        """
        self._store, self._queue = store, UpdateQueue(store.layout.units, cores, cpus)
        self._two_passes = False
        self._rules = {entry: rule_for(store, entry, seed) for entry in store.layout.trainable}
        self._chunks: dict[Entry, list[Chunk]] = {entry: [] for entry in self._rules}
        for entry, start in chunks.all_chunks(store.layout) if share is None else share:
            self._chunks[entry].append(Chunk(store, gradients or GradientReader(), entry, start, self._rules[entry]))

    def set_passes(self, *, two_passes: bool) -> None:
        """Take the plan's choice, from the next step on. Both give the same bits. See Note [Two passes]."""
        self._two_passes = two_passes

    def around_backward(self, hyperparameters: Hyperparameters) -> AbstractContextManager[None]:
        """Wraps a training step's forward and backward. Only `OptimizerInBackward` has work to do there."""
        return nullcontext()

    def step(self, result: StepGradient, hyperparameters: Hyperparameters) -> bool:
        """Start the update and return at once. If the gradient is not finite, change nothing and return False.

        It takes the device buffers out of `result`, which would otherwise keep them through the next step.
        """
        held, copies, result.held, result.copies = result.held, result.copies, {}, {}
        if finite := math.isfinite(result.gradient_norm):
            self.submit(result.touched, result.gradient_norm, hyperparameters, held, copies)
        return finite

    def submit(
        self,
        touched: set[str],
        gradient_norm: float,
        hyperparameters: Hyperparameters,
        held: Mapping[Unit, Tensor] | None = None,
        copies: Mapping[Unit, tuple[UnitCopy, Tensor]] | None = None,
    ) -> None:
        """Wait for the last update, then queue that of the tensors in `touched`.

        Their gradients are in the store, or `held` on the device. The device updates the units in `copies`: see
        Note [Device cache].
        """
        self._queue.wait()
        copies, units, cache = copies or {}, self._store.layout.units, self._store.device_cache
        cache.ahead = {}
        coefficients = self._count_step(touched, hyperparameters, hyperparameters.clip_factor(gradient_norm))
        staying = {unit: copy for unit, (copy, _) in copies.items() if copy.stays}
        jobs = [
            Job(chunk, values, held[units[entry.unit_index]] if held else None)
            for entry, values in coefficients.items()
            if units[entry.unit_index] not in staying
            for chunk in self._chunks[entry]
        ]
        ahead = [unit.index for unit in copies if unit not in staying]
        try:
            self._queue.start(chunks.in_order(jobs, ahead, two_passes=self._two_passes))
            cache.kept.update(staying)
            for unit, (copy, gradient) in copies.items():
                device.update(unit, copy, gradient, coefficients)
                if not copy.stays:
                    cache.ahead[unit] = copy.weights
        except BaseException:
            if staying:
                self._queue.invalidate(HorizonError(_HALF_APPLIED))
            raise

    @property
    def half_applied(self) -> bool:
        """Whether a step failed after part of its update, so that the store can no longer be read."""
        return self._queue.invalidated

    def update_of(self, unit: Unit) -> Future[None] | None:
        return self._queue.done.get((unit.index, False))

    def last_pass_of(self, unit: Unit) -> Future[None] | None:
        return self._queue.done.get((unit.index, True)) or self.update_of(unit)

    def take_spans(self) -> list[tuple[str, str, float, float]]:
        """The passes that have finished since the last call, for a trace."""
        return [self._queue.spans.popleft() for _ in range(len(self._queue.spans))]

    def wait(self) -> None:
        """Return once the whole store is current. The caller may then change it, so no copy of it is kept."""
        self._queue.wait()
        self._store.device_cache.clear()

    def close(self) -> None:
        """Drop the jobs that have not begun and all that the device keeps, which may leave the store half updated."""
        self._store.device_cache.abandon()
        self._queue.close()

    def _count_step(self, touched: set[str], settings: Hyperparameters, clip: float) -> dict[Entry, np.ndarray]:
        """Advance each touched tensor's step count, and give its coefficients. Equal ones are one array."""
        shared = functools.cache(lambda compute, step, decays: compute(settings, clip, step, decays))
        steps, coefficients = self._store.steps, {}
        for entry, rule in self._rules.items():
            if (name := entry.spec.name) in touched:
                steps[name] += 1
                # Without weight decay all tensors share one array, and so one kernel where the GPU updates them.
                decays = entry.spec.decays and settings.weight_decay > 0
                coefficients[entry] = shared(rule.coefficients, steps[name], decays)
        return coefficients


class OptimizerInBackward(Optimizer):
    """An optimizer that updates each unit as soon as its gradient is final.

    It needs no room for a whole gradient on either the host or the device. It cannot clip, having no global norm.
    """

    _hyperparameters: Hyperparameters | None = None
    _begun = False

    @contextmanager
    def around_backward(self, hyperparameters: Hyperparameters) -> Iterator[None]:
        """A step that fails after its first update can be neither repeated nor saved."""
        self._hyperparameters, self._begun = hyperparameters, False
        try:
            yield
        except BaseException as error:
            if self._begun:
                self._queue.invalidate(HorizonError(_HALF_APPLIED))
                if isinstance(error, torch.OutOfMemoryError):
                    raise HorizonError(
                        "The GPU ran out of memory in a step that max_grad_norm: 0 had begun to apply: "
                        "resume from a checkpoint with a lower offload.gpu_memory"
                    ) from error
            raise

    def step_unit(self, unit: Unit, gradient: Tensor, touched: set[str], norm: float) -> None:
        """Queue one unit's update, once that of the unit before it is done."""
        assert self._hyperparameters is not None and not self._hyperparameters.max_gradient_norm
        if not math.isfinite(norm):
            raise HorizonError(
                f"The gradient of {unit.name} is not finite, and with max_grad_norm: 0 a step cannot be skipped: "
                "check the data, or resume from a checkpoint with clipping or a lower learning_rate"
            )
        self._begun = True
        self.submit(touched, norm, self._hyperparameters, {unit: gradient})

    def step(self, result: StepGradient, hyperparameters: Hyperparameters) -> bool:
        """Backward has queued every unit already."""
        return math.isfinite(result.gradient_norm)
