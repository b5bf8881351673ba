"""Readying the tokenizer or processor: the chat template and the tokens that a recipe names, and its vocabulary."""

import os
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from horizon.config import TrainingArguments
from horizon.data.row import brief, first_line
from horizon.errors import UsageError

_ADDED = "_added_by_horizon"
"""An attribute of a tokenizer, which goes with it to other ranks but is not saved."""


def configure(args: TrainingArguments, processor: Any) -> None:
    """The processor is changed in place, so that it is saved as it was trained with."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if args.added_tokens:
        add_tokens(args, tokenizer)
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
            raise UsageError(
                f"{name} is {brief(value)}, which is not a token of this model. "
                "Choose one that is, or list it in added_tokens."
            )


def add_tokens(args: TrainingArguments, tokenizer: Any) -> list[str]:
    """Add those of `added_tokens` that the tokenizer lacks, and give them. Only EOS and padding become special."""
    if tokenizer is None:
        raise UsageError("added_tokens is set, but the model has no tokenizer. Remove it, or pass processing_class.")
    known = tokenizer.get_vocab()
    if new := [token for token in dict.fromkeys(args.added_tokens) if token not in known]:
        special = args.eos_token, args.pad_token
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in special) for token in new])
        ids, taken = tokenizer.get_vocab(), set(known.values())
        if failed := [token for token in new if token not in ids or ids[token] in taken]:
            raise UsageError(f"The tokenizer gives {brief(failed[0])} no id of its own. Remove it from added_tokens.")
        setattr(tokenizer, _ADDED, tokens_added_earlier(tokenizer).union(new))
    return new


def tokens_added_earlier(tokenizer: Any) -> set[str]:
    """What `add_tokens` has added to this object."""
    return set(getattr(tokenizer, _ADDED, ()))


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
