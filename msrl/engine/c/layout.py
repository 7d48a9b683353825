"""How the C target lays out memory: which way a temporary lies, and how a convolution is computed."""

from collections.abc import Sequence

from msrl.engine import patches
from msrl.engine.array import Array
from msrl.engine.c import convolutions, products
from msrl.engine.ir import Shape
from msrl.engine.windows import Windows


def _lone_group(x: Array, axis: int) -> Array:
    return x.reshape(x.shape[:axis] + x.shape[axis + 1 :])


class Layout:
    """The `Target` for C. A convolution goes through a matrix of patches where it suits no better way."""

    pieces_of_sums = 4

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16

    def order(self, shape: Shape) -> Sequence[int]:
        """A tall, narrow matrix lies by columns, so that its long axis can fill vectors."""
        return (1, 0) if len(shape) == 2 and shape[1] < products.LANES <= shape[0] else range(len(shape))

    def matmul(self, a: Array, b: Array) -> Array:
        return products.matmul(a, b, self.bfloat16)

    def convolve(self, windows: Windows, x: Array, weight: Array) -> Array:
        if convolutions.suits(windows, x, *weight.shape[:2]):
            return convolutions.convolve(windows, _lone_group(x, 1), _lone_group(weight, 0)).with_axis(1)
        return patches.convolve(windows, x, weight)

    def convolve_for_weight(self, windows: Windows, x: Array, dy: Array) -> Array:
        if convolutions.suits(windows, x, *dy.shape[1:3]):
            return convolutions.for_weight(windows, _lone_group(x, 1), _lone_group(dy, 1)).with_axis(0)
        return patches.for_weight(windows, x, dy)

    def convolve_for_input(self, windows: Windows, dy: Array, weight: Array) -> Array:
        if convolutions.suits(windows, dy, *weight.shape[:2]) and convolutions.suits_input(
            windows, weight.shape[2]
        ):
            return convolutions.for_input(windows, _lone_group(dy, 1), _lone_group(weight, 0)).with_axis(1)
        return patches.for_input(windows, dy, weight)
