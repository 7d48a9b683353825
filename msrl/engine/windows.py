"""The sliding windows of convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from msrl.engine.array import Array, Builder
from msrl.engine.ir import Shape


@dataclass(frozen=True)
class Windows:
    """Windows on the last axes of a tensor. Each field has an entry for each of those axes."""

    image: Shape  # the tensor's extents
    count: Shape  # the number of windows
    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # padding in front; behind, there is as much as the last window needs

    @property
    def padded(self) -> Shape:
        axes = zip(self.image, self.count, self.size, self.stride, self.dilation, self.before, strict=True)
        return tuple(
            max(before + extent, (count - 1) * stride + (size - 1) * dilation + 1)
            for extent, count, size, stride, dilation, before in axes
        )

    def canvas(
        self, builder: Builder, leading: Shape, fill: Any, dtype: np.dtype, order: Sequence[int] | None = None
    ) -> Array:
        """New memory [*leading, *padded], full of `fill`."""
        return builder.full(leading + self.padded, fill, dtype).copy(order)

    def unpadded(self, canvas: Array) -> Array:
        for axis in range(-len(self.image), 0):
            canvas = canvas.slice(axis, self.before[axis], self.image[axis])
        return canvas

    def on_canvas(self, canvas: Array) -> Array:
        """[*leading, *count, *size]: a view, in which the windows may overlap."""
        leading = canvas.ndim - len(self.image)

        def strides(old: Shape) -> tuple[Shape, int]:
            steps = zip(old[leading:] * 2, self.stride + self.dilation, strict=True)
            return old[:leading] + tuple(stride * step for stride, step in steps), 0

        return canvas.restrided(canvas.shape[:leading] + self.count + self.size, strides)

    def over(self, x: Array, fill: Any, order: Sequence[int] | None = None) -> Array:
        """The windows on `x`, padded with `fill`. A padded copy has its axes in `order`."""
        if self.padded == self.image:
            return self.on_canvas(x.stored())
        canvas = self.canvas(x.builder, x.shape[: -len(self.image)], fill, x.dtype, order)
        x.builder.store(self.unpadded(canvas), x)
        return self.on_canvas(canvas)

    def summed(self, values: Array, order: Sequence[int] | None = None) -> Array:
        """The reverse of `over`: each element gets the sum of the `values` that lie on it."""
        leading = values.shape[: -2 * len(self.image)]
        canvas = self.canvas(values.builder, leading, 0, values.dtype, order)
        values.builder.store(self.on_canvas(canvas), values, "add")
        return self.unpadded(canvas)
