"""PPO's clipped loss on replayed data, against the policy that collected it.

The advantage is an n-step error under the current value network. A small buffer keeps the data close
enough to the current policy for the clipped ratio to leave a gradient.
"""

from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticPolicy
from msrl.algorithms.off_policy import OffPolicySettings, OffPolicyTrainer
from msrl.algorithms.ppo import ClipSettings, PPOLearner
from msrl.blocks.losses import explained_variance, td_target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count


class PPOOffPolicySettings(ClipSettings, OffPolicySettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    buffer_size: Count = Field(4096, ge=1, description="Transitions kept for replay")
    batch_size: Count = Field(128, ge=1, le=1 << 20, description="Transitions in an update")
    n_step: Count = Field(8, ge=1, le=1024, description="Rewards summed before bootstrapping")


class PPOOffPolicyLearner(PPOLearner):
    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        returns = td_target(batch["reward"], batch["discount"], self.acting.value(batch["next_obs"]))
        advantage = returns - self.acting.value(batch["obs"])
        values = super().learn(batch | {"return": returns, "advantage": advantage}, scheduled)
        return values | {"explained_variance": explained_variance(advantage, returns), "errors": advantage}


class PPOOffPolicyTrainer(OffPolicyTrainer):
    Settings = PPOOffPolicySettings
    policy_class = ActorCriticPolicy
    learner_class = PPOOffPolicyLearner
    action_kinds = ("discrete", "continuous")
    remembered = ("log_prob",)
    orthogonal_weights = True
