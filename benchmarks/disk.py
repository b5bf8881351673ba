"""What share of the disk's speed does the disk tier reach, and does it leave the page cache alone?

    python -m benchmarks.disk --disk /path/on/the/disk

The disk's speed is that of `dd`-like direct I/O on a file of the same size: the better of one stream and of eight,
for writing and for reading. The tier updates a store whose whole state is on the disk, and moves blocks' inputs there
and back. Its share is the time that the disk needs for those bytes over the time taken. The exit status is 1 below 70%.
"""

import argparse
import json
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks import environment  # noqa: E402
from benchmarks.kernels import FORMATS, fill, new_layout, update_seconds  # noqa: E402
from horizon.optim import Optimizer  # noqa: E402
from horizon.store.disk import DiskStore  # noqa: E402
from horizon.store.machine import usable_cores  # noqa: E402
from horizon.stream.disk_stash import DiskStash  # noqa: E402

LEAST_SHARE = 0.7
_PIECE_BYTES = 16 << 20
_INPUT_BYTES = 128 << 20
_TENSOR_ELEMENTS = 16 << 20


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def disk_rates(folder: str, size_bytes: int) -> dict[str, float]:
    """In bytes a second, measured without Horizon's code."""
    rates = {"write": 0.0, "read": 0.0}
    buffers = [mmap.mmap(-1, _PIECE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) for _ in range(8)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)  # as the tier's are, or the disk would get smaller requests than from it
        buffer.write(os.urandom(_PIECE_BYTES))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)

        def sweep(move: Callable[..., int], streams: int) -> float:
            def stream(index: int) -> None:
                for offset in range(index * _PIECE_BYTES, size_bytes, streams * _PIECE_BYTES):
                    move(descriptor, [buffers[index]], offset)

            with ThreadPoolExecutor(streams) as pool:
                return size_bytes / timed(lambda: list(pool.map(stream, range(streams))))

        for streams in (8, 1, 8):
            for name, move in (("write", os.pwritev), ("read", os.preadv)):
                rates[name] = max(rates[name], sweep(move, streams))
        os.close(descriptor)
    return rates


def state_row(folder: str, size_bytes: int, name: str) -> dict[str, float]:
    tensors = max(1, size_bytes // new_layout(FORMATS[name], 1, _TENSOR_ELEMENTS).state_bytes)
    layout = new_layout(FORMATS[name], tensors, _TENSOR_ELEMENTS)
    store = fill(DiskStore(layout, folder, layout.state_bytes))
    queue, cached_bytes = Optimizer(store, usable_cores()), psutil.virtual_memory().cached
    # The first update reads parts of the file that were never written, which costs nothing.
    seconds = [update_seconds(queue, set(store.steps)) for _ in range(2)][-1]
    growth_bytes = psutil.virtual_memory().cached - cached_bytes
    queue.close()
    store.close()
    return {"bytes_each_way": layout.state_bytes, "seconds": seconds, "page_cache_growth_bytes": growth_bytes}


def inputs_row(folder: str, size_bytes: int) -> dict[str, float]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stash, tensor = DiskStash(device, folder), torch.randint(256, (_INPUT_BYTES,), dtype=torch.uint8, device=device)
    offsets = [stash.take(_INPUT_BYTES).offset_bytes for _ in range(max(1, size_bytes // _INPUT_BYTES))]

    def wave() -> None:
        for offset in offsets:
            stash.write(offset, tensor)
        for offset in reversed(offsets):
            stash.read(offset, tensor)

    cached_bytes = psutil.virtual_memory().cached
    seconds = [timed(wave) for _ in range(2)][-1]
    growth_bytes = psutil.virtual_memory().cached - cached_bytes
    stash.close()
    return {"bytes_each_way": len(offsets) * _INPUT_BYTES, "seconds": seconds, "page_cache_growth_bytes": growth_bytes}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--disk", default=".", help="a folder on the disk")
    parser.add_argument("--gib", type=float, default=2, help="the size of each file")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/disk.json")
    options = parser.parse_args()
    size_bytes = max(1, int(options.gib * 2**30) // _PIECE_BYTES) * _PIECE_BYTES
    rates = disk_rates(options.disk, size_bytes)
    print(f"The disk writes {rates['write'] / 1e9:.2f} GB/s and reads {rates['read'] / 1e9:.2f} GB/s")
    rows = {
        "exact state": state_row(options.disk, size_bytes, "exact"),
        "compact state": state_row(options.disk, size_bytes, "both"),
        "inputs": inputs_row(options.disk, size_bytes),
    }
    for name, row in rows.items():
        row["share"] = sum(row["bytes_each_way"] / rate for rate in rates.values()) / row["seconds"]
        print(f"{name:14} {row['share']:4.0%}; the page cache grew by {row['page_cache_growth_bytes'] >> 20} MiB")
    passed = all(row["share"] >= LEAST_SHARE for row in rows.values())
    result = {"passed": passed, "disk_bytes_per_second": rates, "rows": rows}
    result |= {"hardware": environment.hardware(), "versions": environment.versions(), "run": environment.run_id()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
