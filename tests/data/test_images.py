import base64
import io
import logging
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from horizon.data import prepare
from horizon.data.batching import Batching
from horizon.errors import HorizonError, UsageError
from tests.data.samples import arguments, assistant, stock, talk, tokenizer, tokens, trained, user, write_jsonl
from tests.helpers import TINY_CONFIGS, tiny_config, tiny_model

TEMPLATES = {
    "llava": "llava_next",
    "gemma3": "gemma3",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
}


def tiny_processor(model_type, monkeypatch):
    """The model's own processor class, and the changes that fit a tiny config to it."""
    template, square = stock(TEMPLATES[model_type]), {"height": 8, "width": 8}
    if model_type == "llava":
        tok = tokenizer(template)
        images = transformers.CLIPImageProcessorPil(size=square, crop_size=square)
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = transformers.LlavaProcessor(images, tok, chat_template=template, **options)
        special = {"image_token_index": "<image>"}
    elif model_type == "gemma3":
        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tok = tokenizer(template, adds_bos=True, extra_special_tokens=names)
        processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(size=square), tok, template, 4)
        special = {f"{name}_index": token for name, token in names.items()}
    else:
        tok = tokenizer(template)
        images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 256})
        kind = transformers.Qwen2_5_VLProcessor if model_type == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        # A video processor needs torchvision, and no row here has a video.
        monkeypatch.setattr(kind, "get_attributes", classmethod(lambda _: ["image_processor", "tokenizer"]))
        monkeypatch.setattr(
            transformers.ProcessorMixin, "__init__", _without_video(transformers.ProcessorMixin.__init__)
        )
        processor = kind(images, tok, chat_template=template)
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        special = {f"{name}_token_id": f"<|{token}|>" for name, token in names.items()}
    changes = {name: tok.convert_tokens_to_ids(token) for name, token in special.items()}
    return processor, changes | {"text_config": TINY_CONFIGS[model_type]["text_config"] | {"vocab_size": len(tok)}}


def _without_video(init):
    return lambda self, *parts, **options: init(self, *parts[:2], **options)


