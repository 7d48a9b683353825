"""Gathers kernels into few Stages, since the whole grid waits after each.

Kernels that depend on each other need no such wait if they form a Chain: one block runs all of it, or it is
cut into parts, and one block runs all of each part. A Stage needs none if the first block runs it alone.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from msrl.engine import analysis, ir
from msrl.engine.cuda import costs
from msrl.engine.cuda.costs import Step
from msrl.engine.cuda.cuts import Cut, cuts_of, joined
from msrl.engine.cuda.spreading import Bounds
from msrl.engine.ir import Buffer, Chain, Kernel, Program, Stage, Statement


@dataclass(eq=False)
class _Growing:
    """A chain that later steps may still join."""

    level: int  # the number of its stage
    members: list[int]
    cuts: list[Cut]  # the fastest first
    time: float


class Schedule(NamedTuple):
    time: float
    stages: list[Stage]

    def then(self, stage: Stage, time: float) -> "Schedule":
        return Schedule(self.time + time, [*self.stages, stage])


def form_stages(program: Program) -> None:
    bounds = analysis.index_bounds(program)
    for block in ir.all_blocks(program.body):
        formed: list[Statement] = []
        for computes, group in itertools.groupby(block, lambda statement: isinstance(statement, Step)):
            run = list(group)
            formed += schedule([s for s in run if isinstance(s, Step)], bounds).stages if computes else run
        block[:] = formed


def _dependences(steps: list[Step]) -> list[list[int]]:
    """For each step, the earlier ones that it must follow."""
    effects, found = list(map(ir.effects, steps)), []
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for k, (read, written) in enumerate(effects):
        near = {j for b in read | written for j in writers[b]} | {j for b in written for j in readers[b]}
        shared = {j: analysis.conflicts(effects[j], effects[k]) for j in near}
        found.append([j for j in near if analysis.interfere(steps[j], steps[k], shared[j])])
        for users, buffers in ((readers, read), (writers, written)):
            for buffer in buffers:
                users[buffer].append(k)
    return found


def schedule(steps: list[Step], bounds: Bounds) -> Schedule:
    """The fastest choice, for each stage, between the grid and the first block alone.

    The grid waits at a barrier after each of its stages, and at one more when the first block calls it in.
    """
    ends_alone, ends_on_grid = Schedule(0, []), Schedule(math.inf, [])
    for chains in _levels(steps, bounds):
        members = [[steps[k] for k in chain.members] for chain in chains]
        alone = Stage(list(map(Chain, members)), on_grid=False)
        time_alone = sum(costs.time_in_one_block(step, bounds) for own in members for step in own)
        shared = [_finished(own, chain.cuts) for own, chain in zip(members, chains, strict=True)]
        # The longest jobs come first, and get multiprocessors of their own.
        on_grid = Stage(sorted(shared, key=lambda chain: -costs.time_of(chain, bounds)))
        time_on_grid = max(chain.time for chain in chains) + costs.BARRIER
        ends_alone, ends_on_grid = (
            _faster(ends_alone, ends_on_grid).then(alone, time_alone),
            _faster(
                ends_on_grid.then(on_grid, time_on_grid),
                ends_alone.then(on_grid, costs.BARRIER + time_on_grid),
            ),
        )
    return _faster(ends_alone, ends_on_grid)


def _faster(first: Schedule, second: Schedule) -> Schedule:
    return first if first.time <= second.time else second


def _levels(steps: list[Step], bounds: Bounds) -> list[list[_Growing]]:
    """The chains of each stage.

    Each step joins the last chains that it depends on, unless it is done sooner in the next stage.
    """
    chains: list[_Growing] = []  # of each step
    for k, earlier in enumerate(_dependences(steps)):
        level = max((chains[j].level for j in earlier), default=-1)
        last = list(dict.fromkeys(chains[j] for j in sorted(earlier) if chains[j].level == level))
        alone = Chain([steps[k]])
        time = costs.time_of(alone, bounds) * costs.crowding(costs.jobs_of(alone, bounds))
        chains.append(own := _Growing(level + 1, [k], cuts_of(steps[k], bounds), time))
        cuts = own.cuts if last else []
        for chain in last:
            cuts = joined(cuts, chain.cuts)
        limit = max((chain.time for chain in last), default=0) + costs.BARRIER + time
        if cuts := [cut for cut in cuts if cut.best_time <= limit]:
            members = sorted(member for chain in (*last, own) for member in chain.members)
            longer = _Growing(level, members, cuts, cuts[0].best_time)
            for member in members:
                chains[member] = longer
    levels: list[list[_Growing]] = [[] for _ in range(max(chain.level for chain in chains) + 1)]
    for chain in dict.fromkeys(chains):
        levels[chain.level].append(chain)
    return levels


def _finished(steps: list[Step], cuts: list[Cut]) -> Chain:
    if len(steps) == 1:
        return Chain(steps)
    axes, parts = cuts[0].axes, cuts[0].best_parts
    return Chain([ir.cut(s, axes[s], parts) if isinstance(s, Kernel) else s for s in steps], parts)


def waits(chain: Chain) -> list[bool]:
    """For each step, whether the threads of its block must first be done with those before it."""
    found, since = [], 0
    for k, earlier in enumerate(_dependences(chain.steps)):
        found.append(any(j >= since for j in earlier))
        since = k if found[-1] else since
    return found
