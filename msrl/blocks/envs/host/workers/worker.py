"""One subprocess that steps environments, and its parent's end of the pipe.

A worker is a fresh interpreter that gets its factory by cloudpickle. A fork would inherit MindSpore's
threads in mid-flight, and multiprocessing's spawn would run the user's script again. Steps go through shared
memory, and all other requests, and errors, through the pipe.
"""

import contextlib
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
import numpy as np

from msrl.blocks.envs import sources
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.copying import copies
from msrl.blocks.envs.host.copying.originals import Change
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.host.prepare import open_runner
from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.host.workers.exchange import Layout, NamedSemaphore, arrays_in

_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import serve; serve(*sys.argv[1:4])"
_FACTS = ("observation_spec", "action_spec", "max_episode_steps", "spaces", "reports", "running_statistics")
_WATCH_SECONDS = 0.2
_SPIN_SECONDS = 300e-6  # the next step often comes sooner than a sleeping process would wake
_ASKED, _DONE, _FAILED, _MESSAGES = range(4)  # a worker's counters: three of steps, and one of the rest
COUNTERS = 8  # room for those, in a cache line of their own
GRACE_SECONDS = 3.0  # for an environment to close, before its worker is killed


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, shown as that exception's cause."""


class Worker:
    """The parent's end of one subprocess, which steps the environments `rows` of the batch."""

    def __init__(self, rows: slice, memory: int = -1) -> None:
        """`memory` is the descriptor of the pool's shared file."""
        self.rows = rows
        self.counters: Any = None  # and the semaphores, once it shares memory
        self.stepping = False
        self.unanswered = 0
        self.reaped = False
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (theirs.fileno(), os.getpid(), memory, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=[each for each in (theirs.fileno(), memory) if each >= 0],
                start_new_session=True,  # The terminal's Ctrl-C is for the parent, which saves first.
            )
        self.readable = select.poll()
        self.readable.register(self.connection, select.POLLIN)

    def share(self, layout: Layout, counters: np.ndarray, place: int) -> None:
        """From now on it steps through the arrays of `layout`. Its counters are row `place` of the first."""
        semaphores, counters[place] = (NamedSemaphore(), NamedSemaphore()), 0
        try:
            self.ask("share", (layout, place, self.rows, [semaphore.name for semaphore in semaphores]))
            self.answer()
        finally:
            for semaphore in semaphores:
                semaphore.forget_name()
        self.request, self.reply = semaphores
        self.counters = counters[place].data

    def settle(self) -> None:
        """Wait for the answers that an error or an interrupt kept from being read."""
        if self.stepping:
            self._wait_for_step()
        while self.unanswered:
            self._receive()

    def ask(self, method: str, argument: Any) -> None:
        self.settle()
        try:
            self.send(method, argument)
        except OSError:
            raise self.died() from None
        self.unanswered += 1

    def send(self, method: str, argument: Any) -> None:
        if self.counters is not None:
            self.counters[_MESSAGES] += 1
            self.request.release()
        self.connection.send((method, argument))

    def begin_step(self) -> None:
        self.stepping = True
        self.counters[_ASKED] += 1
        self.request.release()

    def end_step(self) -> None:
        self._wait_for_step()
        if self.unanswered:
            self.answer()

    def _wait_for_step(self) -> None:
        counters = self.counters
        self.reply.acquire(True, _WATCH_SECONDS)
        while counters[_DONE] != counters[_ASKED]:
            if self.process.poll() is not None:
                raise self.died()
            self.reply.acquire(True, _WATCH_SECONDS)
        self.unanswered, self.stepping, counters[_FAILED] = counters[_FAILED], False, 0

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
    factory = copies.unpack(pickled)
    return open_runner(sources.seeded(factory, seeds, True), frame_stack, None, pickle.loads(options))


class _Stepper:
    """A worker's side of the shared memory."""

    def __init__(
        self, runner: Runner, memory: int, layout: Layout, place: int, rows: slice, semaphores: list[str]
    ) -> None:
        counters, *arrays = arrays_in(memory, layout)
        self.runner, self.counters, self.messages = runner, counters[place].data, 0
        self.actions, *self.results = (array[rows] for array in arrays)
        self.request, self.reply = map(NamedSemaphore, semaphores)

    def step_until_a_message(self, connection: Connection) -> None:
        counters = self.counters
        while True:
            if not self._wait() and self.messages == counters[_MESSAGES] and connection.poll():
                return  # the parent is gone
            if counters[_DONE] != counters[_ASKED]:
                self._step(connection)
            elif self.messages < counters[_MESSAGES]:
                self.messages += 1
                return

    def _wait(self) -> bool:
        until = time.perf_counter() + _SPIN_SECONDS
        while time.perf_counter() < until:
            if self.request.acquire(False):
                return True
            os.sched_yield()
        return bool(self.request.acquire(True, _WATCH_SECONDS))

    def _step(self, connection: Connection) -> None:
        failure = None
        try:
            for shared, result in zip(self.results, self.runner.step(self.actions.copy()), strict=True):
                shared[...] = result
        except Exception as error:
            failure = _failure(error)
        self.counters[_FAILED] = failure is not None
        self.counters[_DONE] += 1
        self.reply.release()
        if failure:
            connection.send((None, failure))


def serve(descriptor: str, parent: str, memory: str = "-1") -> None:
    """A worker's life: answer requests until the parent closes the pool or is gone."""
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    # SIG_IGN would be inherited by the programs that an environment starts; a handler is not.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    for each in {int(descriptor), int(memory)} - {-1}:
        os.set_inheritable(each, False)
    connection, stepper = Connection(int(descriptor)), None
    with contextlib.ExitStack() as release, contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv())[0] != "close":
            method, argument = request
            try:
                if method == "open":
                    runner = _open(*argument)
                    release.callback(runner.close)
                    answer: Any = (cloudpickle.dumps([getattr(runner, key) for key in _FACTS]), None)
                elif method == "share":
                    stepper, answer = _Stepper(runner, int(memory), *argument), (None, None)
                elif method == "follow":
                    runner.follow(Change.unpack(argument, runner.envs[0]))
                    answer = (None, None)
                elif method == "apply":
                    answer = (cloudpickle.dumps(runner.apply(*pickle.loads(argument))), None)
                else:
                    answer = (getattr(runner, method)(argument), None)
            except Exception as error:
                answer = (None, _failure(error))
            connection.send(answer)
            if stepper:
                stepper.step_until_a_message(connection)
