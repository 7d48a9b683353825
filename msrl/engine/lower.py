"""Lowers a model's graphs to one Program.

It interprets them over Arrays in place of tensors. Calls are inlined, a Switch between two closures becomes
an If, and a graph that calls itself in tail position, which is how MindIR spells `while`, becomes a Loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from msrl.engine import order
from msrl.engine.array import BOOL, Array, Builder, where
from msrl.engine.errors import NativeUnavailable, blaming
from msrl.engine.flow import NO_RETURN, Choice, Closure, Flow, NoReturn
from msrl.engine.ir import Buffer, Loop, Program, Repeat, Role
from msrl.engine.mindir import MONAD, Graph, Model, Node, Type
from msrl.engine.operators import lower_operator
from msrl.engine.operators.table import Reference, to_port
from msrl.engine.target import Target


@dataclass
class OpenLoop:
    statement: Loop
    carried: tuple[Any, ...]


def lower(model: Model, parameters: Mapping[str, Any], arguments: Sequence[Type], target: Target) -> Program:
    """`parameters` gives each Parameter's (Type, handle) by name; its Buffer keeps the handle as `source`."""
    builder = Builder(target)
    lowering = _Lowering(model, builder)
    for name, key in model.parameters.items():
        declared, handle = parameters[key]
        buffer = Buffer(declared.dtype, int(np.prod(declared.shape)), Role.STATE, handle)
        lowering.globals[name] = Reference(builder.over(buffer, declared.shape))
    inputs = [builder.over(Buffer(t.dtype, int(np.prod(t.shape)), Role.SHARED), t.shape) for t in arguments]
    ports = [to_port(array, copy=False) for array in inputs]
    results = lowering.inline(model.main, inputs, frozenset())
    if results is NO_RETURN:
        raise NativeUnavailable("a loop never ends")
    return Program(ports, builder.block, tuple(map(to_port, results)))


class _Lowering:
    def __init__(self, model: Model, builder: Builder) -> None:
        self.model, self.builder, self.flow = model, builder, Flow(builder)
        self.callees = order.callees(model)
        self.post_dominators = order.post_dominators(model)
        self.loops: dict[str, OpenLoop] = {}
        self.monads = {name for name, value in model.constants.items() if value is MONAD}
        self.globals: dict[str, Any] = {name: Closure(graph) for name, graph in model.graphs.items()}
        for name, value in model.constants.items():
            self.globals[name] = self._constant(value)

    def _constant(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._constant, value))
        return self.builder.array(value) if isinstance(value, np.ndarray) else value

    # `tails` names the open loops that a call made here may repeat: those with nothing left to do after it.
    # It also names the graphs that follow the open Ifs. A call of one only hands on its arguments.

    def inline(self, graph: Graph, arguments: Sequence[Any], tails: frozenset[str]) -> Any:
        values = self.globals | dict(zip(graph.inputs, arguments, strict=True))
        monads = self.monads | {name for name in graph.inputs if values[name] is MONAD}
        nodes, uses = order.scheduled(graph, monads), order.count_uses(graph)
        tail = order.tail_call(graph, nodes, self.model)
        value = None
        for node in nodes:
            if missing := [name for name in node.inputs if name not in values]:
                raise NativeUnavailable(f"the graph uses {missing[0]}, which belongs to another graph")
            inputs = [values[name] for name in node.inputs]
            value = self._node(node, inputs, tails if node is tail else frozenset())
            if value is NO_RETURN:
                break
            values[node.name] = _evaluated(value) if uses[node.name] > 1 else value
        return NO_RETURN if value is NO_RETURN else values[graph.output]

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
        with blaming(node):
            return lower_operator(self.builder, node, inputs)

    def _switch(self, condition: Any, then: Any, otherwise: Any) -> Any:
        condition = self.flow.array(condition).astype(BOOL).reshape(())
        if (known := condition.known()) is not None:
            return then if known else otherwise
        if isinstance(then, Closure | Choice):
            return Choice(condition.stored(), then, otherwise)
        return where(condition, self.flow.array(then), self.flow.array(otherwise))

    def _call(self, callee: Any, arguments: tuple[Any, ...], tails: frozenset[str]) -> Any:
        if isinstance(callee, Choice):
            return self._branch(callee, arguments, tails)
        graph, arguments = callee.graph, callee.bound + arguments
        if graph.name in tails and graph.name not in self.loops:
            return arguments
        if graph.name in self.loops:
            if graph.name not in tails:
                raise NativeUnavailable("the graph recurses, as the gradient of a while loop does")
            return self._repeat(self.loops[graph.name], arguments)
        if order.reaches_itself(self.callees, graph.name, avoiding=set(self.loops)):
            return self._loop(graph, arguments, tails)
        return self.inline(graph, arguments, tails)

    def _branch(self, choice: Choice, arguments: tuple[Any, ...], tails: frozenset[str]) -> Any:
        """Where both sides end in a call of the code after them, that is lowered once."""
        sides = choice.then, choice.otherwise
        passed = [self.post_dominators[x.graph.name] if isinstance(x, Closure) else set() for x in sides]
        join = max(passed[0] & passed[1], key=lambda name: len(self.post_dominators[name]), default=None)
        on_the_way = (passed[0] | passed[1]) - self.post_dominators[join] | {join} if join else set()
        joins = {join} if join and on_the_way.isdisjoint(tails | self.loops.keys()) else set()
        then, otherwise = (partial(self._call, x, arguments, tails | joins) for x in sides)
        result = self.flow.branch(choice.condition, then, otherwise)
        return self._call(self.globals[joins.pop()], result, tails) if joins else result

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
        return self.flow.variable(value) if isinstance(value, Array) else value

    def _repeat(self, loop: OpenLoop, arguments: tuple[Any, ...]) -> NoReturn:
        # All new values are computed before any is stored, since each may depend on the old others.
        updates = [(old, self.flow.array(new).copy()) for old, new in _changes(loop.carried, arguments)]
        for old, new in updates:
            self.flow.assign(old, new)
        self.builder.block.append(Repeat(loop.statement))
        return NO_RETURN


def _evaluated(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_evaluated, value))
    return value.evaluated() if isinstance(value, Array) else value


def _changes(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The (variable, value) pairs in which the next round of a loop differs from this one."""
    if isinstance(old, tuple):
        return [change for pair in zip(old, new, strict=True) for change in _changes(*pair)]
    if old is new or (not isinstance(old, Array) and old == new):
        return []
    if not isinstance(old, Array):
        raise NativeUnavailable("a loop variable starts as a Parameter or a function, and then changes")
    return [(old, new)]
