"""Releases of torch and transformers that were never tested, and packages that are not installed."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers

from horizon import TrainingArguments
from horizon.checkpoint.repository import Repository
from horizon.config import versions
from horizon.model.blueprint import Blueprint
from tests.data.samples import tokenizer
from tests.helpers import tiny_config

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_only_an_untested_release_draws_a_warning(monkeypatch, caplog, package):
    versions.warn_if_untested.cache_clear()
    monkeypatch.setattr(torch, "__version__", "{}.{}.7+cu130".format(*versions.TESTED["torch"][1]))
    monkeypatch.setattr("horizon.model.blueprint.transformers.__version__", "5.17.0.dev0")
    Blueprint(tiny_config("llama"), TrainingArguments(use_cpu=True))
    assert not caplog.messages
    newer = "{}.100.0".format(*versions.TESTED[package][1])
    monkeypatch.setattr(f"horizon.model.blueprint.{package}.__version__", newer)
    for _ in range(2):
        Blueprint(tiny_config("llama"), TrainingArguments(use_cpu=True))
    [message] = caplog.messages
    assert f"not been tested with {package} {newer}" in message and f"pip install '{package}==" in message


def test_the_requirements_start_at_the_oldest_tested_releases():
    for package, ((major, minor), _) in versions.TESTED.items():
        assert f"{package}>={major}.{minor}" in PROJECT["dependencies"]


def test_a_private_name_that_is_gone_is_explained(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model_name_or_path: model\ndatasets: [rows.jsonl]")
    program = """
import sys, horizon, horizon.cli, transformers.modeling_utils, transformers.utils.output_capturing as capturing
del capturing._active_collector
try:
    horizon.Trainer
except horizon.UsageError as error:
    print(error)
horizon.cli.main(["train", sys.argv[1]])
"""
    command = [sys.executable, "-c", program, tmp_path / "recipe.yaml"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    for message in (done.stdout, done.stderr):
        assert f"transformers {transformers.__version__}" in message
        assert "_active_collector" in message and "pip install 'transformers==" in message


def test_qwens_processor_loads_or_the_extra_is_named(tmp_path, caplog):
    tiny_config("qwen2_5_vl").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(classes))
    processor = Repository(str(tmp_path), None, False).read_processor(True)
    has_torchvision = transformers.utils.is_torchvision_available()
    assert hasattr(processor, "image_processor") == has_torchvision
    assert ("pip install '.[vision]'" in caplog.text) != has_torchvision
    assert PROJECT["optional-dependencies"]["vision"] == ["torchvision"]
