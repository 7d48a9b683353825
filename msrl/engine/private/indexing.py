"""`x[i]` and `x[i] = y` in a graph, as eager mode has them. These wrap MindSpore's own functions.

There, a slice or a tuple of indices reads a Parameter at no fixed time, and a write through a slice, a mask
or `...` changes a copy. With a tensor in a tuple, `x[:, columns]` has a dynamic shape, `x[:, column]` does
not compile, a negative index does not count from the end, and a negative step loses the gradient.
"""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from mindspore.ops.composite.multitype_ops._compile_utils import is_parameter

_each = ops.Map()


def present(x: Any) -> Any:
    """A Parameter's value at this point of the code."""
    if is_parameter(x):
        return ops.logical_or(x, x) if x.dtype == ms.bool_ else x.value()  # `value` refuses booleans
    return x


def _present_index(index: Any) -> Any:
    if isinstance(index, tuple) and not ops.isconstant(index):
        return _each(present, index)
    return index


def _described(item: Any) -> Any:
    """What is known of an index while compiling: the shape of a tensor of integers, or a constant itself."""
    if isinstance(item, Tensor):
        return ("tensor", item.shape) if item.dtype in (ms.int32, ms.int64) else ("other", None)
    return ("constant", item) if ops.isconstant(item) else ("other", None)


@ops.constexpr(reuse_result=False)
def _plan(shape: tuple[int, ...], items: tuple[tuple[str, Any], ...]) -> tuple[Any, ...]:
    """NumPy's rules, for a tuple of tensors, numbers, slices, None and `...`. For any other it is empty.

    It gives the shape of the result; coordinates [..., depth] in the leading axes, with zeros for the tensors
    to fill; and for each tensor its place in the tuple, the extent of its axis, its shape among the
    coordinates, and its column.
    """
    basic = (int, slice, type(None), type(...))
    if min(shape, default=0) <= 0 or not all(kind == "tensor" or type(x) in basic for kind, x in items):
        return ()
    if any(kind == "other" or (kind == "tensor" and min(x, default=1) <= 0) for kind, x in items):
        return ()
    stand_ins = [np.broadcast_to(0, x) if kind == "tensor" else x for kind, x in items]
    picked = [k for k, x in enumerate(stand_ins) if isinstance(x, int | np.ndarray)]
    skipped = len(shape) - sum(x is not None and x is not ... for x in stand_ins)
    if skipped < 0 or not any(kind == "tensor" for kind, _ in items):
        return ()
    common = np.broadcast_shapes(*(np.shape(stand_ins[k]) for k in picked))
    spans: list[tuple[int, range]] = []  # each axis of the data that stays, and its coordinates
    axes, axis, first = {}, 0, 0  # the axis that each pick works on, and where the picks go among the spans
    result: list[int] = []
    for k, x in enumerate([*stand_ins, ...] if not any(x is ... for x in stand_ins) else stand_ins):
        if k in picked:
            if k == picked[0] and picked[-1] - k < len(picked):  # picks that stand apart go in front
                first, result = len(spans), result + list(common)
            axes[k], axis = axis, axis + 1
        for part in [slice(None)] * skipped if x is ... else [x] if isinstance(x, slice) else []:
            spans.append((axis, range(shape[axis])[part]))
            result, axis = [*result, len(spans[-1][1])], axis + 1
        result += [1] * (x is None)
    result = result if picked[-1] - picked[0] < len(picked) else [*common, *result]
    if 0 in result:
        return ()
    depth = len(shape)
    while spans and spans[-1] == (depth - 1, range(shape[depth - 1])):  # whole rows need no coordinates
        spans, depth = spans[:-1], depth - 1
    extents = [len(span) for _, span in spans]
    coordinates = np.zeros([*extents[:first], *[1] * len(common), *extents[first:], depth], np.int64)
    for k, (axis, span) in enumerate(spans):
        after = len(spans) - 1 - k + (len(common) if k < first else 0)
        coordinates[..., axis] = np.reshape(span, (-1,) + (1,) * after)
    tensors = []
    for k, axis in axes.items():
        if items[k][0] == "tensor":
            placed = items[k][1] + (1,) * (len(spans) - first + 1)
            tensors.append((k, shape[axis], placed, Tensor(np.eye(depth, dtype=np.int64)[axis])))
        else:
            coordinates[..., axis] = range(shape[axis])[items[k][1]]
    return tuple(result), Tensor(coordinates), tuple(tensors)


