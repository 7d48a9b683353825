"""Operators that only rearrange, join, cut or fill tensors."""

import itertools
from typing import Any

import numpy as np

from msrl.engine.array import Array, apply, where
from msrl.engine.forms import checked, concatenate, indexed
from msrl.engine.ir import Shape, View
from msrl.engine.operators.table import Operation, rule, rules


def _split(op: Operation, x: Array, axis: int) -> tuple[Array, ...]:
    lengths = [piece.shape[axis] for piece in op.node.type]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=False))


def _diagonals(x: Array) -> Array:
    """How far each element lies above the main diagonal."""
    return x.builder.iota(x.shape[-2:], 1) - x.builder.iota(x.shape[-2:], 0)


def zeros(op: Operation, shape: Shape | None = None) -> Array:
    """New memory, full of zeros."""
    return op.builder.full(op.shape if shape is None else shape, 0, op.dtype).copy()


rules({
    # The table gives a result its declared shape, which is all that these do.
    "Reshape ExpandDims": lambda op, x, *_: x,
    "Transpose": lambda op, x, axes: x.permute(op.static(axes)),
    "BroadcastTo": lambda op, x, *_: x.broadcast_to(op.shape),
    "Concat": lambda op, pieces, axis: concatenate(pieces, axis, op.dtype),
    "Stack": lambda op, pieces: concatenate([x.with_axis(op["axis"]) for x in pieces], op["axis"], op.dtype),
    "StackExt": lambda op, pieces, axis: concatenate([x.with_axis(axis) for x in pieces], axis, op.dtype),
    "Split": lambda op, x, axis, _: _split(op, x, axis),
    "SplitWithSize": lambda op, x, _, axis: _split(op, x, axis),
    "Unstack": lambda op, x: tuple(x.slice(op["axis"], k, 1) for k in range(x.shape[op["axis"]])),
    "Zeros ZerosLikeExt": lambda op, *_: op.builder.full(op.shape, 0, op.dtype),
    "OnesLikeExt": lambda op, *_: op.builder.full(op.shape, 1, op.dtype),
    "Tril": lambda op, x: where(_diagonals(x) <= op["diagonal"], x, 0).astype(op.dtype),
    "Triu": lambda op, x, diagonal: where(_diagonals(x) >= diagonal, x, 0).astype(op.dtype),
    "FillV2": lambda op, _, x, *__: op.builder.array(x, op.dtype).broadcast_to(op.shape),
})  # fmt: skip


@rule("LinSpace")
def _evenly_spaced(op: Operation, start: Array, stop: Array, count: Any) -> Array:
    share = op.builder.array(np.linspace(0, 1, op.shape[0]), op.dtype)
    return start * (1 - share) + stop * share


@rule("Roll")
def _roll(op: Operation, x: Array, shifts: Any, axes: Any) -> Array:
    x = x.evaluated() if axes else x.reshape((x.size,))
    for shift, axis in zip(shifts, axes or [0], strict=True):
        cut = -shift % x.shape[axis]
        x = concatenate([x.slice(axis, cut, x.shape[axis] - cut), x.slice(axis, 0, cut)], axis, x.dtype)
    return x


@rule("Tile")
def _tile(op: Operation, x: Array, multiples: Any) -> Array:
    extents = (1,) * (len(op.shape) - x.ndim) + x.shape
    pairs = [(whole // max(extent, 1), extent) for whole, extent in zip(op.shape, extents, strict=True)]
    spaced = x.reshape(tuple(n for extent in extents for n in (1, extent)))
    return spaced.broadcast_to(tuple(n for pair in pairs for n in pair))


@rule("ReverseV2")
def _reverse(op: Operation, x: Array, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        x = x.flip(axis)
    return x


def _box(op: Operation, x: Array, begin: Any, shape: Shape) -> Array:
    for axis, start in enumerate(op.static(begin)):
        x = x.slice(axis, start, shape[axis])
    return x


@rule("Slice")
def _slice(op: Operation, x: Array, begin: Any, size: Any) -> Array:
    return _box(op, x, begin, op.shape)


@rule("SliceGrad")
def _slice_grad(op: Operation, dy: Array, x: Array, begin: Any, size: Any) -> Array:
    dx = zeros(op)
    op.builder.store(_box(op, dx, begin, dy.shape), dy)
    return dx


def _strided(op: Operation, x: Array, bounds: tuple[Any, ...], masks: tuple[int, ...]) -> Array:
    """The window that StridedSlice names. An axis that it drops may be picked by a number of run time."""
    begin, end, steps = (bound if isinstance(bound, tuple) else op.static(bound) for bound in bounds)
    no_begin, no_end, ellipsis, new_axis, shrink = (
        [mask >> k & 1 for k in range(len(begin))] for mask in masks
    )
    axis, picked = 0, {}
    for k in range(len(begin)):
        if ellipsis[k]:
            axis = x.ndim - sum(not new for new in new_axis[k + 1 :])
        elif not new_axis[k]:
            extent = x.shape[axis]
            if shrink[k] and isinstance(begin[k], Array):
                picked[axis] = checked(where(begin[k] < 0, begin[k] + extent, begin[k]), extent, op.name)
            elif shrink[k]:
                x = x.slice(axis, range(extent)[begin[k]], 1)
            else:
                start, stop = None if no_begin[k] else begin[k], None if no_end[k] else end[k]
                chosen = range(extent)[slice(*op.static((start, stop, steps[k])))]
                x = x.slice(axis, chosen.start, len(chosen), chosen.step)
            axis += 1
    if not picked:
        return x
    shape = tuple(1 if k in picked else extent for k, extent in enumerate(x.shape))
    return indexed(x.stored(), shape, [picked.get(k, k) for k in range(x.ndim)])


@rule("StridedSlice")
def _strided_slice(op: Operation, x: Array, begin: Any, end: Any, steps: Any, *masks: int) -> Array:
    window = _strided(op, x, (begin, end, steps), masks)
    return window.copy() if isinstance(window.expr, View) and window.expr.indices else window


@rule("StridedSliceGrad")
def _strided_slice_grad(op: Operation, dy: Array, shape: Any, *bounds: Any) -> Array:
    masks = tuple(op[f"{name}_mask"] for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    dx = zeros(op)
    window = _strided(op, dx, bounds, masks)
    op.builder.store(window, dy.reshape(window.shape))
    return dx


@rule("PadV3")
def _pad(op: Operation, x: Array, paddings: Any, value: Any = None) -> Array:
    if op["mode"] != "constant" or not op["paddings_contiguous"]:
        raise op.unsupported(f"mode {op['mode']}")
    result = op.builder.array(0 if value is None else value, op.dtype).broadcast_to(op.shape).copy()
    window = result
    for k, before in enumerate(op.static(paddings)[::2]):  # from the last axis; a negative amount crops
        axis = x.ndim - 1 - k
        length = min(x.shape[axis] + min(before, 0), op.shape[axis] - max(before, 0))
        window, x = window.slice(axis, max(before, 0), length), x.slice(axis, max(-before, 0), length)
    op.builder.store(window, x)
    return result


@rule("OneHot")
def _one_hot(op: Operation, index: Array, depth: Any, on: Any, off: Any, axis: int) -> Array:
    return where(apply("eq", index.with_axis(axis), op.builder.iota(op.shape, axis)), on, off)
