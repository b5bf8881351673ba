"""Where a model or a config in memory was loaded from, which has its tokenizer and its original files."""

from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from transformers import PreTrainedConfig

from horizon.checkpoint.ownership import holds_model
from horizon.checkpoint.repository import Repository
from horizon.config import TrainingArguments
from horizon.errors import UsageError


def find_origins(config: PreTrainedConfig, args: TrainingArguments, *, with_weights: bool) -> list[Repository]:
    """The repositories on this machine that the config may have come from.

    Recent transformers do not record a model's revision, but loading it has left that one in the Hub's cache.
    """
    name = str(config.name_or_path)
    if not name or (Path(name) / "config.json").is_file():
        return [Repository(name, None, args.trust_remote_code)] if name else []
    try:
        if revision := getattr(config, "_commit_hash", None) or args.model_revision:
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            snapshots = [Path(cached).parent] if isinstance(cached, str) else []
        else:
            cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
            snapshots = sorted(path.parent for path in cache.glob("snapshots/*/config.json"))
    except HFValidationError:
        return []
    if with_weights:
        snapshots = list(filter(holds_model, snapshots)) or snapshots
    return [Repository(name, snapshot.name, args.trust_remote_code) for snapshot in snapshots]


def read_common_processor(origins: list[Repository], with_images: bool) -> Any:
    """The tokenizer or processor that all of them have, or None."""
    first, *others = [origin.read_processor(with_images) for origin in origins] or [None]
    if any(_behaviour(other) != _behaviour(first) for other in others):
        raise UsageError(
            f"the model does not say which revision of {origins[0].name!r} it is, and those on this machine have "
            f"different tokenizers: pass its tokenizer as processing_class, or set model_revision"
        )
    return first


def _behaviour(processor: Any) -> object:
    if processor is None:
        return None
    tokenizer = getattr(processor, "tokenizer", processor)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return processor.chat_template, tokenizer.special_tokens_map, backend.to_str() if backend else tokenizer.get_vocab()
