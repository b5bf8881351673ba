"""How much torch has compiled in this process."""

from typing import Any

from torch._dynamo.utils import compilation_time_metrics
from transformers import TrainerCallback


def count() -> dict[str, int]:
    """Frames that Dynamo has traced, and graphs that Inductor was given, on any thread.

    Both are the lengths of torch's lists of compile times. Its `counters` would miss frames under `fullgraph=True`, and
    backward graphs, which compile when they first run. Graphs that come from the cache on disk count as their frame.
    """
    phases = {"frames": "_compile.compile_inner", "graphs": "compile_fx_inner"}
    return {name: len(compilation_time_metrics.get(phase, ())) for name, phase in phases.items()}


def seconds_by_phase() -> dict[str, float]:
    """Under torch's names, for the phases that took a quarter of a second or more. Some phases hold others."""
    return {phase: round(sum(times), 2) for phase, times in compilation_time_metrics.items() if sum(times) >= 0.25}


class CompilationLog(TrainerCallback):
    """The counts so far, after each step and each evaluation."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.entries.append({"after": "step", "step": state.global_step, **count()})

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.entries.append({"after": "evaluation", "step": state.global_step, **count()})


def late(entries: list[dict[str, Any]]) -> int:
    """Frames and graphs that were compiled outside the first two steps and the first evaluation."""
    first_evaluation = next((entry for entry in entries if entry["after"] == "evaluation"), None)
    total, before = 0, 0
    for entry in entries:
        compiled = entry["frames"] + entry["graphs"]
        if entry is not first_evaluation and (entry["step"] > 2 or entry["after"] == "evaluation"):
            total += compiled - before
        before = compiled
    return total
