"""Everything that happens to the data before any weights load."""

import functools
import logging
import math
import resource
from collections.abc import Mapping
from typing import Any

import numpy as np

from horizon.config import DatasetSpec, TrainingArguments
from horizon.config.arguments import sampled_share
from horizon.config.stages import STAGES
from horizon.data import cache
from horizon.data.batch import Batch
from horizon.data.collate import Collator, join, with_collator
from horizon.data.encode import Encoder
from horizon.data.processor import configure
from horizon.data.row import Row, RowError
from horizon.data.rowsets import LabelledRows, Rows, RowStream, StandInReplies, tallied, weighted
from horizon.data.sources import DataSource, from_python, from_spec
from horizon.data.tally import CHAT, IMAGES, TEXT, report, report_losses
from horizon.errors import UsageError
from horizon.store.machine import available_host_bytes

logger = logging.getLogger(__name__)

_MOST_ROWS = 2**31
_MOST_IMBALANCE = 2
_BYTES_PER_ROW = 56
"""What each use of a row takes in the indices of `Rows` and of the loader, at their peak."""


class Data:
    """A run's rows, and how to make batches of them."""

    def __init__(self, encoder: Encoder, collator: Collator | None) -> None:
        self._encoder, self.collator, self._args = encoder, collator, encoder.args
        self.pad_id = _pad_id(encoder)
        self.train: Rows | RowStream | None = None
        self.eval_sets: dict[str, Rows] = {}
        """By name. That of a set which was given alone is empty."""
        self._reported: set[str] = set()

    @property
    def eval(self) -> Rows | None:
        """The first evaluation set."""
        return next(iter(self.eval_sets.values()), None)

    @functools.cached_property
    def planned(self) -> Rows | RowStream | None:
        """Rows like those that training's steps will hold."""
        args = self._args
        if self.train is None or not (sampled_share(args) and args.max_completion_length):
            return self.train
        group_size = args.num_generations if "num_generations" in STAGES[args.stage].keys else 1
        return StandInReplies(self.train, group_size, args.max_completion_length)

    @property
    def fingerprint(self) -> str:
        """Of the training rows' tokens, images and order. It does not depend on where the files lie."""
        return "" if self.train is None else self.train.fingerprint

    @property
    def longest(self) -> int:
        """The most tokens in one document. Where rows are not tokenised beforehand, `max_length` stands for it."""
        lengths = [
            int(rows.lengths.max()) if isinstance(rows, Rows) else self._args.max_length or int(rows.lengths.max())
            for rows in self.sets
        ]
        return max(lengths, default=0) or self._args.max_length or 0

    @property
    def has_images(self) -> bool:
        return any(rows.counts[IMAGES] for rows in self.sets)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end the assistant's turn in chats, and the recipe's `eos_token` if texts end with it."""
        if self.train is None:
            return []
        ends = list(self._encoder.usual_template.stops) if self.train.counts[CHAT] else []
        if self.train.counts[TEXT] and self._args.eos_token:
            ends.append(self._args.eos_token)
        encoded = [self._encoder.tokenizer.encode(end, add_special_tokens=False) for end in ends]
        return list(dict.fromkeys(ids[0] for ids in encoded if len(ids) == 1))

    def prepare_eval_sets(self, dataset: Any) -> dict[str, Rows]:
        """Prepare a data set that was passed in, or a dict of named ones, for evaluation."""
        return {name: self._stored([source], "Evaluation")[0] for name, source in _named_sources(dataset).items()}

    def encode(self, dataset: Any) -> list[Row | None]:
        """Every row in its place, with None for one that training would drop. Of a split row, the first piece."""
        source, encoder = from_python(dataset, "rows"), self._encoder
        if sampled_share(self._args) == 1:  # Its own rows need have no targets.
            plain = self._args.model_copy(update={"stage": "sft", "lmbda": 0.0})
            encoder = Encoder(plain, encoder.processor, encoder.config)
        rows = [encoder(record, source.layout) for record in source.records()]
        report_losses("The rows to score", tallied(rows), self._args, self._reported)
        return [encoded.rows[0] if encoded.rows else None for encoded in rows]

    def check_document(self, ids: np.ndarray, source: str) -> None:
        """Refuse tokens from `source` that the model cannot take."""
        try:
            self._encoder.limits.check_ids(ids, "the row")
            self._encoder.limits.check_length(len(ids), "Shorten it")
        except RowError as error:
            raise UsageError(f"In a prompt and reply from {source}, {error}.") from None

    def collate(self, rows: list[Row], *, flat: bool = False, keep_mask: bool = False) -> Batch:
        """One batch of these rows. A user's collator decides its form itself."""
        if self.collator is not None:
            return with_collator(rows, self.collator, self._encoder.limits)
        return join(rows, self._encoder.processor, self.pad_id, flat=flat, keep_mask=keep_mask)

    @property
    def position_limit(self) -> float:
        """Padding must not reach past a learned table of positions."""
        config = self._encoder.config.get_text_config()
        return min(getattr(config, key, None) or math.inf for key in ("max_position_embeddings", "max_seq_len"))

    @property
    def sets(self) -> list[Rows | RowStream]:
        return [rows for rows in (self.train, *self.eval_sets.values()) if rows is not None]

    def _stored(
        self, sources: list[DataSource], purpose: str, held_out: float | None = None
    ) -> tuple[Rows, Rows | None]:
        parts = [cache.load(source, self._encoder) for source in sources]
        for source, part in zip(sources, parts, strict=True):
            report(f"{purpose} rows of {source.label}", part.tally, self._args)
        _check_weights(sources, [len(part.lengths) for part in parts])
        seed = self._args.seed if self._args.data_seed is None else self._args.data_seed
        generator = np.random.default_rng(seed)
        sizes = [len(part.lengths) for part in parts]
        held = np.zeros(sum(sizes), bool)
        if held_out:
            count = math.ceil(round(held_out * len(held), 6)) if held_out < 1 else int(held_out)
            if count >= len(held):
                raise UsageError(f"eval_split holds out {count:,} of {len(held):,} rows, leaving none. Lower it.")
            held[generator.permutation(len(held))[:count]] = True
            logger.info("%s rows are held out for evaluation.", f"{count:,}")
        masks = np.split(held, np.cumsum(sizes)[:-1])
        # Rows are held out before any is repeated, so that none is on both sides.
        picks = [weighted(np.flatnonzero(~mask), s.weight, generator) for mask, s in zip(masks, sources, strict=True)]
        rows = self._arranged(Rows(parts, picks), seed if purpose == "Training" else None)
        return rows, self._arranged(Rows(parts, [np.flatnonzero(mask) for mask in masks]), None) if held_out else None

    def _arranged(self, rows: Rows, seed: int | None) -> Rows:
        return LabelledRows(rows, self._args, seed) if STAGES[self._args.stage].rows == "labelled" else rows

    def _streamed(
        self, sources: list[DataSource], held_out: float | None, shuffled: bool
    ) -> tuple[RowStream, Rows | None]:
        evaluation = None
        if held_out:
            if held_out < 1:
                raise UsageError("A stream's length is unknown, so eval_split cannot be a fraction. Give a row count.")
            share = math.ceil(held_out / len(sources))
            heads = [source.narrowed(0, share) for source in sources]
            for head in heads:
                head.weight, head.sized = 1.0, False  # Caching them would read the whole file.
            evaluation = self._stored(heads, "Evaluation")[0]
            sources = [source.narrowed(share, None) for source in sources]
        for source in sources:
            if source.weight > _MOST_ROWS:
                raise _too_heavy(source, f"over {_MOST_ROWS:,} rows of it")
        return RowStream(sources, self._encoder, shuffled=shuffled), evaluation


