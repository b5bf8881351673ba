"""Which files of a folder Horizon may replace or delete.

Note [Whose files]
A checkpoint's manifest lists its files, and `save_model` lists an export's in .horizon-files.json. Any other file there
is the user's. A model with no such list, from an earlier release or another program, is taken to consist of the files
that have a model's usual names. In a folder with no model, those names mean nothing.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from horizon.checkpoint.manifest import MANIFEST, STATE_FOLDER, TRAINER_STATE, Manifest, NewerFormatError
from horizon.checkpoint.repository import AUXILIARY_PATTERNS, INDEX
from horizon.errors import UsageError
from horizon.model.saved_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from horizon.store.files import DamagedFileError

FILE_LIST = ".horizon-files.json"

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_MODEL_PATTERNS = (*_WEIGHT_PATTERNS, INDEX, ADAPTER_WEIGHTS, ADAPTER_CONFIG, *AUXILIARY_PATTERNS, TRAINER_STATE)
_STATE_PATTERN = f"{STATE_FOLDER}/[0-9]*.safetensors"


class ForeignFileError(UsageError):
    """An export would replace or delete a file that is not part of the model in its folder."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"saving the model would replace or delete {path}, which Horizon did not write: "
            f"move that file, or choose another output_dir"
        )
        self.path = path


def holds_model(folder: Path) -> bool:
    return bool(_matching(folder, (*_WEIGHT_PATTERNS, ADAPTER_WEIGHTS)))


def model_files(folder: Path) -> set[str]:
    """The files that make up the model in `folder`. See Note [Whose files]."""
    state = _read_json(folder / TRAINER_STATE)
    history = state.get("log_history") if isinstance(state, dict) else None
    if not (holds_model(folder) or _ends_a_run(history)):
        return set()
    if (listed := listed_files(folder)) is not None:
        # Shards are listed only once they are written, and a crash may have come between.
        return listed | (_matching(folder, ["model-*-of-*.safetensors"]) if INDEX in listed else set())
    names = _matching(folder, _MODEL_PATTERNS)
    if history is None:
        names.discard(TRAINER_STATE)
    if ADAPTER_WEIGHTS in names and not _matching(folder, _WEIGHT_PATTERNS):
        return names - {"config.json", "generation_config.json"}
    return names - {ADAPTER_CONFIG} if ADAPTER_WEIGHTS not in names and "config.json" in names else names


def listed_files(folder: Path) -> set[str] | None:
    listed = _read_json(folder / FILE_LIST)
    return set(map(str, listed)) if isinstance(listed, list) else None


def list_files(folder: Path, names: Iterable[str]) -> None:
    (folder / FILE_LIST).write_text(json.dumps(sorted(names), indent=2) + "\n")


def is_checkpoint(folder: Path) -> bool:
    """Whether it is anyone's checkpoint, whole or not. What is left of a deleted one, the user's files, is not."""
    return holds_model(folder) or bool(_matching(folder, (MANIFEST, TRAINER_STATE, _STATE_PATTERN)))


def checkpoint_files(folder: Path) -> set[str]:
    """The files that Horizon wrote in a checkpoint's folder. See Note [Whose files]."""
    try:
        return {MANIFEST, *Manifest.read(folder).files}
    except NewerFormatError:
        pass
    except (DamagedFileError, OSError):
        if not _matching(folder, [_STATE_PATTERN]) and not ((folder / MANIFEST).exists() and holds_model(folder)):
            return set()
    return _matching(folder, (*_MODEL_PATTERNS, MANIFEST, _STATE_PATTERN, "reference.npy", "replies.json"))


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def _ends_a_run(history: Any) -> bool:
    """Whether Horizon logged this, whose weights may have been deleted since. transformers' summary has more keys."""
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    return any("train_runtime" in entry and "total_flos" not in entry for entry in entries)


def _matching(folder: Path, patterns: Iterable[str]) -> set[str]:
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
