"""NumPy's functions that make arrays, and that give their contents to Python."""

import math
import operator
from collections import deque
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.operations.arrays import (
    copied,
    depth,
    first_element,
    in_order_of,
    is_contiguous,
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
