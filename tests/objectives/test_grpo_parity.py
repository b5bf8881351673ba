"""GRPO against TRL's own GRPOTrainer, on the same replies."""

import copy
import dataclasses
import itertools

import numpy as np
import peft
import pytest
import transformers
from datasets import Dataset

import horizon
from horizon.objectives import grpo as objective
from tests.data.conftest import scratch  # noqa: F401
from tests.helpers import logged, relative_error
from tests.objectives.grpo_runs import PROMPTS, SETTINGS, TOKENIZER, fixed_rollouts, remainders, small_model

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

BY_TOKEN = ("kl", "entropy", "clip_ratio")
"""TRL averages these over each micro-batch first."""
NOT_LOGGED = ("num_tokens", "step_time", "aux_loss")


def short(prompts, completions, log_metric, **_):
    """It applies to some replies only."""
    log_metric("replies", len(completions) / len(prompts))
    return [None if len(reply[0]["content"]) % 3 == 0 else -len(reply[0]["content"]) for reply in completions]


def build(library, model, folder, rewards=(remainders, short), rollout_func=fixed_rollouts, **settings):
    data = Dataset.from_list(PROMPTS)
    args = library.GRPOConfig(folder, report_to="none", gradient_checkpointing=False, **SETTINGS | settings)
    options = {"processing_class": TOKENIZER, "rollout_func": rollout_func}
    return library.GRPOTrainer(model, list(rewards), args, data, data.select(range(4)), **options)


@pytest.fixture
def compare(monkeypatch, trainers):
    """Trains both, and compares every metric that TRL logs, the last step's gradients, and the weights."""

    def compare(model=None, ours_only=None, plan=None, tolerance=1e-3, **settings):
        model, gradients, numbers = model or small_model(), {}, itertools.count()
        model.name_or_path = model.config.name_or_path = "model"  # TRL loads its reference from there.
        if not isinstance(model, peft.PeftModel):
            model.save_pretrained("model")

        def same_order(batch):
            order = np.random.default_rng([42, objective._SHUFFLING, next(numbers)])
            order = order.permutation(len(batch["advantages"]))
            return {key: value[order] if value.ndim else value for key, value in batch.items()}

        monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", same_order)
        # TRL then sorts each step's replies by length, but takes no account of an epoch's short last step.
        monkeypatch.setattr(trl.trainer.grpo_trainer, "permute_sequence_dict", lambda batch, order: batch)
        settings = {"max_grad_norm": 1e9, "per_device_eval_batch_size": 12, "adam_epsilon": 1e-4} | settings
        trainers.append(ours := build(horizon, copy.deepcopy(model), "ours", **settings | (ours_only or {})))
        ours._setup.plan.current = dataclasses.replace(ours._setup.plan.current, **plan or {})
        ours.train()
        theirs = build(trl, model, "theirs", **settings)
        inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        trained = {name.replace(".modules_to_save.default", ""): p for name, p in inner.named_parameters()}
        trained = {name: parameter for name, parameter in trained.items() if parameter.requires_grad}
        for name, parameter in trained.items():
            parameter.register_post_accumulate_grad_hook(lambda p, name=name: gradients.update({name: p.grad.clone()}))
        theirs.train()

        one_batch = settings.get("gradient_accumulation_steps", 1) == 1
        assert len(ours.state.log_history) == len(theirs.state.log_history)
        for our_line, their_line in zip(ours.state.log_history[:-1], theirs.state.log_history, strict=False):
            for name, value in their_line.items():
                no_targets = not their_line["grad_norm"] and name.endswith(("low_min", "high_max"))
                if name not in NOT_LOGGED and not no_targets and (one_batch or not name.startswith(BY_TOKEN)):
                    assert our_line.get(name) == pytest.approx(value, rel=tolerance, abs=2e-6), (name, our_line["step"])
        store = ours._load().store
        for name, gradient in gradients.items():
            assert relative_error(store.gradient(name), gradient) < tolerance, name
            assert relative_error(store.master(name), trained[name]) < tolerance, name
        assert gradients
        return ours, theirs

    return compare


