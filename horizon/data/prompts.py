"""Rows that are only a prompt, whose replies the run samples itself."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from horizon.data.batch import IGNORED
from horizon.data.row import Finding, Record, Row, RowError, brief
from horizon.data.shapes import (
    CHAT_EXTRAS,
    ParsedRow,
    RowSchema,
    as_text,
    as_turns,
    column_keys,
    column_names,
    from_cell,
    parse_row,
)
from horizon.data.unused import left_out_of_prompt

PROMPT = "prompt"
"""The column in which a row keeps its prompt as text, as messages or as token ids, for reward functions to read."""


def parse_prompt(record: Record, layout: RowSchema, template_options: dict[str, Any]) -> ParsedRow:
    """A text, a chat or token ids. Every column stays among `columns`, since a reward function may read any."""
    values = record.values
    if not isinstance(values, Mapping):
        raise RowError(f'the row is a {type(values).__name__}. Make each row an object, like {{"prompt": "..."}}')
    keys = column_keys(values, layout.columns, layout.columns)
    if PROMPT not in keys:
        raise RowError(f"stage: grpo needs a prompt, but there are only {column_names(values)}. Map it with `columns`")
    given = from_cell(values[keys[PROMPT]], PROMPT, record)
    given = given.tolist() if hasattr(given, "tolist") else given
    if given in (None, "", []):
        raise RowError(f"{brief(keys[PROMPT])} has no value. Fill it in, or remove the row")
    extras = {name: values[keys[name]] for name in CHAT_EXTRAS if name in keys and values[keys[name]] is not None}
    if isinstance(given, list) and all(isinstance(token, Integral) for token in given):
        parsed = ParsedRow(tokens={"input_ids": given}, findings=list(record.findings))
    elif isinstance(given, list) or "system" in extras or "tools" in extras:
        chat = record._replace(values=extras | {"messages": as_turns(given, "user")})
        parsed = parse_row(chat, RowSchema(shape="messages", tags=layout.tags), "text")
        parsed.options = template_options | parsed.options
        if parsed.messages[-1]["role"] == "assistant":
            problem = "the prompt ends with a reply, so the model is asked for a second one"
            parsed.findings.append(Finding(problem, brief(parsed.messages[-1]["content"]), "Remove that message"))
    else:
        text = record._replace(values=extras | {PROMPT: as_text(given, PROMPT)})
        parsed = parse_row(text, RowSchema(shape="text"), PROMPT)
    if parsed.images:
        raise RowError("the row has an image, and sampling a reply takes text only. Remove the row")
    parsed.columns = {key: value for key, value in values.items() if key != keys[PROMPT]}
    read = {keys[name] for name in extras} if parsed.messages else set()
    parsed.findings += left_out_of_prompt(parsed, {k: value for k, value in parsed.columns.items() if k not in read})
    parsed.columns[PROMPT] = parsed.messages or parsed.text or given
    return parsed


def is_chat(prompt: Row) -> bool:
    return isinstance(prompt.columns[PROMPT][0], Mapping)


def with_reply(prompt: ArrayLike, reply: ArrayLike, is_target: ArrayLike | None = None) -> Row:
    """The document of a prompt and a reply. The reply's tokens are its targets, or those of them that are marked."""
    prompt, reply = np.asarray(prompt, np.int32), np.asarray(reply, np.int32)
    targets = reply if is_target is None else np.where(is_target, reply, IGNORED)
    return Row(np.concatenate([prompt, reply]), np.concatenate([np.full_like(prompt, IGNORED), targets]))


def last_reply(row: Row) -> slice:
    """The last stretch of targets. Of a pair, the chosen side's. Of a prompt alone, an empty one at its end."""
    if not (is_target := row.labels != IGNORED).any():
        return slice(len(row), len(row))
    stop = int(np.flatnonzero(is_target)[-1]) + 1
    return slice(int(np.flatnonzero(~is_target[:stop])[-1]) + 1, stop)


def prompt_of(row: Row) -> list[int] | None:
    """The tokens that ask for the row's last reply, or None if all of the row is trained on.

    For a row that was given as token ids, these are all that come before that reply.
    """
    if row.prompt_end is not None:
        shared, rest = row.prompt_end
        return [*row.input_ids[:shared].tolist(), *rest]
    reply = last_reply(row)
    return None if reply.start < min(2, reply.stop) else row.input_ids[: reply.start].tolist()
