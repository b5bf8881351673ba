"""Write the results into the tables of docs/benchmarks.md and docs/multi-gpu.md.

    python -m benchmarks.tables

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function of this file.
"""

import itertools
import json
import re
import statistics
import string
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.grpo_step import against_horizon
from benchmarks.job import HORIZON, MIXED_STEP_TOKENS, PEERS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "docs/benchmarks.md", ROOT / "docs/multi-gpu.md"]
SYSTEMS = {
    "horizon": "Horizon",
    "horizon-24gib": "Horizon in 24 GiB",
    "horizon-fp8": "Horizon with FP8",
    "resident": "All on the GPU",
    "reflow": "DeepSpeed Reflow",
    "zero3": "DeepSpeed ZeRO-3 offload",
    "zero2": "DeepSpeed ZeRO-Offload",
    "fsdp2": "FSDP2 offload",
    "trl": "TRL",
    "trl-no-checkpointing": "TRL without gradient checkpointing",
    "transformers": "transformers' `Trainer`",
}
HEADLINE = "qwen3-4b", MIXED_STEP_TOKENS, "mixed"
"""The model, the tokens a step and the workload of the README's chart and ratios."""
_MODELS = {"olmoe-7b": "OLMoE-7B", "gpt-oss-20b": "gpt-oss-20b", "gemma3-4b": "Gemma 3 4B", "gemma4": "Gemma 4"}
_MEMORY = ["GPU GiB", "Host GiB", "Host bytes a parameter"]

Row = dict[str, Any]
Table = Iterator[list[str]]
"""The heading, and then each line."""


def results(name: str) -> Any:
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def side_by_side(model: str, tokens: int, workload: str = "reference") -> dict[str, Row]:
    """The rows that were measured on the same host as Horizon's, by system."""
    keys, wanted = ("model", "tokens_per_step", "workload"), (model, tokens, workload)
    return _beside_horizon(row for row in results("throughput") if tuple(row[key] for key in keys) == wanted)


def _beside_horizon(candidates: Iterable[Row]) -> dict[str, Row]:
    """Steps of mixed rows differ in size, so there a row must also have timed the very same steps."""
    rows = {row["system"]: row for row in candidates}
    ours = rows["horizon"]
    keys = ("run",) if ours["workload"] == "reference" else ("run", "step_tokens")
    return {name: rows[name] for name in SYSTEMS if name in rows and all(rows[name][key] == ours[key] for key in keys)}


def mixed() -> Table:
    yield ["System", "Rows", "Real tokens/s", "Horizon on mixed rows against it", "MFU", *_MEMORY]
    ours, *others = side_by_side("qwen3-4b", MIXED_STEP_TOKENS, "mixed").values()
    equal = side_by_side("qwen3-4b", MIXED_STEP_TOKENS)["horizon"]
    for row in (ours, *[equal] * (equal["run"] == ours["run"]), *others):
        figures = _rate(row), _ratio(ours, row), f"{row['mfu']:.1%}"
        yield [_system(row), "Equal" if row is equal else "Mixed", *figures, *_memory(row)]


def lora() -> Table:
    yield ["System", "Real tokens/s", "Horizon against it", "GPU GiB", "Host GiB"]
    rows = _beside_horizon(results("lora"))
    for row in rows.values():
        yield [_system(row), _rate(row), _ratio(rows["horizon"], row), *_peaks(row)]


def startup() -> Table:
    yield ["Compilation", "Seconds to the end of the first step", "Delay"]
    runs = results("startup")["runs"]
    for name, label in (("uncompiled", "Off"), ("empty_cache", "Empty cache"), ("full_cache", "Full cache")):
        yield [label, f"{runs[name]['first_step_seconds']:.1f}", f"{runs[name]['delay_seconds']:.1f}"]


