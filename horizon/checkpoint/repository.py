"""A model's files, in a folder or on the Hub. Weights are fetched only when they are asked for."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub import errors as hub_errors
from transformers import CONFIG_MAPPING, AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig
from transformers.utils import has_file

from horizon.checkpoint.quantised import (
    QuantisedForm,
    QuantisedRelease,
    QuantisedWeight,
    dequantised_json,
    readable_form,
    remove_quantisation,
)
from horizon.config.versions import missing_extra
from horizon.errors import HorizonError, UsageError, first_paragraph
from horizon.model.quantised_base import Packings
from horizon.model.saved_adapter import ADAPTER_CONFIG
from horizon.store.files import DamagedFileError, TensorFile, TensorReader, in_parallel
from horizon.store.torch_file import TorchFile

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_TORCH_WEIGHTS, _TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_COPY_AGAIN = "download or copy the model again"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
AUXILIARY_PATTERNS = (
    *("config.json", "generation_config.json", "LICENSE*", "NOTICE*"),
    *(*TOKENIZER_FILES, "special_tokens_map.json", "added_tokens.json", "vocab.txt", "merges.txt"),
    *("*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm"),
    *(*_PROCESSOR_FILES, "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


class _NoAnswerError(HorizonError):
    """The Hub did not say whether a model has a file."""


class Repository:
    """A model's folder, or its repository on the Hub, which is pinned to the commit that the config came from."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        self.name = name
        self._trust_remote_code = trust_remote_code
        self._revision = revision
        self.folder = Path(name).expanduser()
        self.on_hub = not (name and self.folder.is_dir())
        if self.on_hub:
            self.folder = self._find_on_hub()
            self._revision = self.folder.name
        elif not (self.folder / "config.json").is_file():
            fix = "give the folder of a whole Hugging Face model"
            if (self.folder / ADAPTER_CONFIG).is_file():
                fix = "it is an adapter, so give its base as the model and this folder as adapter_name_or_path"
            raise UsageError(f"the folder {name!r} has no config.json: {fix}")

    def _find_on_hub(self) -> Path:
        subject = f"the model {self.name!r}"
        if self.folder.is_file():
            raise UsageError(f"{subject} is a file: give the folder that holds config.json and the weights")
        try:
            return Path(hf_hub_download(self.name, "config.json", revision=self._revision)).parent
        except hub_errors.HFValidationError:
            cause = "is neither a folder nor a valid Hub id: check the path"
        except hub_errors.GatedRepoError:
            cause = "is gated: accept its terms on the Hub and run `hf auth login`"
        except hub_errors.RevisionNotFoundError:
            cause = f"has no revision {self._revision!r}: check model_revision"
        except hub_errors.RepositoryNotFoundError:
            cause = "is neither a folder nor on the Hub: check the name, or run `hf auth login` if it is private"
        except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):
            cause = "is not a folder, is not cached and could not be fetched: check the name and the connection"
        except hub_errors.EntryNotFoundError:
            cause = "has no config.json on the Hub: check that the name is a whole transformers model's"
        raise UsageError(f"{subject} {cause}")

    def _fetch(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be, or None if the model has no such file."""
        path = self.folder / name
        if self.on_hub and not path.is_file():
            # The Hub's cache also records which files a commit lacks, which saves a request.
            if try_to_load_from_cache(self.name, name, revision=self._revision) is not None:
                return None
            try:
                hf_hub_download(self.name, name, revision=self._revision)
            except hub_errors.LocalEntryNotFoundError as error:
                # A mirror's 404 lacks the header by which the client knows a missing file.
                if (
                    isinstance(cause := error.__cause__, hub_errors.HfHubHTTPError)
                    and cause.response.status_code == 404
                ):
                    return None
                # The Hub gave no answer, so the file may well exist.
                if not constants.HF_HUB_OFFLINE:
                    raise _NoAnswerError(
                        f"the Hub did not answer when asked for {name} of {self.name!r}: try again, "
                        f"or set HF_HUB_OFFLINE=1 to use only the files that are cached"
                    ) from error
                if name == "generation_config.json":
                    logger.warning("%r has no cached %s, so exports get default settings.", self.name, name)
                return None
            except hub_errors.EntryNotFoundError:
                return None
            except OSError as error:
                raise HorizonError(f"could not fetch {name} of {self.name!r}: {first_paragraph(error)}") from error
        return path if path.is_file() else None

    def _has_any(self, names: tuple[str, ...]) -> bool:
        """The Hub is asked only if none of the files is here."""
        return any((self.folder / name).is_file() for name in names) or any(map(self._fetch, names))

    def _from_pretrained(self, auto_class: Any) -> Any:
        location = self.name if self.on_hub else str(self.folder)
        return auto_class.from_pretrained(location, revision=self._revision, trust_remote_code=self._trust_remote_code)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{name} of {self.name!r} cannot be read ({error}): restore the file") from error
        if not isinstance(content, dict):
            raise UsageError(f"{name} of {self.name!r} is not a JSON object: restore the file")
        return content

    @cached_property
    def quantised_form(self) -> QuantisedForm | None:
        """Set for a quantised release that Horizon reads. Its config and weights are then given as a bf16 model's."""
        return readable_form(self._read_json("config.json"))

    def read_config(self) -> PreTrainedConfig:
        settings = self._read_json("config.json")
        model_type = str(settings.get("model_type"))
        if model_type not in CONFIG_MAPPING:
            if "auto_map" not in settings:
                raise UsageError(
                    f"transformers does not know the model type {model_type!r} of {self.name!r}: upgrade it"
                )
            if not self._trust_remote_code:
                raise UsageError(f"{self.name!r} runs its own code: read that code, then set trust_remote_code: true")
        try:
            config = self._from_pretrained(AutoConfig)
        except Exception as error:  # Config classes validate with exception types of their own.
            raise UsageError(f"config.json of {self.name!r} is not valid: {first_paragraph(error)}") from error
        if self.quantised_form:
            remove_quantisation(config)
        return config

    def read_processor(self, with_images: bool) -> Any:
        if not self._has_any(TOKENIZER_FILES):
            return None
        with_images = with_images and self._has_any(_PROCESSOR_FILES)
        try:
            if with_images:
                try:
                    return self._from_pretrained(AutoProcessor)
                except ImportError as error:
                    logger.warning("Only text can be used, as the processor cannot be loaded: %s", missing_extra(error))
            return self._from_pretrained(AutoTokenizer)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UsageError(f"the tokenizer of {self.name!r} cannot be loaded: {first_paragraph(error)}") from error

    def check_weights(self) -> None:
        """Refuse a model with no weights. Those on this machine are opened, so their headers are checked too."""
        _ = self._weights_or_index
        if not self.on_hub:
            _ = self.weights, self.auxiliary_files  # Reading these checks them.

    @cached_property
    def weights(self) -> dict[str, TensorReader]:
        """The open file of each tensor. Holding them open lets an export replace the files that it copies from."""
        return self.weights_for(torch.bfloat16)

    def weights_for(self, dtype: torch.dtype) -> dict[str, TensorReader]:
        """As `weights`, with any quantised ones dequantised to `dtype`. The others stay as they are saved."""
        return self._release.dequantised(dtype) if self._release else self._saved_weights

    @property
    def packable(self) -> dict[str, QuantisedWeight]:
        """The quantised weights that a store can hold as they are, by their names in `weights`."""
        return self._release.packable() if self._release else {}

    def usual_packings(self) -> Packings | None:
        """For a plan, without reading the weights."""
        return self.quantised_form.usual if self.quantised_form else None

    @cached_property
    def _weights_or_index(self) -> str:
        """The name of the one weight file, or of the shards' index. No weights are downloaded to find it."""
        for single, index in ((WEIGHTS, INDEX), (_TORCH_WEIGHTS, _TORCH_INDEX)):
            if (self.folder / single).is_file():
                return single
            if self._fetch(index):
                return index
            # has_file downloads nothing, but also says no when the Hub does not answer. _fetch tells the two apart.
            if (self.on_hub and has_file(self.name, single, revision=self._revision)) or self._fetch(single):
                return single
        raise UsageError(
            f"{self.name!r} has no {WEIGHTS}, {_TORCH_WEIGHTS} or index of either: convert its weights with "
            f"from_pretrained and save_pretrained, or pass the loaded model to Trainer"
        )

    @cached_property
    def _saved_weights(self) -> dict[str, TensorReader]:
        names = [self._weights_or_index]
        if (index := names[0]).endswith(".json"):
            weight_map = self._read_json(index).get("weight_map")
            if not isinstance(weight_map, dict):
                raise UsageError(f"{index} of {self.name!r} has no weight_map: restore the file")
            names = sorted(set(map(str, weight_map.values())))
        return {name: file for file in in_parallel(self._open, names, threads=4) for name in file.tensors}

    @cached_property
    def _release(self) -> QuantisedRelease | None:
        # Some releases that are whole, such as those with scales for each head, look the same as damaged ones.
        with self._naming_damage(f"{_COPY_AGAIN}. If it is whole, Horizon needs its unquantised release"):
            return QuantisedRelease(self.quantised_form, self._saved_weights) if self.quantised_form else None

    def _open(self, name: str) -> TensorReader:
        path = self._fetch(name)
        if path is None:
            raise UsageError(f"{self.name!r} lacks the weight file {name!r}: {_COPY_AGAIN}")
        with self._naming_damage():
            return TorchFile(path) if self._weights_or_index.startswith(_TORCH_WEIGHTS) else TensorFile(path)

    @contextmanager
    def _naming_damage(self, fix: str = _COPY_AGAIN) -> Iterator[None]:
        try:
            yield
        except (DamagedFileError, OSError) as error:
            raise UsageError(f"in {self.name!r}, {error}: {fix}") from error

    @cached_property
    def auxiliary_files(self) -> dict[str, bytes]:
        """The config, tokenizer and processor files, by name. Of a Hub model, only those that have been downloaded."""
        settings = self._read_json("config.json")
        self._fetch("generation_config.json")
        for name in _PROCESSOR_FILES if "vision_config" in settings else ():
            try:
                self._fetch(name)
            except _NoAnswerError:
                # Few models have all of these, so a whole download also lacks some.
                if not any((self.folder / each).is_file() for each in _PROCESSOR_FILES):
                    raise
                logger.warning(
                    "The Hub did not answer, so exports get only the cached processor files of %r.", self.name
                )
                break
        files = self.files_at_hand()
        if self.quantised_form:
            files["config.json"] = json.dumps(dequantised_json(settings), indent=2).encode() + b"\n"
        return files

    def files_at_hand(self) -> dict[str, bytes]:
        """Those of `auxiliary_files` that are on this machine now."""
        patterns = (*AUXILIARY_PATTERNS, *(["*.py"] if self._trust_remote_code else []))
        paths = [path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()]
        if self.folder / "generation_config.json" in paths:
            self._read_json("generation_config.json")  # Refuse a broken file now, not when the export edits it.
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}
