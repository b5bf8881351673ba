"""Turns other trainers' keys into Horizon's. Each is translated, logged as having no effect, or refused."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from horizon.config import foreign
from horizon.config.schema import Settings, as_bool, shown, split_commas, unknown_key
from horizon.errors import UsageError

logger = logging.getLogger(__name__)

_NESTED = {
    "special_tokens": {"eos_token": "eos_token", "pad_token": "pad_token"},
    "model_init_kwargs": {
        "revision": "model_revision",
        **{key: key for key in ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache")},
    },
}
# Axolotl's recipes list these with no value. A blank learning rate, by contrast, is a mistake.
_BLANK_IS_DEFAULT = (
    *("max_steps", "warmup_steps", "weight_decay", "packing", "trust_remote_code", "per_device_eval_batch_size"),
    *("logging_steps", "eval_strategy", "save_strategy", "save_steps", "use_peft", *foreign.LORA_KEYS),
)
_AXOLOTL_TYPES = {"alpaca": "alpaca", "sharegpt": "sharegpt", "completion": "text", "chat_template": None}
_SELECTED_FORMATS = {"input_ids": "tokens", "messages": "messages", "completion": "prompt_completion", "text": "text"}


def known_keys(fields: Collection[str]) -> set[str]:
    return {*fields, *foreign.RENAMED, *foreign.CONVERTED, *foreign.HARMLESS, *foreign.REFUSED}


def _expand_key(spelling: str, value: Any) -> dict[str, Any]:
    """Horizon's keys and values for one key, which may be another trainer's."""
    if spelling in _NESTED:
        names = _NESTED[spelling]
        if not isinstance(value, dict | None) or any(key not in names for key in value or ()):
            raise UsageError(f"{spelling} cannot be {shown(value)}: it may hold only {', '.join(names)}.")
        return {names[key]: inner for key, inner in (value or {}).items()}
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


def normalise_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Give each setting one name, so that an override meets the recipe's value under any spelling."""
    result: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for spelling, given in values.items():
        for key, value in _expand_key(spelling, given).items():
            if result.get(key) is None:
                result[key], spelled[key] = value, spelling
            elif value is not None and value != result[key]:
                both = f"{shown(result[key])} and {shown(value)}"
                raise UsageError(f"{spelled[key]} and {spelling} both set {key}, to {both}. Keep one.")
    return result


