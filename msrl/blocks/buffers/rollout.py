"""The on-policy buffer: the last `n_steps` steps of every environment."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.buffers.table import Column, Table, row_bytes
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.memory import require_memory
from msrl.blocks.policy import Fields
from msrl.blocks.schema import StepField, as_fields, check_fields
from msrl.blocks.state import clear, free, increase, variable, write


class RolloutBuffer(nn.Cell):
    """Keeps obs, action, reward, terminated, truncated and the fields in `extras`.

    Step t of environment e is row t * n_envs + e. `statistics` follows the episodes across rollouts, and
    `add` counts each step there unless `counts_episodes` is off. A minibatch is made of whole sequences: runs
    of `sequence_length` steps of one environment.
    """

    def __init__(
        self,
        env: EnvBatch,
        n_steps: int,
        extras: tuple[StepField | str, ...] = (),
        *,
        sequence_length: int = 1,
        counts_episodes: bool = True,
    ) -> None:
        super().__init__()
        self.n_envs = env.n_envs
        self.capacity = n_steps * env.n_envs
        added = as_fields(extras)
        columns = {
            "obs": Column.for_observations(env.observation_spec),
            "action": Column(env.action_spec.shape, env.action_spec.dtype),
            "terminated": Column(dtype=bool),
            "truncated": Column(dtype=bool),
            "reward": Column(),
        } | {field.name: Column.of(field) for field in added}
        self.added = added
        what = f"A rollout with n_steps={n_steps:,} and n_envs={env.n_envs:,}"
        require_memory(2 * self.capacity * row_bytes(columns), what)  # `sample` copies it
        self.table = Table(self.capacity, columns)
        self.size = variable(0, np.int32)
        self.statistics = EpisodeStatistics(env.n_envs)
        self.envs = Tensor(np.arange(env.n_envs), ms.int32)
        self.all_rows = Tensor(np.arange(self.capacity), ms.int32)
        self.sequence_length, self.counts_episodes = sequence_length, counts_episodes
        rows = np.arange(self.capacity, dtype=np.int32).reshape(-1, sequence_length, env.n_envs)
        self.sequences = Tensor(rows.swapaxes(0, 1).reshape(sequence_length, -1))  # a column of rows for each

    def add(self, transition: Fields) -> None:
        """Add one step [n_envs, ...] of every environment."""
        check_fields(transition, self.added, self.n_envs, "The step that is stored")
        self.table.write(self.size + self.envs, transition)
        increase(self.size, self.n_envs)
        if self.counts_episodes:
            self.statistics.add(transition)

    def rows_of(self, sequences: Tensor) -> Tensor:
        """The first rows of all these sequences, then their second ones, and so on."""
        return (
            sequences if self.sequence_length == 1 else ops.gather(self.sequences, sequences, 1).reshape(-1)
        )

    def free_memory(self) -> None:
        """Become empty, and give the rows' memory back. Call it from Python."""
        free(self.table)
        write(self.size, 0)

    def sample(self) -> Fields:
        """The whole rollout [n_steps * n_envs, ...], in order."""
        return self.table.read(self.all_rows)

    def reset(self, keep_statistics: bool = False) -> None:
        """Empty the buffer. After an update, keep the statistics: unfinished episodes go on."""
        clear(self.size)
        if not keep_statistics:
            self.statistics.reset()
