"""Deals a kernel's points out to threads. A job is as many of them as a block of threads takes at a time.

Only shapes decide here, never the card. So the order of every sum is the same on any number of blocks.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msrl.engine import analysis
from msrl.engine.c.points import coalesced, with_axes
from msrl.engine.ir import Buffer, Kernel, Shape, View

THREADS = 256  # of a block
BUSY_BLOCKS = 128  # about as many as a large card has multiprocessors
LARGE_TILE, SMALL_TILE = 64, 32
_SMALL_MAP, _SMALL_SUM = 4 * THREADS, 16 * THREADS  # points that cost one block less than a grid's barrier
_LEAST_TERMS = 4  # for each lane of a sum
_BUCKETS = (251, 31)  # primes, so that rows of any usual length reach them all

Bounds = Mapping[Buffer | None, int]


@dataclass(frozen=True)
class Spread:
    """A thread takes one point of the last axes of `kernel`, and goes through the first `serial` in order.

    A sum gives each point several `lanes`, which take every so many terms and are then added up. A scatter
    gives it several `buckets`: each goes through all terms, and writes those whose address is its own.
    But if its index is seen to be `rising` when it runs, no two points meet, and it runs as a map.
    """

    kernel: Kernel
    serial: int = 0
    lanes: int = 1
    lanes_are_neighbours: bool = False  # as threads; otherwise neighbouring threads have neighbouring points
    buckets: int = 1
    rising: View | None = None

    @property
    def terms(self) -> Shape:
        return self.kernel.shape[: self.serial]

    @property
    def points(self) -> Shape:
        return self.kernel.shape[self.serial :]

    @property
    def threads(self) -> int:
        return math.prod(self.points) * self.lanes * self.buckets


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_product(kernel: Kernel) -> bool:
    return kernel.routine in ("matmul", "matmul_bfloat16")


def is_sum(kernel: Kernel) -> bool:
    """Or any other reduction."""
    return bool(kernel.shape) and kernel.stores[0].initial is not None


def has_order(kernel: Kernel) -> bool:
    """Whether several points may touch one element. Such a kernel is fused with no other."""
    store = kernel.stores[0]
    return bool(kernel.routine or (kernel.shape and (store.combine or store.target.indices)))


def tiles(kernel: Kernel, side: int) -> Shape:
    """How many a product has along each axis of its result."""
    return (*kernel.shape[:-3], *(ceil_div(extent, side) for extent in kernel.shape[-3:-1]))


def tile_side(kernel: Kernel) -> int:
    fills_card = math.prod(tiles(kernel, LARGE_TILE)) >= BUSY_BLOCKS and min(kernel.shape[-3:-1]) > SMALL_TILE
    return LARGE_TILE if fills_card or kernel.routine == "matmul_bfloat16" else SMALL_TILE


def _serial_first(kernel: Kernel, serial: list[int]) -> Kernel:
    axes = serial + [axis for axis in range(len(kernel.shape)) if axis not in serial]
    return coalesced(with_axes(kernel, axes, [kernel.shape[axis] for axis in axes]), len(serial))


def _sum(kernel: Kernel) -> Spread:
    kernel = coalesced(kernel, 0)
    summed = [axis for axis, stride in enumerate(kernel.stores[0].target.strides) if not stride]
    terms = math.prod(kernel.shape[axis] for axis in summed)
    points, along_memory = kernel.size // terms, len(kernel.shape) - 1 in summed
    wanted = THREADS if kernel.size <= _SMALL_SUM else BUSY_BLOCKS * THREADS
    # Eight neighbouring floats are the least that memory serves, whether they are terms or points.
    most = max(wanted // points, 8) if along_memory else min(wanted // points, THREADS // min(points, 8))
    lanes = max(min(most, THREADS, terms // _LEAST_TERMS), 1)
    return Spread(_serial_first(kernel, summed), len(summed), 1 << lanes.bit_length() - 1, along_memory)


def _scatter(kernel: Kernel, bounds: Bounds) -> Spread:
    target, shape = kernel.stores[0].target, kernel.shape
    serial = [axis for axis in range(len(shape)) if not analysis.keeps_apart(target, shape, axis, bounds)]
    terms = math.prod(shape[axis] for axis in serial)
    most = min(4 * terms, 2 * BUSY_BLOCKS * THREADS * terms // kernel.size)
    buckets = next((count for count in _BUCKETS if count <= most), 1)
    kernel = _serial_first(kernel, serial)
    rising = _index_of_rows(kernel.stores[0].target) if len(serial) == 1 and buckets > 1 else None
    return Spread(kernel, len(serial), buckets=buckets, rising=rising)


def _index_of_rows(target: View) -> View | None:
    """The index that alone moves the address along the first axis, and moves along no other."""
    if len(target.indices) != 1 or target.strides[0]:
        return None
    ((index, step),) = target.indices
    return index if step and index.buffer and not index.indices and not any(index.strides[1:]) else None


def spread(kernel: Kernel, bounds: Bounds) -> Spread:
    """For any kernel but a product or a sort."""
    if kernel.routine == "scan":
        return Spread(_serial_first(kernel, [len(kernel.shape) - 1]), 1)
    if is_sum(kernel):
        return _sum(kernel)
    return _scatter(kernel, bounds) if has_order(kernel) else Spread(coalesced(kernel, 0))


def jobs(kernel: Kernel, bounds: Bounds) -> int:
    if is_product(kernel):
        return math.prod(tiles(kernel, tile_side(kernel)))
    if kernel.routine == "sort":
        return ceil_div(kernel.size, THREADS)
    dealt = spread(kernel, bounds)
    return ceil_div(max(dealt.threads, kernel.size if dealt.rising else 0), THREADS)


def is_small(kernel: Kernel, bounds: Bounds) -> bool:
    """Whether one block had better run it alone."""
    return kernel.size <= (_SMALL_SUM if is_sum(kernel) else _SMALL_MAP) or jobs(kernel, bounds) == 1
