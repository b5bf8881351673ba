"""Training speed and peak memory of Horizon and its peers, side by side, on random weights and tokens.

    python -m benchmarks.throughput --systems horizon,resident,zero2 --tokens 65536
    python -m benchmarks.throughput --systems horizon-20gib --round-trip
    python -m benchmarks.throughput --systems horizon,resident,reflow --workload mixed --tokens 32768 --steps 10
    python -m benchmarks.throughput --systems horizon --workload mixed --horizon-steps 40 --evaluations 2
    python -m benchmarks.throughput --systems horizon,trl --workload lora --steps 10
    python -m benchmarks.throughput --systems horizon --workload chat
    python -m benchmarks.throughput --systems horizon,horizon-2gpu,horizon-8gpu --tokens 524288
    python -m benchmarks.throughput --systems horizon,resident --model olmoe-7b --resident-rows 2
    python -m benchmarks.throughput --systems horizon --model qwen3.5-4b --layers 12 --time-blocks
    python -m benchmarks.throughput --systems resident --model gpt-oss-20b --layers 2 --peer-attention flex_attention
    python -m benchmarks.throughput --systems horizon --model qwen3-14b --set optim=adamw_8bit

Each system runs in its own process. The exit status is 1 if any of them failed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML, YAMLError

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks.job import HORIZON, LONGEST_ROW_TOKENS, LORA_STEP_TOKENS, PEERS, TRL_PEERS, WORKLOADS, Job  # noqa: E402
from benchmarks.shapes import SHAPES  # noqa: E402

Row = dict[str, Any]

_IDENTITY = ("system", "model", "workload", "tokens_per_step", "row_length")
_SYSTEMS = f"horizon[-<N>gpu][-<N>gib][-fp8][-nf4][-gpu-state], {', '.join(PEERS)}"
_OUTPUT_TAIL_CHARACTERS = 5000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--systems", default="horizon,resident,zero2", help=_SYSTEMS)
    add("--model", default="qwen3-4b", choices=SHAPES)
    add("--layers", type=_positive, help="change the model's depth")
    add("--hidden", type=_positive, help="change the model's width; the MLP and the heads follow")
    add("--workload", default="reference", choices=WORKLOADS, help="; ".join(map(": ".join, WORKLOADS.items())))
    add("--tokens", type=_positive, help="tokens in a step, on all GPUs together (65536); about so many in mixed rows")
    add(
        "--row-length",
        type=_positive,
        help=f"tokens in a row (2048), or the most in unequal ones ({LONGEST_ROW_TOKENS})",
    )
    add("--steps", type=_positive, default=3, help="timed steps (3)")
    add(
        "--warmup",
        type=int,
        choices=range(100),
        metavar="N",
        help="untimed steps (1 for a peer, 2 for Horizon, 3 for chat, and 2 for all on mixed rows)",
    )
    add("--timeout", type=_positive, default=300, help="seconds for each system (300)")
    add("--out", type=Path, help="the file to merge rows into (throughput.json or lora.json in benchmarks/results)")
    add("--run", help="id of this sitting (derived from the boot id)")
    add("--peak-tflops", type=_positive, default=989, help="the GPU's bf16 peak, for MFU (989: H100 and H200)")
    add("--prebuild", action="store_true", help="only compile DeepSpeed's CPU Adam kernels")

    add = parser.add_argument_group("Horizon").add_argument
    add("--set", type=_override, action="append", default=[], metavar="KEY=VALUE", help="any training argument")
    add("--round-trip", action="store_true", help="also export the model and load it, within the same memory peak")
    add("--horizon-steps", type=_positive, help="train on after the timed steps, to this many in all")
    add("--evaluations", type=_positive, default=0, help="evaluate this often on mixed rows, after the timed steps")
    add("--time-blocks", action="store_true", help="trace the steps, to give the blocks' own TFLOP/s")
    add("--from-files", action="store_true", help="write the random model to a temporary folder, and load that")
    add("--model-files", metavar="FOLDER", help="the same, in a folder that stays for later commands")

    add = parser.add_argument_group("peers").add_argument
    add("--peer-attention", default="sdpa", help="transformers' attn_implementation on equal rows (sdpa)")
    add("--resident-rows", type=_positive, default=4, help="most rows in a micro-batch of resident (4)")
    add("--resident-tokens", type=_positive, default=8192, help="most tokens in one, on mixed rows (8192)")
    add("--resident-checkpointing", action="store_true", help="let resident recompute, as the other peers do")
    add("--peer-tokens", type=_positive, default=131072, help="most tokens in another peer's micro-batch (131072)")
    add("--loss-chunk-tokens", type=_positive, default=2048, help="widen Liger's loss chunks to about this (2048)")
    return parser


def plan_jobs(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Job]:
    if options.workload == "lora" and options.tokens:
        parser.error("--workload lora has its recipe's step; leave out --tokens")
    shared = vars(options) | {
        "tokens": LORA_STEP_TOKENS if options.workload == "lora" else options.tokens or 65536,
        "row_length": options.row_length or (2048 if options.workload == "reference" else LONGEST_ROW_TOKENS),
        "overrides": dict(options.set),
    }
    jobs = []
    for system in options.systems.split(","):
        if system not in PEERS and not HORIZON.fullmatch(system):
            parser.error(f"unknown system {system!r}; choose from {_SYSTEMS}")
        warmup = _usual_warmup(system, options.workload) if options.warmup is None else options.warmup
        values = shared | {"system": system, "warmup": warmup}
        jobs.append(Job(**{field.name: values[field.name] for field in fields(Job)}))
        if mistake := _mistake(jobs[-1]):
            parser.error(mistake)
    return jobs


@contextmanager
def jobs_with_files(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Iterator[list[Job]]:
    """The jobs, with the temporary folder that they share under `--from-files`."""
    with tempfile.TemporaryDirectory(prefix="horizon-benchmark-") as folder:
        model_files = options.model_files or (folder if options.from_files else None)
        yield [replace(job, model_files=model_files) for job in plan_jobs(parser, options)]


def _usual_warmup(system: str, workload: str) -> int:
    """Horizon's first step has no update beside it, and during its second the allocator may still grow.

    Steps of mixed rows differ in size, so there every system times the same ones.
    """
    if workload == "reference" and system in PEERS:
        return 1
    return 3 if workload == "chat" else 2


def _mistake(job: Job) -> str | None:
    if not job.mixed and job.tokens % job.row_length:
        return f"--tokens {job.tokens} is not a multiple of the row length, {job.row_length}"
    if job.system in PEERS:
        if job.workload == "chat":
            return f"--workload chat is for Horizon only; leave out {job.system}"
        if (job.workload == "lora") != (job.system in TRL_PEERS):
            return (
                f"--workload lora has the peers {' and '.join(TRL_PEERS)}, which run no other; leave out {job.system}"
            )
        return None
    # The LoRA recipe's micro-batches have two rows.
    if job.rows_per_step % (job.gpus * (2 if job.workload == "lora" else 1)):
        return f"{job.system} cannot share the {job.rows_per_step} rows of a step equally; change --tokens"
    if job.total_steps < job.timed.stop:
        return f"--horizon-steps {job.total_steps} is fewer than the warm-up and the timed steps, {job.timed.stop}"
    if job.evaluations and job.total_steps // job.evaluations < job.timed.stop:
        # An evaluation waits for the update, so the step after it has none beside it and is too fast.
        return f"An evaluation would fall among the timed steps; set --horizon-steps {job.evaluations * job.timed.stop}"
    return None


def run_job(job: Job, timeout_seconds: float, variables: dict[str, str] | None = None) -> tuple[Row | None, str | None]:
    """The row, if the job got that far, and the cause and output, if it failed. `variables` join its environment."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": search_path, **(variables or {})}
    with tempfile.TemporaryDirectory(prefix="horizon-benchmark-") as folder:
        scratch = Path(folder)
        (scratch / "job.json").write_text(json.dumps(asdict(job)))
        with (scratch / "output.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.worker", folder],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
            )
        try:
            cause = f"exit status {process.returncode}" if process.wait(timeout_seconds) else None
        except subprocess.TimeoutExpired:
            cause = f"no end after {timeout_seconds} s"
        finally:
            _stop(process)
        row = json.loads((scratch / "row.json").read_text()) if (scratch / "row.json").exists() else None
        output = (scratch / "output.log").read_text(errors="replace")
    return row, cause and f"{cause}\n{output[-_OUTPUT_TAIL_CHARACTERS:]}"


