"""The folder that keeps builds between processes, and its size limit."""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import platformdirs

from msrl.engine.errors import NativeUnavailable
from msrl.errors import UsageError

_USUAL_MEGABYTES = 1024
_BYTES_FOR_A_SECOND = 20 << 20  # of the limit, for each second between two trims, which read the whole folder
_SECONDS_IN_USE = 2.0  # for so long after a use, another process may be about to load an entry
_ENTRY = re.compile(r"(?:msrl_env_)?([0-9a-f]{32})\.")  # the files of one entry begin with one digest


def cache_folder() -> Path:
    """`$MSRL_CACHE_DIR`, or the user's cache. We run code from it, so nobody else may write there."""
    folder = (
        Path(os.environ.get("MSRL_CACHE_DIR") or platformdirs.user_cache_dir("msrl")).expanduser().absolute()
    )
    folder /= "native"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise NativeUnavailable(
            f"others can write to the build cache {folder}: set MSRL_CACHE_DIR to your own"
        )
    return folder


def unusable_cache(error: OSError) -> NativeUnavailable:
    return NativeUnavailable(f"the build cache cannot be used ({error}): set MSRL_CACHE_DIR")


def write_atomically(file: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        Path(scratch, "new").write_bytes(content)
        Path(scratch, "new").replace(file)


def note_use(file: Path) -> None:
    """An entry's last use is the newest change to one of its files. Few mounts note when a file is read."""
    with contextlib.suppress(OSError):
        file.touch()


def size_limit() -> int:
    """In bytes, from `$MSRL_CACHE_MB`."""
    text = os.environ.get("MSRL_CACHE_MB", "").strip() or str(_USUAL_MEGABYTES)
    if not text.isdecimal():
        raise UsageError(f"MSRL_CACHE_MB must be a whole number of MiB, such as 500, and not {text!r}.")
    return int(text) << 20


def trim() -> None:
    """After adding to the cache: drop the entries that were used least recently, until the rest fit."""
    limit, now, stamp = size_limit(), time.time(), cache_folder() / "trimmed"
    if stamp.exists() and 0 <= now - stamp.stat().st_mtime < limit / _BYTES_FOR_A_SECOND:
        return
    note_use(stamp)
    entries: dict[str, dict[str, os.stat_result]] = {}
    for folder, _, names in os.walk(cache_folder()):
        for found in filter(None, map(_ENTRY.match, names)):
            with contextlib.suppress(OSError):  # another process trims too
                path = os.path.join(folder, found.string)
                entries.setdefault(found[1], {})[path] = os.stat(path)
    excess = sum(status.st_size for files in entries.values() for status in files.values()) - limit
    for files in sorted(entries.values(), key=_last_use):
        if excess <= 0 or now - _last_use(files) < _SECONDS_IN_USE:
            break
        for path, status in files.items():
            with contextlib.suppress(OSError):
                os.unlink(path)
            excess -= status.st_size


def _last_use(files: dict[str, os.stat_result]) -> float:
    return max((status.st_mtime for status in files.values()), default=0.0)
