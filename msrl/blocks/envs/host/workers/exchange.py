"""The memory through which a pool and its workers exchange steps.

Counters in it say what has been asked for and what is done. A semaphore only wakes the side that waits, so
a signal that an interrupt has swallowed costs a moment, and never a step.
"""

import _multiprocessing
import contextlib
import math
import mmap
import os
import secrets
import tempfile
from typing import IO, Any

import numpy as np

Layout = list[tuple[tuple[int, ...], str]]  # the shape and the dtype of each array

_CACHE_LINE = 64
_COUNTING = 1  # the kind of a SemLock that is a semaphore
_SemLock: Any = _multiprocessing.SemLock


def shared_file() -> IO[bytes]:
    """A file without a name, so that nothing stays behind after a kill."""
    return tempfile.TemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)


def _sizes(layout: Layout) -> list[int]:
    sizes = (math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout)
    return [-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes]


def allocate(file: IO[bytes], layout: Layout) -> None:
    """Written now, since memory that runs out later, under a mapping, ends the process."""
    file.write(bytes(sum(_sizes(layout))))
    file.flush()


def arrays_in(descriptor: int, layout: Layout) -> list[np.ndarray]:
    sizes = _sizes(layout)
    memory, starts = mmap.mmap(descriptor, sum(sizes)), np.cumsum([0, *sizes]).tolist()
    return [
        np.ndarray(shape, dtype, memory, start) for (shape, dtype), start in zip(layout, starts, strict=False)
    ]


class NamedSemaphore:
    """A semaphore that a fresh interpreter can open. Those of `multiprocessing` are for its children."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or f"/msrl-{secrets.token_hex(8)}"
        if name is None:
            semaphore = _SemLock(_COUNTING, 0, _SemLock.SEM_VALUE_MAX, self.name, False)
        else:
            semaphore = _SemLock._rebuild(0, _COUNTING, _SemLock.SEM_VALUE_MAX, name)
        self.release, self.acquire = semaphore.release, semaphore.acquire

    def forget_name(self) -> None:
        """Once both sides have it. It then lasts as long as they do."""
        with contextlib.suppress(FileNotFoundError):
            _multiprocessing.sem_unlink(self.name)
