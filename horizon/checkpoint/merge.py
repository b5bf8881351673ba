"""`horizon merge`: an adapter and its base become one model, from files to files, a slice at a time."""

import logging
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from horizon.checkpoint.export import check_export
from horizon.checkpoint.ownership import ForeignFileError, holds_model, list_files, listed_files, model_files
from horizon.checkpoint.repository import INDEX, WEIGHTS, Repository
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.errors import HorizonError, UsageError
from horizon.model.adapters import Adapters, recut
from horizon.model.blueprint import Blueprint
from horizon.model.saved_adapter import SavedAdapter
from horizon.store import Layout
from horizon.store.files import SLICE_ELEMENTS
from horizon.store.packing import PackedTensor, Packing

logger = logging.getLogger(__name__)


def merge_adapter(
    adapter: str | os.PathLike,
    output: str | os.PathLike,
    base: str | os.PathLike | None = None,
    *,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    load_in_4bit: bool = False,
) -> None:
    """Write the base with the adapter merged into it. `base` is needed only if it is not where the adapter says.

    With `load_in_4bit` the base is first rounded to NF4, as it is in a run with that setting.
    """
    saved, folder = SavedAdapter(os.fspath(adapter)), Path(output).expanduser()
    name, revision = (os.fspath(base), None) if base is not None else _base_of(saved, trust_remote_code)
    args = TrainingArguments(
        adapter_name_or_path=saved.name,
        model_revision=revision,
        trust_remote_code=trust_remote_code,
        load_in_4bit=load_in_4bit,
        use_cpu=True,
        bf16=False,
    )
    source = Source(name, args)
    blueprint = Blueprint(source.config, args, packings=source.packings)
    layout, adapters = blueprint.layout, blueprint.adapters
    assert adapters is not None and source.folder is not None
    for role, taken in (("the base", source.folder), ("the adapter", saved.folder)):
        if folder.resolve() == taken.resolve():
            raise UsageError(f"{folder} is the folder of {role}: name a new one for the merged model")
    source.note_dequantising()
    source.warn_of_another_base()
    weights = _FileWeights(source, layout, adapters)
    try:
        names = _claim(source, layout, folder, overwrite=overwrite)
        weights.check_finite(blueprint.skeleton)
        list_files(folder, names)  # Before the files themselves, so that a crash leaves none of them unlisted.
        names |= source.export(weights, folder, merged=adapters).checksums.keys()
        list_files(folder, (name for name in names if (folder / name).exists()))
    except OSError as error:
        raise HorizonError(f"could not write the model to {folder}: {error.strerror or error}") from error
    logger.info("Merged the adapter into %s, and saved the model in %s.", name, folder)


def _base_of(adapter: SavedAdapter, trust_remote_code: bool) -> tuple[str, str | None]:
    name, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    if not name:
        raise UsageError(f"the adapter {adapter.name!r} does not say what its base is: name it with --base")
    try:
        Repository(name, revision, trust_remote_code)
    except UsageError as error:
        raise UsageError(f"the adapter's base cannot be found, so name it with --base ({error})") from error
    return name, revision


def _claim(source: Source, layout: Layout, folder: Path, *, overwrite: bool) -> set[str]:
    """Make the folder, and give the names that may be written in it. See Note [Whose files]."""
    own = set() if listed_files(folder) is None else model_files(folder)
    if own and holds_model(folder) and not overwrite:
        raise UsageError(f"{folder} already holds a model: pass --overwrite to replace it, or name another folder")
    try:
        write_small_files = partial(source.write_small_files, layout=layout, stop_token_ids=())
        names = own | check_export(folder, own, write_small_files, [WEIGHTS, INDEX])
    except ForeignFileError as error:
        raise UsageError(
            f"merging would replace or delete {error.path}, which is not part of a model that Horizon exported: "
            f"name another folder"
        ) from error
    needed_bytes = source.export_bytes(layout)
    folder.mkdir(parents=True, exist_ok=True)
    if needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{folder} has {free_bytes / 2**30:.2f} GiB free and the model needs {needed_bytes / 2**30:.2f} GiB: "
            f"use a larger disk"
        )
    return names


def _rounded(slices: Iterator[torch.Tensor], packing: Packing, numel: int) -> Iterator[torch.Tensor]:
    for part in recut(slices, (min(SLICE_ELEMENTS, numel - start) for start in range(0, numel, SLICE_ELEMENTS))):
        packed = PackedTensor(packing, len(part), torch.zeros(packing.size_bytes(len(part)), dtype=torch.uint8))
        packed.quantise(0, part)
        yield packed.values(0, len(part))


class _FileWeights:
    """What a store of this layout would hold after loading, read from the base's and the adapter's files."""

    def __init__(self, source: Source, layout: Layout, adapters: Adapters) -> None:
        assert adapters.start is not None
        self.layout, self._source, self._adapter = layout, source, adapters.start
        self._keys = adapters.factors | source.replaced_by_adapter(layout)

    def check_finite(self, skeleton: torch.nn.Module) -> None:
        """A pass of its own, since an export copies some of the base's tensors without reading them through this."""
        # Buffers are left out, since a mask may hold infinities.
        buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
        for name in (name for name in self.layout.entries if name not in buffers):
            parts = self.read(name, torch.float32) if name in self._keys else self._source.slices(name)
            if not all(part.isfinite().all() for part in parts):
                raise UsageError(
                    f"the base has NaN or infinite values in {name}: download it again, or name another with --base"
                )

    def read(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        spec, done = self.layout.entries[name].spec, 0
        if spec.packing and not spec.packing.from_source:
            yield from (part.to(dtype) for part in _rounded(self._source.slices(name), spec.packing, spec.numel))
            return
        for part in self._adapter.slices(self._keys[name]) if name in self._keys else ():
            done += part.numel()
            yield part.to(dtype)
        # All of it, or the rows that an adapter's table lacks.
        if done < spec.numel:
            for part in self._source.slices(name):
                if done < part.numel():
                    yield part[done:].to(dtype)
                done = max(done - part.numel(), 0)
