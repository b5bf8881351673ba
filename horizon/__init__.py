"""Full fine-tuning of large language models from host RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from horizon.errors import HorizonError, UsageError

if TYPE_CHECKING:
    from horizon.compat.configs import DPOConfig, GRPOConfig, KTOConfig, SFTConfig
    from horizon.compat.trainers import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer
    from horizon.config import TrainingArguments
    from horizon.train.trainer import Trainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "HorizonError",
    "KTOConfig",
    "KTOTrainer",
    "SFTConfig",
    "SFTTrainer",
    "Trainer",
    "TrainingArguments",
    "UsageError",
]

# Importing torch takes seconds, and `horizon --help` or a mistyped recipe should not wait for it.
_LAZY = {
    "Trainer": "horizon.train.trainer",
    "TrainingArguments": "horizon.config",
    **dict.fromkeys(("DPOConfig", "GRPOConfig", "KTOConfig", "SFTConfig"), "horizon.compat.configs"),
    **dict.fromkeys(("DPOTrainer", "GRPOTrainer", "KTOTrainer", "SFTTrainer"), "horizon.compat.trainers"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'horizon' has no attribute {name!r}")
    with import_module("horizon.config.versions").explaining_imports():
        return getattr(import_module(_LAZY[name]), name)
