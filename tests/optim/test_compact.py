"""Compact state against `torch.optim.AdamW`."""

import re

import numba
import numpy as np
import pytest
import torch

from horizon.optim import Hyperparameters, Optimizer, chunks, compact
from horizon.store import Layout, StateFormat, Store, TensorSpec
from tests.helpers import relative_error

EIGHT_BIT, NO_MASTER, BOTH = StateFormat(True, True), StateFormat(False, False), StateFormat(True, False)
COUNT = 40 * 256 + 77


def new_store(state_format, dtype=torch.bfloat16):
    store = Store(Layout({"unit": [TensorSpec(name, (COUNT,), dtype, True, True) for name in "vw"]}, state_format))
    for name in "vw":
        store.write(name, (torch.randn(COUNT, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16())
    return store


def train(store, gradients, learning_rate=1e-3, cores=1, seed=0):
    """Gives the store's change of `w`, torch's, and torch's state."""
    cpu_optimizer, start = Optimizer(store, cores, seed), store.master("w")
    reference = start.clone().requires_grad_()
    optimizer = torch.optim.AdamW([reference], learning_rate, weight_decay=0.1)
    for gradient in gradients:
        store.gradient("v").copy_(gradient)
        reference.grad = store.gradient("w").copy_(gradient).float().clone()
        optimizer.step()
        cpu_optimizer.submit({"v", "w"}, 1.0, Hyperparameters(learning_rate, 0.9, 0.999, 1e-8, 0.1, 0))
        cpu_optimizer.wait()
    cpu_optimizer.close()
    return store.master("w") - start, reference.detach() - start, optimizer.state[reference]


def noisy(steps, scales=1.0):
    generator = torch.Generator().manual_seed(1)
    drift = torch.randn(COUNT, generator=generator)
    return [(drift + torch.randn(COUNT, generator=generator)) * scales for _ in range(steps)]


def moment(store, kind):
    """Decoded as docs/checkpoints.md says."""
    with store.state("w") as state:
        codes, bases = state[kind].int(), state[f"{kind}_base"].int().repeat_interleave(256)[:COUNT]
    return ((bases + codes.abs()) << 20).view(torch.float32) * (codes.sign() if kind == "exp_avg" else 1)


@pytest.mark.parametrize(
    ("state_format", "dtype", "size_bytes"),
    [
        (EIGHT_BIT, torch.float32, 6),
        (EIGHT_BIT, torch.bfloat16, 6),
        (NO_MASTER, torch.bfloat16, 10),
        (BOTH, torch.bfloat16, 4),
    ],
)
def test_weights_follow_torch_though_gradients_in_a_block_differ_a_thousandfold(state_format, dtype, size_bytes):
    store = new_store(state_format, dtype)
    scales = 10 ** -torch.arange(COUNT).remainder(4).float()
    ours, theirs, _ = train(store, noisy(60, scales))
    for scale in scales[:4]:
        assert relative_error(ours[scales == scale], theirs[scales == scale]) < 0.12
    assert float(ours @ theirs / (theirs @ theirs)) == pytest.approx(1, abs=0.01)
    held_bytes = sum(len(arena.bytes) for arena in (store.weight_arena, *store.state_arenas.values()))
    assert held_bytes / (2 * COUNT) == pytest.approx(size_bytes, rel=0.03)


def test_a_second_moment_that_falls_by_a_thousandth_a_step_does_not_stall():
    store = new_store(BOTH)
    _, _, state = train(store, noisy(1) + [torch.full((COUNT,), 1e-3)] * 700)
    for kind in ("exp_avg", "exp_avg_sq"):
        assert float(moment(store, kind).sum() / state[kind].sum()) == pytest.approx(1, abs=0.02)


def test_an_outlier_never_makes_its_neighbours_steps_larger():
    scales = torch.full((COUNT,), 1e-4)
    scales[::256] = 1e4
    ours, theirs, _ = train(new_store(EIGHT_BIT), noisy(30, scales))
    assert ours.abs().max() < 1.3 * theirs.abs().max()


@pytest.mark.parametrize("state_format", [NO_MASTER, BOTH])
def test_updates_far_below_the_spacing_of_bf16_add_up(state_format):
    ours, theirs, _ = train(new_store(state_format), noisy(1) * 300, learning_rate=1e-6)
    assert float(ours @ theirs / (theirs @ theirs)) == pytest.approx(1, abs=0.02)


def test_with_no_gradient_and_no_learning_rate_nothing_moves():
    store = new_store(BOTH)
    store.weight("w")[:2] = torch.tensor([torch.inf, torch.nan])
    start = store.master("w")
    train(store, [torch.zeros(COUNT)] * 3, learning_rate=0.0)
    torch.testing.assert_close(store.master("w"), start, rtol=0, atol=0, equal_nan=True)
    assert not any(arena.bytes.any() for arena in store.state_arenas.values())


@pytest.mark.parametrize("state_format", [EIGHT_BIT, NO_MASTER, BOTH])
def test_rounding_depends_on_the_seed_and_the_tensor_but_not_on_chunks_or_threads(monkeypatch, state_format):
    store = new_store(state_format)
    whole = train(store, noisy(4))[0]
    assert not torch.equal(store.master("v"), store.master("w"))
    assert not torch.equal(train(new_store(state_format), noisy(4), seed=1)[0], whole)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 768)
    assert torch.equal(train(new_store(state_format), noisy(4), cores=3)[0], whole)


def test_the_kernel_is_vectorised():
    # Compiled afresh, since the code of a cached function cannot be inspected.
    kernel = numba.njit(error_model="numpy")(compact._update_8bit.py_func)
    weights, gradients, *rest = (np.zeros(1, dtype) for dtype in ("i2", "i2", "i1", "u1", "i2", "i2"))
    kernel(weights, gradients, None, *rest, np.ones(8, "f4"), np.int32(0))
    assert re.search(r"fdiv <\d+ x float>", kernel.inspect_llvm(kernel.signatures[0]))
