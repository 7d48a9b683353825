"""Putting a dataset's steps into a replay buffer, through the `add` that an environment's steps take."""

import zlib
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from scipy.signal import lfilter

from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.dataset import Dataset, Steps
from msrl.blocks.policy import Policy
from msrl.engine.jit import forget_compiled, jit

_FIELDS = ("obs", "next_obs", "action", "reward", "terminated", "first")
_NUMBERS_IN_CHUNK, _LONGEST_CHUNK = 1 << 22, 4096


class Adder(nn.Cell):
    def __init__(self, buffer: ReplayBuffer, policy: Policy, clip_reward: bool, engine: Any) -> None:
        super().__init__(auto_prefix=False)
        self.buffer, self.policy, self.clip_reward, self.engine = buffer, policy, clip_reward, engine
        self.zero = Tensor(0, ms.int32)

    @jit
    def add(self, count: Tensor, obs: Tensor, next_obs: Tensor, action: Tensor, others: Tensor) -> Tensor:
        """The first `count` rows of [T, n_envs, ...]. `others` has the reward, terminated and first."""
        time = self.zero
        while time < count:
            reward, terminated, first = ops.unstack(ops.gather(others, time, 0))
            step = {
                "obs": ops.gather(obs, time, 0),
                "next_obs": ops.gather(next_obs, time, 0),
                "action": self.policy.from_env(ops.gather(action, time, 0)),
                "reward": ops.sign(reward) if self.clip_reward else reward,
                "terminated": terminated > 0.0,
                "first": first > 0.0,
            }
            self.buffer.add(step)
            time = time + 1
        return time


class Moments:
    """The mean and variance of rows that come a few at a time."""

    def __init__(self) -> None:
        self.count, self.sums = 0, np.zeros(())
        self.squares, self.origin = np.zeros(()), np.zeros(())

    def add(self, rows: np.ndarray) -> None:
        if not self.count:  # near the mean, so that squaring loses no digits
            self.origin = rows[0].astype(np.float64)
        rows = rows - self.origin
        self.count += len(rows)
        self.sums, self.squares = self.sums + rows.sum(0), self.squares + (rows * rows).sum(0)

    def result(self) -> tuple[np.ndarray, np.ndarray, int]:
        mean = self.sums / self.count
        return self.origin + mean, np.maximum(self.squares / self.count - mean * mean, 0), self.count


class Feed:
    """After `into`, it has the dataset's checksum, and the moments that the settings' normalisers need."""

    def __init__(self, dataset: Dataset, settings: Any) -> None:
        self.dataset, self.settings = dataset, settings
        self.observations, self.returns, self.checksum = Moments(), Moments(), 0

    def into(self, buffer: ReplayBuffer, policy: Policy, engine: Any) -> None:
        clips = self.settings.clip_reward and not getattr(self.settings, "her", False)  # that clips later
        adder = Adder(buffer, policy, clips, engine)
        row = buffer.n_envs * int(np.prod(self.dataset.observations.shape))
        size = min(max(_NUMBERS_IN_CHUNK // row, 1), _LONGEST_CHUNK)
        streams = [_chunks(map(self._noted, each), size) for each in self.dataset.streams(buffer.n_envs)]
        try:
            for chunks in zip(*streams, strict=True):
                arrays = [np.stack([chunk[name] for chunk in chunks], 1) for name in _FIELDS]
                arrays[3:] = [np.stack(arrays[3:], 1, dtype=np.float32)]
                count = len(arrays[0])  # the last is filled up, since another shape would compile again
                padded = (Tensor(array.take(range(size), 0, mode="clip")) for array in arrays)
                adder.add(Tensor(count, ms.int32), *padded).asnumpy()
        except BaseException:
            buffer.free_memory()
            raise
        finally:
            forget_compiled(adder)

    def _noted(self, steps: Steps) -> Steps:
        s = self.settings
        for name in _FIELDS:
            self.checksum = zlib.crc32(np.ascontiguousarray(steps[name]).data, self.checksum)
        if s.normalize_observations and steps["obs"].ndim == 2:
            self.observations.add(steps["obs"])
        if getattr(s, "normalize_rewards", False):
            reward = np.sign(steps["reward"]) if s.clip_reward else steps["reward"]
            self.returns.add(lfilter([1.0], [1.0, -s.gamma], reward))
        return steps


def _chunks(episodes: Iterator[Steps], size: int) -> Iterator[Steps]:
    """The same steps, `size` at a time."""
    held, count = [], 0
    for episode in episodes:
        held.append(episode)
        count += len(episode["reward"])
        if count >= size:
            joined = _joined(held)
            for start in range(0, count - size + 1, size):
                yield {name: values[start : start + size] for name, values in joined.items()}
            held = [{name: values[count - count % size :] for name, values in joined.items()}]
            count %= size
    if count:
        yield _joined(held)


def _joined(pieces: list[Steps]) -> Steps:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in _FIELDS}
