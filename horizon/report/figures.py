"""Which totals and charts a run gets, alone or beside others."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from horizon.report.chart import Line, chart, number
from horizon.report.run import ReportedRun

_MAX_OTHER_CHARTS = 24
_NOT_CHARTED = frozenset(
    """step epoch num_input_tokens_seen skipped_steps step_seconds runtime total_flos train_loss train_runtime
    loss grad_norm tokens_per_second learning_rate""".split()  # noqa: SIM905
)
"""Counters, totals, and what has a chart of its own."""
_OF_REPLIES = {
    "reward": "Reward",
    "frac_reward_zero_std": "Share of groups with equal rewards",
    "completions/mean_length": "Tokens in a reply",
    "completions/clipped_ratio": "Share of replies that were cut",
    "entropy": "Entropy",
    "kl": "KL from the reference",
    "clip_ratio/region_mean": "Share of tokens that were clipped",
    "sampling/sampling_logp_difference/mean": "Gap between sampling's and training's log-probabilities",
}
"""The titles of a GRPO run's charts, which come first."""
_DETAILS_OF_REPLIES = ("completions/", "clip_ratio/", "sampling/", "reward_std")


def summary(run: ReportedRun) -> Iterator[tuple[str, str]]:
    state, series = run.history.state if run.history else {}, run.series
    if type(done := state.get("global_step")) is type(planned := state.get("max_steps")) is int:
        yield "Steps", f"{done:,} of {planned:,}"
    for label, name, reduce, unit in (
        ("Last reward", "reward", lambda values: values[-1], 1),
        ("Highest evaluation reward", "eval_reward", np.max, 1),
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
            yield label, number(reduce(values) / unit)


def charts(run: ReportedRun) -> Iterator[str]:
    series = run.series

    def lines(labels: dict[str, str], unit: int = 1) -> list[Line]:
        return [
            Line(label, series[name][0], series[name][1] / unit, dashed=label == "planned")
            for name, label in labels.items()
            if name in series
        ]

    def metric(name: str) -> list[Line]:
        return lines({name: "training", f"eval_{name}": "evaluation"})

    yield from (chart(title, metric(name)) for name, title in _reply_titles(series).items())
    yield chart("Loss", metric("loss"))
    yield chart("Gradient norm", lines({"grad_norm": "before clipping"}))
    yield chart("Tokens per second", lines({"tokens_per_second": f"on {run.devices}"}), from_zero=True)
    waits = {name: f"{name.removesuffix('_wait_seconds')} wait" for name in series if name.endswith("_wait_seconds")}
    yield chart("Seconds in a step", _on_same_steps(lines({"compute_seconds": "compute", **waits})[:5]), stacked=True)
    for kind, title in (("host", "Host memory, GiB"), ("gpu", "GPU memory, GiB")):
        found = lines({f"{kind}_bytes": "used", f"planned_{kind}_bytes": "planned"}, 2**30)
        if any(line.values.any() for line in found):
            yield chart(title, found, from_zero=True)
    yield chart("Learning rate", lines({"learning_rate": "training"}), from_zero=True)
    others = _other_metrics(name.removeprefix("eval_") for name in series)
    yield from (chart(name, metric(name)) for name in others[:_MAX_OTHER_CHARTS])
    yield _left_out(others)


def compared_charts(runs: Sequence[ReportedRun]) -> Iterator[str]:
    """One for each metric, in which a run has a line of its own colour."""

    def lines(name: str, unit: int = 1) -> list[Line]:
        return [
            Line(
                f"{run.name} on {run.devices}" if name in ("tokens_per_second", "step_seconds") else run.name,
                run.series[name][0],
                run.series[name][1] / unit,
                colour=index,
            )
            for index, run in enumerate(runs)
            if name in run.series and (unit == 1 or run.series[name][1].any())
        ]

    names = [name for run in runs for name in run.series]
    for name, title in _reply_titles(names).items():
        yield chart(title, lines(name))
        yield chart(f"{title}, in evaluation", lines(f"eval_{name}"))
    yield chart("Loss", lines("loss"))
    yield chart("Evaluation loss", lines("eval_loss"))
    yield chart("Gradient norm", lines("grad_norm"))
    yield chart("Tokens per second", lines("tokens_per_second"), from_zero=True)
    yield chart("Seconds in a step", lines("step_seconds"), from_zero=True)
    yield chart("Host memory, GiB", lines("host_bytes", 2**30), from_zero=True)
    yield chart("GPU memory, GiB", lines("gpu_bytes", 2**30), from_zero=True)
    yield chart("Learning rate", lines("learning_rate"), from_zero=True)
    others = _other_metrics(names)
    yield from (chart(name, lines(name)) for name in others[:_MAX_OTHER_CHARTS])
    yield _left_out(others)


def _reply_titles(names: Iterable[str]) -> dict[str, str]:
    """By metric. With several reward functions, each has a chart after that of their sum."""
    plain = dict.fromkeys(name.removeprefix("eval_") for name in names)
    if "completions/mean_length" not in plain:
        return {}
    each = {name: f"Reward: {match[1]}" for name in plain if (match := re.fullmatch("rewards/(.+)/mean", name))}
    return {"reward": ""} | dict(list(each.items())[: _MAX_OTHER_CHARTS * (len(each) > 1)]) | _OF_REPLIES


def _other_metrics(names: Iterable[str]) -> list[str]:
    plain = [name for name in dict.fromkeys(names) if not name.endswith(("_seconds", "_bytes"))]
    if titled := _reply_titles(plain):
        plain = [name for name in plain if not _is_of_replies(name.removeprefix("eval_"), titled)]
    return [name for name in plain if name.removeprefix("eval_") not in _NOT_CHARTED]


def _is_of_replies(name: str, titled: Mapping[str, str]) -> bool:
    # The other figures under "rewards/" are DPO's, from a run that is compared with this one.
    is_detail = name.startswith(_DETAILS_OF_REPLIES) or re.fullmatch("rewards/.+/(mean|std)", name)
    return name in titled or bool(is_detail)


def _left_out(names: Sequence[str]) -> str:
    count = len(names) - _MAX_OTHER_CHARTS
    return f"<p>{count:,} more metrics are not shown.</p>" if count > 0 else ""


def _on_same_steps(lines: list[Line]) -> list[Line]:
    """A run that was resumed under another release may log a part for only some of its steps. It is 0 elsewhere."""
    steps = functools.reduce(np.union1d, [line.steps for line in lines], np.zeros(0))
    filled = [Line(line.label, steps, np.zeros(len(steps))) for line in lines]
    for line, whole in zip(lines, filled, strict=True):
        whole.values[np.searchsorted(steps, line.steps)] = line.values
    return filled
