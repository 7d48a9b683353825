"""A Parameter means what it means in plain Python. NumPy runs the same lines: no engine is an oracle."""

import textwrap
import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from msrl import MsrlError, jit
from msrl.blocks.state import write
from msrl.engine.jit import compiled_methods

ENGINES = ["native", "graph"]
START = {
    "a": np.arange(12, dtype="float32").reshape(3, 4),
    "b": -np.ones((3, 4), "float32"),
    "i": np.int32(1),
}
X = np.random.default_rng(0).random((3, 4), "float32") + 20

METHODS = """
def maybe_write(self, x):
    y = x * 2
    if x.sum() > 0:
        ops.assign(self.a, x)
        y = x * 3
    return y

def write_in_a_loop(self, x):
    h, n = self.b, 0
    while n < self.i:
        ops.assign(self.a, self.a + x)
        h, n = h * 2, n + 1
    return h * 3

def fill(self, target):
    target[1] = 9.0
    return 0

def run(self, x):
"""
RIGHT = {
    "a read on both sides of a branch": """
        before, y = self.a * 2, x * 2
        if x.sum() > 0:
            ops.assign(self.a, x)
            y = x * 3
        return y, self.a * 3, before""",
    "the branch in a method": "before = self.a * 2; y = self.maybe_write(x); return y, self.a * 3, before",
    "a loop in a method": "before = self.a * 2; y = self.write_in_a_loop(x); return y, self.a * 3, before",
    "slices between writes": """
        ops.assign(self.a, x)
        parts = self.a[:, ::-1] * 2, self.a[0, 1] * 2, self.a[1:] * 2, self.a[..., None] * 2
        ops.assign(self.a, x * 5)
        return parts + (self.a[-1, ::2] * 2,)""",
    "a Parameter as an index": """
        first = x[self.i, 0] * 2, self.a[:, self.i] * 2
        ops.assign(self.i, self.i - 2)
        return first + (x[self.i, 0] * 2, self.a[::-1, self.i] * 2)""",
    "writes through every kind of index": """
        self.a[1:] = x[0]
        self.a[0, 1:3] = 7.0
        self.a[:, self.i] = x[:, 3]
        self.a[2][0] = -4.0
        self.a[::2] += 1
        self.b[...] = x
        self.b[x > 20.5] = 0.0
        return (self.a * 2,)""",
    "a write from the Parameter's own slice": "self.a[1:] = self.a[:-1]; return (self.a[1] * 2,)",
    "a Parameter that a branch chooses": """
        chosen = self.a if x.sum() > 0 else self.b
        before = self.a * 2
        ops.assign(chosen, x)
        after = self.a * 3
        ops.assign(self.a, x * 5)
        return before, after, chosen * 2""",
    "a Parameter or a tensor": """
        ops.assign(self.a, x)
        h = self.a
        if x.sum() < 0:
            h = x * 0
        y, z = h * 2, (self.a if x.sum() > 0 else x) * 3
        ops.assign(self.a, x * 5)
        return y, z""",
    "a bare Parameter is an alias": "old = self.a; ops.assign(self.a, x); return (old * 2,)",
    "a copy is not": "old = self.a[0].copy(); self.a[0] = x[1]; return (self.a[0] - old,)",
    "Parameters in a dict": """
        self.by_name["a"][self.i] = x[0]
        for name in self.by_name:
            self.by_name[name][0, 1:] += 2
        return (self.a * 2,)""",
    "a helper that writes to its argument": "self.fill(self.a); y = x * 2; y[0] = 1.0; return (y,)",
    "a row is a view": "row = self.a[0]; ops.assign(self.a, x); row[1] = 5.0; return (row * 2,)",
    "a helper writes a local": "y = x * 2; self.fill(y); row = y[0]; row[1] = 5.0; return (y,)",
    "Parameters in a list": "return (ops.concat([self.a, self.b]) * 2,)",
    "backwards": "return x[::-1] * 2, x[..., None, 2:0:-1] * 2, self.a[1, -2::-2] * 2",
    "two axes are swapped": "return (x[:, :3].transpose(0, 1) * 2,)",
}
REFUSED = {
    "flat = self.a.T.reshape(-1)\nself.maybe_write(x)\nreturn flat": r"may be a view.*\.copy\(\)",
    "h = self.a if x.sum() > 0 else x\nself.a[0] = 1.0\nreturn h * 2": r"may be a view.*\.copy\(\)",
    "x = x * 2\nfor p in (self.a, self.b):\n    p += x\nreturn x": "binds a name anew.*ops.assign",
    "x = x * 2\nx = x * 2\nself.by_name['a'] += x\nreturn x": "replaces a Parameter.*ops.assign",
    "x = x * 2\nx = x * 2\nself.constant[0] = 1.0\nreturn x": "Make it a Parameter",
}


