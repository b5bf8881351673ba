import dataclasses
import json
import re
import weakref
from contextlib import closing

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import model_config
from horizon import HorizonError, Trainer, TrainingArguments, UsageError, cli
from horizon.model.blueprint import Blueprint
from horizon.optim import Hyperparameters
from horizon.optim import device as device_update
from horizon.plan import Hardware, Planner, Workload
from horizon.plan.gpu_state import speed_up
from horizon.plan.hardware import GIB
from horizon.plan.memory import WaveShape
from horizon.plan.planner import MOST_ROUNDED_WAVES
from horizon.plan.refusal import choose_plan
from horizon.plan.run_plan import RunPlan
from horizon.plan.timing import OnDevice
from tests.engine_helpers import batch_of, rig_of, schedule_of
from tests.helpers import random_rows, relative_error, tiny_config, tiny_model


def planner_of(config, gpu_gib, host_gib=2000, cores=16, **offload):
    args = TrainingArguments(bf16=True, torch_compile=True, per_device_train_batch_size=1, offload=offload)
    return Planner(Blueprint(config, args), Hardware(int(gpu_gib * GIB), int(host_gib * GIB), cores))


def chosen(planner, workload):
    return planner.estimate(choose_plan(planner, workload), workload)


def test_more_memory_is_never_slower_and_no_budget_is_passed():
    config, workload = model_config("qwen3-4b", layers=8), Workload(65536, 2048)
    estimates = [chosen(planner_of(config, gib), workload) for gib in (6, 12, 24, 76)]
    assert all(estimate.device_bytes <= gib * GIB for estimate, gib in zip(estimates, (6, 12, 24, 76), strict=True))
    seconds = [estimate.time.total for estimate in estimates]
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > seconds[-1]


def test_the_gpu_updates_more_units_ahead_where_cores_are_few():
    config, workload = model_config("qwen3-4b", layers=12), Workload(65536, 2048, 65536)
    few, many = (choose_plan(planner_of(config, 76, cores=cores), workload).ahead_units for cores in (8, 16))
    assert few > many > 0
    assert not choose_plan(planner_of(config, 76, master_weights=False), workload).ahead_units


def test_a_tied_head_waits_for_the_cpu_although_its_embedding_was_updated_ahead():
    def wait_seconds(tied):
        config = model_config("qwen3-4b", layers=8)
        config.tie_word_embeddings = tied
        planner = planner_of(config, 76)
        plan, ahead = choose_plan(planner, Workload(4096, 2048)), OnDevice(ahead=planner.layout.units[1:3])
        plan = dataclasses.replace(plan, two_passes=False)
        return planner.time.update_wait(plan, 0, ahead) / planner.time.update_seconds(plan, ahead)[0]

    assert wait_seconds(tied=True) > wait_seconds(tied=False) == 1


def test_the_update_takes_two_passes_only_where_backward_hides_the_second():
    planner = planner_of(model_config("qwen3-4b"), 12)
    assert [choose_plan(planner, Workload(tokens, 2048)).two_passes for tokens in (4096, 65536)] == [False, True]


def test_uneven_micro_batches_are_counted_among_the_gradients_that_wait():
    planner = planner_of(model_config("qwen3-32b", layers=2), 76)
    plan = dataclasses.replace(choose_plan(planner, Workload(8192, 2048)), hold_gradients=True, ahead_units=0)
    shapes = [WaveShape(8192, 4096, 2048, first=False, counted_batches=count) for count in (None, 4)]
    even, uneven = (planner.memory.device_bytes(plan, shape, ["keep"] * 2) for shape in shapes)
    assert uneven - even == 2 * planner.layout.units[2].gradient_bytes


def test_a_deep_model_keeps_one_wave_unless_the_host_has_no_room_for_its_inputs():
    config, workload = model_config("qwen3-4b", layers=44), Workload(65536, 2048)
    roomy, tight = (planner_of(config, 16, host_gib) for host_gib in (128, 65))
    roomy = Planner(roomy.blueprint, dataclasses.replace(roomy.hardware, updates_per_second=6.5e9))
    assert choose_plan(roomy, workload).first_wave_tokens == 65536 > choose_plan(tight, workload).first_wave_tokens


