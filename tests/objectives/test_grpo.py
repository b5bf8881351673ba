"""GRPO on replies that it samples itself: learning, resuming, the reference, and the user's functions."""

import asyncio
import copy
import functools
import itertools
import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import horizon
from horizon import HorizonError, UsageError
from horizon.config import load_recipe
from horizon.model.head import HeadPass
from horizon.plan.forecast import forecast
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import write_jsonl
from tests.helpers import logged
from tests.manual import ROOT
from tests.objectives.grpo_runs import (
    PROMPTS,
    SETTINGS,
    TOKENIZER,
    fixed_rollouts,
    remainders,
    small_model,
)
from tests.train.runs import checkpoints, same_weights

GAP = "sampling/sampling_logp_difference"
SAVING = {"save_strategy": "steps", "save_steps": 1}
ACROSS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 3}
"""With two iterations a batch lasts three steps. With one, every second step draws on two batches."""


def history(trainer):
    """Without times and sizes."""
    varying = ("_seconds", "_bytes", "_second", "runtime")
    return [{key: line[key] for key in line if not key.endswith(varying)} for line in trainer.state.log_history]


def test_the_reward_rises_on_held_out_prompts_and_chooses_the_best_checkpoint(grpo):
    def low_tokens(completion_ids, **_):
        return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]

    evaluation = {"eval_split": 2, "eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True}
    sizes = {"max_steps": 10, "num_generations": 8, "per_device_train_batch_size": 32, "learning_rate": 3e-2}
    trainer = grpo(reward_funcs=low_tokens, save_strategy="best", temperature=0.8, **evaluation, **sizes)
    trainer.train()
    before, middle, after = logged(trainer, "eval_reward")
    assert before < 0.4 and middle < after and after > 0.8
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (after, 10)
    # So every reply came from the latest weights, and was scored at the temperature that it was drawn at.
    assert len(logged(trainer, f"{GAP}/max")) == 10 and max(logged(trainer, f"{GAP}/max")) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"use_peft": True, "lora_dropout": 0}])
def test_on_a_gpu_sampling_training_and_the_reference_agree(grpo, settings):
    more = {"beta": 0.1, "temperature": 0.7, "num_iterations": 2, "max_steps": 4, "learning_rate": 1e-2}
    trainer = grpo(use_cpu=False, bf16=True, torch_compile=False, **more, **settings)
    trainer.train()
    assert max(logged(trainer, f"{GAP}/mean")) < 0.02 and min(logged(trainer, "grad_norm")) > 0
    assert logged(trainer, "kl")[0] < 1e-4 and logged(trainer, "kl")[0] < logged(trainer, "kl")[-1]


def test_the_gap_is_that_to_the_samplers_log_probabilities(grpo):
    def shifted(prompts, trainer):
        replies = trainer.generate(prompts, max_new_tokens=4, seed=0, stop_tokens=[])
        scores = [[None, *(score - 0.1 * n for n, score in enumerate(r.log_probabilities[1:], 1))] for r in replies]
        ids = torch.tensor([reply.ids for reply in replies])
        return fixed_rollouts(prompts, trainer) | {"completion_ids": ids, "logprobs": scores}

    trainer = grpo(rollout_func=shifted)
    trainer.train()
    assert logged(trainer, f"{GAP}/mean") == pytest.approx([0.2, 0.2], abs=1e-4)
    assert logged(trainer, f"{GAP}/max") == pytest.approx([0.3, 0.3], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        ACROSS | {"beta": 0.2, "num_iterations": 2, "log_completions": True, "logging_steps": 2, "bf16": True},
        ACROSS | {"beta": 0.2, "use_peft": True, "lora_dropout": 0.3},
    ],
    ids=["a batch a step", "in the middle of a batch", "lora and dropout"],
)
def test_a_run_resumes_bit_for_bit(grpo, tmp_path, settings):
    settings = settings | {"max_steps": 6, "learning_rate": 1e-2}
    whole = grpo(**settings, **SAVING)
    whole.train()
    assert whole.state.epoch > 0.6 and not same_weights(whole, grpo(**settings))
    for step in (2, 3, 4):
        resumed = grpo(**settings)
        resumed.train(tmp_path / f"run0/checkpoint-{step}")
        assert same_weights(whole, resumed) and history(resumed) == history(whole), step