@ops.constexpr(reuse_result=False)
def _has_a_tensor(index: tuple[Any, ...]) -> bool:
    return any(isinstance(item, Tensor) for item in index)


def _planned(data: Tensor, index: Any) -> tuple[Any, ...]:
    if not isinstance(index, tuple) or not ops.isconstant(data.shape):
        return ()
    if ops.isconstant(index) and not _has_a_tensor(index):
        return ()
    items: tuple[Any, ...] = ()
    for item in index:
        items += (_described(item),)
    return _plan(data.shape, items)


def _coordinates(plan: tuple[Any, ...], index: tuple[Any, ...]) -> Tensor:
    """[points, depth], for GatherNd and its kin."""
    coordinates = plan[1]
    for place, extent, shape, column in plan[2]:
        picked = ops.cast(index[place], ms.int64)
        coordinates = (
            coordinates + ops.reshape(ops.select(picked < 0, picked + extent, picked), shape) * column
        )
    return ops.reshape(coordinates, (-1, coordinates.shape[-1]))


@ops.constexpr(reuse_result=False)
def _forwards(shape: tuple[int, ...], index: Any) -> tuple[Any, ...]:
    """The axes that slices run backwards along, and the index that gives the same once those are flipped."""
    items = list(index) if isinstance(index, tuple) else [index]
    if min(shape, default=0) < 0 or not all(x is None or x is ... or type(x) in (int, slice) for x in items):
        return ()
    axis, flipped = 0, []
    for k, item in enumerate(items):
        if (
            isinstance(item, slice)
            and axis < len(shape)
            and (item.step or 1) < 0
            and range(shape[axis])[item]
        ):
            span, last = range(shape[axis])[item], shape[axis] - 1
            items[k] = slice(last - span[0], last - span[-1] + 1, -span.step)
            flipped.append(axis)
        axis += (
            len(shape) - sum(x is not None and x is not ... for x in items)
            if item is ...
            else item is not None
        )
    return (tuple(flipped), tuple(items) if isinstance(index, tuple) else items[0]) if flipped else ()


def reading(original: Callable[..., Any]) -> Callable[..., Any]:
    def read(data: Tensor, index: Any) -> Any:
        plan = _planned(data, index)
        if plan:
            return ops.reshape(ops.gather_nd(data, _coordinates(plan, index)), plan[0])
        forwards = _forwards(data.shape, index) if ops.isconstant((data.shape, index)) else ()
        if forwards:
            return original(ops.flip(data, forwards[0]), forwards[1])
        return original(present(data), _present_index(index))

    return read


def _kept(data: Tensor, result: Tensor) -> Tensor:
    if is_parameter(data) and not is_parameter(result):
        ops.assign(data, result)
        return data
    return result


def writing(original: Callable[..., Any]) -> Callable[..., Any]:
    def write(data: Tensor, index: Any, value: Any) -> Any:
        if data.dtype == ms.bool_:  # the scatter operators take none
            number = value.astype(ms.float32) if isinstance(value, Tensor) else value
            return _kept(data, write_numbers(data.astype(ms.float32), index, number).astype(ms.bool_))
        return write_numbers(data, index, value)

    def write_numbers(data: Tensor, index: Any, value: Any) -> Any:
        plan = _planned(data, index)
        if not plan or not isinstance(value, Tensor) or value.ndim > len(plan[0]):
            return _kept(data, original(data, _present_index(index), present(value)))
        points = _coordinates(plan, index)
        rows = ops.broadcast_to(ops.cast(value, data.dtype), plan[0])
        rows = ops.reshape(rows, points.shape[:1] + data.shape[points.shape[1] :])
        if is_parameter(data):
            ops.scatter_nd_update(data, points, rows)
            return data
        return ops.tensor_scatter_update(data, points, rows)

    return write


def filling(original: Callable[..., Any]) -> Callable[..., Any]:
    def fill(data: Tensor, value: Any) -> Any:
        return _kept(data, original(data, present(value)))

    return fill
