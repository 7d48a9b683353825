"""Merges kernels of one shape into one loop, and keeps what only that loop needs out of memory."""

from collections.abc import Callable
from functools import partial

from msrl.engine import ir
from msrl.engine.analysis import Timeline, in_step
from msrl.engine.ir import Kernel, Program, Role
from msrl.engine.passes.grouping import Group, grouped

_MOST_STORES = 24  # beyond this a loop runs out of registers


def hinders_vectors(kernel: Kernel) -> bool:
    """Scatters, and sums over the first axis, would keep the loop that they join from vectors or threads."""
    target = kernel.stores[0].target
    down_columns = target.strides[:1] == (0,)
    adds_to_memory = kernel.stores[0].combine is not None and kernel.stores[0].initial is None
    return bool(kernel.routine or down_columns or adds_to_memory or (target.indices and kernel.shape))


def _can_fuse(stays_alone: Callable[[Kernel], bool], group: Group, new: Group) -> bool:
    first, kernel = group.kernels[0], new.kernels[0]
    if first.shape != kernel.shape or stays_alone(first) or stays_alone(kernel):
        return False
    if not kernel.shape:  # no loop: the stores simply follow each other
        return True
    conflicts = group.conflicts(new)
    related = conflicts or any(buffer.size > 1 for buffer in group.effects.read & new.effects.read)
    if not related or len(group.statements) >= _MOST_STORES:
        return False
    return in_step(kernel.shape, [s for k in (*group.kernels, kernel) for s in k.stores], conflicts)


def fuse(program: Program, stays_alone: Callable[[Kernel], bool]) -> None:
    can_fuse = partial(_can_fuse, stays_alone)
    for block in ir.all_blocks(program.body):
        groups = grouped(block, can_fuse, hoist=lambda new: any(not k.shape for k in new.kernels))
        block[:] = [
            Kernel(group.kernels[0].shape, [store for kernel in group.kernels for store in kernel.stores])
            if len(group.statements) > 1
            else group.statements[0]
            for group in groups
        ]


def keep_in_registers(program: Program) -> None:
    """A temporary that one kernel writes and then reads back at the same point needs no memory."""
    timeline = Timeline(program)
    for time, kernel in enumerate(timeline.statements):
        if not isinstance(kernel, Kernel) or kernel.routine:
            continue
        combined = {store.target.buffer for store in kernel.stores if store.combine}
        for buffer in ir.effects(kernel).written - combined:
            is_local = timeline.is_made_at(buffer, time) and timeline.reads[buffer] == [time]
            if is_local and in_step(kernel.shape, kernel.stores, [buffer]):
                buffer.role = Role.REGISTER
