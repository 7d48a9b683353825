"""Noise for continuous actions. Most of it lasts, since noise that is new at each step cancels out."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.bounds import clip
from msrl.blocks.envs.spaces.leaves import leaf_size, leaves
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.networks import Network
from msrl.blocks.policy import Memory, PolicyState
from msrl.blocks.random import RandomStream
from msrl.blocks.state import CheckpointKeys, increase, set_counts, variable, zeros

_THETA, _DT = 0.15, 0.01
_LEAST_VARIANCE = 1e-6
_LEAST_RADIUS = 4.0  # in whole numbers: a spread of 0.1 then changes an action at one step in five
_TINY = 1e-12  # keeps the gradient of a square root finite


class AddNoise(nn.Cell):
    """Adds noise to actions that span ±1.

    Rounding would undo it where a Box has only a few whole numbers. With `floor`, it is larger there.
    """

    def __init__(self, actions: ActionSpec, *, floor: bool) -> None:
        super().__init__()
        ends = [leaf for _, leaf in leaves(actions.space, "action")]
        is_rounded = np.repeat([np.dtype(x.dtype).kind != "f" for x in ends], [leaf_size(x) for x in ends])
        radius = np.clip(actions.high / 2 - actions.low / 2, 0.5, _LEAST_RADIUS)
        gain = np.where(is_rounded, _LEAST_RADIUS / radius, 1.0)
        self.gain = Tensor(gain, ms.float32) if floor and (gain > 1).any() else None

    def construct(self, action: Tensor, noise: Tensor) -> Tensor:
        return clip(action + (noise if self.gain is None else self.gain * noise), -1.0, 1.0)


class Drift(Memory):
    """The noise that `drifted` has last given each environment."""

    key = "drift"

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"value": self.state}


def drifted(noise: Tensor, normal: Tensor, *, floor: bool) -> Tensor:
    """The next value of an Ornstein-Uhlenbeck process, with Stable-Baselines3's constants.

    There it begins at 0, and takes 100 steps to reach a spread of 1. With `floor`, it has that at once.
    """
    step, begins = _DT**0.5, (noise == 0.0).astype(ms.float32)  # also where the warm-up ends in an episode
    return (1 - _THETA * _DT) * noise + (step + (1.0 - step) * floor * begins) * normal


def lengthen(features: Tensor) -> Tensor:
    """`features` [B, F]. A row that is shorter than 1 gets the same added to each entry, until it is not."""
    mean = ops.mean(features, 1, True)
    missing = ops.relu(1.0 - (features * features).sum(1).reshape(-1, 1))
    shift = ops.sqrt(mean * mean + missing / features.shape[1] + _TINY) - mean  # so |features + shift|² = 1
    return features + shift * (missing > 0.0).astype(features.dtype)


class SdeNetwork(nn.Cell):
    """Generalised state-dependent exploration (Raffin et al., 2021). It gives means, then log spreads.

    The noise is the last hidden layer times random weights [F, D], whose spreads are learnt. While those
    weights are held, it is a smooth function of the observation. Over their draws, it is normal.
    """

    def __init__(
        self,
        net: Network,
        log_std: float,
        *,
        trains_features: bool,
        limit: float | None,
        floor: bool = True,
        use_expln: bool = False,
    ) -> None:
        """With `trains_features`, the spread's gradient reaches the hidden layers. `limit` bounds a mean.

        Without `floor`, there is no noise where that layer is 0, as it is at first for an observation of 0.
        """
        super().__init__()
        self.net, self.trains_features, self.limit, self.floor = net, trains_features, limit, floor
        self.use_expln = use_expln
        self.log_std = Parameter(Tensor(np.full(net.last_layer().weight.shape[::-1], log_std, np.float32)))

    def _for_noise(self, features: Tensor) -> Tensor:
        features = features if self.trains_features else ops.stop_gradient(features)
        return lengthen(features) if self.floor else features

    def _log_spreads(self) -> Tensor:
        if not self.use_expln:
            return self.log_std
        return ops.minimum(self.log_std, 0.0) + ops.log(1.0 + ops.log(1.0 + ops.relu(self.log_std)))

    def _variance(self, features: Tensor) -> Tensor:
        return ops.matmul(features * features, ops.exp(2.0 * self._log_spreads())) + _LEAST_VARIANCE

    def construct(self, obs: Tensor) -> Tensor:
        features = self.net.last_hidden(obs)
        mean = self.net.last_layer()(features)
        mean = mean if self.limit is None else clip(mean, -self.limit, self.limit)
        return ops.concat((mean, 0.5 * ops.log(self._variance(self._for_noise(features)))), 1)

    def standard_noise(self, obs: Tensor, draws: Tensor) -> Tensor:
        """The noise [B, D], in units of its spread, that standard normal `draws` [B, F, D] give."""
        features = self._for_noise(self.net.last_hidden(obs))
        noise = (features.expand_dims(2) * ops.exp(self._log_spreads()) * draws).sum(1)
        return noise / ops.sqrt(self._variance(features))


class HeldDraws(PolicyState):
    """For each environment, the standard normal draws of an SdeNetwork. They stay for `period` steps."""

    key = "held_draws"

    def __init__(self, n_envs: int, net: SdeNetwork, period: int, random: RandomStream) -> None:
        super().__init__()
        self.random = random
        self.draws, self.left = zeros((n_envs, *net.log_std.shape)), variable(0, np.int32)
        set_counts(self, period=period)

    def construct(self, first: Tensor) -> tuple[Tensor, ...]:
        if self.left <= 0:
            ops.assign(self.draws, self.random.normal(self.draws.shape))
            ops.assign(self.left, self.period)
        increase(self.left, -1)
        return (self.draws,)
