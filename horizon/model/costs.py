"""What each site costs in operations and activation memory, estimated from the shapes of its weights."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from horizon.model.adapted_weights import adapts_weight
from horizon.model.adapters import adapted_layers, adapter_modules, has_dropout
from horizon.model.kernels import is_dense
from horizon.model.traits import is_random
from horizon.model.units import Site, find_sites


@dataclass(frozen=True)
class BlockCost:
    """The cost of a block for one token. Sizes are in elements of the compute dtype."""

    name: str
    flops: int
    """The FLOPs of the forward pass's projections."""
    last_projection_flops: int
    """The part of `flops` that recomputation leaves out."""
    kept: int
    """What fused kernels save for backward, the input included."""
    kept_in_mlp: int
    """The part of `kept` that tiling the MLP avoids."""
    products: int
    """The outputs of its matmuls, which the policy "products" keeps. Accurate, and usable, only in a dense block."""
    dense: bool
    in_tower: bool
    frozen_flops: int
    """The part of `flops` whose weights need no gradient, which saves backward one matmul of two."""
    adapted_elements: int = 0
    """Whatever the tokens: the weights of which a call makes an adapted copy. See Note [Adapted weights]."""


@dataclass(frozen=True)
class ModelCosts:
    """The cost of a model's blocks, attention and head for one token."""

    blocks: tuple[BlockCost, ...]
    hidden: int
    heads: int
    attention_width: int
    """Heads times their size."""
    vocabulary: int
    head_unit: str
    tied: bool
    eager_attention: bool
    """Whether attention makes a score for every pair of tokens."""
    frozen_head: bool
    separable: bool
    """Whether a block can keep some operators' outputs and recompute the others, unless it is compiled in parts."""
    shares_keys: bool
    """Whether blocks pass keys and values to each other, so that each is compiled in parts."""

    def selective(self, fused: bool) -> bool:
        return self.separable and not (fused and self.shares_keys)

    def flops_per_token(self, row_tokens: float) -> float:
        """Forward and backward FLOPs, as MFU counts them: no recomputation, no untied input embedding, no tower."""
        frozen = sum(block.frozen_flops for block in self.blocks if not block.in_tower)
        return 3 * self.forward_flops_per_token(row_tokens) - frozen - self.head_flops * self.frozen_head

    def forward_flops_per_token(self, row_tokens: float) -> float:
        blocks = sum(block.flops + self.attention_flops(row_tokens) for block in self.blocks if not block.in_tower)
        return blocks + self.head_flops

    def attention_flops(self, row_tokens: float) -> float:
        return 2 * self.attention_width * row_tokens

    @property
    def head_flops(self) -> int:
        return 2 * self.hidden * self.vocabulary


def model_costs(model: PreTrainedModel) -> ModelCosts:
    config, sites = model.config.get_text_config(), find_sites(model)
    head = sites[-1]
    vocabulary, hidden = head.module.weight.shape  # type: ignore[misc]
    # Not by attribute, which raises for a setting that differs between layers.
    stored = config.to_dict()
    settings = stored | {name: stored.get(alias) for name, alias in config.attribute_map.items()}
    heads = _number(settings, "num_attention_heads") or 0
    width = heads * (_number(settings, "head_dim") or hidden // max(heads, 1))
    active = _number(settings, "num_experts_per_tok") or _number(settings, "top_k_experts") or 2
    language_model = set(model.get_decoder().modules())
    blocks = [_block_cost(site, active, site.module not in language_model) for site in sites if site.kind == "block"]
    eager = config._attn_implementation.endswith("eager")
    # Attention's output can be kept only if one fused operator gives it. For dropout, see `Kernels.call_block`.
    separable = all(block.dense for block in blocks) and not (eager or is_random(model.config) or has_dropout(model))
    return ModelCosts(
        blocks=tuple(blocks),
        hidden=hidden,
        heads=heads,
        attention_width=width,
        vocabulary=vocabulary,
        head_unit=head.unit_name,
        tied=head.unit_name != head.name,
        eager_attention=eager,
        frozen_head=not head.module.weight.requires_grad,
        separable=separable,
        shares_keys=any("shared_kv_states" in inspect.signature(site.module.forward).parameters for site in sites),
    )


def _number(settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    return max(value) if isinstance(value, list) else value


def _block_cost(site: Site, active_experts: int, in_tower: bool) -> BlockCost:
    flops = last = kept = kept_in_mlp = products = frozen = 0
    adapters, drops = adapter_modules(site.module), has_dropout(site.module)
    wrappers = [layer for layer in adapted_layers(site.module).values() if adapts_weight(layer)]
    # These factors meet no token. Their gradient comes from that of the whole weight.
    summed = {layer.get_param() for layer in wrappers}
    unmet = {part for layer in wrappers for part in adapter_modules(layer)}
    for name, module in site.module.named_modules():
        for weight in () if module in unmet else module.parameters(recurse=False):
            if isinstance(module, nn.Conv1d):
                # A scan or linear attention follows, written out in fp32 operations that each save their input.
                kept += 40 * module.out_channels if weight.ndim > 1 else 0
            elif module in adapters:
                # Its input is the projection's, and the sum of their outputs saves nothing. Dropout saves a copy.
                flops += 2 * weight.numel()
                products += weight.shape[0]
                kept += weight.shape[1] * (".lora_B." in name or drops)
            elif weight.ndim > 1:
                uses = active_experts if weight.ndim == 3 else 1
                matmul_flops = 2 * uses * weight.shape[-2:].numel()
                flops += matmul_flops
                frozen += 0 if weight.requires_grad or weight in summed else matmul_flops
                # Routing copies each token's input and output, besides what the matmul itself saves.
                widths = uses * sum(weight.shape[-2:]) * (2 if weight.ndim == 3 else 1)
                kept += widths
                products += weight.shape[1 if isinstance(module, Conv1D) else 0]  # Conv1D's is transposed.
                if name.startswith("mlp.") and isinstance(module, nn.Linear | Conv1D):
                    last, kept_in_mlp = 2 * weight.numel(), kept_in_mlp + widths
    dense = is_dense(site.module)
    return BlockCost(
        name=site.name,
        flops=flops,
        last_projection_flops=last if dense else 0,
        kept=kept,
        kept_in_mlp=kept_in_mlp if dense else 0,
        products=products,
        dense=dense,
        in_tower=in_tower,
        frozen_flops=frozen,
        adapted_elements=sum(weight.numel() for weight in summed),
    )
