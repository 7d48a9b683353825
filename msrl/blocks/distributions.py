"""Action distributions. Each is a Cell whose methods take a network's outputs [B, size]."""

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.random import RandomStream

# The least score of an allowed action, and the score of a masked one. They are finite, and so are their
# squares, so that a probability of 0 times one is 0 and not NaN.
_LOWEST, FORBIDDEN = -1e18, -2e18
_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_argmax = ops.Argmax(1, ms.int32)


def _flat(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else x.reshape(-1)


def one_hot(index: Tensor, size: int) -> Tensor:
    """int32 [B] to float32 [B, size]."""
    return ops.one_hot(_flat(index).astype(ms.int32), size, 1.0, 0.0)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """table[b, index[b]] for each b: [B, A] and [B] to [B]."""
    return (table * one_hot(index, table.shape[1])).sum(1)


def best(scores: Tensor) -> Tensor:
    """The int32 position [B] of each row's highest score."""
    return _argmax(scores)


def apply_mask(scores: Tensor, obs: Tensor, mask_size: int) -> Tensor:
    """Scores [B, A] with those of the actions that `obs` forbids made FORBIDDEN.

    A mask that allows nothing counts as none. Environments give one at an episode's end, and after a time
    limit that observation's value is needed.
    """
    if mask_size == 0:
        return scores
    if scores.shape[1] > mask_size:  # the means of mixed actions come first
        means = scores.shape[1] - mask_size
        return ops.concat((scores[:, :means], apply_mask(scores[:, means:], obs, mask_size)), 1)
    flags = obs[:, obs.shape[1] - mask_size :]
    # MindSpore's Argmax passes over a diverged policy's NaN. Infinity wins there, and still shows in a loss.
    scores = ops.select(scores < math.inf, ops.maximum(scores, _LOWEST), flags + math.inf)
    return ops.select(flags >= ops.amax(flags, 1, True), scores, flags + FORBIDDEN)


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
    """Several independent choices, their logits side by side. Actions are int32 [B, K].

    Each choice becomes a row of one Categorical, so the graph is as small for sixty choices as for two.
    """

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        self.size, self.count = sum(choices), len(choices)
        self.each = Categorical(max(choices))
        real = (np.arange(max(choices)) < np.array(choices)[:, None]).reshape(-1)
        self.padded = not real.all()
        self.sources = Tensor(np.cumsum(real) - 1, ms.int32)
        self.places = Tensor(np.flatnonzero(real), ms.int32)
        self.padding = Tensor(np.where(real, 0.0, 2 * FORBIDDEN), ms.float32)

    def _rows(self, logits: Tensor) -> Tensor:
        if self.padded:
            logits = ops.gather(logits, self.sources, 1) + self.padding
        return logits.reshape(-1, self.each.size)

    def mode(self, logits: Tensor) -> Tensor:
        return best(self._rows(logits)).reshape(-1, self.count)

    def sample(self, logits: Tensor, random: RandomStream) -> Tensor:
        return self.each.sample(self._rows(logits), random).reshape(-1, self.count)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return self.each.log_prob(self._rows(logits), action).reshape(-1, self.count).sum(1)

    def entropy(self, logits: Tensor) -> Tensor:
        return self.each.entropy(self._rows(logits)).reshape(-1, self.count).sum(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        probabilities = self.each.probabilities(self._rows(logits)).reshape(logits.shape[0], -1)
        return ops.gather(probabilities, self.places, 1) if self.padded else probabilities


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


class VaryingGaussian(nn.Cell):
    """A normal whose outputs [B, 2D] are its means, and then its log spreads. Actions are float32 [B, D]."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.size, self.dimensions = 2 * dimensions, dimensions

    def mode(self, head: Tensor) -> Tensor:
        return head[:, : self.dimensions]

    def log_spread(self, head: Tensor) -> Tensor:
        return head[:, self.dimensions :]

    def at(self, head: Tensor, noise: Tensor) -> Tensor:
        """The action that lies `noise` standard deviations from the mean."""
        return self.mode(head) + ops.exp(self.log_spread(head)) * noise

    def sample(self, head: Tensor, random: RandomStream) -> Tensor:
        return self.at(head, random.normal((head.shape[0], self.dimensions)))

    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        log_std = self.log_spread(head)
        return normal_log_density((action - self.mode(head)) * ops.exp(-log_std), log_std)

    def entropy(self, head: Tensor) -> Tensor:
        return (self.log_spread(head) + (0.5 + _HALF_LOG_TAU)).sum(1)


class Mixed(nn.Cell):
    """Independent continuous and discrete parts. The outputs are the means, and then the logits.

    Actions are float32 [B, K], in the order of the space.
    """

    def __init__(self, spec: ActionSpec, log_std: float) -> None:
        super().__init__()
        real, whole = np.flatnonzero(~spec.is_choice), np.flatnonzero(spec.is_choice)
        self.gaussian, self.choices = Gaussian(len(real), log_std), MultiCategorical(spec.choices)
        self.size = self.gaussian.size + self.choices.size
        self.real, self.whole = Tensor(real, ms.int32), Tensor(whole, ms.int32)
        self.order = Tensor(np.argsort(np.concatenate([real, whole])), ms.int32)

    def _split(self, head: Tensor) -> tuple[Tensor, Tensor]:
        return head[:, : self.gaussian.size], head[:, self.gaussian.size :]

    def _joined(self, real: Tensor, whole: Tensor) -> Tensor:
        return ops.gather(ops.concat((real, whole.astype(ms.float32)), 1), self.order, 1)

    def mode(self, head: Tensor) -> Tensor:
        mean, logits = self._split(head)
        return self._joined(mean, self.choices.mode(logits))

    def sample(self, head: Tensor, random: RandomStream) -> Tensor:
        mean, logits = self._split(head)
        return self._joined(self.gaussian.sample(mean, random), self.choices.sample(logits, random))

    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        mean, logits = self._split(head)
        real, whole = ops.gather(action, self.real, 1), ops.gather(action, self.whole, 1)
        return self.gaussian.log_prob(mean, real) + self.choices.log_prob(logits, whole)

    def entropy(self, head: Tensor) -> Tensor:
        mean, logits = self._split(head)
        return self.gaussian.entropy(mean) + self.choices.entropy(logits)

    def probabilities(self, head: Tensor) -> Tensor:
        """Of the discrete parts' choices."""
        return self.choices.probabilities(self._split(head)[1])


def action_spread(distribution: nn.Cell, head: Tensor) -> Tensor | None:
    """The standard deviations of the continuous actions, if there are any."""
    if isinstance(distribution, VaryingGaussian):
        return ops.exp(distribution.log_spread(head))
    if isinstance(distribution, Mixed):
        return ops.exp(distribution.gaussian.log_std)
    return ops.exp(distribution.log_std) if isinstance(distribution, Gaussian) else None


def distribution_for(spec: ActionSpec, log_std: float) -> nn.Cell:
    """The distribution that a stochastic policy uses for an action space."""
    if spec.kind == "continuous":
        return Gaussian(spec.shape[0], log_std)
    if spec.kind == "mixed":
        return Mixed(spec, log_std)
    return Categorical(spec.choices[0]) if spec.kind == "discrete" else MultiCategorical(spec.choices)
