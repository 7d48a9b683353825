"""Step Gymnasium environments in subprocesses. MindSpore is not imported here.

A worker is a fresh interpreter that gets its factory by cloudpickle. A fork would inherit MindSpore's
threads in mid-flight, and multiprocessing's spawn would run the user's script again.
"""

import contextlib
import io
import marshal
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from msrl.blocks.envs import sources
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.generators import reseed_copies, seed_globals
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.prepare import open_runner
from msrl.blocks.envs.runner import Arrays, Runner, check_same_spaces
from msrl.blocks.envs.sharing import Use
from msrl.blocks.envs.sources import Factory
from msrl.errors import MsrlError, UsageError

_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"
_FACTS = ("observation_spec", "action_spec", "max_episode_steps", "spaces", "reports", "running_statistics")
_WATCH_SECONDS = 0.2
_GRACE_SECONDS = 3.0  # for an environment to close, before its worker is killed


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, shown as that exception's cause."""


class _FactoryPickler(cloudpickle.Pickler):
    """Keeps the file names of the code that it sends. cloudpickle drops them, and tracebacks need them."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _Worker:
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
        self.reap(time.monotonic() + _GRACE_SECONDS)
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


class WorkerPool:
    """A Runner whose environments are shared out among subprocesses. `restart` replaces those that died.

    `seeds` has one for each environment, which the global generators get before it is made.
    """

    resets_late = False

    def __init__(
        self,
        factory: Factory,
        n_envs: int,
        n_workers: int,
        frame_stack: int,
        options: EnvOptions = PLAIN,
        seeds: Sequence[int] | None = None,
    ) -> None:
        if sys.platform == "win32":
            raise UsageError("env_workers needs Linux or macOS. On Windows, set it to 0 or use WSL.")
        pickled = io.BytesIO()
        try:
            _FactoryPickler(pickled).dump(factory)
        except Exception as error:
            raise UsageError(
                f"The environment cannot be sent to a worker ({error}). Pass a factory, a function that "
                f"makes it from nothing, or set env_workers=0. {sources.ONLY_ONE}"
            ) from error
        self._making = pickled.getvalue(), frame_stack, cloudpickle.dumps(options)
        self._seeds = list(seeds or range(n_envs))
        self._values: dict[str, Any] = {}  # the attributes that were set, for a new worker
        self._called: set[str] = set()
        self.use = Use()
        self.workers: list[_Worker] = []
        try:
            for rows in np.array_split(range(n_envs), min(n_workers, n_envs)):
                self.workers.append(_Worker(slice(rows[0], rows[-1] + 1)))
            self._open(self.workers)
        except BaseException:
            self.close()
            raise

    def _open(self, workers: list[_Worker]) -> None:
        for worker in workers:
            worker.ask("open", (*self._making, self._seeds[worker.rows]))
        answers, errors = [], []
        for worker in workers:
            try:
                answers.append(pickle.loads(worker.answer()))
            except MsrlError:
                raise
            except Exception as error:
                errors.append(error)
        if errors:
            raise (sources.second_failed(errors[0]) if answers else errors[0]) from errors[0].__cause__
        if not hasattr(self, "observation_spec"):
            self.observation_spec, self.action_spec, self.max_episode_steps = answers[0][:3]
            self.spaces, self.reports, self.running_statistics = answers[0][3:]
        for observation_spec, action_spec, *_ in answers:
            check_same_spaces(self, observation_spec.space, action_spec.space)

    def needs_restart(self) -> bool:
        return self.use.disturbed or any(worker.reaped for worker in self.workers)

    def find_dead(self) -> None:
        """Notice the workers that have died since they were last asked."""
        for worker in self.workers:
            if not worker.reaped and worker.process.poll() is not None:
                warnings.warn(f"{worker.died()} A new one takes its place.", EnvWarning, stacklevel=1)

    def _replace_dead(self) -> None:
        self.find_dead()
        for place, dead in enumerate(self.workers):
            if not dead.reaped:
                continue
            dead.connection.close()
            worker = self.workers[place] = _Worker(dead.rows)
            try:
                self._open([worker])
                for name, value in self._values.items():
                    worker.ask("apply", cloudpickle.dumps(("set", name, (value,), {})))
                    worker.answer()
            except BaseException:
                worker.reap(0.0)
                raise
            if self._called:
                warnings.warn(
                    f"The new worker's environments have what set_attr gave the old ones, but no call of "
                    f"{', '.join(sorted(self._called))} was repeated.",
                    EnvWarning,
                    stacklevel=1,
                )

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        """See `Runner.apply`. Arguments and results travel by cloudpickle."""
        self._check_open()
        if any(worker.reaped or worker.process.poll() is not None for worker in self.workers):
            self.use.disturbed = True
            self._replace_dead()
        try:
            request = cloudpickle.dumps((operation, name, arguments, keywords))
        except Exception as error:
            raise UsageError(f"What was given for {name!r} cannot be sent to a worker ({error}).") from error
        for worker in self.workers:
            worker.ask("apply", request)
        results = [result for worker in self.workers for result in pickle.loads(worker.answer())]
        if operation == "set":
            self._values[name] = arguments[0]
        elif operation == "call":
            self._called.add(name)
        return results

    def _check_open(self) -> None:
        if not self.workers:
            raise EnvError("The environments have been closed.")

    def _ask_all(self, method: str, batch: Any) -> list[Any]:
        self._check_open()
        for worker in self.workers:
            worker.ask(method, batch[worker.rows])
        return [worker.answer() for worker in self.workers]

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        self._replace_dead()
        first_obs = np.concatenate(self._ask_all("restart", seeds))
        self.use.disturbed = False
        return first_obs

    def step(self, actions: np.ndarray) -> Arrays:
        return tuple(np.concatenate(parts) for parts in zip(*self._ask_all("step", actions), strict=True))

    def close(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.connection.send(("close", None))
            worker.connection.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.reap(deadline)


def _die_with(parent: int) -> None:
    """End this worker and its children once the parent is gone, even if an environment is stuck."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    time.sleep(_GRACE_SECONDS / 3)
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
