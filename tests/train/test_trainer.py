"""The trainer against `transformers.Trainer` and plain PyTorch."""

import copy
import dataclasses
import json
import math
import threading
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

from horizon import HorizonError, Trainer, TrainingArguments, UsageError
from horizon.model.skeleton import build_skeleton
from horizon.model.units import plan_units
from horizon.optim import Optimizer, adamw
from horizon.stream.gradients import Gradients
from horizon.stream.model import StreamedModel
from horizon.stream.streams import Stream
from horizon.verify.gate import TESTED_MODEL_TYPES
from tests.engine_helpers import planned
from tests.helpers import logged, padded, random_rows, relative_error, tiny_config, tiny_model

SHARED = {
    "use_cpu": True,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "train_sampling_strategy": "sequential",
    "disable_tqdm": True,
}


@pytest.fixture
def make(tmp_path, trainers):
    def make(model, rows, *, callbacks=None, eval_dataset=None, **settings):
        args = TrainingArguments(output_dir=str(tmp_path / f"run{len(trainers)}"), **SHARED | settings)
        trainers.append(Trainer(model, args, train_dataset=rows, eval_dataset=eval_dataset, callbacks=callbacks))
        return trainers[-1]

    return make


def whole_state(trainer):
    store = trainer._load().store
    return torch.cat([arena.bytes for arena in (store.weight_arena, *store.state_arenas.values())])


def assert_same_weights(trainer, model, start, tolerance=1e-3):
    """Relative to how far training moved each tensor, which is far stricter than relative to its size."""
    for name, parameter in model.named_parameters():
        ours, theirs = trainer._load().store.master(name) - start[name], parameter.detach() - start[name]
        if name.endswith("c_attn.bias"):  # The keys' third has a gradient of zero, whose rounding noise Adam amplifies.
            ours, theirs = (change.view(3, -1)[::2] for change in (ours, theirs))
        assert relative_error(ours, theirs) < tolerance, name


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"max_steps": 20, "warmup_steps": 3}),
        ("qwen3", {"max_steps": 20, "lr_scheduler_type": "cosine", "warmup_steps": 0.1}),
        # Five steps an epoch, the last of them short.
        ("gpt2", {"num_train_epochs": 4, "adam_beta2": 0.95}),
    ],
)
def test_twenty_steps_equal_transformers_trainer(make, tmp_path, model_type, settings):
    model, rows = tiny_model(model_type), random_rows(27)
    start = copy.deepcopy(model.state_dict())
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    ours = make(model, rows, **settings)
    output = ours.train()
    args = transformers.TrainingArguments(str(tmp_path / "plain"), optim="adamw_torch", **SHARED | settings)
    theirs = transformers.Trainer(model, args, train_dataset=rows, data_collator=padded)
    expected = theirs.train()

    assert output.global_step == expected.global_step == 20
    assert output.training_loss == pytest.approx(expected.training_loss, rel=1e-5)
    assert min(logged(theirs, "grad_norm")) > SHARED["max_grad_norm"]
    for key in ("loss", "grad_norm", "learning_rate", "epoch"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=2e-5), key
    assert_same_weights(ours, model, start)


def test_the_same_parameters_decay_as_in_transformers():
    for model_type in sorted(TESTED_MODEL_TYPES):
        model = build_skeleton(tiny_config(model_type), torch.float32)
        decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))
        for entry in plan_units(model).trainable:
            assert entry.spec.decays == (entry.spec.name in decaying), (model_type, entry.spec.name)


def plain_step(model, rows):
    loss = model(**padded(rows)).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SHARED["max_grad_norm"])
    torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0).step()
    return loss.item(), norm.item()


@pytest.mark.parametrize(("batch_size", "accumulation"), [(8, 1), (2, 4), (1, 8)])
def test_the_split_of_a_step_changes_nothing(make, batch_size, accumulation):
    model, rows = tiny_model("qwen3"), random_rows(8)
    start = copy.deepcopy(model.state_dict())
    split = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    trainer = make(model, rows, max_steps=1, weight_decay=0, **split)
    trainer._setup.batcher.batching = dataclasses.replace(trainer._setup.batcher.batching, micro_batches="keep")
    trainer.train()
    loss, norm = plain_step(model, rows)
    assert norm > SHARED["max_grad_norm"]
    assert logged(trainer, "loss") + logged(trainer, "grad_norm") == pytest.approx([loss, norm], rel=1e-5)
    assert_same_weights(trainer, model, start)


def test_the_loss_is_a_mean_over_the_steps_targets(make):
    model = tiny_model("llama")
    rows = [{"input_ids": list(range(3, 4 + count)), "labels": list(range(3, 4 + count))} for count in (2, 50)]
    trainer = make(
        model, rows, eval_dataset=rows, max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2
    )
    total = sum(count * model(**padded([row])).loss.item() for row, count in zip(rows, (2, 50), strict=True))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(total / 52, rel=1e-6)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([total / 52], rel=1e-6)


