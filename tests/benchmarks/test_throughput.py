import json
import math
import random
import statistics

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks import flat, peers, streamed, throughput, worker
from benchmarks.shapes import count_parameters, model_config, operations_per_token, random_model

TINY = "--model tiny --tokens 32 --row-length 8 --steps 2"
MIXED = "--model tiny --workload mixed --tokens 2400 --row-length 300 --warmup 1 --steps 1"


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(peers, "usable_cores", lambda: 1)


def jobs(arguments):
    parser = throughput.build_parser()
    return throughput.plan_jobs(parser, parser.parse_args(arguments.split()))


def row(system, tokens_per_second=100.0, **changes):
    workload = {"model": "tiny", "workload": "reference", "tokens_per_step": 32, "row_length": 8}
    return {"system": system, "tokens_per_second": tokens_per_second, "run": "a"} | workload | changes


@pytest.mark.parametrize(
    ("name", "billions", "active_billions"),
    [
        ("qwen3-4b", 4.02, 4.02),
        ("qwen2.5-7b", 7.62, 7.07),
        ("qwen3-8b", 8.19, 7.57),
        ("qwen3-14b", 14.77, 13.99),
        ("qwen3-32b", 32.76, 31.98),
        ("olmoe-7b", 6.92, 1.18),
        ("qwen3-30b-a3b", 30.53, 3.04),
        ("gpt-oss-20b", 20.91, 3.61),
        ("gemma3-4b", 3.88, 3.88),
    ],
)
def test_shapes_have_the_sizes_of_the_real_models(name, billions, active_billions):
    assert [round(count / 1e9, 2) for count in count_parameters(model_config(name))] == [billions, active_billions]


def test_operations_agree_with_torchs_count():
    config = model_config("tiny", layers=3, hidden=256)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            model(
                torch.zeros(1, 512, dtype=torch.long), attention_mask=torch.zeros(1, 1, 512, 512)
            ).logits.sum().backward()
    # Eager attention also computes the masked half, as if a row were twice as long.
    expected = operations_per_token(config, count_parameters(config)[1], 2 * 512)
    assert counter.get_total_flops() / 512 == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(("name", "full_layers", "windowed_layers"), [("qwen3.5-4b", 3, 0), ("gemma3-4b", 2, 10)])
def test_a_layer_counts_only_the_keys_that_it_attends_to(name, full_layers, windowed_layers):
    config, seen = model_config(name, layers=12), torch.ones(4096, 4096, dtype=torch.bool).tril()
    keys = (full_layers * seen.sum() + windowed_layers * seen.triu(-1023).sum()).item() / 4096
    expected = 12 * config.num_attention_heads * 256 * keys
    assert operations_per_token(config, 0, 4096) == pytest.approx(expected, rel=1e-3)


def test_chat_rows_have_the_stated_lengths_and_fill_every_step():
    (job,) = jobs("--systems horizon --workload chat")
    lengths = [len(ids) for ids in job.token_rows(100)]
    assert statistics.median(lengths) == pytest.approx(400, rel=0.1)
    assert max(lengths) == 4096
    assert sum(lengths) >= 6 * 65536
    assert job.rows_per_step == 16


def test_a_systems_name_gives_its_settings():
    plain, named = map(streamed.training_settings, jobs("--systems horizon,horizon-24gib-nf4-gpu-state"))
    assert named == plain | {"load_in_4bit": True, "offload": {"gpu_memory": "24GiB", "gpu_state": "auto"}}


def test_mixed_rows_follow_their_definition_and_are_the_same_for_every_system():
    ours, peer = jobs("--systems horizon,reflow --workload mixed --tokens 32768 --horizon-steps 50")
    assert (ours.rows_per_step, ours.row_length, ours.total_steps, peer.total_steps) == (54, 4096, 50, 5)
    assert ours.timed == peer.timed
    draw = random.Random(0).lognormvariate
    rows = ours.token_rows(100)
    assert list(map(len, rows)) == [min(4096, max(8, round(draw(math.log(400), 1)))) for _ in range(50 * 54)]
    assert all((mine == theirs).all() for mine, theirs in zip(rows, peer.token_rows(100), strict=False))
    assert jobs("--workload mixed --tokens 65536")[0].rows_per_step == 108


