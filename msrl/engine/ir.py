"""The engine's intermediate representation: loop nests over strided memory, inside structured control.

Nearly every operator is a Kernel: for each point of an index space, `target[address] ⊕= expression`.
An address is linear in the point, plus at most some values read from index tensors. Maps, reductions,
broadcasts, transposes, slices, concatenation, gathers and scatters differ only in those strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Role(Enum):
    TEMPORARY = auto()  # in the arena, where its place is reused once it is dead
    REGISTER = auto()  # a temporary that never leaves one kernel, and so needs no memory
    STATE = auto()  # a Parameter's own memory; `source` is the Parameter
    CONSTANT = auto()  # `source` is its data
    SHARED = auto()  # Python reads or writes it: arguments, results, and both sides of a host call


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    size: int
    role: Role = Role.TEMPORARY
    source: Any = None

    @property
    def stored_as(self) -> np.dtype:
        """Booleans of our own are as wide as a float, so that they share its vector lanes."""
        return np.dtype("int32") if self.dtype == bool and self.role is Role.TEMPORARY else self.dtype


@dataclass(frozen=True)
class View:
    """The element at offset + Σ point[k] * strides[k] + Σ index[point] * step, for (index, step) in indices.

    Without a buffer it is that address itself, as an int32: an iota.
    """

    buffer: Buffer | None
    strides: Shape
    offset: int = 0
    indices: tuple[tuple[View, int], ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("int32") if self.buffer is None else self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Literal:
    value: bool | int | float
    dtype: np.dtype

    def __eq__(self, other: object) -> bool:
        """By their text, since 0.0 == -0.0."""
        return isinstance(other, Literal) and (repr(self.value), self.dtype) == (
            repr(other.value),
            other.dtype,
        )

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Apply:
    """A scalar function, by a name that every renderer knows. "cast" converts to `dtype`."""

    function: str
    arguments: tuple[Expr, ...]
    dtype: np.dtype


Expr = View | Literal | Apply


@dataclass(frozen=True)
class Store:
    """target = value, or target = combine(target, value), starting from `initial` if that is given."""

    target: View
    value: Expr
    combine: str | None = None
    initial: Literal | None = None


@dataclass(eq=False)
class Kernel:
    """Its stores, in order, at each point of `shape`. The points are independent unless `routine` is "scan".

    A shape ends in the axes that its routine works on:

    - "scan" (n): a store may read what the point before it, along n, has written
    - "sort" (n): the first target gets the stable order of the int32 value; the second is scratch

    Any other routine is a target's own name for a faster way to do just what the stores say.
    """

    shape: Shape
    stores: list[Store]
    routine: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Band:
    """Kernels cut into `parts` along their first axes, where no part touches what another writes."""

    parts: int
    kernels: list[Kernel]


@dataclass(eq=False)
class Check:
    """Stop with an error unless every element of `indices` is from 0 up to, but without, `bound`."""

    indices: Buffer
    bound: int
    operator: str


@dataclass(eq=False)
class Chain:
    """Steps in order, cut into a grid of `parts`, where no part touches what another writes.

    Each kernel's shape begins with `parts`. A Check's indices are dealt out in equal runs.
    """

    steps: list[Kernel | Check]
    parts: Shape = ()


@dataclass(eq=False)
class Stage:
    """Chains that can run side by side, since none touches what another writes."""

    chains: list[Chain]
    on_grid: bool = True  # or else a card's first block runs them by itself, and none is cut


@dataclass(eq=False)
class HostCall:
    function: Callable[..., Any]
    inputs: list[Port]
    outputs: list[Port]


@dataclass(eq=False)
class If:
    condition: View
    then: list[Statement]
    otherwise: list[Statement]


@dataclass(eq=False)
class Loop:
    """Runs its body, again for each Repeat of it, and ends when the body reaches its end.

    If it `is_cut`, the body is an If around one Stage of one Chain, and the Repeat. The condition has an
    element for each part of that Chain, and a part goes through its rounds without waiting for the others.
    """

    body: list[Statement] = field(default_factory=list)
    is_cut: bool = False


@dataclass(eq=False)
class Repeat:
    loop: Loop


Statement = Kernel | Band | Check | Stage | HostCall | If | Loop | Repeat


@dataclass(frozen=True)
class Port:
    """A row-major tensor in a SHARED buffer."""

    buffer: Buffer
    shape: Shape


@dataclass
class Program:
    arguments: list[Port]
    body: list[Statement]
    result: Any  # Ports and constants, in nested tuples


def views(expr: Expr) -> Iterator[View]:
    """Every View in `expr`, those of indices included."""
    if isinstance(expr, Apply):
        for argument in expr.arguments:
            yield from views(argument)
    elif isinstance(expr, View):
        yield expr
        for index, _ in expr.indices:
            yield from views(index)


def rewrite(expr: Any, change: Callable[[View], View]) -> Any:
    """`expr` with `change` applied to every View."""
    if isinstance(expr, Apply):
        return Apply(expr.function, tuple(rewrite(a, change) for a in expr.arguments), expr.dtype)
    if isinstance(expr, View):
        if expr.indices:
            expr = replace(
                expr, indices=tuple((rewrite(index, change), step) for index, step in expr.indices)
            )
        return change(expr)
    return expr


def rewrite_stores(stores: list[Store], change: Callable[[View], View]) -> list[Store]:
    return [Store(rewrite(s.target, change), rewrite(s.value, change), s.combine, s.initial) for s in stores]


def cut(kernel: Kernel, axes: Sequence[int], parts: Shape) -> Kernel:
    """The same kernel with each of `axes` in so many equal parts, which new first axes count."""
    shape = list(kernel.shape)
    for axis, count in zip(axes, parts, strict=True):
        shape[axis] //= count

    def with_parts(view: View) -> View:
        return replace(view, strides=(*(view.strides[axis] * shape[axis] for axis in axes), *view.strides))

    return Kernel((*parts, *shape), rewrite_stores(kernel.stores, with_parts), kernel.routine)


def indices_of(check: Check) -> Kernel:
    """A kernel that touches what a Check does."""
    view = View(check.indices, (1,))
    return Kernel((check.indices.size,), [Store(view, view)])


def loads(store: Store) -> Iterator[View]:
    """The Views that a store reads to find its value and its address."""
    yield from views(store.value)
    for index, _ in store.target.indices:
        yield from views(index)


def accesses(stores: Sequence[Store]) -> Iterator[View]:
    for store in stores:
        yield from loads(store)
        yield store.target


def count_operations(expr: Expr) -> int:
    return 1 + sum(map(count_operations, expr.arguments)) if isinstance(expr, Apply) else 0


def steps(statement: Statement) -> Sequence[Statement]:
    """What a Band or a Stage is made of, and otherwise the statement itself."""
    if isinstance(statement, Stage):
        return [step for chain in statement.chains for step in chain.steps]
    return statement.kernels if isinstance(statement, Band) else [statement]


def blocks(statement: Statement) -> list[list[Statement]]:
    """The blocks directly inside a statement."""
    if isinstance(statement, If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, Loop) else []


def walk(block: list[Statement]) -> Iterator[Statement]:
    """Every statement, in the order of the text."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from walk(inner)


