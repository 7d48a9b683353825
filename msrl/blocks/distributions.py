"""Action distributions. Each is a Cell whose methods take a network's outputs [B, size]."""

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.envs.spaces import ActionSpec
from msrl.blocks.random import RandomStream

# The score of a masked action. It is finite, so that a probability of 0 times it is 0 and not NaN.
FORBIDDEN = -1e9
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@ops.constexpr
def _row_of_indices(size: int) -> Tensor:
    return Tensor(np.arange(size, dtype=np.int32)[None])


def one_hot(index: Tensor, size: int) -> Tensor:
    """int32 [B] to float32 [B, size]."""
    return (index.reshape(-1, 1) == _row_of_indices(size)).astype(ms.float32)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """table[b, index[b]] for each b: [B, A] and [B] to [B]."""
    return (table * one_hot(index, table.shape[1])).sum(1)


def best(scores: Tensor) -> Tensor:
    """The int32 position [B] of each row's highest score."""
    return scores.argmax(1).astype(ms.int32)


def apply_mask(scores: Tensor, obs: Tensor, mask_size: int) -> Tensor:
    """Scores [B, A] with those of the actions that `obs` forbids made FORBIDDEN."""
    if mask_size == 0:
        return scores
    allowed = obs[:, obs.shape[1] - mask_size :]
    return scores * allowed + FORBIDDEN * (1.0 - allowed)


def normal_log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log density [B] of a point that lies `noise` [B, D] standard deviations from the mean."""
    return (-0.5 * noise * noise - log_std - _HALF_LOG_TAU).sum(1)


class Categorical(nn.Cell):
    """One choice, from logits. Actions are int32 [B]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def mode(self, logits: Tensor) -> Tensor:
        return best(logits)

    def sample(self, logits: Tensor, random: RandomStream) -> Tensor:
        return best(logits - ops.log(-ops.log(random.uniform(logits.shape))))

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return pick(ops.log_softmax(logits, 1), action)

    def entropy(self, logits: Tensor) -> Tensor:
        log_p = ops.log_softmax(logits, 1)
        return -(ops.exp(log_p) * log_p).sum(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return ops.softmax(logits, 1)


class MultiCategorical(nn.Cell):
    """Several independent choices, their logits side by side. Actions are int32 [B, K]."""

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        self.size = sum(choices)
        self.bounds = (0, *np.cumsum(choices).tolist())
        self.parts = tuple(range(len(choices)))
        self.each = Categorical(0)

    def _part(self, logits: Tensor, k: int) -> Tensor:
        return logits[:, self.bounds[k] : self.bounds[k + 1]]

    def mode(self, logits: Tensor) -> Tensor:
        return ops.stack([best(self._part(logits, k)) for k in self.parts], 1)

    def sample(self, logits: Tensor, random: RandomStream) -> Tensor:
        return self.mode(logits - ops.log(-ops.log(random.uniform(logits.shape))))

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return ops.stack([self.each.log_prob(self._part(logits, k), action[:, k]) for k in self.parts]).sum(0)

    def entropy(self, logits: Tensor) -> Tensor:
        return ops.stack([self.each.entropy(self._part(logits, k)) for k in self.parts]).sum(0)

    def probabilities(self, logits: Tensor) -> Tensor:
        return ops.concat([self.each.probabilities(self._part(logits, k)) for k in self.parts], 1)


class Gaussian(nn.Cell):
    """A normal around the outputs, with a learned spread for each dimension. Actions are float32 [B, D]."""

    def __init__(self, size: int, log_std: float) -> None:
        super().__init__()
        self.size = size
        self.log_std = Parameter(Tensor(np.full(size, log_std, np.float32)))

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor, random: RandomStream) -> Tensor:
        return mean + ops.exp(self.log_std) * random.normal(mean.shape)

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        return normal_log_density((action - mean) * ops.exp(-self.log_std), self.log_std)

    def entropy(self, mean: Tensor) -> Tensor:
        return ops.broadcast_to((self.log_std + (0.5 + _HALF_LOG_TAU)).sum(), mean.shape[:1])


def distribution_for(spec: ActionSpec, log_std: float) -> nn.Cell:
    """The distribution that a stochastic policy uses for an action space."""
    if spec.kind == "continuous":
        return Gaussian(spec.shape[0], log_std)
    return Categorical(spec.choices[0]) if spec.kind == "discrete" else MultiCategorical(spec.choices)
