"""LLaMA-Factory's dataset_info.json, which gives data sets names and describes their columns."""

import json
from pathlib import Path
from typing import Any

from horizon.config import DatasetSpec
from horizon.data.row import brief, first_line
from horizon.errors import UsageError

CATALOG = "dataset_info.json"

_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
    "kto_tag": "label",
    **{name: name for name in ("history", "system", "tools", "images", "chosen", "rejected")},
}
_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}
_KEYS = {"file_name", "hf_hub_url", "subset", "split", "folder", "num_samples", "formatting", "columns", "tags"}
_KEYS |= {"ranking"}
# Other hosts of the same rows, and a checksum that LLaMA-Factory itself no longer reads.
_WITHOUT_EFFECT = {"ms_hub_url", "om_hub_url", "file_sha1"}


def look_up(spec: DatasetSpec, dataset_dir: str) -> tuple[DatasetSpec, dict[str, str]] | None:
    """The data set that the catalog lists under `spec.path`, and its own words for message keys and roles."""
    path = Path(dataset_dir).expanduser() / CATALOG
    if not path.is_file():
        return None
    try:
        catalog = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {first_line(error)}. Mend the file.") from None
    if not isinstance(catalog, dict) or spec.path not in catalog:
        return None
    where = f"{path}, entry {brief(spec.path)}"
    entry = _check_keys(catalog[spec.path], _KEYS | _WITHOUT_EFFECT, where)
    columns = {_COLUMNS[key]: name for key, name in _check_keys(entry.get("columns", {}), set(_COLUMNS), where).items()}
    tags = {_TAGS[key]: str(name) for key, name in _check_keys(entry.get("tags", {}), set(_TAGS), where).items()}
    if "hf_hub_url" not in entry and "file_name" not in entry:
        raise UsageError(f"{where}: it has no file_name or hf_hub_url. Add one.")
    shape = entry.get("formatting", "alpaca")
    if entry.get("ranking"):
        if "input" in columns:
            raise UsageError(f"{where}: a query column is not supported with ranking. Join it to the prompt.")
        shape, columns["prompt"] = None, columns.pop("conversations", None) or columns.pop("instruction", "instruction")
    elif shape == "alpaca" and set(columns) == {"instruction"}:
        # A corpus for pre-training is listed in the same way, so the rows must decide.
        shape, columns["text"] = None, columns["instruction"]
    listed = {
        "path": entry.get("hf_hub_url") or str(path.parent / str(entry["file_name"])),
        "name": entry.get("subset"),
        "split": entry.get("split"),
        "data_files": f"{entry['folder']}/**" if "folder" in entry else None,
        "format": "sharegpt" if shape == "openai" else shape,
        "max_rows": entry.get("num_samples"),
    }
    given = {key: value for key, value in dict(spec).items() if value is not None and key != "path"}
    try:
        return DatasetSpec(**listed | given | {"columns": columns | spec.columns}), tags
    except ValueError as error:
        raise UsageError(f"{where}: {' '.join(str(error).split())[:300]}") from None


def _check_keys(entry: Any, keys: set[str], where: str) -> dict[str, Any]:
    """The entry without its empty values. An unknown key is refused."""
    if not isinstance(entry, dict):
        raise UsageError(f"{where}: {brief(entry)} is not an object. Mend the entry.")
    entry = {key: value for key, value in entry.items() if value}
    if unknown := sorted(set(entry) - keys):
        raise UsageError(f"{where}: {brief(unknown[0])} is not supported. Remove it, or use another data set.")
    return entry
