"""SAC (Haarnoja et al., 2018): two critics, and a squashed Gaussian policy that is paid for its entropy."""

import math
from typing import Any, Literal

import mindspore as ms
from mindspore import Parameter, Tensor, ops
from pydantic import Field, field_validator

from msrl.algorithms.critics import CriticLearner, CriticSettings, CriticTrainer, critic_values
from msrl.algorithms.parts import SdeSettings, Setup, variant_of
from msrl.blocks.bounds import clip
from msrl.blocks.distributions import normal_log_density
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.noise import SdeNetwork
from msrl.blocks.optimizers import Adam
from msrl.blocks.policy import Fields, Policy, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real, Settings
from msrl.blocks.state import set_hyperparameters, write

_LOG_STD_RANGE = (-20.0, 2.0)
_SDE_LIMIT = 2.0  # gSDE clips its means to ± this. Further out, tanh would flatten the noise.
_LOG_2 = math.log(2)
_softplus = ops.Softplus()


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
    log_slope = 2.0 * (_LOG_2 - x - _softplus(-2.0 * x))  # log(1 - tanh²), at any size
    return ops.tanh(x), normal_log_density(noise, log_std) - log_slope.sum(1)


class SquashedPolicy(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.net = self._network(setup)

    def _network(self, setup: Setup) -> Any:
        """It gives the means, and then the log spreads."""
        return setup.network("policy", 2 * self.action_size)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [B, D] for standard normal `noise` [B, D], and their log-probabilities [B]."""
        mean, log_std = self.mean_and_log_std(obs)
        return squash(mean, log_std, noise)

    def mean_and_log_std(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = ops.split(self.net(obs), self.action_size, 1)
        return mean, clip(log_std, *_LOG_STD_RANGE)

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs)[:, : self.action_size])

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.sample(obs, random.normal((obs.shape[0], self.action_size)))[0]}


class SdeSquashedPolicy(SquashedPolicy):
    """For `use_sde`: its noise is a function of the observation, which is drawn anew every few steps."""

    def _network(self, setup: Setup) -> Any:
        s, means = setup.settings, setup.network("policy", self.action_size, always_head=True)
        self.explores_at_warmup = s.use_sde_at_warmup
        return SdeNetwork(means, s.log_std_init, trains_features=True, limit=_SDE_LIMIT, floor=s.noise_floor)

    def exploring_state(self, setup: Setup) -> PolicyState:
        return setup.held_draws(self.net, setup.settings.train_freq)

    def explore(
        self, obs: Tensor, random: RandomStream, settings: Fields, draws: Tensor | None = None
    ) -> Fields:
        """Without `draws`, as in `predict`, the noise is new at each step."""
        if draws is None:
            return super().explore(obs, random, settings)
        return {"action": self.sample(obs, self.net.standard_noise(obs, draws))[0]}

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *draws: Any) -> Fields:
        if self.explores_at_warmup:
            return self.explore(obs, random, settings, *draws)
        return super().warm_up(obs, random, settings)


class SACLearner(CriticLearner):
    """A batch's "reward" may sum several steps. Its "discount" is for what follows: 0 after a termination."""

    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        self.learns_temperature = s.ent_coef == "auto"
        temperature = s.ent_coef_init if self.learns_temperature else s.ent_coef
        self.log_temperature = Parameter(Tensor([math.log(temperature)], ms.float32))
        self.temperature_optimizer = Adam([self.log_temperature])
        target_entropy = -policy.action_size if s.target_entropy is None else s.target_entropy
        set_hyperparameters(self, target_entropy=target_entropy)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        """The critics, the actor, the temperature and the target critics, in that order."""
        rate, temperature = scheduled["learning_rate"], ops.exp(self.log_temperature)
        next_noise, noise = self.random.normal((2, *batch["action"].shape))

        next_value = self.next_value(batch["next_obs"], next_noise, temperature)
        targets = td_target(batch["reward"], batch["discount"], next_value)
        values = self.critic_optimizer.minimize(self.critic_loss, batch, targets, learning_rate=rate)

        actor = self.actor_optimizer.minimize(
            self.actor_loss, batch["obs"], noise, temperature, learning_rate=rate
        )
        values |= {"ent_coef": temperature, "entropy": actor["entropy"]}
        values |= {"actor_loss": actor["loss"], "actor_grad_norm": actor["grad_norm"]}

        if self.learns_temperature:
            step = self.temperature_optimizer.minimize(
                self.temperature_loss, actor["entropy"], learning_rate=rate
            )
            values["ent_coef_loss"] = step["loss"]

        self.critic_target.follow()  # a share `tau` of the way to the critics
        return values

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        """The soft value: the lower of the target critics' for a new action, and a bonus for its entropy."""
        action, log_prob = self.acting.sample(obs, noise)
        return self.critic_target.net.lowest(obs, action) - temperature * log_prob

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        q1, q2 = self.critics(batch["obs"], batch["action"])
        loss = ops.mean((squared_error(q1, targets) + squared_error(q2, targets)) * batch["weight"])
        return critic_values(loss, q1, targets)

    def actor_loss(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Fields:
        """`steady_critics` are the critics with any Dropout and BatchNorm off, as `acting` is the policy."""
        action, log_prob = self.policy.sample(obs, noise)
        loss = ops.mean(temperature * log_prob - self.steady_critics.lowest(obs, action))
        return {"loss": loss, "entropy": -ops.mean(log_prob)}

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """The temperature falls while the entropy is above its target."""
        return self.log_temperature * (entropy - self.target_entropy)


def reset_temperature(learner: SACLearner, s: Any, changed: list[str]) -> None:
    """For a fork that has changed the setting that the temperature starts from."""
    key = "ent_coef_init" if s.ent_coef == "auto" else "ent_coef"
    if key in changed:
        write(learner.log_temperature, math.log(getattr(s, key)))


class SACTrainer(CriticTrainer):
    Settings = SACSettings
    policy_class = SquashedPolicy
    learner_class = SACLearner

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        return variant_of(cls.policy_class, SdeSquashedPolicy) if settings.use_sde else cls.policy_class

    def settings_changed(self, names: list[str]) -> None:
        super().settings_changed(names)
        reset_temperature(self.msrl.learner, self.settings, names)
