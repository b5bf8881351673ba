"""KTO against TRL's KTOTrainer."""

import copy
import dataclasses
import functools
import tempfile

import pytest
from datasets import Dataset, load_from_disk
from safetensors.torch import load_file

import horizon
from horizon import Trainer, TrainingArguments, UsageError
from horizon.data import prepare
from horizon.data.labelled import MISMATCHED
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import assistant, tokenizer, user, warnings, write_jsonl
from tests.helpers import logged, relative_error, tiny_model

TOKENIZER = tokenizer(adds_bos=True, pad_token="</s>")
SETTINGS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"max_steps": 2, "learning_rate": 1e-3, "max_grad_norm": 1e9, "beta": 0.3, "max_length": 38}
SETTINGS |= {"desirable_weight": 1.5, "undesirable_weight": 0.7, "per_device_eval_batch_size": 4}
SETTINGS |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
# The last micro-batch is short, and some replies are cut. Good replies are alike, so the baseline rises above 0.
TEXTS = [
    {"prompt": f"Sum {n}{'!' * n}", "completion": " yes" * (n % 5 + 1) if n % 3 else " no.", "label": bool(n % 3)}
    for n in range(8)
]
ROWS = [row | {"prompt": [user(row["prompt"])], "completion": [assistant(row["completion"])]} for row in TEXTS]
WAVES = {"batch_tokens": 76, "first_wave_tokens": 152, "wave_tokens": 76}
SIDES = ("rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected")


def small_model():
    return tiny_model("llama", num_hidden_layers=2, vocab_size=272)


@pytest.fixture
def make(tmp_path, trainers):
    def make(rows=ROWS, **settings):
        defaults = {"stage": "kto", "output_dir": tmp_path / f"run{len(trainers)}", "torch_compile": False}
        args = TrainingArguments(**SETTINGS | defaults | settings)
        trainers.append(Trainer(small_model(), args, train_dataset=rows, eval_dataset=rows, processing_class=TOKENIZER))
        return trainers[-1]

    return make


def trl_trainer(model, rows, **settings):
    trl, data = pytest.importorskip("trl"), Dataset.from_list(rows)
    args = trl.KTOConfig(
        tempfile.mkdtemp(dir="."), report_to="none", gradient_checkpointing=False, **SETTINGS | settings
    )
    return trl.KTOTrainer(model, copy.deepcopy(model), args, None, data, data, processing_class=TOKENIZER)


@functools.cache
def trl_run(**settings):
    """Two steps, since in the first the model equals the reference. Gives the logs and the second step's gradients."""
    model, gradients = small_model(), {}
    trainer = trl_trainer(model, ROWS, **settings)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda p, name=name: gradients.update({name: p.grad.clone()}))
    trainer.train()
    return trainer.state.log_history[:2], trainer.evaluate(), gradients


def assert_matches(trainer, logs, evaluation, gradients, more=()):
    for name in ("loss", "kl", "grad_norm", *more):
        assert logged(trainer, name) == pytest.approx([line[name] for line in logs], rel=2e-4, abs=5e-5), name
    for name, gradient in gradients.items():
        assert relative_error(trainer._load().store.gradient(name), gradient) < 1e-3, name
    metrics = trainer.evaluate()
    for name in ("eval_loss", "eval_kl"):
        assert metrics[name] == pytest.approx(evaluation[name], rel=2e-4, abs=5e-5), name


@pytest.mark.parametrize(("loss_type", "plan"), [("kto", {}), ("kto", WAVES), ("apo_zero_unpaired", WAVES)])
def test_loss_and_gradients_match_trl_however_the_step_is_cut(make, loss_type, plan):
    trainer = make(loss_type=loss_type)
    trainer._setup.plan.current = dataclasses.replace(trainer._setup.plan.current, **plan)
    trainer.train()
    assert (logged(trainer, "kl")[1] > 0.1) == (loss_type == "kto")
    assert_matches(trainer, *trl_run(loss_type=loss_type))


def test_a_negative_baseline_counts_as_0(make):
    trainer = make([row | {"label": False} for row in ROWS])
    trainer.train()
    assert logged(trainer, "rewards/rejected")[1] < -0.1 and logged(trainer, "kl")[1] == 0


def test_trls_names_give_trls_run_and_metrics(trainers):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    args = horizon.KTOConfig("out", **SETTINGS | sizes)
    trainers.append(horizon.KTOTrainer(small_model(), small_model(), args, None, ROWS, ROWS, TOKENIZER))
    trainers[0].train()
    assert_matches(trainers[0], *trl_run(**sizes), more=SIDES)


