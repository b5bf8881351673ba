"""Distillation against TRL's DistillationTrainer and plain PyTorch."""

import dataclasses
import functools
import json
import tempfile

import pytest
import torch
from datasets import Dataset, load_from_disk
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from horizon import Trainer, TrainingArguments, UsageError
from horizon.config.dataclass_arguments import read_dataclass
from horizon.data import prepare
from horizon.objectives.distill import _prompt_of
from horizon.optim import Optimizer
from horizon.stream.model import StreamedModel
from horizon.train.models import TrainerModels
from horizon.train.teacher import Teacher
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import assistant, stock, tokenizer, user, write_jsonl
from tests.helpers import logged, padded, random_rows, relative_error, tiny_model

TOKENIZER = tokenizer(pad_token="</s>")
ROWS = random_rows(6)
SETTINGS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"max_steps": 1, "learning_rate": 1e-3, "max_grad_norm": 1e9, "per_device_train_batch_size": 6}
WAVES = {"batch_tokens": 24, "first_wave_tokens": 48, "wave_tokens": 24, "head_tokens": 5}
CHATS = [{"prompt": [user(f"Sum {n}{'!' * n}")], "completion": [assistant(f"It is {n}.")]} for n in range(6)]


def student(**changes):
    return tiny_model("llama", **{"num_hidden_layers": 2, "vocab_size": 272, "initializer_range": 0.1} | changes)


def teacher(**changes):
    """Of another architecture and width, with logits large enough for its soft cap to matter."""
    settings = {"num_hidden_layers": 2, "layer_types": None, "vocab_size": 272, "hidden_size": 48}
    settings["attn_implementation"] = "eager"  # Older transformers leave the attention's cap out under sdpa.
    return tiny_model("gemma2", 1, **settings | {"final_logit_softcapping": 2.0, "initializer_range": 0.2} | changes)


def saved(model, folder, words=TOKENIZER):
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@pytest.fixture
def make(tmp_path, trainers):
    def make(model=None, teacher_model=None, rows=ROWS, eval_dataset=None, words=TOKENIZER, **settings):
        defaults = {"stage": "distill", "output_dir": tmp_path / f"run{len(trainers)}", "torch_compile": False}
        if "teacher_model_name_or_path" not in settings:
            teacher_model = teacher_model or teacher()
        given = {"train_dataset": rows, "eval_dataset": eval_dataset, "teacher_model": teacher_model}
        args = TrainingArguments(**SETTINGS | defaults | settings)
        trainers.append(Trainer(model or student(), args, processing_class=words, **given))
        return trainers[-1]

    return make


@functools.cache
def trl_step(beta, temperature):
    """TRL's loss, entropy and gradients, with the rows' replies in place of those that it would sample."""
    trl, model = pytest.importorskip("trl"), student()
    settings = SETTINGS | {"beta": beta, "temperature": temperature, "gradient_checkpointing": False}
    args = trl.DistillationConfig(tempfile.mkdtemp(dir="."), report_to="none", **settings)
    trainer = trl.DistillationTrainer(model, teacher(), args, Dataset.from_list(CHATS), processing_class=TOKENIZER)
    batch = padded(ROWS)
    # Each row's first token stands for the prompt, and the mask for tools leaves out the rest of it.
    inputs = {"prompt_ids": batch["input_ids"][:, :1], "prompt_mask": batch["attention_mask"][:, :1]}
    inputs |= {"completion_ids": batch["input_ids"][:, 1:], "completion_mask": batch["attention_mask"][:, 1:]}
    loss = trainer.compute_loss(model.train(), inputs | {"tool_mask": (batch["labels"][:, 1:] != -100).long()})
    loss.backward()
    return loss.item(), trainer._metrics["train"]["entropy"][0], {n: p.grad for n, p in model.named_parameters()}


def plain_step(model, other, rows=ROWS, cross_entropy_weight=0.0, temperature=1.0):
    """KL(teacher, student) over the ids that both have."""
    batch = padded(rows)
    output, is_target = model(**batch), batch["labels"][:, 1:] != -100
    logits = output.logits, other.eval()(**batch).logits.detach()
    size = min(each.shape[-1] for each in logits)
    ours, theirs = ((each[:, :-1][is_target][:, :size] / temperature).log_softmax(1) for each in logits)
    loss = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    (loss := loss + cross_entropy_weight * output.loss).backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_matches(trainer, loss, gradients):
    assert logged(trainer, "loss")[0] == pytest.approx(loss, rel=2e-5)
    for name, gradient in gradients.items():
        assert relative_error(trainer._load().store.gradient(name), gradient) < 1e-4, name


