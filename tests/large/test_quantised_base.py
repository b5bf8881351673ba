"""A frozen base that stays quantised in the store, against bitsandbytes, transformers and peft."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from horizon import SFTConfig, SFTTrainer, Trainer, TrainingArguments, UsageError
from horizon.checkpoint.merge import merge_adapter
from horizon.checkpoint.source import Source
from horizon.generate import Sampling, command
from horizon.generate.frozen import FrozenModel, frozen_blueprint
from horizon.model.blueprint import Blueprint, FrozenBlueprint
from horizon.store import Layout, Store, TensorSpec
from horizon.store.packing import NF4, PackedTensor, Packing, table_of
from horizon.stream.schedule import Schedule, Wave
from tests.checkpoint.releases import edit_weights, fp8_release, mxfp4_release, nf4_release
from tests.engine_helpers import Rig, batch_of, plain_backward, weight_of
from tests.helpers import logged, random_rows, relative_error, tiny_config, tiny_model
from tests.large.peft_models import FUSED, logits
from tests.train.runs import LORA, ROWS, finished, new_trainer, same_weights

QLORA = LORA | {"load_in_4bit": True}
RELEASES = {
    "FP8": partial(fp8_release, block=(20, 16)),
    "FP8, blocks that do not divide the rows": partial(fp8_release, model_type="qwen3", block=(20, 24)),
    "FP8, stacked experts": partial(fp8_release, model_type="gpt_oss", block=(16, 16)),
    "MXFP4": mxfp4_release,
    "NF4": partial(nf4_release, bnb_4bit_use_double_quant=True),
    "NF4, from fp16": partial(nf4_release, dtype=torch.float16),
    "NF4, saved as floats": partial(nf4_release, bnb_4bit_quant_storage=torch.bfloat16),
}


def by_bitsandbytes(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    quantised = functional.quantize_4bit(weight.bfloat16(), blocksize=64, quant_type="nf4")
    return functional.dequantize_4bit(*quantised).to(weight.dtype)


def in_nf4(model):
    """The linear layers and the experts of its blocks, rounded by bitsandbytes."""
    for name, weight in model.named_parameters():
        if "proj" in name and "bias" not in name and "lora" not in name:
            weight.data = by_bitsandbytes(weight.data.flatten()).view(weight.shape)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(96, 128), (7, 45)])
def test_quantising_gives_bitsandbytes_values(monkeypatch, dtype, shape):
    monkeypatch.setattr("horizon.store.store.SPAN_ELEMENTS", 256)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[:2] = 0
    store = Store(Layout({"block": [TensorSpec("weight", shape, dtype, False, packing=NF4)]}))
    store.write("weight", weight)
    assert torch.equal(store.master("weight"), by_bitsandbytes(weight.flatten()).view(shape).float())


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_a_release_stays_quantised_and_keeps_its_values(tmp_path, monkeypatch, trainers, release, bf16):
    monkeypatch.setattr("horizon.checkpoint.load.SLICE_ELEMENTS", 2 << 20 if bf16 else 512)
    monkeypatch.setattr(
        "horizon.checkpoint.load.slice_buffer", lambda dtype: torch.empty(2 << 20 if bf16 else 512, dtype=dtype)
    )
    state = RELEASES[release](tmp_path / "release").state_dict()
    trainers.append(new_trainer(tmp_path / "release", tmp_path, use_peft=True, lora_target_modules="q_proj", bf16=bf16))
    store = trainers[-1]._load().store
    quantised = [name for name in state if name.endswith(("proj", "proj.weight"))]
    quantised = [name for name in quantised if "experts" in name or release != "MXFP4"]
    assert {name for name, entry in store.layout.entries.items() if entry.spec.packing} == set(quantised) != set()
    for name in quantised:
        spec = store.layout.entries[name].spec
        assert torch.equal(store.master(name), state[name].to(spec.dtype).float()), name
        assert store.packed(name).codes.nbytes <= (spec.numel + 63) // (1 if release.startswith("FP8") else 2)


def assert_pefts_gradients(folder, plain, device, cached, targets, parameters=(), **settings):
    config = LoraConfig(r=4, target_modules=targets, target_parameters=list(parameters), init_lora_weights=False)
    plain.set_attn_implementation("eager")
    plain.config._experts_implementation = "eager"
    model = get_peft_model(plain, config).base_model.model.to(device)
    lora = {"lora_r": 4, "lora_alpha": 8, "lora_dropout": 0, "lora_target_parameters": list(parameters)}
    settings |= {"use_cpu": device == "cpu", "bf16": False, "torch_compile": False}
    args = TrainingArguments(use_peft=True, lora_target_modules=targets, **lora, **settings)
    source = Source(folder, args)
    rig = Rig(Blueprint(source.config, args, packings=source.packings))
    assert any(unit.packed for unit in rig.store.layout.units)
    source.load(rig.store, device)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in trained.items():
        rig.store.write(name, parameter.cpu())
    waves = [[batch_of(random_rows(2, seed)) for seed in seeds] for seeds in ((0, 1), (2,))]
    blocks = [block.name for block in rig.blueprint.costs.blocks]
    policies = dict(zip(blocks, ("keep", "attention", "host", "keep"), strict=False))
    schedule = Schedule([Wave(wave, policies) for wave in waves], frozenset(blocks * cached), keeps_frozen=cached)
    loss = plain_backward(model, waves)
    for _ in range(2):  # The second step finds the cached units on the device.
        assert rig.step(schedule, weight_of(waves), train=True).loss == pytest.approx(loss, rel=1e-4)
        for name, parameter in trained.items():
            assert relative_error(rig.store.gradient(name), parameter.grad) < 1e-4, name
    rig.close()


@pytest.mark.parametrize("cached", [False, True], ids=["streamed", "cached"])
@pytest.mark.parametrize("release", ["FP8", "MXFP4"])
def test_loras_gradients_on_a_release_equal_pefts(tmp_path, device, release, cached):
    plain = RELEASES[release](tmp_path / "release")
    assert_pefts_gradients(tmp_path / "release", plain, device, cached, ["q_proj", "o_proj"], FUSED * cached)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_loras_gradients_with_load_in_4bit_equal_pefts_on_bitsandbytes_weights(tmp_path, model_type):
    # Each expert's matrices end within a block.
    sizes = {"hidden_size": 40, "moe_intermediate_size": 10} if model_type == "qwen3_moe" else {}
    (plain := tiny_model(model_type, **sizes)).save_pretrained(tmp_path)
    assert_pefts_gradients(tmp_path, in_nf4(plain), "cpu", False, ["q_proj", "v_proj"], load_in_4bit=True)


def random_packed(packing, numel, device):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (packing.size_bytes(numel),), generator=generator, dtype=torch.uint8).to(device)
    packed = PackedTensor(packing, numel, data)
    if packing.scale_dtype == torch.float8_e8m0fnu:
        packed.scales.view(torch.uint8).clamp_(max=130)[0] = 0
    else:
        packed.scales.copy_(torch.rand(len(packed.scales), generator=generator))
    packed.codes[~table_of(packing.codes, device)[packed.codes.int() % (16 ** (3 - packing.per_byte))].isfinite()] = 1
    return packed


def assert_kernel_expands_exactly(device, dtype):
    from horizon.model.gpu_expand import expand_into

    for packing in (
        NF4 if device == "cuda" else replace(NF4, rounded_to=dtype),  # The interpreter rounds to bf16 by truncating.
        Packing("nf4", 128, torch.float32, torch.float16),
        Packing("e4m3", 24, torch.float32),
        Packing("e2m1", 32, torch.float8_e8m0fnu),
    ):
        packed, out = random_packed(packing, 10007, device), torch.full((10100,), 7, dtype=dtype, device=device)
        expand_into(packed, out[:10007])
        expected = random_packed(packing, 10007, "cpu").values(0, 10007).to(dtype)
        assert torch.equal(out[:10007].cpu(), expected) and (out[10007:] == 7).all(), packing


def test_the_expanding_kernel_in_tritons_interpreter():
    pytest.importorskip("triton", minversion="3.7")
    code = "from tests.large.test_quantised_base import *; assert_kernel_expands_exactly('cpu', torch.float32)"
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_expanding_kernel_on_the_gpu(dtype):
    assert_kernel_expands_exactly("cuda", dtype)


def test_compiled_steps_and_replies_equal_those_on_the_expanded_weights(tmp_path, device, trainers):
    """The base of the second run is the first one's, exported with an adapter that still adds nothing."""
    settings = LORA | {"use_cpu": device == "cpu", "bf16": True, "torch_compile": device == "cuda", "lora_dropout": 0}
    model = tiny_model("qwen3", num_hidden_layers=2, head_dim=16)
    trainers.append(new_trainer(model, tmp_path / "a", load_in_4bit=True, lora_merge=True, **settings))
    trainers[0].save_model(str(tmp_path / "base"))
    trainers.append(new_trainer(tmp_path / "base", tmp_path / "b", **settings))
    results = []
    for trainer in trainers:
        trainer.train()
        replies = trainer._load().generate([[5, 6, 7], [8, 9]], Sampling(10, temperature=0), [0])
        results.append((logged(trainer, "loss"), logged(trainer, "grad_norm"), [reply.ids for reply in replies]))
    assert results[0] == results[1]


