"""The generated C under clang, AddressSanitizer and aarch64. `.ci/run` installs what these need."""

import os
import shutil

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn, ops

from msrl import jit
from msrl.blocks.random import RandomStream
from tests.fuzz.standalone import Standalone


class Fit(nn.Cell):
    """A training loop with every kind of statement and routine, and ragged shapes."""

    engine = "native"

    def __init__(self):
        super().__init__()
        self.net = nn.SequentialCell(
            nn.Conv2d(1, 16, 2),
            nn.Conv2d(16, 9, 2),
            nn.Conv2d(9, 3, 3),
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSRL_THREADS", "2")
        standalone = Standalone(tmp_path_factory.mktemp("program"), Fit().run)
    assert all(
        f"runtime->{name}(" in standalone.source
        for name in ("matmul", "windows", "dots", "transpose", "sort", "parallel")
    )
    return standalone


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
    program.assert_same(compiler, flags, emulator)
