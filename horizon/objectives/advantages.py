"""From rewards to advantages: how much better a reply is than the others to the same prompt."""

import numpy as np

_LEAST_DEVIATION = 1e-4
"""Added to the divisor, as in TRL."""


def total_rewards(rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum over the functions that apply to each reply, or NaN if none does."""
    return np.where(np.isnan(rewards).all(1), np.nan, np.nansum(rewards * weights, 1))


def advantages_of(totals: np.ndarray, group_size: int, scale: str) -> tuple[np.ndarray, float]:
    """Each reply's advantage, and the share of replies whose rewards do not vary. A reply without a reward gets 0."""
    groups = totals.reshape(-1, group_size)
    means, deviations = mean_and_deviation(groups)
    if scale == "batch":
        deviations = np.full_like(deviations, mean_and_deviation(totals[None])[1][0])
    elif group_size == 1:
        deviations = np.zeros_like(deviations)
    advantages = groups - means[:, None]
    if scale != "none":
        advantages /= deviations[:, None] + _LEAST_DEVIATION
    return np.nan_to_num(advantages).flatten(), float(np.isclose(deviations, 0).mean())


def mean_and_deviation(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each line's values that are not NaN. The deviation is a sample's, and so is NaN for fewer than two."""
    counts = (~np.isnan(table)).sum(1)
    with np.errstate(invalid="ignore"):
        means = np.nansum(table, 1) / counts
        return means, np.sqrt(np.nansum((table - means[:, None]) ** 2, 1) / np.maximum(counts - 1, 0))
