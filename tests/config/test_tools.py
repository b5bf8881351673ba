"""Recipes of other trainers: what they mean here, what the user is told, and what is refused."""

from collections import Counter
from pathlib import Path

import pytest
import yaml

from horizon import TrainingArguments, UsageError
from horizon.config import foreign
from horizon.config.arguments import lora_target_pattern
from horizon.config.recipe import load_recipe, read_recipe
from horizon.config.schema import RecipeError
from horizon.config.tools import TOOLS
from horizon.config.writing import recipe_text
from horizon.data import prepare
from tests.data.samples import assistant, tokenizer, trained, user, write_jsonl

AXOLOTL = "base_model: m\n"
LORA = AXOLOTL + "adapter: lora\n"
STOPPING = AXOLOTL + "early_stopping_patience: 3\nval_set_size: 0.1\neval_steps: 10\n"
KTO = AXOLOTL + "rl: kto\nmicro_batch_size: 2\n"
FACTORY = "dataset: a\ntemplate: qwen\n"
MIXTURE = "dataset_mixture: {datasets: [{id: a, config: b, columns: [messages], weight: 0.5}], test_split_size: 9}\n"
TEMPLATE = "{% for m in messages %}\n{{ m.content }} é \n{% endfor %}"


@pytest.fixture
def read(tmp_path):
    """Reads a recipe, and checks on the way that its converted form means the same and converts to itself."""

    def read(text, *overrides):
        (path := tmp_path / "recipe.yaml").write_text(text, encoding="utf-8")
        recipe = read_recipe(path, overrides)
        path.write_text(converted := recipe_text(recipe), encoding="utf-8")
        again = read_recipe(path)
        assert (again.args, again.command, again.chat_template) == (recipe.args, recipe.command, recipe.chat_template)
        assert recipe_text(again) == converted and not again.translation.differences
        return recipe

    return read


def settings(recipe):
    """The converted recipe as a YAML 1.1 library reads it."""
    return yaml.safe_load(recipe_text(recipe))