def translate(given: dict[str, Any], fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Horizon's keys with their values, and the keys that have no effect here."""
    known = known_keys(fields)
    for key in given:
        if key not in known:
            raise UsageError(unknown_key(key, known))
    values = normalise_keys(given)
    values = {key: value for key, value in values.items() if value is not None or key not in _BLANK_IS_DEFAULT}
    ignored = _drop_unused_lora(values, fields) + _drop_unsupported(values)
    _gather_datasets(values)
    _spread_over_epochs(values, "save", wanted=True)
    _spread_over_epochs(values, "eval", wanted=bool(values["eval_datasets"] or values.get("eval_split")))
    return values, ignored


def log_ignored(keys: list[str]) -> None:
    if "push_to_hub" in keys:
        logger.warning("push_to_hub has no effect: Horizon uploads nothing. Run `hf upload` on output_dir afterwards.")
    if others := [key for key in keys if key != "push_to_hub"]:
        logger.info("These keys have no effect in Horizon: %s.", ", ".join(others))


def _drop_unused_lora(values: dict[str, Any], fields: Mapping[str, Any]) -> list[str]:
    """If LoRA is off, remove its settings, and return those that were not at their defaults."""
    if as_bool(values.get("use_peft")):
        return []
    given = {key: values.pop(key) for key in foreign.LORA_KEYS if key in values}
    if given and "use_peft" not in values and values.get("finetuning_type") != "full":
        raise UsageError(f"{next(iter(given))} is a setting of LoRA, which is off. Set use_peft to true or false.")
    return [key for key, value in given.items() if value != fields[key].default]


def _drop_unsupported(values: dict[str, Any]) -> list[str]:
    """Remove the keys that Horizon lacks. Refuse one that asks for something, and return those with no effect."""
    for key in ("dtype", "torch_dtype"):
        if (dtype := str(values.get(key)).removeprefix("torch.")) not in ("None", "auto", "bfloat16", "float32"):
            raise UsageError(f"{key} cannot be {shown(dtype)}: Horizon computes in bfloat16 or float32.")
    if as_bool(values.get("shuffle_dataset")) and values.get("train_sampling_strategy") == "sequential":
        raise UsageError("shuffle_dataset contradicts train_sampling_strategy: sequential. Remove one.")
    # LLaMA-Factory defaults to LoRA, so lora_rank and the like ask for it unless adapters are explicitly off.
    adapters_off = as_bool(values.get("use_peft")) is False or values.get("finetuning_type") == "full"
    harmless = foreign.HARMLESS.union(foreign.ADAPTER_SETTINGS.split() if adapters_off else ())
    ignored = []
    for key in list(values):
        if key in harmless:
            value = as_bool(values.pop(key))
            if value is not None and (key != "push_to_hub" or value):
                ignored.append(key)
        elif key in foreign.REFUSED:
            value = values.pop(key)
            if as_bool(value) not in (None, "", [], {}, *foreign.ALSO_OFF.get(key, (False,))):
                raise UsageError(f"{key}: {shown(value)} is not supported. {foreign.REFUSED[key]}.")
    return ignored


def as_dataset_list(value: Any) -> list[Any]:
    """A value of `datasets` as a list, with each bare path spelled out."""
    entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return [dict(entry) if isinstance(entry, dict | Settings) else {"path": entry} for entry in entries]


def translate_dataset(entry: dict[str, Any]) -> dict[str, Any]:
    """One entry of `datasets`, from TRL's or Axolotl's keys."""
    entry = {key: value for key, value in entry.items() if value is not None}
    if "fraction" in entry:
        raise UsageError("fraction is not supported. Use weight, which multiplies this set's own rows.")
    if "data_dir" in entry:
        raise UsageError("data_dir is not supported. Name the folder's files with data_files, such as 'folder/*'.")
    if isinstance(entry.get("columns"), list):
        # TRL's list selects columns, which matters only where it leaves one shape of several.
        selected = entry.pop("columns")
        entry.setdefault("format", next((shape for name, shape in _SELECTED_FORMATS.items() if name in selected), None))
    if "type" in entry:
        if (kind := str(entry.pop("type"))) not in _AXOLOTL_TYPES:
            raise UsageError(f"type cannot be {shown(kind)}: expected {', '.join(_AXOLOTL_TYPES)}.")
        entry.setdefault("format", _AXOLOTL_TYPES[kind])
    # Turns with either pair of names are recognised, and so is a file's type.
    usual = ({"role": "role", "content": "content"}, {"role": "from", "content": "value"})
    if entry.pop("message_property_mappings", usual[0]) not in usual:
        raise UsageError("message_property_mappings may name only role and content, or from and value.")
    entry.pop("ds_type", None)
    for key, column in (("field_messages", "messages"), ("field", "text")):
        if key in entry and isinstance(entry.get("columns", {}), dict):
            entry["columns"] = {column: entry.pop(key), **entry.get("columns", {})}
    return entry


def _gather_datasets(values: dict[str, Any]) -> None:
    """Fold TRL's and LLaMA-Factory's top-level data keys into `datasets` and `eval_datasets`."""
    train, evaluation = as_dataset_list(values.get("datasets")), as_dataset_list(values.get("eval_datasets"))
    test_split = values.pop("dataset_test_split", None)
    if (name := values.pop("dataset_name", None)) is not None:
        if train:
            raise UsageError("dataset_name and datasets both give the training data. Keep one.")
        train, test_split = [{"path": name}], test_split or "test"
    for key, field, entries in (
        ("dataset_config", "name", train),
        ("dataset_train_split", "split", train),
        ("max_samples", "max_rows", train + evaluation),
    ):
        if (value := values.pop(key, None)) is not None:
            for entry in entries:
                if entry.get(field) is None:
                    entry[field] = value
    evaluates = as_bool(values.get("eval_strategy")) or as_bool(values.get("eval_on_start"))
    if test_split and evaluates and not evaluation and not values.get("eval_split"):
        evaluation = [{**entry, "split": test_split} for entry in train]
    values["datasets"], values["eval_datasets"] = train, evaluation


def _spread_over_epochs(values: dict[str, Any], job: str, wanted: bool) -> None:
    """Turn Axolotl's `saves_per_epoch` or `evals_per_epoch` into a strategy and an interval."""
    key = f"{job}s_per_epoch"
    count, epochs = values.pop(key, None), values.get("num_train_epochs", 3)
    if not count or not wanted:
        return
    if not isinstance(count, int) or count < 0:
        raise UsageError(f"{key} cannot be {shown(count)}: expected a whole number.")
    if values.get(f"{job}_steps"):
        raise UsageError(f"{key} and {job}_steps both set an interval. Keep one.")
    if count == 1:
        values.setdefault(f"{job}_strategy", "epoch")
    elif values.get("max_steps", -1) in (-1, 0) and isinstance(epochs, int | float) and count * epochs > 1:
        values.setdefault(f"{job}_strategy", "steps")
        values[f"{job}_steps"] = 1 / (count * epochs)
    else:
        raise UsageError(f"{key} needs a run that is counted in epochs. Set {job}_strategy and {job}_steps instead.")
