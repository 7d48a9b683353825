"""Moves a copy out of a loop that does not change its source, such as a weight's transpose in a rollout."""

from collections.abc import Iterator

from msrl.engine import ir
from msrl.engine.analysis import Timeline
from msrl.engine.ir import If, Kernel, Loop, Program, Repeat, Role, Statement, View

_WORTH_MOVING = 256  # elements


def _repeats(statement: Statement, loop: Loop) -> bool:
    return any(isinstance(each, Repeat) and each.loop is loop for each in ir.walk([statement]))


def _round(block: list[Statement], loop: Loop) -> Iterator[tuple[list[Statement], Statement]]:
    """The statements that may run between two rounds, with their blocks. The way out of the loop is not."""
    for statement in block:
        if isinstance(statement, If) and _repeats(statement, loop):
            for branch in ir.blocks(statement):
                if any(_repeats(each, loop) for each in branch):
                    yield from _round(branch, loop)
        else:
            yield block, statement


def hoist_copies(program: Program) -> None:
    timeline = Timeline(program)
    times = {statement: time for time, statement in enumerate(timeline.statements)}
    for outer in ir.all_blocks(program.body):
        for loop in [statement for statement in outer if isinstance(statement, Loop)]:
            inside = list(_round(loop.body, loop))
            written = {b for each in ir.walk([s for _, s in inside]) for b in ir.effects(each).written}
            for block, kernel in inside:
                if not isinstance(kernel, Kernel) or kernel.routine or kernel.size < _WORTH_MOVING:
                    continue
                (store,) = kernel.stores
                source, target = store.value, store.target
                if not isinstance(source, View) or source.indices or target.indices or store.combine:
                    continue
                is_steady = (
                    source.buffer and source.buffer.role is Role.STATE and source.buffer not in written
                )
                if is_steady and target.buffer and timeline.is_made_at(target.buffer, times[kernel]):
                    block.remove(kernel)
                    outer.insert(outer.index(loop), kernel)
