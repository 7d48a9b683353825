"""Carries the values of lowering through branches and loops, where they must live in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msrl.engine.array import BOOL, Array, Builder
from msrl.engine.errors import NativeUnavailable
from msrl.engine.ir import If, Statement
from msrl.engine.mindir import Graph
from msrl.engine.operators.table import Reference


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


class NoReturn:
    """The result of a path that ends in a Repeat."""


NO_RETURN = NoReturn()


class Flow:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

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
        with self.builder.inside(statement.then):
            joined = self.variable(first)
        with self.builder.inside(statement.otherwise):
            self.assign(joined, second)
        return joined

    def _kept(self, value: Any, own: list[Statement], other: list[Statement]) -> Any:
        """A value of the branch `own`, for use after the If. In the `other` branch it is zero."""
        if isinstance(value, tuple):
            return tuple(self._kept(item, own, other) for item in value)
        if isinstance(value, Closure | Choice):
            return replace(value, **{name: self._kept(x, own, other) for name, x in vars(value).items()})
        if not isinstance(value, Array) or value.known() is not None:
            return value
        with self.builder.inside(own):
            kept = value.copy()
        with self.builder.inside(other):
            self.builder.store(kept, 0)
        return kept

    def variable(self, value: Any) -> Array:
        """New memory that starts as `value` and may be assigned again."""
        return self.array(value).copy()

    def assign(self, target: Array, value: Any) -> None:
        value = self.array(value)
        if target.shape != value.shape or (value.dtype.kind == "f" and target.dtype.kind != "f"):
            raise NativeUnavailable("a value changes its shape or type in a loop or a branch")
        self.builder.store(target, value)

    def array(self, value: Any) -> Array:
        if isinstance(value, Reference):
            return value.read()
        if not isinstance(value, Array | int | float):
            raise NativeUnavailable(f"a {type(value).__name__} depends on a condition at run time")
        return self.builder.array(value)
