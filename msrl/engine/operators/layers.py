"""Linear layers and losses, with their gradients."""

from typing import Any

from msrl.engine.array import Array, apply, where
from msrl.engine.forms import matmul, reduce, transposed
from msrl.engine.operators.activations import sigmoid, softplus
from msrl.engine.operators.elementwise import clamp
from msrl.engine.operators.table import Operation, rule

_SUM, _MEAN = 0, 1  # MindSpore's codes for a loss's reduction; 2 is none


@rule("MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt")
def _matmul(op: Operation, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    a, b = a.with_axis(0) if a.ndim == 1 else a, b.with_axis(1) if b.ndim == 1 else b
    return matmul(transposed(a) if transpose_a else a, transposed(b) if transpose_b else b)


@rule("Dense")
def _dense(op: Operation, x: Array, weight: Array, bias: Array | None) -> Array:
    y = _matmul(op, x.reshape((x.size // x.shape[-1], x.shape[-1])), weight, False, weight.ndim == 2)
    return y if bias is None else y + bias


def _channel_axis(x: Array, data_format: int) -> int:
    return x.ndim - 1 if data_format == 1 else 1  # 1 is NHWC


@rule("BiasAdd")
def _bias_add(op: Operation, x: Array, bias: Array, data_format: int) -> Array:
    return x + bias.reshape(bias.shape + (1,) * (x.ndim - 1 - _channel_axis(x, data_format)))


@rule("BiasAddGrad")
def _bias_add_grad(op: Operation, dy: Array, data_format: int) -> Array:
    return reduce("add", dy, [axis for axis in range(dy.ndim) if axis != _channel_axis(dy, data_format)])


def _reduced(loss: Array, reduction: int) -> Array:
    if reduction in (_SUM, _MEAN):
        return reduce("add", loss, range(loss.ndim)) / (loss.size if reduction == _MEAN else 1)
    return loss


def _positive_weight(target: Array, weight: Array | None) -> Array | float:
    return 1.0 if weight is None else 1 + (weight - 1) * target


@rule("BCEWithLogitsLoss")
def _logistic(
    op: Operation, x: Array, target: Array, weight: Any, for_positive: Any, reduction: int
) -> Array:
    loss = (1 - target) * x + _positive_weight(target, for_positive) * softplus(-x)
    return _reduced(loss if weight is None else loss * weight, reduction)


@rule("BinaryCrossEntropyWithLogitsBackward")
def _logistic_grad(op: Operation, dy: Array, x: Array, target: Array, *options: Any) -> Array:
    weight, for_positive, reduction = options
    dx = (1 - target - _positive_weight(target, for_positive) * sigmoid(-x)) * dy
    return (dx if weight is None else dx * weight) / (x.size if reduction == _MEAN else 1)


@rule("SmoothL1Loss")
def _smooth_l1(op: Operation, x: Array, y: Array, beta: float, reduction: int) -> Array:
    size = apply("abs", x - y)
    return _reduced(where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta), reduction)


@rule("SmoothL1LossGrad")
def _smooth_l1_grad(op: Operation, x: Array, y: Array, dy: Array, beta: float, reduction: int) -> Array:
    return clamp((x - y) / beta, -1, 1) * dy / (x.size if reduction == _MEAN else 1)
