"""Gymnasium environments in a graph: each step is one call back into Python."""

import weakref
from typing import TYPE_CHECKING

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from msrl.blocks.envs.batch import EnvBatch, Outcome
from msrl.blocks.envs.runner import Runner
from msrl.blocks.random import seed_sequence
from msrl.blocks.state import write

if TYPE_CHECKING:
    from msrl.blocks.envs.workers import WorkerPool


class _Restarter:
    """The seeds to restart from. MindSpore keeps this for ever, so it must not refer to the batch."""

    def __init__(self, runner: "Runner | WorkerPool") -> None:
        self.runner = runner
        self.seeds: list[int] = []

    def restart(self, _: np.ndarray | None = None) -> np.ndarray:
        return self.runner.restart(self.seeds)


class HostBatch(EnvBatch):
    """A batch of Gymnasium environments, stepped by `runner`, which it closes."""

    compiled = False

    def __init__(self, runner: "Runner | WorkerPool", n_envs: int, seed: int, purpose: str) -> None:
        super().__init__(n_envs, runner.observation_spec, runner.action_spec, runner.max_episode_steps)
        self.purpose = purpose
        self.runner, self.restarter = runner, _Restarter(runner)
        self.closer = weakref.finalize(self, runner.close)
        self.action_type = ms.float32 if self.action_spec.kind == "continuous" else ms.int32
        self.action_shape = (n_envs, *self.action_spec.shape)
        obs_type, obs_shape, row = self.obs.dtype, self.obs.shape, (n_envs,)
        self.call_step = ops.PyFunc(
            runner.step,
            [self.action_type],
            [self.action_shape],
            [obs_type, ms.float32, ms.bool_, ms.bool_, obs_type],
            [obs_shape, row, row, row, obs_shape],
        )
        self.call_restart = ops.PyFunc(self.restarter.restart, [ms.bool_], [row], [obs_type], [obs_shape])
        self.reseed(seed)

    def advance(self, action: Tensor) -> Outcome:
        # PyFunc reads its input as the type and shape that it was told, whatever they really are.
        return self.call_step(action.astype(self.action_type).reshape(self.action_shape))

    def restart(self) -> None:
        ops.assign(self.obs, self.call_restart(self.everywhere)[0])
        ops.assign(self.first, self.everywhere)

    def advance_from_python(self, action: Tensor) -> Outcome:
        """`advance` outside a graph, and without PyFunc, which MindSpore offers for the CPU alone."""
        actions = action.asnumpy().astype(self.action_spec.dtype).reshape(self.action_shape)
        return tuple(Tensor.from_numpy(array.copy()) for array in self.runner.step(actions))

    def restart_from_python(self) -> None:
        """`restart`, likewise."""
        write(self.obs, self.restarter.restart())
        write(self.first, np.ones(self.n_envs))

    def reseed(self, seed: int) -> None:
        self._wait()
        words = seed_sequence(seed, f"environments/{self.purpose}").generate_state(self.n_envs)
        self.restarter.seeds = (words >> 1).tolist()  # Some simulators take only a signed 32-bit seed.
        self.restart_from_python()

    def close(self) -> None:
        try:
            self._wait()
        finally:
            self.closer()
