"""Deals a kernel's points out to threads. A job is the share of them that one block of threads takes.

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
MOST_JOBS = 2 * BUSY_BLOCKS  # each of them runs two blocks at once
LARGE_TILE, SMALL_TILE = 64, 32
_SMALL_MAP, _SMALL_SUM = 4 * THREADS, 16 * THREADS  # points that cost one block less than a grid's barrier
_LEAST_TERMS = 4  # for each lane of a sum
_MOST_TERMS = 32  # that a lane loads at once
_ROUNDS = 4  # a thread waits for so many loads about as long as for one
_BUCKETS = (251, 31)  # primes, so that rows of any usual length reach them all

Bounds = Mapping[Buffer | None, int]


@dataclass(frozen=True)
class Spread:
    """A thread takes one point of the last axes of `kernel`, and goes through the first `serial` in order.

    A sum gives each point several `lanes`, which take every so many terms and are then added up. A scatter
    gives it several `buckets`: each goes through all terms, and writes those whose address is its own.
    But if its index is seen to be `rising` when it runs, no two points meet, and it runs as a map.

    Before all these come `cut` axes, which count the parts of a chain. The rest describes one part.
    """

    kernel: Kernel
    cut: int = 0
    serial: int = 0
    lanes: int = 1
    lanes_are_neighbours: bool = False  # as threads; otherwise neighbouring threads have neighbouring points
    buckets: int = 1
    rising: View | None = None

    @property
    def terms(self) -> Shape:
        return self.kernel.shape[self.cut : self.cut + self.serial]

    @property
    def points(self) -> Shape:
        return self.kernel.shape[self.cut + self.serial :]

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


def tiles(shape: Shape, tile: tuple[int, int]) -> Shape:
    """How many a product of that shape has along each axis of its result."""
    return (*shape[:-3], *map(ceil_div, shape[-3:-1], tile))


def tile_of(routine: str | None, shape: Shape, in_one_block: bool) -> tuple[int, int]:
    """The rows and the columns of a product's tiles."""
    if routine == "matmul_bfloat16":
        return LARGE_TILE, LARGE_TILE
    rows, columns = (LARGE_TILE if extent > SMALL_TILE else SMALL_TILE for extent in shape[-3:-1])
    fills_card = math.prod(tiles(shape, (rows, columns))) >= BUSY_BLOCKS
    return (rows, columns) if in_one_block or fills_card else (SMALL_TILE, SMALL_TILE)


def _serial_first(kernel: Kernel, cut: int, serial: list[int]) -> Kernel:
    axes = [*range(cut), *serial]
    axes += [axis for axis in range(len(kernel.shape)) if axis not in axes]
    return coalesced(with_axes(kernel, axes, [kernel.shape[axis] for axis in axes]), cut + len(serial))


def _sum(kernel: Kernel, cut: int, in_one_block: bool) -> Spread:
    kernel = coalesced(kernel, cut)
    summed = [k for k, stride in enumerate(kernel.stores[0].target.strides) if not stride and k >= cut]
    size, terms = math.prod(kernel.shape[cut:]), math.prod(kernel.shape[axis] for axis in summed)
    points, along_memory = size // terms, len(kernel.shape) - 1 in summed
    wanted = THREADS if in_one_block or size <= _SMALL_SUM else BUSY_BLOCKS * THREADS
    if not in_one_block and size > _MOST_TERMS * wanted:
        wanted = MOST_JOBS * THREADS
    # Eight neighbouring floats are the least that memory serves, whether they are terms or points.
    most = max(wanted // points, 8) if along_memory else min(wanted // points, THREADS // min(points, 8))
    lanes = 1 << max(min(most, THREADS, terms // _LEAST_TERMS), 1).bit_length() - 1
    return Spread(_serial_first(kernel, cut, summed), cut, len(summed), lanes, along_memory)


def _scatter(kernel: Kernel, cut: int, bounds: Bounds) -> Spread:
    target, shape = kernel.stores[0].target, kernel.shape
    serial = [
        axis for axis in range(cut, len(shape)) if not analysis.keeps_apart(target, shape, axis, bounds)
    ]
    if analysis.is_known_to_differ(target, shape):
        return Spread(coalesced(kernel, cut), cut)
    terms = math.prod(shape[axis] for axis in serial)
    most = min(4 * terms, 2 * BUSY_BLOCKS * THREADS * terms // kernel.size)
    buckets = next((count for count in _BUCKETS if count <= most), 1)
    kernel = _serial_first(kernel, cut, serial)
    rising = _index_of_rows(kernel.stores[0].target) if len(serial) == 1 and buckets > 1 else None
    return Spread(kernel, cut, len(serial), buckets=buckets, rising=rising)


def _index_of_rows(target: View) -> View | None:
    """The index that alone moves the address along the first axis, and moves along no other."""
    if len(target.indices) != 1 or target.strides[0]:
        return None
    ((index, step),) = target.indices
    return index if step and index.buffer and not index.indices and not any(index.strides[1:]) else None


def spread(kernel: Kernel, bounds: Bounds, cut: int = 0, in_one_block: bool = False) -> Spread:
    """For any kernel but a product or a sort. A part of one that is cut is always `in_one_block`."""
    if kernel.routine == "scan":
        return Spread(_serial_first(kernel, cut, [len(kernel.shape) - 1]), cut, 1)
    if is_sum(kernel):
        return _sum(kernel, cut, in_one_block)
    return _scatter(kernel, cut, bounds) if has_order(kernel) else Spread(coalesced(kernel, cut), cut)


def jobs_for(threads: int) -> int:
    blocks = ceil_div(threads, THREADS)
    return min(blocks, max(ceil_div(blocks, _ROUNDS), BUSY_BLOCKS // 2), MOST_JOBS)


def jobs(kernel: Kernel, bounds: Bounds) -> int:
    """For a kernel that is not cut."""
    if is_product(kernel):
        return math.prod(tiles(kernel.shape, tile_of(kernel.routine, kernel.shape, False)))
    if kernel.routine == "sort":
        return min(ceil_div(kernel.size, THREADS), MOST_JOBS)
    dealt = spread(kernel, bounds)
    if is_sum(kernel):
        by_terms = min(ceil_div(dealt.threads, THREADS), kernel.size // (_MOST_TERMS * THREADS), MOST_JOBS)
        return max(jobs_for(dealt.threads), by_terms)
    return jobs_for(max(dealt.threads, kernel.size if dealt.rising else 0))


def is_small(kernel: Kernel, bounds: Bounds) -> bool:
    """Whether one block had better run it alone."""
    return kernel.size <= (_SMALL_SUM if is_sum(kernel) else _SMALL_MAP) or jobs(kernel, bounds) == 1
