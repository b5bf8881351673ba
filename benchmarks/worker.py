"""Measures one system in a process of its own: `SCRATCH/job.json` in, `SCRATCH/row.json` out."""

import faulthandler
import gc
import json
import math
import os
import resource
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import environment
from benchmarks.job import PEERS, TRL_PEERS, Job, Outcome
from benchmarks.shapes import count_parameters, model_config, operations_per_token, random_model


def measure(job: Job, scratch: Path) -> Iterator[dict[str, Any]]:
    """Rows of results, each more complete than the one before."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu" and job.model != "tiny":
        raise RuntimeError("There is no CUDA device; only --model tiny runs on a CPU.")
    config = model_config(job.model, job.layers, job.hidden)
    config.max_position_embeddings = max(config.max_position_embeddings, job.row_length)
    parameters, active_parameters = count_parameters(model_config(job.model, job.layers, job.hidden))
    rows = job.token_rows(config.vocab_size)
    # Attention's cost for a token follows the length of its own row, so long rows weigh more.
    timed_rows = rows[job.timed.start * job.rows_per_step : job.timed.stop * job.rows_per_step] if job.mixed else rows
    typical_length = sum(len(row) ** 2 for row in timed_rows) / sum(len(row) for row in timed_rows)
    token_operations = operations_per_token(config, active_parameters, typical_length)
    # Read before any system runs, because Reflow narrows this thread's CPU affinity.
    machine = {"hardware": environment.hardware(), "versions": environment.versions()}

    # Each process imports one system only. The calls make generators, so nothing is built before the baseline.
    outcomes: Iterator[Outcome]
    if job.system in TRL_PEERS:
        from benchmarks import trl_peer

        outcomes = trl_peer.measure(job, config, rows, device, scratch)
    elif job.system in PEERS:
        from benchmarks import peers

        outcomes = peers.measure(job, config, rows, device)
    else:
        from benchmarks import streamed

        model = _model_folder(Path(job.model_files) / job.model_label, config, device) if job.model_files else config
        held_out = streamed.as_dataset(job.evaluation_rows(config.vocab_size)) if job.evaluations else None
        outcomes = streamed.measure(job, model, streamed.as_dataset(rows), held_out, scratch)
    if device.type == "cuda":
        _warm_up_cuda(device)
    baseline_bytes = psutil.Process().memory_info().rss

    for outcome in outcomes:
        if len(outcome.losses) != job.total_steps or not all(map(math.isfinite, outcome.losses)):
            raise RuntimeError(f"Expected {job.total_steps} finite losses, got {outcome.losses}.")
        step_seconds = outcome.step_seconds[job.timed]
        step_tokens = outcome.step_tokens[job.timed]
        tokens_per_second = sum(step_tokens) / sum(step_seconds)
        process_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        host_bytes = process_bytes - baseline_bytes
        if job.gpus > 1:
            # Not a peak: the ranks' shares of what they hold now, which counts the store once.
            ranks = [psutil.Process(), *psutil.Process().children()]
            host_bytes = sum(rank.memory_full_info().pss for rank in ranks) - baseline_bytes
        on_gpu, peak_flops = device.type == "cuda", job.gpus * job.peak_tflops * 1e12
        blocks = {}
        if seconds := outcome.extra_columns.get("block_seconds"):
            operations = operations_per_token(config, count_parameters(config, blocks_only=True)[1], typical_length)
            blocks["block_tflops"] = sum(step_tokens) / job.gpus * operations / seconds / 1e12
        yield {
            "system": job.system,
            "model": job.model_label,
            "workload": job.workload,
            "tokens_per_step": job.tokens,
            "row_length": job.row_length,
            "tokens_per_second": tokens_per_second,
            "mfu": tokens_per_second * token_operations / peak_flops if on_gpu else None,
            "matmul_mfu": tokens_per_second * 6 * active_parameters / peak_flops if on_gpu else None,
            "model_tflops": tokens_per_second * token_operations / 1e12,
            **blocks,
            "parameters": parameters,
            "host_bytes_per_parameter": host_bytes / parameters,
            "host_peak_gib": host_bytes / 2**30,
            "process_peak_gib": process_bytes / 2**30,
            "gpu_peak_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None,
            "warmup_seconds": outcome.step_seconds[: job.warmup],
            "step_seconds": step_seconds,
            "step_tokens": step_tokens,
            "losses": outcome.losses,
            **outcome.extra_columns,
            "settings": outcome.settings,
            **machine,
            "run": job.run or environment.run_id(),
        }


def _model_folder(folder: Path, config: Any, device: torch.device) -> str:
    """The random model as files, which are written unless they are there."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        # Small shards, so that writing stays below the host peak of training.
        random_model(config, device).save_pretrained(partial, max_shard_size="1GB")
        os.sync()  # Otherwise the disk would be busy during this run, and not during the next.
        partial.rename(folder)
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return str(folder)


def _warm_up_cuda(device: torch.device) -> None:
    """Load the context, cuBLAS and cuDNN, whose host memory is the same for every system and every model."""
    torch.cuda.set_device(device)
    heads = torch.randn(1, 8, 512, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    (attended @ heads.mT).float().logsumexp(-1).sum().backward()
    torch.cuda.synchronize()
    del heads, attended
    torch.cuda.empty_cache()


def main(scratch: Path) -> int:
    # A time-out arrives as SIGTERM. The stacks show where the system was stuck, and unwinding releases the lock
    # on a half-built torch extension, for which every later system would wait.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        for row in measure(Job(**json.loads((scratch / "job.json").read_text())), scratch):
            (scratch / "row.partial").write_text(json.dumps(row))
            (scratch / "row.partial").replace(scratch / "row.json")
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    # An orderly exit waits for the peers' worker threads and unpins tens of gigabytes piece by piece.
    os._exit(main(Path(sys.argv[1])))
