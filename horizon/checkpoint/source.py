"""The model that a run starts from. It fills the store, and exports keep its tensor names, dtypes and other files."""

import copy
import itertools
import json
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from horizon.checkpoint.checks import check_mappings, check_model
from horizon.checkpoint.config_files import change_config, write_config, write_generation_config
from horizon.checkpoint.conversion import default_file_tensors, find_mappings, store_names
from horizon.checkpoint.export import ExportReader, replacing, write_weights
from horizon.checkpoint.file_form import FileForm
from horizon.checkpoint.fingerprint import checksum_of_model, fingerprint
from horizon.checkpoint.initialize import initialize
from horizon.checkpoint.load import file_slices, load_files, load_model, packing_of
from horizon.checkpoint.origin import find_origins, read_common_processor
from horizon.checkpoint.quantised import refuse_quantised
from horizon.checkpoint.repository import Repository
from horizon.checkpoint.tokenizer_files import TokenizerFiles, write_all
from horizon.checkpoint.vocabulary import Vocabulary
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.model.adapters import Adapters, Weights, embedding_names, write_slices
from horizon.model.quantised_base import Packings
from horizon.model.saved_adapter import ADAPTER_WEIGHTS, ON_4_BITS
from horizon.model.skeleton import build_skeleton, is_vision_language
from horizon.model.token_tables import with_vocabulary, without_mark
from horizon.store import Layout, Store
from horizon.store.files import DamagedFileError, ExportRecord, TensorReader, flat_slices, write_file

