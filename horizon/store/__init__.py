"""The host's copy of the parameters and the optimizer state, which is the only authoritative one."""

from horizon.store.layout import Entry, Layout, StateFormat, TensorSpec, Unit
from horizon.store.store import Store
from horizon.store.update import PendingUpdate, StepGradient, UnitCopy

__all__ = ["Entry", "Layout", "PendingUpdate", "StateFormat", "StepGradient", "Store", "TensorSpec", "Unit", "UnitCopy"]
