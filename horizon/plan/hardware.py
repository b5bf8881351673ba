"""The machine as the planner sees it."""

from dataclasses import dataclass

import torch

from horizon.config import Offload
from horizon.store.machine import available_host_bytes, usable_cores
from horizon.store.scratch import free_bytes as free_disk_bytes

GIB = 1 << 30
_DRIVER_BYTES = GIB
"""GPU memory that CUDA's libraries take, outside torch's allocator, as their kernels load."""


@dataclass(frozen=True)
class Hardware:
    """The default rates are those of an H100 on PCIe 5."""

    device_bytes: int | None
    """None when the CPU computes with no budget of its own, out of what the store leaves of `host_bytes`."""
    host_bytes: int
    cores: int
    on_gpu: bool = True
    flops: float = 615e12
    """Sustained over a whole block, element-wise kernels included."""
    attention_flops: float = 500e12
    """On long rows."""
    memory_bytes_per_second: float = 2.5e12
    link_bytes_per_second: float = 40e9
    updates_per_second: float | None = None
    """The CPU optimizer's measured rate, in parameters. Unset, it follows from the number of cores."""
    disk_bytes: int = 0
    """What is free at `offload.disk_path`."""
    disk_bytes_per_second: float = 2e9
    """Reads and writes together. Assumed, as of one NVMe drive."""
    shares_store: bool = False
    """With other ranks, which need all of it in host memory."""
    local_ranks: int = 1
    routes_device_bytes: int = 0
    routes_host_bytes: int = 0
    """What the routes between ranks take, which the budgets above leave out."""

    def whole_host_bytes(self, rank_bytes: int, store_bytes: int) -> int:
        """What the host holds if each of its ranks counts `rank_bytes`, the one store among them."""
        own_bytes = rank_bytes - store_bytes
        return store_bytes + self.routes_host_bytes + max(own_bytes, self.local_ranks * own_bytes)


def detect_hardware(device: torch.device, offload: Offload) -> Hardware:
    """The user's budgets, capped by what is free now."""
    host_bytes = min(available_host_bytes(), offload.host_memory or 1 << 62)
    disk_bytes = free_disk_bytes(offload.disk_path) if offload.disk_path else 0
    if device.type == "cpu":
        return Hardware(
            offload.gpu_memory, host_bytes, usable_cores(), False, 1e11, 1e11, 1e10, 1e10, disk_bytes=disk_bytes
        )
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes - _DRIVER_BYTES
    # In whole GiB, so that small changes in what is free do not change the plan.
    return Hardware(
        min(free_bytes // GIB * GIB, offload.gpu_memory or 1 << 62), host_bytes, usable_cores(), disk_bytes=disk_bytes
    )
