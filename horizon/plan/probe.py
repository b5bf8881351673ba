"""A short measurement of the machine's rates for the planner, made once and cached."""

import dataclasses
import platform
import time
from collections.abc import Callable

import torch

from horizon.config import Offload
from horizon.model.blueprint import Blueprint
from horizon.optim import Hyperparameters, Optimizer
from horizon.plan.hardware import Hardware, detect_hardware
from horizon.store import Layout, Store, TensorSpec
from horizon.store.machine import remembered

_METHOD = 2
"""Part of the cache's key. Raise it when a rate changes its meaning."""
_BLOCK_EFFICIENCY = 0.77
"""A whole block's sustained rate against a burst of large matmuls, as measured on an H100."""
_ATTENTION_EFFICIENCY = 0.62
_LINK_EFFICIENCY = 0.85
"""Each direction slows when the other runs too."""
_MAX_AGE_SECONDS = 7 * 24 * 3600
"""Rates that were measured while the machine was busy must not mislead every later plan."""
_STORE_BYTES_PER_ELEMENT = 14
_UPDATE_ELEMENTS_PER_CORE = 8 << 20
_COPY_BYTES = 128 << 20
"""More than the GPU's cache holds."""


def measure_hardware(blueprint: Blueprint, offload: Offload | None = None) -> Hardware:
    """A run that must repeat bit for bit, as every CPU run does, is planned without measurements."""
    hardware = detect_hardware(blueprint.device, offload or blueprint.args.offload)
    measured = hardware.on_gpu and not blueprint.args.full_determinism
    return with_measured_rates(hardware, blueprint.device) if measured else hardware


def with_measured_rates(hardware: Hardware, device: torch.device) -> Hardware:
    # A power of two within half of the host's budget, so that small changes in what is free keep the cache's key.
    affordable = 1 << max(hardware.host_bytes // (2 * _STORE_BYTES_PER_ELEMENT), 1 << 10).bit_length() - 1
    elements = min(_UPDATE_ELEMENTS_PER_CORE * min(hardware.cores, 32), affordable)
    name = torch.cuda.get_device_name(device)
    key = [platform.node(), name, hardware.cores, elements, torch.__version__, _METHOD]
    rates = remembered("rates", key, lambda: _measure(device, hardware.cores, elements), _MAX_AGE_SECONDS)
    torch.cuda.empty_cache()
    return dataclasses.replace(hardware, **rates, rates_of=name, measured=True)


def _measure(device: torch.device, cores: int, elements: int) -> dict[str, float]:
    size = 4096
    generator = torch.Generator(device).manual_seed(0)
    matrices = torch.randn(3, size, size, dtype=torch.bfloat16, device=device, generator=generator)
    store = Store(Layout({"probe": [TensorSpec("probe", (elements,), torch.bfloat16, True)]}), pinned=True)
    updates, settings = Optimizer(store, cores), Hyperparameters(1e-5, 0.9, 0.999, 1e-8, 0, 0)
    host = store.weight("probe")[: matrices[2].numel()]

    def best_seconds(work: Callable[[], object], repeats: int) -> float:
        samples = []
        for _ in range(4):
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            updates.wait()
            torch.cuda.synchronize(device)
            samples.append((time.perf_counter() - started) / repeats)
        return min(samples)

    flops = 2 * size**3 / best_seconds(lambda: torch.mm(matrices[0], matrices[1], out=matrices[2]), 20)
    halves = torch.empty(2, _COPY_BYTES, dtype=torch.uint8, device=device)
    copy_seconds = best_seconds(lambda: halves[0].copy_(halves[1]), 20)
    link_seconds = best_seconds(lambda: matrices[2].view(-1)[: len(host)].copy_(host, non_blocking=True), 8)
    update_seconds = best_seconds(lambda: updates.submit({"probe"}, 1.0, settings), 2)
    updates.close()
    return {
        "flops": _BLOCK_EFFICIENCY * flops,
        "attention_flops": _ATTENTION_EFFICIENCY * flops,
        "memory_bytes_per_second": halves.nbytes / copy_seconds,
        "link_bytes_per_second": _LINK_EFFICIENCY * host.nbytes / link_seconds,
        "updates_per_second": elements / update_seconds,
    }
