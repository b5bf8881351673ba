"""A run's tokenizer, and the rows that it needs in the embedding and the head.

They differ from the source's own after `added_tokens`, and under an adapter that was trained with other tokens.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from horizon.checkpoint.config_files import as_token_ids
from horizon.checkpoint.repository import AUXILIARY_PATTERNS, TOKENIZER_FILES, Repository
from horizon.checkpoint.tokenizer_files import has_vocabulary, with_tokenizer_of, write_all
from horizon.config import TrainingArguments
from horizon.data.processor import add_tokens, tokens_added_earlier
from horizon.errors import UsageError
from horizon.model.saved_adapter import SavedAdapter, starting_adapter
from horizon.model.skeleton import build_skeleton, is_vision_language
from horizon.model.token_tables import mark_new_tokens, table_tensors, with_vocabulary
from horizon.store import Store
from horizon.store.files import SLICE_ELEMENTS, trim_heap

logger = logging.getLogger(__name__)

_NOISE = 0.1
"""Of a new row, relative to the spread of the old ones: enough to tell new tokens apart, and little for the logits."""


class Vocabulary:
    """The run's `processor`, and a `config` with room for its tokens. Most runs need no tokenizer to construct it."""

    def __init__(
        self,
        config: PreTrainedConfig,
        args: TrainingArguments,
        source_processor: Callable[[], Any],
        source_files: Callable[[], Mapping[str, bytes]],
        given_processor: Any = None,
    ) -> None:
        """The two functions give the source's own processor, or None, and its config and tokenizer files."""
        self._args, self._given, self._with_images = args, given_processor, is_vision_language(config)
        self._source_processor, self._source_files = source_processor, source_files
        self.adapter = starting_adapter(args)
        self.config = config
        self.new_ids: list[int] = []
        """The rows that nothing has trained yet."""
        self.stop_token_ids: list[int] = []
        """Those that came with the adapter or with the new tokens."""
        if self.adapter:
            self._follow_adapter(self.adapter)
        if args.added_tokens:
            self._add_tokens()
        self._check_given_processor()

    @classmethod
    def of(cls, files: Repository, args: TrainingArguments) -> "Vocabulary":
        """For a command that needs no weights."""
        config = files.read_config()
        return cls(config, args, lambda: files.read_processor(is_vision_language(config)), files.files_at_hand)

    @cached_property
    def processor(self) -> Any:
        return self._own_processor if self._given is None else self._given

    def initialize(self, store: Store, tables: list[str], seed: int) -> None:
        """Start each new row near the mean of those before them, which hardly changes what the model predicts."""
        size = self.config.get_text_config().vocab_size
        logger.info("New tokens take %d of the embedding's %s rows.", len(self.new_ids), f"{size:,}")
        generator = torch.Generator().manual_seed(seed)
        for name in tables:
            table = store.weight(name)
            mean, spread = _moments(table[: self.new_ids[0]].reshape(self.new_ids[0], -1))
            for token in self.new_ids:
                row = mean + _NOISE * spread * torch.randn(len(mean), generator=generator)
                store.write(name, row, token * len(row))

    @cached_property
    def _own_processor(self) -> Any:
        return self._source_processor() if self._adapter_processor is None else self._adapter_processor

    @cached_property
    def _adapter_processor(self) -> Any:
        """Read beside the source's config and image processor, which an adapter's folder may lack."""
        if not self.adapter or not any((self.adapter.folder / name).is_file() for name in TOKENIZER_FILES):
            return None
        folder, source = self.adapter.folder, self._source_processor()
        paths = [path for pattern in AUXILIARY_PATTERNS for path in folder.glob(pattern) if path.is_file()]
        theirs = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        bases = self._source_files()
        combined = with_tokenizer_of(bases, theirs)
        if self._given is None and has_vocabulary(bases) and not has_vocabulary(combined):
            # transformers would build one of special tokens alone, and exports would get it in place of the base's.
            raise UsageError(
                f"the tokenizer of the adapter {self.adapter.name!r} has no vocabulary: restore its tokenizer.json, "
                f"or remove its tokenizer_config.json to use the base's"
            )
        self._scratch = tempfile.TemporaryDirectory()  # Some tokenizers copy their files when they are saved.
        write_all(Path(self._scratch.name), {"config.json": b"{}"} | combined)
        files = Repository(self._scratch.name, None, self._args.trust_remote_code)
        files.name = self.adapter.name
        processor = files.read_processor(self._with_images)
        if source is not None and not processor.chat_template:
            processor.chat_template = source.chat_template
        return processor

    def _follow_adapter(self, adapter: SavedAdapter) -> None:
        self.stop_token_ids += _stop_tokens(adapter)
        if (theirs := _tokenizer(self._adapter_processor)) is not None:
            source = _tokenizer(self._source_processor())
            if source is not None and theirs.eos_token_id not in (None, source.eos_token_id):
                self.stop_token_ids.append(theirs.eos_token_id)
        if all(".lora_" in name for name in adapter.shapes):
            return
        with torch.random.fork_rng(devices=[]):
            skeleton = build_skeleton(self.config, torch.float32, trust_remote_code=self._args.trust_remote_code)
        tables = table_tensors(skeleton)
        more = {name: adapter.shapes[name][0] - len(tables[name]) for name in tables if adapter.shapes.get(name)}
        if (growth := max(more.values(), default=0)) > 0:
            grown = {id(tables[name]) for name in more if more[name] == growth}
            if short := [name for name in tables if id(tables[name]) not in grown]:
                raise UsageError(
                    f"the adapter {adapter.name!r} has {growth:,} more tokens than the model, but no rows for them in "
                    f"{short[0]}: use the resized model that it was trained on"
                )
            self.config = with_vocabulary(self.config, self.config.get_text_config().vocab_size + growth)

    def _add_tokens(self) -> None:
        args, tokenizer = self._args, _tokenizer(self.processor)
        earlier = tokens_added_earlier(tokenizer).intersection(args.added_tokens)
        if earlier:
            # Another trainer, or rank 0, has extended this tokenizer. The model may have been trained since, or not.
            with suppress(UsageError):
                own = _tokenizer(self._own_processor)
                earlier -= set() if own is None else own.get_vocab().keys()
        new = {*earlier, *add_tokens(args, tokenizer)}
        ids, before = tokenizer.get_vocab(), self.config.get_text_config().vocab_size
        size = max(before, *(ids[token] + 1 for token in args.added_tokens))
        self.new_ids = sorted({*(ids[token] for token in new), *range(before, size)})
        if self.new_ids:
            self.config = with_vocabulary(self.config, size)
            mark_new_tokens(self.config)
        if args.eos_token in args.added_tokens:
            self.stop_token_ids.append(ids[args.eos_token])

    def _check_given_processor(self) -> None:
        """Refuse a tokenizer that gives the adapter's tokens other ids than those whose rows it trained."""
        theirs, given = _tokenizer(self._adapter_processor), _tokenizer(self._given)
        if self.adapter and theirs is not None and given is not None:
            ids = given.get_vocab()
            if wrong := [token for token, number in theirs.get_added_vocab().items() if ids.get(token) != number]:
                raise UsageError(
                    f"processing_class lacks the adapter's token {wrong[0]!r}, or gives it another id: "
                    f"pass the tokenizer of {self.adapter.name!r}, or none"
                )


def _tokenizer(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def _stop_tokens(adapter: SavedAdapter) -> list[int]:
    path = adapter.folder / "generation_config.json"
    try:
        listed = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        return list(map(int, as_token_ids(listed)))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} cannot be read ({error}): restore the file") from error


def _moments(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the standard deviation of each column."""
    sums = torch.zeros(2, rows.shape[1], dtype=torch.float64)
    for part in rows.split(max(1, SLICE_ELEMENTS // rows.shape[1])):
        values = part.double()
        sums += torch.stack([values.sum(0), values.square().sum(0)])
        trim_heap()
    mean, square = sums / len(rows)
    return mean.float(), (square - mean.square()).clamp_min(0).sqrt().float()
