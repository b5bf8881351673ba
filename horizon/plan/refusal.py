"""Why a run does not fit, and the words for the settings under which it would."""

from dataclasses import dataclass
from typing import Any

from horizon.errors import UsageError
from horizon.plan.advice import for_a_smaller_step, for_a_smaller_store, size_unit
from horizon.plan.hardware import GIB
from horizon.plan.memory import USABLE_SHARE, Plan
from horizon.plan.planner import Planner
from horizon.plan.ranks import whole_hardware
from horizon.plan.trial import DISK_SIZE, GPU, GPU_MEMORY, HOST_MEMORY, Trial
from horizon.plan.workload import Workload

_SCRATCH_FOLDER = "scratch"


@dataclass(frozen=True)
class Advice:
    """One way to make a run fit."""

    text: str
    """With the settings as a recipe has them."""
    overrides: list[str]
    """The same as words to add to `horizon plan`."""


@dataclass(frozen=True)
class Refusal:
    """A message that names the cause and each piece of advice."""

    message: str
    advice: list[Advice]


def choose_plan(planner: Planner, workload: Workload) -> Plan:
    """The plan with the shortest predicted step, or a refusal that says what is missing."""
    plan = planner.search(workload)
    if not planner.fits(plan, workload):
        raise UsageError(explain(planner, plan, workload).message)
    return plan


def explain(planner: Planner, plan: Plan, workload: Workload) -> Refusal:
    """`plan` is the one that comes nearest to fitting."""
    hardware, least, layout = planner.hardware, planner.estimate(plan, workload), planner.layout
    # The user's settings are for the machine, and not for one rank's share of it.
    run = Trial(planner.blueprint, whole_hardware(hardware, layout), workload)

    def host_shortage(rank_bytes: int) -> str:
        needed_bytes = hardware.whole_host_bytes(rank_bytes, layout.host_bytes)
        return f"{_gib(needed_bytes)} of host memory and {_gib(run.machine.host_bytes)} is available"

    if (store_bytes := planner.storage.host_bytes(plan.gradients, plan.disk_state_bytes)) > hardware.host_bytes:
        advice = [_advice(trial, run) for trial in for_a_smaller_store(run)]
        billions = _figure(layout.parameters * hardware.host_bytes / store_bytes / 1e9)
        fixes = [*(each.text for each in advice), f"choose a model of at most {billions}B parameters"]
        if planner.blueprint.teacher:
            fixes[-1] = f"choose a smaller student or teacher, whose weights take {_gib(layout.reference_bytes)}"
        return Refusal(f"This model needs {host_shortage(store_bytes)}: {'; or '.join(fixes)}", advice)
    rows = f"Rows of {workload.row_tokens} tokens need"
    if least.disk_bytes > hardware.disk_bytes:
        cause = f"The run needs {_gib(least.disk_bytes)} at offload.disk_path and {_gib(hardware.disk_bytes)} is free"
    elif least.device_bytes > plan.usable_bytes:
        routes_bytes = hardware.routes_device_bytes
        needed_bytes = least.device_bytes / USABLE_SHARE + routes_bytes
        available_bytes = plan.budget_bytes + routes_bytes
        cause = f"{rows} {_gib(needed_bytes)} of device memory and {_gib(available_bytes)} is available"
    else:
        cause = f"{rows} {host_shortage(least.host_bytes)}"
    advice = [_advice(trial, run) for trial in for_a_smaller_step(run)]
    return Refusal(f"{cause}: {'; or '.join(each.text for each in advice) or 'choose a smaller model'}", advice)


def _gib(size_bytes: float) -> str:
    return f"{_figure(size_bytes / GIB)} GiB"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.1f}"


def _advice(trial: Trial, run: Trial) -> Advice:
    values = {key: _written(key, value) for key, value in trial.settings.items()}
    keys = {key: value for key, value in values.items() if key not in (GPU, DISK_SIZE)}
    overrides, parts = [f"{key}={value}" for key, value in keys.items()], [f"{k}: {v}" for k, v in keys.items()]
    if DISK_SIZE in values:
        overrides += [f"offload.disk_path={_SCRATCH_FOLDER}"] * (not run.blueprint.args.offload.disk_path)
        overrides += [DISK_SIZE, values[DISK_SIZE]]
        parts.append(f"offload.disk_path to a disk with {values[DISK_SIZE]} free")
    verb = "raise the budget to" if values.keys() <= {GPU_MEMORY, HOST_MEMORY} else "set"
    clauses = [f"{verb} {' and '.join(parts)}"] if parts else []
    if GPU in values:
        overrides += [GPU, values[GPU]]
        clauses.insert(0, f"take a larger card, such as {GPU} {values[GPU]}")
    remarks = _remarks(trial, run)
    return Advice(", and ".join(clauses) + (f" ({', '.join(remarks)})" if remarks else ""), overrides)


def _remarks(trial: Trial, run: Trial) -> list[str]:
    settings, machine, remarks = trial.settings, run.machine, []
    if DISK_SIZE in settings and trial.plan.disk_state_bytes:
        remarks.append("exact, but slower" if len(settings) == 1 else "slower")
    if "use_peft" in settings:
        remarks.append("which trains only an adapter")
    limits = {GPU_MEMORY: machine.free_device_bytes, HOST_MEMORY: machine.free_host_bytes}
    if any(free_bytes is not None and settings.get(key, 0) > free_bytes for key, free_bytes in limits.items()):
        remarks.append("on a machine or in a container that has that much free")
    return remarks


def _written(key: str, value: Any) -> str:
    """In a form that both a recipe and the command line read."""
    if key in (GPU_MEMORY, HOST_MEMORY, DISK_SIZE):
        unit, unit_bytes = size_unit(value)
        return f"{value / unit_bytes:.1f}".removesuffix(".0") + unit
    return ",".join(value) if isinstance(value, list) else str(value).lower()
