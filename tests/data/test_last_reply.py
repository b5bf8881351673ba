"""With last_reply_only, a chat's earlier replies are part of its prompt."""

import pytest

from horizon.data import prepare
from horizon.data.preview import preview
from horizon.errors import UsageError
from tests.data.samples import (
    arguments,
    assistant,
    encode,
    stock,
    talk,
    tokenizer,
    trained,
    user,
    warnings,
    write_jsonl,
)

TOK = tokenizer()
TURNS = [user("One?"), assistant("First."), user("Two?"), assistant("Second.")]
TEMPLATES = "qwen3 qwen3_training llama3_1 gemma3 gemma4_training gptoss glm4moe phi3_training deepseek_r1_distill"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}


def read(rows, tok=TOK, **settings):
    return prepare(
        arguments(datasets=[write_jsonl("a.jsonl", rows)], **{"last_reply_only": True} | settings), tok, None
    )


@pytest.mark.parametrize("name", TEMPLATES.split())
def test_a_template_trains_the_last_reply_as_it_would_among_all(name, caplog):
    tok = tokenizer(stock(name))
    every, last = (encode(tok, {"messages": TURNS}, last_reply_only=only) for only in (False, True))
    assert last.input_ids.tolist() == every.input_ids.tolist()
    assert trained(tok, last) == trained(tok, every)[1:] and "Second." in trained(tok, last)[0]
    assert not [warning for warning in warnings(caplog) if "1 row" in warning]


SHAPES = {
    "messages": {"messages": TURNS},
    "sharegpt": {"conversations": [{"from": each["role"], "value": each["content"]} for each in TURNS]},
    "alpaca": {"history": [["One?", "First."]], "instruction": "Two?", "output": "Second.", "system": "Be brief."},
    "a long completion": {"prompt": TURNS[:1], "completion": TURNS[1:]},
    "a long prompt": {"prompt": TURNS[:3], "completion": "Second."},
    "an unanswered question": {"messages": [*TURNS, user("Three?")]},
    "two replies in a row": {"messages": [*TURNS[:2], TURNS[3]]},
    "a call": {"messages": [TURNS[0], assistant("", tool_calls=[CALL]), {"role": "tool", "content": "2"}, TURNS[3]]},
}


@pytest.mark.parametrize("row", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("completion_only_loss", [None, False])
def test_every_shape_of_chat_trains_its_last_reply(row, completion_only_loss, caplog):
    assert trained(TOK, read([row], completion_only_loss=completion_only_loss).train[0]) == ["Second.<|im_end|>"]
    assert not warnings(caplog)


def test_no_earlier_reply_stands_in_for_one_that_is_switched_off_or_cut_off():
    off, late = [*TURNS[:3], assistant("No.", weight=0)], [*TURNS[:2], user("x" * 99), TURNS[3]]
    assert len(read([talk(), {"messages": off}, {"messages": late}], max_length=99).train) == 1


@pytest.mark.parametrize("keys", [{"tool_calls": [CALL]}, {"reasoning_contnet": "Hm."}])
def test_only_what_the_last_reply_loses_is_refused(keys, caplog):
    tok, lossy = tokenizer(stock("smollm2")), assistant("Lossy.", **keys)
    early = {"messages": [TURNS[0], lossy, *TURNS[2:]]}
    read([early], tok)
    (warning,) = warnings(caplog)
    assert "line 1: message 2" in warning
    for row, only in ((early, False), ({"messages": [*TURNS[:3], lossy]}, True)):
        with pytest.raises(UsageError, match="line 1"):
            read([row], tok, last_reply_only=only)


def test_the_cache_the_fingerprint_and_the_preview_follow_it(capsys):
    every, last = (read([{"messages": TURNS}], last_reply_only=only) for only in (False, True))
    assert every.fingerprint == "de81c5eed7e0df43" != last.fingerprint
    assert read([talk()]).fingerprint == read([talk()], last_reply_only=False).fingerprint
    preview(arguments(), TOK, last.train)
    shown = capsys.readouterr().out
    assert "\nFirst.<|im_end|>" in shown and "[[Second.<|im_end|>]]" in shown


def test_it_is_never_passed_over(caplog):
    with pytest.raises(UsageError, match="last_reply_only needs assistant_only_loss: true"):
        read([talk()], assistant_only_loss=False)
    with pytest.raises(UsageError, match="last_reply_only needs stage: sft"):
        read([{"prompt": "Q", "chosen": "A", "rejected": "B"}], stage="dpo")
    read([{"text": "Hi"}])
    assert "last_reply_only has no effect" in caplog.text