def test_ranks_share_a_baseline_as_in_trl(make):
    """TRL averages the ranks' micro-batches, which is the mean over all their mismatched rows."""
    trainer = make(num_processes=2, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    trainer.train()
    model = small_model()
    theirs = trl_trainer(model, ROWS, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    theirs._train_batch_size = theirs.args.per_device_train_batch_size = 8  # once the rows are mismatched in fours
    theirs.train()
    for name in ("loss", "kl", "grad_norm", *SIDES):
        assert logged(trainer, name) == pytest.approx(logged(theirs, name), rel=2e-4, abs=5e-5), name


@pytest.mark.parametrize("form", ["list", "file", "table"])
@pytest.mark.parametrize(("rows", "max_length"), [(ROWS, 38), ([*TEXTS, TEXTS[0] | {"completion": ""}], 16)])
def test_rows_and_mismatched_rows_are_trls(tmp_path, form, rows, max_length):
    theirs = trl_trainer(small_model(), rows, max_length=max_length)
    write_jsonl("rows.jsonl", rows)
    Dataset.from_list(rows).save_to_disk(tmp_path / "table")
    args = TrainingArguments(stage="kto", datasets=["rows.jsonl"], **SETTINGS | {"max_length": max_length})
    given = {"list": rows, "file": None, "table": load_from_disk(tmp_path / "table")}[form]
    ours = prepare(args, TOKENIZER, small_model().config, given).train
    assert max(ours.lengths) == max_length
    for row, example in zip(ours, theirs.train_dataset, strict=True):
        batch = theirs.data_collator([example])
        assert row.columns["label"] is example["label"]
        for prefix, document in (("", row), ("KL_", row.columns[MISMATCHED])):
            assert document.input_ids.tolist() == batch[f"{prefix}input_ids"][0].tolist()
            assert (document.labels != -100).tolist() == batch[f"{prefix}completion_mask"][0].bool().tolist()


def test_a_whole_chat_with_a_mapped_label_is_the_same_row():
    write_jsonl("rows.jsonl", [{"messages": r["prompt"] + r["completion"], "ok": int(r["label"])} for r in ROWS])
    args = TrainingArguments(stage="kto", datasets=[{"path": "rows.jsonl", "columns": {"label": "ok"}}])
    config = small_model().config
    assert prepare(args, TOKENIZER, config).fingerprint == prepare(args, TOKENIZER, config, ROWS).fingerprint


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ("TTTT", {}, "Every training row is labelled true"),
        ("FFFF", {}, "Every training row is labelled false"),
        ("TTTF", {}, "3 are labelled true and 1 false. For both to count equally, set undesirable_weight: 3."),
        ("TTFF", {"undesirable_weight": 4}, "set desirable_weight: 4."),
        ("TTTF", {"undesirable_weight": 3}, None),
    ],
)
def test_labels_out_of_balance_get_a_warning(caplog, labels, settings, message):
    rows = [row | {"label": label == "T"} for row, label in zip(TEXTS, labels, strict=False)]
    prepare(TrainingArguments(stage="kto", **settings), TOKENIZER, None, rows)
    assert [message in warning for warning in warnings(caplog)] == ([True] if message else [])


def test_a_mapped_label_that_is_missing_is_named():
    path = write_jsonl("rows.jsonl", [{"prompt": "a", "completion": "b", "kto_tag": True, "liked": False}])
    args = TrainingArguments(stage="kto", datasets=[{"path": path, "columns": {"label": "like"}}])
    with pytest.raises(UsageError, match="there is no column 'like'"):
        prepare(args, TOKENIZER, None)


def test_resuming_is_exact_and_needs_the_same_order(make, tmp_path):
    settings = {"max_steps": 4, "gradient_accumulation_steps": 1}
    make(save_strategy="steps", save_steps=2, **settings).train()
    resumed = make(**settings)
    resumed._score_with_original_model = lambda rows: pytest.fail("the checkpoint's scores were not used")
    resumed.train(tmp_path / "run0/checkpoint-2")
    resumed.save_model()
    expected, actual = (load_file(tmp_path / f"{name}/model.safetensors") for name in ("run0/checkpoint-4", "run1"))
    assert expected and all(actual[name].equal(tensor) for name, tensor in expected.items())
    with pytest.raises(UsageError, match="data set changed"):
        make(seed=1, **settings).train(tmp_path / "run0/checkpoint-2")


@pytest.mark.parametrize("weight", [1.0, 2.0])
def test_a_recipe_of_trls_with_a_labels_weight_is_for_kto(weight):
    args = TrainingArguments(dataset_name="rows.jsonl", beta=0.2, desirable_weight=weight)
    assert (args.stage, args.desirable_weight, args.learning_rate) == ("kto", weight, 1e-6)


def test_llama_factorys_weights_are_read():
    args = TrainingArguments(stage="kto", kto_chosen_weight=2, kto_rejected_weight=3)
    assert (args.desirable_weight, args.undesirable_weight, args.loss_type) == (2, 3, "kto")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_device_train_batch_size": 1}, "2 or more"),
        ({"train_sampling_strategy": "random"}, "shuffled only once"),
        ({"loss_type": "sigmoid"}, "Its KTO losses are kto, apo_zero_unpaired"),
        ({"sync_ref_model": True}, "sync_ref_model"),
        ({"pref_ftx": 0.1}, "pref_ftx"),
        ({"stage": "dpo"}, "desirable_weight is a setting of KTO"),
        ({"streaming": True}, "cannot stream"),
        ({"rows": [{"prompt": "a", "completion": "b"}]}, "needs a label"),
        ({"rows": [{"prompt": "a", "chosen": "b", "rejected": "c"}]}, "set stage: dpo"),
        ({"rows": [{"prompt": "a", "completion": "b", "label": 0.5}]}, "Write true or false"),
        ({"rows": [{"text": "a", "label": True}]}, "needs prompt and completion"),
        ({"rows": [{"messages": [user("a"), assistant("b"), user("c")], "label": True}]}, "End it with the reply"),
    ],
)
def test_what_cannot_work_is_refused(make, settings, message):
    with pytest.raises(UsageError, match=message):
        make(**settings)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_run(make):
    on_cpu, on_gpu = make(), make(use_cpu=False)
    on_cpu.train()
    on_gpu.train()
    for name in ("loss", "kl", "grad_norm", *SIDES):
        assert logged(on_gpu, name) == pytest.approx(logged(on_cpu, name), rel=1e-2, abs=2e-3), name
    assert on_gpu.evaluate()["eval_loss"] == pytest.approx(on_cpu.evaluate()["eval_loss"], rel=1e-2)
