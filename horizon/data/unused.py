"""The columns and message keys that look like content, although no row shape reads them."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from horizon.data.row import Finding, brief
from horizon.data.shapes import (
    CHAT_EXTRAS,
    COLUMNS,
    LABEL_MASKS,
    REASONING_KEYS,
    TRAIN_FLAGS,
    ParsedRow,
    as_flag,
    is_missing,
    parts_of,
)

_PROMPT_NAMES = frozenset(
    "prompt question instruction query input inputs problem context history messages conversations conversation".split()  # noqa: SIM905
)
_PROMPT_PARTS = _PROMPT_NAMES | {
    *("system", "system_prompt", "system_message", "passage", "document", "documents", "choices", "options"),
    *("tools", "functions", "images", "image"),
}
_CONTENT_NAMES = _PROMPT_PARTS | {
    *("text", "content", "value", "completion", "output", "answer", "response", "reply", "solution", "refusal"),
    *("thought", "thoughts", "think", "rationale", "explanation", "analysis", "cot", "reasoning_details"),
    *("function_calls", "tool_calls", "tool_plan", "tool_responses", "chosen", "rejected", *REASONING_KEYS),
}
_COMPOUND = re.compile(
    r"(.*_)(prompt|question|instructions?|query|context|text|content|message|completion|output|answer|response|reply"
    r"|solution|reasoning|thinking)|(reasoning|thinking|thought)_(trace|blocks|steps|process|chain)"
)
"""Names such as `user_query`. `prompt_id` and `answer_type` only describe content."""
_MEDIA_PLACE = re.compile(r"(image|img|video|audio)_?(path|url|file)s?")
_MEDIA = {
    **dict.fromkeys(("video", "videos", "pixel_values_videos"), "videos are"),
    **dict.fromkeys(("audio", "audios", "input_features"), "audio is"),
}
OTHER_MASKS = (
    *("mask", "masked", "trainable", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train_detail", "train_eot"),
)
"""Other trainers' ways to train on part of a chat."""
_MESSAGE_KEYS = ("content", "tool_calls", *REASONING_KEYS, *TRAIN_FLAGS)
_TEXT_COLUMNS = tuple(name for name in COLUMNS if name not in ("labels", "input_ids"))
"""What a column of a row in text may be a misspelling of. `label` is a class's name far more often."""
_NO_MEDIA = ("false", "none", "null", "0")
_NEGATIVE_REPLY = re.compile(r"\W*(false|no|negative)\W*", re.IGNORECASE)
_LABEL_KEYS = ("role", "from", "type", "id", "name", "tool_call_id")
"""These say who speaks, or what a value is. They hold no content."""
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff"
_PROSE = re.compile(rf"(\S+\s+){{11}}\S|([^{_UNSPACED}]{{0,9}}[{_UNSPACED}]){{24}}")
"""Twelve words, or about as many in a script without spaces. Names, sources and categories are shorter."""


def unused_columns(parsed: ParsedRow, sides: list[ParsedRow], *, labelled: bool = False) -> Iterator[Finding]:
    """What the row's other columns hold that its `sides` do not. A row that is no pair is its own only side."""
    columns = _filled(parsed.columns)
    source = " and ".join(f"`{key}`" for key in parsed.required_columns)
    if labelled:
        columns = {name: column for name, column in columns.items() if name not in ("label", "kto_tag")}
    if not parsed.pair:
        yield from _other_stages(parsed, columns, source)
    yield from _unread_media(columns, parsed.shape)
    if parsed.tokens:
        # Its other columns are most likely what it was tokenised from.
        yield from _unread_masks(parsed.tokens, columns)
        return
    # These two give way to a system message, and to whole conversations.
    for name, value in (("system", parsed.system), ("prompt", parsed.pair.get("prompt"))):
        if isinstance(value, str) and value.strip():
            columns.setdefault(name, (name, value))
    lacks_prompt = bool(parsed.pair) and not _has_prompt(parsed.pair, sides[0])
    for name, (key, value) in columns.items():
        meant = _nearest(name, _TEXT_COLUMNS)
        texts = list(strings_in(value))
        # With no prompt at all, a question under any name is more likely the prompt than not.
        asks = lacks_prompt and (
            name.rpartition("_")[2] in _PROMPT_NAMES or meant == "prompt" or any(text.endswith("?") for text in texts)
        )
        shown = parsed.shape != "text" and not parsed.images and _MEDIA_PLACE.fullmatch(name)
        if not (asks or shown or meant or _is_chat(value) or _is_content(name, texts)):
            continue
        if _repeats(texts, sides) if texts else name not in ("image", "images"):
            continue
        if asks:
            fix = f"Map it with `columns: {{prompt: {key}}}`"
            yield Finding(f"the pair has no prompt, and the column `{key}` is not used", brief(value), fix, True)
        else:
            fix = f"Rename it `{meant}`" if meant else "Add it to the text, map it with `columns`, or remove it"
            yield Finding(f"the column `{key}` is not used, as the row is read from {source}", brief(value), fix)


