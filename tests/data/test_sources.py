import csv
import gzip
import json
import os
import re
import signal
from pathlib import Path

import datasets
import pytest

from horizon.data import cache, prepare, sources, tokenise
from horizon.data.encode import Encoder
from horizon.errors import HorizonError, UsageError
from tests.data.samples import CHATML, arguments, assistant, talk, tokenizer, tokens, user, warnings, write_jsonl

TOK = tokenizer()
PAIRS = [{"prompt": "007", "completion": "NA"}, {"prompt": 'Say "é", twice;\nnow', "completion": "1.10"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PAIRS)
CSV = 'prompt,completion\n007,NA\n"Say ""é"", twice;\nnow",1.10\n'


def read(spec, tok=TOK, **settings):
    return prepare(arguments(datasets=[spec], **settings), tok, None).train


def expected(rows):
    return tokens(prepare(arguments(), TOK, None, rows).train)


def numbers(rows):
    return [int(row.input_ids[1]) for row in rows]


def numbered(*values):
    return [{"input_ids": [1, value]} for value in values]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a[1].JSONL", "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n \r\n").replace("prompt", "Prompt")),
        ("a.jsonl.gz", JSONL),
        ("a.json", JSONL),
        ("a.json", "\ufeff" + json.dumps(PAIRS, indent=2).replace("\n", "\r\n")),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("prompt,", " PROMPT ,").replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", 'sep=;\nprompt;completion;\n007;NA;\n"Say ""é"", twice;\nnow";1.10;\n'),
        ("a.tsv", 'prompt\tcompletion\n007\tNA\n"Say ""é"", twice;\nnow"\t1.10\n'),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_files_as_people_save_them(name, text, streaming):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert tokens(read(name, streaming=streaming, max_steps=1)) == expected(PAIRS)


def test_a_text_file_has_a_row_on_each_line():
    Path("a.txt").write_bytes(b"one\r\n\r\n two\r\n")
    assert tokens(read("a.txt")) == expected([{"text": "one"}, {"text": " two"}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n' * 900 + b'{"text": "\xe9"}\n', "a.jsonl, line 901: this is not UTF-8"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: the text holds half a character"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl, line 1: the row is nested too deeply"),
        ("a.jsonl", b'{"text": "' + b"a" * 2**24, "a.jsonl, line 1: the row is longer than 16,777,216"),
        ("a.jsonl", b"\n", "there are none"),
        ("a.jsonl.gz", b"plain", "cannot be read"),
        ("a.json", b'[\n{"text": "a"},\n{\n"text": 1.5}]', "a.json, line 3: text is 1.5"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n', "a.json, line 4: this is not valid JSON"),
        ("a.csv", b'text\n"a\nb"\nc,d\n', "a.csv, line 4: 2 values under a header of 1"),
        ("a.csv", b'text\na\n"b\nc\n', "a.csv, line 3: unexpected end of data"),
        ("a.csv", b"Report,\nprompt,completion\n", "a.csv, line 2: 2 values .* Start the file with its header"),
        ("a.csv", b"text,text\na,b\n", "two columns are named 'text'"),
        (
            "a.csv",
            b"prompt,completion\n\"[{'role': 'user', 'content': 'a'} {}]\",b\n",
            "a.csv, line 2: prompt is the text",
        ),
        ("a.tsv", b'prompt\tcompletion\nA\t"one\nB\ttwo\nC\tthree"\nD\tfour\n', "a.tsv, line 2: a quote opens"),
        ("a.parquet", b"plain", "a.parquet cannot be loaded"),
        ("a.xlsx", b"", "not a kind of file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message) as caught:
        read(name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "saved", "streamed"])
def test_tool_arguments_do_not_get_the_keys_of_other_rows(kind):
    rows = [
        {"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": {key: 1}}])], "id": key}
        for key in "ab"
    ]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("a.parquet")
    datasets.DatasetDict(train=table).save_to_disk("saved")
    path = {"jsonl": write_jsonl("a.jsonl", rows), "saved": "saved"}.get(kind, "a.parquet")
    found = read(path, streaming=kind == "streamed", max_steps=1)
    assert tokens(found) == expected(rows)
    assert [row.columns for row in found] == [{"id": "a"}, {"id": "b"}]


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("set", [0, 1, 2, 3]),
        ("set/train-*.jsonl", [0, 1, 2, 3]),
        ({"path": "set", "split": "test"}, [9]),
        ({"path": "set", "split": "train[25%:-1]"}, [1, 2]),
        ({"path": "set", "split": "train[1:]", "max_rows": 2}, [1, 2]),
        ({"path": "set", "data_files": ["test.jsonl", "*-1.jsonl"]}, [9, 2, 3]),
        ({"path": "json", "data_files": "set/test.jsonl"}, [9]),
    ],
)
def test_folders_globs_and_splits(spec, values):
    for name, rows in {"train-0": (0, 1), "train-1": (2, 3), "test": (9,), ".hidden/train": (7,)}.items():
        write_jsonl(f"set/{name}.jsonl", numbered(*rows))
    data = prepare(arguments(datasets=[spec], eval_datasets=["set"]), None, None)
    assert numbers(data.train) == values and numbers(data.eval) == [9]


