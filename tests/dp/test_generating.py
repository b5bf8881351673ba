"""Several ranks share the prompts out, and each gets the replies that one rank would give."""

from unittest import mock

import pytest

from horizon import HorizonError
from horizon.generate import generator
from tests.generate.models import lively_model, random_prompts, trainer_of
from tests.helpers import random_rows
from tests.objectives.grpo_runs import new_trainer

DISTINCT = random_prompts([9, 3, 6, 4])


def train_and_generate(folder, batch_size):
    settings = {"max_steps": 1, "learning_rate": 0.02, "save_strategy": "no", "output_dir": folder}
    given = {"train_dataset": random_rows(4)}
    with trainer_of(lively_model("qwen3"), given=given, per_device_train_batch_size=batch_size, **settings) as trainer:
        trainer.train()
        alone = trainer.generate(DISTINCT[:1], max_new_tokens=5)  # One rank has nothing to do.
        with mock.patch.object(generator, "Rows", wraps=generator.Rows) as rows:
            replies = trainer.generate(DISTINCT * 2, max_new_tokens=5, seed=3)
    return alone + replies, [list(prompt) for prompt in rows.call_args.args[-1]]


def test_two_ranks_give_one_ranks_replies(forks, tmp_path):
    expected, _ = train_and_generate(str(tmp_path), 4)
    results = forks.results(train_and_generate, 2, "run", 2)
    assert [len(read) for _, read in results] == [2, 2]
    assert sorted(prompt for _, read in results for prompt in read) == sorted(DISTINCT)
    for replies, _ in results:
        for reply, wanted in zip(replies, expected, strict=True):
            assert reply.ids == wanted.ids
            assert reply.log_probabilities == pytest.approx(wanted.log_probabilities, abs=1e-3)


def diverge(folder):
    """A step has one prompt, so only one rank meets the logits."""
    sizes = {"num_generations": 4, "per_device_train_batch_size": 2}
    with pytest.raises(HorizonError) as caught:
        new_trainer(folder, learning_rate=1e30, **sizes).train()
    return str(caught.value)


def test_all_ranks_report_the_divergence_that_one_samples(forks):
    for message in forks.results(diverge, 2, "run"):
        assert "diverged after step 0 (its logits are not finite" in message
