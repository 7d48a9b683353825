"""Gathers and scatters. Every index passes a check before it becomes an address."""

from collections.abc import Callable
from typing import Any

from msrl.engine.array import Array, where
from msrl.engine.forms import along_axis, checked, indexed
from msrl.engine.operators.effects import mutable
from msrl.engine.operators.shapes import zeros
from msrl.engine.operators.table import Operation, rule

Window = Callable[[Operation, Array, Array], Array]


def _rows(op: Operation, x: Array, index: Array, axis: int = 0) -> Array:
    """x with `axis` replaced by the axes of `index`."""
    axis %= x.ndim
    after = x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *index.shape, *after)
    picked = checked(index, x.shape[axis], op.name).reshape(index.shape + (1,) * len(after))
    return indexed(x, shape, [*range(axis), picked, *range(len(shape) - len(after), len(shape))])


def _points(op: Operation, x: Array, index: Array) -> Array:
    """x with its leading axes picked by the coordinates along the last axis of `index`."""
    depth, outer = index.shape[-1], index.shape[:-1]
    shape = outer + x.shape[depth:]
    picked = [
        checked(index.slice(-1, k, 1), x.shape[k], op.name).reshape(outer + (1,) * (x.ndim - depth))
        for k in range(depth)
    ]
    return indexed(x, shape, [*picked, *range(len(outer), len(shape))])


def _elements(op: Operation, x: Array, axis: Any, index: Array) -> Array:
    axis = op.static(axis)
    if any(index.shape[k] > x.shape[k] for k in range(x.ndim) if k != axis % x.ndim):
        raise op.unsupported("an index that is larger than its tensor")
    from_start = where(index < 0, index + x.shape[axis], index)
    return along_axis(x, axis, checked(from_start, x.shape[axis], op.name))


@rule("Gather")
def _gather(op: Operation, x: Array, index: Array, axis: Any, batch_dims: int) -> Array:
    if batch_dims:
        raise op.unsupported("batch_dims")
    return _rows(op, x.stored(), index, op.static(axis)).copy(range(len(op.shape)))


@rule("GatherNd")
def _gather_nd(op: Operation, x: Array, index: Array) -> Array:
    return _points(op, x.stored(), index).copy()


@rule("GatherD")
def _gather_elements(op: Operation, x: Array, axis: Any, index: Array) -> Array:
    return _elements(op, x.stored(), axis, index).copy()


@rule("ReverseSequence")
def _reverse_sequences(op: Operation, x: Array, lengths: Array) -> Array:
    """Each sequence of a batch backwards, up to its own length."""
    steps = op.builder.iota(x.shape, op["seq_dim"])
    lengths = lengths.reshape(lengths.shape + (1,) * (x.ndim - 1 - op["batch_dim"] % x.ndim))
    return _gather_elements(op, x, op["seq_dim"], where(steps < lengths, lengths - 1 - steps, steps))


@rule("GatherDGradV2")
def _gather_elements_grad(op: Operation, x: Array, axis: Any, index: Array, dy: Array) -> Array:
    dx = zeros(op)
    op.builder.store(_elements(op, dx, axis, index), dy, "add")
    return dx


@rule("UnsortedSegmentSum")
def _segment_sum(op: Operation, x: Array, segments: Array, count: Any) -> Array:
    sums = zeros(op, (op.shape[0] + 1, *op.shape[1:]))  # negative segments are dropped, into the extra row
    op.builder.store(_rows(op, sums, where(segments < 0, -1, segments) + 1), x, "add")
    return sums.slice(0, 1, op.shape[0])


@rule("ScatterNd")
def _scatter_nd(op: Operation, index: Array, updates: Array, shape: Any) -> Array:
    result = zeros(op)
    op.builder.store(_points(op, result, index), updates, "add")
    return result


@rule("TensorScatterUpdate", "TensorScatterAdd")
def _scatter_copy(op: Operation, x: Array, index: Array, updates: Array) -> Array:
    result = x.copy()
    op.builder.store(_points(op, result, index), updates, "add" if op.name.endswith("Add") else None)
    return result


@rule("TensorScatterElements")
def _scatter_elements(
    op: Operation, x: Array, index: Array, updates: Array, axis: int, reduction: int
) -> Array:
    if reduction > 1:
        raise op.unsupported("that reduction")
    result = x.copy()
    op.builder.store(_elements(op, result, axis, index), updates, "add" if reduction else None)
    return result


@rule("InplaceScatterSrc", references=1)
def _scatter_elements_in_place(op: Operation, x: Any, axis: int, index: Array, updates: Array) -> Any:
    memory, result = mutable(op, x)
    for k, extent in enumerate(index.shape):
        updates = updates.slice(k, 0, extent)
    op.builder.store(_elements(op, memory, axis, index), updates)
    return result


def _register_in_place(name: str, window: Window, combine: str | None, negate: bool = False) -> None:
    @rule(name, references=1)
    def lower(op: Operation, x: Any, index: Array, updates: Array) -> Any:
        memory, result = mutable(op, x)
        op.builder.store(window(op, memory, index), -updates if negate else updates, combine)
        return result


for _prefix, _window in (("Scatter", _rows), ("ScatterNd", _points)):
    for _suffix, _combine in (
        ("Update", None),
        ("Add", "add"),
        ("Sub", "add"),
        ("Max", "max"),
        ("Min", "min"),
    ):
        _register_in_place(_prefix + _suffix, _window, _combine, negate=_suffix == "Sub")
