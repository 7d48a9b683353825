"""Cuts a whole loop along its batch, so that each block takes its own rows through all rounds.

A recurrent layer is such a loop. Its rows never meet, and share only scalars, such as the round's number.
Each block keeps its own copy of those, and the grid waits once for the loop instead of in every round.
"""

import copy
import functools
from dataclasses import dataclass, replace

from msrl.engine import analysis, ir
from msrl.engine.cuda import costs
from msrl.engine.cuda.costs import Step
from msrl.engine.cuda.cuts import Cut, cuts_of, joined
from msrl.engine.cuda.spreading import Bounds
from msrl.engine.cuda.stages import schedule
from msrl.engine.ir import (
    Buffer,
    Chain,
    Check,
    If,
    Kernel,
    Loop,
    Program,
    Repeat,
    Role,
    Stage,
    Statement,
    Store,
    View,
)
from msrl.engine.passes.arena import buffers_of


def cut_scans(program: Program) -> None:
    bounds = analysis.index_bounds(program)
    # Inner blocks first, since what follows a loop's last round moves out of that loop.
    for block in reversed(ir.all_blocks(program.body)):
        for loop in [statement for statement in block if isinstance(statement, Loop)]:
            if (plain := _as_plain(loop)) and (cut := _cut_for(plain, bounds)):
                place = block.index(loop)
                block[place : place + 1] = _in_parts(plain, cut, _touched_outside(plain, program))


@dataclass
class _Plain:
    """A loop that works out its condition from scalars, and has no other branch in its rounds."""

    head: list[Kernel]  # before each test of the condition
    condition: Buffer
    body: list[Step]
    after: list[Statement]

    @functools.cached_property
    def steps(self) -> list[Step]:
        """From one test to the next."""
        return [*self.body, *map(copy.copy, self.head)]

    @functools.cached_property
    def scalars(self) -> set[Buffer]:
        return {buffer for step in filter(_is_scalar, self.steps) for buffer in ir.effects(step).written}


def _is_scalar(step: Step) -> bool:
    """Whether every block can run it on copies of its own."""
    kernel, written = costs.as_kernel(step), ir.effects(step).written
    is_private = all(b.size == 1 and b.role in (Role.TEMPORARY, Role.REGISTER) for b in written)
    return kernel.size == 1 and not kernel.routine and is_private


def _as_plain(loop: Loop) -> _Plain | None:
    match loop.body:
        case [*before, If(View(Buffer() as condition), [*inside, Repeat(repeated)], after)]:
            head = [s for s in before if isinstance(s, Kernel) and _is_scalar(s)]
            body = [s for s in inside if isinstance(s, Step)]
            repeats_later = any(isinstance(s, Repeat) and s.loop is loop for s in ir.walk(after))
            if repeated is loop and head == before and body == inside and not repeats_later:
                return _Plain(head, condition, body, after)
    return None


def _cut_for(loop: _Plain, bounds: Bounds) -> Cut | None:
    """The fastest cut of all steps but the scalar ones, if a round is then faster than in stages."""
    scalar = list(filter(_is_scalar, loop.steps))
    wide = _linked([step for step in loop.steps if step not in scalar])
    each = [[cut for cut in cuts_of(step, bounds) if len(cut.axes[step]) == 1] for step in wide]
    if loop.condition not in loop.scalars or not each or not (cuts := functools.reduce(joined, each)):
        return None
    cut = min(cuts, key=lambda cut: cut.best_time)
    if any(cut.written & ir.effects(step).read for step in scalar):
        return None
    return cut if cut.best_time + len(scalar) * costs.STEP < schedule(loop.steps, bounds).time else None


def _linked(steps: list[Step]) -> list[Step]:
    """Each next to one that it shares data with, which decides its axis. Only a few cuts are kept open."""
    effects, ordered, seen = {step: ir.effects(step) for step in steps}, [], ir.Effects(set(), set())
    while effects:
        step = max(effects, key=lambda step: bool(analysis.conflicts(effects[step], seen)))
        read, written = effects.pop(step)
        ordered.append(step)
        seen = ir.Effects(seen.read | read, seen.written | written)
    return ordered


def _touched_outside(loop: _Plain, program: Program) -> list[Buffer]:
    """The scalars that come into the rounds or leave them, in an order that depends on the program alone."""
    others = (statement for statement in ir.walk(program.body) if statement not in loop.body)
    touched = {buffer for statement in others for buffers in ir.effects(statement) for buffer in buffers}
    return [b for b in buffers_of(program) if b in loop.scalars and b in touched]


def _in_parts(loop: _Plain, cut: Cut, carried: list[Buffer]) -> list[Statement]:
    """What takes the loop's place. The scalars that are `carried` are copied to each part, and back."""
    (parts,) = cut.best_parts
    copies: dict[Buffer | None, Buffer] = {buffer: replace(buffer, size=parts) for buffer in loop.scalars}

    def own_copy(view: View) -> View:
        if view.buffer not in copies:
            return view
        return replace(view, buffer=copies[view.buffer], strides=(1, *view.strides[1:]))

    def in_parts(step: Step) -> Step:
        if isinstance(step, Check):
            return replace(step, indices=copies.get(step.indices, step.indices))
        kernel = ir.cut(step, cut.axes[step], (parts,)) if step in cut.axes else _repeated(step, parts)
        return replace(kernel, stores=ir.rewrite_stores(kernel.stores, own_copy))

    rounds, chain = Loop(is_cut=True), Chain(list(map(in_parts, loop.steps)), (parts,))
    rounds.body = [If(View(copies[loop.condition], (1,)), [Stage([chain]), Repeat(rounds)], [])]
    deal_out = Kernel((parts,), [Store(View(copies[b], (1,)), View(b, (0,))) for b in carried])
    take_back = Kernel((), [Store(View(b, ()), View(copies[b], ())) for b in carried])
    return [*loop.head, deal_out, rounds, take_back, *loop.after]


def _repeated(kernel: Kernel, parts: int) -> Kernel:
    """The same kernel for each part."""
    stores = ir.rewrite_stores(kernel.stores, lambda view: replace(view, strides=(0, *view.strides)))
    return Kernel((parts, *kernel.shape), stores)
