"""The modules that have a row for each token, and the configuration of a model whose vocabulary has grown.

Note [New tokens]
Whether `added_tokens` holds any new token depends on the tokenizer, but a blueprint is made from a config alone, on
each rank. So the run's config carries a mark. Exports start from the source's own config, and never show it.
"""

import copy

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from horizon.errors import UsageError
from horizon.model.units import find_sites

_MARK = "_has_new_tokens"


def token_tables(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embeddings and, last, the head."""
    return {site.name: site.module for site in find_sites(model) if site.kind != "block"}


def table_tensors(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Their tensors by name. A tied one appears under both of its names."""
    tables = token_tables(model).items()
    return {f"{name}.{key}": tensor for name, table in tables for key, tensor in table.named_parameters()}


def with_vocabulary(config: PreTrainedConfig, size: int) -> PreTrainedConfig:
    """A copy with room for `size` tokens. It never shrinks."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    before, per_layer = text.vocab_size, getattr(text, "vocab_size_per_layer_input", None)
    if size <= before:
        return config
    if per_layer and per_layer < before:
        raise UsageError(
            f"'{config.model_type}' keeps the ids from {per_layer:,} up for images and sound, so its vocabulary "
            f"cannot grow: use tokens that it has, such as its unused ones"
        )
    text.vocab_size = size
    if per_layer == before:
        text.vocab_size_per_layer_input = size
    if vars(config).get("vocab_size") == before:  # Some vision-language configs repeat it.
        config.vocab_size = size
    return config


def mark_new_tokens(config: PreTrainedConfig) -> None:
    """See Note [New tokens]."""
    setattr(config, _MARK, True)


def without_mark(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    vars(config).pop(_MARK, None)
    return config


def has_new_tokens(config: PreTrainedConfig) -> bool:
    return getattr(config, _MARK, False)
