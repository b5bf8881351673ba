"""The machine as the planner sees it."""

from dataclasses import dataclass, replace

import torch

from horizon.config import Offload
from horizon.plan.cards import Card, find_card
from horizon.store.machine import available_host_bytes, usable_cores
from horizon.store.scratch import free_bytes as free_disk_bytes

GIB = 1 << 30
_DRIVER_BYTES = GIB
"""GPU memory that CUDA's libraries take, outside torch's allocator, as their kernels load."""
_CONTEXT_BYTES, _RESERVED_SHARE = GIB // 2, 0.01
"""Estimates of what is not free on an idle card: CUDA's context, and the share that the driver keeps."""
_DEFAULT_CARD = find_card("h100")
_BF16_CAPABILITY = (8, 0)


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
    rates_of: str = _DEFAULT_CARD.title
    """The device that the rates are for, which need not be the one that computes."""
    measured: bool = False
    has_bf16: bool = True
    card: Card | None = None
    """Set if the GPU is one that the user has named, and not this machine's."""
    free_device_bytes: int | None = None
    free_host_bytes: int | None = None
    """What this machine has. A higher budget than these gives a run no more."""

    def whole_host_bytes(self, rank_bytes: int, store_bytes: int) -> int:
        """What the host holds if each of its ranks counts `rank_bytes`, the one store among them."""
        own_bytes = rank_bytes - store_bytes
        return store_bytes + self.routes_host_bytes + max(own_bytes, self.local_ranks * own_bytes)


def detect_hardware(device: torch.device, offload: Offload) -> Hardware:
    """The user's budgets, capped by what is free now."""
    free_host_bytes = available_host_bytes()
    host = Hardware(
        offload.gpu_memory,
        min(free_host_bytes, offload.host_memory or 1 << 62),
        usable_cores(),
        disk_bytes=free_disk_bytes(offload.disk_path) if offload.disk_path else 0,
        free_host_bytes=free_host_bytes,
    )
    if device.type == "cpu":
        return replace(
            host,
            on_gpu=False,
            flops=1e11,
            attention_flops=1e11,
            memory_bytes_per_second=1e10,
            link_bytes_per_second=1e10,
            rates_of="CPU",
        )
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = _budget_bytes(torch.cuda.mem_get_info(device)[0] + cached_bytes)
    return replace(
        host,
        device_bytes=min(free_bytes, offload.gpu_memory or 1 << 62),
        free_device_bytes=free_bytes,
        has_bf16=bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= _BF16_CAPABILITY,
    )


def card_budget_bytes(card: Card) -> int:
    """What `detect_hardware` would find on this card if nothing else used it."""
    return _budget_bytes(int((1 - _RESERVED_SHARE) * (card.memory_mib << 20)) - _CONTEXT_BYTES)


def with_card(host: Hardware, card: Card, budget_bytes: int | None, *, bf16: bool) -> Hardware:
    """The card is taken to reach the same share of each published rate as an H100 was measured to."""
    compute = (card.bf16_tflops if bf16 else card.fp32_tflops) / _DEFAULT_CARD.bf16_tflops
    memory = card.memory_gb_per_second / _DEFAULT_CARD.memory_gb_per_second
    link = 2.0 ** (card.pcie_generation - _DEFAULT_CARD.pcie_generation) * card.pcie_lanes / _DEFAULT_CARD.pcie_lanes
    return replace(
        host,
        device_bytes=min(card_budget_bytes(card), budget_bytes or 1 << 62),
        on_gpu=True,
        flops=compute * Hardware.flops,
        attention_flops=compute * Hardware.attention_flops,
        memory_bytes_per_second=memory * Hardware.memory_bytes_per_second,
        link_bytes_per_second=link * Hardware.link_bytes_per_second,
        rates_of=card.title,
        measured=False,
        has_bf16=bool(card.bf16_tflops),
        card=card,
        free_device_bytes=None,
    )


def _budget_bytes(free_bytes: int) -> int:
    # In whole GiB, so that small changes in what is free do not change the plan.
    return (free_bytes - _DRIVER_BYTES) // GIB * GIB