def test_resident_gets_even_micro_batches_that_fit_and_reflow_the_whole_step():
    resident, reflow = jobs("--systems resident,reflow --workload mixed --tokens 32768")
    rows = resident.token_rows(100)
    steps = [rows[start : start + 54] for start in range(0, len(rows), 54)]
    for step, groups in zip(steps, peers.group_rows(resident, steps), strict=True):
        sizes = [sum(map(len, group)) for group in groups]
        assert sorted(id(ids) for group in groups for ids in group) == sorted(map(id, step))
        assert 0.97 * max(sizes) < min(sizes) <= max(sizes) <= 8192
        assert len(groups) == math.ceil(sum(sizes) / 8192)
    assert {len(groups) for groups in peers.group_rows(reflow, steps)} == {1}


def test_flat_rows_give_the_loss_and_gradients_of_rows_alone():
    config, generator = model_config("tiny"), torch.Generator().manual_seed(0)
    rows = [torch.randint(config.vocab_size, (length,), generator=generator) for length in (9, 30, 17)]
    alone, together = (random_model(config, torch.device("cpu"), name).float() for name in ("eager", flat.ATTENTION))
    targets = sum(len(ids) - 1 for ids in rows)
    expected = sum(alone(ids[None], labels=ids[None]).loss * (len(ids) - 1) / targets for ids in rows)
    masks = []
    attention = together.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    loss = together(**flat.collate([ids.numpy() for ids in rows])).loss
    (expected + loss).backward()
    assert masks == [None]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close([p.grad for p in together.parameters()], [p.grad for p in alone.parameters()])


@pytest.mark.parametrize(
    "arguments",
    [
        "--systems zero4",
        "--tokens 1000",
        "--systems resident --workload chat",
        "--steps 0",
        "--set fp8",
        "--systems trl --workload mixed",
        "--systems resident --workload lora",
        "--systems horizon --workload lora --tokens 4096",
        "--horizon-steps 4",
        "--horizon-steps 8 --evaluations 2",
    ],
)
def test_mistakes_are_refused_before_anything_runs(arguments):
    with pytest.raises(SystemExit, match="2"):
        jobs(arguments)


def test_a_row_replaces_only_the_same_system_model_and_workload(tmp_path):
    others = [
        row("zero2"),
        row("horizon", model="x"),
        row("horizon", workload="chat"),
        row("horizon", tokens_per_step=8),
    ]
    for new in [row("horizon"), *others, row("horizon", 5.0, run="b")]:
        throughput.merge(new, tmp_path / "rows.json")
    assert json.loads((tmp_path / "rows.json").read_text()) == [*others, row("horizon", 5.0, run="b")]


def test_ratios_stay_within_one_run_and_workload():
    rows = [
        row("zero2", 50.0),
        row("zero3", run="b"),
        row("reflow", row_length=16),
        row("horizon", 90.0, workload="chat", row_length=16),
        row("horizon"),
    ]
    assert throughput.ratios(rows, rows[-1]) == ["horizon on chat / horizon: 0.900", "horizon / zero2: 2.000"]


def test_mixed_rows_are_compared_only_over_the_same_steps():
    mixed = {"workload": "mixed", "step_tokens": [30, 35]}
    rows = [
        row("horizon"),
        row("resident", 1.0),
        row("reflow", 45.0, **mixed),
        row("zero2", **mixed | {"step_tokens": [30]}),
        row("horizon", 90.0, **mixed),
    ]
    assert throughput.ratios(rows, rows[-1])[1:] == [
        "horizon on mixed / horizon: 0.900",
        "horizon on mixed / reflow: 2.000",
    ]


def test_a_failed_system_is_reported_and_the_next_still_runs(tmp_path, monkeypatch, capsys):
    # Stands in for the interpreter that runs a worker, whose folder is the last argument.
    measured = row("resident", host_bytes_per_parameter=1.0, gpu_peak_gib=None, step_seconds=[1.0])
    script = tmp_path / "python"
    script.write_text(
        "#!/bin/sh\n"
        'grep -q zero2 "$4/job.json" && { echo out of memory; exit 3; }\n'
        'grep -q zero3 "$4/job.json" && { echo stuck; sleep 600; }\n'
        f"echo '{json.dumps(measured)}' > \"$4/row.json\"\n"
    )
    script.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(script))
    out = tmp_path / "rows.json"

    assert throughput.main(["--systems", "zero2,zero3,resident", "--timeout", "2", "--out", str(out)]) == 1
    printed = capsys.readouterr().out
    assert "zero2 failed: exit status 3\nout of memory" in printed
    assert "zero3 failed: no end after 2 s\nstuck" in printed
    assert json.loads(out.read_text()) == [measured]


