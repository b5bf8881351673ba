"""Safetensors files, read and written in slices.

Note [Why not the safetensors library]
The safetensors library cannot read into a given buffer. Loading a 1.3 GiB file with version 0.8 raises peak resident
memory by 1.3 GiB (mmap backend) or 0.8 GiB (pread backend, which reads whole tensors), against 3 MiB here. It also
needs all of a file's tensors in memory to write it. The store leaves no room for such copies.

Note [Freed slices]
After a large block is freed, glibc serves that size from each thread's heap instead of mmap. Torch's aligned blocks
seldom fit the holes that earlier ones left there, so a few threads that allocate one slice after another come to hold
almost a gigabyte. Code that loops over slices must either reuse a `slice_buffer` or call `trim_heap`.
"""

import ctypes
import hashlib
import json
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import xxhash

from horizon.store.layout import TensorHeader

SLICE_ELEMENTS = 2 << 20
_PIECE_BYTES = 8 << 20
_WRITEBACK_BYTES = 32 << 20
_DIRTY_LIMIT_BYTES = 512 << 20
_HEADER_LIMIT_BYTES = 100_000_000  # The format's own limit.

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

Item = TypeVar("Item")
Result = TypeVar("Result")


class DamagedFileError(Exception):
    """A file that does not match its header or its checksum."""


