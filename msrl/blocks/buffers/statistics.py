"""Returns and lengths of episodes, counted while they are collected."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.batch import anywhere
from msrl.blocks.envs.host.wrappers.returns import GAME_OVER, RAW_REWARD
from msrl.blocks.policy import Fields
from msrl.blocks.state import clear, increase, snapshot, zeros

_LONG = 1000.0  # steps


class EpisodeStatistics(nn.Cell):
    """Follows the episodes of `n_envs` environments, however many calls or rollouts they span."""

    def __init__(self, n_envs: int) -> None:
        super().__init__()
        self.ones = Tensor(np.ones(n_envs, np.float32))
        # Of the episodes under way. A long one's sums move on to `earlier`, or float32 would drift.
        self.running_return = zeros((n_envs,))
        self.running_length = zeros((n_envs,))
        self.earlier = zeros((2, n_envs))  # returns and lengths
        self.earlier.zero_if_absent = True
        # Of the episodes that ended since the last report.
        self.ended = zeros((n_envs,))
        self.ended_return = zeros((n_envs,))
        self.ended_length = zeros((n_envs,))
        self.mean_return = zeros(())
        self.mean_length = zeros(())

    def add(self, transition: Fields) -> None:
        """Count one step of every environment."""
        if GAME_OVER in transition:  # wrappers have changed the reward, or cut the episode into several
            reward, done = transition[RAW_REWARD], transition[GAME_OVER]
        else:
            reward = transition["reward"]
            done = ops.logical_or(transition["terminated"], transition["truncated"])
        self.add_reward(reward)
        if anywhere(done):
            self.end_episodes(done)

    def add_reward(self, reward: Tensor) -> None:
        increase(self.running_return, reward)
        increase(self.running_length, self.ones)

    def end_episodes(self, where: Tensor) -> None:
        done = where.astype(ms.float32)
        total, length = ops.unstack(done * (self.earlier + self._running()))
        increase(self.ended, done)
        increase(self.ended_return, total)
        increase(self.ended_length, length)
        goes_on = 1.0 - done
        ops.assign(self.running_return, goes_on * self.running_return)
        ops.assign(self.running_length, goes_on * self.running_length)
        ops.assign(self.earlier, goes_on * self.earlier)

    def _running(self) -> Tensor:
        return ops.stack((snapshot(self.running_return), snapshot(self.running_length)))

    def _carry(self) -> None:
        """Move the running sums to `earlier`, but for what rounding would lose there."""
        running = self._running()
        earlier = self.earlier + running
        total, length = ops.unstack(running - (earlier - self.earlier))
        ops.assign(self.earlier, earlier)
        ops.assign(self.running_return, total)
        ops.assign(self.running_length, length)

    def report(self) -> tuple[Tensor, Tensor, Tensor]:
        """How many episodes ended since the last report, their mean return and their mean length.

        If none did, the means are those of the last report.
        """
        episodes = ops.sum(self.ended)
        mean_return = ops.select(
            episodes > 0.0, ops.sum(self.ended_return) / ops.maximum(episodes, 1.0), self.mean_return
        )
        mean_length = ops.select(
            episodes > 0.0, ops.sum(self.ended_length) / ops.maximum(episodes, 1.0), self.mean_length
        )
        ops.assign(self.mean_return, mean_return)
        ops.assign(self.mean_length, mean_length)
        clear(self.ended, self.ended_return, self.ended_length)
        if ops.amax(self.running_length) >= _LONG:
            self._carry()
        return episodes, mean_return, mean_length

    def forget_running(self) -> None:
        """Drop the episodes in flight."""
        clear(self.running_return, self.running_length, self.earlier)

    def reset(self) -> None:
        """Drop everything."""
        self.forget_running()
        clear(self.ended, self.ended_return, self.ended_length, self.mean_return, self.mean_length)
