"""What a recording consists of: tensor operators, branches, loops and gradients, and nothing of Python's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.engine.recording.places import Place


@dataclass(eq=False)
class Value:
    """A tensor that never changes, or a Parameter, which stands for its value at each use."""

    shape: tuple[int, ...]
    dtype: Any
    region: Any = None  # the side of a branch, or the body of a loop, outside which it does not exist
    parameter: Parameter | None = None
    data: np.ndarray | None = None  # of a constant
    origin: "Op | None" = None  # of a value that follows from constants alone

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.origin is not None


@dataclass(eq=False)
class Op:
    operator: Any
    inputs: tuple[Any, ...]  # Values, tuples of them, and plain numbers
    outputs: Any  # a Value, a tuple of them, or None where only the effect counts
    has_effect: bool
    place: Place


@dataclass(eq=False)
class If:
    test: Value
    then: list[Any]
    otherwise: list[Any]
    joins: list[tuple[Value, Value, Value]]  # each result, and what it is after either side


@dataclass(eq=False)
class While:
    body: list[Any]
    carried: list[tuple[Value, Value, Value]]  # each variable, its first value and its next; first the test


@dataclass(eq=False)
class Function:
    inputs: list[Value]
    body: list[Any]
    outputs: list[Value]
    captured: list[Value] = field(default_factory=list)  # what else it uses, once it is pruned


@dataclass(eq=False)
class Gradient:
    """Of the function's first output. The code after it may use whatever the function has computed."""

    function: Function
    arguments: list[Value]
    weights: list[Value]
    gradients: list[Value]  # for the arguments, then for the weights
    place: Place


@dataclass(eq=False)
class Custom:
    """A call of a Cell that has its own `bprop`."""

    forward: Function
    backward: Function  # takes the arguments, the outputs and the outputs' gradients
    arguments: list[Value]
    outputs: list[Value]
    place: Place


def values_in(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    elif isinstance(nested, tuple | list):
        for item in nested:
            yield from values_in(item)


def _defined(step: Any) -> list[Value]:
    match step:
        case If(joins=rows) | While(carried=rows):
            return [row[0] for row in rows]
        case Gradient(function):
            return [*function.inputs, *(x for each in function.body for x in _defined(each)), *step.gradients]
    return list(values_in(step.outputs))


Live = dict[Value, None]  # a set that keeps its order, so that equal recordings give equal text


def _need(live: Live, nested: Any) -> None:
    live.update((x, None) for x in values_in(nested) if x.data is None and x.parameter is None)


def pruned(function: Function) -> Function:
    """Without the steps that have no effect, and that no output depends on."""
    live: Live = {}
    _need(live, function.outputs)
    body = _pruned(function.body, live)
    return replace(function, body=body, captured=[x for x in live if x not in function.inputs])


def has_effect(step: Any) -> bool:
    match step:
        case If():
            return any(map(has_effect, step.then + step.otherwise))
        case While(body) | Gradient(Function(body=body)) | Custom(Function(body=body)):
            return any(map(has_effect, body))
    return bool(step.has_effect)


def _pruned(steps: list[Any], live: Live) -> list[Any]:
    """`live` has what is needed after the steps. It is left with what is needed before them."""
    kept = []
    for step in reversed(steps):
        wanted = [x for x in _defined(step) if live.pop(x, True) is None]
        if wanted or has_effect(step):
            kept.append(_pruned_step(step, wanted, live))
    return kept[::-1]


def _pruned_step(step: Any, wanted: list[Value], live: Live) -> Any:
    match step:
        case If(test, then, otherwise, joins):
            joins = [row for row in joins if row[0] in wanted]
            first = pruned(Function([], then, [row[1] for row in joins]))
            second = pruned(Function([], otherwise, [row[2] for row in joins]))
            _need(live, (test, first.captured, second.captured))
            return If(test, first.body, second.body, joins)
        case While(body, carried):
            rows, used = None, [carried[0][0], *wanted]
            while rows != (rows := [row for row in carried if row[0] in used]):
                turn = pruned(Function([], body, [row[2] for row in rows]))
                used += turn.captured
            variables = _defined(step)
            _need(live, ([row[1] for row in rows], [x for x in turn.captured if x not in variables]))
            return While(turn.body, rows)
        case Gradient(function, arguments):
            others = [x for x in wanted if x not in step.gradients and x not in function.outputs]
            function = pruned(replace(function, outputs=function.outputs + others))
            _need(live, (arguments, function.captured))
            return replace(step, function=function)
        case Custom(forward, backward, arguments):
            forward, backward = pruned(forward), pruned(backward)
            forward.captured = backward.captured = list(dict.fromkeys(forward.captured + backward.captured))
            _need(live, (arguments, forward.captured))
            return replace(step, forward=forward, backward=backward)
    _need(live, step.inputs)
    return step
