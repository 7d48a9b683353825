"""Schedules, and the Commander that drives them from a run's saved counters."""

import math
from typing import Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.state import increase, set_hyperparameters, variable
from msrl.errors import UsageError, suggestion

MAX_STEPS = 2_000_000_000  # the counters are int32, which every device has


class Schedule(nn.Cell):
    """A value that goes from `start` to `end` while a counter goes from 0 to `duration`.

    A linear schedule then stays at `end`. An exponential one has 1% of the way left by then, and keeps
    closing in. Without an `end` the value is constant.
    """

    def __init__(
        self,
        start: float,
        end: float | None = None,
        duration: float = 1.0,
        shape: Literal["linear", "exponential"] = "linear",
        clock: Literal["steps", "updates"] = "steps",
    ) -> None:
        super().__init__()
        for given, known in ((shape, ("linear", "exponential")), (clock, ("steps", "updates"))):
            if given not in known:
                raise UsageError(f"A Schedule cannot be {given!r}. {suggestion(str(given), known)}")
        self.linear, self.by_steps = shape == "linear", clock == "steps"
        end = start if end is None else end
        duration = max(duration, 1.0)
        if self.linear:
            set_hyperparameters(self, end=end, slope=(start - end) / duration, duration=duration)
        else:
            set_hyperparameters(self, end=end, distance=start - end, rate=-math.log(100) / duration)

    def construct(self, steps: Tensor, updates: Tensor) -> Tensor:
        time = (steps if self.by_steps else updates).astype(ms.float32)
        if self.linear:
            return self.end + self.slope * ops.relu(self.duration - time)
        return self.end + self.distance * ops.exp(time * self.rate)


class Commander(nn.Cell):
    """Joins the collector's `steps` with the learner's `updates`, and gives the settings of the moment.

    The counters are Parameters, so a setting changes without recompiling and goes on after a resume.
    """

    def __init__(self, **schedules: Schedule) -> None:
        super().__init__()
        self.steps = variable(0, np.int32)
        self.updates = variable(0, np.int32)
        self.names = tuple(schedules)
        self.schedules = nn.CellList(list(schedules.values()))

    def count_steps(self, steps: int) -> None:
        increase(self.steps, steps)

    def count_update(self) -> None:
        increase(self.updates, 1)

    def construct(self) -> dict[str, Tensor]:
        return self.at(self.steps, self.updates)

    def at(self, steps: Tensor, updates: Tensor) -> dict[str, Tensor]:
        return {name: each(steps, updates) for name, each in zip(self.names, self.schedules, strict=True)}
