"""Custom losses and the forward-only pass, against plain PyTorch."""

import copy
import dataclasses

import pytest
import torch

from horizon import Trainer, TrainingArguments, UsageError
from horizon.stream.model import StreamedModel
from tests.helpers import logged, padded, random_rows, relative_error, tiny_model
from tests.manual import examples

EXAMPLES = examples("custom-losses.md", "python")
SETTINGS = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "bf16": False, "torch_compile": False}


@pytest.fixture
def make(tmp_path, trainers):
    def make(model, rows, compute_loss=None, data_collator=None, **settings):
        args = TrainingArguments(output_dir=tmp_path / str(len(trainers)), **{"use_cpu": True} | SETTINGS | settings)
        trainers.append(
            Trainer(model, args, train_dataset=rows, compute_loss=compute_loss, data_collator=data_collator)
        )
        return trainers[-1]

    return make


def small_model():
    return tiny_model("llama", num_hidden_layers=2)


def scored_rows():
    return [row | {"weight": 0.25 * n, "advantage": n - 3.5} for n, row in enumerate(random_rows(8))]


def plain_scores(model, row):
    ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])[1:]
    losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels, reduction="none")
    return -losses[labels != -100]


def plain_weighted(model, start, rows):
    scores = [plain_scores(model, row) for row in rows]
    weights = torch.cat([torch.full_like(score, row["weight"]) for score, row in zip(scores, rows, strict=True)])
    return {"loss": -(weights * torch.cat(scores)).mean()}


def plain_clipped(model, start, rows):
    ratios = [(plain_scores(model, row) - plain_scores(start, row).detach()).exp() for row in rows]
    bounded = [
        r.clamp(max=1.2) if row["advantage"] > 0 else r.clamp(min=0.8) for r, row in zip(ratios, rows, strict=True)
    ]
    gains = torch.stack([row["advantage"] * ratio.mean() for ratio, row in zip(bounded, rows, strict=True)])
    return {"loss": -gains.mean(), "clip_ratio": ((torch.cat(ratios) - 1).abs() > 0.2).float().mean()}


@pytest.mark.parametrize(
    ("example", "plain"), list(zip(EXAMPLES, (plain_weighted, plain_clipped), strict=True)), ids="12"
)
def test_the_manuals_examples_train_as_plain_pytorch_does(example, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, rows = small_model(), scored_rows()
    start, names = copy.deepcopy(model), {"model": model, "rows": rows}
    exec(example, names)
    trainer = names["trainer"]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step, entry in enumerate(trainer.state.log_history[:3]):
        optimizer.param_groups[0]["lr"] = trainer.args.learning_rate * (1 - step / 3)
        expected = plain(model, start, rows)
        expected["loss"].backward()
        expected["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for name, value in expected.items():
            assert entry[name] == pytest.approx(value.item(), rel=1e-4, abs=1e-6), name
    assert entry.get("clip_ratio", 1) > 0
    for (name, after), before in zip(model.named_parameters(), start.parameters(), strict=True):
        assert relative_error(trainer._load().store.master(name) - before, after - before) < 2e-3, name
    trainer.close()


def uneven(log_probabilities, columns, totals):
    """Depends on the order of the tokens, on the row's columns, and on both totals."""
    ramp = torch.arange(1, len(log_probabilities) + 1, device=log_probabilities.device)
    loss = columns["weight"] * (ramp * log_probabilities).mean().square() / totals.rows
    return {"loss": loss - log_probabilities.sum() / totals.targets, "mean_weight": columns["weight"] / totals.rows}


def plain_uneven(model, rows):
    scores = [plain_scores(model, row) for row in rows]
    squares = [(score * (1 + torch.arange(len(score)))).mean() ** 2 for score in scores]
    return (torch.tensor([row["weight"] for row in rows]) * torch.stack(squares)).mean() - torch.cat(scores).mean()


def with_weights(rows):
    return padded(rows) | {"weight": [row["weight"] for row in rows]}


SPLITS = {
    "whole": ({}, {}),
    "waves": ({}, {"batch_tokens": 24, "first_wave_tokens": 48, "wave_tokens": 24}),
    "packed": ({"packing": True, "max_length": 32}, {"batch_tokens": 50}),
    "collator": (
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "data_collator": with_weights},
        {},
    ),
}


@pytest.mark.parametrize(("settings", "plan"), SPLITS.values(), ids=SPLITS)
def test_nothing_depends_on_how_the_step_is_cut(make, device, settings, plan):
    model, rows = small_model(), scored_rows()
    trainer = make(model, rows, uneven, use_cpu=device == "cpu", per_device_eval_batch_size=1, **settings)
    trainer._setup.plan.current = dataclasses.replace(trainer._setup.plan.current, **plan)
    for ours, row in zip(trainer.log_probabilities(rows * 2), rows * 2, strict=True):
        torch.testing.assert_close(ours, plain_scores(model, row).detach(), rtol=1e-4, atol=1e-4)
    loss = plain_uneven(model, rows)
    loss.backward()
    metrics = trainer.evaluate(rows)
    assert (metrics["eval_loss"], metrics["eval_mean_weight"]) == pytest.approx((loss.item(), 0.875), rel=1e-5)
    trainer.train()
    assert logged(trainer, "loss") + logged(trainer, "mean_weight") == pytest.approx([loss.item(), 0.875], rel=1e-5)
    for name, parameter in model.named_parameters():
        assert relative_error(trainer._load().store.gradient(name), parameter.grad) < 1e-4, name


def test_log_probabilities_follow_training_and_keep_dropped_rows_in_place(make):
    model, rows = tiny_model("gpt2", n_layer=1, resid_pdrop=0.5), random_rows(3)
    trainer = make(model, rows, learning_rate=1e-2)
    trainer.train()
    scores = trainer.log_probabilities([rows[0], {"input_ids": [5, 6], "labels": [-100, -100]}, rows[1]])
    with torch.no_grad():
        for name, parameter in model.eval().named_parameters():
            parameter.copy_(trainer._load().store.master(name))
        torch.testing.assert_close(scores, [plain_scores(model, rows[0]), torch.zeros(0), plain_scores(model, rows[1])])
    assert trainer.log_probabilities([]) == []


def test_a_repeated_step_counts_its_metrics_once(make, monkeypatch):
    run, failures = StreamedModel.forward_backward, []

    def fail_once(*args, **kwargs):
        result = run(*args, **kwargs)
        if not failures:
            failures.append(True)
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(StreamedModel, "forward_backward", fail_once)
    trainer = make(small_model(), scored_rows(), uneven, max_steps=2, logging_steps=2)
    trainer.train()
    assert failures and logged(trainer, "mean_weight") == pytest.approx([0.875])


@pytest.mark.parametrize(
    ("compute_loss", "message"),
    [
        ("mse", "cannot be called"),
        (lambda scores, *_: scores, r"has shape \[\d+\]"),
        (lambda scores, *_: None, "is a NoneType"),
        (lambda scores, *_: scores.sum().detach(), "no loss that depends"),
        (lambda scores, *_: {"nll": scores.sum()}, "no loss that depends"),
        (lambda scores, *_: {"loss": scores.sum(), "step": 1}, "cannot name a metric 'step'"),
    ],
)
def test_a_mistaken_loss_is_explained(make, compute_loss, message):
    with pytest.raises(UsageError, match=message):
        make(small_model(), random_rows(2), compute_loss).train()
