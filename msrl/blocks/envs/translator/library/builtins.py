"""Python's built-in functions, `math` and `copy`."""

import copy
import math
import operator
from collections import deque
from enum import Enum
from types import NoneType
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.operations.foreign import refuse
from msrl.blocks.envs.translator.operations.iteration import require_order
from msrl.blocks.envs.translator.operations.scalars import fused
from msrl.blocks.envs.translator.operations.sequences import is_fixed
from msrl.blocks.envs.translator.rules import AT_ONCE, LAZILY, from_, pure, stands_for

_ABSENT: Any = ...
_COMPENSATES = sum([1e100, 1.0, -1e100]) == 1.0  # as Python does from 3.12 on


@stands_for(getattr, when=lambda *atoms: len(atoms) == 3, whole=(2,))
def _getattr(owner: Any, name: str, default: Any) -> Any:
    return getattr(owner, name) if hasattr(owner, name) else default


def _extreme(beats: Any, items: Any, key: Any, default: Any) -> Any:
    if key is not None:
        require_order(items)
    if not (is_fixed(items) or isinstance(items, list | tuple | deque | np.ndarray | range)):
        items = _unordered(items)
    if len(items) == 0 and default is not _ABSENT:
        return default
    best = items[0]
    score = best if key is None else key(best)
    for k in range(1, len(items)):
        its = items[k] if key is None else key(items[k])
        if beats(its, score):
            best, score = items[k], its
    return best


def _unordered(items: Any) -> Any:
    return [item for item in items]  # a stand-in may walk a set, which `list` refuses


@stands_for(pure(min), whole=from_(0), reads=AT_ONCE)
def _min(*items: Any, key: Any = None, default: Any = _ABSENT) -> Any:
    return _extreme(operator.lt, items[0] if len(items) == 1 else items, key, default)


@stands_for(pure(max), whole=from_(0), reads=AT_ONCE)
def _max(*items: Any, key: Any = None, default: Any = _ABSENT) -> Any:
    return _extreme(operator.gt, items[0] if len(items) == 1 else items, key, default)


@stands_for(pure(sum), reads=AT_ONCE)
def _sum(items: Any, start: Any = 0) -> Any:
    lost: Any = 0.0
    for item in items:
        if not isinstance(item, int | np.integer):  # floats round otherwise in another order
            require_order(items)
        total = start + item
        if _COMPENSATES and type(total) is float and type(item) is float:
            lost += (start - total) + item if abs(start) >= abs(item) else (item - total) + start
        start = total
    return start + lost if _COMPENSATES and type(start) is float and math.isfinite(lost) else start


@stands_for(pure(math.prod), reads=AT_ONCE)
def _product(items: Any, start: Any = 1) -> Any:
    require_order(items)
    for item in items:
        start = start * item
    return start


@stands_for(pure(any), reads=LAZILY)
def _any(items: Any) -> bool:
    return any(item for item in items)


@stands_for(pure(all), reads=LAZILY)
def _all(items: Any) -> bool:
    return all(item for item in items)


@stands_for(map, reads=LAZILY)
def _map(function: Any, *columns: Any) -> Any:
    rows = tuple(zip(*columns, strict=False))
    return tuple(function(*row) for row in rows)


@stands_for(filter, reads=LAZILY)
def _filter(function: Any, items: Any) -> Any:
    return [item for item in list(items) if (item if function is None else function(item))]


def merge_order(keys: Any, reverse: Any) -> list[int]:
    """The places of `keys` in sorted order. Equal ones keep theirs."""
    order, width = list(range(len(keys))), 1
    while width < len(order):
        merged: list[int] = []
        for start in range(0, len(order), 2 * width):
            left, right = start, min(start + width, len(order))
            middle, end = right, min(start + 2 * width, len(order))
            while left < middle or right < end:
                takes_right = left == middle
                if left < middle and right < end:
                    a, b = keys[order[left]], keys[order[right]]
                    takes_right = bool(_is_before(a, b) if reverse else _is_before(b, a))
                merged.append(order[right if takes_right else left])
                left, right = left + (not takes_right), right + takes_right
        order, width = merged, 2 * width
    return order


