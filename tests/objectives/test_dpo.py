"""Preference tuning against TRL's DPOTrainer."""

import copy
import dataclasses
import functools
import math
import shutil
import tempfile

import pytest
import torch
from datasets import Dataset

from horizon import Trainer, TrainingArguments, UsageError
from horizon.data import prepare, preview
from horizon.stream.engine import Engine
from horizon.train import evaluation
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import arguments, assistant, encode, tokenizer, trained, user, write_jsonl
from tests.helpers import logged, relative_error, tiny_model
from tests.manual import examples

TOKENIZER = tokenizer(adds_bos=True, pad_token="</s>")
SETTINGS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"max_steps": 2, "learning_rate": 1e-3, "max_grad_norm": 1e9, "beta": 0.3, "max_length": 44}
METRICS = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]
TEXTS = [(f"Sum {n}{'!' * n}", " a" + " yes" * (n % 4), f" b{'no ' * (5 - n)}.") for n in range(6)]
PAIRS = [{"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in TEXTS]


def small_model():
    return tiny_model("llama", num_hidden_layers=2, vocab_size=272)


@pytest.fixture
def make(tmp_path, trainers):
    def make(model=None, rows=PAIRS, eval_dataset=None, compute_loss=None, **settings):
        defaults = {"stage": "dpo", "output_dir": tmp_path / f"run{len(trainers)}", "torch_compile": False}
        args = TrainingArguments(**SETTINGS | defaults | settings)
        given = {"train_dataset": rows, "eval_dataset": eval_dataset, "compute_loss": compute_loss}
        trainers.append(Trainer(model or small_model(), args, processing_class=TOKENIZER, **given))
        return trainers[-1]

    return make


def trl_trainer(model, rows, **settings):
    trl = pytest.importorskip("trl")
    args = trl.DPOConfig(
        tempfile.mkdtemp(dir="."), report_to="none", gradient_checkpointing=False, **SETTINGS | settings
    )
    data = Dataset.from_list(rows)
    return trl.DPOTrainer(model, copy.deepcopy(model), args, None, data, data, processing_class=TOKENIZER)


@functools.cache
def trl_run(loss_type, label_smoothing=0.0, batch=6):
    """Two steps, since in the first the model equals the reference. Gives the logs and the second step's gradients."""
    model, gradients = small_model(), {}
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 6 // batch}
    trainer = trl_trainer(model, PAIRS, loss_type=[loss_type], label_smoothing=label_smoothing, **sizes)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda p, name=name: gradients.update({name: p.grad.clone()}))
    trainer.train()
    return trainer.state.log_history[:2], trainer.evaluate(), gradients


def assert_matches(trainer, logs, evaluation, gradients):
    for ours, theirs in zip(trainer.state.log_history, logs, strict=False):
        for name in (*METRICS, "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=2e-4, abs=5e-5), name
    assert logged(trainer, "rewards/accuracies")[1] == pytest.approx(logs[1]["rewards/accuracies"])
    for name, gradient in gradients.items():
        assert relative_error(trainer._load().store.gradient(name), gradient) < 1e-3, name
    metrics = trainer.evaluate(PAIRS)
    for name in (*METRICS, "rewards/accuracies"):
        assert metrics[f"eval_{name}"] == pytest.approx(evaluation[f"eval_{name}"], rel=2e-4, abs=5e-5), name


WAVES = {"batch_tokens": 88, "first_wave_tokens": 176, "wave_tokens": 88}


@pytest.mark.parametrize(
    ("loss_type", "settings", "plan"),
    [
        ("sigmoid", {}, {}),
        ("sigmoid", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}, WAVES),
        ("sigmoid", {"packing": True, "per_device_train_batch_size": 6}, {"batch_tokens": 170}),
        ("ipo", {"per_device_eval_batch_size": 4}, WAVES),
        ("hinge", {}, WAVES),
    ],
)
def test_loss_metrics_and_gradients_match_trl_however_the_step_is_cut(make, device, loss_type, settings, plan):
    trainer = make(loss_type=loss_type, use_cpu=device == "cpu", **settings)
    trainer._setup.plan.current = dataclasses.replace(trainer._setup.plan.current, **plan)
    trainer.train()
    first = {"sigmoid": math.log(2), "hinge": 1, "ipo": 1 / 0.6**2}[loss_type]
    assert logged(trainer, "loss")[0] == pytest.approx(first, abs=1e-5)
    assert_matches(trainer, *trl_run(loss_type))


def test_two_ranks_match_trl_and_one_rank_resumes_them(make, tmp_path):
    trainer = make(num_processes=2, per_device_train_batch_size=3, save_strategy="steps", save_steps=1)
    trainer.train()
    assert_matches(trainer, *trl_run("sigmoid"))
    resumed = make()
    resumed.train(tmp_path / "run0/checkpoint-1")
    assert_matches(resumed, *trl_run("sigmoid"))


def test_label_smoothing_matches_trls_formula(make):
    trainer = make(label_smoothing=0.2)
    trainer.train()
    # TRL smooths only in its `aot` loss, which for one pair at a time is the sigmoid loss.
    logs, _, gradients = trl_run("aot", 0.2, batch=1)
    assert logged(trainer, "loss") == pytest.approx([entry["loss"] for entry in logs], rel=1e-4)
    assert all(relative_error(trainer._load().store.gradient(name), value) < 1e-3 for name, value in gradients.items())


FORMS = {
    "chat": [
        *PAIRS,
        {**PAIRS[0], "prompt": [user("a"), assistant("b"), user("c")]},
        {**PAIRS[0], "prompt": [user("x" * 50)]},
    ],
    "implicit chat": [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in PAIRS],
    # The second prompt's last token merges with the reply's first.
    "text": [
        dict(zip(("prompt", "chosen", "rejected"), t, strict=True))
        for t in [TEXTS[1], ("Is ", "a", "c</s>"), ("Q", "y" * 60, "")]
    ],
    "implicit text": [
        {"chosen": c, "rejected": r} for c, r in [("It is red", "It is tan"), ("Go on", "Go only"), ("abc", "abd")]
    ],
}


@pytest.mark.parametrize("rows", FORMS.values(), ids=FORMS)
def test_pairs_are_tokenised_as_trl_does_from_a_list_a_table_and_a_file(rows):
    expected = []
    for row in trl_trainer(small_model(), rows).train_dataset:
        prompt = row["prompt_ids"]
        sides = [row["chosen_ids"], row["rejected_ids"]]
        expected.append([((prompt + ids)[:44], ([-100] * len(prompt) + ids)[:44]) for ids in sides])
    rows = [row | {"note": 7} for row in rows]
    path = write_jsonl("pairs.jsonl", rows)
    for given, datasets in ((rows, []), (Dataset.from_list(rows), []), (None, [path])):
        found = prepare(arguments(stage="dpo", max_length=44, datasets=datasets), TOKENIZER, None, given).train
        assert [[(d.input_ids.tolist(), d.labels.tolist()) for d in row.documents] for row in found] == expected
        assert found[0].columns == {"note": 7} and found.lengths.tolist() == [len(row) for row in found]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": [user("Hi"), assistant("Yes")], "rejected": [user("Hi"), assistant("No")]},
        {"prompt": "Hi", "chosen": assistant("Yes"), "rejected": [assistant("No")]},
        {"prompt": [{"from": "human", "value": "Hi"}], "chosen": "Yes", "rejected": "No"},
    ],
)
def test_mixed_forms_are_the_same_chat(row):
    sides = encode(TOKENIZER, row, stage="dpo").documents
    assert [trained(TOKENIZER, side) for side in sides] == [["Yes<|im_end|>\n"], ["No<|im_end|>\n"]]
    assert TOKENIZER.decode(sides[1].input_ids).startswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nNo")


