"""An export's tokenizer and processor files: the source's own, with only the run's changes.

`save_pretrained` rewrites every file in the installed transformers' form, which older ones cannot load. So it serves
to find the changes: the source's tokenizer and the run's are both saved, and what differs goes into the source's files.
"""

import json
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from horizon.checkpoint.config_files import patched
from horizon.checkpoint.ownership import files_in
from horizon.checkpoint.repository import Repository
from horizon.errors import HorizonError, UsageError, first_paragraph

OVERRIDING_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "chat_template.jinja")
"""Left over from another tokenizer, these would change how the new one loads."""

_CONFIG, _BACKEND, _TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_VOCABULARY_FILES = (_BACKEND, "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
_CLASS_KEYS = ("tokenizer_class", "processor_class")
_LOADING_KEYS = ("is_local", "local_files_only")
"""transformers saves these too, though they only say how a tokenizer was loaded."""


class TokenizerFiles:
    """A source's small files, by name, and what becomes of them under another tokenizer or processor."""

    def __init__(self, files: Mapping[str, bytes], *, with_images: bool, trust_remote_code: bool) -> None:
        self._files, self._with_images, self._trust_remote_code = files, with_images, trust_remote_code

    def changed_to(self, processor: Any) -> dict[str, bytes]:
        before, after, files = self._resaved, saved_files(processor), dict(self._files)
        same_vocabulary = _same(before, after, _BACKEND, "model")
        if not (same_vocabulary and all(_same(before, after, _CONFIG, key) for key in _CLASS_KEYS)):
            stale = _VOCABULARY_FILES if _BACKEND in before and not same_vocabulary else ()
            files = {
                name: content for name, content in files.items() if not (_overrides(name) or name in stale)
            } | after
            if _CONFIG in after:
                files[_CONFIG] = _dumped(_in_older_form(json.loads(after[_CONFIG])))
            return files
        for name in before.keys() - after.keys():
            files.pop(name, None)
        changed = {name for name in after if after[name] != before.get(name)}
        files |= {name: after[name] for name in changed - {_CONFIG}}
        original, old, new = (json.loads(each[_CONFIG]) for each in (self._files, before, after))
        config = patched(original, _in_older_form(old), _in_older_form(new))
        if any(name.endswith(".jinja") for name in changed | (before.keys() - after.keys())):
            # Older forms of the template would take precedence in some loaders.
            config.pop("chat_template", None)
            files.pop("chat_template.json", None)
            files |= {name: content for name, content in after.items() if name.endswith(".jinja")}
            if "chat_template" in original and [name for name in after if name.endswith(".jinja")] == [_TEMPLATE]:
                config["chat_template"] = after[_TEMPLATE].decode()
        if _BACKEND in changed:
            added = {token.pop("id"): token for token in json.loads(after[_BACKEND])["added_tokens"]}
            if "added_tokens_decoder" in config:
                config["added_tokens_decoder"] = {str(number): token for number, token in added.items()}
            if "added_tokens.json" in files:
                files["added_tokens.json"] = _dumped({token["content"]: number for number, token in added.items()})
        if config != original:
            files[_CONFIG] = _dumped(config)
        if "special_tokens_map.json" in files:
            tokens = json.loads(files["special_tokens_map.json"])
            if (wanted := patched(tokens, _special_tokens(old), _special_tokens(new))) != tokens:
                files["special_tokens_map.json"] = _dumped(wanted)
        return files

    @cached_property
    def _resaved(self) -> dict[str, bytes]:
        """The source's tokenizer as `save_pretrained` writes it. Its own folder may have been replaced since."""
        if _CONFIG not in self._files:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            write_all(Path(folder), self._files)
            try:
                return saved_files(Repository(folder, None, self._trust_remote_code).read_processor(self._with_images))
            except UsageError:
                return {}  # The run was given a tokenizer in place of one that does not load.


def with_tokenizer_of(files: Mapping[str, bytes], other: Mapping[str, bytes]) -> dict[str, bytes]:
    """A model's small files, with the tokenizer and any processor from the `other` files."""
    replaced = (*_VOCABULARY_FILES, _CONFIG)
    kept = {name: content for name, content in files.items() if not (_overrides(name) or name in replaced)}
    return kept | {name: content for name, content in other.items() if name != "config.json"}


def has_vocabulary(files: Mapping[str, bytes]) -> bool:
    return any(name in _VOCABULARY_FILES or name.endswith((".model", ".tiktoken", ".spm")) for name in files)


def write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def saved_files(processor: Any) -> dict[str, bytes]:
    """What its `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            processor.save_pretrained(folder)
        except Exception as error:  # The tokenizers library reports a full disk with a plain Exception.
            raise HorizonError(f"could not save the tokenizer in {folder}: {first_paragraph(error)}") from error
        return {name: Path(folder, name).read_bytes() for name in files_in(Path(folder))}


def _same(before: Mapping[str, bytes], after: Mapping[str, bytes], name: str, key: str) -> bool:
    """Whether both have the JSON file `name`, and agree on its `key`."""
    if name not in before or name not in after:
        return False
    return before[name] == after[name] or json.loads(before[name]).get(key) == json.loads(after[name]).get(key)


def _in_older_form(config: dict[str, Any]) -> dict[str, Any]:
    """tokenizer_config.json with the names that both transformers 4 and 5 read."""
    config = {key: value for key, value in config.items() if key not in _LOADING_KEYS}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return config


def _special_tokens(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in _in_older_form(config).items()
        if key == "additional_special_tokens" or (key.endswith("_token") and isinstance(value, str | dict))
    }


def _overrides(name: str) -> bool:
    return name in OVERRIDING_FILES or name.endswith(".jinja")


def _dumped(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