def test_bf16_masters_and_moments_equal_torch_adamw_fed_the_same_gradients(make, monkeypatch, device):
    model = tiny_model("qwen3")
    masters = {name: parameter.detach().clone().requires_grad_() for name, parameter in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.0 if "norm" in name else 0.1} for name, p in masters.items()]
    optimizer, submit = torch.optim.AdamW(groups, lr=1e-3), Optimizer.submit

    def mirrored(self, *args):
        for name, master in masters.items():
            master.grad = self._store.gradient(name).float()
        assert torch.nn.utils.clip_grad_norm_(masters.values(), 0.5) > 0.5
        optimizer.step()
        submit(self, *args)

    monkeypatch.setattr(Optimizer, "submit", mirrored)
    settings = {"use_cpu": device == "cpu", "bf16": True, "torch_compile": False, "lr_scheduler_type": "constant"}
    trainer = make(model, random_rows(40), max_steps=20, per_device_train_batch_size=2, **settings)
    trainer.train()
    for name, master in masters.items():
        assert trainer._load().store.weight(name).dtype == torch.bfloat16
        assert relative_error(trainer._load().store.master(name), master) < 1e-6
        with trainer._load().store.state(name) as state:
            for kind in ("exp_avg", "exp_avg_sq"):
                assert relative_error(state[kind], optimizer.state[master][kind].flatten()) < 1e-6


def spoil_last_gradient(monkeypatch, steps):
    """Put an infinity in the embedding's gradient, which is the last one computed."""
    add, calls = Gradients.add, []

    def spoiled(self, parameter, gradient):
        if self._names[parameter] == "model.embed_tokens.weight":
            calls.append(len(calls) + 1 in steps)
            gradient[5, 0] += math.inf if calls[-1] else 0
        add(self, parameter, gradient)

    monkeypatch.setattr(Gradients, "add", spoiled)
    return calls


@pytest.mark.parametrize("max_grad_norm", [0.5, 0])
def test_a_step_with_an_infinite_gradient_changes_nothing(make, monkeypatch, caplog, max_grad_norm):
    rows, settings = random_rows(4, shortest=24), {"per_device_train_batch_size": 2, "max_grad_norm": max_grad_norm}
    clean = make(tiny_model("llama"), rows, max_steps=1, lr_scheduler_type="constant", **settings)
    clean.train()
    calls = spoil_last_gradient(monkeypatch, {2})
    with planned(gradients="host"):  # A ring cannot skip.
        trainer = make(tiny_model("llama"), rows, max_steps=2, lr_scheduler_type="constant", **settings)
    trainer.train()
    assert calls == [False, True]
    assert (
        torch.equal(whole_state(trainer), whole_state(clean))
        and trainer._load().store.steps == clean._load().store.steps
    )
    assert logged(trainer, "skipped_steps") == [1] and "Step 2 was skipped" in caplog.text


def test_several_infinite_gradients_in_a_row_stop_the_run(make, monkeypatch):
    calls = spoil_last_gradient(monkeypatch, {1, 2, 3, *range(5, 20)})
    with pytest.raises(HorizonError, match="5 steps in a row"):
        make(tiny_model("llama"), random_rows(4, shortest=24), max_steps=20).train()
    assert len(calls) == 9


