"""Whole steps from a vector that spends a step on each reset."""

from collections import deque

import numpy as np

Arrays = dict[str, np.ndarray]  # each with a row for each environment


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
        self._rings: list[Arrays] = []  # of the outcomes and of the choices, each [length, n, ...]
        self._envs, self._times = np.arange(n), np.zeros(n, np.int64)  # where each row's next transition is
        self._resetting = np.zeros(n, np.bool_)
        self._episodes: deque[tuple[int, int]] = deque()  # not begun: the environment, and its reset's time

    def push(self, outcome: Arrays, choice: Arrays) -> None:
        """Takes the fields of an Outcome, and those that the policy has filled."""
        oldest = min([self._times.min(), *(time for _, time in list(self._episodes)[:1])])
        if not self._rings:
            self._rings = [{name: np.stack([x, x]) for name, x in each.items()} for each in (outcome, choice)]
        elif self._time - oldest >= len(self._rings[0]["reward"]):
            self._rings = [{name: np.concatenate([x, x]) for name, x in each.items()} for each in self._rings]
        for rings, arrays in zip(self._rings, (outcome, choice), strict=True):
            for name, ring in rings.items():
                ring[self._time % len(ring)] = arrays[name]
        self._episodes.extend((env, self._time) for env in np.flatnonzero(self._resetting).tolist())
        self._resetting = outcome["terminated"] | outcome["truncated"]
        self.obs, self._time = outcome["next_obs"].copy(), self._time + 1

    def _read(self, ring: np.ndarray) -> np.ndarray:
        return ring[self._times % len(ring), self._envs]

    def pop(self) -> tuple[Arrays, Arrays] | None:
        """The next step's outcome and choice, or None if a row is not there yet."""
        if self._times.max() >= self._time:
            return None
        outcomes = self._rings[0]
        ended = np.flatnonzero(self._read(outcomes["terminated"]) | self._read(outcomes["truncated"]))
        if len(ended) > len(self._episodes):
            return None
        outcome, choice = ({name: self._read(ring) for name, ring in each.items()} for each in self._rings)
        for row in ended.tolist():
            self._envs[row], self._times[row] = self._episodes.popleft()
        outcome["following_obs"] = self._read(outcomes["next_obs"])
        self._times += 1
        return outcome, choice
