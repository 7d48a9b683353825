"""Keeps built programs, so that a later process skips MindSpore's front end, the lowering and the C compiler.

A stale program would be a silent wrong result. So an entry's key is the Fingerprint of all that its code can
reach, and a graph that has none is never kept. Only compiling tells which code that is, so a folder for each
outline of a graph lists the Mentions of those that were compiled, and a lookup tries each.
"""

import ast
import contextlib
import hashlib
import inspect
import io
import logging
import os
import pickle
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mindspore
import numpy as np
from filelock import FileLock
from mindspore import Parameter, Tensor, nn

from msrl.engine import private, verify
from msrl.engine.c.build import cache_folder, unusable_cache, write_atomically
from msrl.engine.cache import libraries
from msrl.engine.cache.fingerprint import Fingerprint, Snapshot, snapshot
from msrl.engine.cache.mentions import Mentions, digest
from msrl.engine.errors import Unaccountable
from msrl.errors import UsageError, suggestion

MODES = ("on", "off", "check")
_MOST_TRIES, _LONGEST_WAIT = 8, 60
_log = logging.getLogger("msrl.cache")


def _digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _package_digest() -> str:
    root = Path(__file__).parents[2]
    files = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    return _digest_of(b"".join(file.read_bytes() for file in sorted(files) if file.suffix in (".py", ".h")))


_PACKAGE = _package_digest()  # now, since the files may change while this process goes on


def _programs() -> Path:
    try:
        return cache_folder() / "programs"
    except OSError as error:
        raise unusable_cache(error) from error


def mode() -> str:
    """`$MSRL_PROGRAM_CACHE`. By default it is on, unless programs are to be verified as they are made."""
    default = "off" if verify.is_requested() else "on"
    chosen = os.environ.get("MSRL_PROGRAM_CACHE", "").strip().lower() or default
    if chosen not in MODES:
        raise UsageError(f"MSRL_PROGRAM_CACHE is {chosen!r}. {suggestion(chosen, MODES)}")
    return chosen


