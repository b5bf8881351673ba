"""The settings of a run: declared once, and checked before anything loads."""

from horizon.config.arguments import DatasetSpec, TrainingArguments
from horizon.config.offload import Offload
from horizon.config.recipe import load_recipe

__all__ = ["DatasetSpec", "Offload", "TrainingArguments", "load_recipe"]
