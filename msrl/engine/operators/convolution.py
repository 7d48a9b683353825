"""Convolutions and their gradients. The target decides how each sum is carried out."""

from typing import Any

from msrl.engine.array import Array
from msrl.engine.ir import Shape
from msrl.engine.operators.table import Operation, rule
from msrl.engine.windows import Windows


def _windows(op: Operation, image: Shape, weight: Shape, output: Shape) -> Windows:
    if op["format"] != "NCHW":
        raise op.unsupported(f"the format {op['format']}")
    return Windows(
        image[2:], output[2:], weight[2:], op["stride"][-2:], op["dilation"][-2:], op["pad_list"][::2]
    )


def _grouped(op: Operation, x: Array, axis: int) -> Array:
    """With the channels along `axis` split into their groups."""
    return x.reshape((*x.shape[:axis], op["group"], x.shape[axis] // op["group"], *x.shape[axis + 1 :]))


@rule("Conv2D")
def _conv(op: Operation, x: Array, weight: Array) -> Array:
    windows = _windows(op, x.shape, weight.shape, op.shape)
    return op.builder.target.convolve(windows, _grouped(op, x, 1), _grouped(op, weight, 0))


@rule("Conv2DBackpropFilter")
def _conv_weight_grad(op: Operation, dy: Array, x: Array, shape: Any) -> Array:
    windows = _windows(op, x.shape, op.shape, dy.shape)
    return op.builder.target.convolve_for_weight(windows, _grouped(op, x, 1), _grouped(op, dy, 1))


@rule("Conv2DBackpropInput", "Conv2DTranspose")
def _conv_input_grad(op: Operation, dy: Array, weight: Array, shape: Any) -> Array:
    windows = _windows(op, op.shape, weight.shape, dy.shape)
    return op.builder.target.convolve_for_input(windows, _grouped(op, dy, 1), _grouped(op, weight, 0))
