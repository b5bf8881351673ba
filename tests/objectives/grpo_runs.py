"""A tiny model, prompts, rewards and fixed replies for the tests of GRPO."""

import json
import os
import signal
import sys

import numpy as np
import torch

from horizon import Trainer, TrainingArguments
from tests.data.samples import tokenizer, user
from tests.helpers import tiny_model
from tests.train.runs import at

TOKENIZER = tokenizer(eos="<|im_end|>", pad_token="<s>")
EOS = TOKENIZER.eos_token_id
PROMPTS = [{"prompt": [user(f"Sum {n}{'!' * n}")], "wanted": n % 3} for n in range(7)]
SETTINGS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"max_steps": 2, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
SETTINGS |= {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 7}


def small_model(model_type="llama", **changes):
    ids = {"eos_token_id": EOS, "pad_token_id": TOKENIZER.pad_token_id}
    return tiny_model(model_type, num_hidden_layers=1, vocab_size=272, **ids | changes)


def remainders(completion_ids, wanted, **_):
    return [float(np.mean(np.array(ids) % 3 == each)) for ids, each in zip(completion_ids, wanted, strict=True)]


def fixed_rollouts(prompts, trainer):
    """Replies that follow from the prompt and the place in its group. Some are cut, and the rest end."""
    prompt_ids = TOKENIZER.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    replies = []
    for index, ids in enumerate(prompt_ids):
        generator = np.random.default_rng([*ids, index % 3])
        reply = generator.integers(250, size=generator.integers(2, 10)).tolist()
        replies.append([*reply, EOS][:7])
    return {"prompt_ids": prompt_ids, "completion_ids": replies, "logprobs": None}


def new_trainer(folder, model=None, **settings):
    objects = {"train_dataset": PROMPTS, "reward_funcs": remainders, "processing_class": TOKENIZER}
    for key in (*objects, "eval_dataset", "rollout_func", "callbacks", "compute_metrics", "compute_loss"):
        objects |= {key: settings.pop(key)} if key in settings else {}
    args = TrainingArguments(**SETTINGS | {"stage": "grpo", "output_dir": folder} | settings)
    return Trainer(model or small_model(), args, **objects)


if __name__ == "__main__":
    # A run that is killed after some steps. Its arguments are the folder, that number, and the settings as JSON.
    torch.set_num_threads(1)
    kill = at("on_step_begin", int(sys.argv[2]), lambda: os.kill(os.getpid(), signal.SIGKILL))
    new_trainer(sys.argv[1], callbacks=[kill], **json.loads(sys.argv[3])).train()
