"""A setting's schedule, as users write it. MindSpore is not imported here.

learning_rate: {cosine: [1e-3, 1e-5]}        over total_steps
ent_coef: {linear: [0.02, 0], steps: 5000}   over that many steps, and then constant; a `start` delays it
gamma: [[0, 0.9], [50_000, 0.99]]            straight lines between points of (step, value)
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msrl.blocks.numbers import count, real

_SHAPES: dict[str, Callable[[float, float, float], float]] = {  # of the start, the end and the share done
    "linear": lambda start, end, done: start + (end - start) * done,
    "cosine": lambda start, end, done: end + (start - end) * (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda start, end, done: start * (end / start) ** done,
}
_STAIRS = 100  # between two points
_FORMS = "should be a number, or a schedule such as {cosine: [1e-3, 1e-5]} or [[0, 1e-3], [50000, 1e-4]]"


@dataclass(frozen=True)
class SettingSchedule:
    """It takes `values[k]` at `steps[k]`, where None stands for total_steps.

    Between two points it moves in stairs, which lie at fixed steps. So a value depends on the step alone, and
    not on where training has paused.
    """

    shape: str  # one of _SHAPES, or "points"
    steps: tuple[int | None, ...]
    values: tuple[float, ...]

    @classmethod
    def read(cls, written: Any) -> "SettingSchedule":
        """Raises ValueError with what is wrong."""
        if isinstance(written, Mapping):
            return cls._of_shape({str(key).lower(): value for key, value in written.items()})
        if not written or not all(map(_is_pair, written)):
            raise ValueError(_FORMS)
        steps = [_step(step) for step, _ in written]
        if any(a >= b for a, b in itertools.pairwise(steps)):
            raise ValueError("should have points [step, value] whose steps rise")
        return cls("points", tuple(steps), tuple(real(value) for _, value in written))

    @classmethod
    def _of_shape(cls, written: dict[str, Any]) -> "SettingSchedule":
        duration, first = written.pop("steps", None), _step(written.pop("start", 0))
        shape, ends = next(iter(written.items()), ("", ()))
        if len(written) != 1 or shape not in _SHAPES or not _is_pair(ends):
            raise ValueError(f"{_FORMS} (the shapes are {', '.join(_SHAPES)})")
        start, end = map(real, ends)
        if shape == "exponential" and min(start, end) <= 0:
            raise ValueError("should have both ends above 0, to be exponential")
        if duration is not None and _step(duration) < 1:
            raise ValueError("should have steps of at least 1")
        return cls(shape, (first, duration and first + _step(duration)), (start, end))

    def written(self) -> Any:
        """What `read` takes, in plain lists and dicts."""
        if self.shape == "points":
            return [list(point) for point in zip(self.steps, self.values, strict=True)]
        first, last = self.steps
        span = {"start": first, "steps": last and last - (first or 0)}
        return {self.shape: list(self.values)} | {key: value for key, value in span.items() if value}

    def at(self, step: int, total_steps: int) -> tuple[float, float]:
        """The value, and the step until which it holds."""
        steps = [max(total_steps, self.steps[0] or 0) if each is None else each for each in self.steps]
        after = bisect.bisect_right(steps, step)
        if after == len(steps):
            return self.values[-1], math.inf
        if after == 0 or self.values[after - 1] == self.values[after]:
            return self.values[after], steps[after]
        first, last = steps[after - 1 : after + 1]
        stair = math.ceil((last - first) / _STAIRS)
        stair_begins = step - (step - first) % stair
        curve = _SHAPES.get(self.shape, _SHAPES["linear"])
        value = curve(self.values[after - 1], self.values[after], (stair_begins - first) / (last - first))
        return value, min(stair_begins + stair, last)


def _step(written: Any) -> int:
    with contextlib.suppress(ValueError):
        if count(written) >= 0:
            return count(written)
    raise ValueError(f"should count steps in whole numbers from 0, unlike {written!r:.40}")


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2
