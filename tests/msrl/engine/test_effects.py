"""MindSpore carries side effects from one graph to the next, and then fails on one that calls Python."""

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from mindspore.graph._parse.resources import convert_object_map
from mindspore.ops.composite import multitype_ops

from msrl import algorithms, jit

SMALL = {"net_arch": [4], "learning_starts": 4, "batch_size": 4, "buffer_size": 64}


def cart_pole():
    return gymnasium.make("CartPole-v1")


class Table(nn.Cell):
    def __init__(self):
        super().__init__()
        self.rows = Parameter(np.zeros((4, 3), "float32"), name="rows")

    def construct(self, x, i):
        ops.scatter_nd_add(self.rows, i[:, None], x)
        ops.scatter_nd_sub(self.rows, i[:, None], x / 2)
        return x[1], x // x, x % x, x**2, x == 1, not x[0, 0], x[0, 0] in [x[0, 1], x[1, 1]]


@pytest.mark.parametrize(("compiler", "engine"), [(jit, "graph"), (ms.jit, "native")])
def test_an_earlier_graph_leaves_nothing_behind(compiler, engine):
    class Compiled(Table):
        construct = compiler(Table.construct)

    table = Compiled()
    table(Tensor(np.ones((2, 3), "float32")), Tensor(np.int32([2, 0])))
    assert table.rows.asnumpy()[:, 0].tolist() == [0.5, 0, 0.5, 0]
    trainer = algorithms.C51Trainer.build(cart_pole, SMALL, engine=engine)
    trainer.stop_at(8)
    trainer.train_one_episode()
    trainer.close()
    assert int(trainer.msrl.actor.commander.updates.asnumpy()) == 4


def test_a_case_that_was_registered_later_still_counts(monkeypatch):
    monkeypatch.setattr(multitype_ops.invert, "entries", list(multitype_ops.invert.entries))
    multitype_ops.invert.register("String")(_three)
    before = dict(convert_object_map)

    @jit
    def run(x, word):
        return x * ~word

    assert run(np.float32([2]), "abc").asnumpy().tolist() == [6]
    assert convert_object_map == before


def _three(word):
    return 3
