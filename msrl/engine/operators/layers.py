"""Linear layers, convolution, normalisation and losses, with their gradients."""

import math
from typing import Any

from msrl.engine.array import Array, apply, where
from msrl.engine.forms import reduce
from msrl.engine.ir import Shape
from msrl.engine.matmul import matmul, transposed
from msrl.engine.operators.elementwise import clamp
from msrl.engine.operators.reductions import mean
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


@rule("LayerNorm")
def _layer_norm(
    op: Operation, x: Array, gamma: Array, beta: Array, first: int, _: int, epsilon: float
) -> Any:
    axes, x = range(first % x.ndim, x.ndim), x.evaluated()
    centre = mean(x, axes).evaluated()
    variance = mean((x - centre) * (x - centre), axes).evaluated()
    return (x - centre) * (1 / apply("sqrt", variance + epsilon)) * gamma + beta, centre, variance


@rule("LayerNormGrad")
def _layer_norm_grad(
    op: Operation, x: Array, dy: Array, variance: Array, centre: Array, gamma: Array, first: int, shared: int
) -> tuple[Array, Array, Array]:
    axes, outer, dy = range(first % x.ndim, x.ndim), range(shared % x.ndim), dy.evaluated()
    scale = (1 / apply("sqrt", variance + op["epsilon"])).evaluated()
    unit, pull = ((x - centre) * scale).evaluated(), dy * gamma
    dx = scale * (pull - mean(pull, axes) - unit * mean(pull * unit, axes))
    return dx, reduce("add", dy * unit, outer), reduce("add", dy, outer)


@rule("SmoothL1Loss")
def _smooth_l1(op: Operation, x: Array, y: Array, beta: float, reduction: int) -> Array:
    size = apply("abs", x - y)
    loss = where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)
    if reduction in (_SUM, _MEAN):
        return reduce("add", loss, range(x.ndim)) / (x.size if reduction == _MEAN else 1)
    return loss


@rule("SmoothL1LossGrad")
def _smooth_l1_grad(op: Operation, x: Array, y: Array, dy: Array, beta: float, reduction: int) -> Array:
    return clamp((x - y) / beta, -1, 1) * dy / (x.size if reduction == _MEAN else 1)


class _Convolution:
    """A convolution as a matrix product: each row is the patch of the input under one output pixel."""

    def __init__(self, op: Operation, image: Shape, kernel: Shape, output: Shape) -> None:
        if op["group"] != 1 or op["format"] != "NCHW":
            raise op.unsupported("groups or another format than NCHW")
        self.builder, self.image, self.kernel, self.output = op.builder, image, kernel, output
        self.stride, self.dilation = op["stride"][-2:], op["dilation"][-2:]
        self.top, bottom, self.left, right = op["pad_list"]
        self.padded = (*image[:2], image[2] + self.top + bottom, image[3] + self.left + right)
        # A patch lists its channels last, unless they are too few to be copied as vectors.
        self.patch_axes = (2, 3, 1) if image[1] > kernel[3] else (1, 2, 3)
        self.patch = tuple(kernel[axis] for axis in self.patch_axes)

    def canvas(self, dtype: Any) -> Array:
        return self.builder.full(self.padded, 0, dtype).copy((0, *self.patch_axes))

    def unpadded(self, canvas: Array) -> Array:
        return canvas.slice(2, self.top, self.image[2]).slice(3, self.left, self.image[3])

    def windows(self, canvas: Array) -> Array:
        """[N, OH, OW, *patch], overlapping in the memory of `canvas`."""

        def strides(s: Shape) -> tuple[Shape, int]:
            within = (0, s[1], s[2] * self.dilation[0], s[3] * self.dilation[1])
            return (
                s[0],
                s[2] * self.stride[0],
                s[3] * self.stride[1],
                *(within[k] for k in self.patch_axes),
            ), 0

        return canvas.restrided((self.output[0], *self.output[2:], *self.patch), strides)

    def patches(self, x: Array) -> Array:
        def gather() -> Array:
            canvas = x.stored() if self.padded == self.image else self.canvas(x.dtype)
            if self.padded != self.image:
                self.builder.store(self.unpadded(canvas), x)
            return _as_matrix(self.windows(canvas), 3)

        return self.builder.cached((x.expr, self.padded, self.patch, self.stride, self.dilation), gather)

    def filters(self, weight: Array) -> Array:
        return _as_matrix(weight.permute((0, *self.patch_axes)), 1)


def _as_matrix(x: Array, row_axes: int) -> Array:
    return x.reshape((math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


@rule("Conv2D")
def _conv(op: Operation, x: Array, weight: Array) -> Array:
    conv = _Convolution(op, x.shape, weight.shape, op.shape)
    y = matmul(conv.patches(x), transposed(conv.filters(weight)))
    return y.reshape((op.shape[0], *op.shape[2:], op.shape[1])).move_axis(3, 1)


@rule("Conv2DBackpropFilter")
def _conv_weight_grad(op: Operation, dy: Array, x: Array, shape: Any) -> Array:
    conv = _Convolution(op, x.shape, op.shape, dy.shape)
    dw = matmul(transposed(_as_matrix(dy.move_axis(1, 3), 3)), conv.patches(x))
    return dw.reshape((op.shape[0], *conv.patch)).permute(
        (0, *(1 + conv.patch_axes.index(k) for k in (1, 2, 3)))
    )


@rule("Conv2DBackpropInput")
def _conv_input_grad(op: Operation, dy: Array, weight: Array, shape: Any) -> Array:
    conv = _Convolution(op, op.shape, weight.shape, dy.shape)
    canvas = conv.canvas(op.dtype)
    windows = conv.windows(canvas)
    patches = matmul(_as_matrix(dy.move_axis(1, 3), 3), conv.filters(weight))
    op.builder.store(windows, patches.reshape(windows.shape), "add")
    return conv.unpadded(canvas)
