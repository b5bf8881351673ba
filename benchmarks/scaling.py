"""What the step-time model predicts for 1, 2, 4 and 8 H100s. Nothing is measured, and no GPU is needed.

    python -m benchmarks.scaling

To measure instead: python -m benchmarks.throughput --systems horizon,horizon-2gpu,horizon-4gpu --tokens 262144
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks.shapes import SHAPES, model_config  # noqa: E402
from horizon import TrainingArguments  # noqa: E402
from horizon.model.blueprint import Blueprint  # noqa: E402
from horizon.plan import Hardware, Planner, Workload  # noqa: E402
from horizon.plan.ranks import RanksModel, Topology, rank_hardware  # noqa: E402
from horizon.plan.refusal import choose_plan  # noqa: E402

GPU_BYTES = 78 << 30
HOST_BYTES = 2 << 40
ROW_TOKENS = 2048


def predict(blueprint: Blueprint, gpus: int, tokens_per_gpu: int, cores: int, fabric: Any) -> dict[str, Any]:
    topology, workload = Topology(gpus, fabric=fabric), Workload(tokens_per_gpu, ROW_TOKENS)
    hardware = Hardware(GPU_BYTES, HOST_BYTES, cores)
    if gpus > 1:
        hardware = rank_hardware(hardware, blueprint.layout, topology)
    planner = Planner(blueprint, hardware)
    plan = choose_plan(planner, workload)
    # One GPU is taken at its best, which includes ways to hide the update that several ranks do not have.
    time, routes = planner.estimate(plan, workload).time, None
    if gpus > 1:
        model = RanksModel(planner, plan, workload, topology)
        time = model.step(routes := model.choose("auto", "auto"))
    return {
        "gpus": gpus,
        "tokens_per_gpu": tokens_per_gpu,
        "predicted_tokens_per_second": round(gpus * tokens_per_gpu / time.total),
        "predicted_step_seconds": {lane: round(seconds, 3) for lane, seconds in dataclasses.asdict(time).items()},
        "routes": routes and dataclasses.asdict(routes),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", default=["qwen3-4b", "qwen3-14b", "qwen3-32b"], choices=SHAPES)
    add("--gpus", nargs="+", type=int, default=[1, 2, 4, 8], choices=range(1, 65), metavar="N")
    add("--tokens", nargs="+", type=int, default=[16384, 65536, 262144], help="for each GPU in a step")
    add("--cores", type=int, default=64, help="of the host, whatever the number of GPUs (64)")
    add("--fabric", default="nvlink", choices=("nvlink", "pcie"), help="what joins the GPUs")
    add("--out", type=Path, default=ROOT / "benchmarks/results/scaling.json")
    options = parser.parse_args(arguments)
    if min(options.tokens) < ROW_TOKENS or options.cores < 1:
        parser.error(f"--tokens must be at least {ROW_TOKENS}, and --cores at least 1")
    rows = []
    for name in options.models:
        blueprint = Blueprint(model_config(name), TrainingArguments(use_cpu=True, bf16=True, torch_compile=True))
        for tokens in options.tokens:
            line = [predict(blueprint, gpus, tokens, options.cores, options.fabric) for gpus in options.gpus]
            rows += [{"model": name, **row} for row in line]
            rates = [row["predicted_tokens_per_second"] for row in line]
            cells = [f"{rate:,} ({rate / rates[0]:.2f}x)" for rate in rates]
            print(f"| {name} | {tokens:,} | {' | '.join(cells)} |")
    assumed = {"gpu": "H100 80GB", "cores": options.cores, "fabric": options.fabric, "row_length": ROW_TOKENS}
    report = {"kind": "predictions of horizon/plan/ranks.py, not measurements", "assumed": assumed, "rows": rows}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
