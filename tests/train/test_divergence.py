"""Runs whose loss diverges, and models that could never have trained."""

import functools
import math
import random

import pytest
import torch

from horizon import HorizonError, Trainer, TrainingArguments, UsageError
from horizon.data.batching import Batching
from horizon.optim import Optimizer
from horizon.train.divergence import LossWatch
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import tokenizer
from tests.helpers import logged, tiny_config
from tests.objectives import grpo_runs
from tests.train.runs import LORA, SETTINGS, checkpoints, finished, new_trainer, small_model


@pytest.mark.parametrize(("rate", "steps", "limit"), [(1e30, 12, 2), (10, 8, 2), (10, 8, 1)])
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint_and_model(
    source, tmp_path, caplog, rate, steps, limit
):
    settings = {"save_steps": 1, "save_total_limit": limit, "resume_from_checkpoint": True}
    finished(source, tmp_path, max_steps=4, **settings)
    assert checkpoints(tmp_path) == [3, 4][-limit:] and not list(tmp_path.glob(".spare*"))
    model = (tmp_path / "model.safetensors").read_bytes()
    for _ in range(2):  # A job that is resubmitted must not lose it either.
        with pytest.raises(HorizonError, match=r"diverged after step 4 .*checkpoint-4 and a lower") as caught:
            finished(source, tmp_path, max_steps=steps, learning_rate=rate, **settings)
        assert not isinstance(caught.value, UsageError) and checkpoints(tmp_path)[0] == 4
    assert caplog.text.count("The loss has diverged") == 1
    assert (tmp_path / "model.safetensors").read_bytes() == model
    settings["resume_from_checkpoint"] = str(tmp_path / "checkpoint-4")
    assert max(logged(finished(source, tmp_path, max_steps=6, **settings), "loss")) < 6


PREFERENCES = {
    "dpo": [{"prompt": f"Sum {n}", "chosen": f" is {n}.", "rejected": " no" * (n + 1)} for n in range(8)],
    # Some steps have no good reply.
    "kto": [{"prompt": f"Sum {n}", "completion": f" is {n}.", "label": n % 3 == 0} for n in range(8)],
}


def preferring(stage, folder, **settings):
    if not (source := folder / "source").exists():
        small_model(vocab_size=272).save_pretrained(source)
    given = {"train_dataset": PREFERENCES[stage], "processing_class": tokenizer(pad_token="</s>")}
    return finished(source, folder / "run", stage=stage, **given, **settings)


@pytest.mark.parametrize("stage", PREFERENCES)
def test_a_ruined_model_is_noticed_under_a_preference_loss(stage, tmp_path, caplog):
    settings = {"save_steps": 1, "save_total_limit": 2, "resume_from_checkpoint": True}
    preferring(stage, tmp_path, max_steps=4, **settings)
    model = (tmp_path / "run/model.safetensors").read_bytes()
    for _ in range(2):
        with pytest.raises(HorizonError, match=r"cross-entropy of the chosen replies went .*checkpoint-[34] and a"):
            preferring(stage, tmp_path, max_steps=12, learning_rate=10, **settings)
        assert checkpoints(tmp_path / "run")[0] <= 4
    assert caplog.text.count("has diverged") == 1 and (tmp_path / "run/model.safetensors").read_bytes() == model


@pytest.mark.parametrize("stage", PREFERENCES)
def test_the_figure_that_is_judged_is_the_chosen_replies_cross_entropy(stage, tmp_path, monkeypatch):
    judged, words, model = [], tokenizer(pad_token="</s>"), small_model(vocab_size=272)
    monkeypatch.setattr(LossWatch, "add", lambda watch, step, loss, applied: judged.append(loss))
    preferring(stage, tmp_path, max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    losses = []
    for row in (row for row in PREFERENCES[stage] if row.get("label", True)):
        prompt, reply = (words.encode(text) for text in (row["prompt"], row.get("chosen") or row["completion"]))
        ids = torch.tensor(prompt + reply + [words.eos_token_id])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    assert judged == [pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)]


SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "resume_from_checkpoint": True}


def distilling(folder, **settings):
    rows = [{"prompt": f"Sum {n}"} | ({} if settings["lmbda"] == 1 else {"completion": f" is {n}."}) for n in range(8)]
    args = TrainingArguments(**SETTINGS | settings, stage="distill", output_dir=folder, max_completion_length=4)
    given = {"teacher_model": grpo_runs.small_model(hidden_size=48), "processing_class": grpo_runs.TOKENIZER}
    return Trainer(grpo_runs.small_model(), args, train_dataset=rows, **given)


@pytest.mark.parametrize(
    ("make", "watched"),
    [
        pytest.param(grpo_runs.new_trainer, "prompts", id="grpo"),
        pytest.param(functools.partial(distilling, lmbda=1, beta=1), "prompts", id="own replies"),
        pytest.param(functools.partial(distilling, lmbda=0, beta=0.5), "replies", id="a bounded divergence"),
    ],
)
def test_a_ruined_model_is_noticed_under_grpo_and_distillation(make, watched, tmp_path):
    make(tmp_path, max_steps=2, **SAVING).train()
    for steps in (6, 8):  # The second run has no good step to score the model on.
        with pytest.raises(HorizonError, match=rf"cross-entropy of the {watched} went .*checkpoint-2 and a lower"):
            make(tmp_path, max_steps=steps, learning_rate=10, **SAVING).train()
        assert checkpoints(tmp_path) == [2, steps]


