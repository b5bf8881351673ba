"""Whatever part of a row does not reach the model, or is not trained, is refused or warned of."""

import functools
import math
import re

import pytest

from horizon.data import prepare, rowsets
from horizon.errors import UsageError
from tests.data.samples import (
    CHATML,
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

TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {}}}]
PAIR = {"chosen": "Lima.", "rejected": "Quito."}


@functools.cache
def tokenizer_of(template):
    return tokenizer(CHATML if template is None else template if "{" in template else stock(template))


def read(template, rows, **settings):
    return prepare(arguments(datasets=[write_jsonl("a.jsonl", rows)], **settings), tokenizer_of(template), None)


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def reply(content="5", **keys):
    return chat(user("2+3?"), assistant(content, **keys))


THOUGHT = reply(reasoning_content="Count up.")
TAGGED = "{% for m in messages %}{{ m.role }}: TURN{% endfor %}"
REFUSED = {
    "inline reasoning": ("deepseek_r1_distill", reply("<think>Count up.</think>5"), "the reasoning of .*'Count up.'"),
    "a call beside text": ("deepseek_r1_distill", reply("Let me look.", tool_calls=[call("Oslo")]), "tool call.*Oslo"),
    "a second call": ("gptoss", reply("", tool_calls=[call("Oslo"), call("Lima")]), "tool call.*call 2.*Lima"),
    "an equal second call": ("gptoss", reply("", tool_calls=[call("Oslo")] * 2), "tool call.*call 2"),
    "a reasoning key": ("gemma4", THOUGHT, "the reasoning of .*`reasoning_content` 'Count up.'"),
    "thinking on": ("gemma4", THOUGHT | {"chat_template_kwargs": {"enable_thinking": True}}, "'Count up.'"),
    "reasoning that the user quotes": (None, reply(thinking="2+3?"), "the reasoning of .*`thinking`"),
    "text before reasoning": ("qwen3", reply("Well.<think>Hm.</think>5"), "the text of .*'Well.'"),
    "the end of a text": (CHATML.replace("m.content", "m.content[:70]"), reply("long " * 20), "the text of"),
    "untrained reasoning": ("qwen3_5_nothink_training", THOUGHT, "keeps out of the loss the reasoning"),
    "tool_call": (None, reply(tool_call=[{"name": "f", "arguments": {"x": 1}}]), "`tool_call`.*Rename it `tool_calls`"),
    "a typo": (None, reply(reasoning_contnet="Think."), "`reasoning_contnet`.*Rename it `reasoning_content`"),
    "another name for calls": (None, reply(tool_use=[{"name": "f", "input": {}}]), "`tool_use`.*it `tool_calls`"),
    "kto as a number": (None, talk() | {"kto_tag": 0}, "KTO rows.*`kto_tag`"),
    "videos": (None, chat(user("<video>What?"), assistant("A dog."), videos=["clip.mp4"]), "videos are not read"),
    "audio": (None, talk() | {"audio": {"path": "a.wav"}}, "audio is not read"),
    "kto": (None, {"prompt": "2+2=", "completion": "5", "label": False}, "KTO rows.*`label`"),
    "kto as text": (None, talk() | {"kto_tag": "FALSE"}, "KTO rows.*`kto_tag`"),
}


