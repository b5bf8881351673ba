"""At default settings, rows of unequal length run flat, and give what plain transformers gives for padded ones."""

import math

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, TrainerCallback
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from horizon import Trainer, TrainingArguments
from horizon.data.packing import padded_width
from horizon.model.template import Template
from horizon.plan.workload import sample_mix
from horizon.stream.engine import Engine, batch_seed
from tests.helpers import logged, padded, random_rows, relative_error, tiny_config, tiny_model
from tests.model.parity import PADDED_ONLY, SUPPORTED, assert_same_step, plain_model, plain_step
from tests.model.parity import padded as padded_batch

ROWS = random_rows(12)
SETTINGS = {
    "use_cpu": True,
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "logging_steps": 1,
}


@pytest.fixture
def make(tmp_path, trainers):
    def make(model, rows=ROWS, *, callbacks=None, data_collator=None, eval_dataset=None, **settings):
        args = TrainingArguments(**{"output_dir": str(tmp_path / f"run{len(trainers)}")} | SETTINGS | settings)
        given = {"callbacks": callbacks, "data_collator": data_collator, "eval_dataset": eval_dataset}
        trainers.append(Trainer(model, args, train_dataset=rows, **given))
        return trainers[-1]

    return make


def batches_run(monkeypatch, work):
    """Every batch that `work` takes through the model."""
    seen, forward = [], Template.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            Template, "forward", lambda self, batch, pause: (seen.append(batch), forward(self, batch, pause))[1]
        )
        work()
    return seen


def gradients(trainer):
    store = trainer._load().store
    return {name: store.gradient(name).clone() for name, count in store.steps.items() if count}


@pytest.mark.parametrize("model_type", [name for name in SUPPORTED if name not in PADDED_ONLY] + ["lfm2", "jamba"])
def test_a_default_step_gives_the_gradients_of_padded_micro_batches(make, monkeypatch, model_type):
    config = tiny_config(model_type)
    model, generator = plain_model(config), torch.Generator().manual_seed(0)
    documents = [torch.randint(3, 250, (length,), generator=generator) for length in (21, 9, 7, 16, 70, 12)]
    trainer = make(model, [{"input_ids": ids.tolist(), "labels": [-100] * 2 + ids[2:].tolist()} for ids in documents])
    seen = batches_run(monkeypatch, trainer.train)
    if model_type in PADDED_ONLY:
        assert not any(batch.flat for batch in seen) and all(batch.labels.shape[1] % 8 == 0 for batch in seen)
    else:
        assert [(batch.flat, batch.padded_tokens) for batch in seen] == [(True, 135)]
    expected = plain_step(model, [padded_batch(documents[start : start + 2]) for start in (0, 2, 4)])
    assert_same_step((logged(trainer, "loss")[0], gradients(trainer)), expected)


def test_equal_rows_stay_rectangular_beside_an_unequal_evaluation_set(make, monkeypatch):
    model = tiny_model("llama")
    trainer = make(model, random_rows(6, shortest=24), eval_dataset=ROWS)
    (batch,) = batches_run(monkeypatch, trainer.evaluate)
    assert batch.flat and logged(trainer, "eval_loss") == pytest.approx([model(**padded(ROWS)).loss.item()], rel=1e-5)
    assert [batch.labels.shape for batch in batches_run(monkeypatch, trainer.train)] == [(6, 24)]


@pytest.mark.parametrize(
    ("model_type", "changes", "is_flat"),
    [
        ("mistral", {"sliding_window": 24}, True),
        ("mistral", {"sliding_window": 25}, False),
        ("gemma2", {"attn_implementation": "eager"}, True),
    ],
    ids=["window", "window-past-the-rows", "soft-cap"],
)
def test_equal_rows_run_flat_if_they_would_need_a_mask(make, monkeypatch, model_type, changes, is_flat):
    model, rows = tiny_model(model_type, **changes), random_rows(6, shortest=24)
    trainer = make(model, rows)
    assert [batch.flat for batch in batches_run(monkeypatch, trainer.train)] == [is_flat]
    assert logged(trainer, "loss") == pytest.approx([model(**padded(rows)).loss.item()], rel=1e-5)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_streams_and_log_probabilities_run_flat(make, monkeypatch):
    trainer = make(tiny_model("llama"), Stream())
    assert [batch.flat for batch in batches_run(monkeypatch, lambda: trainer.log_probabilities(ROWS))] == [True]
    assert [len(batch.lengths) for batch in batches_run(monkeypatch, trainer.train) if batch.flat] == [6]


