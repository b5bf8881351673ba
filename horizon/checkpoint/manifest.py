"""checkpoint.json, which says what a checkpoint holds. docs/checkpoints.md describes the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import xxhash

from horizon.errors import UsageError
from horizon.store import Layout
from horizon.store.files import DamagedFileError

FORMAT = 1
MANIFEST = "checkpoint.json"
TRAINER_STATE = "trainer_state.json"
STATE_FOLDER = "state"
"""The optimizer state has a folder of its own, because some loaders read every safetensors file beside the model."""

WEIGHT_KIND = "weight"
MASTER_KINDS = (WEIGHT_KIND, "remainder")

Contents = Literal["model", "masters", "everything"]


class NewerFormatError(UsageError):
    """A checkpoint that a later release wrote. It is never skipped as damaged, which would throw its steps away."""


@dataclass(frozen=True)
class Manifest:
    """The content of checkpoint.json."""

    step: int
    holds: Contents
    identity: dict[str, str]
    """Fingerprints of what must not change before the run resumes, such as the model and the data set."""
    run_state: Any
    tensors: dict[str, dict[str, Any]]
    """The shape, dtype and trainability of each of the store's tensors."""
    updates: dict[str, int]
    """Adam's step count for each trainable tensor."""
    verbatim: dict[str, list[str]]
    """The weights that only the model's files hold. See `ExportRecord.verbatim`."""
    files: dict[str, dict[str, Any]]
    """The `size_bytes` and `checksum` of every other file."""

    def write(self, folder: Path) -> None:
        # The round trip gives the content as a reader will see it, with lists for tuples and strings for keys.
        content = json.loads(json.dumps({"format": FORMAT, **vars(self)}))
        (folder / MANIFEST).write_text(json.dumps({**content, "checksum": _checksum(content)}) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise NewerFormatError(
                    f"{folder} has checkpoint format {content['format']} and this release reads up to {FORMAT}: "
                    f"upgrade Horizon"
                )
            if content.pop("checksum") != _checksum(content):
                raise DamagedFileError(f"{MANIFEST} does not match its checksum")
            del content["format"]
            manifest = cls(**content)
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedFileError(f"{MANIFEST} cannot be parsed") from error
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
            raise DamagedFileError(f"{MANIFEST} lists a file outside the checkpoint")
        return manifest


def describe(layout: Layout) -> dict[str, dict[str, Any]]:
    """The manifest's `tensors`."""
    specs = (entry.spec for entry in layout.entries.values())
    return {
        spec.name: {"shape": list(spec.shape), "dtype": str(spec.dtype).split(".")[1], "trainable": spec.trainable}
        for spec in specs
    }


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
