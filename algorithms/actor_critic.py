"""A stochastic policy with a state-value network, as PG, A2C, PPO and PPOOffPolicy have it."""

from typing import Any, ClassVar, Literal, NamedTuple

from mindspore import Tensor
from pydantic import Field

from msrl.algorithms.parts import Setup
from msrl.algorithms.settings import AlgorithmSettings, CriticLayerSettings
from msrl.blocks.bounds import stretch, unscaled
from msrl.blocks.distributions import VaryingGaussian, action_spread, apply_mask, distribution_for
from msrl.blocks.policy import Fields, Policy, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import CheckpointKeys
from msrl.errors import UsageError


class ActorCriticSettings(CriticLayerSettings, AlgorithmSettings):
    needs_final_masks: ClassVar[bool] = False  # the value of a state does not depend on its mask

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


class Evaluated(NamedTuple):
    """What a policy makes of a batch's steps now. Each has a row for each step."""

    log_prob: Tensor  # of the action that was taken
    entropy: Tensor
    value: Tensor
    action_std: Tensor | None  # of the continuous actions; it may be the same for all rows


def _critic_beside(actor: Any, setup: Setup) -> tuple[Any, bool]:
    shares = setup.settings.share_features_extractor and actor.images is not None
    return setup.network("critic", 1, normalize=False, shared=actor if shares else None), shares


class NormalizingPolicy(Policy):
    """Its networks see observations through its `normalizer`, if that is not None."""

    def _normalized(self, obs: Tensor) -> Tensor:
        return obs if self.normalizer is None else self.normalizer(obs)

    def update_normalizer(self, obs: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.add(obs)


class ActorCriticPolicy(NormalizingPolicy):
    """Two networks behind one observation normaliser, which is saved with them. They may share a CNN."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.normalizer = setup.normalizer()
        self.stretch = stretch(setup.actions, setup.settings.action_limit)
        self.unscaled = unscaled(setup.actions, setup.settings.scale_actions)
        self.distribution: Any = self._distribution(setup)
        self.actor, self.critic, self.shares_images = self._networks(setup)
        self.output_names = ("action", "value") if self.continuous else ("action", "value", "probabilities")

    def _distribution(self, setup: Setup) -> Any:
        return distribution_for(setup.actions, setup.settings.log_std_init)

    def _networks(self, setup: Setup) -> tuple[Any, Any, bool]:
        """The actor, the critic, and whether one pass through a CNN serves both."""
        actor = setup.network("policy", self.distribution.size, gain=0.01, normalize=False)
        return actor, *_critic_beside(actor, setup)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"action_limit_auto": self.stretch, "unscaled_actions": self.unscaled}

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

    def replay(self, batch: Fields) -> tuple[Tensor, Tensor]:
        """The heads and values of a batch's steps."""
        return self.head_and_value(batch["obs"])

    def evaluate_actions(self, batch: Fields) -> Evaluated:
        head, value = self.replay(batch)
        log_prob, entropy = self.distribution.log_prob(head, batch["action"]), self.distribution.entropy(head)
        return Evaluated(log_prob, entropy, value, action_spread(self.distribution, head))

    def greedy(self, obs: Tensor) -> Tensor:
        return self.distribution.mode(self.head(obs))

    def _in_units(self, action: Tensor) -> Tensor:
        linear = Policy._in_units(self, action)  # in a subclass, MindSpore's exporters misread `super()`
        scaled = linear if self.stretch is None else self.stretch(action, linear)
        return scaled if self.unscaled is None else self.unscaled(action, scaled)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        head, value = self.head_and_value(obs)
        return self._choice(head, value, self.distribution.sample(head, random))

    def _choice(self, head: Tensor, value: Tensor, action: Tensor) -> Fields:
        return {"action": action, "log_prob": self.distribution.log_prob(head, action), "value": value}

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *state: Any) -> Fields:
        """The untrained policy is random enough, and its log-probabilities are needed."""
        return self.explore(obs, random, settings, *state)

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        both = (self.construct(obs), self.value(obs))
        return both if self.continuous else both + (self.distribution.probabilities(self.head(obs)),)


class SdeActorCritic(ActorCriticPolicy):
    """For `use_sde`: its noise is a function of the observation, which is drawn anew every few steps."""

    def _distribution(self, setup: Setup) -> Any:
        if not self.continuous:
            raise UsageError(f"use_sde is for continuous actions, and these are {setup.actions.space}.")
        return VaryingGaussian(self.action_size)

    def _networks(self, setup: Setup) -> tuple[Any, Any, bool]:
        means = setup.network("policy", self.action_size, gain=0.01, normalize=False, always_head=True)
        actor = setup.sde_network(means, trains_features=False, limit=None)
        return actor, _critic_beside(means, setup)[0], False

    def exploring_state(self, setup: Setup) -> PolicyState:
        return setup.held_draws(self.actor, setup.settings.n_steps)

    def explore(
        self, obs: Tensor, random: RandomStream, settings: Fields, draws: Tensor | None = None
    ) -> Fields:
        """Without `draws`, as in `predict`, the noise is new at each step."""
        if draws is None:
            return super().explore(obs, random, settings)
        head, value = self.head_and_value(obs)
        noise = self.actor.standard_noise(self._normalized(obs), draws)
        return self._choice(head, value, self.distribution.at(head, noise))
