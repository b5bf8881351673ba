"""Each piece of advice is pasted back, and must then be accepted and fit."""

import os
import random
import re
import shlex
from contextlib import closing

import pytest

from benchmarks.shapes import model_config
from horizon import Trainer, UsageError
from horizon.config import load_recipe
from tests.helpers import random_rows, tiny_config, tiny_model
from tests.plan.commands import plan_report, plan_text

WIDE = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 2, "layer_types": None}
SHAPES = {
    "dense": lambda: model_config("qwen3-4b", layers=3),
    "olmoe": lambda: model_config("olmoe-7b", layers=2),
    "mixtral": lambda: tiny_config("mixtral", num_local_experts=16, **WIDE),
    "gpt_oss": lambda: tiny_config("gpt_oss", num_local_experts=16, **WIDE),
}
RECIPES = (
    "model_name_or_path: {}\n",
    "base_model: {}\nsequence_len: 512\nmicro_batch_size: 2\noptimizer: adamw_torch\nlora_target_linear: true\n",
    "model_name_or_path: {}\nfinetuning_type: full\ncutoff_len: 512\nlora_target: all\n",
)
MACHINES = (
    *(["--gpu", name] for name in ("rtx4060", "t4")),
    ["--gpu", "a100", "offload.gpu_memory=3GiB"],
    ["offload.gpu_memory=2GiB"],
    ["offload.gpu_memory=4GiB", "num_processes=2"],
    ["--gpu", "rtx3070", "--disk-size", "1GiB"],
    ["--gpu", "rtx3070", "--disk-size", "100MiB", "offload.activations=disk", "offload.disk_path=scratch"],
    ["use_cpu=true"],
)
EXTRAS = "bf16=false", "optim=adamw_8bit", "max_grad_norm=0", "router_aux_loss_coef=0.01", "stage=dpo", "packing=true"
CASES = int(os.environ.get("HORIZON_ADVICE_CASES", "8"))


def settings_in(text):
    """What someone who reads a message would copy from it."""
    return [f"{key}={value}" for key, value in re.findall(r"([\w.]+): (\S*[^\s,;])", text)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in SHAPES.items():
        config().save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize("seed", range(CASES))
def test_the_advice_of_plan_fits(models, tmp_path, seed):
    draw = random.Random(seed)
    (recipe := tmp_path / "recipe.yaml").write_text(draw.choice(RECIPES).format(models / draw.choice(list(SHAPES))))
    words = [
        *MACHINES[seed % len(MACHINES)],
        *draw.sample(EXTRAS, draw.randrange(3)),
        f"max_length={draw.choice([300, 4096, 40000])}",
        f"per_device_train_batch_size={draw.choice([1, 3, 4])}",
        *["offload.activations=keep"] * (draw.random() < 0.2),
    ]
    host_gib = draw.choice([3, 6, 24])
    while (report := plan_report(recipe, *words, f"offload.host_memory={host_gib}GiB"))["fits"]:
        host_gib /= 2
    for advice in report["advice"]:
        assert advice["text"] in report["refusal"] and set(settings_in(advice["text"])) <= set(advice["overrides"])
        pasted = plan_report(recipe, *words, f"offload.host_memory={host_gib}GiB", *advice["overrides"])
        assert pasted["fits"], (words, advice, pasted["refusal"])
    assert report["advice"] or "choose a" in report["refusal"]


def test_a_moe_that_cannot_fit_otherwise_is_told_of_lora_in_a_line_to_paste(models, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPES[0].format(models / "olmoe"))
    machine = "--gpu", "rtx4090", "offload.host_memory=3.2GiB"
    lines = [shlex.split(line)[1:] for line in plan_text(recipe, *machine).splitlines() if line.startswith("Try")]
    assert ["use_peft=true", "lora_dropout=0", "lora_target_modules=q_proj,k_proj,v_proj,o_proj"] in lines
    assert all(plan_report(recipe, *machine, *words)["fits"] for words in lines)


def test_a_step_of_too_many_waves_is_told_how_many_rows_fit(models, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPES[0].format(models / "dense"))
    words = "offload.gpu_memory=4GiB", "offload.host_memory=10.1GiB", "max_length=2048", "gradient_accumulation_steps=8"
    (fewer,) = [each for each in plan_report(recipe, *words)["advice"] if "gradient_accumulation_steps" in each["text"]]
    assert plan_report(recipe, *words, *fewer["overrides"])["fits"]


def test_a_card_without_bf16_is_not_told_to_use_it(models, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPES[0].format(models / "dense"))
    refusals = [
        plan_report(recipe, "--gpu", name, "bf16=false", "offload.host_memory=8GiB")["refusal"]
        for name in ("v100-32gb", "a100")
    ]
    assert ["bf16: true" in refusal for refusal in refusals] == [False, True]


@pytest.mark.parametrize(
    ("model_type", "budgets", "wanted"),
    [
        ("qwen3_moe", ["offload.host_memory=700KiB", "offload.gpu_memory=1GiB"], "use_peft=true"),
        ("llama", ["offload.gpu_memory=1MiB"], "max_length"),
    ],
)
def test_the_advice_of_a_refused_run_trains(tmp_path, model_type, budgets, wanted):
    wide = {"moe_intermediate_size": 256} if model_type == "qwen3_moe" else {}
    tiny_model(model_type, num_hidden_layers=2, **wide).save_pretrained(tmp_path / "model")
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {tmp_path / 'model'}\nuse_cpu: true\nmax_steps: 1\nsave_strategy: no\n"
        f"per_device_train_batch_size: 2\noutput_dir: {tmp_path / 'run'}\n"
    )
    rows = random_rows(2, shortest=100, longest=250)

    def trainer(*words):
        return closing(Trainer(args=load_recipe(recipe, [*budgets, *words]), train_dataset=rows))

    with pytest.raises(UsageError) as refusal:
        trainer()
    pieces = [piece for piece in str(refusal.value).partition(": ")[2].split("; or ") if "choose a" not in piece]
    assert wanted in str([settings_in(piece) for piece in pieces])
    for piece in pieces:
        disk = [f"offload.disk_path={tmp_path}"] * ("offload.disk_path" in piece)
        with trainer(*settings_in(piece), *disk) as accepted:
            assert accepted.train().global_step == 1
