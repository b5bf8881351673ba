"""Why a run does not fit, and the most exact settings under which it would."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from horizon.errors import UsageError
from horizon.plan.hardware import GIB
from horizon.plan.memory import USABLE_SHARE, Plan
from horizon.plan.planner import MOST_ROUNDED_WAVES, Planner
from horizon.plan.workload import Workload
from horizon.store import StateFormat

_ANY_DISK_BYTES = 1 << 60


def choose_plan(planner: Planner, workload: Workload) -> Plan:
    """The plan with the shortest predicted step, or a refusal that says what is missing."""
    plan = planner.search(workload)
    if not planner.fits(plan, workload):
        raise UsageError(explain(planner, plan, workload))
    return plan


def explain(planner: Planner, plan: Plan, workload: Workload) -> str:
    """`plan` is the one that comes nearest to fitting."""
    hardware, least = planner.hardware, planner.estimate(plan, workload)
    # The user's settings are for the machine, and not for one rank's share of it.
    on_host = functools.partial(hardware.whole_host_bytes, store_bytes=planner.layout.host_bytes)
    if (store_bytes := planner.storage.host_bytes(plan.gradients, plan.disk_state_bytes)) > hardware.host_bytes:
        fitting = planner.layout.parameters * hardware.host_bytes / store_bytes
        fixes = [] if planner.blueprint.bf16 else ["set bf16: true (14 bytes a parameter, not 16)"]
        fixes += [*_smaller_stores(planner, workload), "raise offload.host_memory or the container's limit"]
        return (
            f"This model needs {_gib(on_host(store_bytes))} of host memory and {_gib(on_host(hardware.host_bytes))} "
            f"is available: {'; or '.join(fixes)}; or choose a model of at most {_figure(fitting / 1e9)}B parameters"
        )
    if least.disk_bytes > hardware.disk_bytes:
        return (
            f"The run needs {_gib(least.disk_bytes)} at offload.disk_path and {_gib(hardware.disk_bytes)} "
            "is free: choose a larger disk, or take fewer tokens a step"
        )
    if least.device_bytes > plan.usable_bytes:
        routes_bytes = hardware.routes_device_bytes
        kind, needed = "device", least.device_bytes / USABLE_SHARE + routes_bytes
        available = plan.budget_bytes + routes_bytes
    else:
        kind, needed, available = "host", on_host(least.host_bytes), on_host(hardware.host_bytes)
    budget = f"offload.{'gpu' if kind == 'device' else 'host'}_memory of {_gib(needed + GIB / 10)} or more"
    return (
        f"Rows of {workload.row_tokens} tokens need {_gib(needed)} of {kind} memory and {_gib(available)} is "
        f"available; what would help: {', or '.join([budget, *_smaller_steps(planner, plan, workload)])}"
    )


def _gib(size_bytes: float) -> str:
    return f"{_figure(size_bytes / GIB)} GiB"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.1f}"


def _smaller_steps(planner: Planner, plan: Plan, workload: Workload) -> Iterator[str]:
    if planner.blueprint.args.offload.activations != "auto":
        yield "offload.activations: auto"
    if workload.fixed_batch_tokens and workload.fixed_batch_tokens > workload.row_tokens * workload.sides:
        yield "a smaller per_device_train_batch_size, which this model's result depends on"
    if planner.blueprint.bf16 and workload.high_step > MOST_ROUNDED_WAVES * workload.row_tokens:
        yield "fewer rows a step"
    for length in (workload.row_tokens >> halvings for halvings in range(1, workload.row_tokens.bit_length())):
        tokens = length * workload.sides
        shorter = dataclasses.replace(plan, batch_tokens=tokens, first_wave_tokens=tokens, wave_tokens=tokens)
        if planner.fits(shorter, Workload(tokens, length)):
            yield f"max_length: {length}"
            return


def _smaller_stores(planner: Planner, workload: Workload) -> list[str]:
    """The most exact that needs no more disk, and before it any that is more exact still but needs a disk."""
    found: list[str] = []
    hardware = planner.hardware
    for settings, state_format, clips in _from_the_most_exact(planner):
        layout = planner.layout.with_state(state_format)
        variant = functools.partial(Planner, planner.blueprint, layout=layout, clips=clips)
        if settings and _disk_needed(variant(hardware), workload) is not None:
            return [*found, f"set {' and '.join(settings)}"]
        if not found and not hardware.shares_store:
            with_disk = variant(dataclasses.replace(hardware, disk_bytes=_ANY_DISK_BYTES))
            if disk_bytes := _disk_needed(with_disk, workload):
                disk = f"offload.disk_path to a disk with {_gib(disk_bytes)} free"
                found.append(f"set {' and '.join([*settings, disk])} ({'slower' if settings else 'exact, but slower'})")
    frozen_bytes = planner.storage.whole_bytes - planner.layout.host_bytes + planner.layout.weight_bytes
    if frozen_bytes < 0.95 * hardware.host_bytes and planner.layout.gradient_bytes > planner.layout.weight_bytes / 2:
        found.append("train an adapter with use_peft: true")
    return found


def _from_the_most_exact(planner: Planner) -> Iterator[tuple[list[str], StateFormat, bool]]:
    """Clipping goes last, because with it goes the skipping of a step whose gradient is not finite."""
    now = planner.layout.state_format
    unclipped = [False, True] if planner.clips and not planner.hardware.shares_store else [False]
    eight_bit = [False] if now.eight_bit_moments else [False, True]
    no_master = [False, True] if planner.layout.split_master else [False]
    for changes in itertools.product(unclipped, eight_bit, no_master):
        names = "max_grad_norm: 0", "optim: adamw_8bit", "offload.master_weights: false"
        state_format = StateFormat(now.eight_bit_moments or changes[1], now.master_weights and not changes[2])
        yield list(itertools.compress(names, changes)), state_format, planner.clips and not changes[0]


def _disk_needed(planner: Planner, workload: Workload) -> int | None:
    """None if the run does not fit."""
    if planner.storage.least_bytes > planner.hardware.host_bytes:
        return None
    plan = planner.search(workload)
    return planner.estimate(plan, workload).disk_bytes if planner.fits(plan, workload) else None
