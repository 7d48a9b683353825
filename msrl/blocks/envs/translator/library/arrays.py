"""NumPy's functions that make, reshape, join and index arrays."""

import math
import operator
from collections import deque
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.operations import arrays
from msrl.blocks.envs.translator.operations.arrays import (
    copied,
    depth,
    first_element,
    in_order_of,
    is_contiguous,
    reshaped,
    transposed,
    true_places,
    vector,
)
from msrl.blocks.envs.translator.operations.foreign import refuse
from msrl.blocks.envs.translator.operations.sequences import is_fixed
from msrl.blocks.envs.translator.rules import AS_ARRAYS, pure, stands_for

_NESTED = list | tuple | deque | range


def for_numpy(*names: str) -> Any:
    """Stands for the functions of NumPy and the methods of arrays that have these names."""
    found = (getattr(home, name, None) for name in names for home in (np, np.ndarray))
    return stands_for(*filter(None, found), reads=AS_ARRAYS)


@pure
def axis_number(axis: int, ndim: int) -> int:
    return range(ndim)[axis]


def along(axis: int, index: Any) -> Any:
    """An index that takes all of the axes before this one."""
    return (slice(None),) * axis + (index,)


# Making arrays.


@stands_for()
def dtype_of(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype
    if not isinstance(x, _NESTED):
        assert x is not None
        if not isinstance(x, int | float):
            refuse("an array is made of something other than numbers", "Keep such things in a list.")
        return np.dtype(bool if isinstance(x, bool) else int if isinstance(x, int) else float)
    if len(x) == 0:
        return np.dtype(float)
    found = dtype_of(x[0])
    for item in x:
        found = np.promote_types(found, dtype_of(item))
    return found


@for_numpy("shape")
def _shape(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.shape
    if not isinstance(x, _NESTED):
        return ()
    return (len(x),) if depth(x) == 1 else (len(x), *_shape_of_item(x[0], depth(x) - 1))


@stands_for()
def _shape_of_item(x: Any, ndim: int) -> Any:
    assert depth(x) == ndim
    return _shape(x)


@stands_for()
def _fill(out: Any, x: Any) -> None:
    assert depth(x) == out.ndim and len(x) == len(out)
    if isinstance(x, np.ndarray):
        assert x.shape == out.shape
        out[...] = x
    elif out.ndim == 1:
        for k, item in enumerate(x):
            out[k] = item
    else:
        for k, item in enumerate(x):
            _fill(out[k], item)


@stands_for()
def _made(x: Any, dtype: Any) -> Any:
    if is_fixed(x) and depth(x) == 1:
        return vector(x, dtype)
    out = np.zeros(_shape(x), dtype)
    if isinstance(x, _NESTED):
        _fill(out, x)
    else:
        out[()] = x
    return out


@for_numpy("array")
def _array(x: Any, dtype: Any = None, *, copy: bool = True, order: str = "K", ndmin: int = 0) -> Any:
    if order not in ("K", "C"):
        refuse("only the orders 'C' and 'K' can be compiled", "")
    if not isinstance(x, np.ndarray):
        out = _made(x, dtype_of(x) if dtype is None else dtype)
    elif not copy and (dtype is None or np.dtype(dtype) == x.dtype) and (order == "K" or is_contiguous(x)):
        out = x
    else:
        out = copied(x, x.dtype if dtype is None else dtype, order == "K")
    return out if out.ndim >= ndmin else out[(None,) * (ndmin - out.ndim)]


@for_numpy("asarray", "asanyarray")
def _as_array(x: Any, dtype: Any = None) -> Any:
    return np.array(x, dtype, copy=False)


@for_numpy("ascontiguousarray")
def _as_contiguous(x: Any, dtype: Any = None) -> Any:
    return np.array(x, dtype, copy=False, order="C", ndmin=1)


@for_numpy("atleast_1d")
def _at_least_1d(x: Any) -> Any:
    return np.array(x, copy=False, ndmin=1)


def _converter(kind: Any) -> None:
    @stands_for(kind, reads=AS_ARRAYS)
    def convert(x: Any) -> Any:
        array = np.asarray(x, kind)
        return array if array.ndim else array[()]


for _kind in (np.float32, np.float64, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_):
    _converter(_kind)


@for_numpy("astype")
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return np.array(x, dtype, copy=copy) if isinstance(x, np.ndarray) else np.dtype(dtype).type(x)


@stands_for(np.ndarray.copy)
def _copy(x: Any) -> Any:
    return np.array(x, order="C") if isinstance(x, np.ndarray) else x


@stands_for(np.copy, reads=AS_ARRAYS)
def _copy_in_order(x: Any) -> Any:
    return np.array(x)


@for_numpy("fill")
def _fill_with(x: Any, value: Any) -> None:
    x[...] = value


@for_numpy("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    out = np.zeros(shape, dtype_of(fill_value) if dtype is None else dtype)
    out[...] = fill_value
    return out


@for_numpy("ones")
def _ones(shape: Any, dtype: Any = None) -> Any:
    return np.full(shape, 1, np.dtype(dtype))


@for_numpy("zeros_like", "empty_like")
def _zeros_like(x: Any, dtype: Any = None) -> Any:
    x = np.asarray(x)
    return in_order_of(np.zeros(x.shape, x.dtype if dtype is None else dtype), x)


@for_numpy("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    out = np.zeros_like(x, dtype)
    out[...] = fill_value
    return out


@for_numpy("ones_like")
def _ones_like(x: Any, dtype: Any = None) -> Any:
    return np.full_like(x, 1, dtype)


@for_numpy("eye", "identity")
def _eye(n: int, *, dtype: Any = None) -> Any:
    out = np.zeros((n, n), dtype)
    for k in range(n):
        out[k, k] = 1
    return out


@for_numpy("arange")
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    kind = np.promote_types(dtype_of((start, stop, step)), int) if dtype is None else np.dtype(dtype)
    out = np.zeros(max(math.ceil((stop - start) / step), 0), kind)
    first, second = kind.type(start), kind.type(start + step)
    for k in range(len(out)):
        out[k] = second if k == 1 else first + kind.type(k) * (second - first)
    return out


@for_numpy("linspace")
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    start, stop, parts = float(start), float(stop), num - 1 if endpoint else num
    out = np.arange(num, dtype=float) * ((stop - start) / max(parts, 1)) + start
    if endpoint and num > 1:
        out[-1] = stop
    return (
        out if dtype is None else (np.floor(out) if np.issubdtype(dtype, np.integer) else out).astype(dtype)
    )


# Out of arrays.


@for_numpy("item")
def _item(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        assert x.size == 1
        x = first_element(x)
    return bool(x) if isinstance(x, np.bool_) else int(x) if isinstance(x, np.integer) else float(x)


@for_numpy("tolist")
def _to_list(x: Any) -> Any:
    return [item.tolist() for item in x] if x.ndim else x.item()


@stands_for(np.size, reads=AS_ARRAYS)
def _size(x: Any) -> Any:
    return np.asarray(x).size


@stands_for(np.ndim, reads=AS_ARRAYS)
def _ndim(x: Any) -> Any:
    return depth(x)


@for_numpy("isscalar")
def _is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | str | np.generic)


@stands_for(operator.contains, when=(np.ndarray,))
def _contains(x: Any, wanted: Any) -> bool:
    return bool((x == wanted).any())


# Shapes.


@for_numpy("reshape")
def _reshape(x: Any, shape: Any, *more: Any) -> Any:
    return reshaped(np.asarray(x), (shape, *more) if more else shape)


@for_numpy("ravel")
def _ravel(x: Any) -> Any:
    return reshaped(np.array(x, copy=False, order="C"), -1)


@for_numpy("flatten")
def _flatten(x: Any) -> Any:
    return reshaped(np.array(x, order="C"), -1)


@stands_for(np.transpose, np.ndarray.transpose, np.ndarray.T, reads=AS_ARRAYS)
def _transpose(x: Any, axes: Any = None, *more: Any) -> Any:
    x = np.asarray(x)
    return transposed(
        x, tuple(range(x.ndim - 1, -1, -1)) if axes is None else (axes, *more) if more else axes
    )


@pure
def _moved(ndim: int, source: int, count: int, place: int) -> tuple[int, ...]:
    """The order of axes in which `count` of them have gone from `source` to `place`."""
    moving = range(ndim)[source:][:count]
    others, place = [k for k in range(ndim) if k not in moving], range(ndim)[place]
    return (*others[:place], *moving, *others[place:])


@for_numpy("moveaxis")
def _move_axis(x: Any, source: int, destination: int) -> Any:
    return transposed(x, _moved(x.ndim, source, 1, destination))


@for_numpy("swapaxes")
def _swap_axes(x: Any, axis1: int, axis2: int) -> Any:
    a, b = axis_number(axis1, x.ndim), axis_number(axis2, x.ndim)
    return transposed(x, tuple(b if k == a else a if k == b else k for k in range(x.ndim)))


@for_numpy("expand_dims")
def _expand_dims(x: Any, axis: int) -> Any:
    x = np.asarray(x)
    return x[along(axis_number(axis, x.ndim + 1), None)]


@for_numpy("squeeze")
def _squeeze(x: Any, axis: Any = None) -> Any:
    x = np.asarray(x)
    if axis is not None:
        assert x.shape[axis] == 1
        return x[(*along(axis_number(axis, x.ndim), 0), ...)]
    for k in range(x.ndim):
        if x.shape[k] == 1:
            return np.squeeze(np.squeeze(x, k))
    return x


@for_numpy("flip")
def _flip(x: Any, axis: Any = None) -> Any:
    x, backwards = np.asarray(x), slice(None, None, -1)
    return x[(backwards,) * x.ndim if axis is None else along(axis_number(axis, x.ndim), backwards)]


@for_numpy("flipud")
def _flip_up_down(x: Any) -> Any:
    return np.flip(x, 0)


@for_numpy("fliplr")
def _flip_left_right(x: Any) -> Any:
    return np.flip(x, 1)


@for_numpy("rot90")
def _rotate(x: Any, k: int = 1) -> Any:
    x = np.asarray(x)[:]
    for _ in range(k % 4):
        x = np.swapaxes(np.flip(x, 1), 0, 1)
    return x


# Joining and rearranging.


@stands_for()
def _joined(parts: Any, axis: int, dtype: Any, like: Any) -> Any:
    axis, total = axis_number(axis, like.ndim), 0
    for part in parts:
        assert part.ndim == like.ndim
        assert part.shape[:axis] == like.shape[:axis] and part.shape[axis + 1 :] == like.shape[axis + 1 :]
        total += part.shape[axis]
    out, start = np.zeros((*like.shape[:axis], total, *like.shape[axis + 1 :]), dtype), 0
    for part in parts:
        out[along(axis, slice(start, start + part.shape[axis]))] = part
        start += part.shape[axis]
    return out


@for_numpy("concatenate")
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = tuple(np.asarray(each) if axis is not None else np.ravel(each) for each in arrays)
    found = parts[0].dtype
    for part in parts:
        found = np.promote_types(found, part.dtype)
    assert dtype is None or np.can_cast(found, dtype, "same_kind")
    return _joined(parts, axis or 0, found if dtype is None else dtype, parts[0])


@for_numpy("stack")
def _stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    result = np.concatenate([np.expand_dims(each, axis) for each in arrays], axis, dtype=dtype)
    if out is None:
        return result
    assert result.shape == out.shape and np.can_cast(result.dtype, out.dtype, "same_kind")
    out[...] = result
    return out


@for_numpy("hstack")
def _hstack(arrays: Any, *, dtype: Any = None) -> Any:
    parts = tuple(np.atleast_1d(each) for each in arrays)
    return (
        np.concatenate(parts, 0, dtype=dtype) if parts[0].ndim == 1 else np.concatenate(parts, 1, dtype=dtype)
    )


@for_numpy("vstack")
def _vstack(arrays: Any, *, dtype: Any = None) -> Any:
    return np.concatenate([np.array(each, copy=False, ndmin=2) for each in arrays], dtype=dtype)


@for_numpy("column_stack")
def _column_stack(arrays: Any) -> Any:
    return np.concatenate([np.array(x, ndmin=2).T if np.ndim(x) < 2 else x for x in arrays], 1)


@for_numpy("append")
def _append(x: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((x, values), axis)


@for_numpy("delete")
def _delete(x: Any, index: Any, axis: Any = None) -> Any:
    x = np.ravel(x) if axis is None else np.asarray(x)
    kept = np.ones(x.shape[axis or 0], bool)
    kept[index] = False
    return x[along(axis_number(axis or 0, x.ndim), kept)]


@for_numpy("roll")
def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    x = np.asarray(x)
    if axis is None:
        return np.roll(x.ravel(), shift, 0).reshape(x.shape)
    axis, out = axis_number(axis, x.ndim), np.zeros_like(x)
    cut = operator.index(shift) % max(x.shape[axis], 1)
    out[along(axis, slice(cut, None))] = x[along(axis, slice(x.shape[axis] - cut))]
    out[along(axis, slice(cut))] = x[along(axis, slice(x.shape[axis] - cut, None))]
    return out


@for_numpy("repeat")
def _repeat(x: Any, repeats: Any, axis: Any = None) -> Any:
    x = np.ravel(x) if axis is None else np.asarray(x)
    counts = np.full(x.shape[axis or 0], repeats, int)
    assert (counts >= 0).all()
    places = np.array([k for k in range(len(counts)) for _ in range(counts[k])], int)
    return x[along(axis_number(axis or 0, x.ndim), places)].copy()


@for_numpy("tile")
def _tile(x: Any, reps: Any) -> Any:
    counts = reps if isinstance(reps, tuple) else (reps,)
    x = np.array(x, ndmin=len(counts))
    for k in range(len(counts)):
        x = np.concatenate([x] * counts[k] if counts[k] > 0 else [], k - len(counts))
    return x


@for_numpy("pad")
def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode != "constant" or np.ndim(constant_values):
        refuse("np.pad can be compiled with one constant only", "")
    x = np.asarray(x)
    widths = np.full((x.ndim, 2), pad_width, int)
    assert (widths >= 0).all()
    out = np.full(
        tuple(x.shape[k] + widths[k, 0] + widths[k, 1] for k in range(x.ndim)), constant_values, x.dtype
    )
    out[tuple(slice(widths[k, 0], widths[k, 0] + x.shape[k]) for k in range(x.ndim))] = x
    return out


# Indexing with arrays.


@for_numpy("flatnonzero")
def _flat_nonzero(x: Any) -> Any:
    return true_places(np.array(x, bool, copy=False, order="C"))


@for_numpy("unravel_index")
def _unravel(indices: Any, shape: Any) -> Any:
    indices = np.asarray(indices, int)[()]
    assert np.all(indices >= 0) and np.all(indices < math.prod(shape))
    return tuple(indices // math.prod(shape[k + 1 :]) % shape[k] for k in range(len(shape)))


@for_numpy("nonzero", "where")
def _nonzero(x: Any) -> Any:
    x = np.atleast_1d(x)
    places = np.flatnonzero(x)
    if x.ndim == 1:
        return (places,)
    return tuple(places // math.prod(x.shape[k + 1 :]) % x.shape[k] for k in range(x.ndim))


@for_numpy("argwhere")
def _argwhere(x: Any) -> Any:
    return np.stack(np.nonzero(x)).T


def _flat_indices(indices: Any) -> Any:
    """Broadcast against each other, with the shape that they then have."""
    for each in indices:
        assert np.issubdtype(each.dtype, np.integer)
    if len(indices) == 1:
        return (indices[0].ravel(),), indices[0].shape
    zero = np.zeros_like(indices[0], int)
    for each in indices[1:]:
        zero = zero + np.zeros_like(each, int)
    return tuple(np.full(zero.shape, each).ravel() for each in indices), zero.shape


@stands_for(arrays.gather)
def _gather(x: Any, indices: Any, place: int) -> Any:
    (flat, shape), rest = _flat_indices(indices), x.shape[len(indices) :]
    out = np.zeros((len(flat[0]), *rest), x.dtype)
    for k in range(len(out)):
        out[k] = x[tuple(each[k] for each in flat)]
    out = out if len(shape) == 1 else out.reshape((*shape, *rest))
    return transposed(out, _moved(out.ndim, 0, len(shape), place)) if place else out


@stands_for(arrays.scatter)
def _scatter(x: Any, indices: Any, place: int, value: Any) -> None:
    (flat, shape), rest = _flat_indices(indices), x.shape[len(indices) :]
    values = np.zeros((*shape, *rest), x.dtype)
    (transposed(values, _moved(values.ndim, 0, len(shape), place)) if place else values)[...] = value
    flat, values = tuple(each.copy() for each in flat), values.reshape((len(flat[0]), *rest))
    for k in range(len(values)):
        x[tuple(each[k] for each in flat)] = values[k]


@for_numpy("take")
def _take(x: Any, indices: Any, axis: Any = None) -> Any:
    x = np.ravel(x) if axis is None else np.asarray(x)
    return x[along(axis_number(axis or 0, x.ndim), indices)].copy()
