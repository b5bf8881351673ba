import pytest

from tests.objectives.grpo_runs import new_trainer


@pytest.fixture
def grpo(tmp_path, trainers):
    """Makes trainers for `stage: grpo`, whose folders are run0, run1 and so on."""

    def make(model=None, **settings):
        trainers.append(new_trainer(tmp_path / f"run{len(trainers)}", model, **settings))
        return trainers[-1]

    return make
