"""What only the weights themselves show: values that are out of range, and tokens that were never trained."""

import itertools
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from horizon.checkpoint.conversion import store_names
from horizon.data.rowsets import known_rows
from horizon.errors import UsageError
from horizon.model.adapters import embedding_names
from horizon.store import Store
from horizon.store.files import in_parallel
from horizon.store.machine import usable_cores
from horizon.train.setup import Setup

logger = logging.getLogger(__name__)

_EXPLODED = 1e10
"""No working model has a weight of this size."""
_SAMPLED_ROWS = 256
_COMPARED_TOKENS = 1024
_ALIKE_COSINE = 0.999
_MEDIA_TOKEN = re.compile(r"(image|video|vision|audio|boi|eoi).*token_(id|index)")
"""Config keys of placeholders, whose embeddings the model need never have used."""


def check_weights(setup: Setup, store: Store) -> None:
    """Before the first step."""
    check_finite(setup.blueprint.skeleton, store, "model")
    if tokens := _untrained_tokens(setup, store):
        logger.warning(
            "The rows use %s, which this model was never trained on, and the embeddings are frozen: it will hardly "
            "learn to read or write them, or to stop at one. Start from the instruct model, or train the embeddings: "
            "under LoRA, list them and the head in lora_modules_to_save.",
            ", ".join(tokens[:8]),
        )


def has_exploded(store: Store) -> bool:
    """Huge weights need not give a bad loss: a norm that overflows puts out zeros, which make all tokens alike."""
    return bool(_beyond(_EXPLODED, store, [entry.spec.name for entry in store.layout.trainable]))


def _beyond(limit: float, store: Store, names: Sequence[str]) -> list[str]:
    """The tensors that hold a NaN, or a value of at least this size."""

    def within(name: str) -> bool:
        if store.layout.entries[name].spec.packing:
            return store.packed(name).is_finite()
        # A NaN reaches both extremes, and finding them needs no memory.
        weight = store.weight(name)
        return not weight.numel() or all(abs(extreme.item()) < limit for extreme in torch.aminmax(weight))

    threads = max(usable_cores() // torch.get_num_threads(), 1)
    return [name for name, ok in zip(names, in_parallel(within, names, threads), strict=True) if not ok]


def check_finite(skeleton: nn.Module, store: Store, role: str) -> None:
    # Buffers are left out, since a mask may hold infinities.
    buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
    names = [name for name in store.layout.entries if name not in buffers]
    if spoilt := _beyond(math.inf, store, names):
        more = f" and {len(spoilt) - 1} more tensors" if spoilt[1:] else ""
        raise UsageError(
            f"The {role} has NaN or infinite values in {spoilt[0]}{more}: download it again, or use another checkpoint"
        )


def _untrained_tokens(setup: Setup, store: Store) -> list[str]:
    """The added tokens in the first rows that a frozen embedding or head cannot tell from tokens that are unused."""
    skeleton, processor = setup.blueprint.skeleton, setup.source.processor
    added = getattr(getattr(processor, "tokenizer", processor), "added_tokens_decoder", None)
    names = store_names(skeleton)
    specs = [store.layout.entries[names[name]].spec for name in embedding_names(skeleton) if name in names]
    tables = {spec.name for spec in specs if not spec.trainable and len(spec.shape) == 2}
    if not (added and tables) or setup.source.is_random:
        return []
    used = sorted(added.keys() & _used_tokens(setup))
    found = {token for name in tables for token in _untrained_rows(store.weight(name), used, sorted(added))}
    return [str(added[token]) for token in sorted(found)]


def _used_tokens(setup: Setup) -> set[int]:
    rows: Any = setup.data.train
    sample = itertools.islice(known_rows(rows), _SAMPLED_ROWS)
    used = {token for row in sample for document in row.documents for token in document.input_ids.tolist()}
    settings = setup.blueprint.config.to_dict().items()
    return used - {value for key, value in settings if isinstance(value, int) and _MEDIA_TOKEN.fullmatch(key)}


def _untrained_rows(table: Tensor, used: list[int], added: list[int]) -> list[int]:
    """Rows that no data reached have decayed to nothing, or have all moved alike. New ones start at the mean."""
    others = [token for token in added if token < len(table)][:_COMPARED_TOKENS]
    ordinary = table[:: max(len(table) // _COMPARED_TOKENS, 1)].float()
    directions = torch.nn.functional.normalize(torch.cat([table[others].float(), table.mean(0, keepdim=True).float()]))
    smallest, found = 1e-3 * ordinary.norm(dim=1).median(), []
    for token in (token for token in used[:_COMPARED_TOKENS] if token < len(table)):
        row = table[token].float()
        alike = int((directions @ row > _ALIKE_COSINE * row.norm()).sum()) - (token in others)
        if alike > 0 or row.norm() < smallest:
            found.append(token)
    return found
