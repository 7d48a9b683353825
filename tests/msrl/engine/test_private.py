"""MindSpore's private interfaces, and the behaviour that we rely on. A failure here says that one moved."""

import re
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.engine import mindir, private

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
    proto, parameters = private.export(cell, (Tensor(np.float32([1])),))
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


def test_no_other_module_imports_private_names():
    root = Path(msrl.__file__).parent
    sources = [
        path for folder in (root, root / "algorithms", root / "callbacks") for path in folder.rglob("*.py")
    ]
    pattern = r"(?m)^\s*(from|import) mindspore\S*(\._|.* import .*\b_)"
    assert {path.name for path in sources if re.search(pattern, path.read_text(encoding="utf-8"))} == {
        "private.py"
    }
