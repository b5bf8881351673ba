"""Training runs that give the same global batch to any number of ranks."""

import dataclasses
import itertools
import os
import random
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing

import pytest
import torch

from horizon import Trainer, TrainingArguments
from horizon.dp import reduction
from horizon.dp.group import Group
from horizon.optim import adamw, chunks
from horizon.plan import Planner, ranks
from horizon.stream import transfers
from horizon.stream.streams import Stream
from tests.data.samples import tokenizer
from tests.helpers import random_rows, relative_error, tiny_model

ROUTES = list(itertools.product(("replicated", "sharded"), ("gpu", "host")))
STEP_ROWS = 12
_runs = itertools.count()


@dataclasses.dataclass(frozen=True)
class Case:
    model_type: str = "qwen3"
    """Tied. `llava` is untied, and gets an image in one row of every other step."""
    routes: tuple = ("auto", "auto")
    steps: int = 10
    waves: str | None = None
    """`stored` or `held`: every row or two is a wave, and this is where partial gradients wait."""
    dropout: float = 0.0
    delays: bool = False
    settings: tuple = ()

    def alone(self):
        return dataclasses.replace(self, routes=("auto", "auto"), delays=False, waves=None)


@dataclasses.dataclass
class Result:
    history: list
    start: dict
    masters: dict
    steps: dict
    counts: Counter

    def logged(self, key):
        return [entry[key] for entry in self.history if key in entry]


