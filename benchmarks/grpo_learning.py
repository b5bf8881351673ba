"""Does GRPO improve a real model on held-out prompts? It runs recipes/arithmetic.yaml.

    python -m benchmarks.grpo_learning [--model FOLDER] [key=value ...]
    python -m benchmarks.grpo_learning --draw

Each evaluation scores sampled replies, and one greedy reply to each prompt. The exit status is 1 unless both shares of
right answers rise by 10 points. `--draw` only draws the results into docs/images/, and needs matplotlib.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import environment
from horizon import Trainer
from horizon.config import load_recipe
from recipes import arithmetic

ROOT = Path(__file__).resolve().parents[1]
LEAST_GAIN = 0.1
CURVES = {"reward": "Training prompts, sampled", "eval_reward": "Held out, sampled", "eval_greedy": "Held out, greedy"}
_ALSO_RECORDED = ("completions/mean_length", "entropy", "sampling/sampling_logp_difference/mean", "step_seconds")


def greedy(completions: list[Any], answer: list[int], **_: Any) -> dict[str, float]:
    return {"greedy": statistics.mean(arithmetic.correct(completions, answer))}


def measure(model: str | None, overrides: list[str]) -> dict[str, Any]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        arithmetic.write_data(Path(folder))
        places = [f"datasets.0.path={folder}/train.jsonl", f"eval_datasets.0.path={folder}/eval.jsonl"]
        places += [f"output_dir={folder}/run", "save_strategy=no", "disable_tqdm=true"]
        args = load_recipe(ROOT / "recipes/arithmetic.yaml", [*places, *overrides])
        with closing(Trainer(model, args, reward_funcs=arithmetic.correct, compute_metrics=greedy)) as trainer:
            if trainer.train().global_step % args.eval_steps:
                trainer.evaluate()
            log = trainer.state.log_history
    curves = {name: {line["step"]: line[name] for line in log if name in line} for name in (*CURVES, *_ALSO_RECORDED)}
    gains = {name: curves[name][max(curves[name])] - curves[name][0] for name in ("eval_reward", "eval_greedy")}
    samples = [line["samples"] for line in log if "samples" in line]
    return {
        "passed": min(gains.values()) >= LEAST_GAIN,
        "gains": gains,
        "curves": curves,
        "first_and_last_samples": samples[:1] + samples[-1:],
        "seconds": time.perf_counter() - started,
        "model": Path(model or args.model_name_or_path).name,
        "overrides": overrides,
    }


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label in CURVES.items():
        curve = results["curves"][name]
        style = {"marker": "o"} if name.startswith("eval_") else {"color": "#9aa3ad"}
        axes.plot(list(map(int, curve)), list(curve.values()), label=label, **style)
    axes.set(xlabel="Step", title="Share of replies with the right sum", ylim=(0, 1))
    axes.legend()
    # With a fixed salt and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "horizon", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", help="a folder or a Hub id, in place of the recipe's")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/grpo_learning.json")
    parser.add_argument("--draw", action="store_true")
    options = parser.parse_args(arguments)
    if options.draw:
        draw(json.loads(options.out.read_text()), ROOT / "docs/images/grpo.svg")
        return 0
    result = measure(options.model, options.overrides)
    result |= {"hardware": environment.hardware(), "versions": environment.versions(), "run": environment.run_id()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    for name in result["gains"]:
        print(f"{CURVES[name]}: {', '.join(f'{share:.1%}' for share in result['curves'][name].values())}")
    print(f"{result['seconds']:.0f} s in all")
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