def test_an_axolotl_recipe_takes_axolotls_defaults(read):
    assert settings(read(LORA + "lora_r: 4\nlora_target_linear: true\nlearning_rate: 2e-5\ndatasets: [a]")) == {
        "model_name_or_path": "m",
        "use_peft": True,
        "lora_r": 4,
        "lora_dropout": 0,
        "lora_target_modules": ["all-linear"],
        "datasets": [{"path": "a"}],
        "max_length": 512,
        "long_rows": "drop",
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "output_dir": "model-out",
        "save_strategy": "epoch",
        "save_total_limit": 4,
        "logging_steps": 10,
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LORA + "warmup_ratio: 0\nsave_strategy: no", {"warmup_steps": 0, "save_strategy": "no"}),
        (LORA + "datasets: [{path: a, type: completion}]", {"long_rows": "split"}),
        (LORA + "excess_length_strategy: truncate", {"long_rows": "truncate"}),
        (LORA + "val_set_size: 0.1\neval_steps: 5", {"eval_strategy": "steps", "per_device_eval_batch_size": 1}),
        (LORA + "lora_r: 16\nlora_alpha: 8\npeft_use_rslora: true", {"lora_alpha": 8, "use_rslora": True}),
        (LORA + "lora_modules_to_save: [lm_head]\nlora_model_dir: a", {"adapter_name_or_path": "a"}),
        (
            AXOLOTL + "tokens: [<a>]\nspecial_tokens: {additional_special_tokens: [<b>]}",
            {"added_tokens": ["<a>", "<b>"]},
        ),
        (
            LORA + "tokens: [<a>, <e>]\nspecial_tokens: {pad_token: <p>, eos_token: <e>}",
            {"added_tokens": ["<e>", "<p>", "<a>"], "eos_token": "<e>", "pad_token": "<p>"},
        ),
        (AXOLOTL + "special_tokens: {pad_token: <p>}", {"added_tokens": None, "pad_token": "<p>"}),
        (STOPPING + "save_steps: 20", {"load_best_model_at_end": True}),
        (STOPPING + "save_steps: 20\nload_best_model_at_end: false", {"load_best_model_at_end": False}),
        (AXOLOTL + "early_stopping_patience: no", {"early_stopping_patience": None, "max_length": None}),
        (AXOLOTL + "rl: dpo\nrpo_alpha: 0.5", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        (
            FACTORY + "stage: dpo\npref_loss: hinge\npref_ftx: 2",
            {"loss_type": ["hinge", "sft"], "loss_weights": [1, 2]},
        ),
        (FACTORY + "mask_history: true\nadd_tokens: a, b", {"last_reply_only": True, "added_tokens": ["a", "b"]}),
        (FACTORY + "additional_target: embed_tokens,lm_head", {"lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        ("dataset_name: a\nloss_type: [apo_zero, sft]", {"stage": "dpo", "learning_rate": 1e-6}),
        ("dataset_name: a\nuse_rslora: false\nlora_modules_to_save: []", {"use_peft": None, "learning_rate": None}),
        (LORA + "batch_size: 8\nmicro_batch_size: 2", {"gradient_accumulation_steps": 4}),
        (LORA + "cosine_min_lr_ratio: 0.1", {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}),
        (AXOLOTL + "adapter:\nlora_r: 8\nseed:\noptimizer: paged_adamw_32bit", {"lora_r": None, "optim": "adamw"}),
        (AXOLOTL + "optimizer: adamw_bnb_8bit", {"optim": "adamw_8bit", "num_train_epochs": 1}),
        (AXOLOTL + "rl: ipo\nrl_beta: 0.3", {"stage": "dpo", "loss_type": "ipo", "beta": 0.3}),
        (
            AXOLOTL + "unfrozen_parameters: ['^lm_head.weight$', 'model.layers.2[0-9]+..+gate']",
            {"trainable_parameters": [r"^lm_head\.weight$", r"model\.layers\.2[0-9]+\..+gate"]},
        ),
        (FACTORY + "finetuning_type: freeze", {"trainable_layers": 2, "use_peft": None}),
        (
            FACTORY + "finetuning_type: freeze\nfreeze_trainable_layers: -3\nfreeze_extra_modules: norm,lm_head",
            {"trainable_layers": -3, "trainable_parameters": [".*norm", ".*lm_head"]},
        ),
        (AXOLOTL + "unfrozen_parameters: [^model.language_model.*, lm_head]", {"freeze_vision_tower": True}),
        (AXOLOTL + "wandb_project: p", {"report_to": ["wandb"], "env": {"WANDB_PROJECT": "p"}}),
        (AXOLOTL + "chat_template: jinja\nchat_template_jinja: t.jinja", {"chat_template_path": "t.jinja"}),
        (AXOLOTL + "chat_template: jinja\nchat_template_jinja: '{{ x }}'", {"chat_template": "{{ x }}"}),
        (AXOLOTL + "num_epochs: 2\nsaves_per_epoch: 2\nmax_steps: 8", {"saves_per_epoch": 2, "save_steps": None}),
        (
            AXOLOTL + "pretraining_dataset: [{path: a, text_column: body}]",
            {"streaming": True, "datasets": [{"path": "a", "format": "text", "columns": {"text": "body"}}]},
        ),
        (
            AXOLOTL + "rl: dpo\ndatasets: [{path: a, type: chat_template.default, field_chosen: good}]",
            {"datasets": [{"path": "a", "columns": {"prompt": "messages", "chosen": "good"}}]},
        ),
        (
            AXOLOTL + "datasets: [{path: a, type: {field_instruction: q, field_output: r}}]",
            {
                "datasets": [
                    {"path": "a", "format": "alpaca", "columns": {"instruction": "q", "output": "r", "system": "input"}}
                ]
            },
        ),
        (
            AXOLOTL + "rl: dpo\ndatasets: [{path: a, type: chat_template, field_messages: talk}]",
            {"datasets": [{"path": "a", "columns": {"prompt": "talk"}}]},
        ),
        (
            AXOLOTL + "rl: dpo\ndatasets: [{path: a, type: chatml.default}, {path: b, type: passthrough}]",
            {"datasets": [{"path": "a"}, {"path": "b"}]},
        ),
        (AXOLOTL + "datasets: [{path: a, shards: 4, weight: 0.5}]", {"datasets": [{"path": "a", "weight": 0.125}]}),
        (FACTORY, {"use_peft": True, "lora_r": 8, "lora_alpha": 16, "lora_dropout": 0, "max_length": 2048}),
        (FACTORY + "lora_rank: 32\nlora_target: q, v", {"lora_alpha": 64, "lora_target_modules": ["q", "v"]}),
        (FACTORY + "finetuning_type: full\nlora_rank: 32", {"use_peft": None, "freeze_vision_tower": None}),
        ("template: qwen2_vl", {"freeze_vision_tower": True}),
        (FACTORY + "stage: pt", {"packing": True, "long_rows": "split", "datasets": [{"path": "a", "format": "text"}]}),
        (FACTORY + "eval_strategy: epoch\nearly_stopping_steps: 2", {"early_stopping_patience": 2}),
        (
            MIXTURE,
            {
                "datasets": [{"path": "a", "name": "b", "split": "train", "format": "messages", "weight": 0.5}],
                "eval_split": 9,
                "assistant_only_loss": False,
                "learning_rate": 2e-5,
                "stage": None,
            },
        ),
        ("dataset_name: a\nbeta: 0.01", {"stage": "dpo", "learning_rate": 1e-6, "assistant_only_loss": None}),
        ("dataset_mixture: {datasets: [{id: a, columns: [chosen, rejected]}]}", {"stage": "dpo"}),
        ("dataset_mixer: {a: 1.0}", {"eval_datasets": [{"path": "a", "split": "test"}], "packing": True}),
        ("dataset_mixer: {a: 1.0}\nmax_prompt_length: 9", {"stage": "dpo", "packing": None, "long_rows": None}),
        (FACTORY + "use_mca: true\npipeline_model_parallel_size: 4\nmoe_grouped_gemm: true", {"max_length": 2048}),
        (MIXTURE + "router_aux_loss_coef: 0.5\ngradient_accumulation_steps: 4", {"router_aux_loss_coef": 0.125}),
        (FACTORY + "lora_rank: '4'\nwarmup_ratio: '0.1'", {"lora_alpha": 8, "warmup_steps": 0.1}),
        (LORA + "num_epochs: '2'\nsaves_per_epoch: '2'\nwarmup_steps: '0'", {"save_steps": 0.25, "warmup_steps": 0}),
        ("fp16: true\nbf16: false", {"bf16": None}),
        (KTO + "kto_desirable_weight: 2\ntrl: {beta: 0.3}", {"stage": "kto", "desirable_weight": 2, "beta": 0.3}),
        (LORA + "stage: grpo", {"max_length": None, "long_rows": None}),
        (FACTORY + "stage: kto\npref_loss: sigmoid", {"stage": "kto", "loss_type": None}),
        (FACTORY + "temperature: 0.95\ntop_p: 0.7", {"temperature": None, "top_p": None}),
        ("dataset_name: a\nuse_peft: true\nload_in_4bit: true", {"learning_rate": 2e-5, "assistant_only_loss": False}),
        ("model_init_kwargs: {revision: r, device_map: auto}", {"model_revision": "r"}),
    ],
)
def test_a_key_means_what_it_means_in_its_tool(read, text, expected):
    converted = settings(read(text))
    assert {key: converted.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "same_as", "advice"),
    [
        (AXOLOTL + "adapter:\nfsdp: []\nflash_attention: true", {"model_name_or_path": "m"}, "long_rows: drop"),
        ("cutoff_len: 9\ndo_train: true", {"max_length": 9}, "finetuning_type: lora"),
        ("dataset_name: a", {"datasets": "a"}, "assistant_only_loss: false"),
        ("dataset_name: a\nbeta: 0.1", {"datasets": "a"}, "set stage: dpo"),
    ],
)
def test_basic_keys_keep_horizons_defaults_and_say_what_differs(read, text, same_as, advice):
    recipe = read(text)
    assert recipe.args == TrainingArguments(**same_as)
    assert advice in " ".join(recipe.translation.differences)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (LORA + "load_in_8bit: true", "unquantised"),
        (AXOLOTL + "adapter: lora\nload_in_8bit: true", "unquantised"),
        (AXOLOTL + "adapter: qlora\nbnb_4bit_quant_type: fp4", "4-bit base is NF4"),
        (FACTORY + "quantization_bit: 8", "unquantised"),
        (FACTORY + "quantization_bit: 4\nquantization_method: hqq", "4-bit base is NF4"),
        (FACTORY, "cuts the row's end"),
        (FACTORY + "packing: true", "only with neat_packing"),
        (FACTORY + "tokenized_path: saved", "tokenises the data sets anew"),
        (LORA + "pretrain_multipack_attn: false", "keeps them apart"),
        (FACTORY + "lora_target: all", "experts and routers"),
        (LORA + "lora_target_linear: true", "experts and routers"),
        (FACTORY, "If the model has none"),
        (LORA + "chat_template: llama3", "chat_template: llama3 gives way"),
        (LORA + "optimizer: adamw_torch_4bit", "adamw_torch_4bit becomes adamw_8bit"),
        (LORA + "datasets: [{path: a, type: alpaca}]", "a prompt of its own"),
        (AXOLOTL + "rl: dpo\ndatasets: [{path: a, type: llama3.prompt_pairs}]", "as bare text"),
        (LORA + "datasets: [{path: a, roles_to_train: []}]", "each reply"),
        (LORA + "datasets: [{path: a, drop_system_message: true}]", "keeps system messages"),
        (LORA + "datasets: [{path: a, type: completion}, b]", "holds for every data set"),
        (LORA + "special_tokens: {bos_token: <s>}", "bos_token: <s> is not set"),
        (LORA + "special_tokens: {pad_token: <p>}", "the head then train whole"),
        (STOPPING + "save_steps: 15", "ends on its last weights"),
        (AXOLOTL + "lora_r: 8", "all weights train"),
        (LORA + "model_config: {output_router_logits: true}", "set router_aux_loss_coef"),
        ("neftune_noise_alpha: 5", "no noise"),
        (AXOLOTL + "adapter: qlora", "does not quantise the scales"),
        (FACTORY + "quantization_bit: 4", "does not quantise the scales"),
        (FACTORY + "stage: kto\nadapter_name_or_path: a", "In LLaMA-Factory it is the base"),
        (KTO + "datasets: [{path: a, type: llama3.ultra}]", "as bare text"),
        ("dataset_name: a\nstage: dpo\nlabel_smoothing: 0.1", "smooths the sigmoid loss"),
    ],
)
def test_what_changes_the_result_is_warned_of(read, text, warning):
    assert warning in " ".join(read(text).translation.differences)


