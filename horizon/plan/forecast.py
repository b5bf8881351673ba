"""`horizon plan`: what a recipe will need and how fast it will run, without loading any weights."""

import dataclasses
import functools
import math
import shlex
from collections import Counter
from collections.abc import Callable
from typing import Any

from horizon.checkpoint.repository import Repository
from horizon.config import TrainingArguments
from horizon.data import prepare
from horizon.errors import UsageError
from horizon.model import traits
from horizon.model.blueprint import Blueprint
from horizon.model.skeleton import is_vision_language
from horizon.plan import Hardware, Plan, Planner, Workload, gpu_state
from horizon.plan.hardware import GIB
from horizon.plan.machine import OtherMachine, described
from horizon.plan.ranks import RanksModel, Topology, rank_hardware
from horizon.plan.refusal import explain
from horizon.plan.sizing import batching_of, workload_for, workload_of
from horizon.plan.timing import StepTime

_GRADIENT_PLACES = {
    "host": "wait in host memory",
    "device": "wait on the device",
    "ring": "are applied during backward",
}


def forecast(
    args: TrainingArguments,
    cores: int | None = None,
    may_run_flat: Callable[..., bool] | None = None,
    other: OtherMachine | None = None,
) -> dict[str, Any]:
    """Given `may_run_flat`, the check of that name in horizon/verify, this also reads the data for its lengths."""
    assert args.model_name_or_path is not None
    files = Repository(args.model_name_or_path, args.model_revision, args.trust_remote_code)
    blueprint, hardware = described(files, args, other or OtherMachine(), cores)
    config, offload = blueprint.config, args.offload
    step = _workload(blueprint, files, may_run_flat)
    layout, ranks = blueprint.layout, args.num_processes or 1
    nvlink = hardware.card is None or hardware.card.nvlink
    topology = Topology(ranks, fabric="gloo" if not hardware.on_gpu else "nvlink" if nvlink else "pcie")
    planner = Planner(blueprint, rank_hardware(hardware, layout, topology) if ranks > 1 else hardware)
    gpu_state.check_gpu_state(planner)
    plan = planner.search(step)
    estimate, refusal = planner.estimate(plan, step), None if planner.fits(plan, step) else explain(planner, plan, step)
    if ranks > 1:
        model = RanksModel(planner, plan, step, topology)
        time = model.step(model.choose(offload.delivery, offload.reduction))
        host_bytes = planner.hardware.whole_host_bytes(estimate.host_bytes, layout.host_bytes)
        estimate = dataclasses.replace(estimate, host_bytes=host_bytes, time=time)
    step_plan, waves = planner.waves(plan, step, step.usual_step)
    model_bytes = layout.parameters * (config.dtype.itemsize if config.dtype else 2 if blueprint.bf16 else 4)
    saved_bytes = blueprint.adapters.size_bytes if blueprint.adapters else model_bytes
    policies = planner.policies(step_plan, waves[0][0])
    recomputes = not {"keep", "products"}.issuperset(policies)
    bottleneck, relief = _bottleneck(planner, plan, estimate.time, recomputes=recomputes)
    routes_bytes = planner.hardware.routes_device_bytes
    return {
        "parameters": layout.parameters,
        "fits": refusal is None,
        "refusal": refusal and refusal.message,
        "advice": [dataclasses.asdict(advice) for advice in refusal.advice] if refusal else [],
        "device": "gpu" if hardware.on_gpu else "cpu",
        "gpu": hardware.card and hardware.card.name,
        "speed_for": hardware.rates_of,
        "speed_from": _source_of_rates(hardware),
        "cores": hardware.cores,
        "num_processes": ranks,
        "host_bytes": estimate.host_bytes + (0 if hardware.on_gpu else ranks * estimate.device_bytes),
        "host_budget_bytes": hardware.host_bytes,
        "gpu_bytes": planner.peak_bytes(plan, step) + routes_bytes if hardware.on_gpu else 0,
        "gpu_budget_bytes": plan.budget_bytes + routes_bytes if hardware.on_gpu else 0,
        "model_disk_bytes": model_bytes if args.lora_merge else saved_bytes,
        "checkpoint_disk_bytes": saved_bytes + (0 if args.save_only_model else layout.state_bytes),
        "scratch_disk_bytes": estimate.disk_bytes,
        "disk_budget_bytes": hardware.disk_bytes,
        "disk_bytes_per_second": hardware.disk_bytes_per_second,
        "disk_path": offload.disk_path,
        "gradients": plan.gradients,
        "gpu_state_bytes": planner.memory.copies_bytes[plan.kept_units],
        "gpu_state_note": gpu_state.without_effect(planner, plan),
        "gpu_state_speed_up": None if refusal else gpu_state.speed_up(planner, plan, step),
        "tokens_per_step": ranks * step.usual_step,
        "real_lengths": may_run_flat is not None,
        "tokens_per_second": ranks * step.usual_step / estimate.time.total,
        "step_seconds": dataclasses.asdict(estimate.time),
        "bottleneck": bottleneck,
        "relief": relief,
        "micro_batch_tokens": plan.batch_tokens,
        "waves": math.ceil(sum(count for _, count in waves)),
        "activations": dict(Counter(policies)),
    }


