"""A small real model on short chats: `horizon train` at its defaults, against a plain `transformers.Trainer` script.

    python -m benchmarks.small_model HuggingFaceTB/SmolLM2-135M-Instruct

Both get the same recipe, and so the same rows in the same order. Each is a command of its own, timed from its start to
its exit, which includes the imports, the last checkpoint and the saved model. A step's time leaves out logging.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks import environment  # noqa: E402
from benchmarks.docstring_chats import chats  # noqa: E402

COMMANDS = {"transformers": ["-m", "benchmarks.plain_trainer"], "horizon": ["-m", "horizon", "train"]}


def run_command(system: str, recipe: dict[str, Any], scratch: Path) -> dict[str, Any]:
    output_dir, recipe_path = scratch / system, scratch / f"{system}.json"
    recipe_path.write_text(json.dumps(recipe | {"output_dir": str(output_dir)}))
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    started = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-P", *COMMANDS[system], str(recipe_path)],
        env=os.environ | {"PYTHONPATH": search_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    command_seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(f"{system} failed: exit status {process.returncode}\n{process.stdout[-5000:]}")
    history = json.loads((output_dir / "trainer_state.json").read_bytes())["log_history"]
    steps = [entry for entry in history if "loss" in entry]
    step_seconds = [entry["step_seconds"] for entry in steps]
    return {
        "median_step_seconds": statistics.median(step_seconds),
        "mean_step_seconds": statistics.mean(step_seconds),
        "command_seconds": command_seconds,
        "tokens": steps[-1]["num_input_tokens_seen"],
        "step_seconds": step_seconds,
        "losses": [entry["loss"] for entry in steps],
        "last_log": steps[-1],
    }


def compare(ours: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    gaps = [abs(loss / expected - 1) for loss, expected in zip(ours["losses"], plain["losses"], strict=True)]
    return {
        "same_tokens": ours["tokens"] == plain["tokens"],
        "largest_relative_gap": max(gaps),
        "mean_relative_gap": statistics.mean(gaps),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    add("--name", help="the model's name in the results, if not the folder's or the id's")
    add("--data", type=Path, help="JSON lines of `messages`, in place of the standard library's docstrings")
    add("--steps", type=int, default=50)
    add("--rows", type=int, default=16, help="in a step (16)")
    add("--out", type=Path, default=ROOT / "benchmarks/results/small_model.json")
    options = parser.parse_args(arguments)
    if min(options.steps, options.rows) < 1:
        parser.error("--steps and --rows must be at least 1")

    count = options.steps * options.rows
    if options.data:
        lines = [line for line in options.data.read_bytes().splitlines() if line.strip()][:count]
        if len(lines) < count:
            parser.error(f"{options.data} has {len(lines)} rows, and one pass needs {count}")
    else:
        lines = [json.dumps(row).encode() for row in chats(count)]
    data = b"\n".join(lines) + b"\n"
    model = options.model
    if not Path(model).is_dir():
        # Here, so that neither command's time holds the download.
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"])
    settings = {
        "max_steps": options.steps,
        "per_device_train_batch_size": options.rows,
        "max_length": 1024,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
    }
    systems = {}
    with tempfile.TemporaryDirectory(prefix="horizon-benchmark-") as folder:
        (rows := Path(folder) / "rows.jsonl").write_bytes(data)
        recipe = {"model_name_or_path": model, "datasets": [str(rows)], **settings}
        for system in COMMANDS:
            systems[system] = run = run_command(system, recipe, Path(folder))
            print(
                f"{system}: a step takes {run['median_step_seconds']:.3f} s (median) or {run['mean_step_seconds']:.3f} "
                f"(mean), and the command {run['command_seconds']:.1f}; {run['tokens']:,} tokens",
                flush=True,
            )

    result = compare(systems["horizon"], systems["transformers"]) | {
        "model": options.name or Path(options.model).name,
        "data": options.data.name if options.data else "the standard library's docstrings",
        "data_sha256": hashlib.sha256(data).hexdigest(),
        "settings": settings,
        "systems": systems,
        "hardware": environment.hardware(),
        "versions": environment.versions(),
        "run": environment.run_id(),
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    largest, mean = result["largest_relative_gap"], result["mean_relative_gap"]
    print(f"The losses differ by {largest:.3%} at most, and by {mean:.3%} on average")


if __name__ == "__main__":
    main()
