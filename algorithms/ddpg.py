"""DDPG (Lillicrap et al., 2016): a deterministic policy that climbs a learned action value."""

from typing import Any, ClassVar, Literal

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.critics import (
    CriticLearner,
    CriticSettings,
    CriticTrainer,
    actor_values,
    critic_values,
    when_due,
)
from msrl.algorithms.parts import Setup, variant_of
from msrl.blocks.commander import Schedule
from msrl.blocks.losses import squared_error, td_target
from msrl.blocks.noise import AddNoise, Drift, drifted
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields, Policy, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real


class DDPGSettings(CriticSettings):
    action_noise: Real = Field(0.1, ge=0, description="Spread of the exploration noise; actions span ±1")
    action_noise_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")
    noise_type: Literal["normal", "ornstein-uhlenbeck"] = Field(
        "normal", description="normal is new at each step; ornstein-uhlenbeck drifts, for tasks with inertia"
    )
    noise_floor: bool = Field(True, description="The noise keeps its size where it would vanish")
    noise_at_warmup: bool = Field(False, description="Add it to the actions before learning_starts too")

    def schedules(self) -> dict[str, Schedule]:
        noise = Schedule(self.action_noise, self.action_noise_final, self.total_steps)
        return super().schedules() | {"action_noise": noise}


class DeterministicPolicy(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.net = self._network(setup)
        self.noise_floor, self.noise_at_warmup = setup.settings.noise_floor, setup.settings.noise_at_warmup
        self.add_noise = AddNoise(setup.actions, floor=self.noise_floor)

    def _network(self, setup: Setup) -> Any:
        return setup.network("policy", self.action_size)

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs))

    def exploit(self, obs: Tensor) -> Tensor:
        """The action while collecting, before its noise."""
        return self.greedy(obs)

    def noisy(self, action: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.add_noise(action, settings["action_noise"] * random.normal(action.shape))}

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return self.noisy(self.exploit(obs), random, settings)

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *state: Any) -> Fields:
        choice = super().warm_up(obs, random, settings)
        return self.noisy(choice["action"], random, settings) if self.noise_at_warmup else choice


class DriftingPolicy(DeterministicPolicy):
    """For Ornstein-Uhlenbeck noise. Without the last `noise`, as in `predict`, it is new at each step."""

    def exploring_state(self, setup: Setup) -> PolicyState:
        return Drift(setup.n_envs, self.action_size)

    def _drifting(self, action: Tensor, random: RandomStream, settings: Fields, noise: Tensor) -> Fields:
        noise = drifted(noise, random.normal(action.shape), floor=self.noise_floor)
        return {"action": self.add_noise(action, settings["action_noise"] * noise), "next_state": noise}

    def explore(
        self, obs: Tensor, random: RandomStream, settings: Fields, noise: Tensor | None = None
    ) -> Fields:
        if noise is None:
            return super().explore(obs, random, settings)
        return self._drifting(self.exploit(obs), random, settings, noise)

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *noise: Any) -> Fields:
        choice = Policy.warm_up(self, obs, random, settings)
        return self._drifting(choice["action"], random, settings, *noise) if self.noise_at_warmup else choice


class DDPGLearner(CriticLearner):
    n_critics = 1

    def __init__(self, policy: DeterministicPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.actor_target = Target(policy, setup.settings.tau)

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        rate, next_obs = scheduled["learning_rate"], batch["next_obs"]
        next_value = self.critic_target.net.lowest(next_obs, self.next_action(next_obs))
        targets = td_target(batch["reward"], batch["discount"], next_value)
        values = self.critic_optimizer.minimize(self.critic_loss, batch, targets, learning_rate=rate)
        return values | when_due(self.actor_is_due(), lambda: self.learn_actor(batch["obs"], rate))

    def learn_actor(self, obs: Tensor, rate: Tensor) -> Fields:
        step = self.actor_optimizer.minimize(self.actor_loss, obs, learning_rate=rate)
        self.actor_target.follow()
        self.critic_target.follow()
        return actor_values(step)

    def next_action(self, obs: Tensor) -> Tensor:
        return self.actor_target.net.greedy(obs)

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        first, *others = self.critics(batch["obs"], batch["action"])
        losses = sum((squared_error(q, targets) for q in others), squared_error(first, targets))
        return critic_values(ops.mean(losses * batch["weight"]), first, targets)

    def actor_is_due(self) -> Tensor | bool:
        return True

    def actor_loss(self, obs: Tensor) -> Tensor:
        return -ops.mean(self.steady_critics.nets[0](obs, self.policy.greedy(obs)))

    def match_targets(self) -> None:
        super().match_targets()
        self.actor_target.match()


class DDPGTrainer(CriticTrainer):
    Settings: ClassVar[type[DDPGSettings]] = DDPGSettings
    policy_class = DeterministicPolicy
    learner_class = DDPGLearner

    @classmethod
    def policy_for(cls, settings: Any) -> Any:
        drifts = settings.noise_type == "ornstein-uhlenbeck"
        return variant_of(cls.policy_class, DriftingPolicy) if drifts else cls.policy_class