def model_and_rows(case):
    # Four steps an epoch. The last has one row, so that some ranks have none.
    rows = random_rows(3 * STEP_ROWS + 1)
    if dict(case.settings).get("stage") == "dpo":
        rows = [{"prompt": f"Sum {n}", "chosen": " a" + " yes" * (n % 4), "rejected": f" no{n}"} for n in range(13)]
        return tiny_model("llama", num_hidden_layers=1, vocab_size=272), rows
    if case.model_type != "llava":
        return tiny_model(case.model_type, num_hidden_layers=2, attention_dropout=case.dropout), rows
    for index, row in enumerate(rows[1 :: 2 * STEP_ROWS]):
        row["input_ids"][1:1], row["labels"][1:1] = [250] * 4, [-100] * 4
        row["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(index))
    text = tiny_model("llava").config.text_config.to_dict() | {"num_hidden_layers": 1}
    return tiny_model("llava", text_config=text), rows


def arguments(case, output_dir, size=None, **changes):
    size = size or int(os.environ.get("WORLD_SIZE", 1))
    rows = 1 if case.dropout else STEP_ROWS // size
    settings = {
        "use_cpu": True,
        "bf16": False,
        "torch_compile": False,
        "full_determinism": bool(case.dropout),
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "max_steps": case.steps,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": STEP_ROWS // size // rows,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
    } | dict(case.settings)
    offload = dict(zip(("delivery", "reduction"), case.routes, strict=True)) | dict(settings.pop("offload", ()))
    return TrainingArguments(output_dir=str(output_dir), offload=offload, **settings | changes)


def result_of(trainer, model, counts=None):
    store = trainer._load().store
    masters = {entry.spec.name: store.master(entry.spec.name) for entry in store.layout.trainable}
    return Result(trainer.state.log_history, dict(model.state_dict()), masters, store.steps, counts)


def train(case, output_dir=None, callbacks=(), resume=None, **changes):
    model, rows = model_and_rows(case)
    args = arguments(case, output_dir or f"run{next(_runs)}", **changes)
    with pytest.MonkeyPatch.context() as patch:
        counts = instrument(patch, case)
        given = {"train_dataset": rows, "eval_dataset": rows[:5], "callbacks": callbacks}
        with closing(
            Trainer(model, args, processing_class=tokenizer() if args.stage == "dpo" else None, **given)
        ) as trainer:
            trainer.train(resume)
            counts = counts.copy()
            trainer.evaluate()
            return result_of(trainer, model, counts)


def train_all(cases):
    return {case: train(case) for case in cases}


def instrument(patch, case):
    """Cut the tiny units into several chunks, count what crosses to and from the store, and plant the delays."""
    counts = Counter()
    patch.setattr(ranks, "_BUCKET_SIZES", [5000])
    patch.setattr(chunks, "CHUNK_ELEMENTS", 4096)
    search, schedule, submit, copy = Planner.search, Planner.schedule, Stream.submit, reduction.copy

    def small_waves(self, *arguments):
        sizes = {"batch_tokens": 30, "first_wave_tokens": 30, "wave_tokens": 50, "hold_gradients": case.waves == "held"}
        return dataclasses.replace(search(self, *arguments), **sizes)

    def partly_cached(self, plan, batches, **options):
        planned = schedule(self, plan, batches, **options)
        if options["least_waves"]:  # Once a step, with several ranks.
            counts["most waves"] = max(counts["most waves"], sum(bool(wave.batches) for wave in planned.waves))
            counts["steps without rows"] += not batches
            counts["steps with images"] += any("pixel_values" in batch.inputs for batch in batches)
        return dataclasses.replace(planned, cached_units=frozenset(sorted(planned.cached_units)[-1:]))

    def counted(pairs):
        counts[threading.current_thread().name.partition("_")[0]] += sum(source.nbytes for _, source in pairs)
        copy(pairs)

    def late(name, work):
        def run(*arguments):
            if random.random() < 0.2:
                counts[f"late {name}"] += 1
                time.sleep(0.01 * random.random())
            return work(*arguments)

        return run

    if case.waves:
        patch.setattr(Planner, "search", small_waves)
    patch.setattr(Planner, "schedule", partly_cached)
    patch.setattr(reduction, "copy", counted)
    patch.setattr(transfers, "_copy", lambda *pair: lambda: counted([pair]))
    if case.delays:
        random.seed(os.environ["RANK"])
        patch.setattr(Stream, "submit", lambda s, label, work, *after: submit(s, label, late(s.name, work), *after))
        patch.setattr(adamw, "update", late("update", adamw.update))
        patch.setattr(reduction, "_round", late("round", reduction._round))
        patch.setattr(Group, "barrier", late("barrier", Group.barrier))
        allocate = transfers.Transfers.allocate
        patch.setattr(transfers.Transfers, "allocate", lambda self, size: allocate(self, size).fill_(0xFF))
        patch.setattr(transfers.Transfers, "_free", lambda self, transfer: transfer.buffer.fill_(0xFF))
    return counts


_references = {}


def reference(case):
    """One rank on the same global batch. tests/train/test_trainer.py holds that to transformers' trainer."""
    if case.alone() not in _references:
        with tempfile.TemporaryDirectory() as folder:
            _references[case.alone()] = train(case.alone(), folder)
    return _references[case.alone()]


def assert_close(result, expected, tolerance=1e-5, pooled=lambda name: False):
    """The `pooled` tensors are compared as one."""
    for key in ("loss", "grad_norm", "eval_loss", "num_input_tokens_seen"):
        assert result.logged(key) == pytest.approx(expected.logged(key), rel=tolerance), key
    assert result.steps == expected.steps
    changes = defaultdict(list)
    for name, master in expected.masters.items():
        # A key bias has a gradient of zero, whose rounding noise Adam amplifies.
        if not name.endswith("k_proj.bias"):
            pair = torch.stack([result.masters[name], master]) - expected.start.get(name, 0)
            changes["pooled" if pooled(name) else name].append(pair.flatten(1))
    for name, pairs in changes.items():
        assert relative_error(*torch.cat(pairs, 1)) < 100 * tolerance, name


def assert_identical(result, expected):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert result.logged(key) == expected.logged(key), key
    assert all(torch.equal(result.masters[name], master) for name, master in expected.masters.items())


def warm_up():
    """Pay for lazy imports and kernels. Beside a GPU, a process that has run autograd cannot fork."""
    for model_type in ("qwen3", "llava"):
        model_and_rows(Case(model_type))
    if not torch.cuda.device_count():
        reference(Case(steps=1))
