"""Chats as text, and where in that text the assistant speaks.

Note [Finding replies]
Searching the text for a reply, or for the assistant's header, is fooled by a user who quotes one. Rendering the chat
turn by turn is fooled by templates such as Qwen3's, which rewrite a turn once it is no longer the last. So the chat is
rendered a second time with a marker at both ends of everyone else's messages. If taking the markers out gives the real
text, they show exactly where those messages lie, and a reply is in the gap between two of them. It starts where the
template's generation prompt leaves off, and ends with the gap's last end-of-turn token.
"""

import bisect
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from horizon.data.row import RowError, first_line
from horizon.data.shapes import Message, is_trained, parts_of

TextRange = tuple[int, int]

_MARK = "Hzn7c41e9"
_MARKER = re.compile(rf"{_MARK}(\d+[AZ])")
_QUESTION, _THOUGHT, _REPLY, _NEXT = (f"{_MARK}{word}" for word in ("Question", "Thought", "Reply", "Next"))
# Templates trim messages and look for these tags at their edges, so markers go inside them.
_OPENING = re.compile(r"\s*(<tool_response>)?")
_CLOSINGS = ("</tool_response>", "/nothink")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
REASONING_TAG = re.compile(
    r"(?P<closing></(\w+:)?think(ing)?>|\[/THINK\]|<channel\|>)|<(\w+:)?think(ing)?>|\[THINK\]|<\|channel>"
)
_SWITCHES = ("/nothink", "/no_think", "/think")
"""Words in a message that some templates obey, and remove."""
_HISTORY_MESSAGES = 16
"""How much of a long chat is rendered to see the generation prompt after it."""
_UNSURE = "Use a template with {% generation %} tags (chat_template_path), or set assistant_only_loss: false"