def replan(trainer, **changes):
    trainer._setup.plan.current = dataclasses.replace(trainer._setup.plan.current, **changes)


@pytest.mark.parametrize(
    ("beta", "temperature", "plan"), [(0, 1.0, {}), (0, 1.0, WAVES), (0.5, 2.0, WAVES), (0.2, 1.0, {}), (1, 0.7, WAVES)]
)
def test_loss_and_gradients_match_trl_however_the_step_is_cut(make, beta, temperature, plan):
    trainer = make(beta=beta, temperature=temperature)
    loss, entropy, gradients = trl_step(beta, temperature)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(loss, rel=2e-5)
    replan(trainer, **plan)
    trainer.train()
    assert_matches(trainer, loss, gradients)
    assert logged(trainer, "entropy") == pytest.approx([entropy], rel=1e-5)


def test_two_ranks_match_trl_and_share_one_teacher(make, tmp_path):
    folder = saved(teacher(), tmp_path / "teacher")
    settings = {"beta": 0.5, "temperature": 2.0, "per_device_train_batch_size": 3}
    trainer = make(teacher_model_name_or_path=folder, num_processes=2, **settings)
    loss, _, gradients = trl_step(0.5, 2.0)
    # One row leaves the second rank with nothing to do.
    alone = make(**settings).evaluate(ROWS[:1])["eval_loss"]
    assert trainer.evaluate(ROWS[:1])["eval_loss"] == pytest.approx(alone, rel=1e-5)
    trainer.train()  # Only the first rank loads the teacher, so the second's rows are right only if it is shared.
    assert_matches(trainer, loss, gradients)


@pytest.mark.parametrize(("ours", "theirs"), [(272, 288), (288, 272)])
def test_padded_vocabularies_and_the_cross_entropy_match_plain_pytorch(make, tmp_path, ours, theirs):
    def capped_student():
        return teacher(vocab_size=ours, hidden_size=32, final_logit_softcapping=3.0)

    other = student(vocab_size=theirs)
    trainer = make(capped_student(), saved(other, tmp_path / "teacher"), cross_entropy_weight=0.3, temperature=2.0)
    loss, gradients = plain_step(capped_student(), other, cross_entropy_weight=0.3, temperature=2.0)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(loss, rel=2e-5)
    trainer.train()
    assert_matches(trainer, loss, gradients)


def test_a_routers_loss_stays_out_unless_it_is_asked_for(make):
    def experts():
        return tiny_model("mixtral", vocab_size=272, num_hidden_layers=1, output_router_logits=True)

    trainer, asked = make(experts()), make(experts(), router_aux_loss_coef=0.1)
    trainer.train()
    asked.train()
    assert_matches(trainer, *plain_step(experts(), teacher()))
    assert logged(asked, "loss")[0] > logged(asked, "divergence")[0] + 0.1


def test_a_teacher_that_cannot_take_flat_batches_gets_padded_ones(make, monkeypatch):
    monkeypatch.setattr("horizon.train.teacher.may_run_flat", lambda *_, **__: False)
    other = tiny_model("gpt2", vocab_size=272, num_hidden_layers=1, initializer_range=0.2)
    trainer = make(teacher_model=other)
    assert trainer._setup.batcher.batching.flat
    trainer.train()
    assert_matches(trainer, *plain_step(student(), other))


def test_the_teacher_runs_while_the_update_is_queued(make, monkeypatch):
    trainer, events = make(max_steps=3), []

    def record(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or original(*args))

    record(Teacher, "forward")
    record(Optimizer, "wait")
    trainer.train()
    assert events[events.index("forward") :][:4] == ["forward", "forward", "forward", "wait"]


def test_units_kept_on_the_device_stay_beside_the_teacher_and_change_nothing(make, monkeypatch):
    plain, keeping, kept = make(max_steps=3), make(max_steps=3, offload={"gpu_state": "auto"}), []
    plain.train()
    forward = Teacher.forward

    def count_kept(self, model, groups, plan, held):
        states = forward(self, model, groups, plan, held)
        kept.append(len(held.kept))
        return states

    monkeypatch.setattr(Teacher, "forward", count_kept)
    keeping.train()
    assert kept[0] == 0 < kept[1] == kept[2]
    assert logged(keeping, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-5)