@pytest.fixture
def cell_from(module_from):
    def make(body, engine):
        methods = METHODS.replace("def run", "@jit\ndef run") + textwrap.indent(
            textwrap.dedent(body).strip(), "    "
        )
        cell = module_from("class Case(nn.Cell):" + textwrap.indent(methods, "    ")).Case()
        cell.engine = engine
        for name, value in START.items():
            setattr(cell, name, Parameter(Tensor(value), name))
        vars(cell)["by_name"], cell.constant = {"a": cell.a, "b": cell.b}, Tensor(X)
        return cell

    return make


def in_numpy(body):
    namespace = {"ops": types.SimpleNamespace(assign=np.copyto, concat=np.concatenate)}
    body = textwrap.dedent(body).strip().replace(".transpose(0, 1)", ".T")
    exec("class Case:" + textwrap.indent(METHODS + textwrap.indent(body, "    "), "    "), namespace)
    case = namespace["Case"]()
    vars(case).update({name: np.array(value) for name, value in START.items()})
    case.by_name = {"a": case.a, "b": case.b}
    return [*case.run(X), *(getattr(case, name) for name in START)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", RIGHT)
def test_reads_and_writes_keep_their_order(case, engine, cell_from):
    cell = cell_from(RIGHT[case], engine)
    found = [*cell.run(X), *(getattr(cell, name) for name in START)]
    for tensor, expected in zip(found, in_numpy(RIGHT[case]), strict=True):
        np.testing.assert_allclose(tensor.asnumpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("body", REFUSED)
def test_what_may_differ_from_eager_mode_is_refused_with_its_line(body, cell_from):
    cell = cell_from(body, "auto")
    line = type(cell).run.__wrapped__.__code__.co_firstlineno + 4
    with pytest.raises(MsrlError, match=rf"case\d+\.py:{line}, .*{REFUSED[body]}"):
        cell.run(X)
    np.testing.assert_array_equal(cell.a.asnumpy(), START["a"])
    assert cell.by_name["a"] is cell.a


def test_parameters_are_swapped_as_python_swaps_them(cell_from):
    cell = cell_from("self.a, self.b = self.b, self.a; return self.a * 1", "native")
    for name in "bab":
        np.testing.assert_array_equal(cell.run(X).asnumpy(), START[name])


def or_zeros(h, x):
    return h if x.sum() > 0 else x * 0


class Indirect(nn.Cell):
    def __init__(self):
        super().__init__()
        self.engine, self.a, self.b = "auto", Parameter(START["a"]), Parameter(START["b"])

    @jit
    def unordered(self, x):
        ops.assign(self.a, x)
        return or_zeros(self.a, x) * 2

    @jit
    def views(self, x):
        ms.mint.select(self.a, 0, 1).add_(x[0])
        ms.mint.select(self.b, 0, 1).add_(x[1])
        return ms.mint.narrow(self.b, 0, 1, 2) * 2


def test_a_parameter_may_pass_through_a_function_that_may_replace_it():
    np.testing.assert_array_equal(Indirect().unordered(X).asnumpy(), X * 2)


def test_mints_views_write_through():
    cell, is_second = Indirect(), np.float32([[0], [1], [0]])
    result = cell.views(X)
    np.testing.assert_array_equal(cell.a.asnumpy(), START["a"] + is_second * X[0])
    np.testing.assert_array_equal(result.asnumpy(), (START["b"] + is_second * X[1])[1:] * 2)


@jit
def add_to(parameter, other, x):
    ops.assign(parameter, parameter + x)
    return other * 2


@pytest.mark.parametrize("engine", ENGINES)
def test_a_parameter_that_is_an_argument_is_itself(engine, monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", engine)
    p, q, one = Parameter(np.float32([1])), Parameter(np.float32([10])), np.float32([1])
    assert [float(add_to(*pair, one)) for pair in ((p, q), (p, p), (q, p))] == [20, 6, 6]
    assert (float(p), float(q)) == (3, 11)


class Holder(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.w, self.v = (
            engine,
            Parameter(np.ones((2, 2), "float32")),
            Parameter(np.eye(2, dtype="f")),
        )
        self.norm = nn.BatchNorm1d(2)

    @jit
    def doubled(self):
        ops.assign(self.w, self.w * 2)
        return self.w + self.v

    @jit
    def normalized(self, x):
        return self.norm(x)


GRID = np.float32([[1, 2], [3, 4]])
CHANGES = {
    "transposed": lambda c: c.w.set_data(Tensor(GRID).T),
    "transposed in place": lambda c: (write(c.w, GRID), c.w.set_data(c.w.T)),
    "part of a larger tensor": lambda c: c.w.set_data(Tensor(np.tile(GRID, (2, 2)))[1:3, 1:3]),
    "broadcast": lambda c: c.w.set_data(Tensor(GRID[0]).broadcast_to((2, 2))),
    "written after that": lambda c: (c.w.set_data(Tensor(GRID).T), write(c.w, GRID * 3)),
    "another dtype": lambda c: c.w.set_dtype(ms.float64),
    "another shape": lambda c: c.w.set_data(Tensor(GRID[0]), slice_shape=True),
    "another Parameter": lambda c: setattr(c, "w", Parameter(GRID)),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_may_change_under_a_compiled_method(change, engine):
    cell = Holder(engine)
    cell.doubled().asnumpy()
    CHANGES[change](cell)
    expected = cell.w.asnumpy() * 2
    np.testing.assert_array_equal(cell.doubled().asnumpy(), expected + np.eye(2))
    np.testing.assert_array_equal(cell.w.asnumpy(), expected)
    assert change != "written after that" or expected.tolist() == (GRID * 6).tolist()


VIEWS = {
    "transposed": lambda: Tensor(GRID.T.copy()).T,
    "reshaped": lambda: Tensor(GRID.ravel()).reshape(2, 2),
    "part of a larger tensor": lambda: Tensor(np.pad(GRID, 1))[1:3, 1:3],
}


class Descending(nn.Cell):
    """Reaches its weights by a name, through a list, and through a layer."""

    def __init__(self, engine, view):
        super().__init__()
        self.engine, self.made, self.listed = engine, Parameter(view()), [Parameter(GRID * 0, name="listed")]
        self.listed[0].set_data(view())
        self.layer = nn.Dense(2, 2, view(), has_bias=False)
        self.weights = (self.made, *self.listed, self.layer.weight)

    def loss(self):
        return (
            (self.made**2).sum()
            + sum((x**2).sum() for x in self.listed)
            + (self.layer(ops.eye(2)) ** 2).sum()
        )

    @jit
    def step(self):
        loss, slopes = ms.value_and_grad(self.loss, None, self.weights)()
        for weight, slope in zip(self.weights, slopes, strict=True):
            ops.assign(weight, weight - slope / 4)
        return loss


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_parameter_that_begins_as_a_view_learns(view, engine):
    cell = Descending(engine, VIEWS[view])
    assert [cell.step().item() for _ in range(3)] == [90, 90 / 4, 90 / 16]
    assert [weight.asnumpy().tolist() for weight in cell.weights] == [(GRID / 8).tolist()] * 3


def test_recording_leaves_a_parameter_on_the_memory_that_it_views():
    cell, memory = Holder("native"), Tensor(GRID.ravel())
    cell.w.set_data(memory.reshape(2, 2))
    cell.doubled()
    assert memory.asnumpy().tolist() == (GRID * 2).ravel().tolist()


def test_a_write_reaches_a_transposed_row():
    column = Parameter(np.zeros((3, 1), "float32"))
    column.set_data(Tensor(np.ones((1, 3), "float32")).T)
    write(column, [4, 5, 6])
    assert column.asnumpy().tolist() == [[4], [5], [6]]


def test_parameters_that_share_their_memory_are_refused():
    cell = Holder("native")
    cell.v.set_data(cell.w)
    with pytest.raises(MsrlError, match=r"share their memory.*copy\(\)"):
        cell.doubled()
    cell.v.set_data(cell.w.copy())
    assert cell.doubled().asnumpy().tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("engine", ENGINES)
def test_each_mode_is_compiled_once(engine):
    cell, firsts = Holder(engine), []
    for training in (False, True, False, True):
        cell.norm.set_train(training)
        firsts.append(float(cell.normalized(GRID)[0, 0]))
    assert firsts == pytest.approx([1, -1, (1 - 0.2) / 1.1**0.5, -1], abs=1e-3)
    assert len(compiled_methods(cell)) == 2


class Flags(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.done = engine, Parameter(np.eye(3, dtype=bool), requires_grad=False)

    @jit
    def run(self, x):
        before = self.done[1:, :2].copy()
        x[self.done] = 0.0
        ops.assign(self.done, ops.logical_not(self.done))
        after = self.done[:1].copy()
        self.done[0] = False
        self.done[1, 1] = True
        self.done[2:, 1:] = x[:1, :2] > 0
        self.done[x[0].argmax(), 0] = x[0, 0] > 0
        return before, after, x


@pytest.mark.parametrize("engine", ENGINES)
def test_a_parameter_of_booleans_is_sliced_masks_and_is_written(engine):
    cell = Flags(engine)
    before, after, masked = (x.asnumpy().tolist() for x in cell.run(ops.ones((3, 3))))
    assert cell.done.asnumpy().tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 1]]
    assert (before, after) == ([[False, True], [False, False]], [[False, True, True]])
    assert masked == (1 - np.eye(3)).tolist()


HELD = """
    import types

    class Holder(nn.Cell):
        def __init__(self):
            super().__init__()
            self.box = types.SimpleNamespace(count=Parameter(np.float32([2]), name="count"))

        @jit
        def add(self):
            ops.assign(self.box.count, self.box.count + 1)
            return self.box.count * 2

        @jit
        def by_another_name(self):
            box = self.box
            return box.count * 2
"""


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_a_parameter_in_a_plain_object_is_no_constant(engine, module_from):
    module = module_from(HELD)
    cell = module.Holder()
    cell.engine = engine
    assert [cell.add().item() for _ in range(2)] == [6, 8] and cell.box.count.item() == 4
    assert not [name for name in vars(module) if "held" in name]
    assert cell.by_another_name().item() == 8


def test_a_write_reaches_a_parameter_that_is_a_view():
    parameter = Parameter(np.zeros((2, 3), np.float32))
    parameter.set_data(ops.ones(6).reshape(2, 3))
    write(parameter, np.arange(6))
    assert parameter.asnumpy().tolist() == [[0, 1, 2], [3, 4, 5]]
