"""Delays on any lane change nothing, and every wait is needed for that."""

import inspect
import re
import threading
import time
import types
from collections import Counter

import pytest
import torch

from horizon.model.template import Template
from horizon.optim import Hyperparameters, Updates, adamw
from horizon.stream import ahead, engine, transfers
from horizon.stream.streams import ComputeStream, Stream
from tests.engine_helpers import batch_of, runtime_of, schedule_of, weight_of
from tests.helpers import random_rows, tiny_model

LANES = ("upload", "compute", "drain", "update")
DELAY_SECONDS = 0.01
UNITS = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(4))]


def train(device, *, synchronous=False, bf16=True, two_passes=False, steps=2, **choices):
    """All that two steps change: two waves, every policy, tied weights, dropout and clipping."""
    settings = {"bf16": bf16, "full_determinism": True, "offload": {"synchronous": synchronous}}
    results = []
    with runtime_of(tiny_model("qwen3", attention_dropout=0.1), device, updates_ahead=True, **settings) as runtime:
        runtime.updates.two_passes = two_passes
        for step in range(steps):
            waves = [[batch_of(random_rows(2, 10 * step + 2 * wave + n)) for n in range(2 - wave)] for wave in range(2)]
            result = runtime.run(schedule_of(runtime, waves, **choices), weight_of(waves), train=True, seed=(0, step))
            assert len(result.copies) == len(choices.get("ahead_units", ()))
            runtime.update(result, Hyperparameters(1e-2, 0.9, 0.99, 1e-8, 0.1, 0.1))
            if synchronous:
                runtime.updates.wait()
            results.append(torch.tensor([result.loss, result.gradient_norm], dtype=torch.float64).view(torch.uint8))
        runtime.updates.wait()
        arenas = [runtime.store.weight_arena, *runtime.store.state_arenas.values()]
        return torch.cat([*results, *(arena.bytes for arena in arenas)])


def disturb(monkeypatch, device, lanes, module=transfers):
    """Delay every job on `lanes`, and fill device buffers with NaN when they are allocated and when they are freed."""
    fired = Counter()

    def delay(lane):
        if lane in lanes:
            fired[lane] += 1
            if device == "cuda" and lane != "update":
                torch.cuda._sleep(int(DELAY_SECONDS * 2e9))
            else:
                # Longer for the update, to outlast the start of the next forward.
                time.sleep(DELAY_SECONDS * (2 if lane == "update" else 1))

    def delayed(lane, work):
        return lambda *args: (delay(lane), work(*args))[1]

    def poison(self, buffer):
        self._streams.compute.submit("poison", lambda: buffer.fill_(0xFF))
        return buffer

    submit, compute_submit = Stream.submit, ComputeStream.submit
    allocate, free = module.Transfers.allocate, module.Transfers._free

    def submit_late(self, label, work, *after):
        return submit(self, label, work if self.name == "compute" else delayed(self.name, work), *after)

    def compute_late(self, label, work):
        return compute_submit(self, label, work if label == "mark" else delayed("compute", work))

    monkeypatch.setattr(Stream, "submit", submit_late)
    monkeypatch.setattr(ComputeStream, "submit", compute_late)
    monkeypatch.setattr(Template, "run", delayed("compute", Template.run))
    monkeypatch.setattr(adamw, "update", delayed("update", adamw.update))
    monkeypatch.setattr(module.Transfers, "allocate", lambda self, size: poison(self, allocate(self, size)))
    monkeypatch.setattr(module.Transfers, "_free", lambda self, t: (poison(self, t.buffer), free(self, t)))
    return fired


@pytest.mark.parametrize("lanes", [*[(lane,) for lane in LANES], LANES], ids="+".join)
def test_delays_change_nothing(monkeypatch, device, lanes):
    bf16 = lanes != LANES
    expected = train(device, synchronous=True, bf16=bf16)
    fired = disturb(monkeypatch, device, lanes)
    assert torch.equal(train(device, bf16=bf16), expected)
    assert set(fired) == set(lanes)


