"""The public trainer. It builds the model, the optimizer and the objective, and runs the loop.

Note [Frozen garbage]
A full garbage collection walks all that torch, transformers and the compiler have made. That slows the compiler, and
leaves the GPU idle for most of a second. So a GPU run freezes those objects, at its start and after its first step.
"""

import functools
import gc
import itertools
import logging
import os
import signal
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, TrainerState
from transformers.trainer_utils import TrainOutput

from horizon.checkpoint import Checkpoint, OutputDir, Resume
from horizon.checkpoint.source import Source
from horizon.checkpoint.teacher import teacher_source
from horizon.config import TrainingArguments
from horizon.config.arguments import documents_per_row, hub_settings, settle_intervals
from horizon.data import Loader, Row, prepare, training_loader
from horizon.dp import join
from horizon.errors import UsageError
from horizon.generate import Reply, Sampling
from horizon.generate.limits import check_request
from horizon.generate.sampling import seed_of
from horizon.generate.text import is_chat, listed_prompts
from horizon.model.blueprint import Blueprint
from horizon.objectives import ComputeLoss, RolloutFunction, objective_for
from horizon.train import evaluation, final_model, hub
from horizon.train.callbacks import Callbacks, check_report_to
from horizon.train.changed_arguments import check_changes
from horizon.train.checkpoints import Checkpoints, trainer_state
from horizon.train.console import setup_logging
from horizon.train.divergence import LossWatch
from horizon.train.given_arguments import GivenArguments
from horizon.train.learning_rate import LearningRate
from horizon.train.loaded import LoadedModel
from horizon.train.loop import train_steps
from horizon.train.metrics import Metrics
from horizon.train.models import TrainerModels
from horizon.train.recording import Recorder
from horizon.train.reply_metrics import ComputeMetrics, ReplyMetrics, check_compute_metrics
from horizon.train.run import Run
from horizon.train.setup import Setup
from horizon.train.signals import StopRequests
from horizon.train.trace import Trace
from horizon.train.weight_checks import check_finite, check_weights

logger = logging.getLogger(__name__)

_FOLLOWER = "import horizon.dp; horizon.dp.follow(horizon.Trainer)"


