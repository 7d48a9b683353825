"""Removes work that lowering emitted to be safe: copies that nobody needs, and values that nobody reads."""

from dataclasses import replace

from msrl.engine import ir
from msrl.engine.analysis import Timeline, can_share, covers
from msrl.engine.ir import Buffer, If, Kernel, Program, Repeat, Role, Statement, View

_WORTH_REUSING = 1024  # elements


def _discard(program: Program, statements: set[Statement]) -> None:
    for block in ir.all_blocks(program.body):
        block[:] = [statement for statement in block if statement not in statements]


def remove_dead_stores(program: Program) -> None:
    """Drop the kernels whose temporaries reach no Parameter, result, condition or host call."""
    effects = {statement: ir.effects(statement) for statement in ir.walk(program.body)}
    dead = {
        statement
        for statement, (_, written) in effects.items()
        if isinstance(statement, Kernel) and all(buffer.role is Role.TEMPORARY for buffer in written)
    }
    needed = {buffer for statement, (read, _) in effects.items() if statement not in dead for buffer in read}
    count = None
    while count != len(dead):
        count = len(dead)
        for statement, (read, written) in reversed(effects.items()):
            if statement in dead and not needed.isdisjoint(written):
                dead.remove(statement)
                needed |= read
    _discard(program, set(dead))


def _whole_copy(statement: Statement) -> tuple[Buffer, Buffer] | None:
    """(target, source) if the statement copies one whole buffer to another, element for element."""
    if not isinstance(statement, Kernel) or statement.routine:
        return None
    (store,) = statement.stores
    target, source = store.target, store.value
    if not isinstance(source, View) or not source.buffer or not target.buffer or store.combine:
        return None
    same = replace(source, buffer=target.buffer) == target
    whole = covers(source, statement.shape) and covers(target, statement.shape)
    return (target.buffer, source.buffer) if same and whole else None


def forward_copies(program: Program) -> None:
    """Let the readers of a copy read the original, if that does not change while they need it.

    This is what makes reading a Parameter free, even one of gigabytes.
    """
    timeline = Timeline(program)
    originals: dict[Buffer, Buffer] = {}
    removed = set()
    for time, statement in enumerate(timeline.statements):
        pair = _whole_copy(statement)
        if pair is None or not timeline.is_made_at(pair[0], time):
            continue
        copy, original = pair[0], originals.get(pair[1], pair[1])
        if all(
            timeline.dies_at(copy, t) and can_share(timeline.statements[t], copy, original)
            for t in timeline.writes_during(original, copy)
        ):
            originals[copy] = original
            removed.add(statement)
    _discard(program, removed)
    _rename(timeline, originals)


def build_in_place(program: Program) -> None:
    """Build a value where it is copied to in the end, if nothing touches that place meanwhile.

    A loop that writes one row of its variable in each round then copies no other row.
    """
    timeline = Timeline(program)
    times = {statement: time for time, statement in enumerate(timeline.statements)}
    places: dict[Buffer, Buffer] = {}
    removed: set[Statement] = set()
    for block in ir.all_blocks(program.body):
        for last in block:
            if (pair := _whole_copy(last)) is None:
                continue
            (place, value), end = pair, times[last]
            is_worthwhile = place.role is Role.TEMPORARY and place.size >= _WORTH_REUSING
            if (
                not is_worthwhile
                or not timeline.dies_at(value, end)
                or place in places
                or value in places.values()
            ):
                continue
            start = timeline.span(value)[0]
            first, between = timeline.statements[start], timeline.statements[start + 1 : end]
            # A Repeat may leave the block before the copy, and the place must then be as it was.
            if first not in block or any(isinstance(statement, Repeat) for statement in between):
                continue
            if any(start < time < end for time in timeline.reads[place] + timeline.writes[place]):
                continue
            if _whole_copy(first) == (value, place):
                removed.add(first)
            elif start in timeline.writes[place] or (
                start in timeline.reads[place] and not can_share(first, place, value)
            ):
                continue
            places[value] = place
            removed.add(last)
    _discard(program, removed)
    _rename(timeline, places)


def _rename(timeline: Timeline, new_names: dict[Buffer, Buffer]) -> None:
    def renamed(view: View) -> View:
        return replace(view, buffer=new_names[view.buffer]) if view.buffer in new_names else view

    for statement in timeline.statements:
        if isinstance(statement, Kernel):
            statement.stores = ir.rewrite_stores(statement.stores, renamed)
        elif isinstance(statement, If):
            statement.condition = renamed(statement.condition)


def overwrite_dead_inputs(program: Program) -> None:
    """Let a map write over the newest input that dies in it.

    A bias and an activation then run in the cache lines that the matrix product has just filled.
    """
    timeline = Timeline(program)
    reused: dict[Buffer, Buffer] = {}
    for time, kernel in enumerate(timeline.statements):
        if not isinstance(kernel, Kernel) or kernel.routine or kernel.size < _WORTH_REUSING:
            continue
        last = kernel.stores[-1]
        target = last.target.buffer
        assert target is not None
        if not timeline.is_made_at(target, time):
            continue
        sources = [view.buffer for view in ir.loads(last) if view.buffer]
        for source in sorted(sources, key=lambda buffer: -max(timeline.writes[buffer], default=0)):
            alike = (source.dtype, source.size) == (target.dtype, target.size)
            if alike and timeline.dies_at(source, time) and can_share(kernel, source, target):
                reused[target] = reused.get(source, source)
                break
    _rename(timeline, reused)
