"""What the planner is told of a run: how its rows may be batched, and how large its steps then are."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from horizon.config import TrainingArguments
from horizon.config.arguments import documents_per_row, packed_length
from horizon.data import Data, Rows, RowStream
from horizon.data.batch import LONG_ROW_TOKENS
from horizon.data.batching import Batching
from horizon.data.packing import padded_width
from horizon.model import traits
from horizon.model.blueprint import Blueprint
from horizon.plan.workload import Mix, Workload, sample_mix


def batching_of(
    blueprint: Blueprint,
    data: Data,
    rows: Rows | RowStream | None,
    may_run_flat: Callable[[], bool],
    *,
    train: bool,
    tested: bool = True,
) -> Batching:
    """Without `train` there is no dropout and no router loss. `tested` says whether the model's type is."""
    args, config, length = blueprint.args, blueprint.config, _common_length(blueprint.args, rows)
    random, router_loss = train and blueprint.random, train and traits.has_router_loss(config)
    # With full_determinism, a micro-batch draws the very masks that plain transformers would draw for its shape.
    same_masks = random and args.full_determinism
    better_flat = bool(length and length >= blueprint.costs.flat_from_tokens)
    all_equal = length and isinstance(rows, Rows) and not better_flat
    replaceable = blueprint.skeleton.config.get_text_config()._attn_implementation in ("sdpa", "eager")
    flat = data.collator is None and replaceable and (args.packing or not (same_masks or all_equal)) and may_run_flat()
    length = None if flat and better_flat else length
    fixed = same_masks or any(traits.rescales_by_length(each.config) for each in (blueprint, blueprint.teacher) if each)
    # For an untested model with dropout, only the check of flat batches shows that its rows are independent.
    kept = fixed or (random and not (flat or tested)) or (train and traits.drops_layers(config))
    kept = kept or data.collator is not None or (router_loss and bool(length or not flat))
    return Batching(
        data,
        "keep" if kept else "join" if router_loss else "dissolve",
        flat=flat,
        # With packing, a kept micro-batch of equal rows is flat as well.
        common_length=None if args.packing and kept else length,
        flat_from_tokens=blueprint.costs.flat_from_tokens,
        needs_mask=blueprint.needs_mask,
        few_widths=not (fixed or (router_loss and data.collator is not None)),
    )


def workload_of(args: TrainingArguments, batching: Batching, rows: Rows | RowStream, batch_size: int) -> Workload:
    """From the rows' real lengths. Where they are not all known beforehand, `max_length` stands for the longest."""
    lengths, count = rows.lengths, batch_size * args.gradient_accumulation_steps
    known = isinstance(rows, Rows) and lengths.max() > 0  # A user's collator may tokenise the rows itself.
    longest = int(lengths.max()) if known else args.max_length or int(lengths.max())
    if batching.few_widths and not batching.flat and not batching.common_length and longest < LONG_ROW_TOKENS:
        longest = padded_width(longest)
    bound = workload_for(args, longest, batch_size, kept=batching.micro_batches != "dissolve")
    bound = replace(bound, flat=batching.always_flat, joins_batches=batching.micro_batches == "join")
    bound = replace(bound, text_only=batching.data.collator is None and not batching.data.has_images)
    if not lengths.min() or (known and _common_length(args, rows)):
        return bound
    padded = batching.micro_batches == "keep" and not batching.flat
    mix = sample_mix(lengths, count, sides=bound.sides, padded_rows=batch_size if padded else 1)
    if packed_length(args):
        mix = Mix((bound.step_tokens,), bound.step_tokens, mix.attended_row)
    elif known and batching.flat and not batching.data.has_images:
        # No step holds a row twice, so none is larger than the longest rows together.
        descending = bound.sides * np.sort(lengths.astype(np.int64))[::-1]
        fixed = bound.fixed_batch_tokens and int(descending[:batch_size].sum())
        bound = replace(bound, step_tokens=int(descending[:count].sum()), fixed_batch_tokens=fixed)
    *usual, high = (min(tokens, bound.step_tokens) for tokens in (*mix.usual_steps, mix.high_step))
    return replace(bound, mix=Mix(tuple(usual), high, mix.attended_row))


def workload_for(args: TrainingArguments, row_tokens: int, batch_size: int, *, kept: bool) -> Workload:
    """If every row were this long. `kept` says whether a micro-batch must stay whole."""
    row_tokens, sides = max(row_tokens, 1), documents_per_row(args)
    batch_tokens = batch_size * (packed_length(args) or sides * row_tokens)
    return Workload(batch_tokens * args.gradient_accumulation_steps, row_tokens, batch_tokens if kept else None, sides)


def expected_steps(args: TrainingArguments, rows: Rows | RowStream, workload: Workload, ranks: int) -> int:
    """Roughly, without packing the rows to count them."""
    tokens = workload.sides * int(rows.lengths.sum(dtype=np.int64)) or len(rows.lengths) * workload.row_tokens
    steps = math.ceil(args.num_train_epochs * tokens / (ranks * workload.usual_step))
    return args.max_steps if args.max_steps > 0 else steps


def _common_length(args: TrainingArguments, rows: Rows | RowStream | None) -> int | None:
    """The length of every document, if they have only one. A stream's first rows stand for the rest."""
    if rows is None or rows.lengths.min() != rows.lengths.max() or documents_per_row(args) > 1:
        return None
    return int(rows.lengths[0]) or None  # Rows for a collator may have no tokens yet.
