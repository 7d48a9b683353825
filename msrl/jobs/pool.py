"""Runs functions in processes of their own, a few at a time. `--seeds` and local sweeps train on it.

No task can affect another. Each forks from a process that has done the imports and nothing else.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

_PRELOADED = ["msrl.agent.loading", "msrl.doctor.first_update", "tensorboardX"]
_parent: Connection  # in a task's process

#: Gets a task's key, and the kind and content of a message. A task's last is its "result", the traceback of
#: an "exception", or why it "died". Before that come a "warning" and whatever it gives to `tell`.
Listener = Callable[[Any, str, Any], None]


class _Running(NamedTuple):
    key: Hashable
    process: Any
    slot: int


class Pool:
    """Add a task as `waiting[key] = function`, also while it runs. Each gets `threads` threads.

    With `numbers_slots`, a function is given a number below `at_once` that no other running one has.
    """

    def __init__(self, at_once: int, threads: int, *, numbers_slots: bool = False) -> None:
        self.waiting: dict[Any, Callable[..., Any]] = {}
        self._at_once, self._threads, self._numbers_slots = at_once, threads, numbers_slots
        self._running: dict[Any, _Running] = {}  # by our end of its pipe
        self._answered: set[Any] = set()
        self._context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        self._context.set_forkserver_preload(_PRELOADED)

    def run(self, hear: Listener, each_second: Callable[[], None] = lambda: None) -> None:
        """Until no task is left. However it ends, it waits for the tasks to save and stop."""
        try:
            while self.waiting or self._running:
                while self.waiting and len(self._running) < self._at_once:
                    self._start(next(iter(self.waiting)))
                self._listen(hear)
                each_second()
        finally:
            for running in self._running.values():
                running.process.terminate()
            while self._running:
                self._listen(lambda *_: None)

    def _start(self, key: Hashable) -> None:
        slot = min(set(range(self._at_once)) - {running.slot for running in self._running.values()})
        variables = os.environ | {"MSRL_THREADS": str(self._threads)}
        task = self.waiting.pop(key), (slot,) if self._numbers_slots else ()
        ours, theirs = self._context.Pipe(duplex=False)
        with theirs:
            process = self._context.Process(
                target=_serve, args=(theirs, variables, sys.stdout is sys.stderr, *task)
            )
            process.start()
        self._running[ours] = _Running(key, process, slot)

    def _listen(self, hear: Listener) -> None:
        ready = wait([*self._running, *(running.process.sentinel for running in self._running.values())], 1)
        for pipe, (key, process, _) in list(self._running.items()):
            for kind, content in _messages(pipe):
                if kind in ("result", "exception"):
                    self._answered.add(pipe)
                hear(key, kind, content)
            if process.sentinel in ready:
                process.join()
                del self._running[pipe]
                pipe.close()
                if pipe not in self._answered:
                    hear(key, "died", f"Its process ended with status {process.exitcode}.")


def _messages(pipe: Connection) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(EOFError):
        while pipe.poll():
            yield pipe.recv()


@contextlib.contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """So that a pool's tasks are stopped too."""
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))  # a graph call may have taken it
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


# In a task's process.


def tell(kind: str, content: Any) -> None:
    _parent.send((kind, content))


def _end_with_parent() -> None:
    """After `kill -9` of the parent, the same command must find no run still locked."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _serve(
    parent: Connection, variables: dict[str, str], prints_to_stderr: bool, function: Any, arguments: Any
) -> None:
    global _parent
    _parent = parent
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(variables)
    sys.stdout = sys.stderr if prints_to_stderr else sys.stdout
    warnings.showwarning = lambda message, *_, **__: tell("warning", str(message))
    try:
        tell("result", function(*arguments))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        tell("exception", traceback.format_exc().rstrip())
