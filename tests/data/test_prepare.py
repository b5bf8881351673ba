import json
import logging
import resource
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, PreTrainedTokenizerFast

from horizon.data import prepare, preview
from horizon.errors import UsageError
from tests.data.samples import (
    CHATML,
    arguments,
    assistant,
    encode,
    stock,
    talk,
    tokenizer,
    tokens,
    trained,
    user,
    warnings,
    write_jsonl,
)
from tests.helpers import random_rows, tiny_config

TOK = tokenizer()


def test_one_talk_in_every_shape_gives_the_same_tokens():
    system, turns = {"role": "system", "content": "S"}, [user("Q"), assistant("A"), user("Add\n1"), assistant("B")]
    names = {"user": "human", "assistant": "gpt"}
    rows = [
        {"messages": [system, *turns]},
        {"system": "S", "conversations": [{"from": names[m["role"]], "value": m["content"]} for m in turns]},
        {"system": "S", "history": [["Q", "A"]], "instruction": "Add", "input": "1", "output": "B", "text": "other"},
        {"Messages ": [{"Role": m["role"].title(), "Content": m["content"]} for m in [system, *turns]]},
    ]
    first, *others = tokens(prepare(arguments(), TOK, None, rows).train)
    assert first[0] == TOK.apply_chat_template([system, *turns], return_dict=True)["input_ids"]
    assert others == [first] * 3


def test_sharegpt_tool_turns_equal_tool_calls():
    call = {"name": "f", "arguments": {"x": 1}}
    messages = [user("Q"), assistant(None, tool_calls=[{"function": call}]), {"role": "tool", "content": "2"}]
    turns = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "2")]
    rows = [{"messages": messages}, {"conversations": [{"from": who, "value": text} for who, text in turns]}]
    first, second = tokens(prepare(arguments(), TOK, None, rows).train)
    assert first == second


def test_an_unknown_role_is_named_with_its_file_and_line():
    path = write_jsonl("talks.jsonl", [talk(), {"conversations": [{"from": "robot", "value": "x"}]}])
    with pytest.raises(UsageError, match=r"talks.jsonl, line 2: message 1 has the unknown role 'robot'"):
        prepare(arguments(datasets=[path]), TOK, None)


@pytest.mark.parametrize(
    ("row", "settings", "targets"),
    [
        ({"text": "Hi"}, {}, ["Hi</s>"]),
        ({"text": "<s>Hi</s>"}, {}, ["Hi</s>"]),
        ({"body": "Hi", "messages": talk()["messages"]}, {"dataset_text_field": "body"}, ["Hi</s>"]),
        ({"prompt": "Pick ", "completion": "b"}, {}, [" b</s>"]),
        ({"prompt": "Pick ", "completion": "b"}, {"completion_only_loss": False}, ["Pick b</s>"]),
        ({"text": "Hi"}, {"eos_token": "<|im_end|>"}, ["Hi<|im_end|>"]),
    ],
)
def test_plain_text_has_one_bos_and_one_eos(row, settings, targets):
    tok = tokenizer(adds_bos=True)
    encoded = encode(tok, row, **settings)
    assert trained(tok, encoded) == targets
    assert np.flatnonzero(encoded.input_ids == tok.bos_token_id).tolist() == [0]


def test_a_conversational_completion_alone_is_trained():
    row = {"prompt": [user("Q"), assistant("A"), user("R")], "completion": [assistant("B")]}
    assert trained(TOK, encode(TOK, row)) == ["B<|im_end|>"]
    assert trained(TOK, encode(TOK, row, assistant_only_loss=False)) == ["B<|im_end|>\n"]
    assert trained(TOK, encode(TOK, row, completion_only_loss=False)) == ["A<|im_end|>", "B<|im_end|>"]


