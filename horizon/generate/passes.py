"""The two kinds of pass through the model's own forward: reading prompts, and adding one token to every row."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from horizon.generate.cache import RowCache, column_tensors
from horizon.generate.cuda_graph import RecordedStep, record
from horizon.generate.sampling import Sampling, draw
from horizon.model.attention import own_attention
from horizon.model.scans import is_delta_net
from horizon.model.span_attention import step_attention, using_attention
from horizon.model.units import Site
from horizon.stream.inference import CallSite, Inference


@dataclass
class Prefill:
    """A batch of prompts that the model has read."""

    cache: Cache
    logits: Tensor
    """Of each prompt's first new token."""
    layer_of: dict[Site, int]
    """The layer of the cache that each block put its keys in, if it was just one."""


def prefill(inference: Inference, prompts: Sequence[Sequence[int]]) -> Prefill:
    """As transformers does it: padded on the left, into its own cache. It is not compiled, as its shapes vary."""
    template, longest = inference.template, max(map(len, prompts))
    # Any token can pad, as long as the model takes it. Each prompt's first is known to be one.
    ids = torch.tensor([[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    positions = torch.arange(longest) - torch.tensor([longest - len(prompt) for prompt in prompts])[:, None]
    cache, layer_of = DynamicCache(config=template.model.config), {}
    for layer in (layer for layer in cache.layers if hasattr(layer, "sliding_window")):
        # Every key is kept, and the model's mask decides. A config may name a window that the model does not apply.
        layer.sliding_window = longest + 1

    def call_site(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        empty = [index for index, layer in enumerate(cache.layers) if not column_tensors(layer)]
        output = template.kernels.call_block(site.module, "keep", True, args, kwargs)
        if len(filled := [index for index in empty if column_tensors(cache.layers[index])]) == 1:
            layer_of[site] = filled[0]
        return output

    template.kernels.compiles = False
    operands = (tensor.to(template.device) for tensor in (ids, positions.clamp_min(0), positions >= 0))
    return Prefill(cache, _logits(inference, call_site, own_attention(template.model), cache, *operands), layer_of)


class Decoder:
    """The rows on the device: their cache, and the step that adds a token to each. See Note [One column]."""

    def __init__(
        self, inference: Inference, cache: RowCache, layer_of: dict[Site, int], sampling: Sampling, *, compiled: bool
    ) -> None:
        self._inference, self.cache, self._sampling, self._compiled = inference, cache, sampling, compiled
        self._device = device = inference.template.device
        self._views = {site: cache.for_layer(index) for site, index in layer_of.items()}
        self._delta_nets = {site for site in inference.template.sites if any(map(is_delta_net, site.module.modules()))}
        """They find their state by their layer's number, so each would be compiled anew."""
        self._columns = torch.arange(cache.width, device=device)
        # A step's inputs: each row's token and start, then the column; and each row's random numbers.
        self._integers = torch.zeros(2 * cache.rows + 1, dtype=torch.int64, device=device)
        self._numbers = torch.zeros(cache.rows, 2, dtype=torch.float64, device=device)
        self._recorded: RecordedStep | None = None

    def record_steps(self) -> bool:
        """Make each step one CUDA graph, if the model allows that. It writes to the cache, so no row may be in use."""
        self._recorded = record(self._step_on_device, self._device)
        return self._recorded is not None

    def place(
        self, prompts: Prefill, sources: Sequence[int], rows: np.ndarray, column: int, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give `rows` the prompts `sources`, and draw their first tokens. Gives those and their log-probabilities."""
        on_device = [torch.as_tensor(values, device=self._device) for values in (sources, rows, numbers)]
        self.cache.place(prompts.cache, on_device[0], on_device[1], column)
        return self._to_host(*draw(prompts.logits[on_device[0]], on_device[2], self._sampling))

    def step(
        self, tokens: np.ndarray, starts: np.ndarray, column: int, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put each row's last token at `column`, and draw its next. Gives those and their log-probabilities."""
        self._integers.copy_(torch.from_numpy(np.concatenate([tokens, starts, [column]])))
        self._numbers.copy_(torch.from_numpy(numbers))
        return self._to_host(*(self._recorded or self._step_on_device)())

    def _step_on_device(self) -> tuple[Tensor, Tensor]:
        template = self._inference.template
        template.kernels.compiles, template.kernels.dynamic_shapes = self._compiled, True
        tokens, starts = self._integers[:-1].view(2, -1, 1)
        column = self.cache.column.copy_(self._integers[-1])
        operands = self.cache, tokens, column - starts, (self._columns >= starts) & (self._columns <= column)
        logits = _logits(self._inference, self._call_site, step_attention(template.model), *operands)
        return draw(logits, self._numbers, self._sampling)

    def _call_site(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own(value: Any) -> Any:
            return self._views.get(site, value) if value is self.cache else value

        args, kwargs = tuple(map(own, args)), {key: own(value) for key, value in kwargs.items()}
        uncompiled = site in self._delta_nets
        return self._inference.template.kernels.call_block(site.module, "keep", uncompiled, args, kwargs)

    def _to_host(self, tokens: Tensor, log_probabilities: Tensor) -> tuple[np.ndarray, np.ndarray]:
        result = tokens.cpu().numpy(), log_probabilities.cpu().numpy()
        self._inference.forget_waits()
        return result


def _logits(
    inference: Inference,
    call_site: CallSite,
    attention: str,
    cache: Cache,
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
) -> Tensor:
    model = inference.template.model
    parameters = inspect.signature(model.forward).parameters
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": True}
    inputs[next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")] = cache
    if "position_ids" in parameters:
        inputs["position_ids"] = positions
    with using_attention(model, attention):
        return inference.last_logits(inputs, call_site)
