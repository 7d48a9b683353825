"""VDN (Sunehag et al., 2018): DQN on the team's value, which is the sum of its agents' own."""

from typing import Any, ClassVar, Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.dqn import DQNLearner, DQNTrainer, QLearningSettings
from msrl.algorithms.grouping import GroupSettings
from msrl.algorithms.groups import Group
from msrl.algorithms.joint_policy import JointPolicy
from msrl.algorithms.parts import Setup
from msrl.algorithms.q_memory import QMemorySettings
from msrl.blocks.buffers.sequences import Sequences
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.distributions import FORBIDDEN, best
from msrl.blocks.envs.agents.fields import alive, status
from msrl.blocks.envs.agents.layout import JOINED
from msrl.blocks.envs.agents.rivals import RivalCheck
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.settings import Count, Real
from msrl.trainer.collector import Report
from msrl.trainer.handler import MSRL


class VDNSettings(GroupSettings, QMemorySettings, QLearningSettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    batch_size: Count = Field(128, ge=1, le=1 << 20, description="Steps in an update, with all their agents")
    target_update_interval: Count = Field(
        2000, ge=1, le=MAX_STEPS, description="Environment steps between updates of the target network"
    )
    exploration_fraction: Real = Field(0.3, ge=0, description="Share of total_steps over which epsilon falls")
    double_q: bool = Field(True, description="The online network chooses the next action")
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of running returns")
    # Without it, values after a time limit are extrapolated ever upwards, and the policy runs away.
    layer_norm: bool = Field(True, description="LayerNorm before the activation of each hidden layer")
    team_reward: Literal["auto", "all"] = Field(
        "auto", description="The reward is the agents' mean. auto refuses opposing ones, and all does not"
    )


class VDNPolicy(JointPolicy):
    """Its action values [B * agents, A] are those of its members, which are QPolicies."""

    def mix(self, values: Tensor, present: Tensor, obs: Tensor) -> Tensor:
        """The team's value [B], from the `values` [B, agents] of those who are `present`."""
        return (values * present).sum(1)

    def _view(self, group: Group, steps: Any) -> Any:
        if not isinstance(steps, Sequences):
            return group.rows(steps)
        first = ops.maximum(status(self.agents, steps.history, JOINED), steps.first.reshape(-1, 1))
        follows = steps.follows
        if follows is not None:
            follows = (follows.reshape(-1, 1) * group.size + Tensor(np.arange(group.size), ms.int32)).reshape(
                -1
            )
        rows = group.rows(steps.obs), group.part_of(steps.state), group.rows(steps.history)
        joins = group.part_of(status(self.agents, steps.obs, JOINED))
        return Sequences(*rows, group.part_of(first), follows, joins)

    def _table(self, method: str, steps: Any) -> Tensor:
        width, tables = max(member.action_size for member in self.members), []
        for group, member in self.by_group():
            q = getattr(member, method)(self._view(group, steps))
            lacking = (q.shape[0], width - member.action_size)
            tables.append(
                ops.concat((q, ops.full(lacking, FORBIDDEN, dtype=ms.float32)), 1) if lacking[1] else q
            )
        return self.by_agent(tables).reshape(-1, width)

    def per_action(self, steps: Any) -> Tensor:
        return self._table("per_action", steps)

    def q_values(self, steps: Any) -> Tensor:
        return self._table("q_values", steps)

    def greedy(self, steps: Any) -> Tensor:
        return best(self.q_values(steps)).reshape(-1, self.agents.count)


def _observations(steps: Any) -> Tensor:
    return steps.obs if isinstance(steps, Sequences) else steps


class VDNLearner(DQNLearner):
    """Each agent's best action is the team's too, so DQN's values need only be mixed."""

    def next_value(self, obs: Any) -> Tensor:
        present = alive(self.policy.agents, _observations(obs))
        return self.target.net.mix(
            super().next_value(obs).reshape(present.shape), present, _observations(obs)
        )

    def value_taken(self, batch: Fields) -> Tensor:
        values = super().value_taken(batch).reshape(batch["active"].shape)
        return self.policy.mix(values, batch["active"], _observations(batch["obs"]))


class VDNTrainer(DQNTrainer):
    Settings: ClassVar[type[VDNSettings]] = VDNSettings
    learner_class = VDNLearner
    team_class: ClassVar[type[VDNPolicy]] = VDNPolicy

    @classmethod
    def make_policy(cls, setup: Setup) -> Policy:
        return cls.team_class(setup, cls.policy_for(setup.settings))

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        self._rivals = RivalCheck(type(self).__name__.removesuffix("Trainer"), msrl.env.agents)

    def observe(self, transition: Fields) -> Tensor:
        return super().observe(transition | {"reward": transition["agent_reward"].mean(1)})

    def update_normalizers(self, obs: Tensor) -> None:
        self.policy.update_normalizer(obs)

    def _episode_from_python(self) -> Report:
        report = super()._episode_from_python()
        if self.settings.team_reward == "auto":
            self._rivals.look_at(self.msrl.buffer)
        return report