def test_columns_can_be_mapped():
    path = write_jsonl("a.jsonl", [{"Q": "Question 0?", "A": "Answer 0.", "text": "other"}])
    assert tokens(read({"path": path, "columns": {"instruction": "q", "output": "A"}})) == expected([talk()])
    with pytest.raises(UsageError, match="line 1: there is no column 'B'"):
        read({"path": path, "columns": {"instruction": "Q", "output": "B"}})
    with pytest.raises(UsageError, match="not one of Horizon's names"):
        read({"path": path, "columns": {"Q": "instruction"}})


def test_llama_factorys_catalog():
    turns = [{"who": "me", "said": "Question 0?"}, {"who": "bot", "said": "Answer 0."}]
    write_jsonl("data/a.jsonl", [{"chat": turns, "ask": "Question 0?", "reply": "Answer 0.", "good": False}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "bot"}
    entries = {
        "chat": {"formatting": "sharegpt", "columns": {"messages": "chat"}, "tags": tags},
        "pairs": {"columns": {"prompt": "ask", "query": "", "response": "reply"}},
        "corpus": {"columns": {"prompt": "ask"}},
        "ranked": {"ranking": True, "columns": {"prompt": "ask", "chosen": "reply", "rejected": "ask"}},
        "voted": {"columns": {"prompt": "ask", "response": "reply", "kto_tag": "good"}},
    }
    Path("data/dataset_info.json").write_text(json.dumps({k: v | {"file_name": "a.jsonl"} for k, v in entries.items()}))
    assert tokens(read("chat")) == tokens(read("pairs")) == expected([talk()])
    assert tokens(read("corpus")) == expected([{"text": "Question 0?"}])
    pair = {"prompt": "Question 0?", "chosen": "Answer 0.", "rejected": "Question 0?"}
    assert read("ranked", stage="dpo").fingerprint == read(write_jsonl("b.jsonl", [pair]), stage="dpo").fingerprint
    labelled = write_jsonl("c.jsonl", [talk() | {"label": False}])
    assert read("voted", stage="kto").fingerprint == read(labelled, stage="kto").fingerprint
    with pytest.raises(UsageError, match="'good' is mapped as a label, which only KTO reads"):
        read("voted")


def test_a_hub_id_with_a_subset_and_a_split(monkeypatch):
    """A folder laid out as a Hub repository stands in for the Hub."""
    write_jsonl("repo/b/test.jsonl", numbered(4, 5, 6))
    files = "  data_files:\n  - split: test\n    path: b/test.jsonl\n"
    Path("repo/README.md").write_text(f"---\nconfigs:\n- config_name: b\n{files}---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(sources.HfApi, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **options: load({"owner/set": "repo"}[path], **options))
    spec = {"path": "owner/set", "name": "b", "split": "test[1:]"}
    assert numbers(read(spec)) == numbers(read(spec, streaming=True, max_steps=1)) == [5, 6]
    with pytest.raises(UsageError, match=r"no split 'train'\. Set split to one of: test"):
        read({"path": "owner/set", "name": "b"})


@pytest.mark.parametrize(
    ("path", "message", "requests"),
    [
        ("data/trian.jsonl", "Did you mean data/train.jsonl", 0),
        ("data/trian", "No data file matches", 0),
        ("dta/train.jsonl", "No data file matches", 0),
        ("dta", "Did you mean data", 0),
        ("dta/train", "not a local path, and the Hub did not answer", 1),
    ],
)
def test_a_mistyped_path_is_refused_with_at_most_one_request(path, message, requests, monkeypatch):
    def unreachable(*_, **__):
        asked.append(1)
        raise ConnectionError("no route")

    asked = []
    write_jsonl("data/train.jsonl", [talk()])
    monkeypatch.setattr(sources.HfApi, "dataset_info", unreachable)
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(UsageError, match=message):
        read(path)
    assert len(asked) == requests


def test_the_cache_is_used_until_something_changes(monkeypatch):
    writes, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *given: writes.append(write(*given)))
    path = write_jsonl("a.jsonl", [talk(1)])
    assert tokens(read(path, tokenizer())) == tokens(read(path, tokenizer())) and len(writes) == 1
    (rows,) = Path("cache").rglob("rows")
    rows.write_bytes(b"")
    assert tokens(read(path, tokenizer())) == expected([talk(1)]) and len(writes) == 2
    assert tokens(read(write_jsonl(path, [talk(2)]))) == expected([talk(2)])
    assert tokens(read(path, tokenizer("!" + CHATML))) != expected([talk(2)])
    assert len(read(path, max_length=35)[0]) == 35


def test_a_cache_that_cannot_be_written_is_named():
    Path("cache").touch()
    with pytest.raises(HorizonError, match="set HF_DATASETS_CACHE"):
        read(write_jsonl("a.jsonl", [talk()]))


@pytest.fixture
def forks_early(monkeypatch):
    monkeypatch.setattr(tokenise, "ROWS_BEFORE_FORKING", 2)
    monkeypatch.setattr(tokenise, "ROWS_PER_TASK", 3)


def test_processes_keep_the_order_and_name_a_bad_line(forks_early):
    rows = [talk(index) for index in range(30)]
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    assert tokens(read(write_jsonl("a.jsonl", rows), dataset_num_proc=2)) == expected(rows)
    assert tokens(read({"path": "a.parquet", "split": "train[4:]"}, dataset_num_proc=2)) == expected(rows[4:])
    with pytest.raises(UsageError, match="line 31"):
        read(write_jsonl("a.jsonl", [*rows, {}]), dataset_num_proc=2)


def test_a_killed_process_stops_the_run_and_leaves_no_entry(forks_early, monkeypatch):
    def dying(*given):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(*given)

    parent, encode = os.getpid(), Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", dying)
    with pytest.raises(HorizonError, match="was killed"):
        read(write_jsonl("a.jsonl", [talk()] * 9), dataset_num_proc=2)
    assert not list(Path("cache").rglob("rows"))


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize(
    ("stage", "row"),
    [
        ("sft", {"prompt": [user("Hi")], "completion": [assistant("It's me")]}),
        ("dpo", {"chosen": [user("Hi"), assistant("Hello")], "rejected": [user("Hi"), assistant("No")]}),
    ],
)
def test_messages_in_the_cells_of_a_csv_file_are_a_chat(stage, row, spell):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(spell, row.values())])
    assert read("a.csv", stage=stage).fingerprint == read(write_jsonl("a.jsonl", [row]), stage=stage).fingerprint


