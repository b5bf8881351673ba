"""Keeps a chat template that a recipe spells out in a file, which is the form that a run reads."""

import hashlib
import os
import tempfile
from pathlib import Path

from horizon.errors import UsageError


def store_chat_template(source: str) -> str:
    """The path of a file that holds `source`. It is named by its content, so runs and ranks can share it."""
    content = source.encode(errors="replace")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "horizon" / "chat-templates"
    path = folder / f"{hashlib.sha256(content).hexdigest()[:32]}.jinja"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot keep chat_template in {folder}: {error.strerror}. Save it in a file, and set chat_template_path."
        ) from None
    return str(path)