def test_the_teachers_pass_is_repeated_after_running_out_of_memory(make, monkeypatch, caplog):
    trainer, forward, failures = make(), StreamedModel.forward, [torch.OutOfMemoryError()]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return forward(*args)

    monkeypatch.setattr(StreamedModel, "forward", fail_once)
    trainer.train()
    assert not failures and "in the teacher's pass" in caplog.text
    assert_matches(trainer, *plain_step(student(), teacher()))


@pytest.mark.parametrize("rows", [CHATS, [{"prompt": row["prompt"]} for row in CHATS]], ids=["chats", "prompts"])
def test_with_lmbda_1_the_student_learns_on_its_own_replies(make, rows):
    settings = {"lmbda": 1, "max_completion_length": 4, "top_k": 1, "cross_entropy_weight": 0}
    trainer, model, replied = make(rows=rows, **settings), student(), []
    for row in CHATS:
        prompt = TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=4, do_sample=False, eos_token_id=[])[0].tolist()
        replied.append({"input_ids": ids, "labels": [-100] * (len(ids) - 4) + ids[-4:]})
    loss, gradients = plain_step(model, teacher(), replied)
    if rows is not CHATS:
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss, rel=2e-5)
    trainer.train()
    assert_matches(trainer, loss, gradients)


def test_sampling_follows_the_settings_and_ends_before_an_id_that_the_teacher_lacks(make, tmp_path, monkeypatch):
    generate, calls = TrainerModels.generate, []

    def with_padding(self, prompts, sampling, seed):
        calls.append((sampling, seed))
        return [dataclasses.replace(reply, ids=[5, 6, 280, 7]) for reply in generate(self, prompts, sampling, seed)]

    monkeypatch.setattr(TrainerModels, "generate", with_padding)
    settings = {"lmbda": 1, "max_completion_length": 4, "temperature": 0.7, "top_p": 0.9, "max_steps": 2}
    trainer = make(student(vocab_size=288), saved(teacher(), tmp_path / "teacher"), CHATS, **settings)
    trainer.train()
    assert logged(trainer, "completions/mean_length") == [2, 2]
    (sampling, first_seed), (_, second_seed) = calls
    assert (sampling.temperature, sampling.top_p) == (0.7, 0.9) and first_seed != second_seed
    assert TOKENIZER.convert_tokens_to_ids("<|im_end|>") in sampling.stop_ids


def prompts_to_sample(words, rows, **settings):
    args = TrainingArguments(**{"stage": "distill", "lmbda": 0.5} | settings)
    return [words.decode(_prompt_of(row)) for row in prepare(args, words, None, rows).train]


@pytest.mark.parametrize("form", ["list", "file", "table"])
@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3_thinking_2507", "laguna"])
def test_a_reply_is_sampled_from_the_templates_own_prompt(tmp_path, template, form):
    words, chat = tokenizer(stock(template)), [user("One?"), assistant("1."), user("Two?")]
    rows = [{"messages": [*chat, assistant("2.")], "id": 7}]
    Dataset.from_list(rows).save_to_disk(tmp_path / "table")
    given = {"list": rows, "file": None, "table": load_from_disk(tmp_path / "table")}[form]
    files = [write_jsonl("rows.jsonl", rows)]
    prepare(TrainingArguments(stage="distill", datasets=files), words, None, given)  # Its cache has no prompts.
    expected = words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert prompts_to_sample(words, given, datasets=files) == [expected]


def test_the_prompt_is_that_of_the_last_reply_which_is_trained():
    chat = [user("One?"), assistant("1."), user("Two?"), assistant("2."), user("Three?" * 20)]
    rows = [{"messages": [*chat, assistant("3.")]}, {"messages": [*chat[:3], assistant("2.", weight=0)]}]
    expected = [TOKENIZER.apply_chat_template(chat[:n], add_generation_prompt=True, tokenize=False) for n in (3, 1)]
    assert prompts_to_sample(TOKENIZER, rows, max_length=100) == expected


def test_a_text_prompt_stays_whole_and_may_be_one_token():
    rows = [{"prompt": "Q", "completion": "xy"}, {"prompt": "Say ", "completion": "a"}]  # " a" is one token.
    assert prompts_to_sample(TOKENIZER, rows) == ["Q", "Say "]


