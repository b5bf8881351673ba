"""The machine and the software that a result was measured on."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from horizon.store.machine import usable_cores

_PACKAGES = ("horizon-train", "transformers", "triton", "numba", "deepspeed", "liger-kernel", "torchao", "peft", "trl")


def hardware() -> dict[str, Any]:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    return {
        "gpu": gpu.name if gpu else None,
        "gpu_gib": round(gpu.total_memory / 2**30, 1) if gpu else None,
        "cpu": names[0].partition(":")[2].strip() if names else platform.machine(),
        "cores": usable_cores(),
        "host_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in _PACKAGES:
        if distribution := next(iter(metadata.distributions(name=name)), None):
            found[name] = distribution.version
    return found


def run_id() -> str:
    """The same until the machine restarts. The GPU tells apart virtual machines restored from one snapshot."""
    identity = Path("/proc/sys/kernel/random/boot_id").read_text()
    if torch.cuda.is_available():
        identity += str(torch.cuda.get_device_properties(0).uuid)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
