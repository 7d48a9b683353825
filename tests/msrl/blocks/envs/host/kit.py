"""What these tests share."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

QUIET = {"eval_every": 0, "progress": False}
PPO = {"n_envs": 2, "n_steps": 16, "batch_size": 32, "n_epochs": 1, "net_arch": [8], "eval_episodes": 3}
DQN = {"learning_starts": 32, "buffer_size": 1000, "batch_size": 8, "net_arch": [8], "eval_episodes": 3}


class Steps(gymnasium.Env):
    """Shows the step of its episode, and pays its `level` at each."""

    observation_space = Box(0, 99, (1,))
    action_space = Discrete(2)
    level, length = 1, 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(self.level), False, self.time == self.length, {}

    def raise_level(self, by):
        self.level += by
        return self.level


def with_spaces(observations, actions):
    class Spaced(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    return Spaced
