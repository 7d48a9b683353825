"""The forms, beside maps and views, that operators are made of: products, folds, indexing, loops."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from msrl.engine.array import FLOAT32, INT32, Array, Builder, apply, where
from msrl.engine.errors import IndexOutOfRange
from msrl.engine.ir import (
    Apply,
    Buffer,
    Check,
    Expr,
    If,
    Kernel,
    Literal,
    Loop,
    Repeat,
    Role,
    Shape,
    Store,
    View,
)

_UNROLLED_REDUCTION = 6  # up to this many terms, a reduction is an expression, which fuses like any map
_LARGE = 4096  # a tensor of this size is reduced along its first axis in pieces, which threads can share


def transposed(x: Array) -> Array:
    return x.move_axis(-1, -2)


def matmul(a: Array, b: Array) -> Array:
    """[..., m, k] times [..., k, n], with the leading axes broadcast."""
    return a.builder.target.matmul(a, b)


def product_as_sum(a: Array, b: Array) -> Array:
    """A matrix product as any other reduction, which suits every dtype and the thinnest shapes."""
    product = reduce("add", a.with_axis(-2) * transposed(b).with_axis(-3), [-1])
    return product.reshape(product.shape[:-1])


def product_into(routine: str, result: Array, a: Array, b: Array) -> Array:
    """A matrix product of float32 as one kernel over [..., m, n, k], for a target's `routine`."""
    shape = (*result.shape, a.shape[-1])

    def spread(x: Array, missing_axis: int) -> View:
        return x.with_axis(missing_axis).broadcast_to(shape).view

    sides: tuple[Expr, ...] = spread(a, -2), spread(transposed(b), -3)
    if routine == "matmul_bfloat16":
        sides = tuple(Apply("round_to_bfloat16", (side,), FLOAT32) for side in sides)
    term = Apply("mul", sides, FLOAT32)
    total = Store(spread(result, -1), term, "add", Literal(0.0, FLOAT32))
    result.builder.block.append(Kernel(shape, [total], routine))
    return result


def _identity(function: str, dtype: np.dtype) -> Any:
    if function in ("add", "mul") or dtype.kind == "b":
        return int(function in ("mul", "min"))
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if function == "max" else high


