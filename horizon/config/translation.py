"""A recipe on its way from another trainer's keys to Horizon's, and the form of the tables that take it there."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from horizon.config.schema import as_bool, shown


class Conversion(NamedTuple):
    """What a key becomes when a new name is not enough. `apply` gets the translation, the key and its value."""

    meaning: str
    apply: Callable[["Translation", str, Any], None]


@dataclass(frozen=True)
class Tool:
    """One trainer's keys. A table's value lists keys, apart by white space. A key that is off is passed over."""

    name: str
    markers: str = ""
    """Any of these keys shows that a recipe was written for this tool."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    converted: Mapping[str, Conversion] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Why some keys cannot change the result."""
    differs: Mapping[str, str] = field(default_factory=dict)
    """What Horizon does in place of what some keys ask for."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """A method that Horizon does not offer, and the keys that ask for it."""
    off: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """For these keys, the values that describe what Horizon does take the place of false and 0."""
    defaults: Callable[["Translation"], dict[str, Any]] = lambda _: {}
    """The tool's defaults, in Horizon's keys. See Note [Whose defaults]."""


def by_key(table: Mapping[str, str]) -> dict[str, str]:
    return {key: text for text, keys in table.items() for key in keys.split()}


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def written(key: str, value: Any) -> str:
    """A setting as a recipe has it, for a message."""
    if isinstance(value, bool):
        return f"{key}: {str(value).lower()}"
    plain = isinstance(value, str) and value.isprintable() and len(value) < 80
    return f"{key}: {value if plain else shown(value)}"


@dataclass
class Translation:
    """The settings so far, and all that the user must be told of them."""

    values: dict[str, Any] = field(default_factory=dict)
    tool: Tool | None = None
    overridden: Collection[str] = ()
    """The keys that the command line set. They win over whatever the recipe's keys imply."""
    takes_tool_defaults: bool = False
    renamed: list[str] = field(default_factory=list)
    defaulted: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, source: str) -> None:
        """Set Horizon's `key` on behalf of the recipe's key `source`."""
        held = self.values.get(key)
        if key in self.overridden and key in self.values:
            return
        if is_blank(held) or as_bool(held) == value or source in self.overridden:
            self.values[key] = value
            self.renamed.append(f"{source} -> {key}")
        else:
            self.problems.append(f"{source} and {key} both set {key}, to {shown(value)} and {shown(held)}. Keep one.")

    def default(self, key: str, value: Any) -> None:
        if key not in self.values:
            self.values[key] = value
            self.defaulted.append(written(key, value))

    def differ(self, text: str) -> None:
        if text not in self.differences:
            self.differences.append(text)

    def refuse(self, key: str, value: Any, method: str, fix: str = "Remove it to train without") -> None:
        self.problems.append(f"{written(key, value)} is not supported: Horizon does not offer {method}. {fix}.")

    def expect(self, key: str, value: Any, expected: str) -> None:
        self.problems.append(f"{key} cannot be {shown(value)}: expected {expected}.")

    def is_on(self, key: str) -> bool:
        return bool(as_bool(self.values.get(key)))

    def add_tracker(self, name: str, source: str) -> None:
        if "report_to" in self.overridden:
            return
        held = self.values.get("report_to")
        names = [each for each in (held if isinstance(held, list) else [held]) if each not in (None, "none", name)]
        self.values["report_to"] = [*names, name]
        self.renamed.append(f"{source} -> report_to")

    def set_variable(self, name: str, value: Any, source: str) -> None:
        if isinstance(held := self.values.get("env") or {}, dict):
            self.values["env"] = {name: str(value), **held}
            self.renamed.append(f"{source} -> env.{name}")
