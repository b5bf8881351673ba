"""Random micro-batches for a tiny model, in each form that the data side gives them to the engine."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from horizon.data.batch import IGNORED, Batch
from horizon.verify.widths import IMAGE_SIDE_PATCHES, TEXT_TOKENS

_PROMPT_TOKENS = 3


def text_rows(lengths: Sequence[int], vocabulary: int) -> list[Tensor]:
    return [torch.randint(TEXT_TOKENS.start, min(TEXT_TOKENS.stop, vocabulary), (length,)) for length in lengths]


def padded(rows: list[Tensor], pad_id: int) -> Batch:
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, :_PROMPT_TOKENS] = IGNORED
    return Batch({"input_ids": ids, "attention_mask": mask}, labels, [len(row) for row in rows])


def flat_row(batch: Batch) -> Batch:
    real = batch.inputs["attention_mask"].bool()
    positions = real.cumsum(1) - 1
    inputs = {"input_ids": batch.inputs["input_ids"][real][None], "position_ids": positions[real][None]}
    return Batch(inputs, batch.labels[real][None], batch.lengths, flat=True)


def joined(*batches: Batch) -> Batch:
    """Flat micro-batches as one."""
    inputs = {key: torch.cat([batch.inputs[key] for batch in batches], 1) for key in batches[0].inputs}
    labels, lengths = torch.cat([b.labels for b in batches], 1), [length for b in batches for length in b.lengths]
    return Batch(inputs, labels, lengths, flat=True, router_groups=[batch.tokens for batch in batches])


def each_alone(batch: Batch) -> list[Batch]:
    return [
        Batch({key: value[None, row, :length] for key, value in batch.inputs.items()}, labels[None, :length], [length])
        for row, (labels, length) in enumerate(zip(batch.labels, batch.lengths, strict=True))
    ]


@torch.no_grad()
def with_images(model: PreTrainedModel, rows: list[Tensor], pad_id: int) -> Batch:
    """The rows with an image in each, in the first layout of pixels that the model takes.

    The real processor is of no use here, since it makes images for the real tower.
    """
    failures: list[Exception] = []
    accepted = inspect.signature(model.forward).parameters
    layouts = [each for each in _pixel_layouts(model.config.vision_config, len(rows)) if each.keys() <= accepted.keys()]
    for pixels in layouts:
        for tokens in _tokens_per_image(model, pixels, len(rows)):
            image = torch.full((tokens,), model.config.image_token_id)
            batch = padded([torch.cat([row[:2], image, row[2:]]) for row in rows], pad_id)
            is_image = batch.inputs["input_ids"] == model.config.image_token_id
            batch.labels[is_image] = IGNORED
            batch.inputs |= pixels | {key: is_image.long() for key in accepted if key.endswith("token_type_ids")}
            try:
                model(**batch.inputs, use_cache=False)
            except Exception as error:  # Models reject a layout in every possible way.
                failures.append(error)
            else:
                return batch
    raise ValueError(f"no sample image fits it: {failures[0] if failures else 'it takes no pixel_values'}")


def _pixel_layouts(vision: Any, count: int) -> Iterator[dict[str, Tensor]]:
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    side = IMAGE_SIDE_PATCHES
    grid = torch.tensor([[1, side, side]] * count)
    frames = getattr(vision, "temporal_patch_size", 1)
    yield {"pixel_values": torch.randn(count * side**2, 3 * frames * patch**2), "image_grid_thw": grid}
    yield {"pixel_values": torch.randn(count * side**2, 3, patch, patch), "image_grid_thw": grid}
    pooled = 2 * getattr(vision, "pooling_kernel_size", 2)
    positions = torch.cartesian_prod(torch.arange(pooled), torch.arange(pooled)).repeat(count, 1, 1)
    yield {"pixel_values": torch.rand(count, pooled**2, 3 * patch**2), "image_position_ids": positions}
    yield {
        "pixel_values": torch.randn(count, side**2, 3 * patch**2),
        "spatial_shapes": grid[:, 1:],
        "pixel_attention_mask": torch.ones(count, side**2, dtype=torch.long),
    }
    size = vision.image_size if isinstance(getattr(vision, "image_size", None), int) else side * patch
    whole, sizes = torch.randn(count, 3, size, size), torch.full((count, 2), size)
    yield {"pixel_values": whole}
    yield {"pixel_values": whole, "image_sizes": sizes}
    yield {"pixel_values": whole[:, None]}
    yield {"pixel_values": torch.stack([whole, whole.flip(-1)], dim=1), "image_sizes": sizes}


def _tokens_per_image(model: PreTrainedModel, pixels: dict[str, Tensor], images: int) -> list[int]:
    """What the model says or, where it will not, each way to merge patches."""
    try:
        features = model.base_model.get_image_features(**pixels, return_dict=True).pooler_output
        return [sum(feature.shape[:-1].numel() for feature in features) // images]
    except Exception:
        return [(IMAGE_SIDE_PATCHES // merged) ** 2 for merged in (1, 2, 4)]
