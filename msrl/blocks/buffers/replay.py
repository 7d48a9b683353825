"""The off-policy buffer: a ring of transitions, with n-step returns and optional priorities."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.buffers.frames import FrameStore, final_slots, frame_bytes
from msrl.blocks.buffers.priorities import SumTree
from msrl.blocks.buffers.table import Column, Table, row_bytes
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.integers import divide, wrap
from msrl.blocks.memory import require_memory
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.schema import StepField, as_fields, check_fields
from msrl.blocks.state import Derived, free, set_hyperparameters, variable, write
from msrl.errors import UsageError

_LEAST_ERROR = 1e-6
_MOST_ROWS = 1_000_000_000  # sums of two row numbers must fit in int32


class ReplayBuffer(nn.Cell):
    """Keeps the last `capacity` transitions of `env`, with the fields in `extras`.

    The environments are interleaved: a row's successor is `n_envs` rows on. With `priority_exponent`, rows
    are drawn in proportion to that power of their last error.
    """

    samples_in_graph = True  # or else Python takes part in each batch, as for a `HindsightBuffer` on a card
    fewest_rows = 0  # that it can draw from

    def __init__(
        self,
        env: EnvBatch,
        capacity: int,
        batch_size: int,
        random: RandomStream,
        *,
        gamma: float = 0.99,
        n_step: int = 1,
        priority_exponent: float | None = None,
        extras: tuple[StepField | str, ...] = (),
        what: str | None = None,  # names it in an error
    ) -> None:
        super().__init__()
        spec, n_envs = env.observation_spec, env.n_envs
        self.n_envs, self.batch_size, self.n_step = n_envs, batch_size, n_step
        self.capacity = math.ceil(capacity / n_envs) * n_envs
        # A stack reaches back into older rows, which are therefore kept but not drawn.
        self.rows = self.capacity + (spec.frame_stack - 1) * n_envs
        added = as_fields(extras)
        columns = {name: Column() for name in ("reward", "terminated", "first")}
        columns |= {field.name: Column.of(field) for field in added}
        columns["action"] = Column(env.action_spec.shape, env.action_spec.dtype)
        lone_image, slots = len(spec.shape) == 3, self.rows // n_envs
        if lone_image:
            columns |= {"age": Column(dtype=np.int32), "episode": Column(dtype=np.int32)}
            image_bytes = (slots + final_slots(spec, slots, n_envs)) * n_envs * frame_bytes(spec)
        else:
            columns |= {"obs": Column.for_observations(spec), "next_obs": Column.for_observations(spec)}
            image_bytes = 0
        what = what or f"A replay buffer with buffer_size={capacity:,}"
        require_memory(self.rows * row_bytes(columns) + image_bytes, what)
        if self.rows > _MOST_ROWS:
            raise UsageError(f"{what} is too long: it can hold {_MOST_ROWS:,} transitions.")
        what = f"Reading batch_size={batch_size:,} rows with n_step={n_step}"
        require_memory(batch_size * (n_step * row_bytes(columns) + 2 * math.prod(spec.shape)), what)
        self.table = Table(self.rows, columns)
        self.frames = FrameStore(spec, slots, n_envs) if lone_image else None
        self.cursor = variable(0, np.int32)
        self.size = variable(0, np.int32)
        self.random = random
        if priority_exponent is None:
            random.draw_ahead((batch_size,), whole=True)
        self.priorities = None if priority_exponent is None else SumTree(self.rows)
        self.max_priority = variable(1.0)
        self.added = added
        self.envs = Tensor(np.arange(n_envs), ms.int32)
        self.ahead = Tensor(np.arange(n_step)[None], ms.int32)
        self.rows_ahead = Tensor(np.arange(n_step)[None] * n_envs % self.rows, ms.int32)
        discounts = Derived(lambda gamma: float(gamma) ** np.arange(n_step + 1), gamma)
        set_hyperparameters(self, gamma=gamma, discounts=discounts, priority_exponent=priority_exponent)

    def add(self, transition: Fields) -> None:
        """Add one step [n_envs, ...] of every environment, as `EnvBatch.step` gives it."""
        check_fields(transition, self.added, self.n_envs, "The step that is stored")
        rows, cursor = self.cursor + self.envs, wrap(self.cursor + self.n_envs, self.rows)
        size = ops.minimum(self.size + self.n_envs, self.capacity)
        if self.frames is not None:
            transition["age"], transition["episode"] = self.frames.write(rows, transition)
        self.table.write(rows, transition)
        if self.priorities is not None:
            if self.rows > self.capacity:
                self.priorities.set(wrap(rows - self.capacity, self.rows), ops.zeros(rows.shape))
            self.priorities.set(rows, ops.broadcast_to(self.max_priority, rows.shape))
        ops.assign(self.cursor, cursor)
        ops.assign(self.size, size)

    def free_memory(self) -> None:
        """Become empty, and give the rows' memory back. Call it from Python."""
        free(self.table, self.frames, self.priorities)
        write(self.cursor, 0)
        write(self.size, 0)

    def rows_loaded(self) -> None:
        """Called from Python, after its state has been written."""

    def clip_stored_rewards(self) -> None:
        """For a fork that begins to clip rewards."""
        self.table.change("reward", np.sign)

    def sample(self) -> Fields:
        """A batch of obs, action, the extras, reward, discount, next_obs, weight and row.

        A target is reward + discount * value(next_obs). `weight` is for the loss: it undoes the priorities
        in full, so raise it to a power to undo them in part.
        """
        rows, weight = self.draw()
        batch = self.read(rows)
        if weight is not None:
            batch["weight"] = batch["weight"] * weight
        return batch

    def draw(self) -> tuple[Tensor, Tensor | None]:
        """The rows of a batch, and with priorities the weights that undo them."""
        if self.priorities is None:
            back = self.random.integers((self.batch_size,), self.size, self.capacity)
            return wrap(self.cursor - 1 - back, self.rows), None
        rows, priorities = self.priorities.sample(self.batch_size, self.random)
        return rows, ops.amin(priorities) / priorities

    def update_priorities(self, rows: Tensor, errors: Tensor) -> None:
        """Record the errors [B] that the learner had on `rows` [B]."""
        if self.priorities is not None:
            priorities = ops.pow(ops.abs(errors) + _LEAST_ERROR, self.priority_exponent)
            self.priorities.set(rows, priorities)
            ops.assign(self.max_priority, ops.maximum(self.max_priority, ops.amax(priorities)))

    def refresh_max_priority(self) -> None:
        """Give new rows the highest priority that a row has now, not the highest that one ever had."""
        if self.priorities is not None:
            ops.assign(self.max_priority, self.priorities.highest())

    def read(self, rows: Tensor) -> Fields:
        """The batch that `sample` gives when it draws the int32 `rows` [B]."""
        start = self.table.read(rows)
        if self.n_step == 1:
            last_rows = rows
            last = start
            reward = start["reward"]
            discount = self.gamma
        else:
            reward, length = self._n_step_return(rows)
            last_rows = wrap(rows + (length - 1) * self.n_envs, self.rows)
            last, discount = self.table.read(last_rows), ops.gather(self.discounts, length, 0)
        goes_on = 1.0 - last["terminated"]
        batch = {
            "row": rows,
            "reward": reward,
            "discount": discount * goes_on,
            "weight": ops.ones(rows.shape),
        }
        for name in ("action", *(field.name for field in self.added)):
            batch[name] = start[name]
        if self.frames is None:
            batch["obs"], batch["next_obs"] = start["obs"], last["next_obs"]
            return batch
        next_is_first = self.table.read(wrap(last_rows + self.n_envs, self.rows))["first"] > 0.0
        is_last = ops.logical_or(next_is_first, self._newer_steps(last_rows) == 0)
        batch["obs"] = self.frames.observations(rows, start["age"])
        batch["next_obs"] = self.frames.successors(last_rows, last["age"], last["episode"], is_last)
        lost = ops.logical_and(is_last, self.frames.final_is_lost(last_rows, last["episode"]))
        batch["weight"] = 1.0 - lost.astype(ms.float32) * goes_on
        return batch

    def _newer_steps(self, rows: Tensor) -> Tensor:
        """How many steps of the same environment were stored after each of `rows`."""
        return divide(wrap(self.cursor - 1 - rows, self.rows), self.n_envs, self.rows)[0]

    def _steps_ahead(self, rows: Tensor) -> Tensor:
        """How many of those a return may sum."""
        return self._newer_steps(rows)

    def _n_step_return(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The discounted reward [B] and number [B] of up to n steps, cut at the episode's or data's end."""
        window = self.table.read(wrap(rows.reshape(-1, 1) + self.rows_ahead, self.rows).reshape(-1))
        new_episode = ops.logical_and(window["first"].reshape(-1, self.n_step) > 0.0, self.ahead > 0)
        cut = ops.logical_or(new_episode, self.ahead > self._steps_ahead(rows).reshape(-1, 1))
        inside = (ops.cumsum(cut.astype(ms.float32), 1) == 0.0).astype(ms.float32)
        reward = (window["reward"].reshape(-1, self.n_step) * inside * self.discounts[: self.n_step]).sum(1)
        return reward, inside.sum(1).astype(ms.int32)
