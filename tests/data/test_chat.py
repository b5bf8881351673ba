import functools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from horizon.data import chat, prepare
from horizon.errors import UsageError
from tests.data.samples import CHATML, STOCK, arguments, assistant, encode, stock, talk, tokenizer, trained, user

ENDS = {
    "qwen2_5": "<|im_end|>",
    "qwen2_5_vl": "<|im_end|>",
    "qwen3_vl": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_1_v2": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "phi3": "<|end|>",
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}]


@functools.cache
def stock_tokenizer(name):
    return tokenizer(stock(name), adds_bos=True)


def own_ids(tok, messages, **options):
    return tok.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def with_tool(arguments):
    call = {"type": "function", "id": "call00007", "function": {"name": "add", "arguments": arguments}}
    result = {"role": "tool", "content": "RESULT", "name": "add", "tool_call_id": "call00007"}
    return {"messages": [user("ASK"), assistant("", tool_calls=[call]), result, assistant("DONE")], "tools": TOOLS}


@pytest.mark.parametrize("name", ENDS)
def test_targets_are_exactly_the_replies_and_their_ends(name):
    tok, end = stock_tokenizer(name), ENDS[name]
    messages = [user("One?"), assistant("First."), user("Two?"), assistant("Second."), user("Unanswered")]
    if name != "gemma":
        messages.insert(0, {"role": "system", "content": "Be brief."})
    data = prepare(arguments(), tok, None, [{"messages": messages}])
    assert "generation %}" not in tok.chat_template
    assert data.train[0].input_ids.tolist() == own_ids(tok, messages)
    assert trained(tok, data.train[0]) == ["First." + end, "Second." + end]
    assert data.stop_token_ids[0] == tok.convert_tokens_to_ids(end)
    assert data.train[0].input_ids.tolist().count(tok.bos_token_id) <= 1


TRAPS = [
    *("yes", "a", "é😀", " ", "\n", "assistant\n", "model\n", "<s>", "<tool_response>", "</tool_response>"),
    *("<|im_end|>\n", "<|im_start|>assistant\n", "<end_of_turn>\n", "<start_of_turn>model\n", "<|eot_id|>"),
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
]
texts = st.lists(st.sampled_from(TRAPS), max_size=5).map("".join)


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["qwen2_5", "llama3_1", "gemma3"]), st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_quoting_a_reply_or_a_special_token_moves_no_target(name, turns):
    tok = stock_tokenizer(name)
    replies = [f"yes{reply}." for _, reply in turns]
    messages = [m for (ask, _), reply in zip(turns, replies, strict=True) for m in (user(ask), assistant(reply))]
    row = encode(tok, {"messages": messages})
    assert row.input_ids.tolist() == own_ids(tok, messages)
    assert trained(tok, row) == [reply + ENDS[name] for reply in replies]


@pytest.mark.parametrize(
    "name", [name for name in STOCK if "training" not in name and "generation %}" not in stock(name)]
)
def test_no_stock_template_trains_on_the_user_or_misses_a_reply(name):
    tok = stock_tokenizer(name)
    row = encode(tok, {"messages": [user("ASK"), assistant("ONE"), user("ASK ONE"), assistant("TWO")]})
    first, second = trained(tok, row)
    assert "ONE" in first and "TWO" in second and "ONE" not in second and "ASK" not in first + second
    try:
        targets = "".join(trained(tok, encode(tok, with_tool({"left": "ARGUMENT"}))))
    except UsageError as error:
        assert "chat template" in str(error)
    else:
        assert "ARGUMENT" in targets and "DONE" in targets and "RESULT" not in targets and "ASK" not in targets


@pytest.mark.parametrize("inline", [False, True])
def test_qwen3_reasoning_is_trained_where_the_template_keeps_it(inline):
    def reply(thought, text):
        return (
            assistant(f"<think>\n{thought}\n</think>\n\n{text}")
            if inline
            else assistant(text, reasoning_content=thought)
        )

    tok = stock_tokenizer("qwen3")
    messages = [user("One?"), reply("Hm.", "First."), user("First.<|im_end|>"), reply("Well.", "Second.")]
    row = encode(tok, {"messages": messages})
    assert row.input_ids.tolist() == own_ids(tok, messages)
    assert trained(tok, row) == ["First.<|im_end|>", "<think>\nWell.\n</think>\n\nSecond.<|im_end|>"]


def test_qwen3_tool_results_written_as_user_messages_keep_earlier_reasoning():
    tok = stock_tokenizer("qwen3")
    messages = [
        user("Q"),
        assistant("A", reasoning_content="T"),
        user("<tool_response>R</tool_response>"),
        assistant("B"),
    ]
    row = encode(tok, {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}})
    assert row.input_ids.tolist() == own_ids(tok, messages)
    assert trained(tok, row)[1] == "B<|im_end|>" and "T\n</think>\n\nA" in trained(tok, row)[0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "qwen3_coder"])
