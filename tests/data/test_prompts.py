"""Rows that are only a prompt."""

import csv
import json

import pytest
from datasets import Dataset

from horizon import Trainer, UsageError
from horizon.data import prepare, preview
from tests.data.samples import CHATML, arguments, assistant, encode, tokenizer, user, warnings, write_jsonl
from tests.helpers import tiny_config

TOKENIZER = tokenizer(CHATML + "{{ mood }}", adds_bos=True)


def test_prompts_get_the_tokens_that_trl_gives_them_and_keep_their_columns(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, user("Why?")]
    rows = [{"prompt": chat, "answer": 1}, {"prompt": "So", "answer": 2}, {"prompt": [5, 6], "answer": 3}]
    args = arguments(
        stage="grpo", chat_template_kwargs={"mood": "glad"}, datasets=write_jsonl(tmp_path / "a.jsonl", rows)
    )
    templated = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, mood="glad")
    for _ in ("tokenised", "from the cache"):
        found = list(prepare(args, TOKENIZER, None).train)
        assert [row.input_ids.tolist() for row in found] == [templated, TOKENIZER.encode("So"), [5, 6]]
        assert [row.columns for row in found] == rows and all((row.labels == -100).all() for row in found)
    Dataset.from_list(rows[:1]).to_parquet(tmp_path / "a.parquet")
    args.datasets = [str(tmp_path / "a.parquet")]
    assert prepare(args, TOKENIZER, None).train[0].columns == rows[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?"}, "needs a prompt, but there are only 'question'"),
        ({"prompt": ""}, "has no value"),
        ({"prompt": 1.5}, "not text"),
        ({"prompt": "What is it?", "image": "a.png"}, "takes text only"),
        ({"prompt": "x" * 12}, "has 13 tokens, .* Set max_length: 21, or long_rows: drop"),
    ],
)
def test_a_bad_prompt_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        encode(TOKENIZER, row, stage="grpo", max_length=20, max_completion_length=8)


def test_long_prompts_can_be_dropped_and_the_plan_is_for_whole_groups_of_long_replies(capsys):
    args = arguments(stage="grpo", max_length=20, max_completion_length=8, long_rows="drop", num_generations=2)
    data = prepare(args, TOKENIZER, None, [{"prompt": "x" * n} for n in (12, 11, 3)])
    assert [len(row) for row in data.planned] == data.planned.lengths.tolist() == [20, 19, 12, 11]
    preview(args, TOKENIZER, data.train)
    assert "<s>xxx\n" in capsys.readouterr().out


def test_generate_renders_a_chat_as_the_run_does():
    args = arguments(stage="grpo", chat_template_kwargs={"mood": "glad"}, reward_funcs="recipes.arithmetic.correct")
    given = {"train_dataset": [{"prompt": [user("Why?")]}], "processing_class": TOKENIZER}
    setup = Trainer(tiny_config("llama", vocab_size=272), args, **given)._setup
    assert setup.text.encode_all([[user("Why?")]]) == [setup.data.train[0].input_ids.tolist()]


def test_a_prompt_that_holds_its_answer_is_warned_of(caplog):
    encode(TOKENIZER, {"prompt": [user("Why?"), assistant("Because.")]}, stage="grpo")
    assert len(warnings(caplog)) == 1 and "the prompt ends with a reply" in caplog.text


STAGES = [{"stage": "grpo"}, {"stage": "distill", "teacher_model_name_or_path": "teacher", "lmbda": 1.0}]
ASKED = {"prompt": [user("When was it built?")]}


@pytest.mark.parametrize("settings", STAGES)
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ASKED | {"context": "It dates from 1889."}, "`context` is not in the prompt"),
        ({"prompt": "Solve:", "Question": "2 + 2"}, "`Question` is not in the prompt"),
        (ASKED | {"system_prompt": "In French."}, "`system_prompt` is not in the prompt"),
        (ASKED | {"sytem": "In French."}, "Rename it `system`"),
        (ASKED | {"image_path": "a.png"}, "`image_path` is not in the prompt"),
        ({"prompt": [{"role": "system", "content": "A"}, user("Hi")], "system": "B"}, "`system` is not in the prompt"),
        ({"prompt": "When?", "chat_template_kwargs": {"documents": ["1889"]}}, "`chat_template_kwargs` is not in"),
        ({"prompt": json.dumps([user("Hi")])}, "`prompt` holds messages written as text"),
    ],
)
def test_a_column_that_belongs_in_the_prompt_is_warned_of(settings, row, cause, caplog):
    encode(TOKENIZER, row, **settings)
    (warning,) = warnings(caplog)
    assert cause in warning


@pytest.mark.parametrize("settings", STAGES)
def test_answers_and_copies_of_the_prompt_draw_no_warning(settings, caplog):
    columns = {"answer": "1889", "solution": "word " * 20, "question": "When was it built?", "System": "Be brief."}
    assert encode(TOKENIZER, ASKED | columns | {"videos": [], "context": ""}, **settings).columns["answer"] == "1889"
    encode(TOKENIZER, {"prompt": [5, 6], "question": "When?"}, **settings)
    assert not warnings(caplog)


@pytest.mark.parametrize("settings", STAGES)
@pytest.mark.parametrize("row", [ASKED | {"videos": ["a.mp4"]}, {"prompt": "Transcribe.", "audio": "a.wav"}])
def test_a_prompt_about_a_recording_is_refused_unless_that_is_allowed(settings, row):
    with pytest.raises(UsageError, match="not read, so the column"):
        encode(TOKENIZER, row, **settings)
    assert encode(TOKENIZER, row, allow_dropped_content=True, **settings).columns == row


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_a_csv_file_are_a_chat(tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt"], [spell(ASKED["prompt"])]])
    (row,) = prepare(arguments(stage="grpo", datasets=["a.csv"]), TOKENIZER, None).train
    assert row.columns == ASKED and row.input_ids.tolist() == encode(TOKENIZER, ASKED, stage="grpo").input_ids.tolist()


def test_the_token_that_ends_replies_to_texts_is_a_stop_token():
    tok = tokenizer()
    data = prepare(arguments(stage="grpo", eos_token="<|im_end|>"), tok, None, [{"prompt": "So"}])
    assert data.stop_token_ids == tok.encode("<|im_end|>")
