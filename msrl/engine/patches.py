"""A convolution and its gradients as matrix products, over a matrix of the image's patches."""

import math
from collections.abc import Sequence

from msrl.engine.array import Array
from msrl.engine.forms import matmul, transposed
from msrl.engine.windows import Windows


class _Patches:
    """A convolution as matrices, one for each group. A row of the input's is the patch under a pixel."""

    def __init__(self, windows: Windows, channels: int) -> None:
        self.rank = rank = len(windows.image)
        # A patch lists its channels last, unless they are too few to be copied as vectors.
        self.axes = (*range(1, rank + 1), 0) if channels > windows.size[-1] else tuple(range(rank + 1))
        self.shape = tuple((channels, *windows.size)[axis] for axis in self.axes)
        self.canvas_order = (0, 1, *(2 + axis for axis in self.axes))
        # From the windows [N, G, C, *count, *size] to [G, N, *count, *patch].
        self.from_windows = (1, 0, *range(3, 3 + rank), *(2 + rank + k if k else 2 for k in self.axes))
        self.from_weight = (0, 1, *(2 + axis for axis in self.axes))

    def of_weight(self, weight: Array) -> Array:
        """[G, F, patch]."""
        return weight.permute(self.from_weight).reshape((*weight.shape[:2], math.prod(self.shape)))

    def of_output(self, y: Array) -> Array:
        """[G, pixels, F]."""
        return _pixels_as_rows(y.move_axis(2, -1).move_axis(1, 0), self.rank)


def _pixels_as_rows(x: Array, rank: int) -> Array:
    """From [G, N, *count, ...] to [G, pixels, the rest]."""
    return x.reshape((x.shape[0], math.prod(x.shape[1 : 2 + rank]), math.prod(x.shape[2 + rank :])))


def _patches_of(x: Array, windows: Windows) -> Array:
    """[G, pixels, patch]."""
    patches = _Patches(windows, x.shape[2])
    return _pixels_as_rows(
        windows.over(x, 0, patches.canvas_order).permute(patches.from_windows), patches.rank
    )


def _undone(axes: Sequence[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


def _by_group(a: Array, b: Array) -> Array:
    """One group needs no axis, and is then cut for threads along its rows."""
    if a.shape[0] > 1:
        return matmul(a, b)
    return matmul(a.reshape(a.shape[1:]), b.reshape(b.shape[1:])).with_axis(0)


def convolve(windows: Windows, x: Array, weight: Array) -> Array:
    rows = x.builder.once(_patches_of, x, windows)
    y = _by_group(rows, transposed(_Patches(windows, x.shape[2]).of_weight(weight)))
    y = y.reshape((x.shape[1], x.shape[0], *windows.count, weight.shape[1]))
    return y.move_axis(0, 1).move_axis(-1, 2)


def for_weight(windows: Windows, x: Array, dy: Array) -> Array:
    patches = _Patches(windows, x.shape[2])
    dw = _by_group(transposed(patches.of_output(dy)), x.builder.once(_patches_of, x, windows))
    return dw.reshape(dy.shape[1:3] + patches.shape).permute(_undone(patches.from_weight))


def for_input(windows: Windows, dy: Array, weight: Array) -> Array:
    patches = _Patches(windows, weight.shape[2])
    rows = _by_group(patches.of_output(dy), patches.of_weight(weight))
    values = rows.reshape((dy.shape[1], dy.shape[0], *windows.count, *patches.shape))
    return windows.summed(values.permute(_undone(patches.from_windows)), patches.canvas_order)
