"""A2C (Mnih et al., 2016): one policy-gradient update on each short rollout, with GAE."""

from typing import Literal

from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticLearner
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.algorithms.parts import SdeSettings
from msrl.algorithms.recurrent import RecurrentSettings
from msrl.blocks.settings import Count, Real


class A2CSettings(RecurrentSettings, SdeSettings, OnPolicySettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    n_steps: Count = Field(16, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    gae_lambda: Real = Field(0.95, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) advantages")
    normalize_advantage: bool = Field(False, description="Standardise the advantages of each batch")
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of running returns")
    optimizer: Literal["adam", "rmsprop", "rmsprop_tf"] = Field(
        "adam", description="adam, rmsprop as in PyTorch, or rmsprop_tf as in TensorFlow"
    )
    rms_prop_eps: Real = Field(1e-5, gt=0, description="RMSprop's epsilon")


class A2CTrainer(OnPolicyTrainer):
    Settings = A2CSettings
    learner_class = ActorCriticLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")
