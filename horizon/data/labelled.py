"""Rows of a prompt, a reply, and a label that says whether the reply is a good one."""

from collections.abc import Mapping

import numpy as np

from horizon.data.batch import IGNORED
from horizon.data.prompts import with_reply
from horizon.data.row import Record, Row, RowError, brief
from horizon.data.shapes import LABEL, ParsedRow, RowSchema, as_flag, as_text, column_keys, column_names, parse_row

CUT_TOKENS_OF_REPLY = "tokens cut from the reply"
"""A column. After a shorter prompt, more of the reply fits in `max_length`."""
MISMATCHED = "mismatched row"
"""A column: the row's prompt with the reply of another."""


def parse_labelled(record: Record, layout: RowSchema) -> ParsedRow:
    """Of a whole chat, the last message is the reply. The label is among `columns`, as a boolean."""
    values = record.values
    if not isinstance(values, Mapping):
        raise RowError(f"the row is a {type(values).__name__}. Make each row an object, with a label")
    keys = column_keys(values, layout.columns, layout.columns)
    if LABEL in layout.columns and LABEL not in keys:
        raise RowError(
            f"there is no column {brief(layout.columns[LABEL])}, only {column_names(values)}. Correct `columns`"
        )
    if (key := keys.get(LABEL, keys.get("kto_tag"))) is None:
        fix = "For pairs, set stage: dpo" if "chosen" in keys else "Map it with `columns`"
        raise RowError(f"stage: kto needs a label, but there are only {column_names(values)}. {fix}")
    if (label := as_flag(values[key])) is None:
        raise RowError(f"{brief(key)} is {brief(values[key])}. Write true or false")
    parsed = parse_row(record, layout, "text")
    if parsed.images:
        raise RowError("the row has an image, and stage: kto takes text only. Remove the row")
    if parsed.messages:
        parsed.prompt_length = parsed.prompt_length or len(parsed.messages) - 1
        if not 0 < parsed.prompt_length < len(parsed.messages) or parsed.messages[-1]["role"] != "assistant":
            raise RowError("the chat is not a prompt followed by a reply. End it with the reply that is labelled")
    elif parsed.shape != "prompt_completion":
        raise RowError("stage: kto needs prompt and completion, or a chat. Map them with `columns`")
    elif not parsed.text:  # An empty reply can be a bad one, and its end token is scored.
        parsed.text = as_text(values[keys["prompt"]], "prompt")
    parsed.columns = {name: value for name, value in parsed.columns.items() if name != key} | {LABEL: label}
    return parsed


def mismatched(row: Row, other: Row, max_length: int | None) -> Row:
    """The prompt of `row`, followed by the reply of `other`."""
    prompt = row.input_ids[row.labels == IGNORED]
    reply = np.r_[other.input_ids[other.labels != IGNORED], other.columns.get(CUT_TOKENS_OF_REPLY, [])]
    return with_reply(prompt, reply[: max_length and max_length - len(prompt)])