def test_a_killed_run_resumes_in_the_middle_of_a_batch_even_if_its_last_checkpoint_is_damaged(grpo, tmp_path):
    settings = ACROSS | {"num_iterations": 2, "beta": 0.2, "max_steps": 7, "save_strategy": "steps", "save_steps": 2}
    command = [sys.executable, "-m", "tests.objectives.grpo_runs", tmp_path / "killed", "5", json.dumps(settings)]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    assert checkpoints(tmp_path / "killed") == [2, 4]
    state = next(shutil.copytree(tmp_path / "killed", tmp_path / "damaged").glob("checkpoint-4/state/*"))
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    whole = grpo(**settings)
    whole.train()
    for folder, step in (("killed", 4), ("damaged", 2)):
        resumed = grpo(**settings, output_dir=tmp_path / folder)
        resumed.train(resume_from_checkpoint=True)
        assert resumed._load().checkpoint.step == step and same_weights(whole, resumed)


def test_replies_under_way_cannot_be_resumed_under_other_settings(grpo, tmp_path):
    grpo(num_iterations=2, **SAVING).train()
    with pytest.raises(UsageError, match=r"sampled with temperature 1\.0, but this run has 0\.5"):
        grpo(num_iterations=2, temperature=0.5).train(tmp_path / "run0/checkpoint-1")
    assert grpo(temperature=0.5, max_steps=3).train(tmp_path / "run0/checkpoint-2").global_step == 3


def test_a_step_that_runs_out_of_memory_is_repeated_on_the_same_replies(grpo, monkeypatch):
    whole, repeated = grpo(beta=0.1), grpo(beta=0.1)
    whole.train()
    calls, forward_at = itertools.count(), HeadPass.forward_at

    def failing(*arguments):
        if next(calls) in (0, 3):  # in the reference's pass, and then in the step, once its prompts are scored
            raise torch.OutOfMemoryError
        return forward_at(*arguments)

    monkeypatch.setattr(HeadPass, "forward_at", failing)
    repeated.train()
    assert next(calls) == 9
    for name in ("reward", "kl", "entropy", "prompt_cross_entropy", "grad_norm"):
        assert logged(repeated, name) == pytest.approx(logged(whole, name), rel=1e-4)


def test_two_ranks_sample_as_one_does_and_save_when_a_reward_fails_on_either(grpo, tmp_path):
    def fails_on_rank_1(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2 and not trainer_state.is_world_process_zero:
            raise KeyError("lost")
        return [float(ids[0] % 5) for ids in completion_ids]

    alone = grpo(reward_funcs=fails_on_rank_1)
    alone.train()
    shared = grpo(reward_funcs=fails_on_rank_1, num_processes=2, per_device_train_batch_size=3, max_steps=3)
    with pytest.raises(HorizonError, match=r"Rank 1 .* reward function fails_on_rank_1 raised KeyError"):
        shared.train()
    assert checkpoints(tmp_path / "run1") == [2]
    for name in ("reward", "reward_std", "entropy", "prompt_cross_entropy", "grad_norm"):
        assert logged(shared, name) == pytest.approx(logged(alone, name), rel=1e-4)


def test_the_reference_holds_bf16_weights_alone_and_the_plan_counts_them(grpo, tmp_path):
    small_model().save_pretrained(tmp_path / "model")

    def planned(**settings):
        given = {"model_name_or_path": tmp_path / "model", "stage": "grpo", "max_length": 32}
        return forecast(horizon.TrainingArguments(**SETTINGS | given | {"bf16": True} | settings))["host_bytes"]

    trainer = grpo(small_model().config, beta=0.1, bf16=True)
    store = trainer._models.load_reference().store
    assert all(store.weight(name).equal(trainer._load().store.weight(name)) for name in store.layout.entries)
    size = sum(len(arena.bytes) for arena in (store.weight_arena, store.gradient_arena, *store.state_arenas.values()))
    assert size == pytest.approx(2 * small_model().num_parameters(), rel=0.05)
    assert planned(beta=0.1) - planned() == size
    assert planned(beta=0.1, num_processes=2) - planned(num_processes=2) == pytest.approx(size, rel=0.03)
    assert planned(beta=0.1, use_peft=True) == planned(use_peft=True)
    without = grpo()
    without.args.beta = 0.1
    with pytest.raises(UsageError, match="beta cannot change"):
        without.train()


def test_adapted_experts_are_switched_off_for_the_reference(grpo):
    model, lora = small_model("qwen3_moe"), {"use_peft": True, "lora_dropout": 0, "learning_rate": 0.1}
    lora |= {"lora_target_modules": ["q_proj"], "lora_target_parameters": ["gate_up_proj", "down_proj"]}
    trainer = grpo(copy.deepcopy(model), beta=0.1, **lora)
    trainer.train()
    rows, loss = trainer._setup.objective._step.rows, None
    ids = torch.tensor(rows[0].input_ids)[None].long()
    expected = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[rows[0].labels[1:] != -100, 0]
    assert torch.allclose(trainer._models.score_with_reference(rows, loss)[0], expected, atol=1e-5)
    assert not torch.allclose(trainer._models.score(rows, loss)[0], expected, atol=1e-3)


def fail(kind, **arguments):
    count = len(arguments["completions"])
    if arguments["trainer_state"].global_step < 2:
        return remainders(**arguments)
    if kind == "exits":
        sys.exit(0)
    if kind in ("loss", "rewards/fail/mean"):
        arguments["log_metric"](kind, 0)
    return {"few": [1.0], "text": ["1"] * count, "infinite": [math.inf] * count, "none": None}[kind]


async def fail_later(kind, **arguments):
    if kind == "cancelled" and arguments["trainer_state"].global_step >= 2:
        (task := asyncio.create_task(asyncio.sleep(1))).cancel()
        await task
    return fail(kind, **arguments)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (functools.partial(fail, "raises"), r"function fail raised KeyError at test_grpo\.py, line \d+: 'raises'"),
        (functools.partial(fail_later, "raises"), "function fail_later raised KeyError"),
        (functools.partial(fail, "exits"), "function fail raised SystemExit"),
        (functools.partial(fail_later, "exits"), "function fail_later raised SystemExit"),
        (functools.partial(fail_later, "cancelled"), "function fail_later raised CancelledError"),
        (functools.partial(fail, "few"), "function fail gave 1 values for 6 replies"),
        (functools.partial(fail, "text"), "gave '1' for reply 1"),
        (functools.partial(fail, "infinite"), "gave inf for reply 1"),
        (functools.partial(fail, "loss"), "cannot name a metric 'loss'"),
        (functools.partial(fail, "rewards/fail/mean"), "cannot name a metric 'rewards/fail/mean'"),
        (functools.partial(fail, "none"), "gave None: return a list"),
    ],
)
def test_a_reward_that_fails_is_named_and_the_run_saves_first(grpo, tmp_path, reward, message):
    # The third step begins with the rest of one batch, and fails in sampling the next.
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5, "steps_per_generation": 6}
    with pytest.raises(HorizonError, match=message):
        grpo(reward_funcs=[reward], max_steps=4, **settings).train()
    assert checkpoints(tmp_path / "run0") == [2]
    whole, resumed = grpo(max_steps=4, **settings), grpo(max_steps=4, **settings)
    whole.train()
    resumed.train(tmp_path / "run0/checkpoint-2")
    assert same_weights(whole, resumed)


