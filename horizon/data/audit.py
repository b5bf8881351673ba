"""Checking, for any chat template, that every part of a chat is rendered and that a reply's parts are targets.

Note [Tracing parts]
Searching the text for a part is fooled by a short reply that occurs elsewhere, and by a template that escapes it. So
the chat is rendered once more, with a numbered marker at both ends of every part. A marker that does not come out was
dropped with its part, and those that do come out say where the part lies. Text is marked between the template's own
tags, since templates split messages at them. Markers are digits, which neither JSON nor a change of case alters.
"""

import bisect
import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from horizon.data.chat import REASONING_TAG, ChatTemplate, TextRange
from horizon.data.row import Finding, RowError, brief
from horizon.data.shapes import REASONING_KEYS, Message, ParsedRow, is_trained
from horizon.data.unused import OTHER_MASKS, content_keys, unread_options

_MARK, _DIGITS = "74195380", 8
_MARKER = re.compile(rf"{_MARK}([0-9]{{{_DIGITS}}})")
_MOST_FRAMES, _MOST_FRAME_CHARACTERS = 256, 1 << 16
_TEXT, _REASONING, _CALL, _TOOLS = "text", "reasoning", "tool call", "tools"
_OTHER_TEMPLATE = "Choose another template with chat_template_path"
_MOVE_IT = "Move it into the content, or remove it"

_Frame = tuple[list[int], list[str]]
"""The markers in a rendered chat, and the text before, between and after them."""


class _Part(NamedTuple):
    """A stretch of a chat's text. Part n lies between the markers 2n and 2n + 1."""

    message: int
    """The message's index, or -1 in the tools."""
    kind: str
    text: str
    label: str = ""
    """Which call or tool it belongs to."""


class _MarkedChat:
    """A copy of a chat with markers around its parts. See Note [Tracing parts]."""

    def __init__(self, chat: ParsedRow, template: ChatTemplate) -> None:
        self._template = template
        self.parts: list[_Part] = []
        self.typed_tokens: dict[str, int] = {}
        """The template's control tokens that occur in the text, each with the first message that holds it."""
        self.other_keys: list[tuple[int, str, str | None, range]] = []
        """A message's index, a key that looks like content, its likely spelling, and the numbers of its parts."""
        self.options = dict(chat.options)
        if isinstance(tools := chat.options.get("tools"), list):
            self.options["tools"] = [self._tool(tool) for tool in tools]
        self.messages = [self._message(message, index) for index, message in enumerate(chat.messages)]

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, Mapping):
            return tool
        if "function" in tool:
            return {**tool, "function": self._tool(tool["function"])}
        label = f"the tool {brief(tool.get('name'))}"
        named = [key for key in ("name", "description") if key in tool]
        return {**tool, **{key: self._value(tool[key], -1, _TOOLS, label) for key in named}}

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        for key in REASONING_KEYS:
            if key in message:
                marked[key] = self._value(message[key], index, _REASONING)
        if isinstance(content := message["content"], str):
            marked["content"] = self._text(content, index, _TEXT)
        else:
            marked["content"] = self._value(content, index, _TEXT)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index, n) for n, call in enumerate(message["tool_calls"], 1)]
        if len(message) > 2:
            for key, meant in content_keys(message):
                start = len(self.parts)
                marked[key] = self._value(message[key], index, f"`{key}`")
                self.other_keys.append((index, key, meant, range(start, len(self.parts))))
        return marked

    def _call(self, call: dict[str, Any], index: int, number: int) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        label = f"call {number}, {name[:40]} {brief(arguments)}"
        name = self._text(name, index, _CALL, label)
        if isinstance(arguments, Mapping):
            # A number cannot hold a marker, so its name stands for it.
            arguments = {
                self._value(key, index, _CALL, label) if isinstance(value, int | float) else key: self._value(
                    value, index, _CALL, label
                )
                for key, value in arguments.items()
            }
        else:
            arguments = self._value(arguments, index, _CALL, label)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _value(self, value: Any, index: int, kind: str, label: str = "") -> Any:
        if isinstance(value, str):
            return self._text(value, index, kind, label)
        if isinstance(value, Mapping):
            return {
                key: item if key == "type" else self._value(item, index, kind, label) for key, item in value.items()
            }
        return [self._value(item, index, kind, label) for item in value] if isinstance(value, list) else value

    def _text(self, text: str, index: int, kind: str, label: str = "") -> str:
        pieces = self._template.own_tags.split(text)  # Text and tags by turns.
        kinds = [kind] * len(pieces)
        for place in range(len(pieces) - 2, 0, -2):
            tag = pieces[place]
            if tag in self._template.control_tokens:
                self.typed_tokens.setdefault(tag, index)
            kinds[place - 1] = kinds[place + 1]
            if kind == _TEXT and (match := REASONING_TAG.fullmatch(tag)):
                kinds[place - 1] = _REASONING if match["closing"] else _TEXT
        for place in range(0, len(pieces), 2):
            if core := pieces[place].strip():
                number, (before, _, after) = 2 * len(self.parts), pieces[place].partition(core)
                pieces[place] = f"{before}{_MARK}{number:0{_DIGITS}}{core}{_MARK}{number + 1:0{_DIGITS}}{after}"
                self.parts.append(_Part(index, kinds[place], core, label))
        return "".join(pieces)


