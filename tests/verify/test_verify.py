import logging
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from horizon.cli import main
from horizon.config import TrainingArguments
from horizon.errors import UsageError
from horizon.model import attention, calls
from horizon.model.router import RouterLoss
from horizon.model.template import Template
from horizon.stream.gradients import Gradients
from horizon.verify import compare, gate
from horizon.verify.compare import verify
from horizon.verify.gate import check_before_training, may_run_flat
from tests.helpers import tiny_config

ARGS, PACKING = TrainingArguments(), TrainingArguments(packing=True)


def untested(model_type="arcee", **changes):
    return AutoConfig.for_model(model_type, num_hidden_layers=2, **changes)


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def plant(monkeypatch):
    """Changes one tensor's gradient on its way to the store, which leaves the loss as it is."""

    def plant(name, change):
        add = Gradients.add

        def faulty(self, parameter, gradient):
            gradient = change(gradient) if self._names[parameter] == name else gradient
            if gradient is not None:
                add(self, parameter, gradient)

        monkeypatch.setattr(Gradients, "add", faulty)

    return plant


@pytest.fixture
def notes(monkeypatch):
    records = []
    logger = logging.Logger("notes")
    logger.handle = lambda record: records.append(record.getMessage())
    monkeypatch.setattr(gate, "logger", logger)
    return records


@pytest.mark.parametrize(
    ("model_type", "flat", "images"),
    [("gpt2", False, False), ("mixtral", True, False), ("qwen2_5_vl", True, True), ("llava", False, True)],
)
def test_a_correct_engine_passes(model_type, flat, images):
    report = verify(tiny_config(model_type), ARGS, flat=flat, images=images)
    assert report.ok and 0 < report.relative_error < 1e-4


def test_falcon_with_alibi_passes_and_is_still_checked(plant):
    config = tiny_config("falcon", alibi=True)
    assert verify(config, ARGS, flat=False, images=False).ok
    plant("transformer.ln_f.weight", lambda gradient: gradient * 1.001)
    assert not verify(config, ARGS, flat=False, images=False).ok


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.decoder.layers.1.fc1.bias", lambda gradient: gradient * 1.001),
        ("model.decoder.layers.1.fc1.bias", lambda gradient: gradient * torch.nan),
        ("model.decoder.layers.0.fc2.weight", lambda gradient: None),
        ("model.decoder.layers.1.self_attn.k_proj.bias", lambda gradient: gradient + 1e-6),
    ],
    ids=["a thousandth too large", "not a number", "missing", "not zero"],
)
def test_a_wrong_gradient_is_caught_though_the_loss_is_right(plant, name, change):
    plant(name, change)
    report = verify(tiny_config("opt", num_hidden_layers=2), ARGS, flat=False, images=False)
    assert not report.ok and report.worst_tensor == name and report.loss_gap < 1e-6


def test_a_lost_path_through_shared_keys_is_caught(monkeypatch):
    finish = calls.Call.finish

    def detached(self, outputs):
        return finish(self, [outputs[0], *(output.detach() for output in outputs[1:])])

    monkeypatch.setattr(calls.Call, "finish", detached)
    report = verify(tiny_config("gemma4_text"), ARGS, flat=False, images=False)
    assert not report.ok and report.loss_gap < 1e-6


def test_frozen_tensors_are_frozen_in_the_check(plant):
    config, name = tiny_config("llama", num_hidden_layers=5), "model.layers.4.mlp.up_proj.weight"
    plant(name, lambda gradient: -gradient)
    assert verify(config, ARGS, flat=False, images=False, frozen=[name]).ok
    assert verify(config, ARGS, flat=False, images=False, frozen=["lm_head.weight"]).worst_tensor == name


