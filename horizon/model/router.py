"""The experts' load-balancing loss, which transformers computes once for each of the user's micro-batches.

Note [Router loss of a flat batch]
The loss is a product of two means over a micro-batch, so a flat batch that joins several micro-batches needs one term
for each. The formula and its coefficient are the model's own, in its outermost forward. So that forward is called once
for each micro-batch. The decoder inside it runs only the first time, and each call sees only its own router logits.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from transformers import PreTrainedModel

from horizon.data.batch import Batch

_decode: ContextVar[Callable[..., Any] | None] = ContextVar("decode", default=None)


class RouterLoss:
    """A wrapper that makes a model's `loss` the sum of its router losses. See Note [Router loss of a flat batch]."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._decoder_forward = model.base_model.forward

        @functools.wraps(self._decoder_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (_decode.get() or self._decoder_forward)(*args, **kwargs)

        model.base_model.forward = forward

    def summed(self, call_model: Callable[[], Any], batch: Batch) -> Any:
        """The model's output for `batch`. It sets a context variable, so call it in a copy of the context."""
        if not (groups := batch.router_groups):
            return call_model()
        outputs: Iterator[Any] | None = None

        def decode(*args: Any, **kwargs: Any) -> Any:
            nonlocal outputs
            outputs = outputs or _by_group(self._decoder_forward(*args, **kwargs), groups)
            return next(outputs)

        _decode.set(decode)
        *earlier, last = (call_model() for _ in groups)
        if last.loss is not None:
            last.loss = sum((output.loss for output in earlier), last.loss)
        return last


def _by_group(output: Any, groups: list[int]) -> Iterator[Any]:
    layers = [logits.split(groups, dim=-2) for logits in output.router_logits]
    for index in range(len(groups)):
        yield dataclasses.replace(output, router_logits=tuple(parts[index] for parts in layers))
