"""The LoRA recipe in TRL's `SFTTrainer`, all on the GPU, at TRL's defaults otherwise."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from benchmarks.job import LORA, LORA_STEP, TRAINER_SETTINGS, Job, Outcome
from benchmarks.shapes import first_layer_only, random_model
from benchmarks.timer import StepTimer

_RECORDED_DEFAULTS = ("bf16", "loss_type", "max_grad_norm", "packing", "padding_free", "pad_to_multiple_of")


def measure(job: Job, config: Any, rows: list[np.ndarray], device: torch.device, scratch: Path) -> Iterator[Outcome]:
    # Every trainer that TRL builds would report itself to the Hub.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    settings = {**TRAINER_SETTINGS, **LORA_STEP, "max_steps": job.total_steps, "max_length": job.row_length}
    if job.system == "trl-no-checkpointing":
        settings["gradient_checkpointing"] = False
    dataset = Dataset.from_dict({"input_ids": rows})

    def train(shape: Any) -> Outcome:
        timer = StepTimer(job.total_steps, synchronize=True)
        trainer = SFTTrainer(
            random_model(shape, device),
            SFTConfig(str(scratch / "output"), use_cpu=device.type == "cpu", disable_tqdm=True, **settings),
            train_dataset=dataset,
            processing_class=_tokenizer(),
            callbacks=[timer],
            peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA),
        )
        trainer.train()
        logged = [entry for entry in trainer.state.log_history if "loss" in entry]
        used = {name: getattr(trainer.args, name) for name in _RECORDED_DEFAULTS} | {
            "gradient_checkpointing": trainer.model.is_gradient_checkpointing,
            "attention": trainer.model.config._attn_implementation,
            "optim": trainer.args.optim.value,
            "state": "fp32 LoRA adapters and moments on a frozen bf16 base",
        }
        step_tokens = np.diff([0, *(int(entry["num_tokens"]) for entry in logged)]).tolist()
        return Outcome(timer.step_seconds, step_tokens, [entry["loss"] for entry in logged], settings | LORA | used)

    # See Note [Rehearsal] in peers.py.
    train(first_layer_only(config))
    gc.collect()
    yield train(config)


def _tokenizer() -> PreTrainedTokenizerFast:
    """The rows are tokens already, so TRL reads only the padding token from this."""
    words = Tokenizer(WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