def small_model() -> Table:
    yield ["System", "Median step, s", "Mean step, s", "Whole command, s", "Last loss", "Largest gap in the loss"]
    measured = results("small_model")
    for name, gap in (("horizon", f"{measured['largest_relative_gap']:.2%}"), ("transformers", "")):
        run = measured["systems"][name]
        steps = [f"{run[f'{kind}_step_seconds']:.3f}" for kind in ("median", "mean")]
        yield [SYSTEMS[name], *steps, f"{run['command_seconds']:.0f}", f"{run['losses'][-1]:.3f}", gap]


def speed() -> Table:
    yield ["Tokens a step", "System", "Tokens/s", "Against the fastest peer", "Against all on the GPU", "MFU", *_MEMORY]
    for tokens in (16384, 65536, 262144):
        rows = side_by_side("qwen3-4b", tokens)
        rates = {name: row["tokens_per_second"] for name, row in rows.items()}
        bases = max(rate for name, rate in rates.items() if name in PEERS and name != "resident"), rates["resident"]
        for name, row in rows.items():
            ratios = [f"{rates[name] / base:.2f}" for base in bases]
            yield [f"{tokens:,}", SYSTEMS[name], _rate(row), *ratios, f"{row['mfu']:.1%}", *_memory(row)]


def gpu_state() -> Table:
    yield ["Model", "Tokens a step", "Tokens/s", "Against the default", "Against all on the GPU", "MFU", *_MEMORY[:2]]
    measured = results("throughput")
    for ours in (row for row in measured if row["system"] == "horizon-gpu-state"):
        keys = "model", "tokens_per_step", "workload", "run"
        beside = {row["system"]: row for row in measured if all(row[key] == ours[key] for key in keys)}
        ratios = [_ratio(ours, beside[name]) if name in beside else "" for name in ("horizon", "resident")]
        figures = _rate(ours), *ratios, f"{ours['mfu']:.1%}"
        yield [_model(ours), f"{ours['tokens_per_step']:,}", *figures, *_peaks(ours)]


def models() -> Table:
    """A line for each shape and host, since only rows from one host compare."""
    speed = ["Tokens/s", "MFU without attention", "The blocks' TFLOP/s", "Against all on the GPU", "On mixed rows"]
    yield ["Model", "Tokens a step", "Host", *speed, "GPU GiB"]
    rows = {(row["model"], row["run"], row["system"], row["workload"]): row for row in results("models")}
    hosts = list(dict.fromkeys(run for _, run, _, _ in rows))
    for model, run in itertools.product(dict.fromkeys(model for model, _, _, _ in rows), hosts):
        if ours := rows.get((model, run, "horizon", "reference")):
            resident, unequal = (
                rows.get((model, run, "resident", "reference")),
                rows.get((model, run, "horizon", "mixed")),
            )
            blocks = f"{ours['block_tflops']:.0f}" if "block_tflops" in ours else ""
            ratios = _ratio(ours, resident) if resident else "", _ratio(unequal, ours) if unequal else ""
            figures = _rate(ours), f"{ours['matmul_mfu']:.1%}", blocks, *ratios, f"{ours['gpu_peak_gib']:.1f}"
            yield [_model(ours), f"{ours['tokens_per_step']:,}", string.ascii_uppercase[hosts.index(run)], *figures]


def models_on_long_rows() -> Table:
    yield ["Model", "Tokens in the row", "GPU GiB"]
    for row in results("models"):
        if row["system"] == "horizon-40gib":
            yield [_model(row), f"{row['row_length']:,}", f"{row['gpu_peak_gib']:.1f}"]


def sweep() -> Table:
    yield ["System", "Shape", "Parameters", "TFLOP/s", *_MEMORY]
    for row in results("sweep"):
        size = f"{row['parameters'] / 1e9:.2f}B"
        yield [_system(row), _shape(row), size, f"{row['model_tflops']:.0f}", *_memory(row)]


def long_context() -> Table:
    yield ["System", "Model", "Tokens in the row", "Seconds for the step", *_MEMORY]
    for row in results("long_context"):
        yield [_system(row), _model(row), f"{row['row_length']:,}", f"{_seconds(row):.0f}", *_memory(row)]


