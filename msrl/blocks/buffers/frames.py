"""Image observations for the replay buffer, with each frame kept once."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.integers import divide, remainder, wrap
from msrl.blocks.policy import Fields
from msrl.blocks.state import zeros

_ROWS_FOR_EACH_FINAL = 32
_FREE_BYTES_FOR_FINALS = 64 << 20


def frame_bytes(spec: ObservationSpec) -> int:
    return math.prod(spec.shape) // spec.frame_stack


def final_slots(spec: ObservationSpec, slots: int, n_envs: int) -> int:
    """How many final frames each environment keeps: one for every row where that is cheap."""
    free = _FREE_BYTES_FOR_FINALS // (frame_bytes(spec) * n_envs)
    return min(slots, max(slots // _ROWS_FOR_EACH_FINAL, free, 1))


class FrameStore(nn.Cell):
    """Row r holds the newest frame of its observation; the stack is rebuilt from the rows before it.

    The successor of a row is the next row, except at an episode's end. Those final frames have a smaller
    ring of their own, with one slot for each episode.
    """

    def __init__(self, spec: ObservationSpec, slots: int, n_envs: int) -> None:
        super().__init__()
        self.shape = (-1, *spec.shape)
        self.stack, self.n_envs, self.rows = spec.frame_stack, n_envs, slots * n_envs
        self.final_slots = final_slots(spec, slots, n_envs)
        self.frames = zeros((self.rows, frame_bytes(spec)), np.uint8)
        self.finals = zeros((self.final_slots * n_envs, frame_bytes(spec)), np.uint8)
        self.age = zeros((n_envs,), np.int32)  # earlier frames of this episode that a stack can use
        self.episode = zeros((n_envs,), np.int32)
        self.back = Tensor(np.arange(self.stack)[None, ::-1].copy(), ms.int32)

    def _newest(self, obs: Tensor) -> Tensor:
        return obs.reshape(obs.shape[0], self.stack, -1)[:, self.stack - 1]

    def _env_of(self, rows: Tensor) -> Tensor:
        return divide(rows, self.n_envs, self.rows)[1]

    def _final_rows(self, rows: Tensor, episode: Tensor) -> Tensor:
        return remainder(episode, self.final_slots) * self.n_envs + self._env_of(rows)

    def write(self, rows: Tensor, transition: Fields) -> tuple[Tensor, Tensor]:
        """Store a step, and return the `age` and `episode` [n_envs] that reading it will need."""
        first = transition["first"].astype(ms.int32)
        age = ops.minimum(self.age + 1, self.stack - 1) * (1 - first)
        episode = self.episode + first
        ops.assign(self.age, age)
        ops.assign(self.episode, episode)
        ops.scatter_update(self.frames, rows, self._newest(transition["obs"]))
        ops.scatter_update(self.finals, self._final_rows(rows, episode), self._newest(transition["next_obs"]))
        return age, episode

    def _stacks(self, rows: Tensor, age: Tensor) -> Tensor:
        back = ops.minimum(self.back, age.reshape(-1, 1)) * self.n_envs
        return ops.gather(self.frames, wrap(rows.reshape(-1, 1) - back, self.rows), 0)

    def observations(self, rows: Tensor, age: Tensor) -> Tensor:
        """The observations of `rows` [B]."""
        return self._stacks(rows, age).reshape(self.shape)

    def successors(self, rows: Tensor, age: Tensor, episode: Tensor, is_last: Tensor) -> Tensor:
        """The observations after `rows` [B]; `is_last` marks rows that no row of their episode follows."""
        following = ops.gather(self.frames, wrap(rows + self.n_envs, self.rows), 0)
        final = ops.gather(self.finals, self._final_rows(rows, episode), 0)
        newest = ops.select(ops.broadcast_to(is_last.reshape(-1, 1), final.shape), final, following)
        if self.stack == 1:
            return newest.reshape(self.shape)
        return ops.concat((self._stacks(rows, age)[:, 1:], newest.expand_dims(1)), 1).reshape(self.shape)

    def final_is_lost(self, rows: Tensor, episode: Tensor) -> Tensor:
        """Whether a later episode has taken the slot of these rows' final frame."""
        return ops.gather(self.episode, self._env_of(rows), 0) - episode >= self.final_slots
