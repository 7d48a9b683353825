"""The rules of the IR, and a check that a Program keeps them.

- **In bounds.** Every address lies in its buffer. An index has passed a Check, is constant, or is a sort's.
- **Written before read.** On every path, an element of a temporary is written before it is read, and no
  other temporary takes its place in the arena in between.
- **No race in a kernel.** A point touches no element that another point writes, but to combine into it.
- **No race in a band or a chain.** A part touches no element that another part writes. In a loop that is cut,
  it has a condition of its own.
- **No race in a stage.** A chain touches no element that another chain writes.

It marks elements one by one, where the passes reason about strides. Of their analysis it shares only
`reach` and `covers`.
"""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from msrl.engine import analysis, ir
from msrl.engine.errors import BrokenProgram
from msrl.engine.ir import (
    Band,
    Buffer,
    Chain,
    Check,
    If,
    Kernel,
    Loop,
    Program,
    Repeat,
    Role,
    Shape,
    Stage,
    Statement,
    Store,
    View,
)

# For each temporary that holds anything: which elements (True for all), and a number that all are below.
_Known = dict[Buffer, tuple[np.ndarray | bool, int | None]]


class _Broken(Exception):
    pass


def is_requested() -> bool:
    return os.environ.get("MSRL_VERIFY", "") not in ("", "0")


def verify(program: Program, stage: str, arena: Mapping[Buffer, range] | None = None) -> None:
    """Raises BrokenProgram, naming `stage`. `arena` gives the bytes of each temporary, once it has them."""
    flow = _Flow(arena or {})
    try:
        flow.block(program.body, {})
    except _Broken as broken:
        place = list(ir.walk(program.body)).index(flow.current)
        raise BrokenProgram(
            f"After {stage}, statement {place} ({_title(flow.current)}) {broken}. "
            "This is a fault in msrl: please report it, and use the graph engine meanwhile."
        ) from None


def _title(statement: Statement) -> str:
    if isinstance(statement, Kernel):
        return f"a {statement.routine or 'kernel'} over {list(statement.shape)}"
    return type(statement).__name__


def _elements(marks: np.ndarray, view: View, shape: Shape) -> np.ndarray:
    """The entries of `marks` that a view without indices touches."""
    extents = [extent if stride else 1 for extent, stride in zip(shape, view.strides, strict=True)]
    return np.ndarray(
        extents, marks.dtype, marks, view.offset * marks.itemsize, [s * marks.itemsize for s in view.strides]
    )


def _spread(view: View, shape: Shape, known: _Known) -> tuple[View, Shape]:
    """A view over all that `view` may touch: each index becomes an axis, as long as its bound."""
    bounds = []
    for index, _ in view.indices:
        buffer = index.buffer
        if buffer is not None and buffer.role is Role.CONSTANT:
            values = _elements(buffer.source.reshape(-1), index, shape)
            bound = int(values.max()) + 1 if values.min() >= 0 else None
        else:
            bound = known[buffer][1] if buffer in known else None
        if bound is None:
            raise _Broken("uses an index that nothing has checked")
        bounds.append(bound)
    strides = view.strides + tuple(step for _, step in view.indices)
    return View(view.buffer, strides, view.offset), shape + tuple(bounds)


def _check_bounds(view: View, shape: Shape) -> None:
    assert view.buffer is not None
    low, high = analysis.reach(view, shape)
    if low < 0 or high >= view.buffer.size:
        raise _Broken(f"touches elements {low} to {high} of a buffer of {view.buffer.size}")


def _check_points(kernel: Kernel) -> None:
    for store in kernel.stores:
        target = store.target
        assert target.buffer is not None
        if target.buffer.role is Role.CONSTANT:
            raise _Broken("writes a constant")
        touches = [view for view in ir.accesses(kernel.stores) if view.buffer is target.buffer]
        if not kernel.shape or kernel.routine == "scan":
            continue
        if len(touches) == 1 and (store.combine or target.indices):
            continue
        if set(touches) != {target} or target.indices or not _has_no_repeats(target, kernel.shape):
            raise _Broken("has points that touch what another point writes")


def _has_no_repeats(view: View, shape: Shape) -> bool:
    if analysis.covers(view, shape) and 0 not in view.strides:  # spares marking a buffer of gigabytes
        return True
    marks = np.zeros(analysis.reach(view, shape)[1] + 1, bool)
    _elements(marks, view, shape)[...] = True
    return np.count_nonzero(marks) == np.prod(shape)


