"""From rows to the engine's batches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from horizon.data.batch import IGNORED, Batch
from horizon.data.images import pixel_inputs
from horizon.data.limits import ModelLimits
from horizon.data.row import TOKEN_TYPES, Row, RowError, brief
from horizon.errors import UsageError

Collator = Callable[[list[Any]], Mapping[str, Any]]


def join(given: list[Row], processor: Any, pad_id: int, *, flat: bool, keep_mask: bool) -> Batch:
    """Rows with images or token types cannot be `flat`."""
    rows = [document for row in given for document in row.documents]
    lengths = [len(row) for row in rows]
    has_images = any(row.has_images for row in rows)

    def laid_out(values: list[Any], fill: int) -> torch.Tensor:
        if flat:
            return torch.from_numpy(np.concatenate(values, dtype=np.int64))[None]
        table = np.full((len(rows), max(lengths)), fill, np.int64)
        for line, value in zip(table, values, strict=True):
            line[: len(value)] = value
        return torch.from_numpy(table)

    inputs = {"input_ids": laid_out([row.input_ids for row in rows], pad_id)}
    if flat:
        inputs["position_ids"] = laid_out([np.arange(length) for length in lengths], 0)
    elif keep_mask or has_images:
        inputs["attention_mask"] = laid_out([np.ones(length, np.int64) for length in lengths], 0)
    for name in dict.fromkeys(name for row in rows for name in row.inputs):
        if name in TOKEN_TYPES:
            types = [row.inputs[name].numpy() if name in row.inputs else np.zeros_like(row.labels) for row in rows]
            inputs[name] = laid_out(types, 0)
        else:
            inputs[name] = torch.cat([row.inputs[name] for row in rows if name in row.inputs])
    if pictured := [row for row in rows if row.images]:
        if "pixel_values" in inputs:
            raise UsageError("Some rows have images and others pixel_values. Give all of them in one way.")
        inputs |= pixel_inputs(processor, pictured, inputs["input_ids"])
    labels = laid_out([row.labels for row in rows], IGNORED)
    return Batch(inputs, labels, lengths, flat, [row.columns for row in given], given)


def widened(batch: Batch, width: int, pad_id: int) -> Batch:
    """With more padding on the right, which a causal model's targets cannot see. Unknown inputs rule that out."""
    fills = {"input_ids": pad_id} | dict.fromkeys(("attention_mask", "position_ids", *TOKEN_TYPES), 0)
    shape = batch.labels.shape
    if batch.flat or not all(
        name in fills and getattr(value, "shape", None) == shape for name, value in batch.inputs.items()
    ):
        return batch
    extra = 0, max(width - shape[1], 0)
    inputs = {name: pad(value, extra, value=fills[name]) for name, value in batch.inputs.items()}
    return dataclasses.replace(batch, inputs=inputs, labels=pad(batch.labels, extra, value=IGNORED))


def _without_text(row: Mapping[str, Any]) -> dict[str, Any]:
    def is_text(value: Any) -> bool:
        return any(map(is_text, value[:1])) if isinstance(value, list) else isinstance(value, str | Mapping | None)

    return {name: value for name, value in row.items() if not is_text(value)}


def with_collator(rows: list[Row], collator: Collator, limits: ModelLimits) -> Batch:
    given = [row.raw for row in rows]
    if getattr(collator, "__module__", "").startswith("transformers."):
        # These make a tensor of every column, and count on transformers.Trainer to have removed the text.
        given = [_without_text(row) if isinstance(row, Mapping) else row for row in given]
    output = collator(given)
    ids = output.get("input_ids") if isinstance(output, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        raise UsageError("data_collator returned no input_ids. Return a dict with a tensor of [rows, length] for them.")
    inputs = dict(output)
    mask = inputs.get("attention_mask")
    real = mask != 0 if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
    labels = inputs.pop("labels", None)
    labels = ids.masked_fill(~real, IGNORED).long() if labels is None else torch.as_tensor(labels).long().clone()
    if labels.shape != ids.shape:
        raise UsageError(
            "data_collator returned labels of another shape than input_ids. Give one label for each token."
        )
    labels[:, 0] = IGNORED
    lengths = real.sum(1).tolist()
    positions = inputs.get("position_ids")
    # A collator that packs says so as transformers expects: one row, no mask, and positions that restart.
    flat = mask is None and positions is not None and positions.shape == (1, ids.numel())
    if flat := flat and bool((inputs["position_ids"][0, 1:] == 0).any()):
        starts = [0, *(torch.nonzero(inputs["position_ids"][0, 1:] == 0).flatten() + 1).tolist()]
        lengths = np.diff([*starts, ids.numel()]).tolist()
        labels[0, starts] = IGNORED
    try:
        limits.check_ids(ids.numpy(), "input_ids")
        limits.check_ids(labels[labels != IGNORED].numpy(), "labels")
        limits.check_length(max(lengths) if flat else ids.shape[1])
    except RowError as error:
        raise UsageError(f"In a batch from data_collator, {error}.") from None
    lists = {name: inputs.pop(name) for name, value in output.items() if name in inputs and isinstance(value, list)}
    for name, values in lists.items():
        if len(values) != len(lengths):
            raise UsageError(
                f"data_collator returned {len(values)} values of {brief(name)} for {len(lengths)} rows. Give one each."
            )
    columns = [{name: values[index] for name, values in lists.items()} for index in range(len(lengths))]
    return Batch(inputs, labels, lengths, flat, columns, rows)
