"""`horizon generate`, and the model that it loads."""

import json
import signal
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from horizon import TrainingArguments, UsageError
from horizon.checkpoint.source import Source
from horizon.generate import Sampling
from horizon.generate.cache import RowCache
from horizon.generate.frozen import FrozenModel, frozen_blueprint
from horizon.generate.gate import check_model
from horizon.model.blueprint import Blueprint
from horizon.train.console import printable
from horizon.verify.shrinking import shrink
from tests.data.samples import tokenizer, user, warnings, write_jsonl
from tests.generate.models import lively_model, plain_log_probabilities, random_prompts
from tests.large.peft_models import peft_adapter
from tests.test_cli import horizon

GREEDY = ("--cpu", "--temperature", "0", "--max-new-tokens", "5")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved():
    words = tokenizer()
    model = lively_model("qwen3", vocab_size=len(words), num_hidden_layers=2)
    for part in (model, words):
        part.save_pretrained("model")
    return model, words


def plain_reply(model, ids):
    ids = torch.tensor([ids])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=5)
    return output[0, ids.shape[1] :].tolist()


def chat_ids(words, messages):
    return words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_prompts_are_chats_unless_they_are_raw(saved, capsys):
    model, words = saved
    for options, encode in (((), lambda text: chat_ids(words, [user(text)])), (("--raw",), words.encode)):
        assert horizon("generate", "model", "Hi", "Why not?", *GREEDY, *options) == 0
        texts = [words.decode(plain_reply(model, encode(t)), skip_special_tokens=True) for t in ("Hi", "Why not?")]
        assert capsys.readouterr().out == printable("\n\n".join(texts)) + "\n"


def test_another_chat_template_can_be_given(saved):
    model, words = saved
    turns = "{% for m in messages %}{{ m.role }} says {{ m.content }}. {% endfor %}"
    Path("other.jinja").write_text(turns + "{% if add_generation_prompt %}assistant says{% endif %}")
    assert horizon("generate", "model", "Hi", "--chat-template-path", "other.jinja", "--output", "out", *GREEDY) == 0
    expected = plain_reply(model, words.encode("user says Hi. assistant says"))
    assert json.loads(Path("out").read_bytes())["reply_ids"] == expected


def test_json_lines_keep_their_columns(saved):
    model, words = saved
    rows = [{"prompt": "Hi", "system": "Be brief.", "id": "é"}, {"messages": [user("Why?")]}, {"input_ids": [7, 8]}]
    write_jsonl("in.jsonl", rows)
    assert horizon("generate", "model", "--input", "in.jsonl", "--output", "out.jsonl", *GREEDY) == 0
    chats = [{"role": "system", "content": "Be brief."}, user("Hi")], [user("Why?")]
    lines = Path("out.jsonl").read_bytes().splitlines()
    for row, ids, line in zip(rows, [*(chat_ids(words, chat) for chat in chats), [7, 8]], lines, strict=True):
        written, expected = json.loads(line), plain_reply(model, ids)
        assert len(written.pop("reply_log_probabilities")) == len(expected)
        assert written == row | {"reply": words.decode(expected, skip_special_tokens=True), "reply_ids": expected}


def test_every_way_to_write_a_chat_gives_the_same_reply_and_no_warning(saved, capsys, caplog):
    chat = [{"role": "system", "content": "Be brief."}, user("Hi")]
    rows = [{"prompt": chat, "answer": "Hello."}, {"prompt": "Hi", "System": "Be brief."}]
    write_jsonl("IN.JSONL", [*rows, {"prompt": None, "messages": chat}, {"messages": json.dumps(chat)}])
    assert horizon("generate", "model", "--input", "IN.JSONL", *GREEDY) == 0
    replies = [json.loads(line)["reply_ids"] for line in capsys.readouterr().out.splitlines()]
    assert replies == [plain_reply(saved[0], chat_ids(saved[1], chat))] * 4 and not warnings(caplog)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "f"}}]}, (), "leaves out `tools`"),
        ({"prompt": "When?", "context": "In 1889."}, (), "`context` is not in the prompt"),
        ({"prompt": "Hi", "system": "Be brief."}, ("--raw",), "`system` is not in the prompt"),
        ({"prompt": "Hi", "messages": [user("Why?")]}, (), "`messages` is not in the prompt"),
        ({"prompt": "What happens?", "videos": ["a.mp4"]}, (), "videos are not read"),
    ],
)
def test_what_the_model_does_not_see_is_warned_of_once(row, options, cause, saved, caplog):
    write_jsonl("in.jsonl", [{"prompt": "Hi"}, row, row])
    assert horizon("generate", "model", "--input", "in.jsonl", *GREEDY, *options) == 0
    (warning,) = warnings(caplog)
    assert cause in warning and "(2 rows, first at in.jsonl, line 2: " in warning


