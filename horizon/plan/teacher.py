"""Planning a teacher's pass, which comes before each of the student's steps."""

import math

from horizon.model.blueprint import Blueprint
from horizon.plan.forward import ForwardPlanner
from horizon.plan.hardware import Hardware
from horizon.plan.memory import MemoryModel, WaveShape
from horizon.plan.timing import UNFUSED_SLOWDOWN, StepTime
from horizon.plan.workload import Workload


class TeacherPlanner:
    """The memory and the time of a teacher's forward. Its weights on the host are in the student's layout."""

    def __init__(self, teacher: Blueprint, hardware: Hardware, *, element_bytes: int, fused: bool) -> None:
        self._costs, self._layout, self._hardware = teacher.costs, teacher.layout, hardware
        self._slowdown = UNFUSED_SLOWDOWN if hardware.on_gpu and not fused else 1
        self.memory = MemoryModel(
            teacher.costs,
            teacher.layout,
            element_bytes=element_bytes,
            fused=fused,
            on_gpu=hardware.on_gpu,
            lacks_kernels=teacher.lacks_kernels,
        )
        self.forward = ForwardPlanner(self.memory, on_gpu=hardware.on_gpu)

    def host_bytes(self, step_tokens: int) -> int:
        """A step's hidden states. Torch rounds pinned memory up to a power of two."""
        return step_tokens * self.memory.hidden_bytes * (1 + self._hardware.on_gpu)

    def peak_bytes(self, workload: Workload, budget_bytes: int) -> int:
        """On the device. Over several waves, spare memory caches weights."""
        plan = self.forward.choose(workload, budget_bytes)
        tokens = min(plan.wave_tokens, workload.step_tokens)
        shape = WaveShape.planned(workload, tokens, plan.batch_tokens)
        needed_bytes = self.memory.forward_bytes(plan, shape)
        cached = self.memory.cached_units(plan.usable_bytes - needed_bytes) if tokens < workload.step_tokens else ()
        return needed_bytes + sum(self.memory.units[name].weight_bytes for name in cached)

    def added_to(self, student: StepTime, workload: Workload, step_tokens: int, budget_bytes: int) -> StepTime:
        """The whole step's time. The student's update runs beside the teacher."""
        machine, row_tokens = self._hardware, workload.mix.attended_row if workload.mix else workload.row_tokens
        compute = step_tokens * self._costs.forward_flops_per_token(row_tokens) / machine.flops * self._slowdown
        waves = math.ceil(step_tokens / self.forward.choose(workload, budget_bytes).wave_tokens)
        wait = max(0.0, waves * self._layout.weight_bytes / machine.link_bytes_per_second - compute)
        return student + StepTime(compute, wait, -min(student.update_wait, compute + wait))
