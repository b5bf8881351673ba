"""From one text to its tokens and their places in it."""

import functools
import itertools
from typing import Any

import numpy as np

from horizon.config import TrainingArguments
from horizon.data import images
from horizon.data.offsets import Tokens
from horizon.data.processor import check_vocabulary
from horizon.data.row import MAX_ROW_CHARACTERS, Finding, RowError, brief

# A long row is first tokenised only as far as max_length is likely to reach. Tokens average far fewer characters.
_CHARACTERS_PER_TOKEN = 16
_MARGIN_TOKENS = 256
_TOKENIZER_OPTIONS = {
    "add_special_tokens": False,
    "return_offsets_mapping": True,
    "return_attention_mask": False,
    "verbose": False,
}


class TextTokenizer:
    """A model's tokenizer or processor, which refuses or reports the text that it cannot represent."""

    def __init__(self, args: TrainingArguments, processor: Any) -> None:
        self._args, self._processor = args, processor
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._takes_images = hasattr(processor, "image_processor")
        self._has_vocabulary = False
        """Checked at the first text, since token rows need none."""

    def missing_prefix(self, ids: np.ndarray) -> np.ndarray:
        """The special tokens, such as BOS, that a plain text still needs in front. A chat template writes its own."""
        return np.array([] if ids[: len(self.prefix)].tolist() == self.prefix else self.prefix, np.int64)

    def with_prefix(self, ids: np.ndarray) -> np.ndarray:
        return np.r_[self.missing_prefix(ids), ids]

    @functools.cached_property
    def prefix(self) -> list[int]:
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: len(list(itertools.takewhile(bool, encoded["special_tokens_mask"])))]

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        return self._tokenizer.unk_token_id if self._tokenizer.unk_token else None

    def tokenise(self, text: str, opened: list[Any], findings: list[Finding], *, whole: bool = False) -> Tokens:
        """Unless `whole` is set, a long text is read only until it is certain to exceed max_length."""
        if not self._has_vocabulary:
            check_vocabulary(self._tokenizer)
            self._has_vocabulary = True
        if len(text) > MAX_ROW_CHARACTERS:
            raise RowError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows")
        check_characters(text)
        if opened or (self._takes_images and self._processor.image_token in text):
            ids, offsets, replaced = images.expand(self._processor, text, opened)
            return Tokens(np.array(ids, np.int64), offsets, replaced)
        enough = (len(text) if whole else self._args.max_length or len(text)) + _MARGIN_TOKENS
        for part in (text[: enough * _CHARACTERS_PER_TOKEN], text):
            encoded = self._tokenizer(part, **_TOKENIZER_OPTIONS)
            if len(part) == len(text) or len(encoded["input_ids"]) > enough:
                break
        if "offset_mapping" not in encoded:
            raise RowError("the tokenizer does not tell where its tokens lie. Use a tokenizer.json, or give input_ids")
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        if self._unknown_id is not None and self._unknown_id in ids and self._tokenizer.unk_token not in text:
            detail = brief(text[slice(*offsets[ids.index(self._unknown_id)])])
            problem = f"the tokenizer has no token for some of the text, which becomes {self._tokenizer.unk_token}"
            findings.append(Finding(problem, detail, "Remove it, or use a model that knows it"))
        unread = len(ids) * (len(text) - len(part)) // max(len(part), 1)
        # Flattened first, since NumPy is slow to read a list of pairs.
        flat = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(ids))
        return Tokens(np.array(ids, np.int64), flat.reshape(-1, 2), [], unread)


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the text holds half a character, {text[error.start]!a}. Remove it") from None
