"""Rows that are only a prompt."""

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
    assert setup.text.encode([user("Why?")], "") == setup.data.train[0].input_ids.tolist()


def test_a_prompt_that_holds_its_answer_is_warned_of(caplog):
    encode(TOKENIZER, {"prompt": [user("Why?"), assistant("Because.")]}, stage="grpo")
    assert len(warnings(caplog)) == 1 and "the prompt ends with a reply" in caplog.text
