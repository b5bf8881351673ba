"""Reads a YAML recipe and the command line's overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from horizon.config.arguments import CommandSettings, TrainingArguments
from horizon.config.chat_template import store_chat_template
from horizon.config.datasets import as_dataset_list
from horizon.config.notes import log_notes
from horizon.config.schema import RecipeError, Settings, shown
from horizon.config.translate import identify, known_keys, normalise_keys, translate
from horizon.config.translation import Translation
from horizon.errors import UsageError

MAX_RECIPE_BYTES = 256 * 1024
MAX_DEPTH = 16
# Counted with every alias expanded.
MAX_VALUES = 20_000

# Text even where it looks like a number or a list: `model_revision: 0123456`, `pad_token=[PAD]`.
_TEXT_KEYS = {
    *("model_name_or_path", "base_model", "model_revision", "revision_of_model", "revision", "output_dir"),
    *("run_name", "wandb_name", "eos_token", "pad_token", "dataset_name", "dataset_config", "dataset_dir"),
    *("dataset_text_field", "path", "name", "split", "id", "config", "chat_template", "chat_template_jinja"),
}
# An override of the key on the left also replaces the recipe's other ways of saying it.
_REPLACES = {
    "datasets": ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"),
    "dataset_name": ("datasets",),
    "eval_datasets": ("eval_split",),
    "eval_split": ("eval_datasets",),
    "eval_steps": ("evals_per_epoch",),
    "evals_per_epoch": ("eval_steps", "eval_strategy"),
    "save_steps": ("saves_per_epoch",),
    "saves_per_epoch": ("save_steps", "save_strategy"),
}
_SYNTAX_HINTS = {
    "\N{NO-BREAK SPACE}": "Replace the no-break space with an ordinary one.",
    "```": "Remove the lines of backticks.",
    "\t": "Indent with spaces, not tabs.",
}
_ASSIGNMENT = re.compile(r"(--)?(?P<key>[A-Za-z][\w.-]*)(=(?P<value>.*))?", re.DOTALL)
_Kind = TypeVar("_Kind", bound=Settings)


@dataclass(frozen=True)
class Recipe:
    """A recipe in Horizon's keys, checked."""

    args: TrainingArguments
    """Without the chat template, if the recipe holds its text."""
    command: CommandSettings
    chat_template: str | None
    translation: Translation

    def arguments(self) -> TrainingArguments:
        """The settings of the run."""
        if self.chat_template is None:
            return self.args
        return self.args.model_copy(update={"chat_template_path": store_chat_template(self.chat_template)})


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> TrainingArguments:
    """The settings of a recipe's run. What was dropped or changed is logged."""
    recipe = read_recipe(path, overrides)
    log_notes(recipe.translation, recipe.args)
    return recipe.arguments()


