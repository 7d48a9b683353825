"""PQN (Gallici et al., 2025): Q(λ) on rollouts of many environments, with no replay and no target network.

LayerNorm keeps it stable. With the best action's value as a state's, the returns of GAE are those of Peng's
Q(λ), so the on-policy loop serves as it is.
"""

import dataclasses

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.actor_critic import NormalizingPolicy
from msrl.algorithms.on_policy import OnPolicyTrainer, RolloutSettings
from msrl.algorithms.parts import Setup
from msrl.algorithms.q_policy import EpsilonSettings, QPolicy
from msrl.blocks.distributions import best, pick
from msrl.blocks.losses import squared_error
from msrl.blocks.networks import Architecture
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real, Widths
from msrl.trainer.learner import Learner


class PQNSettings(EpsilonSettings, RolloutSettings):
    n_envs: Count = Field(16, ge=1, le=65_536, description="Environments stepped at once")
    n_steps: Count = Field(32, ge=1, le=1 << 20, description="Steps of each environment in a rollout")
    n_epochs: Count = Field(4, ge=1, le=1 << 20, description="Passes over a rollout")
    batch_size: Count = Field(128, ge=1, description="Steps in a minibatch; at most the whole rollout")
    q_lambda: Real = Field(0.65, ge=0, le=1, description="From one-step (0) to Monte Carlo (1) targets")
    learning_rate: Real = Field(5e-4, ge=0, description="Adam's step size")
    max_grad_norm: Real | None = Field(10.0, gt=0, description="Limit of the gradients' joint norm")
    net_arch: Widths = Field((128, 128), description="Widths of the hidden layers")
    layer_norm: bool = Field(True, description="LayerNorm before each activation, in a CNN too")

    @property
    def gae_lambda(self) -> float:
        return self.q_lambda


class PQNSetup(Setup):
    def architecture(self, role: str) -> Architecture:
        return dataclasses.replace(super().architecture(role), cnn_layer_norm=self.settings.layer_norm)


class PQNPolicy(QPolicy, NormalizingPolicy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.normalizer = setup.normalizer()

    def per_action(self, obs: Tensor) -> Tensor:
        return super().per_action(self._normalized(obs))

    def value(self, obs: Tensor) -> Tensor:
        return ops.amax(self.q_values(obs), 1)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        q, (at_random, any_action) = self.q_values(obs), self.by_chance(obs, random, settings)
        return {"action": ops.select(at_random, any_action, best(q)), "value": ops.amax(q, 1)}


class PQNLearner(Learner):
    def __init__(self, policy: PQNPolicy, setup: Setup) -> None:
        super().__init__()
        self.keep_policy(policy)
        self.optimizer = setup.adam(policy.trainable_params())

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return self.optimizer.minimize(self.loss, batch, learning_rate=scheduled["learning_rate"])

    def loss(self, batch: Fields) -> Fields:
        q = pick(self.policy.per_action(batch["obs"]), batch["action"])
        loss = 0.5 * ops.mean(squared_error(q, batch["return"]))
        return {"q_value": q, "td_error": ops.abs(q - batch["return"]), "loss": loss}


class PQNTrainer(OnPolicyTrainer):
    Settings = PQNSettings
    setup_class = PQNSetup
    policy_class = PQNPolicy
    learner_class = PQNLearner
    action_kinds = ("discrete",)
    remembered = ("value",)
    orthogonal_weights = False