def test_preview_shows_both_sides(capsys):
    path = write_jsonl("pairs.jsonl", [{"q": "Sky:", "good": " blue", "bad": " \x1b[red"}])
    args = arguments(
        stage="dpo", datasets=[{"path": path, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}}]
    )
    preview(args, TOKENIZER, prepare(args, TOKENIZER, None).train)
    shown = capsys.readouterr().out
    assert "Pair 1, chosen: 10 tokens, 5 trained ---\n<s>Sky:[[ blue</s>]]" in shown
    assert "Pair 1, rejected: 12 tokens, 7 trained ---\n<s>Sky:[[ \\x1b[red</s>]]" in shown


def test_the_plan_counts_both_sides_and_no_batch_outgrows_it(make, monkeypatch):
    sizes, execute = [], Engine.execute

    def record(self, schedule, *args):
        limit = 180 if torch.is_grad_enabled() else plan.forward_plan(plan.workload).batch_tokens
        sizes.extend((batch.padded_tokens / limit, len(batch.lengths)) for batch in schedule.batches)
        return execute(self, schedule, *args)

    trainer = make(per_device_train_batch_size=3, max_steps=-1, num_train_epochs=1)
    monkeypatch.setattr(Engine, "execute", record)
    plan = trainer._setup.plan
    assert plan.workload.step_tokens == 2 * sum(sorted(trainer._setup.data.train.lengths)[-3:])
    long_pair = dataclasses.replace(plan.workload, step_tokens=12000, row_tokens=2000, mix=None)
    assert plan.planner.search(long_pair).batch_tokens == 4000
    plan.current = dataclasses.replace(plan.current, batch_tokens=180)
    assert trainer.train().global_step == 2
    assert all(share <= 1 and documents % 2 == 0 for share, documents in sizes)


