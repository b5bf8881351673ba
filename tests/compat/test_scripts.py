"""Scripts that were written for TRL, run once on TRL and once with only the import changed."""

import copy
import dataclasses
import json
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, HfArgumentParser

import horizon
from horizon import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, UsageError
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import assistant, talk, tokenizer, user
from tests.helpers import logged, random_rows, relative_error, tiny_model
from tests.train.runs import at

pytestmark = pytest.mark.filterwarnings("ignore")

CHATS = [talk(number) for number in range(8)]
QUESTIONS = [{"question": f"What is {n}{'?' * n}", "answer": "It is " + "so " * (n % 3)} for n in range(8)]
PAIRS = [
    {"prompt": [user(f"Sum {n}{'!' * n}")], "chosen": [assistant("yes" * (n % 4 + 1))], "rejected": [assistant("no")]}
    for n in range(8)
]
SETTINGS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
# With Adam's usual epsilon, a gradient that is zero but for rounding would take a whole step.
SETTINGS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-5}


@pytest.fixture
def base():
    return save_base("llama")


def save_base(model_type):
    tiny_model(model_type, num_hidden_layers=2, vocab_size=272).save_pretrained("base")
    tokenizer(pad_token="</s>").save_pretrained("base")
    return "base"


def as_text(row):
    return f"Q: {row['question']}\nA: {row['answer']}"


def sft_script(library, rows=CHATS, formatting_func=None, collate=False, **settings):
    args = library.SFTConfig(library.__name__, **SETTINGS | settings)
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained("base")) if collate else None
    data = Dataset.from_list(rows)
    trainer = library.SFTTrainer("base", args, collator, data, data, formatting_func=formatting_func)
    return finish(trainer)


def adapted(seed=0, size=None, **settings):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(size, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "use_rslora": True, "target_modules": "all-linear"} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def lora_script(library, **settings):
    model = adapted(**settings)
    data = Dataset.from_list(CHATS)
    trainer = library.SFTTrainer(model, library.SFTConfig(library.__name__, **SETTINGS), None, data, data)
    finish(trainer)
    model.save_pretrained(f"{library.__name__}-own")
    return trainer


def dpo_script(library, **settings):
    model, reference = (AutoModelForCausalLM.from_pretrained("base") for _ in range(2))
    args = library.DPOConfig(library.__name__, **SETTINGS | settings)
    data = Dataset.from_list(PAIRS)
    trainer = library.DPOTrainer(model, reference, args=args, train_dataset=data, eval_dataset=data)
    finish(trainer)
    model.save_pretrained(f"{library.__name__}-own")
    return trainer


def finish(trainer):
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.print("Done.", trainer.hub_model_id)
    if hasattr(transformers.Trainer, "end"):  # transformers 5.17 lacks it.
        trainer.end()
    return trainer


def assert_same_logs(ours, theirs, names):
    for name in names:
        assert logged(ours, name) and logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3, abs=1e-5), (
            name
        )


def assert_same_training(ours, theirs):
    """Compares what training changed, since the weights themselves would be close after any short run."""

    def change(folder):
        model = AutoModelForCausalLM.from_pretrained("base")
        start = torch.nn.utils.parameters_to_vector(model.parameters()).clone()
        if Path(folder, "adapter_config.json").exists():
            model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
        else:
            model = AutoModelForCausalLM.from_pretrained(folder)
        return torch.nn.utils.parameters_to_vector(model.parameters()) - start

    assert change(theirs).norm() > 0.1
    assert relative_error(change(ours), change(theirs)) < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": QUESTIONS, "formatting_func": as_text, "max_length": 24, "weight_decay": 0.1, "warmup_steps": 1},
        {"rows": [{"prompt": row["question"], "completion": row["answer"]} for row in QUESTIONS], "collate": True},
        {"rows": [{"instruction": row["question"], "output": "no", "text": as_text(row)} for row in QUESTIONS]},
        {"rows": [{"conversations": [user("Hi"), assistant("no")], "text": as_text(row)} for row in QUESTIONS]},
        {"rows": [row | {"conversations": [user("Hi")]} for row in QUESTIONS], "formatting_func": as_text},
    ],
    ids=["chats", "formatting_func", "collator", "text beside alpaca", "text beside turns", "formatted turns"],
)
def test_an_sft_script_gives_trls_losses_and_weights(base, options):
    ours, theirs = sft_script(horizon, **options), sft_script(trl, **options)
    assert_same_logs(ours, theirs, ["loss", "grad_norm", "learning_rate", "eval_loss", "eval_mean_token_accuracy"])
    assert_same_training("horizon", "trl")
    assert "train_loss" in json.loads(Path("horizon/all_results.json").read_text())


