"""PPO (Schulman et al., 2017): several passes over each rollout, with a loss that clips large changes."""

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticLearner, ActorCriticPolicy, ActorCriticSettings
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.algorithms.parts import SdeSettings, Setup
from msrl.algorithms.recurrent import RecurrentSettings
from msrl.blocks.bounds import clip
from msrl.blocks.cluster import Average
from msrl.blocks.commander import Schedule
from msrl.blocks.losses import same_shape, squared_error
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters
from msrl.errors import UsageError
from msrl.trainer.handler import MSRL


class ClipSettings(ActorCriticSettings):
    learning_rate: Real = Field(3e-4, ge=0, description="Adam's step size")
    clip_range: Real = Field(0.2, gt=0, description="How far from 1 a probability ratio is rewarded")
    clip_range_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")

    def schedules(self) -> dict[str, Schedule]:
        clip_range = Schedule(self.clip_range, self.clip_range_final, self.total_steps)
        return super().schedules() | {"clip_range": clip_range}


class PPOSettings(RecurrentSettings, SdeSettings, ClipSettings, OnPolicySettings):
    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    n_epochs: Count = Field(10, ge=1, le=1 << 20, description="Passes over a rollout")
    batch_size: Count = Field(64, ge=1, description="Steps in a minibatch; at most the whole rollout")
    partial_minibatch: bool = Field(False, description="End an epoch with the steps that fill no minibatch")
    gae_lambda: Real = Field(0.95, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) advantages")
    clip_range_vf: Real | None = Field(None, gt=0, description="How far a value may move from the rollout's")
    target_kl: Real | None = Field(
        None, gt=0, description="A rollout's updates end at 1.5 times this approx_kl"
    )


def clipped_loss(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """The clipped surrogate loss of each row."""
    same_shape(log_prob.shape, old_log_prob.shape, advantage.shape)
    ratio = ops.exp(ops.minimum(log_prob - old_log_prob, 20.0))  # an infinite ratio would give NaN
    # The smaller of the plain and the clipped objective is the ratio stopped at one bound.
    bound = 1.0 + clip_range * ops.sign(advantage)
    # The gradient of `ops.select` takes an operator that the GPU lacks.
    stopped = ((ratio - bound) * advantage > 0.0).astype(ratio.dtype)
    return -advantage * (stopped * bound + (1.0 - stopped) * ratio)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """For each row, Schulman's estimate of the divergence from the old policy. Each is 0 or more."""
    return ops.exp(ops.minimum(log_ratio, 20.0)) - 1.0 - log_ratio


class PPOLearner(ActorCriticLearner):
    def __init__(self, policy: ActorCriticPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        set_hyperparameters(self, clip_range_vf=getattr(setup.settings, "clip_range_vf", None))
        self._has_modes = self.acting is not self.policy

    def _diagnosed_update(self, batch: Fields, scheduled: Fields) -> Fields:
        if self._has_modes:
            # The rollout saw no Dropout and no batch statistics. Their noise must not pass for a change.
            head, batch["acting_value"] = self._head_and_value(self.acting, batch)
            batch["acting_log_prob"] = self.acting.distribution.log_prob(head, batch["action"])
        return ActorCriticLearner._diagnosed_update(self, batch, scheduled)

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, batch: Fields, scheduled: Fields) -> Tensor:
        return clipped_loss(log_prob, batch["log_prob"], advantage, scheduled["clip_range"])

    def value_loss(self, value: Tensor, batch: Fields) -> Tensor:
        if self.clip_range_vf is not None and "acting_value" in batch:
            moved = batch["acting_value"] - batch["value"]
            inside = (ops.abs(moved) <= self.clip_range_vf).astype(value.dtype)
            value = inside * value + (1.0 - inside) * (batch["value"] + ops.sign(moved) * self.clip_range_vf)
        elif self.clip_range_vf is not None:
            value = batch["value"] + clip(value - batch["value"], -self.clip_range_vf, self.clip_range_vf)
        return squared_error(value, batch["return"])

    def log_ratio(self, batch: Fields) -> Tensor:
        """Of each action's probability now, to that when it was taken."""
        if "acting_log_prob" in batch:
            return batch["acting_log_prob"] - batch["log_prob"]
        head = self._head_and_value(self.acting, batch)[0]
        return self.acting.distribution.log_prob(head, batch["action"]) - batch["log_prob"]

    def _diagnostics(self, batch: Fields, scheduled: Fields) -> Fields:
        values, log_ratio = ActorCriticLearner._diagnostics(self, batch, scheduled), self.log_ratio(batch)
        values["approx_kl"] = approx_kl(log_ratio)
        values["clip_fraction"] = (
            ops.abs(ops.exp(ops.minimum(log_ratio, 20.0)) - 1.0) > scheduled["clip_range"]
        )
        return values


class PPOTrainer(OnPolicyTrainer):
    Settings = PPOSettings
    learner_class = PPOLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        target_kl = getattr(self.settings, "target_kl", None)
        if target_kl is not None and not hasattr(msrl.learner, "log_ratio"):
            raise UsageError("target_kl needs a learner that has log_ratio(batch), as PPOLearner does.")
        set_hyperparameters(self, kl_limit=target_kl and 1.5 * target_kl)
        self.average = Average()

    def has_moved_too_far(self, batch: Fields) -> Tensor | bool:
        if self.kl_limit is None:
            return False
        kl = self.average((approx_kl(self.msrl.learner.log_ratio(batch)).mean(),))[0]  # workers must agree
        stops = kl > self.kl_limit
        self._log.note({"stopping_kl": (kl, stops)})
        return stops