@dataclass(frozen=True)
class FileTensor(TensorHeader):
    """A tensor as a safetensors header lists it. Its name and dtype may differ from those in the model."""


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are written side by side in one file. `data` yields their bytes in order, in slices of any size."""

    tensors: Sequence[FileTensor]
    data: Callable[[], Iterable[torch.Tensor]]

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


@dataclass(frozen=True)
class ExportRecord:
    """A record of what an export wrote, so that a checkpoint need neither hash nor write it again."""

    checksums: dict[str, str]
    """The checksum of each weight file, by its name."""
    verbatim: dict[str, list[str]]
    """For each weight that was written bit for bit, the file tensors that make it up when laid end to end."""
    in_source: frozenset[str] = frozenset()
    """The weights that were left out, and that a resumed run loads from its source again."""


class TensorReader(ABC):
    """Tensors that are read a part at a time, from any number of threads."""

    tensors: dict[str, FileTensor]

    @abstractmethod
    def read_into(self, name: str, out: torch.Tensor, start: int = 0) -> None:
        """Fill the flat `out`, which has the tensor's dtype, from flat element `start` on."""

    def read(self, name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        """Up to `count` flat elements from `start` on."""
        tensor = self.tensors[name]
        left = tensor.numel - start
        out = torch.empty(left if count is None else min(count, left), dtype=tensor.dtype)
        self.read_into(name, out, start)
        return out

    def slices(self, name: str) -> Iterator[torch.Tensor]:
        """The tensor as consecutive flat slices, each of which overwrites the last."""
        tensor = self.tensors[name]
        buffer = slice_buffer(tensor.dtype)
        for start in range(0, tensor.numel, SLICE_ELEMENTS):
            self.read_into(name, part := buffer[: tensor.numel - start], start)
            yield part


class TensorFile(TensorReader):
    """An open safetensors file, which stays readable after it is replaced or deleted.

    See Note [Why not the safetensors library].
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.tensors: dict[str, FileTensor] = {}
        """In the order of their bytes."""
        self._offsets: dict[str, int] = {}
        try:
            self._read_header()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedFileError(f"{path.name} has no valid safetensors header") from error

    def _read_header(self) -> None:
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if length > _HEADER_LIMIT_BYTES:
            raise ValueError(length)
        self._header = os.pread(self._descriptor, 8 + length, 0)
        header = json.loads(self._header[8:])
        self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
        end = 0
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            tensor = FileTensor(name, tuple(fields["shape"]), _DTYPES[fields["dtype"]])
            if fields["data_offsets"] != [end, end + tensor.size_bytes] or min(tensor.shape, default=0) < 0:
                raise ValueError(name)
            self.tensors[name], self._offsets[name] = tensor, 8 + length + end
            end += tensor.size_bytes
        expected_bytes, size_bytes = 8 + length + end, os.fstat(self._descriptor).st_size
        if size_bytes != expected_bytes:
            raise DamagedFileError(f"{self.path.name} has {size_bytes:,} bytes of {expected_bytes:,}")

    def start_checksum(self) -> xxhash.xxh3_64:
        """A hash of the header. Given to `read_into` for each tensor in turn, it becomes the whole file's."""
        return xxhash.xxh3_64(self._header)

    def read_into(self, name: str, out: torch.Tensor, start: int = 0, checksum: xxhash.xxh3_64 | None = None) -> None:
        """Fill the contiguous `out` with the tensor's bytes from flat element `start` on."""
        offset = self._offsets[name] + start * self.tensors[name].dtype.itemsize
        remaining = bytes_of(out)
        while remaining:
            count = os.preadv(self._descriptor, [remaining[:_PIECE_BYTES]], offset)
            if not count:
                raise DamagedFileError(f"{self.path.name} was cut short while in use")
            if checksum is not None:
                checksum.update(remaining[:count])
            remaining, offset = remaining[count:], offset + count


def slice_buffer(dtype: torch.dtype) -> torch.Tensor:
    """A buffer for one slice, mapped outside the heap. See Note [Freed slices]."""
    mapping = mmap.mmap(-1, SLICE_ELEMENTS * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(mapping, dtype=dtype)


def write_file(path: Path, groups: Sequence[TensorGroup], metadata: Mapping[str, str] | None = None) -> str:
    """Write and sync a safetensors file, and return its checksum."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for tensor in (tensor for group in groups for tensor in group.tensors):
        offsets = [end, end + tensor.size_bytes]
        header[tensor.name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.size_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb", buffering=0) as file:
        writer = _Writer(file.fileno())
        writer.write(memoryview(len(text).to_bytes(8, "little") + text))
        for group in groups:
            expected_bytes = writer.written_bytes + group.size_bytes
            for part in group.data():
                writer.write(bytes_of(part.contiguous()))
            if writer.written_bytes != expected_bytes:
                raise RuntimeError(f"the data of {group.tensors[0].name} does not match its shape and dtype")
        writer.sync()
    return writer.checksum.hexdigest()


class _Writer:
    """Appends to a file and hashes it. It starts writeback early and syncs often, to keep the page cache small."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.checksum = xxhash.xxh3_64()
        self.written_bytes = self._started_bytes = self._synced_bytes = 0

    def write(self, data: memoryview) -> None:
        while data:
            count = os.write(self._descriptor, data[:_PIECE_BYTES])
            self.checksum.update(data[:count])
            data = data[count:]
            self.written_bytes += count
            if self.written_bytes - self._synced_bytes >= _DIRTY_LIMIT_BYTES:
                self.sync()
            elif self.written_bytes - self._started_bytes >= _WRITEBACK_BYTES:
                self._start_writeback(self._started_bytes)

    def sync(self) -> None:
        os.fsync(self._descriptor)
        self._start_writeback(self._synced_bytes)
        self._synced_bytes = self.written_bytes

    def _start_writeback(self, start: int) -> None:
        # Linux starts writing the range's dirty pages, without waiting for them, and drops its clean ones.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, start, self.written_bytes - start, os.POSIX_FADV_DONTNEED)
        self._started_bytes = self.written_bytes


def shard(groups: Iterable[TensorGroup], limit_bytes: int) -> list[list[TensorGroup]]:
    """Cut the groups into files of at most `limit_bytes`. A larger group gets a file to itself."""
    shards: list[list[TensorGroup]] = []
    size_bytes = 0
    for group in groups:
        if not shards or size_bytes + group.size_bytes > limit_bytes:
            shards.append([])
            size_bytes = 0
        shards[-1].append(group)
        size_bytes += group.size_bytes
    # With the widest elements first, tensors stay aligned for readers that map the file.
    return [sorted(groups, key=lambda group: -group.tensors[-1].dtype.itemsize) for groups in shards]


def write_files(folder: Path, shards: Mapping[str, Sequence[TensorGroup]], threads: int) -> dict[str, str]:
    """Write the files in parallel, and return their checksums by name.

    Each file gets one thread, since the kernel serialises writes to one file.
    """
    names = sorted(shards, key=lambda name: -sum(group.size_bytes for group in shards[name]))
    checksums = in_parallel(lambda name: write_file(folder / name, shards[name]), names, threads)
    return dict(zip(names, checksums, strict=True))


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Map over threads. After a failure or Ctrl-C, items not yet begun are dropped and no thread is left running."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="horizon-files")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def trim_heap() -> None:
    """Give freed memory back to the system. See Note [Freed slices]."""
    if _malloc_trim is not None:
        _malloc_trim(0)


def flat_slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(tensor.detach().reshape(-1).split(SLICE_ELEMENTS))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A view of a contiguous CPU tensor's memory."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