@pytest.mark.parametrize(
    ("text", "method"),
    [
        (AXOLOTL + "rl: orpo", "ORPO"),
        (AXOLOTL + "adapter: llama-adapter\nlora_r: 8", "llama-adapter"),
        (AXOLOTL + "optimizer: muon", "muon"),
        (AXOLOTL + "plugins: [axolotl.integrations.liger.LigerPlugin, mine.Plugin]", "mine.Plugin"),
        (FACTORY + "adapter_name_or_path: a\ncreate_new_adapter: true", "a second adapter"),
        (AXOLOTL + "unfrozen_parameters: ['^lm_head.weight$[:32]']", "some rows of a tensor"),
        (LORA + "unfrozen_parameters: [lm_head]", "lora_modules_to_save"),
        (AXOLOTL + "unfrozen_parameters: ['layers.(1']", "no regular expression"),
        (FACTORY + "finetuning_type: freeze\nfreeze_trainable_modules: mlp", "some of their modules"),
        (FACTORY + "finetuning_type: freeze\nfreeze_trainable_layers: 0", "nothing else would train"),
        (AXOLOTL + "datasets: [{path: a, roles_to_train: [user]}]", "chosen roles"),
        (AXOLOTL + "datasets: [{path: a, type: {format: '{question}'}}]", "text with {instruction}"),
        (AXOLOTL + "datasets: [{path: a, roles: {user: [gpt]}}]", "words for roles"),
        (FACTORY + "adapter_name_or_path: a\nfinetuning_type: full", "horizon merge"),
        ("stage: dpo\nloss_type: [sigmoid, sft]\nloss_weights: [1]", "one for each"),
        (LORA + "use_peft: false", "adapter and use_peft both"),
        (FACTORY + "use_galore: true\ngalore_rank: 8", "GaLore"),
        (FACTORY + "adapter_name_or_path: a\nadapter_folder: b", "subfolder"),
        (LORA + "lora_rank_pattern: {q_proj: 4}", "a rank or an alpha for each module"),
        (FACTORY + "stage: ppo", "PPO"),
        (FACTORY + "stage: dpo\npref_loss: simpo", "simpo"),
        (FACTORY + "finetuning_type: oft\nlora_alpha: 8", "OFT"),
        ("dataset_name: a\nbeta: 0.05\noutput_dir: zephyr-orpo", "ORPO"),
        ("env: {PYTHONPATH: .}", "Set it in the shell"),
        ("early_stopping_patience: 2", "Set eval_strategy"),
    ],
)
def test_another_method_is_refused_by_name_and_nothing_else_is(read, text, method):
    with pytest.raises(RecipeError, match=method) as caught:
        read(text)
    assert len(caught.value.args) == 1


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (FACTORY + "quantization_bit: 4\ndouble_quantization: false", "scales"),
        ("dataset_name: a\nloss_type: [sigmoid, robust]\nlabel_smoothing: 0.1", "smooths"),
    ],
)
def test_what_is_the_same_is_not_warned_of(read, text, warning):
    assert warning not in " ".join(read(text).translation.differences)


