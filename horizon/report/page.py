"""The page around the charts and tables of one run, or of several."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from horizon.errors import UsageError
from horizon.report import figures, tables
from horizon.report.chart import text
from horizon.report.run import ReportedRun, read_runs

_TITLE_END = ": Horizon run</title>"
_STYLED_COLOURS = 5
_HUE_STEP_DEGREES = 137.5
"""The golden angle, which keeps any number of hues apart."""
_HOW_TO_READ = (
    "Each chart is by step, and its legend gives the last value. Where points are dense, "
    "the line is their mean and the band their range."
)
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
section { margin: 16px 0; padding: 16px; background: var(--card); border: 1px solid var(--rule); border-radius: 8px;
  overflow-x: auto }
table { width: 100%; border-collapse: collapse } summary { cursor: pointer; font-size: 15px; font-weight: bold }
th, td { padding: 4px 24px 4px 0; border-top: 1px solid var(--rule); text-align: left; vertical-align: top }
th { white-space: nowrap } thead th { border: 0 } td { width: 1200px }
tbody th { min-width: 15em; color: var(--faint); font-weight: normal }
td div { min-width: 7em; max-height: 9em; overflow-y: auto; white-space: pre-wrap } details table { margin-top: 8px }
.gap { color: #e0342f; stroke: currentColor; stroke-width: 2 }
"""


def write_report(folders: Path | Sequence[Path], path: Path | None = None) -> Path:
    """Without a `path`, the page goes into the first run's folder, where it replaces only an earlier page."""
    runs = read_runs([folders] if isinstance(folders, Path) else folders)
    if path is None:
        path = runs[0].folder / ("report.html" if len(runs) == 1 else "comparison.html")
        with suppress(OSError):  # There is no such file, or writing it will fail too.
            if _TITLE_END.encode() not in path.read_bytes():
                raise UsageError(f"Horizon did not write {path}. Move it, or name another file with --output.")
    hues = {index: index * _HUE_STEP_DEGREES % 360 for index in range(_STYLED_COLOURS, len(runs))}
    colours = "".join(f".c{index} {{ color: hsl({hue} 60% 48%) }}" for index, hue in hues.items())
    page = f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{text(", ".join(run.name for run in runs))}{_TITLE_END}<style>{_STYLE}{colours}</style></head>
<body>{_one_run(runs[0]) if len(runs) == 1 else _several_runs(runs)}</body></html>
"""
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    return path


def _one_run(run: ReportedRun) -> str:
    if run.history is None:
        note = "The run has saved no log yet. It does so with each checkpoint, and with the final model."
    else:
        advice = "The run has logged no training step. Lower logging_steps to see them."
        note = f"From {text(run.history.path.relative_to(run.folder))}. "
        note += _HOW_TO_READ if "loss" in run.series else advice
    facts = "".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in figures.summary(run))
    return f"""<h1>{text(run.name)}</h1><p>{note}</p>
<dl>{facts}</dl>
<main>{"".join(figures.charts(run))}</main>
{tables.samples(run)}{tables.recorded(run)}{tables.resumptions([run])}"""


def _several_runs(runs: Sequence[ReportedRun]) -> str:
    return f"""<h1>{len(runs)} runs</h1><p>{_HOW_TO_READ}</p>
{tables.results(runs)}{tables.differences(runs)}
<main>{"".join(figures.compared_charts(runs))}</main>
{tables.resumptions(runs)}{tables.shared(runs)}"""
