"""Checking the engine against plain transformers, on a tiny model of the user's architecture."""

from horizon.verify.compare import verify
from horizon.verify.gate import (
    TESTED_MODEL_TYPES,
    check_before_training,
    check_packing_collator,
    is_tested,
    may_run_flat,
)

__all__ = [
    "TESTED_MODEL_TYPES",
    "check_before_training",
    "check_packing_collator",
    "is_tested",
    "may_run_flat",
    "verify",
]
