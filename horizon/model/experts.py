"""Experts as grouped matrix products, with nothing in their way that the compiler cannot fuse.

Each choice of an expert by a token is a row, and the rows are sorted by expert. Copying tokens to their rows and adding
rows up by token are each other's gradient, and both only gather, so no sum depends on the order of atomic additions.
The router's weights are applied before the last projection, whose output backward therefore does not need.

Note [Opaque functions]
If Dynamo traces into an autograd function, torch 2.11 saves its output even in a block that recomputes everything, and
the rows are many times the block's input. So these functions go into the graph whole, and only AOTAutograd traces them.
`is_compiling` is false then, so their caller tells them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from horizon.model.device import is_hopper

_NAME = "horizon_grouped"
_ALIGNMENT = 8
"""The elements of bf16 that the GPU's kernel wants each line of a matrix to be a multiple of."""
_MOST_GROUPS = 1023


def use_grouped_experts(model: PreTrainedModel) -> None:
    """For experts that look their forward up in transformers' registry, and are two projections around a gate."""
    stacks: list[Any] = [module for module in model.modules() if _is_registered(module)]
    # They share the setting.
    if not any(getattr(stack, "has_post_expert_norm", False) for stack in stacks):
        for stack in stacks:
            stack.config._experts_implementation_internal = _NAME


def is_grouped(module: Any) -> bool:
    return _is_registered(module) and module.config._experts_implementation == _NAME


def _is_registered(module: nn.Module) -> bool:
    return {"has_gate", "is_transposed"} <= vars(module).keys()


def _forward(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is [tokens, size]. `choices` and `weights` are [tokens, experts for each]."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    first, last = getattr(experts, name), experts.down_proj
    count, dtype, transposed = last.shape[0], last.dtype, experts.is_transposed
    choice_of_row, row_of_choice, expert_of_row, ends = sort_by_expert(choices, count)
    token_of_row, compiled = choice_of_row // choices.shape[1], torch.compiler.is_compiling()
    rows = _ToRows.apply(hidden.to(dtype), token_of_row, row_of_choice, compiled)
    rows = grouped_linear(rows, first, ends, transposed)
    if experts.has_bias:
        rows = rows + _BiasOfRow.apply(getattr(experts, f"{name}_bias"), expert_of_row)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = rows * _ToRows.apply(weights.reshape(-1, 1), choice_of_row, row_of_choice.view(-1, 1), compiled)
    rows = grouped_linear(rows.to(dtype), last, ends, transposed)
    output = _ToTokens.apply(rows, token_of_row, row_of_choice, compiled)
    if experts.has_bias:
        weight_of_expert = (_one_hot(choices, count) * weights[..., None]).sum(1)
        output = output + weight_of_expert.to(dtype) @ experts.down_proj_bias
    return output.to(hidden.dtype)


def _one_hot(indices: Tensor, count: int) -> Tensor:
    """Torch's own waits for the device, to check the indices."""
    return indices[..., None] == torch.arange(count, device=indices.device)


def _sum_rows(rows: Tensor, row_of_choice: Tensor, compiled: bool) -> Tensor:
    if not compiled:
        return rows[row_of_choice].sum(1)
    # Written out, it is compiled to an element-wise kernel, which is faster than a reduction over so few.
    first, *others = (rows[column] for column in row_of_choice.unbind(1))
    total = sum((each.float() for each in others), first)
    # Compiled by torch 2.11, an autograd function that ends in a cast which changes nothing has a gradient of zero.
    return total if total.dtype == rows.dtype else total.to(rows.dtype)


@torch.compiler.allow_in_graph  # See Note [Opaque functions].
class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, row_of_choice: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(row_of_choice)
        ctx.compiled = compiled
        return tokens[token_of_row]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _sum_rows(gradient, ctx.saved_tensors[0], ctx.compiled), None, None, None


@torch.compiler.allow_in_graph
class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, row_of_choice: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_rows(rows, row_of_choice, compiled)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient[ctx.saved_tensors[0]], None, None, None


@torch.compiler.allow_in_graph
class _BiasOfRow(torch.autograd.Function):
    """Its gradient is a matrix product, which sums in fp32."""

    @staticmethod
    def forward(ctx: Any, biases: Tensor, expert_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(expert_of_row)
        ctx.count = biases.shape[0]
        return biases[expert_of_row]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _one_hot(ctx.saved_tensors[0], ctx.count).to(gradient.dtype).T @ gradient, None


@torch.library.custom_op("horizon::sort_by_expert", mutates_args=())
def sort_by_expert(choices: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's place in the flattened `choices`, each choice's row, each row's expert, and where each expert ends."""
    narrow = torch.int16 if count < 1 << 15 else torch.int32  # A radix sort makes one pass for each byte.
    expert_of_row, choice_of_row = choices.flatten().to(narrow).sort(stable=True)
    places = torch.arange(choices.numel(), device=choices.device)
    row_of_choice = torch.empty_like(places).scatter_(0, choice_of_row, places).view(choices.shape)
    experts = torch.arange(count, dtype=narrow, device=choices.device)
    ends = torch.searchsorted(expert_of_row, experts, right=True, out_int32=True)
    return choice_of_row, row_of_choice, expert_of_row.long(), ends


@sort_by_expert.register_fake
def _(choices: Tensor, count: int) -> tuple[Tensor, ...]:
    shapes = (choices.numel(),), choices.shape, (choices.numel(),)
    return *(choices.new_empty(shape, dtype=torch.long) for shape in shapes), choices.new_empty(
        count, dtype=torch.int32
    )


def _kernel_takes(ends: Tensor, *matrices: Tensor) -> bool:
    aligned = all(each.dtype == torch.bfloat16 and not each.shape[-1] % _ALIGNMENT for each in matrices)
    return ends.is_cuda and len(ends) <= _MOST_GROUPS and aligned


def _groups(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


@torch.library.custom_op("horizon::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """`weights` is [experts, outputs, inputs], or if `transposed` [experts, inputs, outputs]."""
    matrices = weights if transposed else weights.mT
    if _kernel_takes(ends, rows, weights, weights.mT):
        return nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    return torch.cat([rows[group] @ matrix for group, matrix in zip(_groups(ends), matrices, strict=True)])


@grouped_linear.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2 if transposed else 1])


@torch.library.custom_op("horizon::grouped_outer_products", mutates_args=())
def _grouped_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Summed over each expert's rows."""
    if not _kernel_takes(ends, left, right):
        return torch.stack([left[group].T @ right[group] for group in _groups(ends)])
    sums = nn.functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    if is_hopper(left.device):
        return sums
    # Other kernels may leave an empty group's result unwritten: https://github.com/pytorch/pytorch/issues/172439
    return sums.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


@_grouped_outer_products.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, ctx.transposed = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    of_rows = grouped_linear(gradient, weights, ends, not ctx.transposed) if ctx.needs_input_grad[0] else None
    factors = (rows, gradient) if ctx.transposed else (gradient, rows)
    return of_rows, _grouped_outer_products(*factors, ends) if ctx.needs_input_grad[1] else None, None, None


grouped_linear.register_autograd(_backward, setup_context=_save)
ExpertsInterface.register(_NAME, _forward)