def picture(seed=0, size=(8, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def text(words):
    return {"type": "text", "text": words}


def chat(*images):
    parts = [{"type": "image"} for _ in images]
    return [
        user([*parts[:1], text("What?")]),
        assistant([text("One.")]),
        user([text("And"), *parts[1:]]),
        assistant([text("Two.")]),
    ]


def one_batch(data):
    (batch,) = Batching(data, "keep", flat=True).batches([list(data.train)], 999)
    return batch


@pytest.mark.parametrize("model_type", TEMPLATES)
@torch.no_grad()
def test_a_mixed_batch_equals_the_processors_rows_run_alone(model_type, monkeypatch):
    processor, changes = tiny_processor(model_type, monkeypatch)
    model = tiny_model(model_type, **changes)
    pictures = [[picture(0, (8, 16)), picture(1)], [], [picture(2, (12, 8))]]
    data = prepare(arguments(), processor, model.config, [{"messages": chat(*p), "images": p} for p in pictures])
    alone = 0.0
    for row, images in zip(data.train, pictures, strict=True):
        rendered = processor.apply_chat_template(chat(*images))
        inputs = processor(
            text=[rendered], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )
        assert row.input_ids.tolist() == inputs["input_ids"][0].tolist()
        end = processor.tokenizer.decode(data.stop_token_ids[0])
        assert [reply.strip() for reply in trained(processor.tokenizer, row)] == ["One." + end, "Two." + end]
        alone += (
            model(**inputs, labels=torch.tensor(row.labels)[None].long(), use_cache=False).loss
            * (row.labels != -100).sum()
        )
    batch = one_batch(data)
    assert data.has_images and not batch.flat and set(batch.inputs) == set(inputs)
    together = model(**batch.inputs, labels=batch.labels, use_cache=False).loss * batch.targets
    assert together.item() == pytest.approx(alone.item(), rel=1e-6)


@pytest.fixture
def gemma(monkeypatch):
    processor, changes = tiny_processor("gemma3", monkeypatch)
    return processor, tiny_config("gemma3", **changes)


def test_every_way_to_give_an_image_gives_the_same_batch(gemma):
    Path("set").mkdir()
    picture().save("set/a.png")
    content = Path("set/a.png").read_bytes()
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    plain = [user("What?"), assistant("One.")]
    in_files = [
        {"messages": plain, "image": "a.png"},
        {"messages": [user("<image>What?"), plain[1]], "images": ["set/a.png"]},
        {"messages": [user([{"type": "image", "path": "a.png"}, text("What?")]), plain[1]]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": url}}, text("What?")]), plain[1]]},
        {"prompt": "What?", "completion": "One.", "image": "a.png"},
    ]
    datasets.Dataset.from_list([{"messages": plain, "image": Image.open(io.BytesIO(content))}]).save_to_disk("saved")
    sets = [
        prepare(arguments(datasets=[write_jsonl("set/a.jsonl", in_files), "saved"]), *gemma),
        prepare(arguments(), *gemma, [{"messages": plain, "image": image} for image in (picture(), content)]),
    ]
    pixels = gemma[0].image_processor(picture(), return_tensors="pt")["pixel_values"]
    for data in sets:
        assert tokens(data.train) == tokens([sets[1].train[0]]) * len(data.train)
        assert torch.equal(one_batch(data).inputs["pixel_values"], pixels.expand(len(data.train), -1, -1, -1))


def test_an_image_is_never_cut_or_a_target_or_packed(gemma, caplog):
    caplog.set_level(logging.INFO)
    rows = [{"messages": chat(1, 2), "images": [picture(), picture(1)]}, talk(), talk()]
    whole = prepare(arguments(assistant_only_loss=False), *gemma, rows)
    assert gemma[1].image_token_id not in whole.train[0].labels
    found = Batching(whole, flat=True).batches([[row] for row in whole.train], 999)
    assert [(batch.flat, "pixel_values" in batch.inputs) for batch in found] == [(True, False), (False, True)]
    last = np.flatnonzero(whole.train[0].input_ids == gemma[1].image_token_id)[-1]
    assert len(prepare(arguments(max_length=int(last)), *gemma, rows).train) == 2
    assert "1 with an image past max_length" in caplog.text


def test_a_replaced_image_changes_the_fingerprint_and_a_lost_one_is_named(gemma):
    args = arguments(datasets=[write_jsonl("a.jsonl", [talk() | {"image": "a.png"}])])
    picture().save("a.png")
    before = prepare(args, *gemma)
    picture(1, (9, 9)).save("a.png")
    assert prepare(args, *gemma).fingerprint != before.fingerprint
    Path("a.png").unlink()
    with pytest.raises(HorizonError, match=r"Since the run began, the image .*a.png cannot be read"):
        one_batch(before)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (talk() | {"image": "missing.png"}, "'missing.png' is not beside the data"),
        (talk() | {"image": b"junk"}, "cannot be read"),
        (talk() | {"image": "https://example.invalid/a.png"}, "not on this machine"),
        ({"messages": chat(1, 2), "images": [picture()]}, "places for 2 images, but the row lists 1"),
        ({"messages": [user("<start_of_image>"), assistant("No.")]}, "1 times, for 0 images"),
        ({"messages": [user("<image_soft_token>"), assistant("No.")]}, "image token"),
    ],
)
def test_a_bad_image_is_named(gemma, row, cause):
    with pytest.raises(UsageError, match=rf"train_dataset\[0\]: .*{cause}"):
        prepare(arguments(), *gemma, [row])


def test_a_text_model_refuses_images():
    with pytest.raises(UsageError, match="no image processor"):
        prepare(arguments(), tokenizer(), None, [talk() | {"image": picture()}])


@pytest.mark.parametrize("stored", [False, True])
def test_token_rows_bring_their_own_pixels(stored):
    pictured = {
        "input_ids": [252, 250, 253, 7],
        "mm_token_type_ids": [0, 1, 0, 0],
        "pixel_values": torch.rand(4, 24).tolist(),
        "image_grid_thw": [[1, 2, 2]],
    }
    rows, model = [pictured, {"input_ids": [3, 4, 5, 6, 7]}, pictured], tiny_model("qwen3_vl")
    args = arguments(datasets=[write_jsonl("a.jsonl", rows)])
    batch = one_batch(prepare(args, None, model.config, None if stored else rows))
    assert batch.inputs["mm_token_type_ids"].tolist() == [[0, 1, 0, 0, 0], [0] * 5, [0, 1, 0, 0, 0]]
    assert batch.inputs["pixel_values"].tolist() == pictured["pixel_values"] * 2 and 250 not in batch.labels
    assert model(**batch.inputs, labels=batch.labels).loss.isfinite()