def test_the_random_state_is_left_alone():
    def draws(between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        between()
        return torch.rand(()).item(), random.random(), np.random.rand()

    assert draws(lambda: verify(untested(), ARGS, flat=False, images=False)) == draws(lambda: None)


def test_a_tested_type_is_not_checked_again(monkeypatch, notes):
    monkeypatch.setattr(gate, "verify", None)
    check_before_training(tiny_config("llama"), ARGS, images=False)
    assert not notes


def test_an_untested_type_is_checked_and_says_so(notes):
    check_before_training(untested(), ARGS, images=False)
    assert may_run_flat(untested(), ARGS, images=False)
    assert "'arcee'" in notes[0] and "matches" in notes[1]


def test_an_untested_type_that_does_not_match_is_refused(plant):
    plant("model.norm.weight", lambda gradient: gradient * 2)
    with pytest.raises(UsageError, match=r"'arcee'.*model\.norm\.weight"):
        check_before_training(untested(), ARGS, images=False)


def test_an_untested_type_that_cannot_be_checked_is_refused(monkeypatch):
    monkeypatch.setattr(Template, "call_site", lambda *args: 1 / 0)
    with pytest.raises(UsageError, match=r"could not check 'arcee'.*ZeroDivisionError"):
        check_before_training(untested(), ARGS, images=False)


def test_remote_code_never_counts_as_tested(notes):
    class Custom(type(tiny_config("llama"))):
        model_type = "llama"

    with pytest.raises(UsageError, match="'llama'"):
        check_before_training(Custom(), ARGS, images=False)
    assert "checked" in notes[0]


@pytest.mark.parametrize(
    "config", [untested("bert"), tiny_config("gemma3_text", use_bidirectional_attention=True)], ids=["bert", "gemma3"]
)
def test_a_model_that_sees_later_tokens_is_refused(config):
    with pytest.raises(UsageError, match=f"'{config.model_type}'.*not causal"):
        check_before_training(config, ARGS, images=False)


@pytest.mark.parametrize(
    "disturb",
    [lambda x: torch.nn.functional.dropout(x, 0.1), lambda x: x * (1 + 1 / len(x))],
    ids=["dropout that the config does not name", "a limit that follows the batch"],
)
def test_a_hidden_dependence_on_the_split_is_refused(monkeypatch, disturb):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: disturb(forward(self, x)))
    with pytest.raises(UsageError, match="rest of its micro-batch"):
        verify(tiny_config("llama"), ARGS, flat=False, images=False)


@pytest.mark.parametrize("model_type", ["lfm2", "falcon"])
def test_a_model_that_cannot_run_flat_says_so_once(model_type, notes):
    assert not may_run_flat(tiny_config(model_type), PACKING, images=False)
    (note,) = (note for note in notes if "padded" in note)
    assert f"'{model_type}'" in note


def test_an_error_in_the_check_of_flat_batches_is_quoted(monkeypatch, notes):
    monkeypatch.setattr(attention, "_attend_padded", lambda *_: 1 / 0)
    assert not may_run_flat(tiny_config("llama"), ARGS, images=False)
    assert "cannot take flat batches (division by zero)" in notes[-1]


def test_the_check_of_flat_batches_is_remembered_for_one_config(monkeypatch):
    checked, check = [], gate.verify
    monkeypatch.setattr(gate, "verify", lambda config, *a, **k: (checked.append(config), check(config, *a, **k))[1])
    configs = [tiny_config("llama"), tiny_config("lfm2"), tiny_config("llama", rms_norm_eps=1e-3)]
    for _ in range(2):
        assert [may_run_flat(config, ARGS, images=False) for config in configs] == [True, False, True]
    assert checked == configs
    monkeypatch.setattr(gate, "_code_digest", lambda: "a later release")
    assert may_run_flat(configs[0], ARGS, images=False) and len(checked) == 4


def test_a_router_loss_that_mixes_micro_batches_is_noticed(monkeypatch):
    monkeypatch.setattr(RouterLoss, "summed", lambda self, call_model, batch: call_model())
    assert not may_run_flat(tiny_config("mixtral"), ARGS, images=False)


def test_the_command_prints_the_worst_tensor_and_its_status_tells_the_result(tmp_path, capsys, plant, monkeypatch):
    def run(config):
        config.save_pretrained(tmp_path / "model")
        (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: {tmp_path / 'model'}\npacking: true\n")
        with pytest.raises(SystemExit) as stop:
            main(["verify", str(tmp_path / "recipe.yaml")])
        return stop.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr("horizon.cli.setup_logging", lambda: None)
    status, text = run(untested())
    assert status == 0 and "flat rows" in text and ".weight" in text
    status, text = run(tiny_config("bart"))
    assert status == 2 and "'bart'" in text
    plant("model.norm.weight", lambda gradient: gradient * 2)
    status, text = run(untested())
    assert status == 1 and "model.norm.weight" in text


def test_a_small_model_that_resists_shrinking_is_checked_as_it_is(monkeypatch):
    monkeypatch.setattr(compare, "shrink", lambda config, **options: 1 / 0)
    assert verify(tiny_config("llama", vocab_size=50), ARGS, flat=False, images=False).ok
    with pytest.raises(UsageError, match=r"could not check 'arcee'.*ZeroDivisionError"):
        verify(untested(), ARGS, flat=False, images=False)
