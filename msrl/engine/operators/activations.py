"""Activation functions, softmax, and their gradients."""

import math
from typing import Any

from msrl.engine.array import Array, apply, where
from msrl.engine.forms import reduce
from msrl.engine.operators.elementwise import clamp
from msrl.engine.operators.table import Operation, rule, rules

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Array) -> Array:
    return 1 / (1 + apply("exp", -x))


def softplus(x: Array) -> Array:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def by_channel(x: Array, values: Array) -> Array:
    """A vector over the channels, so that it broadcasts with x [N, C, ...]."""
    return values.reshape((values.size,) + (1,) * (x.ndim - 2))


def elu(x: Array, alpha: float) -> Array:
    return where(x > 0, x, alpha * (apply("exp", x) - 1))


def _gelu_tanh(x: Array) -> Array:
    return apply("tanh", _GELU_SCALE * (x + _GELU_CUBE * x * x * x))


def _gelu_slope(x: Array) -> Array:
    t = _gelu_tanh(x)
    return 0.5 * (1 + t + x * (1 - t * t) * _GELU_SCALE * (1 + 3 * _GELU_CUBE * x * x))


rules({
    "ReLU": lambda op, x: where(x < 0, 0, x),
    "ReluGrad": lambda op, dy, y: where(y > 0, dy, 0),
    "ReLU6": lambda op, x: clamp(x, 0, 6),
    "ReLU6Grad": lambda op, dy, x: where((x > 0) & (x <= 6), dy, 0),
    "Tanh": lambda op, x: apply("tanh", x.astype(op.dtype)),
    "TanhGrad": lambda op, y, dy: dy * (1 - y * y),
    "Sigmoid": lambda op, x: sigmoid(x.astype(op.dtype)),
    "SigmoidGrad": lambda op, y, dy: dy * y * (1 - y),
    "SiLU": lambda op, x: x * sigmoid(x),
    "SiLUGrad": lambda op, dy, x: dy * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "Elu": lambda op, x, alpha: elu(x, alpha),
    "EluGrad": lambda op, dy, y: where(y > 0, dy, dy * (y + 1)),
    "SeLU": lambda op, x: _SELU_SCALE * elu(x, _SELU_ALPHA),
    "CeLU": lambda op, x, alpha: alpha * elu(x / alpha, 1),
    "PReLU": lambda op, x, slope: where(x > 0, x, x * by_channel(x, slope)),
    "HSigmoid": lambda op, x: clamp(x + 3, 0, 6) / 6,
    "HSigmoidGrad": lambda op, dy, x: where((x > -3) & (x < 3), dy / 6, 0),
    "HSwish": lambda op, x: x * clamp(x + 3, 0, 6) / 6,
    "HSwishGrad": lambda op, dy, x: where(x > -3, where(x < 3, dy * (x / 3 + 0.5), dy), 0),
    "Softsign": lambda op, x: x / (1 + apply("abs", x)),
    "Softplus": lambda op, x: softplus(x),
    "SoftplusGrad": lambda op, dy, x: dy * sigmoid(x),
    "Mish": lambda op, x: x * apply("tanh", softplus(x)),
    "GeLU": lambda op, x: 0.5 * x * (1 + _gelu_tanh(x)),
    "GeLUGrad": lambda op, dy, x, y: dy * _gelu_slope(x),
    "SoftmaxBackward": lambda op, dy, y, axis: y * (dy - reduce("add", dy * y, [axis])),
    "LogSoftmaxGrad": lambda op, y, dy, axis: dy - apply("exp", y) * reduce("add", dy, [axis]),
})  # fmt: skip


@rule("PReLUGrad")
def _prelu_grad(op: Operation, dy: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    shared = [axis for axis in range(x.ndim) if axis != 1 or slope.size == 1]
    return where(x > 0, dy, dy * by_channel(x, slope)), reduce("add", where(x > 0, 0, dy * x), shared)


@rule("Softmax", "LogSoftmax")
def _softmax(op: Operation, x: Array, axis: Any) -> Array:
    axes, x = axis if isinstance(axis, tuple) else [axis], x.evaluated()
    shifted = x - reduce("max", x, axes)
    weights = apply("exp", shifted)
    if op.name == "LogSoftmax":
        return shifted - apply("log", reduce("add", weights, axes))
    weights = weights.evaluated()
    return weights / reduce("add", weights, axes)
