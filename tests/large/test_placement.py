"""Wherever the gradients, the state and the blocks' inputs wait, the results are the same to the bit."""

import errno
import os
import time

import pytest
import torch

from horizon import HorizonError, UsageError
from horizon.checkpoint import writing
from horizon.optim import adamw, chunks
from horizon.plan import storage
from horizon.store import disk, scratch
from horizon.store.disk import DiskStore
from horizon.stream import disk_stash
from horizon.stream.gradients import Gradients
from horizon.stream.model import StreamedModel
from tests.engine_helpers import planned
from tests.large.runs import assert_same, new_trainer, trained

COMPACT = {"optim": "adamw_8bit"}
DEVICE = {"gpu_memory": "1GiB"}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in (disk, writing, storage):
        monkeypatch.setattr(module, "SPAN_ELEMENTS", 512)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 512)
    monkeypatch.setattr(disk_stash, "_PIECE_BYTES", 4096)


def placed(model, folder, choices, resume=None, **settings):
    """Trained under a plan with the given choices."""
    with planned(**choices):
        trainer = new_trainer(model, folder, **settings)
    trainer.train(resume)
    return trainer


def on(device):
    return {"use_cpu": device == "cpu", "full_determinism": device == "cuda"}


@pytest.mark.parametrize("settings", [{}, COMPACT])
def test_state_on_the_disk(model_folder, tmp_path, device, settings):
    in_memory = trained(model_folder, tmp_path / "memory", **settings, **on(device))
    half = {"disk_state_bytes": in_memory._load().store.layout.state_bytes // 2}
    settings = settings | on(device) | {"offload": {"disk_path": tmp_path / "scratch"}}
    on_disk = placed(model_folder, tmp_path / "disk", half, **settings)
    assert isinstance(on_disk._load().store, DiskStore)
    assert_same(on_disk, in_memory)
    assert_same(placed(model_folder, tmp_path / "again", half, tmp_path / "disk/checkpoint-2", **settings), in_memory)
    assert not any((tmp_path / "scratch").iterdir())


def test_the_state_beyond_host_memory_goes_to_the_disk(monkeypatch, model_folder, tmp_path):
    monkeypatch.setattr(storage, "DISK_THREADS", 1)  # or the buffers would outweigh so small a model
    offload = DEVICE | {"host_memory": "200KiB"}
    with pytest.raises(UsageError, match=r"set offload.disk_path to a disk with .* \(exact, but slower\)"):
        new_trainer(model_folder, tmp_path / "refused", offload=offload)
    trainer = trained(model_folder, tmp_path / "disk", offload=offload | {"disk_path": tmp_path})
    store = trainer._load().store
    arenas = store.weight_arena, store.gradient_arena, *store.state_arenas.values()
    assert sum(len(arena.bytes) for arena in arenas) + disk.buffer_bytes(store.layout) < 200 << 10
    assert store._buffers._free.qsize() <= disk.DISK_THREADS


def test_inputs_on_the_disk(monkeypatch, model_folder, tmp_path, device):
    write, writes = scratch.ScratchFile.write, []
    monkeypatch.setattr(scratch.ScratchFile, "write", lambda *given: (time.sleep(0.005), writes.append(write(*given))))
    on_host, on_disk = (
        trained(model_folder, tmp_path / place, offload={"activations": place, "disk_path": tmp_path}, **on(device))
        for place in ("host", "disk")
    )
    assert len(writes) >= 8
    assert_same(on_disk, on_host)
    with pytest.raises(UsageError, match=r"Set offload\.disk_path"):
        new_trainer(model_folder, tmp_path, offload={"activations": "disk"})


@pytest.mark.parametrize("call", ["pwritev", "preadv"])
def test_a_failing_disk_stops_the_run_and_spoils_no_checkpoint(monkeypatch, model_folder, tmp_path, call):
    real, fired = getattr(os, call), []

    def failing(descriptor, *rest):
        if (tmp_path / "run/checkpoint-2").exists() and not os.fstat(descriptor).st_nlink:
            fired.append(True)
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, *rest)

    arguments, offload = (model_folder, tmp_path / "run", {"disk_state_bytes": 50_000}), {"disk_path": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(HorizonError, match=r"disk_path .* failed \(Input/output"):
        patch.setattr(os, call, failing)
        placed(*arguments, offload=offload)
    assert fired and [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-2"]
    assert_same(placed(*arguments, True, offload=offload), trained(model_folder, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("place", "waves", "hold"), [("device", 1, False), ("device", 4, False), ("ring", 1, False), ("ring", 4, True)]
)
def test_gradients_that_never_lie_whole_on_the_host(monkeypatch, model_folder, tmp_path, device, place, waves, hold):
    update = adamw.update
    monkeypatch.setattr(adamw, "update", lambda *given: (time.sleep(0.001), update(*given)))
    split = (
        {"batch_tokens": 24, "first_wave_tokens": 24, "wave_tokens": 24, "hold_gradients": hold} if waves > 1 else {}
    )
    settings = on(device) | {"max_grad_norm": 0.1 * (place == "device")}
    on_host = placed(model_folder, tmp_path / "host", split | {"gradients": "host"}, **settings)
    elsewhere = placed(model_folder, tmp_path / place, split | {"gradients": place}, **settings)
    assert len(on_host._load().store.gradient_arena.bytes) > len(elsewhere._load().store.gradient_arena.bytes) == 0
    assert_same(elsewhere, on_host)
    assert elsewhere.state.log_history[3]["grad_norm"] == on_host.state.log_history[3]["grad_norm"]


def test_a_steps_result_keeps_no_device_buffer_through_the_next_step(monkeypatch, model_folder, tmp_path):
    forward_backward, results, sizes = StreamedModel.forward_backward, [], []

    def recording(model, *given, **options):
        if not model.blueprint.bf16:  # The check of flat batches, unless an earlier test has made it.
            return forward_backward(model, *given, **options)
        assert not any(result.held or result.copies for result in results)
        results.append(forward_backward(model, *given, **options))
        sizes.append(len(results[-1].held))
        return results[-1]

    monkeypatch.setattr(StreamedModel, "forward_backward", recording)
    placed(model_folder, tmp_path, {"gradients": "device"})
    assert len(sizes) == 4 and all(sizes)


def test_everything_at_once_resumes_exactly(model_folder, tmp_path, device):
    offload = {"master_weights": False, "activations": "disk", "disk_path": tmp_path}
    settings, spill = COMPACT | on(device) | {"max_grad_norm": 0, "offload": offload}, {"disk_state_bytes": 20_000}
    unbroken = placed(model_folder, tmp_path / "unbroken", spill, **settings)
    assert unbroken._setup.plan.current.gradients == "ring"
    assert_same(
        placed(model_folder, tmp_path / "again", spill, tmp_path / "unbroken/checkpoint-2", **settings), unbroken
    )


@pytest.mark.parametrize(("fault", "message"), [("nan", r"layers\.0 is not finite"), ("memory", "begun to apply")])
def test_a_step_that_fails_half_applied_is_neither_repeated_nor_saved(
    monkeypatch, model_folder, tmp_path, fault, message
):
    add = Gradients.add

    def faulty(self, parameter, gradient):
        if "layers.0" in self._names[parameter]:
            if fault == "memory":
                raise torch.OutOfMemoryError
            gradient = gradient * torch.nan
        add(self, parameter, gradient)

    monkeypatch.setattr(Gradients, "add", faulty)
    trainer = new_trainer(model_folder, tmp_path, max_grad_norm=0)
    with pytest.raises(HorizonError, match=message):
        trainer.train()
    store = trainer._load().model.store
    assert {name.split(".")[2] for name, count in store.steps.items() if count} == {"1"}
    assert all(store.weight(name).isfinite().all() for name in store.steps)
    with pytest.raises(HorizonError, match="half its update"):
        trainer.save_model()
