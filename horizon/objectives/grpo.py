"""Group relative policy optimisation: sample a group of replies to each prompt, and favour those that score best."""

import dataclasses
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from horizon.config import TrainingArguments
from horizon.data import Row, Rows, RowStream, Step
from horizon.data.prompt_loader import PromptStep, Share
from horizon.data.prompts import PROMPT, is_chat, with_reply
from horizon.data.rowsets import ListedRows, known_rows
from horizon.generate import Sampling
from horizon.model.losses import HeadLoss
from horizon.objectives.advantages import advantages_of, mean_and_deviation, total_rewards
from horizon.objectives.generation_batch import GenerationBatch, load_batches, save_batches
from horizon.objectives.objective import Models, Objective, Totals
from horizon.objectives.policy_loss import (
    ADVANTAGE,
    EXTREMES,
    OLD,
    REFERENCE,
    SAMPLED,
    WEIGHT,
    PolicyLoss,
    TemperedScores,
)
from horizon.objectives.prompt_loss import PROMPT_LOSS, PROMPT_LOSS_NAME, WithPromptLoss, prompts_as_targets
from horizon.objectives.rewards import Rewards, Scores
from horizon.objectives.rollouts import Rollout, RolloutFunction, call_rollout_func, length_metrics, reward_arguments
from horizon.objectives.samples import places_to_show, sample_of

logger = logging.getLogger(__name__)

_SAMPLING, _SHUFFLING, _EVALUATING = 1, 2, 3
"""Each use of random numbers has a stream of its own."""


@dataclasses.dataclass
class _Pass:
    """A step or an evaluation, from when its replies are ready until its metrics are read."""

    batches: list[GenerationBatch]
    """Those that were sampled for it. As in TRL, a batch's rewards are logged once."""
    rows: list[Row]
    loss: PolicyLoss | None = None


