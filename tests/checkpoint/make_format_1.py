"""The run behind format_1/. Every later release must resume that folder as it is, so never write it again."""

import contextlib
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback

from horizon import Trainer, TrainingArguments

FOLDER = Path(__file__).parent / "format_1"
ROWS = [{"input_ids": [3 + (row * 5 + i * 3) % 29 for i in range(6 + row)]} for row in range(6)]


def new_trainer(folder, callbacks):
    settings = {"use_cpu": True, "bf16": True, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    args = TrainingArguments(output_dir=str(folder / "run"), max_steps=4, save_steps=2, **settings)
    return Trainer(folder / "source", args, train_dataset=ROWS, callbacks=callbacks)


def main():
    expected = {}

    class Record(TrainerCallback):
        def on_save(self, args, state, control, **_):
            for name in trainer._load().store.layout.entries:
                expected[f"{state.global_step}/{name}"] = trainer._load().store.master(name)

    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):  # so that no absolute path is recorded
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("source")
        trainer = new_trainer(Path(), [Record()])
        trainer.train()
        save_file(expected, "expected.safetensors")
        for path in set(Path("run").iterdir()) - {Path("run/checkpoint-2")}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main()
