"""Small tasks that need a memory, a goal, curiosity or mixed actions. examples/settings/ has their settings.

msrl train PPO examples/tasks.py:Cue --config examples/settings/cue.yaml
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


def blind_cartpole():
    """CartPole that shows the cart's position and the pole's angle, and neither velocity."""
    env = gymnasium.make("CartPole-v1")
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


class Cue(gymnasium.Env):
    """Shows -1 or 1, then nothing, and asks for it `delay` steps later. A guess is worth 0, and knowing 1."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, delay=20):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        asked = self.time == self.delay
        self.time += 1
        reward = (1.0 if action == self.cue else -1.0) if asked else 0.0
        return np.float32([0, self.time == self.delay]), reward, asked, False, {}


class BitFlip(gymnasium.Env):
    """Flip one bit a step until all match the goal (Andrychowicz et al., 2017). Each miss costs 1."""

    def __init__(self, bits=15):
        self.bits, self.action_space = bits, Discrete(bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = Dict({key: MultiBinary(bits) for key in keys})

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def _observation(self):
        return {"observation": self.state, "achieved_goal": self.state, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self._observation(), {}

    def step(self, action):
        self.state, self.time = self.state ^ (np.arange(self.bits) == action), self.time + 1
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observation(), solved - 1.0, solved, self.time == self.bits, {"is_success": solved}


class Gearbox(gymnasium.Env):
    """Meet a demand with a gear and a throttle. A higher gear costs more, and one is out of order.

    An episode has ten demands. The best policy scores -2.5, and the best that stays in top gear -4.
    """

    observation_space = Box(0, 1, (4,))
    action_space = Dict({"gear": Discrete(3, start=1), "throttle": Box(0, 1, (1,))})

    def _demand(self):
        self.demand, self.working = self.np_random.random(1, np.float32), np.ones(3, np.int8)
        self.working[self.np_random.integers(2)] = 0
        return np.append(self.demand, self.working), {"action_mask": {"gear": self.working}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._demand()

    def step(self, action):
        gear, throttle = action["gear"], action["throttle"][0]
        if not self.working[gear - 1]:
            raise ValueError(f"Gear {gear} is out of order.")
        reward = -3 * abs(gear * throttle / 3 - self.demand[0]) - 0.2 * (gear - 1)
        self.time += 1
        observation, info = self._demand()
        return observation, float(reward), self.time == 10, False, info


class Switchbacks(gymnasium.Env):
    """Walk a path that doubles back, from one corner of a grid to the far one. Only arriving pays, with 1.

    The path is 70 steps long, and an episode has 200. A random walk next to never gets there.
    """

    SIZE, MOVES = 11, ((0, 1), (1, 0), (0, -1), (-1, 0))
    observation_space, action_space = Box(0, 1, (2 * SIZE,)), Discrete(4)

    def _is_open(self, row, column):
        """Odd rows are walls, with a gap at one end and then at the other."""
        gap = self.SIZE - 1 if row % 4 == 1 else 0
        return 0 <= row < self.SIZE and 0 <= column < self.SIZE and (row % 2 == 0 or column == gap)

    def _observation(self):
        observation = np.zeros(2 * self.SIZE, np.float32)
        observation[self.row] = observation[self.SIZE + self.column] = 1
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = self.time = 0
        return self._observation(), {}

    def step(self, action):
        down, right = self.MOVES[action]
        if self._is_open(self.row + down, self.column + right):
            self.row, self.column = self.row + down, self.column + right
        self.time += 1
        arrived = self.row == self.SIZE - 1 and self.column == 0
        return self._observation(), float(arrived), arrived, self.time == 200, {}
