"""Whole steps from a vector that spends a step on each reset."""

from collections import deque
from collections.abc import Sequence

import numpy as np

Arrays = Sequence[np.ndarray]  # each with a row for each environment
_NEXT_OBS, _TERMINATED, _TRUNCATED = 0, 2, 3  # as in an Outcome


def _ended_rows(step: Arrays) -> list[int]:
    return (step[_TERMINATED] | step[_TRUNCATED]).nonzero()[0].tolist()


class Backlog:
    """Takes the vector's steps, and gives steps that have a true transition in every row.

    An environment that resets falls a step behind the others, whose transitions wait here. A row follows one
    episode to its end, and then the oldest that no row has begun, from any environment. So nothing is
    dropped, and no transition waits for longer than about an episode.

    A step is its next observations, rewards, terminations and truncations, and then any other arrays.
    """

    def __init__(self, n_envs: int) -> None:
        self._n = n_envs
        self._pushed = self._popped = 0
        # The next transition of a row is that of `_envs` at the time `_popped + _leads`.
        self._envs, self._leads = np.arange(n_envs), np.zeros(n_envs, np.int64)
        self._resetting: list[int] = []
        self._episodes: deque[tuple[int, int]] = deque()  # not begun: the environment, and its reset's time
        self._rings: list[np.ndarray] = []  # of each field, by time and environment
        self._flat: list[np.ndarray] = []  # views of them, with those two axes as one
        self._length = 0
        self._rows_moved()

    def _rows_moved(self) -> None:
        self._places = self._leads * self._n + self._envs
        self._least_lead, self._most_lead = int(self._leads.min()), int(self._leads.max())

    def _grow(self, step: Arrays) -> None:
        self._rings = [np.concatenate([x, x]) for x in self._rings or [x[None] for x in step]]
        self._flat = [ring.reshape(-1, *ring.shape[2:]) for ring in self._rings]
        self._length = len(self._rings[0])

    def push(self, step: Arrays) -> None:
        oldest = min(
            self._popped + self._least_lead, self._episodes[0][1] if self._episodes else self._pushed
        )
        if self._pushed - oldest >= self._length:
            self._grow(step)
        time = self._pushed % self._length
        for ring, array in zip(self._rings, step, strict=True):
            ring[time] = array
        if self._resetting:
            self._episodes.extend((env, self._pushed) for env in self._resetting)
        self._resetting = _ended_rows(step)
        self._pushed += 1

    def pop(self) -> tuple[Arrays, np.ndarray] | None:
        """The next step and the observations that follow it, or None if a row is not there yet."""
        if self._popped + self._most_lead >= self._pushed:
            return None
        places = (self._places + self._popped * self._n) % (self._length * self._n)
        step = [field.take(places, 0) for field in self._flat]
        following_obs = step[_NEXT_OBS]
        if ended := _ended_rows(step):
            if len(ended) > len(self._episodes):
                return None
            following_obs = following_obs.copy()
            for row in ended:
                env, time = self._episodes.popleft()
                self._envs[row], self._leads[row] = env, time - self._popped
                following_obs[row] = self._rings[_NEXT_OBS][time % self._length, env]
            self._rows_moved()
        self._popped += 1
        return step, following_obs
