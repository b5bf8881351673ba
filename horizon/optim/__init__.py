"""The CPU optimizer, which updates the store behind the next forward pass. Start at `optimizer.py`.

The arithmetic is in `rules.py`, which also says how to add an optimizer other than AdamW.
"""

from horizon.optim.optimizer import Optimizer
from horizon.optim.rules import Hyperparameters

__all__ = ["Hyperparameters", "Optimizer"]
