"""TRL's trainers: their arguments, and the rest of what its scripts call, on `Trainer`."""

import functools
import inspect
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peft
import torch
import transformers
from transformers import PreTrainedModel, trainer_pt_utils

from horizon.checkpoint.source import Source
from horizon.compat import lora, rows
from horizon.compat.configs import DPOConfig, GRPOConfig, KTOConfig, SFTConfig
from horizon.compat.model_view import ModelView
from horizon.config import TrainingArguments
from horizon.config.arguments import hub_settings
from horizon.config.dataclass_arguments import quantisation_settings
from horizon.dp.launch import launched
from horizon.errors import UsageError
from horizon.model.saved_adapter import starting_adapter
from horizon.train.console import setup_logging
from horizon.train.given_arguments import GivenArguments
from horizon.train.hub import repository_name, write_model_card
from horizon.train.reply_metrics import reads_replies
from horizon.train.trainer import Trainer

logger = logging.getLogger(__name__)

_TRL_DEFAULTS = {"max_length": 1024, "assistant_only_loss": False}
"""For transformers' `TrainingArguments`, which has no such fields."""
_TRL_HOOKS = (
    *("_compute_loss", "_prepare_dataset", "compute_ref_log_probs", "concatenated_forward", "dpo_loss"),
    *("_calculate_rewards", "_generate_and_score_completions", "_generate_single_turn", "_tokenize_prompts"),
    *("_get_per_token_logps_and_entropies", "_compute_kl_logps"),
)
_CALLED_BY_THEIR_LOOP = ("evaluate", "log", "save_model")
"""Horizon's trainers have these too, but only for the script to call."""
_FIXED_MEMBERS = (
    "model",
    "train_dataset",
    "eval_dataset",
    "data_collator",
    "optimizer",
    "lr_scheduler",
    "reward_funcs",
    "reward_weights",
    "rollout_func",
    "compute_metrics",
)
"""transformers reads these when training starts, and Horizon when the trainer is built."""


