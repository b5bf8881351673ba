"""The stages: each one's keys, its own defaults, and what its rows are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

PairLoss = Literal["sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down", "sft"]
ReplyLoss = Literal["dapo", "grpo", "dr_grpo"]
LabelLoss = Literal["kto", "apo_zero_unpaired"]


@dataclass(frozen=True)
class Stage:
    """What the recipe and the data need to know of an objective."""

    title: str
    rows: Literal["documents", "pairs", "prompts", "labelled"] = "documents"
    keys: tuple[str, ...] = ()
    """A stage that does not list one of these refuses any value for it but the default."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """For keys that are left unset. They replace the defaults that the keys are declared with."""
    losses: tuple[str, ...] = ()
    """What `loss_type` may name."""
    scores_beforehand: bool = False
    """Whether the original model scores every row before training, which rules out a stream."""
    takes_images: bool = False


_WITH_REFERENCE = ("beta", "loss_type", "disable_dropout")
_SAMPLING = (
    *("max_completion_length", "temperature", "top_p", "top_k", "chat_template_kwargs"),
    *("log_completions", "num_completions_to_print"),
)
STAGES = {
    "sft": Stage("supervised fine-tuning", takes_images=True),
    "dpo": Stage(
        "preference tuning",
        rows="pairs",
        keys=(*_WITH_REFERENCE, "loss_weights", "label_smoothing"),
        losses=get_args(PairLoss),
        scores_beforehand=True,
    ),
    "grpo": Stage(
        "GRPO",
        rows="prompts",
        keys=(
            *_WITH_REFERENCE,
            *_SAMPLING,
            *("reward_funcs", "reward_weights", "scale_rewards", "num_generations", "num_generations_eval"),
            *("generation_batch_size", "steps_per_generation", "num_iterations"),
            *("epsilon", "epsilon_high", "mask_truncated_completions", "use_bias_correction_kl"),
        ),
        defaults={
            "router_aux_loss_coef": 0.0,
            "max_length": None,
            "beta": 0.0,
            "loss_type": "dapo",
            "disable_dropout": False,
            "max_completion_length": 512,
        },
        losses=get_args(ReplyLoss),
    ),
    "kto": Stage(
        "KTO",
        rows="labelled",
        keys=(*_WITH_REFERENCE, "desirable_weight", "undesirable_weight"),
        defaults={"loss_type": "kto", "train_sampling_strategy": "sequential"},
        losses=get_args(LabelLoss),
        scores_beforehand=True,
    ),
    "distill": Stage(
        "distillation",
        keys=(
            *("teacher_model_name_or_path", "teacher_model_revision", "teacher_load_in_4bit"),
            *("lmbda", "cross_entropy_weight"),
            *("beta", "disable_dropout", *_SAMPLING),
        ),
        defaults={"router_aux_loss_coef": 0.0, "beta": 0.0, "disable_dropout": False, "max_completion_length": 512},
    ),
}


def idle_keys(stage: str) -> list[str]:
    """The keys of other stages."""
    own = STAGES[stage].keys
    return list(dict.fromkeys(key for other in STAGES.values() for key in other.keys if key not in own))


def stage_for(key: str, settings: Mapping[str, Any]) -> str:
    """The stage that one of these settings is most likely meant for."""
    owners = [name for name, stage in STAGES.items() if key in stage.keys]
    if key == "loss_type":
        return next((name for name, stage in STAGES.items() if settings[key] in stage.losses), owners[0])
    # Several stages have keys such as beta, so the one that explains the most settings comes first.
    likeliest = max(STAGES, key=lambda name: sum(each in STAGES[name].keys for each in settings))
    return likeliest if likeliest in owners else owners[0]


def best_metric_by_default(stage: Any) -> str:
    """GRPO's loss stays near zero however much the model learns."""
    return "reward" if stage == "grpo" else "loss"
