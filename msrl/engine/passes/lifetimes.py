"""When each buffer is in use, and places in one arena for those that are never in use together."""

from collections import defaultdict

from msrl.engine import ir
from msrl.engine.ir import Buffer, Loop, Program, Role

ALIGNMENT = 64


class Timeline:
    """Numbers the statements in the order of the text, and records who reads and writes what."""

    def __init__(self, program: Program) -> None:
        self.statements = list(ir.walk(program.body))
        self.reads: dict[Buffer, list[int]] = defaultdict(list)
        self.writes: dict[Buffer, list[int]] = defaultdict(list)
        self.loops = []
        for time, statement in enumerate(self.statements):
            for times, buffers in zip((self.reads, self.writes), ir.effects(statement), strict=True):
                for buffer in buffers:
                    times[buffer].append(time)
            if isinstance(statement, Loop):
                self.loops.append((time, time + sum(1 for _ in ir.walk(statement.body))))

    def needed_until(self, start: int, use: int) -> float:
        """Until when a value made at `start` must last for `use`: to the end of any loop entered between."""
        return max([use, *(end + 0.5 for begin, end in self.loops if start < begin <= use <= end)])

    def span(self, buffer: Buffer) -> tuple[int, float]:
        times = self.reads[buffer] + self.writes[buffer]
        return min(times), self.needed_until(min(times), max(times))


def buffers_of(program: Program) -> list[Buffer]:
    """Every buffer that needs memory, in an order that depends on the program alone."""
    found: list[Buffer | None] = [port.buffer for port in program.arguments]
    for statement in ir.walk(program.body):
        if isinstance(statement, ir.Kernel | ir.Band):
            kernels = statement.kernels if isinstance(statement, ir.Band) else [statement]
            found += [view.buffer for kernel in kernels for view in ir.accesses(kernel.stores)]
        elif isinstance(statement, ir.HostCall):
            found += [port.buffer for port in statement.inputs + statement.outputs]
        else:
            found += ir.effects(statement)[0]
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
    return offsets, total