def left_out_of_prompt(prompt: ParsedRow, unread: Mapping[Any, Any]) -> Iterator[Finding]:
    """The `unread` columns that seem to belong in a prompt whose reply is sampled. An answer, say, does not."""
    columns = _filled({**unread, "system": prompt.system} if prompt.system else unread)
    yield from _unread_media(columns, "tokens" if prompt.tokens else "prompt")
    for name, (key, value) in () if prompt.tokens else columns.items():
        meant, texts = _nearest(name, CHAT_EXTRAS), list(strings_in(value))
        named = meant or name in _PROMPT_PARTS or name in CHAT_EXTRAS or _MEDIA_PLACE.fullmatch(name)
        if named and texts and not _repeats(texts, [prompt]):
            fix = f"Rename it `{meant}`" if meant else "Add it to the prompt, unless that is meant"
            yield Finding(f"the column `{key}` is not in the prompt, so the model does not see it", brief(value), fix)


def _filled(values: Mapping[Any, Any]) -> dict[str, tuple[Any, Any]]:
    """The key and value of each column that has one, by its name in lower case."""
    return {str(key).strip().lower(): (key, value) for key, value in values.items() if _is_filled(value)}


def _unread_media(columns: dict[str, tuple[Any, Any]], shape: str) -> Iterator[Finding]:
    """Takes video and audio out of `columns`."""
    for name in [name for name in _MEDIA if name in columns]:
        key, value = columns.pop(name)
        if isinstance(value, str | int) and str(value).strip().lower() in _NO_MEDIA:
            continue
        # A corpus of transcripts is whole without its recordings. A question about one is not.
        refuses = shape != "text" and (shape != "tokens" or "_" in name)
        problem = f"{_MEDIA[name]} not read, so the column `{key}` is left out"
        yield Finding(problem, brief(value), "Remove these rows", refuses)


def _is_content(name: str, texts: list[str]) -> bool:
    if name in _CONTENT_NAMES or (_COMPOUND.fullmatch(name) and texts):
        return True
    return name not in ("meta", "metadata") and any(map(_PROSE.match, texts))


def _unread_masks(tokens: dict[str, Any], columns: dict[str, tuple[Any, Any]]) -> Iterator[Finding]:
    """The columns of a token row that seem to say what is trained, if none that is read does."""
    known = ("labels", *LABEL_MASKS)
    for name, (key, value) in columns.items() if tokens.keys().isdisjoint(known) else ():
        meant = "completion_mask" if name in ("loss_mask", "label_mask") else _nearest(name, known)
        if meant and isinstance(value, list):
            problem = f"the column `{key}` is not used, as the row is read from `input_ids` and every token is trained"
            yield Finding(problem, brief(value), f"Rename it `{meant}`")


def _has_prompt(pair: dict[str, Any], side: ParsedRow) -> bool:
    """Two texts may start alike by chance, so only a message that both sides share stands for `prompt`."""
    shared = side.messages[: side.prompt_length]
    return _is_filled(pair.get("prompt")) or any(each["role"] == "user" and each["content"] for each in shared)


