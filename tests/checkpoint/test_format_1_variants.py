"""Checkpoints that an earlier release wrote with compact optimizer state, LoRA and DPO."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint import make_format_1_variants as variants
from tests.helpers import relative_error


def flat(path):
    return torch.cat([tensor.float().view(-1) for _, tensor in sorted(load_file(path).items())])


def spoil_the_source():
    """Change weights that the fingerprint does not sample, so that reference scores computed anew would be wrong."""
    tensors = {name: tensor.clone() for name, tensor in load_file("source/model.safetensors").items()}
    tensors["model.embed_tokens.weight"][:16] *= -20
    save_file(tensors, "source/model.safetensors")


@pytest.mark.parametrize("variant", variants.VARIANTS)
def test_an_old_checkpoint_resumes_to_known_weights(variant, tmp_path, monkeypatch, trainers):
    saved = variants.FOLDER / variant
    monkeypatch.chdir(tmp_path)
    shutil.copytree(variants.SOURCE, "source")
    shutil.copytree(saved / "checkpoint-2", "run/checkpoint-2")
    if variant == "dpo":
        spoil_the_source()
    trainers.append(trainer := variants.new_trainer(variant))
    assert trainer.train(resume_from_checkpoint=True).global_step == 4

    # Processors and batch layouts round bf16 differently, so the two further steps are equal only nearly.
    # Lost moments, reference scores or position in the data give errors above 0.6.
    start = flat(variants.weights_file(saved / "checkpoint-2"))
    moved = flat(variants.weights_file(Path("run/checkpoint-4"))) - start
    assert relative_error(moved, flat(saved / "expected.safetensors") - start) < 0.1
    expected_metrics = json.loads((saved / "expected.json").read_text())
    assert variants.metrics_after_resuming(trainer) == pytest.approx(expected_metrics, abs=0.02)
