"""Groups of agents that share networks, and the rows that each group's networks take."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from mindspore import Tensor, ops

from msrl.blocks.envs.agents.fields import alive, status
from msrl.blocks.envs.agents.layout import ACTIVE, OBSERVATION, STATE, Agents, Member, has_mask_in
from msrl.blocks.envs.spaces.leaves import Keys, dict_in_order
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.trainer.environments import usable_actions

_ID, _ALIVE = "id", "alive"


def take(x: Tensor, places: Sequence[int]) -> Tensor:
    """x[:, places]"""
    start, places = places[0], list(places)
    if places != list(range(start, start + len(places))):
        return ops.gather(x, Tensor(places, ms.int32), 1)
    return x if len(places) == x.shape[1] else x[:, start : start + len(places)]


def central_spaces(agents: Agents) -> list[tuple[str, Space]]:
    """What a central network sees: the state or else every agent's observation, and who is there."""
    joined = dict_in_order([(member.name, member.observations) for member in agents.members])
    state = joined if agents.state_space is None else agents.state_space
    return [(STATE, state), (_ALIVE, Box(0, 1, (agents.count,)))]


class View:
    """Rows of `spec` for each of `members`, cut from joint observations. Without members, one row."""

    def __init__(self, agents: Agents, spec: ObservationSpec, members: Sequence[Member] = ()) -> None:
        self.agents, self.spec, self._members = agents, spec, list(members)
        self._width = agents.spec.shape[0]  # and then come who is alive, a 0 and a 1
        rows = list(map(self._row, members)) or [self._row(None)]
        self._columns = [column for row in rows for column in row]

    def _row(self, member: Any) -> list[int]:
        is_plain = member is not None and self.spec.space is self._members[0].observations
        keys = [(OBSERVATION, *part.keys) if is_plain else part.keys for part in self.spec.parts]
        mask = self.agents.columns(*member.keys, MASK_KEY) if self.spec.mask_size else ()
        return [*(column for each in keys for column in self._leaf(member, each)), *mask]

    def _leaf(self, member: Any, keys: Keys) -> Sequence[int]:
        agents, zero = self.agents, self._width + self.agents.count
        if keys[0] == _ID:
            return [zero + (each is member) for each in self._members]
        if keys[0] == _ALIVE:
            return range(self._width, zero)
        if keys[0] == OBSERVATION:
            return agents.columns(*member.keys, *keys)
        has_state = agents.state_space is not None
        return (
            agents.columns(*keys)
            if has_state
            else agents.columns(agents.key, keys[1], OBSERVATION, *keys[2:])
        )

    def __call__(self, obs: Tensor) -> Tensor:
        """Row `i * len(members) + k` is member k's in row i of `obs`."""
        if max(self._columns) >= self._width:
            constants = ops.broadcast_to(Tensor([[0.0, 1.0]], ms.float32), (obs.shape[0], 2))
            obs = ops.concat((obs, alive(self.agents, obs), constants), 1)
        rows = take(obs, self._columns).reshape(-1, *self.spec.shape)
        return rows.astype(ms.uint8) if self.spec.dtype == np.uint8 else rows


def central_view(agents: Agents, s: Any) -> View:
    spec = ObservationSpec.of(dict_in_order(central_spaces(agents)), float_images=bool(s.float_images))
    return View(agents, spec)


class Group:
    """Agents that share a policy. Its actor sees `own`, and `seen` adds a central critic's part."""

    def __init__(self, name: str, members: list[Member], agents: Agents, s: Any, central: bool) -> None:
        self.name, self.members, self.size, self.agents = name, members, len(members), agents
        self.places = [agents.members.index(member) for member in members]
        self.action_columns = [column for member in members for column in member.action_columns]
        first = members[0]
        self.actions = first.actions if first.actions.is_choice.all() else usable_actions(first.actions, s)

        def spec(space: Space) -> ObservationSpec:
            source = "observation" if has_mask_in(first.observations) else "info"
            return ObservationSpec.of(
                space, first.mask_size, float_images=bool(s.float_images), mask_source=source
            )

        parts = [(OBSERVATION, first.observations)]
        parts += [(_ID, Discrete(self.size))] if self.size > 1 and not agents.takes_turns else []
        self.own = spec(dict_in_order(parts) if len(parts) > 1 else first.observations)
        self.seen = spec(dict_in_order(parts + central_spaces(agents))) if central else self.own
        self._view = View(agents, self.seen, members)
        self._own_view = View(agents, self.own, members) if central else self._view

    @property
    def everyone(self) -> "Group":
        """The group whose rows have each member."""
        return self

    def rows(self, obs: Tensor) -> Tensor:
        """Its policy's observations [n * size, ...], from joint ones."""
        return self._view(obs)

    def part_of(self, x: Tensor) -> Tensor:
        """From [n, agents, ...] to [n * size, ...]."""
        return take(x, self.places).reshape(-1, *x.shape[2:])

    def by_agent(self, x: Tensor) -> Tensor:
        """From [n * size, ...] to [n, size, ...]."""
        return x.reshape(-1, self.size, *x.shape[1:])

    def actions_in(self, joint: Tensor) -> Tensor:
        actions = take(joint, self.action_columns).reshape(-1, *self.actions.shape)
        return actions.astype(ms.int32 if self.actions.dtype == np.int32 else ms.float32)

    def own_rows(self, obs: np.ndarray) -> np.ndarray:
        """From Python: what each member's actor takes, from one joint observation."""
        return self._own_view(Tensor(obs[None])).asnumpy()

    def own_columns(self) -> list[int]:
        """Where a row of `own` lies in a row of `seen`."""
        ends = np.cumsum([part.size for part in self.seen.parts]).tolist()
        parts = [
            (part.keys[0], end - part.size, end) for part, end in zip(self.seen.parts, ends, strict=True)
        ]
        own = [i for key, start, end in parts if key in (OBSERVATION, _ID) for i in range(start, end)]
        return own + list(range(ends[-1], self.seen.shape[0]))


class Players(Group):
    """Two who take turns. Only the one to move has a row, and what comes of it stands for both."""

    def __init__(self, agents: Agents, s: Any) -> None:
        super().__init__("player", agents.members, agents, s, central=False)
        self._both = Group(self.name, agents.members, agents, s, central=False)

    @property
    def everyone(self) -> Group:
        return self._both

    def rows(self, obs: Tensor) -> Tensor:
        first, second = ops.unstack(self._both.by_agent(self._both.rows(obs)), 1)
        moves = status(self.agents, obs, ACTIVE)[:, 0].reshape(-1, *[1] * (first.ndim - 1)) > 0.0
        return ops.select(ops.broadcast_to(moves, first.shape), first, second)

    def part_of(self, x: Tensor) -> Tensor:
        return x[:, 0]

    def by_agent(self, x: Tensor) -> Tensor:
        return ops.stack((x, x), 1)

    def actions_in(self, joint: Tensor) -> Tensor:
        return self.part_of(self._both.by_agent(self._both.actions_in(joint)))
