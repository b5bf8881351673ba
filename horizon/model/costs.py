"""What each site costs in operations and activation memory, estimated from the shapes of its weights."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from horizon.model.adapted_weights import adapts_weight
from horizon.model.adapters import adapted_layers, adapter_modules, has_dropout
from horizon.model.attention import Heads, heads_of, suits_kernels
from horizon.model.blocks import compiles_whole, is_dense
from horizon.model.delta_rule import CHUNK_TOKENS
from horizon.model.experts import is_grouped
from horizon.model.scans import is_delta_net, sizes_of
from horizon.model.traits import has_router_loss, is_random
from horizon.model.units import Site, find_sites

_PLAIN_SCAN_COPIES = 40
"""A scan that is written out in fp32 operations saves so many times its convolution's output."""
_KERNEL_SCAN_COPIES = 2


@dataclass(frozen=True)
class AttentionCost:
    """A block's attention, or its gated delta net."""

    width: int = 0
    """Heads times their size."""
    window: int | None = None
    heads: Heads | None = None
    state: int = 0
    """The elements of a delta net's state."""
    saved: int = 0
    """For each token, what the policy "attention" keeps."""

    def flops(self, row_tokens: float) -> float:
        """Of the forward pass, for the average token of such a row. A delta net's are not counted."""
        reach = min(self.window or row_tokens, row_tokens)
        return 4 * self.width * reach * (1 - reach / (2 * max(row_tokens, 1)))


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
    """The outputs of its matmuls, which the policy "products" keeps. Usable only if it is `whole`."""
    whole: bool
    """Whether it can be compiled as one graph."""
    attention: AttentionCost
    in_tower: bool
    frozen_flops: int
    """The part of `flops` whose weights need no gradient, which saves backward one matmul of two."""
    expert_flops: int = 0
    """The part of `flops` that is in grouped matrix products."""
    kept_by_plain_scan: int = 0
    """What a delta net adds to `kept` where its kernel does not run."""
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
    """Whether the model's own attention makes a score for every pair of tokens."""
    flat_kernel: bool
    """Whether a kernel takes its place for a flat batch, on a GPU in bf16."""
    frozen_head: bool
    separable: bool
    """Whether a block can keep some operators' outputs and recompute the others, unless it is compiled in parts."""
    hooked: bool
    """Whether transformers collects router logits from the blocks, so that each is compiled in parts."""
    per_layer_width: int
    """Of the tables beside the input embedding, from whose rows each block gets an input of its own."""

    @functools.cached_property
    def text_blocks(self) -> list[BlockCost]:
        """Without those of a vision or audio tower."""
        return [block for block in self.blocks if not block.in_tower]

    def selective(self, fused: bool) -> bool:
        return self.separable and not (fused and self.hooked)

    def flops_per_token(self, row_tokens: float) -> float:
        """Forward and backward FLOPs, as MFU counts them: no recomputation, no untied input embedding, no tower."""
        frozen = sum(block.frozen_flops for block in self.text_blocks)
        return 3 * self.forward_flops_per_token(row_tokens) - frozen - self.head_flops * self.frozen_head

    def forward_flops_per_token(self, row_tokens: float) -> float:
        blocks = sum(block.flops + block.attention.flops(row_tokens) for block in self.text_blocks)
        return blocks + self.head_flops

    @functools.cached_property
    def flat_from_tokens(self) -> float:
        """Rows of this length or more are better flat even if they are equal. Padded, they need a mask or scores."""
        layers = [block.attention for block in self.text_blocks]
        lengths = [1 if each.heads and each.heads.needs_tiles else each.window or math.inf for each in layers]
        return min(lengths, default=math.inf) if self.flat_kernel else math.inf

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
    # Where layers do not differ, the window may be the config's alone.
    usual = AttentionCost(width, None if settings.get("layer_types") else _number(settings, "sliding_window"))
    blocks = [
        _block_cost(site, active, _attention_cost(site.module, usual, heads), site.module not in language_model)
        for site in sites
        if site.kind == "block"
    ]
    tables: list[Any] = [site.module for site in sites if site.kind == "embedding"]
    eager = config._attn_implementation.endswith("eager")
    # Attention's output can be kept only if one fused operator gives it. For dropout, see `Kernels.call_block`.
    flat_kernel, random = suits_kernels(model), is_random(model.config) or has_dropout(model)
    separable = all(block.whole or block.in_tower for block in blocks) and (flat_kernel or not eager) and not random
    return ModelCosts(
        blocks=tuple(blocks),
        hidden=hidden,
        heads=heads,
        attention_width=width,
        vocabulary=vocabulary,
        head_unit=head.unit_name,
        tied=head.unit_name != head.name,
        eager_attention=eager,
        flat_kernel=flat_kernel,
        frozen_head=not head.module.weight.requires_grad,
        separable=separable,
        hooked=has_router_loss(model.config),
        per_layer_width=sum(table.embedding_dim for table in tables if table is not model.get_input_embeddings()),
    )


