"""A run's folder: its lock, its free space, and which checkpoints it keeps.

Note [Whole or absent]
A folder is named checkpoint-N only while it is complete. It is written and synced as .partial-checkpoint-N, and is
renamed to that again before it is deleted. One that is being replaced is first renamed to .replaced-checkpoint-N, and
the next run renames it back if the process died before the new one was in place. One that is over `save_total_limit`,
and waits for a loss to show that its successor is good, is .spare-N meanwhile. The next run renames that back too.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from horizon.checkpoint.checkpoint import Checkpoint, DamagedCheckpointError
from horizon.checkpoint.deleting import delete_checkpoint, delete_replaced, delete_tree
from horizon.checkpoint.manifest import MANIFEST, TRAINER_STATE, Contents, NewerFormatError
from horizon.checkpoint.ownership import checkpoint_files, holds_model, is_checkpoint
from horizon.checkpoint.writing import write_checkpoint
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.store import Layout, Store
from horizon.store.files import ExportRecord, sync

logger = logging.getLogger(__name__)

Resume = bool | str | os.PathLike | None

_CHECKPOINT = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
_PARTIAL, _REPLACED, _SPARE = ".partial-", ".replaced-", ".spare-"

_locks: weakref.WeakSet[IO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    # A forked data worker can outlive a killed run. With the lock still open, it would keep the next run out.
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class OutputDir:
    """A run's `output_dir`, which saves, finds and deletes its checkpoints."""

    def __init__(self, args: TrainingArguments) -> None:
        self.path = Path(args.output_dir)
        self._args = args
        self._lock: IO | None = None
        self._overwritten: list[Path] = []
        """An earlier run's checkpoints, which `discard_overwritten` will delete."""
        self._damaged: set[str] = set()
        """The names of checkpoints whose damage showed only when they were read."""

    def claim(self, resume: Resume, source_folder: Path | None = None) -> None:
        """Lock the folder and clean up after a crash.

        Unless the run resumes from this folder, an earlier run's files in it are refused, or marked to be overwritten.
        """
        self._take_lock()
        self._overwritten = []
        try:
            self._recover_from_crash()
            checkpoints = self._checkpoints()
            if resume and not isinstance(resume, bool):
                _check_exists(Path(resume))
                resume = Path(resume).resolve().parent == self.path.resolve()
            if not (resume and any(map(checkpoint_files, checkpoints.values()))):
                self._plan_overwrite(checkpoints, source_folder)
            elif self._args.overwrite_output_dir:
                logger.warning(
                    "resume_from_checkpoint wins over overwrite_output_dir, so the run in %s is continued. "
                    "To start again, remove resume_from_checkpoint.",
                    self.path,
                )
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._lock is not None:
            self._recall_spare()
            self._lock.close()
            self._lock = None

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("ab")
        except OSError as error:
            raise UsageError(f"output_dir {self.path} cannot be written ({error.strerror}): choose another") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise UsageError(f"another run is using {self.path}: stop it, or choose another output_dir") from None
        except OSError as error:
            logger.warning(
                "%s cannot be locked (%s), so take care that no other run uses it.", self.path, error.strerror
            )
        self._lock = lock
        _locks.add(lock)

    def _recover_from_crash(self) -> None:
        """See Note [Whole or absent]."""
        for path in self.path.glob(f"{_PARTIAL}checkpoint-*"):
            delete_tree(path)
        for path in self.path.glob(f"{_REPLACED}checkpoint-*"):
            original = self.path / path.name.removeprefix(_REPLACED)
            if original.exists():
                delete_replaced(path, original)
            else:
                path.rename(original)
        self._recall_spare()

    def _recall_spare(self) -> None:
        for path in self.path.glob(f"{_SPARE}[0-9]*"):
            with suppress(OSError):  # It then stays where it is, and is tried again.
                path.rename(self.path / f"checkpoint-{path.name.removeprefix(_SPARE)}")

    def _plan_overwrite(self, checkpoints: dict[int, Path], source_folder: Path | None) -> None:
        if foreign := [path for path in checkpoints.values() if not checkpoint_files(path)]:
            raise UsageError(
                f"{foreign[0]} is not a checkpoint that Horizon wrote, so a run can neither resume nor replace it: "
                f"move it, or choose another output_dir"
            )
        if not self._args.overwrite_output_dir:
            if checkpoints:
                raise UsageError(
                    f"{self.path} holds the checkpoints of an earlier run: set resume_from_checkpoint: true to "
                    f"continue it, overwrite_output_dir: true to replace it, or choose another output_dir"
                )
            if holds_model(self.path):
                raise UsageError(
                    f"{self.path} already holds a model: set overwrite_output_dir: true to replace it, "
                    f"or choose another output_dir"
                )
        if source_folder is not None and source_folder.resolve() in map(Path.resolve, checkpoints.values()):
            raise UsageError(
                f"overwriting {self.path} would delete the model {source_folder}: choose another output_dir"
            )
        self._overwritten = list(checkpoints.values())

    def holds_earlier_run(self) -> bool:
        return bool(self._checkpoints()) or holds_model(self.path)

    def discard_overwritten(self) -> None:
        """Delete the earlier run's checkpoints, which a resume would otherwise take for this run's.

        Call it only when nothing can refuse the new run any more.
        """
        while self._overwritten:
            self._discard(self._overwritten.pop())

    def _checkpoints(self) -> dict[int, Path]:
        """The checkpoint folders by step, the newest first."""
        paths = [path for path in self.path.glob("checkpoint-*") if path.is_dir() and is_checkpoint(path)]
        steps = {int(match[1]): path for path in paths if (match := _CHECKPOINT.fullmatch(path.name))}
        return dict(sorted(steps.items(), reverse=True))

    @property
    def _contents(self) -> Contents:
        if not self._args.save_only_model:
            return "everything"
        return "masters" if self._args.load_best_model_at_end else "model"

    def check_space(
        self, model_bytes: int, layout: Layout, saves_expected: int, verbatim_bytes: int = 0, other_bytes: int = 0
    ) -> None:
        """Refuse a run whose checkpoints and final model cannot fit, beside `other_bytes` that it also writes here.

        A checkpoint's state leaves out `verbatim_bytes` of the store's weights.
        """
        each_bytes = model_bytes
        if self._contents != "model":
            remainder_bytes = 2 * layout.state_elements * layout.split_master
            each_bytes += layout.weight_bytes - verbatim_bytes
            each_bytes += layout.state_bytes if self._contents == "everything" else remainder_bytes
        present = len(self._checkpoints()) - len(self._overwritten)
        # How many checkpoints the run adds to the disk: at the most, and by the time that it saves the final model.
        most = last = saves_expected
        if saves_expected and (limit := self._args.save_total_limit):
            kept = max(limit, 2) if self._args.metric_for_best_model else limit
            # One more than are kept, since an old checkpoint is deleted only once the new one is complete.
            most, last = min(most, max(kept + 1 - present, 1)), min(last, kept - present)
        needed_bytes = max(most * each_bytes, last * each_bytes + model_bytes) + other_bytes
        free_bytes = shutil.disk_usage(self.path).free
        free_bytes += sum(file.lstat().st_size for path in self._overwritten for file in path.rglob("*"))
        if needed_bytes > free_bytes:
            fix = "lower save_total_limit, save less often, set save_only_model: true, or " if most else ""
            raise UsageError(
                f"{self.path} has {free_bytes / 2**30:.2f} GiB free and the run needs {needed_bytes / 2**30:.2f} GiB "
                f"(the model, {'scratch or merged files, ' * bool(other_bytes)}and up to {most} "
                f"checkpoints of {each_bytes / 2**30:.2f} GiB): {fix}use a larger disk"
            )

    def find(self, resume: Resume, identity: Mapping[str, str]) -> Checkpoint | None:
        """The checkpoint to resume from, or None to start afresh. `identity` names what must not have changed."""
        if not resume:
            return None
        if isinstance(resume, bool):
            if paths := list(self._checkpoints().values()):
                return self._newest_resumable(iter(paths), identity, [])
            logger.info("%s has no checkpoint, so the run starts afresh.", self.path)
            return None
        _check_exists(Path(resume))
        checkpoint = Checkpoint(Path(resume))
        if not checkpoint.resumable:
            raise UsageError(f"{checkpoint.path} was saved with save_only_model: use it as the model of a new run")
        checkpoint.check_identity(identity)
        return checkpoint

    def _newest_resumable(self, paths: Iterator[Path], identity: Mapping[str, str], skipped: list[str]) -> Checkpoint:
        def skip(path: Path, reason: str) -> None:
            logger.warning("Passing over %s: %s.", path, reason)
            skipped.append(f"{path.name}: {reason}")

        def fallback(damage: DamagedCheckpointError) -> Checkpoint:
            self._damaged.add(damage.path.name)
            skip(damage.path, f"it is damaged, {damage.cause}")
            return self._newest_resumable(paths, identity, skipped)

        for path in paths:
            try:
                checkpoint = Checkpoint(path, fallback)
            except DamagedCheckpointError as damage:
                skip(path, f"it is damaged, {damage.cause}")
                continue
            if checkpoint.resumable:
                checkpoint.check_identity(identity)
                return checkpoint
            skip(path, "it was saved with save_only_model")
        raise UsageError(
            f"no checkpoint in {self.path} can be resumed ({'; '.join(skipped[:3])}): "
            f"restore one, or start a new run in another output_dir"
        )

    def save(
        self,
        step: int,
        store: Store,
        export_model: Callable[[Path], ExportRecord],
        identity: Mapping[str, str],
        run_state: Any,
        trainer_state_json: str,
        keep: str | os.PathLike | None = None,
        resumable: bool = False,
        good_step: int | None = None,
    ) -> Path:
        """Write checkpoint-`step`, then delete old ones, except `keep`. See Note [Whole or absent].

        A `resumable` checkpoint holds the optimizer state, whatever `save_only_model` says. See `rotate` for the rest.
        """
        path = self.path / f"checkpoint-{step}"
        partial, replaced = path.with_name(_PARTIAL + path.name), path.with_name(_REPLACED + path.name)
        try:
            partial.mkdir(parents=True)
            (partial / TRAINER_STATE).write_text(trainer_state_json, encoding="utf-8")
            holds: Contents = "everything" if resumable else self._contents
            write_checkpoint(partial, store, export_model(partial), step, holds, identity, run_state)
            if path.exists():
                path.rename(replaced)
            partial.rename(path)
            sync(self.path)
        except (OSError, HorizonError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
            raise HorizonError(
                f"could not save {path}: {'the disk is full' if full else cause or error}. "
                f"Earlier checkpoints are intact: mend that, then resume"
            ) from error
        finally:
            delete_tree(partial)
        delete_replaced(replaced, path)
        self._damaged.discard(path.name)
        self.rotate(step, keep, good_step)
        return path

    def newest_up_to(self, step: int) -> Path | None:
        """The newest checkpoint that looks whole, among those of this step or an earlier one."""
        self._recall_spare()
        for saved_step, path in self._checkpoints().items():
            if saved_step <= step and path.name not in self._damaged:
                with suppress(DamagedCheckpointError, NewerFormatError):
                    return Checkpoint(path).path
        return None

    def rotate(self, step: int, best: str | os.PathLike | None, good_step: int | None) -> None:
        """Apply `save_total_limit`. The checkpoint of `step`, the `best` and the newest up to `good_step` stay."""
        limit = self._args.save_total_limit
        if limit is None:
            return
        self._recall_spare()
        intact: list[Path] = []
        damaged: list[Path] = []
        for saved_step, path in self._checkpoints().items():
            # A later step is left from before this run resumed an older checkpoint. A folder with no manifest is not
            # Horizon's, and one in a newer format is a later release's. None of those is counted or deleted.
            if saved_step < step and (path / MANIFEST).exists():
                try:
                    Checkpoint(path)
                    (damaged if path.name in self._damaged else intact).append(path)
                except DamagedCheckpointError:
                    damaged.append(path)
                except NewerFormatError:
                    continue
        good = None if good_step is None else self.newest_up_to(good_step)
        kept = {Path(path).name for path in (best, good) if path is not None}
        others = [path for path in intact if path.name not in kept]
        room = max(limit - 1 - (len(intact) - len(others)), 0)
        for path in (*others[room:], *damaged):
            if path.name not in kept:
                self._discard(path)
        over_limit = len(intact) - len(others) >= limit
        if good in intact and good and over_limit and good_step == step - 1 and good.name != Path(best or "").name:
            with suppress(OSError):  # It then waits under its own name.
                good.rename(self.path / good.name.replace("checkpoint-", _SPARE))

    def _discard(self, path: Path) -> None:
        delete_checkpoint(path, path.with_name(_PARTIAL + path.name))


def _check_exists(path: Path) -> None:
    if not (path / MANIFEST).is_file():
        raise UsageError(
            f"resume_from_checkpoint: {path} is not a Horizon checkpoint, as it has no {MANIFEST}: "
            f"give a checkpoint-N folder, or true for the newest"
        )
