"""Layer, batch and group normalisation, with their gradients."""

from collections.abc import Sequence
from typing import Any

from msrl.engine.array import Array, apply
from msrl.engine.forms import reduce
from msrl.engine.operators.activations import by_channel
from msrl.engine.operators.effects import mutable, present
from msrl.engine.operators.reductions import mean, moments
from msrl.engine.operators.table import Operation, rule


def _scale(variance: Array, epsilon: float) -> Array:
    return 1 / apply("sqrt", variance + epsilon)


def _through_moments(d_unit: Array, unit: Array, scale: Array, axes: Sequence[int]) -> Array:
    """The gradient of x, for unit = (x - centre) * scale with both moments taken from x."""
    return scale * (d_unit - mean(d_unit, axes) - unit * mean(d_unit * unit, axes))


@rule("LayerNorm")
def _layer_norm(
    op: Operation, x: Array, gamma: Array, beta: Array, first: int, _: int, epsilon: float
) -> Any:
    x = x.evaluated()
    centre, variance = moments(x, range(first % x.ndim, x.ndim))
    return (x - centre) * _scale(variance, epsilon) * gamma + beta, centre, variance


@rule("LayerNormGrad")
def _layer_norm_grad(
    op: Operation, x: Array, dy: Array, variance: Array, centre: Array, gamma: Array, first: int, shared: int
) -> tuple[Array, Array, Array]:
    axes, outer, dy = range(first % x.ndim, x.ndim), range(shared % x.ndim), dy.evaluated()
    scale = _scale(variance, op["epsilon"]).evaluated()
    unit = ((x - centre) * scale).evaluated()
    dx = _through_moments(dy * gamma, unit, scale, axes)
    return dx, reduce("add", dy * unit, outer), reduce("add", dy, outer)


def _all_but_channels(x: Array) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule("BatchNorm", references=5)
def _batch_norm(op: Operation, *inputs: Any) -> Any:
    x, gamma, beta, centre, variance = map(present, inputs[:5])
    training, epsilon, momentum, data_format = inputs[5:]
    if data_format:
        raise op.unsupported("the format NHWC")
    x = x.evaluated()
    gamma, beta, centre, variance = (by_channel(x, value) for value in (gamma, beta, centre, variance))
    if training:
        count = x.size // x.shape[1]
        old, (centre, variance) = (centre, variance), moments(x, _all_but_channels(x))
        unbiased = variance * (count / max(count - 1, 1))
        for running, before, new in zip(inputs[3:5], old, (centre, unbiased), strict=True):
            memory, _ = mutable(op, running)
            op.builder.store(memory, (before * (1 - momentum) + new * momentum).reshape(memory.shape))
    return (x - centre) * (_scale(variance, epsilon) * gamma) + beta, centre, variance, centre, variance


@rule("BatchNormGrad")
def _batch_norm_grad(op: Operation, dy: Array, x: Array, *inputs: Any) -> tuple[Array, Array, Array]:
    gamma, centre, variance = (by_channel(x, value) for value in inputs[:3])
    training, epsilon, _ = inputs[4:]
    axes, dy, scale = _all_but_channels(x), dy.evaluated(), _scale(variance, epsilon).evaluated()
    unit = ((x - centre) * scale).evaluated()
    dx = _through_moments(dy, unit, scale * gamma, axes) if training else dy * (scale * gamma)
    return dx, reduce("add", dy * unit, axes), reduce("add", dy, axes)


def _in_groups(x: Array, groups: int) -> Array:
    """[N, G, C / G, ...]."""
    return x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _by_group(x: Array, value: Array | None, default: float) -> Array | float:
    return default if value is None else value.reshape(x.shape[1:3] + (1,) * (x.ndim - 3))


@rule("GroupNorm")
def _group_norm(op: Operation, x: Array, groups: int, gamma: Any, beta: Any, epsilon: float) -> Any:
    x = _in_groups(x.evaluated(), groups)
    centre, variance = moments(x, range(2, x.ndim))
    scale = _scale(variance, epsilon).evaluated()
    return (x - centre) * scale * _by_group(x, gamma, 1.0) + _by_group(x, beta, 0.0), centre, scale


@rule("GroupNormGrad")
def _group_norm_grad(
    op: Operation, dy: Array, x: Array, centre: Array, scale: Array, gamma: Any, groups: int, *_: bool
) -> tuple[Array, Array, Array]:
    x, dy = _in_groups(x, groups), _in_groups(dy.evaluated(), groups)
    centre, scale = (value.reshape(x.shape[:2] + (1,) * (x.ndim - 2)) for value in (centre, scale))
    unit, outer = ((x - centre) * scale).evaluated(), [0, *range(3, x.ndim)]
    dx = _through_moments(dy * _by_group(x, gamma, 1.0), unit, scale, range(2, x.ndim))
    return dx, reduce("add", dy * unit, outer), reduce("add", dy, outer)
