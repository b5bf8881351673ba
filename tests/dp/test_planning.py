"""The choice of routes, the predictions, and where ranks put their threads."""

import json
import os
from types import SimpleNamespace

import pytest

from benchmarks import scaling
from benchmarks.shapes import model_config
from horizon import TrainingArguments
from horizon.dp import affinity
from horizon.dp.sharing import own_chunks
from horizon.model.blueprint import Blueprint
from horizon.optim.chunks import CHUNK_ELEMENTS
from horizon.plan import Hardware, Planner, Workload
from horizon.plan.ranks import HOST_SLOTS, RanksModel, Routes, Topology, rank_hardware
from horizon.plan.refusal import choose_plan


@pytest.fixture(scope="module")
def blueprint():
    return Blueprint(model_config("qwen3-4b", layers=8), TrainingArguments(use_cpu=True, bf16=True, torch_compile=True))


def model_of(blueprint, topology, cores=32):
    hardware = rank_hardware(Hardware(78 << 30, 1 << 40, cores), blueprint.layout, topology)
    planner, workload = (
        Planner(blueprint, hardware),
        Workload(8192, 2048),
    )
    return RanksModel(planner, choose_plan(planner, workload), workload, topology)


@pytest.mark.parametrize(("fabric", "expected"), [("nvlink", ("sharded", "gpu")), ("gloo", ("replicated", "host"))])
def test_routes_follow_the_link_between_the_gpus(blueprint, fabric, expected):
    routes = model_of(blueprint, Topology(4, fabric=fabric)).choose("auto", "auto")
    assert (routes.delivery, routes.reduction) == expected


def test_settings_override_the_routes_and_the_ring_stays_small(blueprint):
    routes = model_of(blueprint, Topology(8)).choose("replicated", "host")
    assert (routes.delivery, routes.reduction) == ("replicated", "host")
    assert 4 * HOST_SLOTS * 8 * routes.chunk_elements <= 0.02 * blueprint.layout.host_bytes


def test_ranks_compete_for_host_memory_and_cores(blueprint):
    def seconds(size, routes, cores=32):
        return model_of(blueprint, Topology(size), cores).step(Routes(*routes, 1 << 24)).total

    assert seconds(8, ("replicated", "host")) > 1.5 * seconds(2, ("replicated", "host"))
    assert seconds(8, ("sharded", "gpu")) < 1.15 * seconds(2, ("sharded", "gpu"))
    assert seconds(2, ("sharded", "gpu"), cores=4) > 1.5 * seconds(2, ("sharded", "gpu"))


def test_predictions_are_labelled_and_never_beat_linear_scaling(tmp_path):
    scaling.main(["--models", "qwen3-4b", "--gpus", "1", "4", "--tokens", "65536", "--out", str(tmp_path / "out.json")])
    report = json.loads((tmp_path / "out.json").read_text())
    one, four = (row["predicted_tokens_per_second"] for row in report["rows"])
    assert "not measurements" in report["kind"]
    assert one < four <= 4.1 * one


def test_each_chunk_has_one_owner_and_each_block_is_spread(blueprint):
    layout = blueprint.layout
    shares = [list(own_chunks(layout, rank, 3)) for rank in range(3)]
    everything = {(entry, start) for entry in layout.trainable for start in range(0, entry.spec.numel, CHUNK_ELEMENTS)}
    assert sum(map(len, shares)) == len(everything) and set().union(*shares) == everything
    for share in shares:
        elements = sum(min(CHUNK_ELEMENTS, entry.spec.numel - start) for entry, start in share if entry.unit_index == 3)
        assert elements == pytest.approx(layout.units[3].gradient_bytes / 2 / 3, abs=2 * CHUNK_ELEMENTS)


def test_ranks_take_the_cores_of_their_numa_node(monkeypatch, tmp_path):
    files = {"devices/system/node/node0/cpulist": "0-3,8-11", "devices/system/node/node1/cpulist": "4-7,12-15"}
    for path, cpus in (files | {"bus/pci/devices/0000:1a:00.0/local_cpulist": "4-7,12-15"}).items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(cpus + "\n")
    monkeypatch.setattr(affinity, "_SYSFS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(affinity, "usable_cores", lambda: 16)
    first, second = frozenset({0, 1, 2, 3, 8, 9, 10, 11}), frozenset({4, 5, 6, 7, 12, 13, 14, 15})
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=26, pci_device_id=0)
    assert affinity.choose_cpus([affinity.gpu_cpus(gpu), first], 0) == second
    on_host = [affinity.choose_cpus([second] * 4, rank) for rank in range(4)]
    assert on_host == [first, first, second, second]
    assert affinity.choose_cpus([frozenset()] * 3, 0) == first | second
    assert affinity.share_of_cores(first, on_host) == 4
    monkeypatch.setattr(affinity, "usable_cores", lambda: 8)  # A container's quota.
    assert affinity.share_of_cores(first, on_host) == 2


@pytest.mark.parametrize(("allowed", "cores"), [(range(17), 8), (range(14, 32), 9), (range(1, 32), 15)])
def test_an_uneven_cpuset_leaves_each_rank_a_fair_share(monkeypatch, tmp_path, allowed, cores):
    for node, cpus in enumerate(("0-15", "16-31")):
        (tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (tmp_path / f"devices/system/node/node{node}/cpulist").write_text(cpus)
    monkeypatch.setattr(affinity, "_SYSFS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(affinity, "usable_cores", lambda: len(allowed))
    near = [frozenset(range(16)), frozenset(range(16, 32))]
    on_host = [affinity.choose_cpus(near, rank) for rank in range(2)]
    assert min(affinity.share_of_cores(own, on_host) for own in on_host) == cores
    assert on_host[0].isdisjoint(on_host[1]) == (len(allowed) == 31), "nearly even nodes keep their local memory"
