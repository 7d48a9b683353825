"""REINFORCE (Williams, 1992): the policy gradient on Monte Carlo returns, less a learned baseline.

The baseline also stands in for the rest of an episode that a time limit or the rollout's end cut short.
"""

from pydantic import Field

from msrl.algorithms.a2c import A2CLearner
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.blocks.settings import Count, Real


class PGSettings(OnPolicySettings):
    n_envs: Count = Field(4, ge=1, le=65_536, description="Environments stepped at once")
    n_steps: Count = Field(256, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    learning_rate: Real = Field(3e-3, ge=0, description="Adam's step size")
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of running returns")


class PGTrainer(OnPolicyTrainer):
    Settings = PGSettings
    learner_class = A2CLearner
    action_kinds = ("discrete", "continuous")
