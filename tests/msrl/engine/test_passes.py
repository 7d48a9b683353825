"""What the passes are for, seen in the programs that they leave."""

import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from msrl import check, jit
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
    assert (len(programs[0].body), render(programs[0]).arena_bytes) == (2, 0)  # and a store of the result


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


def with_row(table, time, row):
    return ops.tensor_scatter_update(table, time.reshape(1, 1), row.expand_dims(0))


class Filling(nn.Cell):
    engine = "native"

    @jit
    def by_rows(self, table, time):
        while time < 8:
            table, time = with_row(table, time, ops.ones((64,)) * time), time + 1
        return table

    @jit
    def reads_the_old_one_later(self, table, time):
        total = table[0]
        while time < 8:
            new = with_row(table, time, total + 1)
            total, table, time = (table * new).mean(0), new, time + 1
        return table, total

    @jit
    def may_keep_the_old_one(self, table, time):
        while time < 8:
            new, time = with_row(table, time, table[0] + 1), time + 1
            if time % 3 == 0:
                continue
            table = new
        return table

    @jit
    def swaps(self, table, time):
        other = table * 2
        while time < 8:
            table, other, time = with_row(other, time, table[1]), table.T + 1, time + 1
        return table, other


def test_a_loop_that_writes_a_row_copies_no_other(programs):
    Filling().by_rows(np.ones((64, 64), "float32"), np.array(1, "int32"))
    (loop,) = [statement for statement in programs[0].body if isinstance(statement, ir.Loop)]
    *_, rounds = [each.then for each in loop.body if isinstance(each, ir.If)]
    assert max(each.size for each in ir.walk(rounds) if isinstance(each, ir.Kernel)) == 64


@pytest.mark.parametrize("name", ["by_rows", "reads_the_old_one_later", "may_keep_the_old_one", "swaps"])
def test_a_loops_variable_changes_in_place_only_where_that_is_the_same(name):
    table = np.random.default_rng(0).random((64, 64), "float32")
    assert "agrees" in str(check(getattr(Filling(), name), Tensor(table), Tensor(np.int32(1))))