def _number(settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    return max(value) if isinstance(value, list) else value


def _attention_cost(block: nn.Module, usual: AttentionCost, count: int) -> AttentionCost:
    """`usual` is what the config says of every layer, which has `count` heads."""
    for layer in block.modules():
        if is_delta_net(layer):
            _, value_heads, key_size, value_size = sizes_of(layer)
            saved = value_heads * (value_size + CHUNK_TOKENS + 2)
            return AttentionCost(state=value_heads * key_size * value_size, saved=saved)
        if heads := heads_of(layer):
            width, window = count * heads.key_size, vars(layer).get("sliding_window", usual.window)
            return AttentionCost(width, window if isinstance(window, int) else None, heads, saved=width + 2 * count)
    return AttentionCost(usual.width, usual.window, saved=usual.width + 2 * count)


def _block_cost(site: Site, active_experts: int, attention: AttentionCost, in_tower: bool) -> BlockCost:
    flops = last = kept = kept_in_mlp = products = frozen = expert_flops = channels = 0
    adapters, drops = adapter_modules(site.module), has_dropout(site.module)
    wrappers = [layer for layer in adapted_layers(site.module).values() if adapts_weight(layer)]
    # These factors meet no token. Their gradient comes from that of the whole weight.
    summed = {layer.get_param() for layer in wrappers}
    unmet = {part for layer in wrappers for part in adapter_modules(layer)}
    for name, module in site.module.named_modules():
        for key, weight in () if module in unmet else module.named_parameters(recurse=False):
            if isinstance(module, nn.Conv1d):
                channels += module.out_channels if weight.ndim > 1 else 0  # A scan or linear attention follows.
            elif module in adapters:
                # Its input is the projection's, and the sum of their outputs saves nothing. Dropout saves a copy.
                flops += 2 * weight.numel()
                products += weight.shape[0]
                kept += weight.shape[1] * (".lora_B." in name or drops)
            elif weight.ndim > 1 and not key.endswith("bias"):
                stacked, grouped = weight.ndim == 3, is_grouped(module)
                uses = active_experts if stacked else 1
                matmul_flops = 2 * uses * weight.shape[-2:].numel()
                flops, expert_flops = flops + matmul_flops, expert_flops + grouped * matmul_flops
                frozen += 0 if weight.requires_grad or weight in summed else matmul_flops
                # Other ways of routing copy each token's input and output, besides what the matmul itself saves.
                widths = uses * sum(weight.shape[-2:]) * (2 if stacked and not grouped else 1)
                kept += widths
                transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
                is_last_of_experts = grouped and key == "down_proj"
                products += 0 if is_last_of_experts else uses * weight.shape[-1 if transposed else -2]
                if name.startswith("mlp.") and isinstance(module, nn.Linear | Conv1D):
                    last, kept_in_mlp = 2 * weight.numel(), kept_in_mlp + widths
                last = matmul_flops if is_last_of_experts else last
    whole, mlp = compiles_whole(site.module), getattr(site.module, "mlp", None)
    copies = _KERNEL_SCAN_COPIES if attention.state else _PLAIN_SCAN_COPIES
    return BlockCost(
        name=site.name,
        flops=flops,
        last_projection_flops=last if whole else 0,
        kept=kept + copies * channels,
        kept_in_mlp=kept_in_mlp if whole and isinstance(mlp, nn.Module) and is_dense(mlp) else 0,
        products=products,
        whole=whole,
        attention=attention,
        in_tower=in_tower,
        frozen_flops=frozen,
        expert_flops=expert_flops,
        kept_by_plain_scan=(_PLAIN_SCAN_COPIES - copies) * channels,
        adapted_elements=sum(weight.numel() for weight in summed),
    )
