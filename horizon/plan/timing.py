"""The step-time model: what each lane has to do, and how much of it the others cannot hide."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from horizon.data.batch import LONG_ROW_TOKENS
from horizon.model.costs import AttentionCost, ModelCosts
from horizon.model.kernels import Policy
from horizon.plan.hardware import Hardware
from horizon.plan.memory import AHEAD_STATE_BYTES, Plan, WaveShape
from horizon.plan.workload import Mix
from horizon.store import Layout, Unit

_LAUNCH_SECONDS = 2e-3
"""Python's time for one call of one compiled block, below which a faster GPU gains nothing."""
_STEP_SECONDS = 0.04
"""Python's time between two steps: collating, starting the micro-batches and queueing the update."""
_ATTENTION_START_TOKENS = 1100
"""Attention's kernels are less efficient on short rows, which take as long as if they were this much longer."""
_AHEAD_KERNEL_BYTES = 20
"""What updating a parameter ahead moves in the GPU's memory."""
_AHEAD_LAUNCH_SECONDS = 1e-3
"""Python's time to upload one unit's state and launch its update."""
_KEPT_KERNEL_BYTES = 26
"""What updating a parameter that stays on the GPU moves there."""
_CORE_UPDATES_PER_SECOND = 0.25e9
_HOST_UPDATES_PER_SECOND = 3.8e9
"""Where the memory of one server socket saturates, whether the CPU optimizer or PCIe draws on it."""
_FIRST_PASS_SHARE = 0.8
"""The time of a pass that writes only the weights, against a whole update's. The moments then take as long again."""
_BESIDE_TRANSFERS = 0.9
"""The update's speed while weights are uploaded from the same memory, against its speed alone."""
_SLOW_STEPS, _SLOW_FACTOR = 0.2, 1.4
"""The update's time varies with what else the host does, so a plan that only just hides it waits now and then."""
_AHEAD_FACTOR = 1.15
"""Uploading a unit's state takes some of the host's bandwidth from the CPU optimizer."""
_HIDING_SHARE = 0.85
"""Of the first wave, for the whole update. Units are needed one after another, and not all at the end."""
_ELEMENTWISE_SHARE = 0.08
"""Norms, rotation and activation functions, against the projections of a forward pass."""
_UNCOMPILED_SLOWDOWN = 2.0
"""Of a block that cannot be compiled whole, and whose operators run one by one."""
_EXPERTS_SLOWDOWN = 1.5
"""Of grouped matrix products with their routing, against a dense block's. It and the next two are estimates."""
_SCAN_FLOPS = 100
"""A delta net takes as long as attention would for so many operations on each element of its state."""
_WIDE_HEAD_SIZE, _WIDE_HEAD_SLOWDOWN = 256, 3.0
_FP8_SPEED_UP = 1.35
UNFUSED_SLOWDOWN = 1.35
"""Of a dense block and of the head, when nothing is compiled."""
_MIXED_ATTENTION_SLOWDOWN = 1.5
"""Of the kernel for rows of unequal length, against cuDNN's for equal ones."""


@dataclass(frozen=True)
class OnDevice:
    """The units that spare the CPU optimizer or the link some work. See Note [Device cache]."""

    ahead: Sequence[Unit] = ()
    kept: Collection[Unit] = ()
    frozen: Collection[str] = ()
    """Those whose frozen weights stay from step to step."""

    def upload_bytes(self, unit: Unit) -> int:
        stays = unit.name in self.frozen and unit.weight_bytes > unit.gradient_bytes
        return 0 if unit in self.kept else unit.gradient_bytes if stays else unit.weight_bytes


_NOTHING = OnDevice()


