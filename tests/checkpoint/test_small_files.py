"""An export differs from its source only in what the run changed, and its source is the right revision."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, errors, hf_hub_download
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from horizon import HorizonError, TrainingArguments, UsageError
from horizon.checkpoint import repository
from horizon.checkpoint.source import Source
from tests.data.samples import CHATML, talk, tokenizer
from tests.helpers import tiny_config
from tests.train.runs import LORA, finished, new_trainer, small_model

TOKENS = len(tokenizer())
CHATS = {"train_dataset": [talk()], "max_steps": 1, "save_strategy": "no"}


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def base(tmp_path):
    """A base model as transformers 4 saved it."""
    folder = tmp_path / "base"
    small_model(vocab_size=TOKENS).save_pretrained(folder)
    config = read(folder / "config.json") | {"rope_theta": 100000, "rope_scaling": None, "torch_dtype": "float32"}
    del config["rope_parameters"], config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    special = {"eos_token": "</s>", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


@pytest.fixture
def chat(tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    return CHATS | {"chat_template_path": str(tmp_path / "chat.jinja")}


def differing(folder, base):
    return {path.name for path in base.glob("*.json") if path.read_bytes() != (folder / path.name).read_bytes()}


@pytest.mark.parametrize("given", ["folder", "model", "both"])
def test_a_new_template_changes_no_other_file(base, tmp_path, chat, given):
    model = base if given == "folder" else AutoModelForCausalLM.from_pretrained(base)
    processor = AutoTokenizer.from_pretrained(base) if given == "both" else None
    finished(model, tmp_path / "out", processing_class=processor, **chat)
    assert differing(tmp_path / "out", base) == {"generation_config.json"}
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML


def test_changed_tokens_and_an_inline_template_are_changed_in_place(base, tmp_path, chat):
    original = read(base / "tokenizer_config.json") | {"chat_template": "old"}
    (base / "tokenizer_config.json").write_text(json.dumps(original))
    finished(base, tmp_path / "out", eos_token="<|im_end|>", **chat)
    assert read(tmp_path / "out/tokenizer_config.json") == original | {
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    reloaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (reloaded.eos_token, reloaded.chat_template) == ("<|im_end|>", CHATML)


def test_another_vocabulary_leaves_none_of_the_sources_behind(base, tmp_path):
    (base / "merges.txt").write_text("a b")
    other = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 0, "b": 1}, unk_token="a")))
    new_trainer(base, tmp_path, processing_class=other).save_model(tmp_path / "out")
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 2 and not (tmp_path / "out/merges.txt").exists()


def test_with_no_source_files_the_names_of_transformers_4_are_written(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    config = tiny_config("llama", vocab_size=TOKENS, rope_parameters=scaling | {"rope_theta": 5e5})
    finished(config, tmp_path, processing_class=tokenizer(extra_special_tokens=["<|im_end|>"]), **CHATS)
    saved, settings = read(tmp_path / "config.json"), read(tmp_path / "tokenizer_config.json")
    assert (saved["rope_theta"], saved["rope_scaling"]) == (5e5, scaling)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == config.rope_parameters
    assert (settings["tokenizer_class"], settings.get("extra_special_tokens")) == ("PreTrainedTokenizerFast", None)
    assert "<|im_end|>" in AutoTokenizer.from_pretrained(tmp_path).all_special_tokens


def test_changes_to_a_models_config_reach_the_export(base, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base, max_position_embeddings=77)
    new_trainer(model, tmp_path).save_model(tmp_path / "longer")
    assert read(tmp_path / "longer/config.json") == read(base / "config.json") | {"max_position_embeddings": 77}
    model.config.rope_parameters["rope_theta"] = 7.0
    new_trainer(model, tmp_path).save_model(tmp_path / "rope")
    assert read(tmp_path / "rope/config.json")["rope_theta"] == 7


def test_an_adapter_records_its_stop_tokens_and_says_how_to_use_them(base, tmp_path, chat, caplog):
    trainer = finished(base, tmp_path / "out", **LORA | chat)
    end = trainer.processing_class.convert_tokens_to_ids("<|im_end|>")
    assert end in GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert "generation_config=GenerationConfig.from_pretrained(" in caplog.text
    assert "never trained on" not in caplog.text


@pytest.mark.parametrize("spoil", [lambda rows: rows[-1].copy_(rows[-2] * 1.01), lambda rows: rows[-2:].zero_()])
def test_untrained_chat_tokens_are_named_if_the_embeddings_are_frozen(base, tmp_path, chat, caplog, spoil):
    model = AutoModelForCausalLM.from_pretrained(base)
    spoil(model.get_input_embeddings().weight.data)
    new_trainer(model, tmp_path / "full", **chat).train()
    assert "never trained on" not in caplog.text
    new_trainer(model, tmp_path / "lora", **LORA | chat).train()
    assert "The rows use <|im_end|>, <|im_start|>, which this model was never trained on" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_holds_resized_embeddings(base, tmp_path, tied):
    small_model(vocab_size=TOKENS, tie_word_embeddings=tied).save_pretrained(base)
    model, processor = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    processor.add_tokens(["<city>"])
    model.resize_token_embeddings(len(processor)).weight.data[-1].normal_()
    settings = LORA | {"processing_class": processor, "train_dataset": [{"text": "Go to <city> now."}]}
    finished(model, tmp_path / "out", **settings)
    finished(model, tmp_path / "out", resume_from_checkpoint=True, max_steps=3, **settings)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.get_input_embeddings().weight, model.get_input_embeddings().weight)
    assert torch.equal(loaded.get_output_embeddings().weight, model.get_output_embeddings().weight)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("<city>") == [TOKENS]


@pytest.fixture
def cached(base, tmp_path, monkeypatch):
    """Puts a revision of tiny/base into an empty cache. There is no network."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(revision, digit, template):
        folder = shutil.copytree(base, tmp_path / "hub/models--tiny--base/snapshots" / (digit * 40))
        (folder / "chat_template.jinja").write_text(template)
        (folder.parents[1] / "refs").mkdir(exist_ok=True)
        (folder.parents[1] / "refs" / revision).write_text(folder.name)
        return folder

    return add


