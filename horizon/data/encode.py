"""From a row as written to token ids and labels, checked against the model."""

import bisect
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from horizon.config import TrainingArguments
from horizon.config.stages import STAGES
from horizon.data import images, long_rows
from horizon.data.audit import Targets, audit
from horizon.data.batch import IGNORED
from horizon.data.chat import ChatTemplate, TextRange
from horizon.data.labelled import CUT_TOKENS_OF_REPLY, parse_labelled
from horizon.data.limits import ModelLimits
from horizon.data.offsets import mark_targets
from horizon.data.pairs import parse_pair
from horizon.data.prompts import parse_prompt, with_reply
from horizon.data.row import Finding, Record, Row, RowError, brief, digest
from horizon.data.shapes import LABEL, ParsedRow, RowSchema, column_keys, is_trained, parse_row
from horizon.data.tally import (
    CHAT,
    CUT,
    CUT_TOKENS,
    IMAGE_CUT,
    IMAGES,
    KEPT,
    KEPT_TOKENS,
    NO_TARGET,
    PIECES,
    SPLIT,
    TEXT,
    TOO_LONG,
)
from horizon.data.text_tokenizer import TextTokenizer
from horizon.data.token_rows import from_tokens, integers, mask_image_tokens
from horizon.data.unused import unused_columns
from horizon.errors import UsageError


class Encoded(NamedTuple):
    """The result of encoding one row."""

    rows: list[Row]
    """Empty if the row is dropped, and more than one if it is split."""
    digests: list[int]
    counts: dict[str, int]
    """What the row adds to `KEPT`, `CUT` and the other counts."""
    findings: tuple[Finding, ...] = ()
    where: str = ""
    """The row's place, if there are findings."""


