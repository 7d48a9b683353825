"""Lowers a model's graphs to one Program.

It interprets them over Arrays in place of tensors. Calls are inlined, a Switch between two closures becomes
an If, and a graph that calls itself in tail position, which is how MindIR spells `while`, becomes a Loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from msrl.engine import order
from msrl.engine.array import BOOL, Array, Builder, where
from msrl.engine.errors import NativeUnavailable
from msrl.engine.ir import Buffer, If, Loop, Program, Repeat, Role
from msrl.engine.mindir import MONAD, Graph, Model, Node, Type
from msrl.engine.operators import lower_operator
from msrl.engine.operators.table import Number, Reference, to_port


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


@dataclass
class OpenLoop:
    statement: Loop
    carried: tuple[Any, ...]


class _NoReturn:
    """The result of a path that ends in a Repeat."""


NO_RETURN = _NoReturn()


def lower(model: Model, parameters: Mapping[str, Any], arguments: Sequence[Type]) -> Program:
    """`parameters` gives each Parameter's (Type, handle) by name; its Buffer keeps the handle as `source`."""
    builder = Builder()
    lowering = _Lowering(model, builder)
    for name, key in model.parameters.items():
        declared, handle = parameters[key]
        buffer = Buffer(declared.dtype, int(np.prod(declared.shape)), Role.STATE, handle)
        lowering.globals[name] = Reference(builder.over(buffer, declared.shape))
    inputs = [builder.over(Buffer(t.dtype, int(np.prod(t.shape)), Role.SHARED), t.shape) for t in arguments]
    ports = [to_port(array, copy=False) for array in inputs]
    result = lowering.results(lowering.inline(model.main, inputs, frozenset()))
    return Program(ports, builder.block, result)


