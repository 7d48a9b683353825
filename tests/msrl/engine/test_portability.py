"""The generated C under clang, AddressSanitizer and aarch64. `.ci/run` installs what these need."""

import os
import shutil
import subprocess

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn, ops

from msrl import jit
from msrl.blocks.random import RandomStream
from msrl.engine import native
from msrl.engine.c import render as rendering
from msrl.engine.c.build import FLAGS
from msrl.engine.ir import Role


class Fit(nn.Cell):
    """A training loop with every kind of statement and routine, and ragged shapes."""

    engine = "native"

    def __init__(self):
        super().__init__()
        self.net = nn.SequentialCell(
            nn.Conv2d(1, 3, 3),
            nn.Flatten(),
            nn.Dense(48, 64),
            nn.Tanh(),
            nn.Dense(64, 27),
            nn.ReLU(),
            nn.Dense(27, 2),
        )
        self.data = Parameter(
            np.random.default_rng(0).random((150, 1, 4, 4), "float32"), "data", requires_grad=False
        )
        self.random = RandomStream(0, "test")
        self.optimizer = nn.Momentum(self.net.trainable_params(), 0.01, 0.9)
        self.gradients = ms.value_and_grad(self.loss, None, self.optimizer.parameters)

    def loss(self, x):
        return ops.square(ops.cumsum(ops.log_softmax(self.net(x)), 0) / 99).mean()

    @jit
    def run(self):
        total = ops.zeros(())
        while self.random.counter < 5:
            loss, gradients = self.gradients(ops.gather(self.data, self.random.permutation(150)[:128], 0))
            self.optimizer(gradients)
            total += loss
        return total


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """A folder with the program as a C executable's sources, and the result that the engine got."""
    folder, seen = tmp_path_factory.mktemp("program"), {}

    def capture(lowered):
        rendered = seen["rendered"] = rendering.render(lowered)
        for k, buffer in enumerate(rendered.external):
            data = buffer.source.asnumpy() if buffer.role is Role.STATE else buffer.source
            (np.zeros(buffer.size, buffer.dtype) if data is None else data).tofile(folder / str(k))
        seen["result"] = rendered.external.index(lowered.result.buffer)
        return rendered

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSRL_THREADS", "2")
        patch.setattr(native, "render", capture)
        expected = float(Fit().run())
    rendered = seen["rendered"]
    assert all(
        f"runtime->{name}(" in rendered.source for name in ("matmul", "dots", "transpose", "sort", "parallel")
    )
    sizes = [buffer.size * buffer.dtype.itemsize for buffer in rendered.external]
    (folder / "runtime.c").write_text(native.runtime_source())
    (folder / "main.c").write_text(f"""{rendered.source}
        #include <stdio.h>
        #include <stdlib.h>
        extern const Runtime msrl_runtime;
        static long sizes[] = {{{str(sizes)[1:-1]}}};
        static void *outside[{len(sizes)}];
        static Context context = {{&msrl_runtime, 0, outside}};
        int main(void) {{
          for (int k = 0; k < {len(sizes)}; k++) {{
            char name[16];
            sprintf(name, "%d", k);
            fread(outside[k] = malloc(sizes[k]), 1, sizes[k], fopen(name, "rb"));
          }}
          context.arena = malloc({rendered.arena_bytes});
          const int status = msrl_runtime.enter(msrl_run, &context);
          printf("%.9g", *(float *)outside[{seen["result"]}]);
          return status;
        }}""")
    return folder, expected


@pytest.mark.parametrize(
    ("compiler", "flags", "emulator"),
    [
        ("clang", ["-march=native"], []),
        ("clang", ["-fsanitize=address", "-O1"], []),
        ("gcc", ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-mavx2", "-mfma"], []),
        ("aarch64-linux-gnu-gcc", ["-static"], ["qemu-aarch64"]),
    ],
    ids=["clang", "clang-asan", "gcc-asan-avx2", "aarch64"],
)
def test_the_c_gives_the_same_result(program, compiler, flags, emulator):
    if not all(map(shutil.which, [compiler, *emulator])) or os.uname().machine != "x86_64":
        pytest.skip(f"needs {compiler} on x86-64")
    folder, expected = program
    subprocess.run(
        [compiler, *FLAGS, *flags, "main.c", "runtime.c", "-o", "main", "-lm"], cwd=folder, check=True
    )
    done = subprocess.run([*emulator, "./main"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(expected, rel=1e-4)
