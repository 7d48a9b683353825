"""Convolutions of one group that read the image where it lies, with no matrix of patches.

Each is one kernel of the routine "windows": `out = Σ a * b`, where the last axis is dense in b and out, and
the axes that are summed over step evenly through b. The results have their channels last.
"""

import math

from msrl.engine import ir
from msrl.engine.array import FLOAT32, Array
from msrl.engine.c.products import LANES, in_whole_vectors
from msrl.engine.forms import reduce
from msrl.engine.ir import Apply, Kernel, Literal, Store, View
from msrl.engine.windows import Windows

# The batch is cut into pieces for threads. Their number is no count of threads, so neither are the bits.
_MOST_PIECES = 8


def suits(windows: Windows, images: Array, groups: int, filters: int) -> bool:
    """Few filters would leave most of each vector empty."""
    is_plain = groups == 1 and len(windows.image) == 2 and images.dtype == FLOAT32
    return is_plain and filters > LANES // 2 and images.size > 0 and 0 not in windows.count


def suits_input(windows: Windows, channels: int) -> bool:
    """A row of a window, with its channels, must be whole vectors that lie in one piece."""
    return windows.dilation[1] == 1 and windows.size[1] * channels % LANES == 0


def _windows_on(x: Array, windows: Windows) -> Array:
    """[N, *count, C, *size] of x [N, C, *image]."""
    return windows.over(x, 0, (0, 2, 3, 1)).permute((0, 2, 3, 1, 4, 5))


def _patch_order(patches: Array) -> list[int]:
    """The axes (channel, row, column) of a patch, from the slowest in memory to the fastest."""
    return sorted(range(3), key=lambda axis: -abs(patches.view.strides[3 + axis]))


def _in_pieces(x: Array) -> Array:
    pieces = math.gcd(x.shape[0], _MOST_PIECES)
    return x.reshape((pieces, x.shape[0] // pieces, *x.shape[1:]))


def _spread(x: Array, *missing: int) -> Array:
    for axis in missing:
        x = x.with_axis(axis)
    return x


def _emit(out: Array, a: Array, b: Array, adds: bool = False) -> None:
    shape = tuple(map(max, out.shape, a.shape, b.shape))
    kept = [axis for axis, extent in enumerate(shape) if extent > 1]
    target, left, right = (x.broadcast_to(shape).view for x in (out, a, b))
    store = Store(
        target, Apply("mul", (left, right), FLOAT32), "add", None if adds else Literal(0.0, FLOAT32)
    )
    stores = ir.rewrite_stores([store], lambda v: View(v.buffer, tuple(v.strides[k] for k in kept), v.offset))
    out.builder.block.append(Kernel(tuple(shape[k] for k in kept), stores, "windows"))


def convolve(windows: Windows, x: Array, weight: Array) -> Array:
    """y [N, F, *count] of x [N, C, *image] and a weight [F, C, *size]."""
    patches = x.builder.once(_windows_on, x, windows)
    order = _patch_order(patches)
    b = in_whole_vectors(weight.permute((*(1 + axis for axis in order), 0)).contiguous())
    y = x.builder.empty((*patches.shape[:3], b.shape[-1]), FLOAT32, range(4))
    a = patches.permute((0, 1, 2, *(3 + axis for axis in order)))
    _emit(_spread(y, 3, 3, 3), a.with_axis(-1), _spread(b, 0, 0, 0))
    return y.slice(-1, 0, weight.shape[0]).move_axis(-1, 1)


def for_weight(windows: Windows, x: Array, dy: Array) -> Array:
    """Each piece of the batch gets a sum of its own, on the core that has just made its dy."""
    patches = x.builder.once(_windows_on, x, windows)
    order = _patch_order(patches)
    a = _in_pieces(patches).permute((0, *(4 + axis for axis in order), 1, 2, 3))
    b = _in_pieces(in_whole_vectors(dy.move_axis(1, -1).contiguous()))
    sums = x.builder.empty((*a.shape[:4], b.shape[-1]), FLOAT32, range(5))
    _emit(_spread(sums, 4, 4, 4), a.with_axis(-1), _spread(b, 1, 1, 1))
    dw = reduce("add", sums, [0]).evaluated().reshape(sums.shape[1:]).slice(-1, 0, dy.shape[1])
    return dw.permute((3, *(order.index(axis) for axis in range(3))))


def for_input(windows: Windows, dy: Array, weight: Array) -> Array:
    """Each pixel of dy, times a row of the window, is added to the stretch of the image under it."""
    (filters, channels, height, width), images = weight.shape, dy.shape[0]
    canvas = windows.canvas(dy.builder, (images, channels), 0, FLOAT32, (0, 2, 3, 1))
    rows = windows.on_canvas(canvas).permute((0, 2, 3, 4, 5, 1))
    out = _in_pieces(rows.reshape((*rows.shape[:4], width * channels))).move_axis(4, 1)
    a = _in_pieces(dy.move_axis(1, -1).contiguous())
    b = weight.permute((2, 0, 3, 1)).contiguous().reshape((height, filters, width * channels))
    _emit(out.with_axis(5), _spread(a, 1, -1), _spread(b, 0, 2, 2, 2), adds=True)
    return windows.unpadded(canvas)
