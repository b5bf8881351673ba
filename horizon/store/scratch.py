"""Temporary files at `offload.disk_path`, read and written with direct I/O, which bypasses the page cache.

Note [Whole pages]
Direct I/O moves whole pages between aligned places. So a range of the file lies in its buffer at the same offset within
a page as in the file, and the buffer has room for the pages at either end. Reading fills those too. Writing a part of
a page reads the page again under a lock, because another thread may own the rest of it.
"""

import errno
import fcntl
import logging
import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from torch import Tensor

from horizon.errors import HorizonError, UsageError
from horizon.store.arena import Arena

logger = logging.getLogger(__name__)

PAGE_BYTES = 4096


def whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


def page_start(offset_bytes: int) -> int:
    return offset_bytes // PAGE_BYTES * PAGE_BYTES


def free_bytes(folder: str) -> int:
    """The free space at `offload.disk_path`, which need not exist yet."""
    if not hasattr(os, "O_DIRECT"):
        raise UsageError("The disk tier needs Linux: remove offload.disk_path")
    existing = _nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"offload.disk_path {folder} is no folder that can be written: choose another")
    return shutil.disk_usage(existing).free


def same_disk(folder: str, other: Path) -> bool:
    return _nearest_existing(folder).stat().st_dev == other.stat().st_dev


def _nearest_existing(folder: str) -> Path:
    path = Path(folder).resolve()
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))


class ScratchFile:
    """An unnamed file that starts as zeros, and vanishes however the process ends. See Note [Whole pages]."""

    def __init__(self, folder: str, reserved_bytes: int = 0) -> None:
        self._folder = folder
        self._lock, self._page = threading.Lock(), Arena(PAGE_BYTES).bytes
        with self._translating_errors():
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            if reserved_bytes:
                os.posix_fallocate(self._file.fileno(), 0, reserved_bytes)
        self._direct = _bypass_cache(self._file.fileno())
        _warn_if_in_memory(folder)

    def read(self, offset_bytes: int, pages: Tensor) -> None:
        """Fill whole pages."""
        with self._translating_errors():
            self._move_all(os.preadv, offset_bytes, pages)
            self._drop_from_cache(offset_bytes, len(pages))

    def write(self, offset_bytes: int, pages: Tensor, changed: slice = slice(None)) -> None:
        """Write the `changed` bytes of whole pages."""
        start, stop, _ = changed.indices(len(pages))
        first = min(whole_pages(start), stop)
        last = max(page_start(stop), first)
        self._write_pages(offset_bytes + first, pages[first:last])
        for begin, end in ((start, first), (last, stop)):
            if begin < end:
                origin = page_start(begin)
                with self._lock:
                    self.read(offset_bytes + origin, self._page)
                    self._page[begin - origin : end - origin] = pages[begin:end]
                    self._write_pages(offset_bytes + origin, self._page)

    def close(self) -> None:
        self._file.close()

    def _write_pages(self, offset_bytes: int, pages: Tensor) -> None:
        with self._translating_errors():
            self._move_all(os.pwritev, offset_bytes, pages)
            if len(pages) and not self._direct:
                os.fdatasync(self._file.fileno())
                self._drop_from_cache(offset_bytes, len(pages))

    def _move_all(self, move: Callable[[int, list[memoryview], int], int], offset_bytes: int, pages: Tensor) -> None:
        """One system call may move fewer bytes than it was asked to."""
        remaining = pages.numpy().data
        while remaining:
            if not (count := move(self._file.fileno(), [remaining], offset_bytes)):
                raise OSError(errno.EIO, "a scratch file was cut short")
            remaining, offset_bytes = remaining[count:], offset_bytes + count

    def _drop_from_cache(self, offset_bytes: int, size_bytes: int) -> None:
        if not self._direct:
            os.posix_fadvise(self._file.fileno(), offset_bytes, size_bytes, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else f"failed ({error.strerror})"
            raise HorizonError(
                f"The disk of offload.disk_path {self._folder} {cause}. "
                "Checkpoints are intact: mend that or choose another folder, then resume"
            ) from error


class BufferPool:
    """A pool of page-aligned buffers. It grows to as many as are borrowed at one time."""

    def __init__(self, size_bytes: int, *, pinned: bool = False, reserved: int = 0) -> None:
        """`reserved` buffers are allocated now. Pinning stalls the GPU, so it is better done before the first step."""
        self._size_bytes, self._pinned = size_bytes, pinned
        self._free: queue.SimpleQueue[Arena] = queue.SimpleQueue()
        for _ in range(reserved):
            self._free.put(Arena(self._size_bytes, pinned=self._pinned))

    @contextmanager
    def borrow(self, size_bytes: int) -> Iterator[Tensor]:
        """A request past the usual size gets a buffer that is not kept."""
        arena = None
        if size_bytes <= self._size_bytes:
            with suppress(queue.Empty):
                arena = self._free.get_nowait()
        arena = arena or Arena(max(size_bytes, self._size_bytes), pinned=self._pinned)
        yield arena.bytes[:size_bytes]
        if size_bytes <= self._size_bytes:
            self._free.put(arena)


def _bypass_cache(descriptor: int) -> bool:
    """Turn on direct I/O, and say whether that worked. Without it, each range is synced and dropped from the cache."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
    except OSError:
        logger.info("offload.disk_path has no direct I/O, so the disk tier is slower than the disk.")
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or the kernel would read ahead into the cache
        return False
    return True


def _warn_if_in_memory(folder: str) -> None:
    path = Path(folder).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    if next((mounts[place] for place in (path, *path.parents) if place in mounts), None) in ("tmpfs", "ramfs"):
        logger.warning("offload.disk_path %s is itself in memory, so it saves none: choose a folder on a disk.", folder)
