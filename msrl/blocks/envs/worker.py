"""One subprocess that steps environments, and its parent's end of the pipe. MindSpore is not imported here.

A worker is a fresh interpreter that gets its factory by cloudpickle. A fork would inherit MindSpore's
threads in mid-flight, and multiprocessing's spawn would run the user's script again.
"""

import contextlib
import io
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from msrl.blocks.envs import sources
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.generators import reseed_copies, seed_globals
from msrl.blocks.envs.prepare import open_runner
from msrl.blocks.envs.runner import Runner

_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"
_FACTS = ("observation_spec", "action_spec", "max_episode_steps", "spaces", "reports", "running_statistics")
_WATCH_SECONDS = 0.2
GRACE_SECONDS = 3.0  # for an environment to close, before its worker is killed


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, shown as that exception's cause."""


class Worker:
    """The parent's end of one subprocess, which steps the environments `rows` of the batch."""

    def __init__(self, rows: slice) -> None:
        self.rows = rows
        self.unanswered = 0
        self.reaped = False
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # The terminal's Ctrl-C is for the parent, which saves first.
            )
        self.readable = select.poll()
        self.readable.register(self.connection, select.POLLIN)

    def ask(self, method: str, argument: Any) -> None:
        while self.unanswered:  # An error or an interrupt kept the last answer from being read.
            self._receive()
        try:
            self.connection.send((method, argument))
        except OSError:
            raise self.died() from None
        self.unanswered += 1

    def answer(self) -> Any:
        result, failure = self._receive()
        if failure is None:
            return result
        pickled, summary, trace = failure
        try:
            error = pickle.loads(pickled)
        except Exception:
            error = EnvError(f"An environment in a worker raised {summary}")
        raise error from WorkerTraceback(f"in process {self.process.pid}\n{trace}")

    def _receive(self) -> Any:
        # The end of the pipe alone would not tell of a death: the worker's own children may hold it open.
        while not self.readable.poll(1000 * _WATCH_SECONDS):
            if self.process.poll() is not None:
                raise self.died()
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise self.died() from None
        self.unanswered -= 1
        return message

    def died(self) -> EnvError:
        self.reap(time.monotonic() + GRACE_SECONDS)
        code = self.process.returncode
        how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
        return EnvError(
            f"The environment worker with process id {self.process.pid} ended {how}. Its environment may "
            "have crashed or run out of memory; with env_workers=0 it runs in the main process."
        )

    def reap(self, deadline: float) -> None:
        """Wait for the worker until `deadline`, then kill it and whatever its environments started."""
        if self.reaped:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0.0, deadline - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.reaped = True


def _die_with(parent: int) -> None:
    """End this worker and its children once the parent is gone, even if an environment is stuck."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    time.sleep(GRACE_SECONDS / 3)
    os.killpg(os.getpid(), signal.SIGKILL)


def _failure(error: Exception) -> tuple[bytes, str, str]:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    return pickled, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))


def _open(pickled: bytes, frame_stack: int, options: bytes, seeds: list[int]) -> Runner:
    seed_globals(seeds[0])
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    factory = unpickler.load()
    reseed_copies(unpickler.memo.copy().values())
    return open_runner(sources.seeded(factory, seeds, True), frame_stack, None, pickle.loads(options))


def serve(descriptor: str, parent: str) -> None:
    """A worker's life: answer requests until the parent closes the pool or is gone."""
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    # SIG_IGN would be inherited by the programs that an environment starts; a handler is not.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    with contextlib.ExitStack() as release, contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv())[0] != "close":
            method, argument = request
            try:
                if method == "open":
                    runner = _open(*argument)
                    release.callback(runner.close)
                    answer: Any = (cloudpickle.dumps([getattr(runner, key) for key in _FACTS]), None)
                elif method == "apply":
                    answer = (cloudpickle.dumps(runner.apply(*pickle.loads(argument))), None)
                else:
                    answer = (getattr(runner, method)(argument), None)
            except Exception as error:
                answer = (None, _failure(error))
            connection.send(answer)
