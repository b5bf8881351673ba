"""A LoRA adapter in peft's files, in a folder or on the Hub: its settings and its tensors."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from horizon.config import TrainingArguments
from horizon.errors import UsageError, first_paragraph
from horizon.store.files import DamagedFileError, TensorFile, TensorReader, bytes_of
from horizon.store.torch_file import TorchFile

PREFIX = "base_model.model."
"""What peft's files put before a tensor's name in the model."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ON_4_BITS = {"horizon_load_in_4bit": "true"}
"""In the weight file's metadata, since peft warns of a key in its config that it does not know."""
_TORCH_WEIGHTS = "adapter_model.bin"
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm")
_COMPUTED = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("modules_to_save", "ensure_weight_tying"),
)
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
)
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # The other ways, such as PiSSA, also change the base.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
_FEATURES = {"use_dora": "DoRA", "alora_invocation_tokens": "activated LoRA", "use_qalora": "QA-LoRA"}
_COPIES = (".original_module.", ".modules_to_save.")
"""After a resize, peft also saves these parts of the wrapper around a saved embedding. Loading does not need them."""


class SavedAdapter:
    """An adapter that Horizon or peft saved. Constructing it refuses one that Horizon would not compute as peft does.

    Its weight file stays open, so an export may replace it.
    """

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, _locate(name)
        self.config = self._read_config()
        self.settings = {key: self.config[key] for key in _COMPUTED if self.config.get(key) is not None}
        """The arguments of its `LoraConfig`."""
        try:
            self._file = self._open_weights()
        except (DamagedFileError, OSError) as error:
            raise UsageError(f"in the adapter {name!r}, {error}: download or copy it again") from error
        self._keys = {
            key.removeprefix(PREFIX): key for key in self._file.tensors if not any(part in key for part in _COPIES)
        }
        self.shapes = {name: self._file.tensors[key].shape for name, key in self._keys.items()}
        """By the tensors' names without `PREFIX`."""

    def slices(self, name: str) -> Iterator[torch.Tensor]:
        """A tensor as consecutive flat slices, each of which overwrites the last."""
        for part in self._file.slices(self._keys[name]):
            if not part.isfinite().all():
                raise UsageError(f"the adapter {self.name!r} has NaN or infinite values in {name}: use another one")
            yield part

    def same_values(self, name: str, other: str) -> bool:
        if self.shapes[name] != self.shapes[other]:
            return False
        return all(ours.equal(theirs) for ours, theirs in zip(self.slices(name), self.slices(other), strict=True))

    @cached_property
    def is_trained(self) -> bool:
        """Whether any B has left the zero at which it starts."""
        return any(part.any() for name in self.shapes if ".lora_B." in name for part in self.slices(name))

    @property
    def trained_in_4_bits(self) -> bool:
        """Only an adapter that Horizon saved says so."""
        return isinstance(self._file, TensorFile) and ON_4_BITS.items() <= self._file.metadata.items()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its settings and values. Checkpoints store it, so it must stay the same.

        A script that calls `get_peft_model` draws other first values in each process, and peft lists the targets in
        another order. Neither may keep it from resuming, which replaces those values.
        """
        settings = {key: sorted(value) if isinstance(value, list) else value for key, value in self.settings.items()}
        digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
        for name in sorted(self.shapes) if self.is_trained else ():
            for part in self.slices(name):
                digest.update(bytes_of(part))
        return digest.hexdigest()

    def _open_weights(self) -> TensorReader:
        if (path := self.folder / ADAPTER_WEIGHTS).exists():
            return TensorFile(path)
        if (path := self.folder / _TORCH_WEIGHTS).exists():
            return TorchFile(path)
        raise UsageError(
            f"the adapter {self.name!r} has no {ADAPTER_WEIGHTS} or {_TORCH_WEIGHTS}: download or copy it again"
        )

    def _read_config(self) -> dict[str, Any]:
        try:
            config = dict(json.loads((self.folder / ADAPTER_CONFIG).read_bytes()))
        except FileNotFoundError:
            inner = self.folder / "adapter"
            fix = f"give {inner}" if (inner / ADAPTER_CONFIG).is_file() else "give the folder of a LoRA adapter"
            raise UsageError(f"the adapter {self.name!r} has no {ADAPTER_CONFIG}: {fix}") from None
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"{ADAPTER_CONFIG} of {self.name!r} cannot be read ({error}): restore the file") from error
        # A key that is not known may be a feature of a later peft, so it counts as one unless it is off.
        for key in (*_PLAIN_VALUES, *(key for key in config if key not in (*_COMPUTED, *_WITHOUT_EFFECT))):
            value = config.get(key)
            if value not in _PLAIN_VALUES.get(key, (None, False, {}, [])):
                setting = f"{key}: {json.dumps(value)[:60]}"
                raise UsageError(
                    f"the adapter {self.name!r} uses {f'{_FEATURES[key]} ({setting})' if key in _FEATURES else setting}"
                    f", which Horizon does not compute: merge it with peft, and use the merged model"
                )
        return config


def starting_adapter(args: TrainingArguments) -> SavedAdapter | None:
    return None if args.adapter_name_or_path is None else SavedAdapter(args.adapter_name_or_path)


def _locate(name: str) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise UsageError(f"the adapter {name!r} is a file: give the folder that holds {ADAPTER_CONFIG}")
    try:
        for weights in (ADAPTER_WEIGHTS, _TORCH_WEIGHTS):
            wanted = [weights, *_SMALL_FILES]
            folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*checkpoint*/*"))
            if (folder / weights).exists():
                break
        return folder
    except HFValidationError:
        raise UsageError(f"the adapter {name!r} is neither a folder nor a valid Hub id: check the path") from None
    except Exception as error:  # The Hub's client passes on the exceptions of whichever HTTP library it uses.
        raise UsageError(
            f"the adapter {name!r} is not a folder, and could not be fetched ({first_paragraph(error)}): "
            f"check the name and the connection, or run `hf auth login` if it is private"
        ) from error
