"""Delays on any lane change nothing, and every wait is needed for that."""

import itertools
import threading
import time
from collections import Counter, defaultdict

import pytest
import torch

from horizon.model.template import Template
from horizon.model.units import RESIDENT
from horizon.optim import Hyperparameters, Optimizer, adamw
from horizon.stream import copies, transfers
from horizon.stream.streams import ComputeStream, Stream
from horizon.stream.transfers import Transfers, Wait
from tests.engine_helpers import batch_of, rig_of, schedule_of, weight_of
from tests.helpers import random_rows, tiny_model

LANES = ("upload", "compute", "drain", "update")
DELAY_SECONDS = 0.01
NEVER_SECONDS = 120
"""Only a broken test waits this long."""
UNITS = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(4))]


def train(device, *, synchronous=False, bf16=True, two_passes=False, steps=2, by_step=(), frozen=(), **choices):
    """All that two steps change: two waves, every policy, tied weights, dropout and clipping.

    `by_step` has further choices for each step's schedule. `frozen` has parts of the names of frozen parameters.
    """
    settings = {"bf16": bf16, "full_determinism": True, "offload": {"synchronous": synchronous}}
    results, model = [], tiny_model("qwen3", attention_dropout=0.1)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    with rig_of(model, device, updates_on_device=True, **settings) as rig:
        rig.optimizer.set_passes(two_passes=two_passes)
        for step in range(steps):
            waves = [[batch_of(random_rows(2, 10 * step + 2 * wave + n)) for n in range(2 - wave)] for wave in range(2)]
            schedule = schedule_of(rig, waves, **choices, **by_step[step] if by_step else {})
            result = rig.step(schedule, weight_of(waves), train=True, seed=(0, step))
            assert {unit.name for unit in result.copies} == {*schedule.ahead_units, *schedule.kept_units}
            rig.optimizer.step(result, Hyperparameters(1e-2, 0.9, 0.99, 1e-8, 0.1, 0.1))
            if synchronous:
                rig.optimizer.wait()
            results.append(torch.tensor([result.loss, result.gradient_norm], dtype=torch.float64).view(torch.uint8))
        rig.optimizer.wait()
        rig.engine.streams.settle()
        arenas = [rig.store.weight_arena, *rig.store.state_arenas.values()]
        return torch.cat([*results, *(arena.bytes for arena in arenas)])


def disturb(monkeypatch, device, lanes):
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
        self.streams.compute.submit("poison", lambda: buffer.fill_(0xFF))
        return buffer

    execute, compute_submit = Stream._execute, ComputeStream.submit
    allocate, free = Transfers.allocate, Transfers._free

    def execute_late(self, label, work, after):
        return execute(self, label, work if self.name == "compute" else delayed(self.name, work), after)

    def compute_late(self, label, work):
        return compute_submit(self, label, work if label == "mark" else delayed("compute", work))

    monkeypatch.setattr(Stream, "_execute", execute_late)
    monkeypatch.setattr(ComputeStream, "submit", compute_late)
    monkeypatch.setattr(Template, "call_site", delayed("compute", Template.call_site))
    monkeypatch.setattr(adamw, "update", delayed("update", adamw.update))
    monkeypatch.setattr(Transfers, "allocate", lambda self, size: poison(self, allocate(self, size)))
    monkeypatch.setattr(Transfers, "_free", lambda self, t: (poison(self, t.buffer), free(self, t)))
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
    untaken, submit = [], Optimizer.submit
    monkeypatch.setattr(
        Optimizer, "submit", lambda self, *args: (untaken.extend(self._store.device_cache.ahead), submit(self, *args))
    )
    monkeypatch.setattr(copies, "PIECE_ELEMENTS", 8192)
    fired = disturb(monkeypatch, device, lanes)
    assert torch.equal(train(device, steps=3, **choices), expected)
    assert set(fired) == set(lanes)
    assert not untaken


def record_uploads(monkeypatch):
    """The bytes of each upload, by its label."""
    sizes, upload = defaultdict(list), Transfers.upload

    def recorded(self, label, host, *args):
        sizes[label].append(host.nbytes)
        return upload(self, label, host, *args)

    monkeypatch.setattr(Transfers, "upload", recorded)
    return sizes


@pytest.mark.parametrize(
    ("lanes", "settings"),
    [
        (["update"], {"two_passes": True}),
        (["upload"], {"bf16": False}),
        (["compute", "drain"], {"hold_gradients": True}),
        (["update", "upload"], {"frozen": ["up_proj"]}),
    ],
)
def test_units_are_kept_and_written_back_with_no_change(monkeypatch, device, lanes, settings):
    """From step to step, units move between the CPU's update, updating ahead and being kept, in every direction."""
    ahead = settings.get("bf16", True)
    by_step = [
        {"kept_units": UNITS[:2], "ahead_units": UNITS[2:3] * ahead},
        {"kept_units": UNITS[:4], "cached_units": frozenset(UNITS), "keeps_frozen": True},
        {"kept_units": UNITS[:1], "ahead_units": UNITS[1:3] * ahead},
        {"kept_units": UNITS},
    ]
    expected = train(device, synchronous=True, steps=4, **settings)
    monkeypatch.setattr(copies, "PIECE_ELEMENTS", 1 << 14)
    fired, uploads = disturb(monkeypatch, device, lanes), record_uploads(monkeypatch)
    assert torch.equal(train(device, steps=4, by_step=by_step, **settings), expected)
    assert set(fired) == set(lanes)
    embedding = UNITS[0]
    assert len(uploads[embedding]) <= 5 and f"{embedding} gradient" not in uploads  # Only in the first step.


