"""Draw the results into docs/images/.

    python -m benchmarks.charts

It needs matplotlib.
"""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.job import PEERS
from benchmarks.tables import HEADLINE, ROOT, SYSTEMS, results, side_by_side

_OURS, _PEERS, _RESIDENT = "#1f63b5", "#9aa3ad", "#d5d9de"


def throughput() -> Figure:
    rows = side_by_side(*HEADLINE)
    figure = Figure(figsize=(10, 3), layout="constrained")
    colours = [_RESIDENT if name == "resident" else _PEERS if name in PEERS else _OURS for name in rows]
    panels = {
        "tokens_per_second": ("Tokens/s (more is better)", "{:,.0f}"),
        "host_peak_gib": ("Host memory, GiB", "{:.1f}"),
        "gpu_peak_gib": ("GPU memory, GiB", "{:.1f}"),
    }
    for axes, (key, (title, form)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        bars = axes.barh([SYSTEMS[name] for name in rows], [row[key] for row in rows.values()], color=colours)
        axes.bar_label(bars, fmt=form, padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xticks=[], ylim=(len(rows) - 0.5, -0.5), xmargin=0.2, frame_on=False)
        axes.tick_params(length=0)
    return figure


def convergence() -> Figure:
    measured = results("convergence")
    width = measured["smoothing_steps"]
    labels = {"pytorch": "Plain PyTorch, bf16", "horizon": "Horizon, bf16", "horizon-fp8": "Horizon, FP8"}
    curves = {}
    for name, label in labels.items():
        smoothed = np.convolve(measured["losses"][name], np.full(width, 1 / width), "valid")
        curves[label] = dict(enumerate(smoothed, width))
    return _curves(curves, "Training loss, smoothed")


def quality() -> Figure:
    curves = {mode.capitalize(): curve for mode, curve in results("quality")["held_out_losses"].items()}
    return _curves(curves, "Held-out loss")


def _curves(curves: dict[str, dict[Any, float]], title: str) -> Figure:
    """The curves lie almost on top of each other, so a second panel has their differences from the first."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    (first_label, first), (losses, gaps) = next(iter(curves.items())), figure.subplots(1, 2)
    for label, curve in curves.items():
        steps = list(map(int, curve))
        losses.plot(steps, list(curve.values()), label=label)
        gaps.plot(steps, [loss - first[step] for step, loss in curve.items()])
    losses.set(xlabel="Step", title=title)
    gaps.set(xlabel="Step", title=f"Difference from “{first_label}”")
    losses.legend()
    return figure


if __name__ == "__main__":
    # With a fixed salt and no date, the same results give the same file.
    matplotlib.rcParams.update({"svg.hashsalt": "horizon", "svg.fonttype": "none"})
    for draw in (throughput, convergence, quality):
        draw().savefig(ROOT / f"docs/images/{draw.__name__}.svg", metadata={"Date": None})
