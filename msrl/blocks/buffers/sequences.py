"""A replay buffer that draws runs of consecutive steps, for a network with a memory."""

from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor

from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.integers import wrap
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream


class Sequences(NamedTuple):
    """Stands in a batch for the observations `obs`, with all that a memory needs to arrive at them.

    Step t of sequence b is row t * B + b. `history` and `first` begin with the burn-in's steps.
    """

    obs: Tensor
    state: Tensor  # [B, ...], as it was stored before the first of `history`
    history: Tensor
    first: Tensor  # where an episode begins
    follows: Tensor | None  # None where `obs` ends `history`. For next observations, the row before each.
    joins: Tensor | None = None  # where a next observation is an agent's first


class SequenceBuffer(ReplayBuffer):
    """A sequence begins in its stored "state", which `burn_in` steps refresh (Kapturowski et al., 2019).

    A batch has whole sequences of `length` steps. They may cross the end of an episode.
    """

    def __init__(
        self,
        env: EnvBatch,
        capacity: int,
        batch_size: int,
        random: RandomStream,
        *,
        length: int,
        burn_in: int,
        **how: Any,
    ) -> None:
        super().__init__(env, capacity, batch_size // length * length, random, **how)
        self.count, self.length, self.burn_in = batch_size // length, length, burn_in
        self.span = (burn_in + length - 1) * env.n_envs  # from a sequence's first row to its last
        self.fewest_rows = self.span + env.n_envs
        self.offsets = Tensor(np.arange(-self.span, 1, env.n_envs)[:, None], ms.int32)
        self.steps_left = Tensor(np.repeat(np.arange(length)[::-1], self.count), ms.int32)

    def _steps_ahead(self, rows: Tensor) -> Tensor:
        return self.steps_left  # the memory is known only within the sequence

    def sample(self) -> Fields:
        """Like a ReplayBuffer's batch, but "obs" and "next_obs" are Sequences."""
        back = self.random.integers((self.count,), self.size - self.span, self.capacity)
        rows = wrap(wrap(self.cursor - 1 - back, self.rows) + self.offsets, self.rows).reshape(-1)
        batch, steps = self.read(rows[self.burn_in * self.count :]), self.table.read(rows)
        history = steps["obs"] if self.frames is None else self.frames.observations(rows, steps["age"])
        follows = Tensor(np.arange(self.batch_size), ms.int32)
        if self.n_step > 1:
            follows = follows + (self._n_step_return(batch["row"])[1] - 1) * self.count
        past = steps["state"][: self.count], history, steps["first"]
        return batch | {
            "obs": Sequences(batch["obs"], *past, None),
            "next_obs": Sequences(batch["next_obs"], *past, follows),
        }