def test_a_long_row_is_tiled_and_its_inputs_go_to_the_host():
    planner, workload = planner_of(model_config("qwen3-4b"), 40), Workload(262144, 262144)
    plan = choose_plan(planner, workload)
    assert plan.mlp_tokens and "host" in planner.policies(plan, WaveShape(*[262144] * 3))


def test_a_refusal_names_a_length_that_fits():
    planner = planner_of(model_config("qwen3-4b", layers=4), 8)
    with pytest.raises(UsageError, match=r"need [\d.]+ GiB of device memory and 8 GiB is available") as refusal:
        choose_plan(planner, Workload(262144, 262144))
    length = int(str(refusal.value).rpartition("max_length: ")[2])
    assert choose_plan(planner, Workload(length, length))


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
    with rig_of(model, offload={"activations": activations, "synchronous": True}) as rig:
        planner = Planner(rig.blueprint, Hardware(GIB, 8 * GIB, 2, on_gpu=False))
        plan = choose_plan(planner, workload)
        schedule = planner.schedule(plan, batches)
        schedule.cached_units = frozenset()
        with PeakMemory() as memory:
            rig.step(schedule, 1.0, train=True)
    assert 0.4 < memory.peak_bytes / planner.estimate(plan, workload).device_bytes < 1


@pytest.mark.parametrize(("waves", "hold"), [(1, False), (2, False), (2, True)])
def test_the_memory_formula_bounds_steps_with_kept_units(waves, hold):
    model = tiny_model("qwen3", hidden_size=256, intermediate_size=1024, head_dim=16, num_hidden_layers=8)
    batches, workload = [batch_of(random_rows(1, seed, 16, 16)) for seed in range(waves)], Workload(16 * waves, 16, 16)
    with rig_of(model, bf16=True, offload={"gpu_state": "auto", "synchronous": True}) as rig:
        planner = Planner(rig.blueprint, Hardware(GIB, 8 * GIB, 2, on_gpu=False))
        choices = {"first_wave_tokens": 16, "wave_tokens": 16, "hold_gradients": hold}
        plan = dataclasses.replace(choose_plan(planner, workload), **choices)
        with PeakMemory() as memory:
            for _ in range(2):
                result = rig.step(planner.schedule(plan, batches), 1.0, train=True)
                rig.optimizer.step(result, Hyperparameters(1e-3, 0.9, 0.99, 1e-8, 0, 1))
    assert plan.kept_units == 9 and 0.85 < memory.peak_bytes / planner.estimate(plan, workload).device_bytes < 1


@pytest.mark.parametrize("ahead_units", [0, 3, 5])
def test_the_predicted_peak_counts_cached_weights_once(ahead_units):
    model = tiny_model("qwen3", hidden_size=256, intermediate_size=1024, head_dim=16, num_hidden_layers=4)
    batches, workload = [batch_of(random_rows(1, 0, 16, 16))], Workload(16, 16, 16)
    with rig_of(model, bf16=True, offload={"synchronous": True}) as rig:
        planner = Planner(rig.blueprint, Hardware(GIB, 8 * GIB, 2, on_gpu=False))
        plan = dataclasses.replace(choose_plan(planner, workload), ahead_units=ahead_units)
        with PeakMemory() as memory:
            rig.step(planner.schedule(plan, batches), 1.0, train=True)
    assert 0.82 < memory.peak_bytes / planner.peak_bytes(plan, workload) < 1


