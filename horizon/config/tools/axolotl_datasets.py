"""The types and keys of an entry of Axolotl's `datasets`, beyond those that horizon/config/datasets.py reads."""

from typing import Any

from horizon.config.datasets import BASIC_TYPES
from horizon.config.schema import as_bool
from horizon.config.tools.shared import read_chat_template
from horizon.config.translation import Translation, by_key, is_blank, written

# Types for which Axolotl writes a prompt of its own around an instruction, and their columns.
INSTRUCTION_TYPES: dict[str, dict[str, str]] = {
    "alpaca": {},
    **{f"alpaca:{style}": {} for style in ("chat", "chatml", "instruct", "phi")},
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
# The same for KTO.
LABELLED_TYPES: dict[str, dict[str, str]] = {
    "argilla": {"prompt": "instruction"},
    "argilla_chat": {"messages": "completion"},
    "intel": {"prompt": "question"},
    "prompt_pairs": {},
    "ultra": {},
}
PAIR_TEMPLATES = ("chat_template", "chatml", "llama3", "passthrough")
COLUMNS = {
    **{f"field_{name}": name for name in ("chosen", "input", "instruction", "output", "prompt", "rejected")},
    **{"field_completion": "completion", "field_label": "label"},
    **{"field_system": "system", "field_tools": "tools", "field_images": "images", "text_column": "text"},
}
DROPPED = ("input_transform", "preprocess_shards", "trust_remote_code")
DIFFERS = {
    "Horizon keeps system messages. Remove them from the rows": "drop_system_message",
    "Horizon leaves a reply's reasoning where the row has it": "split_thinking",
    "Horizon trains on the token that ends each of the assistant's turns": "train_on_eos train_on_eot",
    "Horizon reads the data set's newest revision": "revision",
    "Horizon reads every row. Choose a part with split or max_rows": "shards_idx skip",
    "Horizon renders chats with the model's own template": "conversation",
}
_ROLES = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "system": ("system",),
    "tool": ("tool", "observation", "function", "ipython"),
}
_PAIR_PROMPT = (
    "Axolotl writes a prompt of its own around each row. Horizon renders a row in the model's chat template if it "
    "has messages or a system column, and trains on any other as bare text. Check with `horizon preview`."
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
    _read_shards(translation, entry, where)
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
    kind, stage = entry.get("type"), translation.values.get("stage")
    preference, types = stage in ("dpo", "kto"), LABELLED_TYPES if stage == "kto" else PAIR_TYPES
    if isinstance(kind, dict):
        del entry["type"]
        entry |= {} if preference else {"type": "alpaca"}
        layout = ("format", "no_input_format", "system_format", "system_prompt", "prompt_format")
        replies = ("chosen_format", "rejected_format", "completion_format")
        if unknown := sorted(map(str, set(kind) - {*COLUMNS, *layout, *replies})):
            translation.expect(f"A key of {where}.type", unknown[0], "a field or a format")
        if preference:
            translation.differ(f"{where}.type: {_PAIR_PROMPT}")
        return {COLUMNS[key]: name for key, name in kind.items() if key in COLUMNS and name}
    if not isinstance(kind, str):
        return {}
    if kind in INSTRUCTION_TYPES:
        entry["type"] = "alpaca"
        return dict(INSTRUCTION_TYPES[kind])
    template, _, pairing = kind.partition(".")
    # Without Axolotl's defaults, a bare chat_template is the basic type. See Note [Whose defaults].
    if not pairing and stage == "dpo" and translation.takes_tool_defaults:
        pairing = "default"
    if template in PAIR_TEMPLATES and pairing in types:
        del entry["type"]
        if (template, pairing) == ("chat_template", "default"):
            return {"prompt": entry.pop("field_messages", "messages")}
        if template in ("chatml", "llama3"):
            translation.differ(f"type: {kind}. {_PAIR_PROMPT}")
        return dict(types[pairing])
    if kind == "pretrain":
        entry["type"] = "completion"
    elif kind not in BASIC_TYPES:
        del entry["type"]
        translation.refuse(f"{where}.type", kind, "this prompt format", "Map the rows to a shape of docs/data.md")
    return {}


def _read_shards(translation: Translation, entry: dict[str, Any], where: str) -> None:
    """Axolotl shuffles the rows and keeps one shard, which is a random sample."""
    if not (count := entry.pop("shards", None)):
        return
    if not isinstance(count, int) or not 0 < count < 2**32:
        translation.expect(f"{where}.shards", count, "a whole number")
    elif isinstance(weight := entry.get("weight", 1), int | float) and weight <= 1:
        entry["weight"] = weight / count
        translation.renamed.append(f"{where}.shards -> weight")
    else:
        translation.expect(f"{where}.weight", weight, "at most 1 beside shards")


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
    elif not trained:
        translation.differ(f"{where}.roles_to_train is empty. Horizon trains on each reply that is not switched off.")
    if not is_blank(detail := entry.pop("message_field_training_detail", None)):
        translation.refuse(f"{where}.message_field_training_detail", detail, "training on parts of a message")
    field, wanted = (entry.pop(key, "reasoning_content") for key in ("field_thinking", "template_thinking_key"))
    if field != wanted:
        translation.differ(f"{where}.{written('field_thinking', field)} is not renamed for the template. Rename it.")


def _among(words: Any, known: tuple[str, ...]) -> bool:
    return isinstance(words, list) and all(word in known for word in words)
