"""What a model's configuration says about how a step may be cut into micro-batches."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

_RANDOM = ("dropout", "pdrop", "jitter", "layerdrop", "drop_path")
_UNUSED = ("summary_", "classifier_")
"""Settings of classification heads, which a language model does not build."""


def _settings(config: PreTrainedConfig) -> Iterator[tuple[str, Any]]:
    pending = [config.to_dict()]
    while pending:
        for key, value in pending.pop().items():
            if isinstance(value, dict):
                pending.append(value)
            else:
                yield str(key), value


def _is_rate(key: str, value: Any) -> bool:
    named = any(word in key for word in _RANDOM) and not key.startswith(_UNUSED)
    return named and isinstance(value, float) and value > 0


def is_random(config: PreTrainedConfig) -> bool:
    """Whether a training pass draws random numbers."""
    return any(_is_rate(key, value) for key, value in _settings(config))


def without_dropout(settings: dict[str, Any]) -> dict[str, Any]:
    """A configuration's settings, with every rate that `is_random` looks for at zero."""
    return {
        key: without_dropout(value) if isinstance(value, dict) else 0.0 if _is_rate(str(key), value) else value
        for key, value in settings.items()
    }


def turn_off_dropout(config: PreTrainedConfig) -> None:
    """Apply `without_dropout` to a configuration, in place."""
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            turn_off_dropout(value)
        else:
            vars(config).update(without_dropout({key: value}))


def has_router_loss(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def rescales_by_length(config: PreTrainedConfig) -> bool:
    """Whether the rotary frequencies are chosen by the longest row in the batch."""
    return any(key == "rope_type" and value in ("dynamic", "longrope") for key, value in _settings(config))


def drops_layers(config: PreTrainedConfig) -> bool:
    """Whether one random draw skips a layer for a whole micro-batch."""
    return any("layerdrop" in key and _is_rate(key, value) for key, value in _settings(config))


def drops_attention(config: PreTrainedConfig) -> bool:
    return any(key.startswith("att") and _is_rate(key, value) for key, value in _settings(config.get_text_config()))


def depends_on_split(config: PreTrainedConfig) -> bool:
    """Whether a row's result depends on which rows share its micro-batch, random draws aside."""
    return rescales_by_length(config) or has_router_loss(config)
