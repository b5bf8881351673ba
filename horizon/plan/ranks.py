"""The step-time model for several ranks, which compete for host memory and cores, and its choice of routes.

The rates below that concern more than one GPU are assumptions from makers' data, not measurements.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Literal

from horizon.plan.hardware import GIB, Hardware
from horizon.plan.memory import Plan
from horizon.plan.planner import Planner, Workload
from horizon.plan.timing import StepTime
from horizon.store import Layout

Delivery = Literal["replicated", "sharded"]
Reduction = Literal["gpu", "host"]

HOST_SLOTS = 3
"""Buckets in the host's ring: one that drains, one that is summed, and one that a slower rank may still read."""

_FABRIC_BYTES_PER_SECOND = {"nvlink": 300e9, "pcie": 12e9, "gloo": 1e9}
"""What one rank sends during a collective."""
_NETWORK_BYTES_PER_SECOND = 25e9
_HOST_BYTES_PER_CORE_SECOND = 5e9
_MOST_HOST_BYTES_PER_SECOND = 400e9
"""Two sockets of eight DDR5 channels, at two thirds of their peak."""
_UPDATE_BYTES = 26
"""What the CPU optimizer reads and writes for each parameter."""
_BUCKET_SECONDS = 2e-4
"""The threads' time to hand one bucket along."""
_AGREEMENT_SECONDS = 1e-4
"""What each rank adds to the time of an agreement. See Note [Agreeing first]."""
_BUCKET_SIZES = [1 << bits for bits in range(16, 26)]
_RING_SHARE = 0.02
"""The most that the host's ring may add to the store."""
_NCCL_BYTES = GIB


@dataclass(frozen=True)
class Topology:
    """How many ranks there are, and what links the GPUs of a host."""

    local_size: int
    hosts: int = 1
    fabric: Literal["nvlink", "pcie", "gloo"] = "nvlink"


@dataclass(frozen=True)
class Routes:
    """How weights reach the ranks, and how their gradients are summed."""

    delivery: Delivery
    reduction: Reduction
    chunk_elements: int
    """The fp32 elements in a bucket of gradients. A bucket of weights has as many bytes."""