def _other_stages(parsed: ParsedRow, columns: dict[str, tuple[Any, Any]], source: str) -> Iterator[Finding]:
    """Signs that the row is preference data. Takes the columns that it explains out of `columns`."""
    if "chosen" in columns and "rejected" in columns:
        chosen, _ = columns.pop("chosen"), columns.pop("rejected")
        problem = f"the row is trained on {source}, and its `chosen` and `rejected` are not used"
        yield Finding(problem, brief(chosen[1]), "Set stage: dpo to train on the pair")
    for key, value in (columns[name] for name in ("label", "kto_tag") if name in columns):
        if parsed.shape in ("text", "tokens") or as_flag(value) is not False:
            continue
        if key == "label" and _NEGATIVE_REPLY.fullmatch(_last_reply(parsed)):
            continue  # The row teaches a model to classify, and the reply is its label.
        fix = "Set stage: kto, or keep only the rows labelled true"
        if key == "kto_tag" or str(value).strip().lower() == "false":
            problem = f"these are KTO rows, and a reply whose `{key}` is false would be taught like any other"
            yield Finding(problem, brief(value), fix, True)
        elif parsed.shape == "prompt_completion":
            problem = f"if these are KTO rows, a reply whose `{key}` is {value} is taught all the same"
            yield Finding(problem, brief(value), fix)


def _last_reply(parsed: ParsedRow) -> str:
    return " ".join(
        strings_in(parsed.messages[-1]["content"] if parsed.messages else parsed.text[parsed.prompt_length :])
    )


def content_keys(message: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """The message's keys that look like content and that only a template may read, each with its likely spelling."""
    for key, value in message.items():
        if key not in _MESSAGE_KEYS and key not in _LABEL_KEYS and _is_filled(value):
            meant = _nearest(key, _MESSAGE_KEYS)
            if _is_call(value) and message["role"] == "assistant" and "tool_calls" not in message:
                meant = "tool_calls"
            if meant == "content" and message["content"]:
                meant = None  # `context`, say, beside a text.
            named = key in _MEDIA or key in OTHER_MASKS or _MEDIA_PLACE.fullmatch(key)
            # An object beside a message is most likely its metadata, such as a request's headers.
            texts = [] if isinstance(value, Mapping) else list(strings_in(value))
            if meant or named or _is_content(key, texts):
                yield key, meant


def unread_options(options: Mapping[str, Any], template_source: str) -> Iterator[Finding]:
    """The content in `chat_template_kwargs` that the template never names. Tools are traced instead."""
    for key, value in options.items():
        texts = [] if key == "tools" or key in template_source else list(strings_in(value))
        if texts and _is_content(key, texts):
            problem = f"the chat template leaves out `{key}` of chat_template_kwargs"
            yield Finding(problem, brief(value), "Add it to a message, or remove it")


def strings_in(value: Any) -> Iterator[str]:
    """The texts in a value of any depth, without those that only label others."""
    if isinstance(value, str):
        if value.strip():
            yield value.strip()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from strings_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from strings_in(item)


def _repeats(texts: list[str], sides: list[ParsedRow]) -> bool:
    """Whether a column is a part of the row, or the whole of it written another way. Many data sets have both."""
    messages = [message for side in sides for message in side.messages]
    spoken = [part.get("text", "") for message in messages if message["role"] != "system" for part in parts_of(message)]
    spoken += [piece for side in sides for piece in (side.text[: side.prompt_length], side.text[side.prompt_length :])]
    whole = "\n".join([*strings_in(messages), *(side.text for side in sides)])
    if all(text in whole for text in texts):
        return True
    # A column that holds only one message of several, and more, is not another spelling of the row.
    joined, lines = "\n".join(texts), [line.strip() for text in spoken for line in text.splitlines()]
    return bool(lines) and all(line in joined for line in lines)


@functools.lru_cache(maxsize=4096)
def _nearest(name: str, known: tuple[str, ...]) -> str | None:
    """The known name that `name` is a misspelling of. `prompt_id` and `text_len` only start with one."""
    near = [other for other in known if abs(len(other) - len(name)) <= 1]
    return None if name in known else next(iter(difflib.get_close_matches(name, near, n=1, cutoff=0.8)), None)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], Mapping) and ("role" in value[0] or "from" in value[0])


def _is_call(value: Any) -> bool:
    call = value[0] if isinstance(value, list) else value
    call = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(call, Mapping) and "name" in call and any(key in call for key in ("arguments", "args", "input"))


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return bool(value) if isinstance(value, list | tuple | Mapping) else not is_missing(value)
