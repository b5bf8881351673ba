"""`compute_metrics` on generated replies."""

import pytest
import torch

from horizon import HorizonError, SFTConfig, SFTTrainer, UsageError
from tests.data.samples import assistant, stock, tokenizer, user
from tests.helpers import logged, tiny_model
from tests.objectives.grpo_runs import TOKENIZER, remainders, small_model
from tests.train.runs import checkpoints, new_trainer

PROMPTS = [[user("Hi"), assistant("Yes?"), user(f"Sum {n}{'!' * n}")] for n in range(3)]
ROWS = {
    "sft": [{"messages": [*prompt, assistant(f"It is {n}")]} for n, prompt in enumerate(PROMPTS)],
    "dpo": [{"prompt": prompt, "chosen": f"It is {n}", "rejected": "No"} for n, prompt in enumerate(PROMPTS)],
    "grpo": [{"prompt": prompt} for prompt in PROMPTS],
}


@pytest.fixture
def make(tmp_path, trainers):
    def make(compute_metrics, stage="sft", rows=None, model=None, **settings):
        rows = rows or [row | {"wanted": n} for n, row in enumerate(ROWS[stage])]
        settings = {"processing_class": TOKENIZER} | settings
        settings |= {"train_dataset": rows, "eval_dataset": rows, "stage": stage}
        if stage == "grpo":
            settings |= {"reward_funcs": remainders, "num_generations": 2, "max_completion_length": 3}
        settings |= {"compute_metrics": compute_metrics, "eval_max_new_tokens": 5, "eval_strategy": "steps"}
        trainers.append(new_trainer(model or small_model(), tmp_path, **settings))
        return trainers[-1]

    return make


@pytest.mark.parametrize("stage", ROWS)
def test_it_gets_transformers_greedy_replies_from_the_current_weights(make, tmp_path, stage):
    calls = []

    def compute_metrics(completions, **arguments):
        calls.append(arguments | {"completions": completions})
        return {"calls": torch.tensor(len(calls))}

    trainer = make(compute_metrics, stage, learning_rate=0.003)
    trainer.train()
    trainer.save_model()
    assert logged(trainer, "eval_calls") == [1, 2]
    model, last = type(small_model()).from_pretrained(tmp_path), calls[-1]
    assert last["completion_ids"] != calls[0]["completion_ids"]
    for prompt, ids in zip(PROMPTS, last["completion_ids"], strict=True):
        inputs = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        assert ids == model.generate(inputs, max_new_tokens=5, do_sample=False)[0, inputs.shape[1] :].tolist()
    texts = TOKENIZER.batch_decode(last["completion_ids"], skip_special_tokens=True)
    assert last["wanted"] == [0, 1, 2]
    if stage == "grpo":
        assert last["prompts"] == PROMPTS and last["completions"] == [[assistant(text)] for text in texts]
    else:
        assert [text.strip() for text in last["references"]] == ["It is 0", "It is 1", "It is 2"]
        assert last["completions"] == texts and "Sum 2!!" in last["prompts"][2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, **_: 1 / 0, "compute_metrics raised ZeroDivisionError"),
        (lambda completions, **_: 0.5, "gave 0.5: return a dict"),
        (lambda completions, **_: {"loss": 0}, "cannot name a metric 'loss'"),
    ],
)
def test_its_failure_is_named_and_the_run_saves_first(make, tmp_path, function, message):
    with pytest.raises(HorizonError, match=message):
        make(function).train()
    assert checkpoints(tmp_path) == [1]


def test_a_function_of_logits_and_rows_without_prompts_are_refused_at_once(make):
    with pytest.raises(UsageError, match="generated replies, and no logits"):
        make(lambda prediction: {})
    with pytest.raises(UsageError, match="all of evaluation row 1 is trained on"):
        make(lambda completions, **_: {}, rows=[{"text": "Plain text"}])


def test_trls_names_call_one_that_reads_replies(tmp_path, trainers):
    args = SFTConfig(tmp_path, use_cpu=True, assistant_only_loss=True, eval_max_new_tokens=2)
    given = {"processing_class": TOKENIZER, "compute_metrics": lambda completions, **_: {"replies": len(completions)}}
    trainers.append(SFTTrainer(small_model(), args, eval_dataset={"a": ROWS["sft"]}, **given))
    assert trainers[0].evaluate()["eval_a_replies"] == 3


@pytest.mark.parametrize("stage", ["sft", "dpo", "kto"])
def test_the_prompt_is_the_one_that_the_template_makes_for_generating(make, stage):
    words, calls = tokenizer(stock("qwen3_thinking_2507" if stage == "sft" else "deepseek_r1_distill")), []
    labelled = [{"prompt": prompt, "completion": [assistant("It is")], "label": True} for prompt in PROMPTS]
    rows, model = (ROWS | {"kto": labelled})[stage], tiny_model("llama", num_hidden_layers=1, vocab_size=len(words))
    make(lambda completions, **given: calls.append(given) or {}, stage, rows, model, processing_class=words).evaluate()
    expected = [words.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] for prompt in PROMPTS]
    assert calls[0]["prompts"] == words.batch_decode(expected, skip_special_tokens=True)
    if stage == "kto":
        assert calls[0].keys() == {"prompts", "references", "completion_ids", "reference_ids", "label"}
