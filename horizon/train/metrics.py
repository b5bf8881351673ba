"""The figures that a run logs."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from horizon.dp import Ranks
from horizon.model.blueprint import Blueprint
from horizon.stream.engine import StepResult
from horizon.train.trace import Trace

_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165e12,
}
"""Dense bf16 with fp32 accumulation, by the maker's data sheets. The first name found in the GPU's applies."""
_METRIC = "metric "
"""The prefix of an objective's own metrics among the sums."""
_STATISTIC, _STEPS_WITH = "statistic ", "steps with "
"""Those of its statistics, and of how many steps gave each."""


class Metrics:
    """Sums of the steps' figures over all ranks. Checkpoints hold them, so a resumed run logs the same losses."""

    def __init__(self, blueprint: Blueprint, ranks: Ranks, trace: Trace | None, recorded: dict[str, Any]) -> None:
        self._blueprint, self._ranks, self._trace, self._gradient_norm = blueprint, ranks, trace, math.nan
        name = torch.cuda.get_device_name(blueprint.device) if blueprint.on_gpu else ""
        self._peak_flops = next((ranks.size * flops for model, flops in _PEAK_FLOPS.items() if model in name), None)
        self.sums: Counter[str] = Counter(recorded.get("tally", {}))
        """Since the last logged line."""
        self.totals = recorded.get("totals", {"loss": 0.0, "steps": 0, "skips_in_a_row": 0})
        """Of the whole run, without its skipped steps."""

    def record(self) -> dict[str, Any]:
        return {"tally": self.sums, "totals": self.totals}

    def add(
        self,
        result: StepResult,
        statistics: dict[str, float],
        update_spans: Iterable[Any],
        seconds: float,
        *,
        applied: bool,
    ) -> tuple[dict[str, float], int, float]:
        """Count one step. Gives its `loss` among the objective's figures, its tokens and floating-point operations."""
        lengths = [length for batch in result.batches for length in batch.lengths]
        loss, tokens, squares = self._ranks.sum(result.loss, sum(lengths), sum(length**2 for length in lengths))
        flops, self._gradient_norm = (
            tokens * self._blueprint.flops_per_token(squares / tokens),
            result.gradient_norm,
        )
        metrics = self._ranks.sum_by_name(result.metrics)
        own = {_METRIC + name: value for name, value in metrics.items() if name != "loss"}
        sums: dict[str, Any] = {"steps": 1, "seconds": seconds, "tokens": tokens, "flops": flops}
        self.sums.update(sums | ({"loss": loss, **own} if applied else {"skipped": 1}))
        for name, value in statistics.items():
            self.sums.update({_STATISTIC + name: value, _STEPS_WITH + name: 1})
        if applied:
            self.totals.update(loss=self.totals["loss"] + loss, steps=self.totals["steps"] + 1)
        self.totals["skips_in_a_row"] = 0 if applied else self.totals["skips_in_a_row"] + 1
        for span in result.spans:
            if span.label.startswith("wait for "):
                self.sums.update({span.label: span.end_seconds - span.start_seconds})
        if self._trace:
            self._trace.add([*result.spans, *update_spans])
        return metrics | statistics | {"loss": loss}, tokens, flops

    def memory_bytes(self) -> tuple[int, int]:
        """The process's resident host memory, and the most that it has held on the GPU."""
        gpu_bytes = torch.cuda.max_memory_reserved(self._blueprint.device) if self._blueprint.on_gpu else 0
        return psutil.Process().memory_info().rss, gpu_bytes

    def take(self, learning_rate: float) -> dict[str, float]:
        """A line for the log, with means for a step since the last line. Whatever is not a wait counts as compute."""
        sums, self.sums = self.sums, Counter()
        applied = sums["steps"] - sums["skipped"]
        waits = {f"{cause}_wait_seconds": sums[f"wait for {cause}"] for cause in ("upload", "update", "drain")}
        times = {"step_seconds": sums["seconds"], "compute_seconds": sums["seconds"] - sum(waits.values()), **waits}
        statistics = [name.removeprefix(_STATISTIC) for name in sums if name.startswith(_STATISTIC)]
        return {
            "loss": sums["loss"] / applied if applied else math.nan,
            "grad_norm": self._gradient_norm,
            "learning_rate": learning_rate,
            **{name: sums[_STATISTIC + name] / sums[_STEPS_WITH + name] for name in statistics},
            **{name.removeprefix(_METRIC): sums[name] / applied for name in sums if name.startswith(_METRIC)},
            "tokens_per_second": sums["tokens"] / sums["seconds"],
            **({"mfu": sums["flops"] / sums["seconds"] / self._peak_flops} if self._peak_flops else {}),
            **{name: seconds / sums["steps"] for name, seconds in times.items()},
            **dict(zip(("host_bytes", "gpu_bytes"), self.memory_bytes(), strict=True)),
            **({"skipped_steps": sums["skipped"]} if sums["skipped"] else {}),
        }
