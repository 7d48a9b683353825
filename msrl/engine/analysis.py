"""What is known about memory: whether accesses overlap, what a write covers, and how long a buffer lives.

Every pass and every target asks here, and none reasons about strides by itself. An answer that allows
something ("apart", "covers", "can share") is certain; in doubt it is no.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from msrl.engine import ir
from msrl.engine.ir import Buffer, Kernel, Loop, Program, Role, Shape, Statement, Store, View

_MOST_TRIED = 1 << 12  # points whose addresses are worked out one by one

# One access.


def reach(view: View, shape: Shape) -> tuple[int, int]:
    """The lowest and the highest address over `shape`, before any index is added."""
    moves = [(extent - 1) * stride for extent, stride in zip(shape, view.strides, strict=True)]
    return view.offset + sum(m for m in moves if m < 0), view.offset + sum(m for m in moves if m > 0)


def is_one_to_one(view: View, shape: Shape) -> bool:
    """Whether each point has an element of its own: every stride clears all that the smaller ones reach."""
    reached = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(view.strides, shape, strict=True) if n > 1):
        if stride <= reached:
            return False
        reached += stride * (extent - 1)
    return not view.indices


def is_known_to_differ(view: View, shape: Shape) -> bool:
    """Whether each point has an element of its own, by indices that are constants."""
    parts = list(ir.views(view))[1:]
    if math.prod(shape) > _MOST_TRIED or not all(x.buffer and x.buffer.role is Role.CONSTANT for x in parts):
        return False

    def addresses(of: View) -> np.ndarray:
        found = of.offset + np.tensordot(np.array(of.strides, np.int64), np.indices(shape), 1)
        for index, step in of.indices:
            assert index.buffer is not None
            found = found + step * index.buffer.source.ravel()[addresses(index)].astype(np.int64)
        return found

    return np.unique(addresses(view)).size == math.prod(shape)


def covers(view: View, shape: Shape) -> bool:
    """Whether the points touch every element of the buffer."""
    moving = tuple(extent if stride else 1 for extent, stride in zip(shape, view.strides, strict=True))
    return view.buffer is not None and math.prod(moving) == view.buffer.size and is_one_to_one(view, moving)


def may_repeat_along(view: View, axis: int) -> bool:
    """Whether two points that differ along `axis` alone may touch one element."""
    return view.strides[axis] == 0 or any(index.strides[axis] for index, _ in view.indices)


def keeps_apart(view: View, shape: Shape, axis: int, bounds: Mapping[Buffer | None, int]) -> bool:
    """Whether two points that differ along `axis` never touch one element, whatever their other coordinates.

    `bounds` has a number that the values of an index are below. Smaller strides must not add up to a step
    along `axis`, and larger ones must move in multiples of more than all of those reach.
    """
    others = [(abs(s), n) for k, (s, n) in enumerate(zip(view.strides, shape, strict=True)) if k != axis]
    for index, step in view.indices:
        if any(each for part in ir.views(index) for each in part.strides):
            if index.buffer not in bounds:
                return False
            others.append((abs(step), bounds[index.buffer]))
    stride = abs(view.strides[axis])
    below = sum(s * (n - 1) for s, n in others if s <= stride)
    period = math.gcd(*(s for s, n in others if s > stride and n > 1))
    return below < stride and (period == 0 or period > below + stride * (shape[axis] - 1))


# Two accesses.


def may_overlap(first: View, first_shape: Shape, second: View, second_shape: Shape) -> bool:
    """They do not if they keep to different ranges of addresses, or of columns in rows of some length."""
    if first.buffer is not second.buffer or first.indices or second.indices:
        return first.buffer is second.buffer
    (low, high), (other_low, other_high) = reach(first, first_shape), reach(second, second_shape)
    if high < other_low or other_high < low:
        return False
    for row in {abs(stride) for stride in first.strides + second.strides} - {0, 1}:
        (low, high), (other_low, other_high) = (
            reach(replace(view, strides=tuple(s if s % row else 0 for s in view.strides)), shape)
            for view, shape in ((first, first_shape), (second, second_shape))
        )
        if high - low < (other_low - low) % row < row - (other_high - other_low):
            return False
    return True


# The accesses of one loop.


def in_step(shape: Shape, stores: Sequence[Store], buffers: Iterable[Buffer]) -> bool:
    """Whether, in each of `buffers`, a point touches one element that no other point touches.

    The points can then run in any order, each with all of `stores`.
    """
    views: dict[Buffer | None, set[View]] = defaultdict(set)
    for view in ir.accesses(stores):
        views[view.buffer].add(view)
    return all(len(views[b]) <= 1 and all(is_one_to_one(v, shape) for v in views[b]) for b in buffers)


def can_share(statement: Statement, read: Buffer, written: Buffer) -> bool:
    """Whether a statement does the same if the buffer that it reads and the one that it writes are one.

    Each point must touch the same element in both, and be done reading it before its first write.
    """
    if not isinstance(statement, Kernel) or statement.routine:
        return False
    has_written = False
    for store in statement.stores:
        if store.target.buffer is read or (has_written and any(v.buffer is read for v in ir.loads(store))):
            return False
        if store.target.buffer is written:
            has_written = True
            if store.combine:
                return False
    merged = ir.rewrite_stores(
        statement.stores, lambda v: replace(v, buffer=written) if v.buffer is read else v
    )
    return in_step(statement.shape, merged, [written])


# The accesses of several threads.


def _distance_between_parts(view: View, shape: Shape, parts: int) -> int | None:
    """Memory is seen as periods of `parts` pieces. The length of a piece, if part p keeps to each p-th."""
    rows = shape[0] // parts
    step = view.strides[0] * rows
    if view.indices or step <= 0 or min(view.strides) < 0:
        return None
    period = step * parts
    extents = (rows, *shape[1:])
    moved = sum((n - 1) * stride for n, stride in zip(extents, view.strides, strict=True) if stride % period)
    return step if view.offset % period + moved < step else None


def parts_are_apart(kernels: Iterable[Kernel], buffers: set[Buffer], parts: int) -> bool:
    """Whether, with each kernel cut along its first axis, no element of `buffers` is touched by two parts."""
    distances: dict[Buffer, int | None] = {}
    for kernel in kernels:
        for view in ir.accesses(kernel.stores):
            if view.buffer in buffers and view.buffer.role is not Role.REGISTER:
                distance = _distance_between_parts(view, kernel.shape, parts)
                if distance is None or distances.setdefault(view.buffer, distance) != distance:
                    return False
    return True


def period(view: View, shape: Shape, axis: int) -> int | None:
    """The length after which memory repeats, if an address alone tells its coordinate along `axis`.

    Cut into equally many parts along their axes, two views of one period meet only in parts of one number.
    """
    stride = view.strides[axis]
    length = stride * shape[axis]
    if stride <= 0 or min(view.strides) < 0 or any(step % length for _, step in view.indices):
        return None
    others = (pair for k, pair in enumerate(zip(shape, view.strides, strict=True)) if k != axis)
    moved = sum((n - 1) * each for n, each in others if each % length)
    return length if view.offset % length + moved < stride else None


# The accesses of a program.


def conflicts(first: ir.Effects, second: ir.Effects) -> set[Buffer]:
    """The buffers that one of two writes and the other touches. Without any, the two can change places."""
    return first.written & (second.read | second.written) | second.written & first.read


def interfere(first: Statement, second: Statement, buffers: set[Buffer]) -> bool:
    """Whether one writes an element that the other touches. `buffers` are their `conflicts`."""
    if not (isinstance(first, Kernel) and isinstance(second, Kernel)):
        return bool(buffers)
    return any(
        may_overlap(store.target, writer.shape, view, other.shape)
        for writer, other in ((first, second), (second, first))
        for store in writer.stores
        if store.target.buffer in buffers
        for view in ir.accesses(other.stores)
    )


def index_bounds(program: Program) -> dict[Buffer | None, int]:
    """For each buffer of indices that is checked or constant, a number that they are all below."""
    bounds: dict[Buffer | None, int] = {}
    for step in (step for statement in ir.walk(program.body) for step in ir.steps(statement)):
        if isinstance(step, ir.Check):
            bounds[step.indices] = step.bound
        elif isinstance(step, Kernel):
            for index, _ in (pair for store in step.stores for pair in store.target.indices):
                if index.buffer and index.buffer.role is Role.CONSTANT:
                    bounds[index.buffer] = int(index.buffer.source.max()) + 1
    return bounds


class Timeline:
    """Numbers the statements in the order of the text, and records who reads and writes what."""

    def __init__(self, program: Program) -> None:
        self.statements = list(ir.walk(program.body))
        self.reads: dict[Buffer, list[int]] = defaultdict(list)
        self.writes: dict[Buffer, list[int]] = defaultdict(list)
        self._loops = []
        for time, statement in enumerate(self.statements):
            for times, buffers in zip((self.reads, self.writes), ir.effects(statement), strict=True):
                for buffer in buffers:
                    times[buffer].append(time)
            if isinstance(statement, Loop):
                self._loops.append((time, time + sum(1 for _ in ir.walk(statement.body))))

    def span(self, buffer: Buffer) -> tuple[int, float]:
        """From its first touch to its last, or to the end of a loop that comes back to read it again."""
        times = self.reads[buffer] + self.writes[buffer]
        first, last = min(times), max(times)
        return first, max([last, *(end + 0.5 for begin, end in self._loops if first < begin <= last <= end)])

    def is_made_at(self, buffer: Buffer, time: int) -> bool:
        """Whether it is a temporary that only the statement at `time` writes."""
        return buffer.role is Role.TEMPORARY and self.writes[buffer] == [time]

    def dies_at(self, buffer: Buffer, time: int) -> bool:
        """Whether it is a temporary that nothing needs after the statement at `time`."""
        return buffer.role is Role.TEMPORARY and self.span(buffer)[1] == time

    def writes_during(self, buffer: Buffer, other: Buffer) -> list[int]:
        """When `buffer` is written while `other` lives."""
        first, last = self.span(other)
        return [time for time in self.writes[buffer] if first < time <= last]
