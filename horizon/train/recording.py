"""What a run records of itself as it starts. horizon/config/record.py has the file's format."""

import json
import logging
import os
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import transformers
from transformers import EarlyStoppingCallback, PreTrainedModel

from horizon.checkpoint import TRAINER_STATE, Checkpoint
from horizon.config.record import RECORD_STEM, Record, checksum, flat_settings, read_record, write_record
from horizon.config.redaction import redacted
from horizon.config.versions import installed
from horizon.config.writing import resolved_settings
from horizon.errors import first_paragraph
from horizon.store.machine import usable_cores
from horizon.train.setup import Setup
from horizon.train.start_line import precision

logger = logging.getLogger(__name__)

_PACKAGES = ("peft", "tokenizers", "datasets", "safetensors", "triton", "torchao")
_MOST_STARTS = 100
"""A job that is often preempted keeps its first start and its latest, so that the file stays a recipe's size."""
_REPLACED_KEYS = {
    "train_dataset": "datasets",
    "eval_dataset": "eval_datasets",
    "reward_funcs": "reward_funcs",
    "teacher_model": "teacher_model_name_or_path",
}


class Recorder:
    """Writes a trainer's record. Of the objects that the trainer was given, it keeps only the names."""

    def __init__(self, setup: Setup, model: Any, **objects: Any) -> None:
        self._setup = setup
        self._model_path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if self._model_path is None:
            objects["model"] = model
            self._model_path = str(model.config.name_or_path) if isinstance(model, PreTrainedModel) else None
        self._objects = {name: _name_of(value) for name, value in objects.items() if value is not None}

    def write(self, restored: Checkpoint | None, callbacks: Iterable[Any]) -> None:
        """On rank 0. The record is a side job, so no failure here ends the run."""
        if not self._setup.ranks.is_main:
            return
        folder = Path(self._setup.args.output_dir)
        try:
            path = write_record(folder, self._record(folder, restored, callbacks))
        except Exception as error:
            logger.warning("The run's recipe could not be recorded in %s: %s", folder, first_paragraph(error))
            return
        if path.stem != RECORD_STEM:
            logger.info("The run's recipe is recorded in %s, since %s.yaml is yours.", path, RECORD_STEM)

    def _record(self, folder: Path, restored: Checkpoint | None, callbacks: Iterable[Any]) -> Record:
        given = _plain(self._settings(callbacks))
        settings, start = redacted(given), redacted(_plain(self._start(restored)))
        now = flat_settings(settings)
        if hidden := [key for key, value in flat_settings(given).items() if value != now[key]]:
            start["redacted"] = hidden
        if not (restored and restored.path.resolve().parent == folder.resolve()):
            # An earlier run's log stays until this run saves its model, and a report must not take it for this run's.
            if (log := folder / TRAINER_STATE).is_file():
                start["earlier_log"] = checksum(log.read_bytes())
            return Record(settings, [start])
        if (earlier := read_record(folder)) is None:
            return Record(settings, [start])
        before = flat_settings(earlier.settings)
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            start["changed"] = {key: {"from": before.get(key), "to": now.get(key)} for key in changed}
        first, *later = [*earlier.starts, start]
        return Record(settings, [first, *later[1 - _MOST_STARTS :]])

    def _settings(self, callbacks: Iterable[Any]) -> dict[str, Any]:
        args = self._setup.args
        unused = {"model_name_or_path", *(key for name, key in _REPLACED_KEYS.items() if name in self._objects)}
        settings: dict[str, Any] = {"model_name_or_path": self._model_path} if self._model_path else {}
        settings |= {key: value for key, value in resolved_settings(args).items() if key not in unused}
        # The text of a recipe's own template is kept in a cache, which another machine does not have.
        if (template := Path(args.chat_template_path or "")).parent.match("horizon/chat-templates"):
            del settings["chat_template_path"]
            settings["chat_template"] = template.read_text(encoding="utf-8")
        for callback in callbacks:
            if isinstance(callback, EarlyStoppingCallback) and args.eval_strategy != "no":
                settings["early_stopping_patience"] = callback.early_stopping_patience
        return settings

    def _start(self, restored: Checkpoint | None) -> dict[str, Any]:
        setup, blueprint, folder = self._setup, self._setup.blueprint, self._setup.source.folder
        versions: dict[str, Any] = {"horizon": installed("horizon-train"), "python": platform.python_version()}
        versions |= {"torch": torch.__version__, "cuda": torch.version.cuda, "transformers": transformers.__version__}
        versions |= {name: found for name in _PACKAGES if (found := installed(name))[:1].isdigit()}
        start = {
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            "step": restored.step if restored else 0,
            "resumed_from": restored and str(restored.path),
            "device": torch.cuda.get_device_name(blueprint.device) if blueprint.on_gpu else "CPU",
            "ranks": setup.ranks.size,
            "host_cores": usable_cores(),
            "precision": precision(blueprint),
            "kernels": "compiled" if setup.plan.planner.fused else "uncompiled",
            "model_commit": folder.name if folder and folder.parent.name == "snapshots" else None,
            "model_fingerprint": setup.source.fingerprint,
            "teacher_fingerprint": setup.teacher and setup.teacher.source.fingerprint,
            "data_fingerprint": setup.data.fingerprint,
            "from_python": self._objects or None,
            "versions": {name: version for name, version in versions.items() if version},
        }
        return {key: value for key, value in start.items() if value is not None}


def _name_of(value: Any) -> str:
    """Not its `repr`, which may hold anything."""
    if isinstance(value, list) and value and all(map(callable, value)):
        return ", ".join(map(_name_of, value))
    return value.__name__ if isinstance(value, type | FunctionType) else type(value).__name__


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Without subclasses, such as numpy's floats and torch's version, which YAML has no form for."""
    return json.loads(json.dumps(values))
