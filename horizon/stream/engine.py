"""The forward and backward schedule: each unit is bound once a pass, and every micro-batch goes through it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from horizon.batch import Batch
from horizon.schedule import MAX_WAVE_BATCHES, Policy, Schedule, Wave
from horizon.store import Store, Unit, UnitCopy
from horizon.stream.ahead import StatePrefetch
from horizon.stream.disk_stash import DiskStash
from horizon.stream.graphs import Graph
from horizon.stream.pending import PendingUpdate
from horizon.stream.slots import Slots
from horizon.stream.stash import Stash, StashedInput
from horizon.stream.streams import Streams
from horizon.stream.tasks import BackwardRequest, ForwardRequest, HeadRequest, Task
from horizon.stream.timeline import Span
from horizon.stream.transfers import Transfers
from horizon.stream.transport import Transport

if TYPE_CHECKING:
    from horizon.model.template import Template
    from horizon.model.units import Site

Objective = float | Callable[[Tensor, Batch], Tensor]
"""A micro-batch's share of the loss: a weight on each target's negative log-probability, or any function of the
log-probabilities. Those are [rows, length], aligned with the labels, and zero where there is no target."""


@dataclass
class StepResult:
    loss: float
    """The objective and any router loss, summed over the micro-batches."""
    gradient_norm: float
    touched: set[str]
    """The tensors that got a gradient, which is now in the store."""
    log_probabilities: list[Tensor]
    """For each micro-batch, on the device, as an `Objective` receives them."""
    spans: list[Span]
    held: dict[Unit, Tensor] = field(default_factory=dict)
    """The gradients that are on the device instead."""
    copies: dict[Unit, UnitCopy] = field(default_factory=dict)
    """For the schedule's `ahead_units`."""


@dataclass
class _Visit:
    """The calls that were served while a unit was bound, which backward retraces."""

    site: "Site"
    unit: Unit
    calls: list[tuple[Task, Graph]] = field(default_factory=list)

    @property
    def stashed(self) -> list[StashedInput]:
        return [graph.stashed for _, graph in self.calls if graph.stashed]


class Engine:
    def __init__(
        self,
        template: "Template",
        store: Store,
        streams: Streams,
        update: PendingUpdate,
        transport: Transport,
    ) -> None:
        self.template, self.store, self.streams, self.update, self.transport = (
            template,
            store,
            streams,
            update,
            transport,
        )
        self.stash: Stash | DiskStash = Stash(streams.device)
        self.threads = ThreadPoolExecutor(MAX_WAVE_BATCHES, "horizon-batch")

    def run(
        self,
        schedule: Schedule,
        objective: Objective,
        *,
        train: bool,
        seed: Sequence[int] = (0,),
        meanwhile: Callable[[], object] = lambda: None,
    ) -> StepResult:
        """One step's forward pass and, if `train`, its backward. It changes no weights, so it can be tried again.

        `meanwhile` is called once all kernels are launched, while the device is still working through them.
        """
        self.template.set_training(train)
        self.template.prepare(schedule)
        with torch.set_grad_enabled(train), torch.autograd.set_multithreading_enabled(False), self.transport.attempt():
            return _Step(self, schedule, objective, train, seed).run(meanwhile)

    def close(self) -> None:
        self.threads.shutdown()
        self.streams.close()
        self.stash.close()


def batch_seed(seed: Sequence[int], batch_index: int) -> int:
    """Dropout follows from the run's seed, the step and the micro-batch alone, so a resumed run replays it."""
    return int(np.random.SeedSequence([*seed, batch_index]).generate_state(1)[0])