def _check_band(band: Band) -> None:
    if any(not k.shape or k.shape[0] % band.parts or k.routine in ("scan", "sort") for k in band.kernels):
        raise _Broken(f"has a kernel that cannot be cut in {band.parts}")
    _check_parts(Chain([ir.cut(kernel, [0], (band.parts,)) for kernel in band.kernels], (band.parts,)), {})


def _check_cut_loop(loop: Loop, known: _Known) -> None:
    condition, stage = ir.round_of(loop)
    (chain,) = stage.chains
    test = Kernel(chain.parts, [Store(View(Buffer(condition.dtype, 1, Role.REGISTER), (0,)), condition)])
    _check_parts(Chain([test, *chain.steps], chain.parts), known)


def _check_parts(chain: Chain, known: _Known) -> None:
    if not (parts := chain.parts):
        return
    known = known | {step.indices: (True, step.bound) for step in chain.steps if isinstance(step, Check)}
    kernels = [ir.cut(ir.indices_of(s), [0], parts) if isinstance(s, Check) else s for s in chain.steps]
    if any(kernel.shape[: len(parts)] != parts or kernel.routine == "sort" for kernel in kernels):
        raise _Broken(f"has a kernel that is not cut in {list(parts)}")
    written = {b for kernel in kernels for b in ir.effects(kernel).written if b.role is not Role.REGISTER}
    writers = {buffer: np.full(buffer.size, -1, np.int16) for buffer in written}

    def numbered(kernel: Kernel, view: View) -> tuple[np.ndarray, np.ndarray]:
        """Who writes the elements of a view, and which part touches each."""
        assert view.buffer is not None
        reached, shape = _spread(view, kernel.shape, known)
        numbers = np.arange(math.prod(parts)).reshape(parts + (1,) * (len(shape) - len(parts)))
        return _elements(writers[view.buffer], reached, shape), numbers

    for kernel in kernels:
        for target in (store.target for store in kernel.stores if store.target.buffer in writers):
            marks, numbers = numbered(kernel, target)
            marks[...] = numbers[tuple(map(slice, marks.shape))]
    for kernel in kernels:
        for view in set(ir.accesses(kernel.stores)):
            if view.buffer in writers:
                marks, numbers = numbered(kernel, view)
                if ((marks >= 0) & (marks != numbers)).any():
                    raise _Broken("has parts that touch what another part writes")


def _check_chains(stage: Stage) -> None:
    """A view with indices, and a Check, count as touching all of their buffers."""
    touches: dict[Buffer, list[tuple[int, bool, View, Shape]]] = defaultdict(list)
    for k, step in ((k, step) for k, chain in enumerate(stage.chains) for step in chain.steps):
        if isinstance(step, Check):
            touches[step.indices].append((k, True, View(step.indices, (1,)), (step.indices.size,)))
            continue
        targets = [store.target for store in step.stores]
        for view in set(ir.accesses(step.stores)):
            if buffer := view.buffer:
                place = (View(buffer, (1,)), (buffer.size,)) if view.indices else (view, step.shape)
                touches[buffer].append((k, view in targets, *place))
    for buffer, found in touches.items():
        writers = {k for k, writes, _, _ in found if writes}
        for writer in writers if len({k for k, *_ in found}) > 1 else ():
            marks = np.zeros(buffer.size, bool)
            for k, writes, view, shape in found:
                if k == writer and writes:
                    _elements(marks, view, shape)[...] = True
            if any(k != writer and _elements(marks, view, shape).any() for k, _, view, shape in found):
                raise _Broken("has chains that touch what another chain writes")


def _on_both(first: _Known | None, second: _Known | None) -> _Known | None:
    """What holds after either of two paths. None is a path that does not get here."""
    if first is None or second is None:
        return second if first is None else first
    both: _Known = {}
    for buffer, entry in first.items():
        if (other := second.get(buffer)) is not None:
            bound = entry[1] if entry[1] == other[1] else None
            both[buffer] = entry if entry is other else (entry[0] & other[0], bound)
    return both


