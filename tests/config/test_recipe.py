import json
import logging

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from horizon import TrainingArguments, UsageError
from horizon.config import DatasetSpec, load_recipe
from horizon.config.translate import known_keys


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_recipe(path, overrides)

    return load


def test_values_mean_what_people_mean(load):
    args = load(
        "learning_rate: 2e-5\nsave_strategy: no\nwarmup_ratio: 0.03\npacking: yes\nresume_from_checkpoint: no\n"
        "model_revision: 0123456\nrun_name: 1.10\noutput_dir: 2026-01-02\noffload.gpu_memory: 1GiB\nmax_steps:\n"
    )
    assert (args.learning_rate, args.save_strategy, args.get_warmup_steps(1000)) == (2e-5, "no", 30)
    assert (args.packing, args.resume_from_checkpoint, args.max_steps) == (True, False, -1)
    assert (args.model_revision, args.run_name, args.output_dir) == ("0123456", "1.10", "2026-01-02")
    assert args.offload.gpu_memory == 2**30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(load, encoding):
    assert load("run_name: café\r\n\r\nseed: 1\r\n".encode(encoding)) == TrainingArguments(run_name="café", seed=1)


def aliases(levels):
    return "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(levels))


REFUSALS = {
    "Did you mean 'learning_rate'": "lerning_rate: 1e-5",
    "line 3: 'seed' repeats the key of line 1": "seed: 1\npacking: true\nseed: 1",
    "line 3: 'seed' repeats the key of line 2": "<<: {packing: true}\nseed: 1\nseed: 2",
    "dtype cannot be 'int8'": "model_init_kwargs: {dtype: int8}",
    "lora_r .* Set use_peft": "lora_r: 8",
    "cutoff_len and max_length both set max_length, to 1 and 2": "cutoff_len: 1\nmax_length: 2",
    "warmup_ratio and warmup_steps both": "warmup_ratio: 0.1\nwarmup_steps: 5",
    "dataset_name and datasets both": "dataset_name: a\ndatasets: [b]",
    "datasets.0: fraction .* weight": "datasets: [{path: a, fraction: 0.5}]",
    "learning_rate cannot be None": "learning_rate:",
    "line 2: not valid YAML.* not tabs": "offload:\n\tsynchronous: true",
    "line 2: not valid YAML.* no-break space": "seed:\xa01\npacking: true",
    "line 1: not valid YAML.* backticks": "```yaml\nseed: 1\n```",
    "line 2: not valid YAML.*single document": "seed: 1\n---\nseed: 2",
    "not valid YAML.*python/tuple": "seed: !!python/tuple [1]",
    "not valid YAML": "seed: " + "9" * 5000,
    "Save it as UTF-8": "run_name: café".encode("cp1252"),
    "not a recipe: expected": "- a list",
    "is not a recipe": "",
    "256 KiB limit": "#" * 300_000,
    "limit of 16 levels": "seed: " + "[" * 100_000,
    "limit of 20,000 values": aliases(12),
    "its aliases repeat": "datasets: &self [*self]",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_wrong_recipe_is_refused_with_its_cause(load, message):
    with pytest.raises(UsageError, match=message) as caught:
        load(REFUSALS[message])
    assert "\n" not in str(caught.value)


def test_overrides_take_every_form(load):
    args = load(
        "seed: 1\ndatasets: [a, b]\noffload: {host_memory: 1GiB}\n",
        *("seed=2", "--learning-rate", "2e-5", "--max_steps", "-1", "--max_length=null", "--use_cpu"),
        *("offload.gpu_memory=2GiB", "datasets.1.split=train[:10%]", "pad_token=[PAD]", "--run_name", "lr=3"),
        *("eval_datasets=*.jsonl", "report_to=[wandb, mlflow]", "--eval_on_start"),
    )
    assert args == TrainingArguments(
        seed=2,
        learning_rate=2e-5,
        max_length=None,
        use_cpu=True,
        offload={"host_memory": 2**30, "gpu_memory": 2**31},
        datasets=["a", {"path": "b", "split": "train[:10%]"}],
        pad_token="[PAD]",
        run_name="lr=3",
        eval_datasets=["*.jsonl"],
        report_to=["wandb", "mlflow"],
        eval_on_start=True,
    )


@pytest.mark.parametrize(
    ("text", "override", "expected"),
    [
        ("cutoff_len: 1", "max_length=2", {"max_length": 2}),
        ("max_length: 1", "sequence_len=2", {"max_length": 2}),
        ("warmup_ratio: 0.1", "warmup_steps=0", {}),
        ("train_on_inputs: true", "assistant_only_loss=true", {"completion_only_loss": False}),
        ("dataset_name: a\ndataset_config: b", "datasets=c", {"datasets": ["c"]}),
        ("datasets: [a]", "dataset_name=c", {"datasets": ["c"]}),
        ("saves_per_epoch: 2", "save_steps=9", {"save_steps": 9}),
        ("deepspeed: ds.json", "deepspeed=null", {}),
    ],
)
def test_an_override_beats_the_file_under_any_spelling(load, text, override, expected):
    assert load(text, override) == TrainingArguments(**expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("packing", "not an override"),
        ("output_dir=", "is empty"),
        ("--seed", "expected a number"),
        ("datasets.1.split=a", "index below 1"),
        ("seed.x=1", "has no parts"),
        ("ofload.gpu_memory=1GiB", "Did you mean 'offload'"),
        ("datasets=[a", "override of datasets.* not valid YAML"),
    ],
)
def test_a_wrong_override_is_refused(load, override, message):
    with pytest.raises(UsageError, match=message):
        load("seed: 1\ndatasets: a", override)