def capacity() -> Table:
    yield ["System", "Model", "State", "Tokens a step", "Tokens/s", "MFU", *_MEMORY]
    for row in results("capacity"):
        state = row["settings"]["state"] + ", partly on disk" * ("disk_path" in row["settings"]["offload"])
        figures = f"{row['tokens_per_step']:,}", _rate(row), f"{row['mfu']:.1%}"
        yield [_system(row), _model(row), state, *figures, *_memory(row)]


def quantised() -> Table:
    yield ["System", "Model", "Tokens a step", "Tokens/s", "Share of the GPU's peak", *_MEMORY]
    for row in results("quantised"):
        # A frozen weight has no gradient, so it takes four operations a token where `matmul_mfu` counts six.
        figures = f"{row['tokens_per_step']:,}", _rate(row), f"{row['matmul_mfu'] * 4 / 6:.1%}"
        yield [_system(row), _model(row), *figures, *_memory(row)]


def generate() -> Table:
    yield ["Replies", "Prompts", "New tokens/s", "transformers' `generate`", "Horizon against it", "GPU GiB"]
    for row in (row for row in results("generate") if "speed_ratio" in row):
        rates = _rate(row), f"{row['transformers_tokens_per_second']:,.0f}", f"{row['speed_ratio']:.2f}"
        yield [str(row["replies"]), _prompts(row), *rates, f"{row['peak_gpu_bytes'] / 2**30:.1f}"]


def generate_streamed() -> Table:
    yield ["Model", "GiB streamed for each token", "New tokens/s", "Share of what the link allows", "GPU GiB"]
    for row in (row for row in results("generate") if row["streamed_bytes"]):
        streamed, peak = (f"{row[key] / 2**30:.1f}" for key in ("streamed_bytes", "peak_gpu_bytes"))
        yield [_model(row), streamed, _rate(row), f"{row['share_of_link']:.0%}", peak]


def grpo_step() -> Table:
    yield ["System", "Model", "Replies", "Prompts", "Seconds a step", "Horizon against it", *_MEMORY[:2]]
    measured = results("grpo_step")
    for row in measured:
        system = _system(row) + (f" in {row['gpu_memory'].replace('GiB', ' GiB')}" if row["gpu_memory"] else "")
        ratio = f"{times:.2f}" if (times := against_horizon(row, measured)) else ""
        case = _model(row), str(row["replies"]), _prompts(row)
        yield [system, *case, f"{row['step_seconds']:.1f}", ratio, *_peaks(row)]


def distill_step() -> Table:
    yield ["Tokens a step", "Seconds a step", "MFU", *_MEMORY[:2]]
    row = results("distill_step")
    yield [f"{row['tokens']:,}", f"{row['step_seconds']:.2f}", f"{row['mfu']:.1%}", *_peaks(row)]


def predictions() -> Table:
    yield ["System", "Model", "Tokens a step", "Host peak", "GPU peak", "Step time"]
    for row in itertools.chain(*map(results, ("throughput", "models", "sweep", "capacity", "quantised"))):
        # A system that is named after a commit has that commit's planner.
        if HORIZON.fullmatch(row["system"]) and "planned_step_seconds" in (planned := row.get("breakdown", {})):
            step_seconds = row.get("means", planned)["planned_step_seconds"]
            predicted = planned["planned_host_bytes"], planned["planned_gpu_bytes"], step_seconds
            measured = row["host_peak_gib"] * 2**30, row["gpu_peak_gib"] * 2**30, _seconds(row)
            errors = [f"{ours / real - 1:+.1%}" for ours, real in zip(predicted, measured, strict=True)]
            tokens = f"{row['tokens_per_step']:,}" + ", mixed rows" * (row["workload"] == "mixed")
            yield [_system(row), _model(row), tokens, *errors]


def experts() -> Table:
    yield ["System", "Tokens/s", "MFU", *_MEMORY]
    for row in side_by_side("olmoe-7b", 65536).values():
        yield [_system(row), _rate(row), f"{row['mfu']:.1%}", *_memory(row)]


