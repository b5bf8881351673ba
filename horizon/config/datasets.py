"""The data keys that any recipe may use: entries of `datasets` in other spellings, and top-level keys for them."""

from typing import Any

from horizon.config.schema import Settings, as_bool, shown
from horizon.config.translation import Translation
from horizon.errors import UsageError

BASIC_TYPES = {"alpaca": "alpaca", "sharegpt": "sharegpt", "completion": "text", "chat_template": None}
_SELECTED_FORMATS = {
    "input_ids": "tokens",
    "messages": "messages",
    "completion": "prompt_completion",
    "text": "text",
}


def as_dataset_list(value: Any) -> list[Any]:
    """A value of `datasets` as a list, with each bare path spelled out."""
    entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return [
        {str(key): item for key, item in dict(entry).items()} if isinstance(entry, dict | Settings) else {"path": entry}
        for entry in entries
    ]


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
        if (kind := str(entry.pop("type"))) not in BASIC_TYPES:
            raise UsageError(
                f"type cannot be {shown(kind)}: expected {', '.join(BASIC_TYPES)}, or another in docs/recipe.md."
            )
        entry.setdefault("format", BASIC_TYPES[kind])
    # Turns with either pair of names are recognised, and so is a file's type.
    names = entry.pop("message_property_mappings", {})
    usual = [("role", "role"), ("role", "from"), ("content", "content"), ("content", "value")]
    if not isinstance(names, dict) or any(pair not in usual and pair[0] != pair[1] for pair in names.items()):
        raise UsageError("message_property_mappings may name only role and content, or from and value.")
    entry.pop("ds_type", None)
    for key, column in (("field_messages", "messages"), ("field", "text")):
        if key in entry and isinstance(entry.get("columns", {}), dict):
            entry["columns"] = {column: entry.pop(key), **entry.get("columns", {})}
    return entry


def gather_datasets(translation: Translation) -> None:
    """Fold TRL's and LLaMA-Factory's top-level data keys into `datasets` and `eval_datasets`."""
    values = translation.values
    train, evaluation = as_dataset_list(values.get("datasets")), as_dataset_list(values.get("eval_datasets"))
    test_split = values.pop("dataset_test_split", None)
    if (name := values.pop("dataset_name", None)) is not None:
        if train:
            translation.problems.append("dataset_name and datasets both give the training data. Keep one.")
        train, test_split = [{"path": name}], test_split or "test"
        translation.renamed.append("dataset_name -> datasets")
    for key, field, entries in (
        ("dataset_config", "name", train),
        ("dataset_train_split", "split", train),
        ("max_samples", "max_rows", train + evaluation),
    ):
        if (value := values.pop(key, None)) is not None:
            translation.renamed.append(f"{key} -> each data set's {field}")
            for entry in entries:
                if entry.get(field) is None:
                    entry[field] = value
    evaluates = as_bool(values.get("eval_strategy")) or as_bool(values.get("eval_on_start"))
    if test_split and evaluates and not evaluation and not values.get("eval_split"):
        evaluation = [{**entry, "split": test_split} for entry in train]
    values["datasets"], values["eval_datasets"] = train, evaluation
