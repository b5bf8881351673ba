"""Horizon as a benchmarked system, through its public interface only."""

import gc
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import compilations
from benchmarks.blocks import block_seconds
from benchmarks.job import HORIZON, LORA, LORA_STEP, TRAINER_SETTINGS, Job, Outcome
from benchmarks.timer import DECLARED_STEPS, StepTimer
from horizon import Trainer, TrainingArguments

Dataset = list[dict[str, list[int]]]


def as_dataset(rows: list[np.ndarray]) -> Dataset:
    return [{"input_ids": ids, "labels": ids} for ids in (row.tolist() for row in rows)]


def training_settings(job: Job) -> dict[str, Any]:
    """Keyword arguments for `TrainingArguments`: the workload's, then the system name's, then those of `--set`."""
    settings: dict[str, Any] = {
        **TRAINER_SETTINGS,
        "max_steps": DECLARED_STEPS,
        "max_length": job.row_length,
        "per_device_train_batch_size": job.rows_per_step // job.gpus,
        "offload": {},
    }
    if job.workload == "chat":
        settings["packing"] = True
    if job.workload == "lora":
        adapter = {f"lora_{key.removeprefix('lora_')}": value for key, value in LORA.items()}
        settings |= {"use_peft": True, **adapter, **LORA_STEP}
        settings["gradient_accumulation_steps"] //= job.gpus
    if job.evaluations:
        settings |= {"eval_strategy": "steps", "eval_steps": job.total_steps // job.evaluations}
    name = HORIZON.fullmatch(job.system)
    assert name is not None
    if job.gpus > 1:
        settings["num_processes"] = job.gpus
    if name["budget_gib"]:
        settings["offload"]["gpu_memory"] = f"{name['budget_gib']}GiB"
    if name["gpu_state"]:
        settings["offload"]["gpu_state"] = "auto"
    if name["fp8"]:
        settings["fp8"] = True
    if name["nf4"]:
        settings["load_in_4bit"] = True
    for key, value in job.overrides.items():
        section, _, leaf = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[leaf] = value
    return settings


def state_format(args: TrainingArguments) -> str:
    master = "fp32 master" if args.offload.master_weights else "bf16 weights with stochastic rounding"
    moments = "8-bit moments" if args.optim == "adamw_8bit" else "fp32 moments"
    base = "NF4" if args.load_in_4bit else "bf16"
    return f"{master}, {moments}{f', for LoRA adapters on a frozen {base} base' * args.use_peft}"


def measure(job: Job, model: Any, dataset: Dataset, held_out: Dataset | None, scratch: Path) -> Iterator[Outcome]:
    """Yields after the timed steps, and again after the round trip, whose failure then loses nothing.

    `model` is a config or a folder.
    """
    settings = training_settings(job)
    trace = scratch / "trace.json"
    traced = {"trace_path": str(trace)} if job.time_blocks else {}
    args = TrainingArguments(output_dir=str(scratch / "output"), **settings | traced)
    timer, compiled = StepTimer(job.total_steps), compilations.CompilationLog()
    started = time.perf_counter()
    trainer = Trainer(model, args, train_dataset=dataset, eval_dataset=held_out, callbacks=[timer, compiled])
    constructed = time.perf_counter()
    trainer.train()

    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    tokens_seen = [0, *(entry["num_input_tokens_seen"] for entry in logged)]
    step_tokens = [after - before for before, after in pairwise(tokens_seen)]

    def means(steps: slice) -> dict[str, float]:
        """What Horizon logged, with the step time that was measured here."""
        names = [name for name in logged[-1] if name.endswith("_seconds")]
        found = {name: statistics.mean(entry[name] for entry in logged[steps]) for name in names}
        return found | {"step_seconds": statistics.mean(timer.step_seconds[steps])}

    columns = {
        "construction_seconds": constructed - started,
        "first_step_seconds": timer.first_step_ended - started,
        "from_files": job.model_files is not None,
        "means": means(job.timed),
        "breakdown": logged[job.timed.stop - 1],
        "compilations": compiled.entries,
        "late_compilations": compilations.late(compiled.entries),
        "compile_seconds": compilations.seconds_by_phase(),
        "round_trip": False,
    }
    if job.time_blocks:
        starts = list(accumulate(timer.step_seconds, initial=timer.first_step_ended - timer.step_seconds[0]))
        columns["block_seconds"] = block_seconds(trace, starts[job.timed.start], starts[job.timed.stop])
    if job.total_steps > job.timed.stop:
        warm = slice(job.warmup, None)
        columns["whole_run"] = {
            "tokens_per_second": sum(step_tokens[warm]) / sum(timer.step_seconds[warm]),
            "step_seconds": timer.step_seconds[warm],
            "step_tokens": step_tokens[warm],
            "means": means(warm),
        }
    outcome = Outcome(
        step_seconds=timer.step_seconds,
        step_tokens=step_tokens,
        losses=[entry["loss"] for entry in logged],
        settings={"optim": args.optim, "state": state_format(args), "max_grad_norm": args.max_grad_norm, **settings},
        extra_columns=columns,
    )
    yield outcome

    if job.round_trip:
        started = time.perf_counter()
        trainer.save_model(str(scratch / "model"))
        saved = time.perf_counter()
        trainer.close()
        del trainer
        gc.collect()
        closed = time.perf_counter()
        # Weights load when they are first needed, so take a step with them.
        args = TrainingArguments(output_dir=str(scratch / "again"), **settings | {"max_steps": 1})
        trainer = Trainer(model=str(scratch / "model"), args=args, train_dataset=dataset, eval_dataset=held_out)
        trainer.train()
        trip = {"round_trip": True, "save_seconds": saved - started, "reload_seconds": time.perf_counter() - closed}
        yield replace(outcome, extra_columns=outcome.extra_columns | trip)
    trainer.close()
