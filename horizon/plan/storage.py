"""What the store takes of the host, when its gradients may stay on the device and its state may go to the disk."""

from collections.abc import Iterable

from horizon.plan.hardware import GIB, Hardware
from horizon.plan.memory import GradientPlace, Plan
from horizon.store import Layout
from horizon.store.disk import DISK_THREADS, buffer_bytes
from horizon.store.layout import SPAN_ELEMENTS

_HOST_OVERHEAD_BYTES = GIB
"""What a GPU run adds to the process besides the store: compiled kernels, batches, buffers for saving."""
_FILLED_SHARE = 0.95
"""Of the host budget, once state goes to the disk anyway. The rest is for the model's error."""


def gradient_chunk_bytes(layout: Layout) -> int:
    return max(min(entry.spec.numel, SPAN_ELEMENTS) * entry.spec.dtype.itemsize for entry in layout.trainable)


class Storage:
    """Predicts what the store takes of host memory and of the disk."""

    def __init__(self, layout: Layout, hardware: Hardware, *, clips: bool) -> None:
        self._layout, self._hardware = layout, hardware
        self.whole_bytes = layout.host_bytes + hardware.on_gpu * _HOST_OVERHEAD_BYTES
        """With all of the store in host memory."""
        self._ring_bytes = (hardware.cores + DISK_THREADS * bool(hardware.disk_bytes)) * gradient_chunk_bytes(layout)
        self._buffers_bytes = DISK_THREADS * buffer_bytes(layout)
        self.other_places: list[GradientPlace] = []
        """Where gradients may wait if not on the host."""
        if not hardware.shares_store:
            self.other_places = ["ring"] if not clips else [] if hardware.device_bytes is None else ["device"]

    def host_bytes(self, gradients: GradientPlace, disk_state_bytes: int) -> int:
        spared_bytes = 0 if gradients == "host" else self._layout.gradient_bytes - self._ring_bytes
        return self.whole_bytes - spared_bytes - disk_state_bytes + self._buffers_bytes * bool(disk_state_bytes)

    @property
    def least_bytes(self) -> int:
        places: Iterable[GradientPlace] = ["host", *self.other_places]
        spills = 0, min(self._layout.state_bytes, self._hardware.disk_bytes)
        return min(self.host_bytes(place, spill) for place in places for spill in spills)

    def spill_bytes(self, plan: Plan, host_bytes: int, disk_bytes: int) -> int:
        """How much state must go to the disk under a plan that otherwise takes these amounts."""
        room_bytes = self._hardware.host_bytes - plan.budget_bytes * (self._hardware.device_bytes is None)
        if host_bytes <= room_bytes:
            return 0
        wanted_bytes = host_bytes + self._buffers_bytes - int(_FILLED_SHARE * room_bytes)
        # The file is up to a span larger, and pads each tensor to whole pages.
        free_bytes = self._hardware.disk_bytes - disk_bytes - 2 * self._buffers_bytes
        return max(0, min(wanted_bytes, self._layout.state_bytes, free_bytes))
