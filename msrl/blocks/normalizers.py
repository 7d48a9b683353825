"""Running statistics that scale observations and rewards. They change in `add` and nowhere else."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.bounds import clip
from msrl.blocks.cluster import Average
from msrl.blocks.distributions import best
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.state import borrow, set_hyperparameters, variable, write, zeros
from msrl.blocks.sums import accumulate

_CLIP = 10.0
_SMALLEST = 1e-37  # that a float32 can be divided by
_LARGEST_ROOT = 1e19  # whose square is a float32
_ROUNDING = 2.0**-24  # of a float32, as a share of its value
_OLD_EPSILON = 1e-8
_LEAST_SPREAD = 1e-5  # as a share of the mean reward. Below that, it may be rounding.
_LONGEST_HORIZON = 1000.0


class RunningMoments(nn.Cell):
    """The mean and the standard deviation of all rows seen so far, on any worker.

    Devices have no float64. So the sums are compensated, and nothing is squared in the data's own units.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean = zeros(shape)
        self.variance = variable(np.ones(shape))  # the square of `std`, as far as float32 reaches
        self.count = variable(0.0)
        self.std = zeros(shape)
        self.mean_remainder, self.std_remainder, self.count_remainder = zeros(shape), zeros(shape), zeros(())
        # `scale` multiplies by `factor`. A file without one was trained with 1 / sqrt(variance + epsilon).
        self.factor, self.has_factor = variable(np.ones(shape)), variable(1.0)
        self.average = Average()
        for key, parameter in self.parameters_and_names(expand=False):
            parameter.zero_if_absent = key not in ("mean", "variance", "count")

    def add(self, rows: Tensor, counted: Tensor | None = None) -> None:
        """Take in rows [N, *shape]. With the flags `counted` [N], only those where it is 1."""
        if counted is None:
            self._join(rows, float(rows.shape[0]), rows[0], 1.0)
            return
        weight = counted.reshape(-1, *[1] * (rows.ndim - 1))
        (size,) = self.average((counted.sum(),))
        if size > 0.0:
            first = ops.gather(rows, best(counted.reshape(1, -1)), 0)[0]
            rows = ops.where(weight > 0.0, rows, first)
            self._join(rows, size, first, weight * (rows.shape[0] / size))

    def _join(self, rows: Tensor, size: Tensor | float, first: Tensor, weight: Tensor | float) -> None:
        """By the formula of Chan et al. (1979) for two samples. Rows that do not count equal `first`."""
        # An older file has only the variance, and the 1 that it begins with is of no rows.
        std = ops.select(self.std > 0.0, self.std, ops.sqrt(self.variance * ops.minimum(self.count, 1.0)))
        ops.assign(self.std, std)
        share = size / accumulate(self.count, self.count_remainder, size)

        # Deviations from `centre`, in a `unit` of about their size, can be squared at any offset and scale.
        centre = first + ((rows - first) / size).sum(0)
        centre, reach = self.average((centre, ops.amax(ops.abs(rows - self.mean), 0)))
        unit = reach + std + _SMALLEST
        deviations = (rows - centre) / unit
        bias, square = self.average(
            ((weight * deviations).mean(0), (weight * ops.square(deviations)).mean(0))
        )

        shift = (centre - self.mean - self.mean_remainder) + bias * unit
        own_variance, old = ops.maximum(square - bias * bias, 0.0), std / unit
        growth = share * (own_variance + (1.0 - share) * ops.square(shift / unit) - old * old)
        # This is the new root less the old one, without the digits that such a difference would lose.
        change = growth / (ops.sqrt(old * old + growth) + old + _SMALLEST)
        std = accumulate(self.std, self.std_remainder, change * unit)
        mean = accumulate(self.mean, self.mean_remainder, share * shift)
        ops.assign(self.variance, ops.square(ops.minimum(std, _LARGEST_ROOT)))
        ops.assign(self.factor, self.has_factor * self.factor_for(mean, std))

    def factor_for(self, mean: Tensor, std: Tensor) -> Tensor:
        """1 / std, or 0 for a value that has only varied by rounding: nothing was learnt about that one."""
        return (std > _ROUNDING * ops.abs(mean)).astype(ms.float32) / ops.maximum(std, _SMALLEST)

    def begin_with(self, mean: np.ndarray, variance: np.ndarray, count: int) -> bool:
        """From Python: values that have not varied take a dataset's moments. Returns whether any did."""
        size, shape = self.mean.size, self.mean.shape  # a mask at the end may have no moments
        mean, std = (np.ravel(x)[:size].astype(np.float32).reshape(shape) for x in (mean, np.sqrt(variance)))
        factor = (self.has_factor * self.factor_for(Tensor(mean), Tensor(std))).asnumpy()
        is_new = not self.count.asnumpy()
        taken = is_new | ((self.factor.asnumpy() == 0) & (factor > 0))
        variance = np.minimum(std, _LARGEST_ROOT) ** 2
        for parameter, value in zip(
            (self.mean, self.std, self.variance, self.factor), (mean, std, variance, factor), strict=True
        ):
            write(parameter, np.where(taken, value, parameter.asnumpy()))
        if is_new:
            write(self.count, count)
        return bool(taken.any())

    def scale(self, x: Tensor) -> Tensor:
        """`x` in standard deviations, clipped."""
        old_factor = (1.0 - self.has_factor) / ops.sqrt(self.variance + _OLD_EPSILON)
        return clip(x * (self.factor + old_factor), -_CLIP, _CLIP)


