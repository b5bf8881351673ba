"""A short measurement of the machine's rates for the planner, made once and cached."""

import dataclasses
import json
import platform
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from horizon.machine import cache_path
from horizon.optim import Hyperparameters, Optimizer
from horizon.plan import Hardware
from horizon.store import Layout, Store, TensorSpec

_METHOD = 2
"""Part of the cache's key. Raise it when a rate changes its meaning."""
_BLOCK_EFFICIENCY = 0.77
"""A whole block's sustained rate against a burst of large products, as measured on an H100."""
_ATTENTION_EFFICIENCY = 0.62
_LINK_EFFICIENCY = 0.85
"""Each direction slows when the other runs too."""
_UPDATE_ELEMENTS_PER_CORE = 8 << 20
_COPY_BYTES = 128 << 20
"""More than the GPU's cache holds."""


def with_measured_rates(hardware: Hardware, device: torch.device) -> Hardware:
    machine = [platform.node(), torch.cuda.get_device_name(device), hardware.cores, torch.__version__, _METHOD]
    path = cache_path("rates", *machine)
    with suppress(OSError, ValueError, TypeError):
        return dataclasses.replace(hardware, **json.loads(path.read_bytes()))
    rates = _measure(device, hardware.cores)
    torch.cuda.empty_cache()
    with suppress(OSError):  # Without a cache, the next run measures again.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rates))
    return dataclasses.replace(hardware, **rates)  # type: ignore[arg-type]


def _measure(device: torch.device, cores: int) -> dict[str, float]:
    size = 4096
    generator = torch.Generator(device).manual_seed(0)
    matrices = torch.randn(3, size, size, dtype=torch.bfloat16, device=device, generator=generator)
    elements = _UPDATE_ELEMENTS_PER_CORE * min(cores, 32)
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
