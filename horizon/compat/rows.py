"""What TRL's `SFTTrainer` does to a data set before the loop or a collator sees it."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

import datasets

from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.data import Rows, prepare
from horizon.errors import UsageError

logger = logging.getLogger(__name__)

_IMAGE_COLUMNS = {"image", "images"}
_RIVALS_OF_TEXT = {"messages", "conversations", "conversation", "prompt", "instruction"}
"""With these, Horizon may find another shape in a row that also has a text."""


def for_each_set(change: Callable[[Any], Any], dataset: Any) -> Any:
    """`dataset` may be None, or a dict of named sets."""
    if isinstance(dataset, Mapping):
        return {name: change(rows) for name, rows in dataset.items()}
    return None if dataset is None else change(dataset)


def skips_preparation(args: Any) -> bool:
    options = getattr(args, "dataset_kwargs", None) or {}
    return bool((json.loads(options) if isinstance(options, str) else options).get("skip_prepare_dataset"))


def with_text_first(dataset: Any, args: TrainingArguments) -> Any:
    """Where TRL trains on the text, without the columns that Horizon would read instead, such as Alpaca's."""
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset | list):
        return dataset
    columns = _columns(dataset)
    rivals = {name for name in columns - {args.dataset_text_field} if str(name).strip().lower() in _RIVALS_OF_TEXT}
    if not rivals or args.dataset_text_field not in columns or _preferred_column(dataset):
        return dataset
    if isinstance(dataset, list):
        return [{name: value for name, value in row.items() if name not in rivals} for row in dataset]
    return dataset.remove_columns(sorted(rivals))


def formatted(dataset: Any, formatting_func: Callable[[dict], str], args: TrainingArguments) -> Any:
    """The function's texts, unless the rows have a shape that TRL prefers to them."""
    columns = _columns(dataset)
    if {"prompt", "completion"} <= columns and args.completion_only_loss is not False:
        raise UsageError(
            "formatting_func gives one text, so the loss cannot be on the completion only: "
            "remove it, or map the data set to a text column yourself"
        )
    if read := _preferred_column(dataset):
        logger.warning(
            "formatting_func has no effect, as in TRL, since the rows have `%s`. "
            "To train on its text, map the data set to that text alone.",
            read,
        )
        return dataset

    def as_text(row: dict) -> dict[str, str]:
        if not isinstance(text := formatting_func(row), str):
            raise UsageError(f"formatting_func gave a {type(text).__name__}: return one row's text, as a string")
        return {args.dataset_text_field: text}

    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return dataset.map(as_text, remove_columns=sorted(columns - {args.dataset_text_field}))
    return [as_text(row) for row in dataset]


def tokenised(dataset: Any, args: TrainingArguments, source: Source, *, keep_columns: bool) -> Any:
    """For a user's collator, which TRL gives token ids and labels. Rows with images go to it as they are."""
    if _columns(dataset) & _IMAGE_COLUMNS:
        return dataset
    alone = args.model_copy(update={"eval_strategy": "no", "eval_split": None, "eval_datasets": []})
    rows = prepare(alone, source.processor, source.config, dataset, custom_loss=keep_columns).train
    if not isinstance(rows, Rows):
        raise UsageError(
            "A stream cannot be tokenised for a data_collator: remove the collator, "
            "or tokenise the rows yourself and set dataset_kwargs={'skip_prepare_dataset': True}"
        )
    return datasets.Dataset.from_list(
        [{**(row.columns if keep_columns else {}), "input_ids": row.input_ids, "labels": row.labels} for row in rows]
    )


def _preferred_column(dataset: Any) -> str | None:
    """One that TRL reads in place of the text. It reads `conversations` only in ShareGPT's form."""
    row: Mapping[str, Any] = next(iter(dataset), {})
    if found := sorted(row.keys() & {"input_ids", *_IMAGE_COLUMNS}):
        return found[0]
    for name, key in (("messages", "role"), ("conversations", "from")):
        if isinstance(turns := row.get(name), list) and turns and isinstance(turns[0], Mapping) and key in turns[0]:
            return name
    return "completion" if {"prompt", "completion"} <= row.keys() else None


def _columns(dataset: Any) -> set[str]:
    return set(getattr(dataset, "column_names", None) or next(iter(dataset), ()))
