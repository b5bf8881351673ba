import os

import pytest

from horizon.store import machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    return write


def test_a_launchers_thread_limit_is_ignored(cgroups, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cgroups("0::/\n", {"cpu.max": "max 100000\n"})
    assert machine.usable_cores() == 64


def test_cgroup_v2_limits_of_an_ancestor_count(cgroups):
    files = {
        "job/cpu.max": "650000 100000\n",
        "job/step/cpu.max": "max 100000\n",
        "job/memory.max": "1000000\n",
        "job/memory.current": "700000\n",
        "job/memory.stat": "anon 500000\nactive_file 50000\ninactive_file 150000\n",
        "job/step/memory.max": "max\n",
    }
    cgroups("0::/job/step\n", files)
    assert (machine.usable_cores(), machine.available_host_bytes()) == (7, 500000)


def test_cgroup_v1_limits_count(cgroups):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": "1000000\n",
        "memory/memory.usage_in_bytes": "400000\n",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100000\n",
    }
    cgroups("4:cpu,cpuacct:/docker/a name\n3:memory:/docker/a name\n", files)
    assert (machine.usable_cores(), machine.available_host_bytes()) == (3, 700000)
