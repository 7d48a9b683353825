"""Returns and lengths of episodes, counted while they are collected."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from msrl.blocks.policy import Fields
from msrl.blocks.state import zeros


class EpisodeStatistics(nn.Cell):
    """Follows the episodes of `n_envs` environments, however many calls or rollouts they span."""

    def __init__(self, n_envs: int) -> None:
        super().__init__()
        self.running_return = zeros((n_envs,))
        self.running_length = zeros((n_envs,))
        self.ended = zeros((3,))  # since the last report: episodes, their summed return, their summed length
        self.means = zeros((2,))  # return and length, at the last report that had an episode

    def count(self, transition: Fields) -> None:
        """Count one step of every environment."""
        done = ops.logical_or(transition["terminated"], transition["truncated"]).astype(ms.float32)
        total, length = self.running_return + transition["reward"], self.running_length + 1.0
        ops.assign(self.ended, self.ended + ops.stack((done, done * total, done * length)).sum(1))
        ops.assign(self.running_return, total * (1.0 - done))
        ops.assign(self.running_length, length * (1.0 - done))

    def report(self) -> tuple[Tensor, Tensor, Tensor]:
        """How many episodes ended since the last report, their mean return and their mean length.

        If none did, the means are those of the last report.
        """
        episodes = self.ended[0] + 0.0
        any_ended = ops.minimum(episodes, 1.0)
        means = self.ended[1:] / ops.maximum(episodes, 1.0) + (1.0 - any_ended) * self.means
        ops.assign(self.means, means)
        ops.assign(self.ended, ops.zeros_like(self.ended))
        return episodes, means[0], means[1]

    def forget_running(self) -> None:
        """Drop the episodes in flight."""
        ops.assign(self.running_return, ops.zeros_like(self.running_return))
        ops.assign(self.running_length, ops.zeros_like(self.running_length))

    def reset(self) -> None:
        """Drop everything."""
        self.forget_running()
        ops.assign(self.ended, ops.zeros_like(self.ended))
        ops.assign(self.means, ops.zeros_like(self.means))
