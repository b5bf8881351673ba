"""The shapes that rows come in, each reduced to a chat, a text or token ids."""

import ast
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from horizon.data.row import MAX_MESSAGES, TOKEN_TYPES, Finding, Record, RowError, brief
from horizon.errors import UsageError

IMAGE_INPUTS = ("pixel_values", "image_grid_thw", "image_sizes")
LABEL_MASKS = ("assistant_masks", "completion_mask")
CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs", "images", "image")
# Each shape's required and optional columns, in the order in which shapes are recognised.
_SHAPES = {
    "tokens": (("input_ids",), ("labels", "attention_mask", "position_ids", *LABEL_MASKS, *TOKEN_TYPES, *IMAGE_INPUTS)),
    "messages": (("messages",), CHAT_EXTRAS),
    "sharegpt": (("conversations",), CHAT_EXTRAS),
    "prompt_completion": (("prompt", "completion"), CHAT_EXTRAS),
    "alpaca": (("instruction", "output"), ("input", "history", *CHAT_EXTRAS)),
    "text": (("text",), ("images", "image")),
    "pair": (("chosen", "rejected"), ("prompt", *CHAT_EXTRAS)),
}
COLUMNS = tuple(sorted({name for shape in _SHAPES.values() for names in shape for name in names}))
LABEL = "label"
"""KTO's column, which belongs to no one shape."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TRAIN_FLAGS = ("weight", "train", "training", "loss")
"""With 0 or false, these keep a reply out of the loss in OpenAI's, Axolotl's and ms-swift's data."""
_FLAG_VALUES = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_WRITTEN_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["']\w+["']\s*:""")
_CONTENT_KEY = re.compile(r"""["'](content|value|tool_calls)["']\s*:""", re.IGNORECASE)
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:\s*["'](\w+)["']""", re.IGNORECASE)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function_call")},
    **dict.fromkeys(("gpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
_IMAGE_TAG = "<image>"
_OTHER_PARTS = ("image", "image_url", "video", "audio", *REASONING_KEYS)
_OTHER_ARGUMENTS = ("parameters", "params", "args", "input", "argument", "arguements")

Message = dict[str, Any]


@dataclass(frozen=True)
class RowSchema:
    """The user's description of a data set: its columns' names, its rows' shape, and its words for roles."""

    columns: dict[str, str] = field(default_factory=dict)
    shape: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    """The data set's own words for `role`, `content` and each role."""

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.columns) - {*COLUMNS, LABEL}):
            raise UsageError(
                f"columns maps {brief(unknown[0])}, which is not one of Horizon's names. "
                f"Write `name: your_column`, with a name from: {', '.join(sorted((*COLUMNS, LABEL)))}."
            )


@dataclass
class ParsedRow:
    """A row of any shape, before tokenising. Exactly one of `messages`, `text`, `tokens` and `pair` is filled."""

    messages: list[Message] = field(default_factory=list)
    text: str = ""
    tokens: dict[str, Any] = field(default_factory=dict)
    pair: dict[str, Any] = field(default_factory=dict)
    """A preference row's values, for `parse_pair`."""
    prompt_length: int = 0
    """The messages, or the characters of the text, that are the prompt of a prompt and completion."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template: `tools` and the row's `chat_template_kwargs`."""
    images: list[Any] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    """The columns that the shape does not read."""
    shape: str = ""
    required_columns: list[Any] = field(default_factory=list)
    """The row's own names for the columns that its shape needs."""
    system: Any = None
    """The `system` column, if the messages have a system message of their own."""
    findings: list[Finding] = field(default_factory=list)


def parse_row(record: Record, layout: RowSchema, text_field: str) -> ParsedRow:
    values = record.values
    if not isinstance(values, Mapping):
        raise RowError(f'the row is a {type(values).__name__}. Make each row an object, like {{"messages": [...]}}')
    keys = column_keys(values, ({"text": text_field} if text_field != "text" else {}) | layout.columns, layout.columns)
    shape = layout.shape or _detect_shape(values, keys, layout, text_field)
    if shape in ("messages", "sharegpt") and (key := keys.get(_SHAPES[shape][0][0], keys.get("messages"))):
        keys = {name: other for name, other in keys.items() if other != key} | {_SHAPES[shape][0][0]: key}
    required, optional = _SHAPES[shape]
    row = {name: values[keys[name]] for name in required + optional if name in keys}
    if shape == "pair" and not set(required) <= set(row):
        raise RowError(
            f"stage: dpo needs chosen and rejected, but there are only {column_names(values)}. Map them with `columns`"
        )
    for name in required:
        if row.get(name) is None:
            raise RowError(f"{brief(keys.get(name, name))} has no value. Fill it in, or remove the row")
    used = {keys[name] for name in row}
    row = {name: value for name, value in row.items() if value is not None}
    parsed = ParsedRow(columns={key: value for key, value in values.items() if key not in used}, shape=shape)
    parsed.required_columns, parsed.findings = [keys[name] for name in required], list(record.findings)
    if shape == "tokens":
        parsed.tokens = {name: _from_json(value, name) for name, value in row.items()}
        return parsed
    if record.from_arrow:
        row = without_nulls(row)
    for name in ("prompt", "completion", "chosen", "rejected", "text"):
        if name in row and _is_written_chat(value := row[name], name):
            if record.from_csv and name != "text":
                row[name] = _written_messages(value, name)
            else:
                problem = f"`{keys[name]}` holds messages written as text, which are trained with their brackets"
                parsed.findings.append(Finding(problem, brief(value), "To train on a chat, give a list of messages"))
    images = _listed_images(row)
    # Merged cells of a spreadsheet come out empty in all rows but the first.
    if shape in ("prompt_completion", "alpaca") and not images:
        for name in required:
            if row[name] == "" and name != "completion" and not (name == "instruction" and row.get("input")):
                parsed.findings.append(Finding(f"`{keys[name]}` is empty", "''", "Fill it in, or remove the row"))
    if shape == "pair":
        parsed.pair = row | {"images": images}
    elif shape == "text":
        parsed.text, parsed.images = as_text(row["text"], "text"), images
    elif shape == "prompt_completion" and not (images or _is_chat(row)):
        prompt, completion = (as_text(row[name], name) for name in required)
        parsed.text, parsed.prompt_length = prompt + completion if completion else "", len(prompt)
    else:
        _parse_chat(parsed, shape, row, layout.tags)
        parsed.images = _place_images(parsed.messages, images)
    return parsed


def column_keys(values: Mapping[Any, Any], mapped: dict[str, str], user_columns: dict[str, str]) -> dict[str, Any]:
    """The row's key for each of Horizon's names. Letter case and spaces around a key do not count."""
    folded = {str(key).strip().lower(): key for key in values}
    taken = {name.strip().lower() for name in mapped.values()}
    keys = {name: name if name in values else key for name, key in folded.items() if name not in taken}
    if "conversation" in keys:
        keys.setdefault("conversations", keys["conversation"])
    for name, column in mapped.items():
        keys.pop(name, None)
        if (key := column if column in values else folded.get(column.strip().lower())) is not None:
            keys[name] = key
        elif name in user_columns and any(name in required for required, _ in _SHAPES.values()):
            raise RowError(f"there is no column {brief(column)}, only {column_names(values)}. Correct `columns`")
    return keys


def _detect_shape(values: Mapping[Any, Any], keys: dict[str, Any], layout: RowSchema, text_field: str) -> str:
    # A column that the user named decides the shape, even if the row would fit another.
    named = {*layout.columns, *(["text"] if text_field != "text" else [])}
    for shape in sorted(_SHAPES, key=lambda shape: named.isdisjoint(_SHAPES[shape][0])) if named else _SHAPES:
        required = _SHAPES[shape][0]
        if all(name in keys for name in required) and any(values[keys[name]] is not None for name in required):
            return shape
    raise RowError(
        f"nothing to train on is found in the columns {column_names(values)}. Give messages, conversations, prompt and "
        f"completion, instruction and output, {text_field} or input_ids, or map yours to these with `columns`"
    )


def _is_chat(row: dict[str, Any]) -> bool:
    return "system" in row or "tools" in row or isinstance(row["prompt"], list) or isinstance(row["completion"], list)


def _is_written_chat(value: Any, name: str) -> bool:
    """Whether a column holds messages as text. JSON that a prompt quotes, or that a reply is to write, is just text."""
    if not isinstance(value, str) or not (start := _WRITTEN_MESSAGES.match(value)):
        return False
    closed = value.rstrip().endswith("]" if start[1] else "}")
    # A list that is not closed was most likely cut off, as a spreadsheet cuts a long cell.
    if not (_CONTENT_KEY.search(value) if closed else start[1]):
        return False
    roles = {_ROLES[role.lower()] for _, role in _ROLE_KEY.findall(value) if role.lower() in _ROLES}
    if closed and name in ("completion", "chosen", "rejected"):
        roles &= {"assistant", "function_call"}
    return bool(roles)


def from_cell(value: Any, name: str, record: Record) -> Any:
    """The messages that a cell of a CSV file holds. Any other value stays as it is."""
    return _written_messages(value, name) if record.from_csv and _is_written_chat(value, name) else value


def _written_messages(text: str, name: str) -> list[Any]:
    """Messages as JSON, or as Python prints them, which is what pandas writes."""
    try:
        value = ast.literal_eval(text.strip()) if text.lstrip("[{ \n").startswith("'") else json.loads(text)
    except (ValueError, SyntaxError, TypeError):
        raise RowError(f"{name} is the text {brief(text)}, which is not JSON. Write a list of messages") from None
    return value if isinstance(value, list) else [value]


def as_flag(value: Any) -> bool | None:
    """A yes or no in any usual spelling. None for any other value."""
    return _FLAG_VALUES.get(str(value).strip().lower())


def is_missing(value: Any) -> bool:
    """pandas writes NaN where a value is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_trained(reply: Message) -> bool:
    return all(as_flag(reply[flag]) for flag in TRAIN_FLAGS if flag in reply)


def column_names(values: Mapping[Any, Any]) -> str:
    return ", ".join(map(brief, itertools.islice(values, 12))) or "(none)"


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def as_text(value: Any, name: str) -> str:
    # A float or a boolean cannot be turned back into what was written (1.10, TRUE). An integer can.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise RowError(f"{name} is {brief(value)}, not text. Write it as a string")
    return str(value)


def as_turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _from_json(value: Any, name: str) -> Any:
    """CSV, and many data sets, hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else []
    except ValueError:
        raise RowError(f"{name} is the text {brief(value)}, which is not JSON. Write a list or an object") from None


def _as_list(value: Any, name: str) -> list[Any]:
    value = _from_json(value, name)
    if not isinstance(value, list | tuple | np.ndarray):
        raise RowError(f"{name} is {brief(value)}, not a list. Put it in one")
    if len(value) > MAX_MESSAGES:
        raise RowError(f"{name} has {len(value):,} entries, over the limit of {MAX_MESSAGES:,}. Split the row")
    return list(value)


def _parse_chat(parsed: ParsedRow, shape: str, row: dict[str, Any], tags: dict[str, str]) -> None:
    if shape == "alpaca":
        request = [as_text(row.get(name, ""), name) for name in ("instruction", "input")]
        pairs = [_as_list(pair, "history") for pair in _as_list(row.get("history", []), "history")]
        if any(len(pair) != 2 for pair in pairs):
            raise RowError("an entry of history is not a pair. Write each as [request, reply]")
        pairs.append(["\n".join(filter(None, request)), as_text(row["output"], "output")])
        given = [{"role": ("user", "assistant")[i], "content": pair[i]} for pair in pairs for i in (0, 1)]
    elif shape == "prompt_completion":
        prompt = as_turns(row["prompt"], "user")
        given = _as_list(prompt + as_turns(row["completion"], "assistant"), "prompt")
        parsed.prompt_length = len(prompt)
    else:
        given = _as_list(row[_SHAPES[shape][0][0]], _SHAPES[shape][0][0])
    messages = [_parse_message(message, number, tags) for number, message in enumerate(given, 1)]
    if not messages:
        raise RowError("the conversation has no messages. Fill it in, or remove the row")
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(row["system"], "system")})
        parsed.prompt_length += bool(parsed.prompt_length)
    else:
        parsed.system = row.get("system")
    options = _from_json(row.get("chat_template_kwargs", {}), "chat_template_kwargs") or {}
    if not isinstance(options, Mapping):
        raise RowError(f"chat_template_kwargs is {brief(options)}. Write an object")
    parsed.messages, parsed.options = messages, dict(options)
    if tools := [_from_json(tool, "a tool") for tool in _as_list(row.get("tools", []), "tools")]:
        # ShareGPT lists bare functions, where templates expect them wrapped.
        bare = shape == "sharegpt" and all(isinstance(tool, dict) and "function" not in tool for tool in tools)
        parsed.options["tools"] = [{"type": "function", "function": tool} for tool in tools] if bare else tools