def test_a_real_eos_is_a_target_and_equal_padding_is_not():
    tok = tokenizer("{{ bos_token }}" + CHATML, adds_bos=True, eos="<|im_end|>", pad_token="<|im_end|>")
    data = prepare(arguments(), tok, None, [talk(1), talk(1000)])
    batch = data.collate(list(data.train))
    ids, length = batch.inputs["input_ids"], batch.lengths[0]
    assert ids[0, length:].tolist() == [tok.eos_token_id] * 6 and (batch.labels[0, length:] == -100).all()
    assert (batch.labels == tok.eos_token_id).sum(1).tolist() == [1, 1]
    assert (ids == tok.bos_token_id).sum(1).tolist() == [1, 1]


def test_rows_cut_and_dropped_are_counted_and_none_left_is_an_error(caplog):
    caplog.set_level(logging.INFO)
    long_question = {"messages": [user("x" * 99), assistant("y")]}
    rows = [talk(), long_question, {"messages": [user("x"), assistant("y" * 99)]}, {"text": " "}]
    data = prepare(arguments(max_length=50), TOK, None, rows)
    assert len(data.train) == 2 and data.longest == 50
    assert "2 kept, 1 of them cut to max_length 50, 2 dropped" in caplog.text
    assert "Only the assistant's tokens" in caplog.text
    with pytest.raises(UsageError, match=r"no rows are left.*Raise max_length"):
        prepare(arguments(max_length=50), TOK, None, [long_question])


def test_a_very_long_row_is_cut_as_if_it_were_tokenised_whole():
    text = "a b\n\n" * 5000
    assert encode(TOK, {"text": text}, max_length=40).input_ids.tolist() == TOK(text)["input_ids"][:40]