WAVES = {"batch_tokens": 64, "first_wave_tokens": 128, "wave_tokens": 64}
OFF_POLICY = {"num_iterations": 2, "learning_rate": 1e-2, "epsilon": 0.05, "epsilon_high": 0.1, "max_steps": 4}


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_each_loss_matches_with_clipping_a_reference_and_a_temperature(compare, loss_type):
    settings = {"beta": 0.3, "temperature": 0.7, "reward_weights": [1, 0.1], "loss_type": loss_type}
    ours, theirs = compare(plan=WAVES, **OFF_POLICY, **settings)
    assert min(max(logged(ours, f"clip_ratio/{side}_mean")) for side in ("low", "high")) > 0
    assert logged(ours, "kl")[0] < 1e-8 < logged(ours, "kl")[-1]
    metrics, expected = ours.evaluate(), theirs.evaluate()
    for name in ("loss", "reward", "reward_std", "kl", "entropy", "rewards/short/mean", "completions/mean_length"):
        assert metrics[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"], rel=1e-3, abs=2e-6), name


def sizes(micro_batch, accumulation, **more):
    return {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": accumulation, **more}


@pytest.mark.parametrize(
    "settings",
    [
        sizes(2, 3, scale_rewards="batch", mask_truncated_completions=True, loss_type="grpo"),
        sizes(2, 1, generation_batch_size=6, scale_rewards=False, max_steps=4, beta=0.1, use_bias_correction_kl=False),
        sizes(3, 4, steps_per_generation=2, mask_truncated_completions=True, max_steps=-1, num_train_epochs=1),
        sizes(2, 4, steps_per_generation=3, num_iterations=2, shuffle_dataset=False, max_steps=7, loss_type="dr_grpo"),
    ],
    ids=["accumulated", "a batch lasts three steps", "two batches in a step", "steps across batches and epochs"],
)
def test_the_batch_arithmetic_matches(compare, settings):
    ours, _ = compare(**settings)
    assert max(logged(ours, "completions/clipped_ratio")) > 0


def test_two_ranks_share_the_prompts_and_the_reference(compare):
    def on_own_share(prompts, trainer):
        if hasattr(trainer, "generate"):
            assert len(prompts) == 3
            with pytest.raises(ValueError, match="generate needs all ranks together"):
                trainer.generate(prompts)
        return fixed_rollouts(prompts, trainer)

    ranks = {"num_processes": 2, "per_device_train_batch_size": 3}
    compare(beta=0.3, **OFF_POLICY, rollout_func=on_own_share, ours_only=ranks)


def test_tokens_of_an_environment_are_not_trained(compare):
    def with_environment(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        masks = [[int(token % 4 > 0) for token in ids] for ids in output["completion_ids"]]
        return output | {"env_mask": masks, "wanted": [1] * len(prompts)}

    compare(rollout_func=with_environment, beta=0.1, loss_type="grpo")


def test_a_step_whose_replies_are_all_masked_moves_the_weights_by_momentum(compare, caplog):
    def cut_later(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        return output | ({"completion_ids": [[5] * 7] * len(prompts)} if trainer.state.global_step else {})

    ours, _ = compare(rollout_func=cut_later, mask_truncated_completions=True, tolerance=1e-4)
    assert logged(ours, "grad_norm")[1] == 0 and "Raise max_completion_length" in caplog.text


def test_a_soft_cap_comes_before_the_temperature(compare):
    model = small_model("gemma2", final_logit_softcapping=0.5, attn_logit_softcapping=None, layer_types=None)
    compare(model, temperature=0.5)


def test_the_config_includes_a_routers_loss_and_the_stage_leaves_it_out(compare, grpo):
    model = small_model("qwen3_moe", router_aux_loss_coef=0.5, output_router_logits=True)
    plain = grpo(copy.deepcopy(model), rollout_func=fixed_rollouts, max_steps=1, loss_type="grpo")
    plain.train()
    assert abs(logged(plain, "loss")[0]) < 1e-6
    ours, _ = compare(model, loss_type="grpo")
    assert logged(ours, "loss")[0] > 0.5


@pytest.mark.parametrize(
    ("options", "copies"),
    [({}, False), ({"init_lora_weights": False}, True), ({"modules_to_save": ["norm"]}, True)],
    ids=["new adapter", "trained adapter", "saved module"],
)
def test_under_lora_the_reference_is_the_base_wherever_that_is_the_starting_model(compare, options, copies):
    model = peft.get_peft_model(small_model(), peft.LoraConfig(target_modules="all-linear", **options))
    model.peft_config["default"].init_lora_weights = True
    ours, _ = compare(model, beta=0.5, learning_rate=3e-2, max_steps=3)
    assert logged(ours, "kl")[-1] > 1e-5
    assert (ours._models.load_reference() is not None) == copies


def test_the_config_has_trls_defaults_and_takes_all_its_keys():
    theirs = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    own = theirs.keys() - {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    ours = horizon.GRPOConfig(**{name: theirs[name] for name in own})
    differing = [name for name in own if getattr(horizon.GRPOConfig(), name, theirs[name]) != theirs[name]]
    assert differing == ["pad_to_multiple_of"]
    from_trls = horizon.GRPOTrainer(small_model(), remainders, trl.GRPOConfig(use_cpu=True, bf16=False))
    assert from_trls.args.loss_type == horizon.GRPOTrainer(small_model(), remainders, ours).args.loss_type == "dapo"
