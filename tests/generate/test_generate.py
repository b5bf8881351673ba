"""`Trainer.generate`: its weights, its randomness, its memory, and what it refuses."""

import gc
import weakref
from collections import Counter
from contextlib import closing

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

from horizon import HorizonError, UsageError
from horizon.generate import generator, passes
from horizon.generate.cache import RowCache
from horizon.stream.transfers import Transfers
from tests.data.samples import assistant, stock, tokenizer, user
from tests.generate.models import (
    assert_greedy,
    lively_model,
    plain_log_probabilities,
    planned,
    random_prompts,
    trainer_of,
)
from tests.helpers import logged, random_rows, tiny_config, tiny_model
from tests.large.peft_models import FUSED, with_adapter
from tests.stream.test_races import disturb
from tests.train.runs import new_trainer

PROMPTS = random_prompts([9, 3, 6, 4])
GREEDY = {"max_new_tokens": 6, "temperature": 0, "stop_tokens": []}


@pytest.fixture(scope="module")
def model():
    return lively_model("qwen3")


def training(folder, **settings):
    usual = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.02, "logging_steps": 1}
    return usual | {"output_dir": str(folder), "save_strategy": "no", "lr_scheduler_type": "constant"} | settings


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args[1:]), original(*args))[1])
    return calls


def test_a_reply_follows_from_the_seed_and_its_index_alone(model, monkeypatch):
    prompts, stops = [*PROMPTS, *PROMPTS[:1] * 5, *PROMPTS], range(0, 256, 6)
    moves, reads = count_calls(monkeypatch, RowCache, "move_left"), count_calls(monkeypatch, generator, "prefill")

    def sample(seed):
        return trainer.generate(prompts, max_new_tokens=7, temperature=0.8, seed=seed, stop_tokens=stops)

    with trainer_of(model) as trainer:
        state = torch.get_rng_state()
        together = sample(1)
        reads.clear()
        with planned(rows=3, prefill_rows=2, width=16):
            in_turns = sample(1)
        assert sorted(list(prompt) for (batch,) in reads for prompt in batch) == sorted(PROMPTS) and moves
        others = [[reply.ids for reply in sample(seed)] for seed in (2, None, None)]
        assert torch.get_rng_state().equal(state)
    ids = [reply.ids for reply in together]
    assert [reply.ids for reply in in_turns] == ids and len({str(each) for each in [ids, *others]}) == 4
    assert len(set(map(tuple, ids))) == len(prompts) and len(set(map(len, ids))) > 2
    for prompt, reply in zip(prompts, in_turns, strict=True):
        assert not set(reply.ids[:-1]) & set(stops) and (reply.ids[-1] in stops or len(reply.ids) == 7)
        expected = plain_log_probabilities(model, prompt, reply.ids, 0.8)[range(len(reply.ids)), reply.ids]
        torch.testing.assert_close(torch.tensor(reply.log_probabilities), expected, atol=1e-4, rtol=0)


class GenerateAfterSteps(TrainerCallback):
    trainer = None

    def __init__(self):
        self.replies = []

    def on_step_end(self, *args, **kwargs):
        self.replies.append(self.trainer.generate(PROMPTS, **GREEDY))


def test_replies_wait_for_the_update_and_leave_training_as_it_was(tmp_path, monkeypatch):
    model, callback = lively_model("qwen3", attention_dropout=0.1, num_hidden_layers=2), GenerateAfterSteps()
    rows = {"train_dataset": random_rows(4)}
    with trainer_of(model, given=rows, **training(tmp_path / "alone")) as trainer:
        trainer.train()
        losses = logged(trainer, "loss")
    fired = disturb(monkeypatch, "cpu", ["update"])
    with trainer_of(model, given=rows | {"callbacks": [callback]}, **training(tmp_path)) as callback.trainer:
        callback.trainer.train()
        callback.trainer.save_model()
        assert logged(callback.trainer, "loss") == losses
    assert fired["update"] and callback.replies[0] != callback.replies[1]
    assert_greedy(AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS, callback.replies[1])


