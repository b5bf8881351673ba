"""Replies to prompts: sampled from the model in training, or by the user's `rollout_func`."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from horizon.data import Row
from horizon.data.prompts import PROMPT
from horizon.data.row import brief
from horizon.errors import UsageError
from horizon.generate import Reply
from horizon.objectives.rewards import by_column, naming_failures

RolloutFunction = Callable[[list[Any], Any], Mapping[str, Any]]
"""From prompts and the trainer to `prompt_ids`, `completion_ids` and `logprobs`, with an entry for each prompt."""

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_MASK = "env_mask"


@dataclass
class Rollout:
    """A prompt, and one reply to it."""

    prompt_ids: list[int]
    reply_ids: list[int]
    sampled: list[float] | None
    """The log-probability with which each token was drawn. None or NaN where the sampler did not say."""
    is_models: list[bool] | None = None
    """Which tokens the model wrote, if a tool or an environment wrote others."""
    columns: dict[str, Any] = field(default_factory=dict)
    """For the reward functions: the row's, and any further ones from `rollout_func`."""

    @staticmethod
    def of(prompt: Row, reply: Reply) -> "Rollout":
        return Rollout(prompt.input_ids.tolist(), reply.ids, reply.log_probabilities, columns=prompt.columns)


def reward_arguments(rollouts: Sequence[Rollout], texts: Sequence[str | None]) -> dict[str, list[Any]]:
    """What TRL passes to a reward function. A chat's reply is a list of one message."""
    columns = by_column([rollout.columns for rollout in rollouts])
    prompts = columns.pop(PROMPT)
    completions = [
        [{"role": "assistant", "content": text}] if isinstance(prompt[0], Mapping) else text
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    ids = [rollout.reply_ids for rollout in rollouts]
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}


def call_rollout_func(function: RolloutFunction, prompts: Sequence[Row], trainer: Any) -> list[Rollout]:
    """`prompts` has each one once for every reply that it is to get."""
    with naming_failures("rollout_func"):
        output = function([copy.deepcopy(row.columns[PROMPT]) for row in prompts], trainer)
    if missing := [key for key in _REQUIRED if not (isinstance(output, Mapping) and key in output)]:
        raise UsageError(f"rollout_func gave no {missing[0]}: return a dict with {', '.join(_REQUIRED)}")
    lists = {}
    for key, value in output.items():
        value = _plain(value) if key in (*_REQUIRED, _MASK) else value
        # As in TRL, a further value that is no list holds for every reply.
        lists[key] = value if isinstance(value, list) else [value] * len(prompts)
        if len(lists[key]) != len(prompts):
            raise UsageError(
                f"rollout_func gave {len(lists[key])} {key} for {len(prompts)} prompts: return one for each. "
                "The prompts that it gets are repeated for their groups already"
            )
    return [_rollout({key: values[index] for key, values in lists.items()}, row) for index, row in enumerate(prompts)]


def _rollout(entry: dict[str, Any], prompt: Row) -> Rollout:
    prompt_ids, reply_ids, sampled, mask = (_plain(entry.pop(key, None)) for key in (*_REQUIRED, _MASK))
    for key, ids in (("prompt_ids", prompt_ids), ("completion_ids", reply_ids)):
        if not (isinstance(ids, list) and ids and all(type(token) is int and 0 <= token < 2**31 for token in ids)):
            raise UsageError(f"rollout_func gave {brief(ids)} among {key}: return at least one token id for each")
    for key, values in (("logprobs", sampled), (_MASK, mask)):
        one_each = isinstance(values, list) and len(values) == len(reply_ids)
        if values is not None and not (one_each and all(isinstance(value, int | float | None) for value in values)):
            raise UsageError(
                f"rollout_func gave {brief(values)} among {key}, for a reply of {len(reply_ids)} tokens: "
                "return a number for each token, or None"
            )
    sampled = sampled and [math.nan if value is None else value for value in sampled]
    columns = prompt.columns | entry | {PROMPT: prompt.columns[PROMPT]}
    return Rollout(prompt_ids, reply_ids, sampled, mask and list(map(bool, mask)), columns)


def _plain(value: Any) -> Any:
    """With lists and Python's numbers in place of tuples, arrays and tensors."""
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float) else _plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def length_metrics(lengths: np.ndarray, truncated: np.ndarray) -> dict[str, float]:
    """TRL's, which are 0 for the replies that ended by themselves if none did."""
    metrics = {"completions/clipped_ratio": float(truncated.mean())}
    for suffix, values in (("length", lengths), ("terminated_length", lengths[~truncated])):
        for name in ("mean", "min", "max"):
            metrics[f"completions/{name}_{suffix}"] = float(getattr(values, name)()) if len(values) else 0.0
    return metrics
