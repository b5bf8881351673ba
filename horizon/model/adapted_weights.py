"""LoRA on weights that are no linear module's, such as fused experts and routers: peft's `target_parameters`.

Note [Adapted weights]
Such a module is called with W + scaling * B @ A in place of W. peft's own forward arranges that by rewriting the
parameter, which a streamed weight does not allow, so only its layout of A and B is used. The sum is as large as all the
experts, and backward would keep one for every block and micro-batch. It is therefore made again in backward.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

ADAPTER = "default"


def adapts_weight(layer: nn.Module) -> bool:
    return "parameter_name" in vars(layer)


def take_over_forward(layer: Any) -> None:
    """`layer` is the outermost of the wrappers that peft nests around a module, one for each adapted weight."""
    chain = [layer]
    while adapts_weight(chain[-1].base_layer):
        chain.append(chain[-1].base_layer)
    layer.forward = functools.partial(_forward, chain)


def low_rank_pair(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The two matrices, or stacks with one for each expert, whose product has the shape of the adapted weight."""
    if not adapts_weight(layer) or layer.get_param().ndim == 2:
        return (a.T, b.T) if layer.fan_in_fan_out else (b, a)
    # A's rows are grouped by expert. B's columns are grouped by rank, and within that by expert.
    a, b = a.unflatten(0, (layer.num_experts, -1)), b.unflatten(1, (-1, layer.num_experts)).movedim(2, 0)
    return (b, a) if b_comes_first(layer) else (a.mT, b.mT)


def b_comes_first(layer: Any) -> bool:
    """Whether the installed peft adds B @ A to each expert, as opposed to its transpose."""
    return layer._did_swap_in_out_features


def b_came_first(layer: Any, peft_version: str | None) -> bool:
    """The same for the peft that saved an adapter. Where experts are square, no shape would show a difference."""
    transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    release = tuple(map(int, re.findall(r"\d+", str(peft_version))[:3]))
    return release >= (0, 19) and (transposed if release == (0, 19, 0) else not transposed)


def _forward(chain: list[Any], *args: Any, **kwargs: Any) -> Any:
    """See Note [Adapted weights]."""

    def call(*args: Any) -> Any:
        weights = {layer.parameter_name: _adapted_weight(layer) for layer in chain}
        return functional_call(chain[-1].base_layer, weights, args, kwargs)

    if chain[0].disable_adapters:
        return chain[-1].base_layer(*args, **kwargs)
    if torch.is_grad_enabled() and chain[0].get_param().ndim == 3:
        return checkpoint(call, *args, use_reentrant=False)
    return call(*args)


def _adapted_weight(layer: Any) -> Tensor:
    weight = layer.get_param()
    pair = low_rank_pair(layer, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight)
    return (torch.baddbmm if weight.ndim == 3 else torch.addmm)(weight, *pair, alpha=layer.scaling[ADAPTER])