@pytest.mark.parametrize("source", ["folder", "config"])
def test_a_run_resumes_bit_for_bit_and_only_with_the_same_base(tmp_path, source):
    tiny_model("qwen3").save_pretrained(tmp_path / "base")
    model = tmp_path / "base" if source == "folder" else tiny_config("qwen3")
    unbroken = finished(model, tmp_path / "run", save_steps=1, **QLORA)
    resumed = new_trainer(model, tmp_path / "again", **QLORA)
    resumed.train(str(tmp_path / "run" / "checkpoint-1"))
    assert same_weights(resumed, unbroken)
    with pytest.raises(UsageError, match="the load_in_4bit changed since"):
        new_trainer(model, tmp_path / "other", **LORA).train(str(tmp_path / "run" / "checkpoint-1"))


def test_the_adapter_and_both_merges_give_the_model_that_trained(tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    tiny_model("llama").save_pretrained(tmp_path / "base")
    settings = QLORA | {"lora_target_modules": "q_proj,down_proj", "lora_dropout": 0, "learning_rate": 0.02}
    trainer = finished(tmp_path / "base", tmp_path / "run", **settings)
    trainer.save_model(str(tmp_path / "elsewhere"))
    trainer.args.lora_merge = True
    trainer.save_model(str(tmp_path / "saved"))
    merge_adapter(tmp_path / "run", tmp_path / "merged", load_in_4bit=True)
    assert "NF4" not in caplog.text
    merge_adapter(tmp_path / "elsewhere", tmp_path / "unrounded")
    assert "was trained on a base in NF4" in caplog.text

    ids = torch.tensor([ROWS[0]["input_ids"]])
    expected = PeftModel.from_pretrained(in_nf4(tiny_model("llama")), tmp_path / "run")(ids).logits
    for name in ("saved", "merged"):
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert relative_error(merged(ids).logits, expected) < 1e-4, name

    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": quantisation, "dtype": torch.bfloat16, "device_map": "cpu"}
    # In evaluation mode on a CPU with AVX512-BF16, bitsandbytes takes a kernel that needs whole blocks in each row.
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options), tmp_path / "run"
    )
    unrounded = AutoModelForCausalLM.from_pretrained(tmp_path / "unrounded")(ids).logits
    assert relative_error(adapted.train()(ids).logits, expected) < 0.25 * relative_error(unrounded, expected)
    assert relative_error(logits(merged), logits(tiny_model("llama"))) > 0.01

    rows, args = command.rows_of([ROWS[0]["input_ids"]]), TrainingArguments(use_cpu=True)
    greedy = Sampling(4, temperature=0)
    replies = [
        command.generate(str(tmp_path / name), None, args, rows, greedy, 0, None, raw=True, load_in_4bit=rounded)[0]
        for name, rounded in (("run", True), ("merged", False))
    ]
    assert replies[0].log_probabilities == pytest.approx(replies[1].log_probabilities, abs=1e-5)


