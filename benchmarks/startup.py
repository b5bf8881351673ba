"""How long does compilation delay the end of Horizon's first step?

    python -m benchmarks.startup --from-files

One step of the mixed workload runs in three fresh processes: with `torch_compile: false`, with an empty compile cache,
and with that cache full. Each is timed from just before `Trainer(...)`. Other options, such as `--model` and `--set`,
are those of `benchmarks.throughput`.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks import throughput  # noqa: E402
from benchmarks.job import MIXED_STEP_TOKENS, PEERS, Job  # noqa: E402

_ONE_STEP = f"--systems horizon --workload mixed --tokens {MIXED_STEP_TOKENS} --warmup 0 --steps 1"
_SHARED_COLUMNS = ("model", "workload", "tokens_per_step", "from_files", "settings", "hardware", "versions", "run")


def other_caches() -> dict[Path, int]:
    """When each file was written, of Horizon's own cache and of Numba's."""
    own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "horizon"
    numba = Path(os.environ.get("NUMBA_CACHE_DIR") or ROOT / "horizon")
    return {path: path.stat().st_mtime_ns for path in (*own.rglob("*"), *numba.rglob("*.nb[ci]")) if path.is_file()}


def first_step(job: Job, compile_cache: Path, timeout_seconds: float) -> throughput.Row:
    """The job's row, with the names of the files that it wrote to the other caches."""
    before = other_caches()
    folders = {"TORCHINDUCTOR_CACHE_DIR": compile_cache / "inductor", "TRITON_CACHE_DIR": compile_cache / "triton"}
    row, failure = throughput.run_job(job, timeout_seconds, {name: str(path) for name, path in folders.items()})
    if failure or not row:
        raise SystemExit(f"{job.system} failed: {failure}")
    written = sorted(path.name for path, modified in other_caches().items() if before.get(path) != modified)
    print(f"{compile_cache.name}: the first step was over after {row['first_step_seconds']:.1f} s", flush=True)
    return row | {"other_cache_files_written": written}


def measure(job: Job, scratch: Path, timeout_seconds: float) -> dict[str, Any]:
    uncompiled = replace(job, overrides=job.overrides | {"torch_compile": False})
    rows = {"uncompiled": first_step(uncompiled, scratch / "uncompiled", timeout_seconds)}
    if rows["uncompiled"]["other_cache_files_written"]:
        # That run paid for caches which the next two would find warm.
        rows["uncompiled"] = first_step(uncompiled, scratch / "uncompiled-again", timeout_seconds)
    for name in ("empty_cache", "full_cache"):
        rows[name] = first_step(job, scratch / "compiled", timeout_seconds)
    runs = {
        name: {
            "first_step_seconds": row["first_step_seconds"],
            "delay_seconds": row["first_step_seconds"] - rows["uncompiled"]["first_step_seconds"],
            "construction_seconds": row["construction_seconds"],
            "step_seconds": row["step_seconds"][0],
            "frames": row["compilations"][0]["frames"],
            "graphs": row["compilations"][0]["graphs"],
            "compile_seconds": row["compile_seconds"],
            "other_cache_files_written": row["other_cache_files_written"],
        }
        for name, row in rows.items()
    }
    return {"runs": runs, **{key: rows["full_cache"][key] for key in _SHARED_COLUMNS}}


def main(arguments: list[str] | None = None) -> None:
    parser = throughput.build_parser()
    parser.description = __doc__
    options = parser.parse_args([*_ONE_STEP.split(), *(sys.argv[1:] if arguments is None else arguments)])
    with throughput.jobs_with_files(parser, options) as (job, *others):
        if others or job.system in PEERS:
            parser.error("--systems takes one system here, which is Horizon")
        with tempfile.TemporaryDirectory(prefix="horizon-benchmark-") as folder:
            result = measure(job, Path(folder), options.timeout)
    out = options.out or ROOT / "benchmarks/results/startup.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result["runs"], indent=1))


if __name__ == "__main__":
    main()
