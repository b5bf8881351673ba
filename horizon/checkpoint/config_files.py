"""An export's config.json and generation_config.json, in a form that loads wherever the source's did."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

_UNSAVED = ("transformers_version", "_name_or_path")


def patched(original: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """`original` with the changes that lead from `before` to `after`."""
    kept = {key: value for key, value in original.items() if key in after or key not in before}
    return kept | {key: value for key, value in after.items() if key not in before or before[key] != value}


def write_config(folder: Path, config: PreTrainedConfig, original: bytes | None) -> None:
    """Write a config that is in memory. `original` is the config.json that it was loaded from, if that is known.

    transformers 5 saves keys that 4 passes over, so that 4 would silently use another rope. The original is therefore
    changed as little as will do. Failing that, the older keys are added.
    """
    config.save_pretrained(folder)
    path = folder / "config.json"
    saved = json.loads(path.read_bytes())
    forms = [_with_older_keys(saved)]
    if original and (before := _as_read(config, source := json.loads(original))) and (after := _as_read(config, saved)):
        changed = {key for key in after if before.get(key) != after[key]}
        if not any(isinstance(after[key], dict) for key in changed) and "model_type" not in changed:
            dtype = {"torch_dtype": after["dtype"]} if "torch_dtype" in source and "dtype" in changed else {}
            forms.insert(0, patched(source, before, after) | dtype)
    expected = _as_read(config, saved)
    if expected and (form := next((form for form in forms if _as_read(config, form) == expected), None)):
        same = original is not None and form == json.loads(original)
        path.write_bytes(original if original and same else json.dumps(form, indent=2).encode() + b"\n")


def change_config(folder: Path, before: PreTrainedConfig, after: PreTrainedConfig) -> None:
    """Bring the folder's config.json, which holds `before`, to `after` by changing only the keys that differ."""
    path = folder / "config.json"
    if (old := before.to_dict()) == (new := after.to_dict()):
        return
    content = _changed(json.loads(path.read_bytes()), old, new)
    # A config class may keep a setting under another name than it is read by.
    read = _as_read(after, content)
    if read is None or _changed(read, old, new) == read:
        path.write_text(json.dumps(content, indent=2) + "\n")
    else:
        write_config(folder, after, None)


def _changed(content: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    content = dict(content)
    for key in (key for key in new if new[key] != old.get(key)):
        if not isinstance(new[key], dict):
            content[key] = new[key]
        elif isinstance(content.get(key), dict):
            content[key] = _changed(content[key], old[key], new[key])
        else:  # Some files have the language model's settings at the top.
            content = _changed(content, old[key], new[key])
    return content


def write_generation_config(
    path: Path, config: PreTrainedConfig, settings: GenerationConfig | None, stop_token_ids: Iterable[int]
) -> bool:
    """Add the stop tokens to the file, which is first made from `settings` if need be. Returns whether any was new."""
    defaults = GenerationConfig.from_model_config(config)
    if not path.exists():
        # Not save_pretrained, which validates the settings: those of some published models fail its checks.
        (settings or defaults).to_json_file(path, use_diff=True, keys_to_pop=["compile_config"])
    content = json.loads(path.read_bytes())
    known = as_token_ids(content.get("eos_token_id", defaults.eos_token_id))
    added = [token for token in dict.fromkeys(map(int, stop_token_ids)) if token not in known]
    if added:
        path.write_text(json.dumps(content | {"eos_token_id": known + added}, indent=2) + "\n")
    return bool(added)


def as_token_ids(listed: Any) -> list[Any]:
    """A config's `eos_token_id` is none, one id or a list of them."""
    return [] if listed is None else [listed] if isinstance(listed, int) else list(listed)


def _as_read(config: PreTrainedConfig, content: dict[str, Any]) -> dict[str, Any] | None:
    """What the installed transformers makes of a config.json, or None if it is not one of this class."""
    if content.get("model_type") != config.model_type:
        return None
    try:
        read = json.loads(type(config).from_dict(copy.deepcopy(content)).to_json_string(use_diff=False))
    except Exception:  # Config classes validate with exception types of their own.
        return None
    return {key: value for key, value in read.items() if key not in _UNSAVED}


def _with_older_keys(content: dict[str, Any]) -> dict[str, Any]:
    """The rope's settings also under the names that transformers 4 reads, in the config and in its parts."""
    content = {key: _with_older_keys(value) if isinstance(value, dict) else value for key, value in content.items()}
    rope = content.get("rope_parameters") or {}
    older = {}
    if str(content.get("model_type")).startswith("gemma3") and rope.get("sliding_attention"):
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    rope = rope.get("full_attention") or rope
    if "rope_theta" in rope:
        older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in older}
        if scaling not in ({}, {"rope_type": "default"}):
            older["rope_scaling"] = scaling
    return older | content
