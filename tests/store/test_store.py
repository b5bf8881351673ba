import gc
import logging

import pytest
import torch

from horizon.model.skeleton import build_skeleton
from horizon.model.units import plan_units
from horizon.store import Layout, Store, TensorSpec, arena
from tests.engine_helpers import batch_of, rig_of, schedule_of
from tests.helpers import random_rows, tiny_config, tiny_model


def stored(values):
    store = Store(Layout({"unit": [TensorSpec("w", tuple(values.shape), torch.bfloat16, True)]}))
    store.write("w", values)
    return store


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual[~actual.isnan()].view(torch.int32), expected[~expected.isnan()].view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_master_holds_every_16_bit_value(device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same_bits(stored(values.to(device)).master("w"), values.float())


def test_the_master_holds_ties_subnormals_infinities_and_nans(device):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = (high[:, None] + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(
        torch.float32
    )
    store = stored(values.to(device))
    assert_same_bits(store.master("w"), values)
    # The half that the device reads is the nearest bf16. Torch differs only in how it breaks a tie.
    no_tie = [0, 1, 2, 4, 5]
    assert_same_bits(store.weight("w")[:, no_tie].float(), values[:, no_tie].bfloat16().float())


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, 14), (torch.float32, 16)])
def test_bytes_for_each_parameter(dtype, expected):
    model = build_skeleton(tiny_config("qwen3", hidden_size=256, intermediate_size=512, head_dim=64), dtype)
    store = Store(plan_units(model))
    arenas = [store.weight_arena, store.gradient_arena, *store.state_arenas.values()]
    assert sum(len(a.bytes) for a in arenas) == store.layout.host_bytes
    assert store.layout.host_bytes / model.num_parameters() == pytest.approx(expected, rel=2e-3)


def test_tied_embeddings_are_one_tensor():
    layout = plan_units(build_skeleton(tiny_config("qwen3"), torch.bfloat16))
    assert [unit.name for unit in layout.units] == ["resident", "model.embed_tokens"] + [
        f"model.layers.{i}" for i in range(4)
    ]
    assert "lm_head.weight" not in layout.entries


@pytest.mark.gpu
def test_pinned_memory_can_be_freed_and_allocated_again(caplog):
    for _ in range(3):
        memory = arena.Arena(3_000_001, pinned=True)
        assert memory.bytes.is_pinned() and len(memory.bytes) == 3_000_001
        del memory
        gc.collect()
    assert not caplog.records


@pytest.mark.gpu
def test_failed_pinning_gives_one_warning_and_the_same_result(monkeypatch, caplog):
    def step():
        with rig_of(tiny_model("llama"), "cuda", full_determinism=True) as rig:
            result = rig.step(schedule_of(rig, [[batch_of(random_rows(3))]]), 1.0, train=True)
            return result.loss, result.gradient_norm, rig.store.weight_arena.bytes.is_pinned()

    *expected, pinned = step()
    # A real refusal from CUDA, so that its lingering error is part of the test.
    monkeypatch.setattr(arena, "_register", lambda memory: int(torch.cuda.cudart().cudaHostRegister(0, 4096, 0)))
    arena._warn_unpinned.cache_clear()
    with caplog.at_level(logging.WARNING, "horizon"):
        assert pinned and step() == (*expected, False)
    assert caplog.text.count("could not be pinned") == 1


def test_failed_pinning_leaves_usable_memory(monkeypatch, caplog):
    monkeypatch.setattr(arena, "_register", lambda memory: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    arena._warn_unpinned.cache_clear()
    store = Store(Layout({"unit": [TensorSpec("w", (4,), torch.bfloat16, True)]}), pinned=True)
    store.write("w", torch.full((4,), 0.1))
    assert torch.equal(store.master("w"), torch.full((4,), 0.1))
    assert caplog.text.count("could not be pinned") == 1
