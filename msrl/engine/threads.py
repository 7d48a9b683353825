"""How many threads a program gets. MindSpore is not imported here."""

import os

from msrl.errors import UsageError

_MOST_THREADS, _MOST_DEFAULT_THREADS = 64, 4


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(sharers: int = 1) -> int:
    """`$MSRL_THREADS`, or a power of two that fits this process's part of the cores that it may use."""
    text = os.environ.get("MSRL_THREADS", "").strip()
    if not text:
        return min(1 << (max(available_cores() // sharers, 1).bit_length() - 1), _MOST_DEFAULT_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
        raise UsageError(f"MSRL_THREADS should be a whole number from 1 to {_MOST_THREADS}, not {text!r}.")
    return int(text)
