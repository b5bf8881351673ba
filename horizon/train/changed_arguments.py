"""Which settings may change after a trainer is built. The others have shaped its data, its model or its plan."""

from typing import Any

from horizon.config import TrainingArguments
from horizon.config.stages import STAGES
from horizon.errors import UsageError
from horizon.train.setup import Setup

_READ_BY_EACH_RUN = frozenset(
    {
        *("max_steps", "num_train_epochs", "train_sampling_strategy", "dataloader_drop_last"),
        *("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"),
        *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
        *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
        *("beta", "loss_type", "loss_weights", "label_smoothing"),
        *("desirable_weight", "undesirable_weight", "cross_entropy_weight"),
        *("epsilon", "epsilon_high", "scale_rewards", "mask_truncated_completions", "use_bias_correction_kl"),
        *("temperature", "top_p", "top_k", "num_generations_eval", "log_completions", "num_completions_to_print"),
        *("generation_batch_size", "steps_per_generation", "num_iterations", "eval_max_new_tokens"),
        *("eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "evals_per_epoch", "saves_per_epoch"),
        *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "lora_merge"),
        *("save_strategy", "save_steps", "save_total_limit", "save_only_model"),
        *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
        *("logging_strategy", "logging_steps", "logging_first_step", "trace_path", "run_name", "disable_tqdm"),
    }
)


def check_changes(built: dict[str, Any], args: TrainingArguments, setup: Setup, *, loaded: bool) -> None:
    """Refuse a change that would apply only in part, or not at all. `built` is `model_dump()` from that time."""
    free = set(_READ_BY_EACH_RUN)
    if setup.plan.current.gradients != "ring":  # An update in backward cannot clip.
        free.add("max_grad_norm")
    drawn = args.eval_split or any(spec.weight % 1 for spec in args.datasets) or STAGES[args.stage].rows == "labelled"
    if not drawn:  # Otherwise the seed has chosen or ordered the rows already.
        free.add("data_seed")
        rounds_at_random = args.optim == "adamw_8bit" or not args.offload.master_weights
        if not (loaded and (args.use_peft or rounds_at_random or setup.source.is_random)):
            free.add("seed")
    if not built["beta"]:  # No reference was planned for.
        free.remove("beta")
    if not loaded:
        free.add("offload.synchronous")
    before, now = _flat(built), _flat(args.model_dump())
    if changed := [key for key in now if now[key] != before[key] and key not in free]:
        raise UsageError(
            f"{', '.join(changed)} cannot change after the Trainer is built: "
            f"set {'them' if changed[1:] else 'it'} in the TrainingArguments of a new Trainer"
        )
    if setup.data.train is not None and setup.data.eval is None and args.eval_strategy != "no":
        raise UsageError("eval_strategy is set, but there is no evaluation data: give eval_dataset to a new Trainer")


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    offload = {f"offload.{key}": value for key, value in settings["offload"].items()}
    return {key: value for key, value in settings.items() if key != "offload"} | offload
