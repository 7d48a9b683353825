"""Chooses, by shape and layout, how the C runtime computes a matrix product.

Both of its routines give `out = Σ_k a * b` over (m, n, k):

- "matmul" needs b and the result dense along n, and n a multiple of LANES
- "dots" needs a and b dense along k
"""

import numpy as np

from msrl.engine.array import FLOAT32, Array
from msrl.engine.forms import reduce, transposed
from msrl.engine.ir import Apply, Kernel, Literal, Store, View

LANES = 16  # floats in the widest vector that we plan for


def matmul(a: Array, b: Array) -> Array:
    """[..., m, k] times [..., k, n], with the leading axes broadcast."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype == b.dtype == FLOAT32 and a.size * b.size > 0:
        a, b = a.stored(), b.stored()
        few_rows = m < 4 and not _dense_rows(b)  # too few to pay for transposing b
        if n > LANES // 2 and not few_rows:
            return _by_tiles(a, b)
        if m >= LANES and _dense_rows(transposed(a)):
            return transposed(_by_tiles(transposed(b), transposed(a)))
        if k >= LANES:
            return _by_dots(a, b)
    product = reduce("add", a.with_axis(-2) * transposed(b).with_axis(-3), [-1])
    return product.reshape(product.shape[:-1])


def _dense_rows(x: Array) -> bool:
    return x.view.strides[-1] == 1


def _by_tiles(a: Array, b: Array) -> Array:
    """Vectors run along the rows of b, padded to whole vectors so that no tile has a ragged edge."""
    n = b.shape[-1]
    width = -(-n // LANES) * LANES
    if width != n or not _dense_rows(b):
        b = a.builder.once(_padded, b, width)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], width)
    return _product("matmul", a.builder.empty(shape, FLOAT32, range(len(shape))), a, b).slice(-1, 0, n)


def _padded(b: Array, width: int) -> Array:
    result, n = b.builder.empty((*b.shape[:-1], width), FLOAT32, range(b.ndim)), b.shape[-1]
    b.builder.store(result.slice(-1, 0, n), b)
    b.builder.store(result.slice(-1, n, width - n), 0.0)
    return result


def _by_dots(a: Array, b: Array) -> Array:
    """Vectors run along k: the way for a few rows or a few columns."""
    a = a if _dense_rows(a) else a.contiguous()
    b = b if _dense_rows(transposed(b)) else transposed(transposed(b).contiguous())
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return _product("dots", a.builder.empty(shape, FLOAT32), a, b)


def _product(routine: str, result: Array, a: Array, b: Array) -> Array:
    shape = (*result.shape, a.shape[-1])

    def spread(x: Array, missing_axis: int) -> View:
        return x.with_axis(missing_axis).broadcast_to(shape).view

    term = Apply("mul", (spread(a, -2), spread(transposed(b), -3)), FLOAT32)
    total = Store(spread(result, -1), term, "add", Literal(0.0, FLOAT32))
    result.builder.block.append(Kernel(shape, [total], routine))
    return result
