"""Writing one checkpoint's files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from horizon.checkpoint.manifest import MANIFEST, MASTER_KINDS, STATE_FOLDER, WEIGHT_KIND, Contents, Manifest, describe
from horizon.store import Store
from horizon.store.files import ExportRecord, FileTensor, TensorGroup, checksum_of, shard, sync, write_files
from horizon.store.layout import SPAN_ELEMENTS

THREADS = 8
"""Bytes go straight between the store and the files, so a thread costs no memory."""

SHARD_BYTES = 1 << 30


def state_tensors(store: Store, name: str) -> dict[str, FileTensor]:
    """What a state file may hold for one of the store's tensors, by kind: its weight and its optimizer state."""
    entry = store.layout.entries[name]
    spec = entry.spec
    forms = {WEIGHT_KIND: ((spec.stored_bytes,), torch.uint8) if spec.packing else (spec.shape, spec.dtype)}
    forms |= {key: ((kind.values(entry.spec.numel),), kind.dtype) for key, kind in store.layout.kinds_of(entry).items()}
    return {key: FileTensor(f"{key}/{name}", *form) for key, form in forms.items()}


def state_slices(store: Store, name: str, kind: str, *, write: bool = False) -> Iterator[torch.Tensor]:
    """One kind of a tensor's state, as consecutive slices. Each is valid until the next is asked for."""
    if kind == WEIGHT_KIND:
        yield store.weight(name)
        return
    for start in range(0, store.layout.entries[name].spec.numel, SPAN_ELEMENTS):
        with store.state(name, slice(start, start + SPAN_ELEMENTS), [kind], write=write) as state:
            yield state[kind]


def write_checkpoint(
    folder: Path,
    store: Store,
    model: ExportRecord,
    step: int,
    holds: Contents,
    identity: Mapping[str, str],
    run_state: Any,
) -> None:
    """Add the state files and the manifest to a `folder` that holds the exported `model`, and sync all of it."""
    checksums = dict(model.checksums)
    if holds != "model":
        stored = (name for name in store.layout.entries if name not in model.in_source)
        groups = (_state_group(store, name, holds, name in model.verbatim) for name in stored)
        shards = shard((group for group in groups if group.tensors), SHARD_BYTES)
        (folder / STATE_FOLDER).mkdir()
        names = (f"{STATE_FOLDER}/{number:05}.safetensors" for number in range(1, len(shards) + 1))
        checksums |= write_files(folder, dict(zip(names, shards, strict=True)), THREADS)
    files = {}
    for path in sorted(folder.rglob("*")):
        sync(path)
        if path.is_file():
            name = path.relative_to(folder).as_posix()
            files[name] = {"size_bytes": path.stat().st_size, "checksum": checksums.get(name) or checksum_of(path)}
    tensors = describe(store.layout)
    updates = {name: int(count) for name, count in store.steps.items()}
    Manifest(step, holds, dict(identity), run_state, tensors, updates, model.verbatim, files).write(folder)
    sync(folder / MANIFEST)
    sync(folder)


def _state_group(store: Store, name: str, holds: Contents, in_model: bool) -> TensorGroup:
    tensors = state_tensors(store, name)
    kinds = [kind for kind in tensors if holds == "everything" or kind in MASTER_KINDS]
    if in_model:
        kinds.remove(WEIGHT_KIND)
    # The widest elements first, which keeps every tensor aligned in the file.
    kinds.sort(key=lambda kind: -tensors[kind].dtype.itemsize)
    return TensorGroup(
        [tensors[kind] for kind in kinds], lambda: (p for kind in kinds for p in state_slices(store, name, kind))
    )
