"""A compiled call as a C executable of its own, for other compilers, other CPUs and the sanitizers."""

import contextlib
import os
import subprocess
from unittest import mock

import numpy as np

from msrl.engine import native
from msrl.engine.c import render as rendering
from msrl.engine.c.build import FLAGS
from msrl.engine.ir import Role
from msrl.engine.passes.arena import buffers_of
from tests.fuzz.worker import TIME_LIMIT

# Each buffer, and each temporary too, is an allocation of its own, so that a sanitizer sees any overrun.
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
extern const Runtime msrl_runtime;
static long sizes[] = {{{sizes}}};
static void *outside[{count}];
static Context context = {{&msrl_runtime, 0, outside}};
int main(void) {{
  FILE *file = fopen("before", "rb");
  for (int k = 0; k < {count}; k++) fread(outside[k] = malloc(sizes[k]), 1, sizes[k], file);
  const int status = msrl_runtime.enter(msrl_run, &context);
  file = fopen("after", "wb");
  for (int k = 0; k < {count}; k++) fwrite(outside[k], 1, sizes[k], file);
  return fclose(file) || status;
}}
"""


class Standalone:
    """Makes the first call of a compiled method, and keeps its program and its memory before and after."""

    def __init__(self, folder, method, *arguments):
        self.folder = folder
        with _capturing() as calls:
            method(*arguments)
        program, before, self.after = calls[0]
        with mock.patch.object(rendering, "plan_arena", lambda _: ({}, 0)):
            rendered = rendering.render(program)
        self.source, self.buffers = rendered.source, rendered.external
        garbage = {b: np.full(b.size * b.stored_as.itemsize, 0xFF, np.uint8) for b in self.buffers}
        self.contents = [(garbage | before)[buffer].tobytes() for buffer in self.buffers]
        sizes = ", ".join(str(len(content)) for content in self.contents)
        (folder / "before").write_bytes(b"".join(self.contents))
        (folder / "main.c").write_text(self.source + _MAIN.format(sizes=sizes, count=len(self.buffers)))
        (folder / "runtime.c").write_text(native.runtime_source())

    def assert_same(self, compiler, flags, emulator=(), runtime="runtime.c"):
        """Builds and runs it, and compares the results and the Parameters with those of the first call."""
        command = [compiler, *FLAGS, *flags, "main.c", runtime, "-o", "main", "-lm"]
        subprocess.run(command, cwd=self.folder, check=True)
        done = subprocess.run(
            [*emulator, "./main"], cwd=self.folder, capture_output=True, text=True, timeout=TIME_LIMIT
        )
        assert done.returncode == 0, done.stderr
        with (self.folder / "after").open("rb") as file:
            for buffer, content in zip(self.buffers, self.contents, strict=True):
                found = np.frombuffer(file.read(len(content)), buffer.stored_as)
                if (expected := self.after.get(buffer)) is not None:
                    scale = np.abs(expected.astype(float)).max(initial=1)
                    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4 * scale)


@contextlib.contextmanager
def _capturing():
    calls, start, call = [], native.Executable.__init__, native.Executable.__call__
    rendering = mock.Mock(wraps=native.render)

    def started(executable, *arguments):
        start(executable, *arguments)
        (executable.program,) = rendering.call_args.args

    def called(executable, *arguments):
        def contents():
            state = [buffer for buffer in buffers_of(executable.program) if buffer.role is Role.STATE]
            arrays = executable._memory | {buffer: buffer.source.asnumpy() for buffer in state}
            return {buffer: array.flatten() for buffer, array in arrays.items()}

        ports = executable.program.arguments
        before = contents() | {
            port.buffer: x.asnumpy().flatten() for port, x in zip(ports, arguments, strict=True)
        }
        result = call(executable, *arguments)
        calls.append((executable.program, before, contents()))
        return result

    with (
        mock.patch.dict(os.environ, MSRL_PROGRAM_CACHE="off"),
        mock.patch.object(native, "render", rendering),
        mock.patch.multiple(native.Executable, __init__=started, __call__=called),
    ):
        yield calls
