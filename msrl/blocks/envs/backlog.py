"""Whole steps from a vector that spends a step on each reset. MindSpore is not imported here."""

from collections import deque

import numpy as np

Arrays = tuple[np.ndarray, ...]
_NEXT_OBS, _TERMINATED, _TRUNCATED = 0, 2, 3  # places in an outcome


class Backlog:
    """Takes the vector's steps with `push`, and gives steps that have a true transition in every row.

    An environment that resets falls a step behind the others, whose transitions wait here. A row follows one
    episode to its end, and then the oldest that no row has begun, from any environment. So nothing is
    dropped, and no transition waits for longer than about an episode.
    """

    def __init__(self, first_obs: np.ndarray) -> None:
        n = len(first_obs)
        self.obs = first_obs.copy()  # what to act on now, which is ahead of what `pop` has given
        self._time = 0  # steps pushed
        self._rings: list[np.ndarray] = []  # [length, n, ...] for each array of a step
        self._envs, self._times = np.arange(n), np.zeros(n, np.int64)  # where each row's next transition is
        self._resetting = np.zeros(n, np.bool_)
        self._episodes: deque[tuple[int, int]] = deque()  # not begun: the environment, and its reset's time

    def push(self, step: Arrays) -> None:
        """`step` is next_obs, reward, terminated, truncated, and any further arrays with a row for each."""
        oldest = min([self._times.min(), *(time for _, time in list(self._episodes)[:1])])
        if not self._rings:
            self._rings = [np.stack([array] * 2) for array in step]
        elif self._time - oldest >= len(self._rings[0]):
            self._rings = [np.concatenate([ring, ring]) for ring in self._rings]
        for ring, array in zip(self._rings, step, strict=True):
            ring[self._time % len(ring)] = array
        self._episodes.extend((env, self._time) for env in np.flatnonzero(self._resetting).tolist())
        self._resetting = step[_TERMINATED] | step[_TRUNCATED]
        self.obs, self._time = step[_NEXT_OBS].copy(), self._time + 1

    def _read(self, place: int) -> np.ndarray:
        ring = self._rings[place]
        return ring[self._times % len(ring), self._envs]

    def pop(self) -> tuple[Arrays, np.ndarray] | None:
        """The next step's arrays and the observations after it, or None if a row is not there yet."""
        if self._times.max() >= self._time:
            return None
        ended = np.flatnonzero(self._read(_TERMINATED) | self._read(_TRUNCATED))
        if len(ended) > len(self._episodes):
            return None
        step = tuple(map(self._read, range(len(self._rings))))
        for row in ended.tolist():
            self._envs[row], self._times[row] = self._episodes.popleft()
        following_obs = self._read(_NEXT_OBS)
        self._times += 1
        return step, following_obs