logger = logging.getLogger(__name__)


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
            if (entry := layout.entries.get(name)) and not (entry.spec.trainable or entry.spec.packing)
            if _rounds(tensor, entry.spec.dtype)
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
        self._file_forms: dict[torch.dtype, FileForm] = {}
        self.frozen: frozenset[str] = frozenset()
        """The parameters of a model in memory that need no gradient."""
        if isinstance(model, str | os.PathLike):
            self._repository = Repository(os.fspath(model), args.model_revision, args.trust_remote_code)
            config = self._repository.read_config()
        elif isinstance(model, PreTrainedConfig):
            config = copy.deepcopy(model)
        elif isinstance(model, PreTrainedModel):
            self._model, config = _GivenModel(model), copy.deepcopy(model.config)
            parameters = model.named_parameters(remove_duplicate=False)
            self.frozen = frozenset(name for name, parameter in parameters if not parameter.requires_grad)
        else:
            raise UsageError(
                f"model is a {type(model).__name__}: pass a Hub id, a folder, a PreTrainedModel or a config"
            )
        self._has_weights = not isinstance(model, PreTrainedConfig)
        refuse_quantised(config)
        if self._repository is not None:
            self._repository.check_weights()
        elif isinstance(model, PreTrainedModel) and any(parameter.is_meta for parameter in model.parameters()):
            raise UsageError("the model has parameters on the meta device: pass its folder, its Hub id or its config")
        self._config = without_mark(config)
        """The source's own."""
        self._vocabulary = Vocabulary(
            config, args, lambda: self._own_processor, lambda: self._small_files, processing_class
        )
        self.config = self._vocabulary.config
        """The run's, which has room for any new tokens."""

    @property
    def folder(self) -> Path | None:
        """Where the weights lie, if they come from files."""
        return None if self._repository is None else self._repository.folder

    @property
    def processor(self) -> Any:
        """The run's tokenizer or processor, or None."""
        return self._vocabulary.processor

    @property
    def user_holds_model(self) -> bool:
        """Whether the source is a `PreTrainedModel` that is still in memory."""
        return self._model is not None and self._model.alive

    @property
    def is_random(self) -> bool:
        """Whether the source is a config, whose weights are drawn from the seed."""
        return not self._has_weights

    @property
    def has_new_tokens(self) -> bool:
        """Whether the run adds tokens to the source's."""
        return bool(self._vocabulary.new_ids)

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
        self._export_form(store.layout)
        form = self._file_form(store.layout)
        if self._repository is not None:
            self.note_dequantising(store.layout)
            weights = self._repository.weights_for(torch.bfloat16 if _in_bf16(store.layout) else torch.float32)
            try:
                load_files(store, form.skeleton, form.mappings, weights, self._repository.packable)
            except (DamagedFileError, OSError) as error:
                raise HorizonError(f"could not read the weights of {self._repository.name!r}: {error}") from error
        elif self._model is not None:
            load_model(store, form.skeleton, self._model.get())
        else:
            initialize(store, lambda: self._build(torch.float32), self._args.seed, torch.device(device))
        for name, first in form.untied(store.layout).items():
            write_slices(store, name, store.read(first, torch.float32))
        if adapter := self._vocabulary.adapter:
            self.warn_of_another_base()
            for name, key in self.replaced_by_adapter(store.layout).items():
                write_slices(store, name, adapter.slices(key))
        if self.has_new_tokens:
            self._vocabulary.initialize(store, form.tables(store.layout), self._args.seed)

    def packings(self) -> Packings | None:
        """For a quantised release, the tensors that a store can hold as they are. This reads the weights' headers."""
        if self._repository is None or not self._repository.quantised_form:
            return None
        packable, mappings = self._repository.packable, self._file_form_in(torch.float32).mappings
        found = ((mapping, packing_of(mapping, packable)) for mapping in mappings)
        return Packings({name: packing for mapping, packing in found if packing for name in mapping.shapes})

    def note_dequantising(self, layout: Layout | None = None) -> None:
        """Say so if the source is a quantised release, and whether a store of this layout keeps it so."""
        if self._repository is not None and (form := self._repository.quantised_form):
            stays = layout is not None and layout.has_packed
            logger.info(
                "%s is quantised (%s), and %s. An export or a merge is an ordinary bf16 model.",
                self._repository.name,
                form.name,
                "its frozen weights stay so in host memory" if stays else "is dequantised as it is read",
            )

    def replaced_by_adapter(self, layout: Layout) -> dict[str, str]:
        """The store's tensors that the starting adapter holds whole, each with its name there."""
        adapter, names = self._vocabulary.adapter, self._file_form(layout).names(layout)
        return {names[key]: key for key in adapter.shapes if key in names} if adapter else {}

    def slices(self, name: str) -> Iterator[torch.Tensor]:
        """A tensor of a source in files, as consecutive flat slices. Each is valid until the next is asked for."""
        form = self._file_form_in(torch.float32)
        names = store_names(form.skeleton)
        held = ((key, mapping) for mapping in form.mappings for key in mapping.shapes if names.get(key) == names[name])
        return file_slices(*next(held), self._originals()[0])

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
        store: Weights,
        folder: str | os.PathLike,
        stop_token_ids: Iterable[int] = (),
        merged: Adapters | None = None,
    ) -> ExportRecord:
        """Write the store's weights, with any `merged` adapters, as a Hugging Face model in the source's form."""
        form = self._export_form(store.layout)
        changed = merged.merged(store) if merged else {}
        for name in itertools.chain(*form.untied(store.layout).items()):  # The source's files may lack either.
            changed.setdefault(name, partial(store.read, name))
        weights = ExportReader(store, form.names(store.layout), *self._originals(), changed)
        with replacing(Path(folder)) as staging:
            self.write_small_files(staging, store.layout, stop_token_ids)
            return write_weights(staging, form.mappings, weights)

    def export_adapters(
        self, store: Store, folder: Path, adapters: Adapters, stop_token_ids: Iterable[int] = ()
    ) -> ExportRecord:
        """Write the adapters as peft does, with the tokenizer, and with the embeddings if the base lacks some."""
        groups = adapters.groups(
            store, embedding_names(self._file_form(store.layout).skeleton) if self._resized else ()
        )
        with replacing(folder) as staging:
            self.write_small_files(staging, store.layout, stop_token_ids, adapters)
            metadata = ON_4_BITS if self._args.load_in_4bit else None
            checksums = {ADAPTER_WEIGHTS: write_file(staging / ADAPTER_WEIGHTS, groups, metadata)}
        return ExportRecord(checksums, {}, self.reloaded(store.layout, adapters))

    def write_small_files(
        self, folder: Path, layout: Layout, stop_token_ids: Iterable[int], adapters: Adapters | None = None
    ) -> None:
        """All of an export but its weights: of the whole model, or else of the `adapters`."""
        processor, files = self.processor, self._small_files
        if processor is not None and not self._is_as_loaded(processor):
            files = self._tokenizer_files.changed_to(processor)
        write_all(folder, files)
        generation = folder / "generation_config.json"
        if self._repository is None:
            self._write_config(folder, self._file_form(layout).skeleton)
            generation.unlink(missing_ok=True)
        settings = self._model.generation_config if self._model else None
        stop_token_ids = [*self._vocabulary.stop_token_ids, *stop_token_ids]
        adds_stop_tokens = write_generation_config(generation, self._config, settings, stop_token_ids)
        if adapters:
            (folder / "config.json").unlink()
            if not adds_stop_tokens:
                generation.unlink()
            base = self._repository.name if self._repository is not None else self.config.name_or_path or None
            adapters.write_config(folder, base, self._args.model_revision)
        else:
            self._change_config(folder, layout)

    def reloaded(self, layout: Layout, adapters: Adapters) -> frozenset[str]:
        """The frozen weights, which a LoRA checkpoint leaves out and a resumed run loads from the source again.

        A config has none: its random weights would differ on another device, so the checkpoint must hold them.
        The same goes for resized tables, whose new rows a script draws anew each time.
        """
        tables = self._file_form(layout).tables(layout) if self._resized else ()
        return frozenset(layout.entries.keys() - {*adapters.names, *tables} if self._has_weights else ())

    def export_bytes(self, layout: Layout) -> int:
        """The size of an export's weights. This also checks the source's headers against the model."""
        return sum(mapping.size_bytes for mapping in self._export_form(layout).mappings)

    def verbatim_bytes(self, layout: Layout) -> int:
        """How much of the store's weights an export holds bit for bit, which a checkpoint need not write again."""
        form = self._export_form(layout)
        names = form.names(layout)
        verbatim = {mapping.verbatim_name(layout, names): mapping for mapping in form.mappings}
        return sum(mapping.size_bytes for name, mapping in verbatim.items() if name)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the model. A checkpoint resumes only with a source that has the same one."""
        return fingerprint(self._config, self._file_form_in(torch.float32).mappings, *self._originals())

    @cached_property
    def _origins(self) -> list[Repository]:
        if self._repository is not None:
            return [self._repository]
        return find_origins(self._config, self._args, with_weights=self._has_weights)

    @cached_property
    def _own_processor(self) -> Any:
        """A model in memory has that of the place it was loaded from."""
        processor = read_common_processor(self._origins, is_vision_language(self._config))
        self._processor_as_loaded = _tokenizer_settings(processor)
        return processor

    @cached_property
    def _small_files(self) -> dict[str, bytes]:
        """The config, tokenizer and processor files of the source, or of the place that it was loaded from."""
        if self._given_processor is None:
            _ = self._own_processor  # Loading it downloads its files.
        if self._repository is not None:
            return self._repository.auxiliary_files
        return self._origins[0].files_at_hand() if self._origins else {}

    @cached_property
    def _tokenizer_files(self) -> TokenizerFiles:
        with_images, trusted = is_vision_language(self._config), self._args.trust_remote_code
        return TokenizerFiles(self._small_files, with_images=with_images, trust_remote_code=trusted)

    @cached_property
    def _resized(self) -> bool:
        """Whether a model in memory has another vocabulary size than the base that peft would load for it."""
        if self._model is None or "config.json" not in self._small_files:
            return False
        original, text = json.loads(self._small_files["config.json"]), self._config.get_text_config()
        # A config.json may leave out a size that is the default.
        default = getattr(type(text), "vocab_size", None)
        return (original.get("text_config") or original).get("vocab_size", default) != text.vocab_size

    def _originals(self) -> tuple[dict[str, TensorReader], dict[str, torch.Tensor]]:
        """The source's own tensors by name: in files, and in memory. At most one of the two is filled."""
        return self._repository.weights if self._repository else {}, self._model.tensors if self._model else {}

    def _build(self, dtype: torch.dtype) -> PreTrainedModel:
        return build_skeleton(self._config, dtype, trust_remote_code=self._args.trust_remote_code)

    def _is_as_loaded(self, processor: Any) -> bool:
        """Whether it is the source's own tokenizer or processor, unchanged."""
        return _tokenizer_settings(processor) == self._processor_as_loaded and processor is self._own_processor

    def warn_of_another_base(self) -> None:
        """Say so if the starting adapter names a base of another name."""
        adapter, ours = (
            self._vocabulary.adapter,
            self._repository.name if self._repository else self._config.name_or_path,
        )
        theirs = adapter and adapter.config.get("base_model_name_or_path")
        if ours and theirs and Path(str(theirs)).name != Path(ours).name:
            logger.warning("The adapter was trained on %r, so check that %r is the same model.", theirs, ours)

    def _export_form(self, layout: Layout) -> FileForm:
        return self._file_form(layout).fitted_to(layout)

    def _file_form(self, layout: Layout) -> FileForm:
        if self._has_weights:
            return self._file_form_in(torch.float32)  # The dtypes then come from the weights, not the skeleton.
        return self._file_form_in(self.config.dtype or (torch.bfloat16 if _in_bf16(layout) else torch.float32))

    def _file_form_in(self, dtype: torch.dtype) -> FileForm:
        if dtype not in self._file_forms:
            with torch.random.fork_rng(devices=[]):
                skeleton = self._build(dtype)
            if (model := self._model and self._model.get()) is not None:
                check_model(skeleton, model)
            in_files = [file.tensors[name] for name, file in self._originals()[0].items()]
            mappings = find_mappings(skeleton, in_files if self._repository else default_file_tensors(skeleton, model))
            check_mappings(skeleton, mappings)
            self._file_forms[dtype] = FileForm(skeleton, mappings)
        return self._file_forms[dtype]

    def _write_config(self, folder: Path, skeleton: PreTrainedModel) -> None:
        config = copy.deepcopy(self._config)
        config.dtype = skeleton.config.dtype if self._model is None else self._model.dtype
        config.architectures = [type(skeleton).__name__]
        if skeleton.is_remote_code():
            custom_object_save(skeleton, folder, config=config)
        write_config(folder, config, self._small_files.get("config.json"))

    def _change_config(self, folder: Path, layout: Layout) -> None:
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        untied = self._file_form(layout).untied(layout)
        if untied or size != getattr(self._config.get_text_config(), "vocab_size", None):
            config = with_vocabulary(self._config, size or 0)
            for part in (config, config.get_text_config()) if untied else ():
                if getattr(part, "tie_word_embeddings", False):
                    part.tie_word_embeddings = False
            change_config(folder, self._config, config)


def _in_bf16(layout: Layout) -> bool:
    return any(entry.spec.dtype == torch.bfloat16 for entry in layout.entries.values())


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
