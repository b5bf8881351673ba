"""The page is parsed again, and its marks are read back through its own axis labels."""

import json
import math
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizon import Trainer, TrainingArguments, UsageError
from horizon.report import history, write_report
from tests.helpers import logged, random_rows, tiny_model
from tests.objectives.grpo_runs import new_trainer, remainders

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def save(folder, log, seconds=None):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"log_history": log, "global_step": len(log), "max_steps": 9}))
    if seconds:
        os.utime(path, (seconds, seconds))
    return folder


def losses(*values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, 1)]


def body(folder):
    write_report(folder, folder / "report.html")
    return ElementTree.fromstring(re.search("<body>.*</body>", (folder / "report.html").read_text(), re.S)[0])


def figures(folder):
    return {figure.find("h2").text.strip(): figure for figure in body(folder).iter("figure")}


def read_back(figure, shape):
    """The steps and values of each such shape's points."""

    def scale(anchor, attribute, shift):
        ticks = [t for t in figure.iter("text") if t.get("text-anchor") == anchor]
        values = [float(t.text.replace(",", "")) for t in ticks]
        return np.poly1d(np.polyfit([float(t.get(attribute)) - shift for t in ticks], values, 1))

    x, y = scale("middle", "x", 0), scale("end", "y", 4)
    tables = [np.array([p.split(",") for p in mark.get("points").split()], float) for mark in figure.iter(shape)]
    return [(x(table[:, 0]), y(table[:, 1])) for table in tables]


def test_a_real_run_gets_every_chart_without_importing_torch(tmp_path):
    every_step = {"logging_steps": 1, "eval_strategy": "steps", "eval_split": 2, "save_steps": 3}
    args = TrainingArguments(output_dir=tmp_path, use_cpu=True, max_steps=3, **every_step)
    trainer = Trainer(tiny_model("llama", num_hidden_layers=1), args, train_dataset=random_rows(8))
    trainer.train()
    trainer.close()
    command = [sys.executable, "-X", "importtime", "-m", "horizon", "report", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "report.html" in done.stdout and not re.search(r"\| +(torch|transformers)$", done.stderr, re.M)
    assert not re.search(r"<script|<link|<img|src=|href=|url\(|@import", (tmp_path / "report.html").read_text())
    found = figures(tmp_path)
    titles = ["Loss", "Gradient norm", "Tokens per second", "Seconds in a step", "Host memory, GiB", "Learning rate"]
    assert list(found) == [*titles, "mean_token_accuracy"]

    def logged(name):
        return np.array([entry[name] for entry in trainer.state.log_history if name in entry])

    for (steps, values), name in zip(read_back(found["Loss"], "polyline"), ("loss", "eval_loss"), strict=True):
        assert steps == pytest.approx([1, 2, 3], abs=0.01) and values == pytest.approx(logged(name), abs=1e-3)
    memory = [values for _, values in read_back(found["Host memory, GiB"], "polyline")]
    assert np.allclose(memory, [logged("host_bytes") / 2**30, logged("planned_host_bytes") / 2**30], atol=0.02)
    top, seconds = read_back(found["Seconds in a step"], "polygon")[-1][1][:3], logged("step_seconds")
    assert top == pytest.approx(seconds, abs=seconds.max() / 100)


def test_a_long_run_gives_a_small_page_that_keeps_a_spike_and_a_nan(tmp_path):
    values = [2 + math.sin(step) / 10 for step in range(100_000)]
    values[31_415], values[70_000] = 9.0, math.nan
    figure = figures(save(tmp_path, losses(*values)))["Loss"]
    assert (tmp_path / "report.html").stat().st_size < 30_000
    [(steps, heights)] = read_back(figure, "polygon")
    assert heights.max() == pytest.approx(9, abs=0.02) and steps[heights.argmax()] == pytest.approx(31_416, abs=450)
    assert read_back(figure, "polyline")[0][1] == pytest.approx(2, abs=0.03)
    assert "first at step 70,001" in "".join(figure.itertext())


def test_one_point_is_visible_and_the_plan_is_optional(tmp_path):
    entry = {"step": 1, "loss": 2.0, "compute_seconds": 3, "update_wait_seconds": 1, "gpu_bytes": 2**31}
    found = figures(save(tmp_path, [entry]))
    assert all(len(found[title].findall(".//circle")) == 1 for title in ("Loss", "GPU memory, GiB"))
    steps, heights = read_back(found["Seconds in a step"], "polygon")[1]
    assert np.ptp(steps) > 0 and heights == pytest.approx([4, 4, 3, 3], abs=0.01)


NAMES = st.sampled_from(["loss", "eval_loss", "grad_norm", "compute_seconds", "drain_wait_seconds", "host_bytes", "x"])
VALUES = st.floats() | st.integers() | st.sampled_from([None, "1", True, [], 10**400])
ENTRIES = st.builds(lambda step, rest: {"step": step, **rest}, st.integers(-1, 2**54), st.dictionaries(NAMES, VALUES))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(ENTRIES | VALUES, max_size=4))
def test_any_log_is_drawn_inside_its_frame(tmp_path_factory, log):
    for mark in body(save(tmp_path_factory.getbasetemp() / "any", log)).iter():
        for point in mark.get("points", "").split():
            x, y = map(float, point.split(","))
            assert 0 <= x <= 548 and 0 <= y <= 238


