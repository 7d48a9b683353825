"""A recording's guards notice every change, though they look only at what has a new stamp."""

import collections
import contextlib

import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.engine.jit import on_arrays
from msrl.engine.recording.stamps import Stamps


class Plain:
    def __init__(self):
        self.x = 0


def set_often(thing):
    for value in range(300):  # Python specialises a line that it has run often
        thing.x = value


def test_a_stamp_changes_with_its_object_and_with_no_other():
    def function(x=1):
        return x

    table, ordered, items, plain = {"a": 1}, collections.OrderedDict(a=1, b=2, c=3, d=4), [1], Plain()
    set_often(plain)
    stamps = Stamps([table, ordered, items, function, vars(plain)])
    assert len(stamps.touched(stamps.read())) == 5
    for thing, change in [
        (table, lambda: table.update(a=2)),
        (table, lambda: table.update(b=table.pop("a"))),
        (ordered, lambda: ordered.move_to_end("b")),
        (ordered, lambda: ordered.move_to_end("a", last=False) or ordered.move_to_end("d", last=False)),
        (items, lambda: items.append(2)),
        (function, lambda: setattr(function, "__defaults__", (2,))),
        (vars(plain), lambda: set_often(plain)),
    ]:
        stamps.accept(stamps.read() or stamps._accepted)
        assert stamps.read() is None
        change()
        assert [id(each) for each in stamps.touched(stamps.read())] == [id(thing)]


@pytest.mark.parametrize("kind", [Plain, nn.Cell, type("Bunch", (dict,), {})])
def test_a_new_class_or_dict_is_noticed(kind):
    class Halving(kind):
        def of(self, x):
            return x / 2 * self.x

    class Doubling(kind):
        def of(self, x):
            return x * 2 * self.x

    thing = Halving()
    thing.x, run = 1, msrl.jit(lambda x: thing.of(x))
    assert [run(np.float32([4])).item() for _ in range(2)] == [2, 2]
    thing.__class__ = Doubling
    assert run(np.float32([4])).item() == 8
    object.__setattr__(thing, "__dict__", vars(thing) | {"x": 10})
    assert run(np.float32([4])).item() == 80


class Affine(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.factors, self.shift = engine, [2.0, 1.0], Tensor(np.float32([0, 0]))
        self.weight = Parameter(np.float32([1, 1]))

    @msrl.jit
    def run(self, x):
        return (x * self.weight * self.factors[0] + self.shift,)

    @msrl.jit
    def in_place(self, x):
        return (x.add_(self.weight), self.shift)


@pytest.mark.parametrize("engine", ["native", "graph", "eager"])
def test_a_call_on_arrays_follows_every_change(engine):
    cell, x = Affine(engine), np.float32([1, 2])

    def results(method=Affine.run):
        first, second = (on_arrays(method, cell, [x], contextlib.nullcontext) for _ in range(2))
        assert all(type(each) is np.ndarray for each in (*first, *second))
        assert np.array_equal(first, second) and not np.shares_memory(first[0], second[0])
        return second[0].tolist()

    assert results() == [2, 4]
    cell.factors[0] = 3.0
    assert results() == [3, 6]
    cell.weight.set_data(Tensor(np.float32([2, 2])))
    assert results() == [6, 12]
    ops.assign(cell.weight, ops.ones(2))
    cell.shift[0] = 10
    assert results() == [13, 6]
    assert results(Affine.in_place) == [2, 3] and x.tolist() == [1, 2]
    x = np.float32([[1, 0], [2, 0]]).T
    assert results() == [[13, 6], [10, 0]]
