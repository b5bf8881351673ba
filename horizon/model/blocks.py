"""What kind of block a module is, by its parts, and so how much of it can be compiled."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from horizon.model.adapted_weights import adapts_weight
from horizon.model.adapters import adapter_modules
from horizon.model.experts import is_grouped
from horizon.model.scans import is_delta_net


def is_dense(module: nn.Module) -> bool:
    """Whether it has only projections and norms."""
    return not _other_parts(module)


def compiles_whole(block: nn.Module) -> bool:
    """Whether all else that it has are grouped experts, their router, and gated delta nets.

    Other experts and scans have loops that take minutes to compile.
    """
    others = _other_parts(block)
    others -= {child for part in block.modules() if is_delta_net(part) for child in part.children()}
    if any(map(is_grouped, others)) and not any(map(adapts_weight, block.modules())):
        others -= {part for part in others if is_grouped(part) or _is_matrix(part)}
    return not others and not any(map(_clamps_its_weights, block.modules()))


def _clamps_its_weights(module: nn.Module) -> bool:
    """Gemma 3n's AltUp does so in place, in a way that only uncompiled code leaves out of the weight's version."""
    return "prediction_coefs" in module._modules


def _is_matrix(module: nn.Module) -> bool:
    return max((weight.ndim for weight in module.parameters(recurse=False)), default=0) == 2


def _other_parts(module: nn.Module) -> set[nn.Module]:
    return {
        part
        for part in set(module.modules()) - adapter_modules(module)
        if isinstance(part, nn.ModuleList | nn.ModuleDict)
        or not (isinstance(part, nn.Linear | Conv1D) or all(p.ndim <= 1 for p in part.parameters(recurse=False)))
    }
