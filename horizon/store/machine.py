"""What this process may really use: cores and memory, container limits counted, a C compiler and a cache folder."""

import atexit
import json
import math
import os
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import xxhash

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """CPU affinity capped by the cgroup quota. `OMP_NUM_THREADS` is ignored, because launchers set it to 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_host_bytes() -> int:
    """Memory that can still be allocated. The page cache counts as free, since the kernel gives it back."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdigit() and used:
            words = _words(group / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=True))
            cache = sum(
                int(statistics.get(f"total_{key}", statistics.get(key, 0))) for key in ("active_file", "inactive_file")
            )
            available = min(available, int(limit[0]) - int(used[0]) + cache)
    return available


def can_compile() -> bool:
    """Whether Triton will find what it builds its launchers with."""
    return missing_build_tool() is None


def missing_build_tool() -> str | None:
    """The name of what Triton would miss, if anything."""
    named = os.environ.get("CC", "").split()[:1]
    if not any(map(shutil.which, named or ["gcc", "clang"])):
        return f"C compiler (CC is {named[0]})" if named else "C compiler"
    # Debian's own scheme points into /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    added = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    folders = [sysconfig.get_paths(scheme)["include"], *filter(None, added)]
    if not any(os.access(Path(folder, "Python.h"), os.R_OK) for folder in folders):
        return f"Python.h (from python{sysconfig.get_python_version()}-dev or python3-devel)"
    return None


def ensure_triton_cache() -> None:
    """Triton runs no kernel without writing it to a cache, so it gets a temporary one if home is not writable."""
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    with suppress(OSError, RuntimeError):
        folder = Path.home() / ".triton/cache"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return
    os.environ["TRITON_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="horizon-triton-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)


def remembered(
    kind: str,
    key: Any,
    compute: Callable[[], Any],
    max_age_seconds: float = math.inf,
    worth_keeping: Callable[[Any], bool] = lambda result: True,
) -> Any:
    """What `compute` gave for this `key` in an earlier run, from the user's cache folder, or else what it gives now."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "horizon"
    except RuntimeError:  # A container's user may have no home.
        return compute()
    path = folder / f"{kind}-{xxhash.xxh3_64_hexdigest(json.dumps(key).encode())}.json"
    with suppress(OSError, ValueError):
        if abs(time.time() - path.stat().st_mtime) < max_age_seconds:
            return json.loads(path.read_bytes())
    result = compute()
    if worth_keeping(result):
        with suppress(OSError):  # Without a cache, the next run computes it again.
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result))
    return result


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit, under cgroup v2 or v1."""
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / level for level in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