def rank_hardware(hardware: Hardware, layout: Layout, topology: Topology) -> Hardware:
    """What one rank may plan with: the whole store, a share of the rest of the host, and its GPU less the routes'."""
    ring_bytes, routes_bytes = int(_RING_SHARE * layout.host_bytes), 0
    spare_bytes = hardware.host_bytes - layout.host_bytes - ring_bytes
    device_bytes = hardware.device_bytes
    if device_bytes is not None and hardware.on_gpu:
        # A unit's fp32 sum stays while it is reduced, where one rank keeps only its rounding.
        largest_bytes = max(unit.gradient_bytes for unit in layout.units)
        routes_bytes = largest_bytes + min(2 * largest_bytes, 4 * _BUCKET_SIZES[-1])
        routes_bytes += _NCCL_BYTES * (topology.fabric != "gloo")
        device_bytes -= routes_bytes
    return dataclasses.replace(
        hardware,
        device_bytes=device_bytes,
        host_bytes=layout.host_bytes + min(spare_bytes, spare_bytes // topology.local_size),
        shares_store=True,
        local_ranks=topology.local_size,
        routes_device_bytes=routes_bytes,
        routes_host_bytes=ring_bytes,
    )


def whole_hardware(hardware: Hardware, layout: Layout) -> Hardware:
    """The machine that `rank_hardware` took one rank's share of."""
    return dataclasses.replace(
        hardware,
        device_bytes=hardware.device_bytes and hardware.device_bytes + hardware.routes_device_bytes,
        host_bytes=hardware.whole_host_bytes(hardware.host_bytes, layout.host_bytes),
        routes_device_bytes=0,
        routes_host_bytes=0,
    )


class RanksModel:
    """The step-time model for several ranks.

    `workload` is one rank's. The planner's hardware has one GPU's rates and the whole host's cores.
    """

    def __init__(self, planner: Planner, plan: Plan, workload: Workload, topology: Topology) -> None:
        self._layout, self._hardware, self._topology, self._plan = planner.layout, planner.hardware, topology, plan
        self._compute_seconds = planner.estimate(plan, workload).time.compute
        self._first_share = min(plan.first_wave_tokens / workload.usual_step, 1.0)
        self._later_waves = -(-max(workload.usual_step - plan.first_wave_tokens, 0) // plan.wave_tokens)
        self._host_rate = min(_HOST_BYTES_PER_CORE_SECOND * self._hardware.cores, _MOST_HOST_BYTES_PER_SECOND)
        self._update_seconds = planner.time.update_seconds(plan)[1]

    def choose(self, delivery: Delivery | Literal["auto"], reduction: Reduction | Literal["auto"]) -> Routes:
        """The fastest that the user's settings allow. Of equals, the one that moves least across PCIe."""
        deliveries: list[Delivery] = ["sharded", "replicated"] if delivery == "auto" else [delivery]
        reductions: list[Reduction] = ["gpu", "host"] if reduction == "auto" else [reduction]
        largest = max(sum(entry.spec.numel for entry in unit.trainable) for unit in self._layout.units)
        ring_elements = _RING_SHARE * self._layout.host_bytes / (4 * HOST_SLOTS * self._topology.local_size)
        candidates = [
            Routes(delivery, reduction, size)
            for delivery, reduction, size in itertools.product(deliveries, reductions, _BUCKET_SIZES)
            if size == _BUCKET_SIZES[0] or (size < 2 * largest and (reduction == "gpu" or size <= ring_elements))
        ]
        return min(candidates, key=lambda routes: self.step(routes).total)

    def step(self, routes: Routes) -> StepTime:
        """Each pass takes as long as its busiest lane: the GPU, a link, host memory, or the update."""
        layout, ranks = self._layout, self._topology.local_size * self._topology.hosts
        weights, elements = layout.weight_bytes, layout.state_elements
        forward = self._seconds(routes, weights, 0)
        backward = self._seconds(routes, weights, elements)
        held = self._seconds(routes, weights, 0) if self._plan.hold_gradients else backward
        first = self._compute_seconds * self._first_share
        later = (self._compute_seconds - first) / max(self._later_waves, 1)
        waves = [first, *[later] * self._later_waves]
        transfer_wait = sum(max(0.0, forward - wave / 3) + max(0.0, held - 2 * wave / 3) for wave in waves[:-1])
        transfer_wait += max(0.0, forward - waves[-1] / 3) + max(0.0, backward - 2 * waves[-1] / 3)
        # Nothing hides the embedding's delivery at the start, or its reduction at the end.
        embedding = layout.units[1]
        embedding_elements = sum(entry.spec.numel for entry in embedding.trainable)
        transfer_wait += self._seconds(routes, embedding.weight_bytes, 0) + self._seconds(routes, 0, embedding_elements)
        # Nothing overlaps the last bucket of the delivery, or of the reduction.
        transfer_wait += self._seconds(routes, 4 * routes.chunk_elements, routes.chunk_elements)
        transfer_wait += 4 * len(layout.units) * len(waves) * ranks * _AGREEMENT_SECONDS
        host_bytes = _UPDATE_BYTES * elements + self._lanes_bytes(routes, weights, 0)["host"]
        update = max(self._update_seconds, host_bytes / self._host_rate)
        update_wait = max(update * embedding_elements / elements, update - max(first / 3, forward))
        return StepTime(self._compute_seconds, transfer_wait, update_wait)

    def _lanes_bytes(self, routes: Routes, weight_bytes: float, elements: float) -> dict[str, float]:
        """What delivering and reducing put on each lane: one rank's link and fabric, or the whole host's memory."""
        size, hosts = self._topology.local_size, self._topology.hosts
        sharded, on_gpu = routes.delivery == "sharded", routes.reduction == "gpu"
        rounded = elements * self._layout.gradient_bytes / self._layout.state_elements
        up = weight_bytes / size if sharded else weight_bytes
        down = rounded / size if on_gpu else 4 * elements
        fabric = (weight_bytes * sharded + 4 * elements * on_gpu) * (size - 1) / size
        host = size * (up + down) + (0 if on_gpu else 4 * elements * size + rounded)
        if self._topology.fabric != "nvlink":
            # Without NVLink a collective crosses the same links, and as a rule host memory.
            up, down, host = up + fabric, down + fabric, host + 2 * size * fabric
        return {"up": up, "down": down, "fabric": fabric, "host": host, "network": 8 * elements * (hosts - 1) / hosts}

    def _seconds(self, routes: Routes, weight_bytes: float, elements: float) -> float:
        link = self._hardware.link_bytes_per_second
        rates = {"up": link, "down": link, "host": self._host_rate, "network": _NETWORK_BYTES_PER_SECOND}
        rates["fabric"] = _FABRIC_BYTES_PER_SECOND[self._topology.fabric]
        lanes = [size / rates[lane] for lane, size in self._lanes_bytes(routes, weight_bytes, elements).items()]
        buckets = (weight_bytes / 4 * (routes.delivery == "sharded") + elements) / routes.chunk_elements
        return max(*lanes, buckets * _BUCKET_SECONDS)
