"""A stochastic policy with a state-value network, and the learner of PG, A2C, PPO and PPOOffPolicy."""

from typing import Any, Literal

import mindspore as ms
from mindspore import Parameter, Tensor, ops
from pydantic import Field

from msrl.algorithms.learner import Learner, grad_norm, inherits
from msrl.algorithms.parts import AlgorithmSettings, Setup
from msrl.blocks.bounds import Stretch, may_be_nominal, unscaled
from msrl.blocks.distributions import VaryingGaussian, action_spread, apply_mask, distribution_for
from msrl.blocks.losses import same_shape, squared_error, standardize
from msrl.blocks.noise import SdeNetwork
from msrl.blocks.optimizers import Adam, Optimizer, RMSprop
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import CheckpointKeys, set_hyperparameters
from msrl.errors import UsageError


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
    scale_actions: bool = Field(
        True, description="false: those actions and log_std_init are in the space's own units"
    )


class ActorCriticPolicy(Policy):
    """Two networks behind one observation normaliser, which is saved with them. They may share a CNN."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.normalizer = setup.normalizer()
        stretched = may_be_nominal(setup.actions, setup.settings.action_limit)
        self.stretch = Stretch(setup.actions.low, setup.actions.high) if stretched else None
        self.unscaled = unscaled(setup.actions, setup.settings.scale_actions)
        self.distribution: Any = (
            VaryingGaussian(self.action_size)
            if getattr(setup.settings, "use_sde", False)
            else distribution_for(setup.actions, setup.settings.log_std_init)
        )
        self.actor, self.critic, self.shares_images = self._networks(setup)
        self.output_names = ("action", "value") if self.continuous else ("action", "value", "probabilities")

    def _networks(self, setup: Setup) -> tuple[Any, Any, bool]:
        """The actor, the critic, and whether one pass through a CNN serves both."""
        s = setup.settings
        use_sde = getattr(s, "use_sde", False)
        size = self.action_size if use_sde else self.distribution.size
        actor: Any = setup.network("policy", size, gain=0.01, normalize=False, always_head=use_sde)
        shares = getattr(s, "share_features_extractor", False) and actor.images is not None
        critic = setup.network("critic", 1, normalize=False, shared=actor if shares else None)
        if use_sde and not self.continuous:
            raise UsageError(f"use_sde is for continuous actions, and these are {setup.actions.space}.")
        if use_sde:
            actor = SdeNetwork(actor, s.log_std_init, trains_features=False, limit=None, floor=s.noise_floor)
        return actor, critic, shares and not use_sde

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"action_limit_auto": self.stretch, "unscaled_actions": self.unscaled}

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
        scaled = linear if self.stretch is None else self.stretch(action, linear)
        return scaled if self.unscaled is None else self.unscaled(action, scaled)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        head, value = self.head_and_value(obs)
        return self._choice(head, value, self.distribution.sample(head, random))

    def explore_with(self, obs: Tensor, draws: Tensor) -> Fields:
        """`explore` under `use_sde`, with the draws that each environment holds."""
        head, value = self.head_and_value(obs)
        noise = self.actor.standard_noise(self._normalized(obs), draws)
        return self._choice(head, value, self.distribution.at(head, noise))

    def _choice(self, head: Tensor, value: Tensor, action: Tensor) -> Fields:
        return {"action": action, "log_prob": self.distribution.log_prob(head, action), "value": value}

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


def _with(batch: Fields, name: str, value: Any) -> Fields:
    more = {name: value}
    for key, field in batch.items():
        more[key] = field
    return more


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
        self._recurrent = getattr(policy, "recurrent_state_size", 0) > 0
        if self._recurrent:
            weights = self.optimizer.weights
            self._replayed_gradients = ms.value_and_grad(self._replayed_loss, None, weights, has_aux=True)

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, batch: Fields, scheduled: Fields) -> Tensor:
        return policy_gradient_loss(log_prob, advantage)

    def value_loss(self, value: Tensor, batch: Fields) -> Tensor:
        return squared_error(value, batch["return"])

    def _head_and_value(self, policy: Any, batch: Fields) -> tuple[Tensor, Tensor]:
        if self._recurrent:
            return batch["replayed"] if "replayed" in batch else policy.replay(batch)
        if self.shares_images:
            return policy.head_and_value(batch["obs"])
        return policy.head(batch["obs"]), policy.value(batch["obs"])  # a user's may lack the other method

    def _terms(self, policy: Any, batch: Fields, advantage: Tensor, scheduled: Fields) -> Fields:
        """The parts of the loss, for each row."""
        head, value = self._head_and_value(policy, batch)
        log_prob = policy.distribution.log_prob(head, batch["action"])
        if "acting_log_prob" in batch:  # its value, with the gradient of the model in training mode
            log_prob = batch["acting_log_prob"] + (log_prob - ops.stop_gradient(log_prob))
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
        spread = action_spread(self.acting.distribution, self._head_and_value(self.acting, batch)[0])
        if spread is not None:
            values["action_std"] = spread
        return values

    def _replayed_loss(self, batch: Fields, advantage: Tensor, scheduled: Fields) -> tuple[Tensor, ...]:
        replayed = self.policy.replay(batch)
        return (self.loss(_with(batch, "replayed", replayed), advantage, scheduled),) + replayed

    def _replayed_update(self, batch: Fields, scheduled: Fields) -> Fields:
        """The compiler merges no loops, so the diagnostics get the heads and values that the loss had."""
        results, gradients = self._replayed_gradients(batch, self._advantage(batch), scheduled)
        values = self._diagnostics(_with(batch, "replayed", results[1:]), scheduled)
        self.optimizer(gradients, scheduled["learning_rate"])
        values["loss"], values["grad_norm"] = results[0], grad_norm(self.optimizer)
        return values

    def _diagnosed_update(self, batch: Fields, scheduled: Fields) -> Fields:
        if self._recurrent and self._knows_values:
            return self._replayed_update(batch, scheduled)
        values = self._diagnostics(batch, scheduled) if self._knows_values else {}
        values["loss"] = self.update(batch, scheduled)
        values["grad_norm"] = grad_norm(self.optimizer)
        return values

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return self._diagnosed_update(batch, scheduled)
