"""The terms of DPO's loss, as `loss_type` and its neighbours give them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from horizon.config.arguments import TrainingArguments


def weighted_losses(args: "TrainingArguments") -> list[tuple[str, float]]:
    """The terms of a pair's loss."""
    names = loss_names(args)
    return list(zip(names, args.loss_weights or [1.0] * len(names), strict=True))


def smoothed_loss(args: "TrainingArguments") -> str | None:
    """The one term that `label_smoothing` applies to."""
    return next((name for name in ("robust", "sigmoid") if name in loss_names(args)), None)


def loss_names(args: "TrainingArguments") -> list[str]:
    return [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type)
