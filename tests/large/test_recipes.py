"""Each shipped recipe fits the machine that it names. The configs are built here, from the models' published sizes."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from horizon.config import load_recipe
from horizon.plan.forecast import forecast

RECIPES = Path(__file__).parents[2] / "recipes"
GIB = 1 << 30


def sizes(hidden, intermediate, layers, heads, key_value_heads, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
    } | others


EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
GEMMA_4 = sizes(2816, 2112, 30, 16, 8, 262144, tie_word_embeddings=True, sliding_window=1024) | {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}
GEMMA_4_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "head_dim": 72,
} | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16)
# The type, the settings, and billions of parameters.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "llama",
        sizes(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
        0.135,
    ),
    "Qwen/Qwen3-4B": ("qwen3", sizes(2560, 9728, 36, 32, 8, 151936, head_dim=128, tie_word_embeddings=True), 4.02),
    "Qwen/Qwen3-8B": ("qwen3", sizes(4096, 12288, 36, 32, 8, 151936), 8.2),
    "Qwen/Qwen3-14B": ("qwen3", sizes(5120, 17408, 40, 40, 8, 151936), 14.8),
    "Qwen/Qwen3-32B": ("qwen3", sizes(5120, 25600, 64, 64, 8, 151936), 32.8),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", sizes(2048, 6144, 48, 32, 4, 151936, **EXPERTS), 30.5),
    "Qwen/Qwen2.5-72B-Instruct": ("qwen2", sizes(8192, 29568, 80, 64, 8, 152064), 72.7),
    "Qwen/Qwen2.5-VL-7B-Instruct": (
        "qwen2_5_vl",
        {"text_config": sizes(3584, 18944, 28, 28, 4, 152064), "vision_config": TOWER, "tie_word_embeddings": False},
        8.3,
    ),
    "Qwen/Qwen3.5-9B": (
        "qwen3_5",
        {"text_config": sizes(4096, 12288, 32, 16, 4, 248320), "vision_config": {"out_hidden_size": 4096}},
        9.4,
    ),
    "openai/gpt-oss-20b": ("gpt_oss", sizes(2880, 2880, 24, 64, 8, 201088, num_local_experts=32), 20.9),
    "openai/gpt-oss-120b": (
        "gpt_oss",
        sizes(2880, 2880, 36, 64, 8, 201088, num_local_experts=128, quantization_config={"quant_method": "mxfp4"}),
        116.8,
    ),
    "google/gemma-4-26B-A4B-it": ("gemma4", {"text_config": GEMMA_4, "vision_config": GEMMA_4_TOWER}, 25.8),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", sizes(4096, 14336, 32, 32, 8, 128256), 8.0),
    "mistralai/Mistral-Large-Instruct-2411": ("mistral", sizes(12288, 28672, 88, 96, 8, 32768), 122.6),
}


@pytest.fixture
def plan(monkeypatch, tmp_path):
    def plan(name, *overrides, free_gib=32):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_gib * GIB))
        args = load_recipe(RECIPES / f"{name}.yaml", overrides)
        model_type, settings, billions = MODELS[args.model_name_or_path]
        AutoConfig.for_model(model_type, **settings, dtype="bfloat16").save_pretrained(tmp_path)
        args.model_name_or_path = str(tmp_path)
        if args.teacher_model_name_or_path:
            model_type, settings, _ = MODELS[args.teacher_model_name_or_path]
            AutoConfig.for_model(model_type, **settings, dtype="bfloat16").save_pretrained(tmp_path / "teacher")
            args.teacher_model_name_or_path = str(tmp_path / "teacher")
        report = forecast(args, cores=16)
        assert report["parameters"] / 1e9 == pytest.approx(billions, rel=0.01)
        return report

    return plan


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_the_recipe_fits(plan, name):
    report = plan(name)
    assert report["fits"], report["refusal"]
    assert bool(report["scratch_disk_bytes"]) == (name == "qwen3-32b")
    if name == "qwen3-4b-distill":
        assert report["host_bytes"] > 14 * 4.02e9 + 2 * 14.7e9 and not report["step_seconds"]["update_wait"]


def test_the_manual_gives_the_planned_memory_of_gpt_oss_120b(plan):
    report = plan("gpt-oss-120b-lora")
    figures = f"{report['host_bytes'] / GIB:.0f} GiB of host memory and {report['gpu_bytes'] / GIB:.0f} GiB of GPU"
    assert figures in " ".join((RECIPES.parent / "docs/quantised.md").read_text().split())


def test_a_base_that_fits_only_in_4_bits_gets_that_advice(plan):
    overrides = "use_peft=true", "lora_r=16", "lora_target_modules=all-linear", "offload.host_memory=48GiB"
    assert "load_in_4bit: true" in plan("qwen2.5-72b", *overrides)["refusal"]
    assert plan("qwen2.5-72b", *overrides, "load_in_4bit=true", "offload.gpu_memory=24GiB")["fits"]


def test_with_clipping_32b_holds_its_gradient_on_the_gpu(plan):
    report = plan("qwen3-32b", "max_grad_norm=1", "gradient_accumulation_steps=1")
    assert report["fits"] and report["gradients"] == "device"
    assert report["host_bytes"] < 120 * GIB < report["host_bytes"] + report["scratch_disk_bytes"]


@pytest.mark.parametrize(
    ("name", "overrides", "advice"),
    [
        ("qwen3-14b", ["optim=adamw"], "(exact, but slower); or set optim: adamw_8bit; or raise"),
        ("qwen3-8b-24gb", ["offload.host_memory=80GiB"], "; or set offload.master_weights: false; or raise"),
        ("qwen3-8b-24gb", ["offload.host_memory=17.5GiB"], "use_peft: true"),
    ],
)
def test_a_refusal_suggests_the_most_exact_settings_that_fit(plan, name, overrides, advice):
    assert advice in plan(name, *overrides, "gradient_accumulation_steps=1")["refusal"]
