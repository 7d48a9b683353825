"""A stochastic policy with a state-value network, and the learner of PG, A2C, PPO and PPOOffPolicy."""

from typing import Any, Literal

import mindspore as ms
from mindspore import Parameter, Tensor, ops
from pydantic import Field

from msrl.algorithms.learner import Learner, grad_norm, inherits
from msrl.algorithms.parts import AlgorithmSettings, Setup
from msrl.blocks.bounds import Stretch, may_be_nominal
from msrl.blocks.distributions import Gaussian, apply_mask, distribution_for
from msrl.blocks.losses import same_shape, squared_error, standardize
from msrl.blocks.optimizers import Adam, Optimizer, RMSprop
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import CheckpointKeys, set_hyperparameters


class ActorCriticSettings(AlgorithmSettings):
    activation: Literal["relu", "tanh", "elu", "silu"] = Field(
        "tanh", description="Of the hidden layers: relu, tanh, elu or silu"
    )
    max_grad_norm: Real | None = Field(0.5, gt=0, description="Limit of the gradients' joint norm")
    ent_coef: Real = Field(0.0, ge=0, description="Weight of the entropy bonus")
    vf_coef: Real = Field(0.5, ge=0, description="Weight of the value loss")
    normalize_advantage: bool = Field(True, description="Standardise the advantages of each batch")
    share_features_extractor: bool = Field(
        False, description="The actor and the critic share a CNN and the next layer"
    )
    ortho_init: bool = Field(True, description="Orthogonal first weights, with small ones for the actions")
    log_std_init: Real = Field(0.0, description="First log spread of continuous actions, whose bounds are ±1")