class _Step:
    def __init__(self, engine: Engine, schedule: Schedule, objective: Objective, train: bool, seed: Sequence[int]):
        self.engine, self.schedule, self.objective, self.train, self.seed = engine, schedule, objective, train, seed
        self.template, self.streams, self.transport = engine.template, engine.streams, engine.transport
        self.transfers = Transfers(self.streams)
        self.slots = Slots(
            self.template, engine.store, self.transfers, engine.update, schedule.cached_units, self.transport
        )
        self.gradients = self.transport.gradients(
            self.template, engine.store, self.streams, self.transfers, engine.update
        )
        ahead = [self.template.units[name] for name in schedule.ahead_units]
        self.ahead = StatePrefetch(ahead, engine.store, self.transfers, engine.update)
        self.losses: list[Tensor] = []
        self.log_probabilities: dict[Task, Tensor] = {}
        self.tasks: list[Task] = []

    def run(self, meanwhile: Callable[[], object]) -> StepResult:
        with self._resident_unit():
            for wave in self.schedule.waves:
                visits = self._forward(wave)
                if self.train:
                    self._backward(visits, last_wave=wave is self.schedule.waves[-1])
            # The resident unit, and any that the last wave did not reach, such as a vision tower.
            for unit in self.template.units.values():
                if self.train and unit not in self.gradients.final:
                    self._drain(unit, final=True)
                    self.transfers.retire_drains()
            copies = self.ahead.collect(self.slots, self.gradients)
            self.slots.release_all()
            self.transfers.finish_drains()
            meanwhile()
            self.streams.timeline.read()
            self.streams.compute.finish()
        loss = float(torch.stack(self.losses).double().sum()) if self.losses else 0.0
        scores = [self.log_probabilities[task] for task in self.tasks]
        gradients, spans = self.gradients, self.streams.timeline.collect()
        return StepResult(loss, gradients.norm(), gradients.touched, scores, spans, gradients.held, copies)

    @contextmanager
    def _resident_unit(self) -> Iterator[None]:
        """Bind what the code between blocks uses, collect its gradients, and leave nothing behind after a failure."""
        outer, self.template.gradient_sink = self.template.gradient_sink, self.gradients.add
        try:
            self.slots.stage([self.template.resident])
            self.slots.bind(self.template.resident)
            yield
        except BaseException:
            for task in self.tasks:
                task.cancel()
            self.streams.settle()
            self.streams.timeline.clear()
            for unit in self.template.units.values():
                self.template.unbind(unit)
            raise
        finally:
            self.template.gradient_sink = outer

    def _forward(self, wave: Wave) -> list[_Visit]:
        self.engine.stash.reset()
        first, numbers = len(self.tasks), self.schedule.batch_numbers
        for batch in wave.batches:
            seed = batch_seed(self.seed, numbers[len(self.tasks)] if numbers else len(self.tasks))
            self.tasks.append(Task(self.template, batch, seed, self.engine.threads, train=self.train))
        tasks, sites, visits = self.tasks[first:], self.template.sites, []
        for task in tasks:
            task.resume()
        # Micro-batches can part ways, when only some have images. Serving the earliest site first lets them meet again.
        while True:
            waiting = [(sites.index(site), task) for task in tasks if (site := task.next_site)]
            if (index := self.transport.earliest([position for position, _ in waiting], len(sites))) is None:
                break
            visit = _Visit(sites[index], self.template.units[sites[index].unit_name])
            self._stage([*sites[index:], *(reversed(sites[1:-1]) if self.train else ())])
            self.slots.bind(visit.unit)
            policy = wave.policies.get(visit.site.name, "recompute") if visit.site.kind == "block" else "keep"
            with self.streams.timeline.work("compute", f"forward {visit.site.name}"):
                for task in (task for position, task in waiting if position == index):
                    task.resume(self._score(task) if visit.site.kind == "head" else self._call(task, visit, policy))
            self.transfers.retire_drains()
            visits.append(visit)
        retraced = self.transport.on_any_rank([bool(visit.calls) or visit.site.kind == "head" for visit in visits])
        return list(itertools.compress(visits, retraced))

    def _stage(self, sites: Sequence["Site"]) -> None:
        """Double buffering: the unit that runs now, and the next one."""
        self.slots.stage([self.template.units[site.unit_name] for site in sites[:2]])

    def _call(self, task: Task, visit: _Visit, policy: Policy) -> tuple[Graph, list[Tensor]]:
        assert isinstance(task.request, ForwardRequest)
        site, call = visit.site, task.request.call
        graph = Graph(call.inputs, self.template.trainable[site])
        if policy == "host" and self.train:
            hidden = next(tensor for tensor in graph.inputs if tensor.is_floating_point())
            graph.stashed = StashedInput(f"{site.name} input", hidden, self.transfers)
        run = functools.partial(self.template.run, site, policy, call)
        stays = visit.unit.name in self.schedule.cached_units and visit.unit not in self.ahead.units
        with task.random_state():
            outputs = graph.forward(run, None if stays else functools.partial(self.slots.buffer, visit.unit))
        if any(graph.differentiable):
            visit.calls.append((task, graph))
            if graph.stashed:
                graph.stashed.leave(self.engine.stash)
        return graph, outputs

    def _score(self, task: Task) -> Tensor | None:
        """Run the head both ways while it is bound, and give the gradient of its input."""
        assert isinstance(task.request, HeadRequest)
        head, given, objective = self.template.head, task.request.input, self.objective
        operands = given.hidden.detach(), given.probe, given.targets, self.schedule.head_tokens

        def spread(scores: Tensor) -> Tensor:
            shape = task.batch.labels.shape
            return scores.new_zeros(shape.numel()).index_put((given.targets.positions + 1,), scores).view(shape)

        # A custom loss needs the log-probabilities before their weights are known, which costs one more product.
        if callable(objective) or not self.train:
            scores = head.forward(*operands).requires_grad_(self.train)
        if callable(objective):
            loss = objective(spread(scores), task.batch)
        gradient = None
        if self.train:
            if callable(objective):
                weights = torch.autograd.grad(loss, scores)[0].contiguous()
            else:
                weights = torch.full(given.targets.tokens.shape, -objective, device=self.streams.device)
            scores, gradient = head.backward(*operands, weights, self.gradients.accumulator)
        self.losses.append(loss.detach().float() if callable(objective) else scores.sum() * -objective)
        if given.router_loss is not None:
            self.losses.append(given.router_loss.detach().float())
        self.log_probabilities[task] = spread(scores)
        return gradient

    def _backward(self, visits: list[_Visit], *, last_wave: bool) -> None:
        drains, count = last_wave or not self.schedule.hold_gradients, len(visits)
        while visits:
            visit = visits.pop()
            # An embedding's backward needs only the token ids.
            self._stage([v.site for v in [visit, *reversed(visits)] if v.site.kind == "block"])
            for stashed in [*visit.stashed, *(visits[-1].stashed if visits else ())]:
                stashed.prefetch()
            # A tied weight is visited twice, and its gradient is whole only after the earlier of the two.
            whole = drains and all(earlier.unit is not visit.unit for earlier in visits)
            if whole:
                self.gradients.prefetch(visit.unit)
            if last_wave:
                if whole and visit.unit in self.ahead.units:
                    self.slots.keep(visit.unit)
                # A visit early, because the last is the embedding's, which is too short to hide anything.
                self.ahead.advance(1 - (len(visits) - 1) / max(count - 1, 1))
            if visit.site.kind == "block":
                self.slots.bind(visit.unit)
                if whole:
                    self.gradients.let_wait(visit.unit, len(visit.calls))
            with self.streams.timeline.work("compute", f"backward {visit.site.name}"):
                for task, graph in visit.calls:
                    self._retrace(task, graph)
            if whole:
                self._drain(visit.unit, final=last_wave, keep=last_wave and visit.unit in self.ahead.units)
            self.transfers.retire_drains()
        if any(task.request for task in self.tasks):
            raise RuntimeError("backward did not retrace the blocks in the reverse order of forward")

    def _drain(self, unit: Unit, *, final: bool, keep: bool = False) -> None:
        self.gradients.drain(unit, self.engine.update.last_pass_of(unit), final=final, keep=keep)

    def _retrace(self, task: Task, graph: Graph) -> None:
        # Autograd passes over a block whose output the loss does not use.
        if isinstance(task.request, BackwardRequest) and task.request.graph is graph:
            if graph.stashed:
                graph.stashed.bring_back()
            task.resume(graph.backward(task.request.output_gradients, self.gradients.add))
        if graph.stashed:
            graph.stashed.release()
