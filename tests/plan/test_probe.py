import os
import time

import pytest
import torch

from horizon.config import Offload
from horizon.plan import Hardware, detect_hardware, probe
from horizon.plan.hardware import GIB


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The number of parameters in the store of each measurement, which a stand-in makes."""
    sizes = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(
        probe, "_measure", lambda _, cores, elements: (sizes.append(elements), {"flops": len(sizes)})[1]
    )
    return sizes


def flops(host_bytes):
    return probe.with_measured_rates(Hardware(GIB, host_bytes, 32), torch.device("cuda")).flops


def test_the_probe_stays_within_the_hosts_budget(measured):
    flops(GIB // 4), flops(100 * GIB)
    assert 14 * measured[0] <= GIB // 8 < GIB < 14 * measured[1]


def test_rates_are_remembered_for_a_week(measured, tmp_path):
    assert [flops(100 * GIB), flops(99 * GIB)] == [1, 1]
    (path,) = tmp_path.glob("horizon/rates-*")
    os.utime(path, (time.time() - 8 * 24 * 3600,) * 2)
    assert [flops(100 * GIB), flops(100 * GIB)] == [2, 2]


@pytest.mark.gpu
def test_a_small_budget_still_gives_rates(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hardware = probe.with_measured_rates(Hardware(GIB, GIB // 8, 2), torch.device("cuda", 0))
    assert hardware.updates_per_second > 0 and hardware.flops != Hardware.flops


def test_a_real_gpu_is_named_only_once_it_is_measured(measured, monkeypatch):
    for name, value in {"memory_reserved": GIB, "memory_allocated": 0, "get_device_capability": (7, 5)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(13.5 * GIB), 16 * GIB))
    found = detect_hardware(torch.device("cuda"), Offload(gpu_memory="20GiB"))
    assert (found.device_bytes, found.on_gpu, found.has_bf16, found.rates_of) == (13 * GIB, True, False, "H100 80GB")
    assert probe.with_measured_rates(found, torch.device("cuda")).rates_of == "a card"