class ActorCriticPolicy(Policy):
    """Two networks behind one observation normaliser, which is saved with them. They may share a CNN."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.normalizer = setup.normalizer()
        stretched = may_be_nominal(setup.actions, setup.settings.action_limit)
        self.stretch = Stretch(setup.actions.low, setup.actions.high) if stretched else None
        self.distribution = distribution_for(setup.actions, setup.settings.log_std_init)
        self.actor = setup.network("policy", self.distribution.size, gain=0.01, normalize=False)
        wanted = getattr(setup.settings, "share_features_extractor", False)
        self.shares_images = wanted and self.actor.images is not None
        self.critic = setup.network(
            "critic", 1, normalize=False, shared=self.actor if self.shares_images else None
        )
        self.output_names = ("action", "value") if self.continuous else ("action", "value", "probabilities")

    def checkpoint_keys(self) -> CheckpointKeys:
        return {
            "normalizer": self.normalizer,
            "action_limit_auto": self.stretch,
            "distribution": self.distribution,
            "actor": self.actor,
            "critic": self.critic,
        }

    def _normalized(self, obs: Tensor) -> Tensor:
        return obs if self.normalizer is None else self.normalizer(obs)

    def update_normalizer(self, obs: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.add(obs)

    def head(self, obs: Tensor) -> Tensor:
        """The logits or means [B, size] that the distribution takes."""
        return apply_mask(self.actor(self._normalized(obs)), obs, self.mask_size)

    def value(self, obs: Tensor) -> Tensor:
        """The value [B] of each observation."""
        return self.critic(self._normalized(obs)).reshape(-1)

    def head_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Both, with one pass through a shared CNN."""
        if not self.shares_images:
            return self.head(obs), self.value(obs)
        features = self.actor.features(self._normalized(obs))
        head = apply_mask(self.actor.from_features(features), obs, self.mask_size)
        return head, self.critic.from_features(features).reshape(-1)

    def greedy(self, obs: Tensor) -> Tensor:
        return self.distribution.mode(self.head(obs))

    def _in_units(self, action: Tensor) -> Tensor:
        linear = self.centre + self.radius * action  # in a graph, super() would recur in a subclass
        return linear if self.stretch is None else self.stretch(action, linear)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        head, value = self.head_and_value(obs)
        action = self.distribution.sample(head, random)
        return {
            "action": action,
            "log_prob": self.distribution.log_prob(head, action),
            "value": value,
        }

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        """The untrained policy is random enough, and its log-probabilities are needed."""
        return self.explore(obs, random, settings)

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        both = (self.construct(obs), self.value(obs))
        return both if self.continuous else both + (self.distribution.probabilities(self.head(obs)),)


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The score-function loss of each row."""
    same_shape(log_prob.shape, advantage.shape)
    return -log_prob * advantage


def _optimizer(weights: list[Parameter], s: Any) -> Optimizer:
    kind = getattr(s, "optimizer", "adam")
    if kind == "adam":
        return Adam(weights, s.max_grad_norm, epsilon=1e-5)
    return RMSprop(weights, s.max_grad_norm, s.rms_prop_eps, like_tensorflow=kind == "rmsprop_tf")


class ActorCriticLearner(Learner):
    """One update on a batch with obs, action, advantage, return and weight."""

    def __init__(self, policy: ActorCriticPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self._knows_values = inherits(self, "loss", "update")
        self.shares_images = getattr(policy, "shares_images", False)
        self.normalize_advantage = s.normalize_advantage
        set_hyperparameters(self, ent_coef=s.ent_coef, vf_coef=s.vf_coef)
        self.optimizer = _optimizer(policy.trainable_params(), s).keeping_norm()
        self.loss_and_gradients = ms.value_and_grad(self.loss, None, self.optimizer.weights)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"policy": self.policy, "optimizer": self.optimizer}

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, batch: Fields, scheduled: Fields) -> Tensor:
        return policy_gradient_loss(log_prob, advantage)

    def value_loss(self, value: Tensor, batch: Fields) -> Tensor:
        return squared_error(value, batch["return"])

    def _terms(self, policy: Any, batch: Fields, advantage: Tensor, scheduled: Fields) -> Fields:
        """The parts of the loss, for each row."""
        if self.shares_images:
            head, value = policy.head_and_value(batch["obs"])
        else:  # a user's policy need not have that method
            head, value = policy.head(batch["obs"]), policy.value(batch["obs"])
        log_prob = policy.distribution.log_prob(head, batch["action"])
        return {
            "entropy": policy.distribution.entropy(head),
            "policy_loss": self.policy_loss(log_prob, advantage, batch, scheduled),
            "value_loss": self.value_loss(value, batch),
        }

    def loss(self, batch: Fields, advantage: Tensor, scheduled: Fields) -> Tensor:
        terms = self._terms(self.policy, batch, advantage, scheduled)
        losses = terms["policy_loss"] + self.vf_coef * terms["value_loss"] - self.ent_coef * terms["entropy"]
        return ops.mean(losses * batch["weight"])

    def _advantage(self, batch: Fields) -> Tensor:
        return standardize(batch["advantage"]) if self.normalize_advantage else batch["advantage"]

    def update(self, batch: Fields, scheduled: Fields) -> Tensor:
        loss, gradients = self.loss_and_gradients(batch, self._advantage(batch), scheduled)
        self.optimizer(gradients, scheduled["learning_rate"])
        return loss

    def _diagnostics(self, batch: Fields, scheduled: Fields) -> Fields:
        """Taken before the update. The compiler computes once what they share with the loss."""
        values = self._terms(self.acting, batch, self._advantage(batch), scheduled)
        if isinstance(self.acting.distribution, Gaussian):
            values["action_std"] = ops.exp(self.acting.distribution.log_std)
        return values

    def _diagnosed_update(self, batch: Fields, scheduled: Fields) -> Fields:
        values = self._diagnostics(batch, scheduled) if self._knows_values else {}
        values["loss"] = self.update(batch, scheduled)
        values["grad_norm"] = grad_norm(self.optimizer)
        return values

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return self._diagnosed_update(batch, scheduled)