class Encoder:
    """Turns a row as the user wrote it into token ids and labels, and checks those against the model."""

    def __init__(
        self,
        args: TrainingArguments,
        processor: Any,
        config: Any,
        *,
        raw: bool = False,
        custom_loss: bool = False,
        generates_replies: bool = False,
    ) -> None:
        """With `raw`, rows are left as they are, for a user's collator. A `custom_loss` may read any column."""
        self._keeps_prompts = generates_replies or args.lmbda > 0
        self._custom_loss, self._stage = custom_loss, STAGES[args.stage]
        self.args, self.processor, self.config, self.raw = args, processor, config, raw
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.limits, self.text = ModelLimits(config), TextTokenizer(args, processor)
        self._takes_images = hasattr(processor, "image_processor")
        self._templates: dict[str, ChatTemplate] = {}

    def __call__(self, record: Record, layout: RowSchema) -> Encoded:
        try:
            encoded = self._encode_raw(record) if self.raw else self._encode(record, layout)
        except RowError as error:
            raise UsageError(f"{record.where}: {error}.") from None
        except RecursionError:
            raise UsageError(f"{record.where}: the row is nested too deeply. Flatten it.") from None
        return encoded._replace(where=record.where) if encoded.findings else encoded

    def template(self, tools: bool = False) -> ChatTemplate:
        source = self._template_source
        if isinstance(source, dict):
            source = (tools and source.get("tool_use")) or source.get("default")
        if not source:
            raise RowError("the row is a chat, but the model has no chat template. Set chat_template_path")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.tokenizer)
        return self._templates[source]

    @property
    def usual_template(self) -> ChatTemplate:
        """The default one, unless the model has a template for tools alone."""
        source = self._template_source
        return self.template(tools=isinstance(source, dict) and "default" not in source)

    @functools.cached_property
    def identity(self) -> int:
        """A digest of all that decides a row's tokens, besides the row itself."""
        settings = ("stage", "max_length", "assistant_only_loss", "completion_only_loss", "dataset_text_field")
        parts: list[Any] = [getattr(self.args, name) for name in settings]
        parts += [self.args.long_rows, self.args.last_reply_only, self.args.allow_dropped_content, self._custom_loss]
        parts += [self.args.max_completion_length, self.args.chat_template_kwargs]
        parts += [self._keeps_prompts, self.args.lmbda == 1]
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
        if self._stage.rows == "labelled" and len(row) == self.args.max_length:
            return self._encode_labelled(parsed).rows[0]  # for the tokens that were cut
        row.columns = parsed.columns
        row.images = [images.locate(image, record.folder) for image in parsed.images]
        if parsed.tokens and not self._is_prompt(record, layout):
            row.inputs = long_rows.cut(from_tokens(parsed.tokens, self.args, self.config), len(row)).inputs
        return row

    @property
    def _template_source(self) -> Any:
        return self.processor.chat_template or self.tokenizer.chat_template

    def _encode_raw(self, record: Record) -> Encoded:
        values = record.values
        ids = values.get("input_ids") if hasattr(values, "get") else None
        ids = np.zeros(0, np.int32) if ids is None else integers(ids, "input_ids")
        self.limits.check_ids(ids, "input_ids")
        return Encoded([Row(ids, ids, raw=values)], [digest(values)], {KEPT: 1}, record.findings)

    def _is_prompt(self, record: Record, layout: RowSchema) -> bool:
        """Whether the row is read as a prompt alone. A student that samples every reply takes other rows too."""
        if self.args.lmbda != 1 or layout.shape or not isinstance(record.values, Mapping):
            return self._stage.rows == "prompts"
        keys = column_keys(record.values, layout.columns, layout.columns)
        row = {name: record.values[key] for name, key in keys.items()}
        filled = {name for name, value in row.items() if value is not None and (not isinstance(value, str) or value)}
        # Many sets of chats repeat the first question as `prompt`, where it would be read without the chat template.
        is_copy = isinstance(row.get("prompt"), str) and "prompt" not in layout.columns
        replies = ("completion", "messages", "conversations") if is_copy else ("completion",)
        return "prompt" in filled and filled.isdisjoint(replies)

    def _parse(self, record: Record, layout: RowSchema) -> ParsedRow:
        if self._stage.rows == "labelled":
            return parse_labelled(record, layout)
        if LABEL in layout.columns:
            raise RowError(f"{brief(layout.columns[LABEL])} is mapped as a label, which only KTO reads. Set stage: kto")
        if self._stage.rows == "pairs":
            return parse_row(record, dataclasses.replace(layout, shape="pair"), "text")
        if self._is_prompt(record, layout):
            return parse_prompt(record, layout, self.args.chat_template_kwargs)
        parsed = parse_row(record, layout, self.args.dataset_text_field)
        if parsed.pair:
            raise RowError("the row is a preference pair. Set stage: dpo")
        if not self._stage.takes_images and (parsed.images or "pixel_values" in parsed.tokens):
            raise RowError(f"the row has an image, and stage: {self.args.stage} takes text only. Remove the row")
        parsed.options = self.args.chat_template_kwargs | parsed.options
        return parsed

    def _encode(self, record: Record, layout: RowSchema) -> Encoded:
        parsed = self._parse(record, layout)
        if parsed.pair:
            return self._encode_pair(parsed, layout)
        if self._stage.rows == "labelled":
            return self._encode_labelled(parsed)
        if self._is_prompt(record, layout):
            return self._encode_prompt(parsed)
        content: list[Any] = []
        unread = 0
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
            row, image_end, unread = self._from_text(parsed, content)
            row.images = located
            # In a batch with other rows' images, the model would expect pixels for a stray image token too.
            if self._takes_images and not located and np.isin(row.input_ids, self.processor.image_token_ids).any():
                raise RowError("the text holds the model's image token, but the row has no image. Remove the token")
        limit = self.args.max_length or len(row)
        if image_end > limit:
            return Encoded([], [], {IMAGE_CUT: 1, CUT_TOKENS: len(row) + unread})
        rows, counts = [row], {KEPT: 1}
        if len(row) > limit:
            if self.args.long_rows == "drop":
                return Encoded([], [], {TOO_LONG: 1})
            if self._splits(parsed) and not row.inputs:
                rows, counts[SPLIT] = long_rows.split(row, limit, [] if parsed.tokens else self.text.prefix), 1
            else:
                rows = [long_rows.cut(row, limit)]
                counts |= self._count_cut(parsed, len(row) + unread - limit)
        if not (rows := list(filter(self._check_and_cast, rows))):
            return Encoded([], [], {NO_TARGET: 1, CUT_TOKENS: len(row) + unread if CUT in counts else 0})
        for piece in rows:
            piece.columns = dict(parsed.columns)
            if self._keeps_prompts and not parsed.images and (prompt := self._prompt_of_last_reply(parsed, piece)):
                shared = _common_length([prompt, piece.input_ids.tolist()])
                piece.prompt_end = shared, prompt[shared:]
        counts[KEPT_TOKENS], counts[IMAGES] = sum(map(len, rows)), int(row.has_images)
        counts[PIECES] = len(rows) if SPLIT in counts else 0
        if not parsed.tokens:
            counts[CHAT if parsed.messages else TEXT] = 1
        digests = [digest(*content, *self._digest_inputs(parsed, piece)) for piece in rows]
        return Encoded(rows, digests, counts, self._findings(parsed, [parsed]))

    def _prompt_of_last_reply(self, parsed: ParsedRow, row: Row) -> list[int]:
        """The tokens that it would have as a prompt alone. Plain text and token rows have none."""
        if not parsed.messages:
            if not parsed.prompt_length:
                return []
            ids = self.text.tokenise(parsed.text[: parsed.prompt_length], [], []).ids
            return self.text.with_prefix(ids).tolist()
        template, messages = self.template("tools" in parsed.options), parsed.messages

        @functools.cache
        def before(index: int) -> list[int]:
            return self.text.tokenise(template.prompt_text(messages[:index], parsed.options), [], []).ids.tolist()

        places = range(max(parsed.prompt_length, 1), len(messages))
        replies = [index for index in places if messages[index]["role"] == "assistant" and is_trained(messages[index])]
        if len(row) == self.args.max_length:  # The last ones may have been cut off.
            replies = replies[: bisect.bisect_left(replies, len(row), key=lambda index: len(before(index))) or 1]
        return before(replies[-1]) if replies else []

    def _splits(self, parsed: ParsedRow) -> bool:
        """A piece of a chat or a completion would lack its prompt, and a piece of a row with images its images."""
        return self.args.long_rows == "split" and parsed.shape in ("text", "tokens") and not parsed.images

    def _count_cut(self, parsed: ParsedRow, tokens: int) -> dict[str, int]:
        if self.args.long_rows == "split":
            problem = "only plain text and token rows without images can be split, so other long rows are cut"
            parsed.findings.append(Finding(problem, f"by {tokens:,} tokens", "Raise max_length to keep them whole"))
        return {CUT: 1, CUT_TOKENS: tokens}

    def _findings(self, parsed: ParsedRow, sides: list[ParsedRow]) -> tuple[Finding, ...]:
        if self._custom_loss or not (parsed.columns or parsed.system or parsed.pair):
            return tuple(parsed.findings)
        return (*unused_columns(parsed, sides, labelled=self._stage.rows == "labelled"), *parsed.findings)

    def _encode_prompt(self, parsed: ParsedRow) -> Encoded:
        """A row without targets. It is never cut, since the model would then be rewarded for another question."""
        if parsed.tokens:
            ids = integers(parsed.tokens["input_ids"], "prompt")
        elif self.tokenizer is None:
            raise RowError("the row is text, but the model has no tokenizer. Pass processing_class, or give token ids")
        elif parsed.messages:
            template = self.template("tools" in parsed.options)
            parsed.findings += audit(parsed, template, self._render(parsed, template), Targets(len(parsed.messages)))
            text = template.prompt_text(parsed.messages, parsed.options)
            ids = self.text.tokenise(text, [], parsed.findings, whole=True).ids
        else:
            ids = self.text.tokenise(parsed.text, [], parsed.findings, whole=True).ids
            ids = self.text.with_prefix(ids)
        if not len(ids):
            raise RowError("the prompt has no tokens. Fill it in, or remove the row")
        self.limits.check_ids(ids, "the prompt")
        length = len(ids) + (self.args.max_completion_length or 0)
        if self.args.max_length and length > self.args.max_length:
            if self.args.long_rows == "drop":
                return Encoded([], [], {TOO_LONG: 1})
            raise RowError(
                f"the prompt has {len(ids):,} tokens, which leaves no room for max_completion_length in max_length. "
                f"Set max_length: {length}, or long_rows: drop"
            )
        self.limits.check_length(length, "Shorten the prompt, or lower max_completion_length")
        row = with_reply(ids, [])
        row.columns = parsed.columns
        counts = {KEPT: 1, KEPT_TOKENS: len(row), CHAT: int(bool(parsed.messages)), TEXT: int(bool(parsed.text))}
        return Encoded([row], [digest(*self._digest_inputs(parsed, row))], counts, tuple(parsed.findings))

    def _encode_labelled(self, parsed: ParsedRow) -> Encoded:
        (whole,), _ = self._tokenise_replies([parsed], parsed.findings, whole=True)
        row = long_rows.cut(whole, self.args.max_length or len(whole))
        lost = len(whole) - len(row)
        if lost and self.args.long_rows == "drop":
            return Encoded([], [], {TOO_LONG: 1})
        if not self._check_and_cast(row):
            return Encoded([], [], {NO_TARGET: 1, CUT_TOKENS: len(whole) if lost else 0})
        counts = {KEPT: 1, KEPT_TOKENS: len(row), CHAT if parsed.messages else TEXT: 1}
        row.columns = dict(parsed.columns)
        if lost:
            counts |= self._count_cut(parsed, lost)
            row.columns[CUT_TOKENS_OF_REPLY] = whole.input_ids[len(row) :][
                : int((row.labels == IGNORED).sum())
            ].tolist()
        content = digest(*self._digest_inputs(parsed, row), row.columns[LABEL], row.columns.get(CUT_TOKENS_OF_REPLY))
        return Encoded([row], [content], counts, self._findings(parsed, [parsed]))

    def _encode_pair(self, pair: ParsedRow, layout: RowSchema) -> Encoded:
        parsed_sides = parse_pair(pair.pair, layout.tags)
        whole, unread = self._tokenise_replies(parsed_sides, pair.findings)
        chosen, rejected = sides = [long_rows.cut(side, self.args.max_length or len(side)) for side in whole]
        lost = sum(map(len, whole)) + unread - sum(map(len, sides))
        if lost and self.args.long_rows == "drop":
            return Encoded([], [], {TOO_LONG: 1})
        if not all(map(self._check_and_cast, sides)):
            return Encoded([], [], {NO_TARGET: 1, CUT_TOKENS: sum(map(len, whole)) + unread if lost else 0})
        content = digest(*map(self._digest_inputs, parsed_sides, sides))
        counts = {KEPT: 1, KEPT_TOKENS: sum(map(len, sides)), CHAT if parsed_sides[0].messages else TEXT: 1}
        if lost:
            counts |= self._count_cut(pair, lost)
        if not parsed_sides[0].prompt_length:
            detail = brief(parsed_sides[0].text)
            pair.findings.append(Finding("chosen and rejected share no prompt", detail, "Add `prompt`"))
        if np.array_equal(chosen.input_ids, rejected.input_ids):
            problem = "chosen and rejected are the same tokens, so the pair teaches nothing"
            pair.findings.append(Finding(problem, brief(pair.pair["chosen"]), "Check the row, or raise max_length"))
        chosen.rejected, chosen.columns = rejected, pair.columns
        pair.system = parsed_sides[0].system
        return Encoded([chosen], [content], counts, self._findings(pair, parsed_sides))

    def _tokenise_replies(
        self, sides: list[ParsedRow], findings: list[Finding], *, whole: bool = False
    ) -> tuple[list[Row], int]:
        """Uncut replies to one prompt, and the estimate of their tokens that were not read. Adds to `findings`.

        As in TRL, the targets start at the first token in which the prompt and the sides differ.
        """
        if self.tokenizer is None:
            raise RowError("the row is text, but the model has no tokenizer. Pass processing_class")
        first = sides[0]
        if first.messages:
            template, options = self.template("tools" in first.options), first.options | {"add_generation_prompt": True}
            prompt = template.render(first.messages[: first.prompt_length], options)
            texts = [self._render(side, template) for side in sides]
            for side, text in zip(sides, texts, strict=True):
                findings += audit(side, template, text, Targets(side.prompt_length))
        else:
            prompt, end = first.text[: first.prompt_length], self.tokenizer.eos_token or ""
            texts = [side.text.removesuffix(end) + end for side in sides]
        tokenised = [self.text.tokenise(text, [], findings, whole=whole) for text in (prompt, *texts)]
        all_ids = [tokens.ids for tokens in tokenised]
        if not first.messages:
            all_ids = [self.text.with_prefix(ids) for ids in all_ids]
        start = _common_length([ids.tolist() for ids in all_ids])
        rows = [Row(ids, np.where(np.arange(len(ids)) < start, IGNORED, ids)) for ids in all_ids[1:]]
        if self._keeps_prompts and (prompt_ids := all_ids[0].tolist()):
            rows[0].prompt_end = start, prompt_ids[start:]
        return rows, sum(tokens.unread for tokens in tokenised[1:])

    def _render(self, chat: ParsedRow, template: ChatTemplate, first: int = 0) -> str:
        """The chat's text. A template that shows no calls is refused if there is one from message `first` on."""
        text = template.render(chat.messages, chat.options)
        calls = any("tool_calls" in message for message in chat.messages[first:])
        if calls and not template.shows_calls and not self.args.allow_dropped_content:
            raise RowError("the chat template leaves out tool calls. Choose one for tools with chat_template_path")
        return text

    def _check_and_cast(self, row: Row) -> bool:
        """Check the row against the model, and cast it to int32. False if it has no target."""
        row.labels[:1] = IGNORED
        if not len(targets := row.labels[row.labels != IGNORED]):
            return False
        self.limits.check_ids(row.input_ids, "input_ids")
        self.limits.check_ids(targets, "labels")
        self.limits.check_length(len(row))
        row.input_ids, row.labels = row.input_ids.astype(np.int32), row.labels.astype(np.int32)
        return True

    def _digest_inputs(self, parsed: ParsedRow, row: Row) -> list[Any]:
        """What stands for the row in the fingerprint of the data set."""
        if parsed.messages and "strftime_now" in (source := self.template("tools" in parsed.options).source):
            # The template prints today's date, and a run must be able to resume tomorrow.
            return [parsed.messages, parsed.options, source, row.labels[row.labels != IGNORED]]
        return [row.input_ids, row.labels, row.inputs]

    def _from_text(self, parsed: ParsedRow, opened: list[Any]) -> tuple[Row, int, int]:
        """The uncut row, the number of tokens up to its last image's end, and the estimate of those not read."""
        tokenizer = self.tokenizer
        from_start = self.args.completion_only_loss is False or not parsed.prompt_length
        ranges: Iterable[TextRange]
        if parsed.messages:
            template = self.template("tools" in parsed.options)
            first = 0 if from_start else parsed.prompt_length
            if self.args.last_reply_only:
                first = max([first, *(i for i, each in enumerate(parsed.messages) if each["role"] == "assistant")])
                text = self._render(parsed, template, first)
                ranges = template.last_reply(parsed.messages, parsed.options, text, first)
            else:
                text = self._render(parsed, template)
                ranges = template.replies(parsed.messages, parsed.options, text, first)
            if not self.args.assistant_only_loss:
                ranges = [(0, len(text))] if from_start else [(a, len(text)) for a, _ in itertools.islice(ranges, 1)]
        else:
            text = parsed.text
            if text.strip() and tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
                text += tokenizer.eos_token
            ranges = [(0 if from_start else parsed.prompt_length, len(text))] if text.strip() else []
        ids, offsets, replaced, unread = tokens = self.text.tokenise(
            text, opened, parsed.findings, whole=self._splits(parsed)
        )
        targets, reached, limit = mark_targets(
            text, tokens, ranges, None if self._splits(parsed) else self.args.max_length
        )
        if parsed.messages:
            replies = reached if self.args.assistant_only_loss else None
            parsed.findings += audit(parsed, template, text, Targets(first, replies, limit))
        image_end = 0
        for start, end in (replacement["new_span"] for replacement in replaced):
            places = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
            targets[places], image_end = False, int(places[-1]) + 1
        labels = np.where(targets, ids, IGNORED)
        if not parsed.messages:
            prefix = self.text.missing_prefix(ids)
            ids, labels = np.r_[prefix, ids], np.r_[np.full_like(prefix, IGNORED), labels]
            image_end += len(prefix)
        return Row(ids, labels), image_end, unread


def _common_length(lists: list[list[int]]) -> int:
    return len(os.path.commonprefix(lists))  # noqa: RUF071 (tokens, not paths)
