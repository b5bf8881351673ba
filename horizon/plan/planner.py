"""The search for the fastest plan that fits, and each step's schedule under it."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from horizon.config.arguments import sampled_share
from horizon.data.batch import Batch
from horizon.model.blueprint import Blueprint
from horizon.model.kernels import Policy
from horizon.plan.forward import ForwardPlanner
from horizon.plan.hardware import Hardware
from horizon.plan.memory import GradientPlace, MemoryModel, Plan, WaveShape
from horizon.plan.storage import Storage
from horizon.plan.teacher import TeacherPlanner
from horizon.plan.timing import OnDevice, StepTime, TimeModel
from horizon.plan.workload import Mix, Workload
from horizon.store.machine import can_compile
from horizon.stream.schedule import MAX_WAVE_BATCHES, Schedule, Wave, into_waves

_MLP_TILE_TOKENS = 8192
MOST_ROUNDED_WAVES = 16
"""A sum that is rounded to bf16 after each wave drifts with the root of their number: by about 0.5% at this many."""
_FLAT_BATCH_FACTOR = 4
_SMALL_SHARE = 0.04
"""If the largest chunk of logits takes less of the budget than this, smaller ones are not worth the search."""
_STASH_PENALTY = 1.005
"""Inputs on the host cost no time, but they take its memory, so they lose a near tie."""
_HOST_GRADIENTS_PENALTY = 1.05
"""Without clipping the host need not hold the gradient, and does so only for a gain of at least this much."""
_KEPT_BONUS = 1.01
"""Units that the GPU keeps do not depend on how busy the host is, so they win a near tie."""
_AHEAD_SHARES = (0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1.0)
"""Of the parameters that are not kept."""
_KEPT_TENTHS = range(1, 11)
"""Of what may be kept."""
_LADDER: tuple[Policy, ...] = ("host", "recompute", "attention", "products", "keep")
"""Each rung holds more on the device and repeats less work than the one before."""


@dataclass(frozen=True)
class Estimate:
    """What a plan is predicted to take."""

    device_bytes: int
    host_bytes: int
    time: StepTime
    disk_bytes: int = 0


class Planner:
    """Searches the plans for one model on one machine, by the models of their memory and their time."""

    def __init__(
        self,
        blueprint: Blueprint,
        hardware: Hardware,
        *,
        compiled: bool = True,
        gpu_state: Literal["auto"] | None = None,
    ) -> None:
        """`gpu_state` overrides the setting of that name, to see what it would gain."""
        self.blueprint, self.hardware, self.fused = blueprint, hardware, blueprint.fused and compiled
        lacks_kernels, layout = blueprint.lacks_kernels, blueprint.layout
        # The plain code that stands in for a kernel leaves the compiled graph, and its block is then recomputed whole.
        costs = replace(blueprint.costs, separable=False) if self.fused and lacks_kernels else blueprint.costs
        self.costs, self.layout = costs, layout
        self.clips = bool(blueprint.args.max_grad_norm)
        self.storage = Storage(layout, hardware, clips=self.clips)
        samples = sampled_share(blueprint.args) == 1
        self.hides_update = hardware.on_gpu and not samples
        """Whether the next forward runs beside the update."""
        # Its kernel needs Triton. With several ranks, none has a whole gradient.
        has_triton = hardware.card is not None or can_compile()
        self._updates_ahead = self.hides_update and has_triton and not hardware.shares_store
        # Ranks deliver a unit together, so none may have it already.
        self.keeps_frozen = layout.weight_bytes > layout.gradient_bytes and not hardware.shares_store
        self._stash_on_disk = blueprint.args.offload.activations == "disk"
        activations = "host" if self._stash_on_disk else blueprint.args.offload.activations
        element_bytes, fused, fp8 = 2 if blueprint.bf16 else 4, self.fused, blueprint.args.fp8
        teacher = blueprint.teacher
        self.teacher = TeacherPlanner(teacher, hardware, element_bytes=element_bytes, fused=fused) if teacher else None
        beside = self.teacher.memory if self.teacher else None
        machine = {"on_gpu": hardware.on_gpu, "lacks_kernels": lacks_kernels}
        self.memory = MemoryModel(costs, layout, element_bytes=element_bytes, fused=fused, teacher=beside, **machine)
        self.gpu_state = limit = gpu_state or blueprint.args.offload.gpu_state
        can_keep = limit and not (samples or hardware.shares_store) and (has_triton or not hardware.on_gpu)
        limit_bytes = 0 if not can_keep else limit if isinstance(limit, int) else math.inf
        self.most_kept = bisect.bisect_right(self.memory.copies_bytes, limit_bytes) - 1
        """How many units `offload.gpu_state` allows to stay on the device."""
        self.forward = ForwardPlanner(self.memory, on_gpu=hardware.on_gpu)
        self.time = TimeModel(costs, layout, hardware, element_bytes, fp8=fp8, fused=fused)
        # Only compiled code is sure not to overwrite a matmul's output. With adapters they can outweigh all the rest.
        empty, memory = WaveShape(0, 0, 0), self.memory
        lighter = all(memory.saved_bytes(b, "products", empty) < memory.kept_bytes(b, empty) for b in costs.text_blocks)
        possible = {"attention": costs.selective(fused), "products": costs.selective(fused) and fused and lighter}
        automatic = [policy for policy in _LADDER if possible.get(policy, True)]
        self._ladder = automatic if activations == "auto" else [policy for policy in _LADDER if policy == activations]
        self._wave_estimate = functools.cache(self._estimate_wave)
        self._filled = functools.lru_cache(4096)(self._fill)

    @property
    def budget_bytes(self) -> int:
        if self.hardware.device_bytes is not None:
            return self.hardware.device_bytes
        # A power of two, so that small changes in what is free do not change the plan.
        host_bytes = self.hardware.host_bytes
        spare_bytes = max(host_bytes - self.storage.whole_bytes, (host_bytes - self.storage.least_bytes) // 2, 1)
        return 1 << spare_bytes.bit_length() - 1

    def search(self, workload: Workload, budget_bytes: int | None = None, placed: Plan | None = None) -> Plan:
        """The fastest plan that fits. If none does, the one that comes nearest. It keeps the store of `placed`."""
        rank = functools.partial(self._rank, workload)
        plans = list(self._candidates(workload, budget_bytes or self.budget_bytes))
        moved = (plan.placed_as(placed) for plan in plans) if placed else self._placed(plans, "host", workload)
        ranked = sorted(self._valid(moved, workload), key=rank)
        best = ranked[0]
        if not placed and (not self.clips or best.disk_state_bytes or not self.fits(best, workload)):
            others = (plan for place in self.storage.other_places for plan in self._placed(plans, place, workload))
            other = min([best, *others], key=rank)
            best = other if not self.clips or self.fits(other, workload) else best
        return self.with_best_update(best, workload, ranked, pinned=not placed or placed.updates_on_device)

    def with_best_update(self, best: Plan, workload: Workload, ranked: Sequence[Plan], *, pinned: bool) -> Plan:
        """`best`, or one of `ranked`, with the update shared out between the CPU and the device.

        The device can take a share only if the state is `pinned`, or still can be.
        """
        rank, most_kept = functools.partial(self._rank, workload), self.most_kept * pinned
        # The best of each kind. The first wave's forward hides the update, and a large last one hides the uploads.
        leaders = {
            (plan.first_wave_tokens, plan.wave_tokens == plan.first_wave_tokens, plan.hold_gradients): plan
            for plan in reversed(ranked)
            if plan.all_in_memory and not self.hardware.shares_store
        }.values()
        ahead = pinned and self._updates_ahead
        plans = [best, *self._overlapped(leaders if best.all_in_memory else (), ahead=ahead)]
        for count in sorted({-(-most_kept * tenths // 10) for tenths in _KEPT_TENTHS} - {0}):
            keeping = (replace(plan, kept_units=count) for plan in leaders)
            # Writing back takes many steps' time, so only a rare step may need it.
            steady = [each for each in keeping if self.waves(each, workload, workload.high_step)[0].kept_units == count]
            nearest = sorted(steady, key=rank)[:2]
            plans += [*nearest, *self._overlapped(nearest, ahead=ahead)]
        best = min(plans, key=rank)
        if self.keeps_frozen and self.hardware.on_gpu:
            best = min(best, replace(best, frozen_first=True), key=rank)
        return replace(best, policies=self._needed_policies(best, workload)) if self.fused else best

    def _rank(self, workload: Workload, plan: Plan) -> tuple[float, ...]:
        estimate = self.estimate(plan, workload)
        device_excess = max(0, estimate.device_bytes - plan.usable_bytes)
        host_excess = max(0, estimate.host_bytes - self.hardware.host_bytes)
        stashes = estimate.host_bytes > self._steady_host_bytes(plan, workload)
        avoidable = plan.gradients == "host" and not self.clips and not plan.kept_units
        penalty = _STASH_PENALTY**stashes * _HOST_GRADIENTS_PENALTY**avoidable
        penalty /= _KEPT_BONUS ** (plan.kept_units / max(self.most_kept, 1))
        # The CPU back end gains nothing by keeping state, and does it because it was asked to.
        asked = 0 if self.hardware.on_gpu else -plan.kept_units
        return device_excess, host_excess, asked, estimate.time.total * penalty, plan.hold_gradients

    def _needed_policies(self, plan: Plan, workload: Workload) -> tuple[Policy, ...]:
        """Those of the median step, and the lowest that any step needs."""

        def used(step_tokens: int) -> set[Policy]:
            own, waves = self.waves(plan, workload, step_tokens)
            return {policy for shape, _ in waves for policy in self.policies(own, shape)}

        largest = {policy for tokens in self._largest_steps(plan, workload) for policy in used(tokens)}
        needed = used(workload.usual_steps[len(workload.usual_steps) // 2])
        needed.update([policy for policy in _LADDER if policy in largest][:1])
        # These two share a graph.
        return tuple(p for p in self._ladder if p in needed or (p == "recompute" and "host" in needed))

    def _overlapped(self, plans: Iterable[Plan], *, ahead: bool) -> Iterator[Plan]:
        """Ways to shorten each plan's wait for the CPU's update."""
        for plan in plans if self.hides_update else ():
            candidates = self.memory.ahead_candidates(plan.kept_units)
            if totals := list(itertools.accumulate(unit.gradient_bytes for unit in candidates)):
                counts = {0} | {bisect.bisect_left(totals, share * totals[-1]) + 1 for share in _AHEAD_SHARES if ahead}
                for count, two_passes in itertools.product(sorted(counts), (False, True)):
                    yield replace(plan, ahead_units=count, two_passes=two_passes)

    def _placed(self, plans: Sequence[Plan], gradients: GradientPlace, workload: Workload) -> Iterator[Plan]:
        def spilled(plan: Plan) -> Plan:
            estimate = self.estimate(plan, workload)
            spill_bytes = self.storage.spill_bytes(plan, estimate.host_bytes, estimate.disk_bytes)
            return replace(plan, disk_state_bytes=spill_bytes)

        placed = (replace(plan, gradients=gradients) for plan in plans)
        return self._valid(map(spilled, placed) if self.hardware.disk_bytes else placed, workload)

    def _valid(self, plans: Iterable[Plan], workload: Workload) -> Iterator[Plan]:
        for plan in plans:
            # Between waves, a gradient that is not held waits in bf16, and a ring has no place for it.
            partial = plan.first_wave_tokens < workload.step_tokens and not plan.hold_gradients
            later_waves = (workload.high_step - plan.first_wave_tokens) / plan.wave_tokens
            drifts = self.blueprint.bf16 and later_waves >= MOST_ROUNDED_WAVES
            if not (partial and (plan.gradients == "ring" or drifts)):
                yield plan

    def allows(self, plan: Plan, workload: Workload) -> bool:
        """Whether a plan recorded by an earlier run suits this machine and these settings."""
        valid = (self._updates_ahead or not plan.ahead_units) and any(self._valid([plan], workload))
        valid &= plan.kept_units <= self.most_kept
        return valid and set(plan.policies) <= set(self._ladder) and self.fits(plan, workload)

    def estimate(self, plan: Plan, workload: Workload) -> Estimate:
        """The memory of the largest step, and the mean time of the usual ones."""
        largest = [self._estimate_step(plan, workload, tokens) for tokens in self._largest_steps(plan, workload)]
        usual = [self._estimate_step(plan, workload, tokens).time for tokens in workload.usual_steps]
        return Estimate(
            max(step.device_bytes for step in largest),
            max(step.host_bytes for step in largest),
            sum(usual, StepTime()) * (1 / len(usual)),
            max(step.disk_bytes for step in largest),
        )

    def _largest_steps(self, plan: Plan, workload: Workload) -> set[int]:
        """A full wave that is also the last makes room to update ahead, so it may need more than a larger step."""
        return {workload.step_tokens, min(plan.first_wave_tokens if workload.mix else 1 << 62, workload.step_tokens)}

    def waves(self, plan: Plan, workload: Workload, step_tokens: int) -> tuple[Plan, list[tuple[WaveShape, float]]]:
        """The plan as it applies to a step of this size, and each kind of wave with how many there are of it."""
        first = min(plan.first_wave_tokens, step_tokens)
        later = step_tokens - first
        others = min(plan.wave_tokens, later)
        # Each with its size, whether it is the first and the last, and its count.
        waves = [(first, True, not later, 1.0)]
        if later:
            waves += [(others, False, False, later / others - 1), (others, False, True, 1.0)]
        shapes = [
            (replace(WaveShape.planned(workload, tokens, plan.batch_tokens), first=is_first, last=is_last), count)
            for tokens, is_first, is_last, count in waves
            if count
        ]
        # A wave's cost does not depend on the sizes of the others, so many plans share each estimate.
        holds = plan.hold_gradients and bool(later)
        common = replace(plan, first_wave_tokens=0, wave_tokens=0, disk_state_bytes=0, hold_gradients=holds)
        return self._with_room(common, [shape for shape, _ in shapes]), shapes

    def _with_room(self, plan: Plan, shapes: Sequence[WaveShape]) -> Plan:
        """The plan with as many of its kept units as these waves leave room for."""
        while plan.kept_units and any(self._filled(plan, shape)[1] > plan.usable_bytes for shape in shapes):
            plan = replace(plan, kept_units=plan.kept_units * 3 // 4)
        return plan

    def _estimate_step(self, plan: Plan, workload: Workload, step_tokens: int) -> Estimate:
        device_bytes, stash_bytes, time = 0, 0, StepTime()
        common, waves = self.waves(plan, workload, step_tokens)
        for shape, count in waves:
            wave = self._wave_estimate(common, shape, workload.mix)
            device_bytes, stash_bytes = max(device_bytes, wave.device_bytes), max(stash_bytes, wave.host_bytes)
            time += wave.time * count
        # A step that generates writes the kept units back first, and uploads them again.
        round_trip = 2 * self.memory.copies_bytes[common.kept_units] / self.hardware.link_bytes_per_second
        time += StepTime(transfer_wait=sampled_share(self.blueprint.args) * round_trip)
        first_share = waves[0][0].tokens / step_tokens
        host_bytes, disk_bytes = self._steady_host_bytes(plan, workload), plan.disk_state_bytes
        if disk_bytes:
            hiding = time.compute * first_share * (2 / 3 if plan.gradients == "ring" else 1 / 3)
            time = replace(time, update_wait=max(time.update_wait, self.time.update_wait(plan, hiding)))
        if self.teacher:
            time = self.teacher.added_to(time, workload, step_tokens, plan.budget_bytes - self._held_bytes(plan))
        if self._stash_on_disk:
            moving = 2 * stash_bytes / first_share / self.hardware.disk_bytes_per_second
            time = replace(time, transfer_wait=max(time.transfer_wait, moving - time.compute))
            return Estimate(device_bytes, host_bytes, time, disk_bytes + stash_bytes)
        return Estimate(device_bytes, host_bytes + stash_bytes, time, disk_bytes)

    def _steady_host_bytes(self, plan: Plan, workload: Workload) -> int:
        """All but the blocks' inputs."""
        states_bytes = self.teacher.host_bytes(workload.step_tokens) if self.teacher else 0
        return self.storage.host_bytes(plan.gradients, plan.disk_state_bytes) + states_bytes

    def _held_bytes(self, plan: Plan) -> int:
        """On the device between steps, without any frozen weights."""
        return self.memory.copies_bytes[plan.kept_units] + sum(unit.weight_bytes for unit in self.memory.ahead_of(plan))

    def _estimate_wave(self, plan: Plan, shape: WaveShape, mix: Mix | None) -> Estimate:
        # Only the last wave makes room to update ahead, and the update's passes take none.
        policies, device_bytes = self._filled(
            replace(plan, ahead_units=plan.ahead_units * shape.last, two_passes=False), shape
        )
        kept, spare_bytes = frozenset(self.memory.kept_of(plan)), plan.usable_bytes - device_bytes
        frozen = self.memory.cached_units(spare_bytes, kept) if plan.frozen_first else ()
        time = self.time.wave(plan, shape, policies, OnDevice(self.memory.ahead_of(plan), kept, frozen), mix)
        return Estimate(device_bytes, self.memory.stash_bytes(policies, shape), time)

    def peak_bytes(self, plan: Plan, workload: Workload) -> int:
        """On the device, with the weights that spare memory caches."""
        needed_bytes = self.estimate(plan, workload).device_bytes
        cached = self.memory.cached_units(plan.usable_bytes - needed_bytes, self.memory.kept_of(plan))
        one_wave = plan.first_wave_tokens >= workload.high_step
        peak_bytes = needed_bytes + self.memory.cache_bytes(cached, self.memory.ahead_of(plan) if one_wave else ())
        if not self.teacher:
            return peak_bytes
        held_bytes = self._held_bytes(plan)
        return max(peak_bytes, held_bytes + self.teacher.peak_bytes(workload, plan.budget_bytes - held_bytes))

    def schedule(self, plan: Plan, batches: Sequence[Batch], *, least_waves: int = 0) -> Schedule:
        one_wave = plan.gradients == "ring" and not plan.hold_gradients  # however its padding turns out
        groups = into_waves(batches, math.inf if one_wave else plan.first_wave_tokens, plan.wave_tokens)
        count = max(len(groups), least_waves)
        shapes = [WaveShape.of(group, first=not index, last=index + 1 == count) for index, group in enumerate(groups)]
        plan = self._with_room(replace(plan, hold_gradients=plan.hold_gradients and count > 1), shapes)
        waves, spare_bytes = [], plan.usable_bytes
        for group, shape in zip(groups, shapes, strict=True):
            policies, device_bytes = self._filled(plan, shape)
            spare_bytes = min(spare_bytes, plan.usable_bytes - device_bytes)
            waves.append(Wave(group, {b.name: policy for b, policy in zip(self.costs.blocks, policies, strict=True)}))
        waves += [Wave([]) for _ in range(least_waves - len(waves))]
        kept = self.memory.kept_of(plan)
        return Schedule(
            waves,
            self.memory.cached_units(spare_bytes, kept),
            plan.hold_gradients,
            plan.head_tokens,
            plan.mlp_tokens,
            ahead_units=[unit.name for unit in self.memory.ahead_of(plan)],
            kept_units=[unit.name for unit in kept],
            keeps_frozen=self.keeps_frozen,
        )

    def policies(self, plan: Plan, shape: WaveShape) -> list[Policy]:
        return self._filled(plan, shape)[0]

    def _fill(self, plan: Plan, shape: WaveShape) -> tuple[list[Policy], int]:
        """Raise the blocks a rung at a time while the wave fits, from the last, which backward frees first."""
        count = len(self.costs.blocks)
        # Tiled blocks are compiled in parts, which keep nothing selectively.
        whole = not (plan.mlp_tokens and self.fused) or len(self._ladder) == 1
        ladder = [rung for rung in plan.policies or self._ladder if whole or rung not in ("attention", "products")]
        steps = [(ladder[0], ladder[0], 0)]
        steps += [(*pair, raised) for pair in itertools.pairwise(ladder) for raised in range(1, count + 1)]
        # Between waves nothing hides an embedding's upload, so caching it is worth more than the last rung.
        uploaded = set(self.memory.tables).difference(self.memory.kept_of(plan))
        reserved_bytes = sum(unit.weight_bytes for unit in uploaded) * (not (shape.first and shape.last))
        if plan.frozen_first:
            # Never at the price of sending inputs to the host.
            least = self.memory.device_bytes(plan, shape, [next((r for r in ladder if r != "host"), "host")] * count)
            weights_bytes = self.layout.weight_bytes - sum(unit.weight_bytes for unit in self.memory.kept_of(plan))
            reserved_bytes = max(0, min(weights_bytes, plan.usable_bytes - least))

        def at(step: int) -> list[Policy]:
            lower, higher, raised = steps[step]
            return [lower] * (count - raised) + [higher] * raised

        def fits(step: int) -> bool:
            return self.memory.device_bytes(plan, shape, at(step)) + reserved_bytes <= plan.usable_bytes

        best = len(steps) - 1 - bisect.bisect_left(range(len(steps) - 1, 0, -1), True, key=fits)
        if (device_bytes := self.memory.device_bytes(plan, shape, at(best))) > plan.usable_bytes and plan.policies:
            # A collator or a stream gave a larger batch than was planned for. Compiling again is better than failing.
            return self._fill(replace(plan, policies=()), shape)
        return at(best), device_bytes

    def _candidates(self, workload: Workload, budget_bytes: int) -> Iterator[Plan]:
        step, row, mix = workload.step_tokens, workload.row_tokens, workload.mix
        largest, head_sizes = (16384, [4096, 1024, 256]) if self.hardware.on_gpu else (2048, [256])
        logits_factor = (1 if self.fused else 5) * (3 if self.teacher else 1)
        if 4 * head_sizes[0] * self.costs.vocabulary * logits_factor < _SMALL_SHARE * budget_bytes:
            del head_sizes[1:]
        least = workload.fixed_batch_tokens or min(step, row * workload.sides)
        high = min(step, max(workload.high_step, least))
        # Rows of unequal length cannot be cut evenly, and a whole step in one batch needs no sum of gradients.
        # Each batch writes the whole gradient of the experts, of which a token reaches only a few.
        larger = [_FLAT_BATCH_FACTOR * largest] if mix else []
        if any(block.expert_flops for block in self.costs.blocks) and self.hardware.on_gpu:
            larger = [2 * largest, _FLAT_BATCH_FACTOR * largest]
        limits = [largest >> halvings for halvings in range(6)] + larger
        fixed = workload.fixed_batch_tokens and not workload.joins_batches
        sizes = {least} if fixed else {min(high, max(least, limit)) for limit in limits}
        for batch, head in itertools.product(sorted(sizes, reverse=True), head_sizes):
            most = min(-(-high // batch), MAX_WAVE_BATCHES)
            waves = sorted({min(most, 1 << doublings) * batch for doublings in range(most.bit_length() + 1)})[::-1]
            waves = [min(wave, high) for wave in waves] if mix else waves
            pairs = [pair for pair in itertools.combinations_with_replacement(waves, 2) if pair[0] < step]
            layouts = [(waves[0], waves[0], False), *((*pair, hold) for pair in pairs for hold in (False, True))]
            if mix and not self.clips:
                layouts.append((step, step, False))  # A ring needs the largest step in one wave, or held gradients.
            tiles = (None, _MLP_TILE_TOKENS) if batch > 2 * _MLP_TILE_TOKENS and row > _MLP_TILE_TOKENS else (None,)
            for (first, later, hold), tile in itertools.product(dict.fromkeys(layouts), tiles):
                yield Plan(budget_bytes, batch, first, later, hold, head, tile)

    def fits(self, plan: Plan, workload: Workload) -> bool:
        estimate = self.estimate(plan, workload)
        on_host = estimate.host_bytes <= self.hardware.host_bytes and estimate.disk_bytes <= self.hardware.disk_bytes
        return on_host and estimate.device_bytes <= plan.usable_bytes
