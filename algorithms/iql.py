"""Implicit Q-learning (Kostrikov et al., 2022). It never asks a critic about an action that the data lacks.

A state's value is an upper expectile of its actions' values. The policy clones the actions that beat it.
"""

import math

from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.bc import StochasticPolicy
from msrl.algorithms.critics import CriticLearner, critic_values
from msrl.algorithms.offline import OfflineTrainer, OfflineValueSettings
from msrl.algorithms.parts import Setup
from msrl.blocks.losses import squared_error, standardize, td_target
from msrl.blocks.modes import in_mode
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Real
from msrl.blocks.state import Derived, borrow, set_hyperparameters


class IQLSettings(OfflineValueSettings):
    expectile: Real = Field(0.8, gt=0, lt=1, description="From the data's mean action (0.5) to its best (1)")
    weight_temp: Real = Field(
        2.0, ge=0, description="An action is cloned with the weight exp(this * advantage)"
    )
    normalize_advantage: bool = Field(True, description="Advantages count in their batch's spread")
    max_weight: Real = Field(100.0, gt=0, description="Limit of that weight")


def expectile_loss(value: Tensor, target: Tensor, expectile: Tensor | float) -> Tensor:
    """The squared error of each row, times `expectile` where the target is higher, and the rest elsewhere."""
    return ops.abs(expectile - (target < value).astype(value.dtype)) * squared_error(value, target)


class IQLLearner(CriticLearner):
    def __init__(self, policy: StochasticPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        set_hyperparameters(self, expectile=s.expectile, weight_temp=s.weight_temp)
        set_hyperparameters(self, log_max_weight=Derived(math.log, s.max_weight))
        self.normalize_advantage = s.normalize_advantage
        self.value = setup.network("value", 1)
        borrow(self, steady_value=in_mode(self.value, training=False))
        self.value_optimizer = setup.adam(self.value.trainable_params())

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        """All three losses see the networks as they were before this update."""
        rate, q = scheduled["learning_rate"], self.critic_target.net.lowest(batch["obs"], batch["action"])
        value, next_value = (self.steady_value(batch[key]).reshape(-1) for key in ("obs", "next_obs"))
        targets, advantage = td_target(batch["reward"], batch["discount"], next_value), q - value

        values = self.critic_optimizer.minimize(self.critic_loss, batch, targets, learning_rate=rate)
        of_value = self.value_optimizer.minimize(self.value_loss, batch["obs"], q, learning_rate=rate)
        actor = self.actor_optimizer.minimize(self.actor_loss, batch, advantage, learning_rate=rate)
        self.critic_target.follow()
        values |= {"advantage": advantage, "value_loss": of_value["loss"]}
        return values | {"actor_loss": actor["loss"], "actor_grad_norm": actor["grad_norm"]}

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        q1, q2 = self.critics(batch["obs"], batch["action"])
        loss = ops.mean((squared_error(q1, targets) + squared_error(q2, targets)) * batch["weight"])
        return critic_values(loss, q1, targets)

    def held_out_loss(self, batch: Fields) -> Tensor:
        targets = td_target(
            batch["reward"], batch["discount"], self.steady_value(batch["next_obs"]).reshape(-1)
        )
        return sum(squared_error(q, targets) for q in self.steady_critics(batch["obs"], batch["action"]))

    def value_loss(self, obs: Tensor, q: Tensor) -> Tensor:
        return ops.mean(expectile_loss(self.value(obs).reshape(-1), q, self.expectile))

    def actor_loss(self, batch: Fields, advantage: Tensor) -> Tensor:
        if self.normalize_advantage:
            advantage = standardize(advantage)
        weight = ops.exp(ops.minimum(self.weight_temp * advantage, self.log_max_weight))
        return -ops.mean(weight * self.policy.log_prob(batch["obs"], batch["action"]))


class IQLTrainer(OfflineTrainer):
    """The reported loss is the critics'."""

    Settings = IQLSettings
    policy_class = StochasticPolicy
    learner_class = IQLLearner
    action_kinds = ("continuous",)

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"actor": self.policy, "critic": self.msrl.learner.critics}
