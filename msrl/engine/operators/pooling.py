"""Max, average and adaptive pooling, with their gradients."""

import functools
import math
from typing import Any

import numpy as np

from msrl.engine.array import INT32, Array, apply, where
from msrl.engine.forms import along_axis, checked, indexed, reduce
from msrl.engine.ir import Shape
from msrl.engine.operators.shapes import zeros
from msrl.engine.operators.table import Operation, rule, rules
from msrl.engine.windows import Windows

_NOWHERE = 2**31 - 1  # the position of padding


def _sliding(
    image: Shape, output: Shape, size: Shape, stride: Shape, padding: Any, dilation: Any = None
) -> Windows:
    """For tensors [N, C, ...]. `padding` goes in front of each axis, and is None for "same" and "valid"."""
    rank = len(image) - 2
    size, stride, dilation = size[-rank:], stride[-rank:], (dilation or (1,) * rank)[-rank:]
    if padding is None:  # half of what the windows need, which is nothing for "valid"
        axes = zip(image[2:], output[2:], size, stride, strict=True)
        padding = [max((count - 1) * step + length - extent, 0) // 2 for extent, count, length, step in axes]
    return Windows(image[2:], output[2:], size, stride, dilation, tuple(padding))


def _inside(windows: Windows) -> range:
    return range(-len(windows.size), 0)


# Maxima. A position counts through one image, in row-major order.


def _first_maximum(values: Array, positions: Array, axes: range) -> tuple[Array, Array]:
    """The largest of `values` along `axes`, and the least of its `positions`. A NaN wins."""
    largest = reduce("max", values, axes).evaluated()
    found = apply("eq", values, largest) | apply("ne", values, values)
    return largest, reduce("min", where(found, positions, _NOWHERE), axes)


def _max_pool(x: Array, windows: Windows) -> tuple[Array, Array]:
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    positions = x.builder.iota((math.prod(windows.image),), 0).reshape(windows.image)
    return _first_maximum(windows.over(x, lowest), windows.over(positions, _NOWHERE), _inside(windows))


def _to_maxima(op: Operation, dy: Array, positions: Array, leading: int = 2) -> Array:
    """The gradient of a max pool: each of `dy` goes to its position."""
    dx = zeros(op, (*op.shape[:leading], math.prod(op.shape[leading:])))
    flat = (*dy.shape[:leading], math.prod(dy.shape[leading:]))
    index = checked(positions.reshape(flat), dx.shape[-1], op.name)
    op.builder.store(along_axis(dx, -1, index), dy.reshape(flat), "add")
    return dx


def _max_windows(op: Operation, image: Shape, output: Shape) -> Windows:
    options = op.node.attributes
    if options.get("format") == "NHWC":
        raise op.unsupported("the format NHWC")
    padding = options["pads"][2 - len(image) :] if "pads" in options else None
    padding = options["pad_list"][::2] if options.get("pad_mode") in ("PAD", "CALCULATED") else padding
    size = options.get("ksize") or options["kernel_size"]
    return _sliding(image, output, size, op["strides"], padding, options.get("dilation"))


@rule("MaxPool", "MaxPool3D", "MaxPoolWithArgmaxV2", "MaxPool3DWithArgmax")
def _max_pool_forward(op: Operation, x: Array) -> Any:
    values, positions = _max_pool(x, _max_windows(op, x.shape, op.shape))
    return (values, positions) if "Argmax" in op.name else values


@rule("MaxPoolGrad", "MaxPool3DGrad")
def _max_pool_grad(op: Operation, x: Array, y: Array, dy: Array) -> Array:
    return _to_maxima(op, dy, _max_pool(x, _max_windows(op, x.shape, y.shape))[1])


@rule("MaxPoolGradWithArgmaxV2", "MaxPool3DGradWithArgmax")
def _max_pool_grad_from_positions(op: Operation, x: Array, dy: Array, positions: Array) -> Array:
    return _to_maxima(op, dy, positions)


# Averages.


def _counts(windows: Windows, with_padding: bool) -> np.ndarray:
    """How many elements each window has. What hangs over the padding never counts."""
    counts = []
    for axis, extent in enumerate(windows.image):
        starts = np.arange(windows.count[axis]) * windows.stride[axis] - windows.before[axis]
        margin = windows.before[axis] * with_padding
        counts.append(np.minimum(starts + windows.size[axis], extent + margin) - np.maximum(starts, -margin))
    return functools.reduce(np.multiply.outer, counts)


def _average_windows(op: Operation, image: Shape, output: Shape, *options: Any) -> tuple[Windows, Array]:
    """The windows, and what the sum of each is divided by."""
    if options:
        size, stride, _, data_format = options
        if data_format:
            raise op.unsupported("the format NHWC")
        windows = _sliding(image, output, size, stride, None)
        return windows, op.builder.array(_counts(windows, False), op.dtype)
    is_padded = op["pad_mode"] == "PAD"
    windows = _sliding(
        image, output, op["kernel_size"], op["strides"], op["pad_list"][::2] if is_padded else None
    )
    divisor = op["divisor_override"] or _counts(windows, is_padded and op["count_include_pad"])
    return windows, op.builder.array(divisor, op.dtype)


@rule("AvgPool", "AvgPool3D")
def _average_pool(op: Operation, x: Array, *options: Any) -> Array:
    windows, divisor = _average_windows(op, x.shape, op.shape, *options)
    return reduce("add", windows.over(x, 0), _inside(windows)).reshape(op.shape) / divisor


def _average_pool_grad(op: Operation, dy: Array, *options: Any) -> Array:
    windows, divisor = _average_windows(op, op.shape, dy.shape, *options)
    shares = (dy / divisor).reshape(dy.shape + (1,) * len(windows.size))
    return windows.summed(shares.broadcast_to(dy.shape + windows.size))


rules({
    "AvgPoolGrad": lambda op, x, y, dy, *options: _average_pool_grad(op, dy, *options),
    "AvgPool3DGrad": lambda op, shape, dy: _average_pool_grad(op, dy),
})  # fmt: skip


# Adaptive pooling. Its windows differ in size, so tables of indices list them.


class _Adaptive:
    """Windows [..., *count, *size] on x. One that is smaller than the largest repeats its last entries."""

    def __init__(self, op: Operation, x: Array, output: Shape) -> None:
        rank = 3 if "3D" in op.name else 2
        self.axes, image = range(-rank, 0), x.shape[-rank:]
        tables, is_own = [], np.ones((), bool)
        for k, (extent, count) in enumerate(zip(image, output[-rank:], strict=True)):
            starts, stops = np.arange(count) * extent // count, -(-np.arange(1, count + 1) * extent // count)
            table = starts[:, None] + np.arange((stops - starts).max())
            others = [axis for axis in range(2 * rank) if axis % rank != k]
            tables.append(np.expand_dims(np.minimum(table, stops[:, None] - 1), others))
            is_own = is_own & np.expand_dims(table < stops[:, None], others)
        picked = [checked(op.builder.array(t), n, op.name) for t, n in zip(tables, image, strict=True)]
        self.values = indexed(x, x.shape[:-rank] + is_own.shape, [*range(x.ndim - rank), *picked])
        self.positions = op.builder.array(np.ravel_multi_index(tables, image), INT32)
        self.is_own = op.builder.array(is_own)
        self.sizes = op.builder.array(is_own.sum(tuple(self.axes), keepdims=True), x.dtype)


@rule("AdaptiveMaxPool2D", "AdaptiveMaxPool3D")
def _adaptive_max_pool(op: Operation, x: Array, output: Any) -> tuple[Array, Array]:
    windows = _Adaptive(op, x.stored(), op.shape)
    return _first_maximum(windows.values.copy(), windows.positions, windows.axes)


@rule("AdaptiveMaxPool2DGrad", "AdaptiveMaxPool3DGrad")
def _adaptive_max_pool_grad(op: Operation, dy: Array, x: Array, positions: Array) -> Array:
    return _to_maxima(op, dy, positions, x.ndim - (3 if "3D" in op.name else 2))


@rule("AdaptiveAvgPool2D", "AdaptiveAvgPool3D")
def _adaptive_average_pool(op: Operation, x: Array) -> Array:
    windows = _Adaptive(op, x.stored(), op.shape)
    return reduce("add", where(windows.is_own, windows.values.copy(), 0), windows.axes) / windows.sizes


@rule("AdaptiveAvgPool2DGrad", "AdaptiveAvgPool3DGrad")
def _adaptive_average_pool_grad(op: Operation, dy: Array, shape: Any) -> Array:
    dx = zeros(op)
    windows = _Adaptive(op, dx, dy.shape)
    shares = dy.reshape(dy.shape + (1,) * len(windows.axes)) / windows.sizes
    op.builder.store(windows.values, where(windows.is_own, shares, 0), "add")
    return dx
