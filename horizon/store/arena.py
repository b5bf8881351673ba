"""Flat host memory of an exact size. Torch's own pinned allocator would round each size up to a power of two."""

import contextlib
import functools
import logging
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from horizon.store.machine import usable_cores

logger = logging.getLogger(__name__)

_TOUCH_BYTES = 64 << 20


class Arena:
    """One flat allocation of zeroed host memory, on huge pages. It lives as long as any view of `bytes` does."""

    def __init__(self, size_bytes: int, *, pinned: bool = False) -> None:
        self.bytes = mapped(mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))[:size_bytes]
        # Faulting the pages in now, on every core, keeps that cost out of pinning and out of the first update.
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(lambda part: part.numpy()[:: mmap.PAGESIZE].fill(0), self.bytes.split(_TOUCH_BYTES)))
        if pinned and size_bytes:
            self._pin()

    def _pin(self) -> None:
        """Lock the pages, so that copies to and from a GPU are direct and asynchronous."""
        # On a thread of its own: CUDA keeps a failure as that thread's last error, and torch's next launch would raise.
        device = torch.cuda.current_device()
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
            status = thread.submit(_register, self.bytes).result()
        if status:
            _warn_unpinned(status)
        else:
            # The finalizer holds the bytes, so they are unregistered before they are unmapped.
            weakref.finalize(self, _unregister, self.bytes).atexit = False


def mapped(mapping: mmap.mmap) -> torch.Tensor:
    """The mapping as a tensor of bytes, on huge pages and hidden from forked children."""
    # Both are advice that a kernel may lack. A forked child, such as a tokenising worker, has no use for the
    # store, and sharing it copy-on-write would make the next update duplicate every page.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(getattr(mmap, advice))
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _register(memory: torch.Tensor) -> int:
    return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0))


def _unregister(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


@functools.cache
def _warn_unpinned(status: int) -> None:
    logger.warning(
        "Host memory could not be pinned (CUDA error %d). Copies go through the driver's small staging buffers "
        "instead, which gives the same results more slowly; check `ulimit -l`",
        status,
    )