class _Lowering:
    def __init__(self, model: Model, builder: Builder) -> None:
        self.model, self.builder = model, builder
        self.callees = order.callees(model)
        self.loops: dict[str, OpenLoop] = {}
        self.globals: dict[str, Any] = {name: Closure(graph) for name, graph in model.graphs.items()}
        for name, value in model.constants.items():
            self.globals[name] = self._constant(value)

    def _constant(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._constant, value))
        return self.builder.array(value) if isinstance(value, np.ndarray) else value

    def results(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.results, value))
        if isinstance(value, Closure | Choice | _NoReturn):
            raise NativeUnavailable("the graph returns no data")
        return to_port(value) if isinstance(value, Array | Reference | Number) else value

    # `tails` names the open loops that a call made here may repeat: those with nothing left to do after it.

    def inline(self, graph: Graph, arguments: Sequence[Any], tails: frozenset[str]) -> Any:
        values = self.globals | dict(zip(graph.inputs, arguments, strict=True))
        nodes, uses = order.scheduled(graph, self.model), order.count_uses(graph)
        tail = order.tail_call(graph, nodes, self.model)
        for node in nodes:
            if missing := [name for name in node.inputs if name not in values]:
                raise NativeUnavailable(f"the graph uses {missing[0]}, which belongs to another graph")
            value = self._node(
                node, [values[name] for name in node.inputs], tails if node is tail else frozenset()
            )
            if value is NO_RETURN:
                return value
            values[node.name] = _evaluated(value) if uses[node.name] > 1 else value
        return values[graph.output]

    def _node(self, node: Node, inputs: list[Any], tails: frozenset[str]) -> Any:
        match node.operator:
            case "Call":
                return self._call(inputs[0], _evaluated(tuple(inputs[1:])), tails)
            case "Partial":
                return Closure(inputs[0].graph, inputs[0].bound + _evaluated(tuple(inputs[1:])))
            case "Switch":
                return self._switch(*inputs)
            case "UpdateState":
                return MONAD
            case "Depend":
                return inputs[0]
            case "MakeTuple" | "make_list":
                return tuple(inputs)
            case "TupleGetItem" | "list_getitem" if isinstance(inputs[1], int):
                return inputs[0][inputs[1]]
        return lower_operator(self.builder, node, inputs)

    def _switch(self, condition: Any, then: Any, otherwise: Any) -> Any:
        condition = self._array(condition).astype(BOOL).reshape(())
        if (known := condition.known()) is not None:
            return then if known else otherwise
        if isinstance(then, Closure | Choice):
            return Choice(condition.stored(), then, otherwise)
        chosen = where(condition, self._array(then), self._array(otherwise))
        return chosen if isinstance(then, Array | Reference) else Number(chosen)

    def _call(self, callee: Any, arguments: tuple[Any, ...], tails: frozenset[str]) -> Any:
        if isinstance(callee, Choice):
            return self._branch(callee, arguments, tails)
        graph, arguments = callee.graph, callee.bound + arguments
        if graph.name in self.loops:
            if graph.name not in tails:
                raise NativeUnavailable("the graph recurses, as the gradient of a while loop does")
            return self._repeat(self.loops[graph.name], arguments)
        if order.reaches_itself(self.callees, graph.name, avoiding=set(self.loops)):
            return self._loop(graph, arguments, tails)
        return self.inline(graph, arguments, tails)

    def _branch(self, choice: Choice, arguments: tuple[Any, ...], tails: frozenset[str]) -> Any:
        statement = If(choice.condition.view, [], [])
        self.builder.block.append(statement)
        outcomes = []
        for block, callee in ((statement.then, choice.then), (statement.otherwise, choice.otherwise)):
            with self.builder.inside(block):
                outcomes.append(self._call(callee, arguments, tails))
        return self._join(statement, *outcomes)

    def _join(self, statement: If, first: Any, second: Any) -> Any:
        """The value after an If. Where the branches differ, each stores its own into one new buffer."""
        if first is NO_RETURN or second is NO_RETURN:
            return second if first is NO_RETURN else first
        if isinstance(first, tuple):
            return tuple(self._join(statement, *pair) for pair in zip(first, second, strict=True))
        if first is second or (not isinstance(first, Array) and first == second):
            return first
        with self.builder.inside(statement.then):
            joined = self._variable(first)
        with self.builder.inside(statement.otherwise):
            self._assign(joined, second)
        return joined

    def _loop(self, graph: Graph, arguments: tuple[Any, ...], tails: frozenset[str]) -> Any:
        loop = self.loops[graph.name] = OpenLoop(Loop(), self._carried(arguments))
        self.builder.block.append(loop.statement)
        with self.builder.inside(loop.statement.body):
            result = self.inline(graph, loop.carried, tails | {graph.name})
        del self.loops[graph.name]
        return result

    def _carried(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._carried, value))
        return self._variable(value) if isinstance(value, Array | Number | int | float) else value

    def _repeat(self, loop: OpenLoop, arguments: tuple[Any, ...]) -> _NoReturn:
        # All new values are computed before any is stored, since each may depend on the old others.
        updates = [(old, self._array(new).copy()) for old, new in _changes(loop.carried, arguments)]
        for old, new in updates:
            self._assign(old, new)
        self.builder.block.append(Repeat(loop.statement))
        return NO_RETURN

    def _variable(self, value: Any) -> Array | Number:
        """New memory that starts as `value` and may be assigned again."""
        copy = self._array(value).copy()
        return copy if isinstance(value, Array | Reference) else Number(copy)

    def _assign(self, variable: Array | Number, value: Any) -> None:
        target, value = self._array(variable), self._array(value)
        if target.shape != value.shape or (value.dtype.kind == "f" and target.dtype.kind != "f"):
            raise NativeUnavailable("a value changes its shape or type in a loop or a branch")
        self.builder.store(target, value)

    def _array(self, value: Any) -> Array:
        if isinstance(value, Reference):
            return value.read()
        if not isinstance(value, Array | Number | int | float):
            raise NativeUnavailable(f"a {type(value).__name__} depends on a condition at run time")
        return value.array if isinstance(value, Number) else self.builder.array(value)


def _evaluated(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_evaluated, value))
    if isinstance(value, Number):
        return Number(value.array.evaluated())
    return value.evaluated() if isinstance(value, Array) else value


def _changes(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The (variable, value) pairs in which the next round of a loop differs from this one."""
    if isinstance(old, tuple):
        return [change for pair in zip(old, new, strict=True) for change in _changes(*pair)]
    if old is new or (not isinstance(old, Array | Number) and old == new):
        return []
    if not isinstance(old, Array | Number):
        raise NativeUnavailable("a loop variable starts as a Parameter or a function, and then changes")
    return [(old, new)]
