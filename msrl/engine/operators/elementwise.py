"""Arithmetic, comparisons and logic, element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

from msrl.engine.array import BOOL, Array, apply, where
from msrl.engine.ir import Literal
from msrl.engine.operators.table import Operation, rule, rules


def _in_result_type(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule whose inputs are first cast to the type of its result."""
    return lambda op, *xs: function(*(None if x is None else op.builder.array(x, op.dtype) for x in xs))


def _function(name: str) -> Callable[..., Array]:
    return functools.partial(apply, name)


def power(x: Array, y: Array) -> Array:
    exponent = y.expr.value if isinstance(y.expr, Literal) and y.size <= x.size and y.ndim <= x.ndim else None
    if exponent in (1, 2, 3):
        return functools.reduce(Array.__mul__, [x] * int(exponent))
    return apply("pow", x, y)


def clamp(x: Array, low: Any, high: Any) -> Array:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def sign(x: Array) -> Array:
    return where(x > 0, 1, where(x < 0, -1, x))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _function("add"),
    "Sub": _function("sub"),
    "Mul Muls": _function("mul"),
    "Div Divs RealDiv": _function("div"),
    "AddExt AddScalar": lambda x, y, alpha: x + y * alpha,
    "SubExt SubScalar": lambda x, y, alpha: x - y * alpha,
    "FloorDiv": _function("floor_div"),
    "FloorMod": _function("floor_mod"),
    "Pow PowTensorScalar PowScalarTensor": power,
    "Maximum": _function("max"),
    "Minimum": _function("min"),
    "ClampScalar ClampTensor": clamp,
    "Addcmul": lambda x, a, b, value: x + value * a * b,
    "Addcdiv": lambda x, a, b, value: x + value * a / b,
    "Lerp": lambda x, y, weight: x + weight * (y - x),
    "Neg": _function("neg"),
    "Abs": _function("abs"),
    "Sign": sign,
    "Square": lambda x: x * x,
    "Reciprocal Inv": lambda x: 1 / x,
    "Rsqrt": lambda x: 1 / apply("sqrt", x),
    "SqrtGrad": lambda y, dy: dy / (2 * y),
    "RsqrtGrad": lambda y, dy: -0.5 * dy * y * y * y,
    "AtanGrad": lambda x, dy: dy / (1 + x * x),
    "Atan2": _function("atan2"),
    "BitwiseAnd": _function("and"),
    "BitwiseOr": _function("or"),
    "BitwiseXor": _function("xor"),
    "LeftShift": _function("shift_left"),
    "RightShift": _function("shift_right"),
}
_ARITHMETIC |= {
    name: _function(name.lower())
    for name in [
        "Sqrt",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Sin",
        "Cos",
        "Tan",
        "Atan",
        "Atanh",
        "Erf",
        "Floor",
        "Ceil",
    ]
}
rules({names: _in_result_type(function) for names, function in _ARITHMETIC.items()})


def _predicate(function: str, swap: bool = False) -> Callable[..., Array]:
    def lower(op: Operation, x: Any, y: Any) -> Array:
        x = x if isinstance(x, Array) or isinstance(y, Array) else op.builder.array(x)
        return apply(function, y, x) if swap else apply(function, x, y)

    return lower


rules({
    "Less": _predicate("lt"),
    "LessEqual": _predicate("le"),
    "Greater": _predicate("lt", swap=True),
    "GreaterEqual GreaterEqualScalar": _predicate("le", swap=True),
    "Equal": _predicate("eq"),
    "NotEqual": _predicate("ne"),
    "LogicalAnd": lambda op, x, y: op.builder.array(x, BOOL) & op.builder.array(y, BOOL),
    "LogicalOr": lambda op, x, y: op.builder.array(x, BOOL) | op.builder.array(y, BOOL),
    "LogicalXor": lambda op, x, y: apply("ne", x.astype(BOOL), y.astype(BOOL)),
    "LogicalNot": lambda op, x: apply("eq", op.builder.array(x, BOOL), False),
    "IsNan": lambda op, x: apply("ne", x, x),
    "IsInf": lambda op, x: apply("eq", apply("abs", x), math.inf),
    "IsFinite": lambda op, x: apply("abs", x) < math.inf,
    "Select": lambda op, mask, x, y: where(mask, op.builder.array(x, op.dtype), y),
    "MaskedFill": lambda op, x, mask, value: where(mask, op.builder.array(value, x.dtype), x),
    "AddN": lambda op, terms: functools.reduce(Array.__add__, terms),
    "Cast": lambda op, x, *_: op.builder.array(x, op.dtype),
    "TensorMove": lambda op, x, *_: x,
})  # fmt: skip


@rule("Round")
def _round(op: Operation, x: Array, decimals: int = 0) -> Array:
    return x if x.dtype.kind != "f" else apply("rint", x * 10.0**decimals) / 10.0**decimals