def generated_rollouts(prompts, trainer):
    replies = trainer.generate(prompts, max_new_tokens=4)
    return grpo_runs.fixed_rollouts(prompts, trainer) | {"completion_ids": [reply.ids for reply in replies]}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="in a step"),
        pytest.param({"eval_dataset": grpo_runs.PROMPTS[:1], "eval_strategy": "steps", "eval_steps": 3}, id="in eval"),
        pytest.param({"rollout_func": generated_rollouts}, id="in a rollout_func"),
    ],
)
def test_weights_that_the_sampler_finds_diverged_are_not_saved(tmp_path, settings):
    grpo_runs.new_trainer(tmp_path, **SAVING, **settings).train()
    with pytest.raises(HorizonError, match=r"diverged after step 2 \(its logits .*checkpoint-2 and a lower"):
        grpo_runs.new_trainer(tmp_path, max_steps=6, learning_rate=1e30, **SAVING, **settings).train()
    assert checkpoints(tmp_path) == [2]


@pytest.mark.parametrize("flat", [True, False])
def test_the_figure_that_grpo_judges_is_the_cross_entropy_of_the_prompts_ends(tmp_path, monkeypatch, flat):
    prompts, model = [[5], [9, 4, 7], list(range(10, 40))], grpo_runs.small_model(initializer_range=0.3)
    rows = [{"prompt": ids, "wanted": 0} for ids in prompts]
    monkeypatch.setattr(Batching, "_runs_flat", lambda *_: flat)
    settings = {"max_steps": 1, "per_device_train_batch_size": 9, "temperature": 0.5}
    trainer = grpo_runs.new_trainer(tmp_path, model, train_dataset=rows, **settings)
    trainer.train()
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[-16:]
        for ids in map(torch.tensor, prompts)
    ]
    assert logged(trainer, "prompt_cross_entropy") == [pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)]


def test_a_sound_model_that_is_bad_at_prompts_is_not_called_ruined(tmp_path, monkeypatch):
    model, step = grpo_runs.small_model(initializer_range=1.0), Optimizer.step
    trainer = grpo_runs.new_trainer(tmp_path, model, max_steps=3)

    def skip_the_last(optimizer, result, settings):
        return trainer.state.global_step < 2 and step(optimizer, result, settings)

    monkeypatch.setattr(Optimizer, "step", skip_the_last)
    assert trainer.train().global_step == 3 and logged(trainer, "skipped_steps") == [1]
    assert min(logged(trainer, "prompt_cross_entropy")) > 1.5 * math.log(272)


def test_the_usual_value_of_another_loss_is_forgotten_on_resuming():
    config = tiny_config("llama", vocab_size=32000)
    earlier = LossWatch(config, "loss", 0, {})
    assert not any(earlier.add(step, 0.0) for step in range(1, 100))
    watch = LossWatch(config, "cross-entropy of the prompts", 99, {"losses": earlier.record()["losses"]})
    assert not any(watch.add(step, 20.0) for step in range(100, 105)) and watch.good_step == 103


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_run_that_diverges_at_once_is_not_presented_as_finished(source, tmp_path, steps):
    with pytest.raises(HorizonError, match=r"diverged .* no checkpoint is from before that"):
        finished(source, tmp_path, learning_rate=1e30, max_steps=steps)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("factor", [1000, math.nan])
def test_a_bad_last_loss_from_a_sound_model_fails_nothing(source, tmp_path, factor):
    def loss(scores, columns, totals):
        return -scores.sum() / totals.targets * (factor if trainer.state.global_step == 2 else 1)

    trainer = new_trainer(source, tmp_path, compute_loss=loss, max_steps=3)
    assert trainer.train().global_step == 3
    assert not logged(trainer, "loss")[-1] < 1000


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda step: random.lognormvariate(0, 1), id="single rows"),
        pytest.param(lambda step: random.choice([0.001, 0.01, 9]), id="easy and hard rows"),
        pytest.param(lambda step: 0.05 if step < 1000 else 6, id="a harder data set"),
        pytest.param(lambda step: 40 if step % 100 > 97 else 2, id="spikes"),
        pytest.param(lambda step: random.gauss(-step / 10, 3), id="a falling negative loss"),
        pytest.param(lambda step: random.uniform(300, 900), id="a summed loss"),
    ],
)
def test_noisy_losses_are_no_divergence(draw):
    random.seed(0)
    watch = LossWatch(tiny_config("llama", vocab_size=32000), "loss", 0, {})
    assert not any(watch.add(step, draw(step)) for step in range(1, 2000))
    assert watch.good_step > 1980


def test_a_divergence_lasts_until_the_loss_is_back():
    watch, steps = LossWatch(tiny_config("llama", vocab_size=32000), "loss", 0, {}), iter(range(1, 1000))
    alarms = [watch.add(next(steps), loss) for loss in [2] * 10 + [9, 30, 25, 20] + [7] * 200]
    assert (alarms.index(True), sum(alarms), watch.good_step) == (13, 1, 9)
    assert not any(watch.add(next(steps), 2.1) for _ in range(3)) and not watch.in_doubt


@pytest.mark.parametrize(("value", "settings"), [(math.nan, {}), (-math.inf, LORA | {"bf16": True})])
def test_a_source_weight_that_is_not_finite_is_named_before_the_first_step(tmp_path, value, settings):
    model = small_model()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3, 1] = value
    model.save_pretrained(tmp_path / "source")
    trainer = new_trainer(tmp_path / "source", tmp_path / "out", **settings)
    with pytest.raises(UsageError, match=r"values in model\.layers\.0\.mlp\.up_proj\.weight:"):
        trainer.train()
    assert not trainer.state.global_step
