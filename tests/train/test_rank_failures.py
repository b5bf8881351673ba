"""One rank's exception between steps is saved by all."""

import os

import pytest

from horizon import HorizonError
from tests.dp.conftest import forks  # noqa: F401
from tests.train.runs import at, checkpoints, new_trainer
from tests.train.test_lost_work import Collator, fail


def with_faults(source, folder):
    guilty, errors = os.environ["RANK"] == "1", []
    faults = {
        "collator": {"data_collator": Collator(3 if guilty else None)},
        "callback": {"callbacks": [at("on_optimizer_step", 1, fail if guilty else lambda: None)]},
        "diverged": {"learning_rate": 1e30, "save_steps": 1, "save_total_limit": 1},
    }
    for name, fault in faults.items():
        trainer = new_trainer(source, folder / name, max_steps=4, **fault)
        with pytest.raises((HorizonError, ValueError)) as caught:
            trainer.train()
        errors.append(str(caught.value))
        trainer.close()
    return errors


def test_all_ranks_save_and_raise_together(forks, source, tmp_path):  # noqa: F811
    first, second = forks.results(with_faults, 2, source, tmp_path)
    assert first[:2] == ["Rank 1 failed (ValueError: planted)"] * 2 and second[:2] == ["planted"] * 2
    assert checkpoints(tmp_path / "collator") == checkpoints(tmp_path / "callback") == [2]
    assert first[2] == second[2] and "diverged" in first[2]
