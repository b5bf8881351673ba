"""The memory model: the most that a wave holds on the device, and what it leaves on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from horizon.schedule import Policy
from horizon.store import Layout, Unit

if TYPE_CHECKING:
    from horizon.model.costs import BlockCost, ModelCosts

USABLE_SHARE = 0.94
"""Of the device budget. The rest is for the allocator's fragments and the model's error."""
_UNFUSED_FACTOR = 1.8
"""Separate kernels also save each norm's fp32 copies and each activation function's input."""
_BACKWARD_FACTOR = 0.55
"""A block's backward makes temporaries of this size, relative to what its forward saved."""
_ATTENTION_BACKWARD_FACTOR = 6.5
"""Relative to attention's output: its gradient, the queries' also in fp32, and the keys' and values' for every head."""
_WORKSPACE_BYTES = 192 << 20
AHEAD_STATE_BYTES = 10
"""What is uploaded for each parameter that is updated ahead."""

GradientPlace = Literal["host", "device", "ring"]
"""Where a step's gradient waits for its update: in the store, on the device, or nowhere, since with clipping off each
unit can be updated as soon as its own is final."""


@dataclass(frozen=True)
class WaveShape:
    """In tokens, padding included."""

    tokens: int
    batch_tokens: int
    """Of its largest micro-batch."""
    row_tokens: int
    """Of its longest row."""
    first: bool = True
    last: bool = True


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
    """How many of the first units the GPU updates too. See Note [Updating ahead]."""
    two_passes: bool = False
    """Whether the update writes the weights first and the moments later."""
    gradients: GradientPlace = "host"
    disk_state_bytes: int = 0

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.budget_bytes)

    @property
    def all_in_memory(self) -> bool:
        return self.gradients == "host" and not self.disk_state_bytes

    def placed_as(self, other: "Plan") -> "Plan":
        """With the choices that cannot change once the store exists. State is pinned only to update ahead."""
        return replace(
            self,
            ahead_units=self.ahead_units * bool(other.ahead_units),
            gradients=other.gradients,
            disk_state_bytes=other.disk_state_bytes,
        )


