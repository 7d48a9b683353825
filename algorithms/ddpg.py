"""DDPG (Lillicrap et al., 2016): a deterministic policy that climbs a learned action value."""

import mindspore as ms
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.critics import CriticLearner, CriticSettings, CriticTrainer
from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.commander import Schedule
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import CheckpointKeys


class DDPGSettings(CriticSettings):
    action_noise: Real = Field(0.1, ge=0, description="Spread of the exploration noise; actions span ±1")
    action_noise_final: Real | None = Field(None, ge=0, description="Reached linearly at total_steps")

    def schedules(self) -> dict[str, Schedule]:
        noise = Schedule(self.action_noise, self.action_noise_final, self.total_steps)
        return super().schedules() | {"action_noise": noise}


class DeterministicPolicy(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.net = setup.network("policy", self.action_size)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"net": self.net}

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs))

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        action = self.greedy(obs)
        return {"action": clip(action + settings["action_noise"] * random.normal(action.shape), -1.0, 1.0)}


class DDPGLearner(CriticLearner):
    n_critics = 1

    def __init__(self, policy: DeterministicPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.actor_target = Target(policy, setup.settings.tau)
        self.actor_gradients = ms.grad(self.actor_loss, None, self.actor_optimizer.weights)

    def checkpoint_keys(self) -> CheckpointKeys:
        return super().checkpoint_keys() | {"actor_target": self.actor_target}

    def next_action(self, obs: Tensor) -> Tensor:
        return self.actor_target.net.greedy(obs)

    def actor_loss(self, obs: Tensor) -> Tensor:
        return -ops.mean(self.critics.nets[0](obs, self.policy.greedy(obs)))

    def update_actor(self, obs: Tensor, scheduled: Fields) -> None:
        self.actor_optimizer(self.actor_gradients(obs), scheduled["learning_rate"])
        self.actor_target.follow()
        self.critic_target.follow()

    def actor_is_due(self) -> Tensor | bool:
        return True

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        next_value = self.critic_target.net.lowest(batch["next_obs"], self.next_action(batch["next_obs"]))
        loss, errors = self.update_critics(batch, next_value, scheduled)
        if self.actor_is_due():
            self.update_actor(batch["obs"], scheduled)
        return {"loss": loss, "errors": errors}

    def match_targets(self) -> None:
        super().match_targets()
        self.actor_target.match()


class DDPGTrainer(CriticTrainer):
    Settings = DDPGSettings
    policy_class = DeterministicPolicy
    learner_class = DDPGLearner
