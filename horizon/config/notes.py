"""Tells the user what a translation renamed, dropped and changed."""

import logging
from typing import Any

from horizon.config.tools import TOOLS
from horizon.config.tools.shared import SHARDING
from horizon.config.translation import Translation

logger = logging.getLogger(__name__)

_SHARDING_KEYS = {key for tool in TOOLS for key in tool.dropped.get(SHARDING, "").split()}


def describe_translation(translation: Translation, args: Any) -> str:
    """The whole account, for `horizon convert`."""
    source = f"{translation.tool.name}'s" if translation.tool else "Horizon's"
    renamed = [f"Renamed: {', '.join(dict.fromkeys(translation.renamed))}."] if translation.renamed else []
    differences = [f"Warning: {text}" for text in translation.differences]
    return "\n".join([f"Read as a recipe of {source}.", *renamed, *_notes(translation), _step(args), *differences])


def log_notes(translation: Translation, args: Any) -> None:
    """One message at the start of a run. New names are left out, as they change nothing."""
    lines = _notes(translation)
    if not _SHARDING_KEYS.isdisjoint(translation.dropped):
        lines.append(_step(args))
    if translation.differences:
        differences = [f"- {text}" for text in translation.differences]
        logger.warning("%s", "\n".join(["Horizon reads this recipe with these differences:", *differences, *lines]))
    elif lines:
        logger.info("%s", "\n".join(lines))


def _notes(translation: Translation) -> list[str]:
    lines = []
    if translation.defaulted:
        lines.append(f"Unset keys take the other trainer's defaults: {', '.join(translation.defaulted)}.")
    if translation.dropped:
        lines.append(f"These keys have no effect in Horizon: {', '.join(translation.dropped)}.")
    return lines


def _step(args: Any) -> str:
    rows, steps, ranks = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.num_processes or 1
    plain = f"packed rows of {args.max_length} tokens" if args.packing else "rows"
    unit = {"dpo": "pairs", "grpo": "replies"}.get(args.stage, plain)
    return (
        f"A step holds {rows * steps * ranks} {unit} on {ranks} GPU{'s' * (ranks > 1)}. To match a run on more GPUs, "
        "raise gradient_accumulation_steps by the same factor."
    )