def test_with_lmbda_1_a_chat_wins_over_a_copy_of_its_question():
    rows = [{"prompt": "Why?", "messages": [user("Why?"), assistant("So.")]}, {"prompt": "How?", "completion": ""}]
    chat = TOKENIZER.apply_chat_template([user("Why?")], add_generation_prompt=True, tokenize=False)
    assert prompts_to_sample(TOKENIZER, rows, lmbda=1) == [chat, "How?"]
    mapped = [{"path": write_jsonl("rows.jsonl", rows), "columns": {"prompt": "prompt"}}]
    assert prompts_to_sample(TOKENIZER, None, lmbda=1, datasets=mapped) == ["Why?", "How?"]
    unanswered = [
        {"path": write_jsonl("open.jsonl", [{"messages": [user("Why?")]}]), "columns": {"prompt": "messages"}}
    ]
    assert prompts_to_sample(TOKENIZER, None, lmbda=1, datasets=unanswered) == [chat]


def test_log_completions_shows_the_replies_since_the_last_line(make):
    settings = {"lmbda": 0.5, "max_completion_length": 3, "max_steps": 3, "logging_steps": 3}
    trainer = make(rows=CHATS, log_completions=True, num_completions_to_print=2, **settings)
    trainer.train()
    (samples,) = logged(trainer, "samples")
    assert len(samples) == 2 and all("Sum" in each["prompt"] and each["completion"] for each in samples)


def test_trls_config_means_the_students_own_replies():
    config = pytest.importorskip("trl").DistillationConfig("out", use_cpu=True, teacher_model_name_or_path="teacher")
    args = TrainingArguments(**read_dataclass(config, bf16_model=False))
    assert (args.stage, args.teacher_model_name_or_path, args.beta, args.lmbda) == ("distill", "teacher", 1, 1)


def test_resuming_is_exact_and_needs_the_same_teacher(make, tmp_path):
    settings = {"rows": CHATS, "lmbda": 0.5, "max_completion_length": 3, "max_steps": 4}
    settings |= {"per_device_train_batch_size": 2, "cross_entropy_weight": 0.5}
    whole = make(save_strategy="steps", save_steps=1, **settings)
    whole.train()
    lines = whole.state.log_history[:4]
    assert ["completions/mean_length" in line for line in lines] == [False, True, False, True]
    assert [line["loss"] > line["divergence"] + 1 for line in lines] == [True, False, True, False]
    resumed, checkpoint = make(**settings), tmp_path / "run0/checkpoint-1"
    resumed.train(checkpoint)
    resumed.save_model()
    expected, actual = (load_file(tmp_path / f"{name}/model.safetensors") for name in ("run0/checkpoint-4", "run1"))
    assert expected.keys() == student().state_dict().keys()
    assert all(actual[name].equal(tensor) for name, tensor in expected.items())
    for changes in ({"initializer_range": 0.3}, {"final_logit_softcapping": 5.0}):
        with pytest.raises(UsageError, match="the teacher changed"):
            make(teacher_model=teacher(**changes), **settings).train(checkpoint)


def test_tokenizers_that_differ_are_refused_before_loading(make, tmp_path, monkeypatch):
    monkeypatch.setattr(StreamedModel, "load", lambda *_: pytest.fail("weights were loaded"))
    longer, reordered = tokenizer(), json.loads(TOKENIZER.backend_tokenizer.to_str())
    longer.add_tokens(["<think>"])
    reordered["model"]["merges"].reverse()
    reordered = type(TOKENIZER)(tokenizer_object=TOKENIZER.backend_tokenizer.from_str(json.dumps(reordered)))
    cases = {
        "id 263 is nothing for the student and '<think>' for the teacher": longer,
        "merge 1 is": reordered,
        "the text .Hello": tokenizer(adds_bos=True),
    }
    for number, (difference, words) in enumerate(cases.items()):
        with pytest.raises(UsageError, match=difference):
            make(teacher_model_name_or_path=saved(teacher(), tmp_path / f"teacher{number}", words))
    with pytest.raises(UsageError, match="the teacher has no tokenizer"):
        make(teacher_model=teacher(vocab_size=288))
    with pytest.raises(UsageError, match="no tokenizer to show that the teacher knows added_tokens"):
        make(added_tokens=["<new>"], words=tokenizer(pad_token="</s>"))