def test_an_adapter_finds_its_base(tmp_path, capsys):
    adapted = peft_adapter(tmp_path, "qwen3", target_modules="all-linear", modules_to_save=["lm_head"])
    write_jsonl("in.jsonl", [{"prompt": [7, 8, 9]}])
    assert horizon("generate", "adapter", "--input", "in.jsonl", *GREEDY) == 0
    row = json.loads(capsys.readouterr().out)
    expected = plain_log_probabilities(adapted, [7, 8, 9], row["reply_ids"]).max(1)
    assert row["reply_ids"] == expected.indices.tolist()
    assert row["reply_log_probabilities"] == pytest.approx(expected.values.tolist(), abs=1e-5)
    Path("base").rename("moved")
    assert horizon("generate", "adapter", "--input", "in.jsonl", *GREEDY) == 2
    assert "name it with --base" in capsys.readouterr().err
    assert horizon("generate", "adapter", "--base", "moved", "--input", "in.jsonl", *GREEDY) == 0
    assert json.loads(capsys.readouterr().out) == row


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "Give prompts"),
        (("Hi", "--input", "in.jsonl"), "not both"),
        (("--input", "none.jsonl"), "is not a file"),
        (("--input", "in.jsonl"), "in.jsonl, line 2: there is no prompt"),
        (("--input", "padded.jsonl"), "padded.jsonl, line 1: the model would read the padding"),
        (("--input", "pictured.jsonl"), "pictured.jsonl, line 1: it has an image"),
        (("Hi", "--output", "in.jsonl"), "Cannot write in.jsonl: File exists"),
        (("Hi", "--gpu-memory", "lots"), "--gpu-memory cannot be 'lots'"),
        (("Hi", "--top-p", "2"), "top_p cannot be 2.0"),
        (("Hi", "--stop", "two words", "--output", "out.jsonl"), "is not one token"),
    ],
)
def test_a_mistake_is_named_and_no_file_changes(words, message, saved, capsys):
    write_jsonl("in.jsonl", [{"prompt": "Hi"}, {"question": "Why?"}])
    write_jsonl("padded.jsonl", [{"input_ids": [0, 7], "attention_mask": [0, 1]}])
    write_jsonl("pictured.jsonl", [{"prompt": "What is this?", "images": ["a.png"]}])
    before = Path("in.jsonl").read_bytes()
    assert horizon("generate", "model", "--cpu", *words) == 2
    error = capsys.readouterr().err
    assert message in error and "Loading" not in error
    assert Path("in.jsonl").read_bytes() == before and not Path("out.jsonl").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_output_file(number, saved, monkeypatch, request):
    def stopped(*_):
        assert Path("out.jsonl").exists() and signal.getsignal(number) != signal.SIG_DFL  # or it would end the tests
        signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(FrozenModel, "generate", stopped)
    assert horizon("generate", "model", "Hi", "--output", "out.jsonl", *GREEDY) == 128 + number
    assert not Path("out.jsonl").exists() and signal.getsignal(number) == signal.SIG_DFL


def test_the_host_holds_bf16_weights_and_nothing_else(saved):
    args = TrainingArguments(use_cpu=True, bf16=True)
    source, prompts = Source("model", args), random_prompts([8, 3])
    with closing(FrozenModel(source, frozen_blueprint(source, args))) as frozen:
        store, replies = frozen.model.store, frozen.generate(prompts, Sampling(5), [0])
        arenas = store.weight_arena, store.gradient_arena, *store.state_arenas.values()
        padded = sum(entry.spec.padded_numel for entry in store.layout.entries.values())
        assert sum(arena.bytes.nbytes for arena in arenas) == 2 * padded
    plain = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = plain_log_probabilities(plain, prompt, reply.ids)[range(5), reply.ids]
        assert reply.log_probabilities == pytest.approx(expected.tolist(), abs=0.1)


@pytest.mark.skipif("inkling_text" not in CONFIG_MAPPING, reason="needs a later transformers")
def test_a_position_bias_is_refused_however_small():
    with pytest.raises(UsageError, match=r"cannot generate from 'inkling_text' .*position bias"):
        check_model(Blueprint(shrink(AutoConfig.for_model("inkling_text")), TrainingArguments(use_cpu=True)))


def test_an_untested_model_is_checked_or_refused_by_name(monkeypatch):
    def check(model_type, **sizes):
        config = AutoConfig.for_model(model_type, hidden_size=64, num_attention_heads=4, **sizes)
        check_model(Blueprint(config, TrainingArguments(use_cpu=True)))

    check("cohere2", num_hidden_layers=4)
    with pytest.raises(UsageError, match="cannot generate from 'mpt'"):
        check("mpt", num_hidden_layers=2)
    monkeypatch.setattr(RowCache, "move_left", lambda cache, columns: None)
    with pytest.raises(UsageError, match=r"cannot generate from 'cohere2' .*differs from transformers'"):
        check("cohere2", num_hidden_layers=4)
