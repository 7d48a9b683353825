"""Takes over, while a method is recorded, what Python's own library would do out of the recorder's sight."""

import builtins
import contextlib
import copy
import dataclasses
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msrl.engine.private.eager import replacing
from msrl.engine.recording import operators
from msrl.engine.recording.places import is_users
from msrl.engine.recording.recorder import Recorder, current


def _log(recorder: Recorder, original: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
    def log(*arguments: Any) -> None:
        again = vars(record) | {"args": arguments, "created": time.time()}
        original(logger, logging.makeLogRecord(again))

    if not is_users(record.pathname):
        return original(logger, record)
    operators.at_run_time(recorder, log, *(record.args if isinstance(record.args, tuple) else [record.args]))


def _warn(
    recorder: Recorder, original: Any, message: Any, category: Any = None, stacklevel: int = 1, **more: Any
) -> None:
    caller = recorder.caller()
    if not is_users(file := caller.f_code.co_filename):
        return original(message, category, stacklevel + 2, **more)
    line, names = caller.f_lineno, caller.f_globals

    def warn() -> None:
        seen = names.setdefault("__warningregistry__", {})
        warnings.warn_explicit(
            message, category or UserWarning, file, line, names.get("__name__", file), seen
        )

    operators.at_run_time(recorder, warn)


def _copied(recorder: Recorder, original: Any, thing: Any, *given: Any, **keywords: Any) -> Any:
    recorder.watcher.see(thing, "__dict__")
    return original(thing, *given, **keywords)


def _suppress(recorder: Recorder, original: Any, context: Any, *error: Any) -> Any:
    recorder.tries += -1 if error else 1
    return original(context, *error)


def _other_thread(recorder: Recorder, *_: Any, **__: Any) -> None:
    recorder.refuse("what another thread does cannot be compiled. Use an `ops.PyFunc`.")


def _by_name(original: Callable[..., Any]) -> Callable[..., Any]:
    """A line with `getattr` or the like does not show which attribute it uses."""

    def call(*given: Any) -> Any:
        frame = sys._getframe(1)
        if not given and original.__name__ == "vars":
            return frame.f_locals
        is_watched = frame.f_trace is not None or frame.f_globals is _DATACLASSES
        if is_watched and (recorder := current.get()):
            recorder.watcher.see(given[0], *(given[1:2] or original(*given)))
        return original(*given)

    return call


_DATACLASSES = vars(dataclasses)
_BUILTINS = {each.__name__: each for each in (getattr, hasattr, setattr, vars)}
_REPLACEMENTS = [
    (logging.Logger, "handle", _log),
    (warnings, "warn", _warn),
    (copy, "_reconstruct", _copied),
    (contextlib.suppress, "__enter__", _suppress),
    (contextlib.suppress, "__exit__", _suppress),
    (threading.Thread, "start", _other_thread),
    (ThreadPoolExecutor, "submit", _other_thread),
]


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with replacing(_REPLACEMENTS, current.get):
        builtins.__dict__.update({name: _by_name(original) for name, original in _BUILTINS.items()})
        try:
            yield
        finally:
            builtins.__dict__.update(_BUILTINS)
