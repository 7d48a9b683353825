"""Where each agent's part lies in a joint observation and a joint action. MindSpore is not imported here.

    observation: {"agents": {name: {"observation", "action_mask", STATUS}}, "state"}
    action:      {name: action}

Players who take turns are under "players" instead. The status carries an agent's reward and flags, so
whatever steps, compiles or stores one environment needs to know nothing of agents.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from msrl.blocks.envs.spaces.leaves import Keys, dict_in_order, leaves
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.errors import UsageError

AGENTS, PLAYERS, STATE, OBSERVATION, STATUS = "agents", "players", "state", "observation", "msrl_status"
#: The entries of a status: whether the agent is to act, and for the first time since it came; and what the
#: last step gave it.
ACTIVE, JOINED, REWARD, TERMINATED, TRUNCATED = range(5)
_STATUS_SIZE = 5


def checked_actions(name: Any, observations: Space, actions: Space) -> ActionSpec:
    """It refuses spaces that msrl does not take, with the agent's name."""
    try:
        ObservationSpec.of(observations)
        return ActionSpec.of(actions)
    except UsageError as error:
        raise UsageError(f"The agent {name!r}: {error}") from None


def joint_spaces(
    spaces: Mapping[Any, tuple[Space, Space]], masked: Any, state: Space | None, takes_turns: bool = False
) -> tuple[Dict, Dict]:
    """From each agent's own. Those in `masked` have action masks."""
    entries = []
    for name, (observations, actions) in spaces.items():
        flags = sum(checked_actions(name, observations, actions).choices)
        mask = [(MASK_KEY, Box(0, 1, (flags,)))] if name in masked else []
        status = STATUS, Box(-np.inf, np.inf, (_STATUS_SIZE,))
        entries.append((name, dict_in_order([(OBSERVATION, observations), *mask, status])))
    parts: list[tuple[Any, Space]] = [(PLAYERS if takes_turns else AGENTS, dict_in_order(entries))]
    parts += [] if state is None else [(STATE, state)]
    return dict_in_order(parts), dict_in_order([(name, pair[1]) for name, pair in spaces.items()])


def blank(space: Any) -> Any:
    """What stands in the place of an observation that nobody made."""
    if isinstance(space, Dict):
        return {key: blank(child) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(map(blank, space.spaces))
    zeros = np.zeros(space.shape, space.dtype)
    return (
        np.clip(zeros, space.low, space.high)
        if isinstance(space, Box)
        else zeros + getattr(space, "start", 0)
    )


def has_mask_in(observations: Space) -> bool:
    return isinstance(observations, Dict) and MASK_KEY in observations.spaces


@dataclass(frozen=True)
class Member:
    """One agent. `keys` lead to its entry in the joint observation."""

    name: Any
    keys: Keys
    observations: Space
    actions: ActionSpec
    mask_size: int
    action_columns: range  # in a row of joint actions


class Agents:
    """The agents of joint spaces, and their columns in the encoded rows."""

    def __init__(self, observations: ObservationSpec, actions: ActionSpec, key: str) -> None:
        space: Any = observations.space
        self.spec, self.key, self.takes_turns = observations, key, key == PLAYERS
        self.state_space: Space | None = space.spaces.get(STATE)
        self._columns, start = dict[Keys, range](), 0
        for part in observations.parts:
            self._columns[part.keys], start = range(start, start + part.size), start + part.size
        own_actions, start = {}, 0
        for name, each in actions.space.spaces.items():  # type: ignore[attr-defined]
            spec = ActionSpec.of(each)
            own_actions[name], start = (spec, range(start, start + len(spec.low))), start + len(spec.low)
        self.members: list[Member] = []
        for name, entry in space[key].spaces.items():
            mask_size = entry[MASK_KEY].shape[0] if MASK_KEY in entry.spaces else 0
            spec, columns = own_actions[name]
            self.members.append(Member(name, (key, name), entry[OBSERVATION], spec, mask_size, columns))
        self.names, self.count = tuple(member.name for member in self.members), len(self.members)

    @classmethod
    def of(cls, observations: ObservationSpec, actions: ActionSpec) -> "Agents | None":
        """None for the spaces of a single agent."""
        keys = next((keys for keys, _ in leaves(observations.space, "observation") if STATUS in keys), None)
        return None if keys is None else cls(observations, actions, keys[0])

    def __str__(self) -> str:
        kinds: dict[str, list[str]] = {}
        for each in self.members:
            spaces = f"{each.observations} -> {each.actions.space}{', with masks' * bool(each.mask_size)}"
            kinds.setdefault(spaces, []).append(str(each.name))
        parts = [f"{', '.join(names)} ({spaces})" for spaces, names in kinds.items()]
        return " and ".join(parts + [f"the state {self.state_space}"] * (self.state_space is not None))

    def columns(self, *keys: Any) -> range:
        """Of the leaf that these keys lead to."""
        return self._columns[keys]

    def status_columns(self, entry: int) -> list[int]:
        """For each agent, the column of ACTIVE, REWARD or another entry of its status."""
        return [self.columns(*member.keys, STATUS)[entry] for member in self.members]

    def masks(self, rows: np.ndarray) -> np.ndarray:
        """The flags of every agent's discrete choices, side by side, from encoded observations."""
        ones = [np.ones((len(rows), sum(member.actions.choices))) for member in self.members]
        for flags, member in zip(ones, self.members, strict=True):
            if member.mask_size:
                flags[:] = rows[:, self.columns(*member.keys, MASK_KEY)]
        return np.hstack(ones)
