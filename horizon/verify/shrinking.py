"""A tiny model of any architecture: narrow, and with only as many layers as it takes to have one of each kind."""

import copy
import functools
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from horizon.model.skeleton import auto_class
from horizon.verify.widths import ConfigDict, narrow, rebuild

_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "decoder_layers", "encoder_layers")
_PATTERN_KEYS = ("layer_types", "layers_block_type")
"""Some configurations give their depth only by the length of these."""
_DEPTHS = (4, 6, 8, 12, 18, 24)
_LAYER_INDICES = re.compile(r"(layers|layer_ids|layer_indices|layers_indices|indexes|idxs)$")


def shrink(config: PreTrainedConfig, *, trust_remote_code: bool = False) -> PreTrainedConfig:
    """A configuration of the same structure, whose model runs in a moment on the CPU."""
    config = narrow(config)
    kinds = structure(config, trust_remote_code)
    for path in list(_stack_paths(config.to_dict())):
        least = _deepest_feature(config) if path == ("vision_config",) else 0
        for depth in (depth for depth in _DEPTHS if depth >= least):
            settings = config.to_dict()
            stack = functools.reduce(operator.getitem, path, settings)
            if depth >= _depth(stack):
                break
            # A model may reject a depth in any way it likes. It then stays deeper, which costs only time.
            with suppress(Exception):
                if _cut(stack, depth) and structure(cut := rebuild(config, settings), trust_remote_code) >= kinds:
                    config = cut
                    break
    return config


def structure(config: PreTrainedConfig, trust_remote_code: bool = False) -> set[tuple[Any, ...]]:
    """The kinds of layer and of other module in a model, whatever their sizes and however many there are of each."""
    with torch.device("meta"):
        model = auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)  # type: ignore[attr-defined]
    kinds: set[tuple[Any, ...]] = set(_module_kinds(model))
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList):
            kinds.update((frozenset(_module_kinds(layer)),) for layer in stack if layer is not None)
    return kinds


def _module_kinds(module: nn.Module) -> Iterator[tuple[Any, ...]]:
    """For each module: its name without indices, its class, its flags and its parameters' names."""
    for name, part in module.named_modules():
        flags = {
            (key, value) for key, value in vars(part).items() if isinstance(value, bool | str | None) and key[0] != "_"
        }
        yield re.sub(r"\d+", "", name), type(part).__name__, frozenset(flags), tuple(part._parameters)


def _deepest_feature(config: PreTrainedConfig) -> int:
    """A vision-language model names the layers of its tower that it reads, counting from either end."""
    layers = getattr(config, "vision_feature_layers", None) or getattr(config, "vision_feature_layer", None) or 0
    return abs(layers) if isinstance(layers, int) else max(map(abs, layers))


def _stack_paths(settings: ConfigDict) -> Iterator[tuple[str, ...]]:
    """The path of keys to each nested configuration that has layers, such as a vision tower."""
    if _depth(settings):
        yield ()
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from ((key, *path) for path in _stack_paths(value))


def _depth(settings: ConfigDict) -> int:
    counts = [settings[key] for key in _DEPTH_KEYS if isinstance(settings.get(key), int)]
    return max(counts or [len(settings.get(key) or ()) for key in _PATTERN_KEYS])


def _cut(settings: ConfigDict, depth: int) -> bool:
    """Cut the settings to the first `depth` layers. False if that loses one of the kinds of layer that they list."""
    full, patterns, complete = _depth(settings), [], True
    for key, value in settings.items():
        if key in _DEPTH_KEYS and isinstance(value, int):
            settings[key] = min(value, depth)
        elif key == "num_kv_shared_layers" and value:
            settings[key] = min(value, max(2, depth // 3))  # They are counted from the end.
        elif key == "per_layer_config" and value:
            settings[key] = {index: layer for index, layer in value.items() if int(index) < depth}
        elif isinstance(value, list) and len(value) == full and value != list(range(full)):
            settings[key] = value[:depth]
            patterns.append(list(map(str, value)))
        elif isinstance(value, list) and value and _LAYER_INDICES.search(key):
            settings[key] = [index for index in value if index < depth]
            complete = complete and bool(settings[key])
    return complete and all(set(pattern[:depth]) == set(pattern) for pattern in patterns)
