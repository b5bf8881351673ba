"""A plain `transformers.Trainer` script for chat rows, in bf16 mixed precision on a GPU. It imports nothing of Horizon.

    python -m benchmarks.plain_trainer RECIPE.json

The recipe is the one that `benchmarks.small_model` also gives to `horizon train`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from benchmarks.timer import StepTimer


class TimerWithoutLogging(StepTimer):
    """Times what Horizon's logged `step_seconds` covers."""

    on_log = StepTimer.restart


def encode(tokenizer: Any, messages: list[dict[str, str]], max_length: int) -> dict[str, list[int]]:
    """The targets are each reply, up to and with the token that ends its turn."""

    def tokens(chat: list[dict[str, str]], **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"]

    ids = tokens(messages)
    labels = [-100] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokens(messages[:turn], add_generation_prompt=True))
            end = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = ids[start:end]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


def train(model_name_or_path: str, datasets: list[str], max_length: int, **settings: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_name_or_path)
    lines = [line for path in datasets for line in Path(path).read_bytes().splitlines()]
    rows = [encode(tokenizer, json.loads(line)["messages"], max_length) for line in lines]
    args = TrainingArguments(bf16=torch.cuda.is_available(), **settings)
    timer = TimerWithoutLogging(args.max_steps, synchronize=True)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(model_name_or_path, dtype=torch.float32),
        args,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[timer],
    )
    trainer.train()
    trainer.save_model()

    # Under the names that Horizon logs.
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    for entry, seconds in zip(steps, timer.step_seconds, strict=True):
        seen = rows[: entry["step"] * args.per_device_train_batch_size]
        entry.update(step_seconds=seconds, num_input_tokens_seen=sum(len(row["input_ids"]) for row in seen))
    trainer.save_state()


if __name__ == "__main__":
    train(**json.loads(Path(sys.argv[1]).read_bytes()))
