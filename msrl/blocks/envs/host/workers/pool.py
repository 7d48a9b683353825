"""Share Gymnasium environments out among subprocesses."""

import contextlib
import os
import pickle
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np

from msrl.blocks.envs import sources
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.host.copying import copies
from msrl.blocks.envs.host.copying.originals import Change, Originals
from msrl.blocks.envs.host.episode_info import InfoSums
from msrl.blocks.envs.host.runner import Arrays, check_same_spaces
from msrl.blocks.envs.host.sharing import Use
from msrl.blocks.envs.host.workers import exchange
from msrl.blocks.envs.host.workers.worker import COUNTERS, GRACE_SECONDS, Worker, WorkerTraceback, serve
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.sources import Factory
from msrl.errors import MsrlError, UsageError

__all__ = ["WorkerPool", "WorkerTraceback", "serve"]


@contextlib.contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"The environment cannot be sent to a worker ({error}). Pass a factory, a function that "
            f"makes it from nothing, or set env_workers=0. {copies.ONLY_ONE}"
        ) from error


class WorkerPool:
    """A Runner whose environments are shared out among subprocesses. `restart` replaces those that died.

    `seeds` has one for each environment, which the global generators get before it is made.
    """

    resets_late = needs_final_masks = False
    hidden_returns = None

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
        with _sending():
            self._making = copies.pack(factory), frame_stack, cloudpickle.dumps(options)
        self._changes: list[bytes] = []  # what the user has done to the instance since, for a new worker
        self.originals = Originals()
        self._seeds = list(seeds or range(n_envs))
        self._values: dict[str, Any] = {}  # the attributes that were set, for a new worker
        self._replaced = 0
        self.use = Use()
        self.workers: list[Worker] = []
        self._memory = exchange.shared_file()
        try:
            for rows in np.array_split(range(n_envs), min(n_workers, n_envs)):
                self.workers.append(Worker(slice(rows[0], rows[-1] + 1), self._memory.fileno()))
            self._open(self.workers)
        except BaseException:
            self.close()
            raise

    def _open(self, workers: list[Worker]) -> None:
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
            self._allocate(len(self._seeds))
        for observation_spec, action_spec, *_ in answers:
            check_same_spaces(self, observation_spec.space, action_spec.space)
        for worker in workers:
            worker.share(self._layout, self._counters, self.workers.index(worker))
        # With a worker for each core, Linux now and then wakes two on one core, and leaves the other idle.
        cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        for worker in workers if len(cores) == len(self.workers) else ():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(worker.process.pid, {cores[self.workers.index(worker)]})

    def _allocate(self, n: int) -> None:
        """The workers' counters, the actions, and the results of `Runner.step`."""
        actions, obs = (
            ((n, *spec.shape), spec.dtype.name) for spec in (self.action_spec, self.observation_spec)
        )
        numbers, flags = ((n,), "float32"), ((n,), "bool")
        results = [obs, numbers, flags, flags, obs, *[numbers] * 2 * self.reports]
        self._layout: exchange.Layout = [((len(self.workers), COUNTERS), "int64"), actions, *results]
        try:
            exchange.allocate(self._memory, self._layout)
        except OSError as error:
            raise UsageError(
                f"There is no room in shared memory for {n} observations ({error.strerror}). Give it more, "
                "as with Docker's --shm-size, or set env_workers=0."
            ) from error
        self._counters, self._actions, *arrays = exchange.arrays_in(self._memory.fileno(), self._layout)
        self._results = tuple(arrays)

    def follow(self, change: Change) -> None:
        """See `Runner.follow`."""
        with _sending():
            self._changes.append(change.pack())
        for worker in (worker for worker in self.workers if not worker.reaped):
            worker.ask("follow", self._changes[-1])
            worker.answer()
        self.use.disturbed |= change.ends_episodes

    def needs_restart(self) -> bool:
        self.originals.pass_on_changes()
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
            worker = self.workers[place] = Worker(dead.rows, self._memory.fileno())
            try:
                self._open([worker])
                for change in self._changes:
                    worker.ask("follow", change)
                    worker.answer()
                for name, value in self._values.items():
                    worker.ask("apply", cloudpickle.dumps(("set", name, (value,), {"copy": True})))
                    worker.answer()
            except BaseException:
                worker.reap(0.0)
                raise
            self._replaced += 1

    def restarts(self) -> int:
        """How many workers have died, whether or not they have been replaced yet."""
        return self._replaced + sum(each.reaped or each.process.poll() is not None for each in self.workers)

    def remember(self, name: str, value: Any) -> None:
        self._values[name] = value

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
        return [result for worker in self.workers for result in pickle.loads(worker.answer())]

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
        """As with a Runner, the next call overwrites the results."""
        self._check_open()
        for worker in self.workers:
            worker.settle()
        self._actions[...], self.originals.stepped = actions, True
        for worker in self.workers:
            worker.begin_step()
        for worker in self.workers:
            worker.end_step()
        return self._results

    def take_info(self) -> InfoSums:
        sums = InfoSums()
        for each in self._ask_all("take_info", []) if self.workers else ():
            sums.merge(each)
        return sums

    def close(self) -> None:
        workers, self.workers, self.originals = self.workers, [], Originals()
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.send("close", None)
            worker.connection.close()
        deadline = time.monotonic() + GRACE_SECONDS
        for worker in workers:
            worker.reap(deadline)
        self._memory.close()
