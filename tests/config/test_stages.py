"""Keys and defaults that go by the stage."""

import pytest

from horizon import TrainingArguments, UsageError
from horizon.config.writing import resolved_settings


def defaults(args):
    return args.beta, args.loss_type, args.disable_dropout, args.max_length, args.router_aux_loss_coef


def test_an_unset_key_takes_its_stages_default():
    args, plain = TrainingArguments(), (0.1, "sigmoid", True, 1024, None)
    assert defaults(args) == defaults(TrainingArguments(stage="dpo")) == plain
    args.stage = "grpo"
    assert defaults(args) == defaults(TrainingArguments(stage="grpo")) == (0, "dapo", False, None, 0)
    args.stage = "sft"
    assert defaults(args) == plain and "num_generations" not in resolved_settings(args)


def test_a_key_set_to_another_stages_default_keeps_that_value_in_the_record():
    args = TrainingArguments(stage="grpo", beta=0.1, disable_dropout=True, max_length=1024, router_aux_loss_coef=None)
    assert defaults(TrainingArguments(**resolved_settings(args))) == defaults(args) == (0.1, "dapo", True, 1024, 0)


@pytest.mark.parametrize(
    "setting",
    [
        *({"loss_type": name} for name in ("bnpo", "cispo", "sigmoid")),
        *({name: 0.5} for name in ("min_p", "delta", "top_entropy_quantile", "entropy_coef", "repetition_penalty")),
        *({name: True} for name in ("use_vllm", "sync_ref_model", "cast_lm_head_to_fp32", "packing")),
        {"importance_sampling_level": "sequence"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"off_policy_mask_threshold": 0},
        {"generation_kwargs": {"num_beams": 2}},
        {"max_prompt_length": 128},
        {"max_completion_length": None},
        {"max_length": 512},
        {"num_generations": 1},
        {"temperature": 0},
        {"label_smoothing": 0.1},
        {"greater_is_better": False},
    ],
    ids=str,
)
def test_what_grpo_would_not_follow_is_refused_by_name(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        TrainingArguments(stage="grpo", **setting)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_generations": 4, "beta": 0.04, "dataset_name": "rows"},
        {"stage": "dpo", "loss_type": "dapo"},
        {"metric_for_best_model": "reward"},
    ],
)
def test_other_stages_point_to_grpo(settings):
    with pytest.raises(UsageError, match="stage: grpo"):
        TrainingArguments(**settings)


def test_dpo_still_needs_a_beta():
    with pytest.raises(UsageError, match="beta cannot be 0"):
        TrainingArguments(stage="dpo", beta=0)