@pytest.mark.parametrize(
    ("lanes", "choices"),
    [
        (["update"], {"ahead_units": UNITS[:3], "two_passes": True}),
        (["update"], {"ahead_units": UNITS, "cached_units": frozenset(UNITS)}),
        (["upload"], {"ahead_units": UNITS[:2]}),
        (["compute", "drain"], {"ahead_units": UNITS, "hold_gradients": True}),
    ],
)
def test_updating_ahead_changes_nothing(monkeypatch, device, lanes, choices):
    expected = train(device, synchronous=True, steps=3, hold_gradients=choices.get("hold_gradients", False))
    taken, take = [], Updates.take_weights
    monkeypatch.setattr(Updates, "take_weights", lambda *args: (taken.append(take(*args)), taken[-1])[1])
    monkeypatch.setattr(ahead, "PIECE_ELEMENTS", 8192)
    fired = disturb(monkeypatch, device, lanes)
    assert torch.equal(train(device, steps=3, **choices), expected)
    assert set(fired) == set(lanes)
    assert sum(weights is not None for weights in taken) == 2 * len(choices["ahead_units"])


def test_weights_worked_out_ahead_do_not_outlive_a_change_to_the_store(device):
    model, waves = tiny_model("qwen3"), [[batch_of(random_rows(2))]]
    with runtime_of(model, device, bf16=True, full_determinism=True, updates_ahead=True) as runtime:
        schedule = schedule_of(runtime, waves, ahead_units=UNITS)
        first = runtime.run(schedule, weight_of(waves), train=True)
        runtime.update(first, Hyperparameters(1e-2, 0.9, 0.99, 1e-8, 0.1, 0.1))
        runtime.updates.wait()
        for name in runtime.store.layout.entries:
            runtime.store.write(name, model.state_dict()[name])
        assert runtime.run(schedule, weight_of(waves), train=True).loss == first.loss


# Each wait in the source, what takes it out, and the lane whose lateness it guards against.
WAITS = {
    "upload after compute": ("after = [self._streams.compute.mark()]", "after = []", "compute"),
    "upload after update": ("after.append(update)", "pass", "update"),
    "compute after upload": ("wait(cause, transfer.done)", "wait", "upload"),
    "drain after compute": ("before = [self._streams.compute.mark()]", "before = []", "compute"),
    "compute after drain": ('wait("drain", transfer.done)', "wait", "drain"),
}


def test_the_list_of_waits_is_whole():
    source = inspect.getsource(transfers)
    # The one more is the subject of test_a_drain_waits_for_the_second_pass.
    assert len(re.findall(r"compute\.(wait|mark)\(|(after|before)\.append\(", source)) == len(WAITS) + 1


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_is_needed(monkeypatch, wait):
    """Not on a GPU, where a stray copy lands in other tensors' memory and ends the whole CUDA context."""
    expected = train("cpu", synchronous=True)
    present, absent, lane = WAITS[wait]
    source = inspect.getsource(transfers)
    assert source.count(present) == 1
    mutant = types.ModuleType(transfers.__name__)
    exec(source.replace(present, absent), vars(mutant))
    monkeypatch.setattr(engine, "Transfers", mutant.Transfers)
    disturb(monkeypatch, "cpu", [lane], mutant)
    assert not torch.equal(train("cpu"), expected)


@pytest.mark.parametrize("waits", [True, False])
def test_a_drain_waits_for_the_second_pass(monkeypatch, device, waits):
    expected, update, late = train(device, synchronous=True), adamw.update, []
    drained, drain = threading.Event(), transfers.Transfers.drain

    def late_moments(*args):
        """Hold the first step's second pass until the next step has begun to drain, and a little longer."""
        if args[-1] == "moments" and not drained.is_set():
            late.append(drained.wait(60))
            time.sleep(0.5)
        update(*args)

    def noting(self, label, buffer, host, reader=None):
        gradient_drains.append(label)
        if gradient_drains.count("model.layers.3") == 3:
            drained.set()
        drain(self, label, buffer, host, reader if waits else None)

    gradient_drains = []
    monkeypatch.setattr(adamw, "update", late_moments)
    monkeypatch.setattr(transfers.Transfers, "drain", noting)
    assert torch.equal(train(device, two_passes=True), expected) == waits
    assert late and all(late)


def test_the_update_waits_for_the_last_drain(monkeypatch, device):
    expected = train(device, synchronous=True)
    monkeypatch.setattr(transfers.Transfers, "finish_drains", lambda self: None)
    disturb(monkeypatch, device, ["drain"])
    assert not torch.equal(train(device), expected)
