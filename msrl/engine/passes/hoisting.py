"""Moves a copy of a Parameter, such as a weight's transpose, out of a loop that seldom changes the Parameter.

A rollout never changes it. A target network is changed in a branch, and the copy is then made again there.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msrl.engine import ir
from msrl.engine.analysis import Timeline
from msrl.engine.ir import Buffer, If, Kernel, Loop, Program, Repeat, Role, Statement, View

_WORTH_MOVING = 256  # elements


class _Place(NamedTuple):
    statement: Statement
    block: list[Statement]
    branches: tuple[int, ...]  # the ids of the blocks around it that some rounds of the loop skip


def _repeats(block: list[Statement], loop: Loop) -> bool:
    return any(isinstance(each, Repeat) and each.loop is loop for each in ir.walk(block))


def _round(
    block: list[Statement], loop: Loop, branches: tuple[int, ...] = (), repeats_later: bool = False
) -> Iterator[_Place]:
    """What may run between two rounds, unlike the way out of the loop. An inner loop is one place."""
    for k, statement in enumerate(block):
        if not isinstance(statement, If):
            yield _Place(statement, block, branches)
            continue
        later = repeats_later or _repeats(block[k + 1 :], loop)
        going_on = [branch for branch in ir.blocks(statement) if later or _repeats(branch, loop)]
        for branch in going_on:
            yield from _round(
                branch, loop, branches if len(going_on) == 1 else (*branches, id(branch)), later
            )


def _copied_parameter(kernel: Statement) -> Buffer | None:
    if not isinstance(kernel, Kernel) or kernel.routine or kernel.size < _WORTH_MOVING:
        return None
    (store,) = kernel.stores
    source = store.value
    if not isinstance(source, View) or source.indices or store.target.indices or store.combine:
        return None
    return source.buffer if source.buffer and source.buffer.role is Role.STATE else None


def hoist_copies(program: Program) -> None:
    timeline = Timeline(program)
    times = {statement: time for time, statement in enumerate(timeline.statements)}
    for outer in ir.all_blocks(program.body):
        for loop in [statement for statement in outer if isinstance(statement, Loop)]:
            places = list(_round(loop.body, loop))
            writers: dict[Buffer, list[_Place]] = {}
            for place in places:
                for buffer in {b for each in ir.walk([place.statement]) for b in ir.effects(each).written}:
                    writers.setdefault(buffer, []).append(place)
            for copy in places:
                if (source := _copied_parameter(kernel := copy.statement)) is None or kernel not in times:
                    continue
                (target,), changes = ir.effects(kernel).written, writers.get(source, [])
                pays = all(_is_rarer(change, copy) for change in changes)
                is_needed_across_a_change = changes and timeline.writes_during(source, target)
                if not pays or is_needed_across_a_change or not timeline.is_made_at(target, times[kernel]):
                    continue
                assert isinstance(kernel, Kernel)
                copy.block.remove(kernel)
                outer.insert(outer.index(loop), kernel)
                for writer, block, _ in changes:
                    block.insert(block.index(writer) + 1, Kernel(kernel.shape, list(kernel.stores)))
                if changes:
                    del times[kernel]  # its target has several writers now, so it moves no further


def _is_rarer(change: _Place, copy: _Place) -> bool:
    """Whether it is in a branch that the copy is not in. An inner loop may run any number of times."""
    return isinstance(change.statement, Kernel) and not set(change.branches) <= set(copy.branches)
