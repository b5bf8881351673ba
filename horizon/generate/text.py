"""The text on both sides of generation: prompts as the user gives them, the stop tokens, and the replies' text."""

import dataclasses
import functools
import json
import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from horizon.checkpoint.config_files import as_token_ids
from horizon.checkpoint.source import Source
from horizon.data.audit import Targets, audit
from horizon.data.encode import Encoder
from horizon.data.processor import check_vocabulary
from horizon.data.row import Finding, Record, RowError, brief
from horizon.data.shapes import ParsedRow, RowSchema, parse_row
from horizon.data.tally import Tally, report_losses
from horizon.data.text_tokenizer import check_characters
from horizon.data.unused import left_out_of_prompt
from horizon.errors import UsageError
from horizon.generate.sampling import Reply
from horizon.model.blueprint import Blueprint

logger = logging.getLogger(__name__)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) or (isinstance(prompt, Sequence) and any(isinstance(m, Mapping) for m in prompt))


def listed_prompts(prompts: Any) -> list[Any]:
    """One prompt alone is refused: its characters, ids or messages would each be taken for a prompt."""
    is_list = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    listed = (prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)) if is_list else []
    if not is_list or any(_is_id(each) or (isinstance(each, Mapping) and "role" in each) for each in listed):
        raise UsageError("prompts is not a list of prompts: put a single string, chat or list of ids in a list")
    return listed


class Text:
    """A model's tokenizer and chat template, used as they are in training."""

    def __init__(self, source: Source, blueprint: Blueprint, trained_stop_ids: Sequence[int] = ()) -> None:
        self._source, self._blueprint, self._trained_stop_ids = source, blueprint, trained_stop_ids
        self._encoder = Encoder(blueprint.args, source.processor, blueprint.config)
        self._warned_of_a_reply = False
        self._reported: set[str] = set()

    @property
    def has_chat_template(self) -> bool:
        return any(getattr(each, "chat_template", None) for each in (self._encoder.processor, self._encoder.tokenizer))

    def encode_all(self, prompts: Sequence[Any], rows: Sequence[Record] = ()) -> list[list[int]]:
        """Warns of what the model will not see. `rows` give each prompt's place, and its row's other columns."""
        rows = rows or [Record({}, f"Prompt {index}") for index in range(len(prompts))]
        ids, tally = [], Tally()
        for prompt, row in zip(prompts, rows, strict=True):
            findings = list(row.findings)
            ids.append(self._encode(prompt, row, findings))
            tally.add({}, [finding._replace(refuses=False) for finding in findings], row.where)
        report_losses("The prompts", tally, self._encoder.args, self._reported)
        if _look_padded(ids, getattr(self._encoder.tokenizer, "pad_token_id", None)):
            logger.warning("The prompts seem to be padded, and the model reads padding as text. Tokenise without it.")
        return ids

    def _encode(self, prompt: Any, row: Record, findings: list[Finding]) -> list[int]:
        """A string, a list of ids, a list of messages, or a row with `messages` and options for the chat template."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        try:
            if isinstance(prompt, str):
                findings += left_out_of_prompt(ParsedRow(text=prompt), row.values)
                return self._plain_ids(prompt)
            if is_chat(prompt):
                chat = prompt if isinstance(prompt, Mapping) else {"messages": list(prompt)}
                return self._chat_ids(chat, row, findings)
            if not isinstance(prompt, list | tuple | range) or not all(map(_is_id, prompt)):
                raise RowError(f"{brief(prompt)} is no prompt. Give a string, a list of messages or a list of ids")
            return list(map(int, prompt))
        except RowError as error:
            raise UsageError(f"{row.where}: {error}.") from None

    def stop_ids(self, given: Iterable[int | str] | None, *, chats: bool) -> frozenset[int]:
        """By default those of the model as it would be saved, the tokenizer's EOS, and what ends a turn in `chats`."""
        if given is not None:
            return frozenset(map(self._stop_id, [given] if isinstance(given, str | Integral) else given))
        tokenizer, ids = self._encoder.tokenizer, set(self._saved_stop_ids)
        if tokenizer is not None:
            ends = self._encoder.usual_template.stops if chats else ()
            encoded = [tokenizer.encode(end, add_special_tokens=False) for end in ends]
            ids.update(as_token_ids(tokenizer.eos_token_id), (end[0] for end in encoded if len(end) == 1))
        return frozenset(ids)

    def with_text(self, reply: Reply, stop_ids: frozenset[int]) -> Reply:
        """The text leaves out the stop token, and the tokenizer's special ones."""
        if self._encoder.tokenizer is None:
            return reply
        ids = reply.ids[:-1] if reply.ids[-1] in stop_ids else reply.ids
        return dataclasses.replace(reply, text=self._encoder.tokenizer.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _saved_stop_ids(self) -> list[int]:
        with tempfile.TemporaryDirectory() as folder:
            self._source.write_small_files(Path(folder), self._blueprint.layout, self._trained_stop_ids)
            settings = json.loads((Path(folder) / "generation_config.json").read_bytes())
        in_config = getattr(self._blueprint.config.get_text_config(), "eos_token_id", None)
        return as_token_ids(settings.get("eos_token_id", in_config))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._encoder.tokenizer is None:
            raise RowError("it is text, but the model has no tokenizer. Give token ids")
        check_vocabulary(self._encoder.tokenizer)
        return self._encoder.tokenizer

    def _tokenise(self, text: str) -> list[int]:
        check_characters(text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _plain_ids(self, text: str) -> list[int]:
        """With the special tokens that start a text, such as BOS, and without any that end one."""
        return self._encoder.text.with_prefix(np.array(self._tokenise(text), np.int64)).tolist()

    def _chat_ids(self, chat: Mapping[str, Any], row: Record, findings: list[Finding]) -> list[int]:
        if "messages" not in chat:
            raise RowError("it is an object without `messages`. Give a chat as a list of messages")
        parsed = parse_row(Record(chat, row.where), RowSchema(shape="messages"), "text")
        if parsed.images:
            raise RowError("it has an image, and Horizon generates from text alone. Remove the image")
        if parsed.messages[-1]["role"] == "assistant" and not self._warned_of_a_reply:
            self._warned_of_a_reply = True
            logger.warning(
                "%s ends with a reply, so the model reads that and writes a second one. Remove each such last message.",
                row.where,
            )
        _ = self._tokenizer
        options = parsed.options = self._encoder.args.chat_template_kwargs | parsed.options
        template = self._encoder.template("tools" in options)
        ids = self._tokenise(template.prompt_text(parsed.messages, options))
        findings += audit(parsed, template, template.render(parsed.messages, options), Targets(len(parsed.messages)))
        findings += left_out_of_prompt(parsed, {**row.values, **parsed.columns})
        return ids

    def _stop_id(self, token: int | str) -> int:
        if _is_id(token) and 0 <= int(token) < self._blueprint.costs.vocabulary:
            return int(token)
        tokenizer = self._encoder.tokenizer
        ids = tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) and tokenizer else []
        if len(ids) != 1:
            raise UsageError(f"The stop token {brief(token)} is not one token of this model: give one, or its id")
        return ids[0]


def _look_padded(prompts: Sequence[Sequence[int]], pad_id: int | None) -> bool:
    """Whether they have one length, and only some start, or only some end, with the padding token."""
    if len(set(map(len, prompts))) != 1 or not prompts[0]:
        return False
    return any(len({prompt[end] == pad_id for prompt in prompts}) > 1 for end in (0, -1))


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
