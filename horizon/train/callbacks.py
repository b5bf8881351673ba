"""Runs transformers' callbacks and reporting integrations for Horizon's step loop."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.integrations import integration_utils
from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    EarlyStoppingCallback,
    ExportableState,
    TrainerControl,
    TrainerState,
)

from horizon.config import TrainingArguments
from horizon.config.schema import shown
from horizon.dp import Ranks
from horizon.errors import UsageError, first_paragraph
from horizon.train.callback_arguments import CallbackArguments
from horizon.train.console import Display, show_metrics, show_samples
from horizon.train.failures import describe, raise_if_any

logger = logging.getLogger(__name__)

_REQUESTS = "should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log"

# With these variables set, an integration would upload the model that callbacks get, which is the weightless skeleton.
_MODEL_UPLOADS = {
    "wandb": ("WANDB_LOG_MODEL", ("END", "CHECKPOINT")),
    "dvclive": ("HF_DVCLIVE_LOG_MODEL", ("1", "ON", "YES", "TRUE")),
}


def check_report_to(args: TrainingArguments) -> list[type]:
    """The callback classes that `report_to` names. Raises UsageError if one cannot run."""
    if not args.report_to:
        return []
    known = integration_utils.INTEGRATION_TO_CALLBACK
    installed = integration_utils.get_available_reporting_integrations()
    names = list(installed) if args.report_to == ["all"] else list(dict.fromkeys(args.report_to))
    if integration_utils.is_flytekit_available():
        installed.append("flyte")
    for name in names:
        if name not in known:
            raise UsageError(f"report_to cannot be {shown(name)}: expected none, all or any of {', '.join(known)}.")
        if name not in installed:
            raise UsageError(f"report_to names {name}, which is not installed. Install it, or set report_to: none.")
        variable, values = _MODEL_UPLOADS.get(name, ("", ()))
        if os.environ.get(variable, "").upper() in values:
            raise UsageError(f"{variable} needs transformers' own Trainer. Unset it, and upload output_dir afterwards.")
    return [known[name] for name in names]


def _make_optional(integration: Any) -> Any:
    """Once a run has begun, an integration that fails draws one warning for each event, and training goes on."""
    failed: set[str] = set()

    def call(event: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception as error:
            if event not in failed:
                name, cause = type(integration).__name__, f"{type(error).__name__}: {first_paragraph(error)}"
                logger.warning("report_to: %s failed in %s (%s). Training goes on.", name, event, cause)
            failed.add(event)
            return None

    for event in dir(integration):
        if event.startswith("on_") and event not in ("on_init_end", "on_train_begin"):
            setattr(integration, event, functools.partial(call, event, getattr(integration, event)))
    return integration


class Callbacks:
    """A run's callbacks, `TrainerState` and progress display.

    The training loop advances `state`, announces events, and reads in `control` what the callbacks ask for.
    """

    def __init__(
        self, args: TrainingArguments, model: Any, processing_class: Any, callbacks: Iterable[Any] | None, ranks: Ranks
    ) -> None:
        self._args, self._ranks = CallbackArguments(args, ranks), ranks
        self._display: Display | None = None
        self._outer_error: BaseException | None = None
        self.state = TrainerState()
        self.control = TrainerControl()
        self._set_rank_flags()
        leads = self.state.is_world_process_zero
        integrations = [_make_optional(kind()) for kind in check_report_to(args)] if leads else []
        all_callbacks = [DefaultFlowCallback, *integrations, *(callbacks or ())]
        # Schedules and callbacks want an optimizer to read the learning rate from. This one never takes a step.
        stand_in = torch.optim.SGD([torch.zeros(())], lr=args.learning_rate)
        self.handler = CallbackHandler(all_callbacks, model, processing_class, stand_in, None)
        if not leads:
            # Only rank 0 decides when to log, evaluate and save. Otherwise the other ranks would request again
            # what a callback that runs on rank 0 alone has cancelled.
            self.handler.remove_callback(DefaultFlowCallback)
        self.event("on_init_end")

    def update_args(self, args: TrainingArguments) -> None:
        self._args.update(args)

    def begin(self, max_steps: int, epochs: int, state: TrainerState | None = None) -> None:
        """Start a run afresh, or go on from a checkpoint's `state`."""
        self.state = TrainerState() if state is None else state
        self.control = TrainerControl()
        self._set_rank_flags()
        self.state.max_steps, self.state.num_train_epochs = max_steps, epochs
        self.state.train_batch_size = self._args.per_device_train_batch_size
        self.state.compute_steps(self._args, max_steps)
        self._restore_callbacks()
        self._outer_error = sys.exception()
        self.event("on_train_begin")
        # A resubmitted job that had stopped early must not train on. This holds for early stopping alone: other
        # callbacks, such as a time limit, stop a run so that it can be resumed.
        stoppers = [each for each in self.handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        stopped = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
        if state is not None:
            self.control.should_training_stop |= any(self._ranks.gather(stopped))
        plain = bool(self._args.disable_tqdm) or not self.state.is_world_process_zero
        self._display = Display(self.state.global_step, max_steps, plain=plain)

    def event(self, name: str, **kwargs: Any) -> None:
        """Call one method of every callback, such as `on_step_end`."""
        before = [bool(getattr(self.control, request)) for request in _REQUESTS]
        failure = None
        try:
            self.control = getattr(self.handler, name)(self._args, self.state, self.control, **kwargs)
        except Exception as error:
            failure = error
        # What a callback changes on one rank holds for all, and so does its failure.
        requests = [bool(getattr(self.control, request)) for request in _REQUESTS]
        after, causes = zip(*self._ranks.gather((requests, describe(failure))), strict=True)
        raise_if_any(failure, causes)
        for request, old, *new in zip(_REQUESTS, before, *after, strict=True):
            setattr(self.control, request, all(new) if old else any(new))
        # A checkpoint may follow any of these events, and must hold the callbacks' latest state.
        if name in ("on_step_end", "on_epoch_end", "on_evaluate"):
            self.state.stateful_callbacks = TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks

    def log(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """`samples` go to the history and the console alone, since integrations take only numbers."""
        logs = self._record(metrics)
        if samples:
            self.state.log_history[-1]["samples"] = list(samples)
            show_samples(samples)
        self.event("on_log", logs=logs)

    def log_on_this_rank(self, metrics: Mapping[str, Any]) -> None:
        """For a user's own lines, which may come from a callback or from one rank alone."""
        due = self.control.should_log  # The handler clears it, which would cost the step its own line.
        self.control = self.handler.on_log(self._args, self.state, self.control, logs=self._record(metrics))
        self.control.should_log |= due

    def progress(self, loss: float, tokens_per_second: float, host_bytes: int, gpu_bytes: int) -> None:
        """Count one finished step. Call it before logging that step."""
        assert self._display is not None, "progress() comes between begin() and end()"
        step = self._display.step + 1
        will_log = (step == 1 and self._args.logging_first_step) or (
            self._args.logging_strategy == "steps" and step % self.state.logging_steps == 0
        )
        self._display.advance(loss, tokens_per_second, host_bytes, gpu_bytes, will_log)

    def end(self) -> None:
        """Close the display and announce `on_train_end`. Safe in a `finally`, and without `begin`."""
        if self._display is None:
            return
        display, self._display = self._display, None
        display.close()
        # As in transformers, a run that failed is not announced as finished.
        if sys.exception() is self._outer_error:
            self.event("on_train_end")

    def _record(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        # Checkpoints hold the history as JSON, which takes no tensors or NumPy numbers.
        logs = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        if self._display is None:
            show_metrics(self.state.global_step, self.state.max_steps, logs)
        else:
            self._display.show(self.state.global_step, logs)
        return logs

    def _set_rank_flags(self) -> None:
        self.state.is_world_process_zero = self._args.process_index == 0
        self.state.is_local_process_zero = self._args.local_process_index == 0

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.handler.callbacks if isinstance(callback, ExportableState)]

    def _restore_callbacks(self) -> None:
        """Restore the callbacks' counters, but not their arguments, so that early stopping comes at the same step."""
        for name, saved in self.state.stateful_callbacks.items():
            callbacks = [callback for callback in self._stateful() if type(callback).__name__ == name]
            for callback, entry in zip(callbacks, saved if isinstance(saved, list) else [saved], strict=False):
                for attribute, value in entry["attributes"].items():
                    setattr(callback, attribute, value)