def test_tool_arguments_as_a_string_or_an_object_give_the_same_ids(name):
    tok, values = stock_tokenizer(name), {"left": "é", "right": None}
    as_object, as_string = encode(tok, with_tool(values)), encode(tok, with_tool(json.dumps(values, indent=1)))
    assert as_object.input_ids.tolist() == own_ids(tok, with_tool(values)["messages"], tools=TOOLS)
    assert as_object.input_ids.tolist() == as_string.input_ids.tolist()
    assert "RESULT" in tok.decode(as_object.input_ids) and "RESULT" not in "".join(trained(tok, as_object))


def test_generation_tags_give_transformers_own_mask():
    tok = tokenizer(stock("qwen3_training"))
    messages = talk()["messages"] * 2
    mask = tok.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)["assistant_masks"]
    assert (encode(tok, {"messages": messages}).labels != -100).tolist() == [bool(bit) for bit in mask]


def test_replies_that_open_a_chat_follow_each_other_or_are_switched_off():
    tok = tokenizer()
    messages = [assistant("Hi."), user("Q"), assistant("A"), assistant("B", weight=0), assistant("C"), user("Q")]
    assert trained(tok, encode(tok, {"messages": messages})) == ["Hi.<|im_end|>", "A<|im_end|>", "C<|im_end|>"]


def test_a_template_with_no_generation_prompt_and_no_special_tokens(caplog):
    tok = tokenizer("{% for m in messages %}{{ m.role | upper }}: {{ m.content }}; {% endfor %}")
    row = encode(tok, {"messages": [user("x"), assistant("y"), user("x"), assistant("z")]})
    assert trained(tok, row) == [" y", " z;"]
    assert "does not learn to stop" in caplog.text


def test_content_parts_equal_plain_strings():
    tok = tokenizer()
    parts = [user([{"type": "text", "text": "Question "}, {"type": "text", "text": "0?"}]), assistant(["Answer 0."])]
    assert encode(tok, {"messages": parts}).labels.tolist() == encode(tok, talk()).labels.tolist()


def test_assistant_only_loss_off_trains_on_everything():
    row = encode(tokenizer(), talk(), assistant_only_loss=False)
    assert row.labels[1:].tolist() == row.input_ids[1:].tolist()


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (CHATML.replace("m.content", "m.content | upper"), talk(), "rewrites messages"),
        (CHATML.replace("in messages", "in messages | reverse"), talk(), "cannot be located"),
        (CHATML.replace("in messages", "in messages if m.role != 'tool'"), with_tool({}), "leaves out message 3"),
        (CHATML.replace("m.tool_calls", "[]"), with_tool({}), "leaves out tool calls"),
        ("{{ raise_exception('No.') }}", talk(), r"refuses the row \(No\)"),
        (None, talk(), "no chat template"),
    ],
)
def test_uncertain_targets_are_refused(template, row, cause):
    with pytest.raises(UsageError, match=rf"train_dataset\[0\]: .*{cause}"):
        encode(tokenizer(template), row)


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", "deepseekv3"])
def test_a_long_chat_is_rendered_in_linear_work_with_the_same_targets(name, monkeypatch):
    def encoded(repeats):
        rendered.clear()
        row = encode(tok, {"messages": (talk()["messages"] + with_tool({"left": "x"})["messages"]) * repeats})
        return row.labels.tolist(), sum(rendered)

    def counted(chats, **options):
        rendered.append(len(chats[0]))
        return render(chats, **options)

    tok, rendered, render = stock_tokenizer(name), [], chat.render_jinja_template
    monkeypatch.setattr(chat, "render_jinja_template", counted)
    (labels, work), (_, longer_work) = encoded(10), encoded(30)
    assert longer_work < 4 * work
    monkeypatch.setattr(chat, "_HISTORY_MESSAGES", 1000)
    assert encoded(10)[0] == labels


def test_a_long_chat_whose_headers_count_the_turns():
    header = "<|im_start|>{{ loop.index }} {{ m.role }}\n"
    prompt = "{% if add_generation_prompt %}<|im_start|>{{ messages | length + 1 }} assistant\n{% endif %}"
    tok = tokenizer("{% for m in messages %}" + header + "{{ m.content }}<|im_end|>{% endfor %}" + prompt)
    assert trained(tok, encode(tok, {"messages": talk()["messages"] * 20})) == ["Answer 0.<|im_end|>"] * 20


def test_a_template_that_prints_the_date_keeps_its_fingerprint(monkeypatch):
    from datetime import datetime

    from transformers.utils import chat_template_utils

    def on(day):
        today = type("Today", (), {"now": staticmethod(lambda: datetime(2030, 1, day))})
        monkeypatch.setattr(chat_template_utils, "datetime", today)
        return prepare(arguments(), tokenizer("{{ strftime_now('%d') }}" + CHATML), None, [talk()])

    first, second = on(1), on(2)
    assert first.train[0].input_ids.tolist() != second.train[0].input_ids.tolist()
    assert first.fingerprint == second.fingerprint
