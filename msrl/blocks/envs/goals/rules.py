"""What real steps show of the way that `step` uses the `compute_` methods. MindSpore is not imported here.

A row of `steps` tells one step from another, since batches draw the same one many times.
"""

import numpy as np

from msrl.errors import UsageError

_ENOUGH = 5  # different steps, which chance would hardly make agree
_MOST_TURNS = 8


class UnreplayableError(UsageError):
    """What an environment would have given under another goal cannot be told."""


def _note(seen: set[bytes], steps: np.ndarray) -> bool:
    """Whether `seen` has enough different steps, with these."""
    if len(seen) < _ENOUGH:
        seen.update(step.tobytes() for step in steps)
    return len(seen) >= _ENOUGH


class RewardScale:
    """Notices a `step` that multiplies the goal's reward, or adds a bonus to it for a success."""

    def __init__(self, name: str) -> None:
        self.name, self.on_line, self.overlap = name, True, False
        self.ends = np.zeros((2, 0))  # of the line: computed rewards, and real ones
        self.ranges = np.array([[np.inf, -np.inf]] * 2)  # of the other part of rewards: in misses, and hits
        self.seen: list[set[bytes]] = [set(), set(), set()]  # misses, hits, and all

    def update(
        self, steps: np.ndarray, computed: np.ndarray, real: np.ndarray, hit: np.ndarray, expected: float
    ) -> float:
        """The slope of the line that all rewards so far lie on, if there is one. Otherwise `expected`."""
        if self.on_line:
            x, y = points = np.hstack([self.ends, [computed, real]])
            (x0, x1), (y0, y1) = self.ends = points[:, [x.argmin(), x.argmax()]]
            tolerance = 1e-5 * max(abs(y0), abs(y1))
            slope = (y1 - y0) / (x1 - x0) if x1 - x0 > 1e-3 * max(abs(x0), abs(x1)) else expected
            self.on_line = bool(np.abs(y - y0 - slope * (x - x0)).max() <= tolerance)
            is_other = slope * expected > 0 and abs(slope - expected) > 1e-3 * abs(expected)
            if _note(self.seen[2], steps) and self.on_line and is_other:
                return float(slope)
        if not self.overlap:
            self._compare_hits_with_misses(steps, real - expected * computed, hit, 1e-4 * np.abs(real).max())
        return expected

    def _compare_hits_with_misses(
        self, steps: np.ndarray, other: np.ndarray, hit: np.ndarray, tolerance: float
    ) -> None:
        enough = True
        for span, seen, rows in zip(self.ranges, self.seen, (~hit, hit), strict=False):
            span[:] = other[rows].min(initial=span[0]), other[rows].max(initial=span[1])
            enough &= _note(seen, steps[rows])
        self.overlap = bool(self.ranges[:, 0].max() <= self.ranges[:, 1].min() + tolerance)
        if enough and not self.overlap and not self.on_line:
            miss, success = (f"{low:g} to {high:g}" for low, high in self.ranges)
            raise UnreplayableError(
                f"her cannot replay {self.name}: its rewards exceed compute_reward by {success} at the goal, "
                f"and by {miss} elsewhere. Move all that depends on the goal into compute_reward, such as a "
                "bonus for success, or a factor."
            )


class Endings:
    """Whether a goal ends an episode: as compute_terminated says, unless real steps show otherwise.

    `closeness` is a step's reward for its goal, less that of a goal that is reached.
    """

    def __init__(self, has_method: bool) -> None:
        self.has_method = has_method
        self.heeded = self.ignored = (
            False  # whether `step` has ended, and gone on, where the method said to end
        )
        self.closest_going_on = -np.inf
        self.closer: dict[bytes, float] = {}  # the steps beyond that, which all ended without the method

    def update(self, steps: np.ndarray, said: np.ndarray, closeness: np.ndarray, ended: np.ndarray) -> None:
        if not self.heeded:
            self.heeded, self.ignored = (said & ended).any(), self.ignored or (said & ~ended).any()
        self.closest_going_on = closeness[~ended].max(initial=self.closest_going_on)
        rows = (ended & ~said & (closeness > self.closest_going_on)).nonzero()[0]
        if len(rows) or self.closer:
            found = self.closer | {steps[row].tobytes(): closeness[row] for row in rows}
            kept = [item for item in found.items() if item[1] > self.closest_going_on]
            self.closer = dict(sorted(kept, key=lambda item: item[1])[:_ENOUGH])

    def __call__(self, said: np.ndarray, closeness: np.ndarray) -> np.ndarray:
        ends = said & (self.heeded or not self.ignored)
        least = min(self.closer.values(), default=-np.inf)
        is_known = len(self.closer) == _ENOUGH or (least >= 0 and not self.has_method)
        return ends | (closeness >= least) if is_known else ends


class Wavering:
    """Notices a hit's lead over a miss that goes up and down. A curriculum would move it one way."""

    def __init__(self) -> None:
        self.last: float | None = None
        self.direction, self.turns = 0.0, 0

    def update(self, hit: float, miss: float) -> bool:
        value, tolerance = hit - miss, 1e-4 * (abs(hit) + abs(miss))
        if self.last is None:
            self.last = value
        elif abs(value - self.last) > tolerance:
            direction = np.sign(value - self.last)
            self.turns += direction == -self.direction
            self.last, self.direction = value, direction
        return self.turns > _MOST_TURNS
