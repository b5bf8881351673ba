"""Filling the store from safetensors files or from a model in memory."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from transformers import PreTrainedModel

from horizon.errors import UsageError
from horizon.machine import usable_cores
from horizon.model.conversion import Route, store_names
from horizon.store import Store
from horizon.store.files import (
    SLICE_ELEMENTS,
    FileTensor,
    TensorFile,
    flat_slices,
    in_parallel,
    slice_buffer,
    trim_heap,
)

logger = logging.getLogger(__name__)

_THREADS = 8
"""Each holds one slice, so this bounds the memory that loading needs beside the store."""


class _SliceWriter(threading.local):
    """Moves slices into the store through buffers that each thread reuses. See Note [Freed slices]."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buffer = functools.cache(slice_buffer)

    def write(self, name: str, part: torch.Tensor, start: int) -> None:
        if part.is_floating_point() and part.dtype != torch.float32:
            part = self._buffer(torch.float32)[: part.numel()].copy_(part)
        self._store.write(name, part, start)

    def copy(self, name: str, offset: int, file: TensorFile, tensor: FileTensor, start: int) -> None:
        part = self._buffer(tensor.dtype)[: tensor.numel - start]
        file.read_into(tensor.name, part, start)
        self.write(name, part, offset + start)


def load_files(
    store: Store, skeleton: PreTrainedModel, routes: Sequence[Route], files: Mapping[str, TensorFile]
) -> None:
    names = store_names(skeleton)

    def convert(route: Route) -> dict[str, torch.Tensor]:
        assert route.conversion is not None
        tensors = [files[tensor.name].read(tensor.name).view(tensor.shape) for tensor in route.tensors]
        return route.conversion.to_memory(tensors)

    def slices(name: str, route: Route) -> Iterator[torch.Tensor]:
        if route.conversion is not None:
            return flat_slices(convert(route)[name])
        return (part for tensor in route.tensors for part in files[tensor.name].slices(tensor.name))

    by_name: dict[str, tuple[str, Route]] = {}
    for route in routes:
        for name in route.shapes.keys() & names.keys():
            first = by_name.setdefault(names[name], (name, route))
            if first != (name, route):
                _check_tie(first[0], slices(*first), name, slices(name, route))

    tasks = []
    for name, (_, route) in by_name.items():
        offset = 0
        for tensor in route.tensors if route.conversion is None else ():
            starts = range(0, tensor.numel, SLICE_ELEMENTS)
            tasks += [(name, offset, files[tensor.name], tensor, start) for start in starts]
            offset += tensor.numel
    _in_threads(store, _SliceWriter.copy, tasks)
    for route in routes:
        if route.conversion is not None:
            write_tensors(store, {names[name]: tensor for name, tensor in convert(route).items() if name in names})
    _fill_absent_buffers(store, skeleton, set(by_name))


def load_model(store: Store, skeleton: PreTrainedModel, model: PreTrainedModel) -> None:
    state, names = model.state_dict(), store_names(skeleton)
    for name, first in names.items():
        if state[name].data_ptr() != state[first].data_ptr():
            _check_tie(first, flat_slices(state[first]), name, flat_slices(state[name]))
    write_tensors(store, {name: state[name] for name in names.values()})


def write_tensors(store: Store, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write whole tensors, from any device. Those on the host take a thread for each slice."""
    for name, tensor in tensors.items():
        if not tensor.is_cpu:
            store.write(name, tensor)
    tasks = (
        (name, part, index * SLICE_ELEMENTS)
        for name, tensor in tensors.items()
        if tensor.is_cpu
        for index, part in enumerate(flat_slices(tensor))
    )
    _in_threads(store, _SliceWriter.write, list(tasks))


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


def _fill_absent_buffers(store: Store, skeleton: PreTrainedModel, filled: set[str]) -> None:
    absent = [name for name in dict.fromkeys(store_names(skeleton).values()) if name not in filled]
    if absent:
        logger.warning(
            "The weights lack %d buffers, such as %s. They get their initial values.", len(absent), absent[0]
        )
        write_tensors(store, {name: skeleton.get_buffer(name) for name in absent})