class _ReturnMoments(RunningMoments):
    def factor_for(self, mean: Tensor, std: Tensor) -> Tensor:
        """Rewards are not centred, so a spread far below their mean would put all of them beyond the clip."""
        spread = ops.maximum(std, ops.abs(mean) * (2.0 / _CLIP))
        return 1.0 / (spread + (spread < _SMALLEST).astype(ms.float32))  # 1 until there has been a reward


class ObservationNormalizer(nn.Cell):
    """Standardises a flat observation, apart from its images and its action mask.

    One that `is_optional` is there by default. It steps aside for weights that were trained without it.
    """

    def __init__(self, spec: ObservationSpec, is_optional: bool = False) -> None:
        super().__init__()
        self.is_optional, self.is_bypassed = is_optional, variable(0.0)
        self.is_bypassed.zero_if_absent = True
        # Only a mask from `info` has statistics, unused. So no other mask changes what a file holds.
        self.unseen = 0 if spec.mask_source == "info" else spec.mask_size
        self.width = spec.shape[0] - self.unseen
        self.moments = RunningMoments((self.width,))
        position = np.arange(self.width)
        chosen = (position >= spec.image_size) & (position < spec.shape[0] - spec.mask_size)
        self.chosen = Tensor(chosen, ms.float32)

    def add(self, obs: Tensor, counted: Tensor | None = None) -> None:
        self.moments.add(obs[:, : self.width] if self.unseen else obs, counted)

    def construct(self, obs: Tensor) -> Tensor:
        seen = obs[:, : self.width] if self.unseen else obs
        standard = self.moments.scale(seen - self.moments.mean)
        chosen = self.chosen * (1.0 - self.is_bypassed)
        standard = chosen * standard + (1.0 - chosen) * seen
        return ops.concat((standard, obs[:, self.width :]), 1) if self.unseen else standard


