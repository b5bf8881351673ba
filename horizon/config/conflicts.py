"""Settings that are each valid, but cannot hold together."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from horizon.config.pair_losses import loss_names, smoothed_loss
from horizon.config.schedules import check_schedule
from horizon.config.schema import shown
from horizon.config.stages import STAGES, LabelLoss, ReplyLoss, best_metric_by_default, idle_keys, stage_for
from horizon.errors import UsageError

if TYPE_CHECKING:
    from horizon.config.arguments import TrainingArguments


def find_conflicts(args: "TrainingArguments") -> Iterator[str]:
    for job in ("logging", "eval", "save"):
        if getattr(args, f"{job}_strategy") == "steps" and not getattr(args, f"{job}_steps"):
            yield f"{job}_steps is 0. Give a positive number, or set {job}_strategy: no."
    try:
        check_schedule(args.lr_scheduler_type, args.lr_scheduler_kwargs, args.learning_rate)
    except UsageError as error:
        yield str(error)
    if args.eval_split and args.eval_datasets:
        yield "eval_split and eval_datasets both give the evaluation data. Keep one."
    if args.adapter_name_or_path and not args.use_peft:
        yield "adapter_name_or_path needs LoRA. To tune all weights from there, run `horizon merge` first."
    if args.load_in_4bit and not args.use_peft:
        yield "load_in_4bit needs LoRA, since quantised weights cannot train. Set use_peft: true, or remove it."
    if args.packing and args.max_length is None:
        yield "packing needs a length to fill. Set max_length."
    if args.load_best_model_at_end or args.save_strategy == "best":
        yield from _best_model_conflicts(args)
    by_reward = (args.metric_for_best_model or best_metric_by_default(args.stage)).endswith("reward")
    if by_reward and args.stage != "grpo":
        yield "metric_for_best_model names a reward, which only stage: grpo has. Set it to loss."
    elif args.greater_is_better not in (None, by_reward):
        better = "a higher reward" if by_reward else "a lower loss"
        yield f"greater_is_better cannot be {args.greater_is_better}: {better} is better. Remove it."
    yield from _trainable_conflicts(args)
    yield from _stage_conflicts(args)


def _trainable_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if args.use_peft and (args.trainable_parameters or args.trainable_layers):
        yield "trainable_parameters and trainable_layers are for full tuning. With LoRA, use lora_modules_to_save."
    for pattern in args.trainable_parameters:
        try:
            re.compile(pattern)
        except re.error as error:
            yield f"trainable_parameters has {shown(pattern)}, which is no regular expression: {error}."


def _stage_conflicts(args: "TrainingArguments") -> Iterator[str]:
    misplaced = {
        key: value
        for key in idle_keys(args.stage)
        if (value := getattr(args, key)) != type(args).model_fields[key].get_default(call_default_factory=True)
    }
    for key in misplaced:
        owner = stage_for(key, misplaced)
        yield f"{key} is a setting of {STAGES[owner].title}. Set stage: {owner}, or remove it."
    own = {
        "dpo": _dpo_conflicts,
        "grpo": _grpo_conflicts,
        "kto": _kto_conflicts,
        "distill": _distill_conflicts,
    }
    yield from own[args.stage](args) if args.stage in own else ()


def _grpo_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if args.loss_type not in get_args(ReplyLoss):
        yield f"loss_type cannot be {shown(args.loss_type)} under stage: grpo. Choose dapo, grpo or dr_grpo."
    if args.max_completion_length is None:
        yield "stage: grpo needs a limit on a reply's length. Set max_completion_length."
    elif args.max_length is not None and args.max_length <= args.max_completion_length:
        yield "max_length counts a prompt and its reply. Raise it above max_completion_length, or remove it."
    if args.packing or args.last_reply_only or _trains_on_prompts(args):
        yield (
            "stage: grpo trains on the sampled replies alone. "
            "Remove packing, last_reply_only, assistant_only_loss and completion_only_loss."
        )
    if any(spec.format for spec in (*args.datasets, *args.eval_datasets)):
        yield "stage: grpo reads each row's prompt. Remove the data set's format."


def _dpo_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if not args.beta:
        yield "beta cannot be 0 under stage: dpo, whose loss it scales. Give a positive number."
    if not (names := loss_names(args)):
        yield "loss_type is empty. Name a loss, or remove it."
    elif (owner := stage_for("loss_type", {"loss_type": args.loss_type})) != "dpo":
        yield f"loss_type: {args.loss_type} is a loss of {STAGES[owner].title}. Set stage: {owner}, or remove it."
    elif args.loss_weights is not None and len(args.loss_weights) != len(names):
        yield f"loss_weights has {len(args.loss_weights)} entries, and loss_type {len(names)}. Give one for each."
    elif args.label_smoothing and smoothed_loss(args) is None:
        yield f"label_smoothing has no meaning with loss_type: {args.loss_type}. Remove one."
    elif _trains_on_prompts(args):
        yield "stage: dpo scores only the replies. Remove assistant_only_loss and completion_only_loss."
    elif any(spec.format for spec in (*args.datasets, *args.eval_datasets)):
        yield "stage: dpo reads prompt, chosen and rejected. Remove the data set's format."


def _kto_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if not args.beta:
        yield "beta cannot be 0 under stage: kto, whose loss it scales. Give a positive number."
    if args.loss_type not in get_args(LabelLoss):
        yield f"loss_type cannot be {shown(args.loss_type)} under stage: kto. Choose kto or apo_zero_unpaired."
    if args.loss_type == "kto" and args.per_device_train_batch_size < 2:
        yield "KTO's baseline swaps replies within a micro-batch. Set per_device_train_batch_size to 2 or more."
    if args.loss_type == "kto" and args.train_sampling_strategy != "sequential":
        yield (
            "KTO's baseline needs the same micro-batches in every epoch, so the rows are shuffled only once. "
            "Remove train_sampling_strategy."
        )
    if args.packing or args.last_reply_only or _trains_on_prompts(args):
        yield (
            "stage: kto scores each row's reply alone. "
            "Remove packing, last_reply_only, assistant_only_loss and completion_only_loss."
        )


def _distill_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if args.beta > 1:
        yield "beta cannot be above 1 under stage: distill. 0 is KL(teacher, student), and 1 the reverse."
    if args.lmbda and args.max_completion_length is None:
        yield "lmbda needs a limit on a reply's length. Set max_completion_length."
    if args.lmbda and (args.packing or _trains_on_prompts(args)):
        yield (
            "lmbda samples a reply to each row's prompt. "
            "Remove packing, assistant_only_loss and completion_only_loss, or set lmbda: 0."
        )
    if args.lmbda == 1 and args.cross_entropy_weight:
        yield "cross_entropy_weight is for the data's replies, and lmbda: 1 trains on none. Remove one."


def _trains_on_prompts(args: "TrainingArguments") -> bool:
    return not args.assistant_only_loss or args.completion_only_loss is False


def _best_model_conflicts(args: "TrainingArguments") -> Iterator[str]:
    if args.eval_strategy == "no":
        yield "The best model is found by evaluating. Set eval_strategy to steps or epoch."
    elif args.save_strategy not in ("best", args.eval_strategy):
        yield (f"load_best_model_at_end needs evaluated checkpoints. Set save_strategy: {args.eval_strategy}.")
    elif args.save_strategy == "steps" and args.eval_steps and not (args.evals_per_epoch or args.saves_per_epoch):
        multiple = args.save_steps / args.eval_steps
        if (args.save_steps < 1) != (args.eval_steps < 1) or not math.isclose(multiple, round(multiple)):
            yield (
                "load_best_model_at_end needs evaluated checkpoints. "
                f"Make save_steps ({args.save_steps}) a multiple of eval_steps ({args.eval_steps})."
            )
