"""How many parameters a second does each AdamW kernel update, on one thread and on all?

    python -m benchmarks.kernels

The kernels take turns on tensors far larger than the caches, through the update queue, and each keeps its best round.
The exit status is 1 if a compact kernel is slower than the exact one on all threads.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks import environment  # noqa: E402
from horizon.optim import Hyperparameters, Optimizer  # noqa: E402
from horizon.store import Layout, StateFormat, Store, TensorSpec  # noqa: E402
from horizon.store.machine import usable_cores  # noqa: E402

FORMATS = {
    "exact": StateFormat(),
    "8-bit moments": StateFormat(eight_bit_moments=True),
    "no master weights": StateFormat(master_weights=False),
    "both": StateFormat(eight_bit_moments=True, master_weights=False),
}
SETTINGS = Hyperparameters(1e-5, 0.9, 0.999, 1e-8, 0.1, 1.0)


def new_layout(state_format: StateFormat, tensors: int, elements: int) -> Layout:
    specs = [TensorSpec(str(index), (elements,), torch.bfloat16, True, decays=True) for index in range(tensors)]
    return Layout({spec.name: [spec] for spec in specs}, state_format)


def fill(store: Store) -> Store:
    values = (torch.randn(store.weight("0").shape, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    for name in store.steps:
        store.weight(name).copy_(values)
        store.gradient(name).copy_(values)
    return store


def update_seconds(queue: Optimizer, names: set[str]) -> float:
    started = time.perf_counter()
    queue.submit(names, 1.0, SETTINGS)
    queue.wait()
    return time.perf_counter() - started


def measure(threads: int, elements: int, rounds: int) -> list[dict[str, object]]:
    stores = {name: fill(Store(new_layout(form, threads, elements))) for name, form in FORMATS.items()}
    rows = []
    for count in sorted({1, threads}):
        queues, names = {name: Optimizer(store, count) for name, store in stores.items()}, set(map(str, range(count)))
        turns = [{name: update_seconds(queue, names) for name, queue in queues.items()} for _ in range(rounds)]
        for name, queue in queues.items():
            rate = count * elements / min(turn[name] for turn in turns)
            rows.append({"kernel": name, "threads": count, "parameters_per_second": rate})
            queue.close()
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--elements", type=int, default=32 << 20, help="for each thread")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/kernels.json")
    options = parser.parse_args()
    rows = measure(usable_cores(), options.elements, options.rounds)
    for row in rows:
        print(f"{row['kernel']:18} {row['threads']:3} threads {row['parameters_per_second'] / 1e9:6.2f}e9 a second")
    exact, *compact = (row["parameters_per_second"] for row in rows[-len(FORMATS) :])
    result = {"passed": min(compact) >= exact, "rows": rows, "elements_per_thread": options.elements}
    result |= {"hardware": environment.hardware(), "versions": environment.versions(), "run": environment.run_id()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
