"""NumPy's reductions, products, sorting and rounding, in its own order of operations."""

import math
import operator
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.library.arrays import along, axis_number, for_numpy
from msrl.blocks.envs.translator.library.builtins import merge_order
from msrl.blocks.envs.translator.operations.arrays import first_element
from msrl.blocks.envs.translator.operations.foreign import leave_to_python, refuse
from msrl.blocks.envs.translator.operations.ufuncs import CLIP, fold, matrix_product
from msrl.blocks.envs.translator.rules import AS_ARRAYS, pure, stands_for


@pure
def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else np.core.numeric.normalize_axis_tuple(axis, ndim)  # type: ignore[attr-defined]


@pure
def _sum_type(dtype: Any) -> Any:
    return np.zeros(1, dtype).sum().dtype


def _floating(dtype: Any) -> Any:
    return dtype if dtype.kind == "f" else np.dtype(float)


@stands_for()
def _reduced(ufunc: Any, x: Any, axis: Any, keepdims: bool, dtype: Any) -> Any:
    if x.ndim == 0:
        return np.dtype(dtype).type(x[()])
    axes = _axes(axis, x.ndim)
    out = np.zeros(tuple(1 if k in axes else x.shape[k] for k in range(x.ndim)), dtype)
    if ufunc.identity is None:
        assert x.size
        out[...] = x[tuple(slice(1) if k in axes else slice(None) for k in range(x.ndim))]
    elif ufunc.identity:
        out[...] = 1
    fold(ufunc, out, x)
    if keepdims:
        return out
    return (
        first_element(out)
        if len(axes) == x.ndim
        else out[tuple(0 if k in axes else slice(None) for k in range(x.ndim))]
    )


