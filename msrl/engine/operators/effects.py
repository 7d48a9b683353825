"""Operators with effects: reading and writing Parameters, the optimisers, and calls into Python."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from msrl.engine import private
from msrl.engine.array import Array, apply, where
from msrl.engine.ir import Buffer, HostCall, Port, Role
from msrl.engine.mindir import Type
from msrl.engine.operators.table import Operation, Reference, rule, to_port


def mutable(op: Operation, x: Any) -> tuple[Array, Any]:
    """The memory that an in-place operator changes, and what the operator returns."""
    if isinstance(x, Reference):
        return x.memory, x
    if op.has_effect:  # other users of the tensor would have to see the change
        raise op.unsupported("a target that is not a Parameter")
    copy = x.copy()
    return copy, copy


def present(x: Any) -> Any:
    """The value of a tensor or a Parameter, now."""
    return x.read() if isinstance(x, Reference) else x


@rule("Load", references=1)
def _load(op: Operation, x: Any) -> Array:
    return present(x)


def _in_place(names: str, new_value: Callable[..., Any]) -> None:
    @rule(*names.split(), references=1)
    def lower(op: Operation, x: Any, *operands: Any) -> Any:
        memory, result = mutable(op, x)
        op.builder.store(memory, new_value(present(x), *operands))
        return result


_in_place("Assign", lambda x, y: y)
_in_place("AssignAdd", lambda x, y: x + y)
_in_place("AssignSub", lambda x, y: x - y)
_in_place("InplaceMaskedFillTensor", lambda x, mask, value: where(mask, value, x))


def _update(op: Operation, *pairs: tuple[Reference, Array]) -> tuple[Reference, ...]:
    """Store each new value in its Parameter. They share a shape, so fusion makes this one pass."""
    for parameter, value in pairs:
        op.builder.store(parameter.memory, value)
    return tuple(parameter for parameter, _ in pairs)


def _blend(old: Reference, new: Array, decay: Any) -> Array:
    return (old.read() + (new - old.read()) * (1 - decay)).evaluated()


def _scalars(op: Operation, *values: Any) -> list[Array]:
    return [op.builder.array(present(value), op.dtype).reshape(()) for value in values]


def _corrected_rate(rate: Array, power1: Array, power2: Array) -> Array:
    return (rate * apply("sqrt", 1 - power2) / (1 - power1)).evaluated()


@rule("Adam", references=3)
def _adam(op: Operation, weight: Reference, first: Reference, second: Reference, *inputs: Any) -> Any:
    power1, power2, rate, beta1, beta2, epsilon = _scalars(op, *inputs[:-1])
    gradient = inputs[-1].evaluated()
    rate = op.builder.once(_corrected_rate, rate, power1, power2)
    m, v = _blend(first, gradient, beta1), _blend(second, gradient * gradient, beta2)
    direction = m * beta1 + (1 - beta1) * gradient if op["use_nesterov"] else m
    new = weight.read() - rate * direction / (apply("sqrt", v) + epsilon)
    return _update(op, (weight, new), (first, m), (second, v))


@rule("AdamWeightDecay", references=3)
def _adam_weight_decay(
    op: Operation, weight: Reference, first: Reference, second: Reference, *inputs: Any
) -> Any:
    rate, beta1, beta2, epsilon, decay = _scalars(op, *inputs[:5])
    gradient, old = inputs[5].evaluated(), weight.read()
    m, v = _blend(first, gradient, beta1), _blend(second, gradient * gradient, beta2)
    new = old - rate * (m / (apply("sqrt", v) + epsilon) + decay * old)
    return _update(op, (weight, new), (first, m), (second, v))


@rule("ApplyMomentum", references=2)
def _momentum(
    op: Operation, weight: Reference, velocity: Reference, rate: Any, gradient: Array, keep: Any
) -> Any:
    rate, keep = _scalars(op, rate, keep)
    new = (velocity.read() * keep + gradient).evaluated()
    step = gradient + new * keep if op["use_nesterov"] else new
    return _update(op, (weight, weight.read() - rate * step), (velocity, new))[0]


@rule("ApplyRMSProp", references=3)
def _rms_prop(
    op: Operation,
    weight: Reference,
    square: Reference,
    velocity: Reference,
    rate: Any,
    gradient: Array,
    *rest: Any,
) -> Any:
    rate, decay, keep, epsilon = _scalars(op, rate, *rest)
    mean_square = _blend(square, gradient * gradient, decay)
    step = (velocity.read() * keep + rate * gradient / apply("sqrt", mean_square + epsilon)).evaluated()
    return _update(op, (weight, weight.read() - step), (square, mean_square), (velocity, step))[0]


@rule("SGD", references=6)
def _sgd(
    op: Operation,
    weight: Reference,
    gradient: Any,
    rate: Any,
    velocity: Reference,
    keep: Any,
    is_first: Reference,
) -> Any:
    rate, keep = _scalars(op, rate, keep)
    gradient, old = (present(gradient) + op["weight_decay"] * weight.read()).evaluated(), velocity.read()
    new = where(is_first.read() > 0, gradient, old * keep + (1 - op["dampening"]) * gradient).evaluated()
    step = where(keep > 0, gradient + new * keep if op["nesterov"] else new, gradient)
    changes = (velocity, where(keep > 0, new, old)), (is_first, where(keep > 0, 0, is_first.read()))
    return _update(op, (weight, weight.read() - rate * step), *changes)[0]


def call_host(
    op: Operation, function: Callable[..., Any], inputs: Sequence[Array], types: Sequence[Type]
) -> Any:
    """Call `function` with NumPy arrays at this point of the program. It returns one for each of `types`."""
    outputs = [Port(Buffer(t.dtype, math.prod(t.shape), Role.SHARED), t.shape) for t in types]
    op.builder.block.append(HostCall(function, [to_port(x) for x in inputs], outputs))
    return tuple(op.builder.over(port.buffer, port.shape) for port in outputs)


@rule("PyFunc")
def _python_function(op: Operation, *inputs: Any) -> Any:
    types = () if op["fake_output"] else op.node.type
    results = call_host(op, private.host_function(op["fn_id"]), [op.builder.array(x) for x in inputs], types)
    return results or (op.builder.full(op.shape, 0, op.dtype),)


@rule("Print")
def _print(op: Operation, *items: Any) -> Array:
    def show(*arrays: Any) -> None:
        values = iter(arrays)
        print(*(next(values) if isinstance(item, Array) else item for item in items))

    if any(isinstance(item, tuple) for item in items):
        raise op.unsupported("a tuple")
    call_host(op, show, [item for item in items if isinstance(item, Array)], ())
    return op.builder.full(op.shape, 0, op.dtype)