def test_dropout_is_off_for_the_run_alone(make, tmp_path):
    model = tiny_model("gpt2", n_layer=1, vocab_size=272, resid_pdrop=0.3, attn_pdrop=0.3)
    steady, noisy = make(model, max_steps=1), make(model, max_steps=1, disable_dropout=False)
    assert steady.train().training_loss == pytest.approx(math.log(2), abs=1e-5)
    assert noisy.train().training_loss != pytest.approx(math.log(2), abs=1e-4)
    steady.save_model(tmp_path / "saved")
    assert type(model.config).from_pretrained(tmp_path / "saved").resid_pdrop == model.config.resid_pdrop == 0.3


def test_a_resumed_run_refers_to_the_original_model(make, tmp_path, monkeypatch):
    settings = {"rows": PAIRS[:4], "max_steps": 4, "per_device_train_batch_size": 2}
    whole = make(**settings, eval_dataset=PAIRS[4:5], save_strategy="steps", save_steps=1)
    whole.evaluate(PAIRS[4:])
    shutil.copytree((whole.train(), tmp_path / "run0")[1], tmp_path / "moved")
    scored, score = [], evaluation.log_probabilities
    monkeypatch.setattr(
        evaluation,
        "log_probabilities",
        lambda setup, model, rows: score(setup, model, (scored.append(r) or r for r in rows)),
    )

    # Into another folder, with one evaluation pair that the checkpoint has never met.
    new_pair = {**PAIRS[0], "prompt": [user("New")]}
    resumed = make(**settings, eval_dataset=[new_pair, *PAIRS[4:]])
    resumed.train(tmp_path / "moved/checkpoint-2")
    assert len(scored) == 1
    for name in METRICS:
        assert logged(resumed, name) == logged(whole, name)
    assert resumed.evaluate(PAIRS[4:])["eval_loss"] == whole.evaluate(PAIRS[4:])["eval_loss"]
    metrics, original = resumed.evaluate([new_pair]), float(make().log_probabilities([new_pair])[0][0].sum())
    assert metrics["eval_rewards/chosen"] == pytest.approx(0.3 * (metrics["eval_logps/chosen"] - original), abs=1e-4)
    with pytest.raises(UsageError, match="no reference log-probabilities"):
        whole.evaluate([new_pair])

    damaged = tmp_path / "moved/checkpoint-2/reference.npy"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UsageError, match=r"reference\.npy does not match its checksum"):
        make(**settings).train(damaged.parent)


def test_an_adapter_refers_to_its_base_and_resumes(make, tmp_path):
    pytest.importorskip("peft")
    settings = {"use_peft": True, "lora_dropout": 0.5, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    whole, resumed = make(**settings), make(**settings)
    whole.train()
    resumed.train(tmp_path / "run0/checkpoint-1")
    first, second = logged(whole, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-5) and second < first - 0.01
    assert logged(resumed, "loss") == [first, second] and not whole._setup.blueprint.random


def test_the_manuals_own_loss_gets_pairs_and_the_reference(make):
    names = {}
    exec(*examples("preference-tuning.md", "python"), names)
    trainer = make(compute_loss=names["compute_loss"], max_steps=1)
    *scores, dropped = trainer.log_probabilities([*PAIRS, {**PAIRS[0], "prompt": [user("x" * 50)]}])
    expected = math.log(2) - torch.stack([chosen.mean() for chosen, _ in scores]).mean().item()
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert [len(side) for side in dropped] == [0, 0]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (PAIRS[0], {"stage": "sft"}, "is a preference pair. Set stage: dpo"),
        ({"text": "a"}, {}, "needs chosen and rejected, but there are only 'text'"),
        ({**PAIRS[0], "rejected": None}, {}, "'rejected' has no value"),
        ({**PAIRS[0], "rejected": []}, {}, "has no messages"),
        ({"chosen": [assistant("a")], "rejected": [assistant("b")]}, {}, "share no prompt"),
        ({"prompt": "a", "chosen": 1.5, "rejected": "b"}, {}, "chosen is 1.5, not text"),
        ({**PAIRS[0], "images": ["a.png"]}, {}, "text only"),
        (PAIRS[0], {"max_length": 4}, "no rows are left"),
        (PAIRS[0], {"streaming": True, "max_steps": 1}, "cannot stream"),
        (PAIRS[0], {"stage": "sft", "beta": 0.2}, "beta is a setting of preference tuning"),
        (PAIRS[0], {"loss_type": "ipo", "label_smoothing": 0.1}, "no meaning"),
        (PAIRS[0], {"loss_type": ["sigmoid", "aot"]}, "loss_type"),
        (PAIRS[0], {"train_on_inputs": True}, "only the replies"),
    ],
)
def test_mistakes_are_explained(row, settings, message):
    with pytest.raises(UsageError, match=message):
        encode(TOKENIZER, row, **{"stage": "dpo"} | settings)
