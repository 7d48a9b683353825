"""Gymnasium environments in a graph: each step is one call of Python, or of their compiled form."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from msrl.blocks.envs.batch import EnvBatch, Outcome
from msrl.blocks.envs.host.generators import GlobalGenerators
from msrl.blocks.envs.host.late_steps import LateSteps
from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.host.translated.steps import Steps
from msrl.blocks.random import seed_sequence
from msrl.blocks.state import borrow, write
from msrl.errors import UsageError

if TYPE_CHECKING:
    from msrl.blocks.envs.host.workers.pool import WorkerPool


def env_seeds(seed: int, purpose: str, n_envs: int) -> list[int]:
    words = seed_sequence(seed, f"environments/{purpose}").generate_state(n_envs)
    return list((words >> 1).tolist())  # Some simulators take only a signed 32-bit seed.


class _Restarter:
    """The seeds to restart from. MindSpore keeps this for ever, so it must not refer to the batch."""

    def __init__(self, runner: "Runner | WorkerPool", generators: GlobalGenerators) -> None:
        self.runner, self.generators = runner, generators
        self.seeds: list[int] = []

    def restart(self, _: np.ndarray | None = None) -> np.ndarray:
        with self.generators:
            return self.runner.restart(self.seeds)


def _close(steps: Steps, runner: "Runner | WorkerPool") -> None:
    steps.close()
    runner.close()


class HostBatch(EnvBatch):
    """A batch of Gymnasium environments, stepped by `runner`, which it closes."""

    compiled = False
    _late: Any = None

    def __init__(
        self,
        runner: "Runner | WorkerPool",
        n_envs: int,
        seed: int,
        purpose: str,
        generators: GlobalGenerators | None = None,
    ) -> None:
        super().__init__(n_envs, runner.observation_spec, runner.action_spec, runner.max_episode_steps)
        self.purpose = purpose
        self.runner, self.restarter = runner, _Restarter(runner, generators or GlobalGenerators())
        self.steps = Steps(runner)
        self.closer = weakref.finalize(self, _close, self.steps, runner)
        self.resets_late = runner.resets_late
        self.action_type = ms.float32 if self.action_spec.dtype == np.float32 else ms.int32
        self.action_shape = (n_envs, *self.action_spec.shape)
        obs_type, obs_shape, row = self.obs.dtype, self.obs.shape, (n_envs,)
        reported = [ms.float32] * 2 if self._has_reports(runner) else []
        types = [obs_type, ms.float32, ms.bool_, ms.bool_, obs_type, *reported]  # of an Outcome
        shapes = [obs_shape, row, row, row, obs_shape, row, row][: len(types)]
        self.outcome_form = types, shapes
        self.call_step = ops.PyFunc(self.steps, [self.action_type], [self.action_shape], types, shapes)
        self.call_restart = ops.PyFunc(self.restarter.restart, [ms.bool_], [row], [obs_type], [obs_shape])
        self.reseed(seed)

    def _has_reports(self, runner: Any) -> bool:
        return bool(runner.reports)

    def _refuse_late_resets(self) -> None:
        if self.resets_late:
            raise UsageError(
                "This vector spends a step on each reset, which only the built-in training loops allow for. "
                "Give it another autoreset_mode, or pass a single environment and set n_envs."
            )

    def advance(self, action: Tensor) -> Outcome:
        self._refuse_late_resets()
        # PyFunc reads its input as the type and shape that it was told, whatever they really are.
        return Outcome(*self.call_step(action.astype(self.action_type).reshape(self.action_shape)))

    def restart(self) -> None:
        ops.assign(self.obs, self.call_restart(self.everywhere)[0])
        ops.assign(self.first, self.everywhere)

    def advance_from_python(self, action: Tensor) -> Outcome:
        """`advance` outside a graph, and without PyFunc, which MindSpore offers for the CPU alone."""
        self._refuse_late_resets()
        arrays = self.steps(action.asnumpy().astype(self.action_spec.dtype).reshape(self.action_shape))
        return Outcome(*(Tensor.from_numpy(array.copy()) for array in arrays))

    def late_steps(self) -> LateSteps:
        """In place of `advance`, where it `resets_late`."""
        borrow(self, _late=LateSteps(self))
        return self._late

    def restart_from_python(self) -> None:
        """`restart`, outside a graph and without PyFunc."""
        write(self.obs, first_obs := self.restarter.restart())
        write(self.first, np.ones(self.n_envs))
        if self._late is not None:
            self._late.restarted(first_obs)

    def _choose_seeds(self, seed: int) -> None:
        self._wait()
        self.restarter.seeds = env_seeds(seed, self.purpose, self.n_envs)

    def reseed(self, seed: int) -> None:
        self._choose_seeds(seed)
        self.steps.restarted()
        self.restart_from_python()

    def given_spaces(self) -> tuple[Any, Any]:
        return self.runner.spaces

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        with self.restarter.generators, self.steps.playing():
            yield
            self._wait()

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        if operation == "call" and name in ("reset", "step"):
            self.runner.use.disturbed = True
        with self.playing():
            results = self.runner.apply(operation, name, arguments, keywords)
        if operation == "set":
            self.remember(name, *arguments)
        return results

    def remember(self, name: str, value: Any) -> None:
        self.runner.remember(name, value)
        if self.single is not None:
            self.single.remember(name, value)

    @property
    def backend(self) -> str:
        return "compiled" if self.steps.is_compiled else "gymnasium"

    @property
    def note(self) -> str:
        return self.steps.note

    def expect(self, steps: int) -> None:
        self.steps.expect(steps)

    def saved_state(self) -> bytes | None:
        return self.steps.saved()

    def restore_state(self, saved: bytes | None, has_trained: bool) -> None:
        with self.playing():
            self.steps.restore(saved, has_trained)

    @property
    def has_its_state(self) -> bool:
        return self.steps.is_restored

    def take_info(self) -> Any:
        return self.runner.take_info()

    def restarts(self) -> int:
        return self.runner.restarts()

    def close(self) -> None:
        try:
            self._wait()
        finally:
            self.closer()
            if self._late is not None:
                self._late.drop_backlog()
