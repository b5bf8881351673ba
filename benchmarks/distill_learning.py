"""Does distillation bring a student nearer to its teacher than the same steps of SFT do?

    python -m benchmarks.distill_learning

The student is the teacher's first and last few layers. The rows are the docstrings of Python's standard library, as
answers to model-written questions. Plain transformers measures each saved student on the replies of held-out rows.
The exit status is 1 unless distillation ends nearer.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.docstring_chats import chats
from benchmarks.environment import hardware, versions
from benchmarks.throughput import merge
from horizon import Trainer, TrainingArguments

RESULTS = Path(__file__).with_name("results") / "distill_learning.json"
_CASE = ("teacher", "student_layers", "settings")


def write_student(teacher: str, layers: int, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32)
    blocks = list(model.model.layers)
    model.model.layers = torch.nn.ModuleList(blocks[: layers - layers // 2] + blocks[len(blocks) - layers // 2 :])
    model.config.num_hidden_layers = layers
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(folder)


@torch.no_grad()
def distances(teacher: str, students: dict[str, Path], rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Each student's means over the replies' tokens."""
    tokenizer, target = AutoTokenizer.from_pretrained(teacher), _load(teacher)
    models = {name: _load(folder) for name, folder in students.items()}
    sums, tokens = {name: torch.zeros(3) for name in students}, 0
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(row["messages"])["input_ids"]])
        reply = ids[0, len(prompt) :]
        theirs = target(ids[:, :-1], logits_to_keep=len(reply)).logits[0].log_softmax(1)
        tokens += len(reply)
        for name, model in models.items():
            ours = model(ids[:, :-1], logits_to_keep=len(reply)).logits[0].log_softmax(1)
            kl, agreed = (theirs.exp() * (theirs - ours)).sum(), (ours.argmax(1) == theirs.argmax(1)).sum()
            sums[name] += torch.stack([kl, agreed, -ours.gather(1, reply[:, None]).sum()])
    names = "kl_from_teacher", "same_likeliest_token", "cross_entropy"
    return {name: dict(zip(names, (total / tokens).tolist(), strict=True)) for name, total in sums.items()}


def _load(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=15, help="of the student")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=int, default=4, help="in a step")
    parser.add_argument("--held-out", type=int, default=32, help="rows")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options, started = parser.parse_args(arguments), time.process_time()
    rows = chats(options.held_out + options.steps * options.rows)
    held_out, train = rows[: options.held_out], rows[options.held_out :]
    settings = {"max_steps": options.steps, "per_device_train_batch_size": options.rows, "max_length": 256}
    settings |= {"learning_rate": options.learning_rate, "logging_steps": 5, "save_strategy": "no"}
    stages = {"sft": {}, "distill": {"teacher_model_name_or_path": options.teacher}}
    with tempfile.TemporaryDirectory() as name:
        folders = {stage: Path(name, stage) for stage in ("before", *stages)}
        write_student(options.teacher, options.layers, folders["before"])
        for stage, own in stages.items():
            args = TrainingArguments(stage=stage, output_dir=folders[stage], **settings, **own)
            with closing(Trainer(folders["before"], args, train_dataset=train)) as trainer:
                trainer.train()
                trainer.save_model()
        measured = distances(options.teacher, folders, held_out)
    results = {"teacher": options.teacher, "student_layers": options.layers, "held_out_rows": len(held_out)}
    results |= {"settings": settings, **measured, "cpu_seconds": round(time.process_time() - started)}
    merge(results | {"hardware": hardware(), "versions": versions()}, options.out, _CASE)
    print(json.dumps(measured, indent=1))
    return int(measured["distill"]["kl_from_teacher"] >= measured["sft"]["kl_from_teacher"])


if __name__ == "__main__":
    sys.exit(main())