@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3", {}), ("qwen3_moe", {"lora_target_parameters": FUSED, "lora_dropout": 0})]
)
def test_replies_under_lora_equal_pefts(model_type, settings, tmp_path):
    base = lively_model(model_type, num_hidden_layers=2)
    base.save_pretrained(tmp_path / "base")
    settings = training(tmp_path / "run", use_peft=True, lora_r=4, **settings)
    with trainer_of(tmp_path / "base", given={"train_dataset": random_rows(4)}, **settings) as trainer:
        trainer.train()
        trainer.save_model()
        replies = trainer.generate(PROMPTS, **GREEDY)
    assert_greedy(with_adapter(tmp_path / "base", tmp_path / "run").eval(), PROMPTS, replies)
    with pytest.raises(AssertionError):
        assert_greedy(base, PROMPTS, replies)


def test_late_uploads_and_poisoned_slots_change_nothing(model, device, monkeypatch):
    with trainer_of(model, device) as trainer, planned(rows=4, streamed=("embed", ".1", ".2")):
        fired = disturb(monkeypatch, device, ["upload"])
        replies = trainer.generate(PROMPTS, **GREEDY)
    assert fired["upload"]
    assert_greedy(model, PROMPTS, replies)


def test_a_small_budget_streams_each_unit_once_a_token_and_memory_goes_back(monkeypatch):
    model = lively_model("qwen3", num_hidden_layers=12, intermediate_size=2048)
    held, peak_bytes, allocate = [], [0], Transfers.allocate

    def tracked(transfers, size_bytes):
        held.append(weakref.ref((buffer := allocate(transfers, size_bytes)).untyped_storage()))
        peak_bytes[0] = max(peak_bytes[0], sum(storage.nbytes() for each in held if (storage := each()) is not None))
        return buffer

    with trainer_of(model, max_length=8, offload={"gpu_memory": "8MiB"}) as trainer:
        trainer.generate(PROMPTS[:1], max_new_tokens=1)
        monkeypatch.setattr(Transfers, "allocate", tracked)
        uploads, caches = count_calls(monkeypatch, Transfers, "upload"), []
        monkeypatch.setattr(
            generator, "RowCache", lambda *args: (caches.append(weakref.ref(cache := RowCache(*args))), cache)[1]
        )
        gc.disable()  # A run freezes its objects, so nothing may wait for the collector.
        try:
            replies = trainer.generate(PROMPTS, **GREEDY)
            assert caches and all(each() is None for each in held + caches)
        finally:
            gc.enable()
        plan = trainer._loaded.generator.last_plan
    counts = Counter(label for label, *_ in uploads)
    streamed = counts.keys() - plan.resident_units - {"resident"}
    assert plan.rows == 4 and 2 < len(streamed) < 12 and peak_bytes[0] < plan.device_bytes < 8 << 20
    # Six passes, and the two uploads that had begun for a seventh.
    assert {counts[name] for name in plan.resident_units} == {1} and sum(map(counts.get, streamed)) == 6 * len(
        streamed
    ) + 2
    assert_greedy(model, PROMPTS, replies)


def test_running_out_of_memory_plans_again(model, monkeypatch, caplog):
    calls, draw = [], passes.draw

    def failing(*args):
        calls.append(1)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("injected")
        return draw(*args)

    monkeypatch.setattr(passes, "draw", failing)
    with trainer_of(model) as trainer:
        assert_greedy(model, PROMPTS, trainer.generate(PROMPTS, **GREEDY))
    assert "ran out of memory" in caplog.text


def test_all_blocks_and_sizes_share_one_compiled_graph(model, monkeypatch):
    torch._dynamo.reset()
    compile_, before = torch.compile, counters["stats"]["unique_graphs"]
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="aot_eager"))
    with trainer_of(model, torch_compile=True) as trainer:
        for prompts in (PROMPTS[:3], random_prompts([30, 2, 5, 7, 9, 4])):
            assert_greedy(model, prompts, trainer.generate(prompts, **GREEDY))
    assert counters["stats"]["unique_graphs"] - before == 2  # The other is the final norm's.
    torch._dynamo.reset()


def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning_here_or_once_it_is_saved(tmp_path):
    words = tokenizer(stock("gptoss"), eos="<|return|>")
    rows = [{"messages": [user("2 + 3?"), assistant("5") | {"thinking": "Add."}]}] * 2
    model = tiny_model("llama", vocab_size=len(words), max_position_embeddings=1024, eos_token_id=words.eos_token_id)
    with closing(new_trainer(model, tmp_path, train_dataset=rows, processing_class=words, max_steps=1)) as trainer:
        trainer.train()
        trainer.save_model(str(tmp_path / "saved"))
        here = trainer._setup.text.stop_ids(None, chats=True)
    saved = GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id
    assert here == set(saved) == set(words.convert_tokens_to_ids(["<|return|>", "<|call|>"]))


