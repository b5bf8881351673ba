"""Preference rows: a prompt with a chosen and a rejected reply, divided as TRL divides them."""

import os
from collections.abc import Mapping
from typing import Any

from horizon.data.row import Record, RowError
from horizon.data.shapes import ParsedRow, RowSchema, as_text, as_turns, parse_row

_SIDES = ("chosen", "rejected")
_NO_IMAGES = "the pair has an image, and stage: dpo takes text only. Remove the row"


def parse_pair(given: dict[str, Any], tags: dict[str, str]) -> list[ParsedRow]:
    """The chosen and the rejected side, each with the prompt in front and the same `prompt_length`."""
    if given["images"]:
        raise RowError(_NO_IMAGES)
    turns = any(isinstance(given.get(name), list | Mapping) for name in ("prompt", *_SIDES))
    return _parse_chats(given, tags) if turns or "system" in given or "tools" in given else _parse_texts(given)


def _parse_texts(given: dict[str, Any]) -> list[ParsedRow]:
    prompt, chosen, rejected = (as_text(given.get(name, ""), name) for name in ("prompt", *_SIDES))
    length = len(prompt)
    if "prompt" not in given:
        length = len(os.path.commonprefix([chosen, rejected]))  # noqa: RUF071 (texts, not paths)
        # Neither reply is left empty, and a space goes with the word after it.
        if length and (length == min(len(chosen), len(rejected)) or chosen[length - 1] == " "):
            length -= 1
    return [ParsedRow(text=prompt + reply, prompt_length=length) for reply in (chosen, rejected)]


def _parse_chats(given: dict[str, Any], tags: dict[str, str]) -> list[ParsedRow]:
    def turns(value: Any, role: str) -> list[Any]:
        return [value] if isinstance(value, Mapping) else as_turns(value, role)

    def read(messages: list[Any]) -> ParsedRow:
        extras = {name: value for name, value in given.items() if name not in ("prompt", *_SIDES)}
        parsed = parse_row(Record(extras | {"messages": messages}, ""), RowSchema(shape="messages", tags=tags), "text")
        if parsed.images:
            raise RowError(_NO_IMAGES)
        return parsed

    prompt, replies = turns(given.get("prompt", []), "user"), [turns(given[name], "assistant") for name in _SIDES]
    if not all(replies):
        raise RowError("chosen or rejected has no messages. Fill it in, or remove the row")
    # Many data sets give the prompt as text, and again at the start of both conversations.
    if not isinstance(given.get("prompt"), list) and len(replies[0]) > 1 and replies[0][0] == replies[1][0]:
        prompt = []
    chosen, rejected = sides = [read(prompt + reply) for reply in replies]
    length = len(chosen.messages) - len(replies[0])
    if not prompt:
        same = [a == b for a, b in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)]
        length = [*same, False].index(False)
    if not length:
        raise RowError("chosen and rejected start with different messages, so they share no prompt. Add `prompt`")
    chosen.prompt_length = rejected.prompt_length = length
    return sides