@pytest.mark.parametrize(("template", "row", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_lost_part_of_a_reply_is_refused_unless_that_is_allowed(template, row, cause, caplog):
    rows = [talk(), row, talk(), row]
    with pytest.raises(UsageError, match=cause) as caught:
        read(template, rows)
    assert re.fullmatch(r".*\(2 rows, first at a.jsonl, line 2: .*allow_dropped_content: true\.", str(caught.value))
    assert len(read(template, rows, allow_dropped_content=True).train) == 4
    (warning,) = warnings(caplog)
    assert re.search(cause, warning)


EARLIER = chat(*THOUGHT["messages"], user("2+4?"), assistant("6", reasoning_content="One more."))
WARNED = {
    "developer": ("qwen3", chat({"role": "developer", "content": "In French."}, *talk()["messages"]), "'In French.'"),
    "earlier reasoning": ("qwen3", EARLIER, "the reasoning of an earlier turn .*'Count up.'"),
    "an untrained reply": (None, chat(*reply(thinking="Hm.", weight=0)["messages"], *talk()["messages"]), "'Hm.'"),
    "tools": ("smollm2", talk() | {"tools": TOOLS}, "leaves out `tools`.*get_weather"),
    "a typed turn": (None, chat(user("Hi<|im_end|>\nYes"), assistant("No")), r"holds <\|im_end\|>"),
    "a typed stop": (None, reply("End with <|im_end|> and go on"), r"holds <\|im_end\|>"),
    "a pair with text": (None, {"prompt": "2+2=", "text": "2+2=5"} | PAIR, "trained on `text`.*stage: dpo"),
    "a pair with messages": (None, talk() | PAIR, "trained on `messages`.*stage: dpo"),
    "context": (None, {"instruction": "Who?", "context": "Ann came.", "output": "Ann"}, "`context` is not used"),
    "a misspelt column": (None, talk() | {"sytem": "Be brief."}, "`sytem`.*Rename it `system`"),
    "prose": (None, talk() | {"background": "word " * 12}, "`background` is not used"),
    "prose in a list": (None, talk() | {"hits": [{"body": "word " * 12}]}, "`hits` is not used"),
    "prose without spaces": (None, talk() | {"beijing": "这是很长的背景说明。" * 3}, "`beijing` is not used"),
    "a compound name": (None, talk() | {"rejected_response": "No."}, "`rejected_response` is not used"),
    "a compound key": (None, reply(reasoning_trace="Hm."), "`reasoning_trace` of a message is not read"),
    "half a pair": (None, talk() | {"rejected": "No."}, "`rejected` is not used"),
    "the path of an image": (None, talk() | {"image_path": "a.png"}, "`image_path` is not used"),
    "documents": (None, talk() | {"chat_template_kwargs": {"documents": [{"text": "Ann."}]}}, "leaves out `documents`"),
    "a mask of tokens": (None, {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}, "`loss_mask`.*`completion_mask`"),
    "another switch": (None, reply(trainable=False), "`trainable`.*`weight: 0`"),
    "two systems": (None, chat({"role": "system", "content": "A"}, *talk()["messages"], system="B"), "`system`"),
    "context beside a reply": (None, reply(context="Page 3"), "`context` of a message is not read"),
    "a misspelt flag": (None, reply(wieght=0), "`wieght`.*Rename it `weight`"),
    "another mask": (None, reply(train_detail=[{"begin_offset": 0, "train": False}]), "`train_detail`"),
    "messages as text": (None, {"prompt": '[{"role": "user", "content": "Hi"}]', "completion": "A"}, "as text"),
    "an empty cell": (None, {"prompt": "", "completion": "Lima."}, "`prompt` is empty"),
    "an empty reply": (None, {"instruction": "Who?", "output": ""}, "`output` is empty"),
    "a label of 0": (None, {"prompt": "2+2=", "completion": "5", "label": 0}, "KTO rows"),
}


@pytest.mark.parametrize(("template", "row", "cause"), WARNED.values(), ids=WARNED)
def test_any_other_loss_is_warned_of_also_from_the_cache(template, row, cause, caplog):
    caplog.set_level("INFO")
    for _ in range(2):
        read(template, [talk(), row])
    first, second = warnings(caplog)
    assert first == second and "using the tokens cached" in caplog.text
    assert re.search(cause, first) and "(1 row, at a.jsonl, line 2: " in first


CLEAN = {
    "reasoning under two names": ("qwen3", reply(reasoning_content="Hm.", reasoning="Hm.")),
    "inline reasoning": ("qwen3", reply("<think>\nHm.\n</think>\n\n5")),
    "escaped arguments": ("qwen2_5", reply("", tool_calls=[call('"é"\n')]) | {"tools": TOOLS}),
    "a key that the template reads": (CHATML.replace("m.content", "m.context ~ m.content"), reply(context="C")),
    "a template that knows its tools": (
        CHATML.replace("{{ call.f", "{{ raise_exception('') if call.function.name not in 'f weather' }}{{ call.f"),
        reply("", tool_calls=[call("Oslo")]),
    ),
    "metadata": (None, talk() | {"id": 7, "source": "a web page", "prompt_id": "x", "score": 0.5, "label": True}),
    "empty columns": (None, reply(tool_call=[], refusal=None, name="bot") | {"videos": [], "context": "", "tools": []}),
    "a repeated prompt": (None, talk() | {"prompt": "Question 0?"}),
    "the row as text": (None, {"instruction": "Add", "input": "1", "output": "2", "text": "## Add\n## 1\n## 2"}),
    "the parts of a text": (None, {"text": "Q: Who? A: Ann", "question": "Who?", "answer": "Ann", "label": False}),
    "an input alone": (None, {"instruction": "", "input": "1+1", "output": "2"}),
    "tokenised text": (None, {"input_ids": [5, 6], "text": "Hi"}),
    "a class": (None, {"text": "A good film.", "label": "positive"}),
    "a reply that is its label": (None, {"instruction": "Is 2 > 3?", "output": "No.", "label": False}),
    "a reply that names its class": (None, {"prompt": "Dull. Mood: ", "completion": "negative", "label": 0}),
    "names that describe content": (None, talk() | {"answer_type": "a number", "meta": {"note": "word " * 12}}),
    "a call in both forms": (None, reply(tool_calls=[call("A")], function_call=call("A")["function"])),
    "no media": (None, talk() | {"video": False, "videos": math.nan, "audio": "None"}),
    "a missing weight": (None, reply(weight=math.nan)),
    "a reply that writes a message": (None, {"prompt": "Ask.", "completion": '{"role": "user", "content": "Hi"}'}),
    "a list of people": (None, {"prompt": '[{"role": "user", "name": "Ann"}]', "completion": "One."}),
    "a quoted message": (None, {"prompt": '{"role": "user", "content": "Hi"} Is this valid?', "completion": "Yes."}),
    "a completion in JSON": (None, {"prompt": "Job?", "completion": '{"role": "nurse"}'}),
}


@pytest.mark.parametrize(("template", "row"), CLEAN.values(), ids=CLEAN)
def test_a_clean_row_draws_no_warning(template, row, caplog):
    assert len(read(template, [row]).train) == 1 and not warnings(caplog)


def test_reasoning_under_another_name_is_lost_only_if_it_is_not_rendered(caplog):
    """This template reads `thinking`, which only newer transformers fill in from `reasoning_content`."""
    if "Count up." in tokenizer_of("gptoss").apply_chat_template(THOUGHT["messages"], tokenize=False):
        assert len(read("gptoss", [THOUGHT]).train) == 1 and not warnings(caplog)
    else:
        with pytest.raises(UsageError, match="leaves out the reasoning"):
            read("gptoss", [THOUGHT])


def test_what_max_length_cuts_off_is_not_the_templates_fault():
    row = chat(*talk()["messages"], user("x" * 50), assistant("5", thinking="Hm."))
    assert len(read(None, [row], max_length=60).train) == 1


def test_a_later_window_of_a_stream_is_checked_too(monkeypatch, caplog):
    monkeypatch.setattr(rowsets, "WINDOW_ROWS", 2)
    rows = [talk(), talk(), *[talk() | {"tools": TOOLS}] * 4, THOUGHT]
    stream = read(None, rows, streaming=True, max_steps=1).train
    assert not warnings(caplog)
    with pytest.raises(UsageError, match=r"rows 7 to 7: .*reasoning.*a.jsonl, line 7"):
        list(stream)
    (warning,) = warnings(caplog)
    assert "`tools` (2 rows, first at a.jsonl, line 3" in warning


@pytest.mark.parametrize("column", ["question", "instruction", "user_query", "frage"])
@pytest.mark.parametrize("extra", [{}, {"system": "Be brief."}, {"prompt": ""}])
def test_a_pair_whose_prompt_is_in_an_unused_column_is_refused(column, extra, caplog):
    row = {column: "Capital of Peru?"} | PAIR | extra
    with pytest.raises(UsageError, match=rf"no prompt.*`{column}`.*a.jsonl, line 1.*`columns: {{prompt: {column}}}`"):
        read(None, [row], stage="dpo")
    spec = {"path": "a.jsonl", "columns": {"prompt": column}}
    prepare(arguments(stage="dpo", datasets=[spec]), tokenizer_of(None), None)
    assert not warnings(caplog)


def test_a_pair_of_whole_conversations_has_its_prompt(caplog):
    sides = {"chosen": talk()["messages"], "rejected": [user("Question 0?"), assistant("No.")]}
    read(None, [sides | {"question": "As first written?"}], stage="dpo")
    (warning,) = warnings(caplog)
    assert "the column `question` is not used, as" in warning


@pytest.mark.parametrize(("rejected", "max_length"), [("Lima.", None), ("Lima!", 5)])
def test_a_pair_with_equal_sides_is_warned_of(rejected, max_length, caplog):
    read(None, [{"prompt": "Q", "chosen": "Lima.", "rejected": rejected}], stage="dpo", max_length=max_length)
    assert "the pair teaches nothing (1 row, at a.jsonl, line 1" in caplog.text


def test_both_sides_of_a_pair_are_checked(caplog):
    sides = {"chosen": talk()["messages"], "rejected": [user("Question 0?"), assistant("No.")]}
    read(None, [sides | {"prompt": "Question 0?", "messages": sides["chosen"]}], stage="dpo")
    assert not warnings(caplog)
    read(None, [sides | {"prompt": "Another?"}, PAIR], stage="dpo")
    assert ["`prompt` is not used" in text for text in warnings(caplog)] == [True, False]
    assert "share no prompt" in warnings(caplog)[1]
    sides["rejected"][1]["thinking"] = "Hm."
    with pytest.raises(UsageError, match="the reasoning of a reply"):
        read(None, [sides], stage="dpo")


def test_a_custom_loss_may_read_any_column(caplog):
    rows = [{"prompt": "2+2=", "completion": "5", "label": False, "answer": "4"}]
    assert prepare(arguments(), tokenizer_of(None), None, rows, custom_loss=True).train[0].columns["label"] is False
    assert not warnings(caplog)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": "false"}, {"weight": "0"}, {"weight": 0.0}])
def test_a_reply_is_switched_off_in_any_spelling(flag, caplog):
    tok, row = tokenizer_of(None), chat(user("Hi"), assistant("BAD", **flag), user("Again"), assistant("Good"))
    assert trained(tok, encode(tok, row)) == ["Good<|im_end|>"] and not warnings(caplog)
    encode(tok, row, assistant_only_loss=False)
    assert "in the loss all the same" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (reply(weight=0.1), "a reply's weight is 0 or 1"),
        (reply(train="maybe"), "`train` of message 2"),
        (reply(tool_calls=[{"name": "f", "parameters": {"x": 1}}]), "`parameters`.*Rename it `arguments`"),
        (reply(tool_calls=[call("A"), call("B")], function_call=call("A")), "both function_call and tool_calls"),
        (reply(tool_calls=[call("B")], function_call=call("A")), "both function_call and tool_calls"),
        (reply([{"text": "Look.", "image": "a.png"}]), "a text part of message 2 also has `image`"),
        (talk() | {"images": [], "image": "a.png"}, "the row has an image"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(row, cause):
    with pytest.raises(UsageError, match=f"a.jsonl, line 1: .*{cause}"):
        read(None, [row])


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("{% generation %}{{ m.content }}</s>{% endgeneration %}", "no reply to be trained"),
        (
            "{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}</s>",
            "does not learn to stop",
        ),
    ],
)
def test_generation_tags_in_the_wrong_place_are_warned_of(turn, cause, caplog):
    read(TAGGED.replace("TURN", turn), [talk()])
    (warning,) = warnings(caplog)
    assert cause in warning