def test_a_rope_that_follows_the_longest_row_keeps_the_micro_batches(make, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    model = tiny_model("llama", rope_parameters=rope, head_dim=8, max_position_embeddings=64)
    rows = [*random_rows(2, longest=12), *random_rows(4, shortest=17)]
    trainer = make(model, rows)
    assert [len(batch.lengths) for batch in batches_run(monkeypatch, trainer.train)] == [2, 2, 2]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    sum(model(**padded(rows[start : start + 2]), num_items_in_batch=targets).loss for start in (0, 2, 4)).backward()
    assert all(relative_error(gradients(trainer)[name], p.grad) < 1e-4 for name, p in model.named_parameters())


DROPOUT = {"resid_pdrop": 0.3, "embd_pdrop": 0.3}


def test_full_determinism_draws_the_masks_of_plain_transformers(make):
    model = tiny_model("gpt2", **DROPOUT).train()
    (trainer := make(model, full_determinism=True)).train()
    targets = sum(label != -100 for row in ROWS[:6] for label in row["labels"])
    for index in range(3):
        torch.manual_seed(batch_seed((trainer.args.seed, 0), index))
        model(**padded(ROWS[2 * index : 2 * index + 2]), num_items_in_batch=targets).loss.backward()
    assert all(relative_error(gradients(trainer)[name], p.grad) < 1e-4 for name, p in model.named_parameters())


def test_dropout_runs_flat_and_its_masks_are_replayed_and_resumed(make, monkeypatch, tmp_path):
    def run(activations, resume=None):
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "offload": {"activations": activations}}
        trainer = make(tiny_model("gpt2", **DROPOUT), **settings)
        assert all(
            batch.flat and len(batch.lengths) == 6 for batch in batches_run(monkeypatch, lambda: trainer.train(resume))
        )
        return gradients(trainer)

    kept, recomputed, resumed = run("keep"), run("recompute"), run("keep", tmp_path / "run0/checkpoint-1")
    assert all(torch.equal(kept[name], resumed[name]) for name in kept)
    assert all(relative_error(recomputed[name], kept[name]) < 1e-4 for name in kept if "c_attn.bias" not in name)


def test_flat_dropout_gives_the_losses_that_plain_dropout_gives(make):
    model, rows, steps = plain_model(tiny_config("gpt2", n_layer=1, **DROPOUT), noise=0.5), ROWS[:6], 60
    (trainer := make(model, rows, max_steps=steps, learning_rate=0)).train()
    with torch.no_grad():
        plain = np.array([model(**padded(rows)).loss.item() for _ in range(400)])
        steady = model.eval()(**padded(rows)).loss.item()
    ours, error = np.array(logged(trainer, "loss")), plain.std() / math.sqrt(steps)
    assert abs(ours.mean() - plain.mean()) < 4 * error < abs(steady - plain.mean())
    assert 0.6 < ours.std() / plain.std() < 1.5


def test_a_collators_batches_have_few_widths_and_the_same_gradients(make, monkeypatch):
    model, rows = tiny_model("gpt2"), random_rows(48, longest=60)
    trainer = make(model, rows, data_collator=padded, max_steps=8)
    assert {batch.labels.shape[1] for batch in batches_run(monkeypatch, trainer.train)} <= set(range(8, 65, 8))
    (first := make(model, rows, data_collator=padded)).train()
    model(**padded(rows[:6])).loss.backward()
    assert relative_error(gradients(first)["transformer.wpe.weight"], model.transformer.wpe.weight.grad) < 1e-5
    assert all(0 <= padded_width(length) - length < max(8, length / 8) for length in range(1, 5000))