class Rewards(nn.Cell):
    """Turns the environments' rewards into those that are learnt from. Reports keep the former.

    With `clip`, a reward counts as its sign. With `normalize`, it is then divided by the standard deviation
    of the returns: the discounted sums of each episode's rewards so far. `shape` is that of a step's rewards.
    """

    def __init__(
        self,
        n_envs: int,
        gamma: float,
        *,
        clip: bool = False,
        normalize: bool = False,
        shape: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.clips, self.moments = clip, _ReturnMoments(()) if normalize else None
        self.discounted = zeros((n_envs, *shape)) if normalize else None
        set_hyperparameters(self, gamma=gamma)

    def clipped(self, reward: Tensor) -> Tensor:
        return ops.sign(reward) if self.clips else reward

    def for_replay(self, step: dict[str, Tensor]) -> dict[str, Tensor]:
        """`step` with its reward clipped, as n-step sums need it. Hindsight takes "unclipped_reward"."""
        return step | {"reward": self.clipped(step["reward"]), "unclipped_reward": step["reward"]}

    def track(self, reward: Tensor, first: Tensor) -> Tensor:
        """The returns [n] after one more step, for `learn_scale`. `first` marks where an episode begins."""
        if self.discounted is None:
            return reward
        returns = self.discounted * self.gamma * (1.0 - first.astype(ms.float32)) + self.clipped(reward)
        ops.assign(self.discounted, returns)
        return returns

    def learn_scale(self, returns: Tensor, terminated: Tensor | None = None) -> None:
        if self.moments is not None:
            self.moments.add(returns if returns.ndim == 1 else returns.reshape(-1))

    def scaled(self, clipped: Tensor, discount: Tensor | None = None) -> Tensor:
        """`discount` is that of what follows each reward: 0 after a termination."""
        return clipped if self.moments is None else self.moments.scale(clipped)

    def add_logged(self, step: dict[str, Tensor]) -> None:
        """Sees each step of a dataset."""


class CenteredRewards(Rewards):
    """Learns values about their mean and in their spread, whatever the rewards' unit and offset are.

    Taking `zero` from every value takes (1 - discount) * zero from a reward. That leaves the best policy as
    it is, also where episodes terminate. `zero` is chosen so that the rewards then have the mean 0, and
    `unit` so that their discounted sums have a spread of about `value_spread`. Nothing is clipped.

    `policy` keeps those two, so that its file alone gives values `in_reward_units`.
    """

    def __init__(
        self, n_envs: int, gamma: float, policy: nn.Cell, value_spread: float, *, clip: bool = False
    ) -> None:
        super().__init__(n_envs, gamma, clip=clip)
        self.value_spread = value_spread
        self.steps = RunningMoments((2,))  # of the reward, and of 1 - discount
        self.centered = RunningMoments(())
        zero, unit = variable(0.0), variable(0.0)
        zero.zero_if_absent = unit.zero_if_absent = True
        policy.value_zero, policy.value_unit = zero, unit
        borrow(self, zero=zero, unit=unit)

    def track(self, reward: Tensor, first: Tensor) -> Tensor:
        return self.clipped(reward)

    def learn_scale(self, returns: Tensor, terminated: Any = None) -> None:
        fading = 1.0 - self.gamma * (1.0 - terminated.astype(ms.float32))
        self.steps.add(ops.stack((returns, fading), 1))
        mean_reward, mean_fading = self.steps.mean[0], self.steps.mean[1]
        zero = ops.where(mean_fading > 0.0, mean_reward / ops.maximum(mean_fading, _ROUNDING), 0.0)
        self.centered.add(returns - fading * zero)
        spread = ops.maximum(self.centered.std, _LEAST_SPREAD * ops.abs(mean_reward))
        ops.assign(self.zero, zero)
        horizon = 1.0 / ops.maximum(mean_fading, 1.0 / _LONGEST_HORIZON)
        ops.assign(self.unit, spread * ops.sqrt(horizon) / self.value_spread)

    def scaled(self, clipped: Tensor, discount: Any = None) -> Tensor:
        return (clipped - (1.0 - discount) * self.zero) / _or_one(self.unit)

    def add_logged(self, step: dict[str, Tensor]) -> None:
        self.learn_scale(self.clipped(step["reward"]), step["terminated"])


def _or_one(unit: Tensor) -> Tensor:
    """There is no unit until there has been a reward."""
    return unit + (unit < _SMALLEST).astype(ms.float32)


def in_reward_units(policy: nn.Cell, value: Tensor) -> Tensor:
    """A value that `policy` gave, with what CenteredRewards took out of it put back."""
    return policy.value_zero + _or_one(policy.value_unit) * value if hasattr(policy, "value_unit") else value
