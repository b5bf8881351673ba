"""The types and keys of an entry of Axolotl's `datasets`, beyond those that horizon/config/datasets.py reads."""

from typing import Any

from horizon.config.datasets import BASIC_TYPES
from horizon.config.schema import as_bool
from horizon.config.tools.shared import read_chat_template
from horizon.config.translation import Translation, by_key, is_blank, written

# Types for which Axolotl writes a prompt of its own around an instruction, and their columns.
INSTRUCTION_TYPES: dict[str, dict[str, str]] = {
    "alpaca": {},
    "alpaca_chat": {},
    "alpaca_chat.load_concise": {},
    "alpaca_chat.load_no_prompt": {},
    "alpaca_chat.load_qa": {"instruction": "question", "output": "answer"},
    "alpaca_instruct": {},
    "alpaca_instruct.load_no_prompt": {},
    "alpaca_w_system.load_open_orca": {"system": "system_prompt", "instruction": "question", "output": "response"},
    "gpteacher": {"output": "response"},
    "oasst": {"instruction": "INSTRUCTION", "output": "RESPONSE"},
    "summarizetldr": {"instruction": "article", "output": "summary"},
}
# The second half of a preference type such as `chatml.intel`, and its columns. The first half names a template.
PAIR_TYPES: dict[str, dict[str, str]] = {
    "default": {},
    "argilla": {"prompt": "instruction", "chosen": "chosen_response", "rejected": "rejected_response"},
    "argilla_chat": {},
    "icr": {"prompt": "input"},
    "intel": {"prompt": "question"},
    "prompt_pairs": {},
    "ultra": {},
}
PAIR_TEMPLATES = ("chat_template", "chatml", "llama3")
COLUMNS = {
    **{f"field_{name}": name for name in ("chosen", "input", "instruction", "output", "prompt", "rejected")},
    **{"field_system": "system", "field_tools": "tools", "field_images": "images", "text_column": "text"},
}
DROPPED = ("input_transform", "preprocess_shards", "trust_remote_code")
DIFFERS = {
    "Horizon keeps system messages. Remove them from the rows": "drop_system_message",
    "Horizon leaves a reply's reasoning where the row has it": "split_thinking",
    "Horizon trains on the token that ends each of the assistant's turns": "train_on_eos train_on_eot",
    "Horizon reads the data set's newest revision": "revision",
    "Horizon reads every row. Choose a part with split or max_rows": "shards shards_idx skip",
    "Horizon renders chats with the model's own template": "conversation",
}
_ROLES = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "system": ("system",),
    "tool": ("tool", "observation", "function", "ipython"),
}
_OWN_PROMPT = (
    "Axolotl writes a prompt of its own around each row. Horizon renders the row as a chat, with the model's template "
    "or that of chat_template_path. docs/moving.md has a chat_template that gives the Alpaca prompt."
)


def read_entry(translation: Translation, given: dict[str, Any], where: str) -> dict[str, Any]:
    """The entry in the keys that `DatasetSpec` takes."""
    given = {key: value for key, value in given.items() if value is not None}
    entry = dict(given)
    columns = _read_type(translation, entry, where)
    columns |= {name: entry.pop(key) for key, name in COLUMNS.items() if key in entry}
    if columns and isinstance(entry.get("columns", {}), dict):
        entry["columns"] = {name: own for name, own in columns.items() if own != name} | entry.get("columns", {})
    if "train_on_split" in entry:
        entry.setdefault("split", entry.pop("train_on_split"))
    for key in ("chat_template_jinja", "chat_template"):
        if key in entry:
            _read_template(translation, key, entry.pop(key), where)
    _read_messages(translation, entry, where)
    for key, text in by_key(DIFFERS).items():
        if as_bool(value := entry.pop(key, None)) not in (None, False, "turn"):
            translation.differ(f"{where}.{written(key, value)}. {text}.")
    translation.dropped += [f"{where}.{key}" for key in DROPPED if entry.pop(key, None)]
    translation.takes_tool_defaults |= entry != given
    return entry


def _read_type(translation: Translation, entry: dict[str, Any], where: str) -> dict[str, Any]:
    """Replace the entry's type by a basic one, and return the columns that it implies."""
    kind = entry.get("type")
    if isinstance(kind, dict):
        pairs = translation.values.get("stage") == "dpo"
        del entry["type"]
        entry |= {} if pairs else {"type": "alpaca"}
        layout = ("format", "no_input_format", "system_format", "system_prompt", "prompt_format")
        if unknown := sorted(map(str, set(kind) - {*COLUMNS, *layout, "chosen_format", "rejected_format"})):
            translation.expect(f"A key of {where}.type", unknown[0], "a field or a format")
        translation.differ(f"{where}.type: {_OWN_PROMPT}")
        return {COLUMNS[key]: name for key, name in kind.items() if key in COLUMNS and name}
    if not isinstance(kind, str):
        return {}
    if kind in INSTRUCTION_TYPES:
        entry["type"] = "alpaca"
        translation.differ(f"type: {kind}. {_OWN_PROMPT}")
        return dict(INSTRUCTION_TYPES[kind])
    template, _, pairing = kind.partition(".")
    if template in PAIR_TEMPLATES and pairing in PAIR_TYPES:
        del entry["type"]
        if template != "chat_template":
            translation.differ(f"type: {kind}. {_OWN_PROMPT}")
        return {"prompt": entry.pop("field_messages", "messages")} if pairing == "default" else {**PAIR_TYPES[pairing]}
    if kind == "pretrain":
        entry["type"] = "completion"
    elif kind not in BASIC_TYPES:
        del entry["type"]
        translation.refuse(f"{where}.type", kind, "this prompt format", "Map the rows to a shape of docs/data.md")
    return {}


def _read_template(translation: Translation, key: str, value: Any, where: str) -> None:
    held = translation.values.get("chat_template")
    if key == "chat_template_jinja" and held not in (None, value):
        translation.refuse(f"{where}.{key}", value, "a chat template for each data set", "Keep one")
    else:
        read_chat_template(translation, key if key == "chat_template_jinja" else f"{where}.{key}", value)


def _read_messages(translation: Translation, entry: dict[str, Any], where: str) -> None:
    """Horizon knows the usual words for a message's keys and roles. Others would be misread, so they are refused."""
    usual = {
        "message_field_role": ("role", "from"),
        "message_field_content": ("content", "value"),
        "message_field_training": ("train", "training", "weight"),
    }
    for key, names in usual.items():
        if (value := entry.pop(key, names[0])) not in names:
            translation.expect(f"{where}.{key}", value, " or ".join(names))
    roles = entry.pop("roles", {})
    if not isinstance(roles, dict) or not all(_among(words, _ROLES.get(role, ())) for role, words in roles.items()):
        translation.refuse(f"{where}.roles", roles, "other words for roles", "Rename them in the rows")
    if not _among(trained := entry.pop("roles_to_train", ["assistant"]), _ROLES["assistant"]):
        fix = "assistant_only_loss: false trains on all of them"
        translation.refuse(f"{where}.roles_to_train", trained, "training on chosen roles", fix)
    if not is_blank(detail := entry.pop("message_field_training_detail", None)):
        translation.refuse(f"{where}.message_field_training_detail", detail, "training on parts of a message")
    field, wanted = (entry.pop(key, "reasoning_content") for key in ("field_thinking", "template_thinking_key"))
    if field != wanted:
        translation.differ(f"{where}.{written('field_thinking', field)} is not renamed for the template. Rename it.")


def _among(words: Any, known: tuple[str, ...]) -> bool:
    return isinstance(words, list) and all(word in known for word in words)
