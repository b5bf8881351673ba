"""Images: finding them, opening them, and passing them through the model's processor."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from horizon.data.row import TOKEN_TYPES, Row, RowError, brief, first_line
from horizon.errors import HorizonError


def locate(image: Any, folder: str) -> Any:
    """Resolve an image as a row gives it to an absolute path, a data URL, bytes or a PIL image."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, bytes | Image.Image) or (isinstance(image, str) and image.startswith("data:")):
        return image
    if not isinstance(image, str | Path):
        raise RowError(f"{brief(image)} is not an image. Give a path, bytes or a PIL image")
    name = str(image).removeprefix("file://")
    if "://" in name:
        raise RowError(f"the image {brief(name)} is not on this machine. Download it, and give its path")
    for path in (Path(folder, name), Path(name)):
        if os.path.isfile(path):  # noqa: PTH113 (no error if the name is too long)
            return str(path.absolute())
    raise RowError(f"the image {brief(name)} is not beside the data or in the working directory. Correct the path")


def is_path(image: Any) -> bool:
    return isinstance(image, str) and not image.startswith("data:")


def open_image(image: Any) -> Image.Image:
    try:
        if isinstance(image, Image.Image):
            return image.convert("RGB")
        content = base64.b64decode(image.partition(",")[2]) if isinstance(image, str) and not is_path(image) else image
        with Image.open(content if is_path(content) else io.BytesIO(content)) as opened:
            return ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        name = f"the image {image}" if is_path(image) else "an image"
        raise RowError(f"{name} cannot be read ({first_line(error)}). Replace it") from None


def expand(processor: Any, text: str, images: list[Image.Image]) -> tuple[list[int], np.ndarray, list[dict[str, Any]]]:
    """Token ids, their offsets in the expanded text, and where each placeholder was and what it grew to."""
    if (places := text.count(processor.image_token)) != len(images):
        raise RowError(
            f"the text holds {processor.image_token} {places} times, for {len(images)} images. "
            "Give each image one place, and keep that token out of other text"
        )
    try:
        output = processor(
            text=[text],
            images=[images],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_text_replacement_offsets=True,
        )
    except (ValueError, TypeError) as error:
        raise RowError(f"the processor refuses the row ({first_line(error)}). Mend or remove it") from None
    if "text_replacement_offsets" not in output:
        raise RowError(f"{type(processor).__name__} does not tell where it puts images. Give rows of input_ids instead")
    return output["input_ids"][0], np.array(output["offset_mapping"][0]), output["text_replacement_offsets"][0]


def pixel_inputs(processor: Any, rows: list[Row], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """The model's inputs for the images of `rows`. They go through the processor together, as some pad them alike."""
    try:
        images = [[open_image(image) for image in row.images] for row in rows]
    except RowError as error:
        raise HorizonError(f"Since the run began, {error}.") from None
    texts = [processor.image_token * len(row.images) for row in rows]
    output = dict(processor(text=texts, images=images, add_special_tokens=False))
    for row, ids in zip(rows, output.pop("input_ids"), strict=True):
        if np.isin(ids, processor.image_token_ids).sum() != np.isin(row.input_ids, processor.image_token_ids).sum():
            names = ", ".join(filter(is_path, row.images))
            raise HorizonError(f"An image has changed its size since the run began ({names}). Restore it, and resume.")
    output.pop("attention_mask", None)
    for name in set(TOKEN_TYPES) & set(output):
        output[name] = processor.create_mm_token_type_ids(input_ids)
    return {name: torch.as_tensor(np.asarray(value)) for name, value in output.items()}
