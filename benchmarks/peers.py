"""The systems that Horizon is measured against: all on the GPU, DeepSpeed, and FSDP2.

Note [Rehearsal]
Triton compiles a kernel again when a size becomes, or stops being, a multiple of 16, and cuDNN plans attention for each
new shape. A long run soon has met them all, but a few steps of mixed rows would meet them while they are timed. So a
model of one layer first goes through every micro-batch.
"""

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import flat
from benchmarks.job import LEARNING_RATE, MAX_GRAD_NORM, Job, Outcome
from benchmarks.shapes import first_layer_only, random_model
from horizon.model.delta_rule import without_tuning
from horizon.store.machine import usable_cores


@dataclass(frozen=True)
class MicroBatch:
    arguments: dict[str, Any]
    """The model's."""
    share: float
    """Of the step's targets, and so of its loss."""

    def to(self, device: torch.device) -> "MicroBatch":
        moved = {name: value.to(device) for name, value in self.arguments.items() if torch.is_tensor(value)}
        return MicroBatch(self.arguments | moved, self.share)


# Trains one whole step, and returns its loss.
Step = Callable[[Sequence[MicroBatch]], torch.Tensor]

_PINNED = {"device": "cpu", "pin_memory": True}
_ZERO: dict[str, dict[str, Any]] = {
    "zero2": {"stage": 2},
    "zero3": {"stage": 3, "offload_param": _PINNED},
    "reflow": {"stage": 3, "reflow": {}, "sub_group_size": 200_000_000, "reduce_bucket_size": 200_000_000},
}


def measure(job: Job, config: Any, rows: list[np.ndarray], device: torch.device) -> Iterator[Outcome]:
    has_scans = "linear_attention" in (getattr(config, "layer_types", None) or ())
    # transformers then runs fla's kernels just as Horizon does.
    with without_tuning(device) if has_scans and device.type == "cuda" else nullcontext():
        yield _train(job, config, rows, device)


def _train(job: Job, config: Any, rows: list[np.ndarray], device: torch.device) -> Outcome:
    # Torch's default is one thread for each physical core, or whatever OMP_NUM_THREADS was left at.
    torch.set_num_threads(usable_cores())
    resident = job.system == "resident"
    checkpointing = job.resident_checkpointing or not resident
    if job.mixed:
        flat.check_layers(config)
    attention = flat.ATTENTION if job.mixed else job.peer_attention
    step_rows = [rows[step * job.rows_per_step :][: job.rows_per_step] for step in range(job.total_steps)]
    groups = group_rows(job, step_rows)
    steps = [_micro_batches(job, config, step, liger=device.type == "cuda") for step in groups]
    settings: dict[str, Any] = {
        "attention": attention,
        "checkpointing": checkpointing,
        "max_grad_norm": MAX_GRAD_NORM,
        "state": "bf16 weights and moments" if resident else "fp32 master and moments",
        "threads": torch.get_num_threads(),
    }
    if job.mixed:
        settings["micro_batch_tokens"] = [[sum(map(len, group)) for group in step] for step in groups]
    else:
        settings["micro_batch_rows"] = len(groups[0][0])
    if device.type == "cuda":
        _use_liger(config.model_type)
        settings["liger"] = {"loss_chunk_tokens": job.loss_chunk_tokens}
        if job.mixed:
            # As in Horizon. Otherwise the cached blocks of one micro-batch are of no use to a slightly larger one.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if job.mixed:
        _rehearse(random_model(first_layer_only(config), device, attention).train(), steps, device)

    model = random_model(config, device, attention).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    if resident:
        step = _resident_step(model)
    elif job.system == "fsdp2":
        step = _fsdp2_step(model, device)
    else:
        settings["deepspeed"] = _deepspeed_config(job, len(steps[0][0].arguments["input_ids"]), len(steps[0]))
        step = _deepspeed_step(model, settings["deepspeed"])
    if device.type == "cuda":
        # Building the model on the GPU is this benchmark's short cut, so it is not held against the peer.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    step_seconds, losses = [], []
    for micro_batches in steps:
        started = time.perf_counter()
        losses.append(step([micro_batch.to(device) for micro_batch in micro_batches]).item())
        if device.type == "cuda":
            torch.cuda.synchronize()
        step_seconds.append(time.perf_counter() - started)
        print(f"step {len(losses)}: {step_seconds[-1]:.2f} s, loss {losses[-1]:.4f}", flush=True)
    return Outcome(step_seconds, [sum(map(len, step)) for step in step_rows], losses, settings)


