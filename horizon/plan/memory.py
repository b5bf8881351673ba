"""The memory model: the most that a wave holds on the device, and what it leaves on the host."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from horizon.data.batch import Batch
from horizon.model.costs import BlockCost, ModelCosts
from horizon.model.kernels import Policy
from horizon.plan.workload import Workload
from horizon.store import Layout, Unit
from horizon.stream.schedule import MAX_WAITING_BATCHES

USABLE_SHARE = 0.94
"""Of the device budget. The rest is for the allocator's fragments and the model's error."""
_UNFUSED_FACTOR = 1.8
"""Separate kernels also save each norm's fp32 copies and each activation function's input."""
_UNFUSED_SCAN_SHARE = 0.1
"""Of what a plain scan saves. Beside the scan's kernel, an uncompiled convolution saves an fp32 copy for each tap."""
_BACKWARD_FACTOR = 0.55
"""A block's backward makes temporaries of this size, relative to what its forward saved."""
_ATTENTION_BACKWARD_FACTOR = 6.5
"""Relative to attention's output: its gradient, the queries' also in fp32, and the keys' and values' for every head."""
_UNFUSED_NORM_BYTES = 8
"""For each element, an uncompiled norm saves two fp32 copies, where a compiled one saves its input."""
_WORKSPACE_BYTES = 192 << 20
AHEAD_STATE_BYTES = 10
"""What is uploaded for each parameter that is updated ahead."""

GradientPlace = Literal["host", "device", "ring"]
"""Where a step's gradient waits for its update: in the store, on the device, or nowhere, since with clipping off each
unit can be updated as soon as its own is final."""


@dataclass(frozen=True)
class WaveShape:
    """The size of a wave, in tokens with any padding."""

    tokens: int
    batch_tokens: int
    """Of its largest micro-batch."""
    row_tokens: int
    """Of its longest row."""
    first: bool = True
    last: bool = True
    counted_batches: int | None = None
    """Of a real wave, whose micro-batches may be uneven."""
    flat: bool = False
    """Whether all of its micro-batches are."""
    text_only: bool = False

    @staticmethod
    def of(batches: Sequence[Batch], *, first: bool = True, last: bool = True) -> "WaveShape":
        sizes, longest = [batch.padded_tokens for batch in batches], max(max(batch.lengths) for batch in batches)
        flat, text_only = all(batch.flat for batch in batches), all(batch.text_only for batch in batches)
        return WaveShape(sum(sizes), max(sizes), longest, first, last, len(batches), flat, text_only)

    @staticmethod
    def planned(workload: Workload, tokens: int, batch_tokens: int) -> "WaveShape":
        sizes = tokens, min(batch_tokens, tokens), workload.row_tokens
        return WaveShape(*sizes, flat=workload.flat, text_only=workload.text_only)

    def visits(self, block: BlockCost) -> bool:
        return not (self.text_only and block.in_tower)

    @property
    def batches(self) -> int:
        return self.counted_batches or -(-self.tokens // self.batch_tokens)


@dataclass(frozen=True)
class Plan:
    """The choices that hold for a whole run. Each wave's policies follow from them and from its size."""

    budget_bytes: int
    batch_tokens: int
    first_wave_tokens: int
    """The first wave's forward hides the update, so it may pay to make it larger than the rest."""
    wave_tokens: int
    hold_gradients: bool
    head_tokens: int
    mlp_tokens: int | None
    ahead_units: int = 0
    """How many units, after those that it keeps, the GPU updates too for one visit. See Note [Device cache]."""
    two_passes: bool = False
    """Whether the update writes the weights first and the moments later."""
    gradients: GradientPlace = "host"
    disk_state_bytes: int = 0
    policies: tuple[Policy, ...] = ()
    """If set, blocks take others only to fit. Each is a graph to compile, which a rare step should not add."""
    kept_units: int = 0
    """How many of the first units stay on the GPU with their state, and are updated there alone."""
    frozen_first: bool = False
    """Whether frozen weights, which can stay from step to step, get spare memory before activations do."""

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.budget_bytes)

    @property
    def all_in_memory(self) -> bool:
        return self.gradients == "host" and not self.disk_state_bytes

    @property
    def updates_on_device(self) -> bool:
        return bool(self.ahead_units or self.kept_units)

    def placed_as(self, other: "Plan") -> "Plan":
        """With the choices that cannot change once the store exists. State is pinned only for the device's update."""
        return replace(
            self,
            ahead_units=self.ahead_units * other.updates_on_device,
            kept_units=self.kept_units * other.updates_on_device,
            gradients=other.gradients,
            disk_state_bytes=other.disk_state_bytes,
        )


