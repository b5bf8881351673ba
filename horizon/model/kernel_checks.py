"""Checking a Triton kernel's results on this GPU before a run trusts it.

Some releases of Triton compile some kernels wrongly for some GPUs, and nothing but the numbers shows it. So each kernel
is held against plain torch in fp32, for the model's own sizes of heads. A pass is remembered.
"""

import functools
import importlib.metadata
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.errors import first_paragraph
from horizon.model import attention, delta_rule, scans
from horizon.model.tiled_attention import MAX_HEAD_SIZE, Scoring, plain_attention, tiled_attention
from horizon.store.machine import can_compile, missing_build_tool, remembered

logger = logging.getLogger(__name__)

TOLERANCE = 0.03
"""Several times bf16's rounding, and far below the errors of 0.5 that have been reported for miscompiled kernels."""
_LENGTHS = [333, 1, 70, 130]
"""Documents that span several tiles, and that end within one."""
_WINDOW, CHECKED_CAP = 200, 2.0
ATTENTION, SCAN = "attention", "linear attention"


@dataclass(frozen=True)
class Check:
    """One kernel, for one size of heads."""

    kind: str
    sizes: tuple[Any, ...]
    error: Callable[[], float]
    """Runs it, and gives the largest relative error of its output and any gradients."""

    def fault(self) -> str | None:
        if tool := missing_build_tool():
            return f"it cannot be built with no {tool}"
        try:
            with torch.enable_grad():
                error = self.error()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's compiler and another project's code run here.
            return f"it fails with {type(failure).__name__}: {first_paragraph(failure)[:200]}"
        return None if error <= TOLERANCE else f"its results are off by {error:.0%}"

    def warn(self, fault: str) -> None:
        logger.warning(
            "The kernel for %s is not used, because on this GPU with Triton %s %s. Plain PyTorch takes its place, "
            "which is slower and needs more memory.",
            self.kind,
            _version("triton"),
            fault,
        )


def checks_for(model: PreTrainedModel, device: torch.device) -> Iterator[Check]:
    """Of the Triton kernels that this model would run."""
    return _checks(model, device) if attention.kernels_run(device, model.dtype) else iter(())


def needed_kernels(model: PreTrainedModel) -> set[str]:
    return {check.kind for check in _checks(model, torch.device("meta"))}


def _checks(model: PreTrainedModel, device: torch.device) -> Iterator[Check]:
    for heads in sorted(attention.all_heads(model)):
        if heads.needs_tiles and max(heads.key_size, heads.value_size) <= MAX_HEAD_SIZE:
            yield Check(ATTENTION, heads, functools.partial(attention_error, heads, device))
    for sizes, layer in {scans.sizes_of(each): each for each in model.modules() if scans.is_delta_net(each)}.items():
        yield Check(SCAN, sizes, functools.partial(scan_error, layer, device))


def trusted_kernels(model: PreTrainedModel, device: torch.device) -> frozenset[str]:
    """The kinds whose checks all pass. Of any other, this says that a slower path is taken."""
    passed: dict[str, bool] = {}
    for check in checks_for(model, device):
        key = [check.kind, check.sizes, torch.cuda.get_device_name(device), _versions(), can_compile()]
        if fault := remembered("kernel", key, check.fault, worth_keeping=lambda fault: fault is None):
            check.warn(fault)
        passed[check.kind] = passed.get(check.kind, True) and not fault
    return frozenset(kind for kind, ok in passed.items() if ok)


def _version(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "(none)")


@functools.cache
def _versions() -> list[str]:
    sources = [Path(delta_rule.__file__), *sorted(Path(__file__).parent.glob("tiled_attention*.py"))]
    return [torch.__version__, _version("triton"), _version("fla-core"), *(path.read_text() for path in sources)]


def attention_error(heads: attention.Heads, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
    draw, tokens = drawer(device, dtype), sum(_LENGTHS)
    operands = [draw(tokens, 4, heads.key_size), draw(tokens, 2, heads.key_size), draw(tokens, 2, heads.value_size)]
    bounds = torch.tensor([0, *itertools.accumulate(_LENGTHS)], dtype=torch.int32, device=device)

    def scoring(sinks: Tensor | None = None) -> Scoring:
        return Scoring(heads.key_size**-0.5, _WINDOW, CHECKED_CAP * heads.capped, sinks)

    def plain(*given: Tensor) -> Tensor:
        return _each_document(functools.partial(plain_attention, scoring(*given[3:])), *given[:3])

    def kernel(query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> Tensor:
        return tiled_attention(scoring(*sinks), query, key, value, bounds)

    # A positive gradient for positive values, so that the sinks' gradient is no sum of terms that cancel.
    operands[2] += heads.sinks
    incoming = draw(tokens, 4, heads.value_size) + heads.sinks
    return _largest_error(kernel, plain, operands + [draw(4)] * heads.sinks, incoming)


def scan_error(layer: nn.Module, device: torch.device) -> float:
    draw, tokens = drawer(device, torch.bfloat16), sum(_LENGTHS)
    key_heads, heads, key_size, value_size = scans.sizes_of(layer)
    # A slow decay, so that the state reaches across chunks.
    decay, beta = -0.03 * draw(tokens, heads).float().abs(), draw(tokens, heads).sigmoid()
    operands = [*(draw(tokens, key_heads, key_size) for _ in "qk"), draw(tokens, heads, value_size), decay, beta]
    documents = scans.ScannedDocuments(_LENGTHS, device, has_kernel=True)

    def plain(query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        query, key = (each.repeat_interleave(heads // key_heads, 2) for each in (query, key))
        return scans.plain_scan(layer)(query, key, *others, use_qk_l2norm_in_kernel=True)[0]

    kernel = functools.partial(scans.with_kernel, documents, normalize=True)
    return _largest_error(kernel, functools.partial(_each_document, plain), operands, draw(tokens, heads, value_size))


def drawer(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _each_document(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    documents = zip(*(tensor[None].split(_LENGTHS, 1) for tensor in operands), strict=True)
    return torch.cat([function(*document)[0] for document in documents])


def _largest_error(
    kernel: Callable[..., Tensor], plain: Callable[..., Tensor], operands: list[Tensor], incoming: Tensor
) -> float:
    def results(function: Callable[..., Tensor], given: list[Tensor]) -> list[Tensor]:
        output = function(*(inputs := [tensor.detach().requires_grad_() for tensor in given]))
        return [output.detach(), *torch.autograd.grad(output, inputs, incoming.to(output.dtype))]

    pairs = zip(results(kernel, operands), results(plain, [tensor.float() for tensor in operands]), strict=True)
    errors = torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs])
    return float(errors.nan_to_num(1.0).max())
