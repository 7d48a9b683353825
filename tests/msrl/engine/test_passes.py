"""What the passes are for, seen in the programs that they leave."""

import numpy as np
import pytest
from mindspore import Parameter, nn, ops

from msrl import jit
from msrl.engine import ir, native
from msrl.engine.c.render import render


@pytest.fixture
def programs(monkeypatch):
    seen = []
    monkeypatch.setattr(native, "render", lambda program: seen.append(program) or render(program))
    return seen


class Parts(nn.Cell):
    engine = "native"

    def __init__(self, rows=128):
        super().__init__()
        self.table = Parameter(np.ones((rows, 64), "float32"), name="table")
        self.mean = Parameter(np.zeros((rows, 64), "float32"), name="mean")
        self.net = nn.SequentialCell(nn.Dense(64, 128), nn.Tanh(), nn.Dense(128, 128), nn.ReLU())

    @jit
    def ring(self, rows):
        batch = ops.gather(self.table, rows, 0)
        ops.scatter_update(self.table, rows, batch * 2)
        return batch

    @jit
    def step(self):
        mean = 0.9 * self.mean + 0.1 * ops.square(self.table)
        ops.assign(self.mean, mean)
        ops.assign(self.table, self.table - ops.sqrt(mean))
        return 0

    @jit
    def forward(self):
        return self.net(self.table)


def test_reading_a_large_parameter_does_not_copy_it(programs):
    Parts(100_000).ring(np.int32([5, 7]))
    assert render(programs[0]).arena_bytes < 2048


def test_an_update_of_several_parameters_is_one_pass_without_temporaries(programs, monkeypatch):
    monkeypatch.setenv("MSRL_THREADS", "1")
    Parts().step()
    assert (len(programs[0].body), render(programs[0]).arena_bytes) == (1, 0)


def test_a_forward_pass_is_one_band_and_threads_change_no_bit(programs, monkeypatch):
    cell, results = Parts(), []
    for threads in ("1", "2"):
        monkeypatch.setenv("MSRL_THREADS", threads)
        twin = Parts()
        twin.net = cell.net
        results.append(twin.forward().asnumpy())
    (band,) = [statement for statement in programs[1].body if isinstance(statement, ir.Band)]
    assert [kernel.routine for kernel in band.kernels].count("matmul") == 2
    np.testing.assert_array_equal(*results)


def test_weights_are_not_part_of_the_source(programs):
    Parts().forward()
    Parts().forward()
    assert render(programs[0]).source == render(programs[1]).source