def test_a_mixture_of_experts_gets_trls_router_loss():
    save_base("qwen3_moe")
    ours, theirs = (sft_script(library, router_aux_loss_coef=0.5) for library in (horizon, trl))
    assert_same_logs(ours, theirs, ["loss", "grad_norm"])
    assert_same_training("horizon", "trl")


@pytest.mark.parametrize("through_trainer", [False, True])
def test_accumulation_cannot_change_once_it_has_scaled_the_router_loss(through_trainer):
    def changed(weight):
        args = SFTConfig(str(weight), **SETTINGS, router_aux_loss_coef=weight, max_steps=1)
        trainer = SFTTrainer("base", args, train_dataset=CHATS)
        (trainer.args if through_trainer else args).gradient_accumulation_steps = 4
        return trainer

    save_base("qwen3_moe")
    with pytest.raises(UsageError, match=r"gradient_accumulation_steps cannot change.*router's loss"):
        changed(0.5).train()
    assert changed(0.0).train().global_step == 1


def test_token_accuracy_is_trls(base):
    ours, theirs = (sft_script(library, gradient_accumulation_steps=1) for library in (horizon, trl))
    assert max(logged(theirs, "mean_token_accuracy")) > 0.1
    assert_same_logs(ours, theirs, ["mean_token_accuracy"])


@pytest.mark.parametrize("saved", [None, ["lm_head", "1.mlp"]], ids=str)
def test_a_lora_script_gives_trls_losses_and_weights(base, saved):
    ours, theirs = (lora_script(library, modules_to_save=saved) for library in (horizon, trl))
    assert_same_logs(ours, theirs, ["loss", "grad_norm", "eval_loss"])
    assert_same_training("horizon", "trl")
    assert_same_training("horizon-own", "trl")


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=str)
def test_a_script_resumes_although_it_draws_another_adapter_and_other_new_rows(base, saved):
    for seed, resume in enumerate([None, "0/checkpoint-2"]):
        model = adapted(seed, 280, modules_to_save=saved)
        # peft keeps them in a set, whose order differs from process to process.
        model.peft_config["default"].target_modules = sorted(model.peft_config["default"].target_modules, reverse=seed)
        args = SFTConfig(str(seed), **SETTINGS | {"save_strategy": "steps", "save_steps": 2})
        trainer = SFTTrainer(model, args, train_dataset=CHATS)
        trainer.train(resume)
        trainer.save_model()
    torch.testing.assert_close(*(load_file(f"{seed}/adapter_model.safetensors") for seed in "01"), rtol=0, atol=0)


def test_an_adapter_that_peft_would_train_otherwise_is_refused(base):
    model = adapted()
    model.merge_adapter()
    with pytest.raises(UsageError, match="unmerge_adapter"):
        SFTTrainer(model, train_dataset=CHATS)
    model.unmerge_adapter()
    model.base_model.model.model.layers[1].requires_grad_(False)
    with pytest.raises(UsageError, match=r"layers\.1\..* is frozen"):
        SFTTrainer(model, train_dataset=CHATS)


def test_the_base_is_no_reference_for_a_trained_adapter(base):
    adapted(init_lora_weights=False).save_pretrained("adapter")
    with pytest.raises(UsageError, match="ref_model differs"):
        DPOTrainer(base, base, DPOConfig(adapter_name_or_path="adapter", **SETTINGS), train_dataset=PAIRS)
    DPOTrainer(adapted(), base, DPOConfig(**SETTINGS), train_dataset=PAIRS).close()


def test_a_model_that_was_passed_in_stops_where_a_reply_ends(base):
    model, words = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    before = model.generation_config.eos_token_id
    SFTTrainer(model, SFTConfig("out", max_steps=1, **SETTINGS), train_dataset=CHATS).train()
    assert model.generation_config.eos_token_id == [before, words.convert_tokens_to_ids("<|im_end|>")]


def test_the_tokenizer_may_be_saved_before_the_model_but_no_other_is_replaced(base):
    words = AutoTokenizer.from_pretrained(base)
    trainer = SFTTrainer(base, SFTConfig("out", **SETTINGS), train_dataset=CHATS, processing_class=words)
    words.save_pretrained("final")
    trainer.save_model("final")
    assert AutoTokenizer.from_pretrained("final").chat_template == words.chat_template
    tokenizer(eos="<end>").save_pretrained("other")
    with pytest.raises(UsageError, match="did not write"):
        trainer.save_model("other")


def test_a_change_that_the_loop_would_miss_is_not_silent(base, caplog):
    class OwnLog(SFTTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"own": 1})

    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = OwnLog(model, SFTConfig("out", **SETTINGS), train_dataset=CHATS)
    assert caplog.text.count("overrides") == caplog.text.count("OwnLog overrides log") == 1
    with pytest.raises(UsageError, match="train_dataset would have no effect"):
        trainer.train_dataset = CHATS[:4]
    model.lm_head.requires_grad_(False)
    with pytest.raises(UsageError, match="frozen or unfrozen after"):
        trainer.train()


