import json
import logging
import random
import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config

from horizon.checkpoint.merge import merge_adapter
from horizon.checkpoint.repository import Repository
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.plan.forecast import forecast
from tests.checkpoint.releases import edit_config, edit_weights, fp8_blocks, fp8_release, mxfp4_release, nf4_release
from tests.checkpoint.test_export import assert_same, loaded, tensors_in
from tests.helpers import relative_error, tiny_config, tiny_model
from tests.large.peft_models import FUSED
from tests.train.runs import LORA, ROWS, finished, new_trainer, same_weights

FORMS = {"FP8": fp8_release, "MXFP4": mxfp4_release, "NF4": partial(nf4_release, bnb_4bit_use_double_quant=True)}
VARIANTS = FORMS | {
    "FP8, DeepSeek": partial(fp8_release, model_type="deepseek_v3", block=(7, 7)),
    "FP8, bf16 scales": partial(fp8_release, model_type="qwen3", scale_dtype=torch.bfloat16),
    "FP8, exponents as scales": partial(fp8_release, model_type="qwen3", scale_dtype=torch.float8_e8m0fnu),
    "FP8, blocks larger than the matrices": partial(fp8_release, model_type="qwen3", block=(128, 128)),
    "FP8, stacked experts": partial(fp8_release, model_type="gpt_oss"),
    "NF4, plain scales": nf4_release,
    "NF4, from fp16": partial(nf4_release, dtype=torch.float16, bnb_4bit_use_double_quant=True),
    "NF4, from fp32": partial(nf4_release, dtype=torch.float32, bnb_4bit_use_double_quant=True),
    "NF4, saved as floats": partial(nf4_release, bnb_4bit_quant_storage=torch.bfloat16),
}
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "release"


def source_of(model):
    return Source(model, TrainingArguments(output_dir="unused"))


def assert_holds(store, model, dtype):
    state = model.state_dict()
    for name, entry in store.layout.entries.items():
        if "proj" in name:
            assert torch.equal(store.master(name), state[name].to(dtype).float()), name
        elif entry.spec.trainable:
            assert torch.equal(store.master(name), state[name].float()), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_masters_equal_an_independent_dequantisation_to_the_runs_dtype(folder, variant):
    reference = VARIANTS[variant](folder)
    for dtype in (torch.float32, torch.bfloat16):
        assert_holds(loaded(folder, dtype)[1], reference, dtype)


def test_fp8_equals_transformers_where_the_blocks_divide_the_matrices(folder):
    fp8_release(folder, "qwen3", block=(16, 8), scale_dtype=torch.bfloat16)
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True), "dtype": torch.bfloat16}
    reference = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert_holds(loaded(folder, torch.bfloat16)[1], reference, torch.bfloat16)


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "scale"])
def test_fp8_exponents_may_be_saved_as_bytes_under_either_name(folder, suffix):
    reference = fp8_release(folder, "qwen3", scale_dtype=torch.float8_e8m0fnu)
    saved = load_file(folder / "model.safetensors")
    names = [name for name in saved if name.endswith("_scale_inv")]
    renamed = {name.replace("weight_scale_inv", suffix): saved[name].view(torch.uint8) for name in names}
    edit_weights(folder, dict.fromkeys(names) | renamed)
    assert_holds(loaded(folder)[1], reference, torch.float32)


@pytest.mark.parametrize("variant", [*FORMS, "FP8, stacked experts", "NF4, saved as floats"])
def test_any_slice_of_a_weight_is_that_part_of_the_whole(folder, variant, monkeypatch):
    VARIANTS[variant](folder)
    files, draw = Repository(str(folder), None, False).weights_for(torch.float32), random.Random(0)
    wholes = {name: file.read(name) for name, file in files.items() if "layers.1" in name and "proj" in name}
    monkeypatch.setattr("horizon.checkpoint.quantised.form.SLICE_ELEMENTS", 1999)
    for name, whole in wholes.items():
        assert torch.equal(files[name].read(name), whole), name
        for count in (1, 2, 63, 700, len(whole)):
            start = draw.randrange(len(whole))
            assert torch.equal(files[name].read(name, start, count), whole[start : start + count]), (name, start)