def reduce(function: str, x: Array, axes: Sequence[int]) -> Array:
    """Fold `axes` with "add", "mul", "max" or "min". They stay, with extent 1."""
    axes = [axis % x.ndim for axis in axes] if x.ndim else []
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 0:
        return x.builder.full(shape, _identity(function, x.dtype), x.dtype)
    if count <= _UNROLLED_REDUCTION:
        terms = [x.evaluated() if count > 2 else x]
        for axis in axes:
            terms = [term.slice(axis, k, 1) for term in terms for k in range(x.shape[axis])]
        return functools.reduce(lambda a, b: apply(function, a, b), terms)
    pieces = x.builder.target.pieces_of_sums
    if pieces > 1 and 0 in axes and x.size >= _LARGE and count >= pieces**3 and x.shape[0] % pieces == 0:
        x = x.reshape((pieces, x.shape[0] // pieces, *x.shape[1:]))
        return reduce(function, reduce(function, x, [axis + 1 for axis in axes]), [0]).reshape(shape)
    result = x.builder.empty(shape, x.dtype)
    x.builder.store(result.broadcast_to(x.shape), x, function, _identity(function, x.dtype))
    return result


def arg_extreme(function: str, x: Array, axis: int) -> tuple[Array, Array]:
    """The first position of the "max" or "min" along `axis`, and its value. A NaN wins."""
    x = x.evaluated()
    extreme = reduce(function, x, [axis]).evaluated()
    found = apply("eq", x, extreme) | apply("ne", x, x)
    return reduce("min", where(found, x.builder.iota(x.shape, axis), x.shape[axis] - 1), [axis]), extreme


def scan(function: str, x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    """Running sums or products along `axis`."""
    result, length = x.builder.empty(x.shape, x.dtype), x.shape[axis]
    out, x = result.move_axis(axis, -1), x.move_axis(axis, -1)
    if reverse:
        out, x = out.flip(-1), x.flip(-1)
    x.builder.store(out.slice(-1, 0, 1), _identity(function, x.dtype) if exclusive else x.slice(-1, 0, 1))
    rest, before = out.slice(-1, 1, length - 1), out.slice(-1, 0, length - 1)
    step = Apply(function, (before.expr, x.slice(-1, 0 if exclusive else 1, length - 1).expr), x.dtype)
    if rest.size:
        x.builder.block.append(Kernel(rest.shape, [Store(rest.view, step)], "scan"))
    return result


def checked(index: Array, bound: int, operator: str) -> Array:
    """`index` in memory, proven to lie below `bound`: now if it is constant, or else at run time."""
    values = index.known()
    if values is not None:
        for value in values[(values < 0) | (values >= bound)]:
            raise IndexOutOfRange.of(operator, value, bound)
        data = np.array(values, np.int64 if bound >> 31 else INT32, order="C")
        return index.builder.over(Buffer(data.dtype, data.size, Role.CONSTANT, data), index.shape)
    index = index.astype(np.dtype("int64") if index.dtype.itemsize > 4 else INT32).copy(range(index.ndim))
    assert index.view.buffer is not None
    index.builder.block.append(Check(index.view.buffer, bound, operator))
    return index


def indexed(x: Array, shape: Shape, axes: Sequence[int | Array]) -> Array:
    """A window of `shape` on the memory of `x`, to copy at once or to store into.

    Axis k of `x` follows axis `axes[k]` of the window, or is picked by `axes[k]`, a checked index that
    broadcasts to `shape`.
    """
    strides, indices = [0] * len(shape), []
    for axis, stride in zip(axes, x.view.strides, strict=True):
        if isinstance(axis, Array):
            indices.append((axis.broadcast_to(shape).view, stride))
        else:
            strides[axis] = stride
    return Array(x.builder, shape, replace(x.view, strides=tuple(strides), indices=tuple(indices)))


def along_axis(x: Array, axis: int, index: Array) -> Array:
    """The window whose element p is x at p, with coordinate `axis` replaced by index[p]."""
    return indexed(x, index.shape, [index if k == axis % x.ndim else k for k in range(x.ndim)])


def row(x: Array, index: Array) -> Array:
    """The window on x[index], for one checked index."""
    return indexed(x, x.shape[1:], [index, *range(x.ndim - 1)])


@contextmanager
def counting(builder: Builder, count: int, backwards: bool = False) -> Iterator[Array]:
    """A loop around what is emitted inside. It gives the number of the round, as a checked index."""
    done, loop = builder.full((), 0, INT32).copy(), Loop()
    builder.block.append(loop)
    with builder.inside(loop.body):
        branch = If((done < count).stored().view, [], [])
        builder.block.append(branch)
    with builder.inside(branch.then):
        yield checked(count - 1 - done if backwards else done, count, "a loop")
        builder.store(done, done + 1)
        builder.block.append(Repeat(loop))


def argsort(x: Array, axis: int, descending: bool) -> Array:
    """The int32 positions that sort `x` along `axis`; equal values keep their order."""
    key = apply("sort_key", x) if x.dtype.kind == "f" else x.astype(INT32)
    key = (-1 - key if descending else key).move_axis(axis, -1).copy(range(x.ndim))
    order = x.builder.empty(key.shape, INT32, range(x.ndim))
    scratch = x.builder.empty(key.shape, INT32, range(x.ndim))
    x.builder.block.append(
        Kernel(key.shape, [Store(order.view, key.view), Store(scratch.view, key.view)], "sort")
    )
    return order.move_axis(-1, axis)


def concatenate(pieces: Sequence[Array], axis: int, dtype: np.dtype) -> Array:
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    result, start = pieces[0].builder.empty(tuple(shape), dtype), 0
    for piece in pieces:
        result.builder.store(result.slice(axis, start, piece.shape[axis]), piece)
        start += piece.shape[axis]
    return result
