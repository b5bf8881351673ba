"""Running a block under an activation policy, with fused kernels from `torch.compile` where they pay."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.attention.varlen  # registers its operator
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

from horizon.model import delta_rule, experts, tiled_attention
from horizon.model.adapters import is_adapted
from horizon.model.blocks import compiles_whole, is_dense

Policy = Literal["keep", "products", "attention", "recompute", "host"]
"""What a block holds from forward to backward: everything; its input and the outputs of its matmuls and attention; its
input and attention output; its input; or nothing, with the input in host memory."""

_ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._flash_attention_forward.default,
    torch.ops.torch_attn._varlen_attn.default,
    tiled_attention.attend._opoverload,
    delta_rule.scan._opoverload,
]
_MATMUL_OPERATORS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_mm.default,
    torch.ops.aten.max.default,  # The scale of an FP8 operand is one number, and takes a whole pass to find.
    experts.grouped_linear._opoverload,
    # The experts' products are in this order. If it were worked out again, a near tie could fall the other way.
    experts.sort_by_expert._opoverload,
]
_SELECTIVE_OPTIONS: dict[str, Any] = {"use_reentrant": False}
# What a selective checkpoint keeps is no weight, so `stream/graphs.py` need not see it. Newer torch wants to be told.
if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
    _SELECTIVE_OPTIONS["respect_saved_tensors_hooks"] = False
_OPTIONS: dict[str, Any] = {
    # Otherwise a norm's kernel is chosen by the number of tokens, and a batch past the threshold compiles again.
    "triton.mix_order_reduction_non_strict_mode": True,
    # Trying a second block size for each element-wise kernel makes start-up longer, and no step measurably shorter.
    "triton.autotune_pointwise": False,
}
SHARED_KEYS = "shared_kv_states"
"""The argument in which some models' blocks leave keys and values for later ones."""
_RECOMPILE_LIMIT = 64
"""Blocks share a graph, but each combination of window, shape, grad mode and frozen weights needs its own."""


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # The class's forward, since the instance's has been replaced by the engine's pause.
    return type(module).forward(module, *args, **kwargs)


def _forward_sharing(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
    """Also gives the entries that the block wrote, since a compiled checkpoint may not change its arguments."""
    before = kwargs[SHARED_KEYS]
    after = dict(before)
    output = _forward(module, args, {**kwargs, SHARED_KEYS: after})
    return output, {key: entry for key, entry in after.items() if key not in before or _differ(entry, before[key])}


def _differ(entry: Any, other: Any) -> bool:
    """By their tensors, since the compiler cannot tell whether two tuples are one object."""
    return any(ours is not theirs for ours, theirs in zip(entry, other, strict=True))


def _recompute(forward: Any, module: nn.Module, args: Any, kwargs: Any, anchor: Tensor) -> Any:
    """`checkpoint` replays dropout only on the devices of its own tensor arguments, hence the anchor."""
    return checkpoint(lambda _: forward(module, args, kwargs), anchor, use_reentrant=False)


def _attention_contexts() -> Any:
    return create_selective_checkpoint_contexts(_ATTENTION_OPERATORS)


def _products_contexts() -> Any:
    return create_selective_checkpoint_contexts(_ATTENTION_OPERATORS + _MATMUL_OPERATORS)


# Torch caches a graph with a selective checkpoint for later runs only if its policy can be pickled and has this key.
_attention_contexts.cache_hash = repr(_ATTENTION_OPERATORS)  # type: ignore[attr-defined]
_products_contexts.cache_hash = repr(_ATTENTION_OPERATORS + _MATMUL_OPERATORS)  # type: ignore[attr-defined]


def _keep_attention(forward: Any, module: nn.Module, args: Any, kwargs: Any, anchor: Tensor) -> Any:
    return checkpoint(
        lambda _: forward(module, args, kwargs), anchor, context_fn=_attention_contexts, **_SELECTIVE_OPTIONS
    )


def _keep_products(forward: Any, module: nn.Module, args: Any, kwargs: Any, anchor: Tensor) -> Any:
    return checkpoint(
        lambda _: forward(module, args, kwargs), anchor, context_fn=_products_contexts, **_SELECTIVE_OPTIONS
    )


# A function for each, because the compiler takes a checkpoint's policy only as a constant.
_WRAPPERS: dict[Policy, Callable[..., Any]] = {
    "host": _recompute,
    "recompute": _recompute,
    "attention": _keep_attention,
    "products": _keep_products,
}


def _mark_dynamic(nest: Any) -> None:
    """Tell the compiler that every dimension may change size, except each tensor's feature dimension."""
    tensors = [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]
    length = tensors[0].shape[-2] if tensors and tensors[0].ndim > 1 else None
    for tensor in tensors:
        # Positions and masks end in the length, not in features.
        ends_in_length = tensor.shape[-1:] == (length,)
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim - (not ends_in_length))))


@functools.cache
def _without_hub_kernels(cls: type[nn.Module]) -> type[nn.Module]:
    """The `kernels` package wraps some layers' forward in a change of a global, which no compiled checkpoint can hold.

    It only routes calls to kernels from the Hub, which a template never has.
    """
    if "_ACTIVE_KERNEL_FUNCS" not in getattr(getattr(cls.forward, "__code__", None), "co_names", ()):
        return cls
    return type(cls.__name__, (cls,), {"forward": cls.forward.__wrapped__, "__module__": cls.__module__})  # type: ignore[attr-defined]


def _has_router(module: nn.Module) -> bool:
    """Whether it has experts within it, and so the router whose output transformers may collect."""
    return any(experts.is_grouped(part) for part in module.modules() if part is not module)