@pytest.mark.parametrize("variant", [*FORMS, "NF4, from fp16"])
def test_the_export_is_an_ordinary_bf16_model_and_the_run_says_so(folder, tmp_path, variant, caplog):
    reference = VARIANTS[variant](folder)
    with caplog.at_level(logging.INFO, "horizon"):
        source, store = loaded(folder, torch.bfloat16)
    assert f"is quantised ({variant.split(',')[0]}), and is dequantised" in caplog.text
    source.export(store, tmp_path / "export")
    assert "quant" not in (tmp_path / "export" / "config.json").read_text()
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    assert_same(exported.state_dict(), reference.bfloat16().state_dict())


def test_a_vision_language_model_may_name_its_form_in_its_text_config(folder, tmp_path):
    model = tiny_model("qwen3_vl").half()
    model.save_pretrained(folder)
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    values, scales, product = fp8_blocks(model.state_dict()[name], (128, 128), torch.float32)
    edit_weights(folder, {name: values, f"{name}_scale_inv": scales})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"quantization_config": {"quant_method": "fp8"}})
    source, store = loaded(folder)
    assert torch.equal(store.master(name), product)
    source.export(store, tmp_path / "export")
    config = AutoConfig.from_pretrained(tmp_path / "export")
    assert (config.dtype, hasattr(config.text_config, "quantization_config")) == (torch.bfloat16, False)


def test_tensors_that_the_model_ignores_are_exported_dequantised(folder, tmp_path):
    fp8_release(folder, "qwen3")
    values, scales, product = fp8_blocks(torch.randn(30, 30), (20, 12), torch.float32)
    edit_weights(folder, {"mtp.fc.weight": values, "mtp.fc.weight_scale_inv": scales})
    source, store = loaded(folder)
    source.export(store, tmp_path / "export")
    exported = {name: tensor for name, tensor in tensors_in(tmp_path / "export").items() if "mtp" in name}
    assert_same(exported, {"mtp.fc.weight": product.bfloat16()})


@each_form
@pytest.mark.parametrize(
    "settings", [{"bf16": True}, {"bf16": False}, LORA | {"lora_dropout": 0.0}], ids=["bf16", "fp32", "LoRA"]
)
def test_a_run_resumes_bit_for_bit(folder, tmp_path, form, settings):
    FORMS[form](folder)
    unbroken = finished(folder, tmp_path / "run", save_steps=1, **settings)
    resumed = new_trainer(folder, tmp_path / "again", **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    assert same_weights(resumed, unbroken)


def test_a_run_does_not_resume_on_other_scales(folder, tmp_path):
    fp8_release(folder, "qwen3")
    finished(folder, tmp_path / "run", save_steps=1, **LORA)
    saved = load_file(folder / "model.safetensors")
    edit_weights(folder, {name: 2 * saved[name] for name in saved if name.endswith("_scale_inv")})
    with pytest.raises(UsageError, match="the model changed since"):
        new_trainer(folder, tmp_path / "again", **LORA).train(str(tmp_path / "run" / "checkpoint-1"))


@each_form
def test_lora_steps_as_peft_does_on_the_dequantised_weights_and_merges(folder, tmp_path, form):
    model = get_peft_model(FORMS[form](folder), LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        parameter.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "start")
    # With so large an epsilon, AdamW's step is in proportion to the gradient.
    settings = {"max_steps": 1, "learning_rate": 100.0, "adam_epsilon": 100.0, "max_grad_norm": 0.0}
    finished(folder, tmp_path / "run", adapter_name_or_path=str(tmp_path / "start"), train_dataset=ROWS[:2], **settings)

    ids = torch.tensor([row["input_ids"] for row in ROWS[:2]])
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    start, ours = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("start", "run"))
    torch.optim.AdamW(trained.values(), lr=100.0, eps=100.0, weight_decay=0.0).step()
    for name, parameter in trained.items():
        name = name.replace(".default", "")
        assert relative_error(ours[name] - start[name], parameter - start[name]) < 1e-3, name

    merge_adapter(tmp_path / "run", tmp_path / "merged")
    merged, expected = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model.merge_and_unload()
    assert merged.dtype == torch.bfloat16
    torch.testing.assert_close(merged.float().state_dict(), expected.state_dict(), rtol=2**-7, atol=3e-4)


