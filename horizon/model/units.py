"""Cutting a model into the units that stream, from its module tree alone."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn
from transformers import PreTrainedModel

from horizon.errors import UsageError
from horizon.store import Layout, TensorSpec
from horizon.store.packing import Packing

RESIDENT = "resident"
"""The first unit: what lies outside the embeddings, blocks and head, or is shared by blocks. It stays bound."""

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(?:^|[._])norm(?:$|\.)")


@dataclass(frozen=True, eq=False)
class Site:
    """A module at whose call the model's forward pauses until the module's unit is bound."""

    name: str
    module: nn.Module
    kind: Literal["embedding", "block", "head"]
    unit_name: str


def find_sites(model: PreTrainedModel) -> list[Site]:
    """The sites in the order they are likely to run. A wrong guess costs a prefetch, never a result."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UsageError(f"'{model.config.model_type}' has no linear language-model head, so Horizon cannot train it")
    embedding = model.get_input_embeddings()
    # The stacks beside the embedding are the language model's, which runs after any vision tower.
    stacks = sorted(_stacks(model, ""), key=lambda stack: embedding in stack[0].modules())
    blocks = [Site(name, block, "block", name) for stack in stacks for name, block in stack[1]]
    inside = {module for site in blocks for module in site.module.modules()}
    # Tables as long as the vocabulary stream. Position tables are small, and are often read without being called.
    vocabulary = head.out_features // 2
    embeddings = [
        Site(name, module, "embedding", name)
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module not in inside
        if module is embedding or (module.num_embeddings > vocabulary and "token" in name.rpartition(".")[2])
    ]
    head_name = next(name for name, module in model.named_modules() if module is head)
    tied = next((site.name for site in embeddings if site.module.weight is head.weight), head_name)
    return [*embeddings, *blocks, Site(head_name, head, "head", tied)]


def _stacks(module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, list[tuple[str, nn.Module]]]]:
    """For each outermost list of layers: its parent, and those of its members that are more than one operation."""
    for name, child in module.named_children():
        members = [(f"{prefix}{name}.{index}", member) for index, member in child.named_children()]
        nested = any(isinstance(member, nn.ModuleList | nn.ModuleDict) for _, member in members)
        if isinstance(child, nn.ModuleList) and not nested:
            yield module, [(path, m) for path, m in members if any(m.children()) and any(True for _ in m.parameters())]
        else:
            yield from _stacks(child, f"{prefix}{name}.")


def plan_units(model: PreTrainedModel, packings: Mapping[int, Packing] | None = None) -> Layout:
    """Give each parameter and persistent buffer to exactly one unit. A tied tensor goes by its first name.

    `packings` is by the `id` of the blocks' tensors.
    """
    sites = find_sites(model)
    claims = {(id(t), site.unit_name) for site in sites for t in site.module.state_dict(keep_vars=True).values()}
    claimants = Counter(key for key, _ in claims)
    owners = {key: unit_name for key, unit_name in claims if claimants[key] == 1}
    in_layer_norm = {id(p) for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    units: dict[str, list[TensorSpec]] = {RESIDENT: [], **{site.unit_name: [] for site in sites}}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            decays = id(tensor) not in in_layer_norm and not _NO_DECAY.search(name.lower())
            packing = packings.get(id(tensor)) if packings and id(tensor) in owners else None
            spec = TensorSpec(name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, decays, packing)
            units[owners.get(id(tensor), RESIDENT)].append(spec)
    return Layout(units)
