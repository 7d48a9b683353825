"""Chooses, by shape and layout, how the C runtime computes a matrix product.

Its routines give `out = Σ_k a * b` over (m, n, k):

- "matmul" needs b and the result dense along n, and n a multiple of LANES
- "matmul_bfloat16" is the same, with both sides rounded to bfloat16
- "dots" needs a and b dense along k
"""

import numpy as np

from msrl.engine import ir
from msrl.engine.array import FLOAT32, Array
from msrl.engine.forms import product_as_sum, product_into, reduce, transposed

LANES = 16  # floats in the widest vector that we plan for
_BEYOND_CACHE, _FEW_ROWS, _LONG_SUM = 1 << 18, 64, 64
_NARROW = 4  # the gradient of so few outputs lies by columns, and its transpose therefore by rows
LEAST_FOR_BFLOAT16 = 32  # along each axis; below it, rounding and packing would cost more than they save


def matmul(a: Array, b: Array, bfloat16: bool = False) -> Array:
    """[..., m, k] times [..., k, n], with the leading axes broadcast."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype == b.dtype == FLOAT32 and a.size * b.size > 0:
        a, b = _stored(a), _stored(b)
        tiles = "matmul_bfloat16" if bfloat16 and min(m, n, k) >= LEAST_FOR_BFLOAT16 else "matmul"
        few_rows = m < 4 and not _dense_rows(b)  # too few to pay for transposing b
        if k * n >= _BEYOND_CACHE and m <= min(_FEW_ROWS, n // 8) and k >= LANES and not _dense_rows(b):
            # Transposing b would be the cost. With the sides changed, each thread reads a part as it lies.
            sides = transposed(b), transposed(a)
            return transposed(_by_dots(*sides) if few_rows else _by_tiles(*sides, tiles)).contiguous()
        if n > LANES // 2 and not few_rows:
            return _by_tiles(a, b, tiles)
        if m >= LANES and _dense_rows(transposed(a)):
            return transposed(_by_tiles(transposed(b), transposed(a), tiles))
        if k >= LANES:
            return _by_dots(a, b)
    return product_as_sum(a, b)


def _stored(x: Array) -> Array:
    """In memory. A map of transposed matrices is computed as they lie, and not across them."""
    matrices = [view for view in ir.views(x.expr) if view.buffer and 0 not in view.strides[-2:]]
    if isinstance(x.expr, ir.View) or not matrices or any(view.strides[-2] != 1 for view in matrices):
        return x.stored()
    return transposed(transposed(x).contiguous())


def _dense_rows(x: Array) -> bool:
    return x.view.strides[-1] == 1


def in_whole_vectors(b: Array) -> Array:
    """With dense rows, padded with zeros so that no tile has a ragged edge."""
    width = -(-b.shape[-1] // LANES) * LANES
    return b if width == b.shape[-1] and _dense_rows(b) else b.builder.once(_padded, b, width)


def _sums_over_batch(a: Array, b: Array) -> bool:
    """Whether it is like the gradient of a small weight: a long sum, over rows that threads have made.

    It is then cut into pieces of those rows, so that each thread reads its own.
    """
    (m, k), n, pieces = a.shape[-2:], b.shape[-1], a.builder.target.pieces_of_sums
    is_long = k % pieces == 0 and k >= _LONG_SUM and pieces * m * n <= k * (m + n)
    return a.ndim == b.ndim == 2 and is_long and ((m <= _NARROW and k >= n) or not _dense_rows(a))


def _by_tiles(a: Array, b: Array, routine: str) -> Array:
    """Vectors run along the rows of b."""
    if _sums_over_batch(a, b):
        (m, k), pieces = a.shape, a.builder.target.pieces_of_sums
        sides = (
            a.reshape((m, pieces, k // pieces)).move_axis(1, 0),
            b.reshape((pieces, k // pieces, b.shape[1])),
        )
        return reduce("add", _by_tiles(*sides, routine), [0]).evaluated().reshape((m, b.shape[1]))
    n, b = b.shape[-1], in_whole_vectors(b)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return product_into(routine, a.builder.empty(shape, FLOAT32, range(len(shape))), a, b).slice(-1, 0, n)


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
    return product_into("dots", a.builder.empty(shape, FLOAT32), a, b)
