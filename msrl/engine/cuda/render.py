"""Renders a Program as CUDA: a device function for each distinct kernel, and `msrl_run` to call them.

Every thread of the grid follows the same path through `msrl_run`, and all wait at a barrier after each Stage.
A call into Python ends the launch, and the next one goes on behind that call.
"""

from dataclasses import dataclass
from importlib import resources

from msrl.engine import analysis, ir, passes
from msrl.engine.c import render as c
from msrl.engine.c import scalars
from msrl.engine.c.points import function, indented
from msrl.engine.cuda import spreading
from msrl.engine.cuda.kernels import render_kernel
from msrl.engine.cuda.launcher import ARENA, CONSTANTS, FIRST_OWN, INCOMING, OUTGOING, Checked, Manifest
from msrl.engine.cuda.layout import Layout
from msrl.engine.cuda.splitting import split_long_sums
from msrl.engine.cuda.stages import Step, form_stages, is_small
from msrl.engine.ir import Buffer, Check, HostCall, If, Kernel, Loop, Program, Repeat, Role, Stage, Statement
from msrl.engine.passes.arena import ALIGNMENT, buffers_of, plan_arena
from msrl.engine.target import Backend, Rendered


@dataclass
class ForCard(Rendered):
    manifest: Manifest
    places: dict[Buffer, tuple[int, int]]  # the slot of each buffer, and its first byte there
    constants: bytes


def backend(bfloat16: bool = False) -> Backend:
    return Backend(("CUDA", bfloat16), Layout(bfloat16), optimize, render)


def optimize(program: Program) -> None:
    shared = passes.for_any_target(spreading.has_order)
    passes.run(program, {"split_long_sums": split_long_sums, **shared, "form_stages": form_stages})


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def render(program: Program) -> ForCard:
    renderer = _Renderer(program)
    body, _ = renderer.block(program.body, set())
    resumes = [f"if (given.resume == {k + 1}) goto resume{k + 1};" for k in range(len(renderer.host_calls))]
    main = function("ENTRY(msrl_run, Arguments, given)", [*resumes, *body, "LEAVE(FINISHED);"])
    tensor_cores = "matmul_bfloat16" in renderer.routines
    parts = [
        f"#define THREADS {spreading.THREADS}\n#define SLOTS {len(renderer.sizes)}",
        f'#define TENSOR_CORES {int(tensor_cores)}\n#include "platform.h"',
        *(c.header("scalars.h"), header("teams.h"), header("tiles.h")),
        *([header("sort.h")] if "sort" in renderer.routines else []),
        *(f"KERNEL void {name}{text}" for text, name in renderer.kernels.items()),
        *renderer.stages,
        main,
    ]
    places, constants = renderer.places, bytearray(renderer.sizes[CONSTANTS])
    for buffer, (slot, start) in places.items():
        if slot == CONSTANTS:
            constants[start : start + buffer.source.nbytes] = buffer.source.tobytes()
    checks = [Checked(x.operator, x.bound, x.indices.dtype.name, *places[x.indices]) for x in renderer.checks]
    return ForCard(
        "\n".join(parts),
        [buffer for buffer, (slot, _) in places.items() if slot != ARENA],
        renderer.sizes[ARENA],
        renderer.checks,
        renderer.host_calls,
        Manifest(spreading.THREADS, renderer.blocks, renderer.sizes, renderer.uploads, checks),
        places,
        bytes(constants),
    )


