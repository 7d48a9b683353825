"""How the C target lays out memory: which way a temporary lies, and convolution as a matrix product."""

import math
from collections.abc import Sequence

from msrl.engine.array import Array
from msrl.engine.c import convolutions, products
from msrl.engine.forms import transposed
from msrl.engine.ir import Shape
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


def _lone_group(x: Array, axis: int) -> Array:
    return x.reshape(x.shape[:axis] + x.shape[axis + 1 :])


def _undone(axes: Sequence[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


class Layout:
    """The `Target` for C. A convolution goes through a matrix of patches where it suits no better way."""

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16

    def order(self, shape: Shape) -> Sequence[int]:
        """A tall, narrow matrix lies by columns, so that its long axis can fill vectors."""
        return (1, 0) if len(shape) == 2 and shape[1] < products.LANES <= shape[0] else range(len(shape))

    def matmul(self, a: Array, b: Array) -> Array:
        return products.matmul(a, b, self.bfloat16)

    def _by_group(self, a: Array, b: Array) -> Array:
        """One group needs no axis, and is then cut for threads along its rows."""
        if a.shape[0] > 1:
            return self.matmul(a, b)
        return self.matmul(a.reshape(a.shape[1:]), b.reshape(b.shape[1:])).with_axis(0)

    def convolve(self, windows: Windows, x: Array, weight: Array) -> Array:
        if convolutions.suits(windows, x, *weight.shape[:2]):
            return convolutions.convolve(windows, _lone_group(x, 1), _lone_group(weight, 0)).with_axis(1)
        rows = x.builder.once(_patches_of, x, windows)
        y = self._by_group(rows, transposed(_Patches(windows, x.shape[2]).of_weight(weight)))
        y = y.reshape((x.shape[1], x.shape[0], *windows.count, weight.shape[1]))
        return y.move_axis(0, 1).move_axis(-1, 2)

    def convolve_for_weight(self, windows: Windows, x: Array, dy: Array) -> Array:
        if convolutions.suits(windows, x, *dy.shape[1:3]):
            return convolutions.for_weight(windows, _lone_group(x, 1), _lone_group(dy, 1)).with_axis(0)
        patches = _Patches(windows, x.shape[2])
        dw = self._by_group(transposed(patches.of_output(dy)), x.builder.once(_patches_of, x, windows))
        return dw.reshape(dy.shape[1:3] + patches.shape).permute(_undone(patches.from_weight))

    def convolve_for_input(self, windows: Windows, dy: Array, weight: Array) -> Array:
        if convolutions.suits(windows, dy, *weight.shape[:2]) and convolutions.suits_input(
            windows, weight.shape[2]
        ):
            return convolutions.for_input(windows, _lone_group(dy, 1), _lone_group(weight, 0)).with_axis(1)
        patches = _Patches(windows, weight.shape[2])
        rows = self._by_group(patches.of_output(dy), patches.of_weight(weight))
        values = rows.reshape((dy.shape[1], dy.shape[0], *windows.count, *patches.shape))
        return windows.summed(values.permute(_undone(patches.from_windows)), patches.canvas_order)
