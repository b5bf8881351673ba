"""The host's copy of the parameters and the optimizer state."""

from horizon.store.device_cache import UnitCopy
from horizon.store.layout import Entry, Layout, StateFormat, TensorSpec, Unit
from horizon.store.store import Store
from horizon.store.update import PendingUpdate, StepGradient

__all__ = ["Entry", "Layout", "PendingUpdate", "StateFormat", "StepGradient", "Store", "TensorSpec", "Unit", "UnitCopy"]
