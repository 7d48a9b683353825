"""A CompiledEnv as a gymnasium.Env, for code that steps one environment from Python."""

from typing import Any

import gymnasium
import numpy as np
from mindspore import Tensor

from msrl.blocks.envs.compiled import CheckedRules, CompiledEnv
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.engine.jit import jit


class _CompiledRules(CheckedRules):
    @jit
    def begin(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        state = self.initial_state(uniform)
        return state, self.observation(state)

    @jit
    def move(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        state, reward, terminated = self.transition(state, action, noise)
        return state, self.observation(state), reward, terminated


class GymnasiumAdapter(gymnasium.Env):
    """One CompiledEnv, without its time limit. Its random numbers come from `np_random`."""

    def __init__(self, env: CompiledEnv) -> None:
        self.rules = _CompiledRules(env, 1)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_spec = ActionSpec.of(env.action_space)
        self.state: Tensor | None = None

    def _uniform(self, size: int) -> Tensor:
        return Tensor(((self.np_random.integers(2**23, size=(1, size)) + 0.5) / 2**23).astype(np.float32))

    def _observation(self, batch: Tensor) -> Any:
        return np.array(batch.asnumpy(), self.observation_space.dtype)[0]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, observation = self.rules.begin(self._uniform(self.rules.state_shape[1]))
        return self._observation(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        spec = self.action_spec
        actions = Tensor(spec.encode(action, 1).astype(spec.dtype).reshape((1, *spec.shape)))
        noise = self._uniform(max(self.rules.noise_shape[1], 1))
        self.state, observation, reward, terminated = self.rules.move(self.state, actions, noise)
        return self._observation(observation), reward.asnumpy().item(), terminated.asnumpy().item(), False, {}