@dataclass(frozen=True)
class StepTime:
    """A step's predicted seconds, in three parts that add up to it."""

    compute: float = 0.0
    transfer_wait: float = 0.0
    update_wait: float = 0.0

    @property
    def total(self) -> float:
        return self.compute + self.transfer_wait + self.update_wait

    def __add__(self, other: "StepTime") -> "StepTime":
        return StepTime(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "StepTime":
        return StepTime(*(seconds * times for seconds in vars(self).values()))


class TimeModel:
    """Predicts how long a wave takes, from the costs of its blocks and the machine's rates."""

    def __init__(
        self, costs: ModelCosts, layout: Layout, hardware: Hardware, element_bytes: int, *, fp8: bool, fused: bool
    ) -> None:
        self._costs, self._layout, self._hardware, self._element_bytes = costs, layout, hardware, element_bytes
        self._units = {unit.name: unit for unit in layout.units}
        typical = min(_CORE_UPDATES_PER_SECOND * hardware.cores, _HOST_UPDATES_PER_SECOND)
        self.updates_per_second = hardware.updates_per_second or typical
        self._block_flops = hardware.flops * (_FP8_SPEED_UP if fp8 else 1)
        self._launch_seconds = _LAUNCH_SECONDS * (1 if fused else UNFUSED_SLOWDOWN)
        self._recomputes_all = fused and not costs.selective(fused)
        """Whether recomputation repeats a block's compiled graphs whole, and so can leave nothing out."""
        self._unfused = UNFUSED_SLOWDOWN if hardware.on_gpu and not fused else 1

    def update_seconds(self, plan: Plan, on_device: OnDevice = _NOTHING) -> tuple[float, float]:
        """Until the CPU optimizer has written the weights that forward waits for, and until it has finished."""
        whole = self._whole_update_seconds(plan)
        later, spared = (
            whole * sum(unit.gradient_bytes for unit in units) / max(self._layout.gradient_bytes, 1)
            for units in (on_device.ahead, on_device.kept)
        )
        first = (whole - later - spared) * (_FIRST_PASS_SHARE if plan.two_passes else 1)
        return first, first * (1 + plan.two_passes) + later * _AHEAD_FACTOR

    def _whole_update_seconds(self, plan: Plan) -> float:
        machine = self._hardware
        seconds = self._layout.state_elements / self.updates_per_second / (_BESIDE_TRANSFERS if machine.on_gpu else 1)
        return max(seconds, 2 * plan.disk_state_bytes / machine.disk_bytes_per_second)

    def wave(
        self, plan: Plan, shape: WaveShape, policies: Sequence[Policy], on_device: OnDevice, mix: Mix | None
    ) -> StepTime:
        costs, machine, batches, ahead = self._costs, self._hardware, shape.batches, on_device.ahead
        layer_input = shape.tokens * costs.hidden * self._element_bytes
        # Between waves an unheld gradient goes down and comes back, beside the weights.
        revisits = not shape.first and not plan.hold_gradients and plan.gradients == "host"
        ahead_elements = shape.last * sum(unit.gradient_bytes for unit in ahead) // self._element_bytes
        ahead_bytes = AHEAD_STATE_BYTES * ahead_elements / max(len(policies), 1)
        compute, wait, forward_pass = _AHEAD_KERNEL_BYTES * ahead_elements / machine.memory_bytes_per_second, 0.0, 0.0
        compute = max(compute, shape.last * len(ahead) * _AHEAD_LAUNCH_SECONDS)
        kept_bytes = shape.last * _KEPT_KERNEL_BYTES * sum(unit.state_elements for unit in on_device.kept)
        compute += kept_bytes / machine.memory_bytes_per_second
        for block, policy in zip(costs.blocks, policies, strict=True):
            if not shape.visits(block):
                continue
            unit = self._units[block.name]
            attention = shape.tokens * self._attention_seconds(block.attention, shape, mix)
            slowdown = self._unfused if block.whole else _UNCOMPILED_SLOWDOWN
            slowdown *= 1 + (_EXPERTS_SLOWDOWN - 1) * block.expert_flops / max(block.flops, 1) * machine.on_gpu
            seconds_per_flop = shape.tokens / self._block_flops * slowdown
            projections, last = block.flops * seconds_per_flop, block.last_projection_flops * seconds_per_flop
            again = {"keep": 0, "products": _ELEMENTWISE_SHARE * projections}.get(policy, projections - last)
            again += attention * (policy in ("recompute", "host"))
            if self._recomputes_all and policy != "keep":
                again = projections + attention
            # Tiles are recomputed, whatever the block keeps.
            again += 2 * last * (plan.mlp_tokens is not None)
            # Each micro-batch adds its gradient to an fp32 sum, and the last is rounded.
            summing = (5 * batches + 2) * unit.gradient_bytes / machine.memory_bytes_per_second
            forward = max(projections + attention, batches * self._launch_seconds)
            spared = block.frozen_flops * seconds_per_flop
            backward = max(2 * (projections + attention) - spared + again + summing, batches * self._launch_seconds)
            expanding = bool(unit.packed) * (unit.weight_bytes + unit.expanded_bytes) / machine.memory_bytes_per_second
            forward, backward = forward + expanding, backward + expanding
            stash = layer_input * (policy == "host")
            upload_bytes, partial = on_device.upload_bytes(unit), revisits and unit not in on_device.kept
            forward_link = max(upload_bytes, stash) / machine.link_bytes_per_second
            backward_bytes = upload_bytes + partial * unit.gradient_bytes + stash + ahead_bytes
            compute += forward + backward
            wait += max(0.0, forward_link - forward)
            wait += max(0.0, backward_bytes / machine.link_bytes_per_second - backward)
            forward_pass += max(forward, forward_link)
        head = self._units[costs.head_unit]
        chunks = -(-shape.tokens // plan.head_tokens)
        traffic = 4 * shape.tokens * costs.vocabulary * self._element_bytes + 2 * chunks * head.gradient_bytes
        compute += (3 - costs.frozen_head) * shape.tokens * costs.head_flops / machine.flops * self._unfused
        compute += traffic / machine.memory_bytes_per_second
        # Nothing hides the embedding's upload at the start, or its drain at the end.
        drains = (shape.last or not plan.hold_gradients) and head not in on_device.kept
        wait += (on_device.upload_bytes(head) + head.gradient_bytes * drains) / machine.link_bytes_per_second
        if not shape.first:
            return StepTime(compute, wait)
        # With a ring it is backward that hides the update.
        hiding = compute + wait - forward_pass if plan.gradients == "ring" else forward_pass
        # The rest of the update must end before backward does, which overwrites the gradient that it reads.
        overrun = self.update_seconds(plan, on_device)[1] - _HIDING_SHARE * (compute + wait)
        update_wait = max(self.update_wait(plan, hiding, on_device), overrun)
        return StepTime(compute + _STEP_SECONDS * machine.on_gpu, wait, update_wait)

    def _attention_seconds(self, cost: AttentionCost, shape: WaveShape, mix: Mix | None) -> float:
        """For each token of the forward pass."""
        machine, row_tokens = self._hardware, mix.attended_row if mix else shape.row_tokens
        if not machine.on_gpu:
            return cost.flops(row_tokens) / machine.attention_flops
        flops = cost.flops(row_tokens) + 2 * cost.width * _ATTENTION_START_TOKENS
        if cost.heads and cost.heads.key_size > _WIDE_HEAD_SIZE:
            flops *= _WIDE_HEAD_SLOWDOWN
        elif (mix or shape.flat) and not LONG_ROW_TOKENS <= row_tokens < self._costs.flat_from_tokens:
            flops *= _MIXED_ATTENTION_SLOWDOWN
        return (flops + _SCAN_FLOPS * cost.state) / machine.attention_flops

    def update_wait(self, plan: Plan, forward_seconds: float, on_device: OnDevice = _NOTHING) -> float:
        """Forward cannot start before the embedding is updated, nor end before the last block and the head are."""
        update, share = self.update_seconds(plan, on_device)[0], 1 / max(self._layout.gradient_bytes, 1)
        embedding = self._layout.units[1]
        at_start = 0.0 if on_device.ahead or on_device.kept else update * embedding.gradient_bytes * share
        at_end = update - forward_seconds
        if embedding in on_device.ahead and embedding.name == self._costs.head_unit:
            # What the device computed ahead serves only the first visit, so a tied head waits for the CPU.
            at_end += self._whole_update_seconds(plan) * embedding.gradient_bytes * share
        on_slow_steps = _SLOW_STEPS * (_SLOW_FACTOR * update - forward_seconds) * self._hardware.on_gpu
        return max(at_start, at_end, on_slow_steps)
