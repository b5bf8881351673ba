"""One step through the engine and through plain transformers, written apart from `horizon.verify`."""

import itertools
from contextlib import closing

import torch

from horizon.config import TrainingArguments
from horizon.data.batch import Batch
from horizon.model.blueprint import Blueprint
from horizon.model.scans import is_delta_net
from horizon.model.skeleton import auto_class
from horizon.stream.engine import batch_seed
from horizon.stream.schedule import Schedule, Wave
from tests.engine_helpers import Rig
from tests.helpers import TINY_CONFIGS, tiny_config

REFUSED = ["bart", "prophetnet"]
SUPPORTED = [name for name in TINY_CONFIGS if name not in REFUSED]
VISION_LANGUAGE = [name for name in SUPPORTED if "vision_config" in TINY_CONFIGS[name]]
PADDED_ONLY = [
    "bloom",
    "falcon",
    "falcon_h1",
    "glm_moe_dsa",
    "jamba",
    "lfm2",
    "llama4_text",
    "mamba2",
    "nemotron_h",
    "zamba2",
]
"""The types whose flat rows do not equal the same rows alone."""
IMAGE_TOKEN = 250


def plain_model(config, dtype=torch.float32, noise=0.1):
    """No gate is zero and no norm is one. Every weight is a bf16 value, so both precisions start alike."""
    torch.manual_seed(0)
    fresh = type(config).from_dict(config.to_dict())
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = auto_class(config).from_config(fresh, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.data.fill_(-3)  # The state then lasts, and the decay's gradient is more than rounding.
        parameter.data.copy_((parameter + noise * torch.randn(parameter.shape)).bfloat16())
    return model.train()


def documents(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, IMAGE_TOKEN, (length,), generator=generator) for length in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill((ids == 0) | (ids == IMAGE_TOKEN), -100)
    labels[:, :2] = -100
    return Batch({"input_ids": ids, "attention_mask": (ids != 0).long()}, labels, [len(row) for row in rows])


def flat(rows):
    positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
    ids = torch.cat(rows)[None]
    labels = ids.masked_fill(positions < 2, -100)
    return Batch({"input_ids": ids, "position_ids": positions}, labels, [len(row) for row in rows], flat=True)


def pictured(config, rows):
    """Each row gets one image of four tokens."""
    batch = padded([torch.cat([row[:2], torch.full((4,), IMAGE_TOKEN), row[2:]]) for row in rows])
    is_image = (batch.inputs["input_ids"] == IMAGE_TOKEN).long()
    generator = torch.Generator().manual_seed(0)
    if config.model_type.startswith("qwen"):
        batch.inputs["pixel_values"] = torch.randn(16 * len(rows), 24, generator=generator)
        batch.inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * len(rows)), "mm_token_type_ids": is_image}
    else:
        batch.inputs["pixel_values"] = torch.randn(len(rows), 3, 8, 8, generator=generator)
    if config.model_type == "gemma3":
        batch.inputs["token_type_ids"] = is_image
    return batch


def plain_step(model, batches):
    """As transformers.Trainer accumulates: the model divides by the step's targets, and the losses are summed."""
    model.zero_grad()
    targets, total = sum(batch.targets for batch in batches), 0.0
    # On a GPU, transformers would otherwise run the very kernels of fla's that are being tested.
    options = {"use_cache": False} | ({"plain_scans": True} if any(map(is_delta_net, model.modules())) else {})
    for index, batch in enumerate(batches):
        torch.manual_seed(batch_seed([0], index))
        inputs = {key: value.to(model.device) for key, value in (batch.inputs | {"labels": batch.labels}).items()}
        if getattr(model.config, "output_router_logits", False):
            loss = model(**inputs, **options, num_items_in_batch=targets).loss
        else:
            # Not every model takes num_items_in_batch.
            loss = model(**inputs, **options).loss * batch.targets / targets
        loss.backward()
        total += loss.item()
    return total, {name: p.grad.float().cpu() for name, p in model.named_parameters() if p.grad is not None}


def rig_of(config, model, **settings):
    rig = Rig(Blueprint(config, TrainingArguments(**{"use_cpu": True} | settings)))
    tensors = model.state_dict()
    for name in rig.blueprint.layout.entries:
        rig.store.write(name, tensors[name].cpu())
    return closing(rig)


def engine_step(config, model, batches, policies=("host", "recompute", "attention", "keep"), **settings):
    with rig_of(config, model, **settings) as rig:
        blocks = [block.name for block in rig.blueprint.costs.blocks]
        batches = [as_trained(batch, rig.blueprint) for batch in batches]
        schedule = Schedule([Wave(batches, dict(zip(blocks, itertools.cycle(policies))))])
        result = rig.step(schedule, 1 / sum(batch.targets for batch in batches), train=True)
        return result.loss, {name: rig.store.gradient(name).to(torch.float32, copy=True) for name in result.touched}


def as_trained(batch, blueprint):
    if batch.flat or blueprint.needs_mask or "pixel_values" in batch.inputs:
        return batch
    return Batch({"input_ids": batch.inputs["input_ids"]}, batch.labels, batch.lengths)


def assert_same_step(actual, expected):
    (loss, gradients), (expected_loss, expected_gradients) = actual, expected
    assert abs(loss - expected_loss) <= 1e-5 * expected_loss
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        scale = gradient.norm()
        # Without a rope, a key bias shifts all scores alike, so its gradient is zero but for rounding.
        if name.endswith("k_proj.bias"):
            scale = max(scale, expected_gradients[name.replace("k_proj", "q_proj")].norm())
        assert (gradients[name] - gradient).norm() <= 1e-4 * scale, name


def wide_config(model_type, **changes):
    """Two layers, with heads of a size that the GPU's attention kernels take."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64} | changes
    if text := TINY_CONFIGS[model_type].get("text_config"):
        vision = TINY_CONFIGS[model_type]["vision_config"] | {"hidden_size": 128, "intermediate_size": 128}
        return tiny_config(model_type, text_config=text | sizes, vision_config=vision)
    return tiny_config(model_type, **sizes)


def assert_as_good_as_plain_bf16(config, device, batches, plain_batches, **settings):
    """Errors are measured from fp32. Fused kernels round elsewhere than plain ones, but not much more."""
    exact_model, bf16_model = plain_model(config, noise=0.04), plain_model(config, torch.bfloat16)
    bf16_model.load_state_dict(exact_model.state_dict())
    policies = ["recompute", "products"] if device == "cuda" else ["recompute"]
    loss, gradients = engine_step(
        config, exact_model, batches, policies, bf16=True, use_cpu=device == "cpu", **settings
    )
    exact_loss, exact = plain_step(exact_model.to(device), plain_batches)
    plain_loss, plain = plain_step(bf16_model.to(device), plain_batches)
    assert abs(loss - exact_loss) <= max(3 * abs(plain_loss - exact_loss), 2e-3 * exact_loss)
    assert gradients.keys() == exact.keys()
    errors = {name: (plain[name] - exact[name]).norm() for name in exact}
    norms = {name: gradient.norm() for name, gradient in exact.items()}
    overall = torch.stack(list(errors.values())).norm() / torch.stack(list(norms.values())).norm()
    assert overall < 0.15, "bf16 is too coarse here to show a fault"
    for name in exact:
        # One small tensor's error is a matter of luck, so it may also be as large as the whole model's.
        scale = max(norms[name], norms[name.replace("k_proj.bias", "q_proj.bias")])
        assert (gradients[name] - exact[name]).norm() <= 4 * max(errors[name], overall * scale), name
