"""The line in which a run says what it computes with."""

import logging

import torch
import transformers

from horizon.config.versions import installed
from horizon.model.attention import all_heads, kernels_run, own_attention, suits_kernels
from horizon.model.blueprint import Blueprint
from horizon.model.kernel_checks import ATTENTION
from horizon.store.machine import usable_cores

logger = logging.getLogger(__name__)


def precision(blueprint: Blueprint) -> str:
    return "bf16 with fp8 matmuls" if blueprint.args.fp8 else "bf16" if blueprint.bf16 else "fp32"


def log_start_line(blueprint: Blueprint, *, compiled: bool, flat: bool) -> None:
    device, model = blueprint.device, blueprint.skeleton
    where = f"the {torch.cuda.get_device_name(device)} ({device})" if blueprint.on_gpu else "the CPU"
    attention = own_attention(model)
    if flat and kernels_run(device, model.dtype) and suits_kernels(model):
        attention = "variable-length flash"
        if any(heads.needs_tiles for heads in all_heads(model)):
            attention = "tiled" if ATTENTION in blueprint.trusted_kernels else "plain"
    logger.info(
        "Computing on %s in %s, with %s kernels and %s attention. Host cores: %d. "
        "Horizon %s, torch %s, transformers %s.",
        where,
        precision(blueprint),
        "compiled" if compiled else "uncompiled",
        attention,
        usable_cores(),
        installed("horizon-train"),
        torch.__version__,
        transformers.__version__,
    )
