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
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from horizon.checkpoint.checks import check_config, check_mappings, check_model
from horizon.checkpoint.config_files import write_config, write_generation_config
from horizon.checkpoint.conversion import TensorMapping, default_file_tensors, find_mappings, store_names
from horizon.checkpoint.export import ExportReader, replacing, write_weights
from horizon.checkpoint.fingerprint import checksum_of_model, fingerprint
from horizon.checkpoint.initialize import initialize
from horizon.checkpoint.load import load_files, load_model
from horizon.checkpoint.origin import find_origins, read_common_processor
from horizon.checkpoint.ownership import ADAPTER_WEIGHTS
from horizon.checkpoint.repository import Repository
from horizon.checkpoint.tokenizer_files import TokenizerFiles, write_all
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.model.adapters import Adapters, embedding_groups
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

    @property
    def alive(self) -> bool:
        return self._weak() is not None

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
        processor = read_common_processor(self._origins, is_vision_language(self.config))
        self._processor_as_loaded = _tokenizer_settings(processor)
        return processor

    @property
    def user_holds_model(self) -> bool:
        """Whether the source is a `PreTrainedModel` that is still in memory."""
        return self._model is not None and self._model.alive

    @property
    def is_random(self) -> bool:
        """Whether the source is a config, whose weights are drawn from the seed."""
        return not self._has_weights

    @property
    def file_names(self) -> set[str]:
        """Of the config, tokenizer and processor files."""
        return set(self._small_files)

    def read_small_files(self) -> None:
        """Read now what exports will copy. After training, the Hub may not answer or the folder be gone."""
        _ = self._small_files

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
            self.write_small_files(staging, store.layout, stop_token_ids)
            return write_weights(staging, mappings, weights)

    def export_adapters(
        self, store: Store, folder: Path, adapters: Adapters, stop_token_ids: Iterable[int] = ()
    ) -> ExportRecord:
        """Write the adapters as peft does, with the tokenizer, and with the embeddings if the base lacks some."""
        groups = adapters.groups(store)
        if self._resized:
            skeleton = self._file_form(store.layout).skeleton
            groups += embedding_groups(skeleton, store_names(skeleton), store)
        with replacing(folder) as staging:
            self.write_small_files(staging, store.layout, stop_token_ids, adapters)
            checksums = write_files(staging, {ADAPTER_WEIGHTS: groups}, threads=1)
        return ExportRecord(checksums, {}, self.reloaded(store.layout, adapters))

    def write_small_files(
        self, folder: Path, layout: Layout, stop_token_ids: Iterable[int], adapters: Adapters | None = None
    ) -> None:
        """All of an export but its weights: of the whole model, or else of the `adapters`."""
        processor, files = self.processor, self._small_files
        if processor is not None and _tokenizer_settings(processor) != self._processor_as_loaded:
            files = self._tokenizer_files.changed_to(processor)
        write_all(folder, files)
        generation = folder / "generation_config.json"
        if self._repository is None:
            self._write_config(folder, self._file_form(layout).skeleton)
            generation.unlink(missing_ok=True)
        settings = self._model.generation_config if self._model else None
        adds_stop_tokens = write_generation_config(generation, self.config, settings, stop_token_ids)
        if adapters:
            (folder / "config.json").unlink()
            if not adds_stop_tokens:
                generation.unlink()
            base = self._repository.name if self._repository is not None else self.config.name_or_path or None
            adapters.write_config(folder, base, self._args.model_revision)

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

    @cached_property
    def _origins(self) -> list[Repository]:
        if self._repository is not None:
            return [self._repository]
        return find_origins(self.config, self._args, with_weights=self._has_weights)

    @cached_property
    def _small_files(self) -> dict[str, bytes]:
        """The config, tokenizer and processor files of the source, or of the place that it was loaded from."""
        _ = self.processor  # Loading it downloads its files.
        if self._repository is not None:
            return self._repository.auxiliary_files
        return self._origins[0].files_at_hand() if self._origins else {}

    @cached_property
    def _tokenizer_files(self) -> TokenizerFiles:
        with_images, trusted = is_vision_language(self.config), self._args.trust_remote_code
        return TokenizerFiles(self._small_files, with_images=with_images, trust_remote_code=trusted)

    @cached_property
    def _resized(self) -> bool:
        """Whether a model in memory has another vocabulary size than the base that peft would load for it."""
        if self._model is None or "config.json" not in self._small_files:
            return False
        original, text = json.loads(self._small_files["config.json"]), self.config.get_text_config()
        # A config.json may leave out a size that is the default.
        default = getattr(type(text), "vocab_size", None)
        return (original.get("text_config") or original).get("vocab_size", default) != text.vocab_size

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

    def _write_config(self, folder: Path, skeleton: PreTrainedModel) -> None:
        config = copy.deepcopy(self.config)
        config.dtype = skeleton.config.dtype if self._model is None else self._model.dtype
        config.architectures = [type(skeleton).__name__]
        if skeleton.is_remote_code():
            custom_object_save(skeleton, folder, config=config)
        write_config(folder, config, self._small_files.get("config.json"))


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