def test_an_adapter_in_the_place_of_a_model_is_told_from_one(base):
    model = adapted()
    model.save_pretrained("adapter")
    for given, message in [("adapter", "as adapter_name_or_path"), (model.get_base_model(), "pass the PeftModel")]:
        with pytest.raises(UsageError, match=message):
            SFTTrainer(given, SFTConfig("out", **SETTINGS), train_dataset=CHATS)


@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing": 0.2},
        {"loss_type": ["apo_zero", "sft"], "loss_weights": [1.0, 0.3]},
        {"loss_type": ["apo_down", "robust", "sigmoid"], "label_smoothing": 0.2, "beta": 0.4},
    ],
    ids=str,
)
def test_a_dpo_script_gives_trls_losses_and_weights(base, settings):
    ours, theirs = dpo_script(horizon, **settings), dpo_script(trl, **settings)
    names = ["loss", "grad_norm", "mean_token_accuracy", "eval_loss", "eval_mean_token_accuracy"]
    assert_same_logs(ours, theirs, names)
    assert_same_training("horizon", "trl")
    assert_same_training("horizon-own", "trl")


def test_peft_config_is_the_adapter_that_is_saved(base, capsys):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], use_rslora=True)
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), copy.deepcopy(config))
    trainer = SFTTrainer(base, SFTConfig("out", **SETTINGS), train_dataset=CHATS, peft_config=config)
    assert trainer.model.get_nb_trainable_parameters()[0] == plain.get_nb_trainable_parameters()[0]
    trainer.model.print_trainable_parameters()
    assert f"{plain.get_nb_trainable_parameters()[0]:,}" in capsys.readouterr().out
    trainer.train()
    trainer.model.save_pretrained("adapter")
    saved = peft.LoraConfig.from_pretrained("adapter")
    for name in ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora"):
        assert getattr(saved, name) == getattr(config, name), name
    with pytest.raises(AttributeError, match="save_model"):
        trainer.model.generate()
    trainer.model.merge_and_unload().save_pretrained("merged", max_shard_size="2GB")
    assert not Path("merged/adapter_config.json").exists()
    assert_same_training("merged", "adapter")


@pytest.mark.parametrize("name", ["SFTConfig", "DPOConfig"])
def test_the_configs_have_trls_defaults(name):
    ours, theirs = getattr(horizon, name)(), getattr(trl, name)(use_cpu=True)
    added = {field.name for field in dataclasses.fields(ours)} - set(vars(transformers.TrainingArguments(use_cpu=True)))
    for key in {*added, "learning_rate", "logging_steps", "output_dir"}:
        assert getattr(ours, key) == getattr(theirs, key), key
    # Every field of TRL's can be given, at least at its default.
    values = {field.name: getattr(theirs, field.name) for field in dataclasses.fields(theirs)}
    getattr(horizon, name)(**values)


def test_a_config_is_parsed_extended_and_changed_as_a_dataclass(base):
    @dataclasses.dataclass
    class Extended(SFTConfig):
        note: str = ""

    words = ["--output_dir", "out", "--max_steps", "1", "--note", "mine", "--use_cpu", "--deepspeed", "zero3.json"]
    (args,) = HfArgumentParser(Extended).parse_args_into_dataclasses(words)
    args.model_init_kwargs = {"dtype": torch.float32, "device_map": "auto", "quantization_config": None}
    args.offload = {"synchronous": True}
    with args.main_process_first():
        trainer = SFTTrainer(base, args, train_dataset=CHATS)
    args.max_steps = 2
    assert trainer.train().global_step == 2
    assert trainer.args.offload.synchronous and trainer.args.torch_compile is None
    args.max_length = 8
    with pytest.raises(UsageError, match="max_length cannot change"):
        trainer.train()


def test_older_spellings_are_read_and_a_misspelt_key_is_refused(base):
    args = SFTConfig(max_seq_length=20, warmup_ratio=0.25, use_cpu=True)
    trainer = SFTTrainer(base, args, train_dataset=CHATS)
    assert (trainer.args.max_length, trainer.args.warmup_steps) == (20, 0.25)
    with pytest.raises(UsageError, match="Did you mean 'learning_rate'"):
        SFTConfig(lerning_rate=1e-3)


def test_transformers_own_arguments_give_its_losses_and_cut_no_row(base):
    rows = [*random_rows(7), {"input_ids": [5] * 1100, "labels": [5] * 1100}]
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(base))
    trainers = []
    for library in (horizon, transformers):
        args = transformers.TrainingArguments(library.__name__, lr_scheduler_type="cosine", **SETTINGS)
        model = AutoModelForCausalLM.from_pretrained(base)
        own = {"data_collator": collator} if library is transformers else {}
        trainers.append(library.Trainer(model, args, train_dataset=rows, **own))
        trainers[-1].train()
    assert_same_logs(*trainers, ["loss", "grad_norm", "learning_rate"])


