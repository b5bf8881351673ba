"""The forward and backward schedule: each unit is bound once a pass, and every micro-batch goes through it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from horizon.config import Offload
from horizon.data.batch import Batch
from horizon.model.head import HeadPass
from horizon.model.kernels import Policy
from horizon.model.losses import HeadLoss
from horizon.model.template import Template
from horizon.model.units import Site
from horizon.store import PendingUpdate, StepGradient, Store, Unit
from horizon.stream.copies import UnitCopies
from horizon.stream.disk_stash import DiskStash
from horizon.stream.graphs import Graph
from horizon.stream.schedule import MAX_WAVE_BATCHES, Schedule, Wave
from horizon.stream.slots import Slots
from horizon.stream.stash import Stash, StashedInput
from horizon.stream.streams import Streams
from horizon.stream.tasks import BackwardRequest, ForwardRequest, HeadRequest, Task
from horizon.stream.timeline import Span
from horizon.stream.transfers import Transfers
from horizon.stream.transport import Transport


@dataclass
class StepResult(StepGradient):
    """The result of one rank's pass over a step's micro-batches: its gradient, loss, metrics and timings."""

    batches: list[Batch]
    loss: float
    """The head's loss and any router loss, summed over the micro-batches."""
    metrics: dict[str, float]
    log_probabilities: list[Tensor]
    """For each micro-batch, on the device: see `HeadOutput`."""
    spans: list[Span]


@dataclass
class _Visit:
    """One stop of a wave at a site: the calls made there in forward, which backward goes through again."""

    site: Site
    unit: Unit
    calls: list[tuple[Task, Graph]] = field(default_factory=list)

    @property
    def stashed(self) -> list[StashedInput]:
        return [graph.stashed for _, graph in self.calls if graph.stashed]


class Engine:
    """The executor of schedules on one template and its store. It owns the streams and the micro-batches' threads."""

    def __init__(
        self, template: Template, store: Store, offload: Offload, new_transport: Callable[[Streams], Transport]
    ) -> None:
        self.template, self.store, device = template, store, template.device
        self.streams = Streams(device, synchronous=offload.synchronous)
        self.transport = new_transport(self.streams)
        self.update = PendingUpdate()
        disk_path = offload.disk_path if offload.activations == "disk" else None
        self.stash = DiskStash(device, disk_path) if disk_path else Stash(device)
        self.threads = ThreadPoolExecutor(MAX_WAVE_BATCHES, "horizon-batch")

    def execute(
        self,
        schedule: Schedule,
        loss: HeadLoss,
        seed: Sequence[int] = (),
        meanwhile: Callable[[], object] | None = None,
    ) -> StepResult:
        """Run the schedule forward, and backward too if gradients are on."""
        with self.transport.attempt():
            return _Execution(self, schedule, loss, seed).forward_backward_waves(meanwhile)

    def close(self) -> None:
        self.threads.shutdown()
        self.streams.close()
        self.stash.close()


def batch_seed(seed: Sequence[int], batch_index: int) -> int:
    """Dropout follows from the run's seed, the step and the micro-batch alone, so a resumed run replays it."""
    return int(np.random.SeedSequence([*seed, batch_index]).generate_state(1)[0])


