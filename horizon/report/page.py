"""Which charts a run gets, and the page around them."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from horizon.errors import UsageError
from horizon.report.chart import Line, chart, number, text
from horizon.report.history import find_history

Series = dict[str, np.ndarray]

_MAX_OTHER_CHARTS = 24
_NOT_CHARTED = frozenset(
    """step epoch num_input_tokens_seen skipped_steps step_seconds runtime total_flos train_loss train_runtime
    loss grad_norm tokens_per_second learning_rate""".split()  # noqa: SIM905
)
"""Counters, totals, and what has a chart of its own."""
_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2330; --faint: #5f6878; --rule: #e2e5ea }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1d2129; --ink: #e6e9ee; --faint: #9aa3b2; --rule: #313743 }
}
body { margin: 0 auto; padding: 24px; max-width: 1200px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px } h2 { margin: 0 0 8px; font-size: 15px }
p, dt, small, ul { color: var(--faint); font-weight: normal } b { color: var(--ink) }
dl { display: flex; flex-wrap: wrap; gap: 12px 36px; margin: 20px 0 } dd { margin: 0; font-size: 20px }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)) }
figure { margin: 0; padding: 16px; background: var(--card); border: 1px solid var(--rule); border-radius: 8px }
ul { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 4px 0 0; padding: 0; list-style: none }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px; background: currentColor }
svg { overflow: visible } text { fill: var(--faint); font-size: 11px } .rule { stroke: var(--rule) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
.dashed { stroke-dasharray: 6 4 } circle, polygon { fill: currentColor } .range { opacity: .22 } .area { opacity: .85 }
.c0 { color: #2f7ed8 } .c1 { color: #e08a00 } .c2 { color: #12a17b } .c3 { color: #b565c9 } .c4 { color: #7d8796 }
.gap { color: #e0342f; stroke: currentColor; stroke-width: 2 }
"""


def write_report(folder: Path, path: Path) -> None:
    history = find_history(folder)
    series, name = history.series(), text(Path(os.path.abspath(folder)).name)  # noqa: PTH100 (a link keeps its name)
    facts = "".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in _summary(history.state, series))
    note = (
        "Each chart is by step, and its legend gives the last value. Where points are dense, "
        "the line is their mean and the band their range."
        if "loss" in series
        else "The run has logged no training step. Lower logging_steps to see them."
    )
    page = f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: Horizon run</title><style>{_STYLE}</style></head>
<body><h1>{name}</h1><p>From {text(history.path.relative_to(folder))}. {note}</p>
<dl>{facts}</dl>
<main>{"".join(_charts(series))}</main></body></html>
"""
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None


def _summary(state: dict[str, object], series: Series) -> Iterator[tuple[str, str]]:
    if type(done := state.get("global_step")) is type(planned := state.get("max_steps")) is int:
        yield "Steps", f"{done:,} of {planned:,}"
    for label, name, summary, unit in (
        ("Last loss", "loss", lambda values: values[-1], 1),
        ("Lowest evaluation loss", "eval_loss", np.min, 1),
        ("Median tokens/s", "tokens_per_second", np.median, 1),
        ("Tokens", "num_input_tokens_seen", np.max, 1),
        ("Most host GiB", "host_bytes", np.max, 2**30),
        ("Most GPU GiB", "gpu_bytes", np.max, 2**30),
        ("Skipped steps", "skipped_steps", np.sum, 1),
    ):
        values = series[name][1] if name in series else np.zeros(0)
        values = values if name == "loss" else values[~np.isnan(values)]
        if len(values) and (unit == 1 or values.any()):
            yield label, number(summary(values) / unit)


def _charts(series: Series) -> Iterator[str]:
    def lines(labels: dict[str, str], unit: int = 1) -> list[Line]:
        return [
            Line(label, series[name][0], series[name][1] / unit, dashed=label == "planned")
            for name, label in labels.items()
            if name in series
        ]

    def metric(name: str) -> list[Line]:
        return lines({name: "training", f"eval_{name}": "evaluation"})

    yield chart("Loss", metric("loss"))
    yield chart("Gradient norm", lines({"grad_norm": "before clipping"}))
    yield chart("Tokens per second", lines({"tokens_per_second": "training"}), from_zero=True)
    waits = {name: f"{name.removesuffix('_wait_seconds')} wait" for name in series if name.endswith("_wait_seconds")}
    yield chart("Seconds in a step", _on_same_steps(lines({"compute_seconds": "compute", **waits})[:5]), stacked=True)
    for kind, title in (("host", "Host memory, GiB"), ("gpu", "GPU memory, GiB")):
        found = lines({f"{kind}_bytes": "used", f"planned_{kind}_bytes": "planned"}, 2**30)
        if any(line.values.any() for line in found):
            yield chart(title, found, from_zero=True)
    yield chart("Learning rate", lines({"learning_rate": "training"}), from_zero=True)
    names = dict.fromkeys(name.removeprefix("eval_") for name in series if not name.endswith(("_seconds", "_bytes")))
    others = [name for name in names if name not in _NOT_CHARTED]
    yield from (chart(name, metric(name)) for name in others[:_MAX_OTHER_CHARTS])
    if len(others) > _MAX_OTHER_CHARTS:
        yield f"<p>{len(others) - _MAX_OTHER_CHARTS:,} more metrics are not shown.</p>"


def _on_same_steps(lines: list[Line]) -> list[Line]:
    """A run that was resumed under another release may log a part for only some of its steps. It is 0 elsewhere."""
    steps = functools.reduce(np.union1d, [line.steps for line in lines], np.zeros(0))
    filled = [Line(line.label, steps, np.zeros(len(steps))) for line in lines]
    for line, whole in zip(lines, filled, strict=True):
        whole.values[np.searchsorted(steps, line.steps)] = line.values
    return filled
