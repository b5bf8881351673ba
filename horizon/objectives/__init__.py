"""What a run optimises. Each objective is one file, with any helpers beside it; `objective.py` is their interface."""

from collections.abc import Callable
from typing import Any

from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.objectives.custom import ComputeLoss, CustomLoss
from horizon.objectives.distill import Distillation
from horizon.objectives.dpo import DirectPreference
from horizon.objectives.grpo import GroupRelativePolicy
from horizon.objectives.kto import LabelledPreference
from horizon.objectives.objective import Models, Objective, Totals
from horizon.objectives.rewards import Rewards
from horizon.objectives.rollouts import RolloutFunction
from horizon.objectives.sft import Supervised

__all__ = ["ComputeLoss", "Models", "Objective", "RolloutFunction", "Totals", "objective_for"]

_WITHOUT_FUNCTIONS: dict[str, Callable[[TrainingArguments, Models], Objective]] = {
    "distill": Distillation,
    "kto": LabelledPreference,
}
"""The stages that call no function of the user's."""


def objective_for(
    args: TrainingArguments,
    models: Models,
    compute_loss: ComputeLoss | None = None,
    reward_funcs: Any = None,
    rollout_func: RolloutFunction | None = None,
) -> Objective:
    """It refuses the user's functions that the stage would not call, or could not."""
    if compute_loss is not None and not callable(compute_loss):
        raise UsageError("compute_loss cannot be called: pass a function of (log_probabilities, columns, totals)")
    if args.stage == "grpo":
        if compute_loss is not None:
            raise UsageError("stage: grpo has its own loss: remove compute_loss, and choose one with loss_type")
        if rollout_func is not None and not callable(rollout_func):
            raise UsageError("rollout_func cannot be called: pass a function of (prompts, trainer)")
        return GroupRelativePolicy(args, models, Rewards(args, reward_funcs), rollout_func)
    if reward_funcs is not None or rollout_func is not None:
        raise UsageError("reward_funcs and rollout_func are for GRPO: set stage: grpo, or remove them")
    if args.stage in _WITHOUT_FUNCTIONS:
        if compute_loss is not None:
            raise UsageError(f"stage: {args.stage} has its own loss: remove compute_loss")
        return _WITHOUT_FUNCTIONS[args.stage](args, models)
    if args.stage == "dpo":
        return DirectPreference(args, compute_loss)
    return Supervised() if compute_loss is None else CustomLoss(compute_loss)
