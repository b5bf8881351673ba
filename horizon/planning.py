"""What the planner is told of a run: how its rows may be batched, and how large its steps then are."""

import math

import numpy as np

from horizon.blueprint import Blueprint
from horizon.data import Data, Rows
from horizon.data.batching import Batching
from horizon.data.rowsets import RowStream
from horizon.model import traits
from horizon.plan import Workload
from horizon.plan.workload import Mix, sample_mix
from horizon.verify import is_tested


def common_length(rows: Rows | RowStream | None) -> int | None:
    """The length of every row, if they have only one. A stream's first rows stand for the rest."""
    if rows is None or rows.lengths.min() != rows.lengths.max():
        return None
    return int(rows.lengths[0]) or None  # Rows for a collator may have no tokens yet.


def batching_of(
    blueprint: Blueprint, data: Data, rows: Rows | RowStream | None, *, flat: bool, train: bool
) -> Batching:
    """`flat` says whether the model keeps documents apart. Without `train` there is no dropout and no router loss."""
    args, config = blueprint.args, blueprint.config
    random, router_loss = train and blueprint.random, train and traits.has_router_loss(config)
    # With full_determinism, a micro-batch draws the very masks that plain transformers would draw for its shape.
    same_masks = random and args.full_determinism
    # The check of an untested model with dropout shows that its rows are independent only if it runs flat.
    unchecked = random and not (flat or is_tested(config, args))
    flat = flat and data.collator is None and (args.packing or not same_masks)
    fixed = same_masks or traits.rescales_by_length(config)
    kept = fixed or unchecked or data.collator is not None or (train and traits.drops_layers(config))
    length = common_length(rows) if args.stage != "dpo" else None
    return Batching(
        data,
        "keep" if kept or (router_loss and (length or not flat)) else "join" if router_loss else "dissolve",
        flat=flat,
        # With packing, a kept micro-batch of equal rows is flat as well.
        common_length=None if args.packing and (kept or router_loss) else length,
        needs_mask=blueprint.needs_mask,
        few_widths=not (fixed or (router_loss and data.collator is not None)),
    )


def workload_of(blueprint: Blueprint, batching: Batching, rows: Rows | RowStream, batch_size: int) -> Workload:
    """From the rows' real lengths. Where they are not all known beforehand, `max_length` stands for the longest."""
    args, lengths = blueprint.args, rows.lengths
    known = isinstance(rows, Rows) and lengths.max() > 0  # A user's collator may tokenise the rows itself.
    longest = int(lengths.max()) if known else args.max_length or int(lengths.max())
    bound = workload_for(blueprint, longest, batch_size, kept=batching.micro_batches != "dissolve")
    if not lengths.min() or (known and common_length(rows) and args.stage != "dpo"):
        return bound
    count, padded = (
        batch_size * args.gradient_accumulation_steps,
        batching.micro_batches == "keep" and not batching.flat,
    )
    mix = sample_mix(lengths, count, sides=bound.sides, padded_rows=batch_size if padded else 1)
    if args.packing and bound.sides == 1:
        mix = Mix((bound.step_tokens,), bound.step_tokens, mix.attended_row)
    elif known and batching.flat and not batching.data.has_images:
        # No step holds a row twice, so none is larger than the longest rows together.
        descending = bound.sides * np.sort(lengths.astype(np.int64))[::-1]
        fixed = bound.fixed_batch_tokens and int(descending[:batch_size].sum())
        bound = Workload(int(descending[:count].sum()), bound.row_tokens, fixed, bound.sides)
    most = bound.step_tokens
    mix = Mix(tuple(min(step, most) for step in mix.usual_steps), min(mix.high_step, most), mix.attended_row)
    return Workload(
        most, bound.row_tokens, bound.fixed_batch_tokens, bound.sides, mix, batching.micro_batches == "join"
    )


def workload_for(blueprint: Blueprint, row_tokens: int, batch_size: int, *, kept: bool) -> Workload:
    """If every row were this long. `kept` says whether a micro-batch must stay whole."""
    args = blueprint.args
    row_tokens, sides = max(row_tokens, 1), 2 if args.stage == "dpo" else 1
    batch_tokens = batch_size * (
        args.max_length if args.packing and args.max_length and sides == 1 else sides * row_tokens
    )
    return Workload(batch_tokens * args.gradient_accumulation_steps, row_tokens, batch_tokens if kept else None, sides)


def expected_steps(blueprint: Blueprint, rows: Rows | RowStream, workload: Workload, ranks: int) -> int:
    """Roughly, without packing the rows to count them."""
    args = blueprint.args
    if args.max_steps > 0:
        return args.max_steps
    tokens = workload.sides * int(rows.lengths.sum(dtype=np.int64)) or len(rows.lengths) * workload.row_tokens
    return math.ceil(args.num_train_epochs * tokens / (ranks * workload.usual_step))
