"""Merges kernels of one shape into one loop, and keeps what only that loop needs out of memory."""

from collections import defaultdict

from msrl.engine import ir
from msrl.engine.ir import Buffer, Kernel, Program, Role, View
from msrl.engine.passes.grouping import Group, grouped
from msrl.engine.passes.lifetimes import Timeline

_MOST_STORES = 24  # beyond this a loop runs out of registers


def _is_pointwise(view: View) -> bool:
    return not view.indices and 0 not in view.strides


def _stays_alone(kernel: Kernel) -> bool:
    """Scatters, and sums over the first axis, would keep the loop that they join from vectors or threads."""
    target = kernel.stores[0].target
    down_columns = target.strides[:1] == (0,)
    adds_to_memory = kernel.stores[0].combine is not None and kernel.stores[0].initial is None
    return bool(kernel.routine or down_columns or adds_to_memory or (target.indices and kernel.shape))


def _can_fuse(group: Group, new: Group) -> bool:
    first, kernel = group.kernels[0], new.kernels[0]
    if first.shape != kernel.shape or _stays_alone(first) or _stays_alone(kernel):
        return False
    if not kernel.shape:  # no loop: the stores simply follow each other
        return True
    shared = group.shared(new)
    related = shared or any(buffer.size > 1 for buffer in group.read & new.read)
    if not related or len(group.statements) >= _MOST_STORES:
        return False
    # Each point must touch its own element of a shared buffer, and the same one in both.
    views = {view for side in (group, new) for _, view in side.accesses(shared)}
    return len(views) == len(shared) and all(map(_is_pointwise, views))


def fuse(program: Program) -> None:
    for block in ir.all_blocks(program.body):
        groups = grouped(block, _can_fuse, hoist=lambda new: any(not k.shape for k in new.kernels))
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
        views: dict[Buffer | None, set[View]] = defaultdict(set)
        for view in ir.accesses(kernel.stores):
            views[view.buffer].add(view)
        for store in kernel.stores:
            buffer = store.target.buffer
            assert buffer is not None
            local = timeline.reads[buffer] == timeline.writes[buffer] == [time] and len(views[buffer]) == 1
            if local and buffer.role is Role.TEMPORARY and not store.combine and _is_pointwise(store.target):
                buffer.role = Role.REGISTER
