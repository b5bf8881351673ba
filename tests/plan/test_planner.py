import dataclasses
import json
import re
import weakref
from contextlib import closing

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import model_config
from horizon import Trainer, TrainingArguments, UsageError, cli
from horizon.blueprint import Blueprint
from horizon.optim import device as device_update
from horizon.plan import Hardware, Workload
from horizon.plan.hardware import GIB
from horizon.plan.memory import WaveShape
from tests.engine_helpers import batch_of, runtime_of
from tests.helpers import random_rows, relative_error, tiny_config, tiny_model


def planner_of(config, gpu_gib, host_gib=2000, cores=16, **offload):
    args = TrainingArguments(bf16=True, torch_compile=True, offload=offload)
    return Blueprint(config, args).planner(Hardware(int(gpu_gib * GIB), host_gib * GIB, cores))


def chosen(planner, workload):
    return planner.estimate(planner.choose(workload), workload)


def test_more_memory_is_never_slower_and_no_budget_is_passed():
    config, workload = model_config("qwen3-4b", layers=8), Workload(65536, 2048)
    estimates = [chosen(planner_of(config, gib), workload) for gib in (6, 12, 24, 76)]
    assert all(estimate.device_bytes <= gib * GIB for estimate, gib in zip(estimates, (6, 12, 24, 76), strict=True))
    seconds = [estimate.time.total for estimate in estimates]
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > seconds[-1]


def test_the_gpu_updates_more_units_ahead_where_cores_are_few():
    config, workload = model_config("qwen3-4b", layers=12), Workload(65536, 2048, 65536)
    few, many = (planner_of(config, 76, cores=cores).choose(workload).ahead_units for cores in (8, 16))
    assert few > many > 0
    assert not planner_of(config, 76, master_weights=False).choose(workload).ahead_units


def test_the_update_takes_two_passes_only_where_backward_hides_the_second():
    planner = planner_of(model_config("qwen3-4b"), 12)
    assert [planner.choose(Workload(tokens, 2048)).two_passes for tokens in (4096, 65536)] == [False, True]


def test_uneven_micro_batches_are_counted_among_the_gradients_that_wait():
    planner = planner_of(model_config("qwen3-32b", layers=2), 76)
    plan = dataclasses.replace(planner.choose(Workload(8192, 2048)), hold_gradients=True, ahead_units=0)
    shapes = [WaveShape(8192, 4096, 2048, first=False, counted_batches=count) for count in (None, 4)]
    even, uneven = (planner.memory.device_bytes(plan, shape, ["keep"] * 2) for shape in shapes)
    assert uneven - even == 2 * planner.layout.units[2].gradient_bytes


def test_a_deep_model_keeps_one_wave_unless_the_host_has_no_room_for_its_inputs():
    config, workload = model_config("qwen3-4b", layers=44), Workload(65536, 2048)
    roomy, tight = (planner_of(config, 16, host_gib) for host_gib in (128, 65))
    roomy = roomy.variant(roomy.layout, dataclasses.replace(roomy.hardware, updates_per_second=6.5e9), clips=True)
    assert roomy.choose(workload).first_wave_tokens == 65536 > tight.choose(workload).first_wave_tokens


def test_a_long_row_is_tiled_and_its_inputs_go_to_the_host():
    planner, workload = planner_of(model_config("qwen3-4b"), 40), Workload(262144, 262144)
    plan = planner.choose(workload)
    assert plan.mlp_tokens and "host" in planner.policies(plan, WaveShape(*[262144] * 3))


def test_a_refusal_names_a_length_that_fits():
    planner = planner_of(model_config("qwen3-4b", layers=4), 8)
    with pytest.raises(UsageError, match=r"need [\d.]+ GiB of device memory and 8 GiB is available") as refusal:
        planner.choose(Workload(262144, 262144))
    length = int(str(refusal.value).rpartition("max_length: ")[2])
    assert planner.choose(Workload(length, length))


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in the storages that this thread's operators made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak_bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        result = func(*args, **(kwargs or {}))
        self.alive |= {leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)} - given
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("activations", ["keep", "recompute", "host"])
def test_the_memory_formula_bounds_a_real_step(activations):
    model = tiny_model("qwen3", hidden_size=64, intermediate_size=256, head_dim=16, num_hidden_layers=3)
    batches, workload = [batch_of(random_rows(4, seed, 64, 64)) for seed in range(2)], Workload(512, 64, 256)
    with runtime_of(model, offload={"activations": activations, "synchronous": True}) as runtime:
        planner = runtime.blueprint.planner(Hardware(GIB, 8 * GIB, 2, on_gpu=False))
        plan = planner.choose(workload)
        schedule = planner.schedule(plan, batches)
        schedule.cached_units = frozenset()
        with PeakMemory() as memory:
            runtime.run(schedule, 1.0, train=True)
    assert 0.4 < memory.peak_bytes / planner.estimate(plan, workload).device_bytes < 1


