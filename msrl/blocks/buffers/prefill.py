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
from msrl.blocks.normalizers import Rewards
from msrl.blocks.policy import Fields, Policy
from msrl.engine.jit import forget_compiled, jit

_FLAGS = ("terminated", "first")
_FIELDS = ("obs", "next_obs", "action", "reward", *_FLAGS)
_NUMBERS_IN_CHUNK, _LONGEST_CHUNK = 1 << 22, 4096


class _Writer(nn.Cell):
    def __init__(self, buffer: ReplayBuffer, policy: Policy, rewards: Rewards, engine: Any) -> None:
        super().__init__(auto_prefix=False)
        self.buffer, self.policy, self.rewards, self.engine = buffer, policy, rewards, engine

    @jit
    def add(self, count: Tensor, steps: Fields) -> Tensor:
        """The first `count` of `steps` [T, n_envs, ...]."""
        time = ops.zeros_like(count)
        while time < count:
            step = {name: ops.gather(values, time, 0) for name, values in steps.items()}
            step |= {"action": self.policy.from_env(step["action"])}
            step |= {name: step[name] > 0.0 for name in _FLAGS}
            self.buffer.add(self.rewards.for_replay(step))
            self.rewards.add_logged(step)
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


class Prefill:
    """After `into`, it has the dataset's checksum, and the moments that the settings' normalisers need."""

    def __init__(self, dataset: Dataset, settings: Any) -> None:
        self.dataset, self.settings = dataset, settings
        self.observations, self.returns, self.checksum = Moments(), Moments(), 0

    def into(self, buffer: ReplayBuffer, policy: Policy, rewards: Rewards, engine: Any) -> None:
        writer = _Writer(buffer, policy, rewards, engine)
        row = buffer.n_envs * int(np.prod(self.dataset.observations.shape))
        size = min(max(_NUMBERS_IN_CHUNK // row, 1), _LONGEST_CHUNK)
        streams = [_chunks(map(self._noted, each), size) for each in self.dataset.streams(buffer.n_envs)]
        try:
            for chunks in zip(*streams, strict=True):
                steps = {name: np.stack([chunk[name] for chunk in chunks], 1) for name in _FIELDS}
                steps |= {name: steps[name].astype(np.float32) for name in ("reward", *_FLAGS)}
                # The last chunk is filled up, since another shape would compile again.
                padded = {name: Tensor(x.take(range(size), 0, mode="clip")) for name, x in steps.items()}
                writer.add(Tensor(len(steps["obs"]), ms.int32), padded).asnumpy()
        except BaseException:
            buffer.free_memory()
            raise
        finally:
            forget_compiled(writer)

    def _noted(self, steps: Steps) -> Steps:
        s = self.settings
        for name in _FIELDS:
            self.checksum = zlib.crc32(np.ascontiguousarray(steps[name]).data, self.checksum)
        if s.normalize_observations and steps["obs"].ndim == 2:
            self.observations.add(steps["obs"])
        if s.normalize_rewards:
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
