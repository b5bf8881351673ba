"""Short runs of a tiny model, to compare bit for bit."""

import torch

from horizon import Trainer, TrainingArguments
from tests.helpers import random_rows

SETTINGS = {
    "use_cpu": True,
    "bf16": True,
    "torch_compile": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "weight_decay": 0.1,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "disable_tqdm": True,
}


def new_trainer(model, folder, **settings):
    return Trainer(
        model, TrainingArguments(output_dir=str(folder), **SETTINGS | settings), train_dataset=random_rows(12)
    )


def trained(model, folder, resume=None, **settings):
    trainer = new_trainer(model, folder, **settings)
    trainer.train(resume)
    return trainer


def contents(trainer):
    """Every weight and all optimizer state."""
    store = trainer._load().store
    found = {name: store.weight(name).clone() for name in store.layout.entries}
    for name in store.steps:
        with store.state(name) as state:
            found |= {f"{kind}/{name}": values.clone() for kind, values in state.items()}
    return found


def assert_same(trainer, other):
    torch.testing.assert_close(contents(trainer), contents(other), rtol=0, atol=0)


def assert_resumes_exactly(model, folder, **settings):
    unbroken = trained(model, folder / "unbroken", **settings)
    resumed = trained(model, folder / "resumed", folder / "unbroken" / "checkpoint-2", **settings)
    assert_same(resumed, unbroken)
    return unbroken
