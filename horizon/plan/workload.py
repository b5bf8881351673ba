"""The sizes of a run's steps, as the planner needs them: the largest must fit, and the usual ones should be fast."""

from dataclasses import dataclass

import numpy as np

_SAMPLED_ROWS = 200_000
_SAMPLED_STEPS = 1000
_USUAL_QUANTILES = (1 / 6, 1 / 2, 5 / 6)
"""Each stands for a third of the steps."""
_HIGH_QUANTILE = 0.995


@dataclass(frozen=True)
class Mix:
    """How steps vary when rows have unequal lengths. In tokens."""

    usual_steps: tuple[int, ...]
    """Ascending, and equally likely."""
    high_step: int
    """Hardly any step is larger. One that is takes an extra wave."""
    attended_row: int
    """The length of the row that the average token is in, which attention's cost follows."""


@dataclass(frozen=True)
class Workload:
    """One rank's steps, in tokens."""

    step_tokens: int
    """Of the largest step that the run can meet."""
    row_tokens: int
    """Of the longest document."""
    fixed_batch_tokens: int | None = None
    """Set when the user's micro-batches must be kept as they are: the largest of them."""
    sides: int = 1
    """The documents, of up to `row_tokens` each, that cannot be parted: two for a preference pair."""
    mix: Mix | None = None
    """Unset, every step is taken to be the largest."""
    joins_batches: bool = False
    """Whether the micro-batches that must be kept whole may still share a larger batch."""
    flat: bool = False
    """Whether every batch is flat, so that attention needs no scores for all pairs of tokens."""
    text_only: bool = False
    """Whether no row is known or likely to reach a vision or audio tower."""

    @property
    def usual_steps(self) -> tuple[int, ...]:
        return self.mix.usual_steps if self.mix else (self.step_tokens,)

    @property
    def high_step(self) -> int:
        return self.mix.high_step if self.mix else self.step_tokens

    @property
    def usual_step(self) -> int:
        return round(sum(self.usual_steps) / len(self.usual_steps))


def sample_mix(lengths: np.ndarray, rows: int, *, sides: int = 1, padded_rows: int = 1) -> Mix:
    """For steps of `rows` random rows, each run of `padded_rows` of them padded to its longest. It is repeatable."""
    generator = np.random.default_rng(0)
    steps, batches = max(16, min(_SAMPLED_STEPS, _SAMPLED_ROWS // rows)), -(-rows // padded_rows)
    drawn = generator.choice(lengths.astype(np.int64), (steps, batches, padded_rows))
    tokens = sides * padded_rows * drawn.max(2).sum(1)
    *usual, high = np.quantile(tokens, [*_USUAL_QUANTILES, _HIGH_QUANTILE]).astype(int).tolist()
    return Mix(tuple(usual), high, int(np.square(lengths, dtype=float).sum() / lengths.sum()))
