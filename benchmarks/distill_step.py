"""The time, MFU and memory of a distillation step, with random weights and rows of random tokens.

    python -m benchmarks.distill_step

MFU counts the student's forward and backward and the teacher's forward, and no recomputation.
"""

import argparse
import json
import resource
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import environment
from benchmarks.shapes import SHAPES, count_parameters, model_config, operations_per_token
from benchmarks.timer import DECLARED_STEPS, StepTimer
from horizon import Trainer, TrainingArguments

RESULTS = Path(__file__).with_name("results") / "distill_step.json"
_LOGGED = ("loss", "grad_norm", "mfu", "step_seconds", "update_wait_seconds", "upload_wait_seconds")
_PLANNED = ("planned_step_seconds", "planned_gpu_bytes", "planned_host_bytes")


def measure(options: argparse.Namespace) -> dict[str, Any]:
    student, teacher, on_gpu = model_config(options.student), model_config(options.teacher), torch.cuda.is_available()
    steps, rows = options.warm_up + options.steps, options.tokens // options.row_tokens
    ids = np.random.default_rng(0).integers(student.vocab_size, size=(steps * rows, options.row_tokens))
    settings: dict[str, Any] = {
        "stage": "distill",
        "beta": options.beta,
        "per_device_train_batch_size": rows,
        "max_length": options.row_tokens,
        "max_steps": DECLARED_STEPS,
        "learning_rate": 1e-6,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": True,
        "use_cpu": not on_gpu,
        "offload": {"gpu_memory": options.gpu_memory if on_gpu else None},
    }
    timer, data = StepTimer(steps, synchronize=False), [{"input_ids": row} for row in ids]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(output_dir=folder, **settings)
        with closing(Trainer(student, args, train_dataset=data, callbacks=[timer], teacher_model=teacher)) as trainer:
            trainer.train()
    lines = [line for line in trainer.state.log_history if "divergence" in line]
    seconds = statistics.mean(timer.step_seconds[options.warm_up :])
    both = [operations_per_token(each, count_parameters(each)[1], options.row_tokens) for each in (student, teacher)]
    operations = options.tokens * (both[0] + both[1] / 3)
    return {key: getattr(options, key) for key in ("student", "teacher", "tokens", "row_tokens", "peak_tflops")} | {
        "step_seconds": seconds,
        "all_step_seconds": timer.step_seconds,
        "step_operations": operations,
        "counted_by_horizon": trainer.state.total_flos / steps,
        "mfu": operations / seconds / (options.peak_tflops * 1e12) if on_gpu else None,
        "gpu_peak_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else 0,
        "host_peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "log": {name: [line[name] for line in lines] for name in _LOGGED if name in lines[0]},
        "planned": {name: lines[-1][name] for name in _PLANNED},
        "settings": settings,
        "hardware": environment.hardware(),
        "versions": environment.versions(),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--student", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--teacher", choices=SHAPES, default="qwen3-14b")
    parser.add_argument("--tokens", type=int, default=65536, help="in a step")
    parser.add_argument("--row-tokens", type=int, default=2048)
    parser.add_argument("--beta", type=float, default=0.0)
    parser.add_argument("--gpu-memory", default="24GiB")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the GPU's, in dense bf16; by default an H100's")
    parser.add_argument("--warm-up", type=int, default=2, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    if options.tokens % options.row_tokens:
        parser.error("--tokens must be a multiple of --row-tokens")
    row = measure(options)
    options.out.write_text(json.dumps(row, indent=1) + "\n")
    mfu = "" if row["mfu"] is None else f", MFU {row['mfu']:.1%}"
    memory = f"GPU {row['gpu_peak_gib']:.1f} GiB, host {row['host_peak_gib']:.1f} GiB"
    print(f"{row['step_seconds']:.2f} s a step{mfu}; {memory}")


if __name__ == "__main__":
    main()
