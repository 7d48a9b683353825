"""Ctrl-C and SIGTERM around graph calls.

Each graph call replaces the process's SIGINT handler, behind Python's back, with one that sends SIGTERM.
So Ctrl-C would kill the process with no clean-up, during the call and for ever after.
"""

import ctypes
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

# Unlike the signal module, these see the handler that is really installed, and work on any thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_SIGINT = int(signal.SIGINT)
_ECHO_SECONDS = 1.0  # a launcher that forwards Ctrl-C makes one key press arrive twice


def _compiling(frame: FrameType | None) -> bool:
    """An exception within MindSpore's compiler prints pages of errors, or is swallowed."""
    return frame is not None and any(
        caller.f_code.co_name == "compile" and caller.f_globals.get("__name__", "").startswith("mindspore.")
        for caller, _ in traceback.walk_stack(frame)
    )


class Interrupts:
    """Within this context Ctrl-C raises KeyboardInterrupt and SIGTERM raises SystemExit(143).

    A handler that the program installed itself is called in their place. With `defer`, the first signal only
    calls `defer(name)` and takes effect when the context ends; a second Ctrl-C does not wait.
    """

    def __init__(self, defer: Callable[[str], None] | None = None) -> None:
        self._defer = defer
        self._previous: dict[int, Any] = {}
        self._pending: int | None = None
        self._pending_since = 0.0
        self._installed = None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.getsignal(number)
                if previous is not None:  # None: not Python's, so Python could not put it back
                    self._previous[number] = previous
                    signal.signal(number, previous if previous is signal.SIG_IGN else self._handle)
        self._installed = _get_handler(_SIGINT)
        return self

    def reclaim(self) -> None:
        """Take Ctrl-C back after a graph call, and act on a signal that came while it compiled."""
        _set_handler(_SIGINT, self._installed)
        if self._pending is not None and self._defer is None:
            number, self._pending = self._pending, None
            self._deliver(number, None)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _set_handler(_SIGINT, self._installed)
        for number, previous in self._previous.items():
            signal.signal(number, previous)
        if self._pending is not None and kind is None:
            self._deliver(self._pending, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        in_graph_call = _get_handler(_SIGINT) != self._installed
        if (
            in_graph_call
            and self._previous.get(signal.SIGTERM) is signal.SIG_DFL
            and self._previous.get(signal.SIGINT, signal.SIG_IGN) is not signal.SIG_IGN
        ):
            number = signal.SIGINT  # nothing tells MindSpore's SIGTERM from a real one
        if self._defer is None and not _compiling(frame):
            self._pending = None
            self._deliver(number, frame)
        elif self._pending is None:
            self._pending, self._pending_since = number, time.monotonic()
            if self._defer:
                self._defer(signal.Signals(number).name)
        elif number == signal.SIGINT and time.monotonic() - self._pending_since > _ECHO_SECONDS:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if callable(previous):
            previous(number, frame)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            raise SystemExit(128 + number)
