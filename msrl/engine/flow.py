"""Carries the values of lowering through branches and loops, where they must live in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msrl.engine.array import BOOL, INT32, Array, Builder, apply
from msrl.engine.errors import NativeUnavailable
from msrl.engine.ir import Buffer, If, Statement
from msrl.engine.mindir import Graph, Node
from msrl.engine.operators.table import Number, Reference


@dataclass(frozen=True)
class Closure:
    graph: Graph
    bound: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Choice:
    """One of two closures, by a condition that is known only at run time."""

    condition: Array
    then: Any
    otherwise: Any


@dataclass(frozen=True, eq=False)
class Chosen:
    """One of several Parameters: the one whose place in `options` a branch has stored in `place`."""

    place: Array
    options: tuple[Reference, ...]


class NoReturn:
    """The result of a path that ends in a Repeat."""


NO_RETURN = NoReturn()


class Flow:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        # Reads of Parameters that no monad has placed among the writes, each with its node if it has one.
        self.unordered: list[tuple[Buffer, Node | None]] = []

    def branch(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """An If around what the two functions emit. Returns the value of the one that runs."""
        statement = If(condition.view, [], [])
        self.builder.block.append(statement)
        outcomes = []
        for block, emit in ((statement.then, then), (statement.otherwise, otherwise)):
            with self.builder.inside(block):
                outcomes.append(emit())
        return self._join(statement, *outcomes)

    def _join(self, statement: If, first: Any, second: Any) -> Any:
        """The value after an If. Where the branches differ, each stores its own into one new buffer."""
        if first is NO_RETURN or second is NO_RETURN:
            return second if first is NO_RETURN else first
        if isinstance(first, tuple):
            return tuple(self._join(statement, *pair) for pair in zip(first, second, strict=True))
        if first is second or (not isinstance(first, Array) and first == second):
            return first
        if isinstance(first, Closure | Choice):  # the gradient of a branch is a closure that it returns
            taken = self._join(
                statement, self.builder.full((), True, BOOL), self.builder.full((), False, BOOL)
            )
            then, otherwise = statement.then, statement.otherwise
            return Choice(taken, self._kept(first, then, otherwise), self._kept(second, otherwise, then))
        if isinstance(first, Reference | Chosen) and isinstance(second, Reference | Chosen):
            (place, options), (other_place, others) = self._as_choice(first), self._as_choice(second)
            place = self._join(statement, place, other_place + len(options))
            return Chosen(place, options + others)
        self.unordered += [(x.buffer, None) for x in (first, second) if isinstance(x, Reference)]
        with self.builder.inside(statement.then):
            joined = self.variable(first)
        with self.builder.inside(statement.otherwise):
            self.assign(joined, second)
        return joined

    def _kept(self, value: Any, own: list[Statement], other: list[Statement]) -> Any:
        """A value of the branch `own`, for use after the If. In the `other` branch it is zero."""
        if isinstance(value, tuple):
            return tuple(self._kept(item, own, other) for item in value)
        if isinstance(value, Closure | Choice | Chosen | Number):
            return replace(value, **{name: self._kept(x, own, other) for name, x in vars(value).items()})
        if not isinstance(value, Array) or value.known() is not None:
            return value
        with self.builder.inside(own):
            kept = value.copy()
        with self.builder.inside(other):
            self.builder.store(kept, 0)
        return kept

    def _as_choice(self, value: Reference | Chosen) -> tuple[Array, tuple[Reference, ...]]:
        if isinstance(value, Chosen):
            return value.place, value.options
        return self.builder.full((), 0, INT32), (value,)

    def for_each(self, chosen: Chosen, emit: Callable[[Reference], Any], first: int = 0) -> Any:
        """What `emit` gives for the Parameter that was chosen: a branch for each that it may be."""
        if first == len(chosen.options) - 1:
            return emit(chosen.options[first])
        return self.branch(
            apply("eq", chosen.place, first).stored(),
            lambda: emit(chosen.options[first]),
            lambda: self.for_each(chosen, emit, first + 1),
        )

    def variable(self, value: Any) -> Array | Number:
        """New memory that starts as `value` and may be assigned again."""
        copy = self.array(value).copy()
        return copy if isinstance(value, Array | Reference | Chosen) else Number(copy)

    def assign(self, variable: Array | Number, value: Any) -> None:
        target, value = self.array(variable), self.array(value)
        if target.shape != value.shape or (value.dtype.kind == "f" and target.dtype.kind != "f"):
            raise NativeUnavailable("a value changes its shape or type in a loop or a branch")
        self.builder.store(target, value)

    def array(self, value: Any) -> Array:
        if isinstance(value, Reference):
            return value.read()
        if isinstance(value, Chosen):
            return self.for_each(value, Reference.read)
        if not isinstance(value, Array | Number | int | float):
            raise NativeUnavailable(f"a {type(value).__name__} depends on a condition at run time")
        return value.array if isinstance(value, Number) else self.builder.array(value)
