"""Guesses how long work takes on a card, in nanoseconds, to choose between ways of running it.

The figures are estimates for a large card; on an H100 a barrier takes 1,100 to 1,500. They are the same for
every card, since the order of a sum follows from them.
"""

import math

from msrl.engine import ir
from msrl.engine.cuda import spreading
from msrl.engine.cuda.spreading import BUSY_BLOCKS, MOST_JOBS, THREADS, Bounds, ceil_div
from msrl.engine.ir import Chain, Check, Kernel, Shape

Step = Kernel | Check

BARRIER = 1500  # of the grid
STEP = 400  # to start any kernel, and wait for its first loads
JOB = 2  # a share of what other chains of the stage lose, for each block that one takes
_MAP_ROUND, _SUM_ROUND = 60, 25  # for one more point in each thread of a block
_TERMS_OF_TILES = 120  # that one block adds in a nanosecond
_SECOND_BLOCK = 1.4  # how much longer a multiprocessor takes for two blocks than for one
_SECTOR = 8  # neighbouring floats that memory serves together


def as_kernel(step: Step) -> Kernel:
    return ir.indices_of(step) if isinstance(step, Check) else step


def jobs_of(chain: Chain, bounds: Bounds) -> int:
    """A step that is alone in its chain shares its points out as suits it."""
    if chain.parts or len(chain.steps) > 1:
        return math.prod(chain.parts)
    kernel = as_kernel(chain.steps[0])
    return 1 if spreading.is_small(kernel, bounds) else spreading.jobs(kernel, bounds)


def work(kernel: Kernel, shape: Shape) -> float:
    """What one block takes for a part of that shape, once it has started."""
    if spreading.is_product(kernel):
        tile = spreading.tile_of(kernel.routine, shape, in_one_block=True)
        return math.prod((*spreading.tiles(shape, tile), *tile, shape[-1])) / _TERMS_OF_TILES
    rounds = math.prod(shape) / THREADS
    return rounds * (_SUM_ROUND if spreading.is_sum(kernel) else _MAP_ROUND) * _waste(kernel, shape)


def _waste(kernel: Kernel, shape: Shape) -> float:
    """How many times as much a part fetches as it uses, if it is cut across the largest tensor's rows."""
    views = [view for view in ir.accesses(kernel.stores) if view.buffer]
    largest = max(
        views, key=lambda view: math.prod(n for n, s in zip(kernel.shape, view.strides, strict=True) if s)
    )
    runs = [
        abs(s) * n
        for s, n, whole in zip(largest.strides, shape, kernel.shape, strict=True)
        if s and n < whole
    ]
    return _SECTOR / min([_SECTOR, *runs])


def crowding(jobs: int) -> float:
    """How many times as long as one job so many take."""
    return 1 if jobs <= BUSY_BLOCKS else _SECOND_BLOCK * ceil_div(jobs, MOST_JOBS)


def time_of(chain: Chain, bounds: Bounds) -> float:
    """For one of its jobs."""
    jobs = jobs_of(chain, bounds)
    return sum(STEP + work(kernel, kernel.shape) / jobs for kernel in map(as_kernel, chain.steps))


def time_in_one_block(step: Step, bounds: Bounds) -> float:
    """A large sort or scatter is never left to one block, where each thread would go through many terms."""
    kernel = as_kernel(step)
    if not spreading.is_product(kernel) and not spreading.is_small(kernel, bounds):
        dealt = None if kernel.routine == "sort" else spreading.spread(kernel, bounds)
        if dealt is None or (dealt.buckets > 1 and not dealt.rising):
            return math.inf
    return STEP + work(kernel, kernel.shape)
