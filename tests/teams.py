"""Environments with several agents, for the tests."""

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import ops
from pettingzoo import AECEnv, ParallelEnv

import msrl


class Sacrifice(ParallelEnv):
    """The guard may hold the door, which ends it and lets the runner earn 4 a step later. Or both get 1."""

    def __init__(self):
        self.possible_agents = ["guard", "runner"]

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        assert list(actions) == self.agents
        holds = actions.get("guard") == 1
        reward = 0.0 if holds else 1.0 if "guard" in actions else 4.0
        self.agents = ["runner"] if holds else []
        ended = {agent: agent not in self.agents for agent in actions}
        rewards, truncations = dict.fromkeys(actions, reward), dict.fromkeys(actions, False)
        return dict.fromkeys(actions, 1), rewards, ended, truncations, {}


class Crew(ParallelEnv):
    """Agents that differ. Two pilots each steer to a mark, and the signaller names a flag, under a mask."""

    def __init__(self, render_mode=None):
        self.possible_agents, self.render_mode = ["pilot_0", "signaller", "pilot_1"], render_mode
        self.metadata, self.rng = {"name": "crew"}, np.random.default_rng()
        self.flags, self.steering = Discrete(3, start=5), Box(10, 14, (1,))

    def observation_space(self, agent):
        flag = Dict({"flag": Discrete(3), "action_mask": Box(0, 1, (3,), np.int8)})
        return flag if agent == "signaller" else Box(-1, 1, (1,))

    def action_space(self, agent):
        return self.flags if agent == "signaller" else self.steering

    def _deal(self):
        self.marks, (self.flag, self.banned) = self.rng.uniform(-1, 1, 2), self.rng.permutation(3)[:2]
        signal = {"flag": self.flag, "action_mask": (np.arange(3) != self.banned).astype(np.int8)}
        return {"pilot_0": self.marks[:1], "signaller": signal, "pilot_1": self.marks[1:]}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self._deal(), {}

    def step(self, actions):
        assert all(actions[agent] in self.action_space(agent) for agent in self.agents)
        assert actions["signaller"] - 5 != self.banned
        rewards = {"signaller": float(actions["signaller"] - 5 == self.flag)}
        for k, sign in enumerate((1, -1)):  # so a pilot has to know which one it is
            rewards[f"pilot_{k}"] = -abs(actions[f"pilot_{k}"][0] - 12 - sign * self.marks[k])
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        flags = dict.fromkeys(rewards, False), dict.fromkeys(rewards, not self.agents)
        return self._deal(), rewards, *flags, {"pilot_0": {"fuel": 1.0}, "pilot_1": {"fuel": 2.0}}

    def render(self):
        return np.full((16, 16, 3), 80 * self.flag, np.uint8)


class Duel(Sacrifice):
    """Matching pennies."""

    def step(self, actions):
        self.agents, gain = [], 1.0 if actions["guard"] == actions["runner"] else -1.0
        flags = (dict.fromkeys(actions, flag) for flag in (True, False))
        return dict.fromkeys(actions, 1), {"guard": gain, "runner": -gain}, *flags, {}


class Shifts(msrl.CompiledEnv):
    """Agent k works from step k to k + 2. It is shown a bit at first, and earns 1 each time that it says it.

    While it is away it sees `junk`, and would be paid that.
    """

    possible_agents = ("early", "late")
    observation_space, action_space, state_space = Box(-1, 1, (1,)), Discrete(2), Box(0, 4, (1,))
    state_size = 3

    def __init__(self, junk=0.0):
        super().__init__()
        self.junk, self.starts = (
            ms.Parameter(ms.Tensor(junk, ms.float32), requires_grad=False),
            ms.Tensor([0.0, 1.0]),
        )

    def initial_state(self, uniform):
        return ops.concat((0.0 * uniform[:, :1], ops.sign(uniform[:, 1:] - 0.5)), 1)

    def active(self, state):
        return ops.abs(state[:, :1] - self.starts - 1.0) <= 1.0

    def observation(self, state):
        shown = state[:, 1:] * (state[:, :1] == self.starts).astype(ms.float32)
        return ops.where(self.active(state), shown, self.junk).expand_dims(2)

    def global_state(self, state):
        return state[:, :1]

    def transition(self, state, action):
        right = ((state[:, 1:] > 0) == (action == 1)).astype(ms.float32)
        following = state + ms.Tensor([1.0, 0.0, 0.0])
        return following, ops.where(self.active(state), right, self.junk), state[:, 0] < 0


class Nim(AECEnv):
    """Take 1 or 2 of the sticks. Who takes the last one wins, so leave a multiple of 3."""

    def __init__(self, sticks=7):
        self.possible_agents, self.sticks, self.metadata = ["north", "south"], sticks, {"name": "nim"}

    def observation_space(self, agent):
        return Discrete(self.sticks + 1)

    def action_space(self, agent):
        return Discrete(2, start=1)

    def observe(self, agent):
        return self.left

    def _turn(self, agent):
        self.agent_selection = agent
        self.infos = {name: {"action_mask": np.int8([1, self.left > 1])} for name in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.left = list(self.possible_agents), self.sticks
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._turn("north")

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= self.left
        self.left, self._cumulative_rewards[mover] = self.left - action, 0
        other = "south" if mover == "north" else "north"
        if not self.left:
            self.rewards, self.terminations = {mover: 1, other: -1}, dict.fromkeys(self.agents, True)
        self._accumulate_rewards()
        self._turn(other)


def perfect_nim(left, mask):
    return left % 3 or 1
