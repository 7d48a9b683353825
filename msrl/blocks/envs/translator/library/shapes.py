"""NumPy's functions that reshape, join and rearrange arrays."""

import operator
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.library.arrays import along, axis_number, for_numpy
from msrl.blocks.envs.translator.operations.arrays import (
    reshaped,
    transposed,
)
from msrl.blocks.envs.translator.operations.foreign import refuse
from msrl.blocks.envs.translator.rules import AS_ARRAYS, pure, stands_for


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
def moved(ndim: int, source: int, count: int, place: int) -> tuple[int, ...]:
    """The order of axes in which `count` of them have gone from `source` to `place`."""
    moving = range(ndim)[source:][:count]
    others, place = [k for k in range(ndim) if k not in moving], range(ndim)[place]
    return (*others[:place], *moving, *others[place:])


@for_numpy("moveaxis")
def _move_axis(x: Any, source: int, destination: int) -> Any:
    return transposed(x, moved(x.ndim, source, 1, destination))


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


@for_numpy("insert")
def _insert(x: Any, index: int, values: Any) -> Any:
    x = np.ravel(x)
    assert -len(x) <= operator.index(index) <= len(x)
    return np.concatenate((x[:index], np.array(values, x.dtype, ndmin=1), x[index:]))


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


@for_numpy("split")
def _split(x: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    axis = axis_number(axis, x.ndim)
    if np.ndim(indices_or_sections):
        edges = [0, *indices_or_sections, x.shape[axis]]
    else:
        assert indices_or_sections > 0 and x.shape[axis] % indices_or_sections == 0
        edges = [x.shape[axis] // indices_or_sections * k for k in range(indices_or_sections + 1)]
    return [x[along(axis, slice(edges[k], edges[k + 1]))] for k in range(len(edges) - 1)]


@stands_for(np.meshgrid, reads=AS_ARRAYS)
def _meshgrid(x: Any, y: Any, *, indexing: str = "xy") -> Any:
    assert indexing in ("xy", "ij")
    x, y = np.ravel(x), np.ravel(y)
    x, y = (x[None, :], y[:, None]) if indexing == "xy" else (x[:, None], y[None, :])
    shape = x.shape[0] * y.shape[0], x.shape[1] * y.shape[1]
    return [np.full(shape, x), np.full(shape, y)]
