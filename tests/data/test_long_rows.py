import re

import pytest

from horizon.data import prepare
from tests.data.samples import arguments, assistant, talk, tokenizer, tokens, user, warnings, write_jsonl

TOK = tokenizer(adds_bos=True)
TEXT = " ".join(f"word{i}" for i in range(1000))


def read(rows, **settings):
    return prepare(arguments(**{"datasets": [write_jsonl("a.jsonl", rows)], "max_length": 64} | settings), TOK, None)


@pytest.mark.parametrize("packing", [False, True])
def test_truncation_says_how_many_tokens_it_loses(packing, caplog):
    read([{"text": TEXT}], packing=packing)
    total = len(TOK(TEXT + "</s>")["input_ids"])
    (warning,) = warnings(caplog)
    lost = int(re.search(r"about ([\d,]+) of", warning)[1].replace(",", ""))
    assert lost == pytest.approx(total - 64, rel=0.01) and "(99%)" in warning and "long_rows: split" in warning


@pytest.mark.parametrize(
    ("stage", "replies"), [("sft", {"completion": "A"}), ("dpo", {"chosen": "A", "rejected": "B"})]
)
def test_a_row_that_is_cut_before_its_reply_counts_as_lost_whole(stage, replies, caplog):
    caplog.set_level("INFO")
    read([{"prompt": "Q"} | replies, {"prompt": "Q" * 93} | replies], stage=stage)
    lost = f"loses about {96 * len(replies)} of {100 * len(replies)} tokens (96%)"
    (warning,) = warnings(caplog)
    assert lost in warning and f"1 dropped (1 with no token to train on); cutting {lost}" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_split_text_trains_every_token_once(streaming, caplog):
    pieces = tokens(read([{"text": TEXT}], long_rows="split", streaming=streaming, max_steps=1).train)
    assert [label for _, labels in pieces for label in labels if label != -100] == TOK(TEXT + "</s>")["input_ids"][1:]
    assert all(ids[0] == TOK.bos_token_id for ids, _ in pieces) and max(len(ids) for ids, _ in pieces) == 64
    assert not warnings(caplog)


def test_split_token_rows_keep_their_labels_and_columns():
    row = {"input_ids": list(range(10, 20)), "labels": [-100] * 4 + list(range(14, 20)), "id": 3}
    rows = read([row], long_rows="split", max_length=4).train
    assert tokens(rows) == [([13, 14, 15, 16], [-100, 14, 15, 16]), ([16, 17, 18, 19], [-100, 17, 18, 19])]
    assert [piece.columns for piece in rows] == [{"id": 3}] * 2


LONG = [
    ("sft", talk(), {"messages": [user("Q"), assistant(TEXT)]}),
    ("sft", {"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": TEXT}),
    ("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "Q", "chosen": "A", "rejected": TEXT}),
]


@pytest.mark.parametrize(("stage", "short", "long"), LONG)
def test_rows_with_a_prompt_can_be_dropped_but_not_split(stage, short, long, caplog):
    caplog.set_level("INFO")
    assert read([short, long], stage=stage, long_rows="drop").fingerprint == read([short], stage=stage).fingerprint
    assert "1 dropped (1 longer than max_length)" in caplog.text
    assert read([long], stage=stage, long_rows="split").fingerprint == read([long], stage=stage).fingerprint
    assert "other long rows are cut (1 row, at a.jsonl, line 1" in caplog.text


def test_the_cache_and_the_fingerprint_follow_long_rows():
    def fingerprints(rows):
        return {read(rows, long_rows=choice).fingerprint for choice in ("truncate", "split", "drop")}

    assert len(fingerprints([{"text": "Hi"}, {"text": TEXT}])) == 3
    assert len(fingerprints([{"text": "Hi"}])) == 1
