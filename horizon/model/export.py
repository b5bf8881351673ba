"""Writing the store as a Hugging Face model.

Note [Replacing a model]
Everything is first written and synced in a folder beside the old files. New shards never take the name of an old
one, so a single step switches from all the old weights to all the new: the rename of model.safetensors or of the
index, or the removal of an old model.safetensors, which loaders prefer to an index.
"""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from horizon.errors import HorizonError
from horizon.model.conversion import Route
from horizon.model.repository import INDEX, WEIGHTS
from horizon.store import Layout, Store
from horizon.store.files import Export, TensorFile, TensorGroup, flat_slices, shard, sync, trim_heap, write_files

SHARD_BYTES = 2 << 30
OVERRIDING_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "chat_template.jinja")
"""Left over from another tokenizer, these would change how the new one loads."""

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_config.json")
"""Left beside a whole model, these would be loaded in its place."""

_STAGING = ".partial-model"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+(-\d+)?)?\.safetensors|model\.safetensors\.index\.json")


def verbatim_name(route: Route, layout: Layout, names: Mapping[str, str]) -> str | None:
    """The store's weight whose bytes are exactly those of the route's file tensors."""
    if route.conversion is not None or not route.shapes:
        return None
    name = names[next(iter(route.shapes))]
    return name if layout.entries[name].spec.dtype == route.tensors[0].dtype else None


class ExportData:
    """The data of each file tensor. What the store holds only rounded, or not at all, comes from the source."""

    def __init__(
        self,
        store: Store,
        names: Mapping[str, str],
        source_files: Mapping[str, TensorFile],
        source_state: Mapping[str, torch.Tensor],
        merged: Mapping[str, Callable[[torch.dtype], Iterator[torch.Tensor]]],
    ) -> None:
        """`merged` gives the weights that an adapter has changed."""
        self._store, self._names, self._merged = store, names, merged
        self._source_files, self._source_state = source_files, source_state

    def verbatim_name(self, route: Route) -> str | None:
        name = verbatim_name(route, self._store.layout, self._names)
        return None if name in self._merged else name

    def data(self, route: Route) -> Iterator[torch.Tensor]:
        allocates = not self.verbatim_name(route)
        for part in self._parts(route):
            yield part
            if allocates and part.nbytes >= 1 << 20:
                trim_heap()

    def _parts(self, route: Route) -> Iterator[torch.Tensor]:
        trained = any(self._is_trainable(name) or name in self._merged for name in route.shapes)
        if self._source_files and not trained and not self.verbatim_name(route):
            for tensor in route.tensors:
                yield from self._source_files[tensor.name].slices(tensor.name)
        elif route.conversion is None:
            yield from self._read(next(iter(route.shapes)), route.tensors[0].dtype)
        else:
            dtypes = {tensor.dtype for tensor in route.tensors}
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
            parts = route.conversion.to_file({name: self._whole(name, dtype) for name in route.shapes})
            for tensor, part in zip(route.tensors, parts, strict=True):
                yield part.to(tensor.dtype)

    def _is_trainable(self, name: str) -> bool:
        return self._store.layout.entries[self._names[name]].spec.trainable

    def _read(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        spec = self._store.layout.entries[self._names[name]].spec
        if name in self._merged:
            return self._merged[name](dtype)
        if spec.name in self._source_state and not spec.trainable and spec.dtype != dtype:
            return (part.to("cpu", dtype) for part in flat_slices(self._source_state[spec.name]))
        return self._store.read(spec.name, dtype)

    def _whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(self._store.layout.entries[self._names[name]].spec.shape, dtype=dtype)
        start = 0
        for part in self._read(name, dtype):
            whole.view(-1)[start : start + part.numel()] = part
            start += part.numel()
        return whole


def export(
    folder: Path, routes: Sequence[Route], weights: ExportData, write_companions: Callable[[Path], None]
) -> Export:
    """See Note [Replacing a model]."""
    checksums = _replace(folder, write_companions, lambda staging: _write_weights(staging, routes, weights))
    held = ((weights.verbatim_name(route), route) for route in routes)
    return Export(checksums, {name: [tensor.name for tensor in route.tensors] for name, route in held if name})


def export_adapter(
    folder: Path, groups: Sequence[TensorGroup], write_companions: Callable[[Path], None]
) -> dict[str, str]:
    """Gives the checksum of the weight file, by its name."""
    return _replace(folder, write_companions, lambda staging: write_files(staging, {ADAPTER_WEIGHTS: groups}, 1))


def _replace(
    folder: Path, write_companions: Callable[[Path], None], write_weights: Callable[[Path], dict[str, str]]
) -> dict[str, str]:
    staging = folder / _STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        write_companions(staging)
        checksums = write_weights(staging)
        for path in staging.rglob("*"):
            sync(path)
        _publish(staging, folder, set(checksums))
    except OSError as error:
        raise HorizonError(f"could not write the model to {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return checksums


def _write_weights(staging: Path, routes: Sequence[Route], weights: ExportData) -> dict[str, str]:
    groups = [TensorGroup(route.tensors, partial(weights.data, route)) for route in routes]
    shards = shard(groups, SHARD_BYTES)
    names = [WEIGHTS] if len(shards) == 1 else _unused_shard_names(staging.parent, len(shards))
    files = dict(zip(names, shards, strict=True))
    if len(files) > 1:
        weight_map = {tensor.name: name for name in files for group in files[name] for tensor in group.tensors}
        index = {"metadata": {"total_size": sum(group.size_bytes for group in groups)}, "weight_map": weight_map}
        (staging / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    # Weights that are there verbatim go straight from the store to the disk. Others take memory on each thread.
    converted_bytes = sum(
        group.size_bytes for route, group in zip(routes, groups, strict=True) if not weights.verbatim_name(route)
    )
    return write_files(staging, files, threads=8 if converted_bytes < 128 << 20 else 2)


def _unused_shard_names(folder: Path, count: int) -> list[str]:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    choices = ([f"model-{i + 1:05}-of-{count:05}{suffix}.safetensors" for i in range(count)] for suffix in suffixes)
    return next(names for names in choices if not any((folder / name).exists() for name in names))


def _publish(staging: Path, folder: Path, weight_files: set[str]) -> None:
    switch = next((name for name in (WEIGHTS, ADAPTER_WEIGHTS) if name in weight_files), INDEX)
    whole = switch != ADAPTER_WEIGHTS  # A model that lies beside an adapter may be its base.
    written = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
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
    stale = [*_ADAPTER_FILES, *(OVERRIDING_FILES if "tokenizer_config.json" in written else ())]
    for path in folder.iterdir():
        if path.name not in written and ((whole and _WEIGHT_FILE.fullmatch(path.name)) or path.name in stale):
            path.unlink()
    sync(folder)