def test_token_rows_are_unpadded_and_masked():
    rows = [
        {"input_ids": torch.tensor([[0, 5, 6, 7, 0]]), "attention_mask": torch.tensor([[0, 1, 1, 1, 0]])},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "token_type_ids": [0, 0, 0], "score": 0.5},
    ]
    data = prepare(arguments(), None, tiny_config("llama"), rows)
    assert tokens(data.train) == [([5, 6, 7], [-100, 6, 7]), ([5, 6, 7], [-100, -100, 7])]
    assert data.train[1].columns == {"score": 0.5} and not data.train[1].inputs and not data.stop_token_ids


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 256]}, "holds 256, outside the model's vocabulary"),
        ({"input_ids": [1, 2**32 + 3]}, "outside the model's vocabulary"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels holds -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values"),
        ({"input_ids": [1.5, 2]}, "whole numbers"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "zeros between"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "position_ids"),
        ({"input_ids": [5] * 129}, "only 128 positions"),
        ({"text": "Hi"}, "no tokenizer"),
        ({"question": "Hi"}, "columns 'question'"),
        ({"messages": [user("Q"), {"role": "assistant"}]}, "message 2 has no content"),
        ({"messages": [user("Q")] * 5000}, "over the limit of 4,096"),
        ({"messages": [user([{"type": "audio"}])]}, "type 'audio'"),
        ({"instruction": "Q", "output": None, "text": "Q"}, "'output' has no value"),
        ([1, 2], "is a list"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(UsageError, match=rf"^train_dataset\[1\]: .*{cause}[^\n]*$"):
        prepare(arguments(), None, tiny_config("gpt2"), [{"input_ids": [1, 2]}, row])


@pytest.mark.parametrize(("model_type", "limited"), [("opt", True), ("llama", False), ("jamba", False)])
def test_only_a_position_table_limits_the_length(model_type, limited):
    config, rows = tiny_config(model_type, max_position_embeddings=20), [{"input_ids": [5] * 21}]
    assert prepare(arguments(max_length=20), None, config, rows).longest == 20
    if limited:
        with pytest.raises(UsageError, match="Set max_length: 20"):
            prepare(arguments(), None, config, rows)
    else:
        assert prepare(arguments(), None, config, rows).longest == 21


def test_every_kind_of_python_data_set_gives_the_same_rows():
    class Iterable(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    rows = random_rows(5)
    table = datasets.Dataset.from_list(rows)
    kinds = [table, table.with_format("torch"), table.to_iterable_dataset(), torch.utils.data.Subset(rows, range(5))]
    for dataset in [*kinds, Iterable()]:
        data = prepare(arguments(max_steps=1, datasets=["unread.jsonl"]), None, None, dataset, dataset)
        expected = [(row["input_ids"], row["labels"]) for row in rows]
        assert tokens(data.train) == tokens(data.eval) == tokens(data.prepare_eval_sets(dataset)[""]) == expected


def test_no_data_is_allowed():
    data = prepare(arguments(), None, None)
    assert data.train is None and data.eval is None and not data.has_images


def test_held_out_rows_are_never_trained_on_even_when_repeated():
    first, second = (write_jsonl(f"{n}.jsonl", [{"input_ids": [n, i]} for i in range(40)]) for n in (1, 2))
    specs = [{"path": first, "weight": 2}, {"path": second, "weight": 0.5, "max_rows": 20}]
    data = prepare(arguments(datasets=specs, eval_split=0.1), None, None)
    train, held = ([tuple(row.input_ids) for row in rows] for rows in (data.train, data.eval))
    assert len(held) == 6 and not set(held) & set(train)
    left = [count - sum(source == n for source, _ in held) for n, count in ((1, 40), (2, 20))]
    assert [sum(source == n for source, _ in train) for n in (1, 2)] == [2 * left[0], round(left[1] / 2)]


def test_a_stream_mixes_by_weight_and_holds_out_its_first_rows():
    first, second = (write_jsonl(f"{n}.jsonl", [{"input_ids": [n, i]} for i in range(5)]) for n in (1, 2))
    specs = [{"path": first, "weight": 2}, {"path": second, "weight": 0.5}]
    data = prepare(arguments(datasets=specs, eval_split=2, streaming=True, max_steps=1, max_length=9), None, None)
    assert [tuple(row.input_ids) for row in data.eval] == [(1, 0), (2, 0)] and data.longest == 9
    assert sorted(tuple(row.input_ids) for row in data.train) == sorted(
        [(1, i) for i in range(1, 5)] * 2 + [(2, 1), (2, 3)]
    )


def test_the_fingerprint_follows_content_and_order_but_not_place():
    def fingerprint(path, rows, **settings):
        return prepare(arguments(datasets=[write_jsonl(path, rows)], **settings), TOK, None).fingerprint

    rows = [talk(1), talk(2)]
    original = fingerprint("a.jsonl", rows)
    assert original == fingerprint("moved/b.jsonl", rows) == prepare(arguments(), TOK, None, rows).fingerprint
    changed = [fingerprint("a.jsonl", rows[::-1]), fingerprint("a.jsonl", [talk(1), talk(3)])]
    assert original not in [*changed, fingerprint("a.jsonl", rows, assistant_only_loss=False)]


def test_the_template_and_tokens_are_set_on_the_tokenizer():
    Path("chat.jinja").write_text("\ufeff" + CHATML.replace("\n", ": "))
    tok = tokenizer()
    row = encode(tok, talk(), chat_template_path="chat.jinja", pad_token="<s>")
    assert tok.decode(row.input_ids).startswith("<|im_start|>user: Question") and tok.pad_token == "<s>"
    tok.save_pretrained("other")
    assert tokens([encode(tokenizer(), talk(), chat_template_path="other")]) == tokens([row])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template_path": "missing.jinja"}, "no such file"),
        ({"chat_template_path": "broken.jinja"}, "broken.jinja cannot be used"),
        ({"eos_token": "<none>"}, "not a token of this model"),
        ({"streaming": True}, "max_steps"),
        ({"streaming": True, "max_steps": 1, "eval_split": 0.5}, "cannot be a fraction"),
        ({"eval_strategy": "epoch"}, "no evaluation data"),
        ({"eval_split": 2}, "leaving none"),
        ({"packing": True, "max_length": None}, "max_length"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    Path("broken.jinja").write_text("{% for %}")
    with pytest.raises(UsageError, match=cause):
        prepare(arguments(**settings), tokenizer(), None, [talk(1), talk(2)])


def test_the_token_that_a_recipe_ends_texts_with_is_a_stop_token():
    tok, rows = tokenizer(), [{"text": "Hi"}]
    assert not prepare(arguments(), tok, None, rows).stop_token_ids
    assert prepare(arguments(eos_token="<|im_end|>"), tok, None, rows).stop_token_ids == tok.encode("<|im_end|>")


def test_a_template_for_tools_alone_gives_the_stop_tokens():
    tok = tokenizer()
    tok.chat_template = {"tool_use": tok.chat_template}
    rows = [talk() | {"tools": [{"type": "function", "function": {"name": "f"}}]}]
    assert prepare(arguments(), tok, None, rows).stop_token_ids == tok.encode("<|im_end|>")


def test_preview_marks_targets_and_obeys_no_escape(capsys):
    args = arguments()
    preview(args, TOK, prepare(args, TOK, None, [{"messages": [user("\x1b[2J[red]"), assistant("Yes.")]}]).train)
    shown = capsys.readouterr().out
    assert "\\x1b[2J[red]<|im_end|>\n<|im_start|>assistant\n[[Yes.<|im_end|>]]" in shown
    assert "5 trained" in shown and "1 kept" in shown and "\x1b" not in shown


def test_a_tokenizer_with_no_vocabulary_is_refused_unless_rows_are_tokens():
    added = {str(i): {"content": tag, "special": True} for i, tag in enumerate(["<|im_start|>", "<|im_end|>"])}
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": CHATML, "added_tokens_decoder": added}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    tok = AutoTokenizer.from_pretrained(Path.cwd())
    for row in (talk(), {"text": "Hello there."}):
        with pytest.raises(UsageError, match=r"has no vocabulary.*missing tokenizer\.json"):
            encode(tok, row)
    assert len(encode(tok, {"input_ids": [1, 2]})) == 2


def test_text_that_the_tokenizer_does_not_know_is_reported(caplog):
    backend = Tokenizer(models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>"))
    encode(PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>"), {"text": "aéa"})
    unknown, no_stop = warnings(caplog)
    assert "becomes <unk> (1 row, at train_dataset[0]: 'é')" in unknown and "no EOS token" in no_stop


def test_an_end_of_turn_that_is_not_one_token_is_reported(caplog):
    tok = tokenizer()
    tok.chat_template = stock("llama3")
    assert not prepare(arguments(), tok, None, [talk()]).stop_token_ids
    (warning,) = warnings(caplog)
    assert "<|eot_id|>, which is not one token of this tokenizer" in warning


@pytest.mark.parametrize(("weight", "streaming"), [(1e8, False), (1e308, False), (1e308, True)])
def test_a_weight_that_cannot_be_held_is_refused(weight, streaming, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10 * 2**30, 10 * 2**30))
    spec = {"path": write_jsonl("a.jsonl", random_rows(16)), "weight": weight}
    with pytest.raises(UsageError, match=r"The weight of a\.jsonl makes .* Lower it"):
        prepare(arguments(datasets=[spec], streaming=streaming, max_steps=1), None, None)


def test_a_collator_of_transformers_is_not_given_the_text():
    tok = tokenizer(pad_token="<s>")
    rows = datasets.Dataset.from_list([{"text": "The cat."}, {"text": "A dog ran."}]).map(lambda r: tok(r["text"]))
    collator = DataCollatorForLanguageModeling(tok, mlm=False)
    data = prepare(arguments(), tok, None, rows, data_collator=collator)
    theirs = collator(list(rows.remove_columns("text")))
    assert data.collate(list(data.train)).inputs["input_ids"].tolist() == theirs["input_ids"].tolist()
