"""Noticing that the loss has diverged, and which weights are from before that.

Note [Good checkpoints]
A step's loss comes from the weights that the step before it left, so nobody knows whether a checkpoint is good when it
is written. Until a later loss shows that it is, the last one that was good stays, whatever `save_total_limit` says.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedConfig

from horizon.errors import HorizonError

_STEPS_IN_A_ROW = 3
"""So many bad losses make a divergence, and so many good ones end it. Fewer may be due to the rows."""
_USUAL_LOSS_STEPS = 50
"""About how many steps the usual loss is a mean of."""


class DivergedError(HorizonError):
    """A run whose weights are ruined, and so are not worth a checkpoint."""


@dataclass
class _Losses:
    """What is remembered of the losses so far. Checkpoints hold it."""

    good_step: int
    usual: float = 0.0
    count: int = 0
    bad_in_a_row: int = 0
    good_in_a_row: int = 0
    diverged: bool = False
    latest: str = ""


class LossWatch:
    """Judges each step's loss against the run's usual one. See Note [Good checkpoints]."""

    def __init__(self, config: PreTrainedConfig, name: str, step: int, recorded: dict[str, Any]) -> None:
        self.name = name
        """Of the loss that is watched."""
        # Hard rows can have many times the usual loss, but seldom one far above that of guessing every token.
        self._ceiling = 1.5 * math.log(getattr(config.get_text_config(), "vocab_size", None) or 1 << 18)
        if "losses" in recorded:
            self._losses = _Losses(**recorded["losses"])
        else:
            totals = recorded.get("totals", {"loss": 0.0, "steps": 0})
            self._losses = _Losses(step, totals["loss"] / max(totals["steps"], 1), totals["steps"])
        if recorded.get("watched", "loss") != name:
            # An earlier release, or a run with other settings, watched another figure. Its usual value says nothing.
            self._losses.usual, self._losses.count = 0.0, 0

    @property
    def good_step(self) -> int:
        """The last step whose weights have given a good loss."""
        return self._losses.good_step

    @property
    def in_doubt(self) -> bool:
        return self._losses.diverged or self._losses.bad_in_a_row > 0

    @property
    def change(self) -> str:
        losses = self._losses
        return f"from about {losses.usual:.3g} to {losses.latest}" if losses.count else f"to {losses.latest}"

    def record(self) -> dict[str, Any]:
        return {"losses": asdict(self._losses), "watched": self.name}

    def ruined(self, cross_entropy: float, *, of_prompts: bool) -> bool:
        """Whether a model with this loss, on rows that it has been trained on, is much worse than none.

        A sound model may be that bad at prompts, which it never learns. Their loss must be far above the usual too.
        """
        return not cross_entropy <= (self._limit(self._losses.usual) if of_prompts else self._ceiling)

    def add(self, step: int, loss: float, *, applied: bool = True) -> bool:
        """Count a step, which is bad if it was not `applied`. Returns whether it shows a new divergence."""
        losses, finite = self._losses, applied and math.isfinite(loss)
        usual, was_diverged = losses.usual if losses.count or not finite else loss, losses.diverged
        limit = self._limit(usual)
        bad, good = not finite or loss > limit, finite and loss <= min(usual + abs(usual) / 2 + 1, limit)
        losses.bad_in_a_row, losses.good_in_a_row = (losses.bad_in_a_row + 1) * bad, (losses.good_in_a_row + 1) * good
        losses.latest = f"{loss:.4g}" + ("" if applied else ", with a gradient that is not finite")
        if losses.bad_in_a_row >= _STEPS_IN_A_ROW:
            losses.diverged = True
        elif losses.good_in_a_row >= _STEPS_IN_A_ROW:
            losses.diverged = False
        if not (bad or losses.diverged):
            losses.count += 1
            losses.usual = usual + (loss - usual) / min(losses.count, _USUAL_LOSS_STEPS)
            losses.good_step = step - 1 if good else losses.good_step
        return losses.diverged and not was_diverged

    def _limit(self, usual: float) -> float:
        """A loss above this is bad."""
        return max(usual + 2 * abs(usual), self._ceiling)