@pytest.mark.parametrize(
    ("text", "stage"),
    [("reward_funcs: [r.f]", "grpo"), ("teacher_model_name_or_path: t\ntemperature: 2", "distill")],
)
def test_a_recipe_without_its_stage_is_pointed_to_one_stage(read, text, stage):
    with pytest.raises(RecipeError) as caught:
        read(f"dataset_name: a\nbeta: 0.04\n{text}")
    assert all(f"Set stage: {stage}," in problem for problem in caught.value.args)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("llama3.ultra", {"prompt": "Sum?", "completion": "Two", "label": False}),
        ("chatml.argilla", {"instruction": "Sum?", "completion": "Two", "label": False}),
        ("chatml.intel", {"question": "Sum?", "completion": "Two", "label": False}),
        ("chatml.argilla_chat", {"prompt": "Sum?", "completion": [user("Sum?"), assistant("Two")], "label": False}),
        (
            {"field_prompt": "q", "field_completion": "r", "field_label": "good", "completion_format": "{completion}"},
            {"q": "Sum?", "r": "Two", "good": False},
        ),
    ],
)
def test_axolotls_kto_types_find_their_columns(read, tmp_path, kind, row):
    path = str(write_jsonl(tmp_path / "rows.jsonl", [row, row]))
    recipe, tok = read(KTO + yaml.safe_dump({"datasets": [{"path": path, "type": kind}]})), tokenizer()
    encoded = next(iter(prepare(recipe.arguments(), tok, None).train))
    (reply,) = trained(tok, encoded)
    assert tok.decode(encoded.input_ids).count("Sum?") == 1 and reply.startswith("Two")
    assert encoded.columns["label"] is False


