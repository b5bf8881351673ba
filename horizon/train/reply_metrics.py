"""`compute_metrics`: the user's figures for replies that the model generates to an evaluation set's prompts."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from horizon.data import Rows
from horizon.data.labelled import MISMATCHED
from horizon.data.prompts import last_reply, prompt_of
from horizon.data.row import brief
from horizon.data.tally import CHAT
from horizon.errors import UsageError
from horizon.generate import Sampling
from horizon.generate.limits import check_request
from horizon.objectives import Models
from horizon.objectives.rewards import by_column, copies, naming_failures, takes_any_keyword
from horizon.objectives.rollouts import Rollout, reward_arguments
from horizon.train.setup import Setup

ComputeMetrics = Callable[..., Mapping[str, float]]
"""From `prompts`, `completions`, `completion_ids`, `references` and the rows' columns, to numbers by name."""

_NEW_TOKENS = 256


def reads_replies(function: Any) -> bool:
    """Whether it is written for Horizon. One for transformers takes a single argument, which holds the logits."""
    return callable(function) and not {"completions", "completion_ids"}.isdisjoint(
        inspect.signature(function).parameters
    )


def check_compute_metrics(function: Any) -> None:
    if not (reads_replies(function) and takes_any_keyword(function)):
        raise UsageError(
            "compute_metrics is given generated replies, and no logits: "
            "pass a function of (completions, **kwargs) that returns a dict of numbers"
        )


class ReplyMetrics:
    """Generates one greedy reply for each row, and has the user's function score them all at once, on rank 0."""

    def __init__(self, function: ComputeMetrics, setup: Setup, models: Models) -> None:
        self._function, self._setup, self._models = function, setup, models
        for rows in setup.data.eval_sets.values():
            self._request(rows)  # Now, rather than at the first evaluation.

    def __call__(self, rows: Rows, taken: Collection[str]) -> dict[str, float]:
        """`taken` are the names that the evaluation has figures for already."""
        models, listed = self._models, list(rows)
        prompts, sampling = self._request(rows)
        replies = models.generate(prompts, sampling, (0,))
        texts = models.decode(ids := [reply.ids for reply in replies])
        if self._setup.args.stage == "grpo":
            arguments = reward_arguments(list(map(Rollout.of, listed, replies)), texts)
        else:
            references = [row.input_ids[last_reply(row)].tolist() for row in listed]
            arguments = by_column([row.columns for row in listed])
            arguments.pop(MISMATCHED, None)
            arguments |= {"prompts": list(models.decode(prompts)), "references": list(models.decode(references))}
            arguments |= {"completions": list(texts), "completion_ids": ids, "reference_ids": references}

        def compute(_: slice) -> dict[str, float]:
            with naming_failures("compute_metrics"):
                result = self._function(**{key: copies(values) for key, values in arguments.items()})
            return _checked(result, taken)

        return models.share_out(compute, 1, len(listed))[0]

    def _request(self, rows: Rows) -> tuple[list[list[int]], Sampling]:
        args, prompts = self._setup.args, []
        for number, row in enumerate(rows, 1):
            if row.raw is not None or row.has_images:
                raise UsageError(
                    "compute_metrics generates from text rows alone: remove it, or the images and collator"
                )
            # A chat that is trained whole has a prompt, but no reply that can be told apart as its reference.
            if (prompt := prompt_of(row)) is None or not last_reply(row).start:
                raise UsageError(
                    f"compute_metrics needs a prompt to reply to, but all of evaluation row {number} is trained on: "
                    "give chats with assistant_only_loss: true, or prompts and completions"
                )
            prompts.append(prompt)
        new_tokens = args.eval_max_new_tokens or args.max_completion_length or _NEW_TOKENS
        sampling = Sampling(new_tokens, temperature=0, stop_ids=self._models.stop_ids(chats=bool(rows.counts[CHAT])))
        check_request(self._setup.blueprint, prompts, sampling)
        return prompts, sampling


def _checked(result: Any, taken: Collection[str]) -> dict[str, float]:
    try:
        metrics = {str(name): float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f"compute_metrics gave {brief(result)}: return a dict with one number for each name") from None
    if clashes := [name for name in metrics if name in taken]:
        raise UsageError(
            f"compute_metrics cannot name a metric {clashes[0]!r}, which is one of Horizon's own: rename it"
        )
    return metrics
