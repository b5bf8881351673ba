"""Every setting of a run. Names and defaults are those of transformers, and of TRL where transformers has none."""

import json
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from horizon.config.chat_template import store_chat_template
from horizon.config.conflicts import find_conflicts
from horizon.config.datasets import as_dataset_list, translate_dataset
from horizon.config.notes import log_notes
from horizon.config.offload import Offload
from horizon.config.schema import (
    Integer,
    Location,
    Number,
    RecipeError,
    Settings,
    Text,
    as_bool,
    shown,
    split_commas,
)
from horizon.config.stages import STAGES, LabelLoss, PairLoss, ReplyLoss, best_metric_by_default
from horizon.config.translate import translate_keywords
from horizon.errors import UsageError

_PATTERN = re.compile(r"[\\()\[|*+?^$]")


def _whole_or_fraction(value: Any) -> Any:
    """Counts stay integers, so that they can index and print as the user wrote them."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (0 <= number < 1 or (number >= 1 and number.is_integer())):
        raise ValueError("expected a whole number, or a fraction between 0 and 1")
    return int(number) if number.is_integer() else number


CountOrFraction = Annotated[int | float, BeforeValidator(_whole_or_fraction)]


class DatasetSpec(Settings):
    """One entry of `datasets` or `eval_datasets`. A bare string stands for its path."""

    path: Location = Field(description="A file, a folder, a glob or a Hub id.")
    name: Text | None = Field(default=None, description="The subset of a Hub data set.")
    split: Text | None = Field(default=None, description="The split to read, such as `train` or `train[:10%]`.")
    data_files: Text | list[Text] | None = Field(default=None, description="The files to read under `path`.")
    columns: dict[str, str] = Field(default_factory=dict, description="Horizon's name for a column, mapped to yours.")
    format: Literal["messages", "prompt_completion", "alpaca", "sharegpt", "text", "tokens"] | None = Field(
        default=None, description="The shape of the rows. Unset, it is recognised from the columns."
    )
    weight: Number = Field(default=1.0, gt=0, description="Above 1 repeats the rows, and below 1 samples them.")
    max_rows: Integer | None = Field(default=None, gt=0, description="Read no more than this many rows.")

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**translate_dataset(values))


class TrainingArguments(Settings):
    """The settings of a run, from Python or from a recipe. docs/recipe.md lists them."""

    model_name_or_path: Location | None = Field(default=None, description="A Hub id or a model folder.")
    model_revision: Text | None = Field(default=None, description="The branch, tag or commit of a Hub model.")
    trust_remote_code: bool = Field(default=False, description="Run Python code that comes with the model.")
    stage: Literal["sft", "dpo", "grpo", "kto", "distill"] = Field(
        default="sft", description="What to learn from: replies, pairs, rewards, labelled replies or a teacher."
    )
    freeze_vision_tower: bool = Field(default=False, description="Leave the vision tower's weights as they are.")
    frozen_parameters: list[Text] = Field(
        default_factory=list,
        description="Leave the parameters that match these patterns, such as `*.mlp.*`, as they are.",
    )
    trainable_parameters: list[Text] = Field(
        default_factory=list,
        description="Train only the parameters whose names begin with a match of one of these regular expressions.",
    )
    trainable_layers: Integer = Field(
        default=0, description="Train only this many of the last layers, or of the first if it is negative."
    )
    use_peft: bool = Field(default=False, description="Train a LoRA adapter on the frozen model.")
    lora_r: Integer = Field(default=16, gt=0, description="The adapter's rank.")
    lora_alpha: Integer = Field(default=32, gt=0, description="The adapter's output is scaled by this over its rank.")
    lora_dropout: Number = Field(default=0.05, ge=0, lt=1, description="Dropout on the adapter's input.")
    lora_target_modules: list[Text] | None = Field(
        default=None, description="The projections to adapt, or `all-linear`. Unset, peft's choice for the model type."
    )
    lora_target_parameters: list[Text] = Field(
        default_factory=list, description="Fused expert weights to adapt, such as `mlp.experts.gate_up_proj`."
    )
    lora_modules_to_save: list[Text] = Field(
        default_factory=list, description="Modules that are trained whole, and saved with the adapter."
    )
    use_rslora: bool = Field(default=False, description="Scale the adapter by `lora_alpha` over the root of its rank.")
    adapter_name_or_path: Location | None = Field(
        default=None,
        description="A LoRA adapter to go on training. Its config gives the unset `lora_` keys.",
    )
    load_in_4bit: bool = Field(default=False, description="Under LoRA, keep the frozen base in NF4, as QLoRA does.")
    lora_merge: bool = Field(default=False, description="Save the final model with the adapter merged into it.")
    router_aux_loss_coef: Number | None = Field(
        default=None, ge=0, description="Weight of the experts' load-balancing loss. Unset, the model's own setting."
    )

    datasets: list[DatasetSpec] = Field(default_factory=list, description="The training data. Several sets are mixed.")
    eval_datasets: list[DatasetSpec] = Field(default_factory=list, description="The evaluation data.")
    eval_split: CountOrFraction | None = Field(
        default=None, description="Hold out this fraction, or this number, of the training rows for evaluation."
    )
    streaming: bool = Field(default=False, description="Read rows as they are needed, for data larger than memory.")
    dataset_dir: Location = Field(default="data", description="Where to look for LLaMA-Factory's `dataset_info.json`.")
    dataset_num_proc: Integer | None = Field(default=None, gt=0, description="Processes that tokenise.")
    dataset_text_field: Text = Field(default="text", description="The column that holds plain text.")
    max_length: Integer | None = Field(default=1024, gt=0, description="The most tokens in a row.")
    long_rows: Literal["truncate", "split", "drop"] = Field(
        default="truncate", description="A row over `max_length` is cut, split into several rows, or left out."
    )
    packing: bool = Field(default=False, description="Fill each sequence of `max_length` tokens with several rows.")
    assistant_only_loss: bool = Field(default=True, description="In chat rows, train on the assistant's tokens only.")
    completion_only_loss: bool | None = Field(
        default=None, description="In prompt and completion rows, train on the completion only. Unset means true."
    )
    last_reply_only: bool = Field(default=False, description="In chat rows, train on the last reply only.")
    chat_template_path: Location | None = Field(
        default=None, description="A Jinja file, or a model whose chat template replaces this model's."
    )
    allow_dropped_content: bool = Field(
        default=False, description="Train although the chat template leaves out part of a reply."
    )
    added_tokens: list[Text] = Field(
        default_factory=list, description="New tokens. The embedding and the head grow, and the new rows are trained."
    )
    eos_token: Text | None = Field(default=None, description="The token that ends a row. Unset, the tokenizer's.")
    pad_token: Text | None = Field(default=None, description="The token that pads a row. Unset, the tokenizer's.")
    train_sampling_strategy: Literal["random", "sequential"] = Field(
        default="random", description="Shuffle the rows each epoch, or keep their order."
    )
    dataloader_drop_last: bool = Field(default=False, description="Drop an epoch's last batch if it is not full.")

    beta: Number = Field(default=0.1, ge=0, description="Higher values keep the model nearer to the reference.")
    loss_type: PairLoss | ReplyLoss | LabelLoss | list[PairLoss] = Field(
        default="sigmoid",
        description="The loss of a pair, or several to add. GRPO has `dapo`, `grpo` and `dr_grpo`, "
        "and KTO has `kto` and `apo_zero_unpaired`.",
    )
    loss_weights: list[Number] | None = Field(default=None, description="The weight of each of those. Unset, 1.")
    label_smoothing: Number = Field(
        default=0.0,
        ge=0,
        lt=0.5,
        description="The share of preferences that `robust` or `sigmoid` takes to be reversed.",
    )
    disable_dropout: bool = Field(default=True, description="Train without dropout, as the reference ran.")

    reward_funcs: list[Text] = Field(
        default_factory=list,
        description="Functions that score replies, such as `rewards.correct`, imported from the working directory.",
    )
    reward_weights: list[Number] | None = Field(default=None, description="The weight of each of those. Unset, 1.")
    scale_rewards: Literal["group", "batch", "none"] = Field(
        default="group", description="Whose standard deviation of rewards the advantages are divided by."
    )
    num_generations: Integer = Field(default=8, ge=2, description="Replies to each prompt, which form its group.")
    num_generations_eval: Integer | None = Field(
        default=None, gt=0, description="The same in evaluation. Unset, `num_generations`."
    )
    max_completion_length: Integer | None = Field(default=None, gt=0, description="The most tokens in a reply.")
    temperature: Number = Field(default=1.0, gt=0, description="Divides the logits, in sampling and in the loss.")
    top_p: Number = Field(default=1.0, gt=0, le=1, description="Sample from the likeliest tokens with this total.")
    top_k: Integer = Field(default=0, ge=0, description="Sample from this many of the likeliest tokens; 0 is all.")
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="For the chat template, such as `{enable_thinking: false}`."
    )
    generation_batch_size: Integer | None = Field(
        default=None, gt=0, description="Replies that are sampled at once, on all ranks. Unset, those of one step."
    )
    steps_per_generation: Integer | None = Field(
        default=None, gt=0, description="The same, counted in micro-batches of one rank."
    )
    num_iterations: Integer = Field(default=1, gt=0, description="How many times each reply is trained on.")
    epsilon: Number = Field(default=0.2, ge=0, description="A token's probability ratio is clipped this far from 1.")
    epsilon_high: Number | None = Field(default=None, ge=0, description="The same above 1. Unset, `epsilon`.")
    mask_truncated_completions: bool = Field(
        default=False, description="Keep replies that were cut at `max_completion_length` out of the loss."
    )
    use_bias_correction_kl: bool = Field(default=True, description="Weight the KL term by the probability ratio.")
    log_completions: bool = Field(default=False, description="Show some replies with each log, and in the report.")
    num_completions_to_print: Integer | None = Field(default=None, gt=0, description="How many. Unset, 4.")

    desirable_weight: Number = Field(default=1.0, ge=0, description="The weight of a row whose label is true.")
    undesirable_weight: Number = Field(default=1.0, ge=0, description="The weight of a row whose label is false.")

    teacher_model_name_or_path: Location | None = Field(
        default=None, description="The teacher: a Hub id or a model folder, with the student's tokenizer."
    )
    teacher_model_revision: Text | None = Field(default=None, description="Its branch, tag or commit on the Hub.")
    teacher_load_in_4bit: bool = Field(default=False, description="Keep the teacher in NF4, quantised as it loads.")
    lmbda: Number = Field(default=0.0, ge=0, le=1, description="The share of steps on the student's own replies.")
    cross_entropy_weight: Number = Field(
        default=0.0, ge=0, description="Add this much of the cross-entropy, on steps that use the data's replies."
    )

    per_device_train_batch_size: Integer = Field(
        default=8, gt=0, description="Rows, pairs or replies in a micro-batch."
    )
    gradient_accumulation_steps: Integer = Field(default=1, gt=0, description="Micro-batches in a step.")
    num_train_epochs: Number = Field(default=3.0, ge=0, description="Passes over the data; may be a fraction.")
    max_steps: Integer = Field(default=-1, ge=-1, description="If positive, the run's steps, in place of epochs.")
    seed: Integer = Field(default=42, ge=0, lt=2**32, description="Seeds new weights, dropout and the data order.")
    data_seed: Integer | None = Field(default=None, ge=0, lt=2**32, description="Seeds the data order, if set.")

    optim: Literal["adamw", "adamw_torch", "adamw_torch_fused", "adamw_8bit"] = Field(
        default="adamw", description="AdamW on the CPU. `adamw_8bit` keeps its moments in 8 bits, the others in fp32."
    )
    learning_rate: Number = Field(default=5e-5, ge=0, description="The peak learning rate.")
    weight_decay: Number = Field(default=0.0, ge=0, description="Decoupled weight decay. Biases and norms get none.")
    adam_beta1: Number = Field(default=0.9, ge=0, lt=1, description="Decay of the first moment.")
    adam_beta2: Number = Field(default=0.999, ge=0, lt=1, description="Decay of the second moment.")
    adam_epsilon: Number = Field(default=1e-8, gt=0, description="Added to the update's denominator.")
    max_grad_norm: Number = Field(default=1.0, ge=0, description="Clip the global gradient norm to this; 0 does not.")
    lr_scheduler_type: str = Field(default="linear", description="One of transformers' learning-rate schedules.")
    lr_scheduler_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="The schedule's own arguments, such as `{min_lr_rate: 0.1}`."
    )
    warmup_steps: CountOrFraction = Field(default=0, description="Warm-up steps; below 1, a fraction of all steps.")

    bf16: bool | None = Field(default=None, description="Compute in bf16, or else in fp32. Unset, bf16 on a GPU.")
    use_cpu: bool = Field(default=False, description="Compute on the CPU even if there is a GPU.")
    full_determinism: bool = Field(default=False, description="Make GPU runs repeat bit for bit, at a cost in speed.")
    torch_compile: bool | None = Field(
        default=None, description="Compile fused kernels. Unset, on a GPU and if the run is long enough to repay it."
    )
    fp8: bool = Field(default=False, description="Run the blocks' matrix products in FP8: faster, and less exact.")
    num_processes: Integer | None = Field(
        default=None, gt=0, le=64, description="Data-parallel ranks on this host. Unset, one, or as many as torchrun's."
    )
    ddp_timeout: Number = Field(
        default=1800, ge=2, le=10**9, description="Seconds to wait for a hung rank. Loading and saving do not count."
    )
    offload: Offload = Field(default_factory=Offload, description="Memory budgets and placement.")

    eval_strategy: Literal["no", "steps", "epoch"] = Field(default="no", description="When to evaluate.")
    eval_steps: CountOrFraction | None = Field(
        default=None, description="Steps between evaluations; below 1, a fraction of all steps. Unset, `logging_steps`."
    )
    evals_per_epoch: Integer | None = Field(
        default=None, gt=0, description="Sets `eval_strategy` and `eval_steps`, if there is evaluation data."
    )
    eval_delay: Number = Field(default=0, ge=0, description="Steps or epochs to wait before the first evaluation.")
    eval_on_start: bool = Field(default=False, description="Evaluate before the first step.")
    per_device_eval_batch_size: Integer = Field(default=8, gt=0, description="Rows in an evaluation batch.")
    eval_max_new_tokens: Integer | None = Field(
        default=None,
        gt=0,
        description="The most tokens in a reply for `compute_metrics`. Unset, `max_completion_length`, or else 256.",
    )

    output_dir: Location = Field(
        default="trainer_output", description="The folder for checkpoints and the final model."
    )
    overwrite_output_dir: bool = Field(default=False, description="Replace an earlier run in `output_dir`.")
    resume_from_checkpoint: bool | Location | None = Field(
        default=None, description="A checkpoint folder, or true for the newest whole one in `output_dir`, if any."
    )
    save_strategy: Literal["no", "steps", "epoch", "best"] = Field(
        default="steps", description="When to write a checkpoint. `best` writes one at each new lowest evaluation loss."
    )
    save_steps: CountOrFraction = Field(
        default=500, description="Steps between checkpoints; below 1, a fraction of all steps."
    )
    saves_per_epoch: Integer | None = Field(default=None, gt=0, description="Sets `save_strategy` and `save_steps`.")
    save_total_limit: Integer | None = Field(default=None, gt=0, description="Keep only this many checkpoints.")
    save_only_model: bool = Field(default=False, description="Leave out the optimizer state, which resuming needs.")
    load_best_model_at_end: bool = Field(default=False, description="End on the checkpoint of lowest evaluation loss.")
    metric_for_best_model: Text | None = Field(
        default=None,
        description="What ranks checkpoints and stops a run early: `loss`, or `NAME_loss` for a named evaluation set. "
        "GRPO goes by `reward`.",
    )
    greater_is_better: bool | None = Field(default=None, description="False for a loss, and true for a reward.")

    logging_strategy: Literal["no", "steps", "epoch"] = Field(default="steps", description="When to log metrics.")
    logging_steps: CountOrFraction = Field(
        default=500, description="Steps between logs; below 1, a fraction of all steps."
    )
    logging_first_step: bool = Field(default=False, description="Also log the first step.")
    report_to: list[str] = Field(
        default_factory=list, description="transformers' reporting integrations, such as `tensorboard` or `wandb`."
    )
    trace_path: Text | None = Field(default=None, description="Write a Perfetto trace of every step to this file.")
    run_name: Text | None = Field(default=None, description="The run's name in those integrations.")
    disable_tqdm: bool | None = Field(default=None, description="Print plain lines in place of the progress bar.")

    # Not fields, since they say nothing about the training and the token must never be logged or saved.
    _hub_settings: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **values: Any) -> None:
        translation = translate_keywords(values, type(self).model_fields)
        if template := translation.values.pop("chat_template", None):
            translation.values["chat_template_path"] = store_chat_template(template)
        try:
            super().__init__(**translation.values)
        except RecipeError as error:
            translation.problems += error.args
        if translation.problems:
            raise RecipeError(*translation.problems)
        self._hub_settings = {key: value for key, value in values.items() if key.startswith("hub_")}
        log_notes(translation, self)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        return int(self.warmup_steps) if self.warmup_steps >= 1 else math.ceil(num_training_steps * self.warmup_steps)

    _list_datasets = field_validator("datasets", "eval_datasets", mode="before")(as_dataset_list)
    _list_names = field_validator("frozen_parameters", "lora_target_parameters", "lora_modules_to_save", mode="before")(
        split_commas
    )
    _list_rewards = field_validator("reward_funcs", mode="before")(split_commas)
    _read_bool = field_validator("resume_from_checkpoint", mode="before")(as_bool)

    @field_validator("lora_target_modules", mode="before")
    @classmethod
    def _list_targets(cls, value: Any) -> Any:
        # A regular expression stays whole, although it may hold a comma.
        return [value] if isinstance(value, str) and _PATTERN.search(value) else split_commas(value)

    @field_validator("trainable_parameters", mode="before")
    @classmethod
    def _list_expressions(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("loss_type", mode="before")
    @classmethod
    def _only_entry(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _name_scale(cls, value: Any) -> Any:
        value = as_bool(value)
        return ("group" if value else "none") if isinstance(value, bool) else value

    @field_validator("top_k", mode="before")
    @classmethod
    def _unset_is_zero(cls, value: Any) -> Any:
        return 0 if value is None else value

    @field_validator("metric_for_best_model")
    @classmethod
    def _only_losses_and_rewards(cls, name: str | None) -> str | None:
        if name is not None and not f"_{name}".endswith(("_loss", "_reward")):
            raise ValueError(
                "expected 'loss' or 'eval_loss', with the name of any named evaluation set before 'loss', "
                "or the same with 'reward' under stage: grpo"
            )
        return name

    @field_validator("eval_strategy", "logging_strategy", "save_strategy", mode="before")
    @classmethod
    def _false_is_no(cls, value: Any) -> Any:
        # A YAML 1.1 tool that reads `no` and writes it back gives `false`.
        return "no" if value is False else value

    @field_validator("eval_split", "save_total_limit", mode="before")
    @classmethod
    def _zero_is_unset(cls, value: Any) -> Any:
        return None if value == 0 else value

    @field_validator("lr_scheduler_kwargs", "chat_template_kwargs", "offload", mode="before")
    @classmethod
    def _read_mapping(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("{"):
            return json.loads(value)
        return {} if value is None else value

    @field_validator("report_to", mode="before")
    @classmethod
    def _list_integrations(cls, value: Any) -> Any:
        return [] if value in (None, "none", ["none"]) else split_commas(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        # Writing to __dict__ fills in a default without validating again.
        own_defaults = STAGES[self.stage].defaults
        for key in {key for stage in STAGES.values() for key in stage.defaults} - self.model_fields_set:
            self.__dict__[key] = own_defaults.get(key, type(self).model_fields[key].default)
        if self.router_aux_loss_coef is None:  # A recipe that is written out leaves a blank key unset.
            self.__dict__["router_aux_loss_coef"] = own_defaults.get("router_aux_loss_coef")
        if self.eval_strategy == "steps" and not self.eval_steps:
            self.__dict__["eval_steps"] = self.logging_steps
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.__dict__["metric_for_best_model"] = best_metric_by_default(self.stage)
        unset = self.greater_is_better is None or "greater_is_better" not in self.model_fields_set
        if self.metric_for_best_model is not None and unset:
            self.__dict__["greater_is_better"] = self.metric_for_best_model.endswith("reward")

        if conflicts := list(find_conflicts(self)):
            raise RecipeError(*conflicts)
        return self


class CommandSettings(Settings):
    """The keys of a recipe that the `horizon` command acts on. A script does the same in its own code."""

    early_stopping_patience: Integer | None = Field(
        default=None, gt=0, description="Stop after this many evaluations in a row that are no better."
    )
    env: dict[str, str] = Field(
        default_factory=dict,
        description="Variables for the integrations of `report_to`, such as `{WANDB_PROJECT: tuning}`.",
    )

    @field_validator("env")
    @classmethod
    def _only_trackers(cls, variables: dict[str, str]) -> dict[str, str]:
        # A recipe from elsewhere must not be able to set LD_PRELOAD or PYTHONPATH.
        for name, value in variables.items():
            if not re.fullmatch(r"(WANDB|MLFLOW|COMET|SWANLAB|TRACKIO|TENSORBOARD)_\w+", name) or "\0" in value:
                raise UsageError(f"{shown(name)} is not a tracker's variable. Set it in the shell.")
        return variables


def documents_per_row(args: TrainingArguments) -> int:
    """A preference pair is one row of two documents."""
    return 2 if STAGES[args.stage].rows == "pairs" else 1


def sampled_share(args: TrainingArguments) -> float:
    """The share of steps that begin by generating, which waits for the whole of the last update."""
    return 1.0 if STAGES[args.stage].rows == "prompts" else args.lmbda


def teacher_arguments(args: TrainingArguments) -> TrainingArguments:
    """The run's settings without those that are about the student alone."""
    plain = TrainingArguments.model_construct()
    shared = "trust_remote_code", "seed", "bf16", "use_cpu", "full_determinism", "max_length", "packing"
    sizes = "per_device_train_batch_size", "gradient_accumulation_steps"
    own: dict[str, Any] = {
        "model_revision": args.teacher_model_revision,
        "load_in_4bit": args.teacher_load_in_4bit,
        "router_aux_loss_coef": 0.0,
        "torch_compile": False,
    }
    own["offload"] = args.offload.model_copy(update={"activations": "auto", "master_weights": True})
    return plain.model_copy(update={key: getattr(args, key) for key in (*shared, *sizes)} | own)


def packed_length(args: TrainingArguments) -> int | None:
    """The tokens of a packed sequence, if a batch size counts those. It counts pairs even with `packing`."""
    return args.max_length if args.packing and documents_per_row(args) == 1 else None


def disables_dropout(args: TrainingArguments) -> bool:
    return args.stage != "sft" and args.disable_dropout


def best_metric_name(args: TrainingArguments) -> str | None:
    name = args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


def settle_intervals(args: TrainingArguments, steps_per_epoch: int | None) -> None:
    """Turn counts for each epoch into steps. A stream's run counts as one epoch."""
    for job, count in (("eval", args.evals_per_epoch), ("save", args.saves_per_epoch)):
        if count:
            args.__dict__[f"{job}_steps"] = math.ceil((steps_per_epoch or args.max_steps) / count)


def hub_settings(args: TrainingArguments) -> dict[str, Any]:
    """The `hub_` arguments that were given in Python, for `Trainer.push_to_hub`."""
    return args._hub_settings


def lora_target_pattern(args: TrainingArguments) -> str | None:
    """The regular expression that `lora_target_modules` holds in place of names, if it does."""
    targets = args.lora_target_modules or []
    return targets[0] if len(targets) == 1 and _PATTERN.search(targets[0]) else None