def test_a_reference_begins_as_the_policy_with_its_saved_modules():
    settings = QLORA | {"lora_target_modules": "q_proj", "lora_modules_to_save": ["mlp"], "stage": "grpo", "beta": 0.1}
    blueprint = Blueprint(tiny_config("llama"), TrainingArguments(use_cpu=True, **settings))
    policy, reference = (
        {name for name, entry in each.layout.entries.items() if entry.spec.packing}
        for each in (blueprint, FrozenBlueprint(blueprint))
    )
    assert policy == reference and policy and not any("mlp" in name for name in policy)


def test_a_teacher_and_a_generating_model_stay_quantised(tmp_path, trainers):
    plain = RELEASES["FP8"](tmp_path / "release")
    args = TrainingArguments(use_cpu=True)
    source = Source(tmp_path / "release", args)
    frozen = FrozenModel(source, frozen_blueprint(source, args))
    assert any(unit.packed for unit in frozen.model.store.layout.units)
    (reply,) = frozen.generate([[5, 6, 7]], Sampling(6, temperature=0), [0])
    frozen.close()
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert reply.ids == plain.eval().generate(torch.tensor([[5, 6, 7]]), **options)[0, 3:].tolist()

    for teacher in (tmp_path / "release", plain):
        settings = {"stage": "distill", "max_steps": 2, "logging_steps": 1, "use_cpu": True, "save_strategy": "no"}
        args = TrainingArguments(output_dir=str(tmp_path / "run"), **settings)
        trainers.append(Trainer(tiny_config("llama"), args, train_dataset=ROWS, teacher_model=teacher))
        trainers[-1].train()
    quantised, whole = (trainer._setup.blueprint.layout.reference_bytes for trainer in trainers)
    assert quantised < 0.7 * whole and logged(trainers[0], "loss") == logged(trainers[1], "loss")


