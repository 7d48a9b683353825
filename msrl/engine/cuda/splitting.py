"""Cuts a long sum with few results into pieces, so that it fills the card. A second kernel adds them up.

A weight's gradient is one: 64x64 results, each a sum over a batch of many thousands.
"""

import math
from dataclasses import replace

from msrl.engine import ir
from msrl.engine.array import dense_strides
from msrl.engine.cuda.spreading import BUSY_BLOCKS, LARGE_TILE, THREADS, ceil_div, is_product, is_sum, tiles
from msrl.engine.ir import Buffer, Kernel, Program, Statement, Store, View

_LEAST_TERMS = 256  # of a piece
_LEAST_PIECES = 4  # fewer would not pay for the barrier before the second kernel
_MOST_FOR_ONE = 64 * THREADS  # terms that one block adds in less time than that
_MOST_PIECES = 2 * BUSY_BLOCKS


def split_long_sums(program: Program) -> None:
    for block in ir.all_blocks(program.body):
        block[:] = [each for statement in block for each in _split(statement)]


def _split(kernel: Statement) -> list[Statement]:
    if not isinstance(kernel, Kernel) or not is_sum(kernel):
        return [kernel]
    (store,) = kernel.stores
    summed = [axis for axis, stride in enumerate(store.target.strides) if not stride]
    kept = tuple(1 if axis in summed else extent for axis, extent in enumerate(kernel.shape))
    results = math.prod(kept)
    if is_product(kernel):  # whose other axes have a stride of 0 where their extent is 1
        axis, busy = len(kept) - 1, math.prod(tiles(kernel.shape, (LARGE_TILE, LARGE_TILE)))
    else:
        axis, busy = max(summed, key=kernel.shape.__getitem__), ceil_div(results * 8, THREADS)
    extent, terms = kernel.shape[axis], kernel.size // results
    least = _LEAST_TERMS if is_product(kernel) or results >= 8 else 8 * _LEAST_TERMS
    pieces = min(extent, terms // least, _MOST_PIECES // busy)
    if pieces < _LEAST_PIECES or kernel.size <= _MOST_FOR_ONE:
        return [kernel]

    length = ceil_div(extent, pieces)
    whole, rest = divmod(extent, length)
    order = sorted(range(len(kept)), key=lambda k: -abs(store.target.strides[k]))
    strides = tuple(0 if k in summed else s for k, s in enumerate(dense_strides(kept, order)))
    partial = View(Buffer(store.target.dtype, (whole + bool(rest)) * results), (results, *strides))

    def part(first: int, count: int, each: int) -> Kernel:
        """`count` pieces of `each` terms, as a new first axis."""

        def moved(view: View) -> View:
            step = view.strides[axis] * length
            return replace(view, strides=(step, *view.strides), offset=view.offset + first * step)

        target, value = replace(partial, offset=first * results), ir.rewrite(store.value, moved)
        shape = (count, *kernel.shape[:axis], each, *kernel.shape[axis + 1 :])
        return Kernel(shape, [replace(store, target=target, value=value)], kernel.routine)

    total = Store(
        replace(store.target, strides=(0, *store.target.strides)), partial, store.combine, store.initial
    )
    parts = [part(0, whole, length), *([part(whole, 1, rest)] if rest else [])]
    return [*parts, Kernel((whole + bool(rest), *kept), [total])]
