"""A compiled method under MindSpore's own transforms, and under Python's threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn, ops

from msrl import jit
from msrl.engine.jit import compiled_methods

W, X = np.float32([1, 2, 3]), ms.Tensor([4.0, 5.0, 6.0])


class Scale(nn.Cell):
    def __init__(self, engine="native", weight=W):
        super().__init__()
        self.engine, self.w = engine, Parameter(weight.copy())

    @jit
    def squared(self, x):
        return self.w * x * x

    def construct(self, x):
        return self.squared(x).sum()


VALUE, SLOPE = [16, 50, 108], [8, 20, 36]
TRANSFORMS = {
    "grad": (lambda c: ms.grad(lambda x: c.squared(x).sum())(X), SLOPE),
    "grad of a Cell": (lambda c: ms.grad(c)(X), SLOPE),
    "grad of the weights": (lambda c: ms.value_and_grad(c.squared, None, [c.w])(X)[1][0], [16, 25, 36]),
    "second grad": (lambda c: ms.grad(ms.grad(c))(X), [2, 4, 6]),
    "GradOperation": (lambda c: ops.GradOperation()(c)(X), SLOPE),
    "vjp": (lambda c: ms.vjp(c.squared, X)[1](ops.ones(3))[0], SLOPE),
    "jvp": (lambda c: ms.jvp(c, X, ops.ones(3))[1], sum(SLOPE)),
    "jacrev": (lambda c: ms.jacrev(c)(X), SLOPE),
    "vmap": (lambda c: ms.vmap(c)(ops.stack([X, X])), [sum(VALUE)] * 2),
}


@pytest.mark.parametrize("engine", ["native", "graph"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_sees_into_a_compiled_method(name, engine):
    cell, (transform, expected) = Scale(engine), TRANSFORMS[name]
    assert cell.squared(X).asnumpy().tolist() == VALUE
    assert transform(cell).asnumpy().tolist() == expected


@pytest.mark.parametrize("mode", ["trace", "bytecode"])
def test_mindspores_other_ways_to_compile(mode, tmp_path):
    """In a script, since both read the frames of their callers."""
    if mode == "bytecode" and sys.version_info >= (3, 12):
        pytest.skip("MindSpore reads no bytecode of Python 3.12")
    script = tmp_path / "script.py"
    script.write_text(f"""
import mindspore as ms
from tests.msrl.engine.test_transforms import X, Scale
cell = Scale()
@ms.jit(capture_mode={mode!r})
def run(x):
    return cell.squared(x) + x
run(X * 9)
print((run(X) - X).asnumpy().tolist())
""")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run(
        [sys.executable, script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == str([float(x) for x in VALUE]), done.stderr


def test_a_failed_gradient_does_not_leave_methods_eager():
    with pytest.raises(ZeroDivisionError):
        ms.grad(lambda x: 1 / 0)(X)
    cell = Scale()
    assert cell.squared(X).asnumpy().tolist() == VALUE
    assert len(compiled_methods(cell)) == 1


class Calling(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.engine, self.call = "graph", ops.PyFunc(function, [ms.float32], [(3,)], [ms.float32], [(3,)])

    @jit
    def run(self, x):
        return self.call(x)[0]


def test_compiling_from_a_running_graph_is_an_error():
    inner = Scale()
    outer = Calling(lambda x: inner.squared(x).asnumpy())
    with pytest.raises(ValueError, match="Nested execution"):  # and does not hang
        outer.run(X).asnumpy()
    assert inner.squared(X).asnumpy().tolist() == VALUE


@pytest.mark.parametrize("engines", [["native"] * 4, ["graph"] * 4, ["native", "graph"] * 2])
def test_first_calls_in_threads(engines):
    cells = [Scale(engine, W * k) for k, engine in enumerate(engines)]

    def work(cell):  # eager operators too, while other threads compile
        return [cell.squared(X[:] * 1).asnumpy().tolist() for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, cells * 2))
    assert found == [[[k * x for x in VALUE]] * 20 for k in range(4)] * 2
    assert [len(compiled_methods(cell)) for cell in cells] == [1] * 4
