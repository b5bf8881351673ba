"""Short runs of one tiny model on the CPU."""

import torch
from transformers import TrainerCallback

from horizon import Trainer, TrainingArguments
from tests.helpers import tiny_model

ROWS = [{"input_ids": list(range(start + 3, start + 19))} for start in range(16)]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "max_steps": 2,
}
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
_OBJECTS = (
    *("train_dataset", "eval_dataset", "processing_class", "data_collator", "callbacks"),
    *("compute_loss", "compute_metrics", "reward_funcs"),
)


def small_model(**changes):
    return tiny_model("llama", num_hidden_layers=1, **changes)


def new_trainer(model, folder, **settings):
    objects = {"train_dataset": ROWS} | {key: settings.pop(key) for key in _OBJECTS if key in settings}
    return Trainer(model, TrainingArguments(output_dir=str(folder), **SETTINGS | settings), **objects)


def finished(model, folder, **settings):
    """As `horizon train` does."""
    trainer = new_trainer(model, folder, **settings)
    trainer.train()
    trainer.save_model()
    return trainer


def at(event, step, action):
    def method(self, args, state, control, **kwargs):
        if state.global_step == step:
            action()

    return type("At", (TrainerCallback,), {event: method})()


def checkpoints(folder):
    return sorted(int(path.parent.name.partition("-")[2]) for path in folder.glob("checkpoint-*/checkpoint.json"))


def same_weights(trainer, other):
    return torch.equal(trainer._load().store.weight_arena.bytes, other._load().store.weight_arena.bytes)
