"""Choosing the device and the precision, and refusing a GPU that the installed torch cannot use."""

import logging
import os
import re
from typing import NamedTuple

import pynvml
import torch

from horizon.config import TrainingArguments
from horizon.errors import UsageError, first_paragraph
from horizon.store.machine import ensure_triton_cache, missing_build_tool

logger = logging.getLogger(__name__)

_BF16_CAPABILITY = (8, 0)
_TRITON_CAPABILITY = (7, 0)
_HOPPER = 9
_OR_CPU = "or set use_cpu: true to train on the CPU"


class _Card(NamedTuple):
    """An NVIDIA card as its driver describes it, which it does whether or not torch can use the card."""

    name: str
    driver: str
    cuda: tuple[int, int]
    """The newest CUDA that the driver runs."""


def choose_device(args: TrainingArguments, *, check: bool = True) -> torch.device:
    """The current GPU, or the CPU if there is none. With `check`, a GPU that is there and cannot be used is refused."""
    if args.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if args.use_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if check:
            _check_for_unused_card()
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    if check:
        _check_torch_has_kernels(device)
    ensure_triton_cache()
    return device


def uses_bf16(device: torch.device, asked: bool | None) -> bool:
    if asked is False or device.type != "cuda":
        return bool(asked)
    if not _is_older_than(device, _BF16_CAPABILITY):
        return True
    name = torch.cuda.get_device_name(device)
    if asked:
        raise UsageError(f"The {name} has no bf16: set bf16: false to compute in fp32")
    logger.warning("The %s has no bf16, so the run computes in fp32, as with bf16: false", name)
    return False


def may_fuse(device: torch.device, asked: bool | None) -> bool:
    """Whether kernels may be compiled."""
    if not (device.type == "cuda" if asked is None else asked):
        return False
    if device.type == "cuda" and _is_older_than(device, _TRITON_CAPABILITY):
        cause = f"The {torch.cuda.get_device_name(device)} is too old for Triton"
    elif missing := missing_build_tool():
        cause = f"No {missing} was found"
    else:
        return True
    logger.warning("%s, so fused kernels are left out and training is slower", cause)
    return False


def is_hopper(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] == _HOPPER


def _is_older_than(device: torch.device, capability: tuple[int, int]) -> bool:
    # AMD's cards are numbered in another way.
    return not torch.version.hip and torch.cuda.get_device_capability(device) < capability


def _check_torch_has_kernels(device: torch.device) -> None:
    """Builds for a new CUDA leave out old cards, and would fail at their first kernel."""
    built = [divmod(int(number), 10) for number in re.findall(r"(?:sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    if built and _is_older_than(device, min(built)):
        raise UsageError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}: install a build "
            f"of torch for an older CUDA and set bf16: false, {_OR_CPU}"
        )


def _check_for_unused_card() -> None:
    """Torch finds no GPU. Unless there is none, or the user hid it, the run would be far slower than they expect."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return
    card = _first_card()
    if torch.version.cuda is None:
        if card:
            logger.warning(
                "torch %s was built without CUDA, so the %s is not used: install a CUDA build, or set use_cpu: true",
                torch.__version__,
                card.name,
            )
        return
    # A driver runs every build of its own major release of CUDA.
    if card and card.cuda[0] < int(torch.version.cuda.partition(".")[0]):
        raise UsageError(
            f"The NVIDIA driver {card.driver} of the {card.name} is too old for torch {torch.__version__}, which needs "
            f"CUDA {torch.version.cuda}: update the driver, install a build of torch for CUDA {card.cuda[0]}."
            f"{card.cuda[1]}, {_OR_CPU}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        # NVML cannot describe a card whose driver was updated after the last boot.
        if card or re.search("too old|unsupported display driver", str(error)):
            which = f"the {card.name} with NVIDIA driver {card.driver}" if card else "the NVIDIA driver"
            raise UsageError(
                f"torch {torch.__version__} cannot use {which} ({first_paragraph(error)}): "
                f"check CUDA_VISIBLE_DEVICES, update the driver, {_OR_CPU}"
            ) from error


def _first_card() -> _Card | None:
    try:
        pynvml.nvmlInit()
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        return _Card(name, pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10))
    except pynvml.NVMLError:
        return None  # There is no driver, or no card.
