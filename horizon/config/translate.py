"""Turns other trainers' keys into Horizon's. Each is translated, dropped with a note, or refused.

Note [Whose defaults]
The basic keys of foreign.py are spellings that any recipe may use, so they bring no defaults: a recipe of only those
takes Horizon's, and is told where its tool's differ. A recipe that turns on any key of tools/ can only mean what its
tool would make of it, so it takes all of that tool's defaults.
"""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from horizon.config import foreign
from horizon.config.datasets import gather_datasets, translate_dataset
from horizon.config.schema import as_bool, as_number, shown, split_commas, unknown_key
from horizon.config.stages import STAGES, ReplyLoss, best_metric_by_default
from horizon.config.tools import AXOLOTL, LLAMA_FACTORY, TOOLS, llama_factory, shared
from horizon.config.tools.axolotl_datasets import read_entry
from horizon.config.tools.axolotl_prompts import write_prompt
from horizon.config.tools.sampling import settle_sampling_keys
from horizon.config.translation import Tool, Translation, by_key, is_blank, written
from horizon.errors import UsageError

_MODEL_ARGUMENTS = {
    "revision": "model_revision",
    **{key: key for key in ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache")},
    "device_map": "device_map",
}
# Axolotl's recipes list these with no value. A blank learning rate, by contrast, is a mistake.
_BLANK_IS_DEFAULT = (
    *("max_steps", "warmup_steps", "weight_decay", "packing", "trust_remote_code", "per_device_eval_batch_size"),
    *("logging_steps", "eval_strategy", "save_strategy", "save_steps", "use_peft", *foreign.LORA_KEYS),
    *("seed", "optim", "lr_scheduler_type", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "streaming"),
    *("num_train_epochs", "gradient_accumulation_steps", "env", "early_stopping_patience"),
    *("added_tokens", "last_reply_only", "load_in_4bit"),
)
# Translations compute with these before they are validated.
_NUMBERS = (
    *("lora_r", "lora_rank", "per_device_train_batch_size", "gradient_accumulation_steps", "batch_size", "max_steps"),
    *("num_train_epochs", "warmup_steps", "evals_per_epoch", "saves_per_epoch", "eval_steps", "save_steps"),
    *("router_aux_loss_coef", "freeze_trainable_layers"),
)
# The keys of CommandSettings, and what a script does in their place.
_COMMAND_KEYS = {
    "early_stopping_patience": "From Python, pass transformers' EarlyStoppingCallback to the Trainer instead",
    "env": "From Python, set the tracker's variables, such as WANDB_PROJECT, in os.environ instead",
}
# Horizon has these of the tools' keys under the same names. They are not basic keys: see Note [Whose defaults].
_SHARED_KEYS = (
    *("adapter_name_or_path", "lora_modules_to_save", "lora_target_parameters", "loss_weights", "use_rslora"),
    "eval_max_new_tokens",
)
_BASIC_LOSSES = ("sigmoid", "ipo", "hinge", "kto", "apo_zero_unpaired")
_NATIVE_OPTIMIZERS = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_8bit")
# Defaults that change the trained weights. A recipe that keeps Horizon's is told of these alone.
_DECISIVE = (
    *("max_length", "long_rows", "per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type"),
    *("warmup_steps", "learning_rate", "assistant_only_loss", "beta", "lmbda"),
)

_RENAMED = {key: target for tool in TOOLS for key, target in tool.renamed.items()}
_CONVERTED = {key: conversion for tool in TOOLS for key, conversion in tool.converted.items()}
_DROPPED = {key for tool in TOOLS for key in by_key(tool.dropped)}
_DIFFERS = {key: text for tool in TOOLS for key, text in by_key(tool.differs).items()}
_REFUSED = {key: method for tool in TOOLS for key, method in by_key(tool.refused).items()}
_OFF = {key: values for tool in TOOLS for key, values in tool.off.items()}
_TOOL_KEYS = {*_RENAMED, *_CONVERTED, *_DROPPED, *_DIFFERS, *_REFUSED}


def known_keys(fields: Collection[str]) -> set[str]:
    return {*fields, *foreign.RENAMED, *foreign.CONVERTED, *foreign.HARMLESS, *_TOOL_KEYS, *_COMMAND_KEYS}


def identify(keys: Collection[str]) -> Tool | None:
    """The trainer that a recipe with these keys was written for, or None for Horizon."""
    return next((tool for tool in TOOLS if any(key in keys for key in tool.markers.split())), None)


def _expand_key(spelling: str, value: Any) -> dict[str, Any]:
    """Horizon's keys and values for one key, which may be another trainer's."""
    if foreign.RENAMED.get(spelling, spelling) in _NUMBERS:
        value = as_number(value)
    if spelling == "model_init_kwargs":
        if not isinstance(value, dict | None) or any(key not in _MODEL_ARGUMENTS for key in value or ()):
            raise UsageError(f"{spelling} cannot be {shown(value)}: it may hold only {', '.join(_MODEL_ARGUMENTS)}.")
        return {_MODEL_ARGUMENTS[key]: inner for key, inner in (value or {}).items()}
    if spelling == "special_tokens":
        if not isinstance(value, dict | None):
            raise UsageError(f"{spelling} cannot be {shown(value)}: expected a mapping, such as {{pad_token: <pad>}}.")
        others = dict(value or {})
        return {key: others.pop(key) for key in ("eos_token", "pad_token") if key in others} | {spelling: others}
    if spelling in ("train_on_inputs", "train_on_prompt"):
        if not isinstance(as_bool(value), bool | None):
            raise UsageError(f"{spelling} cannot be {shown(value)}: expected true or false.")
        return dict.fromkeys(("assistant_only_loss", "completion_only_loss"), not as_bool(value))
    if spelling == "warmup_ratio" and value is not None and not (isinstance(value, int | float) and 0 <= value < 1):
        raise UsageError(f"warmup_ratio cannot be {shown(value)}: expected a fraction below 1, such as 0.03.")
    if spelling in ("dataset", "eval_dataset"):
        value = split_commas(value)
    # Recipes often give both spellings of these, with one left off.
    if spelling in ("warmup_ratio", "warmup_steps", "neat_packing", "auto_resume_from_checkpoints") and value == 0:
        value = None
    # TRL's names for the cross-entropy, which is what stage: sft computes.
    if spelling == "loss_type" and value in (None, "nll", "chunked_nll"):
        return {}
    if spelling in ("bf16", "torch_compile") and value == "auto":
        value = None
    return {foreign.RENAMED.get(spelling, spelling): value}


def normalise_keys(values: dict[str, Any], translation: Translation) -> dict[str, Any]:
    """Give each setting one name, so that an override meets the recipe's value under any spelling."""
    result: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for spelling, given in values.items():
        try:
            expanded = _expand_key(spelling, given)
        except UsageError as error:
            translation.problems.append(str(error))
            continue
        for key, value in expanded.items():
            if key != spelling and value is not None:
                translation.renamed.append(f"{spelling} -> {key}")
            if result.get(key) is None:
                result[key], spelled[key] = value, spelling
            elif value is not None and value != result[key]:
                both = f"{shown(result[key])} and {shown(value)}"
                translation.problems.append(f"{spelled[key]} and {spelling} both set {key}, to {both}. Keep one.")
    # Axolotl warms up by default, so a 0 must not stay the blank that it became.
    warmups = [as_number(values.get(key)) for key in ("warmup_ratio", "warmup_steps")]
    if result.get("warmup_steps") is None and 0 in warmups:
        result["warmup_steps"] = 0
    return result


def translate_keywords(given: dict[str, Any], fields: Mapping[str, Any]) -> Translation:
    """Translate the arguments of a call in Python."""
    translation = Translation(tool=identify(given))
    translation.values = normalise_keys(given, translation)
    translate(translation, fields)
    for key, instead in _COMMAND_KEYS.items():
        if value := translation.values.pop(key, None):
            translation.problems.append(f"{written(key, value)} is not supported here. {instead}.")
    return translation


def translate(translation: Translation, fields: Mapping[str, Any]) -> None:
    """Leave only Horizon's keys in `translation.values`, whose spellings have been normalised."""
    values, known = translation.values, known_keys(fields)
    for key, value in list(values.items()):
        if key not in known:
            translation.problems.append(unknown_key(key, known))
        blank = (value is None and key in _BLANK_IS_DEFAULT) or (
            key == "early_stopping_patience" and not as_bool(value)
        )
        if key not in known or blank:
            del values[key]
    _read_sampling(translation)
    settle_sampling_keys(translation)
    lora_is_off = _settle_lora(translation)
    _drop_harmless(translation, foreign.HARMLESS.union(foreign.ADAPTER_SETTINGS if lora_is_off else ()))
    full = values.get("finetuning_type") == "full"
    for key in {*_TOOL_KEYS, *_SHARED_KEYS}.intersection(values):
        if is_blank(values[key]) or as_bool(values[key]) in _OFF.get(key, (False,)):
            del values[key]
    translation.takes_tool_defaults |= not {*_TOOL_KEYS, *_SHARED_KEYS, *_COMMAND_KEYS}.isdisjoint(values)
    # A shared key too, but one whose false must stay, to overrule `adapter: qlora`.
    translation.takes_tool_defaults |= translation.is_on("load_in_4bit")
    _read_optimizer(translation)
    _read_stage(translation)
    if translation.tool is LLAMA_FACTORY:
        llama_factory.drop_idle_keys(translation)
        if not full:
            llama_factory.settle_default_lora(translation)
    _apply_tables(translation)
    _read_loss(translation)
    _read_datasets(translation)
    _apply_defaults(translation, fields)
    _drop_unused_lora(translation, fields, lora_is_off)
    _spread_over_epochs(translation, "save", wanted=True)
    _spread_over_epochs(translation, "eval", wanted=bool(values["eval_datasets"] or values.get("eval_split")))
    if values.get("chat_template") and values.get("chat_template_path"):
        translation.problems.append("chat_template and chat_template_path both give a template. Keep one.")
    if values.get("early_stopping_patience"):
        values["metric_for_best_model"] = values.get("metric_for_best_model") or best_metric_by_default(
            values.get("stage")
        )


def _settle_lora(translation: Translation) -> bool:
    """Whether the recipe turns LoRA off, as opposed to not naming it."""
    values = translation.values
    if values.get("adapter_name_or_path"):
        values.setdefault("use_peft", values.get("finetuning_type") != "full")
    if "use_peft" in values:
        return as_bool(values["use_peft"]) is False or values.get("finetuning_type") == "full"
    return values.get("finetuning_type") == "full" or (translation.tool is AXOLOTL and not values.get("adapter"))


def _drop_harmless(translation: Translation, harmless: Collection[str]) -> None:
    values = translation.values
    for key in ("dtype", "torch_dtype"):
        dtype = str(values.get(key)).removeprefix("torch.")
        if dtype == "float16":
            translation.differ(f"{key}: Horizon has no float16, and computes in bf16 on a GPU. bf16: false gives fp32.")
        elif dtype not in ("None", "auto", "bfloat16", "float32"):
            translation.expect(key, dtype, "bfloat16 or float32")
    if translation.is_on("shuffle_dataset") and values.get("train_sampling_strategy") == "sequential":
        translation.problems.append("shuffle_dataset contradicts train_sampling_strategy: sequential. Remove one.")
    if as_bool(values.pop("push_to_hub", None)):
        translation.differ("push_to_hub: Horizon uploads nothing by itself. Run `hf upload` on output_dir afterwards.")
    translation.dropped += [key for key in list(values) if key in harmless and values.pop(key) is not None]


def _read_optimizer(translation: Translation) -> None:
    name = translation.values.get("optim")
    if not isinstance(name, str) or name in _NATIVE_OPTIMIZERS:
        return
    translation.takes_tool_defaults = True
    if name in shared.NEAR_8BIT:
        translation.values["optim"] = "adamw_8bit"
        translation.differ(f"The optimizer {name} becomes adamw_8bit, which rounds its moments to 8-bit integers.")
    elif same := by_key(shared.OPTIMIZERS).get(name):
        translation.values["optim"] = same
        translation.renamed.append(f"{name} -> {same}")
    else:
        del translation.values["optim"]
        translation.refuse("optim", name, "this optimizer", "It expected 'adamw' or 'adamw_8bit'")


def _read_stage(translation: Translation) -> None:
    stage = translation.values.get("stage")
    if stage == "pt":
        llama_factory.pretrain(translation)
    elif isinstance(stage, str) and stage in llama_factory.STAGES:
        del translation.values["stage"]
        translation.refuse("stage", stage, llama_factory.STAGES[stage], f"Its stages are {', '.join(STAGES)}")


def _read_loss(translation: Translation) -> None:
    if not isinstance(loss := translation.values.get("loss_type"), str | list):
        return
    if loss in get_args(ReplyLoss):
        return
    stage = translation.values.get("stage")
    stage = stage if stage in ("grpo", "kto") else "dpo"
    method, known = stage.upper(), STAGES[stage].losses
    names = loss if isinstance(loss, list) else [loss]
    translation.takes_tool_defaults |= len(names) > 1 or any(name not in _BASIC_LOSSES for name in names)
    if any(name not in known for name in names):
        del translation.values["loss_type"]
        translation.values.pop("loss_weights", None)
        translation.refuse("loss_type", loss, "this loss", f"Its {method} losses are {', '.join(known)}")


def _read_sampling(translation: Translation) -> None:
    if translation.values.get("train_sampling_strategy") == "group_by_length":
        del translation.values["train_sampling_strategy"]
        translation.values["group_by_length"] = True


def _apply_tables(translation: Translation) -> None:
    values = translation.values
    for key, target in _RENAMED.items():
        if key in values:
            translation.put(target, values.pop(key), key)
    # A template's name leaves first, so that the text that another key gives can take its place.
    if "chat_template" in values and not shared.is_jinja(values["chat_template"]):
        shared.read_chat_template(translation, "chat_template", values.pop("chat_template"))
    for key, conversion in _CONVERTED.items():
        if key in values:
            conversion.apply(translation, key, values.pop(key))
    for key in list(values):
        if key in _DROPPED:
            del values[key]
            translation.dropped.append(key)
        elif key in _DIFFERS:
            # The value is left out, as it may be a secret.
            del values[key]
            translation.differ(f"{key}: {_DIFFERS[key]}.")
        elif key in _REFUSED:
            translation.refuse(key, values.pop(key), _REFUSED[key])


def _read_datasets(translation: Translation) -> None:
    gather_datasets(translation)
    values = translation.values
    originals = [*values["datasets"], *values["eval_datasets"]]
    for key in ("datasets", "eval_datasets"):
        entries = values[key]
        for index, given in enumerate(entries):
            try:
                entries[index] = translate_dataset(read_entry(translation, given, f"{key}.{index}"))
            except UsageError as error:
                translation.problems.append(f"{key}.{index}: {error}")
                entries[index] = {"path": given.get("path")}
    write_prompt(translation, originals, [*values["datasets"], *values["eval_datasets"]])


def _apply_defaults(translation: Translation, fields: Mapping[str, Any]) -> None:
    """See Note [Whose defaults]."""
    if (tool := translation.tool) is None:
        return
    unset = {key: value for key, value in tool.defaults(translation).items() if key not in translation.values}
    if translation.takes_tool_defaults:
        for key, value in unset.items():
            translation.default(key, value)
    elif other := [written(key, unset[key]) for key in _DECISIVE if key in unset and unset[key] != fields[key].default]:
        translation.differ(f"Unset keys take Horizon's defaults. For those of {tool.name}, add {', '.join(other)}.")


def _drop_unused_lora(translation: Translation, fields: Mapping[str, Any], turned_off: bool) -> None:
    if translation.is_on("use_peft"):
        return
    values = translation.values
    given = {key: values.pop(key) for key in foreign.LORA_KEYS if key in values}
    refused = any(problem.startswith(("adapter", "finetuning_type")) for problem in translation.problems)
    if given and "use_peft" not in values and not turned_off and not refused:
        first = next(iter(given))
        translation.problems.append(f"{first} is a setting of LoRA, which is off. Set use_peft to true or false.")
    if given and "use_peft" not in values and translation.tool is AXOLOTL:
        translation.differ(f"{next(iter(given))} is set, but no adapter, so all weights train. Add adapter: lora.")
    translation.dropped += [key for key, value in given.items() if value != fields[key].default]


def _spread_over_epochs(translation: Translation, job: str, wanted: bool) -> None:
    """Turn Axolotl's `saves_per_epoch` or `evals_per_epoch` into a strategy and an interval."""
    values, key = translation.values, f"{job}s_per_epoch"
    count, epochs = values.pop(key, None), values.get("num_train_epochs", 3)
    if not count or not wanted:
        return
    if not isinstance(count, int) or not 0 < count < 2**32:
        translation.expect(key, count, "a whole number")
    elif values.get(f"{job}_steps"):
        translation.problems.append(f"{key} and {job}_steps both set an interval. Keep one.")
    elif count > 1 and values.get("max_steps", -1) not in (-1, 0):
        # The run is then no known number of epochs, so the interval has to wait for the data.
        values.setdefault(f"{job}_strategy", "steps")
        values[key] = count
    elif count == 1 or not isinstance(epochs, int | float) or not 1 < count * epochs < 2**64:
        values.setdefault(f"{job}_strategy", "epoch")
        translation.renamed.append(f"{key} -> {job}_strategy")
    else:
        values.setdefault(f"{job}_strategy", "steps")
        values[f"{job}_steps"] = 1 / (count * epochs)
        translation.renamed.append(f"{key} -> {job}_steps")