class GroupRelativePolicy(Objective):
    """The objective of `stage: grpo`. Every rank holds all of a generation batch, and trains on its share of it."""

    watched_name = PROMPT_LOSS_NAME

    def __init__(
        self, args: TrainingArguments, models: Models, rewards: Rewards, rollout_func: RolloutFunction | None
    ) -> None:
        self._args, self._models, self._rewards, self._rollout_func = args, models, rewards, rollout_func
        self._batches: dict[int, GenerationBatch] = {}
        """By number: those of the latest step. If that step fails, the run is saved as it was before it."""
        self._step, self._evaluation = _Pass([], []), _Pass([], [])
        self._seconds = dict.fromkeys(("sampling_seconds", "reward_seconds", "scoring_seconds"), 0.0)
        self._warned: set[str] = set()

    def check_rows(self, rows: Rows | RowStream, *, train: bool) -> None:
        """A prompt that is too long to reply to is refused now, rather than at its step."""
        if self._rollout_func is None and len(rows.lengths):
            assert self._args.max_completion_length is not None
            longest = known_rows(rows)[int(rows.lengths.argmax())]
            self._models.check_prompt(longest.input_ids.tolist(), self._args.max_completion_length)

    def prepare(self, step: Step) -> Step:
        """Fill the step with replies, and sample them first if it begins a generation batch."""
        if not isinstance(step, PromptStep):
            return step  # An evaluation's rows have their replies already.
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        self._batches = {each.batch_number: self._batches[each.batch_number] for each in step.shares if each.rounds[0]}
        rounds, rows = sum(len(share.rounds) for share in step.shares), []
        for share in step.shares:
            if not share.rounds[0]:
                self._batches[share.batch_number] = self._new_batch(share)
            batch, count = self._batches[share.batch_number], share.rounds_per_iteration
            size = len(batch.rows) // count
            taken = [row for index in share.rounds for row in batch.rows[index % count * size :][:size]]
            rows += self._weighted(taken, batch, rounds / count)
        size = self._args.per_device_train_batch_size
        step.micro_batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        self._step = _Pass([self._batches[share.batch_number] for share in step.shares if not share.rounds[0]], rows)
        return step

    def training_loss(self, totals: Totals) -> HeadLoss:
        self._step.loss = PolicyLoss(self._args, self._step.rows)
        return WithPromptLoss(self._step.loss, self._step.rows)

    def step_statistics(self) -> dict[str, float]:
        return self._statistics(self._step) | self._seconds

    def watched_loss(self, step: Step, figures: dict[str, float]) -> float | None:
        return figures.get(PROMPT_LOSS)

    def watched_prompts(self, step: Step) -> Step | None:
        return prompts_as_targets(step.micro_batches)

    def step_samples(self) -> list[dict[str, Any]]:
        return self._batches[max(self._batches)].samples if self._batches else []

    def rows_to_evaluate(self, rows: Rows) -> Rows:
        """The whole set is one generation batch. Its seed is always the same, so that evaluations can be compared."""
        args, seconds = self._args, dict(self._seconds)
        batch = self._scored_batch(list(rows), args.num_generations_eval or args.num_generations, (_EVALUATING,))
        self._evaluation, self._seconds = _Pass([batch], self._weighted(batch.rows, batch, 1)), seconds
        return ListedRows(self._evaluation.rows)

    def evaluation_loss(self, count_totals: Callable[[], Totals]) -> HeadLoss:
        self._evaluation.loss = PolicyLoss(self._args, self._evaluation.rows)
        return self._evaluation.loss

    def evaluation_metrics(self, sums: dict[str, float], targets: int) -> dict[str, float]:
        finished, self._evaluation = self._evaluation, _Pass([], [])
        return self._statistics(finished) | sums

    def save(self, checkpoint: Path) -> None:
        """A batch that one step uses up is sampled again if that step is repeated, so only the others are kept."""
        save_batches({n: batch for n, batch in self._batches.items() if OLD in batch.rows[0].columns}, checkpoint)

    def load(self, checkpoint: Path) -> None:
        self._batches = load_batches(checkpoint)

    def _new_batch(self, share: Share) -> GenerationBatch:
        args, number = self._args, share.batch_number
        batch = self._scored_batch(share.prompts, args.num_generations, (_SAMPLING, number))
        if len(share.rounds) < share.rounds_per_iteration * args.num_iterations:  # Later steps use it too.
            self._add_scores(batch.rows, OLD, self._models.score)
        # A step that takes part of the batch then gets replies to many prompts.
        order = np.random.default_rng([args.seed, _SHUFFLING, number]).permutation(len(batch.rows))
        batch.rows = [batch.rows[index] for index in order]
        return batch

    def _scored_batch(self, prompts: list[Row], group_size: int, seed: tuple[int, ...]) -> GenerationBatch:
        args, models = self._args, self._models
        repeated, started = [prompt for prompt in prompts for _ in range(group_size)], time.perf_counter()
        stop_ids = models.stop_ids(chats=any(map(is_chat, prompts)))
        rollouts, sampled = self._sample(repeated, group_size, stop_ids, seed), time.perf_counter()
        texts = models.decode([rollout.reply_ids for rollout in rollouts])
        arguments = reward_arguments(rollouts, texts)

        def score(own: slice) -> Scores:
            return self._rewards.score({key: values[own] for key, values in arguments.items()}, models.trainer.state)

        parts = models.share_out(score, len(prompts), group_size)
        self._seconds["sampling_seconds"] += sampled - started
        self._seconds["reward_seconds"] += time.perf_counter() - sampled
        rewards = np.concatenate([part.rewards for part in parts])
        totals = total_rewards(rewards, self._rewards.weights)
        advantages, unvarying = advantages_of(totals, group_size, args.scale_rewards)
        truncated = np.array([rollout.reply_ids[-1] not in {*stop_ids, models.pad_id} for rollout in rollouts])
        masked = truncated & args.mask_truncated_completions
        rows = [_row(*each) for each in zip(rollouts, advantages.tolist(), masked, strict=True)]
        if args.beta:
            self._add_scores(rows, REFERENCE, models.score_with_reference)
        self._warn_of_idle_replies(totals, advantages, masked, group_size)

        metrics = _means((name, value) for part in parts for name, values in part.metrics.items() for value in values)
        metrics = self._reward_metrics(rewards, totals) | {"frac_reward_zero_std": unvarying} | metrics
        lengths = [sum(each.is_models) if each.is_models else len(each.reply_ids) for each in rollouts]
        extras, samples = [extra for part in parts for extra in part.extras], []
        for index in places_to_show(args, len(rows)):
            figures = {"reward": totals[index], "advantage": advantages[index]}
            reply = rollouts[index].reply_ids if texts[index] is None else texts[index]
            samples.append(sample_of(rollouts[index].columns[PROMPT], reply, figures, extras[index]))
        return GenerationBatch(rows, metrics | length_metrics(np.array(lengths), truncated), samples)

    def _sample(
        self, prompts: list[Row], group_size: int, stop_ids: frozenset[int], seed: tuple[int, ...]
    ) -> list[Rollout]:
        args, models, function = self._args, self._models, self._rollout_func
        if function is None:
            assert args.max_completion_length is not None
            sampling = Sampling(args.max_completion_length, args.temperature, args.top_p, args.top_k, stop_ids)
            replies = models.generate([row.input_ids.tolist() for row in prompts], sampling, (args.seed, *seed))
            return [Rollout.of(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]

        def roll_out(own: slice) -> list[Rollout]:
            rollouts = call_rollout_func(function, prompts[own], models.trainer)
            for rollout in rollouts:
                models.check_document(rollout.prompt_ids + rollout.reply_ids, "rollout_func")
            return rollouts

        return [each for part in models.share_out(roll_out, len(prompts) // group_size, group_size) for each in part]

    def _add_scores(self, rows: list[Row], column: str, score: Callable[[list[Row], HeadLoss], list[Any]]) -> None:
        started = time.perf_counter()
        for row, scores in zip(rows, score(rows, TemperedScores(self._args.temperature)), strict=True):
            row.columns[column] = scores.numpy()
        self._seconds["scoring_seconds"] += time.perf_counter() - started

    def _weighted(self, rows: Sequence[Row], batch: GenerationBatch, batches_in_step: float) -> list[Row]:
        """Copies, since a step may hold a reply twice. `batches_in_step` is the step's size, in generation batches."""
        args, replies = self._args, len(batch.rows) * batches_in_step
        if args.loss_type == "grpo":
            divisors = [replies * max(row.targets, 1) for row in rows]
        elif args.loss_type == "dr_grpo":
            divisors = [replies * (args.max_completion_length or 0)] * len(rows)
        else:
            divisors = [max(batch.targets, 1) * batches_in_step] * len(rows)
        pairs = zip(rows, divisors, strict=True)
        return [dataclasses.replace(row, columns=row.columns | {WEIGHT: 1 / divisor}) for row, divisor in pairs]

    def _reward_metrics(self, rewards: np.ndarray, totals: np.ndarray) -> dict[str, float]:
        """Without those that no reply gave a value for."""
        values = np.stack(mean_and_deviation(np.vstack([totals, rewards.T])), 1)
        pairs = zip(["reward", "reward_std", *self._rewards.metric_names], values.flatten().tolist(), strict=True)
        return {name: value for name, value in pairs if not math.isnan(value)}

    def _statistics(self, finished: _Pass) -> dict[str, float]:
        assert finished.loss is not None
        found = [pair for part in self._models.gather(finished.loss.extremes) for pair in part]
        extremes = {name: EXTREMES[name](values) for name, values in _by_name(found).items()}
        return _means(pair for batch in finished.batches for pair in batch.metrics.items()) | extremes

    def _warn_of_idle_replies(
        self, totals: np.ndarray, advantages: np.ndarray, masked: np.ndarray, group_size: int
    ) -> None:
        """Once for each cause."""
        unscored = np.isnan(totals)
        # An evaluation may have one reply to each prompt, which has no advantage.
        all_alike = group_size > 1 and not unscored.all() and np.allclose(advantages, 0)
        causes = {
            "Every reward function gave None for some replies, so nothing is learnt from those.": unscored.any(),
            "Every reply of a generation batch was cut, and so masked. Raise max_completion_length.": masked.all(),
            "In a generation batch, all replies to each prompt got the same reward, so nothing is learnt from it. "
            "If frac_reward_zero_std stays at 1, check the rewards and the replies.": all_alike,
        }
        for text in [text for text, holds in causes.items() if holds and text not in self._warned]:
            self._warned.add(text)
            logger.warning(text)


def _row(rollout: Rollout, advantage: float, masked: bool) -> Row:
    """A masked reply is left off. Its prompt stays, and counts in the step's size and in a router's loss, as in TRL."""
    count = 0 if masked else len(rollout.reply_ids)
    is_target = np.array(rollout.is_models or [True] * count, bool)[:count]
    row = with_reply(rollout.prompt_ids, rollout.reply_ids[:count], is_target)
    sampled = np.array(rollout.sampled or [math.nan] * count, np.float32)[:count]
    row.columns = {ADVANTAGE: advantage, SAMPLED: sampled[is_target]}
    return row


def _by_name(pairs: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return values


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {name: sum(values) / len(values) for name, values in _by_name(pairs).items()}