class _ScriptTrainer(Trainer):
    """What TRL's trainers have in common, beyond Horizon's own."""

    log_metrics = trainer_pt_utils.log_metrics

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_MEMBERS and "_callbacks" in vars(self):
            raise UsageError(f"Setting trainer.{name} would have no effect: prepare it first, and build a new trainer")
        super().__setattr__(name, value)

    @functools.cached_property
    def model(self) -> ModelView:
        return ModelView(self)

    @property
    def accelerator(self) -> SimpleNamespace:
        """The parts of accelerate's that scripts use around a trainer."""
        ranks = self._ranks
        return SimpleNamespace(
            is_main_process=ranks.is_main,
            process_index=ranks.rank,
            num_processes=ranks.size,
            print=print if ranks.is_main else lambda *_, **__: None,
            wait_for_everyone=self._wait_for_everyone,
        )

    @property
    def hub_model_id(self) -> str:
        return repository_name(Path(self.args.output_dir), hub_settings(self.args))

    def is_world_process_zero(self) -> bool:
        return self._ranks.is_main

    def end(self) -> None:
        """transformers leaves its process group here. Horizon's ranks end with the trainer, which can still save."""

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        """Write `SPLIT_results.json` in `output_dir`, and add to `all_results.json`, as transformers does."""
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        trainer_pt_utils.save_metrics(self, split, metrics, combined)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Any = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md` in `output_dir`, unless one is there."""
        if self._ranks.is_main:
            base = self._setup.source.config.name_or_path
            write_model_card(Path(self.args.output_dir), base, model_name, dataset_name, tags)

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        """Also takes the arguments of `create_model_card`."""
        card = {key: options.pop(key) for key in ("model_name", "dataset_name", "tags") if key in options}
        self.create_model_card(**card)
        return super().push_to_hub(*arguments, **options)

    def _read_arguments(
        self, model: Any, args: Any, peft_config: Any, quantization_config: Any, settings: dict[str, Any]
    ) -> tuple[Source, Any, GivenArguments]:
        """The source, the model that it is made from, and the arguments."""
        setup_logging()
        _check_subclass(type(self))
        self._passed_model = weakref.ref(model) if isinstance(model, torch.nn.Module) else lambda: None
        self._trainable_as_passed = _trainable_names(model)
        if isinstance(model, peft.PeftModel):
            if peft_config is not None:
                raise UsageError("The model has an adapter already: remove peft_config, or merge that adapter first")
            self._first_adapter = tempfile.TemporaryDirectory(prefix="horizon-adapter-")
            model = lora.take_apart(model, Path(self._first_adapter.name))
            settings = settings | {"use_peft": True, "adapter_name_or_path": self._first_adapter.name}
        elif peft_config is not None:
            settings = settings | lora.lora_settings(peft_config)
        settings = settings | quantisation_settings(quantization_config)
        arguments = GivenArguments(args, model, _TRL_DEFAULTS if "stage" not in settings else {}, settings)
        source = Source(model, arguments.args, self.processing_class)
        averaged = _with_mean_router_loss(arguments.args, source.config)
        self._averages_router_loss, arguments.args = averaged is not arguments.args, averaged
        return source, model, arguments

    def _check_args(self) -> None:
        model = self._passed_model()
        if model is not None and (changed := sorted(_trainable_names(model) ^ self._trainable_as_passed)):
            raise UsageError(f"{changed[0]} was frozen or unfrozen after the trainer copied the model: do that before")
        key = "gradient_accumulation_steps"
        if self._averages_router_loss and getattr(self.args, key) != self._args_as_built[key]:
            raise UsageError(
                f"{key} cannot change after the trainer is built, since the router's loss was scaled by it: "
                "set it in the config of a new trainer"
            )
        super()._check_args()

    def _after_training(self) -> None:
        """TRL trains the very model that it is given, and scripts go on to use that."""
        model = self._passed_model()
        if model is not None and self.args.use_peft == isinstance(model, peft.PeftModel) and not self.args.added_tokens:
            lora.copy_weights(self._load().store, model)
            lora.add_stop_tokens(model, self._setup.data.stop_token_ids)
        else:
            self._warn_of_old_weights()

    def _wait_for_everyone(self) -> None:
        self._call_on_followers("_meet")
        self._meet()


class SFTTrainer(_ScriptTrainer):
    """TRL's `SFTTrainer`. docs/scripts.md says what differs."""

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: None = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[None, None] = (None, None),
        optimizer_cls_and_kwargs: None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict], str] | None = None,
    ) -> None:
        if compute_loss_func is not None:
            raise UsageError("compute_loss_func needs the whole logits: pass compute_loss to horizon.Trainer instead")
        _check_optimizers((*optimizers, optimizer_cls_and_kwargs))
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        args = SFTConfig(f"{_short_name(model)}-SFT") if args is None else args
        source, model, arguments = self._read_arguments(model, args, peft_config, quantization_config, {})

        def prepare(dataset: Any) -> Any:
            if rows.skips_preparation(args):
                return dataset
            if formatting_func is None:
                dataset = rows.with_text_first(dataset, arguments.args)
            else:
                dataset = rows.formatted(dataset, formatting_func, arguments.args)
            if data_collator is None:
                return dataset
            keep_columns = not getattr(args, "remove_unused_columns", True)
            return rows.tokenised(dataset, arguments.args, source, keep_columns=keep_columns)

        self._prepare = functools.partial(rows.for_each_set, prepare)
        given = {"train_dataset": self._prepare(train_dataset), "eval_dataset": self._prepare(eval_dataset)}
        given["data_collator"] = data_collator
        self._build(model, arguments, given, processing_class, callbacks, _if_for_replies(compute_metrics))

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        prepared = eval_dataset if isinstance(eval_dataset, str) else self._prepare(eval_dataset)
        return super().evaluate(prepared, metric_key_prefix)


class _PreferenceTrainer(_ScriptTrainer):
    """The arguments that TRL's DPO and KTO share."""

    _stage: str
    _config: type

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[None, None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        _check_optimizers(optimizers)
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        args = self._config(f"{_short_name(model)}-{self._stage.upper()}") if args is None else args
        source, model, arguments = self._read_arguments(
            model, args, peft_config, quantization_config, {"stage": self._stage}
        )
        if ref_model is not None and not _is_copy(ref_model, model, source, arguments.args):
            raise UsageError(
                "Horizon does not offer a reference other than the starting model, and ref_model differs from it: "
                "leave ref_model out"
            )
        given = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "data_collator": data_collator}
        self._build(model, arguments, given, processing_class, callbacks, _if_for_replies(compute_metrics))


class DPOTrainer(_PreferenceTrainer):
    """TRL's `DPOTrainer`. The reference is the starting model, so a `ref_model` must be a copy of that."""

    _stage, _config = "dpo", DPOConfig


class KTOTrainer(_PreferenceTrainer):
    """TRL's `KTOTrainer`, with the same reference as `DPOTrainer`. docs/kto.md says what differs."""

    _stage, _config = "kto", KTOConfig


class GRPOTrainer(_ScriptTrainer):
    """TRL's `GRPOTrainer`, and a `compute_metrics` for generated replies. docs/grpo.md says what differs."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[None, None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: None = None,
        rollout_func: Any = None,
        environment_factory: None = None,
        *,
        compute_metrics: Any = None,
    ) -> None:
        if reward_processing_classes is not None:
            raise UsageError("reward_processing_classes is for reward models, which Horizon does not offer: remove it")
        if tools or environment_factory is not None:
            name = "tools" if tools else "environment_factory"
            raise UsageError(f"Horizon does not offer {name}: run them in a rollout_func, and give an env_mask")
        _check_optimizers(optimizers)
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        args = GRPOConfig(f"{_short_name(model)}-GRPO") if args is None else args
        _, model, arguments = self._read_arguments(model, args, peft_config, quantization_config, {"stage": "grpo"})
        given = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        functions = {"reward_funcs": reward_funcs, "rollout_func": rollout_func}
        self._build(model, arguments, given, processing_class, callbacks, compute_metrics, **functions)


def _short_name(model: Any) -> str:
    return Path(model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")).name


def _trainable_names(model: Any) -> set[str]:
    parameters = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
    return {name for name, parameter in parameters if parameter.requires_grad}


def _check_subclass(kind: type) -> None:
    """Horizon's loop would never call a method that stands in for a part of transformers' or TRL's."""
    hooks = {name for name, _ in inspect.getmembers(transformers.Trainer, inspect.isfunction)}.union(_TRL_HOOKS)
    if unused := sorted(name for name in hooks if hasattr(kind, name) and not hasattr(SFTTrainer, name)):
        raise UsageError(
            f"{kind.__name__} overrides {unused[0]}, which Horizon never calls: use a callback, "
            "or pass compute_loss to horizon.Trainer"
        )
    for name in _CALLED_BY_THEIR_LOOP:
        if getattr(kind, name) not in (getattr(Trainer, name), getattr(SFTTrainer, name)):
            logger.warning("%s overrides %s, which Horizon's loop does not call: use a callback.", kind.__name__, name)


def _check_optimizers(optimizers: Iterable[Any]) -> None:
    if any(each is not None for each in optimizers):
        raise UsageError("Horizon does not offer an optimizer of your own: set optim and lr_scheduler_type instead")


def _if_for_replies(compute_metrics: Any) -> Any:
    if compute_metrics is None or reads_replies(compute_metrics):
        return compute_metrics
    logger.warning(
        "compute_metrics is not called, as no whole logits exist. The logs have the token accuracy, "
        "and a function of (completions, **kwargs) would get generated replies."
    )
    return None


def _with_mean_router_loss(args: TrainingArguments, config: Any) -> TrainingArguments:
    """TRL turns a router's loss on, and averages it over a step's micro-batches, where Horizon adds them up."""
    text = config.get_text_config()
    given = args.router_aux_loss_coef if "router_aux_loss_coef" in args.model_fields_set else None
    weight = getattr(text, "router_aux_loss_coef", 0) if given is None else given
    if not (weight and hasattr(text, "output_router_logits")):
        return args
    ranks = int(os.environ["WORLD_SIZE"]) if launched() else args.num_processes or 1
    return args.model_copy(update={"router_aux_loss_coef": weight / (args.gradient_accumulation_steps * ranks)})


def _is_copy(reference: Any, model: Any, source: Source, args: TrainingArguments) -> bool:
    """Two models in memory are compared whole. Files are sampled, which finds any difference that training makes."""
    if (adapter := starting_adapter(args)) and adapter.is_trained:
        return False
    if isinstance(reference, PreTrainedModel) and isinstance(model, PreTrainedModel):
        ours, theirs = model.state_dict(), reference.state_dict()
        return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key].to(ours[key])) for key in ours)
    return Source(reference, args).fingerprint == source.fingerprint
