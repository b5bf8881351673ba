"""What all settings share: their value types, and validation that names every problem in a line of its own."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, TypeAdapter, ValidationError

from horizon.errors import UsageError

_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 80, 2
_BYTE_SIZE = TypeAdapter(ByteSize)
_BOOL_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class RecipeError(UsageError):
    """All that is wrong with some settings."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*dict.fromkeys(problems))

    def __str__(self) -> str:
        return " ".join(self.args)


def shown(value: object) -> str:
    """A user's key or value for a message: short, on one line, and with control characters escaped."""
    return _SHORT.repr(value)


def unknown_key(key: object, known: Iterable[str]) -> str:
    """The message for a key that is not known, with the nearest one that is."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(str(key)[:100].lower(), known, n=1, cutoff=0.7):
        return f"Unknown key {shown(key)}. Did you mean '{nearest[0]}'?"
    if len(known) <= 12:
        return f"Unknown key {shown(key)}. The keys are {', '.join(known)}."
    return f"Unknown key {shown(key)}. Remove it, or find Horizon's name for it in docs/recipe.md."


def as_bool(value: Any) -> Any:
    """Read `yes`, `off` and the like as booleans, as the YAML 1.1 of other trainers does. Other values pass through."""
    return _BOOL_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def as_number(value: Any) -> Any:
    """Read a number in quotes, as validation would later. Other values pass through."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?([eE]-?[0-9]{1,2})?", value):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value


def split_commas(value: Any) -> Any:
    """Read `a, b` as a list. Other values pass through."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _check_text(value: object) -> object:
    if value == "" or (isinstance(value, str) and "\0" in value):
        raise ValueError("expected some text, with no null character")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _expand_home(value: object) -> object:
    # No shell expands a recipe's paths, and a folder named ~ is never what was meant.
    value = _check_text(value)
    return str(Path(value).expanduser()) if isinstance(value, str) and value.startswith("~/") else value


def parse_size(value: object) -> int:
    # pydantic reads only the start of the text, and would take "24GiB/s" or "1,5GiB" for a size.
    if isinstance(value, str) and not re.fullmatch(r"[\d.]+ ?[A-Za-z]*", value):
        raise ValueError("expected a size such as 24GiB or 1.5TB")
    try:
        size_bytes = int(_BYTE_SIZE.validate_python(_refuse_bool(value)))
    except (ValueError, OverflowError):
        raise ValueError("expected a size such as 24GiB or 24GB") from None
    # A bare 24 is surely meant as gigabytes.
    if size_bytes < 1024:
        raise ValueError("expected a size with its unit, such as 24GiB")
    return size_bytes


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
Text = Annotated[str, BeforeValidator(_check_text)]
Location = Annotated[str, BeforeValidator(_expand_home)]
Bytes = Annotated[int, BeforeValidator(parse_size)]


class Settings(BaseModel):
    """A group of recipe keys. A wrong key or value raises UsageError, on construction and on assignment."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True, protected_namespaces=())

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RecipeError(*self._explain_all(error)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        before = dict(self.__dict__)
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            # Checks across keys run after pydantic has stored the value.
            self.__dict__.update(before)
            raise RecipeError(*self._explain_all(error)) from None

    @classmethod
    def _explain_all(cls, error: ValidationError) -> list[str]:
        # A value that fits no member of a union has an error for each. The first speaks for them.
        first: dict[tuple[object, ...], Mapping[str, Any]] = {}
        for problem in error.errors(include_url=False):
            place = problem["loc"]
            first.setdefault((*place[:1], *(part for part in place if isinstance(part, int))), problem)
        return [line for problem in first.values() for line in cls._explain(problem)]

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> list[str]:
        if problem["type"] in ("extra_forbidden", "no_such_attribute"):
            return [unknown_key(problem["loc"][0], cls.model_fields)]
        cause = problem.get("ctx", {}).get("error")
        causes = list(cause.args) if isinstance(cause, RecipeError) else [str(cause or problem["msg"])]
        if not problem["loc"]:
            return causes
        # Past the key, a location holds list indices and the names of union members.
        key = str(problem["loc"][0]) + "".join(f".{part}" for part in problem["loc"][1:] if isinstance(part, int))
        if isinstance(cause, UsageError):
            return [f"{key}: {line}" for line in causes]
        if problem["type"] == "missing":
            return [f"The key '{key}' is missing. Add it."]
        reason = causes[0].replace("Input should be", "expected").split(", unable to")[0]
        return [f"{key} cannot be {shown(problem['input'])}: {reason[0].lower()}{reason[1:]}."]