class MemoryModel:
    """Predicts the bytes that a wave holds, from the costs of its blocks."""

    def __init__(
        self,
        costs: ModelCosts,
        layout: Layout,
        *,
        element_bytes: int,
        fused: bool,
        on_gpu: bool,
        lacks_kernels: bool,
        teacher: "MemoryModel | None" = None,
    ) -> None:
        self.costs, self.element_bytes, self.fused, self._teacher = costs, element_bytes, fused, teacher
        self._adds_at_once, self._has_kernels = on_gpu, on_gpu and element_bytes == 2 and not lacks_kernels
        self.units = {unit.name: unit for unit in layout.units}
        blocks = [self.units[block.name] for block in costs.blocks]
        tables = [unit for unit in layout.units[1:] if unit not in blocks]
        # Not a tower's blocks, whose state would be uploaded in vain whenever the last wave has no images.
        tower = {block.name for block in costs.blocks if block.in_tower}
        trained = [unit for unit in layout.units[1:] if unit.trainable and unit.name not in tower]
        exact = [unit for unit in trained if all(map(layout.is_exact, unit.trainable))]
        self.updatable = [unit for unit in exact if len({entry.spec.dtype for entry in unit.trainable}) == 1]
        """The units that the device can update, in the order of forward."""
        self._layout = layout
        copies = (unit.weight_bytes + self._state_bytes(unit) for unit in self.updatable)
        self.copies_bytes = [0, *itertools.accumulate(copies)]
        """What so many kept units hold between steps."""
        self._fp32 = 4 // element_bytes
        self._block_weights = max((unit.weight_bytes for unit in blocks), default=0)
        self._block_gradients = max((unit.gradient_bytes for unit in blocks), default=0)
        self._table_weights = sum(sorted(unit.weight_bytes for unit in tables)[-2:])
        self._table_gradients = max(unit.gradient_bytes for unit in tables)
        self._all_sums = layout.gradient_bytes * self._fp32
        self._blocks_sums = sum(unit.gradient_bytes for unit in blocks) * self._fp32
        self.tables = tables
        # With a ring, a unit's gradient stays through its update, and the next one's waits beside it.
        ring_bytes = sum(sorted(unit.gradient_bytes for unit in layout.units)[-2:])
        self._waiting = {"host": 0, "device": layout.gradient_bytes, "ring": ring_bytes}
        resident = layout.units[0]
        self._fixed = resident.weight_bytes + resident.gradient_bytes * (1 + self._fp32) + on_gpu * _WORKSPACE_BYTES
        self._fixed += layout.expanded_bytes
        if teacher:  # Its head stays from the student's first visit to its own until the step ends.
            self._fixed += teacher.units[teacher.costs.head_unit].weight_bytes

    def ahead_of(self, plan: Plan) -> list[Unit]:
        return self.ahead_candidates(plan.kept_units)[: plan.ahead_units]

    def ahead_candidates(self, kept_units: int) -> list[Unit]:
        return [unit for unit in self.updatable[kept_units:] if self._layout.is_split(unit.trainable[0])]

    def kept_of(self, plan: Plan) -> list[Unit]:
        return self.updatable[: plan.kept_units]

    def _state_bytes(self, unit: Unit) -> int:
        return sum(kind.size_bytes(unit.state_elements) for kind in self._layout.kinds_of(unit.trainable[0]).values())

    def kept_bytes(self, block: BlockCost, shape: WaveShape, *, tiled: bool = False) -> float:
        """For each token, with everything kept."""
        if not shape.visits(block):
            return 0
        scan_share = 1 if not self._has_kernels else 0 if self.fused else _UNFUSED_SCAN_SHARE
        elements = block.kept - tiled * block.kept_in_mlp + scan_share * block.kept_by_plain_scan
        eager = self.costs.eager_attention and not (shape.flat and self._has_kernels and self.costs.flat_kernel)
        # Eager attention saves its scores in fp32 and twice more in the compute dtype.
        scores = eager * self.costs.heads * shape.row_tokens * (4 + 2 * self.element_bytes)
        return elements * (1.0 if self.fused else _UNFUSED_FACTOR) * self.element_bytes + scores

    def saved_bytes(self, block: BlockCost, policy: Policy, shape: WaveShape) -> float:
        """For each token, from the block's forward to its backward."""
        if policy == "keep" or not shape.visits(block):
            return self.kept_bytes(block, shape)
        elements = (policy != "host") * self.costs.hidden + (policy == "products") * block.products
        return (elements + block.attention.saved * (policy in ("attention", "products"))) * self.element_bytes

    def stash_bytes(self, policies: Sequence[Policy], shape: WaveShape) -> int:
        pairs = zip(self.costs.blocks, policies, strict=True)
        return sum(policy == "host" and shape.visits(block) for block, policy in pairs) * self._input_bytes(shape)

    def device_bytes(self, plan: Plan, shape: WaveShape, policies: Sequence[Policy]) -> int:
        """The largest of the wave's peaks: at the head, in each block's backward, and at either embedding."""
        ahead = set(self.ahead_of(plan)) if shape.last else set()
        pairs = zip(self.costs.blocks, policies, strict=True)
        saved = [shape.tokens * self.saved_bytes(block, policy, shape) for block, policy in pairs]
        peaks = [
            self._at_embedding(plan, shape, ahead),
            *self._in_backward(plan, shape, policies, saved, ahead),
            self._at_head(plan, shape, sum(saved)),
            self._table_weights + self._block_weights + self._gradients_bytes(plan, shape, self._blocks_sums),
        ]
        if plan.kept_units:
            peaks = [peak + more for peak, more in zip(peaks, self._kept_gradients_bytes(plan, shape), strict=True)]
        peak = max(self._fixed + self._per_layer_bytes(shape) + max(peaks), self._during_teacher(plan, shape))
        return int(self.copies_bytes[plan.kept_units] + peak)

    def _per_layer_bytes(self, shape: WaveShape) -> int:
        """The per-layer inputs, what their norm saves, their gradient, and one block's full-sized term of that."""
        norm_bytes = self.element_bytes if self.fused else _UNFUSED_NORM_BYTES
        column_bytes = shape.tokens * (2 * self.element_bytes + norm_bytes) + shape.batch_tokens * self.element_bytes
        return self.costs.per_layer_width * column_bytes

    def _during_teacher(self, plan: Plan, shape: WaveShape) -> int:
        """Its pass, in waves of one of the student's batches, beside the weights that were updated ahead."""
        if not self._teacher:
            return 0
        least = WaveShape(shape.batch_tokens, shape.batch_tokens, shape.row_tokens, flat=shape.flat)
        waiting_bytes = sum(unit.weight_bytes for unit in self.ahead_of(plan))
        return waiting_bytes + self._teacher.forward_bytes(replace(plan, head_tokens=256), least)

    def _kept_gradients_bytes(self, plan: Plan, shape: WaveShape) -> list[int]:
        """At each of those peaks, from the end of backward. A kept unit's gradient stays where another's drains."""
        kept = {unit.name: unit.gradient_bytes for unit in self.kept_of(plan)}
        whole, count = sum(kept.values()), len(self.costs.blocks)
        if plan.hold_gradients and not shape.last:
            return [0] * (count + 3)
        if not (plan.hold_gradients or shape.first):
            return [whole] * (count + 3)
        head = 0 if self.costs.tied else kept.get(self.costs.head_unit, 0)
        drained = itertools.accumulate((kept.get(b.name, 0) for b in reversed(self.costs.blocks)), initial=head)
        return [*reversed(list(drained)), 0, 0]

    def forward_bytes(self, plan: Plan, shape: WaveShape) -> int:
        """The peak of a wave without gradients. A block then frees about half of what it would save, as it goes."""
        working = max((self.kept_bytes(block, shape) for block in self.costs.blocks), default=0) / 2
        activations = 3 * self._input_bytes(shape) + max(working * shape.batch_tokens, self._logits_bytes(plan, shape))
        activations += shape.tokens * self.costs.per_layer_width * self.element_bytes
        return int(self._fixed + self._table_weights + 2 * self._block_weights + activations)

    def cached_units(self, spare_bytes: int, kept: Collection[Unit] = ()) -> frozenset[str]:
        """As many units as spare memory holds: the tables, then the blocks that backward needs again soonest."""
        others = [unit for unit in list(self.units.values())[:0:-1] if unit not in kept]
        units = sorted(others, key=lambda unit: unit not in self.tables)
        totals = itertools.accumulate(unit.weight_bytes for unit in units)
        return frozenset(unit.name for unit, total in zip(units, totals, strict=True) if total <= spare_bytes)

    def cache_bytes(self, cached: Collection[str], ahead: Collection[Unit]) -> int:
        """What cached units add to `device_bytes`, which has two slots and the blocks that are updated `ahead`."""
        counted = set(ahead).difference(self.tables)
        added_bytes = sum(unit.weight_bytes for name in cached if (unit := self.units[name]) not in counted)
        no_slots = all(block.name in cached for block in self.costs.blocks)
        return max(0, added_bytes - no_slots * 2 * self._block_weights)

    def _logits_bytes(self, plan: Plan, shape: WaveShape) -> int:
        logits = min(plan.head_tokens, shape.batch_tokens) * self.costs.vocabulary * (2 * self.element_bytes)
        if self._teacher:  # Its states for the batch, its logits, and the divergence's terms in fp32.
            return logits * (3 if self.fused else 10) + shape.batch_tokens * self._teacher.hidden_bytes
        return logits * (1 if self.fused else 5)

    @property
    def hidden_bytes(self) -> int:
        """Of one token's hidden state."""
        return self.costs.hidden * self.element_bytes

    def _gradients_bytes(self, plan: Plan, shape: WaveShape, before_bytes: int, after_bytes: int = 0) -> int:
        """What outlasts a unit's backward, given the sums of the blocks before that unit and of those after it."""
        if not plan.hold_gradients:
            return self._waiting[plan.gradients]
        # Held sums are made by the first wave's backward, and drained by the last one's.
        drained = shape.last and plan.gradients == "host"
        return self._all_sums - shape.first * before_bytes - drained * after_bytes

    def _sum_bytes(self, plan: Plan, gradient_bytes: int) -> int:
        """Unless all sums are held anyway, a unit's lives only until it drains."""
        return 0 if plan.hold_gradients else gradient_bytes * self._fp32

    def _ahead_state_bytes(self, ahead: set[Unit]) -> int:
        return sum(unit.gradient_bytes for unit in ahead) // self.element_bytes * AHEAD_STATE_BYTES

    def _input_bytes(self, shape: WaveShape) -> int:
        return shape.tokens * self.costs.hidden * self.element_bytes

    def _at_head(self, plan: Plan, shape: WaveShape, saved: float) -> float:
        head = self.units[self.costs.head_unit]
        activations = saved + 3 * self._input_bytes(shape) + self._logits_bytes(plan, shape)
        gradients = self._sum_bytes(plan, head.gradient_bytes) + self._gradients_bytes(plan, shape, self._blocks_sums)
        return activations + gradients + head.weight_bytes + self._block_weights

    def _in_backward(
        self, plan: Plan, shape: WaveShape, policies: Sequence[Policy], saved: Sequence[float], ahead: set[Unit]
    ) -> Iterator[float]:
        """One for each block, from the first, which backward reaches last."""
        # Two slots, a micro-batch's gradient and one that drains.
        steady = 2 * self._block_weights + 2 * self._block_gradients
        # The earlier micro-batches' gradients are in a sum, or wait. See Note [Adding at once].
        waiting = (shape.batches - 1) * (self._adds_at_once and shape.batches <= MAX_WAITING_BATCHES)
        steady += max(self._sum_bytes(plan, self._block_gradients), waiting * self._block_gradients)
        # A tied head's sum waits for the embedding's share. An untied one's drains behind the first block.
        steady += self.costs.tied * self._sum_bytes(plan, self.units[self.costs.head_unit].gradient_bytes)
        ahead_state = self._ahead_state_bytes(ahead)
        copies = sum(2 * unit.gradient_bytes for unit in ahead.difference(self.tables))
        saved_so_far, sums_before = 0.0, 0
        for index, (block, policy) in enumerate(zip(self.costs.blocks, policies, strict=True)):
            unit = self.units[block.name]
            sums_after = self._blocks_sums - sums_before - unit.gradient_bytes * self._fp32
            gradients = self._gradients_bytes(plan, shape, sums_before, sums_after)
            saved_so_far += saved[index]
            # Inputs from the host come back a block ahead.
            flowing = self._input_bytes(shape) * (3 if policy == "host" else 1)
            # Those that wait are added up into one more buffer, once the working memory is free.
            working = max(self._working_bytes(plan, shape, block, policy), bool(waiting) * self._block_gradients)
            activations = saved_so_far + flowing + working
            yield steady + gradients + activations + ahead_state * (1 - index / len(policies)) + copies
            sums_before += unit.gradient_bytes * self._fp32
            copies -= 2 * unit.gradient_bytes * (unit in ahead)

    def _at_embedding(self, plan: Plan, shape: WaveShape, ahead: set[Unit]) -> int:
        """At the end of backward."""
        own = 2 * self._table_gradients + self._sum_bytes(plan, self._table_gradients)
        copies = self._ahead_state_bytes(ahead) + sum(unit.weight_bytes + unit.gradient_bytes for unit in ahead)
        return self._input_bytes(shape) + own + copies + self._gradients_bytes(plan, shape, 0, self._blocks_sums)

    def _working_bytes(self, plan: Plan, shape: WaveShape, block: BlockCost, policy: Policy) -> float:
        """What one micro-batch adds during the block's backward."""
        tiled = plan.mlp_tokens is not None
        kept = self.kept_bytes(block, shape, tiled=tiled) * shape.batch_tokens
        kept += (plan.mlp_tokens or 0) * block.kept_in_mlp * self.element_bytes
        # Without tiles, these fit where the MLP's activations were.
        attention = tiled * _ATTENTION_BACKWARD_FACTOR * block.attention.saved * self.element_bytes
        saved = shape.batch_tokens * self.saved_bytes(block, policy, shape)
        again = 0 if policy == "keep" else max(kept - saved, 0) if policy == "products" else kept
        return max(kept * _BACKWARD_FACTOR, attention * shape.batch_tokens) + again