@pytest.mark.parametrize("lane", ["update", "upload"])
def test_frozen_weights_are_uploaded_once(monkeypatch, device, lane):
    choices = {"steps": 3, "frozen": ["mlp", "embed_tokens"], "cached_units": frozenset(UNITS)}
    expected = train(device, synchronous=True, **choices)
    fired, uploads = disturb(monkeypatch, device, [lane]), record_uploads(monkeypatch)
    assert torch.equal(train(device, keeps_frozen=True, **choices), expected) and fired
    whole, *trained = uploads[UNITS[1]]
    assert len(uploads[UNITS[0]]) == 1 and len(trained) == 2 and max(trained) < whole


@pytest.mark.parametrize(
    "choices", [{"ahead_units": UNITS}, {"kept_units": UNITS}, {"cached_units": frozenset(UNITS), "keeps_frozen": True}]
)
def test_no_copy_on_the_device_outlives_a_change_to_the_store(device, choices):
    model, waves = tiny_model("qwen3"), [[batch_of(random_rows(2))]]
    model.model.layers[0].mlp.requires_grad_(False)
    with rig_of(model, device, bf16=True, full_determinism=True, updates_on_device=True) as rig:
        schedule = schedule_of(rig, waves, **choices)
        first = rig.step(schedule, weight_of(waves), train=True)
        rig.optimizer.step(first, Hyperparameters(1e-2, 0.9, 0.99, 1e-8, 0.1, 0.1))
        rig.optimizer.wait()
        other = tiny_model("qwen3", seed=1).state_dict()
        for name in rig.store.layout.entries:
            rig.store.write(name, other[name])
        loss = rig.step(schedule, weight_of(waves), train=True).loss
        rig.optimizer.wait()
        assert loss == rig.step(schedule_of(rig, waves), weight_of(waves), train=True).loss != first.loss


class Race:
    """Forces two accesses into the wrong order with events, unless a wait in the engine forbids that order.

    Both are held on their host threads, so the outcome depends neither on the back end nor on the machine's load.
    """

    def __init__(self, device, *, forbidden):
        self._device = device
        # With the wait in place the second access cannot come, so the first gives up. That only limits the test's time.
        self._patience_seconds = 0.3 if forbidden else NEVER_SECONDS
        self._first_held, self._first_done, self._second_known, self._second_done = (
            threading.Event() for _ in range(4)
        )
        self.overtaken = []
        """For each time that the first access was held, whether the second overtook it."""

    def first(self, work):
        """Wrap the access that must come first, and hold it until the second has happened."""

        def held(*args):
            if not self._first_done.is_set():
                self._first_held.set()
                assert self._second_known.wait(NEVER_SECONDS)
                self.overtaken.append(self._second_done.wait(self._patience_seconds))
            work(*args)
            self._first_done.set()

        return held

    def second(self, work):
        """Wrap the access that must come second. Its lane goes on only once the first has happened too."""
        self._second_known.set()

        def overtaking(*args):
            assert self._first_held.wait(NEVER_SECONDS)
            result = work(*args)
            if self._device == "cuda":
                torch.cuda.current_stream().synchronize()
            self._second_done.set()
            assert self._first_done.wait(NEVER_SECONDS)
            return result

        return overtaking


def wrap_job(monkeypatch, wrap, lane, label, number=1):
    """Pass the work of one job through `wrap`: the `number`th with that label on that lane."""
    submit, count = Stream.submit, itertools.count(1)

    def wrapping(self, own_label, work, *after):
        chosen = (self.name, own_label) == (lane, label) and next(count) == number
        return submit(self, own_label, wrap(work) if chosen else work, *after)

    monkeypatch.setattr(Stream, "submit", wrapping)


def upload_into_a_buffer_in_use(monkeypatch, race):
    wrap_job(monkeypatch, race.first, "compute", "poison")
    wrap_job(monkeypatch, race.second, "upload", RESIDENT)


def upload_stale_weights(monkeypatch, race):
    monkeypatch.setattr(adamw, "update", race.first(adamw.update))
    wrap_job(monkeypatch, race.second, "upload", RESIDENT, 2)


