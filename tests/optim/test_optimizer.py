import os
import re
import threading
from contextlib import closing

import numba
import numpy as np
import pytest
import torch

from horizon.dp import ranks
from horizon.optim import Hyperparameters, Optimizer, adamw, chunks
from horizon.store import Layout, StepGradient, Store, TensorSpec, UnitCopy
from tests.helpers import relative_error

SETTINGS = Hyperparameters(
    learning_rate=1e-2, beta1=0.9, beta2=0.95, epsilon=1e-8, weight_decay=0.1, max_gradient_norm=1
)


def filled_store(dtype):
    """Under bf16 too, one tensor is fp32, as some models demand."""
    units = {
        "first": [TensorSpec("matrix", (37, 101), dtype, True, decays=True), TensorSpec("bias", (5,), dtype, True)],
        "second": [
            TensorSpec("exact", (300,), torch.float32, True, decays=True),
            TensorSpec("rare", (9,), dtype, True),
        ],
    }
    store, generator = Store(Layout(units)), torch.Generator().manual_seed(0)
    for name, entry in store.layout.entries.items():
        store.write(name, torch.randn(entry.spec.shape, generator=generator) * 0.02)
    return store, generator


def compare_with_torch(store, generator, cpu_optimizer):
    reference = {name: store.master(name).requires_grad_() for name in store.layout.entries}
    groups = [
        {"params": [tensor], "weight_decay": 0.1 * store.layout.entries[name].spec.decays}
        for name, tensor in reference.items()
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    for step in range(20):
        touched = {name for name in reference if name != "rare" or step % 3 == 2}
        optimizer.zero_grad()
        for name in touched:
            # Clipping is active on odd steps only.
            store.gradient(name).copy_(torch.randn(reference[name].shape, generator=generator) * (1e-3, 1)[step % 2])
            reference[name].grad = store.gradient(name).float().clone()
        norm = float(torch.nn.utils.clip_grad_norm_(reference.values(), 1.0))
        optimizer.step()
        cpu_optimizer.submit(touched, norm, SETTINGS)
        cpu_optimizer.wait()
    for name, tensor in reference.items():
        assert store.steps[name] == optimizer.state[tensor]["step"]
        assert relative_error(store.master(name), tensor) < 1e-6
        with store.state(name) as state:
            for kind in ("exp_avg", "exp_avg_sq"):
                assert relative_error(state[kind], optimizer.state[tensor][kind].flatten()) < 1e-6
    cpu_optimizer.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matches_torch_adamw(monkeypatch, dtype):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    store, generator = filled_store(dtype)
    compare_with_torch(store, generator, Optimizer(store, cores=3))


def test_two_passes_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1024)
    states = []
    for cores, two_passes in ((1, False), (1, True), (3, True)):
        store, generator = filled_store(torch.bfloat16)
        cpu_optimizer = Optimizer(store, cores)
        cpu_optimizer.set_passes(two_passes=two_passes)
        compare_with_torch(store, generator, cpu_optimizer)
        states.append(torch.cat([arena.bytes for arena in (store.weight_arena, *store.state_arenas.values())]))
    assert all(torch.equal(states[0], state) for state in states)


def mixed_unit(dtype):
    """A store of one unit, with a tensor that is frozen and one that is mostly skipped."""
    specs = [
        TensorSpec("matrix", (301, 1001), dtype, True, decays=True),
        TensorSpec("frozen", (70,), dtype, False),
        TensorSpec("rare", (9,), dtype, True),
        TensorSpec("bias", (5000,), dtype, True),
    ]
    store, generator = Store(Layout({"unit": specs})), torch.Generator().manual_seed(0)
    for spec in specs:
        store.write(spec.name, torch.randn(spec.shape, generator=generator) * 0.02)
    return store, store.layout.units[0]


def steps_of_all_magnitudes(store):
    """Fills in each step's gradient, and gives the arguments of `Optimizer.submit`."""
    generator = torch.Generator().manual_seed(1)
    for step in range(8):
        for name in store.steps:
            scales = 10 ** (-25 * torch.rand(store.gradient(name).shape, generator=generator))
            store.gradient(name).copy_(torch.randn(scales.shape, generator=generator) * scales)
        yield {"matrix", "bias", "rare"} if step % 3 == 2 else {"matrix", "bias"}, 3.0 * (step % 2), SETTINGS


def copy_in_pieces(store, unit, device):
    """The pieces cut through tensors."""
    spans = [slice(start, start + 76_032) for start in range(0, unit.state_elements, 76_032)]
    state = [(s, {k: v[s].to(device, copy=True) for k, v in store.unit_state(unit).items()}) for s in spans]
    return UnitCopy(store.unit_weights(unit).to(device, copy=True), state)


