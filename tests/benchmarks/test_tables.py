import pytest

from benchmarks import tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_the_committed_results(page):
    text = page.read_text()
    assert "<!-- end -->" in text
    assert tables.with_tables(text) == text, "Run python -m benchmarks.tables"


def test_only_rows_from_one_host_are_compared(monkeypatch):
    workload = {"model": "tiny", "tokens_per_step": 32, "workload": "reference"}
    rows = [
        workload | {"system": name, "run": run} for name, run in (("horizon", "a"), ("zero2", "b"), ("reflow", "a"))
    ]
    monkeypatch.setattr(tables, "results", lambda name: rows)
    assert list(tables.side_by_side("tiny", 32)) == ["horizon", "reflow"]


def measured(system, tokens_per_second, workload="mixed", **changes):
    figures = {"mfu": 0.5, "gpu_peak_gib": 1, "host_peak_gib": 2, "host_bytes_per_parameter": 3, "step_tokens": [5, 7]}
    identity = {"system": system, "model": "qwen3-4b", "tokens_per_step": 32768, "workload": workload, "run": "a"}
    return identity | figures | {"tokens_per_second": tokens_per_second} | changes


def test_mixed_rows_stand_beside_equal_rows_and_the_peers_that_timed_the_same_steps(monkeypatch):
    rows = [
        measured("reflow", 60),
        measured("zero2", 1, step_tokens=[5]),
        measured("horizon", 90),
        measured("horizon", 100, "reference"),
        measured("resident", 120),
        measured("resident", 1, "reference"),
    ]
    monkeypatch.setattr(tables, "results", lambda name: rows)
    assert [line[:4] for line in tables.mixed()][1:] == [
        ["Horizon", "Mixed", "90", "1.00"],
        ["Horizon", "Equal", "100", "0.90"],
        ["All on the GPU", "Mixed", "120", "0.75"],
        ["DeepSpeed Reflow", "Mixed", "60", "1.50"],
    ]


def test_a_shape_is_compared_only_with_rows_from_its_own_host(monkeypatch):
    equal = {"workload": "reference", "matmul_mfu": 0.4}
    rows = [
        measured("horizon", 100, **equal),
        measured("resident", 80, **equal),
        measured("horizon", 200, run="b", **equal),
        measured("horizon", 180, run="b"),
    ]
    monkeypatch.setattr(tables, "results", lambda name: rows)
    assert [[line[2], *line[6:8]] for line in tables.models()][1:] == [["A", "1.25", ""], ["B", "", "0.90"]]


def test_the_lora_table_gives_horizons_speed_against_trls(monkeypatch):
    monkeypatch.setattr(tables, "results", lambda name: [measured("trl", 40, "lora"), measured("horizon", 90, "lora")])
    assert [line[:3] for line in tables.lora()][1:] == [["Horizon", "90", "1.00"], ["TRL", "40", "2.25"]]


def test_a_grpo_step_is_compared_only_with_the_same_case_on_the_same_host(monkeypatch):
    case = {"replies": 256, "prompt_tokens": 230, "equal_prompts": True, "new_tokens": 512}
    case |= {"gpu_memory": None, "beta": 0.0}
    rows = [
        measured("horizon", 0, **case, step_seconds=20),
        measured("trl", 0, **case, step_seconds=50),
        measured("trl", 0, **case, step_seconds=50, run="b"),
        measured("trl", 0, **case | {"equal_prompts": False}, step_seconds=50),
    ]
    monkeypatch.setattr(tables, "results", lambda name: rows)
    assert [line[5] for line in tables.grpo_step()][1:] == ["", "2.50", "", ""]


def test_the_readme_repeats_the_measured_headlines():
    rates, equal = (
        {name: row["tokens_per_second"] for name, row in tables.side_by_side(*workload).items()}
        for workload in (tables.HEADLINE, ("qwen3-4b", 65536))
    )
    assert equal["reflow"] > max(equal["zero2"], equal["zero3"])
    exact_8b = next(row for row in tables.results("capacity") if row["model"] == "qwen3-8b")
    readme = (tables.ROOT / "README.md").read_text()
    assert f"{rates['horizon'] / rates['resident']:.2f} of the speed" in readme
    assert f"{rates['horizon'] / rates['reflow']:.2f} times" in readme
    assert f"{equal['horizon-24gib'] / equal['reflow']:.2f} times" in readme
    assert f"{exact_8b['mfu']:.0%} MFU" in readme
    largest = next(row for row in tables.results("quantised") if row["model"] == "qwen2.5-72b")
    assert "Qwen2.5-72B within 24 GiB of GPU memory and 48 GiB of RAM" in readme
    assert largest["gpu_peak_gib"] < 24 and largest["process_peak_gib"] < 48