def test_an_adapter_loads_in_peft_on_the_nf4_base(folder, tmp_path):
    dequantised = nf4_release(folder, dtype=torch.float32, bnb_4bit_compute_dtype=torch.float32)
    finished(folder, tmp_path / "run", **LORA | {"learning_rate": 0.02})
    ids = torch.tensor([ROWS[0]["input_ids"]])
    before = dequantised(ids).logits
    expected = PeftModel.from_pretrained(dequantised, tmp_path / "run")(ids).logits
    base = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    quantised = [module for module in base.modules() if type(module).__name__ == "Linear4bit"]
    assert quantised
    adapted = PeftModel.from_pretrained(base, tmp_path / "run")
    # In evaluation mode on a CPU with AVX512-BF16, bitsandbytes takes a kernel that needs whole blocks in each row.
    for module in quantised:
        module.train()
    actual = adapted(ids).logits
    assert relative_error(actual, expected) < 0.1 * relative_error(before, expected)


def test_an_adapter_on_mxfp4_experts_loads_in_peft_on_the_dequantised_base(folder, tmp_path):
    base = mxfp4_release(folder)
    finished(
        folder, tmp_path / "run", use_peft=True, lora_target_parameters=FUSED, lora_dropout=0.0, learning_rate=0.02
    )
    merge_adapter(tmp_path / "run", tmp_path / "merged")
    name = "model.layers.0.mlp.experts.down_proj"
    before = base.get_parameter(name).detach().clone()
    expected = PeftModel.from_pretrained(base, tmp_path / "run").merge_and_unload().get_parameter(name)
    assert relative_error(tensors_in(tmp_path / "merged")[name], expected) < 0.1 * relative_error(before, expected)


FP8 = "model.layers.1.mlp.experts.2.up_proj.weight"
MXFP4 = "model.layers.1.mlp.experts.down_proj"
NF4 = "model.layers.1.mlp.up_proj.weight"


