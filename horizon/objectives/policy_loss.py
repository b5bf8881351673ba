"""GRPO's loss on sampled replies: PPO's clipped objective for each token, and an estimate of the KL to a reference."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from horizon.config import TrainingArguments
from horizon.data import Row
from horizon.data.batch import Batch
from horizon.model.head import HeadPass
from horizon.model.losses import HeadLoss, HeadOutput

# A row's columns. The first two are one number, and the others have one for each target.
ADVANTAGE = "advantage"
WEIGHT = "weight"
"""What each token's loss counts for in the step's, which is all that `loss_type` decides."""
SAMPLED = "sampled"
"""The sampler's log-probabilities, or NaN."""
OLD = "old"
"""Those that the weights of that time gave in a training pass. Left out while the weights are still the same."""
REFERENCE = "reference"

_GAP = "sampling/sampling_logp_difference"
EXTREMES = {"clip_ratio/low_min": min, "clip_ratio/high_max": max, f"{_GAP}/max": max}


class TemperedScores(HeadLoss):
    """No loss at all, for a pass that only wants the log-probabilities at a temperature."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        scores, _ = head.forward_at(self._temperature)
        return HeadOutput(scores.new_zeros(()), head.aligned(scores), None)


class PolicyLoss(HeadLoss):
    """The loss of one step, or of one evaluation. `rows` are all of its rows, on every rank."""

    def __init__(self, args: TrainingArguments, rows: Sequence[Row]) -> None:
        self._temperature, self._beta, self._corrects_kl = args.temperature, args.beta, args.use_bias_correction_kl
        self._low, self._high = 1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
        self._targets = max(sum(row.targets for row in rows), 1)
        self._sampled_targets = sum(int((~np.isnan(row.columns[SAMPLED])).sum()) for row in rows)
        self._waiting: list[tuple[list[int], dict[str, Tensor]]] = []
        """Each batch's rows' targets, and its figures by token. Reading those at once would wait for the device."""
        self.extremes: list[tuple[str, float]] = []
        """This rank's candidates for each of `EXTREMES`."""

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        counts, train = [row.targets for row in batch.rows], torch.is_grad_enabled()
        scores, entropies = head.forward_at(self._temperature)

        def by_token(name: str) -> Tensor:
            pairs = zip(batch.columns, counts, strict=True)
            values = [np.broadcast_to(columns.get(name, np.nan), count) for columns, count in pairs]
            return torch.from_numpy(np.concatenate(values, dtype=np.float32)).to(scores.device, non_blocking=True)

        advantages, old = by_token(ADVANTAGE), by_token(OLD)
        old = torch.where(old.isnan(), scores, old)
        ratios = (scores.requires_grad_(train) - old).exp()
        losses = -torch.minimum(ratios * advantages, ratios.clamp(self._low, self._high) * advantages)
        figures = {"entropy": entropies, _GAP: (old - by_token(SAMPLED)).abs()}
        if self._beta:
            differences = by_token(REFERENCE) - scores
            divergences = (differences.exp() - differences - 1) * (ratios if self._corrects_kl else 1)
            losses, figures["kl"] = losses + self._beta * divergences, divergences.detach()
        loss = (losses * by_token(WEIGHT)).sum()
        figures["low"] = (ratios < self._low) & (advantages < 0)
        figures["high"] = (ratios > self._high) & (advantages > 0)
        self._waiting.append((counts, figures | {"loss": loss.detach()}))
        gradient = head.backward(torch.autograd.grad(loss, scores)[0], self._temperature)[1] if train else None
        return HeadOutput(loss.detach(), head.aligned(scores.detach()), gradient)

    def take_metrics(self) -> dict[str, float]:
        """Each is this rank's share of a mean over the step's targets."""
        waiting, self._waiting, sums = self._waiting, [], Counter[str]()
        for counts, on_device in waiting:
            figures = {name: values.cpu().numpy().astype(np.float64) for name, values in on_device.items()}
            low, high, gaps = (figures.pop(name) for name in ("low", "high", _GAP))
            shares = {"loss": figures.pop("loss")}
            figures |= {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}
            shares |= {name: values.sum() / self._targets for name, values in figures.items()}
            if len(gaps := gaps[~np.isnan(gaps)]):
                shares[f"{_GAP}/mean"] = gaps.sum() / self._sampled_targets
                self.extremes.append((f"{_GAP}/max", float(gaps.max())))
            for name, clipped in (("clip_ratio/low_min", low), ("clip_ratio/high_max", high)):
                self.extremes += [(name, float(row.mean())) for row in np.split(clipped, np.cumsum(counts)) if len(row)]
            sums.update({name: float(share) for name, share in shares.items()})
        return {**sums}
