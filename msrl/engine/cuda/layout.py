"""How the CUDA target lays out memory, and which products it computes in tiles."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from msrl.engine import patches
from msrl.engine.array import FLOAT32, Array
from msrl.engine.c.products import LEAST_FOR_BFLOAT16
from msrl.engine.forms import product_as_sum, product_into
from msrl.engine.ir import Shape

_WARP = 32  # threads whose loads are served together, if their addresses are neighbours
_LEAST_FOR_TILES = 8  # along each axis; a thinner product would leave most of a tile empty


class Layout:
    """The `Target` for CUDA. Every convolution goes through a matrix of patches."""

    pieces_of_sums = 1  # splitting.py cuts them, by their sizes
    convolve = staticmethod(patches.convolve)
    convolve_for_weight = staticmethod(patches.for_weight)
    convolve_for_input = staticmethod(patches.for_input)

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16

    def order(self, shape: Shape) -> Sequence[int]:
        """A tall, narrow matrix lies by columns, so that a warp reads a column in one piece."""
        is_narrow = len(shape) == 2 and shape[1] < _LEAST_FOR_TILES and shape[0] >= _WARP
        return (1, 0) if is_narrow else range(len(shape))

    def matmul(self, a: Array, b: Array) -> Array:
        (m, k), n = a.shape[-2:], b.shape[-1]
        if 0 < k < _LEAST_FOR_TILES:  # an expression, which fuses with the bias and the activation
            a, b = a.evaluated(), b.evaluated()
            return functools.reduce(operator.add, (a.slice(-1, j, 1) * b.slice(-2, j, 1) for j in range(k)))
        if not (a.dtype == b.dtype == FLOAT32 and a.size * b.size > 0 and min(m, n, k) >= _LEAST_FOR_TILES):
            return product_as_sum(a, b)
        routine = "matmul_bfloat16" if self.bfloat16 and min(m, n, k) >= LEAST_FOR_BFLOAT16 else "matmul"
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
        result = a.builder.empty(shape, FLOAT32, range(len(shape)))
        return product_into(routine, result, a.stored(), b.stored())