def with_last(value):
    def spoil(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return spoil


@pytest.mark.parametrize(
    ("form", "name", "spoil", "message"),
    [
        ("FP8", f"{FP8}_scale_inv", lambda _: None, "the weights lack {}"),
        ("FP8", f"{FP8}_scale_inv", with_last(torch.nan), "{} has NaN"),
        ("FP8", f"{FP8}_scale_inv", with_last(torch.inf), "{} has NaN or infinite"),
        ("FP8", f"{FP8}_scale_inv", with_last(-1.0), "{} has a negative scale"),
        ("FP8", f"{FP8}_scale_inv", lambda scales: scales.T.contiguous(), "{} has the shape [3, 1], where [1, 3]"),
        ("FP8", FP8, lambda values: values.bfloat16(), "{} is torch.bfloat16, not"),
        ("FP8", FP8, lambda _: None, "the weights lack {}"),
        ("MXFP4", f"{MXFP4}_scales", lambda _: None, "the weights lack {}"),
        ("MXFP4", f"{MXFP4}_scales", with_last(255), "{} has NaN"),
        ("MXFP4", f"{MXFP4}_scales", lambda scales: scales[:2], "{} has the shape"),
        ("MXFP4", f"{MXFP4}_blocks", lambda blocks: blocks.flatten(2), "{} has the shape"),
        ("NF4", f"{NF4}.absmax", lambda _: None, "the weights lack {}"),
        ("NF4", f"{NF4}.absmax", lambda scales: scales[1:], "{} has the shape"),
        ("NF4", f"{NF4}.nested_absmax", with_last(torch.nan), "{} has NaN"),
        ("NF4", f"{NF4}.quant_map", with_last(torch.nan), "{} has NaN"),
        ("NF4", f"{NF4}.quant_state.bitsandbytes__nf4", lambda _: None, "the weights lack {}"),
        ("NF4", f"{NF4}.quant_state.bitsandbytes__nf4", lambda text: text[:-5], "{} does not describe"),
        ("NF4", NF4, lambda packed: packed[1:], "{} has 8,999 bytes"),
        ("NF4, plain scales", f"{NF4}.absmax", with_last(torch.inf), "{} has NaN or infinite"),
    ],
)
def test_a_damaged_or_missing_part_is_named_before_any_weight_is_loaded(folder, form, name, spoil, message):
    VARIANTS[form](folder)
    edit_weights(folder, {name: spoil(load_file(folder / "model.safetensors")[name].clone())})
    with pytest.raises(UsageError, match=re.escape(message.format(name))):
        source_of(folder)


def test_quantised_weights_whose_config_does_not_say_so_are_refused(folder):
    fp8_release(folder, "qwen3")
    edit_config(folder, quantization_config=None)
    with pytest.raises(UsageError, match=r"weight is quantised .* lacks its scales or a quantization_config"):
        loaded(folder)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8-bit"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes' FP4"),
        ({"quant_method": "fp8", "weight_block_size": None}, "FP8 without blocks"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "FP8 with weight_block_size [0, 128]"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "FP8 with static activation scales"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "FP8 with fp4 experts"),
        ({"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}, "FP8 with quantised embedding tables"),
        ({"group_size": 64, "bits": 4}, "with no quant_method"),
    ],
)
def test_other_forms_are_refused_by_name(folder, settings, name):
    tiny_model("llama").save_pretrained(folder)
    edit_config(folder, quantization_config=settings)
    with pytest.raises(UsageError, match=re.escape(f"quantised ({name}) in a form that Horizon does not read")):
        source_of(folder)


def test_the_plan_refuses_such_a_model_or_teacher_and_names_it(tmp_path):
    plain, awq = (str(tmp_path / name) for name in ("plain", "awq"))
    tiny_config("llama").save_pretrained(plain)
    tiny_config("llama", quantization_config={"quant_method": "awq"}).save_pretrained(awq)
    taught = {"stage": "distill", "teacher_model_name_or_path": awq}
    for settings in ({"model_name_or_path": awq}, {"model_name_or_path": plain, **taught}):
        with pytest.raises(UsageError, match=re.escape(f"{awq!r} is quantised (awq)")):
            forecast(TrainingArguments(use_cpu=True, **settings))


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("llama", {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}, "FP8 with fp4 experts"),
        ("gpt2", {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}, "NF4 of Conv1D layers"),
    ],
)
def test_the_models_own_settings_can_make_a_form_unreadable(folder, model_type, changes, name):
    tiny_model(model_type).config.save_pretrained(folder)
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=re.escape(f"quantised ({name}) in a form that Horizon does not read")):
        source_of(folder)


def test_whole_releases_in_other_layouts_are_not_just_called_damaged(folder):
    fp8_release(folder, "qwen3")
    edit_weights(folder, {"model.layers.0.self_attn.k_proj.weight_scale_inv": torch.ones(7, 3)})
    with pytest.raises(UsageError, match="If it is whole, Horizon needs its unquantised release"):
        source_of(folder)
    nf4_release(folder)
    edit_weights(folder, {"model.layers.0.mlp.experts.gate_up_projs.0.weight.absmax": torch.ones(1)})
    with pytest.raises(UsageError, match="use its MXFP4 or unquantised release"):
        source_of(folder)


def test_a_quantised_model_in_memory_is_refused_with_the_way_out(folder):
    nf4_release(folder)
    with pytest.raises(UsageError, match=r"quantised \(NF4\).*pass its folder or its Hub id"):
        source_of(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"))