def test_a_trl_recipe_runs_with_one_note(load, caplog):
    caplog.set_level(logging.INFO, "horizon")
    args = load("""
        model_name_or_path: org/model
        dtype: bfloat16
        attn_implementation: flash_attention_2
        use_peft: false
        lora_r: 8
        dataset_name: org/talks
        dataset_config: all
        dataset_train_split: train_sft
        dataset_test_split: test_sft
        eval_strategy: epoch
        bf16: true
        fp16: no
        gradient_checkpointing: true
        gradient_checkpointing_kwargs: {use_reentrant: false}
        use_liger_kernel: true
        lr_scheduler_type: cosine_with_min_lr
        lr_scheduler_kwargs: {min_lr_rate: 0.1}
        push_to_hub: false
        hub_token: not-to-be-shown
        report_to: none
    """)
    assert args.datasets == [DatasetSpec(path="org/talks", name="all", split="train_sft")]
    assert args.eval_datasets == [DatasetSpec(path="org/talks", name="all", split="test_sft")]
    (note,) = caplog.messages
    assert "gradient_checkpointing" in note and "not-to-be-shown" not in note


def test_a_trl_mixture_runs_and_an_upload_is_warned_of(load, caplog):
    args = load("datasets: [{path: a, columns: [messages]}, {path: b}]\ntest_split_size: 0.1\npush_to_hub: true")
    assert [spec.format for spec in args.datasets] == ["messages", None] and args.eval_split == 0.1
    assert "uploads nothing" in caplog.text


def test_an_axolotl_recipe_runs(load):
    assert load("""
        base_model: org/model
        load_in_8bit: false
        adapter:
        datasets:
          - {path: a, type: alpaca}
          - {path: b, type: chat_template, field_messages: talk}
        val_set_size: 0.05
        sequence_len: 8192
        sample_packing: true
        micro_batch_size: 1
        num_epochs: 2
        optimizer: adamw_torch_fused
        lr_scheduler: cosine
        bf16: auto
        wandb_project:
        warmup_ratio: 0.1
        evals_per_epoch: 2
        saves_per_epoch: 1
        special_tokens: {pad_token: <pad>}
    """) == TrainingArguments(
        model_name_or_path="org/model",
        datasets=[{"path": "a", "format": "alpaca"}, {"path": "b", "columns": {"messages": "talk"}}],
        eval_split=0.05,
        max_length=8192,
        packing=True,
        per_device_train_batch_size=1,
        num_train_epochs=2,
        optim="adamw_torch_fused",
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        eval_strategy="steps",
        eval_steps=0.25,
        save_strategy="epoch",
        pad_token="<pad>",
    )


def test_a_llama_factory_recipe_runs(load):
    assert load("""
        stage: sft
        do_train: true
        finetuning_type: full
        dataset: first, second
        cutoff_len: 2048
        max_samples: 1000
        preprocessing_num_workers: 16
        plot_loss: true
        ddp_timeout: 180000000
        resume_from_checkpoint: null
    """) == TrainingArguments(
        ddp_timeout=180000000,
        datasets=[{"path": "first", "max_rows": 1000}, {"path": "second", "max_rows": 1000}],
        max_length=2048,
        dataset_num_proc=16,
    )


ODD_VALUES = [None, True, False, 0, -1, 0.5, 3, 10**400, "", "x", "{", [], [[1]], [None], {}, {"a": {}}, [{"path": 1}]]
KEYS = sorted(known_keys(TrainingArguments.model_fields))


def test_any_value_of_any_key_is_taken_or_refused_in_one_line():
    for value in ODD_VALUES:
        entries = [*DatasetSpec.model_fields, "type", "field", "message_property_mappings", "roles", "roles_to_train"]
        entries += ["chat_template", "chat_template_jinja", "field_prompt", "message_field_role", "train_on_eos"]
        recipes = [{key: value} for key in KEYS] + [{"datasets": [{"path": "a", key: value}]} for key in entries]
        for values in recipes:
            try:
                TrainingArguments(**values)
            except UsageError as error:
                assert str(error).isprintable()


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD_VALUES), max_size=3), st.text("a:-[]{}&*!?<, \n'"))
def test_any_text_is_taken_or_refused_in_one_line(load, values, text):
    for source in (json.dumps(values), text, f"datasets: {text}"):
        try:
            load(source)
        except UsageError as error:
            assert "\n" not in str(error)
