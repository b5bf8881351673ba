"""Uploading a saved model to the Hugging Face Hub."""

import glob
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData

from horizon.checkpoint.ownership import model_files
from horizon.checkpoint.repository import INDEX
from horizon.errors import HorizonError, first_paragraph
from horizon.model.saved_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS

logger = logging.getLogger(__name__)

MODEL_CARD = "README.md"
_EARLIER_WEIGHTS = ["model*.safetensors", INDEX, ADAPTER_WEIGHTS, ADAPTER_CONFIG]
"""Left beside the new model, these could be loaded in its place."""


def write_model_card(folder: Path, base: str, name: str | None, datasets: Any, tags: Any) -> None:
    """A README that is already there is the user's, or may have been edited by them."""
    # A folder's path means nothing on the Hub, which refuses it in these fields.
    hub_ids = [each for each in _listed(datasets) if not Path(each).exists()]
    from_hub = bool(base) and not Path(base).exists()
    data = ModelCardData(
        base_model=base if from_hub else None, datasets=hub_ids or None, tags=["horizon", *_listed(tags)]
    )
    origin = f"A fine-tuned version of {base}" if from_hub else "A fine-tuned model"
    text = f"---\n{data.to_yaml()}\n---\n\n# {name or folder.resolve().name}\n\n{origin}, trained with Horizon.\n"
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), (folder / MODEL_CARD).open("x", encoding="utf-8") as file:
        file.write(text)


def _listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def repository_name(folder: Path, settings: Mapping[str, Any]) -> str:
    return settings.get("hub_model_id") or folder.resolve().name


def upload(folder: Path, settings: Mapping[str, Any], commit_message: str | None, *, blocking: bool) -> Any:
    """Only the model and its card. Checkpoints, data and whatever else is in the folder stay private."""
    api, name = HfApi(token=settings.get("hub_token")), repository_name(folder, settings)
    revision = settings.get("hub_revision")
    try:
        repository = api.create_repo(name, private=settings.get("hub_private_repo"), exist_ok=True).repo_id
        if revision:
            api.create_branch(repository, branch=revision, exist_ok=True)
        logger.info("Uploading the model to %s.", repository)
        upload_folder: Callable[..., Any] = api.upload_folder
        return upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=revision,
            commit_message=commit_message,
            allow_patterns=[glob.escape(name) for name in (*model_files(folder), MODEL_CARD)],
            delete_patterns=_EARLIER_WEIGHTS,
            run_as_future=not blocking,
        )
    except Exception as error:  # The Hub's client passes on the errors of its HTTP library, which differs by release.
        raise HorizonError(
            f"The model is saved in {folder}, but could not be uploaded to {name} ({first_paragraph(error)}): "
            "check hub_model_id and `hf auth login`, and push again"
        ) from error
