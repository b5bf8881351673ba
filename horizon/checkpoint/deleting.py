"""Deleting a checkpoint without the files that the user has put into it. See Note [Whose files]."""

import itertools
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from horizon.checkpoint.manifest import MANIFEST
from horizon.checkpoint.ownership import checkpoint_files, files_in

logger = logging.getLogger(__name__)


def delete_checkpoint(path: Path, partial: Path) -> None:
    """It is renamed to `partial` first, unless other files must stay. See Note [Whole or absent]."""
    try:
        if others := _other_files(path):
            _delete_own_files(path)
            logger.info("Deleted the checkpoint in %s, but not %s, which Horizon did not write.", path, others[0])
        else:
            delete_tree(path.rename(partial))
    except OSError as error:
        logger.warning("Could not delete %s: %s.", path, error.strerror)


def delete_replaced(replaced: Path, successor: Path) -> None:
    """Other files move to the `successor`, or to a folder beside it if it has files of their names."""
    if not (others := _other_files(replaced)):
        delete_tree(replaced)
        return
    try:
        _delete_own_files(replaced)
        if any((successor / name).exists() for name in others):
            kept = unused_path(successor.with_name(f"{successor.name}-kept"))
            replaced.rename(kept)
            logger.warning("%s held files that Horizon did not write. They are now in %s.", successor, kept)
            return
        for name in others:
            (successor / name).parent.mkdir(parents=True, exist_ok=True)
            (replaced / name).rename(successor / name)
        delete_tree(replaced)
    except OSError as error:
        logger.warning("Could not delete %s: %s.", replaced, error.strerror)


def delete_tree(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def unused_path(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def _other_files(path: Path) -> list[str]:
    return [] if path.is_symlink() else sorted(files_in(path) - checkpoint_files(path))


def _delete_own_files(path: Path) -> None:
    # The manifest goes last: after a crash it still says which files are Horizon's, and that some are missing.
    for name in sorted(checkpoint_files(path), key=lambda name: name == MANIFEST):
        (path / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):
                (path / name).parent.rmdir()
