"""The ways to cut a chain of steps into parts, so that each part needs only what it has written itself.

Cut along the batch, a block takes its rows through layer after layer. Cut in tiles, it adds the bias to the
tile of a product that it has just computed. Neither waits for another block.
"""

import itertools
import math
from dataclasses import dataclass

from msrl.engine import analysis, ir
from msrl.engine.cuda import costs, spreading
from msrl.engine.cuda.costs import Step
from msrl.engine.cuda.spreading import MOST_JOBS, Bounds
from msrl.engine.ir import Buffer, Check, Kernel, Role, Shape

_MOST_PARTS = 4 * MOST_JOBS
_MOST_CUTS = 6  # that a growing chain keeps open


@dataclass(frozen=True)
class Cut:
    """A grid of parts with one or two sides, or with none for one block. How many parts is still open."""

    axes: dict[Step, Shape]  # of each step, one for each side
    periods: dict[Buffer, Shape | None]  # likewise; None where parts touch the same elements
    written: set[Buffer]
    work: dict[Shape, float]  # for each number of parts that divides all steps
    has_check: bool

    def time(self, parts: Shape) -> float:
        return len(self.axes) * costs.STEP + self.work[parts] * costs.crowding(math.prod(parts))

    @property
    def best_parts(self) -> Shape:
        """Fewer parts win a near tie, and leave blocks to other chains."""
        return min(self.work, key=lambda parts: self.time(parts) + costs.JOB * math.prod(parts))

    @property
    def best_time(self) -> float:
        return self.time(self.best_parts)

    def joined(self, other: "Cut") -> "Cut | None":
        work = {parts: time + other.work[parts] for parts, time in self.work.items() if parts in other.work}
        if not work:
            return None
        written, has_check = self.written | other.written, self.has_check or other.has_check
        periods = self.periods | other.periods
        for buffer in self.periods.keys() & other.periods.keys():
            if self.periods[buffer] != other.periods[buffer]:
                periods[buffer] = None
            if periods[buffer] is None and buffer in written:
                return None
        # One part would write its share of a Parameter, though another has found a bad index.
        if has_check and () not in work and any(buffer.role is Role.STATE for buffer in written):
            return None
        return Cut(self.axes | other.axes, periods, written, work, has_check)


def joined(first: list[Cut], second: list[Cut]) -> list[Cut]:
    """The ways to cut two chains as one, the fastest first."""
    both = (a.joined(b) for a in first for b in second)
    return sorted(filter(None, both), key=lambda cut: cut.best_time)[:_MOST_CUTS]


def cuts_of(step: Step, bounds: Bounds) -> list[Cut]:
    kernel = costs.as_kernel(step)
    whole = [()] if spreading.is_small(kernel, bounds) else []
    is_free = kernel.routine != "sort"
    axes = [
        k for k, n in enumerate(kernel.shape[: -1 if kernel.routine == "scan" else None]) if n > 1 and is_free
    ]
    choices = [*whole, *itertools.permutations(axes, 1), *itertools.permutations(axes, 2)]
    return [cut for choice in choices if (cut := _cut_along(step, kernel, choice))]


def _cut_along(step: Step, kernel: Kernel, axes: Shape) -> Cut | None:
    periods: dict[Buffer, Shape | None] = {}
    for view in set(ir.accesses(kernel.stores)):
        if view.buffer and view.buffer.role is not Role.REGISTER:
            found = tuple(analysis.period(view, kernel.shape, axis) or 0 for axis in axes)
            periods[view.buffer] = found if all(found) and periods.get(view.buffer, found) == found else None
    written = ir.effects(kernel).written & periods.keys()
    if any(periods[buffer] is None for buffer in written):
        return None
    work = {}
    for parts in itertools.product(*(_divisors(kernel.shape[axis]) for axis in axes)):
        if math.prod(parts) <= _MOST_PARTS:
            counts = dict(zip(axes, parts, strict=True))
            work[parts] = costs.work(kernel, tuple(n // counts.get(k, 1) for k, n in enumerate(kernel.shape)))
    return Cut({step: axes}, periods, written, work, isinstance(step, Check)) if work else None


def _divisors(extent: int) -> list[int]:
    return [count for count in range(2, min(extent, _MOST_PARTS) + 1) if extent % count == 0]