def test_all_problems_come_at_once(read):
    text = "rl: orpo\nsed: 1\nseed: x\ndatasets: [{name: a}, {path: b, wieght: 1}]\npacking: true\nmax_length:\n"
    with pytest.raises(RecipeError) as caught:
        read(text + "warmup_ratio: 7\nlr_scheduler: rex")
    causes = ("ORPO", "'sed'", "seed cannot", "'path' is missing", "'wieght'", "Set max_length", "warmup_ratio", "rex")
    assert [sum(cause in problem for problem in caught.value.args) for cause in causes] == [1] * len(causes)


@pytest.mark.parametrize(
    ("text", "override", "expected"),
    [
        (FACTORY + "lora_rank: 4", "lora_r=2", {"lora_r": 2, "lora_alpha": 4}),
        (FACTORY + "lora_r: 4", "lora_rank=2", {"lora_r": 2}),
        (LORA + "lora_r: 4", "use_peft=false", {"use_peft": False, "lora_r": None}),
        (MIXTURE, "datasets=mine", {"datasets": [{"path": "mine"}], "eval_split": 9}),
        (AXOLOTL + "wandb_project: p", "report_to=none", {"report_to": None}),
        ("chat_template: '{{ x }}'", "chat_template_path=t.jinja", {"chat_template": None}),
        ("use_peft: true", "lora_rank=2", {"lora_r": 2, "max_length": None}),
    ],
)
def test_an_override_beats_what_a_key_implies(read, text, override, expected):
    converted = settings(read(text, override))
    assert {key: converted.get(key) for key in expected} == expected


