"""What a run saves, and finds again. horizon/checkpoint has the files' format."""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any

from transformers import TrainerState

from horizon.checkpoint import TRAINER_STATE, Checkpoint, OutputDir, Resume
from horizon.errors import UsageError
from horizon.model.adapters import saved_modules
from horizon.store.files import ExportRecord
from horizon.store.scratch import same_disk
from horizon.train.learning_rate import LearningRate
from horizon.train.loaded import LoadedModel
from horizon.train.setup import Setup

logger = logging.getLogger(__name__)


class Checkpoints:
    """One run's checkpoints, in an `output` folder that it has claimed. All ranks call these, and rank 0 writes."""

    def __init__(self, setup: Setup, output: OutputDir, resume: Resume) -> None:
        self._setup, self.output = setup, output
        model = setup.ranks.on_main(lambda: setup.source.fingerprint)
        settings = setup.ranks.on_main(lambda: _settings_to_keep(setup))
        self._identity = {"model": model, "data set": setup.data.fingerprint, **settings}
        """What must be the same for a checkpoint to be resumed."""
        _check_adapter_stays(setup, output.path)
        _check_teacher_stays(setup, output.path)
        self.found = self.agreed(output.find(resume, self._identity))
        self._unproven_step: int | None = None
        """The step of the newest checkpoint, while an older one is kept in case it is ruined."""

    def agreed(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        if not self._setup.ranks.all_equal(checkpoint and checkpoint.step):
            raise UsageError("The hosts find different checkpoints: put output_dir on a file system that all share")
        return checkpoint

    def check_space(self, length: LearningRate, *, store_exists: bool) -> None:
        """Refuse a run whose checkpoints and final model will not fit on the disk."""
        setup, args, layout = self._setup, self._setup.args, self._setup.blueprint.layout
        steps_left = length.max_steps - (self.found.step if self.found else 0)
        if self.found and steps_left <= 0:
            return
        every = args.save_steps if args.save_steps >= 1 else length.max_steps * args.save_steps
        by_epoch = length.epochs * steps_left / max(length.max_steps, 1)
        counts = {"no": 0, "steps": every and steps_left / every, "epoch": by_epoch, "best": bool(steps_left)}
        saves, other_bytes = math.ceil(counts[args.save_strategy]), 0
        if not store_exists and args.offload.disk_path and same_disk(args.offload.disk_path, self.output.path):
            other_bytes = setup.plan.planner.estimate(setup.plan.current, setup.plan.workload).disk_bytes
        if adapters := setup.blueprint.adapters:
            reloaded = sum(layout.entries[name].spec.stored_bytes for name in setup.source.reloaded(layout, adapters))
            other_bytes += setup.export_bytes * args.lora_merge
            self.output.check_space(adapters.size_bytes, layout, saves, reloaded, other_bytes)
        else:
            self.output.check_space(setup.export_bytes, layout, saves, setup.source.verbatim_bytes(layout), other_bytes)

    def save(
        self, loaded: LoadedModel, state: TrainerState, run_state: dict[str, Any], good_step: int, *, resumable: bool
    ) -> None:
        """The newest checkpoint up to `good_step` stays, whatever the limit. See Note [Good checkpoints]."""
        setup, step = self._setup, state.global_step
        if state.best_global_step == step:
            state.best_model_checkpoint = str(self.output.path / f"checkpoint-{step}")

        def fill(folder: Path) -> ExportRecord:
            setup.objective.save(folder)
            return loaded.export(folder, merge=False)

        details = run_state, json.dumps(dataclasses.asdict(state), indent=2), state.best_model_checkpoint, resumable
        path = setup.ranks.on_main(
            lambda: self.output.save(step, loaded.store, fill, self._identity, *details, good_step)
        )
        self._unproven_step = step if setup.args.save_total_limit else None
        logger.info("Saved %s.", path)

    def trust_up_to(self, good_step: int, best: str | None) -> None:
        """Once the newest checkpoint is known to be good, the one before it no longer has to stay."""
        if (step := self._unproven_step) is not None and step <= good_step:
            self._unproven_step = None
            self._setup.ranks.on_main(lambda: self.output.rotate(step, best, None))

    def advice(self, good_step: int) -> str:
        """How to go on after a divergence."""
        path = self._setup.ranks.on_main(lambda: self.output.newest_up_to(good_step))
        if path is None:
            return "no checkpoint is from before that, so check the data and start again with a lower learning_rate"
        return f"check the data, or go on with resume_from_checkpoint={path} and a lower learning_rate"

    def restore_best(self, loaded: LoadedModel, recorded_path: str) -> None:
        # The folder may have moved since, or the run may have been resumed from another folder.
        here = self.output.path / Path(recorded_path).name
        best = here if here.exists() else recorded_path
        logger.info("Loading the best model, from %s.", best)
        self._setup.ranks.on_each_host(lambda: Checkpoint(best).restore_weights(loaded.store))


def _settings_to_keep(setup: Setup) -> dict[str, str]:
    """Those that change what is computed, but need not change the shape of any tensor."""
    settings: dict[str, Any] = {"added_tokens": list(dict.fromkeys(setup.args.added_tokens))}
    settings["teacher"] = setup.teacher and setup.teacher.identity
    settings["teacher_load_in_4bit"] = setup.args.teacher_load_in_4bit
    if adapters := setup.blueprint.adapters:
        settings |= {
            "lora_alpha": adapters.config.lora_alpha,
            "load_in_4bit": setup.args.load_in_4bit,
            "use_rslora": adapters.config.use_rslora,
            "lora_modules_to_save": sorted(saved_modules(setup.blueprint.skeleton)),
            "layout of adapted experts": adapters.expert_layout(),
            "starting adapter": adapters.start and adapters.start.fingerprint,
        }
    return {name: json.dumps(value) for name, value in settings.items() if value}


def _check_adapter_stays(setup: Setup, output_dir: Path) -> None:
    """A resumed run needs its starting adapter again, and a run deletes checkpoints."""
    start = setup.blueprint.adapters and setup.blueprint.adapters.start
    folder = start.folder.resolve() if start else None
    if folder and folder.parent == output_dir.resolve() and folder.name.startswith("checkpoint-"):
        raise UsageError(
            f"adapter_name_or_path is a checkpoint in {output_dir}, which the run could delete: choose another "
            f"output_dir, or remove adapter_name_or_path and set resume_from_checkpoint to continue that run"
        )


def _check_teacher_stays(setup: Setup, output_dir: Path) -> None:
    folder = setup.teacher and setup.teacher.source.folder and setup.teacher.source.folder.resolve()
    if folder and output_dir.resolve() == (folder.parent if folder.name.startswith("checkpoint-") else folder):
        raise UsageError(f"The teacher is in {output_dir}, where the run could replace it: choose another output_dir")


def trainer_state(checkpoint: Checkpoint) -> TrainerState:
    """A later transformers may have added fields to the state, or dropped some."""
    saved = json.loads((checkpoint.path / TRAINER_STATE).read_bytes())
    return TrainerState(**{f.name: saved[f.name] for f in dataclasses.fields(TrainerState) if f.name in saved})
