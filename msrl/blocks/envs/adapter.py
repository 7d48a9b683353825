"""A CompiledEnv as a gymnasium.Env, for code that steps one environment from Python."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import mindspore as ms
import numpy as np
from gymnasium.spaces import Dict, Tuple
from mindspore import Tensor

from msrl.blocks.envs.compiled import CheckedRules, CompiledEnv, State, each_part, has_method, users_rules
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.engine.jit import jit


class _CompiledRules(CheckedRules):
    def _seen(self, state: State) -> tuple[list[Tensor], dict[str, Tensor]]:
        mask = {MASK_KEY: self.action_mask(state).astype(ms.uint8)} if self.mask_size else {}
        return self.observation(state), self.info(state) | mask

    @jit
    def begin(self, uniform: Tensor) -> tuple[State, Any]:
        state = self.initial_state(uniform)
        return state, self._seen(state)

    @jit
    def move(self, state: State, action: Tensor, noise: Tensor) -> tuple[Any, ...]:
        state, reward, terminated = self.transition(state, action, noise)
        return state, self._seen(state), reward, terminated


def _first_row(batch: Tensor) -> Any:
    return batch.asnumpy().copy()[0]


def _member(space: Any, parts: Iterator[Tensor]) -> Any:
    if isinstance(space, Dict):
        return {key: _member(child, parts) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_member(child, parts) for child in space.spaces)
    return _first_row(next(parts)).astype(space.dtype)


class GymnasiumAdapter(gymnasium.Env):
    """One CompiledEnv, without its time limit. Its random numbers come from `np_random`."""

    def __init__(self, env: CompiledEnv, predates_checks: bool = False) -> None:
        self.rules = _CompiledRules(env, 1, predates_checks)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_spec = ActionSpec.of(env.action_space)
        modes = ["rgb_array"] if has_method(users_rules(env), "render") else []
        self.metadata = {"render_modes": modes, "render_fps": env.render_fps}
        self.state: State = None

    def _uniform(self, size: int) -> Tensor:
        return Tensor(((self.np_random.integers(2**23, size=(1, size)) + 0.5) / 2**23).astype(np.float32))

    def _read(self, observation: list[Tensor], info: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        found = each_part(_first_row, info)
        if self.rules.mask_size:
            found[MASK_KEY] = found[MASK_KEY].astype(np.int8)  # as Gymnasium's `sample` takes it
        return _member(self.observation_space, iter(observation)), found

    def _present_state(self) -> State:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self.state

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, seen = self.rules.begin(self._uniform(self.rules.reset_shape[1]))
        return self._read(*seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        spec = self.action_spec
        actions = Tensor(spec.encode(action, 1).astype(spec.dtype).reshape((1, *spec.shape)))
        noise = self._uniform(max(self.rules.noise_shape[1], 1))
        self.state, seen, reward, terminated = self.rules.move(self._present_state(), actions, noise)
        observation, info = self._read(*seen)
        return observation, reward.asnumpy().item(), terminated.asnumpy().item(), False, info

    def render(self) -> Any:
        return self.rules.env.render(each_part(_first_row, self._present_state()))