def test_a_model_from_a_revision_never_gets_another_revisions_tokenizer(cached):
    model = AutoModelForCausalLM.from_pretrained(cached("second", "2", "second"))
    model.config.name_or_path = "tiny/base"
    model.config._commit_hash = None  # Only older transformers record it.
    main = cached("main", "1", "main")
    with pytest.raises(UsageError, match="pass its tokenizer as processing_class"):
        _ = Source(model, TrainingArguments()).processor
    assert Source(model, TrainingArguments(model_revision="second")).processor.chat_template == "second"
    (main / "model.safetensors").unlink()  # The model cannot have come from there.
    assert Source(model, TrainingArguments()).processor.chat_template == "second"


def test_an_outage_is_told_apart_from_a_missing_file(cached, tmp_path, monkeypatch, caplog):
    folder, asked = cached("main", "1", CHATML), []
    (folder / "generation_config.json").unlink()
    source = Source("tiny/base", TrainingArguments())
    assert source.processor

    def answering(error):
        def download(name, file, **_):
            asked.append(file)
            raise error("planted")

        monkeypatch.setattr(repository, "hf_hub_download", download)

    with monkeypatch.context() as patch:
        answering(errors.LocalEntryNotFoundError)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(HorizonError, match=r"did not answer when asked for generation_config\.json"):
            source.read_small_files()
        answering(errors.EntryNotFoundError)
        source.read_small_files()
    assert asked == ["generation_config.json"] * 2 and "no cached" not in caplog.text
    monkeypatch.setattr(repository, "hf_hub_download", hf_hub_download)
    new_trainer("tiny/base", tmp_path / "out")
    assert "has no cached generation_config.json" in caplog.text


def failing_download(cause):
    def download(*_, **__):
        raise errors.LocalEntryNotFoundError("planted") from cause

    return download


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirrors_plain_404_is_a_missing_file(cached, monkeypatch, status):
    (cached("main", "1", CHATML) / "generation_config.json").unlink()
    files = repository.Repository("tiny/base", None, trust_remote_code=False)
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    cause = errors.HfHubHTTPError("planted", response=response)
    monkeypatch.setattr(repository, "hf_hub_download", failing_download(cause))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(HorizonError, match="did not answer") if status == 503 else nullcontext():
        assert "config.json" in files.auxiliary_files


def test_a_cached_vision_model_needs_no_answer_about_the_processor_files_that_it_lacks(cached, monkeypatch, caplog):
    folder = cached("main", "1", CHATML)
    (folder / "config.json").write_text('{"vision_config": {}}')
    files = repository.Repository("tiny/base", None, trust_remote_code=False)
    monkeypatch.setattr(repository, "hf_hub_download", failing_download(ConnectionError()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(HorizonError, match="did not answer"):
        _ = files.auxiliary_files
    (folder / "preprocessor_config.json").write_text("{}")
    assert "preprocessor_config.json" in files.auxiliary_files and "only the cached processor files" in caplog.text