def merge(row: Row, path: Path, identity: tuple[str, ...] = _IDENTITY) -> list[Row]:
    """Write `row` in place of any that agrees with it in the `identity` columns, and return all the rows."""
    rows = json.loads(path.read_text()) if path.exists() else []
    rows = [old for old in rows if any(old[key] != row[key] for key in identity)] + [row]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(rows, indent=1) + "\n")
    partial.replace(path)
    return rows


def ratios(rows: list[Row], latest: Row) -> list[str]:
    """Horizon against the others on `latest`'s model and step size. Hosts differ, so only within its run."""
    alike = [row for row in rows if all(row[key] == latest[key] for key in ("run", "model", "tokens_per_step"))]
    lines = []
    for ours, other in itertools.product((row for row in alike if row["system"] not in PEERS), alike):
        label = ours["system"] + f" on {ours['workload']}" * (ours["workload"] != "reference")
        if other["system"] in PEERS:
            comparable = all(other[key] == ours[key] for key in ("workload", "row_length"))
            # Steps of mixed rows differ in size, so only the very same ones compare.
            if comparable and ours["workload"] != "reference":
                comparable = other["step_tokens"] == ours["step_tokens"]
        else:
            comparable = ours["workload"] != other["workload"] == "reference" and other["system"] == ours["system"]
        if comparable:
            lines.append(f"{label} / {other['system']}: {ours['tokens_per_second'] / other['tokens_per_second']:.3f}")
    return lines


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.prebuild:
        from benchmarks.peers import prebuild

        prebuild()
        return 0

    out = options.out or ROOT / f"benchmarks/results/{'lora' if options.workload == 'lora' else 'throughput'}.json"
    failed = []
    rows: list[Row] = []
    with jobs_with_files(parser, options) as jobs:
        for job in jobs:
            started = time.perf_counter()
            row, failure = run_job(job, options.timeout)
            if row:
                print(f"{_summary(row)} ({time.perf_counter() - started:.0f} s in all)", flush=True)
                rows = merge(row, out)
            if failure:
                print(f"{job.system} failed: {failure}", flush=True)
                failed.append(job.system)
    for line in ratios(rows, rows[-1]) if rows else []:
        print(line)
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