class _Renderer:
    def __init__(self, program: Program) -> None:
        statements = list(ir.walk(program.body))
        self.bounds = analysis.index_bounds(program)
        self.host_calls = [statement for statement in statements if isinstance(statement, HostCall)]
        # A block may still be reading a condition when another is in the next stage.
        offsets, arena_bytes = plan_arena(
            program, {s.condition.buffer for s in statements if isinstance(s, If)}
        )
        self.places = {buffer: (ARENA, offset) for buffer, offset in offsets.items()}
        self.sizes = [arena_bytes] + [0] * (FIRST_OWN - 1)
        self.uploads = []
        for ports in (program.arguments, *(call.outputs for call in self.host_calls)):
            start = self.sizes[INCOMING]
            for port in ports:
                self.append(port.buffer, INCOMING)
            self.uploads.append((start, self.sizes[INCOMING]))
        for buffer in buffers_of(program):
            if buffer not in self.places:
                self.append(buffer, {Role.SHARED: OUTGOING, Role.CONSTANT: CONSTANTS}.get(buffer.role))
        self.kernels: dict[str, str] = {}
        self.stages: list[str] = []
        self.routines: set[str | None] = set()
        self.checks: list[Check] = []
        self.labels: dict[Loop, str] = {}
        self.blocks = 1

    def append(self, buffer: Buffer, slot: int | None) -> None:
        """Put a buffer at the end of a slot, or else in one of its own."""
        size = buffer.size * buffer.stored_as.itemsize
        if slot is None:
            self.places[buffer] = len(self.sizes), 0
            self.sizes.append(size)
        else:
            self.places[buffer] = slot, self.sizes[slot]
            self.sizes[slot] += spreading.ceil_div(size, ALIGNMENT) * ALIGNMENT

    def pointer(self, buffer: Buffer | None) -> str:
        assert buffer is not None
        slot, start = self.places[buffer]
        return f"AT({scalars.memory_type(buffer.stored_as)}, {slot}, {start})"

    # `unsettled` has the conditions that were read since the last barrier: no block may write them yet.

    def block(self, statements: list[Statement], unsettled: set[Buffer]) -> tuple[list[str], set[Buffer]]:
        lines: list[str] = []
        for s in statements:
            if (isinstance(s, Repeat) and unsettled) or unsettled & ir.effects(s).written:
                lines.append("GRID_BARRIER();")
                unsettled = set()
            more, unsettled = self.statement(s, unsettled)
            lines += more
        return lines, unsettled

    def statement(self, s: Statement, unsettled: set[Buffer]) -> tuple[list[str], set[Buffer]]:
        match s:
            case Stage():
                return self.stage(s), set()
            case HostCall():
                number = self.host_calls.index(s) + 1
                return [f"LEAVE({number});", f"resume{number}:;"], set()
            case If():
                read = unsettled | ir.effects(s).read
                (then, first), (otherwise, second) = self.block(s.then, read), self.block(s.otherwise, read)
                test = f"if ({self.pointer(s.condition.buffer)}[{s.condition.offset}]) {{"
                return [test, *indented(then), "} else {", *indented(otherwise), "}"], first | second
            case Loop():
                self.labels[s] = f"loop{len(self.labels)}"
                body, unsettled = self.block(s.body, unsettled)
                return [f"{self.labels[s]}: {{", *indented(body), "}"], unsettled
        assert isinstance(s, Repeat)
        return [f"goto {self.labels[s.loop]};"], set()

    def stage(self, stage: Stage) -> list[str]:
        """Each chain starts at the block after the last one that has a job so far."""
        lines, taken, checks_before = [], 0, len(self.checks)
        for chain in stage.chains:
            step = chain[0]
            if is_small(step, self.bounds):
                calls = [self.in_chain(each, is_last=each is chain[-1]) for each in chain]
                lines += [f"IN_BLOCK({taken}) {{", *indented(calls), "}"]
                taken += 1
                continue
            if isinstance(step, Check):
                jobs = spreading.ceil_div(step.indices.size, spreading.THREADS)
            else:
                jobs = spreading.jobs(step, self.bounds)
            # A sort has barriers of its own, which every block must reach.
            is_sort = isinstance(step, Kernel) and step.routine == "sort"
            lines.append(f"IN_BLOCKS({taken}, {'gridDim.x' if is_sort else jobs}) {self.call(step, 'team')};")
            taken += jobs
        self.blocks = max(self.blocks, taken)
        # Inside `msrl_run`, the compiler would work out every address before the loops, and spill them all.
        self.stages.append(function(f"KERNEL void stage{len(self.stages)}(const Arguments &given)", lines))
        lines = [f"stage{len(self.stages) - 1}(given);", "GRID_BARRIER();"]
        if len(self.checks) > checks_before:
            lines.append(
                f"if (has_failed(given.failure, {checks_before}, {len(self.checks)})) LEAVE(FAILED);"
            )
        return lines

    def in_chain(self, step: Step, is_last: bool) -> str:
        call = self.call(step, "ALONE")
        if isinstance(step, Check):
            return f"if ({call}) break;"
        return f"{call};" if is_last else f"{call}; __syncthreads();"

    def call(self, step: Step, team: str) -> str:
        if isinstance(step, Check):
            self.checks.append(step)
            indices = f"{self.pointer(step.indices)}, {step.indices.size}, {step.bound}"
            return f"check({team}, {indices}, {len(self.checks) - 1}, given.failure)"
        self.routines.add(step.routine)
        names: dict[Buffer, str] = {}
        body = render_kernel(step, self.bounds, lambda buffer: names.setdefault(buffer, f"p{len(names)}"))
        formals = [f"{scalars.memory_type(b.stored_as)} *__restrict__ {name}" for b, name in names.items()]
        text = function(f"({', '.join(['Team team', *formals])})", body)
        title = f"kernel{len(self.kernels)}_{'x'.join(map(str, step.shape)) or 'scalar'}"
        return f"{self.kernels.setdefault(text, title)}({', '.join([team, *map(self.pointer, names)])})"