class Trainer:
    """Fully fine-tunes a causal language model whose parameters and optimizer state stay in host memory.

    `model` is a Hub id, a folder, a `PreTrainedModel` (copied at once, and left as it is) or a config (random weights),
    and defaults to `args.model_name_or_path`. The data sets default to those that `args` names. Constructing a trainer
    checks everything that can be checked without weights. Those in files load when they are first needed.

    `compute_loss(log_probabilities, columns, totals)` gives one row's share of the loss: see docs/custom-losses.md.
    `reward_funcs` and `rollout_func` are TRL's, for `stage: grpo`: see docs/grpo.md. `compute_metrics` scores replies
    that are generated during evaluation: see docs/python.md. `teacher_model` takes the forms that `model` does, in
    place of `args.teacher_model_name_or_path`: see docs/distillation.md.

    With `args.num_processes` this process is rank 0 and starts the others. Under torchrun, all make the same calls.
    """

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedModel | PreTrainedConfig | None = None,
        args: TrainingArguments | transformers.TrainingArguments | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        data_collator: Any = None,
        callbacks: Iterable[Any] | None = None,
        compute_loss: ComputeLoss | None = None,
        compute_metrics: ComputeMetrics | None = None,
        reward_funcs: Any = None,
        rollout_func: RolloutFunction | None = None,
        teacher_model: str | os.PathLike | PreTrainedModel | PreTrainedConfig | None = None,
    ) -> None:
        setup_logging()
        # transformers' trainer never cuts a row.
        arguments = GivenArguments(TrainingArguments() if args is None else args, model, {"max_length": None})
        given = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "data_collator": data_collator}
        functions = {"compute_loss": compute_loss, "reward_funcs": reward_funcs, "rollout_func": rollout_func}
        self._build(model, arguments, given, processing_class, callbacks, compute_metrics, teacher_model, **functions)

    def _build(
        self,
        model: Any,
        arguments: GivenArguments,
        given: dict[str, Any],
        processing_class: Any,
        callbacks: Iterable[Any] | None,
        compute_metrics: ComputeMetrics | None,
        teacher_model: Any = None,
        **for_objective: Any,
    ) -> None:
        """The rest of the constructor, which TRL's names share. `given` has the data sets and the collator."""
        self._given_arguments = arguments
        self.args = args = arguments.args
        if (model := args.model_name_or_path if model is None else model) is None:
            raise UsageError("There is no model: pass one, or set model_name_or_path")
        self._models = models = TrainerModels(self)
        objective = objective_for(args, models, **for_objective)
        functions = for_objective | {"compute_metrics": compute_metrics}
        if compute_metrics is not None:
            check_compute_metrics(compute_metrics)
        check_report_to(args)
        source, teacher = Source(model, args, processing_class), teacher_source(args, teacher_model)
        # Followers need no weights, which reach them through the store.
        shared = {"model": model if source.folder else source.config, "args": args, **functions}
        if teacher:
            shared["teacher_model"] = teacher_model if teacher.folder else teacher.config
        self._ranks = ranks = join(args, _FOLLOWER, lambda: shared | given | {"processing_class": source.processor})
        self._leave_ranks = weakref.finalize(self, ranks.close)
        self._loaded: LoadedModel | None = None
        self._unseeded_calls = itertools.count()
        try:
            with ranks.supervised():
                source.frozen = ranks.on_main(lambda: source.frozen)
                teaching = {"teacher": teacher.config, "teacher_packings": teacher.packings} if teacher else {}
                blueprint = Blueprint(source.config, args, source.frozen, packings=source.packings, **teaching)
                self.processing_class = source.processor
                reads_columns = any(function is not None for function in functions.values())
                generates = compute_metrics is not None
                data = prepare(
                    args,
                    source.processor,
                    source.config,
                    **given,
                    custom_loss=reads_columns,
                    generates_replies=generates,
                )
                self._setup = setup = Setup(source, blueprint, data, objective, ranks, teacher)
                self._reply_metrics = compute_metrics and ReplyMetrics(compute_metrics, setup, models)
                self._args_as_built = args.model_dump()
                objects = given | {"processing_class": processing_class, "teacher_model": teacher_model} | functions
                self._recorder = Recorder(setup, model, **objects)
                for rows in data.eval_sets.values():
                    evaluation.warn_if_too_large(setup, rows)
                if any(ranks.gather(isinstance(model, PreTrainedModel))):
                    self._load()
                    models.load_reference()
                    source.release_model(blueprint.layout)
                if teacher and any(ranks.gather(isinstance(teacher_model, PreTrainedModel))):
                    models.load_teacher()
                self._callbacks = Callbacks(args, blueprint.skeleton, source.processor, callbacks, ranks)
        except BaseException:
            self.close()
            raise

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    def train(self, resume_from_checkpoint: bool | str | os.PathLike | None = None) -> TrainOutput:
        """Run to the end. After a signal, finish the step, save, and raise SystemExit or KeyboardInterrupt."""
        self._given_arguments.carry_changes(self.args)
        setup, ranks, args = self._setup, self._ranks, self.args
        if setup.data.train is None:
            raise UsageError("There is nothing to train on: pass train_dataset, or set datasets")
        self._check_open()
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        loader = training_loader(setup.data.train, args, ranks.size)
        self._call_on_followers("train", resume)
        with ranks.supervised(), ExitStack() as cleanup:
            run = self._start_run(loader, resume, cleanup)
            with run.saving_on_failure(), ExitStack() as on_failure:
                on_failure.callback(self._warn_of_old_weights)
                train_steps(run, run.loaded.model, run.loaded.optimizer, setup)
                output = run.finish()
                on_failure.pop_all()
        self._after_training()  # A script may catch Ctrl-C, and then save its model.
        if run.signal:
            raise KeyboardInterrupt if run.signal == signal.SIGINT else SystemExit(128 + run.signal)
        return output

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The loss over a whole evaluation set: by default, the mean over its target tokens.

        A dict of sets gives each its own metrics, such as `eval_NAME_loss`. A name picks one of the trainer's sets.
        """
        self._call_on_followers("evaluate", eval_dataset, metric_key_prefix)
        with self._ranks.supervised():
            return self._evaluate(eval_dataset, metric_key_prefix)

    def log_probabilities(self, rows: Any) -> list[Any]:
        """For each row, those of its target tokens under the current weights, as `compute_loss` would get them."""
        self._call_on_followers("log_probabilities", rows)
        with self._ranks.supervised():
            encoded = self._setup.data.encode(rows)
            scores = evaluation.log_probabilities(
                self._setup, self._load().model, (r for r in encoded if r is not None)
            )
            dropped = torch.zeros(0) if documents_per_row(self.args) == 1 else (torch.zeros(0), torch.zeros(0))
            return [dropped if row is None else next(scores) for row in encoded]

    def generate(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop_tokens: Iterable[int | str] | None = None,
    ) -> list[Reply]:
        """A reply from the current weights to each prompt, which is a string, a chat or a list of ids.

        Temperature 0 is greedy. Without a `seed`, each call draws anew, in a sequence that follows from `args.seed`.
        """
        text, prompts = self._setup.text, listed_prompts(prompts)
        ids, stop_ids = text.encode_all(prompts), text.stop_ids(stop_tokens, chats=any(map(is_chat, prompts)))
        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, stop_ids)
        check_request(self._setup.blueprint, ids, sampling)  # Now, since a failure among the ranks would end them.
        seeds = (self.args.seed, self.state.global_step, next(self._unseeded_calls)) if seed is None else seed_of(seed)
        self._check_open()
        self._call_on_followers("_generate", ids, sampling, seeds)
        return [text.with_text(reply, stop_ids) for reply in self._generate(ids, sampling, seeds)]

    def save_model(self, output_dir: str | os.PathLike | None = None) -> None:
        """Write the model in its source's form, or the adapter, with its tokenizer, for `from_pretrained` to load."""
        folder = self._save_model(output_dir)
        if self._given_arguments.pushes_on_save and self._ranks.is_main:
            with self._ranks.without_timeout():
                hub.upload(folder, hub_settings(self.args), "Model save", blocking=True)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Save the model in `output_dir`, and upload it to `hub_model_id`, or else under that folder's name."""
        folder = self._save_model(None)
        if not self._ranks.is_main:
            return None
        given = {"hub_token": token, "hub_revision": revision, "hub_private_repo": private}
        settings = hub_settings(self.args) | {key: value for key, value in given.items() if value is not None}
        with self._ranks.without_timeout():
            return hub.upload(folder, settings, commit_message, blocking=blocking)

    def save_state(self) -> None:
        """Write `trainer_state.json` in `output_dir`, as `save_model` also does."""
        if self._ranks.is_main:
            final_model.save_state(self.state, Path(self.args.output_dir))

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add a line to this rank's log, and pass it to its callbacks. `start_time` is transformers', and not used."""
        self._callbacks.log_on_this_rank(logs)

    def add_callback(self, callback: Any) -> None:
        """A `TrainerCallback`, or its class."""
        self._callbacks.handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        """That callback, or the first of that class."""
        self._callbacks.handler.remove_callback(callback)

    def close(self) -> None:
        """Free the host and GPU memory now, and end any other ranks. Whatever was not saved is gone."""
        self._unload()
        self._models.close()
        self._leave_ranks()

    def _generate(self, prompts: list[list[int]], sampling: Sampling, seed: Sequence[int]) -> list[Reply]:
        with self._ranks.supervised():
            return self._load().generate(prompts, sampling, seed)

    def _save_model(self, output_dir: str | os.PathLike | None) -> Path:
        self._given_arguments.carry_changes(self.args)
        folder, setup = Path(self.args.output_dir if output_dir is None else output_dir), self._setup
        self._load_on_all_ranks()
        # The other ranks do not wait here, so that a script may call this on rank 0 alone.
        if self._ranks.is_main:
            with self._ranks.without_timeout():
                loaded = self._load()
                loaded.optimizer.wait()
                is_own = loaded.trained and folder.resolve() == Path(self.args.output_dir).resolve()
                save = final_model.save_or_rescue if is_own else final_model.save
                save(setup, loaded, self.state, folder, merge=self.args.lora_merge)
        return folder

    def _load_on_all_ranks(self) -> LoadedModel:
        self._check_open()
        if not self._loaded:
            self._call_on_followers("_load_on_all_ranks")
            with self._ranks.supervised():
                self._load()
        return self._load()

    def _meet(self) -> None:
        with self._ranks.supervised():
            self._ranks.gather(None)

    def _after_training(self) -> None:
        self._warn_of_old_weights()

    def _warn_of_old_weights(self) -> None:
        if self._setup.source.user_holds_model:
            logger.warning(
                "The model that was passed in still has its old weights, as Horizon trains a copy. "
                "Call trainer.save_model(), and load that folder."
            )

    def _start_run(self, loader: Loader, resume: Resume, cleanup: ExitStack) -> Run:
        """Everything that can refuse the run comes before the weights load, and before anything is deleted."""
        setup, ranks, args, output = self._setup, self._ranks, self.args, OutputDir(self.args)
        self._check_args()
        ranks.on_main(lambda: output.claim(resume, setup.source.folder))
        cleanup.callback(output.release)
        ranks.on_main(lambda: final_model.check(setup, output.path, merge=args.lora_merge))
        evaluation.check_best_metric(setup)
        settle_intervals(args, loader.steps_per_epoch)
        self._callbacks.update_args(args)
        learning_rate = LearningRate(args, loader.steps_per_epoch, self._callbacks.handler.optimizer)
        sizes = learning_rate.max_steps, args.per_device_train_batch_size, args.gradient_accumulation_steps
        if not ranks.all_equal((setup.data.fingerprint, loader.state_dict(), args.seed, sizes)):
            raise UsageError(
                "The ranks have different data or settings: give each the whole data set, and the same seed and sizes"
            )
        checkpoints = Checkpoints(setup, output, resume)
        if resume and not checkpoints.found and self._loaded and self._loaded.trained:
            # Starting afresh means from the source, not from what a failed attempt left in the store.
            ranks.on_each_host(setup.source.check_loadable)
            self._unload()
        ranks.on_main(lambda: checkpoints.check_space(learning_rate, store_exists=bool(self._loaded)))
        trace = Trace(args.trace_path) if args.trace_path and ranks.is_main else None
        if checkpoints.found:
            loader.load_state_dict(checkpoints.found.run_state["data"])  # It refuses another order of the rows.
        # A run is recorded even if it ends while loading, but an earlier run's record stays for as long as its files.
        if not (earlier_run := output.holds_earlier_run()):
            self._recorder.write(checkpoints.found, self._callbacks.handler.callbacks)
        if setup.blueprint.on_gpu:
            gc.freeze()  # See Note [Frozen garbage].
            cleanup.callback(gc.unfreeze)
        loaded = self._load_for_run(checkpoints.found, learning_rate.max_steps)
        loaded.model.engine.streams.timeline.traces_work = trace is not None
        restored = checkpoints.agreed(checkpoints.found and loaded.checkpoint)
        if restored:
            loader.load_state_dict(restored.run_state["data"])
            if restored is not checkpoints.found:  # That one proved damaged.
                setup.objective.load(restored.path)
            setup.plan.resume(restored.run_state["planner"])
            logger.info("Resuming from %s.", restored.path)
            if restored.step >= learning_rate.max_steps:
                logger.info(
                    "The run was already complete, at step %d, so nothing is trained. "
                    "To train on, raise max_steps or num_train_epochs.",
                    restored.step,
                )
        ranks.on_main(output.discard_overwritten)
        if earlier_run:
            self._recorder.write(restored, self._callbacks.handler.callbacks)
        cleanup.callback(self._callbacks.end)
        self._callbacks.handler.lr_scheduler = learning_rate.scheduler
        self._callbacks.begin(
            learning_rate.max_steps, learning_rate.epochs, trainer_state(restored) if restored else None
        )
        recorded = restored.run_state if restored else {}
        metrics = Metrics(setup.blueprint, ranks, trace, recorded)
        stop = cleanup.enter_context(StopRequests())
        watch = LossWatch(setup.blueprint.config, setup.objective.watched_name, self.state.global_step, recorded)
        passes = self._evaluate, functools.partial(evaluation.cross_entropy, setup, loaded.model)
        return Run(setup, loaded, loader, learning_rate, checkpoints, self._callbacks, metrics, watch, stop, *passes)

    def _load_for_run(self, checkpoint: Checkpoint | None, max_steps: int) -> LoadedModel:
        setup = self._setup
        setup.plan.choose_kernels(max_steps, checkpoint.run_state["planner"] if checkpoint else None)
        if checkpoint:
            if self._loaded and self._loaded.optimizer.half_applied:
                self._unload()
            if not self._loaded:
                setup.plan.place_gradients_as(checkpoint.run_state["planner"])
            setup.objective.load(checkpoint.path)
        # Before restoring, so that evaluation rows which the checkpoint has not met still get the original model.
        for rows in setup.data.sets:
            setup.objective.before_rows(rows, self._score_with_original_model)
            setup.objective.check_rows(rows, train=rows is setup.data.train)
        self._models.load_reference()
        if teacher := self._models.load_teacher():
            setup.ranks.on_main(lambda: check_finite(teacher.template.model, teacher.store, "teacher"))
        sample = setup.sample_schedule()
        if self._loaded:
            self._loaded.model.start_compiling(sample)
            with ExitStack() as on_failure:
                if checkpoint:
                    on_failure.callback(self._unload)  # The store would be half filled.
                    self._loaded.restore(checkpoint)
                    on_failure.pop_all()
            self._loaded.model.finish_compiling()
        loaded = self._loaded = self._loaded or LoadedModel(setup, checkpoint, sample)
        if max_steps and not (checkpoint or loaded.trained):
            setup.ranks.on_main(lambda: check_weights(setup, loaded.model.store))
        loaded.trained = True
        return loaded

    def _load(self) -> LoadedModel:
        self._check_open()
        if not self._loaded:
            self._check_args()
            self._loaded = LoadedModel(self._setup)
        return self._loaded

    def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.close()

    def _check_open(self) -> None:
        if not self._leave_ranks.alive:
            raise UsageError("This trainer is closed, and its weights are gone: make a new one")

    def _check_args(self) -> None:
        """`args` may have been changed, or replaced, since the trainer was built. Rank 0 judges that for all."""
        loaded = bool(self._loaded)
        self._ranks.on_main(lambda: check_changes(self._args_as_built, self.args, self._setup, loaded=loaded))
        self._setup.args.__dict__.update(self.args)

    def _score_with_original_model(self, rows: Iterable[Row]) -> Iterator[Any]:
        if self._loaded and self._loaded.trained:
            raise UsageError(
                "These rows have no reference log-probabilities, and training has replaced the original model: "
                "give them to the Trainer as eval_dataset, or evaluate them once before train()"
            )
        return evaluation.log_probabilities(self._setup, self._load().model, rows)

    def _evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        setup, metrics = self._setup, dict[str, float]()
        for name, rows in evaluation.choose_sets(setup.data, eval_dataset).items():
            setup.objective.before_rows(rows, self._score_with_original_model)
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            results = evaluation.evaluate(setup, self._load().model, rows)
            if self._reply_metrics:
                results |= self._reply_metrics(rows, results)
            self._callbacks.log(results := {f"{prefix}_{key}": value for key, value in results.items()})
            metrics |= results
        # Once for all sets, so that early stopping finds its metric whichever set it belongs to.
        self._callbacks.event("on_evaluate", metrics=metrics)
        return metrics

    def _call_on_followers(self, method: str, *arguments: Any) -> None:
        self._models.check_ranks_together(method)
        self._ranks.call_on_followers("_update_args", self.args)
        self._ranks.call_on_followers(method, *arguments)

    def _update_args(self, args: TrainingArguments) -> None:
        """On a follower: take over what the user has changed in rank 0's `args`."""
        self.args.__dict__.update(args)
