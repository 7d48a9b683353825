"""SAC (Haarnoja et al., 2018): two critics, and a squashed Gaussian policy that is paid for its entropy."""

import math
from typing import Any, Literal

import mindspore as ms
from mindspore import Parameter, Tensor, ops
from pydantic import Field, field_validator

from msrl.algorithms.critics import CriticLearner, CriticSettings, CriticTrainer
from msrl.algorithms.learner import grad_norm
from msrl.algorithms.parts import SdeSettings, Setup
from msrl.blocks.bounds import clip
from msrl.blocks.distributions import normal_log_density
from msrl.blocks.noise import SdeNetwork, held_draws
from msrl.blocks.optimizers import Adam
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real, Settings
from msrl.blocks.state import set_hyperparameters, write
from msrl.trainer.handler import COLLECT, MSRL

_LOG_STD_RANGE = (-20.0, 2.0)
_SDE_LIMIT = 2.0  # of a mean, so that tanh leaves the noise some effect
_LOG_2 = math.log(2)


class TemperatureSettings(Settings):
    ent_coef: Literal["auto"] | Real = Field("auto", description="The temperature, or auto to learn it")
    ent_coef_init: Real = Field(1.0, gt=0, description="Where a learned temperature starts")
    target_entropy: Real | None = Field(None, description="none or auto: minus the action dimensions")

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


class SACSettings(SdeSettings, TemperatureSettings, CriticSettings):
    use_sde_at_warmup: bool = Field(False, description="With use_sde, explore so before learning_starts too")
    log_std_init: Real = Field(-3.0, description="With use_sde, the first log spread of the noise's weights")


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh of a normal sample [B, D], and its log density [B]."""
    x = mean + ops.exp(log_std) * noise
    size = ops.abs(x)
    log_slope = 2.0 * (_LOG_2 - size - ops.log(1.0 + ops.exp(-2.0 * size)))  # log(1 - tanh²), at any size
    return ops.tanh(x), normal_log_density(noise, log_std) - log_slope.sum(1)


class SquashedPolicy(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.net: Any
        if getattr(s := setup.settings, "use_sde", False):
            means = setup.network("policy", self.action_size, always_head=True)
            self.net = SdeNetwork(
                means, s.log_std_init, trains_features=True, limit=_SDE_LIMIT, floor=s.noise_floor
            )
        else:
            self.net = setup.network("policy", 2 * self.action_size)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [B, D] for standard normal `noise` [B, D], and their log-probabilities [B]."""
        mean, log_std = self.mean_and_log_std(obs)
        return squash(mean, log_std, noise)

    def mean_and_log_std(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = ops.split(self.net(obs), self.action_size, 1)
        return mean, clip(log_std, _LOG_STD_RANGE[0], _LOG_STD_RANGE[1])

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs)[:, : self.action_size])

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.sample(obs, random.normal((obs.shape[0], self.action_size)))[0]}


class SACLearner(CriticLearner):
    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        self.learns_temperature = s.ent_coef == "auto"
        temperature = s.ent_coef_init if self.learns_temperature else s.ent_coef
        self.log_temperature = Parameter(Tensor([math.log(temperature)], ms.float32))
        self.temperature_optimizer = Adam([self.log_temperature])
        target_entropy = -policy.action_size if s.target_entropy is None else s.target_entropy
        set_hyperparameters(self, target_entropy=target_entropy)
        self.actor_gradients = ms.value_and_grad(
            self.actor_loss, None, self.actor_optimizer.weights, has_aux=True
        )

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        action, log_prob = self.acting.sample(obs, noise)
        return self.critic_target.net.lowest(obs, action) - temperature * log_prob

    def actor_loss(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = self.policy.sample(obs, noise)
        return ops.mean(temperature * log_prob - self.judges.lowest(obs, action)), log_prob

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        temperature = ops.exp(self.log_temperature)
        noise = self.random.normal((2,) + batch["action"].shape)
        next_value = self.next_value(batch["next_obs"], noise[0], temperature)
        values = self._train_critics(batch, next_value, scheduled)
        (loss, log_prob), gradients = self.actor_gradients(batch["obs"], noise[1], temperature)
        self.actor_optimizer(gradients, scheduled["learning_rate"])
        values["ent_coef"], values["entropy"], values["actor_loss"] = temperature, -ops.mean(log_prob), loss
        values["actor_grad_norm"] = grad_norm(self.actor_optimizer)
        if self.learns_temperature:
            excess_entropy = values["entropy"] - self.target_entropy  # the gradient of the temperature's loss
            values["ent_coef_loss"] = self.log_temperature * excess_entropy
            self.temperature_optimizer((excess_entropy.reshape(1),), scheduled["learning_rate"])
        self.critic_target.follow()
        return values


def reset_temperature(learner: SACLearner, s: Any, changed: list[str]) -> None:
    """For a fork that has changed the setting that the temperature starts from."""
    key = "ent_coef_init" if s.ent_coef == "auto" else "ent_coef"
    if key in changed:
        write(learner.log_temperature, math.log(getattr(s, key)))


class SACTrainer(CriticTrainer):
    Settings = SACSettings
    policy_class = SquashedPolicy
    learner_class = SACLearner

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        s = self.settings
        self.held_draws = (
            held_draws(s, self.policy, s.train_freq, self.seed) if getattr(s, "use_sde", False) else None
        )
        self.explores_at_once = self.held_draws is not None and s.use_sde_at_warmup

    def choose(self, obs: Tensor) -> Fields:
        return self._explore(obs) if self.explores_at_once else CriticTrainer.choose(self, obs)

    def _explore(self, obs: Tensor) -> Fields:
        if self.held_draws is None:
            return self.msrl.agent_act(COLLECT, obs)
        policy = self.msrl.actor.policy
        return {"action": policy.sample(obs, policy.net.standard_noise(obs, self.held_draws()))[0]}

    def settings_changed(self, names: list[str]) -> None:
        super().settings_changed(names)
        reset_temperature(self.msrl.learner, self.settings, names)
