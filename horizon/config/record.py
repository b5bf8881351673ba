"""The file in which a run records its recipe and versions.

Note [A record is a recipe]
The settings are plain keys, so that `horizon train` reads the file. All else is in comments: the lines that begin with
`#|` are YAML too, and list each start of the run. The first line holds a checksum of the rest. A file of this name
without a matching checksum is the user's, or one that the user has edited, so it is neither replaced nor believed.
"""

import hashlib
import itertools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from horizon.config.writing import yaml_text

RECORD_STEM = "horizon-run"

_FIRST_LINE = "# Horizon's record of a run, and its recipe. Copy it to change it. Checksum: "
_COMMENT = "#| "
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Record:
    """What a run was given, and what it ran on."""

    settings: dict[str, Any]
    """Of the latest start."""
    starts: list[dict[str, Any]]
    """The first, and then each resumption."""


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_record(folder: Path) -> Record | None:
    """None if the folder has none that is as Horizon wrote it."""
    return next(filter(None, map(_read, _files(folder))), None)


def write_record(folder: Path, record: Record) -> Path:
    """It replaces the folder's record in one step, and takes another name if the usual one is the user's."""
    free = (path for path in _names(folder) if not os.path.lexists(path))
    path = next(filter(_read, _files(folder)), None) or next(free)
    comments = "".join(f"{_COMMENT}{line}\n" for line in yaml_text({"starts": record.starts}).split("\n")[:-1])
    body = comments + yaml_text(record.settings)
    partial = folder / f".partial-{uuid.uuid4().hex}"
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(f"{_FIRST_LINE}{checksum(body.encode())}\n{body}")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def flat_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Under the dotted keys that overrides use."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        listed = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        parts = dict(enumerate(value)) if listed else value
        flat |= flat_settings(parts, f"{prefix}{key}.") if isinstance(parts, dict) else {f"{prefix}{key}": value}
    return flat


def _names(folder: Path) -> Iterator[Path]:
    yield folder / f"{RECORD_STEM}.yaml"
    yield from (folder / f"{RECORD_STEM}-{number}.yaml" for number in itertools.count(2))


def _files(folder: Path) -> list[Path]:
    """Not a copy that the user has kept under a name of their own."""
    numbered = sorted(path for path in folder.glob(f"{RECORD_STEM}-*.yaml") if _is_numbered(path))
    return [next(_names(folder)), *numbered]


def _is_numbered(path: Path) -> bool:
    return path.stem.removeprefix(f"{RECORD_STEM}-").isdecimal()


def _read(path: Path) -> Record | None:
    """See Note [A record is a recipe]."""
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None
        first, _, body = path.read_text(encoding="utf-8").partition("\n")
        if first != _FIRST_LINE + checksum(body.encode()):
            return None
        comments = (line.removeprefix(_COMMENT) for line in body.split("\n") if line.startswith(_COMMENT))
        settings, starts = _load(body), _load("\n".join(comments))["starts"]
        whole = isinstance(settings, dict) and starts and all(isinstance(start, dict) for start in starts)
    except (OSError, ValueError, YAMLError, KeyError, TypeError, RecursionError):
        return None
    return Record(settings, starts) if whole else None


def _load(text: str) -> Any:
    # Horizon writes no aliases, and a few of them can stand for more values than memory holds.
    if any(isinstance(event, events.AliasEvent) for event in YAML(typ="safe", pure=True).parse(text)):
        raise ValueError("it has an alias")
    return YAML(typ="safe", pure=True).load(text)
