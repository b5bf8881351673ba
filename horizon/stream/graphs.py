"""The autograd graph of one call of one block, cut off from the rest so that the engine can run it when it chooses.

Note [Saved views]
A graph saves views of its unit's slot and of its input. By backward the slot has been freed and the weights uploaded
elsewhere, and the input may have been to the host and back. So a saved view is kept as its geometry alone, and is laid
over the current buffer when backward asks for it.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from horizon.stream.stash import StashedInput, geometry, storage_address, view_over


class Graph:
    """The autograd graph of one block for one micro-batch."""

    def __init__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        self.inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        self._versions = [tensor._version for tensor in self.inputs]
        self._parameters = parameters
        self.stashed: StashedInput | None = None

    def forward(self, call: Callable[[list[Tensor]], list[Tensor]], slot: Callable[[], Tensor] | None) -> list[Tensor]:
        """Record `call`, and give its outputs detached. `slot` finds the weights, if they will move before backward."""
        buffers = filter(None, [slot, self.stashed.buffer if self.stashed else None])
        movable = {storage_address(buffer()): buffer for buffer in buffers}
        # Only if something moves: the hooks cost two Python calls for each saved tensor, which slows a small model.
        with saved_tensors_hooks(functools.partial(_pack, movable), _unpack) if movable else nullcontext():
            outputs = call(self.inputs)
        self._edges = [get_gradient_edge(output) if output.requires_grad else None for output in outputs]
        self.differentiable = [edge is not None for edge in self._edges]
        return [output.detach() for output in outputs]

    def backward(
        self, output_gradients: Sequence[Tensor | None], add: Callable[[Tensor, Tensor], None]
    ) -> list[Tensor | None]:
        """Hand each parameter and its gradient to `add`, and give the gradients of the inputs."""
        if [tensor._version for tensor in self.inputs] != self._versions:
            raise RuntimeError("the model changed a block's input in place, so the block cannot be recomputed")
        inputs, edges = self.inputs, self._edges
        self.inputs, self._edges = [], []
        pairs = [(e, g) for e, g in zip(edges, output_gradients, strict=True) if e is not None and g is not None]
        if not pairs:
            return [None] * len(inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        roots, root_gradients = zip(*pairs, strict=True)
        found = torch.autograd.grad(roots, [*wanted, *self._parameters], root_gradients, allow_unused=True)
        for parameter, gradient in zip(self._parameters, found[len(wanted) :], strict=True):
            if gradient is not None:
                add(parameter, gradient)
        remaining = iter(found)
        return [next(remaining) if tensor.requires_grad else None for tensor in inputs]


def _pack(movable: dict[int, Callable[[], Tensor]], tensor: Tensor) -> tuple[Any, Any]:
    """See Note [Saved views]."""
    buffer = movable.get(storage_address(tensor)) if tensor.numel() else None
    return (buffer, geometry(tensor)) if buffer else (tensor.detach(), tensor._version)


def _unpack(packed: tuple[Any, Any]) -> Tensor:
    saved, detail = packed
    if not isinstance(saved, Tensor):
        return view_over(saved(), detail)
    # Autograd makes this check itself only when there are no hooks.
    if saved._version != detail:
        raise RuntimeError("the model changed a tensor in place that backward needs")
    return saved
