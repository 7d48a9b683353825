"""Gathers kernels into as few Stages as their dependences allow, since the whole grid waits after each.

Small kernels that depend on each other need no such wait: they form a chain, which one block runs.
"""

import itertools
from collections import defaultdict

from msrl.engine import analysis, ir
from msrl.engine.cuda import spreading
from msrl.engine.cuda.spreading import THREADS, Bounds
from msrl.engine.ir import Buffer, Check, Kernel, Program, Stage, Statement

Step = Kernel | Check


def is_small(step: Step, bounds: Bounds) -> bool:
    return step.indices.size <= 16 * THREADS if isinstance(step, Check) else spreading.is_small(step, bounds)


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
    small = [is_small(step, bounds) for step in steps]
    levels: list[int] = []
    chains: list[list[int]] = []  # of each step; those of one chain have the same list
    for k, earlier in enumerate(_dependences(steps)):
        levels.append(max((levels[j] + (not (small[j] and small[k])) for j in earlier), default=0))
        chain = sorted({k, *(member for j in earlier if levels[j] == levels[k] for member in chains[j])})
        chains.append(chain)
        for member in chain:
            chains[member] = chain
    stages = [Stage([]) for _ in range(max(levels) + 1)]
    # Chains come first, so that their blocks are the last to get any other job.
    for k in sorted(range(len(steps)), key=lambda k: not small[k]):
        if chains[k][0] == k:
            stages[levels[k]].chains.append([steps[member] for member in chains[k]])
    return stages
