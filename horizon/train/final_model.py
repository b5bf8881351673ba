"""What `save_model` writes, and its refusal to do so over the user's own files. See Note [Whose files]."""

import logging
from pathlib import Path

from transformers import TrainerState

from horizon.checkpoint import TRAINER_STATE
from horizon.checkpoint.deleting import unused_path
from horizon.checkpoint.export import check_export
from horizon.checkpoint.ownership import (
    ForeignFileError,
    list_files,
    listed_files,
    model_files,
)
from horizon.checkpoint.repository import INDEX, WEIGHTS
from horizon.checkpoint.tokenizer_files import saved_files
from horizon.errors import HorizonError, UsageError
from horizon.model.saved_adapter import ADAPTER_WEIGHTS
from horizon.train.loaded import LoadedModel
from horizon.train.setup import Setup

logger = logging.getLogger(__name__)

_ADAPTER_FOLDER = "adapter"
"""Beside a merged model, an adapter would be loaded in its place."""


def check(setup: Setup, folder: Path, *, merge: bool) -> None:
    """Refuse a folder in which saving would replace or delete a file that is not part of its model."""
    for place, own, merged in _exports(setup, folder, merge):
        if any(path.is_file() and not path.name.startswith(".") for path in place.glob("*")):
            _check_export(setup, place, own, merge=merged)


def save(setup: Setup, loaded: LoadedModel, state: TrainerState, folder: Path, *, merge: bool) -> None:
    try:
        exports = [
            (place, own | _check_export(setup, place, own, merge=merged), merged)
            for place, own, merged in _exports(setup, folder, merge)
        ]
        for place, names, merged in exports:
            place.mkdir(parents=True, exist_ok=True)
            list_files(place, names)  # Before the files themselves, so that a crash leaves none of them unlisted.
            names |= loaded.export(place, merge=merged).checksums.keys()
            if place == folder:
                state.save_to_json(folder / TRAINER_STATE)
            list_files(place, (name for name in names if (place / name).exists()))
    except OSError as error:
        raise HorizonError(f"could not write the model to {folder}: {error.strerror or error}") from error
    logger.info("Saved the model in %s.", folder)
    if setup.blueprint.adapters:
        _explain_adapter(setup, exports[0][0], merged=merge)


def save_or_rescue(setup: Setup, loaded: LoadedModel, state: TrainerState, folder: Path, *, merge: bool) -> None:
    """For a run's own folder. A file that has appeared there since the run began must not cost the trained model."""
    try:
        save(setup, loaded, state, folder, merge=merge)
    except ForeignFileError as error:
        save(setup, loaded, state, elsewhere := unused_path(folder / "model"), merge=merge)
        raise UsageError(
            f"{error.path} is in the way, and Horizon did not write it: take the model from {elsewhere}"
        ) from error


def save_state(state: TrainerState, folder: Path) -> None:
    own, path = _own_files(folder), folder / TRAINER_STATE
    if path.exists() and TRAINER_STATE not in own:
        raise ForeignFileError(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        list_files(folder, own | {TRAINER_STATE})
        state.save_to_json(path)
    except OSError as error:
        raise HorizonError(f"could not write {path}: {error.strerror or error}") from error


def _own_files(folder: Path) -> set[str]:
    """`save_state` may have written the state where there is no model yet."""
    return model_files(folder) | ({TRAINER_STATE} & (listed_files(folder) or set()))


def _exports(setup: Setup, folder: Path, merge: bool) -> list[tuple[Path, set[str], bool]]:
    """Each folder that is written, in order, with the files that may be replaced there and whether it is merged."""
    own, source = _own_files(folder), setup.source
    if source.folder is not None and source.folder.resolve() == folder.resolve():
        own |= source.file_names
    if merge and setup.blueprint.adapters:
        return [(folder / _ADAPTER_FOLDER, listed_files(folder / _ADAPTER_FOLDER) or set(), False), (folder, own, True)]
    return [(folder, own, merge)]


def _check_export(setup: Setup, folder: Path, own: set[str], *, merge: bool) -> set[str]:
    """Returns the names that the export may write, apart from those of shards."""
    adapters = None if merge else setup.blueprint.adapters

    def write_small_files(staged: Path) -> None:
        setup.source.write_small_files(staged, setup.blueprint.layout, setup.data.stop_token_ids, adapters)

    others = [TRAINER_STATE, *([ADAPTER_WEIGHTS] if adapters else [WEIGHTS, INDEX])]
    return check_export(folder, own | _tokenizer_copies(setup, folder), write_small_files, others)


def _tokenizer_copies(setup: Setup, folder: Path) -> set[str]:
    """Scripts often save the run's tokenizer where they save the model. Replacing those files loses nothing."""
    if setup.source.processor is None or not (folder / "tokenizer_config.json").is_file():
        return set()
    saved = saved_files(setup.source.processor).items()
    return {name for name, content in saved if (folder / name).is_file() and (folder / name).read_bytes() == content}


def _explain_adapter(setup: Setup, folder: Path, *, merged: bool) -> None:
    if merged:
        logger.info("The adapter is in %s.", folder)
    # That model is not deleted, since it may be the only copy of the adapter's base.
    base = setup.source.folder or Path(setup.source.config.name_or_path)
    if (folder / "config.json").exists() and base.resolve() != folder.resolve():
        logger.warning(
            "%s also holds a whole model, on which transformers' from_pretrained would put the adapter. Unless that "
            "is the adapter's base, move its config.json and weights away, or load the adapter with peft.",
            folder,
        )
    if (folder / "generation_config.json").exists() and (stop_token_ids := setup.data.stop_token_ids):
        logger.info(
            "A reply ends at token %s. Neither peft nor transformers reads stop tokens from beside an adapter, so pass "
            "generation_config=GenerationConfig.from_pretrained(%r) to generate().",
            " or ".join(map(str, stop_token_ids)),
            str(folder),
        )
