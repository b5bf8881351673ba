"""FP8 matmuls in the blocks, through torchao. Weights, gradients and optimizer state are as without it."""

from importlib.util import find_spec

import torch
from torch import nn
from transformers import PreTrainedModel

from horizon.errors import UsageError
from horizon.model.units import find_sites

_TILE = 16
"""FP8 kernels take only sizes that are multiples of this."""


def check_fp8(device: torch.device, bf16: bool) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9) or not bf16:
        raise UsageError("fp8 needs bf16 and a GPU with FP8 units, such as an H100 or an RTX 4090: set fp8: false")
    if find_spec("torchao") is None:
        raise UsageError("fp8 needs torchao: pip install torchao")


def use_fp8(model: PreTrainedModel) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_worth_it(module: nn.Module, name: str) -> bool:
        # Narrow projections are routers, gates and adapters, where precision matters and speed does not.
        wide = all(size % _TILE == 0 and size > 16 * _TILE for size in module.weight.shape)  # type: ignore[union-attr]
        return type(module) is nn.Linear and wide

    for site in find_sites(model):
        if site.kind == "block":
            # The token count is the inner size of the weight gradient's matmul, and can be anything.
            config = Float8LinearConfig(pad_inner_dim=True)
            convert_to_float8_training(site.module, module_filter_fn=is_worth_it, config=config)