def _summary(row: Row) -> str:
    parts = [f"{row['tokens_per_second']:,.0f} tokens/s", f"{row['host_bytes_per_parameter']:.2f} host bytes/parameter"]
    if row["gpu_peak_gib"] is not None:
        parts += [
            f"{row['gpu_peak_gib']:.1f} GiB of GPU memory",
            f"MFU {row['mfu']:.1%} ({row['matmul_mfu']:.1%} without attention)",
        ]
    if "block_tflops" in row:
        parts.append(f"blocks at {row['block_tflops']:.0f} TFLOP/s")
    parts.append(f"steps of {' '.join(f'{seconds:.2f}' for seconds in row['step_seconds'])} s")
    if "means" in row:
        means = row.get("whole_run", row)["means"]
        named = (f"{name.removesuffix('_seconds').replace('_', ' ')} {mean:.2f}" for name, mean in means.items())
        compiled = row["compilations"][-1]
        parts += [
            f"on average {', '.join(named)} s",
            f"first step over after {row['first_step_seconds']:.1f} s",
            f"{compiled['frames']} frames and {compiled['graphs']} graphs compiled ({row['late_compilations']} late)",
        ]
    return f"{row['system']} on {row['model']}: {', '.join(parts)}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End a worker that still runs, with the compilers it started, so that the next system has the machine."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if equals:
        with suppress(YAMLError):
            return key, YAML(typ="safe", pure=True).load(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE with a YAML value")


if __name__ == "__main__":
    sys.exit(main())
