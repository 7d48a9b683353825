"""Keeps built programs, so that a later process skips MindSpore's front end, the lowering and the C compiler.

The key is the recording, with the versions and the target. A program follows from those, so none is stale.
"""

import contextlib
import hashlib
import io
import logging
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import mindspore
import numpy as np
from filelock import FileLock

from msrl.engine import private, verify
from msrl.engine.cache_folder import cache_folder, note_use, trim, unusable_cache, write_atomically
from msrl.engine.errors import NativeUnavailable
from msrl.engine.recording.source import Source
from msrl.errors import UsageError, suggestion

MODES = ("on", "off", "check")
_LONGEST_WAIT = 60
_log = logging.getLogger("msrl.cache")
# Taken now, since the files may change while this process goes on.
_ENGINE = hashlib.sha256(
    b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*")) if x.suffix in (".py", ".h"))
).hexdigest()


def mode() -> str:
    """`$MSRL_PROGRAM_CACHE`. By default it is on, unless programs are to be verified as they are made."""
    default = "off" if verify.is_requested() else "on"
    chosen = os.environ.get("MSRL_PROGRAM_CACHE", "").strip().lower() or default
    if chosen not in MODES:
        raise UsageError(f"MSRL_PROGRAM_CACHE is {chosen!r}. {suggestion(chosen, MODES)}")
    return chosen


def _file(kind: str, *key: Any) -> Path:
    digest = hashlib.sha256(repr((_ENGINE, sys.version, key)).encode()).hexdigest()
    return cache_folder() / "programs" / f"{digest[:32]}.{kind}"


def _read(file: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    try:
        content = file.read_bytes()
    except OSError:
        return None
    note_use(file)
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, hashlib.sha256(content).digest() + content)
    trim()


def kept_code(make: Callable[[], CodeType | None], *key: Any) -> CodeType | None:
    """Python code that follows from `key`, as `__pycache__` keeps it."""
    file = None
    with contextlib.suppress(OSError, AttributeError, NativeUnavailable):  # the graph engine needs no cache
        file = _file("code", sys.flags.optimize, *key) if mode() == "on" else None
    if content := file and _read(file):
        return marshal.loads(content)
    code = make()
    with contextlib.suppress(OSError):
        if file:
            _write(file, marshal.dumps(code))
    return code


class Entry:
    """A recording's place in the cache. `options` are what else shapes its program."""

    def __init__(self, source: Source, name: str, options: Any) -> None:
        # A file has the places of these, and another process puts its own there.
        self._objects = [*source.parameters, *map(private.host_function, source.host_functions)]
        self._name, versions = name, (mindspore.__version__, np.__version__, private.compiler_options())
        try:
            self._file = _file("program", source.digest, versions, options, verify.is_requested())
        except OSError as error:
            raise unusable_cache(error) from error

    def _find(self) -> Any:
        """A pickle is no risk here, beside the libraries that run."""
        if (content := _read(self._file)) is None:
            return None
        reader = pickle.Unpickler(io.BytesIO(content))
        reader.persistent_load = self._objects.__getitem__  # type: ignore[method-assign]
        return reader.load()

    @contextlib.contextmanager
    def claim(self) -> Iterator[Any]:
        """What `keep` was given, or None. Processes that come while the caller compiles wait for that."""
        with contextlib.ExitStack() as held:
            if (found := self._find()) is None:
                with contextlib.suppress(OSError):  # a mount without locks, or a long wait
                    self._file.parent.mkdir(exist_ok=True)
                    lock = FileLock(self._file.with_suffix(".lock"), fallback_to_soft=False)
                    held.enter_context(lock.acquire(timeout=_LONGEST_WAIT))
                found = self._find()
            _log.debug("%s %s the cache", self._name, "comes from" if found else "is not in")
            yield found

    def keep(self, built: Any) -> None:
        places, content = {id(each): k for k, each in enumerate(self._objects)}, io.BytesIO()
        writer = pickle.Pickler(content, protocol=5)
        writer.persistent_id = lambda thing: places.get(id(thing))  # type: ignore[method-assign]
        try:
            writer.dump(built)
            _write(self._file, content.getvalue())
        except (OSError, AttributeError, pickle.PicklingError) as reason:  # such as a collective's function
            _log.info("%s is compiled at each start: %s", self._name, reason)
