"""Moving a replay buffer's transitions into one of another size, or for another number of environments."""

from collections.abc import Mapping

import numpy as np

from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.state import named_state, write, write_rows


def refill(buffer: ReplayBuffer, old: Mapping[str, np.ndarray], old_envs: int, old_exponent: float) -> None:
    """Give an empty `buffer` the newest transitions that fit. `old` is the other's state, by key."""
    _Transfer(buffer, old, old_envs).run(old_exponent)


class _Transfer:
    def __init__(self, buffer: ReplayBuffer, old: Mapping[str, np.ndarray], old_envs: int) -> None:
        self.buffer, self.old, self.old_envs, self.state = buffer, old, old_envs, named_state(buffer)
        self.floats = old["table.floats"]
        self.old_rows, self.old_cursor = len(self.floats), int(old["cursor"])
        self.history = (buffer.rows - buffer.capacity) // buffer.n_envs  # earlier steps that a stack needs

    def column(self, name: str) -> int:
        return self.buffer.table.place(name)

    def is_first(self, rows: np.ndarray) -> np.ndarray:
        return self.floats[rows % self.old_rows, self.column("first")] > 0

    def chosen_rows(self) -> np.ndarray:
        """The old row [steps, n_envs] for each new one that can be drawn."""
        n_envs, old_envs = self.buffer.n_envs, self.old_envs
        steps = min(int(self.old["size"]) // old_envs, -(-self.buffer.capacity // old_envs))
        rows = (self.old_cursor + np.arange(-steps * old_envs, 0).reshape(steps, old_envs)) % self.old_rows
        if n_envs == old_envs:
            return rows
        # One environment's steps after another's, cut into equal lengths.
        streams = list(rows.T)
        if self.history:  # at a joint there is no room for a stack's earlier frames, so an episode must begin
            streams[1:] = [each[self.is_first(each).cumsum() > 0] for each in streams[1:]]
        chain = np.concatenate(streams)
        length = min(len(chain), self.buffer.capacity) // n_envs
        return chain[len(chain) - length * n_envs :].reshape(n_envs, length).T

    def run(self, old_exponent: float) -> None:
        drawn = self.chosen_rows()
        if not drawn.size:
            return
        earlier = drawn[0] - np.arange(self.history, 0, -1)[:, None] * self.old_envs
        rows = np.concatenate([earlier % self.old_rows, drawn])
        floats = self.floats[rows]
        joints = (rows[:-1] + self.old_envs) % self.old_rows != rows[1:]
        joints |= self.is_newest(rows[:-1])
        floats[1:, :, self.column("first")][joints] = 1
        if self.buffer.frames is not None:
            self.number_episodes(rows, floats)
        for key, parameter in self.state.items():
            if key == "table.floats":
                write_rows(parameter, floats.reshape(rows.size, -1), np.arange(rows.size))
            elif key.startswith("table.") or key == "frames.frames":
                write_rows(parameter, self.old[key], rows.ravel())
        write(self.buffer.cursor, rows.size % self.buffer.rows)
        write(self.buffer.size, drawn.size)
        if self.buffer.priorities is not None:
            self.set_priorities(drawn.ravel(), earlier.size, old_exponent)

    def is_newest(self, rows: np.ndarray) -> np.ndarray:
        return (self.old_cursor - 1 - rows) % self.old_rows < self.old_envs

    def number_episodes(self, rows: np.ndarray, floats: np.ndarray) -> None:
        """Give each piece of an episode a number, and under that the frame that follows its last row."""
        store, old_finals, place = self.buffer.frames, self.old["frames.finals"], self.column("episode")
        assert store is not None
        old_slots, n_envs = len(old_finals) // self.old_envs, self.buffer.n_envs
        finals, newest = np.zeros(store.finals.shape, np.uint8), np.zeros(n_envs)
        for env in range(n_envs):
            begins = floats[:, env, self.column("first")] > 0
            begins[: self.history + 1] = False
            last = rows[np.append(begins[1:], True), env]
            old_number, old_env = self.floats[last, place].astype(int), last % self.old_envs
            had_final = self.is_first(last + self.old_envs) | self.is_newest(last)
            is_lost = had_final & (self.old["frames.episode"][old_env] - old_number >= old_slots)
            # Number 0 is so far behind the others that its frame counts as lost here too.
            numbers = np.where(is_lost, 0, store.final_slots + np.cumsum(~is_lost))
            for piece in np.flatnonzero(~is_lost)[-store.final_slots :]:
                finals[numbers[piece] % store.final_slots * n_envs + env] = (
                    old_finals[old_number[piece] % old_slots * self.old_envs + old_env[piece]]
                    if had_final[piece]
                    else self.old["frames.frames"][(last[piece] + self.old_envs) % self.old_rows]
                )
            floats[:, env, place], newest[env] = (
                numbers[np.cumsum(begins)],
                max(numbers.max(), store.final_slots),
            )
        write(store.finals, finals)
        write(store.episode, newest)
        write(store.age, floats[-1, :, self.column("age")])

    def set_priorities(self, drawn: np.ndarray, start: int, old_exponent: float) -> None:
        """Without old ones, all are equal."""
        leaves, highest = self.old.get("priorities.levels.0.weights"), 1.0
        totals = np.ones(len(drawn))
        if leaves is not None and old_exponent:
            power = float(self.buffer.priority_exponent.asnumpy()) / old_exponent
            totals, highest = leaves.ravel()[drawn] ** power, float(self.old["max_priority"]) ** power
        write(self.buffer.max_priority, highest)
        totals = np.pad(totals, (start, 0))
        for level in self.buffer.priorities.levels:  # type: ignore[union-attr]
            weights = np.pad(totals, (0, level.weights.size - len(totals))).reshape(level.weights.shape)
            write(level.weights, weights)
            totals = weights.sum(1)
