"""`horizon plan` for a named card and a described disk."""

from pathlib import Path

import pytest

from benchmarks.shapes import model_config
from horizon.plan import Hardware, planner
from horizon.plan.cards import CARDS, find_card
from horizon.plan.hardware import GIB, with_card
from tests.plan.commands import plan_report, plan_text

HOST = "offload.host_memory=64GiB", "--cores", "16"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    model_config("qwen3-4b", layers=4).save_pretrained(folder)
    (folder / "recipe.yaml").write_text(f"model_name_or_path: {folder}\nmax_length: 2048\n")
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((spelling, "rtx4090") for spelling in ("4090", "RTX_4090", "NVIDIA GeForce RTX 4090", "rtx4090-24gb")),
        *((spelling, "a100-40gb") for spelling in ("a100-40", "A100 40G", "NVIDIA A100-SXM4-40GB", "a100-sxm40gb")),
        *((spelling, "a100-pcie-80gb") for spelling in ("NVIDIA A100 80GB PCIe", "A100-PCIE-80GB")),
        *(("a100", "a100-80gb"), ("NVIDIA H100 80GB HBM3", "h100"), ("Tesla V100-SXM2-32GB", "v100-32gb")),
        *(("a10g", "a10g"), ("a6000", "rtxa6000"), ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada")),
        *(("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"), ("l40s-pcie", "l40s")),
    ],
)
def test_a_card_is_found_by_any_usual_spelling(spelling, name):
    assert find_card(spelling).name == name


def test_each_listed_name_finds_its_own_card():
    assert [find_card(card.name) for card in CARDS] == [find_card(card.title) for card in CARDS] == list(CARDS)


def test_a_named_h100_has_the_measured_rates():
    stored = Hardware(77 * GIB, GIB, 16, card=find_card("h100"))
    assert with_card(Hardware(None, GIB, 16, False, 1, 1, 1, 1), stored.card, None, bf16=True) == stored


def test_a_card_gives_its_memory_and_its_speed(recipe):
    reports = [plan_report(recipe, *HOST, "--gpu", name) for name in ("t4", "rtx4090", "a100-40gb", "h100")]
    assert [report["gpu_budget_bytes"] / GIB for report in reports] == [13, 22, 38, 77]
    assert all(report["fits"] and 0 < report["gpu_bytes"] <= report["gpu_budget_bytes"] for report in reports)
    speeds = [report["tokens_per_second"] for report in reports]
    assert speeds == sorted(set(speeds))
    # The T4 has no bf16.
    assert [(report["host_bytes"] - GIB) // report["parameters"] for report in reports] == [16, 14, 14, 14]


def test_a_budget_lowers_a_cards_memory_and_cannot_raise_it(recipe):
    reports = [plan_report(recipe, *HOST, "--gpu", "4090", f"offload.gpu_memory={gib}GiB") for gib in (12, 80)]
    assert [report["gpu_budget_bytes"] / GIB for report in reports] == [12, 22]


def test_a_cards_plan_does_not_depend_on_this_machines_compiler(recipe, monkeypatch):
    expected = plan_report(recipe, *HOST, "--gpu", "h100")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not planner.can_compile() and plan_report(recipe, *HOST, "--gpu", "h100") == expected


@pytest.mark.parametrize(
    ("words", "device"),
    [
        (["--gpu", "rtx4090"], "the RTX 4090 24GB"),
        (["--gpu", "a100", "num_processes=2"], "2 x A100 80GB"),
        (["offload.gpu_memory=24GiB", "full_determinism=true"], "the H100 80GB"),
        (["use_cpu=true"], "the CPU"),
    ],
)
def test_a_speed_says_what_it_is_for(recipe, words, device):
    (line,) = [line for line in plan_text(recipe, *HOST, *words).splitlines() if "tokens/s" in line]
    assert line.startswith("Predicted") and f"tokens/s on {device} with 16 host cores" in line


def test_a_described_disk_holds_state_at_its_speed(recipe, tmp_path):
    (tmp_path / "file").touch()
    machine = "--gpu", "h100", "offload.host_memory=6GiB", f"offload.disk_path={tmp_path / 'file/elsewhere'}"
    slow, fast = (plan_report(recipe, *machine, "--disk-size", "1TB", "--disk-speed", s) for s in ("500MB/s", "1GB"))
    assert slow["fits"] and slow["bottleneck"] == "the disk" and slow["disk_budget_bytes"] == 10**12
    assert sum(slow["step_seconds"].values()) > 2 * slow["scratch_disk_bytes"] / 500e6 > 0
    assert fast["tokens_per_second"] > 1.5 * slow["tokens_per_second"]
    assert not plan_report(recipe, *machine, "--disk-size", "1GB")["fits"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu", "rtx4091"], "choose from rtx3060"),
        (["--gpu", "a100-60gb"], "a100-80gb, a100-40gb"),
        (["--gpu", ""], "choose from"),
        (["--gpu", "t4", "bf16=true"], "has no bf16"),
        (["--gpu", "a100", "fp8=true"], "has no FP8"),
        (["--disk-size", "500"], "--disk-size cannot be '500'"),
        (["--disk-size", "1TB", "--disk-speed", "fast"], "such as 3GB/s"),
        (["--disk-size", "1TB", "--disk-speed", "6Gb/s"], "is in bits"),
        (["--disk-speed", "3GB/s"], "add --disk-size"),
        (["--disk-size", "1TB", "num_processes=2"], "serves one rank"),
    ],
)
def test_a_wrong_machine_gets_one_line(recipe, words, message):
    (line,) = plan_text(recipe, *words, status=2).splitlines()
    assert line.startswith("Error:") and message in line


def test_the_manual_lists_every_card():
    manual = (Path(__file__).parents[2] / "docs/memory.md").read_text()
    assert [card.name for card in CARDS if f"`{card.name}`" not in manual] == []