def _workload(blueprint: Blueprint, files: Repository, may_run_flat: Callable[..., bool] | None) -> Workload:
    args, config, size = blueprint.args, blueprint.config, blueprint.args.per_device_train_batch_size
    if may_run_flat:
        data = prepare(args, files.read_processor(is_vision_language(config)), config)
        assert data.planned is not None
        check = functools.partial(may_run_flat, config, args, images=data.has_images)
        return workload_of(args, batching_of(blueprint, data, data.planned, check, train=True), data.planned, size)
    row_tokens = args.max_length or getattr(config.get_text_config(), "max_position_embeddings", None)
    if not row_tokens:
        raise UsageError("The model's config gives no longest row, so set max_length")
    same_masks = traits.drops_layers(config) or (blueprint.random and args.full_determinism)
    workload = workload_for(args, row_tokens, size, kept=same_masks or traits.depends_on_split(config))
    return dataclasses.replace(workload, flat=not same_masks and row_tokens >= blueprint.costs.flat_from_tokens)


def _source_of_rates(hardware: Hardware) -> str:
    if hardware.card:
        return "its published figures"
    if hardware.measured:
        return "a probe of this machine"
    return "stored rates (--gpu names another card)" if hardware.on_gpu else "nominal rates (--gpu names a card)"


def _bottleneck(planner: Planner, plan: Plan, time: StepTime, *, recomputes: bool) -> tuple[str, str]:
    activations = planner.blueprint.args.offload.activations
    if max(time.update_wait, time.transfer_wait) < 0.15 * time.total:
        memory = "more device memory" if activations == "auto" else "offload.activations: auto"
        return "compute", f"{memory}, to recompute less" if recomputes else "a faster device"
    in_memory = planner.time.update_seconds(dataclasses.replace(plan, disk_state_bytes=0))
    slow_state = planner.time.update_seconds(plan) > in_memory
    if slow_state if time.update_wait > time.transfer_wait else activations == "disk":
        return "the disk", "a faster disk, or more host memory"
    if time.update_wait > time.transfer_wait:
        return "the update", "more tokens a step, or more cores and memory bandwidth on the host"
    return "transfers", "more tokens a step, or more device memory for larger waves"


def describe(report: dict[str, Any]) -> str:
    def size(key: str) -> str:
        return f"{report[key] / GIB:,.1f} GiB"

    policies = ", ".join(f"{count} {policy}" for policy, count in report["activations"].items())
    lengths = "on average" if report["real_lengths"] else "if every row is max_length (--data reads the rows)"
    cards = f"{report['num_processes']} x " if report["num_processes"] > 1 and report["gpu_bytes"] else "the "
    scratch = (
        f"{size('scratch_disk_bytes')} of {size('disk_budget_bytes')} at disk_path, "
        f"taken to move {report['disk_bytes_per_second'] / 1e9:.3g} GB/s"
        + ". Training needs offload.disk_path set"
        * (not report["disk_path"])
    )
    note = report["gpu_state_note"]
    keeps = bool(report["gpu_state_bytes"]) and not note
    kept = f", where {size('gpu_state_bytes')} of weights and optimizer state stay" * keeps
    lines = {
        "Parameters": f"{report['parameters']:,}",
        "Host memory": f"{size('host_bytes')} of {size('host_budget_bytes')}",
        "GPU memory": f"{size('gpu_bytes')} of {size('gpu_budget_bytes')}" + kept if report["gpu_bytes"] else "no GPU",
        "Disk": f"{size('model_disk_bytes')} for the model, {size('checkpoint_disk_bytes')} for each checkpoint"
        + f", {scratch}" * bool(report["scratch_disk_bytes"]),
        "Gradients": _GRADIENT_PLACES[report["gradients"]],
        "Step": f"{report['tokens_per_step']:,} tokens {lengths}; waves: {report['waves']}; "
        f"micro-batches of {report['micro_batch_tokens']:,} tokens",
        "Blocks": policies,
        "Predicted": f"{report['tokens_per_second']:,.0f} tokens/s on {cards}{report['speed_for']} "
        f"with {report['cores']} host cores, from {report['speed_from']}",
        "Bottleneck": f"{report['bottleneck']}; relieved by {report['relief']}",
        "Fits": "yes" if report["fits"] else f"no. {report['refusal']}",
    }
    tries = [("Try", shlex.join(advice["overrides"])) for advice in report["advice"]]
    tries += [("Faster", gpu_state.advice(ratio))] if (ratio := report["gpu_state_speed_up"]) else []
    tries += [("Note", note)] if note else []
    return "\n".join(f"{name:<13}{text}" for name, text in [*lines.items(), *tries])