def _is_before(a: Any, b: Any) -> Any:
    if isinstance(a, float | np.floating) and isinstance(b, float | np.floating) and (a != a or b != b):
        raise ValueError  # where NaN ends up depends on the algorithm
    return a < b


@stands_for(sorted, reads=AT_ONCE)
def _sorted(items: Any, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = _unordered(items) if key is None else list(items)
    return [items[k] for k in merge_order(items if key is None else [key(item) for item in items], reverse)]


@stands_for(pure(divmod))
def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


@stands_for(pure(pow))
def _pow(base: Any, exponent: Any) -> Any:
    return base**exponent


@stands_for(round)
def _round(x: Any, ndigits: Any) -> Any:
    if ndigits is None:
        return round(x)
    if isinstance(x, np.generic):
        return np.round(x, ndigits)
    if not 0 <= ndigits <= 22:
        raise ValueError
    if isinstance(x, int):
        return int(x)
    scale = 10.0**ndigits
    scaled = x * scale
    if not abs(scaled) < 2.0**51:
        raise ValueError
    # Python rounds the exact product, which can lie beside a half that the rounded one hits.
    error, nearest = fused(x, scale, -scaled), round(scaled)
    if abs(scaled - nearest) == 0.5 and error != 0:
        nearest = math.ceil(scaled) if error > 0 else math.floor(scaled)
    return math.copysign(nearest / scale, x)


@stands_for(float, int, when=(str,))
def _from_text(_: str) -> None:
    refuse("a number is read from text", "Do that in __init__.")


@stands_for(float, when=(np.ndarray,))
def _as_float(array: Any) -> float:
    return float(array.item())


@stands_for(int, when=(np.ndarray,))
def _as_int(array: Any) -> int:
    return int(array.item())


@stands_for(pure(math.isnan))
def _isnan(x: Any) -> bool:
    return float(x) != float(x)


@stands_for(pure(math.isinf))
def _isinf(x: Any) -> bool:
    return abs(float(x)) == math.inf


@stands_for(pure(math.isfinite))
def _isfinite(x: Any) -> bool:
    return abs(float(x)) < math.inf


@stands_for(pure(math.radians))
def _radians(x: Any) -> float:
    return float(x) * (math.pi / 180.0)


@stands_for(pure(math.degrees))
def _degrees(x: Any) -> float:
    return float(x) * (180.0 / math.pi)


@stands_for(math.log)
def _logarithm(x: Any, base: Any) -> float:
    return math.log(x) / math.log(base)


@stands_for(math.dist, reads=LAZILY)
def _distance(p: Any, q: Any) -> float:
    (a, b), (c, d) = p, q
    return math.hypot(float(a) - float(c), float(b) - float(d))


@stands_for(pure(math.isclose))
def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    a, b = float(a), float(b)
    return a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * abs(a), rel_tol * abs(b), abs_tol))


@stands_for(copy.copy)
def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value)
    if isinstance(value, list | deque | dict | set):
        return value.copy()
    if not (value is None or isinstance(value, tuple | frozenset | str | int | float | np.generic | Enum)):
        refuse("a copy of this cannot be compiled", "")
    return value


@stands_for(copy.deepcopy)
def _deep_copy(value: Any) -> Any:
    if isinstance(value, dict):
        _require_distinct(list(value.values()))
        return {key: copy.deepcopy(item) for key, item in value.items()}
    if not isinstance(value, list | tuple | deque):
        return _copy(value)
    _require_distinct(value)
    if isinstance(value, tuple):
        items = tuple(copy.deepcopy(item) for item in value)
        return items if type(value) is tuple else type(value)(*items)
    copies = [copy.deepcopy(item) for item in value]
    return copies if isinstance(value, list) else deque(copies, value.maxlen)


def _require_distinct(items: Any) -> None:
    """Python makes one copy of an item that is there twice, as in `[row] * 3`."""
    for k, item in enumerate(items):
        if not isinstance(item, int | float | np.generic | str | tuple | Enum | NoneType):
            assert not any(item is items[other] for other in range(k))
