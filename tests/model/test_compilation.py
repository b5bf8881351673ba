"""Compiled graphs do not depend on the data, and exist before the first step."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from horizon import Trainer, TrainingArguments
from horizon.model import attention, kernel_checks
from horizon.model.blueprint import Blueprint
from horizon.model.kernels import Kernels
from tests.helpers import logged, padded, random_rows, tiny_config, tiny_model
from tests.model.parity import plain_model


def each_document(query, key, value, bounds):
    parts = []
    for start, stop in itertools.pairwise(bounds.tolist()):
        q, k, v = (tensor[start:stop].transpose(0, 1) for tensor in (query, key, value))
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    return torch.cat(parts, 1).transpose(0, 1).contiguous()


@torch.library.custom_op("horizon_tests::varlen", mutates_args=())
def varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bounds: torch.Tensor, longest: int
) -> torch.Tensor:
    assert longest >= bounds.diff().max()
    return each_document(query, key, value, bounds)


varlen.register_fake(lambda query, *_: query.new_empty(query.shape))
varlen.register_autograd(
    # Only the graphs matter here, so any gradient of the right shapes will do.
    lambda ctx, gradient: (gradient, *map(torch.zeros_like, ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3]),
)


@pytest.fixture
def compiler(monkeypatch, device):
    """On the CPU: tracing without code generation, which is slow, and a stand-in for the GPU's attention kernel."""
    torch._dynamo.reset()
    if device == "cpu":
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="aot_eager"))
        monkeypatch.setattr(kernel_checks, "trusted_kernels", lambda model, device: frozenset())
        monkeypatch.setattr(attention, "kernels_run", lambda device, dtype: dtype == torch.bfloat16)
        monkeypatch.setattr(
            attention, "_varlen", lambda q, k, v, at, *_: varlen(q, k, v, at.bounds, at.longest.shape[0])
        )
    yield
    torch._dynamo.reset()


class Compilations(TrainerCallback):
    def __init__(self):
        self.counts = []

    def note(self, *args, **kwargs):
        self.counts.append(counters["stats"]["unique_graphs"])

    on_init_end = on_train_begin = on_step_end = on_evaluate = note


def compilations(tmp_path, device, config, rows, data_collator=None, **settings):
    """How many graphs each stage added: start-up, then each step and evaluation."""
    settings = {"max_steps": 8, "per_device_train_batch_size": 5, "save_strategy": "no", "bf16": True} | settings
    args = TrainingArguments(output_dir=str(tmp_path), use_cpu=device == "cpu", torch_compile=True, **settings)
    watch = Compilations()
    trainer = Trainer(
        config, args, train_dataset=rows, eval_dataset=rows[:7], callbacks=[watch], data_collator=data_collator
    )
    trainer.train()
    trainer.close()
    return [after - before for before, after in itertools.pairwise(watch.counts)]


# The last step of an epoch is one row with one target.
ROWS = [*random_rows(20, longest=90), {"input_ids": [5, 6]}]
SMALL = {"num_hidden_layers": 2, "head_dim": 16}


@pytest.mark.parametrize(
    "settings", [{}, {"use_peft": True, "lora_target_modules": "q_proj,up_proj"}], ids=["full", "lora"]
)
def test_flat_steps_compile_nothing(compiler, tmp_path, device, settings):
    settings = settings | {"eval_strategy": "steps", "eval_steps": 4, "train_sampling_strategy": "sequential"}
    start, *steps, evaluation, a, b, c, d, again = compilations(
        tmp_path, device, tiny_config("qwen3", **SMALL), ROWS, **settings
    )
    assert start > 0 and evaluation > 0
    assert [*steps, a, b, c, d, again] == [0] * 9


def test_equal_rows_compile_before_the_first_step(compiler, tmp_path, device):
    rows = random_rows(20, shortest=32, longest=32)
    start, *steps = compilations(tmp_path, device, tiny_config("qwen3", **SMALL), rows)
    assert start > 0 and not any(steps)


def test_attention_without_the_kernel_stops_compiling(compiler, tmp_path, device):
    config = tiny_config("gemma2", layer_types=["sliding_attention", "full_attention"], **SMALL)
    start, *steps = compilations(tmp_path, device, config, ROWS[:20])
    assert start > 0 and not any(steps)


def test_a_users_collator_compiles_once(compiler, tmp_path, device):
    _, first, *steps = compilations(tmp_path, device, tiny_config("llama", **SMALL), ROWS[:20], padded)
    assert first > 0 and not any(steps)


def test_only_a_long_run_compiles_and_a_resumed_one_keeps_the_choice(compiler, monkeypatch, tmp_path, device, caplog):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = control.should_save = True

    def compiles(name, max_steps, resume=None):
        settings = {"max_steps": max_steps, "use_cpu": device == "cpu", "bf16": True, "logging_steps": 1}
        args = TrainingArguments(output_dir=str(tmp_path / name), **settings)
        torch._dynamo.reset()
        before = counters["stats"]["unique_graphs"]
        trainer = Trainer(tiny_model("qwen3", **SMALL), args, train_dataset=ROWS, callbacks=[Stop()])
        trainer.train(resume)
        assert len(logged(trainer, "loss")) == 1 + bool(resume)
        trainer.close()
        return counters["stats"]["unique_graphs"] > before

    if device == "cpu":  # As on a GPU, where compiling is the default.
        init = Blueprint.__init__

        def compiling(self, config, args, *others, **options):
            init(self, config, args, *others, **options)
            self.fused = args.torch_compile is None

        monkeypatch.setattr(Blueprint, "__init__", compiling)
    assert not compiles("short", 10) and "too short to repay" in caplog.text
    assert not compiles("short", 10**6, resume=True)
    assert compiles("long", 10**6) and compiles("long", 10, resume=True)
    manifest = json.loads((tmp_path / "long/checkpoint-2/checkpoint.json").read_text())
    assert manifest["run_state"]["planner"]["compiled"]


def test_compiling_does_not_show_a_dynamic_rope_longer_rows_than_the_run_has_met(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", lambda function, options: function)
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = plain_model(tiny_config("llama", rope_parameters=rope, max_position_embeddings=16))
    rows = [*random_rows(2, shortest=18, longest=20), *random_rows(30, shortest=60, longest=90)]
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    args = TrainingArguments(output_dir=str(tmp_path), use_cpu=True, torch_compile=True, **settings)
    loss = Trainer(model, args, train_dataset=rows).train().training_loss
    assert loss == pytest.approx(model(**padded(rows[:2])).loss.item(), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu"])
def test_every_thread_may_compile_more_graphs_than_torchs_default(compiler):
    kernels, sizes = Kernels(torch.device("cpu"), fused=True, random=False), range(12)
    # Each name needs a graph of its own.
    add_length = kernels.fuse(lambda x, name: x + len(name))
    before = counters["stats"]["unique_graphs"]
    for size in sizes:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(add_length, torch.zeros(1), "x" * size).result() == size
    assert counters["stats"]["unique_graphs"] - before == len(sizes)
