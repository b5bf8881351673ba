"""The search for the fastest plan that fits, and each step's schedule under it."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from horizon.batch import Batch
from horizon.errors import UsageError
from horizon.plan.hardware import Hardware
from horizon.plan.memory import USABLE_SHARE, GradientPlace, MemoryModel, Plan, WaveShape
from horizon.plan.refusal import explain
from horizon.plan.storage import Storage
from horizon.plan.timing import StepTime, TimeModel
from horizon.schedule import MAX_WAVE_BATCHES, Policy, Schedule, Wave
from horizon.store import Layout

if TYPE_CHECKING:
    from horizon.model.costs import ModelCosts

_MLP_TILE_TOKENS = 8192
_STASH_PENALTY = 1.005
"""Inputs on the host cost no time, but they take its memory, so they lose a near tie."""
_HOST_GRADIENTS_PENALTY = 1.05
"""Without clipping the host need not hold the gradient, and does so only for a gain of at least this much."""
_AHEAD_SHARES = (0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1.0)
"""Of the parameters."""
_LADDER: tuple[Policy, ...] = ("host", "recompute", "attention", "products", "keep")
"""Each rung holds more on the device and repeats less work than the one before."""


@dataclass(frozen=True)
class Workload:
    """The largest step that the run can meet, in tokens."""

    step_tokens: int
    row_tokens: int
    fixed_batch_tokens: int | None = None
    """Set when the user's micro-batches must be kept as they are."""
    sides: int = 1
    """The documents, of up to `row_tokens` each, that cannot be parted: two for a preference pair."""


@dataclass(frozen=True)
class Estimate:
    device_bytes: int
    host_bytes: int
    time: StepTime
    disk_bytes: int = 0


