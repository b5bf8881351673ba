"""A custom loss is written for one row, so it cannot depend on which rows share a micro-batch, a wave or a rank."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from horizon.data.batch import IGNORED, Batch
from horizon.errors import UsageError
from horizon.model.losses import HeadLoss, LogProbabilityLoss
from horizon.objectives.objective import Objective, Totals

_LOGGED = frozenset(
    "epoch grad_norm learning_rate mfu num_input_tokens_seen runtime skipped_steps step tokens_per_second".split()  # noqa: SIM905
)


ComputeLoss = Callable[[Any, dict[str, Any], Totals], Tensor | Mapping[str, Any]]
"""From a row's log-probabilities and other columns to its share of the loss, or to that as `loss` among metrics."""


def by_row(log_probabilities: Tensor, batch: Batch) -> list[Any]:
    """From the device's layout to each row's targets, in order. A pair gets a tuple of its two sides'."""
    targets = batch.labels != IGNORED
    documents = targets[0].split(batch.lengths) if batch.flat else targets
    # Counted on the host, so that nothing here waits for the device.
    positions = targets.flatten().nonzero().squeeze(1).to(log_probabilities.device, non_blocking=True)
    scores = log_probabilities.flatten()[positions].split([int(document.sum()) for document in documents])
    return list(scores if len(scores) == len(batch.columns) else zip(scores[::2], scores[1::2], strict=True))


class CustomLoss(Objective):
    """The objective of `Trainer(compute_loss=...)`: the sum of that function over the rows."""

    def __init__(self, compute_loss: ComputeLoss) -> None:
        self._compute_loss = compute_loss

    def training_loss(self, totals: Totals) -> HeadLoss:
        return RowLoss(self._compute_loss, totals)


class RowLoss(LogProbabilityLoss):
    """Calls `compute_loss` on each row of a micro-batch, and collects the metrics that it returns."""

    def __init__(self, compute_loss: ComputeLoss, totals: Totals) -> None:
        self._compute_loss, self._totals = compute_loss, totals
        self._shares: dict[str, list[Tensor]] = defaultdict(list)

    def of_log_probabilities(self, log_probabilities: Tensor, batch: Batch) -> Tensor:
        losses = []
        for scores, columns in zip(by_row(log_probabilities, batch), batch.columns, strict=True):
            result = self._compute_loss(scores, dict(columns), self._totals)
            shares = result if isinstance(result, Mapping) else {"loss": result}
            for name, share in shares.items():
                self._shares[name].append(_scalar(name, share))
            loss = shares.get("loss")
            if not isinstance(loss, Tensor) or (log_probabilities.requires_grad and not loss.requires_grad):
                raise UsageError(
                    "compute_loss gave no loss that depends on the log-probabilities: return a tensor made from them, "
                    "alone or as 'loss' in a dict, and multiply it by 0 to leave a row out"
                )
            losses.append(loss)
        return torch.stack(losses).sum()

    def take_metrics(self) -> dict[str, float]:
        shares, self._shares = self._shares, defaultdict(list)
        return {name: sum(map(float, values)) for name, values in shares.items()}


def check_metric_name(name: Any, source: str) -> str:
    if not isinstance(name, str) or name in _LOGGED or name.endswith(("_seconds", "_bytes")):
        raise UsageError(f"{source} cannot name a metric {name!r}, which may be one of Horizon's own: rename it")
    return name


def _scalar(name: Any, share: Any) -> Tensor:
    check_metric_name(name, "compute_loss")
    if isinstance(share, Real):
        return torch.tensor(share, dtype=torch.float64)
    if not isinstance(share, Tensor) or share.ndim:
        given = f"has shape {list(share.shape)}" if isinstance(share, Tensor) else f"is a {type(share).__name__}"
        raise UsageError(f"The {name!r} from compute_loss {given}: return one number for the row, such as a sum")
    return share.detach()