def prepare(
    args: TrainingArguments,
    processor: Any,
    config: Any,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    data_collator: Collator | None = None,
    *,
    custom_loss: bool = False,
    generates_replies: bool = False,
) -> Data:
    """Read, check and tokenise a run's data. Python data sets take the place of those that `args` names.

    A `custom_loss` is given each row's other columns, so none of them is then reported as unused. If the run
    `generates_replies` to compare with the rows' own, each row keeps its prompt.
    """
    if args.packing and (data_collator is not None or args.max_length is None):
        cause = "max_length" if data_collator is None else "Horizon's own collator"
        raise UsageError(
            f"packing needs {cause}. Turn packing off, or {'remove yours' if data_collator else 'set it'}."
        )

    if args.last_reply_only and (args.stage == "dpo" or not args.assistant_only_loss):
        other = "stage: sft" if args.stage == "dpo" else "assistant_only_loss: true"
        raise UsageError(f"last_reply_only needs {other}. Set that, or remove last_reply_only.")

    def sources(dataset: Any, label: str, specs: list[DatasetSpec], evaluation: bool) -> list[DataSource]:
        if dataset is not None:
            return [from_python(dataset, label)]
        streaming = args.streaming and not evaluation
        return [from_spec(spec, args.dataset_dir, streaming=streaming, evaluation=evaluation) for spec in specs]

    training = sources(train_dataset, "train_dataset", args.datasets, False)
    named = {} if eval_dataset is None else _named_sources(eval_dataset)
    evaluation = list(named.values()) or sources(None, "", args.eval_datasets, True)
    if args.stage != "sft" and data_collator is not None:
        raise UsageError(f"stage: {args.stage} needs Horizon's own collator. Remove data_collator.")
    if STAGES[args.stage].scores_beforehand and training and (args.streaming or not training[0].sized):
        raise UsageError(
            f"stage: {args.stage} reads every row before training, so it cannot stream. Give a file or a list."
        )
    held_out = None if evaluation else args.eval_split
    if training and args.eval_strategy != "no" and not evaluation and not held_out:
        raise UsageError("eval_strategy is set, but there is no evaluation data. Set eval_split or eval_datasets.")
    configure(args, processor)
    uses = {"raw": data_collator is not None, "custom_loss": custom_loss, "generates_replies": generates_replies}
    data = Data(Encoder(args, processor, config, **uses), data_collator)
    held = None
    if training and (args.streaming or not training[0].sized):
        if args.max_steps <= 0:
            raise UsageError("A stream's length is unknown, so epochs cannot be counted. Set max_steps.")
        # As in transformers, a Python iterable keeps the order that its author gave it.
        data.train, held = data._streamed(training, held_out, shuffled=train_dataset is None or training[0].sized)
    elif training:
        data.train, held = data._stored(training, "Training", held_out)
    if named:
        data.eval_sets = data.prepare_eval_sets(eval_dataset)
    elif evaluation or held is not None:
        data.eval_sets = {"": held or data._stored(evaluation, "Evaluation")[0]}
    if data.train is not None:
        _explain_targets(data.train, args)
        _check_stopping(data.train, data._encoder)
    if isinstance(data.train, LabelledRows):
        _check_balance(data.train, args)
    return data


