"""Adapters that peft itself makes, and what Horizon must do with each."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig

from horizon.model.skeleton import auto_class
from tests.helpers import padded, random_rows, tiny_model

FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
ROWS = random_rows(4, seed=9)


def small_model(model_type, **changes):
    if model_type in ("qwen3", "qwen3_moe"):
        changes = {"num_hidden_layers": 2, "tie_word_embeddings": False} | changes
    return tiny_model(model_type, **changes)


def loaded(folder):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()


def with_adapter(base_folder, adapter_folder, size=None, **options):
    base = loaded(base_folder)
    if size:
        base.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(base, adapter_folder, **options)


def peft_adapter(folder, model_type, config_changes=None, size=None, **settings):
    """A model in `folder`/base, and an adapter in `folder`/adapter of which every tensor has moved."""
    small_model(model_type, **config_changes or {}).save_pretrained(folder / "base")
    base = loaded(folder / "base")
    if size:
        base.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM"} | settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.03)
        model.save_pretrained(folder / "adapter")
    return model.eval()


@torch.no_grad()
def logits(model, rows=ROWS):
    inputs = padded(rows)
    return model.eval()(input_ids=inputs["input_ids"], use_cache=False).logits


def assert_same_logits(model, other, rows=ROWS):
    torch.testing.assert_close(logits(model, rows), logits(other, rows), rtol=0, atol=2e-5)
