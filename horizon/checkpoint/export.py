"""Writing the store as a Hugging Face model.

Note [Replacing a model]
Everything is first written and synced in a folder beside the old files. New shards never take the name of an old
one, so a single step switches from all the old weights to all the new: the rename of model.safetensors or of the
index, or the removal of an old model.safetensors, which loaders prefer to an index.
"""

import filecmp
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from horizon.checkpoint.conversion import TensorMapping
from horizon.checkpoint.ownership import ForeignFileError, files_in
from horizon.checkpoint.repository import INDEX, WEIGHTS
from horizon.checkpoint.tokenizer_files import OVERRIDING_FILES
from horizon.errors import HorizonError
from horizon.model.adapters import Weights
from horizon.model.saved_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from horizon.store import TensorSpec
from horizon.store.files import (
    ExportRecord,
    TensorGroup,
    TensorReader,
    flat_slices,
    shard,
    sync,
    trim_heap,
    write_files,
)

SHARD_BYTES = 2 << 30
_ADAPTER_FILES = (ADAPTER_WEIGHTS, ADAPTER_CONFIG)
"""Left beside a whole model, these would be loaded in its place."""

_STAGING = ".partial-model"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+(-\d+)?)?\.safetensors|model\.safetensors\.index\.json")


class ExportReader:
    """Reads the values that an export writes.

    They come from the store, except for frozen tensors that it holds rounded and tensors that the model class ignores.
    Those come from the source's files or state dict.
    """

    def __init__(
        self,
        store: Weights,
        names: Mapping[str, str],
        source_files: Mapping[str, TensorReader],
        source_state: Mapping[str, torch.Tensor],
        merged: Mapping[str, Callable[[torch.dtype], Iterator[torch.Tensor]]],
    ) -> None:
        """`names` is the result of `FileForm.names`, and `merged` that of `Adapters.merged`."""
        self._store, self._names, self._merged = store, names, merged
        self._source_files, self._source_state = source_files, source_state

    def verbatim_name(self, mapping: TensorMapping) -> str | None:
        name = mapping.verbatim_name(self._store.layout, self._names)
        return None if name in self._merged else name

    def data(self, mapping: TensorMapping) -> Iterator[torch.Tensor]:
        """The bytes of the mapping's file tensors, as consecutive slices. See Note [Freed slices]."""
        allocates = not self.verbatim_name(mapping)
        for part in self._parts(mapping):
            yield part
            if allocates and part.nbytes >= 1 << 20:
                trim_heap()

    def _parts(self, mapping: TensorMapping) -> Iterator[torch.Tensor]:
        changed = any(self._is_changed(name) for name in mapping.shapes)
        if self._source_files and not changed and not self.verbatim_name(mapping):
            for tensor in mapping.tensors:
                yield from self._source_files[tensor.name].slices(tensor.name)
        elif mapping.conversion is None:
            yield from self._read(next(iter(mapping.shapes)), mapping.tensors[0].dtype)
        else:
            dtypes = {tensor.dtype for tensor in mapping.tensors}
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
            parts = mapping.conversion.to_file({name: self._read_whole(name, dtype) for name in mapping.shapes})
            for tensor, part in zip(mapping.tensors, parts, strict=True):
                yield part.to(tensor.dtype)

    def _is_changed(self, name: str) -> bool:
        """Whether the run computes with other values than the source has."""
        spec = self._spec(name)
        return spec.trainable or name in self._merged or bool(spec.packing and not spec.packing.from_source)

    def _spec(self, name: str) -> TensorSpec:
        return self._store.layout.entries[self._names[name]].spec

    def _read(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        spec = self._spec(name)
        if name in self._merged:
            return self._merged[name](dtype)
        if spec.name in self._source_state and not self._is_changed(name) and spec.dtype != dtype:
            return (part.to("cpu", dtype) for part in flat_slices(self._source_state[spec.name]))
        return self._store.read(spec.name, dtype)

    def _read_whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(self._spec(name).shape, dtype=dtype)
        start = 0
        for part in self._read(name, dtype):
            whole.view(-1)[start : start + part.numel()] = part
            start += part.numel()
        return whole


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty staging folder, whose files then replace the model in `folder`. See Note [Replacing a model]."""
    staging = folder / _STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for path in staging.rglob("*"):
            sync(path)
        _publish(staging, folder)
    except OSError as error:
        raise HorizonError(f"could not write the model to {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_weights(staging: Path, mappings: Sequence[TensorMapping], weights: ExportReader) -> ExportRecord:
    """Write model.safetensors, or shards and their index."""
    groups = [TensorGroup(mapping.tensors, partial(weights.data, mapping)) for mapping in mappings]
    shards, total_bytes = shard(groups, SHARD_BYTES), sum(group.size_bytes for group in groups)
    names = [WEIGHTS] if len(shards) == 1 else _unused_shard_names(staging.parent, len(shards))
    files = dict(zip(names, shards, strict=True))
    if len(files) > 1:
        weight_map = {tensor.name: name for name in files for group in files[name] for tensor in group.tensors}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (staging / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    # Verbatim weights go straight from the store to the disk. Converting the others takes memory on each thread.
    verbatim = [(name, mapping) for mapping in mappings if (name := weights.verbatim_name(mapping))]
    converted_bytes = total_bytes - sum(mapping.size_bytes for _, mapping in verbatim)
    checksums = write_files(staging, files, threads=8 if converted_bytes < 128 << 20 else 2)
    return ExportRecord(checksums, {name: [tensor.name for tensor in mapping.tensors] for name, mapping in verbatim})


def _unused_shard_names(folder: Path, count: int) -> list[str]:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    choices = ([f"model-{i + 1:05}-of-{count:05}{suffix}.safetensors" for i in range(count)] for suffix in suffixes)
    return next(names for names in choices if not any((folder / name).exists() for name in names))


def stale_files(folder: Path, written: Collection[str]) -> set[str]:
    """What an export of these files deletes in `folder`, since it would be loaded with them or in their place."""
    stale = [*_ADAPTER_FILES, *(OVERRIDING_FILES if "tokenizer_config.json" in written else ())]
    is_model = ADAPTER_WEIGHTS not in written  # An adapter must leave the weights beside it, which may be its base.
    names = {path.name for path in folder.glob("*")}.difference(written)
    return {name for name in names if name in stale or (is_model and _WEIGHT_FILE.fullmatch(name))}


def check_export(
    folder: Path, own: Collection[str], write_small_files: Callable[[Path], None], others: Collection[str]
) -> set[str]:
    """Refuse to replace or delete a file that is not one of the folder's `own`. See Note [Whose files].

    Returns the names of the small files and the `others`, which is all that the export may write apart from shards.
    """
    with tempfile.TemporaryDirectory() as name:
        write_small_files(staged := Path(name))
        small = files_in(staged)
        written = {*small, *others}
        for name in sorted((written | stale_files(folder, written)).difference(own)):
            path = folder / name
            if path.exists() and not (name in small and filecmp.cmp(path, staged / name, shallow=False)):
                raise ForeignFileError(path)
    return written


def _publish(staging: Path, folder: Path) -> None:
    """Move in the shards, then the one file that makes loaders use them, then the rest. Then delete what is stale."""
    weight_files = {path.name for path in staging.glob("*.safetensors")}
    switch = next((name for name in (WEIGHTS, ADAPTER_WEIGHTS) if name in weight_files), INDEX)
    written = files_in(staging)
    for name in weight_files - {switch}:
        (staging / name).replace(folder / name)
    sync(folder)
    (staging / switch).replace(folder / switch)
    sync(folder)
    if switch == INDEX:
        (folder / WEIGHTS).unlink(missing_ok=True)
    for name in written - weight_files - {switch}:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    sync(folder)
    for name in stale_files(folder, written):
        (folder / name).unlink()
    sync(folder)
