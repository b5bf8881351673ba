"""Which cores a rank updates with. Linux puts a page on the NUMA node of the thread that first touches it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from horizon.store.machine import usable_cores

_SYSFS = Path("/sys")
_FAIR_SHARE = 0.85
"""The least part of an equal share of cores that is worth the local memory of one node."""


def gpu_cpus(gpu: Any) -> frozenset[int]:
    """The processors on a GPU's NUMA node."""
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    return _read_cpus(_SYSFS / "bus/pci/devices" / address / "local_cpulist")


def choose_cpus(near_gpus: Sequence[frozenset[int]], local_rank: int) -> frozenset[int]:
    """One node for each rank, its GPU's if it can be. Shares of the update are equal, so the nodes' must be too."""
    allowed = frozenset(os.sched_getaffinity(0))
    paths = sorted(_SYSFS.glob("devices/system/node/node[0-9]*/cpulist"))
    nodes = [cpus for path in paths if (cpus := _read_cpus(path) & allowed)]
    if not nodes or len(near_gpus) % len(nodes):
        return allowed
    # A cpuset may leave one node few cores, and every step would wait for the ranks on that node.
    if min(map(len, nodes)) < _FAIR_SHARE * len(allowed) / len(nodes):
        return allowed
    near, ranks_per_node = [cpus & allowed for cpus in near_gpus], len(near_gpus) // len(nodes)
    if all(near.count(node) == ranks_per_node for node in nodes):
        return near[local_rank]
    return nodes[local_rank // ranks_per_node]


def share_of_cores(own: frozenset[int], on_host: Sequence[frozenset[int]]) -> int:
    """This rank's part of its processors, and of the container's quota if there is one."""
    cores = len(own) // on_host.count(own)
    if usable_cores() < len(os.sched_getaffinity(0)):
        cores = min(cores, usable_cores() // len(on_host))
    return max(cores, 1)


@contextmanager
def threads_on(cpus: frozenset[int]) -> Iterator[None]:
    """Threads that are started inside the block stay on `cpus`."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def has_nvlink(gpu: Any) -> bool:
    # NVML answers with an error for a card that has no such link.
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetNvLinkState(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}"), 0))
    return False


def _read_cpus(path: Path) -> frozenset[int]:
    """From a list such as `0-15,32-47`."""
    spans = [part.split("-") for part in path.read_text().replace(",", " ").split()] if path.exists() else []
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
