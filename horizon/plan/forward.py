"""Planning passes without gradients, for evaluation and for log-probabilities. They keep no activations."""

from collections.abc import Sequence

from horizon.data.batch import Batch
from horizon.plan.memory import MemoryModel, Plan, WaveShape
from horizon.plan.workload import Workload
from horizon.stream.schedule import Schedule, Wave, into_waves

_GPU_TOKENS, _CPU_TOKENS = (16384, 4096), (2048, 256)
"""The largest batch and the largest chunk of logits. Larger ones are no faster."""
_WAVE_BATCHES = 4
"""Enough to hide the weights' upload."""


class ForwardPlanner:
    """Chooses the largest batches and waves that fit a budget."""

    def __init__(self, memory: MemoryModel, *, on_gpu: bool) -> None:
        self._memory, (self._batch_tokens, self._head_tokens) = memory, _GPU_TOKENS if on_gpu else _CPU_TOKENS

    def choose(self, workload: Workload, budget_bytes: int) -> Plan:
        """The smallest plan if none fits, since few batches are as large as the workload's bound."""
        for halvings in range(8):
            wave = _WAVE_BATCHES * self._batch_tokens >> halvings
            least = workload.row_tokens * workload.sides
            batch = workload.fixed_batch_tokens or max(min(self._batch_tokens, wave), least)
            wave, head = max(wave, batch), max(self._head_tokens >> halvings, 256)
            if self.fits(plan := Plan(budget_bytes, batch, wave, wave, False, head, None), workload):
                break
        return plan

    def fits(self, plan: Plan, workload: Workload) -> bool:
        shape = WaveShape.planned(workload, plan.wave_tokens, plan.batch_tokens)
        return self._memory.forward_bytes(plan, shape) <= plan.usable_bytes

    def schedule(
        self, plan: Plan, batches: Sequence[Batch], least_waves: int, *, keeps_frozen: bool = False
    ) -> Schedule:
        """With `keeps_frozen`, the frozen weights that training has left on the device stay there if they fit."""
        groups = into_waves(batches, plan.wave_tokens, plan.wave_tokens)
        needed_bytes = max((self._memory.forward_bytes(plan, WaveShape.of(group)) for group in groups), default=0)
        waves = [Wave(group) for group in groups] + [Wave([]) for _ in range(least_waves - len(groups))]
        kept, spare_bytes = self._memory.kept_of(plan), plan.usable_bytes - needed_bytes
        cached = self._memory.cached_units(spare_bytes, kept) if len(waves) > 1 or keeps_frozen else frozenset()
        return Schedule(waves, cached, head_tokens=plan.head_tokens, kept_units=[unit.name for unit in kept])