def group_rows(job: Job, steps: list[list[np.ndarray]]) -> list[list[list[np.ndarray]]]:
    """The rows of each micro-batch of each step: in as few micro-batches as the job allows, of about one size."""
    resident = job.system == "resident"
    if not job.mixed:
        most_rows = job.resident_rows if resident else max(1, job.peer_tokens // job.row_length)
        size = max(count for count in range(1, most_rows + 1) if job.rows_per_step % count == 0)
        return [[rows[start : start + size] for start in range(0, len(rows), size)] for rows in steps]
    counts = [flat.fewest_groups(rows, job.resident_tokens if resident else job.peer_tokens) for rows in steps]
    if job.system in _ZERO:
        # DeepSpeed updates after a fixed number of micro-batches.
        counts = [max(counts)] * len(steps)
    return [flat.divide(rows, count) for rows, count in zip(steps, counts, strict=True)]


def generating_without_cudnn(model: Any) -> Any:
    """cuDNN's attention prepares each new shape for about a second, and transformers' cache has one at every token."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    generate = weakref.WeakMethod(model.generate)  # In a cycle, a model that is dropped would keep its memory.

    def without_cudnn(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(kernels):
            return generate()(*args, **kwargs)

    model.generate = without_cudnn
    return model


def prebuild() -> None:
    """Compile DeepSpeed's two CPU Adam kernels into torch's extension cache."""
    from deepspeed.ops.op_builder.cpu import CPUAdamBuilder, ReflowCPUAdamBuilder

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda builder: builder.load(), [CPUAdamBuilder(), ReflowCPUAdamBuilder()]))


def _use_liger(model_type: str) -> None:
    """Patch transformers for every model of this type that the process builds from now on."""
    import liger_kernel.transformers as liger
    from liger_kernel.transformers.model.qwen3 import lce_forward
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if model_type == "olmoe":
        # Liger has no patch for OLMoE, whose norms, rotation and loss are Qwen3's. The experts keep torch's grouped_mm.
        olmoe: Any = import_module("transformers.models.olmoe.modeling_olmoe")
        olmoe.OlmoeRMSNorm = liger.LigerRMSNorm
        olmoe.apply_rotary_pos_emb = liger.liger_rotary_pos_emb
        olmoe.OlmoeForCausalLM.forward = lce_forward
    else:
        MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]()


def _micro_batches(job: Job, config: Any, groups: list[list[np.ndarray]], *, liger: bool) -> list[MicroBatch]:
    targets = [sum(len(row) - 1 for row in rows) for rows in groups]
    micro_batches = []
    for rows, count in zip(groups, targets, strict=True):
        if job.mixed:
            arguments = flat.collate(rows)
        else:
            arguments = dict.fromkeys(("input_ids", "labels"), torch.from_numpy(np.stack(rows)))
        if liger:
            # Liger sizes its chunks of logits by the micro-batch. Those of a small one are too short to fill the GPU.
            values = arguments["input_ids"].numel() * config.hidden_size
            arguments["chunk_mem_const"] = max(1, job.loss_chunk_tokens * config.vocab_size // values)
        micro_batches.append(MicroBatch(arguments | {"use_cache": False}, count / sum(targets)))
    return micro_batches


def _rehearse(model: Any, steps: list[list[MicroBatch]], device: torch.device) -> None:
    """See Note [Rehearsal]."""
    for micro_batches in steps:
        _accumulate(model, [micro_batch.to(device) for micro_batch in micro_batches])


def _accumulate(model: Any, micro_batches: Sequence[MicroBatch]) -> torch.Tensor:
    losses = []
    for micro_batch in micro_batches:
        loss = model(**micro_batch.arguments).loss * micro_batch.share
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def _resident_step(model: Any) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(micro_batches: Sequence[MicroBatch]) -> torch.Tensor:
        loss = _accumulate(model, micro_batches)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _fsdp2_step(model: Any, device: torch.device) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _become_only_rank()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (1,))
    for module in (*model.model.layers, model):
        # The shards on the host are the fp32 master. One block at a time, so that it never lies whole on the GPU.
        for parameter in module.parameters():
            if parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda"),
        )
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(micro_batches: Sequence[MicroBatch]) -> torch.Tensor:
        loss = _accumulate(model, micro_batches)
        with torch.no_grad():
            # One rank holds every shard, so the norm needs no collective.
            gradients = [parameter.grad.to_local() for parameter in parameters]
            factor = MAX_GRAD_NORM / (torch.nn.utils.get_total_norm(gradients).item() + 1e-6)
            if factor < 1:
                torch._foreach_mul_(gradients, factor)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _deepspeed_config(job: Job, micro_batch_rows: int, micro_batches: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": micro_batch_rows,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.0}},
        "zero_optimization": {"offload_optimizer": _PINNED, "overlap_comm": True, **_ZERO[job.system]},
    }


def _deepspeed_step(model: Any, config: dict[str, Any]) -> Step:
    import deepspeed

    _become_only_rank()
    # DeepSpeed edits the dictionary that it is given, and this one is also the record of the settings.
    engine, *_ = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=deepcopy(config))

    def step(micro_batches: Sequence[MicroBatch]) -> torch.Tensor:
        losses = []
        for micro_batch in micro_batches:
            loss = engine(**micro_batch.arguments).loss * micro_batch.share
            # DeepSpeed divides by the number of micro-batches.
            engine.backward(loss * len(micro_batches))
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    return step


def _become_only_rank() -> None:
    """Set what a launcher would. With any of these missing, DeepSpeed looks for MPI."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