def _parse_message(given: Any, number: int, tags: dict[str, str]) -> Message:
    name = f"message {number}"
    if not isinstance(given, Mapping):
        raise RowError(f'{name} is {brief(given)}. Write it as {{"role": ..., "content": ...}}')
    message = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    role_key = next((key for key in (tags.get("role", "").lower(), "role", "from") if key in message), None)
    content_key = next((key for key in (tags.get("content", "").lower(), "content", "value") if key in message), None)
    if role_key is None:
        raise RowError(f"{name} has no role, only {column_names(message)}. Add `role`")
    spoken = str(message.pop(role_key))
    role = next((ours for ours, theirs in tags.items() if theirs == spoken and ours in _ROLES), None)
    if (role := role or _ROLES.get(spoken.strip().lower())) is None:
        raise RowError(f"{name} has the unknown role {brief(spoken)}. Use system, user, assistant or tool")
    content = message.pop(content_key) if content_key else ""
    if role == "function_call":
        calls = _from_json(content, name)
        role, content = "assistant", ""
        _replace_calls(message, calls if isinstance(calls, list) else [calls], name)
    elif "function_call" in message:
        _replace_calls(message, [message.pop("function_call")], name)
    for flag in TRAIN_FLAGS:
        if is_missing(message.get(flag)):
            message.pop(flag, None)
        elif role == "assistant" and as_flag(message[flag]) is None:
            raise RowError(
                f"`{flag}` of {name} is {brief(message[flag])}, but a reply's {flag} is 0 or 1 (false or true). "
                "Write one of those"
            )
    if calls := _as_list(message.pop("tool_calls", []), f"tool_calls of {name}"):
        message["tool_calls"] = [_parse_tool_call(call, name) for call in calls]
    elif content_key is None:
        raise RowError(f"{name} has no content. Add `content`, or remove the message")
    parts = isinstance(content, list) and all(isinstance(part, Mapping | str) for part in content)
    if role == "tool" and not isinstance(content, str) and not (parts and any(map(_is_part, content))):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif parts:
        content = [_parse_part(part, name) for part in content]
    else:
        content = as_text(content, f"the content of {name}")
    return {"role": role, "content": content, **message}