def test_a_teacher_in_nf4_teaches_as_bitsandbytes_weights_do_and_a_run_resumes_only_with_it(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path / "teacher")

    def distilled(name, teacher, resume=None, **changes):
        settings = {"stage": "distill", "max_steps": 2, "logging_steps": 1, "use_cpu": True, "save_steps": 1}
        args = TrainingArguments(output_dir=str(tmp_path / name), **settings | changes)
        with closing(Trainer(tiny_config("llama"), args, train_dataset=ROWS, teacher_model=teacher)) as trainer:
            trainer.train(resume)
            return logged(trainer, "loss"), trainer._setup.blueprint.layout.reference_bytes

    losses, packed_bytes = distilled("packed", tmp_path / "teacher", teacher_load_in_4bit=True)
    expected, whole_bytes = distilled("rounded", in_nf4(tiny_model("qwen3")))
    assert losses == expected != distilled("plain", tmp_path / "teacher")[0] and packed_bytes < 0.7 * whole_bytes
    with pytest.raises(UsageError, match="the teacher_load_in_4bit changed since"):
        distilled("again", tmp_path / "teacher", str(tmp_path / "packed" / "checkpoint-1"))


@pytest.mark.parametrize("form", ["FP8", "load_in_4bit"])
def test_a_weight_that_is_nan_is_named_before_training(tmp_path, form):
    name, folder = "model.layers.1.mlp.up_proj.weight", tmp_path / "base"
    fp8_release(folder, "qwen3", block=(16, 16)) if form == "FP8" else tiny_model("qwen3").save_pretrained(folder)
    spoilt = torch.zeros(48, 32).index_fill_(0, torch.tensor(5), torch.nan)
    edit_weights(folder, {name: spoilt.to(torch.float8_e4m3fn) if form == "FP8" else spoilt})
    with pytest.raises(UsageError, match=f"NaN or infinite values in {name}"):
        new_trainer(folder, tmp_path / "run", **LORA if form == "FP8" else QLORA).train()


def test_load_in_4bit_needs_lora():
    with pytest.raises(UsageError, match="load_in_4bit needs LoRA"):
        TrainingArguments(load_in_4bit=True)


@pytest.mark.parametrize("where", ["trainer", "model_init_kwargs"])
def test_trls_quantization_config_is_load_in_4bit(tmp_path, caplog, trainers, where):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    given = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}}
    in_config, in_trainer = ({}, given) if where == "trainer" else ({"model_init_kwargs": given}, {})
    args = SFTConfig(str(tmp_path / "run"), use_cpu=True, **in_config)
    trainers.append(
        SFTTrainer(str(tmp_path / "base"), args, train_dataset=ROWS, peft_config=LoraConfig(), **in_trainer)
    )
    assert trainers[0].args.load_in_4bit and "4-bit base is NF4" in caplog.text
