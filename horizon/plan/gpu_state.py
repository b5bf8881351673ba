"""What a user is told of `offload.gpu_state`: where it cannot work, what it keeps, and when it would pay."""

import logging

from horizon.config.arguments import sampled_share
from horizon.errors import UsageError
from horizon.plan.hardware import GIB
from horizon.plan.memory import Plan
from horizon.plan.planner import Planner
from horizon.plan.workload import Workload
from horizon.store.layout import EXACT

logger = logging.getLogger(__name__)

_LEAST_SPEED_UP = 1.2


def check_gpu_state(planner: Planner) -> None:
    if planner.gpu_state and planner.hardware.shares_store:
        raise UsageError("offload.gpu_state is for one rank, since ranks share the state in host memory: remove it")
    if planner.gpu_state and planner.layout.state_format != EXACT:
        raise UsageError(
            "offload.gpu_state needs exact state: remove it, or use optim: adamw_torch with master weights"
        )


def speed_up(planner: Planner, plan: Plan, workload: Workload) -> float | None:
    """How many times as fast `gpu_state: auto` is predicted to be, if it is off and would gain a fifth or more."""
    time, hardware = planner.estimate(plan, workload).time, planner.hardware
    # Only the waits can shrink, so most runs need no second search.
    waits = planner.hides_update and time.total >= _LEAST_SPEED_UP * time.compute
    if planner.gpu_state or hardware.shares_store or planner.blueprint.args.offload.synchronous or not waits:
        return None
    other = Planner(planner.blueprint, hardware, compiled=planner.fused, gpu_state="auto")
    keeping = other.search(workload)
    ratio = time.total / other.estimate(keeping, workload).time.total
    return ratio if keeping.kept_units and other.fits(keeping, workload) and ratio >= _LEAST_SPEED_UP else None


def advice(ratio: float) -> str:
    return f"offload.gpu_state: auto is predicted to make this run {ratio:.1f} times as fast"


def log_gpu_state(planner: Planner, plan: Plan, workload: Workload) -> None:
    if note := without_effect(planner, plan):
        logger.info("%s.", note)
    elif plan.kept_units:
        size_gib = planner.memory.copies_bytes[plan.kept_units] / GIB
        logger.info("%.3g GiB of weights and optimizer state stay on the device between steps.", size_gib)
    elif ratio := speed_up(planner, plan, workload):
        logger.info("%s, by keeping optimizer state in spare GPU memory.", advice(ratio))


def without_effect(planner: Planner, plan: Plan) -> str | None:
    """What to say if it is set, and yet nothing stays on the device."""
    keeps = plan.kept_units and not planner.blueprint.args.offload.synchronous
    if keeps or not planner.gpu_state:
        return None
    return f"offload.gpu_state keeps nothing, since {_why_nothing(planner, plan)}"


def _why_nothing(planner: Planner, plan: Plan) -> str:
    if plan.kept_units:
        return "offload.synchronous writes it all back after each step"
    if plan.disk_state_bytes or plan.gradients == "device" or planner.storage.whole_bytes > planner.hardware.host_bytes:
        return "it needs room for all the state and the gradient in host memory"
    if sampled_share(planner.blueprint.args) == 1:
        return "generating would need its memory in every step"
    if not planner.most_kept:
        return "no layer fits in that size, or can be updated on this device"
    return "no memory is spare or the steps would be no faster"