def test_quote_marks_that_a_tsv_file_loses_are_reported(caplog):
    Path("a.tsv").write_text('prompt\tcompletion\nA\t"f():\n\treturn"\nB\t"""Hi"""\n')
    rows = [{"prompt": "A", "completion": "f():\n\treturn"}, {"prompt": "B", "completion": '"Hi"'}]
    assert tokens(read("a.tsv")) == expected(rows) and not warnings(caplog)
    Path("a.tsv").write_text('prompt\tcompletion\nA\tB\nSay it: \t"Hello"\n')
    read("a.tsv")
    assert "read as CSV quoting, and removed (1 row, at a.tsv, line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"text": "A"}\n{"text": "B", "text": "C"}\n{"text": "D"}', "written twice.*line 2: 'text': 'B'"),
        ("a.json", '[{"text": "A"},\n{"text": "B", "text": "C"}]', "written twice.*line 2: 'text': 'B'"),
        ("a.csv", ",prompt,,completion\n0,Q,,A\n1,Who?,Ann came.,Ann", "no name.*line 3: 'Ann came.'"),
    ],
)
def test_a_value_that_reading_a_file_loses_is_reported(name, text, cause, caplog):
    Path(name).write_text(text)
    read(name)
    (warning,) = warnings(caplog)
    assert re.search(cause, warning) and "(1 row, " in warning


def test_a_table_rewritten_with_its_old_time_is_read_again():
    for text in ("The answer is A", "The answer is C"):
        datasets.Dataset.from_list([{"text": text}]).to_parquet("a.parquet")
        os.utime("a.parquet", (10**9, 10**9))
        assert tokens(read("a.parquet")) == expected([{"text": text}])


@pytest.mark.parametrize("name", ["rows", "index", "tally.json"])
@pytest.mark.parametrize("byte", [b"\0", b"\x7f"])
def test_a_damaged_cache_is_made_again(name, byte):
    path = write_jsonl("a.jsonl", [talk()])
    read(path)
    (file,) = Path("cache").rglob(name)
    file.write_bytes(byte * file.stat().st_size)
    assert tokens(read(path)) == expected([talk()])