def test_named_evaluation_sets_have_trls_metrics_and_choose_the_best_model(base):
    sets = DatasetDict(seen=Dataset.from_list(CHATS[:3]), other=Dataset.from_list([{"text": "zz qq"}] * 2))
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainers = []
    for library in (horizon, trl):
        args = library.SFTConfig(library.__name__, metric_for_best_model="other_loss", **SETTINGS | settings)
        trainers.append(library.SFTTrainer(base, args, train_dataset=Dataset.from_list(CHATS), eval_dataset=sets))
        trainers[-1].train()
    ours, theirs = trainers
    assert_same_logs(ours, theirs, ["eval_seen_loss", "eval_other_loss"])
    assert ours.state.best_global_step == theirs.state.best_global_step < 4
    assert ours.evaluate("other")["eval_loss"] == pytest.approx(theirs.evaluate("other")["eval_loss"], rel=1e-4)
    assert "test_new_loss" in ours.evaluate({"new": CHATS[:1]}, metric_key_prefix="test")
    ours.args.metric_for_best_model, ours.args.output_dir = "loss", "again"
    with pytest.raises(UsageError, match="eval_seen_loss or eval_other_loss"):
        ours.train()


def test_named_sets_of_pairs_are_scored_by_the_reference_before_training(base):
    sets = {"a": PAIRS[4:6], "b": PAIRS[6:]}
    trainer = DPOTrainer(base, base, DPOConfig("out", **SETTINGS), train_dataset=PAIRS[:4], eval_dataset=sets)
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_a_rewards/margins"] > 0 and metrics["eval_b_rewards/margins"] > 0


def test_a_callback_can_be_added_and_can_log_its_own_numbers(base):
    class Own(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.log({"own": torch.tensor(float(state.global_step))})

    args = SFTConfig("out", **SETTINGS | {"save_strategy": "steps", "save_steps": 2})
    trainer = SFTTrainer(base, args, train_dataset=CHATS)
    trainer.add_callback(Own)
    trainer.save_state()
    trainer.train()
    trainer.save_state()
    trainer.save_model()
    assert logged(trainer, "own") == [1, 2, 3, 4] and len(logged(trainer, "loss")) == 4
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 4


def test_save_state_leaves_a_users_file_alone(base):
    trainer = SFTTrainer(base, SFTConfig(".", **SETTINGS), train_dataset=CHATS)
    Path("trainer_state.json").write_text("mine")
    with pytest.raises(UsageError, match="did not write"):
        trainer.save_state()
    assert Path("trainer_state.json").read_text() == "mine"


class OwnLoss(SFTTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return 0


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SFTTrainer, {"peft_config": peft.LoraConfig(use_dora=True)}, "use_dora=True"),
        (SFTTrainer, {"peft_config": peft.LoraConfig(bias="all")}, "bias='all'"),
        (SFTTrainer, {"peft_config": peft.IA3Config()}, "IA3Config"),
        (SFTTrainer, {"optimizers": (object(), None)}, "an optimizer of your own"),
        (SFTTrainer, {"compute_loss_func": print}, "compute_loss_func"),
        (SFTTrainer, {"args": SFTConfig(loss_type="dft")}, "dft"),
        (SFTTrainer, {"formatting_func": lambda row: ["a"], "train_dataset": QUESTIONS}, "gave a list"),
        (OwnLoss, {}, "overrides compute_loss"),
        (DPOTrainer, {"ref_model": tiny_model("llama", seed=1, num_hidden_layers=2, vocab_size=272)}, "ref_model"),
        (DPOTrainer, {"args": DPOConfig(sync_ref_model=True)}, "TR-DPO"),
    ],
)
def test_what_horizon_would_not_follow_is_refused(base, kind, options, message):
    with pytest.raises(UsageError, match=message):
        kind(base, **{"train_dataset": PAIRS if kind is DPOTrainer else CHATS} | options)


def test_a_script_that_catches_ctrl_c_holds_the_trained_weights(base):
    model, interrupt = AutoModelForCausalLM.from_pretrained(base), lambda: signal.raise_signal(signal.SIGINT)
    before = model.lm_head.weight.detach().clone()
    callbacks = [at("on_step_end", 1, interrupt)]
    with pytest.raises(KeyboardInterrupt):
        SFTTrainer(model, SFTConfig("run", **SETTINGS), train_dataset=CHATS, callbacks=callbacks).train()
    [checkpoint] = Path("run").glob("checkpoint-*")
    saved = AutoModelForCausalLM.from_pretrained(checkpoint).lm_head.weight
    assert model.lm_head.weight.equal(saved) and not saved.equal(before)
