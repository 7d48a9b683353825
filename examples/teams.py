"""Small tasks for several agents, in PettingZoo's API and plain NumPy.

msrl train QMIX examples/teams.py:TwoStep --config examples/settings/two_step.yaml
"""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class TwoStep(ParallelEnv):
    """The game of Rashid et al. (2018). The first agent chooses a table, and then both choose its entry.

    One table pays 7 whatever they do. The other pays 8, but only if they work together.
    """

    def __init__(self):
        self.possible_agents = ["agent_0", "agent_1"]
        self.tables = np.array([[[7.0, 7.0], [7.0, 7.0]], [[0.0, 1.0], [1.0, 8.0]]])

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.stage = list(self.possible_agents), 0
        return {agent: 0 for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        first, second, is_over = actions["agent_0"], actions["agent_1"], self.stage > 0
        reward = self.tables[self.stage - 1, first, second] if is_over else 0.0
        self.stage = self.stage if is_over else 1 + first
        self.agents = [] if is_over else self.agents
        results = self.stage, reward, is_over, False, {}
        return tuple({agent: result for agent in self.possible_agents} for result in results)


class Couriers(ParallelEnv):
    """Each courier walks along a street to its own door, and goes home there. A step on the way costs 0.1.

    The last one sets out three steps late, and nobody may leave the street.
    """

    def __init__(self, couriers=3, length=9):
        self.possible_agents = [f"courier_{number}" for number in range(couriers)]
        self.length, self.rng = length, np.random.default_rng()

    def observation_space(self, agent):
        return Box(0, 1, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return np.concatenate([self.places, self.doors]) / self.length

    def _look(self, agents):
        observations, infos = {}, {}
        for agent in agents:
            k = self.possible_agents.index(agent)
            observations[agent] = np.array([self.places[k], self.doors[k]], np.float32) / self.length
            infos[agent] = {
                "action_mask": np.array([self.places[k] > 0, self.places[k] < self.length], np.int8)
            }
        return observations, infos

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        count = len(self.possible_agents)
        self.places = self.rng.integers(self.length + 1, size=count)
        self.doors = (self.places + self.rng.integers(1, self.length + 1, size=count)) % (self.length + 1)
        self.agents, self.time = self.possible_agents[:-1], 0
        return self._look(self.agents)

    def step(self, actions):
        self.time += 1
        rewards, terminations, truncations = {}, {}, {}
        for agent in self.agents:
            k = self.possible_agents.index(agent)
            self.places[k] += 2 * actions[agent] - 1
            terminations[agent] = bool(self.places[k] == self.doors[k])
            rewards[agent], truncations[agent] = 1.0 if terminations[agent] else -0.1, self.time == 30
        newcomers = (
            self.possible_agents[-1:]
            if self.time == 3 or (self.time < 3 and all(terminations.values()))
            else []
        )
        self.time = max(self.time, 3) if newcomers else self.time
        observations, infos = self._look(self.agents + newcomers)
        self.agents = [
            agent for agent in self.agents if not (terminations[agent] or truncations[agent])
        ] + newcomers
        return observations, rewards, terminations, truncations, infos
