"""Sums, extremes, running totals and sorting."""

from collections.abc import Callable, Sequence
from typing import Any

from msrl.engine.array import BOOL, Array, apply
from msrl.engine.forms import along_axis, arg_extreme, argsort, reduce, scan
from msrl.engine.operators.table import Operation, rule, rules


def _axes(op: Operation, x: Array, axis: Any) -> Sequence[int]:
    axis = op.static(axis)
    return [axis] if isinstance(axis, int) else axis or range(x.ndim)


def _reduction(function: str) -> Callable[..., Array]:
    return lambda op, x, axis=None, *_: reduce(function, x.astype(op.dtype), _axes(op, x, axis))


def mean(x: Array, axes: Sequence[int]) -> Array:
    total = reduce("add", x, axes)
    return total / (x.size // max(total.size, 1))


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the variance."""
    centre = mean(x, axes).evaluated()
    return centre, mean((x - centre) * (x - centre), axes).evaluated()


rules({
    "SumExt": _reduction("add"),
    "ReduceProd ProdExt": _reduction("mul"),
    "ReduceMax Max": _reduction("max"),
    "ReduceMin Min": _reduction("min"),
    "ReduceAny": lambda op, x, axis, *_: reduce("max", x.astype(BOOL), _axes(op, x, axis)),
    "ReduceAll": lambda op, x, axis, *_: reduce("min", x.astype(BOOL), _axes(op, x, axis)),
    "ReduceMean": lambda op, x, axis, *_: mean(x.astype(op.dtype), _axes(op, x, axis)),
    "L2Loss": lambda op, x: 0.5 * reduce("add", x * x, range(x.ndim)),
    "Argmax": lambda op, x, axis, _: arg_extreme("max", x, axis)[0],
    "Argmin": lambda op, x, axis, _: arg_extreme("min", x, axis)[0],
    "ArgMaxWithValue": lambda op, x, axis, _: arg_extreme("max", x, axis),
    "ArgMinWithValue": lambda op, x, axis, _: arg_extreme("min", x, axis),
    "MaxDim": lambda op, x, axis, _: arg_extreme("max", x, axis)[::-1],
    "MinDim": lambda op, x, axis, _: arg_extreme("min", x, axis)[::-1],
    "CumSum": lambda op, x, *options: scan("add", x, *op.static(options)),
    "CumsumExt": lambda op, x, axis, _: scan("add", x.astype(op.dtype), axis, False, False),
    "CumProd": lambda op, x, *options: scan("mul", x, *op.static(options)),
})  # fmt: skip


@rule("ReduceSum")
def _sum(op: Operation, x: Array, axis: Any, keep_dims: bool, skip_if_no_axis: bool) -> Array:
    return x if skip_if_no_axis and op.static(axis) == () else reduce("add", x, _axes(op, x, axis))


@rule("ReduceStd")
def _deviation(op: Operation, x: Array, axis: Any, unbiased: bool, keep_dims: bool) -> tuple[Array, Array]:
    centre, variance = moments(x.evaluated(), _axes(op, x, axis))
    count = x.size // centre.size
    return apply("sqrt", variance * count / (count - unbiased)), centre


@rule("LpNorm")
def _norm(op: Operation, x: Array) -> Array:
    if op["p"] not in (1, 2):
        raise op.unsupported(f"p={op['p']}")
    total = reduce("add", apply("abs", x) if op["p"] == 1 else x * x, _axes(op, x, op["axis"]))
    return apply("max", total if op["p"] == 1 else apply("sqrt", total), op["epsilon"])


@rule("ArgMaxExt")
def _arg_max(op: Operation, x: Array, axis: int | None, keep_dims: bool) -> Array:
    return arg_extreme("max", x.reshape((x.size,)) if axis is None else x, axis or 0)[0]


def _sorted(op: Operation, x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    if x.dtype.itemsize > 4 or x.dtype == "uint32":
        raise op.unsupported(f"{x.dtype} values")
    x = x.stored()
    order = argsort(x, axis, descending).slice(axis, 0, op.shape[axis])
    return along_axis(x, axis, order).copy(), order


rules({
    "Sort": lambda op, x: _sorted(op, x, op["axis"], op["descending"]),
    "SortExt": lambda op, x, axis, descending, _: _sorted(op, x, axis, descending),
    "TopK": lambda op, x, k: _sorted(op, x, -1, True),
})  # fmt: skip
