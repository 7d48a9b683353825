"""Exploration noise that is correlated in time. Noise that is new at each step cancels out under inertia."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.bounds import clip
from msrl.blocks.cluster import worker_seed
from msrl.blocks.networks import Network
from msrl.blocks.random import RandomStream
from msrl.blocks.state import CheckpointKeys, increase, variable, zeros
from msrl.errors import UsageError

_LEAST_VARIANCE = 1e-6
_product = ops.MatMul()  # the wheel shows no Ascend kernel for `ops.matmul`


class DriftingNoise(nn.Cell):
    """An Ornstein-Uhlenbeck process for each environment, from 0 in each episode, with SB3's constants."""

    def __init__(self, shape: tuple[int, ...], theta: float = 0.15, dt: float = 0.01) -> None:
        super().__init__()
        self.decay, self.step = 1 - theta * dt, dt**0.5
        self.value = zeros(shape)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"value": self.value}

    def construct(self, normal: Tensor, first: Tensor) -> Tensor:
        kept = self.decay * (1.0 - first.astype(ms.float32)).reshape(-1, 1)
        value = kept * self.value + self.step * normal
        ops.assign(self.value, value)
        return value


class SdeNetwork(nn.Cell):
    """Generalised state-dependent exploration (Raffin et al., 2021). It gives means, then log spreads.

    The noise is the last hidden layer times random weights [F, D], whose spreads are learnt. While those
    weights are held, it is a smooth function of the observation. Over their draws, it is normal.
    """

    def __init__(self, net: Network, log_std: float, *, trains_features: bool, limit: float | None) -> None:
        """With `trains_features`, the spread's gradient reaches the hidden layers. `limit` bounds a mean."""
        super().__init__()
        self.net, self.trains_features, self.limit = net, trains_features, limit
        self.log_std = Parameter(Tensor(np.full(net.last_layer().weight.shape[::-1], log_std, np.float32)))

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"net": self.net, "log_std": self.log_std}

    def _variance(self, features: Tensor) -> Tensor:
        return _product(features * features, ops.exp(2.0 * self.log_std)) + _LEAST_VARIANCE

    def construct(self, obs: Tensor) -> Tensor:
        features = self.net.last_hidden(obs)
        mean = self.net.last_layer()(features)
        mean = mean if self.limit is None else clip(mean, -self.limit, self.limit)
        variance = self._variance(features if self.trains_features else ops.stop_gradient(features))
        return ops.concat((mean, 0.5 * ops.log(variance)), 1)

    def standard_noise(self, obs: Tensor, draws: Tensor) -> Tensor:
        """The noise [B, D], in units of its spread, that standard normal `draws` [B, F, D] give."""
        features = self.net.last_hidden(obs)
        noise = (features.expand_dims(2) * ops.exp(self.log_std) * draws).sum(1)
        return noise / ops.sqrt(self._variance(features))


class HeldDraws(nn.Cell):
    """Standard normal numbers that stay the same for `period` calls."""

    def __init__(self, shape: tuple[int, ...], period: int, random: RandomStream) -> None:
        super().__init__()
        self.period, self.random = period, random
        self.draws, self.left = zeros(shape), variable(0, np.int32)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"draws": self.draws, "left": self.left, "random": self.random}

    def construct(self) -> Tensor:
        if self.left <= 0:
            ops.assign(self.draws, self.random.normal(self.draws.shape))
            ops.assign(self.left, Tensor(self.period, ms.int32))
        increase(self.left, -1)
        return self.draws


def held_draws(settings: Any, policy: nn.Cell, usual_period: int, seed: int) -> HeldDraws:
    """For each environment, the draws that the policy's SdeNetwork takes."""
    for _, cell in policy.cells_and_names():
        if isinstance(cell, SdeNetwork):
            period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else usual_period
            return HeldDraws(
                (settings.n_envs, *cell.log_std.shape), period, RandomStream(worker_seed(seed), "sde")
            )
    raise UsageError(f"use_sde is set, but {type(policy).__name__} has no SdeNetwork.")
