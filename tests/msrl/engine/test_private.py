"""MindSpore's private interfaces, and the behaviour that we rely on. A failure here says that one moved."""

import re
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.engine import mindir, private
from msrl.engine.private.optimizer import allowed_passes

OUTSIDE = Parameter(np.float32([3]), name="outside")


def identity(x):
    return x


class Small(nn.Cell):
    def __init__(self):
        super().__init__()
        self.big = Parameter(np.zeros(1_000_000, "float32"), name="big")
        self.call = ops.PyFunc(identity, [ms.float32], [(1,)], [ms.float32], [(1,)])

    def construct(self, x):
        return self.call(x)[0] * OUTSIDE + self.big.sum()


def test_export_gives_the_graph_and_its_parameters_without_their_data():
    cell = Small()
    with private.export(cell, (Tensor(np.float32([1])),)) as exported:
        proto, parameters = exported.proto, exported.parameters
    model = mindir.read(proto)
    assert proto.ByteSize() < 20_000
    assert sorted(model.parameters.values()) == ["big", "outside"]
    assert parameters["big"] is cell.big
    assert parameters["outside"].data_ptr() == OUTSIDE.asnumpy().ctypes.data
    (call,) = [node for node in model.main.nodes if node.operator == "PyFunc"]
    assert private.host_function(call.attributes["fn_id"]) is identity


@ms.jit
def added_up(x):
    total = Tensor(0.0)
    total += x
    return total


def test_plus_equals_is_cured_for_mindspores_own_jit_too():
    assert [float(added_up(Tensor(4.0))) for _ in range(3)] == [4, 4, 4]


def test_plus_equals_is_cured_though_a_layer_was_built_before_the_engine_was_imported(tmp_path):
    (tmp_path / "late.py").write_text("""
import msrl
from mindspore import Tensor, nn

nn.Dense(2, 2)

class Sums(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.start = engine, Tensor(9.0)

    @msrl.jit
    def run(self, x):
        a, b, c, d, e, f = (self.start,) * 6
        a += x
        b -= x
        c *= x
        d /= x
        e //= x
        f %= x
        return a, b, c, d, e, f

for sums in map(Sums, ["native", "graph"]):
    for _ in range(2):
        print(*map(float, sums.run(Tensor(2.0))))
""")
    output = subprocess.check_output([sys.executable, "late.py"], cwd=tmp_path, text=True)
    assert output.splitlines() == ["11.0 7.0 18.0 4.5 4.0 1.0"] * 4


class Everything(nn.Cell):
    """As many of the optimiser's paths as one graph can take."""

    def __init__(self, engine):
        super().__init__()
        self.engine, self.dense, self.count = engine, nn.Dense(2, 2), Parameter(Tensor(0))
        self.gradient = ms.grad(self.loss, 0, self.dense.trainable_params())

    def bent(self, x):
        return (x * x).sum()

    def loss(self, x):
        y = ms.mint.transpose(self.dense(x), 0, 1)
        return (ops.stop_gradient(y) * y * ms.grad(self.bent)(x)).sum()

    @msrl.jit
    def run(self, x):
        while self.count < 2:
            self.count += 1
            x = {"x": x * 2 if x.sum() > 0 else x}["x"]
        return self.gradient(x)


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_no_pass_but_the_faulty_one_is_turned_off(engine, tmp_path):
    """With this option, which it reads once in a process, MindSpore lists the passes that changed a graph."""
    script = f"""
import contextlib
from mindspore.graph._parse import compile_config
compile_config.AUTO_PASSES_OPTIMIZE_PATH = {str(tmp_path)!r}
from msrl.engine.private import corrections, optimizer
from tests.msrl.engine.test_private import Everything, ops
corrections.without_merged_reads = contextlib.nullcontext
Everything({engine!r}).run(ops.ones((2, 2)))
print(*optimizer.GraphExecutor_.get_instance().get_running_passes())  # the graph engine writes no file
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3], text=True)
    ran = {name for file in tmp_path.iterdir() for name in file.read_text().split()} | set(output.split())
    assert len(ran) > 50
    assert {name.rpartition(".")[2] for name in ran - set(allowed_passes())} <= {"auto_monad_eliminator"}


def test_no_other_module_imports_private_names():
    root = Path(msrl.__file__).parent
    sources = [
        path for folder in (root, root / "algorithms", root / "callbacks") for path in folder.rglob("*.py")
    ]
    pattern = r"(?m)^\s*(from|import) mindspore\S*(\._|.* import .*\b_)"
    assert {path.parent.name for path in sources if re.search(pattern, path.read_text(encoding="utf-8"))} == {
        "private"
    }