def all_blocks(block: list[Statement]) -> list[list[Statement]]:
    return [block, *(inner for statement in walk(block) for inner in blocks(statement))]


class Effects(NamedTuple):
    read: set[Buffer]
    written: set[Buffer]


def effects(statement: Statement) -> Effects:
    """The buffers that a statement reads and writes itself, without the blocks inside it."""
    read: set[Any] = set()
    written: set[Any] = set()
    if isinstance(statement, Kernel):
        read = {view.buffer for store in statement.stores for view in loads(store)}
        written = {store.target.buffer for store in statement.stores}
    elif isinstance(statement, Band | Stage):
        for each in map(effects, steps(statement)):
            read |= each.read
            written |= each.written
    elif isinstance(statement, Check):
        read = written = {statement.indices}  # as if written, so that no user of the indices moves before it
    elif isinstance(statement, HostCall):
        read, written = {p.buffer for p in statement.inputs}, {p.buffer for p in statement.outputs}
    elif isinstance(statement, If):
        read = {statement.condition.buffer}
    return Effects(read - {None}, written)


def round_of(loop: Loop) -> tuple[View, Stage]:
    """The condition and the Stage of a loop that is cut."""
    match loop.body:
        case [If(condition, [Stage([_]) as stage, Repeat()], [])]:
            return condition, stage
    raise ValueError("This loop is not cut.")


def ports(result: Any) -> Iterator[Port]:
    """The Ports in a program's result."""
    if isinstance(result, Port):
        yield result
    elif isinstance(result, tuple):
        for item in result:
            yield from ports(item)