def test_saving_and_evaluating_wait_for_a_slow_update(make, monkeypatch, tmp_path):
    def run(name, **settings):
        class Save(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 1:
                    trainer.save_model(tmp_path / name)

        rows = random_rows(8)
        trainer = make(tiny_model("llama"), rows, eval_dataset=rows, callbacks=[Save()], **settings)
        trainer.train()
        return logged(trainer, "eval_loss"), load_file(tmp_path / name / "model.safetensors")

    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    expected_losses, expected = run("synchronous", offload={"synchronous": True}, **settings)
    update = adamw.update
    monkeypatch.setattr(adamw, "update", lambda *args: (time.sleep(0.02), update(*args)))
    losses, saved = run("slow", **settings)
    assert losses == expected_losses and len(losses) == 1
    assert all(torch.equal(saved[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("lane", ["upload", "compute", "drain", "update", "batch"])
@pytest.mark.parametrize("failing_call", [1, 9])
def test_an_exception_on_any_thread_reaches_the_caller(make, monkeypatch, lane, failing_call):
    trainer, threads = make(tiny_model("llama"), random_rows(8), max_steps=3), []

    def failing(work):
        def run(*args, **kwargs):
            if threading.current_thread().name.startswith(f"horizon-{lane}"):
                threads.append(threading.current_thread())
                if len(threads) == (2 if lane == "batch" and failing_call > 1 else failing_call):
                    raise ZeroDivisionError("planted")
            return work(*args, **kwargs)

        return run

    submit, rotary = Stream.submit, transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    monkeypatch.setattr(Stream, "submit", lambda self, label, work, *after: submit(self, label, failing(work), *after))
    monkeypatch.setattr(adamw, "update", failing(adamw.update))
    monkeypatch.setattr(rotary, "forward", failing(rotary.forward))
    with pytest.raises(ZeroDivisionError, match="planted"):
        trainer.train()
    trainer.close()
    assert not any(thread.is_alive() for thread in threads)


def test_an_interrupt_in_the_middle_of_a_step_leaves_no_thread_waiting(make, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    trainer = make(
        tiny_model("gpt2", resid_pdrop=0.1),
        random_rows(8),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
    )
    monkeypatch.setattr(Gradients, "drain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.close()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("horizon")]


def test_a_step_that_runs_out_of_memory_is_planned_again(make, monkeypatch, caplog):
    rows = random_rows(8)
    expected = make(tiny_model("llama"), rows, max_steps=2)
    expected.train()
    drain, failures = Gradients.drain, [torch.OutOfMemoryError("planted")]

    def failing(self, unit, *args, **kwargs):
        if failures and unit.name == "model.layers.1":
            raise failures.pop()
        drain(self, unit, *args, **kwargs)

    monkeypatch.setattr(Gradients, "drain", failing)
    trainer = make(tiny_model("llama"), rows, max_steps=2, offload={"gpu_memory": "1GiB"})
    trainer.train()
    assert "ran out of memory" in caplog.text and trainer._setup.plan.current.budget_bytes < 2**30
    assert torch.equal(whole_state(trainer), whole_state(expected))


def test_callbacks_see_the_events_that_transformers_gives_them(make, tmp_path):
    def recorder():
        events = (
            "train_begin",
            "epoch_begin",
            "step_begin",
            "optimizer_step",
            "step_end",
            "epoch_end",
            "evaluate",
            "train_end",
        )
        seen = []
        methods = {
            f"on_{name}": lambda self, args, state, *a, name=name, **k: seen.append((name, state.global_step))
            for name in events
        }
        return type("Recorder", (transformers.TrainerCallback,), methods)(), seen

    rows, settings = (
        random_rows(5),
        {"num_train_epochs": 1.5, "per_device_train_batch_size": 2, "eval_strategy": "epoch"},
    )
    (ours, seen), (theirs, expected) = recorder(), recorder()
    make(tiny_model("llama"), rows, eval_dataset=rows, callbacks=[ours], **settings).train()
    args = transformers.TrainingArguments(str(tmp_path / "plain"), **SHARED | settings)
    transformers.Trainer(
        tiny_model("llama"), args, train_dataset=rows, eval_dataset=rows, data_collator=padded, callbacks=[theirs]
    ).train()
    assert seen == expected


def test_a_trained_model_loads_and_the_passed_one_is_untouched(make):
    model, rows = tiny_model("qwen3"), random_rows(8)
    start = copy.deepcopy(model.state_dict())
    trainer = make(model, rows, eval_dataset=rows, max_steps=10, learning_rate=1e-2)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(trainer.args.output_dir)
    assert loaded(**padded(rows)).loss.item() == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-5)
    assert trainer.evaluate()["eval_loss"] < before - 0.5
    assert all(torch.equal(tensor, start[name]) for name, tensor in model.state_dict().items())
    with open(f"{trainer.args.output_dir}/trainer_state.json") as file:  # noqa: PTH123
        assert json.load(file)["global_step"] == 10


def test_the_seed_decides_the_run(make):
    def run(seed):
        config = tiny_config("gpt2", resid_pdrop=0.1)
        trainer = make(
            config,
            random_rows(8),
            max_steps=3,
            per_device_train_batch_size=2,
            train_sampling_strategy="random",
            seed=seed,
        )
        trainer.train()
        return whole_state(trainer)

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


def test_too_little_host_memory_is_refused_before_anything_is_allocated(make, monkeypatch):
    monkeypatch.setattr(StreamedModel, "__init__", lambda *args, **kwargs: pytest.fail("the store was allocated"))
    config = tiny_config("llama", hidden_size=4096, intermediate_size=16384, num_hidden_layers=8)
    with pytest.raises(UsageError, match=r"needs 24\.\d GiB of host memory and 1 GiB is available.*bf16: true"):
        make(config, random_rows(2, shortest=24), offload={"host_memory": "1GiB"})


def test_training_goes_on_unfused_with_no_compiler(make, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: pytest.fail("compiled"))
    trainer = make(tiny_model("llama"), random_rows(2), max_steps=1, torch_compile=True)
    assert math.isfinite(trainer.train().training_loss)
    assert caplog.text.count("No C compiler") == 1


@pytest.mark.parametrize("shortest", [24, 6], ids=["equal", "mixed"])
def test_cudnn_attention_is_left_out_for_rows_of_mixed_length(make, monkeypatch, shortest):
    enabled, add = set(), Gradients.add
    trainer = make(tiny_model("llama"), random_rows(4, shortest=shortest), max_steps=1)
    monkeypatch.setattr(
        Gradients, "add", lambda *args: (enabled.add(torch.backends.cuda.cudnn_sdp_enabled()), add(*args))
    )
    trainer.train()
    assert enabled == {shortest == 24} and torch.backends.cuda.cudnn_sdp_enabled()
