"""A compiled environment with several agents, in PettingZoo's parallel API."""

from typing import Any

import gymnasium
import numpy as np

from msrl.blocks.envs.agents.layout import (
    ACTIVE,
    AGENTS,
    OBSERVATION,
    REWARD,
    STATE,
    STATUS,
    TERMINATED,
    Agents,
    blank,
)
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY


class CompiledParallelEnv:
    """`env` has the joint spaces of `agents`."""

    def __init__(self, env: gymnasium.Env, agents: Agents) -> None:
        self._env, self._members = env, {member.name: member for member in agents.members}
        self.possible_agents, self.agents = list(agents.names), list[Any]()
        self.metadata, self.render_mode, self.state_space = env.metadata, env.render_mode, agents.state_space
        self.render, self.close = env.render, env.close

    def observation_space(self, agent: Any) -> gymnasium.Space:
        return self._members[agent].observations

    def action_space(self, agent: Any) -> gymnasium.Space:
        return self._members[agent].actions.space

    def state(self) -> Any:
        if STATE not in self._joint:
            raise NotImplementedError("This policy's environment has no global state.")
        return self._joint[STATE]

    def _read(self, joint: Any, is_cut: bool) -> tuple[dict[Any, Any], ...]:
        self._joint, acted = joint, self.agents
        active = [name for name, entry in joint[AGENTS].items() if entry[STATUS][ACTIVE]]
        self.agents = [] if is_cut else active
        rows = {
            name: (
                entry[OBSERVATION],
                float(entry[STATUS][REWARD]),
                bool(entry[STATUS][TERMINATED]),
                is_cut and name in active,
                {MASK_KEY: entry[MASK_KEY].astype(np.int8)} if MASK_KEY in entry else {},
            )
            for name, entry in joint[AGENTS].items()
            if name in acted or name in active
        }
        return tuple({name: row[k] for name, row in rows.items()} for k in range(5))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self.agents = []
        observations, *_, infos = self._read(self._env.reset(seed=seed)[0], False)
        return observations, infos

    def step(self, actions: Any) -> tuple[dict[Any, Any], ...]:
        joint = blank(self._env.action_space) | {name: actions[name] for name in self.agents}
        observation, _, _, truncated, _ = self._env.step(joint)
        return self._read(observation, truncated)
