"""Horizon's arguments in the form that transformers' callbacks expect."""

import dataclasses
import os
from typing import Any

import torch
import transformers
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType
from transformers.training_args import ParallelMode

from horizon.config import TrainingArguments
from horizon.dp import Ranks


class CallbackArguments(transformers.TrainingArguments):
    """The `args` that callbacks get: a copy of Horizon's settings, with transformers' defaults for all others."""

    # The base class derives these from accelerate's process-wide state, which Horizon does not set up.
    process_index = local_process_index = 0
    world_size = 1
    parallel_mode = ParallelMode.NOT_PARALLEL

    def __init__(self, args: TrainingArguments, ranks: Ranks) -> None:
        if ranks.size > 1:
            self.process_index, self.local_process_index, self.world_size = ranks.rank, ranks.local_rank, ranks.size
            self.parallel_mode = ParallelMode.DISTRIBUTED
        for field in dataclasses.fields(transformers.TrainingArguments):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            setattr(self, field.name, default)
        self._settings: dict[str, Any] = {}
        self.update(args)
        self.logging_dir = os.environ.get("TENSORBOARD_LOGGING_DIR")
        self._n_gpu = int(torch.cuda.is_available() and not args.use_cpu)

    def update(self, args: TrainingArguments) -> None:
        """Take over the settings that have changed in `args`. What a callback has set here stays otherwise."""
        old, self._settings = self._settings, args.model_dump(mode="json")
        self.__dict__.update({key: value for key, value in args if key not in old or old[key] != self._settings[key]})
        self.eval_strategy = IntervalStrategy(vars(self)["eval_strategy"])
        self.logging_strategy = IntervalStrategy(vars(self)["logging_strategy"])
        self.save_strategy = SaveStrategy(vars(self)["save_strategy"])
        self.lr_scheduler_type = SchedulerType(vars(self)["lr_scheduler_type"])
        self.do_train, self.do_eval = True, self.eval_strategy != "no"

    @property
    def n_gpu(self) -> int:
        return self._n_gpu

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self._n_gpu else "cpu")

    def to_dict(self) -> dict[str, Any]:
        """What integrations record of the run: only the settings that Horizon acts on."""
        return dict(self._settings)
