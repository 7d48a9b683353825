"""The tally of an evaluation inside the graph."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.host.evaluation import EvaluationBatch
from msrl.blocks.policy import Fields
from msrl.blocks.state import borrow, clear, set_counts, unstored, variable, zeros
from msrl.blocks.sums import accumulate


class Scores(nn.Cell):
    """Adds up the returns of an evaluation. Each environment plays as many episodes, long or short."""

    def __init__(self, env: EnvBatch, episodes: int, max_steps: int) -> None:
        super().__init__()
        # A host evaluation scores its first row alone, and ends long episodes itself.
        on_host = isinstance(env, EvaluationBatch)
        self.rows = 1 if on_host else env.n_envs
        self.quota = float(episodes // self.rows)
        limit = env.max_episode_steps or max_steps
        set_counts(self, max_steps=MAX_STEPS if on_host else min(limit, MAX_STEPS))
        self.total = zeros((self.rows,))
        borrow(self, remainder=unstored(np.zeros(self.rows)))
        self.ended = zeros((self.rows,))
        self.steps = variable(0, np.int32)  # of the present episodes

    def begin(self) -> Tensor:
        clear(self.total, self.remainder, self.ended, self.steps)
        return self.steps < self.max_steps

    def count(self, transition: Fields) -> Tensor:
        """Count a step, and tell whether another is needed."""
        playing = (self.ended < self.quota).astype(ms.float32)
        done = ops.logical_or(transition["terminated"], transition["truncated"])
        done = done.astype(ms.float32)[: self.rows]
        accumulate(self.total, self.remainder, playing * transition["reward"][: self.rows])
        ops.assign(self.ended, self.ended + playing * done)
        ops.assign(self.steps, (self.steps + 1) * (1.0 - ops.amin(done)).astype(ms.int32))
        return ops.logical_and(ops.amin(self.ended) < self.quota, self.steps < self.max_steps)

    def mean(self) -> Tensor:
        """An episode that reaches the step limit is the last, and counts with the return that it had."""
        return self.total.sum() / ops.minimum(self.ended + 1.0, self.quota).sum()