def test_strings_and_chats_are_tokenised_as_transformers_does():
    words = tokenizer(adds_bos=True)
    model = lively_model("qwen3", vocab_size=len(words))
    model.generation_config.eos_token_id = [2, 9]
    chat = [user("Hi"), assistant("Yes?"), user("Why")]
    ids = [words("Hi").input_ids, words.apply_chat_template(chat, add_generation_prompt=True, return_dict=False), [4]]
    with trainer_of(model, given={"processing_class": words}) as trainer:
        replies = trainer.generate(["Hi", chat, torch.tensor([4])], **GREEDY)
        (stopped,) = trainer.generate(["Hi"], temperature=0, stop_tokens=replies[0].ids[0])
        text = trainer._setup.text
        assert text.stop_ids(None, chats=False) == {2, 9, words.eos_token_id}
        assert text.stop_ids(None, chats=True) - text.stop_ids(None, chats=False) == {words.vocab["<|im_end|>"]}
        assert trainer.generate([]) == []
    assert_greedy(model, ids, replies)
    assert [reply.text for reply in replies] == words.batch_decode([r.ids for r in replies], skip_special_tokens=True)
    assert (stopped.ids, stopped.text) == (replies[0].ids[:1], "")


def test_padded_prompts_and_chats_that_end_with_a_reply_are_pointed_out(caplog):
    words = tokenizer(pad_token="<s>")

    def warnings(prompts):
        caplog.clear()
        trainer.generate(prompts, max_new_tokens=1)
        return " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")

    with trainer_of(lively_model("qwen3", vocab_size=len(words)), given={"processing_class": words}) as trainer:
        for side in ("left", "right"):
            assert "seem to be padded" in warnings(words(["a", "b c"], padding=True, padding_side=side).input_ids)
        assert not warnings(["<s>a", "<s>b"]) and not warnings([[user("Hi"), assistant("Yes?"), user("Why")]])
        answered = [user("Hi"), assistant("Yes?")]
        assert warnings(["a", answered, answered]).count("ends with a reply") == 1


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("config", "prompts", "settings", "message"),
    [
        ({}, "Hi", {}, "not a list of prompts"),
        ({}, [3, 4], {}, "not a list of prompts"),
        ({}, [user("Hi")], {}, "not a list of prompts"),
        ({}, [[3], "Hi"], {}, "Prompt 1: it is text, but the model has no tokenizer"),
        ({}, [[3.5]], {}, "Prompt 0: .* is no prompt"),
        ({}, [b"Hi"], {}, "Prompt 0: .* is no prompt"),
        ({}, [[]], {}, "Prompt 0 has no tokens"),
        ({}, [[3, 256]], {}, "has the id 256"),
        ({}, [[3]], {"seed": -1}, "seed cannot be -1"),
        ({}, [[3]], {"stop_tokens": [256]}, "stop token 256 is not one token"),
        ({"model_type": "gpt2"}, [[3, 4]], {"max_new_tokens": 128}, "pass 128, where 'gpt2' has no more positions"),
        ({"model_type": "llama4_text", "floor_scale": 90}, [[3]], {}, "'llama4_text' starts to scale its attention"),
        (
            {"model_type": "phi3", "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
            [[3]],
            {"max_new_tokens": 33},
            "pass 32, where 'phi3' rescales",
        ),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(config, prompts, settings, message):
    with trainer_of(tiny_config(**{"model_type": "llama"} | config), max_length=16) as trainer:
        with pytest.raises(UsageError, match=message):
            trainer.generate(prompts, **settings)
        assert trainer._loaded is None


def test_a_reply_that_cannot_fit_and_logits_that_are_not_finite_are_refused():
    model = lively_model("llama")
    model.model.norm.weight.data[0] = torch.nan
    with trainer_of(model, max_length=8, offload={"gpu_memory": "8MiB"}) as trainer:
        with pytest.raises(UsageError, match=r"does not fit .* fewer new tokens"):
            trainer.generate(PROMPTS, max_new_tokens=100_000)
        for settings in ({"temperature": 0}, {}, {"top_p": 0.5}):
            with pytest.raises(HorizonError, match="logits are not finite"):
                trainer.generate(PROMPTS, **settings)