def test_no_budget_changes_the_result(tmp_path, device):
    def train(name, **offload):
        settings = {"max_steps": 3, "per_device_train_batch_size": 16, "save_strategy": "no", "learning_rate": 1e-3}
        settings |= {"use_cpu": device == "cpu", "bf16": False, "torch_compile": False, "offload": offload}
        trainer = Trainer(
            tiny_model("qwen3"), TrainingArguments(output_dir=str(tmp_path / name), **settings), train_dataset=rows
        )
        if name == "tight":
            planner = trainer._stepper._planner
            roomy = planner.estimate(trainer._stepper.plan, trainer._stepper._workload).device_bytes
            trainer._stepper.plan = planner.choose(trainer._stepper._workload, int((roomy - 2_500_000) / 0.94))
        start = trainer._weights.store.master("model.embed_tokens.weight")
        trainer.train()
        return trainer._stepper.plan, trainer._weights.store.master("model.embed_tokens.weight") - start

    rows = random_rows(48)
    (roomy_plan, expected), (tight_plan, actual) = train("roomy", gpu_memory="2GiB"), train("tight", gpu_memory="2GiB")
    assert roomy_plan != tight_plan and relative_error(actual, expected) < 1e-3


def test_updating_ahead_survives_evaluation_saving_and_resuming(monkeypatch, tmp_path):
    def train(name, ahead_units, resume=None):
        settings = {"max_steps": 6, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-2}
        args = TrainingArguments(output_dir=str(tmp_path / name), use_cpu=True, bf16=True, **settings)
        trainer = Trainer(tiny_model("qwen3"), args, train_dataset=rows, eval_dataset=rows[:2])
        trainer._stepper.plan = dataclasses.replace(trainer._stepper.plan, ahead_units=ahead_units)
        trainer.train(resume)
        store = trainer._weights.store
        return torch.cat([arena.bytes for arena in (store.weight_arena, *store.state_arenas.values())])

    rows, worked_out, new_weights = random_rows(16), [], device_update.new_weights
    monkeypatch.setattr(device_update, "new_weights", lambda *args: (worked_out.append(1), new_weights(*args))[1])
    expected = train("plain", 0)
    assert torch.equal(train("ahead", 3), expected) and len(worked_out) == 6 * 3
    assert torch.equal(train("resumed", 3, str(tmp_path / "ahead/checkpoint-3")), expected)


def plan_json(tmp_path, capsys, config, *overrides):
    config.save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: {tmp_path / 'model'}\nmax_length: 2048\n")
    with pytest.raises(SystemExit) as stop:
        cli.main(["plan", str(tmp_path / "recipe.yaml"), *overrides])
    assert not stop.value.code
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in overrides else output


def test_plan_describes_another_machine_from_a_config_alone(tmp_path, capsys):
    config, machine = model_config("qwen3-4b"), ["offload.gpu_memory=24GiB", "--cores", "32"]
    report = plan_json(tmp_path, capsys, config, "--json", *machine, "offload.host_memory=1.5TB")
    assert report["fits"] and report["parameters"] == 4_022_468_096
    assert 14 < report["host_bytes"] / report["parameters"] < 14.5 and 0 < report["gpu_bytes"] <= 24 * GIB
    fp8 = plan_json(tmp_path, capsys, config, "--json", *machine, "offload.host_memory=1.5TB", "fp8=true")
    assert fp8["step_seconds"]["compute"] < report["step_seconds"]["compute"]
    text = plan_json(tmp_path, capsys, config, *machine, "offload.host_memory=32GiB")
    assert "no. This model needs 53." in text and "32 GiB is available" in text


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    ("key", "gib", "others"),
    [
        ("gpu", 1, ["offload.host_memory=1TB"]),
        ("host", 34, ["offload.gpu_memory=80GiB", "max_length=131072", "offload.activations=host"]),
    ],
)
def test_a_refusal_speaks_of_the_whole_machine_and_its_budget_fits(tmp_path, capsys, ranks, key, gib, others):
    def report(budget_gib):
        settings = f"num_processes={ranks}", "per_device_train_batch_size=1", f"offload.{key}_memory={budget_gib}GiB"
        return plan_json(tmp_path, capsys, model_config("qwen3-4b", layers=18), "--json", *settings, *others)

    refused = report(gib)
    assert f"and {gib} GiB is available" in refused["refusal"] and refused[f"{key}_budget_bytes"] == gib * GIB
    enough_gib = float(re.search(rf"offload.{key}_memory of ([\d.]+) GiB or more", refused["refusal"])[1])
    fitting = report(enough_gib)
    assert fitting["fits"] and 0.9 < fitting[f"{key}_bytes"] / GIB / enough_gib <= 1


def test_a_refusal_writes_large_figures_out():
    with pytest.raises(UsageError, match=r"needs 13\d\d\.\d GiB of host memory and 1300\.0 GiB.* at most \d+\.\dB"):
        planner_of(model_config("qwen3-32b", layers=208), 76, host_gib=1300).choose(Workload(2048, 2048))


@pytest.mark.parametrize(("ranks", "more_lanes"), [(1, set()), (2, {"sum"})])
def test_a_trace_holds_every_lane(tmp_path, ranks, more_lanes):
    settings = {"num_processes": ranks, "offload": {"reduction": "host"}, "trace_path": str(tmp_path / "trace.json")}
    args = TrainingArguments(output_dir=str(tmp_path), max_steps=2, use_cpu=True, **settings)
    with closing(Trainer(tiny_config("llama"), args, train_dataset=random_rows(16))) as trainer:
        trainer.train()
    events = json.loads((tmp_path / "trace.json").read_text())
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    busy = {lanes[event["tid"]] for event in events if event["ph"] == "X" and event["name"].endswith("model.layers.1")}
    assert busy == {"compute", "upload", "drain", "update"} | more_lanes


def test_fp8_is_refused_without_a_gpu_for_it():
    with pytest.raises(UsageError, match="fp8 needs bf16 and a GPU"):
        Blueprint(tiny_config("llama"), TrainingArguments(fp8=True, use_cpu=True))
