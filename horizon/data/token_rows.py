"""Rows that the user has tokenised already."""

import itertools
from typing import Any

import numpy as np
import torch

from horizon.config import TrainingArguments
from horizon.data.batch import IGNORED
from horizon.data.row import TOKEN_TYPES, Row, RowError, brief
from horizon.data.shapes import IMAGE_INPUTS, LABEL_MASKS


def from_tokens(given: dict[str, Any], args: TrainingArguments, config: Any) -> Row:
    per_token = {name: integers(value, name) for name, value in given.items() if name not in IMAGE_INPUTS}
    ids = per_token["input_ids"]
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} values, for {len(ids)} input_ids. Give one for each token")
    real = np.flatnonzero(per_token.get("attention_mask", np.ones_like(ids)))
    kept = slice(real[0], real[-1] + 1) if len(real) else slice(0)
    if len(ids[kept]) != len(real):
        raise RowError("attention_mask has zeros between its ones. Remove those tokens from the row")
    per_token = {name: values[kept] for name, values in per_token.items()}
    if "position_ids" in per_token and (per_token["position_ids"] != np.arange(len(real))).any():
        raise RowError("position_ids do not count up from 0. Give each document its own row, and set packing: true")
    labels = per_token.get("labels", ids[kept]).copy()
    wanted = (args.assistant_only_loss, args.completion_only_loss is not False)
    for name in itertools.compress(LABEL_MASKS, wanted):
        if name in per_token:
            labels[per_token[name] == 0] = IGNORED
    inputs = _image_inputs(given)
    if inputs and config is not None and getattr(config, "vision_config", None) is None:
        raise RowError("the row has pixel_values, but the model takes no images. Use a vision-language model")
    for name in TOKEN_TYPES:
        # Many text tokenizers emit zeros here, which mean nothing.
        if name in per_token and (inputs or per_token[name].any()):
            inputs[name] = torch.from_numpy(per_token[name].copy())
    return Row(ids[kept], labels, inputs=inputs)


def mask_image_tokens(row: Row, config: Any) -> int:
    """Take the image tokens out of the loss. Returns how many tokens must be kept for every image to stay whole."""
    if not row.has_images:
        return 0
    token = getattr(config, "image_token_id", None)
    places = np.flatnonzero(row.input_ids == token)
    if token is not None and not len(places):
        raise RowError(f"the row has pixel_values, but no image token ({token}). Make it with the processor")
    row.labels[places] = IGNORED
    return int(places[-1]) + 1 if len(places) else len(row)


def integers(value: Any, name: str) -> np.ndarray:
    """One row of a column, as a flat int64 array."""
    try:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:
        array = array[0]  # As a tokenizer returns it with `return_tensors`.
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise RowError(f"{name} is {brief(value)}. Give a flat list of whole numbers")
    return array.astype(np.int64)


def _image_inputs(given: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Each tensor with images or patches first, so that rows can be joined along that axis."""
    try:
        inputs = {name: torch.as_tensor(given[name]) for name in IMAGE_INPUTS if name in given}
    except (ValueError, TypeError, RuntimeError):
        raise RowError("pixel_values is not an array of numbers. Make it with the model's processor") from None
    pixels = inputs.pop("pixel_values", None)
    if pixels is None or not pixels.numel():
        return {}
    inputs = {name: value.reshape(-1, value.shape[-1]) for name, value in inputs.items()}
    if "image_grid_thw" in inputs:
        pixels = pixels.reshape(-1, pixels.shape[-1])
    return inputs | {"pixel_values": pixels[None] if pixels.ndim == 3 else pixels}
