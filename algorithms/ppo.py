"""PPO (Schulman et al., 2017): several passes over each rollout, with a loss that clips large changes."""

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticLearner, ActorCriticSettings
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.blocks.commander import Schedule
from msrl.blocks.losses import same_shape
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real


class ClipSettings(ActorCriticSettings):
    learning_rate: Real = Field(3e-4, ge=0, description="Adam's step size")
    clip_range: Real = Field(0.2, gt=0, description="How far from 1 a probability ratio is rewarded")
    clip_range_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")

    def schedules(self) -> dict[str, Schedule]:
        clip_range = Schedule(self.clip_range, self.clip_range_final, self.total_steps)
        return super().schedules() | {"clip_range": clip_range}


class PPOSettings(ClipSettings, OnPolicySettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    n_epochs: Count = Field(10, ge=1, le=1 << 20, description="Passes over a rollout")
    batch_size: Count = Field(64, ge=1, description="Steps in a minibatch; at most the whole rollout")
    gae_lambda: Real = Field(0.95, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) advantages")


def clipped_loss(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """The clipped surrogate loss of each row."""
    same_shape(log_prob.shape, old_log_prob.shape, advantage.shape)
    ratio = ops.exp(ops.minimum(log_prob - old_log_prob, 20.0))  # an infinite ratio would give NaN
    # The smaller of the plain and the clipped objective is the ratio stopped at one bound.
    bound = 1.0 + clip_range * ops.sign(advantage)
    # The gradient of `ops.select` takes an operator that the GPU lacks.
    stopped = ((ratio - bound) * advantage > 0.0).astype(ratio.dtype)
    return -advantage * (stopped * bound + (1.0 - stopped) * ratio)


class PPOLearner(ActorCriticLearner):
    def policy_loss(self, log_prob: Tensor, advantage: Tensor, batch: Fields, scheduled: Fields) -> Tensor:
        return clipped_loss(log_prob, batch["log_prob"], advantage, scheduled["clip_range"])


class PPOTrainer(OnPolicyTrainer):
    Settings = PPOSettings
    learner_class = PPOLearner
    action_kinds = ("discrete", "multi-discrete", "continuous")