def test_a_templates_text_reaches_the_run(read, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    recipe = read(yaml.safe_dump({"chat_template": TEMPLATE}))
    assert not cache.exists()
    for args in (recipe.arguments(), TrainingArguments(chat_template=TEMPLATE)):
        assert Path(args.chat_template_path).read_text(encoding="utf-8") == TEMPLATE


TASK = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
PAIRED = TASK.format(", paired with an input that provides further context")


@pytest.mark.parametrize(
    ("kind", "prompts"),
    [
        (
            "alpaca",
            [
                PAIRED + "\n\n### Instruction:\nAdd {x}\n\n### Input:\n1 2\n\n### Response:\n",
                TASK.format("") + "\n\n### Instruction:\nGreet\n\n### Response:\n",
            ],
        ),
        (
            "alpaca:chat",
            [
                f"SYSTEM: {PAIRED}\nUSER: Add {{x}}\n1 2\nASSISTANT:",
                f"SYSTEM: {TASK.format('')}\nUSER: Greet\nASSISTANT:",
            ],
        ),
        (
            {"system_prompt": "Be {é}.", "format": '"{input}" {instruction}\\', "no_input_format": "[{instruction}]"},
            ['Be {é}."1 2" Add {x}\\', "Be {é}.[Greet]"],
        ),
    ],
)
def test_a_base_model_trains_on_axolotls_prompt(read, tmp_path, kind, prompts):
    recipe = read(LORA + yaml.safe_dump({"chat_template": "chatml", "datasets": [{"path": "a", "type": kind}]}))
    assert "gives way" not in " ".join(recipe.translation.differences)
    rows = [{"instruction": "Add {x}", "input": "1 2", "output": "3"}, {"instruction": "Greet", "output": "Hi"}]
    args, tok = recipe.arguments(), tokenizer(None, adds_bos=True)
    args.datasets[0].path = write_jsonl(tmp_path / "rows.jsonl", rows)
    encoded = list(prepare(args, tok, None).train)
    assert [tok.decode(row.input_ids) for row in encoded] == [f"<s>{prompts[0]}3</s>", f"<s>{prompts[1]}Hi</s>"]
    assert [trained(tok, row) for row in encoded] == [["3</s>"], ["Hi</s>"]]


@pytest.mark.parametrize(
    "text",
    [
        AXOLOTL + "datasets: [{path: a, type: alpaca}]",
        "deepspeed: z.json\ndatasets: [{path: a, type: alpaca}]",
        LORA + "datasets: [{path: a, type: alpaca}]\nchat_template_path: t.jinja",
        LORA + "datasets: [{path: a, type: alpaca}, {path: b, type: chat_template}]",
        LORA + "datasets: [{path: a, type: alpaca}]\ntest_datasets: [{path: b, type: 'alpaca:chat'}]",
        LORA + "datasets: [{path: a, type: {field_system: system}}]",
    ],
)
def test_rows_stay_chats_where_axolotls_prompt_cannot_be_the_template(read, text):
    recipe = read(text)
    assert recipe.chat_template is None and recipe.args.datasets[0].columns.get("system") != "input"
    assert "renders the row as a chat" in " ".join(recipe.translation.differences)


def test_a_pattern_of_targets_stays_whole(read):
    pattern = r"layers\.\d{1,2}\.(q|v)_proj"
    assert lora_target_pattern(read(LORA + f"lora_target_modules: '{pattern}'").args) == pattern
    assert lora_target_pattern(read(LORA + "lora_target_modules: self_attn.q_proj").args) is None


def test_a_run_says_that_it_was_taken_for_dpo(tmp_path, caplog):
    (path := tmp_path / "recipe.yaml").write_text("dataset_name: a\nbeta: 0.05")
    with caplog.at_level("INFO", "horizon"):
        load_recipe(path)
    assert "stage: dpo" in caplog.text


def test_no_secret_is_repeated(read):
    recipe = read(FACTORY + "swanlab_api_key: SECRET\nhf_hub_token: SECRET")
    assert "swanlab_api_key" in repr(recipe) and "SECRET" not in repr(recipe)


def test_python_is_not_left_to_think_that_it_stops_early():
    with pytest.raises(UsageError, match="EarlyStoppingCallback"):
        TrainingArguments(early_stopping_patience=2, eval_strategy="epoch")


def test_no_key_has_two_meanings():
    tables = [table for tool in TOOLS for table in (tool.dropped, tool.differs, tool.refused)]
    keys = Counter(key for table in tables for listed in table.values() for key in listed.split())
    keys.update(key for tool in TOOLS for key in (*tool.renamed, *tool.converted))
    keys.update([*TrainingArguments.model_fields, *foreign.RENAMED, *foreign.CONVERTED, *foreign.HARMLESS])
    assert [key for key, count in keys.items() if count > 1] == []


@pytest.mark.parametrize(
    "text", [AXOLOTL + "adapter: qlora", LORA + "load_in_4bit: true", FACTORY + "quantization_bit: 4"]
)
def test_each_spelling_of_a_4_bit_base(read, text):
    assert read(text).args.load_in_4bit


@pytest.mark.parametrize(
    ("text", "expected"),
    [("lora\nload_in_4bit:", False), ("qlora\nload_in_4bit:", True), ("qlora\nload_in_8bit: true", False)],
)
def test_a_blank_load_in_4bit_and_8_bits_beside_qlora(read, text, expected):
    assert read(f"{AXOLOTL}adapter: {text}").args.load_in_4bit == expected
