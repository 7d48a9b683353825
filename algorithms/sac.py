"""SAC (Haarnoja et al., 2018): two critics, and a stochastic policy that is paid for its entropy."""

import math
from typing import Any, ClassVar, Literal

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops
from pydantic import Field, field_validator

from msrl.algorithms.critics import (
    ActionValueSettings,
    CriticLearner,
    CriticSettings,
    CriticTrainer,
    actor_values,
    critic_values,
    when_due,
)
from msrl.algorithms.parts import Setup, variant_of
from msrl.algorithms.settings import SdeSettings, UnitFreeSettings
from msrl.algorithms.soft_policies import SdeSquashedPolicy, SoftmaxPolicy, SquashedPolicy
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.migrations import built_in_value
from msrl.blocks.modes import keep_dropout
from msrl.blocks.optimizers import Adam
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.settings import Count, Real, Settings
from msrl.blocks.state import Derived, follow, set_counts, set_hyperparameters, tick, variable, write


class TemperatureSettings(Settings):
    ent_coef: Literal["auto"] | Real = Field("auto", description="The temperature, or auto to learn it")
    ent_coef_init: Real = Field(1.0, gt=0, description="Where a learned temperature starts")
    target_entropy: Real | None = Field(
        None, description="none or auto: minus the action dimensions, or 0.3 log(actions)"
    )

    @field_validator("target_entropy", mode="before")
    @classmethod
    def _auto_is_the_default(cls, value: object) -> object:
        return None if str(value).lower() == "auto" else value

    @field_validator("ent_coef")
    @classmethod
    def _positive(cls, value: str | float) -> str | float:
        if not isinstance(value, str) and value <= 0:
            raise ValueError("should be auto or above 0")
        return value


class SoftActorSettings(SdeSettings, TemperatureSettings, ActionValueSettings):
    """What SAC, TQC and CrossQ have in common."""

    policy_delay: Count = Field(1, ge=1, le=1 << 20, description="Critic updates for each one of the actor")
    use_sde_at_warmup: bool = Field(False, description="With use_sde, explore so before learning_starts too")
    log_std_init: Real = Field(-3.0, description="With use_sde, the first log spread of the noise's weights")


class SoftTargetSettings(SoftActorSettings, CriticSettings):
    """What SAC and TQC have in common."""

    target_dropout: bool = Field(False, description="The critics' dropout is at work in targets too (DroQ)")


class SACSettings(UnitFreeSettings, SoftTargetSettings):
    gamma: Real = Field(0.98, ge=0, le=1, description="Discount")
    ent_coef_init: Real = Field(0.1, gt=0, description="Where a learned temperature starts")


class SACLearner(CriticLearner):
    """A batch's "reward" may sum several steps. Its "discount" is for what follows: 0 after a termination."""

    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        self.learns_temperature = s.ent_coef == "auto"
        temperature = s.ent_coef_init if self.learns_temperature else s.ent_coef
        self.log_temperature = Parameter(Tensor([math.log(temperature)], ms.float32))
        self.temperature_optimizer = Adam([self.log_temperature])
        if not self.learns_temperature:
            follow(self.log_temperature, Derived(math.log, s.ent_coef))
        target_entropy = Derived(policy.entropy_target, s.target_entropy, "target_entropy")
        set_hyperparameters(self, target_entropy=target_entropy)
        self.is_delayed = (delay := built_in_value(s, "policy_delay")) > 1
        set_counts(self, delay=delay)
        self.actor_age = variable(0, np.int32) if self.is_delayed else None

    def make_target(self, setup: Setup) -> Any:
        target = super().make_target(setup)
        if setup.settings.target_dropout:
            keep_dropout(self.critics, target.net)
        return target

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        """The critics, and then the actor and the temperature if it is their turn."""
        rate, temperature = scheduled["learning_rate"], ops.exp(self.log_temperature)
        next_noise, noise = self.random.normal((2, *batch["action"].shape))
        values = self.learn_critics(batch, next_noise, temperature, rate) | {"ent_coef": temperature}
        is_due = not self.is_delayed or tick(self.actor_age, self.delay)
        others = ["entropy"] + ["ent_coef_loss"] * self.learns_temperature
        return values | when_due(is_due, lambda: self.learn_actor(batch, noise, temperature, rate), *others)

    def learn_critics(self, batch: Fields, noise: Tensor, temperature: Tensor, rate: Tensor) -> Fields:
        targets = self.targets(batch, noise, temperature)
        values = self.critic_optimizer.minimize(self.critic_loss, batch, targets, learning_rate=rate)
        self.critic_target.follow()  # a share `tau` of the way to the critics
        return values

    def learn_actor(self, batch: Fields, noise: Tensor, temperature: Tensor, rate: Tensor) -> Fields:
        actor = self.actor_optimizer.minimize(self.actor_loss, batch, noise, temperature, learning_rate=rate)
        values = {"entropy": actor["entropy"]} | actor_values(actor)
        if self.learns_temperature:
            excess = actor["entropy"] - self.policy.entropy_to_keep(self.target_entropy, batch["obs"])
            step = self.temperature_optimizer.minimize(self.temperature_loss, excess, learning_rate=rate)
            values["ent_coef_loss"] = step["loss"]
        return values

    def targets(self, batch: Fields, noise: Tensor, temperature: Tensor) -> Tensor:
        next_value = self.next_value(batch["next_obs"], noise, temperature)
        return td_target(batch["reward"], batch["discount"], next_value)

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        """The soft value: the lower of the target critics' for a new action, and a bonus for its entropy."""
        action, log_prob = self.acting.sample(obs, noise)
        return self.critic_target.net.lowest(obs, action) - temperature * log_prob

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        q1, q2 = self.critics(batch["obs"], batch["action"])
        loss = ops.mean((squared_error(q1, targets) + squared_error(q2, targets)) * batch["weight"])
        return critic_values(loss, q1, targets)

    def actor_loss(self, batch: Fields, noise: Tensor, temperature: Tensor) -> Fields:
        action, log_prob = self.policy.sample(batch["obs"], noise)
        loss = ops.mean(temperature * log_prob - self.value_for_actor(batch["obs"], action))
        return {"loss": loss, "entropy": -ops.mean(log_prob)}

    def value_for_actor(self, obs: Tensor, action: Tensor) -> Tensor:
        """`steady_critics` are the critics with any Dropout and BatchNorm off, as `acting` is the policy."""
        return self.steady_critics.lowest(obs, action)

    def temperature_loss(self, excess: Tensor) -> Tensor:
        """The temperature falls while the entropy exceeds its target."""
        return self.log_temperature[0] * excess


def reset_temperature(learner: SACLearner, s: Any, changed: list[str]) -> None:
    """For a fork that has changed the setting that the temperature starts from."""
    key = "ent_coef_init" if s.ent_coef == "auto" else "ent_coef"
    if key in changed:
        write(learner.log_temperature, math.log(getattr(s, key)))


class SACTrainer(CriticTrainer):
    Settings: ClassVar[type[SoftActorSettings]] = SACSettings
    policy_class = SquashedPolicy
    learner_class = SACLearner
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        return variant_of(cls.policy_class, SdeSquashedPolicy) if settings.use_sde else cls.policy_class

    @classmethod
    def make_policy(cls, setup: Setup) -> Policy:
        if setup.actions.choices:
            return variant_of(cls.policy_class, SoftmaxPolicy)(setup)
        return super().make_policy(setup)

    def settings_changed(self, names: list[str]) -> None:
        super().settings_changed(names)
        reset_temperature(self.msrl.learner, self.settings, names)
