"""Refusing an allocation that cannot fit, before it is made, and giving freed memory back.

Linux hands out zeroed memory without backing it, so an oversized buffer would be allocated without
complaint and get the process killed hours later, as it fills.
"""

import ctypes
import platform
from pathlib import Path, PurePosixPath

import psutil

from msrl.errors import UsageError

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _cgroup_limits() -> list[int]:
    """The limits of this process's control group and of those above it, in versions 2 and 1."""
    limits = []
    for line in _lines(_CGROUP_MEMBERSHIP):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (
            (_CGROUP_ROOT / "memory", "memory.limit_in_bytes")
            if controllers
            else (_CGROUP_ROOT, "memory.max")
        )
        relative = PurePosixPath(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            limits += [int(text) for text in _lines(root / folder / name) if text.isdigit()]
    return limits


def _size(n_bytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB")):
        if n_bytes >= 1024**power:
            return f"{n_bytes / 1024**power:,.1f} {unit}"
    return f"{n_bytes:,} bytes"


def require_memory(n_bytes: int, what: str) -> None:
    """Raise UsageError if `what`, such as "A replay buffer with buffer_size=1000000", can never fit."""
    machine = psutil.virtual_memory().total
    limit = min([machine, *_cgroup_limits()])
    if n_bytes > limit:
        holder = "this machine has" if limit == machine else "this container or job is limited to"
        raise UsageError(
            f"{what} would need {_size(n_bytes)} of memory, and {holder} {_size(limit)}. Make it smaller."
        )


def give_back_freed_memory() -> None:
    """Compiling frees many small blocks between ones that last, and glibc keeps their pages until asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
