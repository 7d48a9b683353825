"""One task, written twice: as a Gymnasium class, and as a CompiledEnv, which also runs on a GPU or Ascend.

A puck on a line is pushed left or right, in a gusty wind, and should come to rest at the centre.

    python examples/custom_env.py
    msrl train DQN examples/custom_env.py:Puck
    msrl train DQN examples/custom_env.py:CompiledPuck
"""

from typing import Any

import gymnasium
import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor, ops

from msrl.blocks.envs.compiled import CompiledEnv
from msrl.blocks.envs.make import make_gymnasium

EPISODE_STEPS = 100


class Puck(gymnasium.Env):
    """Any Python will do here. msrl compiles this as it is, for a run that is long enough."""

    def __init__(self, wind: float = 0.02) -> None:
        self.wind = wind
        self.observation_space = Box(-2, 2, (2,))
        self.action_space = Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.velocity, self.steps = self.np_random.uniform(-0.8, 0.8), 0.0, 0
        return np.array([self.position, self.velocity], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        gust = self.wind * self.np_random.uniform(-1, 1)
        self.velocity = 0.9 * self.velocity + 0.1 * (action - 1) + gust
        self.position += 0.1 * self.velocity
        self.steps += 1
        observation, distance = np.array([self.position, self.velocity], np.float32), abs(self.position)
        return observation, 1 - distance, distance > 1, self.steps >= EPISODE_STEPS, {}


class CompiledPuck(CompiledEnv):
    """The same rules in MindSpore operators, for n pucks at once. The state is [n, 2]."""

    state_size = 2
    noise_size = 1
    max_episode_steps = EPISODE_STEPS

    def __init__(self, wind: float = 0.02) -> None:
        super().__init__()
        self.wind = wind
        self.observation_space = Box(-2, 2, (2,))
        self.action_space = Discrete(3)

    def initial_state(self, uniform: Tensor) -> Tensor:
        position = 1.6 * uniform[:, 0] - 0.8
        return ops.stack((position, ops.zeros_like(position)), 1)

    def transition(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        position, velocity = ops.unstack(state, 1)
        gust = self.wind * (2 * noise[:, 0] - 1)
        velocity = 0.9 * velocity + 0.1 * (action.astype(ms.float32) - 1) + gust
        position = position + 0.1 * velocity
        distance = ops.abs(position)
        return ops.stack((position, velocity), 1), 1 - distance, distance > 1


def steer(env: gymnasium.Env, seed: int) -> float:
    """The return of one episode that always pushes against where the puck is heading."""
    observation, _ = env.reset(seed=seed)
    total, ended = 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(0 if observation.sum() > 0 else 2)
        total, ended = total + float(reward), terminated or truncated
    return total


if __name__ == "__main__":
    for kind in (Puck, CompiledPuck):
        puck = make_gymnasium(kind)
        print(f"{kind.__name__}: mean return {np.mean([steer(puck, seed) for seed in range(5)]):.1f}")