def _accumulating(name: str, ufunc: Any) -> None:
    @for_numpy(name)
    def total(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        x = np.asarray(x)
        return _reduced(ufunc, x, axis, keepdims, _sum_type(x.dtype) if dtype is None else dtype)

    @for_numpy(f"cum{name}")
    def running(x: Any, axis: Any = None) -> Any:
        x = np.ravel(x) if axis is None else np.asarray(x)
        out = x.astype(_sum_type(x.dtype))
        rows = np.moveaxis(out, axis, 0) if axis else out
        for k in range(1, len(rows)):
            rows[k] = rows[k - 1] + rows[k] if ufunc is np.add else rows[k - 1] * rows[k]
        return out


def _selecting(ufunc: Any, dtype: Any, *names: str) -> None:
    @for_numpy(*names)
    def select(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        x = np.asarray(x)
        return _reduced(ufunc, x, axis, keepdims, x.dtype if dtype is None else dtype)


def _locating(name: str, beats: Any) -> None:
    def place_in(row: Any) -> Any:
        best, found = row[0], 0
        for k in range(1, len(row)):
            if best == best and (beats(row[k], best) or row[k] != row[k]):  # the first NaN wins
                best, found = row[k], k
        return np.int64(found)

    @for_numpy(name)
    def locate(x: Any, axis: Any = None) -> Any:
        x = np.ravel(x) if axis is None else np.moveaxis(np.asarray(x), axis, -1)
        if x.ndim == 1:
            return place_in(x)
        return np.array([place_in(row) for row in x.reshape(-1, x.shape[-1])], int).reshape(x.shape[:-1])


_accumulating("sum", np.add)
_accumulating("prod", np.multiply)
_selecting(np.minimum, None, "min", "amin")
_selecting(np.maximum, None, "max", "amax")
_selecting(np.logical_or, bool, "any")
_selecting(np.logical_and, bool, "all")
_locating("argmin", operator.lt)
_locating("argmax", operator.gt)


@for_numpy("ptp")
def _peak_to_peak(x: Any, axis: Any = None) -> Any:
    return np.max(x, axis) - np.min(x, axis)


@for_numpy("count_nonzero")
def _count_nonzero(x: Any, axis: Any = None) -> Any:
    return len(np.flatnonzero(x)) if axis is None else np.asarray(x, bool).sum(axis)


def _divided(total: Any, count: int) -> Any:
    assert count > 0
    return (total / count).astype(total.dtype)


@for_numpy("mean")
def _mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    total = x.sum(axis, _floating(x.dtype) if dtype is None else dtype, keepdims=keepdims)
    return _divided(total, math.prod(x.shape[k] for k in _axes(axis, x.ndim)))


@for_numpy("var")
def _variance(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    deviations = x - x.mean(axis, keepdims=True)
    total = (deviations * deviations).sum(axis, keepdims=keepdims)
    return _divided(total, math.prod(x.shape[k] for k in _axes(axis, x.ndim)) - ddof)


@for_numpy("std")
def _deviation(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(np.var(x, axis, ddof=ddof, keepdims=keepdims))


@for_numpy("diff")
def _differences(x: Any, *, axis: int = -1) -> Any:
    x = np.asarray(x)
    axis = axis_number(axis, x.ndim)
    later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
    return later != earlier if x.dtype == bool else later - earlier


# Products.


@stands_for(operator.matmul)
def _matmul(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim > 2 or b.ndim > 2:
        refuse("a product of more than two axes cannot be compiled", "Loop over the first axis.")
    out = matrix_product(a[None, :] if a.ndim == 1 else a[:, :], b[:, None] if b.ndim == 1 else b[:, :])
    return (
        out
        if a.ndim == b.ndim == 2
        else out[0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]
    )


@for_numpy("dot")
def _dot(a: Any, b: Any) -> Any:
    return a @ b if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


@for_numpy("outer")
def _outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)[None, :]


@stands_for(np.linalg.norm, reads=AS_ARRAYS)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    x = x.astype(_floating(x.dtype), copy=False)
    if axis is None and not keepdims and (ord is None or (ord == 2 and x.ndim == 1)):
        return np.sqrt(x.ravel() @ x.ravel())
    if len(_axes(axis, x.ndim)) != 1:
        refuse("the norm of a matrix cannot be compiled", "Give one axis.")
    if ord is None or ord == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    assert ord in (1, np.inf)
    return abs(x).sum(axis, keepdims=keepdims) if ord == 1 else abs(x).max(axis, keepdims=keepdims)


# Element by element.


@for_numpy("clip")
def _clip(
    x: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if low is None or high is None:
        return np.minimum(x, high, out) if low is None else np.maximum(x, low, out)
    return CLIP(x, low, high, out)


@for_numpy("round", "around")
def _round(x: Any, decimals: int = 0) -> Any:
    x = np.asarray(x)
    assert 0 <= decimals <= 22
    if x.dtype.kind != "f":
        assert x.dtype.kind != "b"
        return x if x.ndim else x[()]
    scale = x.dtype.type(10.0**decimals)
    return np.rint(x * scale) / scale if decimals else np.rint(x)


@for_numpy("nan_to_num")
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    out = np.array(x)
    if out.dtype.kind == "f":
        limits, x = np.finfo(out.dtype), np.asarray(x)
        out[...] = np.where(np.isnan(x), nan, out)
        out[...] = np.where(x == np.inf, limits.max if posinf is None else posinf, out)
        out[...] = np.where(x == -np.inf, limits.min if neginf is None else neginf, out)
    return out if out.ndim else out[()]


@for_numpy("array_equal")
def _array_equal(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return bool(a.shape == b.shape and (a == b).all())


@for_numpy("isclose")
def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    b = np.asarray(b)
    b = b.astype(_floating(b.dtype))
    assert np.isfinite(a).all() and np.isfinite(b).all()
    return abs(np.asarray(a) - b) <= atol + rtol * abs(b)


@for_numpy("allclose")
def _all_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(np.isclose(a, b, rtol, atol).all())


@for_numpy("isin")
def _is_in(x: Any, test_elements: Any) -> Any:
    return np.asarray((np.asarray(x)[..., None] == np.ravel(test_elements)).any(-1))


# Sorting.


def _order(x: Any) -> Any:
    if x.ndim != 1:
        refuse("only an array of one axis can be sorted", "")
    return np.array(merge_order(x, False), int)


@stands_for(np.sort, reads=AS_ARRAYS)
def _sorted(x: Any) -> Any:
    x = np.asarray(x)
    return x[_order(x)]


@stands_for(np.ndarray.sort)
def _sort(x: Any) -> None:
    x[...] = np.sort(x)


@for_numpy("argsort")
def _argsort(x: Any, *, kind: Any = None) -> Any:
    x = np.asarray(x)
    order = _order(x)
    if kind != "stable" and (x[order][1:] == x[order][:-1]).any():
        leave_to_python("the order of equal values is NumPy's own affair", "Pass kind='stable'.")
    return order


@for_numpy("average")
def _average(x: Any, *, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(x)
    x, weights = np.asarray(x), np.asarray(weights)
    assert x.shape == weights.shape
    dtype = np.promote_types(_floating(x.dtype), weights.dtype)
    return (x.astype(dtype) * weights.astype(dtype)).sum() / weights.sum(dtype=dtype)


@stands_for(np.ufunc.accumulate, reads=AS_ARRAYS)
def _accumulate(ufunc: Any, x: Any) -> Any:
    if ufunc not in (np.minimum, np.maximum):
        refuse("only np.minimum and np.maximum can accumulate", "Use np.cumsum or np.cumprod.")
    out = np.array(x)
    for k in range(1, len(out)):
        out[k] = ufunc(out[k - 1], out[k])
    return out


@for_numpy("cross")
def _cross(a: Any, b: Any) -> Any:
    dtype = np.promote_types(np.asarray(a).dtype, np.asarray(b).dtype)
    a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    if a.ndim != 1 or b.ndim != 1:
        refuse("np.cross can be compiled for two vectors only", "Loop over the rows.")
    assert len(a) == len(b) and len(a) in (2, 3)
    last = a[0] * b[1] - a[1] * b[0]
    if len(a) == 2:
        return np.array(last)
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], last])


@for_numpy("polyval")
def _polynomial(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    y = np.zeros_like(x)
    for coefficient in np.asarray(p):
        y = y * x + coefficient
    return y
