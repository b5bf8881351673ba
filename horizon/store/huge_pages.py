"""Huge pages for a file in memory that several processes map.

Most distributions give such files none when they are first touched, whatever the mapping's advice. From Linux 6.1 a
process can ask for them afterwards, with `MADV_COLLAPSE`, provided that its mapping starts on a huge page's boundary.
"""

import ctypes
import functools
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

from horizon.store.arena import mapped

HUGE_PAGE_BYTES = 2 << 20
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
# Python's mmap module has neither.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def map_aligned(descriptor: int, size_bytes: int) -> Tensor:
    """The file as a tensor of bytes that starts on a huge page's boundary."""
    # The file replaces part of a longer mapping, which is never touched and unmaps both when its last view goes.
    room = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(room))
    start = -address % HUGE_PAGE_BYTES
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc().mmap(address + start, size_bytes, access, flags, descriptor, 0) != address + start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # With a storage of its own, since torch asks the storage's first byte whether a tensor is pinned.
    return torch.from_numpy(mapped(room).numpy()[start : start + size_bytes])


def make_huge(whole: Tensor, part: Tensor) -> tuple[int, int]:
    """Back with huge pages those of `whole` that begin in `part`. Gives how many were asked for, and how many made."""
    first = part.data_ptr() - whole.data_ptr()
    stop = min(first + part.nbytes, len(whole) - HUGE_PAGE_BYTES + 1)
    starts = range(first + -first % HUGE_PAGE_BYTES, stop, HUGE_PAGE_BYTES)
    if not starts or _setting("shmem_enabled") in ("always", "within_size", "advise", "force"):
        return len(starts), len(starts)  # Touching them is enough.
    if _setting("enabled") == "never":
        return len(starts), 0
    # The kernel needs one small page of each to start from, and keeps to that page's NUMA node.
    whole.numpy()[starts.start : starts.stop : HUGE_PAGE_BYTES].max()
    failed = _libc().madvise(whole.data_ptr() + starts.start, len(starts) * HUGE_PAGE_BYTES, _MADV_COLLAPSE)
    return len(starts), 0 if failed else len(starts)


@functools.cache
def _setting(name: str) -> str:
    """From a list such as `always [madvise] never`. With `enabled` at never, the machine's owner wants none."""
    path = _SETTINGS / name
    return path.read_text().partition("[")[2].partition("]")[0] if path.exists() else "never"


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