def test_an_adapter_as_the_teacher_is_refused_with_the_way_to_merge_it(make, tmp_path):
    get_peft_model(student(), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UsageError, match=r"The teacher .* is an adapter: make a model of it with `horizon merge`"):
        make(teacher_model_name_or_path=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_model_name_or_path": None}, "needs a teacher"),
        ({"stage": "sft"}, "teacher_model is for distillation"),
        ({"stage": "dpo", "lmbda": 0.5}, "lmbda is a setting of distillation"),
        ({"offload": {"host_memory": "64KiB"}}, "smaller student or teacher"),
        ({"beta": 1.5}, "beta cannot be above 1"),
        ({"seq_kd": True}, "seq_kd"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"lmbda": 0.5, "packing": True}, "Remove packing"),
        ({"lmbda": 1, "cross_entropy_weight": 1}, "trains on none"),
        ({"lmbda": 0.5, "rows": [{"prompt": "Why?"}]}, "nothing to train on"),
        ({"lmbda": 0.5, "rows": [{"text": "Plain text."}]}, "needs a prompt to reply to"),
        ({"rows": [{"text": "A cat.", "image": "cat.png"}]}, "stage: distill takes text only"),
    ],
)
def test_what_cannot_work_is_refused(make, settings, message):
    with pytest.raises(UsageError, match=message):
        make(**settings).train()


def test_a_teachers_weight_that_is_not_finite_is_named_before_the_first_step(make):
    spoilt = teacher()
    spoilt.model.layers[1].mlp.up_proj.weight.data[2, 3] = torch.nan
    with pytest.raises(UsageError, match=r"The teacher has NaN .* model\.layers\.1\.mlp\.up_proj\.weight:"):
        make(teacher_model=spoilt).train()


def test_rows_that_the_teacher_cannot_read_are_refused(make, tmp_path):
    with pytest.raises(UsageError, match=r"For the teacher.*only 16 positions"):
        make(teacher_model=tiny_model("gpt2", vocab_size=272, max_position_embeddings=16))
    folder = saved(teacher(), tmp_path / "teacher")
    with pytest.raises(UsageError, match="For the teacher, a row holds 280"):
        make(student(vocab_size=288), folder, rows=[{"input_ids": [5, 280, 6]}]).train()
    with pytest.raises(UsageError, match="the run could replace it"):
        make(teacher_model=folder, output_dir=folder, overwrite_output_dir=True).train()


@pytest.mark.parametrize(("role", "message"), [("model", "no more positions"), ("teacher_model", "For the teacher")])
def test_a_prompt_with_no_room_for_a_reply_is_refused_before_loading(make, monkeypatch, role, message):
    rows = [{"prompt": "Q" * length, "completion": "a"} for length in (2, 3, 25)]
    short = {role: tiny_model("gpt2", vocab_size=272, max_position_embeddings=32).config}
    monkeypatch.setattr("horizon.train.trainer.LoadedModel", None)
    with pytest.raises(UsageError, match=message):
        make(rows=rows, lmbda=0.25, max_completion_length=16, max_steps=4, **short).train()


def test_evaluation_rows_need_no_prompt_since_they_keep_their_text(make):
    held_out = [{"text": "Plain text."}]
    sampling = make(rows=CHATS, eval_dataset=held_out, lmbda=0.5, max_completion_length=3)
    assert sampling.evaluate()["eval_loss"] == pytest.approx(make(eval_dataset=held_out).evaluate()["eval_loss"])
    assert sampling.train().global_step == 1


@pytest.mark.gpu
def test_on_a_gpu_it_matches_plain_pytorch_and_samples(make):
    trainer = make(use_cpu=False, cross_entropy_weight=0.3)
    loss, gradients = plain_step(student(), teacher(), cross_entropy_weight=0.3)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(loss, rel=1e-3)
    replan(trainer, **WAVES)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([loss], rel=1e-3)
    assert all(relative_error(trainer._load().store.gradient(name), value) < 5e-3 for name, value in gradients.items())
    settings = {"rows": CHATS, "lmbda": 0.5, "beta": 0.5, "max_completion_length": 3, "max_steps": 3}
    exact, rounded = make(**settings), make(use_cpu=False, bf16=True, **settings)
    exact.train()
    rounded.train()
    assert logged(rounded, "loss")[0] == pytest.approx(logged(exact, "loss")[0], rel=0.05)
    assert len(logged(rounded, "completions/mean_length")) == 1 and all(0 < x < 1 for x in logged(rounded, "loss"))
