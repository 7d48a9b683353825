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
from msrl.engine.recording.session import Arguments, record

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


def test_export_gives_the_graph_without_its_parameters_data():
    cell = Small()
    source = record(Small.construct, cell, Arguments((np.float32([1]),), {})).source
    proto = private.export(source)
    model = mindir.read(proto)
    assert proto.ByteSize() < 20_000
    assert {source.parameters[int(k)].name for k in model.parameters.values()} == {"big", "outside"}
    (call,) = [node for node in model.main.nodes if node.operator == "PyFunc"]
    assert private.host_function(call.attributes["fn_id"]) is identity


def test_mindspores_own_jit_compiles_as_it_does_without_msrl(tmp_path):
    """Even where that is a fault of MindSpore's: its `+=` changes the constant that a sum began with."""
    (tmp_path / "own.py").write_text("""
import mindspore as ms, sys

if sys.argv[1:]:
    import msrl
    msrl.jit(lambda x: x + 1)(ms.Tensor(1.0))

@ms.jit
def added_up(x):
    total = ms.Tensor(0.0)
    total += x
    return total, ms.ops.stack([x, x])[None].min(1)[0].shape

print([str(added_up(ms.Tensor(4.0))) for _ in range(3)])
""")
    alone, beside = (
        subprocess.check_output([sys.executable, "own.py", *x], cwd=tmp_path) for x in ([], ["1"])
    )
    assert alone == beside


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
from msrl.engine import private
from msrl.engine.private import optimizer
from tests.msrl.engine.test_private import Everything, ops
private.without_merged_reads = contextlib.nullcontext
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
