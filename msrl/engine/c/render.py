"""Renders a Program as one C file: a function for each distinct kernel, and `msrl_run` to call them.

No name or text of the user's reaches the C, and no data does: a buffer is a place in the arena or an entry
in a table of pointers. Runs that differ only in seed or weights therefore share one build.
"""

from collections.abc import Sequence
from importlib import resources
from typing import TypeVar

from msrl.engine import ir
from msrl.engine.c import scalars
from msrl.engine.c.build import SEAM
from msrl.engine.c.finishes import Finish, finishes_in
from msrl.engine.c.loops import render_loops
from msrl.engine.c.points import function, indented, linear
from msrl.engine.c.routines import Argument, Routine, Struct, routine_for
from msrl.engine.ir import Band, Buffer, Check, HostCall, If, Kernel, Loop, Program, Repeat, Statement, View
from msrl.engine.passes.arena import buffers_of, plan_arena
from msrl.engine.target import Rendered

HOST_FAILED = -1  # what `msrl_run` returns, beside 0 for success and n for the failure of the n-th Check
# That pass moves a comparison into the branches of a select before it, and the loop then stays scalar.
# Before gcc 12, the pragma would also undo the flags.
_FOR_GCC = '#if __GNUC__ >= 12\n#pragma GCC optimize("no-tree-pre")\n#endif'
_S = TypeVar("_S", bound=Statement)


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def render(program: Program) -> Rendered:
    renderer = _Renderer(program)
    body = renderer.block(program.body)
    functions = [*(f"KERNEL void {name}{text}" for text, name in renderer.kernels.items()), *renderer.bands]
    declarations = [text.partition(" {")[0] + ";" for text in functions]
    head = "\n".join([header("interface.h"), _FOR_GCC, header("scalars.h"), *declarations, ""])
    source = SEAM.join([head, *functions, function("int msrl_run(Context *c)", [*body, "return 0;"])])
    return Rendered(
        source, list(renderer.external), renderer.arena_bytes, renderer.checks, renderer.host_calls
    )


class _Renderer:
    def __init__(self, program: Program) -> None:
        self.offsets, self.arena_bytes = plan_arena(program)
        outside = [buffer for buffer in buffers_of(program) if buffer not in self.offsets]
        self.external = {buffer: k for k, buffer in enumerate(outside)}
        self.kernels: dict[str, str] = {}
        self.bands: list[str] = []
        self.checks: list[Check] = []
        self.host_calls: list[HostCall] = []
        self.finishes: dict[Statement, Finish] = {}
        self.labels: dict[Loop, str] = {}

    def pointer(self, buffer: Buffer | None, offset: int | str = 0) -> str:
        assert buffer is not None
        c_type = scalars.memory_type(buffer.stored_as)
        if buffer in self.offsets:
            base = f"ARENA({c_type}, {self.offsets[buffer]})"
        else:
            base = f"OUTSIDE({c_type}, {self.external[buffer]})"
        return base if str(offset) == "0" else f"{base} + {offset}"

    def unfinished(self, statements: Sequence[_S]) -> list[_S]:
        """Without the maps that products do on their way."""
        self.finishes |= (found := finishes_in(statements))
        done = {finish.instead_of for finish in found.values()}
        return [statement for statement in statements if statement not in done]

    def block(self, statements: list[Statement]) -> list[str]:
        lines = [line for statement in self.unfinished(statements) for line in self.statement(statement)]
        if any(isinstance(statement, Band) for statement in statements):
            return ["static Pace pace;", "c->runtime->pace(&pace);", *lines]
        return lines

    def inner(self, statements: list[Statement]) -> list[str]:
        return indented(self.block(statements))

    def statement(self, s: Statement) -> list[str]:
        match s:
            case Kernel():
                return self.kernel(s, parts=1)
            case Band():
                name = f"band{len(self.bands)}"
                calls = [x for k in self.unfinished(s.kernels) for x in self.kernel(k, s.parts)]
                self.bands.append(function(f"KERNEL void {name}(Context *c, long part)", calls))
                return [f"c->runtime->parallel({name}, c, {s.parts}, pace.alone);"]
            case Check():
                self.checks.append(s)
                return [f"CHECK({self.pointer(s.indices)}, {s.indices.size}, {s.bound}, {len(self.checks)});"]
            case HostCall():
                self.host_calls.append(s)
                return [f"if (c->runtime->call_host(c, {len(self.host_calls) - 1})) return {HOST_FAILED};"]
            case If():
                test = f"if (*({self.pointer(s.condition.buffer, s.condition.offset)})) {{"
                return [test, *self.inner(s.then), "} else {", *self.inner(s.otherwise), "}"]
            case Loop():
                self.labels[s] = f"loop{len(self.labels)}"
                return [f"{self.labels[s]}: {{", *self.inner(s.body), "}"]
        assert isinstance(s, Repeat)
        return [f"goto {self.labels[s.loop]};"]

    def kernel(self, kernel: Kernel, parts: int) -> list[str]:
        """The call that runs a kernel, or in a band, this thread's `part` of it."""
        finish = self.finishes.get(kernel)
        if parts > 1:  # the part is one more axis, in front, and its loop is the band itself
            kernel = ir.cut(kernel, [0], (parts,))
        given = ["part"] * (parts > 1)
        if routine := routine_for(kernel, len(given), finish):
            return [self.routine(routine, given)]
        names: dict[Buffer, str] = {}
        body = render_loops(kernel, given, lambda buffer: names.setdefault(buffer, f"p{len(names)}"))
        formals = [
            f"{scalars.memory_type(buffer.stored_as)} *restrict {name}" for buffer, name in names.items()
        ]
        text = function(f"({', '.join(formals + [f'long {name}' for name in given])})", body)
        title = f"kernel{len(self.kernels)}_{'x'.join(map(str, kernel.shape)) or 'scalar'}"
        return [f"{self.kernels.setdefault(text, title)}({', '.join([*map(self.pointer, names), *given])});"]

    def routine(self, routine: Routine, given: list[str]) -> str:
        names = given + [f"i{k}" for k in range(len(given), len(routine.outer))]

        def text(x: Argument) -> str:
            if isinstance(x, Struct):
                return f"&(const {x.name}){{{', '.join(map(text, x.fields))}}}"
            return (
                self.pointer(x.buffer, linear(names, x.strides, x.offset)) if isinstance(x, View) else str(x)
            )

        loops = list(zip(names, routine.outer, strict=True))[len(given) :]
        heads = "".join(f"for (long {name} = 0; {name} < {extent}; {name}++) " for name, extent in loops)
        return f"{heads}c->runtime->{routine.name}({', '.join(map(text, routine.arguments))});"
