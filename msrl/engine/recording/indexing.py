"""`x[index]` and `x[index] = y` by NumPy's rules, as operators. Eager mode does most of them with none."""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from msrl.engine.recording.recorder import Recorder, numpy_type

_WHOLE = slice(None)


def reshaped(recorder: Recorder, x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else recorder.apply("Reshape", x, shape)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == ms.bool_


def _items(recorder: Recorder, index: Any) -> list[Any]:
    """Each a number, a slice, None, `...`, an array of whole numbers, or a tensor that is not known yet."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, list | tuple | range):
            item = (
                Tensor(item)
                if any(isinstance(x, Tensor) for x in item)
                else np.array(item, None if item else int)
            )
        if isinstance(item, Tensor) and recorder.is_known(item) and (_is_mask(item) or not item.is_meta):
            item = recorder.data(recorder.read(item))
        if isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            if any(isinstance(x, Tensor) and not recorder.is_known(x) for x in bounds):
                recorder.refuse("a slice has a tensor as a bound. Index with `start + ops.arange(n)`.")
            item = slice(*(None if x is None else int(x) for x in bounds))
        if isinstance(item, bool | np.bool_):
            recorder.refuse("True and False cannot be indices.")
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool
        items += item.nonzero() if is_mask else [int(item) if isinstance(item, np.integer) else item]
    return items


class _Index:
    """Which coordinates of `shape` an index picks, along each axis."""

    def __init__(self, recorder: Recorder, shape: tuple[int, ...], items: list[Any]) -> None:
        if any(map(_is_mask, items)):
            recorder.refuse(
                "a mask selects entries, so the shape depends on the data, and shapes are fixed while "
                "compiling. Multiply by the mask, or use `ops.where`."
            )
        plain = [
            np.broadcast_to(np.zeros((), numpy_type(x.dtype)), x.shape) if isinstance(x, Tensor) else x
            for x in items
        ]
        self.recorder, self.extents = recorder, shape
        self.shape: tuple[int, ...] = np.broadcast_to(False, shape)[
            (*plain,)
        ].shape  # NumPy raises the errors
        real = [x for x in items if x is not None]
        at = next((k for k, x in enumerate(real) if x is ...), len(real))
        rest = real[at + 1 :]
        real = [*real[:at], *[_WHOLE] * (len(shape) - at - len(rest)), *rest]
        self.axes: list[Any] = [
            range(n)[x] if isinstance(x, int | slice) else x for x, n in zip(real, shape, strict=True)
        ]
        self.arrays = [k for k, x in enumerate(self.axes) if not isinstance(x, int | range)]
        picks = [k for k, x in enumerate(items) if not (x is None or x is ... or isinstance(x, slice))]
        first = next((k for k, x in enumerate(self.axes) if not isinstance(x, range)), 0)
        # Picks that stand together stay in their place among the slices. Others go in front.
        self.place = first if picks and picks[-1] - picks[0] < len(picks) else 0
        self.depth = max((k + 1 for k in range(len(shape)) if not self.is_whole(k)), default=0)

    def is_whole(self, axis: int) -> bool:
        return isinstance(self.axes[axis], range) and self.axes[axis] == range(self.extents[axis])

    def from_start(self, axis: int, dtype: Any) -> Any:
        """A negative entry counts from the end."""
        recorder, x, extent = self.recorder, self.axes[axis], self.extents[axis]
        if not isinstance(x, Tensor):
            return (np.array(x) % extent).astype(numpy_type(dtype))
        x = recorder.converted(x, dtype)
        is_negative = recorder.apply("Less", x, recorder.converted(0, dtype))
        return recorder.apply(
            "Select", is_negative, recorder.apply("Add", x, recorder.converted(extent, dtype)), x
        )

    def dtype(self) -> Any:
        return (
            ms.int64
            if any(getattr(x, "dtype", None) == ms.int64 for x in self.axes if isinstance(x, Tensor))
            else ms.int32
        )

    def points(self) -> Any:
        """[points, depth]: the coordinates of each row that is picked, in the order of the result."""
        recorder, dtype, leading = self.recorder, self.dtype(), self.axes[: self.depth]
        spans = [len(x) for x in leading if isinstance(x, range)]
        common = np.broadcast_shapes(*(self.axes[k].shape for k in self.arrays))
        grid = (*spans[: self.place], *common, *spans[self.place :], 1)
        columns, span = [], 0
        for axis, x in enumerate(leading):
            column = self.from_start(axis, dtype)
            after = len(spans) - self.place
            if isinstance(x, range):
                after, span = len(spans) - 1 - span + len(common) * (span < self.place), span + 1
            shape = column.shape + (1,) * (after + 1)
            if isinstance(x, Tensor):
                columns.append(recorder.converted(reshaped(recorder, column, shape), dtype, grid))
            else:
                columns.append(np.broadcast_to(np.reshape(column, shape), grid).copy())
        if not any(isinstance(x, Tensor) for x in columns):
            return np.concatenate(columns, -1).reshape(-1, self.depth)
        joined = recorder.apply("Concat", columns, -1) if self.depth > 1 else columns[0]
        return reshaped(recorder, joined, (math.prod(grid), self.depth))


def _sliced(recorder: Recorder, x: Tensor, index: _Index) -> Tensor:
    spans = [range(k, k + 1) if isinstance(k, int) else k for k in index.axes[: index.depth]]
    if spans:
        starts, stops, steps = zip(
            *((min(k[0], k[-1]), max(k[0], k[-1]) + 1, abs(k.step)) for k in spans), strict=True
        )
        backwards = tuple(axis for axis, span in enumerate(spans) if span.step < 0)
        dropped = (
            0 if backwards else sum(1 << axis for axis, k in enumerate(index.axes) if isinstance(k, int))
        )
        x = recorder.apply("StridedSlice", x, starts, stops, steps, 0, 0, 0, 0, dropped)
        x = recorder.apply("ReverseV2", x, backwards) if backwards else x
    return reshaped(recorder, x, index.shape)


def get(recorder: Recorder, x: Tensor, given: Any) -> Tensor:
    index = _Index(recorder, x.shape, items := _items(recorder, given))
    if 0 in index.shape:
        return recorder.converted(np.zeros(index.shape), x.dtype)
    if not index.arrays:
        kept = [k for k in index.axes[: index.depth] if isinstance(k, range) and len(k) > 1]
        is_rows = not kept or (kept[0] is index.axes[index.depth - 1] and kept[0].step == 1)
        is_compact = is_rows and recorder.slot(x).is_compact
        return recorder.view(
            x,
            lambda: _sliced(recorder, x, index),
            lambda new: put(recorder, x, tuple(items), new),
            is_compact,
        )
    axis = index.arrays[0]
    if index.place == axis and all(map(index.is_whole, set(range(x.ndim)) - {axis})):
        rows = recorder.apply("Gather", x, index.from_start(axis, index.dtype()), axis, 0)
    else:
        rows = recorder.apply("GatherNd", x, index.points())
    return reshaped(recorder, rows, index.shape)


def put(recorder: Recorder, x: Tensor, given: Any, value: Any) -> None:
    items = _items(recorder, given)
    if isinstance(value, list | tuple):
        value = Tensor(value)
    if (
        items
        and _is_mask(items[-1])
        and all(k is ... or (isinstance(k, slice) and k == _WHOLE) for k in items[:-1])
    ):
        start = x.ndim - items[-1].ndim if any(item is ... for item in items) else len(items) - 1
        rest = x.shape[start + items[-1].ndim :]
        if items[-1].shape != x.shape[start : x.ndim - len(rest)]:
            raise IndexError(f"A mask of shape {items[-1].shape} does not fit a tensor of shape {x.shape}.")
        mask = reshaped(recorder, items[-1], items[-1].shape + (1,) * len(rest))
        if math.prod(np.shape(value) if not isinstance(value, Tensor) else value.shape) > math.prod(rest):
            _Index(recorder, x.shape, items)  # one value for each selected entry
        value = recorder.converted(recorder.converted(value, x.dtype, rest), x.dtype, x.shape)
        recorder.write(x, recorder.apply("Select", recorder.converted(mask, ms.bool_, x.shape), value, x))
        return
    index = _Index(recorder, x.shape, items)
    if 0 in index.shape:
        return
    value = recorder.converted(value, x.dtype, index.shape)
    if not index.depth:
        recorder.write(x, reshaped(recorder, value, x.shape))
        return
    points = index.points()
    rows = reshaped(recorder, value, points.shape[:1] + x.shape[index.depth :])
    if x.dtype == ms.bool_:  # the scatter operators take none
        numbers = [recorder.converted(each, ms.float32) for each in (x, rows)]
        recorder.write(x, recorder.apply("TensorScatterUpdate", numbers[0], points, numbers[1]))
    elif recorder.slot(x).is_parameter:
        recorder.apply("ScatterNdUpdate", x, points, recorder.owned(rows))
    else:
        recorder.write(x, recorder.apply("TensorScatterUpdate", x, points, rows))