class MemoryModel:
    def __init__(self, costs: "ModelCosts", layout: Layout, *, element_bytes: int, fused: bool, on_gpu: bool) -> None:
        self.costs, self.element_bytes, self.fused = costs, element_bytes, fused
        self.units = {unit.name: unit for unit in layout.units}
        blocks = [self.units[block.name] for block in costs.blocks]
        tables = [unit for unit in layout.units[1:] if unit not in blocks]
        # Not a tower's blocks, whose state would be uploaded in vain whenever the last wave has no images.
        tower = {block.name for block in costs.blocks if block.in_tower}
        trained = [unit for unit in layout.units[1:] if unit.trainable and unit.name not in tower]
        self.ahead_candidates = [unit for unit in trained if all(map(layout.is_exact_bf16, unit.trainable))]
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

    def ahead_of(self, plan: Plan) -> list[Unit]:
        return self.ahead_candidates[: plan.ahead_units]

    def kept_bytes(self, block: "BlockCost", row_tokens: int, *, tiled: bool = False) -> float:
        """For each token, with everything kept."""
        elements = (block.kept - tiled * block.kept_in_mlp) * (1.0 if self.fused else _UNFUSED_FACTOR)
        # Eager attention saves its scores in fp32 and twice more in the compute dtype.
        scores = self.costs.eager_attention * self.costs.heads * row_tokens * (4 + 2 * self.element_bytes)
        return elements * self.element_bytes + scores

    def saved_bytes(self, block: "BlockCost", policy: Policy, row_tokens: int) -> float:
        """For each token, from the block's forward to its backward."""
        if policy == "keep":
            return self.kept_bytes(block, row_tokens)
        attention = self.costs.attention_width * self.element_bytes + 4 * self.costs.heads
        elements = (policy != "host") * self.costs.hidden + (policy == "products") * block.products
        return elements * self.element_bytes + attention * (policy in ("attention", "products"))

    def stash_bytes(self, policies: Sequence[Policy], shape: WaveShape) -> int:
        return policies.count("host") * shape.tokens * self.costs.hidden * self.element_bytes

    def device_bytes(self, plan: Plan, shape: WaveShape, policies: Sequence[Policy]) -> int:
        """The largest of the wave's peaks: at the head, in each block's backward, and at either embedding."""
        costs, head = self.costs, self.units[self.costs.head_unit]
        layer_input = shape.tokens * costs.hidden * self.element_bytes
        # Unless all sums are held anyway, a sum lives only until its unit drains.
        sums = 0 if plan.hold_gradients else self._fp32
        # A tied head's sum waits for the embedding's share. An untied one's drains behind the first block.
        head_sum = head.gradient_bytes * (sums if costs.tied else 0)
        block_state = 2 * self._block_weights + self._block_gradients * (2 + sums + self.fused)
        # Held sums are made by the first wave's backward, and drained by the last one's.
        unmade, undrained = (
            plan.hold_gradients * shape.first,
            plan.hold_gradients * shape.last * (plan.gradients == "host"),
        )
        ahead = set(self.ahead_of(plan)) if shape.last else set()
        ahead_state = sum(unit.gradient_bytes for unit in ahead) // self.element_bytes * AHEAD_STATE_BYTES
        ahead_copies = sum(unit.weight_bytes + unit.gradient_bytes for unit in ahead)
        copies = sum(2 * unit.gradient_bytes for unit in ahead.difference(self.tables))
        saved, sums_before = 0.0, 0
        peak = float(self._table_weights + self._block_weights - unmade * self._blocks_sums)
        for index, (block, policy) in enumerate(zip(costs.blocks, policies, strict=True)):
            unit = self.units[block.name]
            saved += shape.tokens * self.saved_bytes(block, policy, shape.row_tokens)
            # Inputs from the host come back a block ahead.
            flowing = layer_input * (3 if policy == "host" else 1)
            sums_after = self._blocks_sums - sums_before - unit.gradient_bytes * self._fp32
            lasting: float = head_sum - unmade * sums_before - undrained * sums_after
            lasting += ahead_state * (1 - index / len(policies)) + copies
            peak = max(peak, saved + flowing + lasting + block_state + self._working_bytes(plan, shape, block, policy))
            sums_before += unit.gradient_bytes * self._fp32
            copies -= 2 * unit.gradient_bytes * (unit in ahead)
        logits = min(plan.head_tokens, shape.batch_tokens) * costs.vocabulary * (2 * self.element_bytes)
        scoring = head.weight_bytes + logits * (1 if self.fused else 5)
        at_head = saved + 3 * layer_input + self._block_weights + head.gradient_bytes * sums + scoring
        at_head -= unmade * self._blocks_sums
        at_embedding = layer_input + self._table_gradients * (2 + sums) + ahead_state + ahead_copies
        at_embedding -= undrained * self._blocks_sums
        gradients = self._all_sums if plan.hold_gradients else self._waiting[plan.gradients]
        return int(self._fixed + gradients + max(peak, at_head, at_embedding))

    def _working_bytes(self, plan: Plan, shape: WaveShape, block: "BlockCost", policy: Policy) -> float:
        """What one micro-batch adds during the block's backward."""
        tiled = plan.mlp_tokens is not None
        kept = self.kept_bytes(block, shape.row_tokens, tiled=tiled) * shape.batch_tokens
        kept += (plan.mlp_tokens or 0) * block.kept_in_mlp * self.element_bytes
        # Without tiles, these fit where the MLP's activations were.
        attention = tiled * _ATTENTION_BACKWARD_FACTOR * self.costs.attention_width * self.element_bytes
        saved = shape.batch_tokens * self.saved_bytes(block, policy, shape.row_tokens)
        again = 0 if policy == "keep" else max(kept - saved, 0) if policy == "products" else kept
        return max(kept * _BACKWARD_FACTOR, attention * shape.batch_tokens) + again
