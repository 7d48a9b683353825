"""DQN (Mnih et al., 2015), with the options of double Q-learning, a dueling network and a memory."""

from typing import Any, ClassVar

import numpy as np
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.off_policy import OffPolicyLearner, OffPolicySettings, OffPolicyTrainer, ReplaySettings
from msrl.algorithms.parts import Setup, variant_of
from msrl.algorithms.q_memory import QMemorySettings, RecurrentQPolicy
from msrl.algorithms.q_policy import EpsilonSettings, QPolicy
from msrl.algorithms.recurrent import recurrent_variant
from msrl.algorithms.settings import UnitFreeSettings
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.distributions import pick
from msrl.blocks.integers import remainder
from msrl.blocks.losses import huber, td_target
from msrl.blocks.migrations import built_in_value
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import increase, set_counts, set_hyperparameters, variable


class QLearningSettings(EpsilonSettings, OffPolicySettings):
    """A target network and epsilon-greedy exploration, for one agent or for a team."""

    max_grad_norm: Real | None = Field(10.0, gt=0, description="Limit of the gradients' joint norm")
    target_update_interval: Count = Field(
        500, ge=1, le=MAX_STEPS, description="Environment steps between updates of the target network"
    )
    tau: Real = Field(1.0, gt=0, le=1, description="Share of the way that a target network moves")
    dueling: bool = Field(False, description="Learn a state's value apart from its actions' advantages")


class QSettings(QLearningSettings, ReplaySettings):
    """What DQN, C51 and SQL have in common."""


class DoubleQSettings(QSettings):
    double_q: bool = Field(False, description="The online network chooses the next action")


class DQNSettings(UnitFreeSettings, QMemorySettings, DoubleQSettings):
    gamma: Real = Field(0.98, ge=0, le=1, description="Discount")
    learning_rate: Real = Field(3e-4, ge=0, description="Adam's step size")
    batch_size: Count = Field(128, ge=1, le=1 << 20, description="Transitions in an update")
    n_step: Count = Field(3, ge=1, le=1024, description="Rewards summed before bootstrapping")
    double_q: bool = Field(True, description="The online network chooses the next action")
    target_update_interval: Count = Field(
        250, ge=1, le=MAX_STEPS, description="Environment steps between updates of the target network"
    )
    munchausen: bool = Field(False, description="Add the log-policy to the reward, and soften the maximum")
    munchausen_alpha: Real = Field(0.9, ge=0, le=1, description="Weight of that log-policy")
    munchausen_temperature: Real = Field(0.03, ge=1e-6, description="Of the policy, in units of reward")
    munchausen_clip: Real = Field(1.0, ge=0, description="The most that it takes from a reward")


class DQNLearner(OffPolicyLearner):
    """A batch's "reward" may sum several steps. Its "discount" is for what follows: 0 after a termination."""

    adam_epsilon = 1e-8

    def __init__(self, policy: QPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.target = Target(policy, s.tau)
        self.optimizer = setup.adam(policy.trainable_params(), self.adam_epsilon)
        self.double_q = s.double_q
        set_counts(self, target_update_interval=s.target_update_interval)
        self.target_age = variable(0, np.int32)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        rate = scheduled["learning_rate"]
        return self.optimizer.minimize(self.loss, batch, self.targets(batch), learning_rate=rate)

    def targets(self, batch: Fields) -> Tensor:
        return td_target(batch["reward"], batch["discount"], self.next_value(batch["next_obs"]))

    def next_value(self, obs: Tensor) -> Tensor:
        """The target network's value of its best action, or with `double_q` of the online network's."""
        q = self.target.net.q_values(obs)
        return pick(q, self.acting.greedy(obs)) if self.double_q else ops.amax(q, 1)

    def value_taken(self, batch: Fields) -> Tensor:
        """The online network's value of each step's action."""
        return pick(self.policy.per_action(batch["obs"]), batch["action"])

    def loss(self, batch: Fields, targets: Tensor) -> Fields:
        """Huber's loss, with a threshold of 1. Prioritised replay gives "weight", and takes "errors"."""
        q = self.value_taken(batch)
        loss = ops.mean(huber(q, targets) * batch["weight"])
        return {"q_value": q, "td_error": ops.abs(q - targets), "loss": loss, "errors": q - targets}

    def stepped(self, steps: int) -> None:
        """The target network follows every `target_update_interval` environment steps."""
        increase(self.target_age, steps)
        if self.target_age >= self.target_update_interval:
            self.target.follow()
            ops.assign(self.target_age, remainder(self.target_age, self.target_update_interval))

    def match_targets(self) -> None:
        self.target.match()


class MunchausenLearner(DQNLearner):
    """Vieillard et al. (2020). The values imply a softmax policy, and an action pays for being unlike it."""

    def __init__(self, policy: QPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        set_hyperparameters(
            self, alpha=s.munchausen_alpha, temperature=s.munchausen_temperature, limit=s.munchausen_clip
        )

    def targets(self, batch: Fields) -> Tensor:
        log_policy = ops.log_softmax(self.target.net.q_values(batch["obs"]) / self.temperature, 1)
        penalty = ops.maximum(self.temperature * pick(log_policy, batch["action"]), -self.limit)
        return super().targets(batch) + self.alpha * penalty

    def next_value(self, obs: Tensor) -> Tensor:
        """The policy's mean value, and its entropy. With `double_q` it is the online network's policy."""
        q = self.target.net.q_values(obs)
        logits = (self.acting.q_values(obs) if self.double_q else q) / self.temperature
        return (ops.softmax(logits, 1) * (q - self.temperature * ops.log_softmax(logits, 1))).sum(1)


class DQNTrainer(OffPolicyTrainer):
    Settings: ClassVar[type[QLearningSettings]] = DQNSettings
    policy_class = QPolicy
    learner_class = DQNLearner
    action_kinds = ("discrete",)
    value_spread = 4.0  # it chooses by small differences of values, which must stand out from Adam's noise

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        remembers = isinstance(settings, QMemorySettings) and settings.recurrent
        return (
            recurrent_variant(cls.policy_class, QPolicy, RecurrentQPolicy) if remembers else cls.policy_class
        )

    @classmethod
    def learner_for(cls, settings: Any) -> Any:
        is_soft = isinstance(settings, DQNSettings) and built_in_value(settings, "munchausen")
        return variant_of(cls.learner_class, MunchausenLearner) if is_soft else cls.learner_class
