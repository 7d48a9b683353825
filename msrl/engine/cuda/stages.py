"""Gathers kernels into few Stages, since the whole grid waits after each.

Kernels that depend on each other need no such wait if they form a Chain: one block runs all of it, or it is
cut into parts, and one block runs all of each part.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from msrl.engine import analysis, ir
from msrl.engine.cuda import costs
from msrl.engine.cuda.costs import Step
from msrl.engine.cuda.cuts import Cut, cuts_of
from msrl.engine.cuda.spreading import Bounds
from msrl.engine.ir import Buffer, Chain, Kernel, Program, Stage, Statement

_MOST_CUTS = 6  # that a growing chain keeps open


@dataclass(eq=False)
class _Growing:
    """A chain that later steps may still join."""

    level: int  # the number of its stage
    members: list[int]
    cuts: list[Cut]  # the fastest first
    time: float


def form_stages(program: Program) -> None:
    bounds = analysis.index_bounds(program)
    for block in ir.all_blocks(program.body):
        formed: list[Statement] = []
        for computes, group in itertools.groupby(block, lambda statement: isinstance(statement, Step)):
            run = list(group)
            formed += _stages([s for s in run if isinstance(s, Step)], bounds) if computes else run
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


def _stages(steps: list[Step], bounds: Bounds) -> list[Stage]:
    """Each step joins the last chains that it depends on, unless it is done sooner in the next stage."""
    chains: list[_Growing] = []  # of each step
    for k, earlier in enumerate(_dependences(steps)):
        level = max((chains[j].level for j in earlier), default=-1)
        last = list(dict.fromkeys(chains[j] for j in sorted(earlier) if chains[j].level == level))
        alone = Chain([steps[k]])
        time = costs.time_of(alone, bounds) * costs.crowding(costs.jobs_of(alone, bounds))
        chains.append(own := _Growing(level + 1, [k], cuts_of(steps[k], bounds), time))
        cuts = own.cuts if last else []
        for chain in last:
            joined = (a.joined(b) for a in cuts for b in chain.cuts)
            cuts = sorted(filter(None, joined), key=lambda cut: cut.best_time)[:_MOST_CUTS]
        limit = max((chain.time for chain in last), default=0) + costs.BARRIER + time
        if cuts := [cut for cut in cuts if cut.best_time <= limit]:
            members = sorted(member for chain in (*last, own) for member in chain.members)
            longer = _Growing(level, members, cuts, cuts[0].best_time)
            for member in members:
                chains[member] = longer
    stages = [Stage([]) for _ in range(max(chain.level for chain in chains) + 1)]
    for chain in dict.fromkeys(chains):
        stages[chain.level].chains.append(_finished([steps[k] for k in chain.members], chain.cuts))
    for stage in stages:  # the longest jobs come first, and get multiprocessors of their own
        stage.chains.sort(key=lambda chain: -costs.time_of(chain, bounds))
    return stages


def _finished(steps: list[Step], cuts: list[Cut]) -> Chain:
    if len(steps) == 1:
        return Chain(steps)
    axes, parts = cuts[0].axes, cuts[0].best_parts
    return Chain([ir.cut(s, axes[s], parts) if isinstance(s, Kernel) else s for s in steps], parts)


def needs_grid(stage: Stage, bounds: Bounds) -> bool:
    """Or else the first block is done with it sooner by itself, than if it called the others and waited."""
    times = [costs.time_of(chain, bounds) for chain in stage.chains]
    is_wide = any(costs.jobs_of(chain, bounds) > 1 for chain in stage.chains)
    return is_wide or sum(times) > max(times) + 2 * costs.BARRIER


def waits(chain: Chain) -> list[bool]:
    """For each step, whether the threads of its block must first be done with those before it."""
    found, since = [], 0
    for k, earlier in enumerate(_dependences(chain.steps)):
        found.append(any(j >= since for j in earlier))
        since = k if found[-1] else since
    return found