class Planner:
    def __init__(
        self,
        costs: "ModelCosts",
        layout: Layout,
        hardware: Hardware,
        *,
        bf16: bool,
        fused: bool,
        activations: str = "auto",
        fp8: bool = False,
        clips: bool = True,
    ) -> None:
        self.costs, self.layout, self.hardware = costs, layout, hardware
        # Its kernel needs the compiler. With several ranks, none has a whole gradient.
        self._updates_ahead = hardware.on_gpu and fused and not hardware.shares_store
        self.clips, self.storage = clips, Storage(layout, hardware, clips=clips)
        self.options = {"bf16": bf16, "fused": fused, "activations": activations, "fp8": fp8}
        self._stash_on_disk = activations == "disk"
        activations = "host" if self._stash_on_disk else activations
        element_bytes = 2 if bf16 else 4
        self.memory = MemoryModel(costs, layout, element_bytes=element_bytes, fused=fused, on_gpu=hardware.on_gpu)
        self.time = TimeModel(costs, layout, hardware, element_bytes, fp8)
        # Only compiled code is sure to leave a product's output as it is. Adapters can make them outweigh the rest.
        lighter = all(self.memory.saved_bytes(b, "products", 0) < self.memory.kept_bytes(b, 0) for b in costs.blocks)
        possible = {"attention": costs.selective, "products": costs.selective and fused and lighter}
        automatic = [policy for policy in _LADDER if possible.get(policy, True)]
        self._ladder = automatic if activations == "auto" else [policy for policy in _LADDER if policy == activations]
        self._wave_estimate = functools.cache(self._estimate_wave)
        self._filled = functools.lru_cache(4096)(self._fill)

    def variant(self, layout: Layout, hardware: Hardware, clips: bool) -> "Planner":
        return Planner(self.costs, layout, hardware, clips=clips, **self.options)  # type: ignore[arg-type]

    @property
    def budget_bytes(self) -> int:
        if self.hardware.device_bytes is not None:
            return self.hardware.device_bytes
        # A power of two, so that small changes in what is free do not change the plan.
        host_bytes = self.hardware.host_bytes
        spare_bytes = max(host_bytes - self.storage.whole_bytes, (host_bytes - self.storage.least_bytes) // 2, 1)
        return 1 << spare_bytes.bit_length() - 1

    def choose(self, workload: Workload, budget_bytes: int | None = None, placed: Plan | None = None) -> Plan:
        """The plan with the shortest predicted step, or a refusal that says what is missing."""
        plan = self.search(workload, budget_bytes, placed)
        if refusal := self.refusal(plan, workload):
            raise refusal
        return plan

    def search(self, workload: Workload, budget_bytes: int | None = None, placed: Plan | None = None) -> Plan:
        """The fastest plan that fits. If none does, the one that comes nearest. It keeps the store of `placed`."""

        def rank(plan: Plan) -> tuple[float, ...]:
            estimate = self.estimate(plan, workload)
            device_excess = max(0, estimate.device_bytes - plan.usable_bytes)
            host_excess = max(0, estimate.host_bytes - self.hardware.host_bytes)
            stashes = estimate.host_bytes > self.storage.host_bytes(plan.gradients, plan.disk_state_bytes)
            avoidable = plan.gradients == "host" and not self.clips
            penalty = _STASH_PENALTY**stashes * _HOST_GRADIENTS_PENALTY**avoidable
            return device_excess, host_excess, estimate.time.total * penalty

        plans = list(self._candidates(workload, budget_bytes or self.budget_bytes))
        if placed:
            ranked = sorted(self._valid((plan.placed_as(placed) for plan in plans), workload), key=rank)
            return min(self._overlapped(ranked[0], ranked, ahead=bool(placed.ahead_units)), key=rank)
        ranked = sorted(self._placed(plans, "host", workload), key=rank)
        best = ranked[0]
        if not self.clips or best.disk_state_bytes or not self.fits(best, self.estimate(best, workload)):
            others = (plan for place in self.storage.other_places for plan in self._placed(plans, place, workload))
            other = min([best, *others], key=rank)
            best = other if not self.clips or self.fits(other, self.estimate(other, workload)) else best
        return min(self._overlapped(best, ranked, ahead=self._updates_ahead), key=rank)

    def _overlapped(self, best: Plan, ranked: Sequence[Plan], *, ahead: bool) -> Iterator[Plan]:
        """`best`, and ways to shorten its wait for the update. A shorter wait may favour other waves."""
        yield best
        candidates = self.memory.ahead_candidates
        if not (self.hardware.on_gpu and candidates and best.all_in_memory) or self.hardware.shares_store:
            return
        totals = list(itertools.accumulate(unit.gradient_bytes for unit in candidates))
        counts = {0} | {bisect.bisect_left(totals, share * totals[-1]) + 1 for share in _AHEAD_SHARES if ahead}
        # The best of each kind. The first wave's forward hides the update, and a large last one hides the uploads.
        leaders = {
            (plan.first_wave_tokens, plan.wave_tokens == plan.first_wave_tokens, plan.hold_gradients): plan
            for plan in reversed(ranked)
            if plan.all_in_memory
        }
        for plan, count, two_passes in itertools.product(leaders.values(), sorted(counts), (False, True)):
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
            # A ring has no place for partial gradients.
            partial = plan.first_wave_tokens < workload.step_tokens and not plan.hold_gradients
            if not (partial and plan.gradients == "ring"):
                yield plan

    def refusal(self, plan: Plan, workload: Workload) -> UsageError | None:
        return None if self.fits(plan, self.estimate(plan, workload)) else UsageError(explain(self, plan, workload))

    def still_fits(self, plan: Plan, workload: Workload) -> bool:
        """Whether a plan recorded by an earlier run suits this machine and these settings."""
        allowed = (self._updates_ahead or not plan.ahead_units) and any(self._valid([plan], workload))
        estimate = self.estimate(plan, workload)
        return allowed and estimate.device_bytes <= USABLE_SHARE * self.budget_bytes and self.fits(plan, estimate)

    def estimate(self, plan: Plan, workload: Workload) -> Estimate:
        first = min(plan.first_wave_tokens, workload.step_tokens)
        later = workload.step_tokens - first
        device_bytes, stash_bytes, time = 0, 0, StepTime()
        others = min(plan.wave_tokens, later)
        # Each with its size, whether it is the first and the last, and how many there are of it.
        waves = [(first, True, not later, 1.0)]
        if later:
            waves += [(others, False, False, later / others - 1), (others, False, True, 1.0)]
        # A wave's cost does not depend on the sizes of the others, so many plans share each estimate.
        common = replace(plan, first_wave_tokens=0, wave_tokens=0, disk_state_bytes=0)
        for tokens, is_first, is_last, count in waves:
            shape = WaveShape(tokens, min(plan.batch_tokens, tokens), workload.row_tokens, is_first, is_last)
            if count:
                wave = self._wave_estimate(common, shape)
                device_bytes, stash_bytes = max(device_bytes, wave.device_bytes), max(stash_bytes, wave.host_bytes)
                time += wave.time * count
        host_bytes, disk_bytes = self.storage.host_bytes(plan.gradients, plan.disk_state_bytes), plan.disk_state_bytes
        if disk_bytes:
            hiding = time.compute * first / workload.step_tokens * (2 / 3 if plan.gradients == "ring" else 1 / 3)
            time = replace(time, update_wait=max(time.update_wait, self.time.update_wait(plan, hiding)))
        if self._stash_on_disk:
            moving = 2 * stash_bytes * workload.step_tokens / first / self.hardware.disk_bytes_per_second
            time = replace(time, transfer_wait=max(time.transfer_wait, moving - time.compute))
            return Estimate(device_bytes, host_bytes, time, disk_bytes + stash_bytes)
        return Estimate(device_bytes, host_bytes + stash_bytes, time, disk_bytes)

    def _estimate_wave(self, plan: Plan, shape: WaveShape) -> Estimate:
        # Only the last wave makes room to update ahead, and the update's passes take none.
        policies, device_bytes = self._filled(
            replace(plan, ahead_units=plan.ahead_units * shape.last, two_passes=False), shape
        )
        time = self.time.wave(plan, shape, policies, self.memory.ahead_of(plan))
        return Estimate(device_bytes, self.memory.stash_bytes(policies, shape), time)

    def peak_bytes(self, plan: Plan, workload: Workload) -> int:
        """On the device, with the weights that spare memory caches."""
        needed_bytes = self.estimate(plan, workload).device_bytes
        cached = self._cached_units(plan.usable_bytes - needed_bytes)
        return needed_bytes + sum(self.memory.units[name].weight_bytes for name in cached)

    def schedule(self, plan: Plan, batches: Sequence[Batch], *, train: bool = True, least_waves: int = 0) -> Schedule:
        groups: list[list[Batch]] = []
        room = 0
        one_wave = train and plan.gradients == "ring" and not plan.hold_gradients  # however its padding turns out
        for batch in batches:
            if not groups or (batch.padded_tokens > room and not one_wave) or len(groups[-1]) == MAX_WAVE_BATCHES:
                room = plan.wave_tokens if groups else plan.first_wave_tokens
                groups.append([])
            groups[-1].append(batch)
            room -= batch.padded_tokens
        plan = replace(plan, hold_gradients=plan.hold_gradients and max(len(groups), least_waves) > 1)
        waves, spare_bytes = [], plan.usable_bytes
        for index, group in enumerate(groups):
            sizes = [batch.padded_tokens for batch in group]
            longest, last = max(max(batch.lengths) for batch in group), index + 1 >= max(len(groups), least_waves)
            shape = WaveShape(sum(sizes), max(sizes), longest, not index, last, len(group))
            policies, device_bytes = self._filled(plan, shape)
            spare_bytes = min(spare_bytes, plan.usable_bytes - device_bytes)
            waves.append(Wave(group, {b.name: policy for b, policy in zip(self.costs.blocks, policies, strict=True)}))
        waves += [Wave([]) for _ in range(least_waves - len(waves))]
        cached = self._cached_units(spare_bytes) if train or len(waves) > 1 else frozenset()
        ahead = [unit.name for unit in self.memory.ahead_of(plan) if train]
        return Schedule(waves, cached, plan.hold_gradients, plan.head_tokens, plan.mlp_tokens, ahead)

    def policies(self, plan: Plan, shape: WaveShape) -> list[Policy]:
        return self._filled(plan, shape)[0]

    def _fill(self, plan: Plan, shape: WaveShape) -> tuple[list[Policy], int]:
        """Raise the blocks a rung at a time while the wave fits, from the last, which backward frees first."""
        count = len(self.costs.blocks)
        # Tiled blocks are compiled in parts, which keep nothing selectively.
        whole = not (plan.mlp_tokens and self.memory.fused) or len(self._ladder) == 1
        ladder = [rung for rung in self._ladder if whole or rung not in ("attention", "products")]
        steps = [(ladder[0], ladder[0], 0)]
        steps += [(*pair, raised) for pair in itertools.pairwise(ladder) for raised in range(1, count + 1)]
        # Between waves nothing hides an embedding's upload, so caching it is worth more than the last rung.
        tables_bytes = sum(unit.weight_bytes for unit in self.memory.tables) * (not (shape.first and shape.last))

        def at(step: int) -> list[Policy]:
            lower, higher, raised = steps[step]
            return [lower] * (count - raised) + [higher] * raised

        low, high = 0, len(steps) - 1
        while low < high:
            middle = (low + high + 1) // 2
            fits = self.memory.device_bytes(plan, shape, at(middle)) + tables_bytes <= plan.usable_bytes
            low, high = (middle, high) if fits else (low, middle - 1)
        return at(low), self.memory.device_bytes(plan, shape, at(low))

    def _candidates(self, workload: Workload, budget_bytes: int) -> Iterator[Plan]:
        step, row = workload.step_tokens, workload.row_tokens
        largest, head_sizes = (16384, (4096, 1024, 256)) if self.hardware.on_gpu else (2048, (256,))
        sizes = {min(step, max(row * workload.sides, largest >> halvings)) for halvings in range(6)}
        batch_sizes = [workload.fixed_batch_tokens] if workload.fixed_batch_tokens else sorted(sizes, reverse=True)
        for batch, head in itertools.product(batch_sizes, head_sizes):
            most = min(-(-step // batch), MAX_WAVE_BATCHES)
            waves = sorted({min(most, 1 << doublings) * batch for doublings in range(most.bit_length() + 1)})[::-1]
            pairs = [pair for pair in itertools.combinations_with_replacement(waves, 2) if pair[0] < step]
            layouts = [(*pair, hold) for pair in pairs for hold in (False, True)]
            tiles = (None, _MLP_TILE_TOKENS) if batch > 2 * _MLP_TILE_TOKENS and row > _MLP_TILE_TOKENS else (None,)
            for (first, later, hold), tile in itertools.product([(waves[0], waves[0], False), *layouts], tiles):
                yield Plan(budget_bytes, batch, first, later, hold, head, tile)

    def _cached_units(self, spare_bytes: int) -> frozenset[str]:
        """As many units as spare memory holds: the tables, then the blocks that backward needs again soonest."""
        units = sorted(self.layout.units[:0:-1], key=lambda unit: unit not in self.memory.tables)
        totals = itertools.accumulate(unit.weight_bytes for unit in units)
        return frozenset(unit.name for unit, total in zip(units, totals, strict=True) if total <= spare_bytes)

    def fits(self, plan: Plan, estimate: Estimate) -> bool:
        on_host = estimate.host_bytes <= self.hardware.host_bytes and estimate.disk_bytes <= self.hardware.disk_bytes
        return on_host and estimate.device_bytes <= plan.usable_bytes
