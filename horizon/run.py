"""One call of `Trainer.train`: the step loop, with its logging, evaluation and checkpoints."""

import dataclasses
import json
import logging
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from transformers import TrainerState, get_scheduler
from transformers.trainer_utils import TrainOutput

from horizon.blueprint import Blueprint
from horizon.checkpoint import TRAINER_STATE, Checkpoint, OutputDir, Resume
from horizon.data import Data, Loader, Step
from horizon.dp import Ranks
from horizon.errors import HorizonError, UsageError
from horizon.monitor import Monitor, StopRequests
from horizon.monitor.tally import Tally
from horizon.monitor.trace import Trace
from horizon.optim import Hyperparameters
from horizon.stepper import Stepper, StepReport
from horizon.weights import Weights

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 5


class Run:
    def __init__(
        self,
        blueprint: Blueprint,
        data: Data,
        stepper: Stepper,
        weights: Weights,
        monitor: Monitor,
        ranks: Ranks,
        evaluate: Callable[[], dict[str, float]],
    ) -> None:
        assert data.train is not None
        self._args, self._device, self._data, self._ranks = blueprint.args, blueprint.device, data, ranks
        self._stepper, self._weights, self._monitor, self._evaluate = stepper, weights, monitor, evaluate
        self._optimizer = monitor.handler.optimizer
        self._loader = Loader(data.train, self._args, ranks.size)
        self._output = OutputDir(self._args)
        self._signal: int | None = None
        """The signal that stopped the run, once every rank knows of it."""

    def train(self, resume: Resume, source_folder: Path | None) -> tuple[TrainOutput, int | None]:
        """Also gives the number of the signal that stopped the run, if one did."""
        self._ranks.on_main(lambda: self._output.claim(resume, source_folder))
        try:
            self._stepper.freeze()
            self._begin(resume)
            with StopRequests() as self._stop:
                return self._loop(), self._signal
        finally:
            self._stepper.thaw()
            self._monitor.end()
            self._output.release()

    def _begin(self, resume: Resume) -> None:
        args, per_epoch = self._args, self._loader.steps_per_epoch
        max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * (per_epoch or 0))
        epochs = math.ceil(max_steps / per_epoch) if per_epoch else 1
        ranks = self._ranks
        self._identity = self._weights.identity()
        step_shape = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if not ranks.all_equal((self._data.fingerprint, self._loader.state_dict(), args.seed, max_steps, step_shape)):
            raise UsageError(
                "The ranks have different data or settings: give each the whole data set, and the same seed and sizes"
            )
        checkpoint = self._output.find(resume, self._identity)
        self._check_same_checkpoint(checkpoint)
        self._start_schedule(max_steps)
        if resume and not checkpoint and self._weights.trained:
            # Starting afresh means from the source, not from what a failed attempt left in the store.
            self._weights.discard()
        if not checkpoint or checkpoint.step < max_steps:
            saves = self._saves_expected(max_steps - (checkpoint.step if checkpoint else 0), max_steps, epochs)
            ranks.on_main(lambda: self._weights.check_space(self._output, saves))
        self._tally = Tally(self._device, None, ranks.size)
        self._trace = Trace(args.trace_path) if args.trace_path and ranks.is_main else None
        self._totals = {"loss": 0.0, "steps": 0, "skips_in_a_row": 0}
        if checkpoint and self._stepper.reference:
            self._stepper.reference.load(checkpoint.path)
        recorded = checkpoint.run_state["planner"] if checkpoint else None
        self._stepper.choose_kernels(max_steps, recorded)
        if recorded:
            self._stepper.adopt(recorded)
        with self._stepper.compiling():
            # Before restoring, so that evaluation pairs which the checkpoint has not met still get the original model.
            self._weights.complete_reference(self._data.train, self._data.eval)
            self._weights.trained = True
            state = self._restore(checkpoint) if checkpoint else None
            self._weights.load()
        ranks.on_main(self._output.discard_overwritten)
        self._monitor.begin(max_steps, epochs, state)
        self._set_learning_rate()

    def _start_schedule(self, max_steps: int) -> None:
        args, warmup_steps = self._args, self._args.get_warmup_steps(max_steps)
        self._optimizer.param_groups[0].update(lr=args.learning_rate, initial_lr=args.learning_rate)
        self._optimizer.defaults["lr"] = args.learning_rate
        try:
            self._scheduler = self._monitor.handler.lr_scheduler = get_scheduler(
                args.lr_scheduler_type, self._optimizer, warmup_steps, max_steps, args.lr_scheduler_kwargs
            )
            for step in (warmup_steps, max_steps):
                self._scheduler.lr_lambdas[0](step)
        except ZeroDivisionError:
            raise UsageError(
                f"The {args.lr_scheduler_type} schedule is undefined for {max_steps} steps with {warmup_steps} of "
                "warm-up: change warmup_steps or lr_scheduler_kwargs"
            ) from None

    def _saves_expected(self, steps_left: int, max_steps: int, epochs: int) -> int:
        args = self._args
        if not steps_left:
            return 0
        if args.save_strategy == "steps":
            return math.ceil(steps_left / (args.save_steps if args.save_steps >= 1 else max_steps * args.save_steps))
        return {"no": 0, "epoch": math.ceil(epochs * steps_left / max_steps), "best": 1}[args.save_strategy]

    def _restore(self, checkpoint: Checkpoint) -> TrainerState:
        # Refuses changed ordering before the long read. A damaged checkpoint gives way to an older one during it.
        self._loader.load_state_dict(checkpoint.run_state["data"])
        found, checkpoint = checkpoint, self._weights.restore(checkpoint)
        self._check_same_checkpoint(checkpoint)
        run_state = checkpoint.run_state
        self._loader.load_state_dict(run_state["data"])
        if checkpoint is not found:
            self._stepper.finish_compiling()
            self._stepper.adopt(run_state["planner"])
        self._tally, self._totals = (
            Tally(self._device, run_state["tally"], self._ranks.size),
            run_state["totals"],
        )
        logger.info("Resuming from %s.", checkpoint.path)
        # A later transformers may have added fields to the state, or dropped some.
        saved = json.loads((checkpoint.path / TRAINER_STATE).read_bytes())
        return TrainerState(**{f.name: saved[f.name] for f in dataclasses.fields(TrainerState) if f.name in saved})

    def _check_same_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        if not self._ranks.all_equal(checkpoint and checkpoint.step):
            raise UsageError("The hosts find different checkpoints: put output_dir on a file system that all share")

    def _goes_on(self) -> bool:
        """A signal to any rank stops all. A callback on rank 0 may have changed the last step."""
        state = self._monitor.state
        signals, last_steps = zip(*self._ranks.gather((self._stop.signal, state.max_steps)), strict=True)
        self._signal, state.max_steps = next(filter(None, signals), None), last_steps[0]
        return (
            state.global_step < state.max_steps and not self._monitor.control.should_training_stop and not self._signal
        )

    def _set_learning_rate(self) -> None:
        """The schedule is a function of the step alone, so it has no state to save."""
        self._scheduler.last_epoch = self._monitor.state.global_step - 1
        with warnings.catch_warnings(action="ignore"):  # about an optimizer that has not stepped
            self._scheduler.step()

    def _loop(self) -> TrainOutput:
        args, monitor, state = self._args, self._monitor, self._monitor.state
        started, in_epoch = time.perf_counter(), False
        self._saved_step, self._saved_whole = state.global_step, True
        if args.eval_on_start and not state.global_step:
            self._evaluate()
        while self._goes_on():
            step_started = time.perf_counter()
            if not in_epoch:
                monitor.event("on_epoch_begin")
            monitor.event("on_step_begin")
            step, learning_rate = self._next_step(), self._optimizer.param_groups[0]["lr"]
            betas = args.adam_beta1, args.adam_beta2
            settings = Hyperparameters(learning_rate, *betas, args.adam_epsilon, args.weight_decay, args.max_grad_norm)
            # Rank 0's, since a callback may have changed them there alone.
            report = self._stepper.train(step, state.global_step, self._ranks.gather(settings)[0], self._upcoming_step)
            monitor.event("on_optimizer_step")
            self._count(report, time.perf_counter() - step_started)
            monitor.event("on_step_end")
            self._log_evaluate_save(report, learning_rate)
            while monitor.control.should_epoch_stop and not step.ends_epoch:
                step = self._loader.next_step()
            in_epoch = not step.ends_epoch and not monitor.control.should_training_stop
            if not in_epoch:
                monitor.event("on_epoch_end")
                self._log_evaluate_save(report, learning_rate)
        # A signal that comes later than this is dropped: the run is complete, and its model is about to be saved.
        if self._signal:
            self._save(whole=True)
        elif args.load_best_model_at_end and state.best_model_checkpoint:
            # The folder may have moved since, or the run may have been resumed from another folder.
            here = self._output.path / Path(state.best_model_checkpoint).name
            best = here if here.exists() else state.best_model_checkpoint
            logger.info("Loading the best model, from %s.", best)
            self._ranks.on_each_host(lambda: Checkpoint(best).restore_weights(self._weights.store))
        self._stepper.runtime.updates.wait()
        loss = self._totals["loss"] / max(self._totals["steps"], 1)
        metrics = {"train_runtime": time.perf_counter() - started, "train_loss": loss}
        monitor.log(metrics)
        return TrainOutput(state.global_step, loss, metrics)

    def _upcoming_step(self) -> Step | None:
        state = self._monitor.state
        return self._loader.peek() if state.global_step + 1 < state.max_steps else None

    def _next_step(self) -> Step:
        position, failure = self._loader.state_dict(), None
        try:
            step = self._loader.next_step()
        except (HorizonError, OSError) as error:
            failure = error
        if not any(failures := self._ranks.gather(failure and repr(failure))):
            return step
        # A stream's bad row or lost connection can come after days of training.
        self._loader.load_state_dict(position)
        self._save(whole=True)
        rank = next(rank for rank, cause in enumerate(failures) if cause)
        raise failure or HorizonError(f"Rank {rank} could not read its rows: {failures[rank]}")

    def _count(self, report: StepReport, seconds: float) -> None:
        state, totals = self._monitor.state, self._totals
        state.global_step += 1
        state.epoch = self._loader.epoch
        state.num_input_tokens_seen += report.tokens
        state.total_flos += report.flops
        self._set_learning_rate()
        self._tally.add(report, seconds)
        if self._trace:
            self._trace.add(report.spans)
        self._monitor.progress(report.loss, report.tokens / seconds, *self._tally.memory_bytes())
        if report.applied:
            totals.update(loss=totals["loss"] + report.loss, steps=totals["steps"] + 1, skips_in_a_row=0)
            return
        totals["skips_in_a_row"] += 1
        logger.warning("Step %d was skipped and changed nothing: its gradient is not finite.", state.global_step)
        if totals["skips_in_a_row"] >= _MOST_SKIPS_IN_A_ROW:
            raise HorizonError(
                f"The gradient was not finite for {_MOST_SKIPS_IN_A_ROW} steps in a row: check the data, "
                "or resume from a checkpoint with a lower learning_rate"
            )

    def _log_evaluate_save(self, report: StepReport, learning_rate: float) -> None:
        monitor = self._monitor
        if monitor.control.should_evaluate and not self._goes_on() and self._signal:
            # Evaluation may outlast the time that a scheduler allows. If it does not, its result is saved too.
            self._save(whole=True)
            self._saved_whole = False
        try:
            self._log_and_evaluate(report, learning_rate)
        except Exception:
            # A logger's lost connection should not cost the steps since the last save. Ranks may be out of step here.
            if self._ranks.size == 1:
                self._save(whole=True)
            raise
        if monitor.control.should_save:
            self._save()
            monitor.event("on_save")

    def _log_and_evaluate(self, report: StepReport, learning_rate: float) -> None:
        monitor, state = self._monitor, self._monitor.state
        if monitor.control.should_log and self._tally.sums:
            means = self._tally.take()
            latest = {"loss": means["loss"], "grad_norm": report.gradient_norm, "learning_rate": learning_rate}
            monitor.log(
                {
                    **latest,
                    **means,
                    **self._stepper.predictions(),
                    "num_input_tokens_seen": state.num_input_tokens_seen,
                }
            )
        if monitor.control.should_evaluate:
            loss = self._evaluate()["eval_loss"]
            if self._args.metric_for_best_model and loss < (
                math.inf if state.best_metric is None else state.best_metric
            ):
                state.best_metric, state.best_global_step = loss, state.global_step
                # Even between the usual saves, or the best model would be one that no checkpoint holds.
                monitor.control.should_save |= self._args.save_strategy != "no"

    def _save(self, whole: bool = False) -> None:
        """A `whole` checkpoint can be resumed, whatever `save_only_model` says."""
        state = self._monitor.state
        whole = whole or bool(self._signal) or not self._args.save_only_model
        saved = state.global_step == self._saved_step and (self._saved_whole or not whole)
        if saved and state.best_global_step != state.global_step:
            return
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._output.path / f"checkpoint-{state.global_step}")
        run_state = {
            "data": self._loader.state_dict(),
            "planner": self._stepper.record(),
            "tally": self._tally.sums,
            "totals": self._totals,
        }
        state_json = json.dumps(dataclasses.asdict(state), indent=2)
        path = self._ranks.on_main(
            lambda: self._output.save(
                state.global_step,
                self._weights.store,
                self._weights.fill_checkpoint,
                self._identity,
                run_state,
                state_json,
                state.best_model_checkpoint,
                whole,
            )
        )
        self._saved_step, self._saved_whole = state.global_step, whole
        logger.info("Saved %s.", path)
