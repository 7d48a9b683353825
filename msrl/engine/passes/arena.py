"""Gives each temporary a place in one arena, which it shares with those that never live at the same time."""

from msrl.engine import ir, verify
from msrl.engine.analysis import Timeline
from msrl.engine.ir import Buffer, Program, Role

ALIGNMENT = 64


def buffers_of(program: Program) -> list[Buffer]:
    """Every buffer that needs memory, in an order that depends on the program alone."""
    found: list[Buffer | None] = [port.buffer for port in program.arguments]
    for statement in (step for each in ir.walk(program.body) for step in ir.steps(each)):
        if isinstance(statement, ir.Kernel):
            found += [view.buffer for view in ir.accesses(statement.stores)]
        elif isinstance(statement, ir.HostCall):
            found += [port.buffer for port in statement.inputs + statement.outputs]
        else:
            found += ir.effects(statement).read
    found += [port.buffer for port in ir.ports(program.result)]
    return [buffer for buffer in dict.fromkeys(found) if buffer and buffer.role is not Role.REGISTER]


def plan_arena(program: Program) -> tuple[dict[Buffer, int], int]:
    """The offset in bytes of each temporary, and the arena's size. Reusing low offsets keeps it in cache."""
    timeline = Timeline(program)
    spans = {buffer: timeline.span(buffer) for buffer in buffers_of(program) if buffer.role is Role.TEMPORARY}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, float]] = []  # first byte, end byte, last time
    total = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        live = sorted(block for block in live if block[2] >= first)
        size, offset = -(-buffer.size * buffer.stored_as.itemsize // ALIGNMENT) * ALIGNMENT, 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        live.append((offset, offset + size, last))
        total = max(total, offset + size)
    if verify.is_requested():
        places = {b: range(start, start + b.size * b.stored_as.itemsize) for b, start in offsets.items()}
        verify.verify(program, "the pass plan_arena", places)
    return offsets, total