def _replace_calls(message: Message, calls: list[Any], name: str) -> None:
    """Take the calls of the older form. Some servers write them in both forms, and then nothing is lost."""
    listed = _as_list(message.get("tool_calls", []), f"tool_calls of {name}")
    new, old = ([_parse_tool_call(call, name)["function"] for call in each] for each in (listed, calls))
    if new and new != old:
        raise RowError(f"{name} has both function_call and tool_calls. Put all its calls in tool_calls")
    message["tool_calls"] = calls


def _parse_tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {name} has no name. Write it as {{"name": ..., "arguments": ...}}')
    arguments = _from_json(function.get("arguments"), f"`arguments` in {name}") or {}
    if not arguments and (key := next((key for key in _OTHER_ARGUMENTS if function.get(key)), None)):
        raise RowError(f"a tool call in {name} has `{key}`, which is not read. Rename it `arguments`")
    outer = call if function is not call else {key: call[key] for key in ("id",) if key in call}
    return {"type": "function", **outer, "function": {"name": function["name"], "arguments": arguments}}


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("text", "image", "image_url")


def _parse_part(part: Any, name: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") or next((key for key in ("text", "image", "image_url") if key in part), None)
    if kind in ("text", "input_text", "output_text"):
        if other := next((key for key in _OTHER_PARTS if part.get(key) and part[key] != part.get("text")), None):
            raise RowError(f"a text part of {name} also has `{other}`, which is not read. Move it out of that part")
        return {"type": "text", "text": as_text(part.get("text"), f"a text part of {name}")}
    if kind not in ("image", "image_url", "input_image"):
        raise RowError(f"{name} has a part of type {brief(kind)}. Keep only text and image parts")
    image = next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key) is not None), None)
    return {"type": "image", "image": image.get("url", image) if isinstance(image, Mapping) else image}


