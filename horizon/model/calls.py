"""One call of a block, as flat lists of the tensors that go in and come out.

Note [Side outputs]
A block's return value is not all that it gives out. It may write keys and values into a dict that later blocks read,
and transformers' hooks collect its router logits. Both are found here and count as outputs, or their gradients
would be lost.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree
from transformers.utils.output_capturing import _active_collector

from horizon.model.kernels import SHARED_KEYS


class Tree:
    """A nest of containers with its tensors taken out."""

    def __init__(self, leaves: list[Any], structure: pytree.TreeSpec) -> None:
        self._leaves, self._structure = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure

    @staticmethod
    def split(nest: Any) -> tuple["Tree", list[Tensor]]:
        leaves, structure = pytree.tree_flatten(nest)
        return Tree(leaves, structure), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


class Call:
    """One call of a block. The thread in the model's forward makes and finishes it, and the engine invokes it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        self._shared = {key: value for key, value in arguments.items() if isinstance(value, list | dict | UserDict)}
        self._collector = _active_collector.get() or {}
        # Hooks on the block itself run outside the call. Only those of its submodules fire within it.
        self._collected = [key for key, value in self._collector.items() if isinstance(value, list)]
        contents = {key: _contents(container) for key, container in self._shared.items()}
        self._arguments, self.inputs = Tree.split(arguments | contents)
        self.has_side_outputs = bool(self._shared.keys() - {SHARED_KEYS} or self._collected)
        """Other than shared keys and values, which a compiled block can give out."""

    def invoke(
        self, forward: Callable[[tuple[Any, ...], dict[str, Any]], Any], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Call `forward` with `inputs` in place of the caller's tensors, and give every tensor that came out."""
        arguments = self._arguments.fill(inputs)
        before = {key: arguments[key] for key in self._shared}
        arguments |= {key: _refill(copy.copy(self._shared[key]), before[key]) for key in self._shared}
        collected: dict[str, list[Any]] = {key: [] for key in self._collected}
        token = _active_collector.set(collected)
        try:
            result = forward(
                tuple(value for key, value in arguments.items() if isinstance(key, int)),
                {key: value for key, value in arguments.items() if isinstance(key, str)},
            )
        finally:
            _active_collector.reset(token)
        written = {
            key: {k: v for k, v in _contents(arguments[key]).items() if k not in old or v is not old[k]}
            for key, old in before.items()
        }
        self._outputs, outputs = Tree.split((result, written, collected))
        return outputs

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Hand the side outputs to their readers, and give the return value. See Note [Side outputs]."""
        result, written, collected = self._outputs.fill(outputs)
        for key, entries in written.items():
            _refill(self._shared[key], entries)
        for key, values in collected.items():
            self._collector[key].extend(values)
        return result


def _contents(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container) if isinstance(container, list) else container.items())


def _refill(container: Any, entries: dict[Any, Any]) -> Any:
    for key, value in entries.items():
        if isinstance(container, list) and key == len(container):
            container.append(value)
        else:
            container[key] = value
    return container
