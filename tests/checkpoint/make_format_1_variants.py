"""The runs behind format_1_variants/: compact optimizer state, LoRA and DPO, on the model in format_1/source.

Every later release must resume those checkpoints as they are, so never write them again.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from horizon import Trainer, TrainingArguments
from tests.checkpoint import make_format_1

FOLDER = Path(__file__).parent / "format_1_variants"
SOURCE = make_format_1.FOLDER / "source"
VARIANTS = {
    "adamw_8bit": {"optim": "adamw_8bit"},
    "compact": {"optim": "adamw_8bit", "offload": {"master_weights": False}},
    "lora": {"use_peft": True, "lora_r": 4, "full_determinism": True},
    "dpo": {"stage": "dpo", "beta": 0.5},
}
COMPARED_METRICS = ("loss", "rewards/chosen", "rewards/rejected")


def words(start, count):
    return "".join(f" w{3 + (start + 3 * index) % 29}" for index in range(count))


PAIRS = [
    {"prompt": words(row, 3), "chosen": words(5 * row + 1, 2 + row), "rejected": words(7 * row + 2, 7 - row)}
    for row in range(6)
]


def word_tokenizer():
    vocabulary = {"<unk>": 0, "<bos>": 1, "<eos>": 2} | {f"w{index}": index for index in range(3, 32)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def new_trainer(variant):
    """Reads `source` and writes `run` in the working directory, so that no absolute path is recorded."""
    settings = {"use_cpu": True, "bf16": True, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    settings |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "lr_scheduler_type": "constant"}
    args = TrainingArguments(output_dir="run", **settings | VARIANTS[variant])
    if variant == "dpo":
        return Trainer("source", args, train_dataset=PAIRS, processing_class=word_tokenizer())
    return Trainer("source", args, train_dataset=make_format_1.ROWS)


def weights_file(checkpoint):
    (path,) = checkpoint.glob("*.safetensors")
    return path


def metrics_after_resuming(trainer):
    logs = [entry for entry in trainer.state.log_history if "loss" in entry and entry["step"] > 2]
    return [entry[name] for entry in logs for name in COMPARED_METRICS if name in entry]


def main():
    FOLDER.mkdir()
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            shutil.copytree(SOURCE, "source")
            trainer = new_trainer(variant)
            trainer.train()
            shutil.copytree("run/checkpoint-2", FOLDER / variant / "checkpoint-2")
            shutil.copy(weights_file(Path("run/checkpoint-4")), FOLDER / variant / "expected.safetensors")
            (FOLDER / variant / "expected.json").write_text(json.dumps(metrics_after_resuming(trainer)) + "\n")


if __name__ == "__main__":
    main()
