"""Running statistics that scale observations and rewards. They change in `add` and nowhere else."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.bounds import clip
from msrl.blocks.cluster import Average
from msrl.blocks.envs.spaces import ObservationSpec
from msrl.blocks.state import CheckpointKeys, set_hyperparameters, variable, write, zeros

_CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments(nn.Cell):
    """The mean and variance of all rows seen so far, on any worker."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean = zeros(shape)
        self.variance = variable(np.ones(shape))
        self.count = variable(0.0)
        self.average = Average()

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"mean": self.mean, "variance": self.variance, "count": self.count}

    def add(self, rows: Tensor) -> None:
        """Take in rows [N, *shape]."""
        count = self.count + float(rows.shape[0])
        share = float(rows.shape[0]) / count
        (mean,) = self.average((rows.mean(0),))
        (variance,) = self.average((ops.square(rows - mean).mean(0),))
        shift = mean - self.mean
        ops.assign(self.variance, (1.0 - share) * (self.variance + share * shift * shift) + share * variance)
        ops.assign(self.mean, self.mean + share * shift)
        ops.assign(self.count, count)

    def begin_with(self, mean: np.ndarray, variance: np.ndarray, count: int) -> bool:
        """From Python: take a dataset's moments, unless rows have been seen. Returns whether it did."""
        if is_new := not self.count.asnumpy():
            for parameter, value in ((self.mean, mean), (self.variance, variance), (self.count, count)):
                write(parameter, np.ravel(value)[: parameter.size])  # a mask at the end may have none
        return is_new

    def scale(self, x: Tensor) -> Tensor:
        """`x` in standard deviations, clipped."""
        return clip(x / ops.sqrt(self.variance + _EPSILON), -_CLIP, _CLIP)


class ObservationNormalizer(nn.Cell):
    """Standardises a flat observation, apart from its images and its action mask."""

    def __init__(self, spec: ObservationSpec) -> None:
        super().__init__()
        # Only a mask from `info` has statistics, unused. So no other mask changes what a file holds.
        self.unseen = 0 if spec.mask_source == "info" else spec.mask_size
        self.width = spec.shape[0] - self.unseen
        self.moments = RunningMoments((self.width,))
        position = np.arange(self.width)
        chosen = (position >= spec.image_size) & (position < spec.shape[0] - spec.mask_size)
        self.chosen = None if chosen.all() else Tensor(chosen, ms.float32)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"moments": self.moments}

    def add(self, obs: Tensor) -> None:
        self.moments.add(obs[:, : self.width] if self.unseen else obs)

    def construct(self, obs: Tensor) -> Tensor:
        seen = obs[:, : self.width] if self.unseen else obs
        standard = self.moments.scale(seen - self.moments.mean)
        if self.chosen is not None:
            standard = self.chosen * standard + (1.0 - self.chosen) * seen
        return ops.concat((standard, obs[:, self.width :]), 1) if self.unseen else standard


class RewardNormalizer(nn.Cell):
    """Divides rewards by the standard deviation of the discounted sum of an episode's rewards so far."""

    def __init__(self, n_envs: int, gamma: float) -> None:
        super().__init__()
        set_hyperparameters(self, gamma=gamma)
        self.moments = RunningMoments(())
        self.discounted = zeros((n_envs,))

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"moments": self.moments, "discounted": self.discounted}

    def track(self, reward: Tensor, first: Tensor) -> Tensor:
        """The discounted sums [n] after one more step; `first` marks where an episode begins."""
        discounted = self.discounted * self.gamma * (1.0 - first.astype(ms.float32)) + reward
        ops.assign(self.discounted, discounted)
        return discounted