def test_rewards_get_trls_arguments_and_cannot_change_the_rows(grpo, caplog):
    calls, loops = [], []

    def greedy(log_extra, **arguments):
        calls.append(copy.deepcopy(arguments))
        arguments["prompts"][0][0]["content"] = "changed"
        log_extra("seen", range(6))
        return torch.arange(6)

    async def sometimes(completions, trainer_state, **_):
        loops.append(asyncio.get_running_loop())
        return [7 if trainer_state.global_step else None] * len(completions)

    settings = {"train_sampling_strategy": "sequential", "logging_steps": 2, "log_completions": True}
    trainer = grpo(reward_funcs=[greedy, sometimes, remainders, remainders], train_dataset=PROMPTS[:2], **settings)
    trainer.train()
    first, second = calls
    assert first.keys() == {"prompts", "completions", "completion_ids", "wanted", "trainer_state", "log_metric"}
    assert first["prompts"] == second["prompts"] == [row["prompt"] for row in PROMPTS[:2] for _ in range(3)]
    texts = TOKENIZER.batch_decode(first["completion_ids"], skip_special_tokens=True)
    assert first["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
    assert first["wanted"] == [0, 0, 0, 1, 1, 1] and len({*texts}) == 6 and loops[0] is loops[1]
    assert first["completion_ids"] != second["completion_ids"]
    line = trainer.state.log_history[0]
    assert (
        line["rewards/sometimes/mean"] == 7 and line["rewards/remainders_3/mean"] == line["rewards/remainders_4/mean"]
    )
    assert [(sample["prompt"], sample["seen"]) for sample in line["samples"]][::3] == [("Sum 0", "0"), ("Sum 1!", "4")]
    assert "Every reward function gave None" not in caplog.text


def test_replies_that_no_reward_applies_to_teach_nothing(grpo, caplog):
    trainer = grpo(reward_funcs=lambda completions, **_: [None] * len(completions))
    trainer.train()
    assert logged(trainer, "grad_norm") == [0, 0] and logged(trainer, "reward") == []
    assert caplog.text.count("Every reward function gave None") == 1 and "the same reward" not in caplog.text


@pytest.mark.parametrize(("rewards", "warnings"), [(lambda count: [0.1] * count, 1), (range, 0)])
def test_a_reward_that_never_varies_draws_one_warning(grpo, caplog, rewards, warnings):
    grpo(reward_funcs=lambda completions, **_: list(rewards(len(completions)))).train()
    assert caplog.text.count("got the same reward") == warnings


def test_an_evaluation_with_one_reply_to_each_prompt_draws_none(grpo, caplog):
    assert "eval_reward" in grpo(eval_dataset=PROMPTS[:2], num_generations_eval=1).evaluate()
    assert "got the same reward" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output: list(output.values()), "gave no prompt_ids"),
        (lambda output: output | {"completion_ids": output["completion_ids"][:2]}, "gave 2 completion_ids for 6"),
        (lambda output: output | {"completion_ids": [[]] * 6}, "at least one token id"),
        (lambda output: output | {"completion_ids": [[999]] * 6}, "from rollout_func, the row holds 999"),
        (lambda output: output | {"logprobs": [[0.0] * 99] * 6}, "among logprobs, for a reply of"),
        (lambda output: output["lost"], "rollout_func raised KeyError"),
    ],
)
def test_a_rollout_func_that_fails_is_named(grpo, change, message):
    with pytest.raises(HorizonError, match=message):
        grpo(rollout_func=lambda *given: change(fixed_rollouts(*given))).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": []}, "needs a reward"),
        ({"reward_funcs": "owner/reward-model"}, "does not offer reward models"),
        ({"reward_funcs": torch.nn.Linear(1, 1)}, "does not offer reward models"),
        ({"reward_funcs": "absent.correct"}, r"cannot be imported .*: put absent\.py in"),
        ({"reward_funcs": "math.correct"}, "math has no correct"),
        ({"reward_funcs": lambda completions: []}, r"lambda .* add \*\*kwargs"),
        ({"reward_weights": [1, 2]}, "reward_weights has 2 entries, and reward_funcs 1"),
        ({"compute_loss": print}, "remove compute_loss"),
        ({"per_device_train_batch_size": 4}, r"4 replies .* a multiple of num_generations \(3\)"),
        ({"generation_batch_size": 9}, "make it a multiple of 6"),
        ({"generation_batch_size": 12, "steps_per_generation": 1}, "give different sizes"),
        ({"train_dataset": PROMPTS[:1]}, "does not fill one generation batch of 2 prompts"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(grpo, monkeypatch, settings, message):
    monkeypatch.setattr(horizon.train.trainer, "LoadedModel", None)
    with pytest.raises(UsageError, match=message):
        grpo(small_model().config, **settings).train()


@pytest.mark.parametrize("where", ["train_dataset", "eval_dataset"])
def test_a_prompt_past_a_ropes_first_length_is_refused_before_any_weights_load(grpo, monkeypatch, where):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    config = small_model(rope_parameters=rope, max_position_embeddings=64).config
    rows = {where: [*PROMPTS, {"prompt": "Q" * 60, "wanted": 0}]}
    monkeypatch.setattr(horizon.train.trainer, "LoadedModel", None)
    with pytest.raises(UsageError, match="A prompt of 60 tokens and 7 new ones pass 64"):
        grpo(config, **rows).train()


def test_other_stages_refuse_rewards_and_trls_name_refuses_tools():
    with pytest.raises(UsageError, match="set stage: grpo"):
        horizon.Trainer(small_model().config, reward_funcs=remainders)
    with pytest.raises(UsageError, match="does not offer tools"):
        horizon.GRPOTrainer(small_model().config, remainders, tools=[print])


def test_a_recipe_finds_its_reward_in_the_working_directory_and_its_record_repeats_the_run(trainers, monkeypatch):
    small_model().save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    Path("my_rewards.py").write_text(
        "def length(completions, n, **_):\n    return [len(c) * n[0] for c in completions]"
    )
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    rows = write_jsonl("rows.jsonl", [{"question": f"{n} is", "n": n + 1} for n in range(4)])
    given = {"stage": "grpo", "model_name_or_path": "model", "reward_funcs": "my_rewards.length", "output_dir": "a"}
    data = {"datasets": [{"path": rows, "columns": {"prompt": "question"}}], "streaming": True, "max_steps": 3}
    trainers.append(horizon.Trainer(args=horizon.TrainingArguments(**SETTINGS | given | data)))
    trainers[0].train()
    trainers.append(horizon.Trainer(args=load_recipe("a/horizon-run.yaml", ["output_dir=b"])))
    trainers[1].train()
    assert min(logged(trainers[0], "rewards/length/mean")) > 0 and same_weights(*trainers)
    assert str(Path.cwd()) not in sys.path and len(trainers[0].log_probabilities([{"text": "abc"}])[0]) == 3
