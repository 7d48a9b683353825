"""DDPG (Lillicrap et al., 2016): a deterministic policy that climbs a learned action value."""

from typing import Literal

import mindspore as ms
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.critics import CriticLearner, CriticSettings, CriticTrainer
from msrl.algorithms.environments import usable_actions
from msrl.algorithms.learner import grad_norm, inherits
from msrl.algorithms.parts import Setup
from msrl.blocks.commander import Schedule
from msrl.blocks.noise import AddNoise, DriftingNoise
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import borrow, unstored
from msrl.trainer.handler import COLLECT, INIT, MSRL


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
        self.net = setup.network("policy", self.action_size)
        self.add_noise = AddNoise(setup.actions, floor=getattr(setup.settings, "noise_floor", True))

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs))

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        action = self.greedy(obs)
        return {"action": self.add_noise(action, settings["action_noise"] * random.normal(action.shape))}


class DDPGLearner(CriticLearner):
    n_critics = 1

    def __init__(self, policy: DeterministicPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.actor_target = Target(policy, setup.settings.tau)
        self.actor_gradients = ms.grad(self.actor_loss, None, self.actor_optimizer.weights)
        self._actor_loss_and_gradients = ms.value_and_grad(
            self.actor_loss, None, self.actor_optimizer.weights
        )
        self._knows_actor = inherits(self, "update_actor")
        borrow(self, last_actor_loss=unstored(0.0))

    def next_action(self, obs: Tensor) -> Tensor:
        return self.actor_target.net.greedy(obs)

    def actor_loss(self, obs: Tensor) -> Tensor:
        return -ops.mean(self.judges.nets[0](obs, self.policy.greedy(obs)))

    def update_actor(self, obs: Tensor, scheduled: Fields) -> None:
        loss, gradients = self._actor_loss_and_gradients(obs)
        ops.assign(self.last_actor_loss, loss)
        self.actor_optimizer(gradients, scheduled["learning_rate"])
        self.actor_target.follow()
        self.critic_target.follow()

    def actor_is_due(self) -> Tensor | bool:
        return True

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        next_value = self.critic_target.net.lowest(batch["next_obs"], self.next_action(batch["next_obs"]))
        values = self._train_critics(batch, next_value, scheduled)
        is_due = self.actor_is_due()
        if is_due:
            self.update_actor(batch["obs"], scheduled)
        if self._knows_actor:
            values["actor_loss"] = (self.last_actor_loss, is_due)
            values["actor_grad_norm"] = (grad_norm(self.actor_optimizer), is_due)
        return values

    def match_targets(self) -> None:
        super().match_targets()
        self.actor_target.match()


class DeterministicTrainer(CriticTrainer):
    """Noise that drifts has a state for each environment, so the trainer holds it, and not the policy."""

    policy_class = DeterministicPolicy

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        s, actions = self.settings, usable_actions(msrl.env.action_spec, self.settings)
        drifts, floor = getattr(s, "noise_type", "normal") != "normal", getattr(s, "noise_floor", True)
        self.drift = DriftingNoise((self.n_envs, *actions.shape), floor=floor) if drifts else None
        self.add_noise = AddNoise(actions, floor=floor)
        self.noise_at_warmup = getattr(s, "noise_at_warmup", False)

    def choose(self, obs: Tensor) -> Fields:
        if self.msrl.actor.commander.steps < self.learning_starts:
            choice = self._warm_up(obs)
        else:
            choice = self._explore(obs)
        return choice

    def _warm_up(self, obs: Tensor) -> Fields:
        choice = self.msrl.agent_act(INIT, obs)
        if self.noise_at_warmup:
            choice["action"] = self._noisy(choice["action"])
        return choice

    def _explore(self, obs: Tensor) -> Fields:
        if self.drift is None:
            return self.msrl.agent_act(COLLECT, obs)
        return {"action": self._noisy(self.msrl.actor.policy.greedy(obs))}

    def _noisy(self, action: Tensor) -> Tensor:
        noise = self.msrl.actor.random.normal(action.shape)
        if self.drift is not None:
            noise = self.drift(noise, self.msrl.env.first)
        return self.add_noise(action, self.msrl.actor.commander()["action_noise"] * noise)


class DDPGTrainer(DeterministicTrainer):
    Settings = DDPGSettings
    learner_class = DDPGLearner
