"""Filling the store from a model's files or from a model in memory."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from transformers import PreTrainedModel

from horizon.checkpoint.conversion import TensorMapping, store_names
from horizon.checkpoint.quantised import QuantisedWeight
from horizon.errors import UsageError
from horizon.store import Store
from horizon.store.files import (
    SLICE_ELEMENTS,
    TensorReader,
    flat_slices,
    in_parallel,
    slice_buffer,
    trim_heap,
)
from horizon.store.machine import usable_cores
from horizon.store.packing import Packing

logger = logging.getLogger(__name__)

_THREADS = 8
"""Each holds one slice, so this bounds the memory that loading needs beside the store."""


class _SliceWriter(threading.local):
    """Writes slices of tensors into the store, through buffers that each thread reuses. See Note [Freed slices]."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buffer = functools.cache(slice_buffer)

    def write(self, name: str, part: torch.Tensor, start: int) -> None:
        if part.is_floating_point() and part.dtype != torch.float32:
            part = self._buffer(torch.float32)[: part.numel()].copy_(part)
        self._store.write(name, part, start)
        if self._store.layout.entries[name].spec.packing:
            trim_heap()

    def copy_from_file(self, name: str, offset: int, file: TensorReader, name_in_file: str, start: int) -> None:
        tensor = file.tensors[name_in_file]
        part = self._buffer(tensor.dtype)[: tensor.numel - start]
        file.read_into(tensor.name, part, start)
        self.write(name, part, offset + start)

    def copy_codes(self, name: str, offset: int, weight: QuantisedWeight, start: int, stop: int) -> None:
        self._store.packed(name).write_codes(offset + start, *weight.codes(start, stop))
        trim_heap()


def packing_of(mapping: TensorMapping, packable: Mapping[str, QuantisedWeight]) -> Packing | None:
    """The form in which the store can hold the mapping's one tensor, by laying its parts' codes end to end."""
    packings = {packable[tensor.name].packing if tensor.name in packable else None for tensor in mapping.tensors}
    if mapping.conversion is not None or len(packings) > 1 or not (packing := packings.pop()):
        return None
    joinable = not packing.transposed and _in_whole_blocks(mapping, packing)
    return packing if len(mapping.tensors) == 1 or joinable else None


def _in_whole_blocks(mapping: TensorMapping, packing: Packing) -> bool:
    return not any(tensor.numel % packing.block for tensor in mapping.tensors[:-1])


def load_files(
    store: Store,
    skeleton: PreTrainedModel,
    mappings: Sequence[TensorMapping],
    files: Mapping[str, TensorReader],
    packable: Mapping[str, QuantisedWeight],
) -> None:
    """Fill the store from a model's files. `files` gives the file of each tensor, by name."""
    names = store_names(skeleton)

    # The mapping that fills each of the store's tensors. Files may hold a tied tensor twice, and must then agree.
    by_name: dict[str, tuple[str, TensorMapping]] = {}
    for mapping in mappings:
        for name in mapping.shapes.keys() & names.keys():
            first = by_name.setdefault(names[name], (name, mapping))
            if first != (name, mapping):
                _check_tie(first[0], file_slices(*first, files), name, file_slices(name, mapping, files))

    tasks, packed_tasks = [], []
    for name, (key, mapping) in by_name.items():
        offset, packing = 0, store.layout.entries[name].spec.packing
        if packing and mapping.conversion is None and not _in_whole_blocks(mapping, packing):
            write_tensors(store, {name: torch.cat([part.clone() for part in file_slices(key, mapping, files)])})
            continue
        for tensor in mapping.tensors if mapping.conversion is None else ():
            if packing and packing.from_source:
                step = max(SLICE_ELEMENTS // packing.block, 1) * packing.block
                spans = ((start, min(start + step, tensor.numel)) for start in range(0, tensor.numel, step))
                packed_tasks += [(name, offset, packable[tensor.name], *span) for span in spans]
            else:
                starts = range(0, tensor.numel, SLICE_ELEMENTS)
                tasks += [(name, offset, files[tensor.name], tensor.name, start) for start in starts]
            offset += tensor.numel
    _in_threads(store, _SliceWriter.copy_from_file, tasks)
    _in_threads(store, _SliceWriter.copy_codes, packed_tasks)
    for mapping in mappings:
        if mapping.conversion is not None:
            write_tensors(store, {names[name]: t for name, t in _convert(mapping, files).items() if name in names})
    if absent := [name for name in dict.fromkeys(names.values()) if name not in by_name]:
        logger.warning(
            "The weights lack %d buffers, such as %s. They get their initial values.", len(absent), absent[0]
        )
        write_tensors(store, {name: skeleton.get_buffer(name) for name in absent})


def file_slices(name: str, mapping: TensorMapping, files: Mapping[str, TensorReader]) -> Iterator[torch.Tensor]:
    """One of the mapping's tensors as the model holds it, in consecutive flat slices."""
    if mapping.conversion is not None:
        return flat_slices(_convert(mapping, files)[name])
    return (part for tensor in mapping.tensors for part in files[tensor.name].slices(tensor.name))


def _convert(mapping: TensorMapping, files: Mapping[str, TensorReader]) -> dict[str, torch.Tensor]:
    assert mapping.conversion is not None
    tensors = [files[tensor.name].read(tensor.name).view(tensor.shape) for tensor in mapping.tensors]
    return mapping.conversion.to_memory(tensors)


def load_model(store: Store, skeleton: PreTrainedModel, model: PreTrainedModel) -> None:
    """Fill the store from a model in memory, on any device."""
    state, names = model.state_dict(), store_names(skeleton)
    for name, first in names.items():
        if state[name].data_ptr() != state[first].data_ptr():
            _check_tie(first, flat_slices(state[first]), name, flat_slices(state[name]))
    write_tensors(store, {name: state[name] for name in names.values()})


def write_tensors(store: Store, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write whole tensors into the store, from any device. Those on the host are written by several threads."""
    tasks = []
    for name, tensor in tensors.items():
        if tensor.is_cpu:
            tasks += [(name, part, index * SLICE_ELEMENTS) for index, part in enumerate(flat_slices(tensor))]
        else:
            store.write(name, tensor)
    _in_threads(store, _SliceWriter.write, tasks)


def _in_threads(store: Store, method: Callable[..., None], tasks: Sequence[tuple]) -> None:
    writer = _SliceWriter(store)
    in_parallel(lambda task: method(writer, *task), tasks, min(_THREADS, usable_cores()))
    if len(tasks) > 1:
        trim_heap()


def _check_tie(name: str, parts: Iterator[torch.Tensor], other: str, other_parts: Iterator[torch.Tensor]) -> None:
    buffers = slice_buffer(torch.float32), slice_buffer(torch.float32)
    for pair in itertools.zip_longest(parts, other_parts, fillvalue=torch.empty(0)):
        ours, theirs = (buffer[: part.numel()].copy_(part) for buffer, part in zip(buffers, pair, strict=True))
        if not torch.equal(ours.view(torch.int32), theirs.view(torch.int32)):
            raise UsageError(
                f"the config ties {other} to {name}, but the weights hold different values for them: "
                f"set tie_word_embeddings to false in the model's config"
            )
