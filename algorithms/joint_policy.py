"""The policy of several agents: an ordinary policy for each group, side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.algorithms.actor_critic import Evaluated
from msrl.algorithms.group_setup import GroupSetup
from msrl.algorithms.grouping import groups_of
from msrl.algorithms.groups import Group, Players, take
from msrl.algorithms.parts import Setup
from msrl.blocks.envs.agents.fields import status
from msrl.blocks.envs.agents.layout import ACTIVE, JOINED
from msrl.blocks.normalizers import ObservationNormalizer
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.state import borrow, zeros


class JointPolicy(Policy):
    """Takes joint observations and gives joint actions. Its other results are [n, agents, ...].

    `members` has a policy for each of `groups`. With `central`, their critics see the state too.
    """

    def __init__(self, setup: Setup, member_class: Callable[[Setup], Any], central: bool = False) -> None:
        super().__init__(setup.observations, setup.actions)
        agents, s = setup.agents, setup.settings
        assert agents is not None
        if agents.takes_turns:
            groups: list[Group] = [Players(agents, s)]
        else:
            groups = [Group(*each, agents, s, central) for each in groups_of(agents, s.agent_groups).items()]
        borrow(self, agents=agents, groups=groups)
        self.members = nn.CellList([member_class(GroupSetup(setup, g, len(groups) == 1)) for g in groups])
        self.order = tuple(np.argsort([place for group in groups for place in group.places]).tolist())
        self.action_order = tuple(np.argsort([i for group in groups for i in group.action_columns]).tolist())
        self.recurrent_state_size = agents.count * self.members[0].recurrent_state_size
        self.was_absent = zeros((agents.count,))  # in training: `predict` lets only those be left out

    def by_group(self) -> Iterator[tuple[Group, Any]]:
        return zip(self.groups, self.members, strict=True)

    def by_agent(self, parts: Sequence[Tensor], groups: Sequence[Group] = ()) -> Tensor:
        """[n, agents, ...], from each group's rows."""
        blocks = [group.by_agent(part) for group, part in zip(groups or self.groups, parts, strict=True)]
        return take(_side_by_side(blocks), self.order)

    def _joint_action(self, parts: Sequence[Tensor]) -> Tensor:
        blocks = [
            group.by_agent(part).reshape(-1, len(group.action_columns)).astype(self._action_type())
            for group, part in zip(self.groups, parts, strict=True)
        ]
        return take(_side_by_side(blocks), self.action_order)

    def _action_type(self) -> Any:
        return ms.float32 if self.has_units else ms.int32

    def memory_of(self, group: Group, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The group's part of a joint state. An agent that has just joined remembers nothing."""
        keep = 1.0 - status(self.agents, obs, JOINED).expand_dims(2)
        return tuple(
            group.part_of(each.reshape(obs.shape[0], self.agents.count, -1) * keep) for each in state
        )

    def _ask(self, method: str, obs: Tensor, arguments: tuple[Any, ...], state: tuple[Tensor, ...]) -> Fields:
        choices = [
            getattr(member, method)(group.rows(obs), *arguments, *self.memory_of(group, obs, *state))
            for group, member in self.by_group()
        ]
        parts = {name: [choice[name] for choice in choices] for name in choices[0]}
        joint = {"action": self._joint_action(parts.pop("action"))}
        joint |= {name: self.by_agent(each) for name, each in parts.items()}
        return joint | {"next_state": joint["next_state"].reshape(obs.shape[0], -1)} if state else joint

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields, *state: Tensor) -> Fields:
        return self._ask("explore", obs, (random, settings), state)

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *state: Tensor) -> Fields:
        return self._ask("warm_up", obs, (random, settings), state)

    def act_greedily(self, obs: Tensor, *state: Tensor) -> Fields:
        return self._ask("act_greedily", obs, (), state)

    def to_env(self, action: Tensor) -> Tensor:
        if not self.has_units:
            return action
        return self._joint_action(
            [member.to_env(group.actions_in(action)) for group, member in self.by_group()]
        )

    def outputs(self, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The action, and then any next state."""
        choice = self.act_greedily(obs, *state)
        return (self.to_env(choice["action"]), *([choice["next_state"]] if state else []))

    def construct(self, obs: Tensor, *state: Tensor) -> Any:
        return self.outputs(obs, *state) if state else self.outputs(obs)[0]

    def update_normalizer(self, obs: Tensor) -> None:
        """From the agents that are to act."""
        active = status(self.agents, obs, ACTIVE)
        for group, member in self.by_group():
            for _, cell in member.cells_and_names():
                if isinstance(cell, ObservationNormalizer):
                    cell.add(group.everyone.rows(obs), group.everyone.part_of(active))


class JointActorCritic(JointPolicy):
    """Its members are ActorCriticPolicies."""

    def value(self, obs: Tensor, *state: Tensor) -> Tensor:
        groups = [group.everyone for group in self.groups]
        values = [
            member.value(group.rows(obs), *self.memory_of(group, obs, *state))
            for group, member in zip(groups, self.members, strict=True)
        ]
        return self.by_agent(values, groups)

    def evaluate_actions(self, batch: Fields) -> Evaluated:
        """Each result has a row for each agent of each step."""
        found = [member.evaluate_actions(self._batch_of(group, batch)) for group, member in self.by_group()]
        log_prob, entropy, value = (self.by_agent([each[i] for each in found]).reshape(-1) for i in range(3))
        spreads = [each.action_std.mean() for each in found if each.action_std is not None]
        return Evaluated(log_prob, entropy, value, ops.stack(spreads).mean() if spreads else None)

    def _batch_of(self, group: Group, batch: Fields) -> Fields:
        by_agent = (batch["obs"].shape[0], self.agents.count)
        own = {name: group.part_of(x) for name, x in batch.items() if x.shape[:2] == by_agent}
        return own | {"obs": group.rows(batch["obs"]), "action": group.actions_in(batch["action"])}


def _side_by_side(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else ops.concat(blocks, 1)