def packing() -> Table:
    yield ["Rows", "Real tokens/s", "Against equal rows"]
    rows = {row["workload"]: row for row in results("packing")}
    for workload, label in (("reference", "Equal"), ("chat", "Chat-like, packed")):
        share = rows[workload]["tokens_per_second"] / rows["reference"]["tokens_per_second"]
        yield [label, _rate(rows[workload]), f"{share:.0%}"]


def compact() -> Table:
    rates = {(row["kernel"], row["threads"]): row["parameters_per_second"] for row in results("kernels")["rows"]}
    threads, quality = sorted({count for _, count in rates}), results("quality")
    yield ["State", "Gain in held-out loss", "Against exact", *(f"Billion updates/s, threads: {n}" for n in threads)]
    for mode, gain in quality["gains"].items():
        gap = f"{quality['relative_gaps'][mode]:+.1%}"
        yield [mode.capitalize(), f"{gain:.3f}", gap, *(f"{rates[mode, count] / 1e9:.2f}" for count in threads)]


def nf4_learning() -> Table:
    curves = results("nf4_learning")["held_out_losses"]
    yield ["Held-out loss after step", *curves["bf16"]]
    for base, curve in curves.items():
        yield [f"Base in {base}", *(f"{loss:.3f}" for loss in curve.values())]


def disk() -> Table:
    measured = results("disk")
    write, read = (measured["disk_bytes_per_second"][way] / 1e9 for way in ("write", "read"))
    yield ["On the disk", f"Share of its speed ({write:.1f} GB/s writing, {read:.1f} reading)"]
    for name, row in measured["rows"].items():
        yield [name.capitalize(), f"{row['share']:.0%}"]


def scaling() -> Table:
    rows = results("scaling")["rows"]
    yield ["Model", "Tokens a step, each GPU", *(f"GPUs: {count}" for count in sorted({row["gpus"] for row in rows}))]
    for (_, tokens), group in itertools.groupby(rows, lambda row: (row["model"], row["tokens_per_gpu"])):
        line = list(group)
        rates = [row["predicted_tokens_per_second"] for row in line]
        yield [_model(line[0]), f"{tokens:,}", *(f"{rate:,} ({rate / rates[0]:.2f}x)" for rate in rates)]


def _system(row: Row) -> str:
    name = row["system"].replace("-nf4", " on NF4").replace("-gpu-state", " with `gpu_state`")
    return SYSTEMS.get(name) or re.sub(r"-(\d+)gib", r" in \1 GiB", name).replace("horizon", "Horizon")


def _model(row: Row) -> str:
    name = re.sub(r"-(layers|hidden).*", "", row["model"])
    name = _MODELS.get(name) or re.sub(r"-a?[\d.]+b", lambda size: size[0].upper(), name.capitalize())
    return ", ".join(filter(None, [name, _shape(row)]))


def _shape(row: Row) -> str:
    changes = re.findall(r"-(layers|hidden)(\d+)", row["model"])
    return ", ".join(f"{value} {'layers' if key == 'layers' else 'wide'}" for key, value in changes)


def _rate(row: Row) -> str:
    return f"{row['tokens_per_second']:,.0f}"


def _ratio(ours: Row, other: Row) -> str:
    return f"{ours['tokens_per_second'] / other['tokens_per_second']:.2f}"


def _seconds(row: Row) -> float:
    return statistics.mean(row["step_seconds"])


def _prompts(row: Row) -> str:
    return "Equal" if row["equal_prompts"] else "Unequal"


def _peaks(row: Row) -> list[str]:
    return [f"{row[key]:.1f}" for key in ("gpu_peak_gib", "host_peak_gib")]


def _memory(row: Row) -> list[str]:
    return [*_peaks(row), f"{row['host_bytes_per_parameter']:.1f}"]


def _markdown(table: Iterable[list[str]]) -> str:
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in table)
    return "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *lines])


def with_tables(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        table: Callable[[], Table] = globals()[match[1]]
        return f"<!-- {match[1]} -->\n{_markdown(table())}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", filled, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