class Kernels:
    """The caller of blocks and their parts, compiled or not. It changes the modules it is given, not their classes."""

    def __init__(self, device: torch.device, *, fused: bool, random: bool) -> None:
        self.can_compile, self._random = fused, random
        self.compiles = fused
        """Whether this step uses compiled kernels. A run too short to repay compiling turns it off."""
        self.dynamic_shapes = False
        """Whether graphs that are compiled from now on must take batches of any size."""
        self.graph_breaks = False
        """Whether attention or a scan leaves the compiled graph, so that a block is several graphs."""
        self._anchor = torch.empty(0, device=device)
        functions: list[Callable[..., Any]] = [_forward, _forward_sharing, *_WRAPPERS.values()]
        self._compiled = {function: self.fuse(function) for function in functions}
        self._whole: set[nn.Module] = set()
        self._mlps: dict[nn.Module, nn.Module] = {}
        if fused:
            # It warns every user of a selective checkpoint about in-place operators, which the kept ones are not.
            logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled whenever `compiles` is set. A run that never sets it never imports the compiler."""
        compiled = functools.cache(lambda: torch.compile(function, options=_OPTIONS))

        def call(*args: Any) -> Any:
            if not self.compiles:
                return function(*args)
            # From torch 2.12 a setting holds only on the thread that made it, and blocks run on many threads.
            if not torch.compiler.is_compiling() and torch._dynamo.config.recompile_limit < _RECOMPILE_LIMIT:
                torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
            return compiled()(*args)

        return call

    def prepare_block(self, block: nn.Module, *, hooked: bool) -> None:
        """If it is `hooked`, transformers collects outputs of its parts, which no compiled graph can give out."""
        for part in block.modules() if self.can_compile else ():
            part.__class__ = _without_hub_kernels(type(part))  # type: ignore[arg-type]
        if self.can_compile and compiles_whole(block) and not hooked:
            self._whole.add(block)
        elif self.can_compile:
            self._fuse_parts(block)
        mlp = getattr(block, "mlp", None)
        if isinstance(mlp, nn.Module) and is_dense(mlp) and not self._random:
            self._mlps[block] = mlp

    def prepare_norm(self, norm: nn.Module) -> None:
        if self.can_compile:
            norm.forward = functools.partial(self._part, norm)

    def tile_mlps(self, tokens: int) -> None:
        """From now on, run each MLP on slices of at most `tokens`, so that its wide activations stay small."""
        for block, mlp in self._mlps.items():
            if block in self._whole:
                self._whole.remove(block)
                self._fuse_parts(block)
            mlp.forward = functools.partial(self._tiled, mlp, tokens)

    def call_block(self, block: nn.Module, policy: Policy, side_outputs: bool, args: Any, kwargs: Any) -> Any:
        """`side_outputs` says that the block may give out more than its result and any shared keys."""
        if not (self.compiles and block in self._whole and not side_outputs):
            return self._call_in_parts(block, policy, args, kwargs)
        if (shared := kwargs.get(SHARED_KEYS)) is None:
            return self._call_whole(_forward, block, policy, args, kwargs)
        output, written = self._call_whole(_forward_sharing, block, policy, args, kwargs | {SHARED_KEYS: dict(shared)})
        shared.update(written)
        return output

    def _call_whole(self, forward: Any, block: nn.Module, policy: Policy, args: Any, kwargs: Any) -> Any:
        if self.dynamic_shapes:
            _mark_dynamic((args, kwargs))
        if policy == "keep" or not torch.is_grad_enabled():
            return self._compiled[forward](block, args, kwargs)
        # One graph of forward and recomputation drops the work that backward does not need, such as the last
        # projection. With dropout, the compiled forward is called twice instead, so that both draw the same masks.
        if self._random or self.graph_breaks:
            return _recompute(self._compiled[forward], block, args, kwargs, self._anchor)
        return self._compiled[_WRAPPERS[policy]](forward, block, args, kwargs, self._anchor)

    def _call_in_parts(self, block: nn.Module, policy: Policy, args: Any, kwargs: Any) -> Any:
        if policy == "keep" or not torch.is_grad_enabled():
            return _forward(block, args, kwargs)
        # Compiled parts hide their attention from the selective checkpoint, so they recompute it. So does dropout:
        # a kept operator is skipped and draws no random numbers, so those after it would get the wrong ones.
        selective = not self.compiles and not self._random
        return (_WRAPPERS[policy] if selective else _recompute)(_forward, block, args, kwargs, self._anchor)

    def _fuse_parts(self, module: nn.Module) -> None:
        """For when a block cannot be compiled whole: its norms, attention, MLPs and grouped experts still can.

        A list of experts is left out, because each expert gets another number of tokens in every call.
        """
        for child in () if isinstance(module, nn.ModuleList) else module.children():
            projections = sum(isinstance(part, nn.Linear | Conv1D) or is_adapted(part) for part in child.children())
            worth_a_graph = projections > 1 or "Norm" in type(child).__name__ or experts.is_grouped(child)
            if worth_a_graph and compiles_whole(child) and (is_dense(child) or not _has_router(child)):
                child.forward = functools.partial(self._part, child)
            else:
                self._fuse_parts(child)

    def _part(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.compiles and self.dynamic_shapes:
            _mark_dynamic((args, kwargs))
        return self._compiled[_forward](module, args, kwargs)

    def _tiled(self, mlp: nn.Module, tokens: int, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].shape[-2] == 1:
            return self._part(mlp, *args, **kwargs)
        hidden: Tensor = args[0]
        tiles = hidden.split(max(1, tokens // hidden.shape[:-2].numel()), dim=-2)
        # Contiguous, because GPT-2's projections take a view of their input.
        return torch.cat([checkpoint(self._part, mlp, t.contiguous(), use_reentrant=False) for t in tiles], dim=-2)
