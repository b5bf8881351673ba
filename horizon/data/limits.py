"""The token ids and the lengths that a model can take."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from horizon.data.row import RowError


class ModelLimits:
    """Refuses ids outside a model's vocabulary, and rows longer than its table of positions."""

    def __init__(self, config: Any) -> None:
        self._text_config = config.get_text_config() if config is not None else None

    def check_ids(self, ids: np.ndarray, name: str) -> None:
        size = getattr(self._text_config, "vocab_size", None) or 2**31
        if ids.size and (ids.min() < 0 or ids.max() >= size):
            raise RowError(
                f"{name} holds {ids[(ids < 0) | (ids >= size)][0]}, outside the model's vocabulary of {size:,}. "
                "Use the model's own tokenizer"
            )

    def check_length(self, length: int, fix: str = "") -> None:
        limit = getattr(self._text_config, "max_position_embeddings", None)
        if limit and length > limit > 0 and self._has_position_table:
            fix = fix or f"Set max_length: {limit}"
            raise RowError(f"the row has {length:,} tokens, but the model has only {limit:,} positions. {fix}")

    @functools.cached_property
    def _has_position_table(self) -> bool:
        """Whether positions are learned, which limits the length.

        Configs state a maximum even where nothing depends on it, so this looks for an embedding of that size.
        """
        config: Any = self._text_config
        if getattr(config, "rope_parameters", None) or type(config) not in AutoModelForCausalLM._model_mapping:
            return False
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))
        return any(
            tensor.ndim == 2 and 0 <= len(tensor) - config.max_position_embeddings <= 2
            for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())
            if "pos" in name or "wpe" in name
        )
