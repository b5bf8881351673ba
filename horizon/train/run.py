"""What happens between the steps of one call of `Trainer.train`: callbacks, logs, evaluations, saves and stopping."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers.trainer_utils import TrainOutput

from horizon.config.arguments import best_metric_name
from horizon.data import Loader, Step
from horizon.errors import HorizonError, LogitsError, first_paragraph
from horizon.optim import Hyperparameters
from horizon.stream.engine import StepResult
from horizon.train.callbacks import Callbacks
from horizon.train.checkpoints import Checkpoints
from horizon.train.divergence import DivergedError, LossWatch
from horizon.train.failures import raise_together, raised_on_all
from horizon.train.learning_rate import LearningRate
from horizon.train.loaded import LoadedModel
from horizon.train.metrics import Metrics
from horizon.train.setup import Setup
from horizon.train.signals import StopRequests
from horizon.train.weight_checks import has_exploded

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
    watch: LossWatch
    stop_requests: StopRequests
    evaluate: Callable[[], dict[str, float]]
    cross_entropy: Callable[[Step], float]

    def __post_init__(self) -> None:
        self.signal: int | None = None
        """The signal that stopped the run, once every rank knows of it."""
        self._state = self.callbacks.state
        self._saved_step, self._saved_resumable = self._state.global_step, True
        self._started_seconds = self._step_started_seconds = time.perf_counter()
        self._first_step, self._last_rate = self._state.global_step, 0.0
        self._position_before_step: dict[str, Any] | None = None
        """Where the loader was before it gave the step that is running, if one is."""
        self._step: Step | None = None
        self._good_rows: Step | None = None
        """The latest step whose loss was good."""
        self._updates = self._count_updates()
        self._may_save = True
        """False while a save runs, and once the best checkpoint's weights have replaced the last step's."""

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """An exception, from whatever cause, should not cost the steps since the last save."""
        try:
            yield
        except DivergedError:
            raise
        except (Exception, SystemExit) as error:
            # Saving takes all ranks, and the others may be anywhere unless they have raised with this one.
            in_step = self.setup.ranks.size == 1 or raised_on_all(error)
            # The failure of a user's function that generates, such as a rollout_func, has the sampler's as its cause.
            bad_logits = any(isinstance(each, LogitsError) for each in (error, error.__cause__))
            if in_step and bad_logits and self._state.global_step:
                raise self._diverged("its logits are not finite, so no token can be drawn") from error
            if in_step and self._may_save and self._count_updates() == self._updates:
                self._save_after(error)
            raise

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
        self._position_before_step, self._updates = None, self._count_updates()
        try:
            self.callbacks.event("on_optimizer_step")
        except (Exception, SystemExit) as error:
            if self.setup.ranks.size == 1 or raised_on_all(error):
                self._count_step(result, applied=applied)  # Its update is under way, so a checkpoint will hold it.
            raise
        self._count_step(result, applied=applied)
        if self.metrics.totals["skips_in_a_row"] >= _MOST_SKIPS_IN_A_ROW:
            self._check_model()
            self._save(resumable=True)
            raise HorizonError(
                f"The gradient was not finite for {_MOST_SKIPS_IN_A_ROW} steps in a row: {self._advice()}"
            )
        self.callbacks.event("on_step_end")
        self._log_evaluate_save()

    def _count_step(self, result: StepResult, *, applied: bool) -> None:
        state, optimizer, watch, objective = self._state, self.loaded.optimizer, self.watch, self.setup.objective
        seconds = time.perf_counter() - self._step_started_seconds
        statistics = objective.step_statistics()
        figures, tokens, flops = self.metrics.add(result, statistics, optimizer.take_spans(), seconds, applied=applied)
        state.global_step, state.epoch = state.global_step + 1, self.loader.epoch
        state.num_input_tokens_seen += tokens
        state.total_flos += flops
        self.learning_rate.move_to(state.global_step)
        self.callbacks.progress(figures["loss"], tokens / seconds, *self.metrics.memory_bytes())
        if not applied:
            logger.warning("Step %d was skipped and changed nothing: its gradient is not finite.", state.global_step)
        assert self._step is not None
        watched = objective.watched_loss(self._step, figures)
        if watched is None and not applied:
            watched = figures["loss"]  # A skipped step is bad, whatever its figures.
        if watched is not None and watch.add(state.global_step, watched, applied=applied):
            logger.warning("The %s has diverged, %s. If it stays there, %s.", watch.name, watch.change, self._advice())
        if watch.good_step == state.global_step - 1:
            self._good_rows = self._step
            self.checkpoints.trust_up_to(watch.good_step, state.best_model_checkpoint)

    def finish(self) -> TrainOutput:
        # A signal that comes later than this is dropped: the run is complete, and its model is about to be saved.
        state, args = self._state, self.setup.args
        if self.signal:
            self._save(resumable=True)
        else:
            if args.load_best_model_at_end and state.best_model_checkpoint:
                self._may_save = False
                self.checkpoints.restore_best(self.loaded, state.best_model_checkpoint)
            self._check_model()
            self._evaluate_held_out_rows()
        self._trust_last_step()
        self.loaded.optimizer.wait()
        loss = self.metrics.totals["loss"] / max(self.metrics.totals["steps"], 1)
        summary = {"train_runtime": time.perf_counter() - self._started_seconds, "train_loss": loss}
        self.callbacks.log(summary)
        self.callbacks.end()
        return TrainOutput(self._state.global_step, loss, summary)

    def _check_model(self) -> None:
        """Raise if it is ruined. Bad rows give bad losses too, but only a ruined model fails on rows that were good."""
        watch, ranks, store = self.watch, self.setup.ranks, self.loaded.store
        ruined = self._state.global_step > 0 and ranks.on_main(lambda: has_exploded(store))
        if watch.in_doubt and not ruined:
            rows = self._good_rows or self._step or self.loader.peek()
            ruined = any(ranks.gather(rows is None)) or rows is None or self._fails_on(rows)
        if ruined:
            symptom = f"its {watch.name} went {watch.change}" if watch.in_doubt else "its weights overflowed"
            raise self._diverged(symptom)

    def _diverged(self, symptom: str) -> DivergedError:
        return DivergedError(f"The run diverged after step {self.watch.good_step} ({symptom}): {self._advice()}")

    def _fails_on(self, step: Step) -> bool:
        prompts = self.setup.objective.watched_prompts(step)
        return self.watch.ruined(self.cross_entropy(prompts or step), of_prompts=prompts is not None)

    def _advice(self) -> str:
        return self.checkpoints.advice(self.watch.good_step)

    def _trust_last_step(self) -> None:
        """No later loss will judge its weights, so they count as good unless there is a reason for doubt."""
        if not self.watch.in_doubt:
            self.checkpoints.trust_up_to(self._state.global_step, self._state.best_model_checkpoint)

    def _evaluate_held_out_rows(self) -> None:
        """`eval_split` takes rows from training, so they are evaluated even if no `eval_strategy` asked for it."""
        args, state = self.setup.args, self._state
        steps = [entry["step"] for entry in state.log_history if "eval_loss" in entry]
        due = state.global_step not in steps if args.eval_strategy == "no" else not steps
        if args.eval_split and self.setup.data.eval is not None and self.setup.ranks.gather(due)[0]:
            self.evaluate()

    def _count_updates(self) -> int:
        """If this has changed since the last step ended, the store holds part of another."""
        return sum(self.loaded.model.store.steps.values())

    def _goes_on(self) -> bool:
        """A signal to any rank stops all. A callback on rank 0 may have changed the last step."""
        state = self._state
        signals, last_steps = zip(*self.setup.ranks.gather((self.stop_requests.signal, state.max_steps)), strict=True)
        self.signal, state.max_steps = next(filter(None, signals), None), last_steps[0]
        return state.global_step < state.max_steps and not (self.callbacks.control.should_training_stop or self.signal)

    def _next_step(self) -> Step:
        self._position_before_step, failure = self.loader.state_dict(), None
        try:
            self._step = self.loader.next_step()
        except Exception as error:  # A stream's bad row or lost connection can come after days of training.
            failure = error
        raise_together(self.setup.ranks, failure, "could not read its rows")
        assert self._step is not None
        return self._step

    def _log_evaluate_save(self) -> None:
        if self.callbacks.control.should_evaluate and not self._goes_on() and self.signal:
            # Evaluation may outlast the time that a scheduler allows. If it does not, its result is saved too.
            self._save(resumable=True)
            self._saved_resumable = False
        self._log_and_evaluate()
        if self.callbacks.control.should_save:
            self._save()
            self.callbacks.event("on_save")

    def _log_and_evaluate(self) -> None:
        callbacks, state, args = self.callbacks, self._state, self.setup.args
        if callbacks.control.should_log and self.metrics.sums:
            seen = {"num_input_tokens_seen": state.num_input_tokens_seen}
            line = self.metrics.take(self._last_rate) | self.setup.plan.predictions() | seen
            callbacks.log(line, self.setup.objective.step_samples())
        if callbacks.control.should_evaluate:
            sign = -1 if args.greater_is_better else 1
            value = self.evaluate().get(best_metric_name(args) or "", math.nan)
            if sign * value < (math.inf if state.best_metric is None else sign * state.best_metric):
                state.best_metric, state.best_global_step = value, state.global_step
                # Even between the usual saves, or the best model would be one that no checkpoint holds.
                callbacks.control.should_save |= args.save_strategy != "no"

    def _save(self, *, resumable: bool = False) -> None:
        """A `resumable` checkpoint holds the optimizer state, whatever `save_only_model` says."""
        state, resumable = self._state, resumable or bool(self.signal) or not self.setup.args.save_only_model
        saved = state.global_step == self._saved_step and (self._saved_resumable or not resumable)
        if not saved or state.best_global_step == state.global_step:
            position = self._position_before_step or self.loader.state_dict()
            run_state = {"data": position, "planner": self.setup.plan.record()}
            run_state |= self.metrics.record() | self.watch.record()
            self._may_save = False
            self.checkpoints.save(self.loaded, state, run_state, self.watch.good_step, resumable=resumable)
            self._saved_step, self._saved_resumable, self._may_save = state.global_step, resumable, True

    def _save_after(self, failure: BaseException) -> None:
        try:
            self.loaded.optimizer.wait()  # It raises if the failure was the update's own.
            self._save(resumable=True)
            # An update in backward refuses a gradient that is not finite, before the watch has seen its loss.
            if not (self._position_before_step and isinstance(failure, HorizonError)):
                self._trust_last_step()
        except Exception as error:  # The first failure is the one to raise.
            logger.warning("No checkpoint could be saved after the failure: %s", first_paragraph(error))