class ChatTemplate:
    """A chat template that renders chats and locates the replies in them.

    The constructor renders a few trial chats, to learn the forms that the template takes and how it ends a turn.
    """

    def __init__(self, source: str, tokenizer: Any) -> None:
        self.source = source
        # Each variable is copied for every rendering, so those that the template never names are left out.
        self._variables = {name: token for name, token in tokenizer.special_tokens_map.items() if name in source}
        self._has_generation_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._tags = re.compile("|".join([*(re.escape(token) for token in added if token in source), _TAG]))
        # The trial chats are rendered in these forms first, and then correct them.
        self._takes_strings, self._string_arguments, self._null_content = True, False, False
        question, reply, following = _message("user", _QUESTION), _message("assistant", _REPLY), _message("user", _NEXT)
        self._takes_strings = _QUESTION in self._try_render([question])
        prompt = self._try_render([question], add_generation_prompt=True)
        self._has_prompt = prompt != self._try_render([question])
        last = self._try_render([question, reply]).partition(_REPLY)[2]
        before, _, after = self._try_render([question, reply, following]).partition(_REPLY)
        lead, self._between = before.partition(_QUESTION)[2], after.partition(_NEXT)[0]
        self.ends = self._turn_ends(lead, last, tokenizer.eos_token)
        """The tokens with which the assistant ends a turn."""
        self.ends_last_turn = bool(self._after_last_end(last))
        """In some templates, such as GLM's, a turn is ended only by the opening of the next."""
        self.shows_calls = self._learn_tool_calls(question)
        reasoned = self._try_render([question, reply | dict.fromkeys(("thinking", "reasoning_content"), _THOUGHT)])
        before_answer = reasoned.partition(_REPLY)[0].partition(_THOUGHT)[2]
        self.stops = [end for end in self.ends if end not in before_answer]
        """Those of `ends` at which generating stops. gpt-oss also ends its reasoning with one, before it answers."""
        lead = lead[: self._common_length(prompt.partition(_QUESTION)[2], lead)] if self._has_prompt else lead
        self._header = lead[self._after_last_end(lead) :]
        frame = before + after + "".join(self.ends)
        named = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
        controls = {token for token in added if token in named or (token in frame and not token.strip().isalnum())}
        controls -= {getattr(tokenizer, "image_token", None)}
        self.control_tokens = set() if tokenizer.split_special_tokens else controls
        """The tokens that frame turns. Typed into a message, they are still read as such."""
        self.control_tokens -= {token for token in controls if REASONING_TAG.fullmatch(token)}
        own = {*self._tags.findall(source), *controls, "<think>", "</think>", *(s for s in _SWITCHES if s in source)}
        self.own_tags = re.compile(f"({'|'.join(map(re.escape, sorted(own, key=lambda tag: (-len(tag), tag))))})")
        """Splits a text at the tags that the template writes or looks for."""

    def render(self, messages: list[Message], options: dict[str, Any]) -> str:
        return self._render(messages, options)[0]

    def replies(self, messages: list[Message], options: dict[str, Any], text: str, first: int) -> Iterator[TextRange]:
        """The characters of `text` that the assistant writes from message `first` on. See Note [Finding replies]."""
        wanted = {
            index: index >= first and is_trained(message)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        }
        if self._has_generation_tags:
            ranges = self._render(messages, options, tagged=True)[1]
            if all(wanted.values()) or len(ranges) == len(wanted):
                yield from ranges if all(wanted.values()) else itertools.compress(ranges, wanted.values())
                return
        marked = [_marked(messages, index) for index in range(len(messages))]
        offsets = self._marker_offsets(marked, options, text)
        places, leads = sorted(offsets.values()), _Leads(self, marked, options)
        for _, group in itertools.groupby(range(len(messages)), wanted.__contains__):
            indices = list(group)
            if any(chosen := [wanted.get(index) for index in indices]):
                ranges = self._reply_ranges(marked, indices, leads, text, offsets, places)
                if not all(chosen) and len(ranges) != len(indices):
                    raise RowError(f"messages {indices[0] + 1} and {indices[-1] + 1} cannot be told apart. {_UNSURE}")
                yield from ranges if all(chosen) else itertools.compress(ranges, chosen)

    def last_reply(self, messages: list[Message], options: dict[str, Any], text: str, index: int) -> list[TextRange]:
        """As `replies`, for the last assistant message. Generation tags decide, however many ranges they give it."""
        ranges = list(self.replies(messages, options, text, index))
        if not (ranges and self._has_generation_tags):
            return ranges
        return [span for span in self._render(messages, options, tagged=True)[1] if span[1] > ranges[0][0]]

    def _marker_offsets(self, marked: list[Message], options: dict[str, Any], text: str) -> dict[str, int]:
        """Where each marker lies in `text`. `3A` is the start of message 3, and `3Z` its end."""
        pieces = _MARKER.split(self._render(marked, options)[0])
        names = pieces[1::2]
        if "".join(pieces[::2]) != text or len(set(names)) != len(names):
            raise RowError(f"the chat template rewrites messages, so the replies cannot be located. {_UNSURE}")
        return dict(zip(names, itertools.accumulate(map(len, pieces[::2])), strict=False))

    def _reply_ranges(
        self,
        marked: list[Message],
        indices: list[int],
        leads: "_Leads",
        text: str,
        offsets: dict[str, int],
        places: list[int],
    ) -> list[TextRange]:
        """The ranges of `text` that hold the consecutive assistant messages at `indices`. `places` are the offsets."""
        previous, following = indices[0] - 1, indices[-1] + 1
        for index, name in ((previous, f"{previous}Z"), (following, f"{following}A")):
            if 0 <= index < len(marked) and name not in offsets:
                raise RowError(
                    f"the chat template leaves out message {index + 1}, of role {marked[index]['role']}. "
                    "Remove it, or choose another template with chat_template_path"
                )
        left, right = offsets.get(f"{previous}Z", 0), offsets.get(f"{following}A", len(text))
        gap = text[left:right]
        if previous >= 0:
            start = self._common_length(leads.before(indices[0]), gap)
        else:
            header = self._header.lstrip()
            start = gap.index(header) + len(header) if header and header in gap else len(gap)
        if following == len(marked) and not self.ends_last_turn:
            end = len(gap.rstrip())
        else:
            end = self._after_last_end(gap) if self.ends else len(gap.removesuffix(self._between))
        if start >= end or bisect.bisect_right(places, left) < bisect.bisect_left(places, right):
            raise RowError(f"the reply in message {indices[0] + 1} cannot be located in the template's text. {_UNSURE}")
        edges = [start]
        if len(indices) > 1 and self._header:
            joint = f"(?:{'|'.join(map(re.escape, self.ends))})({re.escape(self._header)})"
            edges += [edge for match in re.compile(joint).finditer(gap, start, end) for edge in match.span(1)]
        return [(left + a, left + b) for a, b in zip(edges[::2], [*edges[1::2], end], strict=True)]

    def prompt_text(self, messages: list[Message], options: dict[str, Any]) -> str:
        """What the model is given when it is to answer `messages`."""
        if self._has_prompt:
            return self._render(messages, options | {"add_generation_prompt": True})[0]
        answered = self._render([*messages, _message("assistant", _REPLY)], options)[0]
        return answered.partition(_REPLY)[0].rstrip(" ")

    def _common_length(self, lead: str, text: str) -> int:
        """The length of the common start, in whole tags: `<think>` and `<tool_call>` share nothing."""
        length = len(os.path.commonprefix([lead, text]))  # noqa: RUF071 (texts, not paths)
        return next((tag.start() for tag in self._tags.finditer(lead) if tag.start() < length < tag.end()), length)

    def _after_last_end(self, text: str) -> int:
        return max((text.rindex(end) + len(end) for end in self.ends if end in text), default=0)

    def _turn_ends(self, lead: str, last: str, eos: str | None) -> list[str]:
        """The tokens that end a turn. `lead` lies between a question and its reply, and `last` after a final reply."""
        if eos and eos in self._between:
            return [eos]
        # A template may open a new turn after the last, whether or not it is asked to.
        opening = [] if self._has_prompt else self._tags.findall(lead)[1:]
        shared = last[: self._common_length(last, self._between)]
        common = [tag for tag in self._tags.findall(shared) if tag not in opening]
        return common[-1:] or self._tags.findall(self._between)[:1] + self._tags.findall(last)[:1]

    def _learn_tool_calls(self, question: Message) -> bool:
        """Find the form in which the template shows a call, if there is one."""
        call = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": _REPLY}}}
        chat = [question, _message("assistant", "") | {"tool_calls": [call]}]
        for self._null_content, self._string_arguments in itertools.product((False, True), repeat=2):
            if _REPLY in self._try_render(chat):
                break
        else:
            return False
        last = self._try_render(chat).partition(_REPLY)[2]
        result = _message("tool", _NEXT) | {"tool_call_id": "call00001", "name": "f"}
        between = self._try_render([*chat, result]).partition(_REPLY)[2].partition(_NEXT)[0]
        if self.ends and between and not self._after_last_end(between):
            # Some templates end a call with a token of its own, and some leave that to the result's opening.
            shared = self._common_length(last, between)
            closing, opening = self._tags.findall(between[:shared])[-1:], self._tags.findall(between[shared:])[:1]
            self.ends += opening if not closing or closing[0].startswith("</") else closing
        return True

    def _try_render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._render(messages, options)[0]
        except RowError:
            return ""

    def _adapt(self, message: Message) -> Message:
        """The message as this template takes it: content as a string or as parts, arguments as objects or as JSON."""
        content = message["content"]
        if isinstance(content, str):
            content = content if self._takes_strings else parts_of(message)
        elif self._takes_strings and all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
        if self._null_content and "tool_calls" in message and not content:
            content = None
        message = message | {"content": content}
        if self._string_arguments and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
        return message

    def _render(
        self, messages: list[Message], options: dict[str, Any], tagged: bool = False
    ) -> tuple[str, list[TextRange]]:
        adapted = [self._adapt(message) for message in messages]
        try:
            texts, ranges = render_jinja_template(
                [adapted], chat_template=self.source, return_assistant_tokens_mask=tagged, **self._variables | options
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RowError(
                f"the chat template refuses the row ({first_line(error)}). Mend the row, or set chat_template_path"
            ) from None
        return texts[0], ranges[0] if tagged else []


class _Leads:
    """What the template writes between a message and the reply to it, in one marked chat.

    Rendering the whole history for each reply takes quadratic time. So a long history loses its middle, once the whole
    of one has been seen to give the same lead.
    """

    def __init__(self, template: ChatTemplate, marked: list[Message], options: dict[str, Any]) -> None:
        self._template, self._marked, self._options = template, marked, options
        roles = ["", *(message["role"] for message in marked)]
        self._reply_starts = [i for i in range(len(marked)) if roles[i + 1] == "assistant" != roles[i]]
        self._confirmed: set[str] = set()

    def before(self, index: int) -> str:
        starts, short = self._reply_starts, None
        # From one reply to another, so that roles still alternate and results still follow their calls.
        if (place := bisect.bisect_right(starts, index - _HISTORY_MESSAGES) - 1) > 1:
            with contextlib.suppress(RowError):
                short = self._lead(self._marked[: starts[0]] + self._marked[starts[place] : index], index)
        if short in self._confirmed:
            return short
        lead = self._lead(self._marked[:index], index)
        if lead == short:
            self._confirmed.add(lead)
        return lead

    def _lead(self, history: list[Message], index: int) -> str:
        return self._template.prompt_text(history, self._options).partition(f"{_MARK}{index - 1}Z")[2]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _marked(messages: list[Message], index: int) -> Message:
    """The message with markers around its text, if it is next to a reply."""
    message = messages[index]
    neighbours = messages[max(index - 1, 0) : index + 2]
    if message["role"] == "assistant" or all(other["role"] != "assistant" for other in neighbours):
        return message
    parts = [dict(part) for part in parts_of(message)]
    if not any(part["type"] == "text" for part in parts):
        parts.append({"type": "text", "text": ""})
    texts = [part for part in parts if part["type"] == "text"]
    texts = [part for part in texts if part["text"].strip()] or texts[:1]
    text = texts[0]["text"]
    start = _OPENING.match(text).end()  # type: ignore[union-attr]
    texts[0]["text"] = f"{text[:start]}{_MARK}{index}A{text[start:]}"
    text = texts[-1]["text"]
    end = len(text.rstrip().removesuffix(_CLOSINGS[0]).removesuffix(_CLOSINGS[1]))
    texts[-1]["text"] = f"{text[:end]}{_MARK}{index}Z{text[end:]}"
    return message | {"content": parts}
