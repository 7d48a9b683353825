"""Lazy arrays, in which operators are written.

An Array is a shape and a scalar expression. Arithmetic grows the expression and a view changes its
strides, so neither emits code. A kernel appears only when something needs the values in memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from msrl.engine import ir
from msrl.engine.ir import Apply, Buffer, Expr, Kernel, Literal, Role, Shape, Statement, Store, View

BOOL, INT32, FLOAT32 = np.dtype("bool"), np.dtype("int32"), np.dtype("float32")

_PREDICATES = {"lt", "le", "eq", "ne"}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from the slowest to the fastest; row-major by default."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that show the same elements in shape `new`, if there are any."""
    runs: list[tuple[int, int]] = []  # (extent, stride) of each stretch of evenly spaced elements
    for extent, stride in zip(old, strides, strict=True):
        if extent > 1:
            merged = runs.pop()[0] if runs and runs[-1][1] == extent * stride else 1
            runs.append((merged * extent, stride))
    result = []
    for extent in reversed(new):
        if extent == 1:
            result.append(0)
            continue
        length, stride = runs.pop()
        if length % extent:
            return None
        result.append(stride)
        if length > extent:
            runs.append((length // extent, stride * extent))
    return tuple(reversed(result))


def _literal(value: Any, dtype: np.dtype) -> Literal:
    with np.errstate(all="ignore"):
        return Literal(np.asarray(value).astype(dtype).item(), dtype)


def _simplified(function: str, arguments: tuple[Expr, ...], dtype: np.dtype) -> Expr:
    values: list[Any] = [a.value if isinstance(a, Literal) else None for a in arguments]
    if function in _FOLDS and None not in values and dtype.kind == "f":
        return _literal(_FOLDS[function](*values), dtype)
    if function == "select" and values[0] is not None:
        return arguments[1 if values[0] else 2]
    if function in ("mul", "div") and values[1] == 1:
        return arguments[0]
    if function in ("max", "min") and arguments[0] == arguments[1]:
        return arguments[0]
    if function == "mul" and values[0] == 1:
        return arguments[1]
    return Apply(function, arguments, dtype)


class Builder:
    """Makes Arrays, and collects the statements that they emit."""

    def __init__(self, target: Any) -> None:
        """`target` is a `target.Target`, whose products are made of these arrays."""
        self.target = target
        self.block: list[Statement] = []
        self.writes: list[Buffer] = []  # the Parameter of each store to one so far
        self._made: dict[Any, Array] = {}

    @contextmanager
    def inside(self, block: list[Statement]) -> Iterator[None]:
        """Emit into `block` for a while."""
        outer = self.block, self._made
        self.block, self._made = block, {}
        yield
        self.block, self._made = outer

    def array(self, value: Any, dtype: np.dtype | None = None) -> Array:
        """An Array from an Array, a NumPy array or a Python number."""
        if not isinstance(value, Array):
            data = np.asarray(value, dtype or (FLOAT32 if isinstance(value, float) else None), order="C")
            if data.size and data.tobytes() == data.flat[0].tobytes() * data.size:
                return Array(self, data.shape, _literal(data.flat[0], data.dtype))
            value = self.over(Buffer(data.dtype, data.size, Role.CONSTANT, data), data.shape)
        return value if dtype is None else value.astype(dtype)

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Array:
        return Array(self, tuple(shape), _literal(value, dtype))

    def iota(self, shape: Shape, axis: int) -> Array:
        """Each element's position along `axis`."""
        return Array(self, shape, View(None, tuple(int(k == axis % len(shape)) for k in range(len(shape)))))

    def over(self, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Array:
        return Array(self, tuple(shape), View(buffer, dense_strides(shape, order)))

    def empty(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Array:
        """New memory, with its axes in `order`, or else as the target prefers."""
        order = self.target.order(shape) if order is None else order
        return self.over(Buffer(dtype, math.prod(shape)), shape, order)

    def store(self, target: Array, value: Any, combine: str | None = None, initial: Any = None) -> None:
        """Emit target = value, or target = combine(target, value) where strides make targets coincide."""
        value = self.array(value, target.dtype).broadcast_to(target.shape)
        start = None if initial is None else _literal(initial, target.dtype)
        kept = [axis for axis, extent in enumerate(target.shape) if extent != 1]
        stores = ir.rewrite_stores(
            [Store(target.view, value.expr, combine, start)],
            lambda v: View(v.buffer, tuple(v.strides[axis] for axis in kept), v.offset, v.indices),
        )
        if target.view.buffer and target.view.buffer.role is Role.STATE:
            self.writes.append(target.view.buffer)
        if target.size:
            self.block.append(Kernel(tuple(target.shape[axis] for axis in kept), stores))

    def once(self, make: Callable[..., Array], *arguments: Any) -> Array:
        """`make(*arguments)`, or what that gave earlier in this block: temporaries do not change.

        The arguments are the key, so `make` may depend on nothing else.
        """
        assert make.__closure__ is None and not hasattr(make, "__self__")
        key = make, *((x.shape, x.expr) if isinstance(x, Array) else x for x in arguments)
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]


def _binary(function: str, swap: bool = False) -> Callable[[Array, Any], Array]:
    return lambda x, y: apply(function, y, x) if swap else apply(function, x, y)


@dataclass(frozen=True, eq=False)
class Array:
    builder: Builder
    shape: Shape
    expr: Expr

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Array:
        return apply("neg", self)

    @property
    def dtype(self) -> np.dtype:
        return self.expr.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def view(self) -> View:
        """Its place in memory. Only for an Array that has one."""
        assert isinstance(self.expr, View)
        return self.expr

    def known(self) -> np.ndarray | None:
        """Its values, if they are known while compiling."""
        expr = self.expr
        if isinstance(expr, Literal):
            return np.full(self.shape, expr.value, expr.dtype)
        if isinstance(expr, View) and expr.buffer and expr.buffer.role is Role.CONSTANT and not expr.indices:
            addresses = np.tensordot(np.array(expr.strides, int), np.indices(self.shape), 1) + expr.offset
            return np.asarray(expr.buffer.source.reshape(-1)[addresses])
        return None

    def astype(self, dtype: np.dtype) -> Array:
        expr = self.expr
        if (
            isinstance(expr, Apply)
            and expr.function == "cast"
            and np.can_cast(expr.arguments[0].dtype, expr.dtype)
        ):
            expr = expr.arguments[0] if expr.arguments[0].dtype == dtype else expr
        if expr.dtype != dtype:
            expr = _literal(expr.value, dtype) if isinstance(expr, Literal) else Apply("cast", (expr,), dtype)
        return Array(self.builder, self.shape, expr)

    # Putting values in memory.

    def copy(self, order: Sequence[int] | None = None) -> Array:
        """The values in new memory. With more than two axes it lies as the largest input does."""
        if order is None and self.ndim > 2:
            whole = [
                v for v in ir.views(self.expr) if v.buffer and v.buffer.size >= self.size and not v.indices
            ]
            order = sorted(range(self.ndim), key=lambda k: -abs(whole[0].strides[k])) if whole else None
        result = self.builder.empty(self.shape, self.dtype, order)
        self.builder.store(result, self)
        return result

    def evaluated(self) -> Array:
        """The same values, such that reading them again repeats no arithmetic."""
        return self.copy() if isinstance(self.expr, Apply) else self

    def stored(self) -> Array:
        """The same values, in memory."""
        return self if isinstance(self.expr, View) and self.expr.buffer else self.copy()

    def contiguous(self) -> Array:
        """The same values, in row-major memory."""
        expr = self.expr
        if (
            isinstance(expr, View)
            and expr.buffer
            and _reshaped_strides(self.shape, expr.strides, (self.size,)) == (1,)
        ):
            return self
        return self.builder.once(Array.copy, self, range(self.ndim))

    # Views.

    def restrided(self, shape: Shape, change: Callable[[Shape], tuple[Sequence[int], int]]) -> Array:
        """A view: `change` turns the strides of each input into new ones and a shift of its offset."""

        def moved(view: View) -> View:
            strides, shift = change(view.strides)
            return View(view.buffer, tuple(strides), view.offset + shift, view.indices)

        return Array(self.builder, tuple(shape), ir.rewrite(self.expr, moved))

    def permute(self, axes: Sequence[int]) -> Array:
        return self.restrided(tuple(self.shape[k] for k in axes), lambda s: ([s[k] for k in axes], 0))

    def move_axis(self, source: int, destination: int) -> Array:
        axes = [k for k in range(self.ndim) if k != source % self.ndim]
        axes.insert(destination % self.ndim, source % self.ndim)
        return self.permute(axes)

    def broadcast_to(self, shape: Shape) -> Array:
        if self.shape == tuple(shape):
            return self
        source = self.evaluated() if math.prod(shape) > self.size else self
        old = source.shape[max(source.ndim - len(shape), 0) :]

        def stretched(strides: Shape) -> tuple[list[int], int]:
            kept = zip(old, strides[len(strides) - len(old) :], strict=True)
            return [0] * (len(shape) - len(old)) + [0 if extent == 1 else s for extent, s in kept], 0

        return source.restrided(shape, stretched)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> Array:
        axis %= self.ndim
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.restrided(shape, lambda s: ((*s[:axis], s[axis] * step, *s[axis + 1 :]), s[axis] * start))

    def flip(self, axis: int) -> Array:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def reshape(self, shape: Shape) -> Array:
        if self.size == 0:
            return self.builder.full(shape, 0, self.dtype)
        if any(_reshaped_strides(self.shape, v.strides, shape) is None for v in ir.views(self.expr)):
            return self.contiguous().reshape(shape)
        return self.restrided(shape, lambda s: (_reshaped_strides(self.shape, s, shape) or (), 0))

    def with_axis(self, axis: int) -> Array:
        """A new axis of extent 1."""
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))


def _common_dtype(values: Sequence[Any]) -> np.dtype:
    """As MindSpore promotes: a float beats any integer, and a Python number has no width of its own."""
    dtypes = [value.dtype for value in values if isinstance(value, Array)]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    if floats or any(isinstance(value, float) for value in values):
        return np.result_type(FLOAT32, *floats)
    if any(type(value) is int for value in values) and all(dtype == BOOL for dtype in dtypes):
        return np.dtype("int64")
    return np.result_type(BOOL, *dtypes)


def apply(function: str, *values: Any) -> Array:
    """A scalar function over Arrays and Python numbers, broadcast and promoted to one dtype."""
    builder = next(value.builder for value in values if isinstance(value, Array))
    conditions = 1 if function == "select" else 0
    dtype = _common_dtype(values[conditions:])
    arrays = [
        builder.array(v, BOOL if k < conditions else dtype)
        if isinstance(v, Array)
        else builder.full((), v, dtype)
        for k, v in enumerate(values)
    ]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    arguments = tuple(array.broadcast_to(shape).expr for array in arrays)
    dtype = BOOL if function in _PREDICATES else INT32 if function == "sort_key" else dtype
    return Array(builder, shape, _simplified(function, arguments, dtype))


def where(condition: Array, x: Any, y: Any) -> Array:
    return apply("select", condition, x, y)
