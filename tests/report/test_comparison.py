"""Recorded settings on the page, and several runs side by side."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from horizon.config.record import Record, write_record
from tests.report.test_report import losses, read_back, save
from tests.test_cli import horizon

RELEASED_RUN = Path(__file__).parents[1] / "checkpoint/format_1_variants/lora"


def run(folder, values, *starts, **settings):
    start = {"time": "then", "step": 0, "device": "A100", "ranks": 1, "versions": {"torch": "2.11"}}
    log = [entry | {"tokens_per_second": 5.0} for entry in losses(*values)]
    write_record(save(folder, log), Record({"seed": 1} | settings, [start | each for each in starts or [{}]]))
    return folder


def page(tmp_path, *folders):
    assert horizon("report", *map(str, folders), "--output", str(tmp_path / "page.html")) == 0
    return ElementTree.fromstring(re.search("<body>.*</body>", (tmp_path / "page.html").read_text(), re.S)[0])


def tables(body):
    """Each section's rows, under its title."""

    def rows(section):
        cells = [["".join(cell.itertext()) for cell in row] for row in section.iter("tr")]
        return {first: others for first, *others in cells}

    return {next(section.itertext()): rows(section) for section in body.iter("section")}


def test_one_run_shows_its_recipe_its_versions_and_what_a_resumption_changed(tmp_path):
    later = {"step": 2, "device": "H100", "changed": {"seed": {"from": 7, "to": 1}}}
    body = page(tmp_path, run(tmp_path / "a", [3, 2], {}, later, offload={"gpu_memory": "8GiB"}))
    found = tables(body)
    assert found["Recipe"] == {"seed": ["1"], "offload.gpu_memory": ["8GiB"]}
    assert found["Versions and machine"]["torch"] == ["2.11"]
    assert found["Resumed"] == {"Step 2": ["then", "device: A100 → H100\nseed: 7 → 1"]}
    assert "on A100, then H100" in "".join(body.find("main").itertext())


def test_runs_are_compared_with_one_that_has_no_record(tmp_path):
    old = shutil.copytree(RELEASED_RUN, tmp_path / "old/run")
    a = run(tmp_path / "a/run", [3, 2], learning_rate=1e-5, datasets=[{"path": "x"}])
    b = run(tmp_path / "b/run", [5, 4, 1], {"ranks": 2}, learning_rate=1e-4, datasets=[{"path": "x"}, {"path": "y"}])
    body = page(tmp_path, old, a, b, a)
    found = tables(body)
    assert found["Settings that differ"] == {
        "": ["old/run", "a/run", "b/run"],
        "learning_rate": ["not recorded", "1e-05", "0.0001"],
        "datasets.1.path": ["not recorded", "unset", "y"],
    }
    assert list(found["Versions and machines that differ"]) == ["", "ranks"]
    assert found["Other settings of a/run, b/run"] == {"seed": ["1"], "datasets.0.path": ["x"]}
    assert found["Results"]["Device"] == ["not recorded", "A100", "2 x A100"]
    _, first, second = (values for _, values in read_back(body.find(".//figure"), "polyline"))
    assert first == pytest.approx([3, 2], abs=0.01) and second == pytest.approx([5, 4, 1], abs=0.01)
    assert "no record" in "".join(page(tmp_path, old).itertext())


def test_a_run_keeps_its_colour_in_every_chart_however_many_there_are(tmp_path):
    folders = [save(tmp_path / f"{n}", losses(1) + [{"step": 1, "eval_loss": 2.0}] * (n == 6)) for n in range(7)]
    loss, evaluation = (
        [mark.get("class") for mark in each.iter("g")] for each in page(tmp_path, *folders).iter("figure")
    )
    assert loss == [f"c{n}" for n in range(7)] and evaluation == ["c6"]
    assert ".c6 {" in (tmp_path / "page.html").read_text()


def test_the_users_text_stays_text_in_every_table(tmp_path):
    text = '</td><b onclick="x">&amp;\n#| \x1b\ud800\u2028'
    start = {"time": text, "step": text, "device": text, "changed": {text: {"from": text, "to": text}}}
    folders = run(tmp_path / "<i>", [1], start, start, **{text: text}), run(tmp_path / "b", [1])
    escaped = text.replace("\x1b\ud800\u2028", r"\x1b\ud800\u2028")
    for body, title in ((page(tmp_path, folders[0]), "Recipe"), (page(tmp_path, *folders), "Settings that differ")):
        assert tables(body)[title][escaped][0] == escaped
        assert not any("onclick" in element.attrib for element in body.iter())


def test_an_edited_record_is_not_believed(tmp_path, caplog):
    path = run(tmp_path / "a", [1]) / "horizon-run.yaml"
    path.write_text(path.read_text().replace("seed: 1", "seed: 2"))
    assert not tables(page(tmp_path, path.parent)) and "is not as Horizon wrote it" in caplog.text


def test_a_page_in_a_runs_folder_replaces_only_a_page(tmp_path, capsys):
    a, b = (str(run(tmp_path / name, [1])) for name in "ab")
    assert [horizon("report", *folders) for folders in ([a], [a], [a, b])] == [0, 0, 0]
    assert sorted(path.name for path in Path(a).glob("*.html")) == ["comparison.html", "report.html"]
    (mine := Path(b, "report.html")).write_text("mine")
    assert horizon("report", b) == 2 and mine.read_text() == "mine" and "--output" in capsys.readouterr().err
    assert horizon("report", a, str(tmp_path / "absent")) == 2
