"""The model that a run starts from. It fills the store, and exports keep its tensor names, dtypes and other files."""

import copy
import json
import os
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from horizon.checkpoint.checks import check_config, check_mappings, check_model
from horizon.checkpoint.conversion import TensorMapping, default_file_tensors, find_mappings, store_names
from horizon.checkpoint.export import ADAPTER_WEIGHTS, OVERRIDING_FILES, ExportReader, replacing, write_weights
from horizon.checkpoint.fingerprint import checksum_of_model, fingerprint
from horizon.checkpoint.initialize import initialize
from horizon.checkpoint.load import load_files, load_model
from horizon.checkpoint.repository import Repository
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError, first_paragraph
from horizon.model.adapters import Adapters
from horizon.model.skeleton import build_skeleton, is_vision_language
from horizon.store import Layout, Store
from horizon.store.files import DamagedFileError, ExportRecord, TensorFile, flat_slices, write_files


class _FileForm(NamedTuple):
    """How the model is kept in files: a skeleton, and the mappings between its tensors and the files'."""

    skeleton: PreTrainedModel
    mappings: list[TensorMapping]


class _GivenModel:
    """A `PreTrainedModel` that the user passed in, and what exports still need of it after `release`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.dtype = model.dtype
        self.generation_config = copy.deepcopy(getattr(model, "generation_config", None))
        self.tensors: dict[str, torch.Tensor] = model.state_dict()
        """After `release`, only copies of the frozen tensors that the store holds rounded."""
        self._owned, self._weak = model, weakref.ref(model)
        self._checksum = ""

    def get(self) -> PreTrainedModel:
        """The model as it was passed in. After `release`, only while its user keeps it alive and unchanged."""
        model = self._weak()
        if self._owned is None and (model is None or checksum_of_model(model) != self._checksum):
            raise UsageError(
                f"starting again needs the model that was passed in, which has been "
                f"{'freed' if model is None else 'changed'} since: make a new Trainer"
            )
        return model

    def release(self, layout: Layout) -> None:
        if self._owned is None:
            return
        self.tensors = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self.tensors.items()
            if (entry := layout.entries.get(name)) and not entry.spec.trainable and _rounds(tensor, entry.spec.dtype)
        }
        self._checksum, self._owned = checksum_of_model(self._owned), None


class Source:
    """The model that a run starts from: a Hub id, a folder, a model in memory or a config.

    Constructing it reads no weights. The properties that download or read files are cached on first use.
    """

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedModel | PreTrainedConfig,
        args: TrainingArguments,
        processing_class: Any = None,
    ) -> None:
        self._args = args
        self._given_processor = processing_class
        self._processor_as_loaded: object = None
        self._model: _GivenModel | None = None
        self._repository: Repository | None = None
        self._file_forms: dict[torch.dtype, _FileForm] = {}
        self.frozen: frozenset[str] = frozenset()
        """The parameters of a model in memory that need no gradient."""
        if isinstance(model, str | os.PathLike):
            self._repository = Repository(os.fspath(model), args.model_revision, args.trust_remote_code)
            self.config = self._repository.read_config()
        elif isinstance(model, PreTrainedConfig):
            self.config = copy.deepcopy(model)
        elif isinstance(model, PreTrainedModel):
            self._model, self.config = _GivenModel(model), copy.deepcopy(model.config)
            parameters = model.named_parameters(remove_duplicate=False)
            self.frozen = frozenset(name for name, parameter in parameters if not parameter.requires_grad)
        else:
            raise UsageError(
                f"model is a {type(model).__name__}: pass a Hub id, a folder, a PreTrainedModel or a config"
            )
        self._has_weights = not isinstance(model, PreTrainedConfig)
        check_config(self.config)
        if self._repository is not None:
            self._repository.check_weights()
        elif isinstance(model, PreTrainedModel) and any(parameter.is_meta for parameter in model.parameters()):
            raise UsageError("the model has parameters on the meta device: pass its folder, its Hub id or its config")

    @property
    def folder(self) -> Path | None:
        """Where the weights lie, if they come from files."""
        return None if self._repository is None else self._repository.folder

    @cached_property
    def processor(self) -> Any:
        """The tokenizer or the processor, or None. A model in memory uses that of the place it was loaded from."""
        if self._given_processor is not None:
            return self._given_processor
        repository = self._repository or Repository.of_config(self.config, self._args.trust_remote_code)
        processor = None if repository is None else repository.read_processor(is_vision_language(self.config))
        self._processor_as_loaded = _tokenizer_settings(processor)
        return processor

    def load(self, store: Store, device: torch.device | str) -> None:
        """Fill the store's weights. `device` is where random weights are drawn."""
        # This also refuses a model that could not be exported, before any training is spent on it.
        skeleton, mappings = self._file_form(store.layout)
        if self._repository is not None:
            try:
                load_files(store, skeleton, mappings, self._repository.weights)
            except (DamagedFileError, OSError) as error:
                raise HorizonError(f"could not read the weights of {self._repository.name!r}: {error}") from error
        elif self._model is not None:
            load_model(store, skeleton, self._model.get())
        else:
            initialize(store, lambda: self._build(torch.float32), self._args.seed, torch.device(device))

    def release_model(self, layout: Layout) -> None:
        """Stop keeping a given `PreTrainedModel` alive. Call it once the store is filled; other sources ignore it.

        Exports and the fingerprint then no longer depend on the model. A further `load` does: see `check_loadable`.
        """
        if self._model is not None:
            _ = self.fingerprint  # Caches it, and the file form with it, while the model can still be read.
            self._model.release(layout)

    def check_loadable(self) -> None:
        """Raise `UsageError` if a released model has been freed or changed. Call it before discarding a store."""
        if self._model is not None:
            self._model.get()

    def export(
        self,
        store: Store,
        folder: str | os.PathLike,
        stop_token_ids: Iterable[int] = (),
        merged: Adapters | None = None,
    ) -> ExportRecord:
        """Write the store's weights, with any `merged` adapters, as a Hugging Face model in the source's form."""
        skeleton, mappings = self._file_form(store.layout)
        weights = ExportReader(store, store_names(skeleton), *self._originals(), merged.merged(store) if merged else {})
        with replacing(Path(folder)) as staging:
            self._write_config_and_processor(staging, skeleton)
            self._write_generation_config(staging / "generation_config.json", stop_token_ids)
            return write_weights(staging, mappings, weights)

    def export_adapters(self, store: Store, folder: Path, adapters: Adapters) -> ExportRecord:
        """Write the adapters alone, as peft does, with the tokenizer."""
        base = self._repository.name if self._repository is not None else self.config.name_or_path or None
        with replacing(folder) as staging:
            self._write_config_and_processor(staging, self._file_form(store.layout).skeleton)
            for name in ("config.json", "generation_config.json"):
                (staging / name).unlink(missing_ok=True)
            adapters.write_config(staging, base, self._args.model_revision)
            checksums = write_files(staging, {ADAPTER_WEIGHTS: adapters.groups(store)}, threads=1)
        return ExportRecord(checksums, {}, self.reloaded(store.layout, adapters))

    def reloaded(self, layout: Layout, adapters: Adapters) -> frozenset[str]:
        """The frozen weights, which a LoRA checkpoint leaves out and a resumed run loads from the source again.

        A config has none: its random weights would differ on another device, so the checkpoint must hold them.
        """
        return frozenset(layout.entries.keys() - adapters.names if self._has_weights else ())

    def export_bytes(self, layout: Layout) -> int:
        """The size of an export's weights. This also checks the source's headers against the model."""
        return sum(mapping.size_bytes for mapping in self._file_form(layout).mappings)

    def verbatim_bytes(self, layout: Layout) -> int:
        """How much of the store's weights an export holds bit for bit, which a checkpoint need not write again."""
        skeleton, mappings = self._file_form(layout)
        names = store_names(skeleton)
        verbatim = {mapping.verbatim_name(layout, names): mapping for mapping in mappings}
        return sum(mapping.size_bytes for name, mapping in verbatim.items() if name)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the model. A checkpoint resumes only with a source that has the same one."""
        return fingerprint(self.config, self._file_form_in(torch.float32).mappings, *self._originals())

    def _originals(self) -> tuple[dict[str, TensorFile], dict[str, torch.Tensor]]:
        """The source's own tensors by name: in files, and in memory. At most one of the two is filled."""
        return self._repository.weights if self._repository else {}, self._model.tensors if self._model else {}

    def _build(self, dtype: torch.dtype) -> PreTrainedModel:
        return build_skeleton(self.config, dtype, trust_remote_code=self._args.trust_remote_code)

    def _file_form(self, layout: Layout) -> _FileForm:
        if self._has_weights:
            return self._file_form_in(torch.float32)  # The dtypes then come from the weights, not the skeleton.
        in_bf16 = any(entry.spec.dtype == torch.bfloat16 for entry in layout.entries.values())
        return self._file_form_in(self.config.dtype or (torch.bfloat16 if in_bf16 else torch.float32))

    def _file_form_in(self, dtype: torch.dtype) -> _FileForm:
        if dtype not in self._file_forms:
            with torch.random.fork_rng(devices=[]):
                skeleton = self._build(dtype)
            if (model := self._model and self._model.get()) is not None:
                check_model(skeleton, model)
            in_files = [file.tensors[name] for name, file in self._originals()[0].items()]
            mappings = find_mappings(skeleton, in_files if self._repository else default_file_tensors(skeleton, model))
            check_mappings(skeleton, mappings)
            self._file_forms[dtype] = _FileForm(skeleton, mappings)
        return self._file_forms[dtype]

    def _write_config_and_processor(self, folder: Path, skeleton: PreTrainedModel) -> None:
        """Copy the source's files where possible. A tokenizer that the run changed or was given is saved anew."""
        processor = self.processor
        unchanged = self._repository is not None and _tokenizer_settings(processor) == self._processor_as_loaded
        if self._repository is not None:
            for name, content in self._repository.auxiliary_files.items():
                if unchanged or name not in OVERRIDING_FILES:
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(content)
        else:
            config = copy.deepcopy(self.config)
            config.dtype = skeleton.config.dtype if self._model is None else self._model.dtype
            config.architectures = [type(skeleton).__name__]
            if skeleton.is_remote_code():
                custom_object_save(skeleton, folder, config=config)
            config.save_pretrained(folder)
        if processor is not None and not unchanged:
            try:
                processor.save_pretrained(folder)
            except Exception as error:  # The tokenizers library reports a full disk with a plain Exception.
                raise HorizonError(
                    f"could not save the tokenizer in {folder.parent}: {first_paragraph(error)}"
                ) from error

    def _write_generation_config(self, path: Path, stop_token_ids: Iterable[int]) -> None:
        defaults = GenerationConfig.from_model_config(self.config)
        if not path.exists():
            # Not save_pretrained, which validates the settings: those of some published models fail its checks.
            settings = getattr(self._model, "generation_config", None) or defaults
            settings.to_json_file(path, use_diff=True, keys_to_pop=["compile_config"])
        content = json.loads(path.read_bytes())
        listed = content.get("eos_token_id", defaults.eos_token_id)
        known = [] if listed is None else [listed] if isinstance(listed, int) else listed
        added = [token for token in dict.fromkeys(map(int, stop_token_ids)) if token not in known]
        if added:
            path.write_text(json.dumps(content | {"eos_token_id": known + added}, indent=2) + "\n")


def _rounds(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` loses any of the values. bf16 loses none of an fp32 model that was loaded from bf16 files."""
    return dtype != tensor.dtype and not all(part.to(dtype).to(part.dtype).equal(part) for part in flat_slices(tensor))


def _tokenizer_settings(processor: Any) -> object:
    """A snapshot of what a run may change in a tokenizer or a processor."""
    if processor is None:
        return None
    tokenizer = getattr(processor, "tokenizer", processor)
    return copy.deepcopy(
        (processor.chat_template, tokenizer.chat_template, tokenizer.special_tokens_map, len(tokenizer))
    )