def _listed_images(row: dict[str, Any]) -> list[Any]:
    """Those of `images`, or of `image` if that has none."""
    for images in (row[name] for name in ("images", "image") if name in row):
        if isinstance(images, str) and images.strip()[:1] in ("", "["):
            images = _as_list(images, "images")
        if listed := list(images) if isinstance(images, list | tuple) else [images]:
            return listed
    return []


def _place_images(messages: list[Message], listed: list[Any]) -> list[Any]:
    """Give each image an empty part, as templates expect, and return the images in the order of their parts."""

    def image_parts() -> list[dict[str, Any]]:
        return [part for message in messages for part in parts_of(message) if part["type"] == "image"]

    if listed and not image_parts():
        for message in messages:
            if isinstance(text := message["content"], str) and _IMAGE_TAG in text:
                first, *rest = ({"type": "text", "text": piece} for piece in text.split(_IMAGE_TAG))
                parts = [first, *(part for piece in rest for part in ({"type": "image"}, piece))]
                message["content"] = [part for part in parts if part.get("text") != ""]
        if not image_parts() and (user := next((message for message in messages if message["role"] == "user"), None)):
            user["content"] = [{"type": "image"} for _ in listed] + parts_of(user)
    images = [part.pop("image", None) for part in image_parts()]
    if (empty := sum(image is None for image in images)) != len(listed):
        raise RowError(f"the messages have places for {empty} images, but the row lists {len(listed)}. Make them agree")
    remaining = iter(listed)
    return [next(remaining) if image is None else image for image in images]