class Entry:
    """The place in the cache of `cell.construct` for some arguments. `options` are what else shapes it."""

    def __init__(self, cell: nn.Cell, function: Any, arguments: Sequence[Tensor], options: Any) -> None:
        self._cell, self._name = cell, function.__qualname__
        self._before: Snapshot = {}
        tree = [each for _, each in cell.cells_and_names()]
        outline = (
            (_PACKAGE, sys.version, mindspore.__version__, np.__version__, private.compiler_options()),
            (function.__module__, digest(code) if (code := getattr(function, "__code__", None)) else None),
            (options, verify.is_requested(), [(x.shape, str(x.dtype)) for x in arguments]),
            [type(each).__qualname__ for each in tree],
            [parameter.shape for parameter in cell.get_parameters()],
        )
        self._folder = _programs() / _digest_of(repr(outline).encode())

    def find(self) -> Any:
        """What `keep` was given for the same graph, with this process's objects in it. Or None."""
        for file in _newest_first(self._folder.glob("*.mentions"))[:_MOST_TRIES]:
            if (mentions := _read(file, [])) is None:
                continue
            with contextlib.suppress(Exception):  # see `keep`
                now = Fingerprint(self._cell, mentions)
                found = _read(file.with_name(f"{file.stem}-{now.digest}.program"), now.objects)
                if found is not None:
                    _log.debug("%s comes from the cache", self._name)
                    return found
        _log.debug("%s is not in the cache", self._name)
        return None

    @contextlib.contextmanager
    def claim(self) -> Iterator[Any]:
        """Like `find`. If the caller is to compile, processes that come meanwhile wait for its result."""
        lock = FileLock(self._folder.with_suffix(".lock"), fallback_to_soft=False)
        with contextlib.ExitStack() as held:
            if (found := self.find()) is None:
                with contextlib.suppress(OSError):  # a mount without locks, or a long wait
                    self._folder.parent.mkdir(exist_ok=True)
                    try:
                        held.enter_context(lock.acquire(timeout=0))
                    except TimeoutError:  # it may be another graph, so those who wait form no queue
                        with lock.acquire(timeout=_LONGEST_WAIT):
                            pass
                        found = self.find()
            self._before = snapshot(self._cell) if found is None or mode() == "check" else {}
            yield found

    def keep(self, built: Any, parsed: private.Parsed) -> None:
        """Parameters, Cells and functions in `built` are stored as their places in the fingerprint."""
        try:
            mentions, fingerprint = self._account_for(parsed)
            # MindSpore makes some of its own layers while it compiles, and nobody can change those later.
            built.parsed.cells = [
                cell
                for cell in parsed.cells
                if id(cell) in fingerprint.places or not libraries.is_library(type(cell))
            ]
            program, listed = _pickled(built, fingerprint.places), _pickled(mentions, {})
            stem = _digest_of(repr([sorted(part) for part in vars(mentions).values()]).encode())
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / f"{stem}-{fingerprint.digest}.program", program)
            write_atomically(self._folder / f"{stem}.mentions", listed)
        except Exception as reason:  # a user's object can raise anything, and the graph runs all the same
            _log.info("%s is compiled at each start: %s", self._name, reason)

    def _account_for(self, parsed: private.Parsed) -> tuple[Mentions, Fingerprint]:
        """The compiler has parsed some functions. It may have run others, and those that they call."""
        mentions, called = Mentions(), set[str]()
        for function, tree in parsed.functions.items():
            mentions.add(function, tree)
        while True:
            fingerprint = Fingerprint(self._cell, mentions, self._before)
            others = _outside_libraries(fingerprint.functions)
            run = _outside_libraries(fingerprint.run_as_python)
            run += [each for each in others if each.__name__ in called]
            for function in run + [each for each in others if _may_have_run(each, parsed)]:
                if libraries.is_users(function):
                    raise Unaccountable(f"the compiler may run {function.__qualname__} as Python")
            new = {each for each in run if digest(each.__code__) not in mentions.chains}
            if not new:
                break
            for function in new:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
                called |= mentions.add(function, tree)
        reached = {each.__code__ for each in fingerprint.functions}
        for function in _outside_libraries(parsed.functions):
            if function.__code__ not in reached:
                raise Unaccountable(f"it is not plain how it comes to call {function.__qualname__}")
        return mentions, fingerprint


def _outside_libraries(functions: Iterable[types.FunctionType]) -> list[types.FunctionType]:
    """Without the engine's own too, which are a part of the compiler."""
    return [
        each
        for each in functions
        if not libraries.is_library(each) and not each.__globals__["__name__"].startswith("msrl.engine.")
    ]


def _may_have_run(function: types.FunctionType, parsed: private.Parsed) -> bool:
    """A method is parsed or unused. A function that was not parsed may have been left to Python."""
    is_method = function.__code__.co_varnames[:1] == ("self",)
    return not is_method and function not in parsed.functions


def _newest_first(files: Iterable[Path]) -> list[Path]:
    try:
        return sorted(files, key=lambda file: -file.stat().st_mtime_ns)
    except OSError:  # the cache is being deleted
        return []


def _pickled(value: Any, places: dict[int, int]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            is_callable = callable(thing) and not isinstance(thing, type) and not libraries.is_library(thing)
            if not (isinstance(thing, Parameter | nn.Cell) or is_callable):
                return None
            if id(thing) not in places:
                raise Unaccountable(f"it is not plain how it comes to use {thing!r:.80}")
            return places[id(thing)]

    content = io.BytesIO()
    Pickler(content, protocol=5).dump(value)
    return hashlib.sha256(content.getvalue()).digest() + content.getvalue()


def _read(file: Path, objects: list[Any]) -> Any:
    """None for a file that is missing or damaged. A pickle is no risk here, beside the libraries that run."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return objects[place]

    try:
        content = file.read_bytes()
    except OSError:
        return None
    is_whole = hashlib.sha256(content[32:]).digest() == content[:32]
    return Unpickler(io.BytesIO(content[32:])).load() if is_whole else None
