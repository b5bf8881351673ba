"""The page's tables: results, settings and versions, and what differs between runs or between a run's starts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from horizon.report.chart import number, text
from horizon.report.figures import summary
from horizon.report.run import ReportedRun, environment_of

Values = Mapping[str, Any]

_RECIPE, _ENVIRONMENT = "Recipe", "Versions and machine"
_UNRECORDED = "not recorded"
_MOST_SAMPLES = 32


def recorded(run: ReportedRun) -> str:
    if run.record is None:
        return "<p>The run has no record of its recipe and versions.</p>"
    return _listed(_ENVIRONMENT, run.environment, unfolded=True) + _listed(_RECIPE, run.settings, unfolded=True)


def samples(run: ReportedRun) -> str:
    """The replies that the log holds from its first step with any, and from its last."""
    log = run.history.state["log_history"] if run.history else []
    lines = [line for line in log if isinstance(line, dict) and isinstance(line.get("samples"), list)]
    sections = []
    for line in lines[:1] + lines[1:][-1:]:
        listed = [sample for sample in line["samples"][:_MOST_SAMPLES] if isinstance(sample, dict)]
        tables = (_table([(name, [_sample_value(value)]) for name, value in sample.items()]) for sample in listed)
        sections.append(_section(f"Replies at step {line.get('step')}", "<br/>".join(tables)))
    return "".join(sections)


def results(runs: Sequence[ReportedRun]) -> str:
    totals = [dict(summary(run)) for run in runs]
    rows = [(label, [each.get(label, "") for each in totals]) for label in _keys(totals)]
    logs = [run.history.path.relative_to(run.folder) if run.history else "none saved" for run in runs]
    rows += [("Device", [run.devices if run.record else _UNRECORDED for run in runs]), ("Log", list(map(str, logs)))]
    return _section("Results", _table(rows, runs))


def differences(runs: Sequence[ReportedRun]) -> str:
    """Among the runs that have a record."""
    known = [run for run in runs if run.record]
    if len(known) < 2:
        return "<p>Settings are not compared, since fewer than two of these runs have a record of them.</p>"
    sections = []
    for title, values in (
        ("Settings that differ", [run.settings for run in runs]),
        ("Versions and machines that differ", [run.environment for run in runs]),
    ):
        pairs = list(zip(runs, values, strict=True))
        keys = _differing([each for run, each in pairs if run.record])
        rows = [(key, [_shown(each.get(key)) if run.record else _UNRECORDED for run, each in pairs]) for key in keys]
        sections.append(_section(title, _table(rows, runs) if rows else "<p>None.</p>"))
    return "".join(sections)


def shared(runs: Sequence[ReportedRun]) -> str:
    known = [run for run in runs if run.record]
    whose = "all runs" if len(known) == len(runs) else ", ".join(run.name for run in known)

    def same(title: str, values: Sequence[Values]) -> str:
        differing = _differing(values)
        return _listed(f"{title} of {whose}", {key: value for key, value in values[0].items() if key not in differing})

    if not known:
        return ""
    return same("Other settings", [run.settings for run in known]) + same(
        "Other versions and hardware", [run.environment for run in known]
    )


def resumptions(runs: Sequence[ReportedRun]) -> str:
    """The tables of settings are of a run's latest start, so this says what was different before."""
    rows = []
    for run in runs:
        starts = run.record.starts if run.record else []
        for before, start in zip([None, *starts], starts, strict=False):
            if before or start.get("resumed_from"):
                label = f"{run.name}, step {start.get('step')}" if len(runs) > 1 else f"Step {start.get('step')}"
                rows.append((label, [str(start.get("time")), "\n".join(_changes(before, start))]))
    return _section("Resumed", _table(rows)) if rows else ""


def _changes(before: dict[str, Any] | None, start: dict[str, Any]) -> list[str]:
    if before is None:
        return [f"From {start['resumed_from']}. What came before is not recorded here."]
    old, new, changed = environment_of(before), environment_of(start), start.get("changed")
    pairs = {key: (old.get(key), new.get(key)) for key in _differing([old, new])}
    for key, change in changed.items() if isinstance(changed, dict) else ():
        pairs[key] = (change.get("from"), change.get("to")) if isinstance(change, dict) else (None, change)
    return [f"{key}: {_shown(a)} \N{RIGHTWARDS ARROW} {_shown(b)}" for key, (a, b) in pairs.items()] or ["No change"]


def _keys(values: Iterable[Values]) -> list[str]:
    return list(dict.fromkeys(key for each in values for key in each))


def _differing(values: Sequence[Values]) -> list[str]:
    return [key for key in _keys(values) if any(each.get(key) != values[0].get(key) for each in values)]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return "unset" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def _sample_value(value: Any) -> str:
    return "none" if value is None else number(value) if isinstance(value, float) else str(value)


def _listed(title: str, values: Values, *, unfolded: bool = False) -> str:
    table = _table([(key, [_shown(value)]) for key, value in values.items()])
    state = ' open=""' if unfolded else ""
    return f"<section><details{state}><summary>{text(title)}</summary>{table}</details></section>"


def _section(title: str, content: str) -> str:
    return f"<section><h2>{text(title)}</h2>{content}</section>"


def _table(rows: Sequence[tuple[str, Sequence[str]]], runs: Sequence[ReportedRun] = ()) -> str:
    """All text is escaped here. With `runs`, each column is headed by one."""
    names = "".join(f'<th><i class="c{index}"></i>{text(run.name)}</th>' for index, run in enumerate(runs))
    head = f"<thead><tr><th></th>{names}</tr></thead>" if runs else ""
    body = "".join(
        f"<tr><th>{text(label)}</th>{''.join(f'<td><div>{text(cell)}</div></td>' for cell in cells)}</tr>"
        for label, cells in rows
    )
    return f"<table>{head}<tbody>{body}</tbody></table>"
