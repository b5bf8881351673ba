"""Machines unlike the one that runs the tests, played by stand-ins for torch's and NVML's answers."""

import logging
import sysconfig

import pynvml
import pytest
import torch

from horizon import Trainer, TrainingArguments, UsageError, cli
from horizon.model.blueprint import Blueprint
from horizon.store.machine import can_compile
from tests.helpers import random_rows, tiny_config


def blueprint(other_gpu=False, **settings):
    return Blueprint(tiny_config("llama"), TrainingArguments(**settings), other_gpu=other_gpu)


def raising(error):
    def call():
        raise error

    return call


@pytest.fixture
def unusable_card(monkeypatch):
    """A driver for CUDA 12.2, under a torch for CUDA 13."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("CUDA unknown error")))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: "NVIDIA A100")
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "535.104.05")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12020)


@pytest.fixture
def card(monkeypatch):
    def install(name, capability, built=("sm_60", "sm_70", "sm_75", "sm_90", "sm_100")):
        monkeypatch.setenv("TRITON_HOME", "unused")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))

    return install


def test_an_old_driver_ends_the_command_with_the_fix(unusable_card, tmp_path, capsys):
    tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: {tmp_path}")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["plan", str(tmp_path / "recipe.yaml")])
    message = capsys.readouterr().err
    assert all(part in message for part in ("535.104.05", "too old", "torch for CUDA 12.2", "use_cpu: true"))


def test_an_old_driver_is_no_fault_where_the_gpu_is_not_wanted(unusable_card, monkeypatch):
    assert not blueprint(use_cpu=True).on_gpu
    assert not blueprint(other_gpu=True).on_gpu
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not blueprint().on_gpu


def test_any_other_failure_to_use_a_card_is_quoted(unusable_card, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(UsageError, match=r"cannot use the NVIDIA A100 .*CUDA unknown error"):
        blueprint()


def test_without_nvml_torchs_own_reason_decides(unusable_card, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("Found no NVIDIA driver on your system")))
    assert not blueprint().on_gpu
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("The NVIDIA driver on your system is too old")))
    with pytest.raises(UsageError, match="too old"):
        blueprint()


def test_a_torch_without_cuda_beside_a_card_draws_a_warning(unusable_card, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert not blueprint().on_gpu
    assert "built without CUDA, so the NVIDIA A100 is not used" in caplog.text


@pytest.mark.parametrize(("name", "capability"), [("Tesla T4", (7, 5)), ("Tesla V100", (7, 0))])
def test_a_card_without_bf16_computes_in_fp32(card, caplog, name, capability):
    card(name, capability)
    assert blueprint(bf16=False).on_gpu and not caplog.text
    assert blueprint().skeleton.dtype == torch.float32
    assert f"The {name} has no bf16" in caplog.text
    with pytest.raises(UsageError, match=f"{name} has no bf16: set bf16: false"):
        blueprint(bf16=True)


def test_a_newer_card_keeps_bf16_and_fused_kernels(card, caplog):
    card("NVIDIA H100", (9, 0))
    made = blueprint()
    assert made.bf16 and made.fused and not caplog.text


def test_a_card_that_torch_or_triton_has_dropped_is_named(card, caplog):
    card("Tesla P100", (6, 0))
    assert not blueprint(bf16=False).fused
    assert "Tesla P100 is too old for Triton" in caplog.text
    card("Tesla V100", (7, 0), built=("sm_75", "sm_100", "compute_120"))
    with pytest.raises(UsageError, match="no kernels for the Tesla V100"):
        blueprint(bf16=False)


def test_without_pythons_headers_one_line_says_that_nothing_is_fused(monkeypatch, tmp_path, caplog):
    assert can_compile()
    paths = sysconfig.get_paths()
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_: paths | {"include": str(tmp_path)})
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert not blueprint(use_cpu=True, torch_compile=True).fused and not can_compile()
    assert ["No Python.h" in message for message in caplog.messages] == [True]
    monkeypatch.setenv("CPATH", paths["include"])
    assert can_compile()
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert not can_compile()


def test_start_up_names_the_device_the_kernels_and_the_versions(device, tmp_path, caplog, trainers):
    args = TrainingArguments(output_dir=tmp_path, use_cpu=device == "cpu", torch_compile=False, bf16=True)
    with caplog.at_level(logging.INFO, "horizon"):
        trainers.append(Trainer(tiny_config("llama"), args, train_dataset=random_rows(4)))
    [line] = [message for message in caplog.messages if message.startswith("Computing on")]
    assert ("the CPU" if device == "cpu" else torch.cuda.get_device_name()) in line
    assert "in bf16, with uncompiled kernels" in line and f"torch {torch.__version__}, transformers 5." in line