def test_the_memory_formula_counts_per_layer_inputs():
    config, tokens = tiny_config("gemma4_text", hidden_size_per_layer_input=512), 4096
    planner, ids = planner_of(config, 76), torch.zeros(1, tokens, dtype=torch.long)
    planner = Planner(planner.blueprint, planner.hardware, compiled=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model
    embedded = model.embed_tokens(ids)
    with PeakMemory() as memory:
        inputs = model.project_per_layer_inputs(embedded, model.get_per_layer_inputs(ids, embedded))
    held_bytes = sum(storage.nbytes() for storage in memory.alive) + inputs.nbytes  # and their gradient
    plan, shape = choose_plan(planner, Workload(tokens, 64)), WaveShape(tokens, 64, 64)
    predicted_bytes = planner.memory.device_bytes(plan, shape, ["recompute"] * config.num_hidden_layers)
    without_tokens = planner.memory.device_bytes(plan, WaveShape(64, 64, 64), ["recompute"] * config.num_hidden_layers)
    assert 0.9 < held_bytes / (predicted_bytes - without_tokens) < 1.1


def test_towers_cost_text_rows_no_time_and_no_policy():
    text = model_config("gemma4", layers=12)
    published = AutoConfig.for_model("gemma4", text_config=text.to_dict(), vision_config={}, audio_config={})
    workload = Workload(131072, 2048, flat=True, text_only=True)
    alone, with_towers = (planner_of(config, 76) for config in (text, published))
    plan = dataclasses.replace(choose_plan(alone, workload), ahead_units=0)
    assert "products" in plan.policies and with_towers.allows(plan, workload)
    seconds = with_towers.estimate(plan, workload).time.compute
    assert seconds == pytest.approx(alone.estimate(plan, workload).time.compute, rel=0.02)
    assert with_towers.estimate(plan, dataclasses.replace(workload, text_only=False)).time.compute > 1.2 * seconds


def test_a_wave_with_an_image_is_planned_with_the_tower():
    text = batch_of(random_rows(2, 0, 8, 16))
    image = dataclasses.replace(text, inputs=text.inputs | {"pixel_values": torch.zeros(1, 3, 8, 8)})
    assert WaveShape.of([text]).text_only and not WaveShape.of([text, image]).text_only


def test_no_update_is_split_for_a_step_that_waits_for_all_of_it():
    args = TrainingArguments(stage="grpo", bf16=True, torch_compile=True)
    planner = Planner(Blueprint(model_config("qwen3-4b", layers=8), args), Hardware(76 * GIB, 2000 * GIB, 8))
    plan = choose_plan(planner, Workload(16384, 1024))
    assert not plan.ahead_units and not plan.two_passes and not speed_up(planner, plan, Workload(16384, 1024))


def test_kept_state_is_charged_its_write_back_in_the_steps_that_generate():
    config, workload, hardware = (
        model_config("qwen3-4b", layers=8),
        Workload(4096, 2048),
        Hardware(76 * GIB, 2000 * GIB, 8),
    )
    settings = {"stage": "distill", "bf16": True, "torch_compile": True, "offload": {"gpu_state": "auto"}}
    never, often = (
        Planner(Blueprint(config, TrainingArguments(lmbda=share, **settings), teacher=config), hardware)
        for share in (0, 0.9)
    )
    plan = choose_plan(never, workload)
    one_way = never.memory.copies_bytes[plan.kept_units] / hardware.link_bytes_per_second
    added = often.estimate(plan, workload).time.total - never.estimate(plan, workload).time.total
    assert plan.kept_units and added > 1.5 * one_way


def test_a_run_whose_gradient_fills_most_of_the_gpu_is_planned_again_after_running_out_of_memory():
    args = TrainingArguments(bf16=True, torch_compile=True, optim="adamw_8bit", offload={"master_weights": False})
    hardware = Hardware(77 * GIB, 119 * GIB, 16, disk_bytes=60 * GIB)
    plan = RunPlan(Blueprint(model_config("qwen3-30b-a3b"), args), hardware, Workload(262144, 2048))
    before = plan.planner.estimate(plan.current, plan.workload).device_bytes
    assert plan.current.gradients == "device"
    plan.replan_after_oom()
    assert plan.planner.estimate(plan.current, plan.workload).device_bytes < 0.95 * before
    with pytest.raises(HorizonError, match="under the smallest plan"):
        plan.replan_after_oom()


def test_a_frozen_base_gets_memory_before_activations_where_uploads_would_set_the_speed():
    args = TrainingArguments(bf16=True, torch_compile=True, use_peft=True, lora_target_modules="all-linear")
    planner = Planner(Blueprint(model_config("qwen3-8b"), args), Hardware(22 * GIB, 2000 * GIB, 16))
    plan = choose_plan(planner, Workload(4096, 2048))
    schedule = planner.schedule(plan, [batch_of(random_rows(2, 0, 2048, 2048))])
    assert schedule.keeps_frozen and len(schedule.cached_units) == 38 and "host" not in plan.policies


def test_state_stays_on_the_gpu_only_if_asked_and_within_its_size():
    config, workload = model_config("qwen3-4b", layers=8), Workload(4096, 2048)
    planners = [planner_of(config, 76, gpu_state=size) for size in (None, "6GiB", "auto")]
    plans = [choose_plan(planner, workload) for planner in planners]
    off, part, whole = (planners[0].memory.copies_bytes[plan.kept_units] for plan in plans)
    assert off == 0 and 4 * GIB < part <= 6 * GIB and whole > 13 * GIB
    seconds = [planner.estimate(plan, workload).time.total for planner, plan in zip(planners, plans, strict=True)]
    assert seconds[0] > seconds[1] > seconds[2]


def test_a_step_with_a_long_row_takes_memory_back_from_the_kept_state():
    planner = planner_of(model_config("qwen3-4b", layers=8), 20, gpu_state="auto")
    plan = choose_plan(planner, Workload(4096, 2048))
    usual, long = (planner.schedule(plan, [batch_of(random_rows(1, 0, tokens, tokens))]) for tokens in (2048, 32768))
    assert len(usual.kept_units) == plan.kept_units > len(long.kept_units)


def test_no_budget_changes_the_result(tmp_path, device):
    def train(name, **offload):
        settings = {"max_steps": 3, "per_device_train_batch_size": 16, "save_strategy": "no", "learning_rate": 1e-3}
        settings |= {"use_cpu": device == "cpu", "bf16": False, "torch_compile": False, "offload": offload}
        trainer = Trainer(
            tiny_model("qwen3"), TrainingArguments(output_dir=str(tmp_path / name), **settings), train_dataset=rows
        )
        if name == "tight":
            planner = trainer._setup.plan.planner
            roomy = planner.estimate(trainer._setup.plan.current, trainer._setup.plan.workload).device_bytes
            trainer._setup.plan.current = planner.search(trainer._setup.plan.workload, int((roomy - 2_500_000) / 0.94))
        start = trainer._load().store.master("model.embed_tokens.weight")
        trainer.train()
        return trainer._setup.plan.current, trainer._load().store.master("model.embed_tokens.weight") - start

    rows = random_rows(48)
    (roomy_plan, expected), (tight_plan, actual) = train("roomy", gpu_memory="2GiB"), train("tight", gpu_memory="2GiB")
    assert roomy_plan != tight_plan and relative_error(actual, expected) < 1e-3


def test_updating_ahead_survives_evaluation_saving_and_resuming(monkeypatch, tmp_path):
    def train(name, ahead_units, resume=None):
        settings = {"max_steps": 6, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-2}
        args = TrainingArguments(output_dir=str(tmp_path / name), use_cpu=True, bf16=True, **settings)
        trainer = Trainer(tiny_model("qwen3"), args, train_dataset=rows, eval_dataset=rows[:2])
        trainer._setup.plan.current = dataclasses.replace(trainer._setup.plan.current, ahead_units=ahead_units)
        trainer.train(resume)
        store = trainer._load().store
        return torch.cat([arena.bytes for arena in (store.weight_arena, *store.state_arenas.values())])

    rows, worked_out, update = random_rows(16), [], device_update.update
    monkeypatch.setattr(device_update, "update", lambda *args: (worked_out.append(1), update(*args))[1])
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


def test_plan_says_when_keeping_state_on_the_gpu_would_pay(tmp_path, capsys):
    config, machine = model_config("qwen3-4b", layers=8), ["--gpu", "h100", "--cores", "16", "offload.host_memory=1TB"]
    small, large = ([*machine, f"per_device_train_batch_size={rows}"] for rows in (2, 64))
    assert re.search(r"Faster +offload.gpu_state: auto .* [\d.]+ times", plan_json(tmp_path, capsys, config, *small))
    assert "gpu_state" not in plan_json(tmp_path, capsys, config, *large)
    text = plan_json(tmp_path, capsys, config, *small, "offload.gpu_state=auto")
    assert "of weights and optimizer state stay" in text and "Faster" not in text and "keeps nothing" not in text
    text = plan_json(tmp_path, capsys, config, *small, "offload.gpu_state=1MiB")
    assert re.search("Note +offload.gpu_state keeps nothing, since no layer fits", text) and "state stay" not in text
    with pytest.raises(SystemExit):
        cli.main(["plan", str(tmp_path / "recipe.yaml"), *small, "offload.gpu_state=auto", "num_processes=2"])
    assert "offload.gpu_state is for one rank" in capsys.readouterr().err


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
    enough_gib = float(re.search(rf"offload.{key}_memory: ([\d.]+)GiB", refused["refusal"])[1])
    fitting = report(enough_gib)
    assert fitting["fits"] and 0.9 < fitting[f"{key}_bytes"] / GIB / enough_gib <= 1


def test_a_refusal_writes_large_figures_out():
    with pytest.raises(UsageError, match=r"needs 13\d\d\.\d GiB of host memory and 1300\.0 GiB.* at most \d+\.\dB"):
        choose_plan(planner_of(model_config("qwen3-32b", layers=208), 76, host_gib=1300), Workload(2048, 2048))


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


def test_plan_reads_the_rows_real_lengths_when_asked(tmp_path, capsys):
    rows = random_rows(200)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = "--json", f"datasets={tmp_path / 'rows.jsonl'}"
    assumed, real = (plan_json(tmp_path, capsys, tiny_config("llama"), *options, *flag) for flag in ((), ("--data",)))
    assert assumed["tokens_per_step"] == 8 * 2048
    assert real["tokens_per_step"] == pytest.approx(8 * sum(len(row["input_ids"]) for row in rows) / 200, rel=0.05)


def test_a_batch_that_is_larger_than_planned_takes_whichever_policy_fits():
    planner = planner_of(model_config("qwen3-4b"), 40)
    plan, shape = choose_plan(planner, Workload(8, 1, 8)), WaveShape(16000, 16000, 2000)
    assert plan.policies == ("keep",)
    assert planner.memory.device_bytes(plan, shape, planner.policies(plan, shape)) <= plan.usable_bytes


def test_a_gradient_is_never_rounded_to_bf16_after_many_waves():
    """The host has no room for inputs, and the GPU none for fp32 sums, so a larger step takes more waves."""
    planner = planner_of(model_config("qwen3-4b"), 8, host_gib=53.5)
    plan = choose_plan(planner, Workload(65536, 2048))
    assert not plan.hold_gradients and 1 < 65536 / plan.wave_tokens <= MOST_ROUNDED_WAVES
    with pytest.raises(UsageError, match="of host memory"):
        choose_plan(planner, Workload(16 * 65536, 2048))


def test_the_most_waves_that_are_allowed_drift_by_less_than_two_thirds_of_a_percent():
    waves = [[batch_of(random_rows(2, seed))] for seed in range(MOST_ROUNDED_WAVES)]
    gradients = []
    with rig_of(tiny_model("llama", num_hidden_layers=1), bf16=True) as rig:
        for hold in (True, False):
            rig.step(schedule_of(rig, waves, hold_gradients=hold), 1.0, train=True)
            gradients.append(torch.cat([rig.store.gradient(name).flatten() for name in rig.store.steps]))
    assert 0.001 < relative_error(*gradients) < 0.0066


def test_blocks_that_give_out_router_logits_are_planned_to_recompute_everything():
    def again(model_type, policy):
        planner = planner_of(tiny_config(model_type, hidden_size=2048, intermediate_size=8192), 76)
        plan, shape = choose_plan(planner, Workload(65536, 2048)), WaveShape(65536, 16384, 2048)
        seconds = [
            planner.time.wave(plan, shape, [each] * len(planner.costs.blocks), OnDevice(), None)
            for each in (policy, "keep")
        ]
        return seconds[0].compute - seconds[1].compute

    assert again("qwen3_moe", "attention") == again("qwen3_moe", "recompute") > 0
    assert again("gemma4_text", "attention") < again("gemma4_text", "recompute")
    assert planner_of(tiny_config("qwen3_moe"), 76)._ladder == ["host", "recompute", "keep"]


def test_rows_with_sinks_fit_only_if_they_are_flat():
    planner = planner_of(model_config("gpt-oss-20b", layers=2), 40)
    assert choose_plan(planner, Workload(32768, 32768, flat=True))
    with pytest.raises(UsageError, match="Rows of 32768 tokens need"):
        choose_plan(planner, Workload(32768, 32768))


def test_a_window_costs_only_its_own_keys():
    costs = planner_of(model_config("gemma3-4b", layers=6), 76).costs
    *windowed, full = (block.attention.flops(32768) for block in costs.blocks)
    pairs = sum(min(token + 1, 1024) for token in range(32768)), 32768 * 32769 // 2
    assert windowed == [pytest.approx(full * pairs[0] / pairs[1], rel=1e-3)] * 5