def test_the_device_works_out_the_same_weights_as_the_cpu(device):
    store, unit = mixed_unit(torch.bfloat16)
    with closing(Optimizer(store, cores=2)) as optimizer:
        for step in steps_of_all_magnitudes(store):
            before, gradient = store.unit_weights(unit).clone(), store.unit_gradients(unit).to(device, copy=True)
            optimizer.submit(*step, None, {unit: (copy_in_pieces(store, unit, device), gradient)})
            ahead = store.device_cache.ahead[unit].cpu()
            optimizer.wait()
            assert torch.equal(ahead, store.unit_weights(unit)) and not torch.equal(ahead, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_kept_unit_is_written_back_with_the_bits_of_the_cpus_update(device, dtype):
    (store, unit), (plain, plain_unit) = mixed_unit(dtype), mixed_unit(dtype)
    copy, in_store = copy_in_pieces(store, unit, device), store.unit_state(unit)
    copy.homes = [(in_store[kind][span], part) for span, piece in copy.state for kind, part in piece.items()]
    copy.homes.append((store.unit_weights(unit), copy.weights))
    with closing(Optimizer(store, cores=2)) as optimizer, closing(Optimizer(plain, cores=2)) as plain_optimizer:
        for step in steps_of_all_magnitudes(plain):
            optimizer.submit(*step, None, {unit: (copy, plain.unit_gradients(plain_unit).to(device, copy=True))})
            plain_optimizer.submit(*step)
            plain_optimizer.wait()
        assert not store.state_arenas["exp_avg"].bytes.any()
        with pytest.raises(RuntimeError, match="before the device has written it back"):
            store.master("matrix")
        optimizer.wait()
    for name, arena in store.state_arenas.items():
        assert torch.equal(arena.bytes, plain.state_arenas[name].bytes), name
    assert torch.equal(store.weight_arena.bytes, plain.weight_arena.bytes)


def test_small_updates_are_not_lost_in_bf16():
    store, generator = filled_store(torch.bfloat16)
    cpu_optimizer, start = Optimizer(store, cores=1), store.master("matrix")
    exact, rounded = start.clone().requires_grad_(), start.bfloat16().requires_grad_()
    optimizer = torch.optim.AdamW([exact, rounded], lr=1e-6, weight_decay=0)
    store.gradient("matrix").copy_(torch.randn(start.shape, generator=generator))
    exact.grad, rounded.grad = store.gradient("matrix").float(), store.gradient("matrix").clone()
    for _ in range(1000):
        optimizer.step()
        cpu_optimizer.submit({"matrix"}, 1.0, Hyperparameters(1e-6, 0.9, 0.999, 1e-8, 0, 0))
    cpu_optimizer.wait()
    distance = (exact.detach() - start).abs().mean().item()
    assert (store.master("matrix") - start).abs().mean().item() == pytest.approx(distance, rel=0.02)
    assert (rounded.detach() - start.bfloat16()).abs().mean() < 0.1 * distance


def test_units_become_ready_in_forward_order_and_a_new_update_waits_for_the_last(monkeypatch):
    store, _ = filled_store(torch.float32)
    cpu_optimizer, gate, update, order = Optimizer(store, cores=1), threading.Event(), adamw.update, []

    def gated(weights, *args):
        assert len(weights) != 300 or gate.wait(30)
        order.append(len(weights))
        update(weights, *args)

    monkeypatch.setattr(adamw, "update", gated)
    cpu_optimizer.submit(set(store.steps), 1.0, SETTINGS)
    first, second = map(cpu_optimizer.update_of, store.layout.units)
    first.result(30)
    assert not second.done()
    threading.Timer(0.1, gate.set).start()
    cpu_optimizer.submit({"bias"}, 1.0, SETTINGS)
    cpu_optimizer.wait()
    assert order == [37 * 101, 5, 300, 9, 5]


@pytest.mark.parametrize(("part", "operation"), [("all", "fdiv"), ("weights", "fdiv"), ("moments", "fmul")])
def test_the_kernel_is_vectorised(part, operation):
    # Compiled afresh, since the code of a cached function cannot be inspected.
    kernel = numba.njit(error_model="numpy")(adamw._update_split.py_func)
    kernel(*(np.zeros(8, dtype) for dtype in ("i2", "i2", "f4", "f4", "i2", "f4")), *adamw._WRITES[part])
    assert re.search(rf"{operation} <\d+ x float>", kernel.inspect_llvm(kernel.signatures[0]))


@pytest.mark.parametrize("norm", [1.0, float("inf"), float("nan")])
def test_a_step_is_applied_only_if_its_gradient_is_finite(norm):
    store, _ = filled_store(torch.float32)
    before = store.weight_arena.bytes.clone()
    result = StepGradient(norm, set(store.steps), {}, {})
    with closing(Optimizer(store, cores=1)) as optimizer:
        applied = optimizer.step(result, SETTINGS)
        optimizer.wait()
    assert applied == (norm == 1.0)
    assert set(store.steps.values()) == {int(applied)}
    assert torch.equal(store.weight_arena.bytes, before) != applied


@pytest.mark.parametrize(
    ("device", "allowed", "quota", "wanted"),
    [("cuda", 16, 16, range(2, 16)), ("cuda", 64, 16, None), ("cuda", 4, 4, None), ("cpu", 16, 16, None)],
)
def test_the_workers_keep_off_the_cores_that_launch_kernels(monkeypatch, device, allowed, quota, wanted):
    confined = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: confined.update({threading.current_thread(): cpus}))
    monkeypatch.setattr(ranks, "usable_cores", lambda: quota)
    store, _ = filled_store(torch.float32)
    with closing(ranks.Ranks().new_optimizer(store, torch.device(device), ranks.Placement(), 0)) as optimizer:
        optimizer.submit(set(store.steps), 1.0, SETTINGS)
        optimizer.wait()
    assert threading.current_thread() not in confined
    assert {tuple(cpus) for cpus in confined.values()} == ({tuple(wanted)} if wanted else set())


def test_the_update_goes_on_where_workers_cannot_be_confined(monkeypatch):
    def refuse(pid, cpus):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    store, _ = filled_store(torch.float32)
    before = store.weight_arena.bytes.clone()
    with closing(Optimizer(store, 2, cpus=[0])) as optimizer:
        optimizer.submit(set(store.steps), 1.0, SETTINGS)
        optimizer.wait()
    assert not torch.equal(store.weight_arena.bytes, before)