def test_the_users_text_stays_text(tmp_path):
    name = '<b onclick="x">&amp;'
    page = body(save(tmp_path / name, [{"step": 1, name + "</svg>\ud800\x1b": 1.0}]))
    assert page.find("h1").text == name and page.find(".//h2").text == name + r"</svg>\ud800\x1b"
    assert not any("onclick" in element.attrib for element in page.iter())


def test_the_latest_history_is_chosen(tmp_path, caplog):
    def source():
        return body(tmp_path).find("p").text.split()[1]

    save(tmp_path / "checkpoint-9", losses(3), 300)
    save(tmp_path / "checkpoint-10", losses(3, math.nan), 200)
    (save(tmp_path / "checkpoint-11", []) / "trainer_state.json").write_text("{")
    assert source() == "checkpoint-10/trainer_state.json." and "checkpoint-11" in caplog.text
    # The root goes on from the checkpoint, whatever a copy has done to the files' times.
    save(tmp_path, losses(3, math.nan, 1), 100)
    assert source() == "trainer_state.json."
    # The root is left from an earlier run.
    save(tmp_path, losses(7, 6, 5), 100)
    assert source() == "checkpoint-10/trainer_state.json."


def test_mistakes_are_explained(tmp_path, monkeypatch):
    def refused(message, folder=tmp_path, path=tmp_path / "report.html"):
        with pytest.raises(UsageError, match=message):
            write_report(folder, path)

    refused("No such file", tmp_path / "absent")
    refused(r"has no trainer_state\.json")
    (tmp_path / "trainer_state.json").write_text("[]")
    refused("it has no log_history")
    refused("Cannot write", save(tmp_path, losses(1)), tmp_path / "absent/report.html")
    monkeypatch.setattr(history, "MAX_STATE_BYTES", 10)
    refused("it is over")


def test_a_grpo_run_leads_with_its_rewards_and_its_replies_stay_text(tmp_path, capfd):
    reply = "<script>alert(1)</script>\x1b[2J\nError: [bold]"

    def marked(completions, log_extra, **_):
        log_extra("<i>", [reply + "x" * 3000] * len(completions))
        return range(len(completions))

    rows = [{"prompt": reply, "wanted": n} for n in range(4)]
    settings = {"log_completions": True, "eval_split": 2, "eval_strategy": "steps"}
    trainer = new_trainer(tmp_path, reward_funcs=[marked, remainders], train_dataset=rows, **settings)
    trainer.train()
    trainer.save_state()
    shown = capfd.readouterr().err
    assert repr(reply) in shown and "\x1b" not in shown and "\nError" not in shown
    charts = figures(tmp_path)
    assert list(charts)[:3] == ["Reward", "Reward: marked", "Reward: remainders"]
    assert not [title for title in charts if "/" in title]
    training, evaluation = read_back(charts["Reward"], "polyline")
    assert training[1] == pytest.approx(logged(trainer, "reward"), abs=0.01)
    assert evaluation[1] == pytest.approx(logged(trainer, "eval_reward"), abs=0.01)
    page = body(tmp_path)
    assert [h.text for h in page.iter("h2") if "Replies" in h.text] == ["Replies at step 1", "Replies at step 2"]
    cells = [cell.text for cell in page.iter("div") if cell.text]
    assert reply.replace("\x1b", r"\x1b") in cells and max(map(len, cells)) < 2100 and not list(page.iter("script"))
    other = save(tmp_path / "other", [{"step": 1, "loss": 1.0, "rewards/chosen": 1.0}])
    titles = re.findall("<h2>(.*?)</h2>", write_report([tmp_path, other]).read_text())
    assert {"Reward", "Reward, in evaluation", "rewards/chosen"} <= set(titles)