class _Flow:
    """Follows every path of a program, with what is known of its temporaries."""

    current: Statement

    def __init__(self, arena: Mapping[Buffer, range]) -> None:
        self.arena = arena
        self.repeats: dict[Loop, _Known | None] = {}
        self.seen: set[Statement] = set()

    def block(self, statements: list[Statement], known: _Known) -> _Known | None:
        for statement in statements:
            self.current = statement
            after = self.statement(statement, known)
            if after is None:
                return None
            known = after
        return known

    def statement(self, s: Statement, known: _Known) -> _Known | None:
        match s:
            case Kernel() | Band() | Check() | Stage():
                self.compute(s, known)
            case If():
                self.read(s.condition, (1,) * len(s.condition.strides), known)
                return _on_both(self.block(s.then, dict(known)), self.block(s.otherwise, dict(known)))
            case Loop():
                if s.is_cut:
                    _check_cut_loop(s, known)
                self.repeats[s] = None
                after = self.block(s.body, dict(known))
                if self.arena:  # without one, a second round can only know more than the first
                    after = self.block(s.body, _on_both(known, self.repeats[s]) or {})
                del self.repeats[s]
                return after
            case Repeat():
                if s.loop not in self.repeats:
                    raise _Broken("stands outside its loop")
                self.repeats[s.loop] = _on_both(self.repeats[s.loop], known)
                return None
        return known

    def compute(self, statement: Statement, known: _Known) -> None:
        before = dict(known) if isinstance(statement, Stage) else {}
        for step in ir.steps(statement):
            if isinstance(step, Kernel):
                self.kernel(step, known)
            elif isinstance(step, Check):
                self.read(View(step.indices, (1,)), (step.indices.size,), known)
                known[step.indices] = True, step.bound
        if statement in self.seen:
            return
        self.seen.add(statement)
        for step in ir.steps(statement):
            if isinstance(step, Kernel):
                _check_points(step)
        if isinstance(statement, Band):
            _check_band(statement)
        if isinstance(statement, Stage):
            _check_chains(statement)
            for chain in statement.chains:
                _check_parts(chain, before)
        touched = set.union(*ir.effects(statement)) & self.arena.keys()
        if any(self.overlap(*pair) for pair in itertools.combinations(touched, 2)):
            raise _Broken("uses two temporaries that overlap in the arena")

    def kernel(self, kernel: Kernel, known: _Known) -> None:
        shape = kernel.shape
        if any(len(view.strides) != len(shape) for view in ir.accesses(kernel.stores)):
            raise _Broken("has a view with another number of axes")
        for store in kernel.stores:
            for view in ir.loads(store):
                is_running_total = kernel.routine == "scan" and view.buffer is store.target.buffer
                self.read(view, (*shape[:-1], 1) if is_running_total else shape, known)
            if store.combine and store.initial is None:
                self.read(store.target, shape, known)
            _check_bounds(*_spread(store.target, shape, known))
            is_order = kernel.routine == "sort" and store is kernel.stores[0]
            self.write(store.target, shape, shape[-1] if is_order else None, known)
        for buffer in ir.effects(kernel).written:
            if buffer.role is Role.REGISTER:
                del known[buffer]

    def read(self, view: View, shape: Shape, known: _Known) -> None:
        if view.buffer is None:
            return
        buffer, (view, shape) = view.buffer, _spread(view, shape, known)
        _check_bounds(view, shape)
        if buffer.role in (Role.TEMPORARY, Role.REGISTER):
            marks = known.get(buffer, (False, None))[0]
            if not (_elements(marks, view, shape).all() if isinstance(marks, np.ndarray) else marks):
                raise _Broken("reads a temporary that may not hold its value")

    def write(self, view: View, shape: Shape, bound: int | None, known: _Known) -> None:
        buffer = view.buffer
        if buffer is None or buffer.role not in (Role.TEMPORARY, Role.REGISTER):
            return
        if buffer in self.arena:
            for other in [
                b for b in known if b is not buffer and b in self.arena and self.overlap(b, buffer)
            ]:
                del known[other]
        marks = analysis.covers(view, shape) or known.get(buffer, (False, None))[0]
        if marks is not True and not view.indices:
            marks = np.zeros(buffer.size, bool) | marks
            _elements(marks, view, shape)[...] = True
        known[buffer] = marks, bound

    def overlap(self, first: Buffer, second: Buffer) -> bool:
        a, b = self.arena[first], self.arena[second]
        return max(a.start, b.start) < min(a.stop, b.stop)