def _named_sources(eval_dataset: Any) -> dict[str, DataSource]:
    if not isinstance(eval_dataset, Mapping):
        return {"": from_python(eval_dataset, "eval_dataset")}
    if not eval_dataset or not all(name and isinstance(name, str) for name in eval_dataset):
        raise UsageError("A dict as eval_dataset needs a name for each data set, such as {'chat': rows}.")
    return {name: from_python(rows, f"eval_dataset[{name!r}]") for name, rows in eval_dataset.items()}


def _explain_targets(rows: Rows | RowStream, args: TrainingArguments) -> None:
    if not rows.counts[CHAT]:
        if args.last_reply_only:
            logger.warning("last_reply_only has no effect, as no training row is read as a chat. Remove it.")
    elif args.last_reply_only:
        logger.info("Only the last reply of each chat is trained on.")
    elif args.assistant_only_loss and STAGES[args.stage].rows == "documents" and not args.lmbda:
        logger.info("Only the assistant's tokens are trained on. Set assistant_only_loss: false to train on all.")


def _check_stopping(rows: Rows | RowStream, encoder: Encoder) -> None:
    """Warn if the rows teach no token at which generation could stop."""
    tokenizer = encoder.tokenizer
    if rows.counts[TEXT] and not tokenizer.eos_token:
        logger.warning("The tokenizer has no EOS token, so the model does not learn to end a text. Set eos_token.")
    if not rows.counts[CHAT]:
        return
    template = encoder.usual_template
    if not template.ends_last_turn:
        logger.warning(
            "The chat template puts no token after the last reply, so the model does not learn to stop there. "
            "To teach it, give a template that does with chat_template_path."
        )
    if split := [end for end in template.ends if len(tokenizer.encode(end, add_special_tokens=False)) != 1]:
        logger.warning(
            "The chat template ends a turn with %s, which is not one token of this tokenizer, so generation cannot "
            "stop at it. Set chat_template_path to a template that was made for this model.",
            " or ".join(split),
        )


def _check_balance(rows: LabelledRows, args: TrainingArguments) -> None:
    """Warn if one label outweighs the other, so that KTO mostly raises or lowers the probability of every reply."""
    good = rows.count_good()
    bad = len(rows) - good
    if not (good and bad):
        logger.warning(
            "Every training row is labelled %s. KTO learns from both kinds: check the labels.", str(bool(good)).lower()
        )
        return
    for_good, for_bad = good * args.desirable_weight, bad * args.undesirable_weight
    if max(for_good, for_bad) > _MOST_IMBALANCE * min(for_good, for_bad):
        key, weight = (
            ("desirable_weight", for_bad / good) if for_good < for_bad else ("undesirable_weight", for_good / bad)
        )
        logger.warning(
            "Of the training rows, %s are labelled true and %s false. For both to count equally, set %s: %.3g.",
            *(f"{good:,}", f"{bad:,}", key, weight),
        )


def _check_weights(sources: list[DataSource], sizes: list[int]) -> None:
    """Refuse weights whose repeats could not even be listed."""
    repeats = [size * max(source.weight - 1, 0) for source, size in zip(sources, sizes, strict=True)]
    heaviest = sources[repeats.index(max(repeats))]
    if sum(sizes) + sum(repeats) > _MOST_ROWS:
        raise _too_heavy(heaviest, f"over {_MOST_ROWS:,} rows of it")
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    room_bytes = min(available_host_bytes(), math.inf if address_space == resource.RLIM_INFINITY else address_space)
    if (needed_bytes := sum(repeats) * _BYTES_PER_ROW) > room_bytes:
        raise _too_heavy(
            heaviest, f"{sum(repeats):,.0f} repeats, whose order alone takes {needed_bytes / 2**30:.1f} GiB"
        )


def _too_heavy(source: DataSource, result: str) -> UsageError:
    return UsageError(f"The weight of {source.label} makes {result}. Lower it.")


def _pad_id(encoder: Encoder) -> int:
    text_config = encoder.config.get_text_config() if encoder.config is not None else None
    size = getattr(text_config, "vocab_size", None) or math.inf
    owners = (encoder.tokenizer, text_config)
    candidates = [getattr(owner, name, None) for name in ("pad_token_id", "eos_token_id") for owner in owners]
    return next((token for token in candidates if isinstance(token, int) and 0 <= token < size), 0)