class _Trace:
    """Where the parts of a chat lie in its text."""

    def __init__(self, marked: _MarkedChat, template: ChatTemplate, text: str) -> None:
        self._parts, self._text = marked.parts, text
        frames, key = _frames(template), tuple(part[:2] for part in marked.parts)
        self.marked_text, self._unmarked = "", text
        # Most chats are framed like an earlier one. If its frame around these parts gives the text, that is the trace.
        markers, pieces = frames.get(key, ([], [""]))
        pieces = pieces.copy()
        pieces[1::2] = [marked.parts[marker // 2].text for marker in markers[::2]]
        if "".join(pieces) != text:
            markers, pieces = self._render(marked, template)
            self._unmarked = "".join(pieces)
            whole = [marker for number in range(len(marked.parts)) for marker in (2 * number, 2 * number + 1)]
            if self._unmarked == text and markers == whole and len(text) < _MOST_FRAME_CHARACTERS:
                if len(frames) == _MOST_FRAMES:
                    frames.clear()
                frames[key] = markers, pieces
        self.exact = self._unmarked == text
        """Whether the markers changed nothing else. If they did, offsets are those of `marked_text`."""
        self.offsets: dict[int, list[int]] = {}
        """Of each marker, as often as it came out."""
        offset, width = 0, 0 if self.exact else len(_MARK) + _DIGITS
        for marker, piece in zip(markers, pieces, strict=False):
            self.offsets.setdefault(marker, []).append(offset := offset + len(piece))
            offset += width

    def _render(self, marked: _MarkedChat, template: ChatTemplate) -> _Frame:
        # A template may refuse a marked name, say. The parts are then looked for as they are.
        with contextlib.suppress(RowError):
            self.marked_text = template.render(marked.messages, marked.options)
        pieces = _MARKER.split(self.marked_text)
        return list(map(int, pieces[1::2])), pieces[::2]

    def is_rendered(self, number: int) -> bool:
        if 2 * number in self.offsets and 2 * number + 1 in self.offsets:
            return True
        # The markers themselves may have made the template drop it.
        text = self._parts[number].text
        forms = () if self.exact else (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1])
        return any(self._text.count(form) > self._unmarked.count(form) for form in forms)


@functools.lru_cache(maxsize=4)
def _frames(_: ChatTemplate) -> dict[tuple[Any, ...], _Frame]:
    """A template's renderings that lost no part, by the messages and kinds of their parts."""
    return {}


class Targets(NamedTuple):
    """What is trained in a chat's text."""

    first: int
    """The index of the first message that may be."""
    replies: list[TextRange] | None = None
    """None if everything from that message on is."""
    limit: float = math.inf
    """Where max_length cuts the text. What lies past it is counted as cut, not as left out."""


def audit(chat: ParsedRow, template: ChatTemplate, text: str, targets: Targets) -> Iterator[Finding]:
    """What `text`, the chat as the template renders it, loses or changes."""
    messages, marked = chat.messages, _MarkedChat(chat, template)
    trace = _Trace(marked, template, text)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    wanted = {index for index in replies if index >= targets.first and is_trained(messages[index])}
    last_turn = max((i for i, message in enumerate(messages) if message["role"] in ("user", "assistant")), default=0)
    ranges = (
        targets.replies if trace.exact or targets.replies is None else _marked_replies(marked, template, trace, targets)
    )
    edges = sorted(itertools.chain.from_iterable(ranges or ()))
    rendered = [trace.is_rendered(number) for number in range(len(marked.parts))]
    # Some servers write the same reasoning under two keys.
    shown = {
        (part.message, part.text) for part in itertools.compress(marked.parts, rendered) if part.kind == _REASONING
    }
    for number, part in enumerate(marked.parts):
        starts, ends = trace.offsets.get(2 * number), trace.offsets.get(2 * number + 1)
        if starts and trace.exact and part.message >= 0 and ends and min(ends) > targets.limit:
            break
        if part.kind.startswith("`"):
            continue
        trained, earlier = part.message in wanted, part.message < last_turn
        if not rendered[number]:
            if part.kind != _REASONING or (part.message, part.text) not in shown:
                yield _lost(part, messages, "leaves out", trained=trained, earlier=earlier)
        elif ranges is not None and starts and ends:
            begins_inside = any(bisect.bisect_right(edges, start) % 2 for start in starts)
            if trained and not (begins_inside and any(bisect.bisect_left(edges, end) % 2 for end in ends)):
                yield _lost(part, messages, "keeps out of the loss", trained=True, earlier=earlier)
            elif begins_inside and not trained:
                problem = "the chat template puts text into the loss that is no reply to be trained"
                yield Finding(problem, _detail(part, messages), _OTHER_TEMPLATE)
    for index, key, meant, numbers in marked.other_keys:
        if not any(rendered[number] for number in numbers):
            refuses = index in wanted and meant in ("content", "tool_calls", *REASONING_KEYS)
            problem = f"the key `{key}` of a {'reply' if refuses else 'message'} is not read"
            fix = "To keep a reply out of the loss, write `weight: 0`" if key in OTHER_MASKS else _MOVE_IT
            fix = f"Rename it `{meant}`" if meant else fix
            yield Finding(problem, f"message {index + 1}, {brief(messages[index][key])}", fix, refuses)
    yield from unread_options(chat.options, template.source)
    for token, index in marked.typed_tokens.items():
        problem = f"the text holds {token}, which becomes a real control token"
        yield Finding(problem, f"message {index + 1}" if index >= 0 else "the tools", "Remove it, unless that is meant")
    if targets.replies is None and (off := [i for i in replies if i >= targets.first and i not in wanted]):
        problem = "a reply that is marked as not to be trained is in the loss all the same"
        yield Finding(problem, f"message {off[0] + 1}", "Such marks need stage: sft and assistant_only_loss: true")
    if targets.replies and targets.limit == math.inf and template.ends_last_turn:  # noqa: SIM102
        if not any(end in text[start:stop] for start, stop in targets.replies for end in template.ends):
            problem = "the chat template keeps the end of a turn out of the loss, so the model does not learn to stop"
            yield Finding(problem, template.ends[0], "Put it inside the template's {% generation %} tags")


def _marked_replies(
    marked: _MarkedChat, template: ChatTemplate, trace: _Trace, targets: Targets
) -> list[TextRange] | None:
    """The replies in the marked text, for when offsets in it are not those of the real one."""
    try:
        return list(template.replies(marked.messages, marked.options, trace.marked_text, targets.first))
    except RowError:
        return None


def _lost(part: _Part, messages: list[Message], verb: str, *, trained: bool, earlier: bool) -> Finding:
    detail = _detail(part, messages)
    if part.kind == _TOOLS:
        return Finding(f"the chat template {verb} `tools`", detail, _OTHER_TEMPLATE)
    if part.kind == _REASONING and earlier:
        fix = "To train on it, end a row at each such reply"
        return Finding(f"the chat template {verb} the reasoning of an earlier turn", detail, fix)
    what = "a tool call" if part.kind == _CALL else f"the {part.kind}"
    role = messages[part.message]["role"]
    owner = "a reply to be trained" if trained else f"a message of role {role}"
    fix = f"Give it the role system, or {_OTHER_TEMPLATE.lower()}" if role == "developer" else _OTHER_TEMPLATE
    return Finding(f"the chat template {verb} {what} of {owner}", detail, fix, trained)


def _detail(part: _Part, messages: list[Message]) -> str:
    if part.message < 0:
        return part.label
    keys = [f"`{key}` " for key in REASONING_KEYS if part.kind == _REASONING and messages[part.message].get(key)]
    return f"message {part.message + 1}, {part.label or ''.join(keys[:1]) + brief(part.text)}"
