"""SAC's policies: a squashed Gaussian, the same with state-dependent noise, and a softmax."""

import math
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.distributions import FORBIDDEN, Categorical, apply_mask, best, normal_log_density
from msrl.blocks.policy import Fields, Policy, PolicyState
from msrl.blocks.random import RandomStream
from msrl.errors import UsageError

_LOG_STD_RANGE = (-20.0, 2.0)
_SDE_LIMIT = 2.0  # gSDE clips its means to ± this. Further out, tanh would flatten the noise.
_ENTROPY_SHARE = 0.3  # of a uniform choice's entropy, that a softmax keeps
_LOG_2 = math.log(2)
_softplus = ops.Softplus()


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

    def entropy_target(self, setting: float | None) -> float:
        """What the temperature aims at, for this `target_entropy`."""
        return -self.action_size if setting is None else setting

    def entropy_to_keep(self, target: Tensor, obs: Tensor) -> Tensor:
        """The target for the mean entropy of this batch."""
        return target

    def greedy(self, obs: Tensor) -> Tensor:
        return ops.tanh(self.net(obs)[:, : self.action_size])

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.sample(obs, random.normal((obs.shape[0], self.action_size)))[0]}


class SdeSquashedPolicy(SquashedPolicy):
    """For `use_sde`: its noise is a function of the observation, which is drawn anew every few steps."""

    def _network(self, setup: Setup) -> Any:
        s, means = setup.settings, setup.network("policy", self.action_size, always_head=True)
        self.explores_at_warmup = s.use_sde_at_warmup
        return setup.sde_network(means, trains_features=True, limit=_SDE_LIMIT)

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


class SoftmaxPolicy(SquashedPolicy):
    """For discrete actions (Christodoulou, 2019). Losses average over all of them, so they need no draw."""

    output_names = ("action", "probabilities")

    def _network(self, setup: Setup) -> Any:
        s, self.most_entropy = setup.settings, math.log(max(self.action_size, 2))
        if s.use_sde:
            raise UsageError(f"use_sde is for continuous actions, and these are {setup.actions.space}.")
        self.distribution = Categorical(self.action_size)
        return setup.network("policy", self.action_size)

    def logits(self, obs: Tensor) -> Tensor:
        return apply_mask(self.net(obs), obs, self.mask_size)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """In place of an action, the probabilities [B, A] of all. Then their mean log-probability [B]."""
        logits = self.logits(obs)
        return self.distribution.probabilities(logits), -self.distribution.entropy(logits)

    def entropy_target(self, setting: float | None) -> float:
        if setting is not None and not 0 < setting < self.most_entropy:
            raise UsageError(
                f"A choice among {self.action_size} actions has an entropy between 0 and "
                f"{self.most_entropy:.3g}, so it cannot keep target_entropy={setting:g}."
            )
        return _ENTROPY_SHARE * self.most_entropy if setting is None else setting

    def entropy_to_keep(self, target: Tensor, obs: Tensor) -> Tensor:
        """Less where a mask leaves fewer actions, or the temperature would rise without end."""
        scores = apply_mask(ops.zeros((obs.shape[0], self.action_size)), obs, self.mask_size)
        return target * ops.log((scores > FORBIDDEN).astype(ms.float32).sum(1)).mean() / self.most_entropy

    def greedy(self, obs: Tensor) -> Tensor:
        return best(self.logits(obs))

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.distribution.sample(self.logits(obs), random)}

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        logits = self.logits(obs)
        return best(logits), self.distribution.probabilities(logits)
