"""What a run optimises. Each objective is one file; `objective.py` is their interface."""

from horizon.config import TrainingArguments
from horizon.objectives.custom import ComputeLoss, CustomLoss
from horizon.objectives.dpo import DirectPreference
from horizon.objectives.objective import Objective, Totals
from horizon.objectives.sft import Supervised

__all__ = ["ComputeLoss", "Objective", "Totals", "objective_for"]


def objective_for(args: TrainingArguments, compute_loss: ComputeLoss | None) -> Objective:
    if args.stage == "dpo":
        return DirectPreference(args, compute_loss)
    return Supervised() if compute_loss is None else CustomLoss(compute_loss)
