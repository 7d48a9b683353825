"""PPO (Schulman et al., 2017): several passes over each rollout, with a loss that clips large changes."""

from typing import Any, ClassVar

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.actor_critic import ActorCriticPolicy, ActorCriticSettings, Evaluated
from msrl.algorithms.credit import Credit
from msrl.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer
from msrl.algorithms.parts import Setup, variant_of
from msrl.algorithms.recurrent import RecurrentSettings
from msrl.algorithms.rnd import RND, BonusCredit, BonusSettings
from msrl.algorithms.self_play import SelfPlaySettings
from msrl.algorithms.settings import SdeSettings, UnitFreeSettings
from msrl.blocks.bounds import clip
from msrl.blocks.cluster import Average
from msrl.blocks.commander import Schedule
from msrl.blocks.losses import named, squared_error, standardize
from msrl.blocks.migrations import built_in_value
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters
from msrl.trainer.handler import MSRL
from msrl.trainer.learner import Learner


class ClipSettings(ActorCriticSettings):
    learning_rate: Real = Field(3e-4, ge=0, description="Adam's step size")
    clip_range: Real = Field(0.2, gt=0, description="How far from 1 a probability ratio is rewarded")
    clip_range_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")

    def schedules(self) -> dict[str, Schedule]:
        clip_range = Schedule(self.clip_range, self.clip_range_final, self.total_steps)
        return super().schedules() | {"clip_range": clip_range}


class ProximalSettings(RecurrentSettings, ClipSettings, OnPolicySettings):
    """What PPO, IPPO and MAPPO have in common."""

    n_envs: Count = Field(8, ge=1, le=65_536, description="Environments stepped at once")
    n_epochs: Count = Field(10, ge=1, le=1 << 20, description="Passes over a rollout")
    batch_size: Count = Field(64, ge=1, description="Steps in a minibatch; at most the whole rollout")
    partial_minibatch: bool = Field(False, description="End an epoch with the steps that fill no minibatch")
    gae_lambda: Real = Field(0.95, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) advantages")
    clip_range_vf: Real | None = Field(None, gt=0, description="How far a value may move from the rollout's")
    target_kl: Real | None = Field(
        None, gt=0, description="A rollout's updates end at 1.5 times this approx_kl"
    )


class PPOSettings(UnitFreeSettings, BonusSettings, SelfPlaySettings, SdeSettings, ProximalSettings):
    pass


def ratio_and_kl(log_prob: Tensor, old_log_prob: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: the probability ratio, and Schulman's estimate of the divergence from the old policy."""
    log_ratio = log_prob - old_log_prob
    ratio = ops.exp(ops.minimum(log_ratio, 20.0))  # an infinite one would give NaN
    return ratio, ratio - 1.0 - log_ratio


class PPOLearner(Learner):
    """Makes one update on a minibatch. `OnPolicyTrainer` runs the epochs.

    A batch has a rollout's steps with their old "log_prob" and "value", GAE's "advantage", the "return" (the
    sum of those two), and a "weight", which is 1 unless they come from prioritised replay. With several
    agents, each has a row of those, and "presence" weighs out the ones that did not act.
    """

    def __init__(self, policy: ActorCriticPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.optimizer = setup.adam(policy.trainable_params(), epsilon=1e-5)
        self.normalize_advantage = s.normalize_advantage
        set_hyperparameters(self, ent_coef=s.ent_coef, vf_coef=s.vf_coef, clip_range_vf=s.clip_range_vf)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        advantage, rate = batch["advantage"], scheduled["learning_rate"]
        if self.normalize_advantage:
            advantage = standardize(advantage, batch.get("presence"))
        return self.optimizer.minimize(self.loss, batch, advantage, scheduled, learning_rate=rate)

    def loss(self, batch: Fields, advantage: Tensor, scheduled: Fields) -> Fields:
        now, steady_value = self._evaluate(batch)

        # The clipped surrogate objective: moving the ratio beyond 1 ± epsilon earns nothing more.
        epsilon = scheduled["clip_range"]
        ratio, approx_kl = ratio_and_kl(now.log_prob, batch["log_prob"])
        policy_loss = -ops.minimum(ratio * advantage, clip(ratio, 1.0 - epsilon, 1.0 + epsilon) * advantage)

        value = now.value
        if self.clip_range_vf is not None:  # likewise for a value that has moved far from the rollout's
            moved = steady_value - batch["value"]
            limit = batch["value"] + ops.sign(moved) * self.clip_range_vf
            value = ops.where(ops.abs(moved) <= self.clip_range_vf, value, limit)
        value_loss = squared_error(value, batch["return"])

        losses = policy_loss + self.vf_coef * value_loss - self.ent_coef * now.entropy
        return {
            "entropy": now.entropy,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "action_std": now.action_std,
            "approx_kl": approx_kl,
            "clip_fraction": ops.abs(ratio - 1.0) > epsilon,
            "loss": ops.mean(losses * batch["weight"]),
        }

    def _evaluate(self, batch: Fields) -> tuple[Evaluated, Tensor]:
        """The policy's present outputs for the batch, and its values without Dropout and BatchNorm.

        `acting` is the policy with those off, as it was in the rollout. Their noise would look like a change
        of the policy and be clipped. So the ratio has `acting`'s value, and the gradient of `policy`.
        """
        if self.acting is self.policy:
            now = self.policy.evaluate_actions(batch)
            return now, ops.stop_gradient(now.value)
        steady, now = self.acting.evaluate_actions(batch), self.policy.evaluate_actions(batch)
        log_prob = now.log_prob + ops.stop_gradient(steady.log_prob - now.log_prob)
        return now._replace(log_prob=log_prob), ops.stop_gradient(steady.value)


class BonusLearner(PPOLearner):
    """With `exploration_bonus`, the bonus's networks learn from each minibatch too."""

    def __init__(self, policy: ActorCriticPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.rnd = RND(setup)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return self.rnd.learn(batch, scheduled["learning_rate"]) | named(super().learn(batch, scheduled))


def _has_bonus(settings: Any) -> bool:
    return isinstance(settings, BonusSettings) and built_in_value(settings, "exploration_bonus") == "rnd"


class PPOTrainer(OnPolicyTrainer):
    Settings: ClassVar[type[ProximalSettings]] = PPOSettings
    policy_class = ActorCriticPolicy
    learner_class = PPOLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        set_hyperparameters(self, target_kl=self.settings.target_kl)
        self.average = Average()

    @classmethod
    def learner_for(cls, settings: Any) -> Any:
        return variant_of(cls.learner_class, BonusLearner) if _has_bonus(settings) else cls.learner_class

    def make_credit(self) -> Credit:
        return BonusCredit(self.msrl) if _has_bonus(self.settings) else super().make_credit()

    def has_moved_too_far(self, batch: Fields) -> Tensor | bool:
        if self.target_kl is None:
            return False
        _, approx_kl = ratio_and_kl(self.policy.evaluate_actions(batch).log_prob, batch["log_prob"])
        (kl,) = self.average(((approx_kl * batch["weight"]).mean(),))  # workers must agree
        stops = kl > 1.5 * self.target_kl
        self.update_log.note({"stopping_kl": (kl, stops)})  # logged only when it stops
        return stops
