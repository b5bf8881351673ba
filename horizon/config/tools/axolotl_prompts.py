"""The prompts that Axolotl writes around an instruction, as chat templates.

A template sees only messages, and a row's request joins its instruction to its input. These prompts keep the two
apart, so the input travels as the system message.
"""

import json
from string import Formatter
from typing import Any, NamedTuple

from horizon.config.tools.axolotl import AXOLOTL
from horizon.config.tools.shared import OWN_TEMPLATE
from horizon.config.translation import Translation, by_key


class Prompt(NamedTuple):
    """Format strings of `instruction` and `input`."""

    with_input: str
    without_input: str


_TASK = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_WITH_INPUT, _WITHOUT_INPUT = _TASK.format(", paired with an input that provides further context"), _TASK.format("")
_LAYOUTS = {
    "instruct": Prompt(
        _WITH_INPUT + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        _WITHOUT_INPUT + "\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": Prompt(
        "SYSTEM: " + _WITH_INPUT + "\nUSER: {instruction}\n{input}\nASSISTANT:",
        "SYSTEM: " + _WITHOUT_INPUT + "\nUSER: {instruction}\nASSISTANT:",
    ),
}
PROMPT_TYPES = by_key(
    {"instruct": "alpaca alpaca:instruct alpaca_instruct gpteacher oasst", "chat": "alpaca:chat alpaca_chat"}
)
# A tokenizer whose BOS is its EOS, as GPT-2's is, usually adds none.
_TEMPLATE = """\
{{- bos_token if bos_token and bos_token != eos_token else '' -}}
{%- set input = messages[0].content if messages[0].role == 'system' else '' -%}
{%- for message in messages -%}
{%- if message.role == 'user' -%}
{%- set instruction = message.content -%}
{{- PROMPT -}}
{%- elif message.role == 'assistant' -%}
{{- message.content + eos_token -}}
{%- endif -%}
{%- endfor -%}"""


def write_prompt(translation: Translation, given: list[dict[str, Any]], entries: list[dict[str, Any]]) -> None:
    """Give the run its data sets' prompt, if they share one. `entries` are `given` in Horizon's keys."""
    chats = [(old, new) for old, new in zip(given, entries, strict=True) if new.get("format") != "text"]
    typed = [old["type"] for old, new in chats if old.get("type") and new.get("format") == "alpaca"]
    prompts = {_prompt_of(old) if new.get("format") == "alpaca" else None for old, new in chats}
    values = translation.values
    has_template = values.get("chat_template") or values.get("chat_template_path")
    as_axolotl = translation.tool is AXOLOTL and translation.takes_tool_defaults
    if has_template or not as_axolotl or len(prompts) != 1 or (prompt := prompts.pop()) is None:
        for kind in typed:
            translation.differ(
                f"type: {kind if isinstance(kind, str) else '{...}'}. Axolotl writes a prompt of its own around each "
                "row. Horizon renders the row as a chat, with the model's template or that of chat_template_path. "
                "docs/moving.md has a chat_template that gives the Alpaca prompt."
            )
        return
    try:
        expression = f"({_as_jinja(prompt.with_input)}) if input else ({_as_jinja(prompt.without_input)})"
    except ValueError:
        translation.expect("A data set's format", prompt.with_input, "text with {instruction} and {input}")
        return
    values["chat_template"] = _TEMPLATE.replace("PROMPT", expression)
    for _, entry in chats:
        columns = dict(entry.get("columns", {}))
        entry["columns"] = {"system": columns.pop("input", "input"), **columns}
    translation.differences[:] = [text for text in translation.differences if OWN_TEMPLATE not in text]
    translation.differ(
        "Axolotl writes a prompt of its own around each row. Here that prompt is the chat template, and the saved "
        "model carries it in place of its own. To train in the model's own, replace each type by format: alpaca."
    )


def _prompt_of(entry: dict[str, Any]) -> Prompt | None:
    """None if a template cannot write it, as when the rows have a system prompt of their own."""
    kind = entry.get("type")
    if entry.get("conversation") or entry.get("field_system") or entry.get("columns"):
        return None
    if not isinstance(kind, dict):
        return _LAYOUTS[PROMPT_TYPES[kind]] if isinstance(kind, str) and kind in PROMPT_TYPES else None
    if kind.get("field_system"):
        return None
    system = str(kind.get("system_prompt") or "").replace("{", "{{").replace("}", "}}")
    start = system and str(kind.get("system_format") or "{system}").replace("{system}", system)
    return Prompt(
        f"{start}{kind.get('format') or '{instruction} {input} '}",
        f"{start}{kind.get('no_input_format') or '{instruction} '}",
    )


def _as_jinja(layout: str) -> str:
    """A sum of text and variables, since other programs that read chat templates lack `str.format`."""
    terms = []
    for text, name, specification, conversion in Formatter().parse(layout):
        if name not in (None, "instruction", "input") or specification or conversion:
            raise ValueError(name)
        terms += [json.dumps(text, ensure_ascii=False)] * bool(text) + [name] * bool(name)
    return " + ".join(map(str, terms))