class _Execution:
    """One execution of a schedule, with the slots, transfers and gradient sums that last as long as it does."""

    def __init__(self, engine: Engine, schedule: Schedule, loss: HeadLoss, seed: Sequence[int]) -> None:
        self.engine, self.schedule, self.loss, self.seed = engine, schedule, loss, seed
        self.template, self.streams, self.transport = engine.template, engine.streams, engine.transport
        self.train, self.transfers = torch.is_grad_enabled(), Transfers(self.streams)
        store, update = engine.store, engine.update
        store.device_cache.evict(schedule.kept_units, schedule.cached_units)
        found = frozenset(unit.name for unit in store.device_cache.frozen)
        self.frozen_staying = schedule.cached_units if schedule.keeps_frozen else found
        self.slots = Slots(self.template, store, self.transfers, update, schedule.cached_units, self.transport)
        self.gradients = self.transport.new_gradients(self.template, store, self.transfers, update)
        kept, ahead = (
            [self.template.units[name] for name in names if self.train]
            for names in (schedule.kept_units, schedule.ahead_units)
        )
        self.gradients.held_units.update(kept)
        self.copies = UnitCopies(kept, ahead, store, self.transfers, update)
        self.losses: list[Tensor] = []
        self.log_probabilities: dict[Task, Tensor] = {}
        self.tasks: list[Task] = []

    def forward_backward_waves(self, meanwhile: Callable[[], object] | None) -> StepResult:
        retraced: set[Unit] = set()
        with self._resident_unit():
            for wave in self.schedule.waves:
                visits = self._forward(wave)
                if self.train:
                    retraced = {visit.unit for visit in visits}
                    self._backward(visits, last_wave=wave is self.schedule.waves[-1])
            # The resident unit, and any that the last wave did not reach, such as a vision tower.
            for unit in self.template.units.values():
                if self.train and unit not in retraced:
                    self.gradients.drain(unit, final=True)
                    self.transfers.retire_drains()
            copies = self.copies.collect(self.slots, self.gradients)
            self.slots.release_all(self.frozen_staying)
            self.transfers.finish_drains()
            if meanwhile:
                meanwhile()
            self.streams.compute.finish()
        loss = float(torch.stack(self.losses).double().sum()) if self.losses else 0.0
        scores = [self.log_probabilities[task] for task in self.tasks]
        gradients, metrics, spans = self.gradients, self.loss.take_metrics(), self.streams.timeline.collect()
        gradient = gradients.norm(), gradients.touched, gradients.held, copies
        return StepResult(*gradient, self.schedule.batches, loss, metrics, scores, spans)

    @contextmanager
    def _resident_unit(self) -> Iterator[None]:
        """Bind the weights that are used between blocks, and collect their gradients. Clean up after a failure."""
        outer, self.template.gradient_sink = self.template.gradient_sink, self.gradients.add
        try:
            self.slots.stage([self.template.resident])
            self.slots.bind(self.template.resident)
            yield
        except BaseException:
            for task in self.tasks:
                task.cancel()
            self.streams.settle()
            self.streams.timeline.collect()
            self.loss.take_metrics()
            for unit in self.template.units.values():
                self.template.unbind(unit)
            raise
        finally:
            self.template.gradient_sink = outer

    def _forward(self, wave: Wave) -> list[_Visit]:
        self.engine.stash.reset()
        first = len(self.tasks)
        for batch in wave.batches:
            seed = batch_seed(self.seed, len(self.tasks) if batch.number is None else batch.number)
            self.tasks.append(Task(self.template, batch, seed, self.engine.threads, train=self.train))
        tasks, sites, visits = self.tasks[first:], self.template.sites, []
        for task in tasks:
            task.resume()
        # Micro-batches wait at different sites when only some have images. Serving the earliest site first lets those
        # that are behind catch up, so that each unit is still uploaded once.
        while True:
            waiting = [(sites.index(site), task) for task in tasks if (site := task.next_site)]
            if (index := self.transport.earliest([position for position, _ in waiting], len(sites))) is None:
                break
            visit = _Visit(sites[index], self.template.units[sites[index].unit_name])
            self._stage([*sites[index:], *(reversed(sites[1:-1]) if self.train else ())])
            self.slots.bind(visit.unit)
            policy, at_head = wave.policy_of(visit.site), visit.site.kind == "head"
            with self.streams.timeline.work("compute", f"forward {visit.site.name}"):
                for task in (task for position, task in waiting if position == index):
                    task.resume(self._apply_loss(task) if at_head else self._forward_call(task, visit, policy))
            self.transfers.retire_drains()
            visits.append(visit)
        retraced = self.transport.on_any_rank([bool(visit.calls) or visit.site.kind == "head" for visit in visits])
        return list(itertools.compress(visits, retraced))

    def _stage(self, sites: Sequence[Site]) -> None:
        """Double buffering: the unit that runs now, and the next one."""
        self.slots.stage([self.template.units[site.unit_name] for site in sites[:2]])

    def _forward_call(self, task: Task, visit: _Visit, policy: Policy) -> tuple[Graph, list[Tensor]]:
        assert isinstance(task.request, ForwardRequest)
        site, call = visit.site, task.request.call
        graph = Graph(call.inputs, self.template.trainable[site])
        if policy == "host" and self.train:
            hidden = next(tensor for tensor in graph.inputs if tensor.is_floating_point())
            graph.stashed = StashedInput(f"{site.name} input", hidden, self.transfers)
        call_site = functools.partial(self.template.call_site, site, policy, call)
        stays = self.slots.stays(visit.unit)
        with task.random_state():
            outputs = graph.forward(call_site, None if stays else functools.partial(self.slots.buffer, visit.unit))
        if any(graph.differentiable):
            visit.calls.append((task, graph))
            if graph.stashed:
                graph.stashed.leave(self.engine.stash)
        return graph, outputs

    def _apply_loss(self, task: Task) -> Tensor | None:
        """Apply the loss while the head is bound, and give the gradient of the head's input."""
        assert isinstance(task.request, HeadRequest)
        given = task.request.input
        head = HeadPass(self.template.head, given, self.schedule.head_tokens, self.gradients.accumulator)
        loss, self.log_probabilities[task], hidden_gradient = self.loss(head, task.batch)
        self.losses += [loss] if given.router_loss is None else [loss, given.router_loss.detach().float()]
        return hidden_gradient

    def _backward(self, visits: list[_Visit], *, last_wave: bool) -> None:
        drains, count = last_wave or not self.schedule.hold_gradients, len(visits)
        while visits:
            visit = visits.pop()
            # Only blocks are uploaded again: an embedding's backward needs the token ids, and not its weights.
            self._stage([v.site for v in [visit, *reversed(visits)] if v.site.kind == "block"])
            for stashed in [*visit.stashed, *(visits[-1].stashed if visits else ())]:
                stashed.prefetch()
            # A tied weight is visited twice, and its gradient is whole only after the earlier of the two.
            whole = drains and all(earlier.unit is not visit.unit for earlier in visits)
            if whole:
                self.gradients.prefetch(visit.unit)
            if last_wave:
                if whole and visit.unit in self.copies.units:
                    self.slots.keep(visit.unit)
                # The state's uploads are spread over backward, and have all begun one visit before its end. The last
                # visit is the embedding's, which is too short to overlap a copy.
                self.copies.advance(1 - (len(visits) - 1) / max(count - 1, 1))
            if visit.site.kind == "block":
                self.slots.bind(visit.unit)
                if whole:
                    self.gradients.let_wait(visit.unit, len(visit.calls))
            with self.streams.timeline.work("compute", f"backward {visit.site.name}"):
                for task, graph in visit.calls:
                    self._retrace(task, graph)
            if whole:
                self.gradients.drain(visit.unit, final=last_wave, keep=last_wave and visit.unit in self.copies.ahead)
            self.transfers.retire_drains()
        if any(task.request for task in self.tasks):
            raise RuntimeError("backward did not retrace the blocks in the reverse order of forward")

    def _retrace(self, task: Task, graph: Graph) -> None:
        # Autograd passes over a block whose output the loss does not use.
        if isinstance(task.request, BackwardRequest) and task.request.graph is graph:
            if graph.stashed:
                graph.stashed.bring_back()
            task.resume(graph.backward(task.request.output_gradients, self.gradients.add))
        if graph.stashed:
            graph.stashed.release()
