"""What happens between the steps of one call of `Trainer.train`: callbacks, logs, evaluations, saves and stopping."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from transformers.trainer_utils import TrainOutput

from horizon.data import Loader, Step
from horizon.errors import HorizonError
from horizon.optim import Hyperparameters
from horizon.stream.engine import StepResult
from horizon.train.callbacks import Callbacks
from horizon.train.checkpoints import Checkpoints
from horizon.train.learning_rate import LearningRate
from horizon.train.loaded import LoadedModel
from horizon.train.metrics import Metrics
from horizon.train.setup import Setup
from horizon.train.signals import StopRequests

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 5


@dataclass
class Run:
    """The progress of one run. It hands the loop each step, and takes back its result."""

    setup: Setup
    loaded: LoadedModel
    loader: Loader
    learning_rate: LearningRate
    checkpoints: Checkpoints
    callbacks: Callbacks
    metrics: Metrics
    stop_requests: StopRequests
    evaluate: Callable[[], dict[str, float]]

    def __post_init__(self) -> None:
        self.signal: int | None = None
        """The signal that stopped the run, once every rank knows of it."""
        self._state = self.callbacks.state
        self._saved_step, self._saved_resumable = self._state.global_step, True
        self._started_seconds = self._step_started_seconds = time.perf_counter()
        self._first_step, self._last_rate = self._state.global_step, 0.0

    def steps(self) -> Iterator[Step]:
        """Each step's rows, for all ranks together, with the callbacks' events for steps and epochs around them."""
        callbacks, in_epoch = self.callbacks, False
        self.learning_rate.move_to(self._state.global_step)
        if self.setup.args.eval_on_start and not self._state.global_step:
            self.evaluate()
        while self._goes_on():
            self._step_started_seconds = time.perf_counter()
            if not in_epoch:
                callbacks.event("on_epoch_begin")
            callbacks.event("on_step_begin")
            yield (step := self._next_step())
            while callbacks.control.should_epoch_stop and not step.ends_epoch:
                step = self.loader.next_step()
            in_epoch = not step.ends_epoch and not callbacks.control.should_training_stop
            if not in_epoch:
                callbacks.event("on_epoch_end")
                self._log_evaluate_save()

    def peek(self, running: Step) -> Step | None:
        """The step after this one in its epoch. Callbacks may change the data before the next epoch."""
        last = running.ends_epoch or self._state.global_step + 1 >= self._state.max_steps
        return None if last else self.loader.peek()

    @property
    def dropout_seed(self) -> tuple[int, int]:
        return self.setup.args.seed, self._state.global_step

    def hyperparameters(self) -> Hyperparameters:
        """Rank 0's, since a callback may have changed them there alone."""
        args, self._last_rate = self.setup.args, self.learning_rate.value
        adam = args.adam_beta1, args.adam_beta2, args.adam_epsilon
        return self.setup.ranks.gather(Hyperparameters(self._last_rate, *adam, args.weight_decay, args.max_grad_norm))[
            0
        ]

    def end_step(self, result: StepResult, *, applied: bool) -> None:
        """A step is not `applied` if its gradient was not finite."""
        state, optimizer = self._state, self.loaded.optimizer
        if self.setup.args.offload.synchronous:
            optimizer.wait()
        if state.global_step == self._first_step and self.setup.blueprint.on_gpu:
            gc.collect()
            gc.freeze()  # See Note [Frozen garbage].
        self.callbacks.event("on_optimizer_step")
        seconds = time.perf_counter() - self._step_started_seconds
        loss, tokens, flops = self.metrics.add(result, optimizer.take_spans(), seconds, applied=applied)
        state.global_step, state.epoch = state.global_step + 1, self.loader.epoch
        state.num_input_tokens_seen += tokens
        state.total_flos += flops
        self.learning_rate.move_to(state.global_step)
        self.callbacks.progress(loss, tokens / seconds, *self.metrics.memory_bytes())
        if not applied:
            logger.warning("Step %d was skipped and changed nothing: its gradient is not finite.", state.global_step)
        if self.metrics.totals["skips_in_a_row"] >= _MOST_SKIPS_IN_A_ROW:
            raise HorizonError(
                f"The gradient was not finite for {_MOST_SKIPS_IN_A_ROW} steps in a row: check the data, "
                "or resume from a checkpoint with a lower learning_rate"
            )
        self.callbacks.event("on_step_end")
        self._log_evaluate_save()

    def finish(self) -> TrainOutput:
        # A signal that comes later than this is dropped: the run is complete, and its model is about to be saved.
        if self.signal:
            self._save(resumable=True)
        elif self.setup.args.load_best_model_at_end and self._state.best_model_checkpoint:
            self.checkpoints.restore_best(self.loaded, self._state.best_model_checkpoint)
        self.loaded.optimizer.wait()
        loss = self.metrics.totals["loss"] / max(self.metrics.totals["steps"], 1)
        summary = {"train_runtime": time.perf_counter() - self._started_seconds, "train_loss": loss}
        self.callbacks.log(summary)
        return TrainOutput(self._state.global_step, loss, summary)

    def _goes_on(self) -> bool:
        """A signal to any rank stops all. A callback on rank 0 may have changed the last step."""
        state = self._state
        signals, last_steps = zip(*self.setup.ranks.gather((self.stop_requests.signal, state.max_steps)), strict=True)
        self.signal, state.max_steps = next(filter(None, signals), None), last_steps[0]
        return state.global_step < state.max_steps and not (self.callbacks.control.should_training_stop or self.signal)

    def _next_step(self) -> Step:
        position, failure = self.loader.state_dict(), None
        try:
            step = self.loader.next_step()
        except (HorizonError, OSError) as error:
            failure = error
        if not any(failures := self.setup.ranks.gather(failure and repr(failure))):
            return step
        # A stream's bad row or lost connection can come after days of training.
        self.loader.load_state_dict(position)
        self._save(resumable=True)
        rank = next(rank for rank, cause in enumerate(failures) if cause)
        raise failure or HorizonError(f"Rank {rank} could not read its rows: {failures[rank]}")

    def _log_evaluate_save(self) -> None:
        if self.callbacks.control.should_evaluate and not self._goes_on() and self.signal:
            # Evaluation may outlast the time that a scheduler allows. If it does not, its result is saved too.
            self._save(resumable=True)
            self._saved_resumable = False
        try:
            self._log_and_evaluate()
        except Exception:
            # A logger's lost connection should not cost the steps since the last save. Ranks may be out of step here.
            if self.setup.ranks.size == 1:
                self._save(resumable=True)
            raise
        if self.callbacks.control.should_save:
            self._save()
            self.callbacks.event("on_save")

    def _log_and_evaluate(self) -> None:
        callbacks, state, args = self.callbacks, self._state, self.setup.args
        if callbacks.control.should_log and self.metrics.sums:
            seen = {"num_input_tokens_seen": state.num_input_tokens_seen}
            callbacks.log(self.metrics.take(self._last_rate) | self.setup.plan.predictions() | seen)
        if callbacks.control.should_evaluate:
            loss = self.evaluate()["eval_loss"]
            if args.metric_for_best_model and loss < (math.inf if state.best_metric is None else state.best_metric):
                state.best_metric, state.best_global_step = loss, state.global_step
                # Even between the usual saves, or the best model would be one that no checkpoint holds.
                callbacks.control.should_save |= args.save_strategy != "no"

    def _save(self, *, resumable: bool = False) -> None:
        """A `resumable` checkpoint holds the optimizer state, whatever `save_only_model` says."""
        state, resumable = self._state, resumable or bool(self.signal) or not self.setup.args.save_only_model
        saved = state.global_step == self._saved_step and (self._saved_resumable or not resumable)
        if not saved or state.best_global_step == state.global_step:
            run_state = {"data": self.loader.state_dict(), "planner": self.setup.plan.record(), **self.metrics.record()}
            self.checkpoints.save(self.loaded, state, run_state, resumable=resumable)
            self._saved_step, self._saved_resumable = state.global_step, resumable