def test_micro_batches_do_not_change_what_resident_trains(tmp_path, on_cpu):
    (whole,) = worker.measure(*jobs(f"{TINY} --systems resident"), tmp_path)
    (split,) = worker.measure(*jobs(f"{TINY} --systems resident --resident-rows 3 --resident-checkpointing"), tmp_path)
    assert (whole["settings"]["micro_batch_rows"], split["settings"]["micro_batch_rows"]) == (4, 2)
    assert split["losses"] == pytest.approx(whole["losses"], rel=1e-3)
    assert len(whole["step_seconds"]) == 2
    assert whole["tokens_per_second"] == pytest.approx(64 / sum(whole["step_seconds"]))


def test_horizon_and_resident_train_the_same_mixed_steps(tmp_path, on_cpu):
    options = "--systems horizon,resident --resident-tokens 600 --horizon-steps 4 --evaluations 2"
    (ours,), (peer,) = (worker.measure(job, tmp_path) for job in jobs(f"{MIXED} {options} --model-files {tmp_path}"))
    assert len(peer["settings"]["micro_batch_tokens"][0]) > 1
    assert ours["step_tokens"] == peer["step_tokens"] == ours["whole_run"]["step_tokens"][:1]
    assert ours["losses"][:2] == pytest.approx(peer["losses"], rel=5e-4)
    assert (ours["settings"]["max_steps"], len(ours["losses"])) == (100_000, 4)
    assert "packing" not in ours["settings"]
    assert [entry["step"] for entry in ours["compilations"] if entry["after"] == "evaluation"] == [2, 4]
    assert ours["first_step_seconds"] > ours["construction_seconds"] + ours["warmup_seconds"][0]
    assert {"planned_step_seconds", "compute_seconds", "update_wait_seconds"} < set(ours["whole_run"]["means"])


def test_the_blocks_are_timed_without_the_warm_up_and_the_head(tmp_path, on_cpu):
    (result,) = worker.measure(*jobs(f"{TINY} --systems horizon --time-blocks --horizon-steps 5"), tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())
    visits = [event for event in events if event.get("tid") == 0 and "ward model.layers." in event["name"]]
    assert len(visits) == 5 * 4  # two blocks, forward and backward
    seconds = sum(event["dur"] for event in visits[2 * 4 : 4 * 4]) / 1e6
    config = model_config("tiny")
    weights = sum(each.numel() for each in random_model(config, torch.device("cpu")).model.layers.parameters())
    assert result["block_tflops"] == pytest.approx(64 * operations_per_token(config, weights, 8) / seconds / 1e12)


@pytest.mark.parametrize("name", ["qwen3.5-4b", "gpt-oss-20b", "gemma4"])
def test_a_peer_refuses_mixed_rows_that_it_would_compute_wrongly(name):
    (job,) = jobs(f"--systems resident --workload mixed --model {name}")
    with pytest.raises(ValueError, match="attention on mixed rows"):
        next(peers.measure(job, model_config(name), [], torch.device("meta")))


def test_horizon_and_trl_train_the_same_lora_recipe(tmp_path, on_cpu):
    options = "--model tiny --workload lora --row-length 32 --warmup 0 --steps 1 --systems horizon,trl"
    (ours,), (peer,) = (worker.measure(job, tmp_path) for job in jobs(f"{options} --model-files {tmp_path}"))
    assert ours["step_tokens"] == peer["step_tokens"]
    assert ours["losses"] == pytest.approx(peer["losses"], rel=5e-4)
    for key, value in {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 8,
        "lora_dropout": 0.05,
    }.items():
        assert ours["settings"][key] == peer["settings"][key] == value
    assert peer["settings"]["gradient_checkpointing"]


def test_horizon_is_timed_exported_and_loaded_again(tmp_path, on_cpu):
    (job,) = jobs(f"{TINY} --systems horizon-20gib --round-trip --set offload.activations=recompute --set seed=3")
    timed, reloaded = worker.measure(job, tmp_path)
    assert (timed["round_trip"], reloaded["round_trip"]) == (False, True)
    assert timed["settings"]["offload"] == {"gpu_memory": "20GiB", "activations": "recompute"}
    assert timed["settings"]["seed"] == 3
    assert (len(timed["step_seconds"]), timed["step_tokens"], timed["breakdown"]["step"]) == (2, [32, 32], 4)
    assert json.loads(json.dumps(reloaded))["reload_seconds"] > 0
    assert (tmp_path / "model/config.json").exists()
