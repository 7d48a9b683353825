"""Renders a Program as CUDA: a device function for each distinct kernel, and `msrl_run` to call them.

The first block follows the program's loops and branches, and does small work by itself. It calls the other
blocks in for each run of Stages that needs them, and there all wait at a barrier after each Stage.
A call into Python ends the launch, and the next one goes on behind that call.
"""

import itertools
from dataclasses import dataclass
from importlib import resources

from msrl.engine import analysis, ir, passes
from msrl.engine.c import render as c
from msrl.engine.c import scalars
from msrl.engine.c.points import function, indented
from msrl.engine.cuda import spreading
from msrl.engine.cuda.costs import Step, jobs_of
from msrl.engine.cuda.kernels import render_kernel
from msrl.engine.cuda.launcher import ARENA, CONSTANTS, FIRST_OWN, INCOMING, OUTGOING, Checked, Manifest
from msrl.engine.cuda.layout import Layout
from msrl.engine.cuda.scans import cut_scans
from msrl.engine.cuda.splitting import split_long_sums
from msrl.engine.cuda.stages import form_stages, waits
from msrl.engine.ir import (
    Buffer,
    Chain,
    Check,
    HostCall,
    If,
    Kernel,
    Loop,
    Program,
    Repeat,
    Role,
    Shape,
    Stage,
    Statement,
    View,
)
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
    own = {"cut_scans": cut_scans, "form_stages": form_stages}
    passes.run(program, {"split_long_sums": split_long_sums, **shared, **own})


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def render(program: Program) -> ForCard:
    renderer = _Renderer(program)
    body = renderer.block(program.body)
    resumes = [f"if (resume == {k + 1}) goto resume{k + 1};" for k in range(len(renderer.host_calls))]
    follow = "if (blockIdx.x) { while (follow() != DISMISSED) {} return; }"
    main = function("ENTRY(msrl_run, int64_t, resume)", [follow, *resumes, *body, "LEAVE(FINISHED);"])
    runs = [line for k, run in enumerate(renderer.runs) for line in (f"case {k}:", *indented(run))]
    tensor_cores = "matmul_bfloat16" in renderer.routines
    parts = [
        f"#define THREADS {spreading.THREADS}\n#define SLOTS {len(renderer.sizes)}",
        f'#define TENSOR_CORES {int(tensor_cores)}\n#include "platform.h"',
        *(c.header("scalars.h"), header("teams.h"), header("tiles.h")),
        *([header("sort.h")] if "sort" in renderer.routines else []),
        *(f"{kind} void {name}{text}" for (kind, text), name in renderer.kernels.items()),
        *renderer.stages,
        function("INLINE Outcome run_stages(int run)", ["switch (run) {", *runs, "}", "return DISMISSED;"]),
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


def _is_on_grid(statement: Statement) -> bool:
    if isinstance(statement, Loop):
        return statement.is_cut
    return isinstance(statement, Stage) and statement.on_grid


class _Renderer:
    def __init__(self, program: Program) -> None:
        self.bounds = analysis.index_bounds(program)
        self.host_calls = [
            statement for statement in ir.walk(program.body) if isinstance(statement, HostCall)
        ]
        offsets, arena_bytes = plan_arena(program)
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
        self.kernels: dict[tuple[str, str], str] = {}
        self.stages: list[str] = []
        self.runs: list[list[str]] = []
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

    def block(self, statements: list[Statement]) -> list[str]:
        lines: list[str] = []
        for on_grid, group in itertools.groupby(statements, _is_on_grid):
            if on_grid:
                self.runs.append([*(line for s in group for line in self.for_grid(s)), "return DONE;"])
                lines.append(f"if (lead({len(self.runs) - 1}) == BAD_INDEX) LEAVE(FAILED);")
            else:
                lines += [line for s in group for line in self.statement(s)]
        return lines

    def statement(self, s: Statement) -> list[str]:
        match s:
            case Stage():
                lines = [line for chain in s.chains for line in self.chain(chain, 1, "0")]
                return [f"if (!{self.stage([*lines, '__syncthreads();'])}(0)) LEAVE(FAILED);"]
            case HostCall():
                number = self.host_calls.index(s) + 1
                return [f"LEAVE({number});", f"resume{number}:;"]
            case If():  # behind the barrier, a fast thread may write where the condition lies
                test = f"if (__syncthreads_or({self.pointer(s.condition.buffer)}[{s.condition.offset}])) {{"
                return [
                    test,
                    *indented(self.block(s.then)),
                    "} else {",
                    *indented(self.block(s.otherwise)),
                    "}",
                ]
            case Loop():
                self.labels[s] = f"loop{len(self.labels)}"
                return [f"{self.labels[s]}: {{", *indented(self.block(s.body)), "}"]
        assert isinstance(s, Repeat)
        return [f"goto {self.labels[s.loop]};"]

    def stage(self, lines: list[str]) -> str:
        """The name of a function of a job, with these lines.

        Inside a loop, the compiler would work out every address before the first round, and spill them all.
        """
        name = f"stage{len(self.stages)}"
        self.stages.append(function(f"KERNEL bool {name}(uint32_t job)", [*lines, "return true;"]))
        return name

    def for_grid(self, s: Statement) -> list[str]:
        """The jobs of all chains are numbered in one row, and the blocks take them in turn."""
        condition, stage = ir.round_of(s) if isinstance(s, Loop) else (None, s)
        assert isinstance(stage, Stage)
        branches, sorts, taken, checks_before = [], [], 0, len(self.checks)
        for chain in stage.chains:
            jobs, step = jobs_of(chain, self.bounds), chain.steps[0]
            self.blocks = max(self.blocks, taken + jobs)
            if jobs > 1 and isinstance(step, Kernel) and step.routine == "sort":
                sorts += self.chain(chain, jobs, "job")  # every block must reach its barriers
            else:
                calls = self.chain(chain, jobs, f"job - {taken}")
                branches += [f"{'} else ' * bool(taken)}if (job < {taken + jobs}) {{", *indented(calls)]
                taken += jobs
        loop = f"for (uint32_t job = blockIdx.x; job < {taken}; job += gridDim.x)"
        lines = [f"{loop} {self.rounds(self.stage([*branches, '}']), condition)}"] if taken else []
        lines += [f"{self.stage(sorts)}(blockIdx.x);"] if sorts else []
        lines.append("GRID_BARRIER();")
        if len(self.checks) > checks_before:
            lines.append(f"if (has_failed({checks_before}, {len(self.checks)})) return BAD_INDEX;")
        return lines

    def rounds(self, stage: str, condition: View | None) -> str:
        """Runs a job once, or in a loop that is cut, for as long as its part goes on."""
        if condition is None:
            return f"{stage}(job);"
        return f"while (goes_on({self.pointer(condition.buffer)} + job) && {stage}(job)) {{}}"

    def chain(self, chain: Chain, jobs: int, job: str) -> list[str]:
        lines = []
        for step, must_wait in zip(chain.steps, waits(chain), strict=True):
            lines += ["__syncthreads();"] if must_wait else []
            call = self.call(step, chain.parts, jobs, job)
            lines.append(f"if ({call}) return false;" if isinstance(step, Check) else f"{call};")
        return lines

    def call(self, step: Step, parts: Shape, jobs: int, job: str) -> str:
        if isinstance(step, Check):
            self.checks.append(step)
            span = ", ".join(f"({place}) * {step.indices.size}ull / {jobs}" for place in (job, f"{job} + 1"))
            return f"check({self.pointer(step.indices)}, {span}, {step.bound}, {len(self.checks) - 1})"
        self.routines.add(step.routine)
        names: dict[Buffer, str] = {}
        body = render_kernel(step, parts, jobs, self.bounds, lambda b: names.setdefault(b, f"p{len(names)}"))
        formals = [f"{scalars.memory_type(b.stored_as)} *__restrict__ {name}" for b, name in names.items()]
        text = function(f"({', '.join(['uint32_t job', *formals])})", body)
        title = f"kernel{len(self.kernels)}_{'x'.join(map(str, step.shape)) or 'scalar'}"
        # A call costs as much as a small kernel does. Products are long, and share their code.
        name = self.kernels.setdefault(("KERNEL" if spreading.is_product(step) else "INLINE", text), title)
        return f"{name}({', '.join([job, *map(self.pointer, names)])})"
