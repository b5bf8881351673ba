"""A chart as inline SVG, whose size does not grow with the number of points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from horizon.train.console import printable

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 520, 10, 214
_COLUMNS = 231
"""More points than this are drawn as each column's mean and range."""
_MAX_DOTS = 40
_LOG_RATIO = 20
"""Positive values whose highest is this many times their median get a logarithmic axis."""


@dataclass
class Line:
    """One series of a chart."""

    label: str
    steps: np.ndarray
    values: np.ndarray
    dashed: bool = False
    colour: int | None = None
    """Unset, its place among the chart's lines."""


def text(value: object) -> str:
    """A value from the user, escaped for the page."""
    return escape(printable(str(value)))


def number(value: float) -> str:
    return "not finite" if math.isnan(value) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def chart(title: str, lines: Sequence[Line], *, from_zero: bool = False, stacked: bool = False) -> str:
    """A figure element, or nothing if there are no lines. Stacked lines must have the same steps."""
    if not lines:
        return ""
    steps = np.concatenate([line.steps for line in lines])
    x = _Axis(steps.min(), steps.max(), _LEFT, _RIGHT, integer=True)
    columns = [_columns(line, x) for line in lines]
    if stacked:
        tops = np.cumsum([np.nan_to_num(mean) for _, mean, _, _ in columns], axis=0)
    values = np.append(tops, 0) if stacked else np.concatenate([line.values for line in lines])
    y = _value_axis(values[~np.isnan(values)], from_zero=from_zero or stacked)
    marks = _grid(x, y)
    colours = [index if line.colour is None else line.colour for index, line in enumerate(lines)]
    for index, (line, (at, mean, low, high)) in enumerate(zip(lines, columns, strict=True)):
        if stacked:
            # A lone point has no width, so it becomes a bar.
            across = x(at) if len(at) > 1 else x(at) + np.array([-20, 20])
            edges = [
                np.broadcast_to(y(edge), across.shape) for edge in (tops[index] - np.nan_to_num(mean), tops[index])
            ]
            shapes = [_area("area", across, *edges)]
        else:
            known = ~np.isnan(mean)
            shapes = _curve(x(at[known]), y(mean[known]), y(low[known]), y(high[known]), line.dashed)
        marks.append(f'<g class="c{colours[index]}">{"".join(shapes)}</g>')
    gaps = np.unique(np.concatenate([line.steps[np.isnan(line.values)] for line in lines]))
    marks += [f'<path class="gap" d="M{at:.0f} {_BOTTOM}v-9"/>' for at in np.unique(x(gaps).round())]
    legend = [
        f'<li><i class="c{colour}"></i>{text(line.label)} <b>{number(line.values[-1])}</b></li>'
        for colour, line in zip(colours, lines, strict=True)
    ]
    if len(gaps):
        legend.append(f'<li><i class="gap"></i><b>{len(gaps):,}</b> not finite, first at step {gaps[0]:,.0f}</li>')
    scale = " <small>log scale</small>" if y.logarithmic else ""
    return (
        f"<figure><h2>{text(title)}{scale}</h2>"
        f'<svg viewBox="0 0 548 238" role="img" aria-label="{text(title)}">{"".join(marks)}</svg>'
        f"<ul>{''.join(legend)}</ul></figure>"
    )


class _Axis:
    """A scale from values to pixels, with its ticks. `integer` keeps the ticks on whole numbers."""

    def __init__(
        self, low: float, high: float, start: float, end: float, *, integer: bool = False, logarithmic: bool = False
    ) -> None:
        self._low, self._high = low, high
        self.logarithmic, self._start, self._end = logarithmic, start, end
        if logarithmic:
            self._low, self._high = math.floor(math.log10(low)), math.ceil(math.log10(high))
            self.ticks = 10.0 ** np.arange(self._high, self._low - 1, -math.ceil((self._high - self._low) / 6))
            return
        if high - low <= max(1e-5 * abs(high), 1e-100):
            margin = max(high - low, 1) if integer else abs(high) / 10 if abs(high) > 1e-100 else 1
            low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
        rough = max((high - low) / 5, integer)
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        first, last = (math.ceil, math.floor) if integer else (math.floor, math.ceil)
        self.ticks = np.arange(first(low / gap), last(high / gap) + 1) * float(gap)
        self._low, self._high = (low, high) if integer else (self.ticks[0], self.ticks[-1])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        share = ((np.log10(values) if self.logarithmic else values) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)


def _value_axis(values: np.ndarray, *, from_zero: bool) -> _Axis:
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    logarithmic = not from_zero and low > 1e-100 and high > _LOG_RATIO * np.median(values)
    return _Axis(min(low, 0) if from_zero else low, high, _BOTTOM, _TOP, logarithmic=bool(logarithmic))


def _columns(line: Line, x: _Axis) -> list[np.ndarray]:
    """The step and the mean, lowest and highest finite value of each column that has points."""
    if len(line.steps) <= _COLUMNS:
        return [line.steps, line.values, line.values, line.values]
    column = np.floor((x(line.steps) - _LEFT) / (_RIGHT - _LEFT) * _COLUMNS).clip(max=_COLUMNS - 1)
    _, starts, sizes = np.unique(column, return_index=True, return_counts=True)
    counts = np.add.reduceat(~np.isnan(line.values), starts, dtype=np.int64)
    mean = np.add.reduceat(np.nan_to_num(line.values), starts) / np.where(counts, counts, np.nan)
    ranges = [extreme.reduceat(line.values, starts) for extreme in (np.fmin, np.fmax)]
    return [np.add.reduceat(line.steps, starts) / sizes, mean, *ranges]


def _grid(x: _Axis, y: _Axis) -> list[str]:
    def label(value: float) -> str:
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 and value.is_integer() else f"{value:.7g}"

    rules = [
        f'<path class="rule" d="M{_LEFT} {at:.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{at + 4:.1f}" text-anchor="end">{label(tick)}</text>'
        for tick, at in zip(y.ticks, y(y.ticks), strict=True)
    ]
    return rules + [
        f'<text x="{at:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>'
        for tick, at in zip(x.ticks, x(x.ticks), strict=True)
    ]


def _curve(across: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray, dashed: bool) -> list[str]:
    shapes = [_area("range", across, low, high)] if (low != high).any() else []
    shapes.append(f'<polyline class="{"dashed" if dashed else "solid"}" points="{_points(across, mean)}"/>')
    if len(across) <= (1 if dashed else _MAX_DOTS):
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in zip(across, mean, strict=True)]
    return shapes


def _area(kind: str, across: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> str:
    return f'<polygon class="{kind}" points="{_points(across, upper)} {_points(across[::-1], lower[::-1])}"/>'


def _points(across: np.ndarray, heights: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, heights, strict=True))
