"""From a row as written to token ids and labels, checked against the model."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from horizon.config import TrainingArguments
from horizon.data import images
from horizon.data.batch import IGNORED
from horizon.data.chat import ChatTemplate, TextRange
from horizon.data.pairs import parse_pair
from horizon.data.row import MAX_ROW_CHARACTERS, TOKEN_TYPES, Record, Row, RowError, digest
from horizon.data.shapes import ParsedRow, RowSchema, parse_row
from horizon.data.token_rows import from_tokens, integers, mask_image_tokens
from horizon.errors import UsageError

KEPT, CUT, CHAT, IMAGES = "kept", "cut", "chat", "images"
NO_TARGET, IMAGE_CUT = "with no token to train on", "with an image past max_length"
UNUSED = "unused:"
"""Followed by a message key that the chat template never reads."""

# A long row is first tokenised only as far as max_length is likely to reach. Tokens average far fewer characters.
_CHARACTERS_PER_TOKEN = 16
_MARGIN_TOKENS = 256


class Encoded(NamedTuple):
    """The result of encoding one row."""

    row: Row | None
    """None if the row is dropped."""
    digest: int
    facts: list[str]
    """The counters that the row adds to, such as `KEPT` and `CUT`."""


class Encoder:
    """Turns a row as the user wrote it into token ids and labels, and checks those against the model."""

    def __init__(self, args: TrainingArguments, processor: Any, config: Any, *, raw: bool = False) -> None:
        """With `raw`, rows are left as they are, for a user's collator."""
        self.args, self.processor, self.config, self.raw = args, processor, config, raw
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._text_config = config.get_text_config() if config is not None else None
        self._takes_images = hasattr(processor, "image_processor")
        self._templates: dict[str, ChatTemplate] = {}

    def __call__(self, record: Record, layout: RowSchema) -> Encoded:
        try:
            return self._encode_raw(record) if self.raw else self._encode(record, layout)
        except RowError as error:
            raise UsageError(f"{record.where}: {error}.") from None
        except RecursionError:
            raise UsageError(f"{record.where}: the row is nested too deeply. Flatten it.") from None

    def template(self, tools: bool = False) -> ChatTemplate:
        source = self._template_source
        if isinstance(source, dict):
            source = (tools and source.get("tool_use")) or source.get("default")
        if not source:
            raise RowError("the row is a chat, but the model has no chat template. Set chat_template_path")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.tokenizer)
        return self._templates[source]

    @functools.cached_property
    def identity(self) -> int:
        """A digest of all that decides a row's tokens, besides the row itself."""
        settings = ("stage", "max_length", "assistant_only_loss", "completion_only_loss", "dataset_text_field")
        parts: list[Any] = [getattr(self.args, name) for name in settings]
        if self.config is not None:
            parts.append(self.config.to_json_string())
        if self.tokenizer is not None:
            backend = getattr(self.tokenizer, "backend_tokenizer", None)
            parts += [backend.to_str() if backend else self.tokenizer.get_vocab(), self.tokenizer.special_tokens_map]
            parts += [self._template_source, self.tokenizer.split_special_tokens]
        if self._takes_images:
            parts += [self.processor.to_json_string(), self.processor.image_processor.to_json_string()]
        return digest(*parts)

    def attachments(self, record: Record, layout: RowSchema, row: Row) -> Row:
        """`row` with the parts of its record that the cache does not hold."""
        parsed = self._parse(record, layout)
        row.columns = parsed.columns
        row.images = [images.locate(image, record.folder) for image in parsed.images]
        if parsed.tokens:
            row.inputs = _cut(from_tokens(parsed.tokens, self.args, self.config), len(row)).inputs
        return row

    def check_ids(self, ids: np.ndarray, name: str) -> None:
        size = getattr(self._text_config, "vocab_size", None) or 2**31
        if ids.size and (ids.min() < 0 or ids.max() >= size):
            raise RowError(
                f"{name} holds {ids[(ids < 0) | (ids >= size)][0]}, outside the model's vocabulary of {size:,}. "
                "Use the model's own tokenizer"
            )

    def check_length(self, length: int) -> None:
        limit = getattr(self._text_config, "max_position_embeddings", None)
        if limit and length > limit > 0 and self._has_position_table:
            raise RowError(
                f"the row has {length:,} tokens, but the model has only {limit:,} positions. Set max_length: {limit}"
            )

    @property
    def _template_source(self) -> Any:
        return self.processor.chat_template or self.tokenizer.chat_template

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

    def _encode_raw(self, record: Record) -> Encoded:
        values = record.values
        ids = values.get("input_ids") if hasattr(values, "get") else None
        ids = np.zeros(0, np.int32) if ids is None else integers(ids, "input_ids")
        self.check_ids(ids, "input_ids")
        return Encoded(Row(ids, ids, raw=values), digest(values), [KEPT])

    def _parse(self, record: Record, layout: RowSchema) -> ParsedRow:
        if self.args.stage == "dpo":
            return parse_row(record, dataclasses.replace(layout, shape="pair"), "text")
        parsed = parse_row(record, layout, self.args.dataset_text_field)
        if parsed.pair:
            raise RowError("the row is a preference pair. Set stage: dpo")
        return parsed

    def _encode(self, record: Record, layout: RowSchema) -> Encoded:
        parsed = self._parse(record, layout)
        if parsed.pair:
            return self._encode_pair(parsed, layout)
        facts: list[str] = []
        content: list[Any] = []
        if parsed.tokens:
            row = from_tokens(parsed.tokens, self.args, self.config)
            image_end = mask_image_tokens(row, self.config)
        elif self.tokenizer is None:
            raise RowError("the row is text, but the model has no tokenizer. Pass processing_class, or give input_ids")
        else:
            if parsed.images and not self._takes_images:
                raise RowError(
                    "the row has an image, but the model has no image processor. "
                    "Use a vision-language model, with Horizon's vision extra installed, or remove the images"
                )
            located = [images.locate(image, record.folder) for image in parsed.images]
            content = [images.open_image(image) for image in located]
            row, image_end = self._from_text(parsed, content, facts)
            row.images = located
            # In a batch with other rows' images, the model would expect pixels for a stray image token too.
            if self._takes_images and not located and np.isin(row.input_ids, self.processor.image_token_ids).any():
                raise RowError("the text holds the model's image token, but the row has no image. Remove the token")
        limit = self.args.max_length or len(row)
        if image_end > limit:
            return Encoded(None, 0, [IMAGE_CUT])
        if len(row) > limit:
            row = _cut(row, limit)
            facts.append(CUT)
        if not self._check_and_cast(row):
            return Encoded(None, 0, [NO_TARGET])
        row.columns = parsed.columns
        content += self._digest_inputs(parsed, row)
        return Encoded(row, digest(*content), [KEPT, *facts, *[IMAGES] * row.has_images])

    def _encode_pair(self, pair: ParsedRow, layout: RowSchema) -> Encoded:
        parsed_sides = parse_pair(pair.pair, layout.tags)
        whole = self._tokenise_pair(parsed_sides)
        chosen, rejected = sides = [_cut(side, self.args.max_length or len(side)) for side in whole]
        if not all(map(self._check_and_cast, sides)):
            return Encoded(None, 0, [NO_TARGET])
        content = digest(*map(self._digest_inputs, parsed_sides, sides))
        chosen.rejected, chosen.columns = rejected, pair.columns
        facts = [CUT] * (max(map(len, whole)) > len(chosen)) + [CHAT] * bool(parsed_sides[0].messages)
        return Encoded(chosen, content, [KEPT, *facts])

    def _tokenise_pair(self, sides: list[ParsedRow]) -> list[Row]:
        """As in TRL, the targets start at the first token in which the prompt and the two sides differ."""
        if self.tokenizer is None:
            raise RowError("the row is text, but the model has no tokenizer. Pass processing_class")
        first = sides[0]
        if first.messages:
            template, options = self.template("tools" in first.options), first.options | {"add_generation_prompt": True}
            prompt = template.render(first.messages[: first.prompt_length], options)
            texts = [template.render(side.messages, side.options) for side in sides]
        else:
            prompt, end = first.text[: first.prompt_length], self.tokenizer.eos_token or ""
            texts = [side.text.removesuffix(end) + end for side in sides]
        all_ids = [self._tokenise(text, [])[0] for text in (prompt, *texts)]
        if not first.messages:
            all_ids = [np.r_[self._missing_prefix(ids), ids] for ids in all_ids]
        start = len(os.path.commonprefix([ids.tolist() for ids in all_ids]))  # noqa: RUF071 (tokens, not paths)
        return [Row(ids, np.where(np.arange(len(ids)) < start, IGNORED, ids)) for ids in all_ids[1:]]

    def _check_and_cast(self, row: Row) -> bool:
        """Check the row against the model, and cast it to int32. False if it has no target."""
        row.labels[:1] = IGNORED
        if (row.labels == IGNORED).all():
            return False
        self.check_ids(row.input_ids, "input_ids")
        self.check_ids(row.labels[row.labels != IGNORED], "labels")
        self.check_length(len(row))
        row.input_ids, row.labels = row.input_ids.astype(np.int32), row.labels.astype(np.int32)
        return True

    def _digest_inputs(self, parsed: ParsedRow, row: Row) -> list[Any]:
        """What stands for the row in the fingerprint of the data set."""
        if parsed.messages and "strftime_now" in (source := self.template("tools" in parsed.options).source):
            # The template prints today's date, and a run must be able to resume tomorrow.
            return [parsed.messages, parsed.options, source, row.labels[row.labels != IGNORED]]
        return [row.input_ids, row.labels, row.inputs]

    def _from_text(self, parsed: ParsedRow, opened: list[Any], facts: list[str]) -> tuple[Row, int]:
        """The uncut row, and the number of tokens up to its last image's end. Adds to `facts`."""
        tokenizer = self.tokenizer
        from_start = self.args.completion_only_loss is False or not parsed.prompt_length
        ranges: Iterable[TextRange]
        if parsed.messages:
            template = self.template("tools" in parsed.options)
            text = template.render(parsed.messages, parsed.options)
            facts += [CHAT, *(UNUSED + key for key in template.unused_reasoning(parsed.messages))]
            first = 0 if from_start else parsed.prompt_length
            ranges = template.replies(parsed.messages, parsed.options, text, first)
            if not self.args.assistant_only_loss:
                ranges = [(0, len(text))] if from_start else [(a, len(text)) for a, _ in itertools.islice(ranges, 1)]
        else:
            text = parsed.text
            if text.strip() and tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
                text += tokenizer.eos_token
            ranges = [(0 if from_start else parsed.prompt_length, len(text))] if text.strip() else []
        ids, offsets, replaced = self._tokenise(text, opened)
        targets = np.zeros(len(ids), bool)
        last = offsets[min(self.args.max_length or len(ids), len(ids)) - 1, 1] if len(ids) else 0
        for span in ranges:
            start, end = (_after_expansion(place, replaced) for place in span)
            if start > last:
                break
            inside = (offsets[:, 1] > start) & (offsets[:, 0] < end)
            # A header token that swallows the spaces after it reaches into the reply without being part of it.
            if not replaced and inside.any():
                begin, finish = offsets[index := inside.argmax()]
                inside[index] = not text[begin:start].strip() or bool(text[start:finish].strip())
            targets |= inside
        image_end = 0
        for start, end in (replacement["new_span"] for replacement in replaced):
            places = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
            targets[places], image_end = False, int(places[-1]) + 1
        labels = np.where(targets, ids, IGNORED)
        if not parsed.messages:
            prefix = self._missing_prefix(ids)
            ids, labels = np.r_[prefix, ids], np.r_[np.full_like(prefix, IGNORED), labels]
            image_end += len(prefix)
        return Row(ids, labels), image_end

    def _missing_prefix(self, ids: np.ndarray) -> np.ndarray:
        """The special tokens, such as BOS, that a plain text still needs in front. A chat template writes its own."""
        return np.array([] if ids[: len(self._prefix)].tolist() == self._prefix else self._prefix, np.int64)

    @functools.cached_property
    def _prefix(self) -> list[int]:
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: len(list(itertools.takewhile(bool, encoded["special_tokens_mask"])))]

    def _tokenise(self, text: str, opened: list[Any]) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Token ids, their ranges in the text, and the processor's record of the image placeholders it expanded."""
        if len(text) > MAX_ROW_CHARACTERS:
            raise RowError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(f"the text holds half a character, {text[error.start]!a}. Remove it") from None
        if opened or (self._takes_images and self.processor.image_token in text):
            ids, offsets, replaced = images.expand(self.processor, text, opened)
            return np.array(ids, np.int64), offsets, replaced
        enough = (self.args.max_length or len(text)) + _MARGIN_TOKENS
        for part in (text[: enough * _CHARACTERS_PER_TOKEN], text):
            encoded = self.tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if len(part) == len(text) or len(encoded["input_ids"]) > enough:
                break
        if "offset_mapping" not in encoded:
            raise RowError("the tokenizer does not tell where its tokens lie. Use a tokenizer.json, or give input_ids")
        return np.array(encoded["input_ids"], np.int64), np.array(encoded["offset_mapping"]).reshape(-1, 2), []


def _after_expansion(place: int, replaced: list[dict[str, Any]]) -> int:
    """An offset in the text, as it is once the images' placeholders have been expanded."""
    return place + next((r["new_span"][1] - r["span"][1] for r in reversed(replaced) if r["span"][1] <= place), 0)


def _cut(row: Row, length: int) -> Row:
    inputs = {name: value[:length] if name in TOKEN_TYPES else value for name, value in row.inputs.items()}
    return Row(row.input_ids[:length], row.labels[:length], row.images, inputs)
