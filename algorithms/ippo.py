"""IPPO (de Witt et al., 2020): each agent learns by PPO from its own observations and rewards."""

from typing import ClassVar, Literal

from pydantic import Field

from msrl.algorithms.credit import AgentCredit, Credit, TeamCredit
from msrl.algorithms.grouping import GroupSettings
from msrl.algorithms.ppo import PPOTrainer, ProximalSettings
from msrl.blocks.settings import Count, Real

TeamReward = Literal["auto", "group", "all"] | None


class IPPOSettings(GroupSettings, ProximalSettings):
    n_envs: Count = Field(16, ge=1, le=65_536, description="Environments stepped at once")
    n_steps: Count = Field(64, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    n_epochs: Count = Field(5, ge=1, le=1 << 20, description="Passes over a rollout")
    batch_size: Count = Field(128, ge=1, description="Steps in a minibatch, each with all of its agents")
    learning_rate: Real = Field(7e-4, ge=0, description="Adam's step size")
    ent_coef: Real = Field(0.01, ge=0, description="Weight of the entropy bonus")
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of running returns")
    team_reward: TeamReward = Field(
        None, description="group or all learn from their mean reward; auto finds who has equal ones"
    )


class IPPOTrainer(PPOTrainer):
    Settings: ClassVar[type[IPPOSettings]] = IPPOSettings

    def make_credit(self) -> Credit:
        return (TeamCredit if self.settings.team_reward else AgentCredit)(self.msrl)
