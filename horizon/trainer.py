"""The public trainer: it checks what it is given, and hands the parts to each other."""

import logging
import os
import signal
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, TrainerState
from transformers.trainer_utils import TrainOutput

from horizon.blueprint import Blueprint
from horizon.checkpoint import TRAINER_STATE
from horizon.config import TrainingArguments
from horizon.data import Rows, prepare
from horizon.dp import join
from horizon.errors import UsageError
from horizon.loss import ComputeLoss
from horizon.model.source import Source
from horizon.monitor import Monitor, check_report_to, setup_logging
from horizon.run import Run
from horizon.stepper import Stepper
from horizon.verify import check_before_training
from horizon.weights import Weights

logger = logging.getLogger(__name__)

_FOLLOWER = "import horizon.dp; horizon.dp.follow(horizon.Trainer)"


class Trainer:
    """Fully fine-tunes a causal language model whose parameters and optimizer state stay in host memory.

    `model` is a Hub id, a folder, a `PreTrainedModel` (copied, and left as it is) or a config (random weights), and
    defaults to `args.model_name_or_path`. The data sets default to those that `args` names. Constructing a trainer
    checks everything that can be checked without weights; they load when they are first needed.

    `compute_loss(log_probabilities, columns, totals)` gives one row's share of the loss: see docs/custom-losses.md.

    With `args.num_processes` this process is rank 0 and starts the others. Under torchrun, all make the same calls.
    """

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedModel | PreTrainedConfig | None = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        data_collator: Any = None,
        callbacks: Iterable[Any] | None = None,
        compute_loss: ComputeLoss | None = None,
    ) -> None:
        setup_logging()
        self.args = args = TrainingArguments() if args is None else args
        if not isinstance(args, TrainingArguments):
            raise UsageError(f"args is a {type(args).__module__}.{type(args).__name__}: use horizon.TrainingArguments")
        if (model := args.model_name_or_path if model is None else model) is None:
            raise UsageError("There is no model: pass one, or set model_name_or_path")
        if compute_loss is not None and not callable(compute_loss):
            raise UsageError("compute_loss cannot be called: pass a function of (log_probabilities, columns, totals)")
        check_report_to(args)
        self._source = source = Source(model, args, processing_class)
        given = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        given |= {"data_collator": data_collator, "compute_loss": compute_loss}

        def for_followers() -> dict[str, Any]:
            # They need no weights, which reach them through the store.
            named = model if source.folder else source.config
            return {"model": named, "args": args, "processing_class": source.processor, **given}

        self._ranks = join(args, _FOLLOWER, for_followers)
        self._leave_ranks = weakref.finalize(self, self._ranks.close)
        try:
            with self._ranks.supervised():
                self._prepare(callbacks, **given)
        except BaseException:
            self._leave_ranks()
            raise

    def _prepare(
        self,
        callbacks: Iterable[Any] | None,
        train_dataset: Any,
        eval_dataset: Any,
        data_collator: Any,
        compute_loss: Any,
    ) -> None:
        args, source, ranks = self.args, self._source, self._ranks
        source.frozen = ranks.on_main(lambda: source.frozen)
        self._blueprint = blueprint = Blueprint(source.config, args, source.frozen)
        self.processing_class = source.processor
        self._data = data = prepare(args, source.processor, source.config, train_dataset, eval_dataset, data_collator)
        check_before_training(blueprint.config, args, images=data.has_images, frozen=source.frozen)
        self._stepper = Stepper(blueprint, data, ranks, compute_loss)
        # Last, since it reads the weights' headers, which for a model on the Hub means downloading them.
        self._weights = Weights(source, blueprint, self._stepper, data, ranks)
        # Schedules and callbacks want an optimizer to read the learning rate from. This one never takes a step.
        optimizer = torch.optim.SGD([torch.zeros(())], lr=args.learning_rate)
        self._monitor = Monitor(args, blueprint.skeleton, source.processor, optimizer, None, callbacks, ranks)

    @property
    def state(self) -> TrainerState:
        return self._monitor.state

    def train(self, resume_from_checkpoint: bool | str | os.PathLike | None = None) -> TrainOutput:
        """Run to the end. After SIGTERM or Ctrl-C, finish the step, save, and raise SystemExit or KeyboardInterrupt."""
        if self._data.train is None:
            raise UsageError("There is nothing to train on: pass train_dataset, or set datasets")
        self._weights.check_open()
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        self._ranks.call_on_followers("_adopt", self.args)
        run = Run(self._blueprint, self._data, self._stepper, self._weights, self._monitor, self._ranks, self._evaluate)
        self._ranks.call_on_followers("train", resume)
        with self._ranks.supervised():
            output, number = run.train(resume, self._source.folder)
        if number:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        return output

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The loss over the whole evaluation set: by default, the mean over its target tokens."""
        self._ranks.call_on_followers("_adopt", self.args)
        self._ranks.call_on_followers("evaluate", eval_dataset, metric_key_prefix)
        with self._ranks.supervised():
            return self._evaluate(eval_dataset, metric_key_prefix)

    def _adopt(self, args: TrainingArguments) -> None:
        """On a rank that rank 0 started: take over what the user has changed in its `args` since."""
        self.args.__dict__.update(args)

    def _evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        rows = self._data.eval if eval_dataset is None else self._data.rows(eval_dataset)
        if not isinstance(rows, Rows):
            raise UsageError("There is nothing to evaluate on: pass eval_dataset, or set eval_datasets or eval_split")
        self._weights.complete_reference(rows)
        self._weights.load()
        results = self._stepper.evaluate(rows)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in results.items()}
        self._monitor.log(metrics)
        self._monitor.event("on_evaluate", metrics=metrics)
        return metrics

    def log_probabilities(self, rows: Any) -> list[Any]:
        """For each row, those of its target tokens under the current weights, as `compute_loss` would get them."""
        self._ranks.call_on_followers("log_probabilities", rows)
        with self._ranks.supervised():
            encoded = self._data.encode(rows)
            self._weights.load()
            scores = self._stepper.log_probabilities(row for row in encoded if row is not None)
            dropped = (torch.zeros(0),) * 2 if self._stepper.reference else torch.zeros(0)
            return [dropped if row is None else next(scores) for row in encoded]

    def save_model(self, output_dir: str | os.PathLike | None = None) -> None:
        """Write the model in its source's form, or the adapter, with its tokenizer, for `from_pretrained` to load."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        self._weights.check_open()
        if not self._weights.loaded:
            self._ranks.call_on_followers("save_model")
            with self._ranks.supervised():
                self._weights.load()
        # The other ranks do not wait here, so that a script may call this on rank 0 alone.
        if self._ranks.is_main:
            with self._ranks.without_timeout():
                self._weights.export(folder, merge=self.args.lora_merge)
            self.state.save_to_json(folder / TRAINER_STATE)
            logger.info("Saved the model in %s.", folder)

    def close(self) -> None:
        """Free the host and GPU memory now, and end any other ranks. Whatever was not saved is gone."""
        self._weights.close()
        self._leave_ranks()
