"""Readying the tokenizer or processor: the chat template and special tokens that a recipe names, and its vocabulary."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from horizon.config import TrainingArguments
from horizon.data.row import brief, first_line
from horizon.errors import UsageError


def configure(args: TrainingArguments, processor: Any) -> None:
    """The processor is changed in place, so that it is saved as it was trained with."""
    tokenizer = getattr(processor, "tokenizer", processor)
    for name in ("chat_template_path", "eos_token", "pad_token"):
        if (value := getattr(args, name)) is None:
            continue
        if tokenizer is None:
            raise UsageError(f"{name} is set, but the model has no tokenizer. Remove it, or pass processing_class.")
        if name == "chat_template_path":
            processor.chat_template = tokenizer.chat_template = _read_template(value)
        elif value in tokenizer.get_vocab():
            setattr(tokenizer, name, value)
        else:
            raise UsageError(f"{name} is {brief(value)}, which is not a token of this model. Choose one that is.")


def check_vocabulary(tokenizer: Any) -> None:
    """Refuse a tokenizer of special tokens alone, which transformers builds when the vocabulary's file is missing."""
    ids = tokenizer.encode("Hello there 123", add_special_tokens=False)
    if tokenizer.decode(ids, skip_special_tokens=True).strip():
        return
    words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - set(tokenizer.all_special_tokens)
    if not any(character.isalnum() for word in words for character in word):
        others = " and ".join(name for name in tokenizer.vocab_files_names.values() if name != "tokenizer.json")
        raise UsageError(
            f"The tokenizer of {tokenizer.name_or_path or 'the model'} has no vocabulary, so every word would vanish. "
            f"Restore its missing tokenizer.json{f' (or {others})' if others else ''}."
        )


def _read_template(name: str) -> str:
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    try:
        if path.is_file():
            source = path.read_text(encoding="utf-8-sig")
        elif path.is_dir() or (path.suffix not in (".jinja", ".jinja2", ".j2", ".txt") and not path.parent.exists()):
            source = AutoTokenizer.from_pretrained(path.as_posix()).get_chat_template()
        else:
            raise FileNotFoundError("there is no such file")
        render_jinja_template([], chat_template=source)
    except Exception as error:  # From the file system, the Hub or Jinja.
        raise UsageError(
            f"chat_template_path {name} cannot be used: {first_line(error)}. Give a Jinja file or a chat model."
        ) from None
    return source