def test_the_next_step_is_collated_during_this_one_and_its_failure_waits_for_it(make):
    events = []

    def collator(rows):
        events.append("collate")
        if events.count("collate") == 3:
            raise ZeroDivisionError
        return padded(rows)

    class Steps(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            events.append("step")

    trainer = make(
        tiny_model("llama"), data_collator=collator, callbacks=[Steps()], max_steps=5, gradient_accumulation_steps=1
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert events == ["collate", "collate", "step", "collate", "step"]


def test_the_plan_follows_the_real_lengths_and_a_rare_large_step_still_fits(make, monkeypatch):
    rows = [*random_rows(6, shortest=200, longest=200), *random_rows(594)]
    trainer = make(tiny_model("llama", max_position_embeddings=256), rows)
    workload, plan = trainer._setup.plan.workload, trainer._setup.plan.current
    assert workload.step_tokens == 1200 and 70 < workload.usual_step < 120 and plan.first_wave_tokens < 600
    schedules, execute = [], Engine.execute
    monkeypatch.setattr(Engine, "execute", lambda *args: (schedules.append(args[1]), execute(*args))[1])
    trainer.train()
    sizes = [sum(batch.tokens for batch in wave.batches) for wave in schedules[0].waves]
    assert sum(sizes) == 1200 and max(sizes) <= plan.first_wave_tokens


def test_sampled_steps_are_like_real_ones():
    generator = np.random.default_rng(1)
    lengths = generator.lognormal(math.log(400), 1, 54_000).clip(8, 4096).astype(np.int32)
    steps, mix = lengths.reshape(-1, 54).sum(1), sample_mix(lengths, 54)
    assert np.mean(mix.usual_steps) == pytest.approx(steps.mean(), rel=0.03) and (steps > mix.high_step).mean() < 0.02


def test_an_evaluation_batch_that_may_not_fit_is_named_before_training(make, caplog):
    long_rows = random_rows(4, shortest=1000, longest=1000)
    settings = {"data_collator": padded, "eval_dataset": long_rows, "offload": {"gpu_memory": "64MiB"}}
    make(tiny_model("llama"), per_device_eval_batch_size=1, **settings)
    assert "may not fit" not in caplog.text
    make(tiny_model("llama"), per_device_eval_batch_size=512, **settings)
    assert "lower per_device_eval_batch_size" in caplog.text


def test_rows_with_token_types_keep_the_mask_that_those_shape(make, monkeypatch):
    model = plain_model(tiny_config("gemma3"))
    rows = [row | {"token_type_ids": [int(label == -100) for label in row["labels"]]} for row in ROWS[:6]]
    trainer = make(model, rows)
    assert not any(batch.flat for batch in batches_run(monkeypatch, trainer.train))
    inputs = padded(rows)
    inputs["token_type_ids"] = (inputs["labels"] == -100).long() * inputs["attention_mask"]
    assert logged(trainer, "loss") == pytest.approx([model(**inputs).loss.item()], rel=1e-5)


@pytest.mark.parametrize(("name", "flat"), [("flash_attention_2", True), ("my_attention", False)])
def test_a_model_with_another_attention_implementation_trains(make, monkeypatch, name, flat):
    monkeypatch.setitem(AttentionInterface._global_mapping, "my_attention", sdpa_attention_forward)
    model = tiny_model("llama")
    expected = model(**padded(ROWS[:6])).loss.item()
    model.config._attn_implementation = name
    trainer = make(model)
    assert {batch.flat for batch in batches_run(monkeypatch, trainer.train)} == {flat}
    assert logged(trainer, "loss") == pytest.approx([expected], rel=1e-5)


def test_the_next_epoch_is_not_read_before_its_callbacks_have_run(make):
    class Curriculum(torch.utils.data.IterableDataset, TrainerCallback):
        length = 10

        def __iter__(self):
            return iter([{"input_ids": [5] * self.length}] * 6)

        def on_epoch_end(self, *args, **kwargs):
            self.length += 10

    rows = Curriculum()
    (trainer := make(tiny_model("llama"), rows, callbacks=[rows], max_steps=3)).train()
    assert logged(trainer, "num_input_tokens_seen") == [60, 180, 360]


def test_evaluation_collates_no_more_than_a_step_of_rows_whose_lengths_are_unknown(make, monkeypatch):
    collated, first = [], []

    def collator(rows):
        collated.extend(rows)
        return padded([ROWS[row["index"] % 12] for row in rows])

    rows, forward = [{"index": index} for index in range(100)], Template.forward
    trainer = make(tiny_model("llama"), rows, data_collator=collator, eval_dataset=rows, max_length=None)
    monkeypatch.setattr(Template, "forward", lambda *args: (first.append(len(collated)), forward(*args))[1])
    trainer.evaluate()
    assert first[0] == 8 * 3


def test_full_determinism_draws_each_packed_documents_attention_masks_in_turn(make):
    model = tiny_model("gpt2", num_hidden_layers=1, attn_pdrop=0.3).train()
    trainer = make(model, ROWS[:3], full_determinism=True, packing=True, max_length=128, gradient_accumulation_steps=1)
    trainer.train()
    targets = sum(label != -100 for row in ROWS[:3] for label in row["labels"])
    torch.manual_seed(batch_seed((trainer.args.seed, 0), 0))
    expected = sum(model(**padded([row]), num_items_in_batch=targets).loss.item() for row in ROWS[:3])
    assert logged(trainer, "loss") == pytest.approx([expected], rel=1e-6)
