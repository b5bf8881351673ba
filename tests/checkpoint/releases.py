"""Quantised releases of tiny models, each with its weights as other code dequantises them."""

import itertools
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

from tests.helpers import tiny_model


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def fp8_blocks(weight, block, scale_dtype):
    """The values, the scales, and their product in fp32, a block at a time."""
    grid = [math.ceil(size / side) for size, side in zip(weight.shape[-2:], block, strict=True)]
    values, product = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
    scales = torch.empty(*weight.shape[:-2], *grid, dtype=scale_dtype)
    for *stack, i, j in itertools.product(*map(range, scales.shape)):
        where = (*stack, slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1]))
        scales[*stack, i, j] = (weight[where].float().abs().max() / 200).to(scale_dtype)
        values[where] = (weight[where].float() / scales[*stack, i, j].float()).to(values.dtype)
        product[where] = values[where].float() * scales[*stack, i, j].float()
    return values, scales, product


def fp8_release(folder, model_type="qwen3_moe", block=(20, 12), scale_dtype=torch.float32, **changes):
    """Returns the model, in fp32, that the release stands for."""
    plain = folder.with_name(f"{folder.name}-plain")
    for path in (folder, plain):
        tiny_model(model_type, **changes).bfloat16().save_pretrained(path)
    quantised, products = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if "proj" in name and "bias" not in name and weight.ndim > 1:
            quantised[name], quantised[f"{name}_scale_inv"], products[name] = fp8_blocks(weight, block, scale_dtype)
    edit_weights(folder, quantised)
    edit_weights(plain, products)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_config(folder, quantization_config=settings)
    return AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)


def mxfp4_release(folder):
    """Returns the model as transformers dequantises it."""
    tiny_model("gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=2).bfloat16().save_pretrained(folder)
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            grid = experts, outputs, inputs // 32
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.randint(117, 123, grid, dtype=torch.uint8)
    edit_weights(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.bfloat16}
    return unquantised(AutoModelForCausalLM.from_pretrained(folder, **options))


def nf4_release(folder, dtype=torch.bfloat16, **settings):
    """Quantised and saved by transformers and bitsandbytes. Returns the model as they dequantise it."""
    pytest.importorskip("bitsandbytes")
    plain = folder.with_name(f"{folder.name}-plain")
    # The MLP's matrices fill more than one block of scales, and neither their last block nor their last of scales.
    tiny_model("llama", hidden_size=40, intermediate_size=450, num_hidden_layers=2).to(dtype).save_pretrained(plain)
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantisation, dtype=dtype, device_map="cpu")
    model.save_pretrained(folder)
    return unquantised(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu").dequantize())


def unquantised(model):
    """A plain fp32 model with the same weights, and no mark of having been quantised."""
    vars(model.config).pop("quantization_config", None)
    plain = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    plain.load_state_dict(model.state_dict())
    return plain