def read_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`overrides` are words of a command line: `key=value`, `--key value`, `--key=value` or `--flag`."""
    words, given = _parse_overrides(overrides), _read(Path(path))
    translation = Translation(tool=identify(given))
    values = translation.values
    _apply(values, normalise_keys(given, translation))
    translation.overridden = changes = normalise_keys(words, translation)
    for key, value in changes.items():
        if value is not None:
            if key == "eval_steps" and values.get("evals_per_epoch"):
                values.setdefault("eval_strategy", "steps")
            for replaced in _REPLACES.get(key, ()):
                values.pop(replaced, None)
    _apply(values, changes)
    # A dotted key, such as special_tokens.pad_token, may have built another spelling.
    translation.values = values = normalise_keys(values, translation)
    translate(translation, TrainingArguments.model_fields)

    template = values.pop("chat_template", None)
    for_command = {key: values.pop(key) for key in CommandSettings.model_fields if key in values}
    command = _validate(CommandSettings, for_command, translation.problems)
    args = _validate(TrainingArguments, values, translation.problems)
    if args and command and command.early_stopping_patience and args.eval_strategy == "no":
        translation.problems.append("early_stopping_patience counts evaluations. Set eval_strategy to steps or epoch.")
    if translation.problems or args is None or command is None:
        raise RecipeError(*translation.problems)
    return Recipe(args, command, template, translation)


def _validate(kind: type[_Kind], values: dict[str, Any], problems: list[str]) -> _Kind | None:
    """The settings, or None with their problems added to `problems`."""
    try:
        return kind(**values)
    except RecipeError as error:
        problems += error.args
        wrong = {key for key in values for problem in error.args if re.match(rf"{key}(\.\d+)?(:| cannot be)", problem)}
    # Keys are checked against each other only when each is right by itself, so try again without the wrong ones.
    if wrong:
        conflicts: list[str] = []
        _validate(kind, {key: value for key, value in values.items() if key not in wrong}, conflicts)
        problems += [conflict for conflict in conflicts if not any(key in conflict for key in wrong)]
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the recipe {path}: {error.strerror}. `horizon init` writes one.") from None
    if len(source) > MAX_RECIPE_BYTES:
        raise UsageError(f"{path} is over the {MAX_RECIPE_BYTES // 1024} KiB limit for a recipe. Is it a data file?")
    values = _parse(source, str(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a recipe: expected lines of `key: value`. `horizon init` writes an example.")
    return {str(key): value for key, value in values.items()}


def _parse(source: bytes | str, origin: str) -> Any:
    try:
        _check_limits(source, origin)
        yaml = YAML(typ="safe", pure=True)
        if (root := yaml.compose(source)) is None:
            return None
        _check_nodes(root, origin)
        return yaml.constructor.construct_document(root)
    except UsageError:
        raise
    except MarkedYAMLError as error:
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        hint = _syntax_hint(error.problem_mark.line, source)
        raise UsageError(f"{origin}, line {error.problem_mark.line + 1}: not valid YAML: {problem}.{hint}") from None
    except ReaderError as error:
        raise UsageError(f"{origin} is not plain text at position {error.position}. Save it as UTF-8.") from None
    # The library raises the others for a scalar, a key or a version that it cannot take.
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise UsageError(f"{origin} is not valid YAML: {shown(str(error))}.") from None


def _syntax_hint(line_index: int, source: bytes | str) -> str:
    """What is easy to overlook in the line that the parser stopped at, or in the one before."""
    text = source.decode(errors="replace") if isinstance(source, bytes) else source
    near = "".join(text.split("\n")[max(line_index - 1, 0) : line_index + 1])
    return next((f" {hint}" for mark, hint in _SYNTAX_HINTS.items() if mark in near), "")


def _check_limits(source: bytes | str, origin: str) -> None:
    """Refuse too deep or too large a document. It reads the parser's events, so that none is ever built."""
    count = 0
    open_collections: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(source):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            # An alias inside the collection that it names expands without end.
            sizes[event.anchor] = MAX_VALUES
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = count - start
        elif isinstance(event, events.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            count += 1
        if len(open_collections) > MAX_DEPTH:
            raise UsageError(
                f"{origin}, line {event.start_mark.line + 1}: nested over the limit of {MAX_DEPTH} levels."
            )
        if count > MAX_VALUES:
            raise UsageError(f"{origin} is over the limit of {MAX_VALUES:,} values, counting what its aliases repeat.")


def _check_nodes(node: nodes.Node, origin: str, is_text: bool = False) -> None:
    """Refuse repeated keys, which the library lets through beside a merge key, and keep text as it was written."""
    if isinstance(node, nodes.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise UsageError(
                    f"{origin}, line {line}: {shown(name)} repeats the key of line {lines[name]}. Keep one."
                )
            lines[name] = line
            _check_nodes(value, origin, name in _TEXT_KEYS)
    elif isinstance(node, nodes.SequenceNode):
        for item in node.value:
            _check_nodes(item, origin)
    elif str(node.tag).endswith(":timestamp") or (is_text and str(node.tag).endswith((":int", ":float"))):
        node.tag = "tag:yaml.org,2002:str"


def _parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    known = known_keys(TrainingArguments.model_fields)
    changes: dict[str, Any] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        match = _ASSIGNMENT.fullmatch(word)
        if match is None or (match["value"] is None and not word.startswith("--")):
            raise UsageError(f"{shown(word)} is not an override. Write key=value or --key value.")
        key, text = match["key"].replace("-", "_"), match["value"]
        if text is None and rest:
            # In `--packing max_steps=3` the next word is an override, but not in `--run_name lr=3`.
            name, equals, _ = rest[0].partition("=")
            if not rest[0].startswith("--") and not (equals and name.partition(".")[0] in known):
                text = rest.pop(0)
        changes[key] = True if text is None else _parse_value(key, text)
    return changes


def _parse_value(key: str, text: str) -> Any:
    if not text:
        raise UsageError(f"The override of {key} is empty. Give a value, or null to unset it.")
    if text in ("null", "None"):
        return None
    # Anything else is a path or a name, in which `*`, `#` and `:` are not YAML's.
    is_yaml = text[0] in "[{" or re.fullmatch(r"[+-]?\.?\w[\w.+-]*", text)
    return _parse(text, f"The override of {key}") if is_yaml and key.rpartition(".")[2] not in _TEXT_KEYS else text


def _apply(values: dict[str, Any], changes: dict[str, Any]) -> None:
    """A dotted key, such as `offload.gpu_memory` or `datasets.0.split`, changes one part of a value."""
    for key in sorted(changes, key=lambda key: key.count(".")):
        parts = key.split(".")
        if len(parts) > MAX_DEPTH:
            raise UsageError(f"{shown(key)} is nested over the limit of {MAX_DEPTH} levels.")
        if len(parts) > 1 and parts[0] in ("datasets", "eval_datasets"):
            values[parts[0]] = as_dataset_list(values.get(parts[0]))
        values[parts[0]] = _with_value(values.get(parts[0]), parts[1:], changes[key], key)


def _with_value(container: Any, parts: list[str], value: Any, key: str) -> Any:
    """A copy of `container` with `value` at the path `parts`. A YAML alias may share the original with another key."""
    if not parts:
        return value
    if container is None or isinstance(container, dict):
        container = container or {}
        return {**container, parts[0]: _with_value(container.get(parts[0]), parts[1:], value, key)}
    if not isinstance(container, list):
        raise UsageError(f"Cannot set {shown(key)}: {shown(container)} has no parts. Set the whole value.")
    if parts[0] not in map(str, range(len(container))):
        raise UsageError(
            f"Cannot set {shown(key)}: expected an index below {len(container)} in place of {shown(parts[0])}."
        )
    index = int(parts[0])
    return [*container[:index], _with_value(container[index], parts[1:], value, key), *container[index + 1 :]]
