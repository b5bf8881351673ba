"""Supervised fine-tuning."""

from collections.abc import Callable

from horizon.model.losses import CrossEntropy, HeadLoss
from horizon.objectives.objective import Objective, Totals


class Supervised(Objective):
    """The objective of `stage: sft`: the cross-entropy, averaged over all of a step's target tokens."""

    def training_loss(self, totals: Totals) -> HeadLoss:
        return CrossEntropy(1 / max(totals.targets, 1))

    def evaluation_loss(self, count_totals: Callable[[], Totals]) -> HeadLoss:
        return CrossEntropy(1.0)  # Counting would collate the set once more, and the mean is reported anyway.

    def evaluation_metrics(self, sums: dict[str, float], targets: int) -> dict[str, float]:
        return {name: value / max(targets, 1) for name, value in sums.items()}