def compute_with_an_empty_slot(monkeypatch, race):
    run, racing = Template.call_site, race.second(Template.call_site)
    wrap_job(monkeypatch, race.first, "upload", UNITS[1])
    monkeypatch.setattr(
        Template, "call_site", lambda self, site, *args: (racing if site.name == UNITS[1] else run)(self, site, *args)
    )


def drain_an_unfilled_buffer(monkeypatch, race):
    wrap_job(monkeypatch, race.first, "compute", f"round {UNITS[-1]}")
    wrap_job(monkeypatch, race.second, "drain", UNITS[-1])


def drain_over_a_gradient_in_use(monkeypatch, race):
    update, held = adamw.update, race.first(adamw.update)
    monkeypatch.setattr(adamw, "update", lambda *args: (held if args[-1] == "moments" else update)(*args))
    # Each step drains the unit twice, so the third is the first that follows an update.
    wrap_job(monkeypatch, race.second, "drain", UNITS[-1], 3)


def reuse_a_buffer_that_is_draining(monkeypatch, race):
    drain, free, buffers = Transfers.drain, Transfers._free, {}
    overwrite = race.second(lambda buffer: buffer.fill_(0xFF))

    def noting(self, label, buffer, *args):
        buffers.setdefault(label, buffer)
        drain(self, label, buffer, *args)

    def reusing(self, transfer):
        if transfer.buffer is buffers.get(UNITS[-1]):
            overwrite(transfer.buffer)
        free(self, transfer)

    wrap_job(monkeypatch, race.first, "drain", UNITS[-1])
    monkeypatch.setattr(Transfers, "drain", noting)
    monkeypatch.setattr(Transfers, "_free", reusing)


def update_from_a_missing_gradient(monkeypatch, race):
    """The resident unit's drain is a step's last, and the only one that nothing else waits for."""
    submit = Optimizer.submit
    wrap_job(monkeypatch, race.first, "drain", RESIDENT)
    monkeypatch.setattr(Optimizer, "submit", race.second(lambda self, *args: (submit(self, *args), self.wait())))


# The race that each wait forbids. Those over a device buffer are not run on a GPU, where a stray copy lands in other
# tensors' memory and ends the whole CUDA context.
BUFFER_RACES = {
    Wait.UPLOAD_AFTER_COMPUTE: upload_into_a_buffer_in_use,
    Wait.COMPUTE_AFTER_UPLOAD: compute_with_an_empty_slot,
    Wait.DRAIN_AFTER_COMPUTE: drain_an_unfilled_buffer,
    Wait.COMPUTE_AFTER_DRAIN: reuse_a_buffer_that_is_draining,
}
STORE_RACES = {
    Wait.UPLOAD_AFTER_UPDATE: upload_stale_weights,
    Wait.DRAIN_AFTER_UPDATE: drain_over_a_gradient_in_use,
    Wait.UPDATE_AFTER_DRAIN: update_from_a_missing_gradient,
}


def switch_off(monkeypatch, waits):
    """Gives a set that collects the waits that were skipped."""
    awaited, skipped = transfers.awaited, set()

    def without(marks):
        skipped.update(wait for wait in waits if marks.get(wait) is not None)
        return awaited({wait: mark for wait, mark in marks.items() if wait not in waits})

    monkeypatch.setattr(transfers, "awaited", without)
    return skipped


def test_the_list_of_waits_is_whole(monkeypatch):
    """With every named wait switched off, no stream waits for anything."""
    unnamed, skipped = [], switch_off(monkeypatch, set(Wait))
    execute = Stream._execute
    monkeypatch.setattr(ComputeStream, "wait", lambda self, cause, *marks: unnamed.extend(marks))
    monkeypatch.setattr(Stream, "_execute", lambda *args: (unnamed.extend(args[-1]), execute(*args))[1])
    train("cpu", synchronous=True, ahead_units=UNITS[:2])
    assert not unnamed
    assert skipped == set(Wait) == {*BUFFER_RACES, *STORE_RACES}


@pytest.mark.parametrize("waits", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("wait", BUFFER_RACES, ids=lambda wait: wait.name.lower())
def test_each_wait_for_a_buffer_is_needed(monkeypatch, wait, waits):
    expected, race = train("cpu", synchronous=True), Race("cpu", forbidden=waits)
    switch_off(monkeypatch, set() if waits else {wait})
    disturb(monkeypatch, "cpu", lanes=[])
    BUFFER_RACES[wait](monkeypatch, race)
    assert torch.equal(train("cpu"), expected) == waits
    assert race.overtaken[0] != waits


@pytest.mark.parametrize("waits", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("wait", STORE_RACES, ids=lambda wait: wait.name.lower())
def test_each_wait_for_the_store_is_needed(monkeypatch, device, wait, waits):
    expected, race = train(device, synchronous=True), Race(device, forbidden=waits)
    switch_off(monkeypatch, set() if waits else {wait})
    STORE_RACES[wait](monkeypatch, race)
    assert torch.equal(train(device, two_passes=wait is Wait.DRAIN_AFTER_UPDATE), expected) == waits
    assert race.overtaken[0] != waits
