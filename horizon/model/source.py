"""The model that a run starts from: it fills the store, and gives exports their form."""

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

from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.model.adapters import Adapters
from horizon.model.checks import check_config, check_model, check_routes
from horizon.model.conversion import Route, find_routes, store_names, usual_file_tensors
from horizon.model.export import OVERRIDING_FILES, ExportData, export, export_adapter, verbatim_name
from horizon.model.fingerprint import checksum_of_model, fingerprint_of_files, fingerprint_of_model
from horizon.model.initialize import initialize
from horizon.model.load import load_files, load_model
from horizon.model.repository import Repository, first_paragraph
from horizon.model.skeleton import build_skeleton, is_vision_language
from horizon.store import Layout, Store
from horizon.store.files import DamagedFileError, Export, flat_slices


class _Form(NamedTuple):
    """A skeleton, and the routes between its tensors and those in files."""

    skeleton: PreTrainedModel
    routes: list[Route]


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
    """A Hub id, a folder, a model in memory or a config. Constructing it reads no weights."""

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
        self._files: Repository | None = None
        self._forms: dict[torch.dtype, _Form] = {}
        self.frozen: frozenset[str] = frozenset()
        """The parameters of a model in memory that need no gradient."""
        if isinstance(model, str | os.PathLike):
            self._files = Repository(os.fspath(model), args.model_revision, args.trust_remote_code)
            self.config = self._files.read_config()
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
        check_config(self.config)
        if self._files is not None:
            self._files.check_weights()
        elif isinstance(model, PreTrainedModel) and any(parameter.is_meta for parameter in model.parameters()):
            raise UsageError("the model has parameters on the meta device: pass its folder, its Hub id or its config")

    @property
    def folder(self) -> Path | None:
        """Where the weights lie, if they come from files."""
        return None if self._files is None else self._files.folder

    @cached_property
    def processor(self) -> Any:
        """The tokenizer or the processor, or None. A model in memory uses that of the place it was loaded from."""
        if self._given_processor is not None:
            return self._given_processor
        repository = self._files or Repository.behind(self.config, self._args.trust_remote_code)
        processor = None if repository is None else repository.read_processor(is_vision_language(self.config))
        self._processor_as_loaded = _settings_of(processor)
        return processor

    def load(self, store: Store, device: torch.device | str) -> None:
        """Fill the store's weights. `device` is where random weights are drawn."""
        # Finding the routes now refuses a model that could not be saved before any training is spent on it.
        skeleton, routes = self._form(store.layout)
        if self._files is not None:
            try:
                load_files(store, skeleton, routes, self._files.weights)
            except (DamagedFileError, OSError) as error:
                raise HorizonError(f"could not read the weights of {self._files.name!r}: {error}") from error
        elif self._model is not None:
            load_model(store, skeleton, self._model.get())
        else:
            initialize(store, lambda: self._build(torch.float32), self._args.seed, torch.device(device))

    def release_model(self, layout: Layout) -> None:
        """Stop keeping a given `PreTrainedModel` alive. Call it once the store is filled; other sources ignore it.

        Exports and the fingerprint then no longer depend on the model. A further `load` does: see `check_loadable`.
        """
        if self._model is not None:
            _ = self.fingerprint  # Caches it, and the routes with it, while the model can still be read.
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
    ) -> Export:
        """Write the store's weights, with any `merged` adapters, as a Hugging Face model in the source's form."""
        skeleton, routes = self._form(store.layout)
        files = {} if self._files is None else self._files.weights
        state = {} if self._model is None else self._model.tensors
        weights = ExportData(store, store_names(skeleton), files, state, merged.merged(store) if merged else {})

        def write_companions(staging: Path) -> None:
            self._write_config_and_processor(staging, skeleton)
            self._write_generation_config(staging / "generation_config.json", stop_token_ids)

        return export(Path(folder), routes, weights, write_companions)

    def export_adapters(self, store: Store, folder: Path, adapters: Adapters) -> Export:
        """Write the adapters alone, as peft does, with the tokenizer."""
        base = self._files.name if self._files is not None else self.config.name_or_path or None

        def write_companions(staging: Path) -> None:
            self._write_config_and_processor(staging, self._form(store.layout).skeleton)
            for name in ("config.json", "generation_config.json"):
                (staging / name).unlink(missing_ok=True)
            adapters.write_config(staging, base, self._args.model_revision)

        checksums = export_adapter(folder, adapters.groups(store), write_companions)
        return Export(checksums, {}, self.reloaded(store.layout, adapters))

    def reloaded(self, layout: Layout, adapters: Adapters) -> frozenset[str]:
        """What a checkpoint of adapters leaves out. Weights drawn for a config would differ on another device."""
        return frozenset(layout.entries.keys() - adapters.names if self._has_weights else ())

    def export_bytes(self, layout: Layout) -> int:
        """The size of an export's weights. This also checks the source's headers against the model."""
        return sum(tensor.size_bytes for route in self._form(layout).routes for tensor in route.tensors)

    def verbatim_bytes(self, layout: Layout) -> int:
        """How much of the store's weights an export holds bit for bit, which a checkpoint need not write again."""
        skeleton, routes = self._form(layout)
        names = store_names(skeleton)
        held = {verbatim_name(route, layout, names): route for route in routes}
        return sum(tensor.size_bytes for name, route in held.items() if name for tensor in route.tensors)

    @cached_property
    def fingerprint(self) -> str:
        """What tells a checkpoint that this is the model it was made from."""
        if self._files is not None:
            return fingerprint_of_files(self.config, self._files)
        return fingerprint_of_model(self.config, self._form_in(torch.float32).routes, self._model and self._model.get())

    @property
    def _has_weights(self) -> bool:
        return self._files is not None or self._model is not None

    def _build(self, dtype: torch.dtype) -> PreTrainedModel:
        return build_skeleton(self.config, dtype, trust_remote_code=self._args.trust_remote_code)

    def _form(self, layout: Layout) -> _Form:
        if self._has_weights:
            return self._form_in(torch.float32)  # Their tensors have dtypes of their own.
        in_bf16 = any(entry.spec.dtype == torch.bfloat16 for entry in layout.entries.values())
        return self._form_in(self.config.dtype or (torch.bfloat16 if in_bf16 else torch.float32))

    def _form_in(self, dtype: torch.dtype) -> _Form:
        if dtype not in self._forms:
            with torch.random.fork_rng(devices=[]):
                skeleton = self._build(dtype)
            if (model := self._model and self._model.get()) is not None:
                check_model(skeleton, model)
            tensors = self._files.tensors() if self._files is not None else usual_file_tensors(skeleton, model)
            routes = find_routes(skeleton, tensors)
            check_routes(skeleton, routes)
            self._forms[dtype] = _Form(skeleton, routes)
        return self._forms[dtype]

    def _write_config_and_processor(self, folder: Path, skeleton: PreTrainedModel) -> None:
        processor = self.processor
        as_in_files = self._files is not None and _settings_of(processor) == self._processor_as_loaded
        if self._files is not None:
            for name, content in self._files.companions.items():
                if as_in_files or name not in OVERRIDING_FILES:
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(content)
        else:
            config = copy.deepcopy(self.config)
            config.dtype = skeleton.config.dtype if self._model is None else self._model.dtype
            config.architectures = [type(skeleton).__name__]
            if skeleton.is_remote_code():
                custom_object_save(skeleton, folder, config=config)
            config.save_pretrained(folder)
        if processor is not None and not as_in_files:
            try:
                processor.save_pretrained(folder)
            except Exception as error:  # The tokenizers library reports a full disk with a plain Exception.
                raise HorizonError(
                    f"could not save the tokenizer in {folder.parent}: {first_paragraph(error)}"
                ) from error

    def _write_generation_config(self, path: Path, stop_token_ids: Iterable[int]) -> None:
        defaults = GenerationConfig.from_model_config(self.config)
        if not path.exists():
            # Unlike save_pretrained, this takes the settings as they are: a released model's may fail its checks.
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


def _settings_of(processor: Any) -> object:
    """What a run may change in a tokenizer or a processor."""
    if processor is None:
        return None
    tokenizer = getattr(processor, "tokenizer", processor)
    return copy.deepcopy(
        (processor.chat_template, tokenizer.chat_template, tokenizer.special_tokens_map, len(tokenizer))
    )
